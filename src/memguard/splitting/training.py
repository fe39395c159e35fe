"""Splitting training batches on the word of the gradient check, for as long as that holds, and telling the user.

1. ``keep_batches`` takes the fastest way that is exact: trimmed rows, else rows with their padding, else the whole
   batch. A way that has been ruled out stays so. ``on_oom="split"`` takes trimmed rows, exact or not.
2. A new verdict takes a check of all of a batch's rows. Later it is confirmed on a sample, ever more rarely.
3. It holds only for losses with an *outline* that it has seen, while the step makes no edit, and for batches that
   differ in no way that the checked one did not.
4. No verdict holds for a *novelty*, which no checked batch has had: a kind of operation anywhere in the graph, a place
   at which torch draws, or an output or a logged number that has so far been absent or zero.
5. Each loss is looked at before its backward. If the verdict does not hold for it, the batch is taken back and a new
   schedule is chosen.
"""

import gc
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from memguard.diagnostics.notices import Notices
from memguard.options import Options
from memguard.private.torch import BatchNorm, result_shapes, saved_by, without_modes
from memguard.rescue.state import State
from memguard.splitting.chance import Chance
from memguard.splitting.check import GradientCheck, Verdict
from memguard.splitting.microbatches import REDUCTIONS, Microbatch, Reduction, Rows, described, differ, weights_of
from memguard.splitting.runner import Runner, Schedule, StepChangedError
from memguard.splitting.step import CannotSplitError, Result, StepAdapter, is_scalar
from memguard.splitting.trials import TrialRunner, nodes_of

_MOST_SCHEDULES = 3  # By the verdict in force, by one for the same outline, and by a new check.
_FIRST_GAP, _LONGEST_GAP = 8, 128  # In batches.
_SEVERAL_TERMS = (
    "If the loss has several terms, sum each and divide it by a count from memguard.whole_batch(batch). To accept the "
    'error, pass on_oom="split".'
)

Outline = frozenset[Hashable]
_MEAN, _SUM = 1, 2  # A loss function's reduction.
#: The nodes that can switch a term on and off, and what they save of that.
_MASKS = {"MulBackward0": ("self", "other"), "WhereBackward0": ("condition",), "MaskedFillBackward0": ("mask",)}


