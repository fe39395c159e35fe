"""Running a batch's micro-batches, by a schedule that nothing changes, and taking them back.

1. Each micro-batch is an ordinary pass, with the reserve, recomputing and operator retry.
2. Until the last backward begins, the batch can still be *taken back*: the calls that have trained are made again, with
   the same random numbers and the opposite weights. That needs no copy of the gradients, and works wherever they are.
3. An *edit* is what a call changes in the model, its optimizers or their schedulers. It would be made once for each
   micro-batch, so a step that makes one is not split.
4. Two things are no edits. torchmetrics' states add up over micro-batches as they should. And *scratch* is an attribute
   that every call overwrites, such as a layer's attention weights or a table of positions.
"""

import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from memguard.batches.tensors import map_tensors, tensors_in
from memguard.diagnostics.notices import Notices, is_from_signal_handler
from memguard.diagnostics.oom import is_oom
from memguard.errors import MemGuardError
from memguard.loop import Loop
from memguard.memory.footprint import parameters_of
from memguard.private import torchmetrics
from memguard.private.lightning import METRIC_NAMES
from memguard.private.torch import CALL_OVERRIDE, composable_state_class, is_saved_buffer, own_parameters, version_of
from memguard.rescue.stage import Stage
from memguard.rescue.state import Edit, State
from memguard.splitting.chance import Chance
from memguard.splitting.microbatches import Microbatch, Reduction, Rows, differ, weights_of
from memguard.splitting.planner import MicrobatchPlanner
from memguard.splitting.step import CannotSplitError, Merger, Result, RowsError, StepAdapter, part_of
from memguard.splitting.strategy import Strategy

EDITS_GRADIENTS = "the step clears or changes gradients itself"
#: What recomputing and Lightning set on a module for their own use.
_MACHINERY = (CALL_OVERRIDE, "forward", METRIC_NAMES)
#: Sees a loss before its backward, with its weight and whether it is the batch's last.
OnLoss = Callable[[Tensor | None, float, bool], None]
#: It also sees what the batch's earlier micro-batches gave.
Inspect = Callable[[Tensor | None, float, bool, Sequence[Result]], None]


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
    #: How many micro-batches go first to no effect, since other ranks in lockstep have more micro-batches.
    dummies: int = 0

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
        self.planner = MicrobatchPlanner(stage, loop.module, is_timed=is_timed)
        self._notices, self._trains = notices, stage.name == "train"

    def cut(self, rows: Rows, *, trims: bool) -> tuple[Microbatch, ...]:
        """Into the micro-batches that are predicted to take the least time within the budget."""
        with self.stage.tracker.meter.unwatched():
            return tuple(rows.cut(self.planner.cutter(rows.signature), trims=trims))

    def run(self, schedule: Schedule, adapter: StepAdapter, before: State, inspect: Inspect = _ignore) -> Result:
        """Where it raises ``CannotSplitError``, the batch has been taken back, and the model is as ``before``."""
        results, dummies = list[Result](), schedule.dummies
        calls = [(schedule.parts[-1], 0.0)] * dummies + [*zip(schedule.parts, schedule.weights(), strict=True)]
        # FSDP2 may have moved unsynced gradients there meanwhile.
        unset = [] if self.strategy.sharded else [p for p in parameters_of(self.loop.module) if p.grad is None]

        def before_backward(loss: Tensor | None, weight: float, is_last: bool) -> None:
            inspect(loss, weight, is_last, results[dummies:])
            if is_last:  # Where a rank that does not split syncs its logs.
                adapter.publish_logs(results[dummies:], schedule.weights, len(schedule.whole.rows))

        def run_calls(count: int, sign: int, on_loss: OnLoss) -> None:
            sharing = self.chance.sharing()
            for index, (part, weight) in enumerate(calls[:count]):
                with part_of(schedule.whole.batch, is_trial=sign < 0), self.stage.microbatch(part.signature), sharing():
                    results.append(self._call(adapter, part, sign * weight, on_loss, is_last=index + 1 == len(calls)))
                if index < dummies:
                    self.edits.restore(before)

        with torchmetrics.ungrouped(self.loop.module.modules()):
            try:
                run_calls(len(calls), 1, before_backward)
            except CannotSplitError as error:
                if results and self.strategy.is_in_lockstep and not isinstance(error, StepChangedError):
                    raise MemGuardError(f"memguard cannot finish this batch in micro-batches: {error}.") from error
                kind, reason = type(error), str(error)  # Its traceback holds the failed call's tensors.
            else:
                return self._merge(schedule, adapter, results[dummies:])
            self.edits.restore(before)
            run_calls(count := len(results) * self._trains, -1, _ignore)
            self.edits.restore(before)
        losses = [float(each.loss or 0) for each in results[: 2 * count]]
        if differ(losses[:count], losses[count:], 1e-3):
            headline = "warning: the step gave other losses when run again, so this batch's update is approximate."
            self._notices.notice("check_changed", headline, "Keep its random generators and counters in the model.")
        for parameter in unset:
            parameter.grad = None
        raise kind(reason)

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
        with self.planner.calls.measuring(part.signature), ExitStack() as unsynced, ExitStack() as forward:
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
        self.planner.times.observe(part.signature, stopwatch)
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
    return [None if gradient is None else (id(gradient), version_of(gradient)) for gradient in gradients]


