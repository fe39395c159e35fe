"""Knowing when an optimizer is changing the weights, and keeping signal handlers out of that stretch."""

import _signal  # type: ignore[import-not-found]  # signal's own wrappers spend ten times as long on making enums.
import inspect
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from memguard.private.torch import takes_step_hooks

# Those with which schedulers, launchers and users ask a job to save or stop.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGURG", "SIGCONT")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class UpdateWatcher:
    """Calls ``before`` and ``after`` around each optimizer's update, and holds signals back meanwhile.

    Half-way through an update the weights neither hold the batch nor lack it, so no checkpoint of them is right.
    Signals wait until ``after`` returns True, or ``release_signals`` is called. An update begins once its closure, if
    it has one, has run.
    """

    def __init__(self, before: Callable[[Any], None], after: Callable[[Any], bool]) -> None:
        #: It stays True after an error in the update.
        self.is_updating = False
        self._before, self._after = before, after
        self._watched: list[Any] = []
        self._hooks = ExitStack()
        self._depth = 0
        self._handlers: dict[int, Any] = {}
        self._received: list[int] = []

    def watch(self, optimizers: Sequence[Any]) -> None:
        """Call before each step, since a loop may replace its optimizers."""
        self.is_updating, self._depth = False, 0
        watched = list(map(innermost, optimizers))
        if list(map(id, watched)) == list(map(id, self._watched)):
            return
        self._hooks.close()
        self._watched = watched
        for optimizer in filter(takes_step_hooks, watched):
            self._hooks.enter_context(optimizer.register_step_pre_hook(torch.compiler.disable(self._on_step)))
            self._hooks.enter_context(optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)))

    def begin(self, optimizer: Any) -> None:
        if not self.is_updating:
            self._hold_signals()
            self._before(optimizer)
            self.is_updating = True

    def end(self, optimizer: Any) -> None:
        if self.is_updating:
            is_complete, self.is_updating = self._after(optimizer), False
            if is_complete:
                self.release_signals()

    def release_signals(self) -> None:
        """Run the handlers of the signals that came since the update began."""
        if not self._handlers:
            return
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == self._note_signal:
                _signal.signal(number, handler)
        due = [(number, self._handlers[number]) for number in self._received]
        self._handlers, self._received = {}, []
        for number, handler in due:
            handler(number, inspect.currentframe())

    def close(self) -> None:
        self._hooks.close()
        self._watched = []
        self.release_signals()

    def _on_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1  # A subclass's step calls its parent's, and both run the hooks.
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self.begin(optimizer)
            return None

        def run_then_begin() -> Any:
            depth, loss = self._depth, closure()
            self._depth = depth
            self.begin(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": run_then_begin}
        return (args[0], run_then_begin, *args[2:]), kwargs

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        if not self._depth:
            self.end(optimizer)

    def _hold_signals(self) -> None:
        if self._handlers or threading.current_thread() is not threading.main_thread():
            return
        # A signal mask would not do: another thread then takes the signal, and Python runs the handler all the same.
        for number in _SIGNALS:
            if callable(handler := _signal.getsignal(number)):
                self._handlers[number] = handler
                _signal.signal(number, self._note_signal)

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        if number not in self._received:
            self._received.append(number)
        elif number == signal.SIGINT:  # Whoever presses Ctrl+C twice does not want to wait.
            self._received.remove(number)
            self._handlers[number](number, frame)


def innermost(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Lightning, Fabric, Accelerate and NeMo."""
    while (inner := getattr(optimizer, "optimizer", optimizer)) is not optimizer and hasattr(inner, "param_groups"):
        optimizer = inner
    return optimizer