class TrainingSplitter:
    """Splits the training batches of one run. Ranks in lockstep all go through it together."""

    def __init__(self, runner: Runner, options: Options, notices: Notices) -> None:
        self._runner, self._strategy, self._notices = runner, runner.strategy, notices
        self._verdicts = Verdicts(runner, options, notices)

    def run(self, rows: Rows | None, adapter: StepAdapter, *, is_hopeless: bool, is_sure: bool) -> Result | None:
        """None if the batch is to run whole. Unless it ``is_sure`` to be split, it is first measured."""
        may_split = self._verdicts.begin_batch(is_hopeless=is_hopeless) and rows is not None
        if self._strategy.on_any_rank(not may_split) or rows is None:
            return None
        adapter.prepare()
        self._strategy.begin_batch()
        rows.least_rows = 1 + (_batch_norm_in(self._runner.loop.module) is not None)
        for _ in range(_MOST_SCHEDULES if is_sure or self._is_too_large(rows, adapter) else 0):
            if (schedule := self._schedule(rows, adapter)) is None:
                break
            try:
                with _keeping_objects_young():
                    return self._run(schedule, adapter)
            except StepChangedError:
                continue
            except CannotSplitError as error:  # Such as a metric that is synced now and then. The verdict stands.
                tell_whole(self._notices, str(error), is_for_now=True)
                break
        return None

    def _is_too_large(self, rows: Rows, adapter: StepAdapter) -> bool:
        """By trial runs in the step's own precision."""
        runner, sample = self._runner, rows.sample()
        try:
            trials = TrialRunner(runner, adapter, rows, keeps_autocast=True)
            for part in (*rows.halves(sample, trims=False), sample):
                trials.run(part)
        except CannotSplitError:
            return False
        tracker = runner.stage.tracker
        return runner.planner.calls.step_bytes(rows.signature) > tracker.budget.hard_room_bytes - tracker.held_bytes

    def _schedule(self, rows: Rows, adapter: StepAdapter) -> Schedule | None:
        runner, verdicts = self._runner, self._verdicts
        parts = runner.cut(rows, trims=verdicts.trims) if runner.planner.knows_sizes else None
        is_fastest_whole = len(rows.rows) < 2 or (parts is not None and len(parts) == 1)
        is_due = not is_fastest_whole and verdicts.is_due(rows, parts)
        if self._strategy.on_any_rank(is_due):
            verdicts.check(rows, adapter, is_due=is_due)
            parts = None
        verdict = Verdict(("sum",)) if is_fastest_whole else verdicts.usable
        parts = (rows,) if is_fastest_whole or verdict is None else parts or runner.cut(rows, trims=verdict.trims)
        count, is_refused = self._strategy.most(len(parts), verdict is None)
        if count == 1 or is_refused or verdict is None:
            return None
        return Schedule(rows, parts, verdict.reductions[0], verdict.values, dummies=count - len(parts))

    def _run(self, schedule: Schedule, adapter: StepAdapter) -> Result:
        verdicts, is_split = self._verdicts, len(schedule.parts) > 1
        before = self._runner.edits.snapshot()
        outliner = Outliner(self._runner.chance, schedule)

        def on_loss(loss: Tensor | None, weight: float, is_last: bool, earlier: Sequence[Result]) -> None:
            outline = None
            if is_split and loss is not None:
                given = zip(earlier if is_last else (), schedule.parts, strict=False)  # Reading them may wait.
                outline = outliner.outline(loss, weight, is_last=is_last)
                verdicts.meet(loss, outline, [adapter.values(result, len(part.rows)) for result, part in given])
            has_changed = is_split and not verdicts.holds_for(outline, before, is_last=is_last)
            if self._strategy.on_any_rank(has_changed):
                raise StepChangedError

        try:
            result = self._runner.run(schedule, adapter, before, on_loss)
        except CannotSplitError:
            verdicts.warn_of_lasting_edit(before)
            raise
        if is_split:
            verdicts.tell()
        return result


