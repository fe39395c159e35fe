"""Choosing the sizes of a batch's micro-batches, from the time and the memory that earlier calls of the step took.

1. ``TimeModel`` predicts a call's time, of which launching it is a fixed part.
2. ``GrowthLimit`` tells how large a call may be. Calls start small, and grow by steps to the budget.
3. ``Cutter`` groups the examples into the micro-batches that take the least time within that limit.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.optimize import nnls
from torch import nn

from memguard.batches.signature import Signature, example_cost
from memguard.memory.bounds import Bounds, IndexLimit
from memguard.memory.footprint import parameters_of, size_of
from memguard.memory.meter import Stopwatch
from memguard.memory.model import Fit, MemoryModel, terms
from memguard.rescue.stage import Stage
from memguard.units import GIB

Floats = NDArray[np.float64]
_Indices = NDArray[np.intp]
#: Of micro-batches with these sizes, padded frames and padded tokens.
Estimate = Callable[[Floats, Floats, Floats], Floats]
#: One way of sizing a micro-batch, as the slopes of the memory model's terms, and the most that it allows.
_Limit = tuple[tuple[float, ...], float]

# Neighbours that together take less than this share of the limit, and of the batch, are never parted.
_FINEST_SHARE = 1 / 32
_MOST_BLOCKS = 128  # In one micro-batch.
_PENALTY = 1e4  # For passing a limit, as a multiple of the time. It is finite, since one example may pass it.

_KEPT_PER_SIZE = 48
# The host launches kernels while the device runs them, so the slower of the two counts most. Each is slower in some
# layers, which a norm of this order allows for.
_ORDER = 3
_FEWEST_TIMED, _FEWEST_FOR_SLOPES = 4, 12
_ROUNDS = 8
# Large micro-batches cannot show the launch time. It counts as at least this share of the quickest one's time, so
# that micro-batches shrink by steps.
_LEAST_LAUNCH_SHARE = 0.7
# Untimed, launching is taken to last as long as the device takes to fill this share of the budget, up to this size.
_LAUNCH_SHARE, _MOST_LAUNCH_BYTES = 0.3, 8 * GIB

_FIRST_ROWS = 8
_ENOUGH_CALLS = 8  # Fewer cannot tell which of the batch's sizes its memory follows.
_GROWTH = 4  # A micro-batch is at most this many times the largest that has been measured.
_MOST_BACKWARD_FACTOR = 2  # A larger peak than this many forward passes is taken for a fixed cost.
_SAFE_SHARE = 0.9  # Of the free memory.
#: The slopes of the memory model's terms, until something has been measured. Only their ratio counts.
_GUESS = (0.0, 1.0, 0.0, 0.0, 0.02, 0.0)
_EACH_TERM = [tuple(row) for row in np.eye(6).tolist()]


@dataclass(frozen=True)
class Cutter:
    """Groups examples by their sizes, given what a micro-batch takes."""

    seconds: Estimate
    #: Of the most that a micro-batch may be.
    share: Estimate

    def cut(self, frames: Floats, tokens: Floats) -> list[list[int]]:
        """The best cuts of the examples in order of frames, of tokens or of time."""
        orders = [np.lexsort((tokens, frames))]
        if np.ptp(tokens):
            alone = self.seconds(np.ones_like(frames), frames, tokens)
            orders += [np.lexsort((frames, tokens)), np.argsort(alone, kind="stable")]
        _, groups = min((self._cut_in_order(order, frames, tokens) for order in orders), key=lambda found: found[0])
        return [group.tolist() for group in groups]

    def _cut_in_order(self, order: _Indices, frames: Floats, tokens: Floats) -> tuple[float, list[_Indices]]:
        """By dynamic programming over blocks of neighbours."""
        frames, tokens = frames[order], tokens[order]
        starts = self._block_starts(frames, tokens)
        count, width = len(starts), min(len(starts), _MOST_BLOCKS)

        def running(combine: np.ufunc, values: Floats) -> Floats:
            """At [i, k], over the blocks i to i + k."""
            blocks = np.concatenate([combine.reduceat(values, starts), np.zeros(width - 1)])
            return combine.accumulate(sliding_window_view(blocks, width), axis=1)

        sizes = running(np.add, np.ones_like(frames))
        costs = self._cost(sizes, running(np.maximum, frames), running(np.maximum, tokens))
        rest, lengths = np.full(count + width, np.inf), np.zeros(count, np.intp)
        rest[count] = 0
        for block in reversed(range(count)):
            totals = costs[block] + rest[block + 1 : block + 1 + width]
            best = totals.argmin()
            rest[block], lengths[block] = totals[best], best + 1
        cuts, block = [], lengths[0]
        while block < count:
            cuts.append(starts[block])
            block += lengths[block]
        return float(rest[0]), np.split(order, cuts)

    def _block_starts(self, frames: Floats, tokens: Floats) -> _Indices:
        shares = self.share(np.ones_like(frames), frames, tokens)
        shares /= _FINEST_SHARE * min(shares.sum(), 1)
        is_start = np.diff(np.cumsum(shares).astype(np.int64), prepend=-1) > 0
        is_start[1:] |= shares[:-1] >= 1
        return np.flatnonzero(is_start)

    def _cost(self, sizes: Floats, frames: Floats, tokens: Floats) -> Floats:
        share = self.share(sizes, frames, tokens)
        return self.seconds(sizes, frames, tokens) * np.where((share > 1) & (sizes > 1), _PENALTY * share, 1)


@dataclass(frozen=True)
class TimeFit:
    """The time of a call of the step, as a function of its sizes."""

    launch_seconds: float
    #: The device's seconds for each of the memory model's terms.
    slopes: tuple[float, ...]

    @classmethod
    def by_memory(cls, memory: Fit, budget_bytes: float) -> "TimeFit":
        """In units of no meaning."""
        return cls(min(_LAUNCH_SHARE * budget_bytes, _MOST_LAUNCH_BYTES), memory.slopes)

    def seconds(self, sizes: Floats, frames: Floats, tokens: Floats) -> Floats:
        return _combined(self.launch_seconds, sizes * example_cost(self.slopes, frames, tokens))


class TimeModel:
    """Fits the times of earlier calls. It reads a stopwatch only once the device has passed it, and never waits."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Signature, Stopwatch]] = deque(maxlen=256)
        #: Kept by order of magnitude, so that a long run remembers the small ones, which show the launch time.
        self._by_size: dict[int, deque[tuple[float, ...]]] = defaultdict(lambda: deque(maxlen=_KEPT_PER_SIZE))
        self._fit: TimeFit | None = None
        self._fitted = self._unfitted = 0

    def observe(self, signature: Signature, stopwatch: Stopwatch) -> None:
        self._waiting.append((signature, stopwatch))

    def fit(self, memory: Fit) -> TimeFit | None:
        while self._waiting and (seconds := self._waiting[0][1].seconds()) is not None:
            shape, _ = self._waiting.popleft()
            kept = self._by_size[(shape.batch_size * shape.frames).bit_length()]
            kept.append((shape.batch_size, shape.frames, shape.tokens, max(seconds, 1e-6)))
            self._unfitted += 1
        if self._unfitted > self._fitted // 16 and self._fitted + self._unfitted >= _FEWEST_TIMED:
            rows = np.array([row for kept in self._by_size.values() for row in kept], dtype=np.float64)
            self._fit, self._fitted, self._unfitted = _fit(rows, memory), len(rows), 0
        return self._fit


