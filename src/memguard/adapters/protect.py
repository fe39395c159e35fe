"""``protect``, and its guard's choice of whether and on which device a run is opened.

1. A run opens on the device of the first model that the script uses. A model on the GPU takes the place of one on the
   CPU meter, and any model takes the place of one that the script has dropped.
2. A child of ``multiprocessing`` has inherited the guard. It opens a run once it is a rank or trains, but not as a
   worker of a DataLoader or a pool, since all of those would write the same files.
"""

import multiprocessing
import multiprocessing.util
import os
import sys
import traceback
from typing import Any

import torch
from torch import nn
from torch.utils.data import get_worker_info

from memguard.adapters.base import BaseGuard
from memguard.adapters.protect_hooks import TorchHooks
from memguard.adapters.protect_options import anchored, checked, environment_for
from memguard.adapters.protect_steps import ScriptLoop, Steps
from memguard.adapters.site.sitecustomize import VARIABLE
from memguard.log import say
from memguard.loop import is_distributed

_POOLS = ("multiprocessing.pool", "concurrent.futures.process")
_latest: "ScriptGuard | None" = None


def protect(**options: Any) -> "ScriptGuard":
    """Guard whatever this process, and the ranks that it starts, train from here on. Returns the guard.

    It finds the models, optimizers and batches by itself. The options are those of ``MemGuard``, except the ones that
    split a batch. A later call replaces the guard, and so does any other guard that the script opens.
    """
    global _latest
    guard = ScriptGuard(options)
    if _latest is not None:
        _latest.close()
    _latest = guard
    guard._start()
    return guard


def protect_by_default(options: dict[str, Any]) -> None:
    """For ``memguard run``, whose options yield to the script's own."""
    if _latest is None and get_worker_info() is None:
        protect(**options)._asked_in = None


class ScriptGuard(BaseGuard):
    """What ``protect`` returns. It has the statistics and the state of a ``Guard``, and closes with the process."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._given = anchored(options)
        super().__init__(checked(self._given))
        self._hooks = TorchHooks(self.options.adopt_sampler, self._choose, self._close)
        #: The process whose own code has asked for the guard.
        self._asked_in = None if _is_being_spawned() else os.getpid()
        self._has_said_pool = False

    def close(self, error: BaseException | None = None) -> None:
        """Undo all that the guard set up, and finish its log. ``error`` is what ended the run, if anything did."""
        self._hooks.remove()
        self._close(error)

    def __enter__(self) -> "ScriptGuard":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def _start(self) -> None:
        if not self._is_another_open():
            self._tell_children()
            self._hooks.install().callback(os.environ.pop, VARIABLE, None)

    def _choose(self, device: torch.device, *known: nn.Module, trains: bool = False) -> None:
        """The script uses a device that no run is open on. If it ``trains`` on one that is not measured, it is told."""
        steps = self._hooks.steps
        is_measured = device.type == "cuda" or (device.type == "cpu" and self.options.memory_limit is not None)
        is_free = steps is None or steps.loop.has_lost_model or steps.loop.device.type == "cpu"
        if not (is_free and (is_measured or trains)) or self._is_worker(trains=trains):
            return
        loop = ScriptLoop(device)
        if is_measured:
            loop.find(*known)
        if (session := self._open("fit", loop)) is not None:
            self._hooks.follow(Steps(session, loop, self._hooks.batches))
            self._tell_children()  # A launcher inside the script may have made it a rank by now.
            # Unlike atexit's, it also runs in a child of multiprocessing, and never in a fork of this process.
            session.patches.callback(multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100).cancel)

    def _is_worker(self, *, trains: bool) -> bool:
        if get_worker_info() is not None or _is_being_spawned():
            return True
        if multiprocessing.parent_process() is None or self._asked_in == os.getpid() or is_distributed():
            return False
        if not any(frame.f_globals.get("__name__") in _POOLS for frame, _ in traceback.walk_stack(None)):
            return not (trains or (torch.is_grad_enabled() and not multiprocessing.current_process().daemon))
        if trains and not self._has_said_pool:
            self._has_said_pool = True
            say("warning: a pool's worker trains unguarded. Call memguard.protect(dump_dir=...) in its task.")
        return True

    def _close(self, error: BaseException | None = None) -> None:
        try:
            self._hooks.unfollow(error)
        finally:
            super()._close(error)

    def _at_exit(self) -> None:
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        self.close(error.__context__ if isinstance(error, SystemExit) and error.code else error)

    def _make_way(self) -> None:
        if self._hooks.is_on:
            self.close()
            say("the script has a guard of its own, which takes over with its own options.")

    def _tell_children(self) -> None:
        os.environ.update(environment_for(self._given, has_script=True))


def _is_being_spawned() -> bool:
    """A spawned process runs the script's top level again before it is told what it is for."""
    top_levels = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>")
    return any(frame.f_globals.get("__name__") == "__mp_main__" for frame in top_levels)
