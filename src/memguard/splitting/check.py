"""The gradient check: would this step's gradient survive a split? A few examples are run together and apart."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from memguard.batches.tensors import map_tensors
from memguard.diagnostics.notices import is_from_signal_handler
from memguard.diagnostics.oom import is_oom
from memguard.execution.failures import drop_traceback
from memguard.memory.meter import Meter
from memguard.splitting.attributes import outline_of
from memguard.splitting.collectives import Collectives
from memguard.splitting.job import Job
from memguard.splitting.microbatches import Microbatch, Splitter
from memguard.splitting.reduction import Reduction
from memguard.splitting.rollback import Rollback
from memguard.splitting.trials import Sketch, Trials, batch_norm_in

TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.15
# Rounding alone moves the gradient of a long CTC or transducer lattice past the tolerance. An error up to this passes
# if changing the input's last digits does about as much.
_MOST_NOISE = 0.02
_SAMPLE_SIZES = (5, 3, 2)
# In batches. A loss may change at any step, but a check takes about as long as four small steps, and waits for the
# device. That matters where every batch is split.
_LONGEST_GAP, _LONGEST_GAP_KEEPING = 8, 128
_STATEFUL = "the step's loss changes from one call to the next, as with a counter that the step advances"
_TOO_FEW, _NO_GRADIENT = "the batch has too few examples", "the sample's gradient is zero or not finite"


@dataclass(frozen=True)
class Verdict:
    has_passed: bool
    #: Why a split is not exact, apart from what was measured.
    reason: str | None = None
    #: The best weighting, its relative error in the worst module, and that module. None if nothing was measured.
    kind: str | None = None
    error: float | None = None
    module: str = ""
    #: The check ran in 16 bits, where a small inexactness does not show.
    is_rounded: bool = False
    #: The weightings that explain the sample as well as the best.
    rivals: tuple[str, ...] = ()
    #: The step reached a collective, so this rank must not split it.
    has_collectives: bool = False
    #: Nothing could be measured on this batch, through no fault of the step's.
    is_deferred: bool = False
    #: It passed this many batches ago and fails now, and some batches in between were split on its word.
    doubted_batches: int = 0

    @property
    def measurement(self) -> str:
        """A clause for a notice."""
        if self.error is None:
            return "its error could not be measured"
        size = f"{self.error:.1%} off" if math.isfinite(self.error) else "not finite"
        return f'under the best loss_reduction ("{self.kind}") a sample\'s gradient is {size} in {self.module}'

    @property
    def wants_another_sample(self) -> bool:
        is_near = self.error is None or (self.error < _MOST_NOISE and self.reason is None)
        return is_near and not (self.has_passed or self.has_collectives)

    @property
    def why(self) -> str:
        """A split is not exact."""
        return f"{self.reason}, and {self.measurement}" if self.reason else self.measurement

    @property
    def doubts(self) -> tuple[str, str]:
        """A notice, for when there are ``doubted_batches``."""
        detail = f"Batches that were split among the last {self.doubted_batches} may have approximate gradients."
        return "warning: the gradient check finds that the loss has changed.", detail


class GradientCheck:
    """With ``keeps_batches``, BatchNorm does not fail it."""

    def __init__(
        self,
        module: nn.Module,
        splitter: Splitter,
        reduction: Reduction,
        rollback: Rollback,
        collectives: Collectives,
        meter: Meter,
        trials: Trials,
        *,
        keeps_batches: bool,
    ) -> None:
        #: The batch count at the first split since the last check, if that passed.
        self._trusted_at: int | None = None
        self._module, self._splitter, self._reduction, self._rollback = module, splitter, reduction, rollback
        self._collectives, self._meter, self._trials, self._keeps_batches = collectives, meter, trials, keeps_batches
        self._last: Verdict | None = None
        self._due_at, self._gap = 0, 1
        self._outline: frozenset[str] | None = None

    @property
    def is_in_lockstep(self) -> bool:
        return self._trials.is_in_lockstep

    def enter_lockstep(self, is_true_on_any: Callable[[bool], bool]) -> None:
        """From now on every rank calls ``verdict`` at the same point, and their trial runs send collectives."""
        self._trials.enter_lockstep(is_true_on_any)
        self.make_due()

    def make_due(self) -> None:
        self._due_at = 0

    def knows(self, loss: Tensor) -> bool:
        """Whether ``loss`` ends in the operations of the first one since the last check. If not, a check is due."""
        if self.is_in_lockstep or self._collectives.were_seen or not self._reduction.may_run_trials:
            return True
        outline = outline_of(loss)
        self._outline = outline if self._outline is None else self._outline
        if outline != self._outline:
            self._due_at, self._trusted_at = 0, None
        return outline == self._outline

    def verdict(self, job: Job, parts: Sequence[Microbatch], count: int) -> Verdict:
        """On running ``job`` as ``parts``. ``count`` is the number of batches so far."""
        verdict = self._last or Verdict(True)
        is_due = self._last is None or count >= self._due_at or bool(self._rival(verdict, job, parts))
        if self._reduction.may_run_trials and self._trials.on_any_rank(is_due):
            verdict = self._renew(job, parts, count)
        elif verdict.has_passed and self._trusted_at is None:
            self._trusted_at = count
        if rival := self._rival(verdict, job, parts):
            return replace(verdict, has_passed=False, reason=f'no sample tells "{verdict.kind}" from "{rival}"')
        if not self._keeps_batches and (name := batch_norm_in(self._module)) is not None:
            return replace(verdict, has_passed=False, reason=f"BatchNorm ({name}) takes each micro-batch for a batch")
        if (name := self._rollback.edited_parameter) is not None:
            return replace(verdict, has_passed=False, reason=f"the step edits a parameter ({name})")
        return verdict

    def _renew(self, job: Job, parts: Sequence[Microbatch], count: int) -> Verdict:
        earlier, self._outline = self._last, None
        verdict = _narrowed(self._measure(job, has_outliers=False), earlier)
        is_open = self._trials.on_any_rank(bool(self._rival(verdict, job, parts)))
        if is_open and (wider := self._measure(job, has_outliers=True)).error is not None:
            verdict = _narrowed(wider, verdict)
        longest_gap = _LONGEST_GAP_KEEPING if self._keeps_batches else _LONGEST_GAP
        self._due_at, self._gap = count + self._gap, min(2 * self._gap, longest_gap)
        self._last = None if verdict.error is None else verdict  # That may be this batch's fault.
        if verdict.kind is not None:
            self._reduction.adopt(verdict.kind)
        trusted_at, self._trusted_at = self._trusted_at, None
        if trusted_at is None or earlier is None or verdict.error is None:
            return verdict
        has_changed = not verdict.has_passed or earlier.kind not in verdict.rivals
        return replace(verdict, doubted_batches=(count - trusted_at) * has_changed)

    def _rival(self, verdict: Verdict, job: Job, parts: Sequence[Microbatch]) -> str | None:
        """A weighting that the samples could not tell from the best, and that differs from it on this batch."""
        assert job.whole is not None
        if not verdict.has_passed or verdict.kind is None or len(verdict.rivals) < 2:
            return None
        weightings = self._reduction.candidates(job.whole, parts)
        tolerance = _ROUNDED_TOLERANCE if verdict.is_rounded else TOLERANCE / 10
        return next((k for k in verdict.rivals if _differ(weightings[verdict.kind], weightings[k], tolerance)), None)

    def _measure(self, job: Job, *, has_outliers: bool) -> Verdict:
        assert job.whole is not None
        verdicts, tried = [], set()
        # One kink of a ReLU on which rounding falls differently makes a small error, which another sample lacks.
        for size in _SAMPLE_SIZES:
            with self._meter.unwatched():
                sample = self._splitter.sample(job.whole, size, has_outliers=has_outliers)
            if self.is_in_lockstep:  # One rank cannot try again by itself, so the step keeps the precision it has.
                verdict = self._compare(job, *(sample or (job.whole, [job.whole] * 2)), keeps_autocast=True)
                verdicts.append(verdict if sample else _not_run(_TOO_FEW))
            elif sample is not None and sample[0].rows not in tried:
                tried.add(sample[0].rows)
                verdicts.append(self._try_precisions(job, *sample))
            if verdicts and not self._trials.on_any_rank(verdicts[-1].wants_another_sample):
                break
        measured = [verdict for verdict in verdicts if verdict.error is not None]
        settled = (verdict for verdict in verdicts if not verdict.wants_another_sample)
        return next(settled, (measured or verdicts or [_not_run(_TOO_FEW)])[0])

    def _try_precisions(self, job: Job, together: Microbatch, parts: list[Microbatch]) -> Verdict:
        for keeps_autocast in (False, True):  # Some kernels exist only in 16 bits.
            try:
                return self._compare(job, together, parts, keeps_autocast=keeps_autocast)
            except Exception as error:
                if is_from_signal_handler(error):
                    raise
                problem, is_too_large = f"a trial run raised {type(error).__name__}", is_oom(error)
                drop_traceback(error)
            self._collectives.check_all_were_seen()
            if self._collectives.was_refused:
                return Verdict(False, "the step holds a collective", has_collectives=True, is_deferred=True)
            if is_too_large:
                break
        return _not_run(problem)

    def _compare(self, job: Job, together: Microbatch, parts: list[Microbatch], *, keeps_autocast: bool) -> Verdict:
        whole, *each = self._trials.sketches(job, [together, *parts], keeps_autocast=keeps_autocast)
        is_rounded = self._trials.were_rounded
        largest = max((float(sketch.norm()) for sketch in whole.values()), default=0.0)
        has_gradient = 0 < largest < math.inf
        floor = (largest if has_gradient else 1) * (
            3e-2 if is_rounded else 1e-3
        )  # Some gradients are zero but for rounding.
        weightings = self._reduction.candidates(together, parts)
        kinds = [kind for kind in weightings if not self._reduction.counts_nothing(kind, together)]
        errors = {kind: _worst_module(whole, each, weightings[kind], floor) for kind in kinds}
        least = min(error for error, _ in errors.values())
        rivals = tuple(kind for kind, (error, _) in errors.items() if error <= max(3 * least, 1e-5))
        kind = next(kind for kind, (error, _) in errors.items() if error <= max(1.2 * least, 1e-6))
        error, module = errors[kind]
        is_clear = not any(_differ(weightings[kind], weightings[rival], 0.25) for rival in rivals)
        has_passed = error <= TOLERANCE or (is_rounded and error <= _ROUNDED_TOLERANCE and is_clear)
        is_near = has_gradient and not has_passed and not is_rounded and error < _MOST_NOISE
        if self._trials.on_any_rank(is_near):
            nudged = replace(together, build=lambda: map_tensors(together.build(), _nudged))
            again = self._trials.sketches(job, [nudged], keeps_autocast=keeps_autocast)
            has_passed |= is_near and error <= 4 * _worst_module(whole, again, [1.0], floor)[0]
        if not has_gradient:
            return _not_run(_NO_GRADIENT)
        reason = _STATEFUL if self._trials.is_stateful else None
        return Verdict(
            has_passed and not reason, reason, kind, error, module or "the model's own parameters", is_rounded, rivals
        )


def _nudged(tensor: Tensor) -> Tensor:
    return tensor * (1 - 2**-18) if tensor.is_floating_point() else tensor


def _not_run(problem: str) -> Verdict:
    return Verdict(
        False, f"the gradient check could not run, as {problem}", is_deferred=problem in (_TOO_FEW, _NO_GRADIENT)
    )


def _narrowed(verdict: Verdict, earlier: Verdict | None) -> Verdict:
    """A sample that cannot tell two weightings apart leaves standing what an earlier one showed."""
    if earlier is None or not (earlier.has_passed and verdict.has_passed):
        return verdict
    if not (rivals := tuple(kind for kind in verdict.rivals if kind in earlier.rivals)):
        return verdict
    return replace(verdict, kind=verdict.kind if verdict.kind in rivals else rivals[0], rivals=rivals)


def _worst_module(whole: Sketch, parts: Sequence[Sketch], weights: Sequence[float], floor: float) -> tuple[float, str]:
    def error_of(name: str) -> float:
        combined = sum(weight * part[name] for weight, part in zip(weights, parts, strict=True) if weight)
        error = float((whole[name] - combined).norm()) / max(float(whole[name].norm()), floor)
        return error if math.isfinite(error) else math.inf

    return max((error_of(name), name) for name in whole)


def _differ(weights: Sequence[float], others: Sequence[float], tolerance: float) -> bool:
    return any(not math.isclose(a, b, rel_tol=tolerance) for a, b in zip(weights, others, strict=True))
