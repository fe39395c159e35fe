"""Dividing the host's time in each training step between the guard and everything else."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import repeat
from typing import Any
from unittest import mock

import torch
from pytorch_lightning.loops.optimization.automatic import _AutomaticOptimization
from pytorch_lightning.plugins import Precision
from torch.utils.data.dataloader import _BaseDataLoaderIter

from memguard import Guard, MemGuard, MemoryBucketingSampler
from memguard.patches import Wrapped

#: The model is forward, backward and the optimizer's step. The loop is the framework's own work, and loading.
GUARD, SAMPLER, MODEL, LOOP = "guard", "sampler", "model", "loop"


class HostClock:
    """Time goes to the account of the innermost function that was given one."""

    def __init__(self) -> None:
        self.account = LOOP
        #: For each step, the seconds in each account.
        self.steps: list[dict[str, float]] = []
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = time.perf_counter()

    def switch(self, account: str) -> str:
        """Returns the account that ran until now."""
        now, previous = time.perf_counter(), self.account
        self._seconds[previous] += now - self._since
        self.account, self._since = account, now
        return previous

    def end_step(self) -> None:
        self.switch(self.account)
        self.steps.append(self._seconds)
        self._seconds = defaultdict(float)

    def timed(self, account: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            outer = self.switch(account)
            try:
                return function(*args, **kwargs)
            finally:
                self.switch(outer)

        return call

    def timed_items(self, account: str, items: Iterable[Any]) -> Iterator[Any]:
        return map(self.timed(account, next), repeat(iter(items)))


@contextmanager
def timing(clock: HostClock) -> Iterator[None]:
    """Switch accounts wherever a step enters the guard, and wherever the guard hands back to its loop or the model."""
    entries = {
        GUARD: {
            MemGuard: [name for name in vars(MemGuard) if name.startswith("on_")],
            Guard: ["backward"],
            Wrapped: ["__call__"],
        },
        LOOP: {
            _AutomaticOptimization: ["_training_step", "_on_before_zero_grad", "_optimizer_zero_grad"],
            Precision: ["_wrap_closure", "pre_backward", "backward", "post_backward"],
            _BaseDataLoaderIter: ["__next__"],
        },
        MODEL: {torch.Tensor: ["backward"]},
    }
    wrap, draw = Wrapped.__init__, MemoryBucketingSampler.__iter__

    def wrap_timed(wrapped: Wrapped, original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        wrap(wrapped, clock.timed(LOOP, original), wrapper)

    def timed_registration(register: Callable[..., Any]) -> Callable[..., Any]:
        return lambda optimizer, hook: register(optimizer, _timed_hook(clock, hook))

    with ExitStack() as stack:

        def replace(owner: type, name: str, value: Any) -> None:
            stack.enter_context(mock.patch.object(owner, name, value))

        for account, owners in entries.items():
            for owner, names in owners.items():
                for name in names:
                    replace(owner, name, clock.timed(account, getattr(owner, name)))
        for name in ("register_step_pre_hook", "register_step_post_hook"):
            replace(torch.optim.Optimizer, name, timed_registration(getattr(torch.optim.Optimizer, name)))
        replace(Wrapped, "__init__", wrap_timed)
        replace(MemoryBucketingSampler, "__iter__", lambda sampler: clock.timed_items(SAMPLER, draw(sampler)))
        yield


def _timed_hook(clock: HostClock, hook: Callable[..., Any]) -> Callable[..., Any]:
    """The guard's hook before an optimizer's step puts a function of its own around the closure."""

    def call(optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        changed = clock.timed(GUARD, hook)(optimizer, args, kwargs)
        return changed and (changed[0], {"closure": clock.timed(GUARD, changed[1]["closure"])})

    return call