class Edits:
    """Finds the edits of one model's steps, and puts the model back."""

    def __init__(self, loop: Loop, strategy: Strategy) -> None:
        self._loop, self._strategy, self._opaque = loop, strategy, (*loop.opaque, DataLoader, composable_state_class())
        self._schedulers = _schedulers_of(loop.optimizers)
        self._scratch: set[tuple[int, str]] = set()

    def snapshot(self) -> State:
        self._strategy.reshard()
        roots = [self._loop.module, *self._loop.optimizers, *self._schedulers]
        return State(roots, self._loop.device, opaque=self._opaque)

    def restore(self, state: State) -> None:
        self._strategy.reshard()
        state.restore()
        torch.clear_autocast_cache()  # Inside an autocast around the call, it would keep the casts of the weights.

    def since(self, state: State, *, only_lasting: bool = False) -> list[Edit]:
        """Those that are not known to be scratch. The lasting ones cannot be put back, and are found with no wait."""
        edits = state.edited_parameters() if only_lasting else state.edits()
        return [edit for edit in edits if not self._is_harmless(edit)]

    def unlike_scratch(self, edits: Sequence[Edit]) -> Edit | None:
        """One that is kept in checkpoints, or that the model's own hooks may read after the step."""
        for edit in edits:
            owner: Any = edit.owner
            if edit.kind != "attribute":
                return edit
            if is_saved_buffer(owner, edit.name):
                return edit
            if owner is self._loop.module and tensors_in(vars(owner).get(edit.name)):
                return edit
        return None

    def unlike_cache(self, edits: Sequence[Edit]) -> Edit | None:
        """Also one that sets no tensor, as a counter does. Trial runs can tell that more surely."""
        others = (edit for edit in edits if not tensors_in(getattr(edit.owner, edit.name, None)))
        return self.unlike_scratch(edits) or next(others, None)

    def accept_as_scratch(self, edits: Sequence[Edit]) -> None:
        self._scratch.update((id(edit.owner), edit.name) for edit in edits)

    def described(self, edit: Edit) -> str:
        """A clause for a notice."""
        names = {id(module): name for name, module in self._loop.module.named_modules()}
        if id(edit.owner) not in names:
            return "the step changes an optimizer or a scheduler"
        return f"the step changes {'.'.join(filter(None, (names[id(edit.owner)], edit.name)))}"

    def _is_harmless(self, edit: Edit) -> bool:
        owner: Any = edit.owner
        is_unsharded = self._strategy.sharded and edit.kind == "attribute" and edit.name in own_parameters(owner)
        is_known = (id(owner), edit.name) in self._scratch or edit.name in _MACHINERY
        is_scratch = edit.kind == "attribute" and is_known
        return bool(is_unsharded or is_scratch or isinstance(owner, torchmetrics.metric_classes()))


def _schedulers_of(optimizers: Sequence[object]) -> list[dict[str, Any]]:
    """Their attributes. An optimizer has no reference to its schedulers, and only some loops know them."""
    holders = gc.get_referrers(*optimizers) if optimizers else []
    tables = (holder if isinstance(holder, dict) else getattr(holder, "__dict__", {}) for holder in holders)
    return [table for table in tables if "base_lrs" in table]
