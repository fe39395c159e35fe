"""Predicting a step's peak memory from its signature."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linprog, nnls

from memguard.batches.signature import Signature, batch_terms

Floats = NDArray[np.float64]

_KEPT_PER_SIZE = 128  # Observations are kept by order of magnitude, so that a long run remembers its small batches.
_ROUGH_WEIGHT = 0.02
_LEVEL = 1.01  # Peaks within this factor are alike.
_NOISE = 0.04  # A step may miss its prediction by this share, and twice the margin, without being a surprise.
_MOST_CONSTRAINTS = 64
_LONGEST_FIT_STEPS = 1024
_STEPS_FOR_A_SHIFT = 3
_LIGHT_FACTOR = 10  # Freezing layers saves less than that.
_MOST_LIGHT_STEPS = 16  # In a row. After these, it is the model that has changed.
_USUAL_SPREAD = 2  # Up to this many times the median of a term, for each byte measured, a step is like any other.
_ODD_TOKENS = 3  # Times the median for its frames.


def terms(batch_size: Any, frames: Any, tokens: Any) -> Floats:
    """``batch_terms`` along a new last axis. The model's seventh term is a constant."""
    b, t, u = np.broadcast_arrays(*(np.asarray(size, dtype=np.float64) for size in (batch_size, frames, tokens)))
    return np.stack(batch_terms(b, t, u), axis=-1)


@dataclass(eq=False, slots=True)
class Observation:
    """One measured step."""

    signature: Signature
    #: The peak, less the memory that the step started with. At least 1, since the fit divides by it.
    step_bytes: int
    #: Measured in other conditions than a usual step, or only a lower bound.
    rough: bool = False
    #: It began without the gradients that a usual step begins with, as the first of an accumulation does.
    is_opening: bool = False

    def __post_init__(self) -> None:
        self.step_bytes = max(self.step_bytes, 1)

    def to_row(self) -> list[int]:
        signature = self.signature
        row = [signature.batch_size, signature.frames, signature.tokens, self.step_bytes, self.rough]
        return row if signature.row_terms is None else [*row, *map(round, signature.terms)]

    @classmethod
    def from_row(cls, row: list[int]) -> "Observation":
        batch_size, frames, tokens, step_bytes, rough, *own_terms = row
        signature = Signature(batch_size, frames, tokens)
        return cls(signature.with_terms(own_terms) if own_terms else signature, step_bytes, bool(rough))


@dataclass(frozen=True)
class Fit:
    """The memory model's coefficients, from which a prediction is plain arithmetic."""

    constant_bytes: float = 0.0
    #: Bytes for each of :func:`terms`.
    slopes: tuple[float, ...] = (0.0,) * 6
    #: What even the smallest batch needs, where that hides the slope.
    floor_bytes: float = 0.0
    #: The share to add to a prediction so that it covers the usual miss.
    margin: float = 0.0

    def batch_bytes(self, signature: Signature) -> float:
        """The part of the peak that grows with the batch."""
        return signature.cost(self.slopes)

    def step_bytes(self, signature: Signature) -> float:
        return max(self.constant_bytes + signature.cost(self.slopes), self.floor_bytes)


