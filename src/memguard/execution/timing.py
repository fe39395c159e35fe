"""Predicting how long a micro-batch's forward and backward take."""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from memguard.batches.cost import example_cost
from memguard.batches.signature import Signature
from memguard.execution.cuts import Floats
from memguard.memory.meter import Stopwatch
from memguard.memory.model import Fit, terms
from memguard.units import GIB

_KEPT_PER_SIZE = 48
# The host launches kernels while the device runs them, so the slower of the two counts most. Each is slower in some
# layers, which a norm of this order allows for.
_ORDER = 3
_DEVICE_BOUND = 1.2  # Times the launch time, from where a micro-batch shows what the device takes.
_FEWEST_TIMED, _FEWEST_FOR_SLOPES = 4, 12
# Untimed, launching is taken to last as long as the device takes to fill this share of the budget, up to this size.
_LAUNCH_SHARE, _MOST_LAUNCH_BYTES = 0.3, 8 * GIB


@dataclass(frozen=True)
class TimeFit:
    launch_seconds: float
    #: The device's seconds for each of the memory model's terms, and for any micro-batch.
    slopes: tuple[float, ...]
    constant_seconds: float = 0.0

    @classmethod
    def by_memory(cls, memory: Fit, budget_bytes: float) -> "TimeFit":
        """In units of no meaning."""
        return cls(min(_LAUNCH_SHARE * budget_bytes, _MOST_LAUNCH_BYTES), memory.slopes)

    def seconds(self, sizes: Floats, frames: Floats, tokens: Floats) -> Floats:
        device = self.constant_seconds + sizes * example_cost(self.slopes, frames, tokens)
        total: Floats = (self.launch_seconds**_ORDER + device**_ORDER) ** (1 / _ORDER)
        return total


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
    sizes, seconds = terms(*rows[:, :3].T), rows[:, 3]
    size_bytes = np.maximum(sizes @ memory.slopes, 1.0)
    smallest = np.argsort(size_bytes)[: max(len(rows) // 8, _FEWEST_TIMED)]
    launch_seconds = float(np.quantile(seconds[smallest], 0.4))
    is_slow = (seconds > _DEVICE_BOUND * launch_seconds) & (size_bytes > np.median(size_bytes[smallest]))
    if not is_slow.any():  # All that is known is that the device was not the limit.
        return TimeFit(launch_seconds, tuple(np.multiply(memory.slopes, launch_seconds / 2 / size_bytes.max())))
    sizes, seconds, size_bytes = sizes[is_slow], seconds[is_slow], size_bytes[is_slow]
    device = (seconds**_ORDER - launch_seconds**_ORDER) ** (1 / _ORDER)
    largest = size_bytes >= np.median(size_bytes)
    like_memory = np.multiply(memory.slopes, np.median(device[largest] / size_bytes[largest]))
    fit = TimeFit(launch_seconds, tuple(like_memory))
    if len(device) < _FEWEST_FOR_SLOPES:
        return fit

    columns = np.column_stack([np.ones(len(device)), sizes])
    scale = np.maximum(columns.max(axis=0), 1.0)
    columns, expected = columns / scale, np.append(0.0, like_memory) * scale
    weights = (device / seconds) ** (_ORDER - 1) / seconds  # So that errors count as shares of the whole time.
    prior, solution = 0.05 * np.median(weights), expected
    for _ in range(3):  # Reweighted, since a new shape or a pause of the host makes some far slower.
        errors = np.abs(columns @ solution - device) * weights
        trust = weights / np.sqrt(1 + (errors / (2 * np.median(errors) + 0.01)) ** 2)
        matrix = np.vstack([columns * trust[:, None], prior * np.eye(len(expected))])
        solution, _ = nnls(matrix, np.append(device * trust, prior * expected), maxiter=200)
    constant_seconds, *slopes = (solution / scale).tolist()
    return replace(fit, slopes=tuple(slopes), constant_seconds=constant_seconds)