def _fit(rows: Floats, memory: Fit) -> TimeFit:
    """The norm is a weighted sum of its two parts, so each round is a linear fit under the last round's weights."""
    sizes, seconds = terms(*rows[:, :3].T), rows[:, 3]
    size_bytes = np.maximum(sizes @ memory.slopes, 1.0)
    # Time follows memory, unless there is enough evidence for a term of its own.
    columns = np.column_stack([size_bytes, sizes * (len(rows) >= _FEWEST_FOR_SLOPES)])
    scale = np.maximum(columns.max(axis=0), 1.0)
    columns, order = columns / scale, np.argsort(size_bytes)
    launch, slopes = np.median(seconds[order[: len(order) // 4 + 1]]), np.zeros(len(scale))
    slopes[0] = seconds[order[-1]]
    prior = np.eye(1 + len(scale))[2:] * 0.1 / launch
    for _ in range(_ROUNDS):
        device = columns @ slopes
        predicted = np.maximum(_combined(launch, device), 1e-9)
        # A new shape, or a pause of the host, makes some far slower.
        errors = np.abs(np.log(seconds / predicted))
        weights = 1 / (predicted * np.hypot(1, errors / (2 * np.median(errors) + 0.01)))
        of_launch, of_device = (launch / predicted) ** (_ORDER - 1), (device / predicted) ** (_ORDER - 1)
        matrix = np.column_stack([of_launch, columns * of_device[:, None]]) * weights[:, None]
        solution, _ = nnls(np.vstack([matrix, prior]), np.pad(seconds * weights, (0, len(prior))), maxiter=200)
        launch, slopes = (launch + solution[0]) / 2, (slopes + solution[1:]) / 2
    by_memory, *own = slopes / scale
    launch = max(launch, _LEAST_LAUNCH_SHARE * seconds.min())
    return TimeFit(float(launch), tuple(np.multiply(memory.slopes, by_memory) + own))


def _combined(launch_seconds: float, device_seconds: Floats) -> Floats:
    total: Floats = (launch_seconds**_ORDER + device_seconds**_ORDER) ** (1 / _ORDER)
    return total


class GrowthLimit:
    """Learns from calls of the step how large the next may be.

    A small micro-batch may peak on something that does not grow, such as an embedding's gradient, and that hides how a
    large one will. So it goes by the peak of forward, which always grows.
    """

    def __init__(self, stage: Stage, index_limit: IndexLimit) -> None:
        self._stage, self._index_limit, self._forward, self._needs = stage, index_limit, MemoryModel(), Bounds()
        #: What the latest calls added to the memory that they started with, in forward and in all, and their shapes.
        self._latest: deque[tuple[int, int, Signature]] = deque(maxlen=256)
        self._most_rows = 0

    @property
    def has_measurements(self) -> bool:
        return bool(self._latest) and any(self._forward.fit.slopes)

    @contextmanager
    def measuring(self, signature: Signature) -> Iterator[None]:
        """Around a call of the step, of which alone the tracker holds the needs."""
        tracker = self._stage.tracker
        start_bytes = tracker.meter.read().allocated_bytes
        yield
        tracker.fold()
        forward_bytes, need_bytes = tracker.needs["forward"] - start_bytes, tracker.batch_need_bytes - start_bytes
        self._forward.observe(signature, max(forward_bytes, 0))
        self._needs.add(signature.terms, need_bytes)
        self._latest.append((max(forward_bytes, 0), need_bytes, signature))
        if elements := self._stage.largest_elements:
            self._index_limit.observe(signature, elements)
        self._most_rows = max(self._most_rows, signature.batch_size)

    def is_usual(self, signature: Signature) -> bool:
        """Whether a call that was at least as large in every way would fit now, with room to spare.

        One that the index limit may have held back is not: only a watched call shows how much larger it could be.
        """
        tracker, (most_bytes, factor) = self._stage.tracker, self._needs.bound(signature.terms)
        free_bytes = tracker.budget.gpu.usable_bytes - tracker.meter.read().allocated_bytes
        return factor <= 1 and most_bytes <= _SAFE_SHARE * free_bytes and not self._index_limit.is_unsure(signature)

    def step_bytes(self, signature: Signature) -> float:
        """What a call is expected to add, gradients aside."""
        return self._forward.fit.constant_bytes + self._backward_factor() * self._forward.fit.batch_bytes(signature)

    def limits(self, whole: Signature, room_bytes: float) -> list[_Limit]:
        """The first follows the work best."""
        on_rows = _EACH_TERM[0], max(_GROWTH * self._most_rows, _FIRST_ROWS)
        if not self.has_measurements:  # The costliest example has to fit in any case.
            return [(_GUESS, example_cost(_GUESS, whole.frames, whole.tokens)), on_rows]
        fit = self._forward.fit
        largest_bytes = max(call[0] for call in self._latest) - fit.constant_bytes
        most_bytes = min((room_bytes - fit.constant_bytes) / self._backward_factor(), _GROWTH * largest_bytes)
        limits = [(fit.slopes, most_bytes), *zip(_EACH_TERM, self._index_limit.caps, strict=True)]
        if len(self._latest) < _ENOUGH_CALLS:  # By the padded frames of the one that needed most.
            _, need_bytes, shape = max(self._latest, key=lambda call: call[1])
            limits.append((_EACH_TERM[1], room_bytes * shape.batch_size * max(shape.frames, 1) / max(need_bytes, 1)))
        return [*limits, on_rows]

    def _backward_factor(self) -> float:
        added_bytes = np.array([call[:2] for call in self._latest]) - self._forward.fit.constant_bytes
        forward_bytes, step_bytes = np.maximum(added_bytes, 1).T
        is_large = forward_bytes >= 0.8 * forward_bytes.max()
        return float(np.clip((step_bytes / forward_bytes)[is_large].max(), 1, _MOST_BACKWARD_FACTOR))


class MicrobatchPlanner:
    """Keeps what one stage's calls of the step have taken, and gives the limits for the next."""

    def __init__(self, stage: Stage, module: nn.Module, *, is_timed: bool) -> None:
        #: Trial runs compute in full precision, so they take at least as much memory as micro-batches do.
        self.calls, self.trials = GrowthLimit(stage, index_limit := IndexLimit()), GrowthLimit(stage, index_limit)
        self.times = TimeModel()
        self._stage, self._module, self._is_timed = stage, module, is_timed

    @property
    def knows_sizes(self) -> bool:
        return self.calls.has_measurements or self.trials.has_measurements

    def cutter(self, whole: Signature) -> Cutter:
        limits = self._limits(whole)
        memory, is_timed = Fit(slopes=limits[0][0]), self._is_timed and not torch.are_deterministic_algorithms_enabled()
        times = self.times.fit(memory) if is_timed else None
        times = times or TimeFit.by_memory(memory, self._stage.tracker.budget.target_bytes)
        return Cutter(times.seconds, partial(_share, limits))

    def trial_share(self, whole: Signature) -> Estimate:
        """Of the most that a trial run may be. It keeps no gradients."""
        return partial(_share, self.trials.limits(whole, self._room_bytes(0)))

    def _limits(self, whole: Signature) -> list[_Limit]:
        tracker = self._stage.tracker
        trained = [p for p in parameters_of(self._module) if p.requires_grad] if self._stage.name == "train" else []
        measured = self.trials if self.trials.has_measurements and not self.calls.has_measurements else self.calls
        limits, fit = measured.limits(whole, self._room_bytes(size_of(trained))), tracker.model.fit
        most_bytes = (tracker.budget.target_room_bytes - tracker.held_bytes) / (
            1 + min(fit.margin, 0.1)
        ) - fit.constant_bytes
        is_model_usable = tracker.model.has_usual_steps and not tracker.model.knows_only_singles and any(fit.slopes)
        if not is_model_usable or most_bytes <= 0:
            return limits
        return [*(limits if self.knows_sizes else ()), (fit.slopes, most_bytes)]

    def _room_bytes(self, gradient_bytes: int) -> int:
        """What one call of the step may add, beside the whole batch."""
        budget, taken_bytes = self._stage.tracker.budget, self._stage.tracker.held_bytes + gradient_bytes
        # The model and the batch may be past the budget by themselves, and then single rows would not help.
        least_bytes = max((budget.hard_room_bytes - taken_bytes) // 2, budget.gpu.usable_bytes // 16)
        return (
            budget.target_room_bytes - taken_bytes
            if budget.target_room_bytes - taken_bytes > least_bytes // 2
            else least_bytes
        )


def _share(limits: Sequence[_Limit], sizes: Floats, frames: Floats, tokens: Floats) -> Floats:
    """Of the tightest limit."""
    each = [example_cost(slopes, frames, tokens) / max(most, 1) for slopes, most in limits]
    shares: Floats = sizes * np.maximum.reduce(each)
    return shares
