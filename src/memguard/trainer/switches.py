"""Settings that a step changes for a moment, and does not change back when it fails."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import nn


class Switches:
    """NeMo's fused joint, for one, turns its loss's ``reduction`` off around the very call that needs most memory.

    Only words and the training mode are put back. A number or a flag may well be the model's record of the failure.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def reset_on_error(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tables, names = self._places
        values = list(map(dict.get, tables, names))  # Every step pays for this, once for each module.
        try:
            return step(*args, **kwargs)
        except Exception:
            for table, name, value in zip(tables, names, values, strict=True):
                if _is_switch(name, value):
                    table[name] = value
            raise

    @cached_property
    def _places(self) -> tuple[list[dict[str, Any]], list[str]]:
        tables = map(vars, self._module.modules())
        places = [(table, name) for table in tables for name, value in table.items() if _is_switch(name, value)]
        return [table for table, _ in places], [name for _, name in places]


def _is_switch(name: str, value: object) -> bool:
    return type(value) is str or name == "training"