class MemoryModel:
    """Peak memory as a non-negative sum of ``1, B, BT, BU, BT², BTU, BU²``, for B examples of T frames and U tokens.

    Its memory is bounded however many steps it sees, and it follows a model that changes during the run.
    """

    def __init__(self) -> None:
        #: What the latest step started with. It is kept out of the fit, so that a leak is not learned as shape.
        self.start_bytes = 0
        #: How far above its start the optimizer's phase peaks. A step's peak is the larger of its two phases.
        self.optimizer_bytes = 0
        #: The part of a step that no batch changes, as far as it is known beforehand: the gradients.
        self.fixed_bytes = 0
        #: How often the measurements moved for good, as they do when layers are unfrozen.
        self.shifts = 0
        self._by_size: dict[int, deque[Observation]] = defaultdict(partial(deque, maxlen=_KEPT_PER_SIZE))
        self._rough: deque[Observation] = deque(maxlen=32)
        self._bounds: deque[Observation] = deque(maxlen=8)
        #: The latest steps that contradict the past, and by what factor.
        self._changes: list[tuple[Observation, float]] = []
        self._fit = Fit()
        #: How many observations the fit is from.
        self._fitted = 0
        self._steps, self._surprised_at, self._fit_due_at = 0, 0, 1
        self._has_seen_several = False
        self._light_steps = 0

    def observe(
        self,
        signature: Signature,
        peak_bytes: int,
        start_bytes: int | None = None,
        *,
        optimizer_peak_bytes: int | None = None,
        oom: bool = False,
        rough: bool = False,
        is_opening: bool = False,
    ) -> bool:
        """Learn from one step. Returns False if it needed too little to have trained its batch, and was left out.

        Args:
            signature: The batch's padded sizes.
            peak_bytes: The peak of forward and backward.
            start_bytes: What was allocated when the step began. By default, as in the step before.
            optimizer_peak_bytes: The peak of the optimizer's phase, if it was measured apart.
            oom: The step failed, so ``peak_bytes`` is only a lower bound.
            rough: The step was not a usual one (the first, or a micro-batch of a batch), so it counts for little.
            is_opening: It is rough since it began without gradients, as the first of an accumulation does.
        """
        if peak_bytes < 0 or signature.batch_size < 1:
            raise ValueError(f"Cannot learn from a peak of {peak_bytes} bytes for a batch of {signature}.")
        if start_bytes is not None:
            self.start_bytes = int(start_bytes)
        if optimizer_peak_bytes is not None:
            self.optimizer_bytes = int(optimizer_peak_bytes) - self.start_bytes
        observation = Observation(signature, int(peak_bytes) - self.start_bytes, rough or oom, is_opening)
        step_bytes, fit = observation.step_bytes, self._fit
        self._light_steps = self._light_steps + 1 if not oom and self._is_light(observation) else 0
        if 0 < self._light_steps <= _MOST_LIGHT_STEPS:
            return False
        if not self._has_seen_several and signature.batch_size > 1 and not is_opening:
            # What a larger batch would have needed may be estimated from singles. A pair has been tried.
            self._has_seen_several = not rough or (self.has_usual_steps and (oom or signature.batch_size == 2))
        predicted_bytes = fit.step_bytes(signature)
        miss_bytes, noise_bytes = step_bytes - predicted_bytes, (_NOISE + 2 * fit.margin) * predicted_bytes
        if is_opening and self._by_size and -self.fixed_bytes - noise_bytes <= miss_bytes <= noise_bytes:
            return True  # It lacks only its gradients, which is no news.
        is_surprise = abs(miss_bytes) > noise_bytes
        if not oom:
            if is_surprise:
                self._follow_shift(observation)
            elif self._changes and not rough:
                self._changes = []
            self._keep(observation)
        elif not any(seen.signature.covers(signature) for seen in self._usual()):  # Else its shape is not why.
            self._bounds.append(observation)
        self._steps += 1
        if is_surprise:
            self._surprised_at = self._fit_due_at = self._steps
        return True

    def predict(self, signature: Signature) -> int:
        """The best estimate of the step's peak in bytes, with no margin."""
        if not (self.has_measurements or self._bounds):
            raise ValueError("The memory model has seen no step yet. Call observe() before predict().")
        return self.start_bytes + round(max(self.fit.step_bytes(signature), self.optimizer_bytes))

    def least_step_bytes(self, signature: Signature) -> float:
        """The lowest prediction of any fit that agrees with this one, within its margin, on the measured shapes.

        Where tokens have followed frames, say, nothing has shown which of the two takes the memory. Frames take some
        in any model, so the terms without them may only lose.
        """
        fit, seen = self.fit, [each.signature for each in self.observations]
        seen = seen[:: len(seen) // _MOST_CONSTRAINTS + 1]
        predicted = np.array([max(fit.step_bytes(each), 1) for each in seen])
        sizes = np.array([each.terms for each in seen]) / predicted[:, None]
        shares = np.array([fit.batch_bytes(each) for each in seen]) / predicted
        scale, unit = np.maximum(sizes.max(axis=0), 1e-30), max(fit.step_bytes(signature), 1)
        costs = np.where(sizes.any(axis=0), signature.terms / scale / unit, 0)
        most = np.where(terms(1, 0, 1), fit.slopes * scale, np.inf)
        limits = np.vstack([sizes, -sizes]) / scale, np.append(shares, -shares) + fit.margin
        found = linprog(costs, *limits, bounds=[(0, each) for each in most])
        return fit.constant_bytes + unit * float(found.fun or 0)

    @property
    def has_usual_steps(self) -> bool:
        return bool(self._by_size)

    @property
    def least_bytes(self) -> int:
        """What the smallest usual step has needed, or 0 before there is one."""
        return min((seen.step_bytes for seen in self._usual()), default=0)

    @property
    def has_measurements(self) -> bool:
        return bool(self._by_size or self._rough)

    @property
    def knows_only_singles(self) -> bool:
        """Batches of one cannot tell what a step costs from what an example costs. The fit then assumes the worse."""
        return self.has_usual_steps and not self._has_seen_several

    @property
    def margin(self) -> float:
        """The share to add to a large batch's prediction, sized from the misses on the largest batches so far."""
        return self.fit.margin

    @property
    def fit(self) -> Fit:
        """It is made anew after a surprise, and otherwise ever more rarely, which keeps that off the usual step."""
        if self._steps >= self._fit_due_at:
            observations = self.observations
            self._fit, self._fitted = _fit(observations, list(self._bounds), self.fixed_bytes), len(observations)
            wait = max(self._fitted // 8, (self._steps - self._surprised_at) // 3)
            self._fit_due_at = self._steps + 1 + min(wait, _LONGEST_FIT_STEPS)
        return self._fit

    @property
    def observations(self) -> list[Observation]:
        """The steps that fitted, as far as they are remembered."""
        # An opening step that needed less than any usual one would hide what every step needs.
        least_bytes = self.least_bytes / _LEVEL
        return [
            *(seen for seen in self._rough if not seen.is_opening or seen.step_bytes >= least_bytes),
            *self._usual(),
        ]

    def state_dict(self) -> dict[str, Any]:
        return {
            "bytes": [self.start_bytes, self.optimizer_bytes, self.fixed_bytes],
            "observations": [observation.to_row() for observation in self.observations],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.start_bytes, self.optimizer_bytes, self.fixed_bytes = state["bytes"]
        self._by_size.clear()
        self._rough.clear()
        for row in state["observations"]:
            self._keep(Observation.from_row(row))
        self._has_seen_several = any(seen.signature.batch_size > 1 for seen in self._usual())
        self._fit_due_at = self._steps

    def _usual(self) -> Iterator[Observation]:
        return chain.from_iterable(self._by_size.values())

    def _is_light(self, new: Observation) -> bool:
        """Whether it needed far less than the fit and earlier steps say, as when a module skips a batch.

        A batch that is at least a k-th of another in every term needs at least a k-th of its memory.
        """
        step_bytes = new.step_bytes + new.is_opening * self.fixed_bytes
        # A zero loss still makes all gradients.
        far_bytes = max(_LIGHT_FACTOR * (step_bytes - self.fixed_bytes), 2 * step_bytes)
        if far_bytes >= self._fit.step_bytes(new.signature) or not (usual := list(self._usual())):
            return False
        sizes = np.array([old.signature.terms for old in usual], dtype=np.float64)
        shares = np.divide(new.signature.terms, sizes, out=np.ones_like(sizes), where=sizes > 0).min(axis=1)
        least_bytes = np.minimum(shares, 1) * [old.step_bytes for old in usual]
        # One step alone may have had a spike.
        return int((far_bytes < least_bytes).sum()) >= min(len(usual), _STEPS_FOR_A_SHIFT)

    def _keep(self, observation: Observation) -> None:
        if observation.rough:
            self._rough.append(observation)
            return
        size = (observation.signature.batch_size * observation.signature.frames).bit_length()
        self._by_size[size].append(observation)
        if self._bounds:
            standing = [bound for bound in self._bounds if not observation.signature.covers(bound.signature)]
            self._bounds = deque(standing, maxlen=self._bounds.maxlen)

    def _follow_shift(self, new: Observation) -> None:
        """After a run of steps that all contradict earlier ones like them, keep the past only as a hint of shape.

        A surprise at a size never or seldom seen, or one that its neighbours share, is the fit's fault and no change.
        So is a step that peaks on the floor, as others have.
        """
        if new.step_bytes / _LEVEL <= self._fit.floor_bytes <= new.step_bytes * _LEVEL:
            return
        run = [observation for observation, _ in self._changes]
        usual = (old for old in self._usual() if old not in run)
        near = [old for old in usual if abs(old.signature.frames - new.signature.frames) < new.signature.frames / 8]
        if not new.rough:
            near = [old for old in near if 1 / 2 <= old.signature.batch_size / new.signature.batch_size <= 2]
        if not near or self._fitted < 4 * _STEPS_FOR_A_SHIFT:
            return
        if new.signature.tokens > _ODD_TOKENS * median(old.signature.tokens for old in near):
            return
        # Micro-batches, which are all there is once no batch fits whole, run on top of each other's gradients.
        miss = (new.step_bytes - new.rough * self.fixed_bytes) / max(self._fit.step_bytes(new.signature), 1)
        change = miss / median(old.step_bytes / max(self._fit.step_bytes(old.signature), 1) for old in near)
        if new.rough and change < 1.25:
            return
        # k times a batch may need k times its memory, however little of that the fit has seen grow.
        cost = self._fit.batch_bytes
        grown = (old.step_bytes * max(cost(new.signature) / max(cost(old.signature), 1), 1) for old in near)
        if change > 1 + _NOISE and new.step_bytes <= median(grown):
            return
        if abs(change - 1) < _NOISE:
            self._changes = []
            return
        self._changes = [*(item for item in self._changes if (item[1] > 1) == (change > 1)), (new, change)]
        if len(self._changes) < _STEPS_FOR_A_SHIFT:
            return

        scale = median(change for _, change in self._changes)
        # Rough steps may be estimates far over the budget. Scaled down, they would vouch for batches never tried.
        past = [old for old in self.observations if old not in run and (scale > 1 or not old.rough)]
        for store in (self._by_size, self._bounds, self._rough, self._changes):
            store.clear()
        for old in past[:: max(len(past) // 24, 1)]:
            self._keep(Observation(old.signature, round(old.step_bytes * scale), rough=True))
        for observation in run[1 - _STEPS_FOR_A_SHIFT :]:
            self._keep(observation)
        self.shifts += 1


def _fit(observations: list[Observation], bounds: list[Observation], fixed_bytes: int) -> Fit:
    floor_bytes = _floor(observations, fixed_bytes)
    hidden = [observation for observation in observations if observation.step_bytes <= _LEVEL * floor_bytes]
    observations = [observation for observation in observations if observation.step_bytes > _LEVEL * floor_bytes]
    if not observations and not bounds:
        return Fit(floor_bytes, floor_bytes=floor_bytes, margin=0.1)
    fit = _solve(observations or bounds, fixed_bytes)
    # A step that failed needs more than it got, and one on the floor no more. They count where the fit says otherwise.
    broken = [bound for bound in bounds if fit.step_bytes(bound.signature) < bound.step_bytes]
    broken += [seen for seen in hidden if fit.step_bytes(seen.signature) > _LEVEL * seen.step_bytes]
    if observations and broken:
        fit = _solve(observations + broken, fixed_bytes)
    return replace(fit, floor_bytes=floor_bytes, margin=_margin(fit, observations))


def _floor(observations: list[Observation], fixed_bytes: int) -> float:
    """The level of a plateau: batches of quite different sizes that all peaked alike, under something else's peak."""
    if len(observations) < 3:
        return 0.0
    least_bytes = min(observation.step_bytes for observation in observations)
    level = [o for o in observations if o.step_bytes <= _LEVEL * least_bytes]
    shapes = sorted({o.signature for o in level}, key=lambda shape: shape.batch_size * shape.frames)
    doubled = [replace(small, batch_size=2 * small.batch_size) for small in shapes[:4]]
    nested = any(large.covers(small) for small in doubled for large in shapes)
    # A sampler that jumps straight past it shows no such pair, but only a plateau at about the gradients' size.
    is_passed = len(observations) - len(level) >= 3 and least_bytes <= 2 * _LEVEL * fixed_bytes
    return float(np.median([o.step_bytes for o in level])) if (nested or is_passed) and len(level) >= 3 else 0.0


def _solve(observations: list[Observation], fixed_bytes: int) -> Fit:
    rows = np.array([(o.step_bytes, o.rough, 1, *o.signature.terms) for o in observations], dtype=np.float64)
    measured, weights, sizes = rows[:, 0], np.where(rows[:, 1], _ROUGH_WEIGHT, 1.0), rows[:, 2:]
    leverage = _leverage(sizes[:, 1:] / measured[:, None])
    scale, unit = np.maximum((sizes / leverage[:, None]).max(axis=0), 1.0), measured.max()
    sizes, measured = sizes / scale, measured / unit
    # Errors count between absolutely and relatively: large batches matter most, but small ones pin the constant.
    weights = weights / np.sqrt(measured)
    # Two weak priors settle what the data leave open. Batches packed to one budget all peak alike, and a constant
    # alone would explain them, so it leans to the fixed part. Terms that have moved together share their slope.
    priors = np.array([0.01, *[0.001] * 6]) * (weights / leverage).max()
    expected = np.array([min(fixed_bytes / unit, measured.min()), *[0.0] * 6])

    trust = 1 / leverage**2  # Or the first fit would pass through the odd steps, and they would never look odd.
    for _ in range(4):  # Reweighted, so that a few odd steps do not bend the fit for all.
        matrix = np.vstack([sizes * (weights * trust)[:, None], np.diag(priors)])
        solution, _ = nnls(matrix, np.append(measured * weights * trust, expected * priors), maxiter=200)
        errors = np.abs(sizes @ solution - measured) * weights
        trust = 1 / np.sqrt(1 + (errors / (3 * np.median(errors) + 0.003)) ** 2)
        # An odd step that needed far less than the fit says is no danger: the model trims or truncates. One that
        # needed more keeps its pull, since it may be the only one to show a term.
        trust /= np.where(sizes @ solution > 1.25 * measured, leverage, 1.0)
        priors[0] = max(priors[0], 20 * np.median(errors))  # The noisier the steps, the less they can overrule it.
    constant_bytes, *slopes = (solution * unit / scale).tolist()
    return Fit(constant_bytes, tuple(slopes))


def _leverage(terms_per_byte: Floats) -> Floats:
    """How much harder than a usual step each one pulls on the fit, as a batch with a transcript far too long does."""
    usual = np.median(terms_per_byte, axis=0)
    ratios = np.divide(terms_per_byte, usual, out=np.zeros_like(terms_per_byte), where=usual > 0)
    leverage: Floats = np.maximum(ratios.max(axis=1) / _USUAL_SPREAD, 1.0)
    return leverage


def _margin(fit: Fit, observations: list[Observation]) -> float:
    usual = [observation for observation in observations if not observation.rough]
    largest_bytes = max((observation.step_bytes for observation in usual), default=0)
    misses = [
        abs(observation.step_bytes / max(fit.step_bytes(observation.signature), 1) - 1)
        for observation in usual
        if observation.step_bytes > largest_bytes / 2
    ]
    # Three and a half median misses are 2.4 standard deviations. A young fit flatters itself, so it gets more.
    return min(0.005 + 3.5 * float(np.median(misses or [0])) + 0.1 / (1 + len(misses)) ** 0.75, 0.3)
