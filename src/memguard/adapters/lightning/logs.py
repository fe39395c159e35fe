"""Holding back what micro-batches log, and logging it once for the whole batch."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from memguard.patches import Patches
from memguard.splitting.step import Result, Weigh, weighed


@dataclass(frozen=True)
class LogCall:
    """One ``self.log``, after Lightning has checked it."""

    hook: str
    name: str
    value: Any
    options: dict[str, Any]

    @property
    def reduction(self) -> str:
        reduce_fx = self.options.get("reduce_fx")
        return str(getattr(reduce_fx, "__name__", reduce_fx)).lower()


class HeldLogs:
    """Only ``publish`` reaches Lightning, so ``sync_dist`` sends its collectives once for a batch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._calls, self._patches = trainer, list[LogCall](), Patches()
        self._hold = torch.compiler.disable(
            self._hold_call
        )  # One object, or torch.compile would compile anew for each.

    @contextmanager
    def holding(self) -> Iterator[list[LogCall]]:
        self._calls = []
        with self._patches as patches:
            if (results := self._trainer._results) is not None:
                patches.set(results, "log", self._hold)
            yield self._calls

    def publish(self, earlier: Sequence[Result], weigh: Weigh) -> None:
        """With what was held last. From here on, nothing is held."""
        self._patches.close()
        groups: dict[tuple[str, str, int], dict[int, LogCall]] = defaultdict(dict)
        for index, logged in enumerate([*(result.logs for result in earlier), self._calls]):
            repeats = Counter[tuple[str, str]]()
            for call in logged:
                repeats[call.hook, call.name] += 1
                groups[call.hook, call.name, repeats[call.hook, call.name]][index] = call
        for (hook, name, _), calls in groups.items():
            *_, last = calls.values()
            sizes: list[Any] = [call.options.get("batch_size") for call in calls.values()]
            options = {**last.options, "batch_size": None if None in sizes else sum(sizes)}
            self._trainer._results.log(hook, name, _merged(calls, weigh(name)), **options)

    def _hold_call(self, hook: str, name: str, value: Any, **options: Any) -> None:
        self._calls.append(LogCall(hook, name, value, options))


def says_its_reduction(call: LogCall) -> bool:
    return not isinstance(call.value, Tensor) or call.reduction in ("sum", "max", "min")


def _merged(calls: dict[int, LogCall], weights: Sequence[float]) -> Any:
    """``calls`` are by the index of their micro-batch, since some may not have made one."""
    *_, last = calls.values()
    values, own = [call.value for call in calls.values()], [weights[index] for index in calls]
    if len(values) == 1 or not isinstance(last.value, Tensor):  # A torchmetrics object has counted them all itself.
        return last.value
    if says_its_reduction(last):
        return getattr(torch, last.reduction)(torch.stack(values))
    share = 1 if len(own) == len(weights) else min(sum(own), 1) or 1
    return weighed(values, [weight / share for weight in own])