class Verdicts:
    """The verdict in force on one run's training step."""

    def __init__(self, runner: Runner, options: Options, notices: Notices) -> None:
        #: None while a new one is needed.
        self.current: Verdict | None = None
        self._runner, self._options, self._notices = runner, options, notices
        self._accepts_errors = options.on_oom == "split"
        self._by_outline: dict[Outline, Verdict] = {}
        #: All that is no longer a novelty, and how the step's numbers are reduced.
        self._known: set[Hashable] = set()
        self._values: dict[str, Reduction] = {}
        self._trimming_fault: str | None = None
        self._is_ruled_out = False
        #: A check has covered the batch in hand.
        self._is_fresh = False
        self._batches = self._due_at = 0
        self._gap, self._deferred_gap = _FIRST_GAP, 1

    @property
    def usable(self) -> Verdict | None:
        """The current one, if batches may be split on its word."""
        verdict = self.current
        return verdict if verdict and verdict.reductions and (self._accepts_errors or not verdict.fault) else None

    @property
    def trims(self) -> bool:
        return self.usable.trims if self.usable else self._trimming_fault is None

    def begin_batch(self, *, is_hopeless: bool) -> bool:
        """Returns whether splitting it is worth a thought. One that cannot run whole always gets a check of its own."""
        self._batches, self._is_fresh = self._batches + 1, False
        is_waiting = self.current is not None and self.current.is_deferred and self._batches < self._due_at
        is_refused = self._is_ruled_out or is_waiting
        if is_hopeless and (is_refused or not (self._options.keep_batches or self._accepts_errors)):
            self.current = None
        return is_hopeless or not is_refused

    def is_due(self, rows: Rows, parts: Sequence[Microbatch] | None) -> bool:
        """Whether a check has to come before ``rows`` run as ``parts``."""
        if self._is_fresh:
            return False
        if (verdict := self.usable) is not None and parts:
            weights = [weights_of(reduction, rows, parts) for reduction in verdict.reductions[1:]]
            is_open = any(differ(each, weights_of(verdict.reductions[0], rows, parts), 1e-3) for each in weights)
            if is_open or (verdict.trims and not verdict.fault and not rows.padded_axes <= verdict.padded_axes):
                self.current = None
        return self.usable is None or (self._batches >= self._due_at and not self.usable.fault)

    def check(self, rows: Rows, adapter: StepAdapter, *, is_due: bool) -> None:
        """All ranks in lockstep call it, and those for which none ``is_due`` only match the others' calls."""
        runner, earlier, layer = self._runner, self.usable, _batch_norm_in(self._runner.loop.module)
        batch_norm = layer and f"BatchNorm ({layer}) takes each micro-batch for a batch"
        if batch_norm and not self._accepts_errors:
            return self.adopt(Verdict(fault=batch_norm))
        if self._options.loss_reduction == "mean":  # The user's way to have no trial runs.
            return self.adopt(Verdict(("mean",), self._accepts_errors, batch_norm, padded_axes=rows.padded_axes))
        with TrialRunner(runner, adapter, rows) as trials:
            if not is_due:
                return None
            check = GradientCheck(trials, rows, runner, self._values, accepts_errors=self._accepts_errors)
            if earlier is not None:
                again = check.verdict(earlier.reductions[:1], [earlier.trims], covers=False)
                if again.is_deferred or not again.fault:
                    return self._postpone()
                self._by_outline.clear()
            reduction, may_pad = self._options.loss_reduction, rows.can_keep_padding and not self._accepts_errors
            trimmings = ([False] if self._trimming_fault else [True, False]) if may_pad else [True]
            verdict = check.verdict(REDUCTIONS if reduction == "auto" else [reduction], trimmings, covers=True)
        self.adopt(replace(verdict, fault=f"{batch_norm}, {verdict.fault}") if layer and verdict.fault else verdict)
        if earlier is not None and (verdict.fault or not _is_alike(verdict, earlier)):
            headline = "warning: the gradient check finds that the step has changed."
            self._notices.notice("check_changed", headline, "Batches since the last check may have been approximate.")
        return None

    def adopt(self, verdict: Verdict) -> None:
        self.current, self._is_fresh = verdict, True
        self._values |= verdict.values
        if verdict.is_deferred:
            self._due_at = self._batches + self._deferred_gap
            self._deferred_gap = min(2 * self._deferred_gap, _LONGEST_GAP)
        else:
            self._postpone()
        if self.usable is None:
            self._is_ruled_out |= not verdict.is_deferred
            is_measured = bool(verdict.reductions) and not verdict.has_edit
            tell_whole(self._notices, str(verdict.fault), is_for_now=verdict.is_deferred, has_terms=is_measured)
        elif verdict.trimming_fault and not verdict.fault:
            self._trimming_fault = verdict.trimming_fault
            self._by_outline.clear()

    def meet(self, loss: Tensor, outline: Outline, values: Sequence[dict[str, Any]]) -> None:
        """Looks for a novelty, before ``holds_for``. ``values`` are those that other micro-batches have given."""
        met = {*(kind.__name__ for kind in set(map(type, nodes_of(loss)))), *self._runner.chance.sites_used}
        unknown = (item for each in values for item in each.items() if item[0] not in self._known)
        met.update(name for name, value in unknown if is_scalar(value) and value)
        if self._is_fresh:
            self._known |= met
        elif (met - self._known) & self._values.keys():  # Every verdict has guessed how that number is reduced.
            self._by_outline.clear()
        elif met - self._known:
            self._by_outline.pop(outline, None)

    def holds_for(self, outline: Outline | None, before: State, *, is_last: bool) -> bool:
        """For one call of the step, which has no outline without a loss. If not, the verdict is replaced or dropped."""
        verdict, finder = self.usable, self._runner.edits
        assert verdict is not None
        edits = [] if verdict.fault else finder.since(before, only_lasting=not is_last)
        if outline is None:
            self.adopt(Verdict(fault="the step gave no loss", is_deferred=True))
        elif not self._is_fresh:
            self.current = None if edits else self._by_outline.get(outline)
        elif (edit := finder.unlike_cache(edits)) is not None:
            self.adopt(replace(verdict, fault=finder.described(edit), has_edit=True))
        else:
            finder.accept_as_scratch(edits)
            self._by_outline[outline] = verdict
        return _is_alike(self.usable, verdict)

    def warn_of_lasting_edit(self, before: State) -> None:
        """For a call that is being taken back. Parameters are too large to copy before each batch."""
        if (edit := next(before.edited_parameters(), None)) is not None:
            headline = f"warning: {self._runner.edits.described(edit)}, and for this one batch it does so twice."
            self._notices.notice("check_changed", headline)

    def tell(self) -> None:
        """How a batch has been split."""
        verdict = self.usable
        assert verdict is not None
        details = [f"The loss is {described(verdict.reductions[0])}."]
        if verdict.fault is not None:
            headline = f"warning: a split batch's gradient is approximate: {verdict.fault}."
            self._notices.notice("approximate", headline, *details, "If it is not, pass loss_reduction.", once=True)
            return
        if self._trimming_fault and not verdict.trims:
            details.append(f"Trimmed rows would be faster, but {self._trimming_fault}. The model sees its padding.")
        if verdict.rounded_error is not None:
            details.append(f"In 16 bits that cannot be checked closely: it was up to {verdict.rounded_error:.1%} off.")
        batches = "each batch" if self._options.keep_batches else "a batch that is too large"
        headline = f"{batches} runs as micro-batches of {'trimmed' if verdict.trims else 'untrimmed'} rows."
        is_shared = self._options.keep_batches
        self._notices.notice("split", headline, *details, once_for=verdict.trims, by_all_ranks=is_shared)

    def _postpone(self) -> None:
        self._due_at, self._gap = self._batches + self._gap, min(4 * self._gap, _LONGEST_GAP)


