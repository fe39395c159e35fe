"""The gradient check: would this step's gradient survive a split?

It has one test. A group of rows is run together and in two halves, and under some reduction the halves' gradients
must add up to the group's in every module.

1. The first group is a sample of unlike rows, with all of the batch's padding. It shows the reduction, and whether the
   halves may be trimmed.
2. A check that *covers* its batch goes on to groups that together hold every row. Each row is then seen in parts of
   two sizes, so a class or a term that only it has cannot slip past.
3. If no reduction passes and the error is to be accepted, the least wrong one may have another scale than the loss.
   Some rows are then run once and doubled, which leaves their statistics alone, and doubles only a sum's gradient.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain

import numpy as np
from torch import Tensor

from memguard.batches.tensors import map_tensors
from memguard.splitting.microbatches import (
    REDUCTIONS,
    Microbatch,
    Reduction,
    Rows,
    UsersRows,
    differ,
    nearest,
    weights_of,
)
from memguard.splitting.planner import Floats
from memguard.splitting.runner import Runner
from memguard.splitting.step import CannotSplitError, RowsError
from memguard.splitting.trials import Trial, TrialRunner


@dataclass(frozen=True)
class _Precision:
    """What rounding may do to the gradient of a module."""

    tolerance: float
    #: An error up to this passes if a change of ``nudge`` in the input does about as much, as in a long CTC lattice.
    most_noise: float
    nudge: float
    #: A gradient below this share of the largest module's may be zero but for rounding.
    floor: float


_FULL, _ROUNDED = _Precision(1e-3, 0.02, 2**-18, 1e-3), _Precision(0.05, 0.15, 2**-7, 3e-2)


@dataclass(frozen=True)
class Verdict:
    """How a step may be split."""

    #: The loss's reduction, and then those that the check could not tell from it. Without any, it cannot be split.
    reductions: tuple[Reduction, ...] = ()
    trims: bool = False
    #: Why a split is not exact, and why a trimmed one is not. They are clauses for a notice.
    fault: str | None = None
    trimming_fault: str | None = None
    #: The step edits the model's state.
    has_edit: bool = False
    #: The fault may be this batch's alone.
    is_deferred: bool = False
    #: The largest error, if the step computes in 16 bits, where a small inexactness does not show.
    rounded_error: float | None = None
    #: The axes along which the batch had padding.
    padded_axes: frozenset[str] = frozenset()
    #: How each number that the step returns or logs is reduced.
    values: dict[str, Reduction] = field(default_factory=dict)


@dataclass(frozen=True)
class _Comparison:
    """A group of rows, together and in halves."""

    group: Microbatch
    halves: list[Microbatch]
    together: Trial
    apart: list[Trial]
    #: Under each reduction: the worst module's relative error and its name, and the error of the whole gradient.
    worst: dict[Reduction, tuple[float, str]]
    overall: dict[Reduction, float]

    def miss(self, reduction: Reduction, read: Callable[[Trial], float]) -> float:
        """How far the halves' values are from adding up to the group's."""
        weights = weights_of(reduction, self.group, self.halves)
        combined = sum(weight * read(trial) for weight, trial in zip(weights, self.apart, strict=True) if weight)
        return _finite(abs(combined - read(self.together)) / (abs(read(self.together)) or 1))


class GradientCheck:
    """One check of one batch."""

    def __init__(
        self, trials: TrialRunner, rows: Rows, runner: Runner, values: dict[str, Reduction], *, accepts_errors: bool
    ) -> None:
        """``values`` are those of the last verdict, and stand wherever this batch does not tell."""
        self._trials, self._rows, self._runner, self._accepts_errors = trials, rows, runner, accepts_errors
        self._run, self._values = cache(trials.run), values
        self._samples = [rows.sample(), rows.sample(is_smallest=True)]
        self._noise = 0.0

    def verdict(self, reductions: Sequence[Reduction], trimmings: Sequence[bool], *, covers: bool) -> Verdict:
        """The first of ``trimmings`` under which one of ``reductions`` is exact, or else the last."""
        verdict = Verdict()
        for trims in trimmings:
            try:
                verdict = replace(self._judge(reductions, trims=trims, covers=covers), trimming_fault=verdict.fault)
            except RowsError as error:
                if verdict.reductions and not error.is_oom:  # A model may take its mask's width from the lengths.
                    fault = f"with trimmed rows {verdict.fault}, and with their padding {error}"
                    return Verdict(fault=fault)
                verdict = Verdict(fault=str(error), is_deferred=True)
            except CannotSplitError as error:
                return Verdict(fault=str(error))
            if verdict.fault is None or self._trials.edit:
                break
        if self._trials.edit:
            fault = ", and ".join(filter(None, (self._trials.edit, verdict.fault)))
            return replace(verdict, fault=fault, is_deferred=False, has_edit=True)
        return verdict

    def _judge(self, reductions: Sequence[Reduction], *, trims: bool, covers: bool) -> Verdict:
        sample = self._compare_sample(reductions, trims=trims)
        has_others = len(sample.group.rows) < len(self._rows.rows)
        limit = partial(self._runner.planner.trial_share, self._rows.signature)
        groups = self._rows.cover(limit, trims=trims) if covers and has_others else ()
        later = (self._compare(group, self._rows.halves(group, trims=trims), reductions) for group in groups)
        passing, made = list(reductions), []
        for comparison in chain([sample], later):
            made.append(comparison)
            if not (passing := self._passing(comparison, passing)) or self._trials.edit:
                break
        if passing:
            best = nearest({r: sum(c.worst[r][0] + c.miss(r, lambda trial: trial.loss) for c in made) for r in passing})
        else:  # By the whole gradient and the loss, so that one small module cannot change the loss's scale.
            alike = self._of_like_scale(sample.halves[-1], reductions) or reductions
            best = nearest({r: sum(c.overall[r] + c.miss(r, lambda trial: trial.loss) for c in made) for r in alike})
        error, module = max(comparison.worst[best] for comparison in made)
        seeing = [comparison for comparison in made if comparison.together.sketch.any()]
        weights = {r: [w for c in seeing for w in weights_of(r, c.group, c.halves)] for r in (best, *passing)}
        size = f"{error:.1%} off" if math.isfinite(error) else "not finite"
        if covers and not seeing:
            raise RowsError("every gradient is zero, so the gradient check shows nothing")
        fault = None if passing else f"a checked split's gradient is {size} in {module or 'the model itself'}"
        if trims and any(half.drawn.bounds != sample.together.drawn.bounds for half in sample.apart):
            fault = fault or "a random choice depends on the batch's size"
        numbers = {name: value for comparison in made for name, value in comparison.together.values.items()}
        likeliest = {name: _likeliest(value, best) for name, value in numbers.items()} | self._values
        return Verdict(
            reductions=tuple(r for r in weights if not differ(weights[r], weights[best], 1e-4)),
            trims=trims,
            fault=fault,
            rounded_error=error if self._trials.is_rounded else None,
            padded_axes=self._rows.padded_axes,
            values={name: _reduction_of(name, made, guess) for name, guess in likeliest.items()},
        )

    def _of_like_scale(self, part: Microbatch, reductions: Sequence[Reduction]) -> list[Reduction]:
        """The sum or the means, or none if doubling ``part`` does not tell."""
        if not self._accepts_errors or isinstance(self._rows, UsersRows):
            return []
        doubled = self._rows.take(part.rows * 2, trims=True)
        try:
            once, twice = (np.linalg.norm(self._run(each).sketch) for each in (part, doubled))
        except RowsError:
            return []
        return [r for r in reductions if math.isclose(twice, once * (2 if r == "sum" else 1), rel_tol=0.1)]

    def _compare_sample(self, reductions: Sequence[Reduction], *, trims: bool) -> _Comparison:
        try:
            self._run(self._samples[0])
        except RowsError as error:
            if not error.is_oom or len(self._samples) == 1:
                raise
            del self._samples[0]
        sample = self._samples[0]
        halves = self._rows.halves(sample, trims=trims)
        while len(halves) > 1 and self._runner.chance.learn(self._run(sample).drawn, self._run(halves[0]).drawn):
            self._run.cache_clear()
        return self._compare(sample, halves, reductions)

    def _compare(self, group: Microbatch, halves: list[Microbatch], reductions: Sequence[Reduction]) -> _Comparison:
        if len(halves) < 2:
            raise RowsError("the batch has too few examples for the gradient check")
        together, *apart = map(self._run, (group, *halves))
        if not np.isfinite(together.sketch).all():
            raise RowsError("the gradient of some of the batch's examples is not finite")
        worst, overall = {}, {}
        for reduction in reductions:
            weights = weights_of(reduction, group, halves)
            combined = sum(weight * trial.sketch for weight, trial in zip(weights, apart, strict=True) if weight)
            worst[reduction] = self._worst_module(together.sketch, combined - together.sketch)
            size = np.linalg.norm(together.sketch) or 1
            overall[reduction] = _finite(float(np.linalg.norm(combined - together.sketch) / size))
        return _Comparison(group, halves, together, apart, worst, overall)

    def _passing(self, comparison: _Comparison, reductions: Sequence[Reduction]) -> list[Reduction]:
        precision, least = self._precision, min(comparison.worst[reduction][0] for reduction in reductions)
        if self._tolerance < least < precision.most_noise:
            sketch, group = comparison.together.sketch, self._nudged(comparison.group)
            self._noise = max(self._noise, self._worst_module(sketch, self._run(group).sketch - sketch)[0])
            if self._tolerance < least:  # Rounding may have fallen on the other side of a ReLU's kink in a half.
                comparison = self._compare(group, [*map(self._nudged, comparison.halves)], reductions)
        return [reduction for reduction in reductions if comparison.worst[reduction][0] <= self._tolerance]

    @property
    def _precision(self) -> _Precision:
        return _ROUNDED if self._trials.is_rounded else _FULL

    @property
    def _tolerance(self) -> float:
        return min(max(self._precision.tolerance, 4 * self._noise), self._precision.most_noise)

    def _nudged(self, part: Microbatch) -> Microbatch:
        def nudge(tensor: Tensor) -> Tensor:
            return tensor * (1 - self._precision.nudge) if tensor.is_floating_point() else tensor

        return replace(part, build=lambda: map_tensors(part.build(), nudge))

    def _worst_module(self, sketch: Floats, difference: Floats) -> tuple[float, str]:
        starts = list(self._trials.modules.values())
        sizes, misses = (np.sqrt(np.add.reduceat(vector**2, starts)) for vector in (sketch, difference))
        errors = misses / np.maximum(sizes, self._precision.floor * (sizes.max() or 1))
        return max(zip(map(_finite, errors.tolist()), self._trials.modules, strict=True))


def _likeliest(number: float, of_loss: Reduction) -> Reduction:
    """Where nothing tells, a whole number is a count."""
    return "sum" if isinstance(number, int) else "mean" if of_loss == "sum" else of_loss


def _reduction_of(name: str, comparisons: Sequence[_Comparison], likeliest: Reduction) -> Reduction:
    """Of a number that the step returns or logs."""
    known = [c for c in comparisons if all(name in trial.values for trial in (c.together, *c.apart))]
    return nearest({r: sum(c.miss(r, lambda t: t.values[name]) for c in known) for r in (likeliest, *REDUCTIONS)})


def _finite(error: float) -> float:
    return error if math.isfinite(error) else math.inf
