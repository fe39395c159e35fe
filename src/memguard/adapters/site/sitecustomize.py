"""Python runs this at its start, in each process under ``memguard run`` or ``protect``, whose PYTHONPATH leads here.

1. It imports neither torch nor memguard. The guard is made when the process makes its first parameter or calls its
   first module, so a launcher never has one, and a script can still set up its environment before it imports torch.
2. The first process that makes a guard is *the script*. Of the processes that it starts, only the ranks make one:
   those to which a launcher has given a rank, and those of ``multiprocessing``, whose guard waits until they train.
3. This folder leaves the import path, and a ``sitecustomize`` that it hid is run.
"""

from __future__ import annotations  # The script may start an older Python.

import json
import os
import sys
from importlib import import_module, util
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

VARIABLE = "MEMGUARD_RUN"


def launch_marks() -> list[object]:
    """What a launcher changes in the environment of a rank. Accelerate's gives a single process no rank."""
    return [os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "ACCELERATE_MIXED_PRECISION")]


class _AfterTorch:
    """An import finder that waits for torch, and then for a model."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options: dict[str, Any] | None = options
        self._is_finding = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch" or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_wait(torch: ModuleType) -> None:
            execute(torch)
            del spec.loader.exec_module
            sys.meta_path.remove(self)
            # It stays: torch cannot have one of these removed while it runs them.
            torch.nn.modules.module.register_module_parameter_registration_hook(self._protect)
            self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._protect)

        spec.loader.exec_module = execute_then_wait
        return spec  # type: ignore[no-any-return]

    def _protect(self, *_: object) -> None:
        if self._options is None or sys.modules["torch"].compiler.is_compiling():
            return
        options, self._options = self._options, None
        self._hook.remove()
        if util.find_spec("memguard") is None:
            print(f"memguard: warning: {sys.executable} has no memguard, so it runs unguarded.", file=sys.stderr)
        else:
            import_module("memguard.adapters.protect").protect_by_default(options)


def _start() -> None:
    order = json.loads(os.environ.get(VARIABLE, "null"))
    is_spawned = any("from multiprocessing." in word for word in getattr(sys, "orig_argv", ()))
    if order and (order["script"] != launch_marks() or is_spawned):
        sys.meta_path.insert(0, _AfterTorch(order["options"]))
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    ours = sys.modules.pop(__name__)
    if util.find_spec(__name__) is None:
        sys.modules[__name__] = ours
    else:
        import_module(__name__)


if __name__ == "sitecustomize":
    _start()