def tell_whole(notices: Notices, fault: str, *, is_for_now: bool = False, has_terms: bool = False) -> None:
    headline = f"{'this batch runs' if is_for_now else 'batches run'} whole, and not as micro-batches: {fault}."
    detail = "A whole batch that is too large for the GPU is recomputed, or uses the host."
    remedy = [_SEVERAL_TERMS] if has_terms else []
    notices.notice("whole", headline, detail, *remedy, once_for=is_for_now)


@contextmanager
def _keeping_objects_young() -> Iterator[None]:
    """A batch's snapshot has thousands. If they reached the oldest generation, every few batches would set off a full
    garbage collection, which takes as long as a step."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        if gc.isenabled():
            gc.collect(1)


def _batch_norm_in(module: nn.Module) -> str | None:
    """The name of a layer that normalises by its batch's statistics."""
    layers = (item for item in module.named_modules() if isinstance(item[1], BatchNorm))
    return next((name for name, layer in layers if layer.training or layer.running_mean is None), None)


def _is_alike(verdict: Verdict | None, other: Verdict | None) -> bool:
    """Whether a schedule that was made by ``other`` is also one by ``verdict``."""
    return bool(verdict and other and other.reductions[0] in verdict.reductions and verdict.trims == other.trims)


class Outliner:
    """Outlines how one batch's losses were put together, which shows cheaply that the step has changed. An outline has:

    1. The operations on single numbers that end in the loss, from the reductions on, and their factors' magnitudes.
    2. The random generators that were drawn on, since what mixes the inputs is not in the graph. Also which inputs
       the batch has, and whether it has tokens: a mean over none of them is no longer a mean.
    3. For the last loss, the *uneven* divisors. What a mean divides by should follow its micro-batch's weight, or else
       be the same in all. A rare class's weight breaks that, and so does a row that the loss leaves out.
    4. For the last loss, whether each mask on a term has been on, off or both. No check can vouch for a term that was
       masked throughout.
    """

    def __init__(self, chance: Chance, schedule: Schedule) -> None:
        self._chance, self._contents = chance, schedule.whole.contents
        #: The layout has counted the labels, so there is no need to wait for the device's count.
        self._counts_tokens = str(schedule.reduction).startswith("token")
        #: By their place in the graph: each divisor with its micro-batch's weight, and each mask's any() and all().
        self._divisors: dict[Hashable, list[tuple[Tensor | float, float]]] = defaultdict(list)
        self._masks: dict[Hashable, list[Tensor | bool]] = defaultdict(list)

    def outline(self, loss: Tensor, weight: float, *, is_last: bool) -> Outline:
        found: set[Hashable] = {self._chance.generators_used(), self._contents}
        for place, node in enumerate(nodes_of(loss, _is_scalar)):
            scalars = [child for child, _ in node.next_functions if child is not None and _is_scalar(child)]
            found.add((_name(node), tuple(map(_name, scalars)), _magnitude(node)))
            if weight and (divisor := self._divisor(node)) is not None:
                self._divisors[_name(node), place].append((divisor, weight))
        for place, node in enumerate(nodes_of(loss, lambda node: node.name() in _MASKS or _is_scalar(node))):
            self._masks[_name(node), place] += _states_of_masks(node)
        if is_last:
            found.update(place for place, seen in self._divisors.items() if _is_uneven(seen))
            found.update((place, bool(state)) for place, states in self._masks.items() for state in states)
        return frozenset(found)

    def _divisor(self, node: Any) -> Tensor | float | None:
        if node.name().startswith("MeanBackward"):
            return float(saved_by(node, "self_sym_numel"))
        if node.name().startswith("NllLoss") and saved_by(node, "reduction") == _MEAN:
            return None if self._counts_tokens and _saved(node, "weight") is None else _saved(node, "total_weight")
        return _saved(node, "other") if node.name() == "DivBackward0" else None


