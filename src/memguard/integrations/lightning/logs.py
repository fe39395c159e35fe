"""Taking back what an attempt logged unless it counts, and then logging it once for the whole batch."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from memguard.errors import MemGuardError
from memguard.patches import Patches, Wrapped
from memguard.splitting.adapter import Result
from memguard.splitting.outputs import average


@dataclass(frozen=True)
class LogCall:
    """One ``self.log``, after Lightning has checked it."""

    hook: str
    name: str
    value: Any
    options: dict[str, Any]


class _Uncompiled(Wrapped):
    __call__ = torch.compiler.disable(Wrapped.__call__)


class HeldLogs:
    """For one stage. Calls take effect at once, so that the step can read them, but only ``publish`` syncs them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._attempt: list[LogCall] = []
        self._results: Any = None
        #: Lightning's tables, each with a copy from before the attempt.
        self._undo: list[tuple[Any, dict[str, Any]]] = []
        self._hold: _Uncompiled | None = None
        self._last: list[LogCall] | None = None
        self._do_syncs_vary = False

    @contextmanager
    def holding(self, calls: list[LogCall]) -> Iterator[None]:
        """Collect in ``calls`` what is logged. A new list begins a new attempt, and the last one is taken back."""
        if calls is not self._attempt:
            self._take_back()
            self._attempt, self._results = calls, self._trainer._results
        module, results = self._trainer.lightning_module, self._results
        hook = module._current_fx_name
        with Patches() as patches:
            if results is not None:
                # One object for the whole run, or torch.compile would compile anew for each.
                self._hold = self._hold or _Uncompiled(results.log, self._hold_call)
                patches.set(results, "log", self._hold)
            try:
                yield
            except BaseException:
                module._current_fx_name = hook  # Lightning does not restore it on an error.
                raise

    def publish(self, results: Sequence[Result], *, is_split: bool) -> None:
        """Every rank does so at the same point, so that the collectives of ``sync_dist`` keep their order."""
        if results:
            calls = merge_logs(results) if is_split else results[0].logs
            self._do_syncs_vary |= self._last is not None and _synced_now(calls) != _synced_now(self._last)
            self._last = calls
        elif self._trainer.world_size == 1:
            calls = []
        elif self._last is not None and not self._do_syncs_vary:
            calls = _stand_ins(self._last)
        else:
            why = "the step syncs different values at different steps" if self._do_syncs_vary else "it is the first"
            raise MemGuardError(
                f"No example of this rank's batch fits, and {why}, so memguard cannot know what the other ranks are "
                "waiting to sync. Stopping rather than risk a hang. Cut the examples shorter, or change the seed."
            )
        if calls is self._attempt and not any(map(self._is_synced, calls)):
            self._undo = []
        else:  # All of them, since the order in which names were first logged is that of the epoch's collectives.
            self._take_back()
            for call in calls:
                self._trainer._results.log(call.hook, call.name, call.value, **call.options)
        self._attempt = []

    def _hold_call(self, log: Callable[..., None], hook: str, name: str, value: Any, **options: Any) -> None:
        results, connector = self._results, self._trainer._logger_connector
        if not self._undo:  # Shallow copies are enough: Lightning replaces its tensors, and never edits them.
            shown = connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics
            self._undo = [(table, dict(table)) for table in (results, *map(vars, results.values()), *shown)]
        self._attempt.append(call := LogCall(hook, name, value, options))
        if not self._is_synced(call):
            log(hook, name, value, **options)
        elif options.get("on_step"):  # This rank's own value stands in.
            scratch = type(results)(training=results.training)
            scratch.dataloader_idx = results.dataloader_idx
            scratch.log(hook, name, value, **{**options, "sync_dist": False, "batch_size": 1})
            results.update(scratch)

    def _is_synced(self, call: LogCall) -> bool:
        return bool(call.options.get("sync_dist")) and self._trainer.world_size > 1

    def _take_back(self) -> None:
        undo, self._undo = self._undo, []
        for table, copy in undo:
            table.clear()
            table.update(copy)


def merge_logs(results: Sequence[Result]) -> list[LogCall]:
    """The calls of one step, in their order, which must be the order on every other rank."""
    groups: dict[tuple[str, str, int], list[tuple[LogCall, Result]]] = defaultdict(list)
    for result in results:
        repeats: dict[tuple[str, str], int] = defaultdict(int)
        for call in result.logs:
            repeats[call.hook, call.name] += 1
            groups[call.hook, call.name, repeats[call.hook, call.name]].append((call, result))
    return [_merge_calls(*zip(*group, strict=True)) for group in groups.values()]


def _synced_now(calls: Sequence[LogCall]) -> list[str]:
    """The names for which other ranks wait within the step."""
    return [call.name for call in calls if call.options.get("sync_dist") and call.options.get("on_step")]


def _stand_ins(calls: Sequence[LogCall]) -> list[LogCall]:
    """An earlier step's synced calls, weighing nothing, for a rank that has none but whose peers wait for them."""
    return [
        replace(call, value=call.value * (_reduction(call) != "sum"), options={**call.options, "batch_size": 0})
        for call in calls
        if isinstance(call.value, Tensor) and call.options.get("sync_dist")
    ]


def _merge_calls(calls: Sequence[LogCall], results: Sequence[Result]) -> LogCall:
    values, sizes = [call.value for call in calls], [call.options.get("batch_size") for call in calls]
    if not isinstance(values[0], Tensor):
        return calls[-1]  # A torchmetrics object, which has counted every micro-batch itself.
    total_size = None if None in sizes else sum(size or 0 for size in sizes)
    if (reduction := _reduction(calls[0])) in ("sum", "max", "min"):
        value = getattr(torch, reduction)(torch.stack(values))
    else:
        value = average(values, results, calls[0].name, sizes if total_size else None)
    return replace(calls[-1], value=value, options={**calls[-1].options, "batch_size": total_size})


def _reduction(call: LogCall) -> str:
    reduce_fx = call.options.get("reduce_fx")
    return str(getattr(reduce_fx, "__name__", reduce_fx)).lower()
