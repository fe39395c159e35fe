"""Choosing a batch's micro-batches ahead, as a schedule that nothing changes, and running them.

Each micro-batch is an ordinary pass, with the reserve, recomputing and operator retry. Until the last backward begins,
the batch can still be *taken back*: the calls that have trained are made again, with the same random numbers and the
opposite weights. That needs no copy of the gradients, and works wherever they are kept.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from memguard.batches.tensors import map_tensors
from memguard.diagnostics.notices import Notices, is_from_signal_handler
from memguard.diagnostics.oom import is_oom
from memguard.errors import MemGuardError
from memguard.loop import Loop
from memguard.memory.bounds import IndexLimit
from memguard.memory.footprint import parameters_of, size_of
from memguard.patches import Patches
from memguard.rescue.state import State
from memguard.splitting.chance import Chance
from memguard.splitting.cuts import Cutter
from memguard.splitting.edits import Edits, torchmetrics
from memguard.splitting.microbatches import Microbatch, Rows
from memguard.splitting.outputs import Merger
from memguard.splitting.reach import Limits, Reach
from memguard.splitting.reduction import Reduction, differ, weights_of
from memguard.splitting.step import CannotSplitError, Result, RowsError, StepAdapter, part_of
from memguard.splitting.strategy import Strategy
from memguard.splitting.timing import TimeFit, TimeModel
from memguard.stage import Stage

EDITS_GRADIENTS = "the step clears or changes gradients itself"
#: Sees a loss before its backward, with its weight and whether it is the batch's last.
OnLoss = Callable[[Tensor | None, float, bool], None]


class StepChangedError(CannotSplitError):
    """A call of the step is not one that the schedule was made for. All ranks in lockstep raise it together."""


@dataclass(frozen=True)
class Schedule:
    """The micro-batches of one batch."""

    whole: Rows
    parts: tuple[Microbatch, ...]
    #: How the loss is reduced, and the step's other numbers, as far as that is known.
    reduction: Reduction
    values: Mapping[str, Reduction] = field(default_factory=dict)
    #: How often the step is first called to no effect, since other ranks in lockstep have more micro-batches.
    fillers: int = 0

    def weights(self, name: str | None = None) -> list[float]:
        """Of the loss, or of the value of that name. A value that the check has not seen is a mean over examples."""
        return weights_of(self.reduction if name is None else self.values.get(name, "mean"), self.whole, self.parts)


def _ignore(*_: object) -> None:
    pass


class Runner:
    """Cuts and runs the batches of one stage, and learns from them how to cut the next."""

    def __init__(self, loop: Loop, stage: Stage, strategy: Strategy, notices: Notices, *, is_timed: bool) -> None:
        self.loop, self.stage, self.strategy = loop, stage, strategy
        self.chance, self.edits = Chance(loop.module, loop.device), Edits(loop, strategy)
        #: Trial runs compute in full precision, so they take at least as much memory as micro-batches do.
        self.reach, self.trial_reach = Reach(stage, index_limit := IndexLimit()), Reach(stage, index_limit)
        self._notices, self._times, self._is_timed = notices, TimeModel(), is_timed
        self._trains = stage.name == "train"

    @property
    def knows_sizes(self) -> bool:
        return self.reach.has_measurements or self.trial_reach.has_measurements

    def room_bytes(self, *, has_gradients: bool) -> int:
        """What one call of the step may add, beside the whole batch."""
        tracker = self.stage.tracker
        trained = [p for p in parameters_of(self.loop.module) if p.requires_grad] if has_gradients else []
        budget, taken_bytes = tracker.budget, tracker.held_bytes + size_of(trained)
        # The model and the batch may be past the budget by themselves, and then single rows would not help.
        least_bytes = max((budget.hard_room_bytes - taken_bytes) // 2, budget.gpu.usable_bytes // 16)
        return budget.room_bytes - taken_bytes if budget.room_bytes - taken_bytes > least_bytes // 2 else least_bytes

    def cut(self, rows: Rows, *, trims: bool) -> tuple[Microbatch, ...]:
        """Into the micro-batches that are predicted to take the least time within the budget."""
        tracker = self.stage.tracker
        limits = self._limits(rows)
        work = limits.most_bytes[0][0]
        is_timed = self._is_timed and not torch.are_deterministic_algorithms_enabled()
        times = (self._times.fit(work) if is_timed else None) or TimeFit.by_memory(work, tracker.budget.target_bytes)
        with tracker.meter.unwatched():
            return tuple(rows.cut(Cutter(times.seconds, limits.share), trims=trims))

    def run(self, schedule: Schedule, adapter: StepAdapter, before: State, on_loss: OnLoss = _ignore) -> Result:
        """Where it raises ``CannotSplitError``, the batch has been taken back, and the model is as ``before``."""
        results, fillers = list[Result](), schedule.fillers
        calls = [(schedule.parts[-1], 0.0)] * fillers + [*zip(schedule.parts, schedule.weights(), strict=True)]
        # FSDP2 may have moved unsynced gradients there meanwhile.
        unset = [] if self.strategy.sharded else [p for p in parameters_of(self.loop.module) if p.grad is None]

        def before_backward(loss: Tensor | None, weight: float, is_last: bool) -> None:
            on_loss(loss, weight, is_last)
            if is_last:  # Where a rank that does not split syncs its logs.
                adapter.publish_logs(results[fillers:], schedule.weights)

        def run_calls(count: int, sign: int, on_loss: OnLoss) -> None:
            sharing = self.chance.sharing()
            for index, (part, weight) in enumerate(calls[:count]):
                with part_of(schedule.whole.batch, is_trial=sign < 0), self.stage.microbatch(part.signature), sharing():
                    results.append(self._call(adapter, part, sign * weight, on_loss, is_last=index + 1 == len(calls)))
                if index < fillers:
                    self.edits.restore(before)

        with Patches() as patches:
            for child in self.loop.module.modules():
                # It would group for good the metrics that agree at its first update, as they may on few rows.
                if isinstance(child, torchmetrics("MetricCollection")) and not child._groups_checked:
                    patches.set(child, "_enable_compute_groups", False)
            try:
                run_calls(len(calls), 1, before_backward)
            except CannotSplitError as error:
                if results and self.strategy.is_in_lockstep and not isinstance(error, StepChangedError):
                    raise MemGuardError(f"memguard cannot finish this batch in micro-batches: {error}.") from error
                kind, reason = type(error), str(error)  # Its traceback holds the failed call's tensors.
            else:
                return self._merge(schedule, adapter, results[fillers:])
            self.edits.restore(before)
            run_calls(count := len(results) * self._trains, -1, _ignore)
            self.edits.restore(before)
        losses = [float(each.loss or 0) for each in results[: 2 * count]]
        if differ(losses[:count], losses[count:], 1e-3):
            headline = (
                "warning: the step gave other losses when it was run again, so this batch's update is approximate."
            )
            self._notices.notice("check_changed", headline, "Keep its random generators and counters in the model.")
        for parameter in unset:
            parameter.grad = None
        raise kind(reason)

    def _limits(self, rows: Rows) -> Limits:
        tracker, has_own = self.stage.tracker, self.reach.has_measurements
        reach = self.trial_reach if self.trial_reach.has_measurements and not has_own else self.reach
        limits = reach.limits(rows.signature, self.room_bytes(has_gradients=self._trains))
        fit, room_bytes = tracker.model.fit, tracker.budget.room_bytes - tracker.held_bytes
        if not tracker.model.has_usual_steps or tracker.model.knows_only_singles or not any(fit.slopes):
            return limits
        by_model = fit, room_bytes / (1 + min(fit.margin, 0.1)) - fit.constant_bytes
        if by_model[1] <= 0:
            return limits
        if not self.knows_sizes:
            return Limits(len(rows.rows), (by_model,))
        return replace(limits, most_bytes=(*limits.most_bytes, by_model))

    def _call(self, adapter: StepAdapter, part: Microbatch, weight: float, on_loss: OnLoss, *, is_last: bool) -> Result:
        parameters, is_past_loss = parameters_of(self.loop.module) if self._trains else [], False

        def check_gradients() -> None:
            if marks != gradient_marks(parameters):
                raise MemGuardError(
                    f"memguard cannot finish this batch: {EDITS_GRADIENTS}, which loses those of its other "
                    'micro-batches. Do that outside the step, or leave keep_batches off and on_oom at "auto".'
                )

        def backward(loss: Tensor | None) -> None:
            nonlocal is_past_loss
            forward.close()
            if not is_past_loss:  # A Trainer's step may call backward several times.
                on_loss(loss, weight, is_last)
            is_past_loss = True
            check_gradients()
            if loss is not None and (weight or self.loop.world_size > 1):  # A mean over nothing is not finite.
                self.stage.tracker.open_backward()
                if is_last:
                    unsynced.close()
                adapter.backward(self.strategy.syncing(loss * weight) if is_last else loss * weight)
                marks[:] = gradient_marks(parameters)

        stopwatch = self.stage.tracker.meter.stopwatch()
        with self.reach.measuring(part.signature), ExitStack() as unsynced, ExitStack() as forward:
            unsynced.enter_context(self.strategy.no_sync())
            forward.enter_context(self.strategy.refusing_collectives())
            marks = gradient_marks(parameters)
            try:
                result = adapter.run(part.build(), backward)
            except Exception as error:
                if is_past_loss or self.strategy.is_in_lockstep or is_oom(error) or must_propagate(error):
                    raise
                raise RowsError(f"on a micro-batch the step raised {error!r:.200}") from None
        check_gradients()
        stopwatch.stop()
        self._times.observe(part.signature, stopwatch)
        loss = None if result.loss is None else result.loss.detach()
        return replace(result, outputs=map_tensors(result.outputs, Tensor.detach), loss=loss)

    def _merge(self, schedule: Schedule, adapter: StepAdapter, results: list[Result]) -> Result:
        weights = schedule.weights()
        losses = [each.loss * w for each, w in zip(results, weights, strict=True) if each.loss is not None and w]
        rows, scalars = [part.rows for part in schedule.parts], frozenset(schedule.values)
        merger = Merger(rows, schedule.weights, self._on_misfit, scalars, adapter.pad_id)
        outputs = merger.merge([each.outputs for each in results])
        return Result(outputs, sum(losses[1:], losses[0]) if losses else None, microbatches=len(results))

    def _on_misfit(self, misfit: str) -> None:
        if not self._trains:
            raise MemGuardError(f"memguard cannot merge this batch's micro-batches: the step returns {misfit}.")
        headline = f"{self.loop.step_name('train')} returns {misfit}."
        self._notices.notice("unmerged_output", headline, "For a split batch, it is the last micro-batch's.", once=True)


def must_propagate(error: Exception) -> bool:
    """Whether it is a decision, of the guard's or of a signal handler's, and no failure of the step's."""
    return isinstance(error, CannotSplitError | MemGuardError) or is_from_signal_handler(error)


def gradient_marks(parameters: Iterable[Tensor]) -> list[tuple[int, int] | None]:
    gradients = (parameter.grad for parameter in parameters)
    return [None if gradient is None else (id(gradient), gradient._version) for gradient in gradients]