def _states_of_masks(node: Any) -> Iterator[Tensor | bool]:
    """Without waiting for the device. A sum over no rows, or over no labels, counts as masked."""
    if node.name() == "SumBackward0":
        yield all(saved_by(node, "self_sym_sizes"))
    is_sum_over_labels = node.name().startswith("NllLoss") and saved_by(node, "reduction") == _SUM
    for name in ("total_weight",) if is_sum_over_labels else _MASKS.get(node.name(), ()):
        if (mask := _saved(node, name)) is not None and mask.layout is torch.strided and not _is_number(mask):
            yield from (mask.any(), mask.all())


def _is_scalar(node: Any) -> bool:
    """A tensor of shape (1,) may be the rows of a micro-batch of one."""
    return not all(result_shapes(node))


def _name(node: Any) -> object:
    """Each graph that torch.compile makes has a class of its own, and all have one name."""
    return type(node) if node.name() == "CompiledFunctionBackward" else str(node.name())


def _saved(node: Any, name: str) -> Tensor | None:
    """A constant that the node keeps for backward, unless checkpointing would have to compute it again."""
    value: Tensor | None = saved_by(node, name)
    return None if value is None or value.requires_grad else value


def _is_number(constant: Tensor) -> bool:
    """Whether it may be one of Python's."""
    return constant.is_cpu and constant.dtype.itemsize == 8 and constant.numel() == 1


def _number(value: Tensor | float) -> float:
    with without_modes():  # A mode would be handed Python's number in place of its tensor.
        return float(value)


def _magnitude(node: Any) -> int | None:
    """Of a term's weight, so that one which grows from nothing is checked again as it comes to matter."""
    factor = _saved(node, "other") if node.name() == "MulBackward0" else None
    return math.frexp(abs(_number(factor)) or 1e-300)[1] // 3 if factor is not None and _is_number(factor) else None


def _is_uneven(seen: list[tuple[Tensor | float, float]]) -> bool:
    divisors = [_number(divisor) for divisor, _ in seen]
    ratios = [divisor / weight for divisor, (_, weight) in zip(divisors, seen, strict=True)]
    return all(differ(values[1:], values[:-1], 1e-4) for values in (divisors, ratios))
