"""Dispatch modes that stay on while the user's own code runs, and so cannot be ``with`` blocks.

torch keeps a thread's modes in a stack, and a ``with`` block that ends pops whichever is on top. So ours lie under the
user's, except for the length of a call of ours.

Two kinds of allocation are no operators, and are brought before the modes for as long as one is on: FSDP's, which
resizes a storage, and those of the code that Inductor writes.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import UntypedStorage

from memguard.private.torch import (
    TorchDispatchMode,
    reorder_modes,
    schema_of,
    set_inductor_allocator,
    takes_numbers_for_tensors,
)

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}
_EQUAL = torch.ops.aten.equal.default
_plain_resize = UntypedStorage.resize_
_modes_on: list["LastingMode"] = []


class LastingMode(TorchDispatchMode):
    """A mode that is switched on and off. Switched off from another thread, it stays on the stack and does nothing."""

    supports_higher_order_operators = True
    #: Of two of ours, the higher one sees an operator first.
    level = 0

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_on = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise the mode's presence turns torch.compile off.
        return True

    def switch(self, *, is_on: bool, is_on_top: bool = False) -> None:
        def reorder(stack: list[Any]) -> list[Any]:
            ours = [mode for mode in dict.fromkeys([*stack, self]) if isinstance(mode, LastingMode) and mode.is_on]
            below = sorted((mode for mode in ours if mode is not self or not is_on_top), key=lambda mode: mode.level)
            others = [mode for mode in stack if not isinstance(mode, LastingMode)]
            return [*below, *others, *[self] * (is_on and is_on_top)]

        self.is_on, was_any_on = is_on, bool(_modes_on)
        reorder_modes(reorder)
        _modes_on[:] = sorted((m for m in dict.fromkeys([*_modes_on, self]) if m.is_on), key=lambda mode: mode.level)
        if _modes_on and not was_any_on:
            UntypedStorage.resize_ = _resize  # type: ignore[method-assign, assignment]
            set_inductor_allocator(_empty_strided)
        elif was_any_on and not _modes_on:
            del UntypedStorage.resize_
            set_inductor_allocator(None)

    def around_resize(self, resize: Callable[[], Any], storage: UntypedStorage, size_bytes: int) -> Any:
        """FSDP allocates its parameters by resizing their storage, which is no operator."""
        return resize()


def as_called(operator: Any, args: Any) -> Any:
    """The constants of a traced graph reach a mode as Python numbers, and only arithmetic takes those for tensors."""
    is_suspect = operator is _EQUAL or (args and type(args[0]) in _NUMBERS and schema_of(operator) is not None)
    if not is_suspect or takes_numbers_for_tensors(operator):
        return args
    are_tensors = [isinstance(each.type, torch.TensorType) for each in schema_of(operator).arguments]
    return [
        torch.tensor(each, dtype=_NUMBERS[type(each)], device="cpu") if is_tensor and type(each) in _NUMBERS else each
        for each, is_tensor in zip(args, are_tensors, strict=False)
    ]


def _resize(storage: UntypedStorage, size_bytes: int) -> Any:
    resize = partial(_plain_resize, storage, size_bytes)
    for mode in _modes_on:
        resize = partial(mode.around_resize, resize, storage, size_bytes)
    return resize()


def _empty_strided(device_type: str, size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=device_type)


def _switch_all_off() -> None:
    for mode in list(_modes_on):
        mode.switch(is_on=False)


if hasattr(os, "register_at_fork"):  # A DataLoader's workers would inherit them.
    os.register_at_fork(after_in_child=_switch_all_off)
