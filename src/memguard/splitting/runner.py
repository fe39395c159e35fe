"""Choosing a batch's micro-batches ahead, as a schedule that nothing changes, and running them.

Each micro-batch is an ordinary pass, with the reserve, recomputing and operator retry. Gradients are never taken back,
so an error in one ends the run.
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
from memguard.splitting.chance import Chance
from memguard.splitting.cuts import Cutter
from memguard.splitting.edits import Edits, torchmetrics
from memguard.splitting.microbatches import Microbatch, Rows
from memguard.splitting.outputs import Merger
from memguard.splitting.reach import Limits, Reach
from memguard.splitting.reduction import Reduction, weights_of
from memguard.splitting.step import CannotSplitError, Result, RowsError, StepAdapter, part_of
from memguard.splitting.strategy import Strategy
from memguard.splitting.timing import TimeFit, TimeModel
from memguard.stage import Stage

EDITS_GRADIENTS = "the step clears or changes gradients itself"
OnLoss = Callable[[Tensor | None], None]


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

    def run(self, schedule: Schedule, adapter: StepAdapter, on_loss: OnLoss = lambda _: None) -> Result:
        """``on_loss`` sees each loss before its backward.

        ``CannotSplitError`` means that the first call failed before it had trained or logged anything.
        """
        sharing, weights, results = self.chance.sharing(), schedule.weights(), list[Result]()
        calls = [(schedule.parts[-1], 0.0)] * schedule.fillers + [*zip(schedule.parts, weights, strict=True)]
        has_begun = False

        def before_backward(loss: Tensor | None) -> None:
            nonlocal has_begun
            on_loss(loss)
            has_begun = True
            if len(results) + 1 == len(calls):  # Where a rank that does not split syncs its logs.
                adapter.publish_logs(results[schedule.fillers :], schedule.weights)

        with Patches() as patches, part_of(schedule.whole.batch):
            for child in self.loop.module.modules():
                # It would group for good the metrics that agree at its first update, as they may on few rows.
                if isinstance(child, torchmetrics("MetricCollection")) and not child._groups_checked:
                    patches.set(child, "_enable_compute_groups", False)
            state = self.edits.snapshot() if schedule.fillers else None
            for index, (part, weight) in enumerate(calls):
                try:
                    with self.stage.microbatch(part.signature), sharing():
                        results.append(self._call(adapter, part, weight, before_backward, index + 1 == len(calls)))
                except CannotSplitError as error:
                    if has_begun:
                        raise MemGuardError(f"memguard cannot finish this batch in micro-batches: {error}.") from error
                    raise
                except Exception as error:
                    if has_begun or self.strategy.is_in_lockstep or is_oom(error) or must_propagate(error):
                        raise
                    raise RowsError(f"on a micro-batch the step raised {error!r:.200}") from None
                if state is not None and index < schedule.fillers:
                    self.edits.restore(state)
        return self._merge(schedule, adapter, results[schedule.fillers :], weights)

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

    def _call(self, adapter: StepAdapter, part: Microbatch, weight: float, on_loss: OnLoss, is_last: bool) -> Result:
        parameters = parameters_of(self.loop.module) if self._trains else []

        def check_gradients() -> None:
            if marks != gradient_marks(parameters):
                raise MemGuardError(
                    f"memguard cannot finish this batch: {EDITS_GRADIENTS}, which loses those of its other "
                    'micro-batches. Do that outside the step, or leave keep_batches off and on_oom at "auto".'
                )

        def backward(loss: Tensor | None) -> None:
            forward.close()
            on_loss(loss)
            check_gradients()
            if loss is not None and (weight or self.loop.world_size > 1):  # A mean over nothing is not finite.
                self.stage.tracker.open_backward()
                adapter.backward(self.strategy.reaching_all(loss * weight) if is_last else loss * weight)
                marks[:] = gradient_marks(parameters)

        stopwatch = self.stage.tracker.meter.stopwatch()
        with self.reach.measuring(part.signature), ExitStack() as stack:
            if not is_last:
                stack.enter_context(self.strategy.no_sync())
            forward = stack.enter_context(ExitStack())
            forward.enter_context(self.strategy.refusing_collectives())
            marks = gradient_marks(parameters)
            result = adapter.run(part.build(), backward)
        check_gradients()
        stopwatch.stop()
        self._times.observe(part.signature, stopwatch)
        loss = None if result.loss is None else result.loss.detach()
        return replace(result, outputs=map_tensors(result.outputs, Tensor.detach), loss=loss)

    def _merge(self, schedule: Schedule, adapter: StepAdapter, results: list[Result], weights: list[float]) -> Result:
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
