"""Predicting how long a micro-batch's forward and backward take."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from memguard.batches.signature import Signature, example_cost
from memguard.memory.meter import Stopwatch
from memguard.memory.model import Fit, terms
from memguard.splitting.cuts import Floats
from memguard.units import GIB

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


@dataclass(frozen=True)
class TimeFit:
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
    """It reads a stopwatch only once the device has passed it, and so never waits."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Signature, Stopwatch]] = deque(maxlen=256)
        #: Kept by order of magnitude, so that a long run remembers the small ones, which show the launch time.
        self._by_size: dict[int, deque[tuple[int, int, int, float]]] = {}
        self._fit: TimeFit | None = None
        self._fitted = self._unfitted = 0

    def observe(self, signature: Signature, stopwatch: Stopwatch) -> None:
        self._waiting.append((signature, stopwatch))

    def fit(self, memory: Fit) -> TimeFit | None:
        while self._waiting and (seconds := self._waiting[0][1].seconds()) is not None:
            shape, _ = self._waiting.popleft()
            kept = self._by_size.setdefault(
                (shape.batch_size * shape.frames).bit_length(), deque(maxlen=_KEPT_PER_SIZE)
            )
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
        parts = np.column_stack(
            [(launch / predicted) ** (_ORDER - 1), columns * (device / predicted)[:, None] ** (_ORDER - 1)]
        )
        matrix, wanted = (
            np.vstack([parts * weights[:, None], prior]),
            np.append(seconds * weights, np.zeros(len(prior))),
        )
        solution, _ = nnls(matrix, wanted, maxiter=200)
        launch, slopes = (launch + solution[0]) / 2, (slopes + solution[1:]) / 2
    by_memory, *own = slopes / scale
    launch = max(launch, _LEAST_LAUNCH_SHARE * seconds.min())
    return TimeFit(float(launch), tuple(np.multiply(memory.slopes, by_memory) + own))


def _combined(launch_seconds: float, device_seconds: Floats) -> Floats:
    total: Floats = (launch_seconds**_ORDER + device_seconds**_ORDER) ** (1 / _ORDER)
    return total
