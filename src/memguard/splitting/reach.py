"""How large micro-batches may be, as they grow from small ones to the budget."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from memguard.batches.signature import Signature, example_cost
from memguard.memory.bounds import IndexLimit
from memguard.memory.model import Fit, MemoryModel
from memguard.splitting.cuts import Floats
from memguard.stage import Stage

_FIRST_ROWS = 8
_ENOUGH_CALLS = 8  # Fewer cannot tell which of the batch's sizes its memory follows.
_GROWTH = 4  # A micro-batch is at most this many times the largest that has been measured.
_MOST_BACKWARD_FACTOR = 2  # A larger peak than this many forward passes is taken for a fixed cost.
#: Relative sizes, until something has been measured.
_GUESS = Fit(slopes=(0.0, 1.0, 0.0, 0.0, 0.02, 0.0))
_EACH_TERM = [Fit(slopes=tuple(row)) for row in np.eye(6).tolist()]


@dataclass(frozen=True)
class Limits:
    """The most that one micro-batch may be."""

    most_rows: int
    #: Each way of sizing a micro-batch, and the most that it allows. The first follows the work best.
    most_bytes: tuple[tuple[Fit, float], ...]

    def share(self, sizes: Floats, frames: Floats, tokens: Floats) -> Floats:
        """Of the tightest limit."""
        each = (example_cost(fit.slopes, frames, tokens) / max(most, 1) for fit, most in self.most_bytes)
        shares: Floats = sizes * np.maximum(np.maximum.reduce(list(each)), 1 / self.most_rows)
        return shares


class Reach:
    """Learns from calls of the step how large the next may be.

    A small micro-batch may peak on something that does not grow, such as an embedding's gradient, and that hides how a
    large one will. So it goes by the peak of forward, which always grows.
    """

    def __init__(self, stage: Stage, index_limit: IndexLimit) -> None:
        self._stage, self._index_limit, self._forward = stage, index_limit, MemoryModel()
        #: What the latest calls added to the memory that they started with: in forward, and in all.
        self._latest: deque[tuple[int, int]] = deque(maxlen=256)
        self._most_rows = 0
        #: The padded frames of the call that needed most, and that need.
        self._largest = 1, 0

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
        forward_bytes = max(tracker.needs["forward"] - start_bytes, 0)
        self._forward.observe(signature, forward_bytes)
        self._latest.append((forward_bytes, tracker.batch_need_bytes - start_bytes))
        if self._latest[-1][1] > self._largest[1]:
            self._largest = signature.batch_size * max(signature.frames, 1), self._latest[-1][1]
        if (elements := self._stage.largest_elements) > tracker.held_bytes / 2:  # Or it may be a view of the batch.
            self._index_limit.observe(signature, elements)
        self._most_rows = max(self._most_rows, signature.batch_size)

    def step_bytes(self, signature: Signature) -> float:
        """What a call is expected to add, gradients aside."""
        return self._forward.fit.constant_bytes + self._backward_factor() * self._forward.fit.batch_bytes(signature)

    def limits(self, whole: Signature, room_bytes: float) -> Limits:
        most_rows = max(_GROWTH * self._most_rows, _FIRST_ROWS)
        if not self.has_measurements:  # The costliest example has to fit in any case.
            return Limits(most_rows, ((_GUESS, _GUESS.batch_bytes(Signature(1, whole.frames, whole.tokens))),))
        fit = self._forward.fit
        largest_bytes = max(forward_bytes for forward_bytes, _ in self._latest) - fit.constant_bytes
        most_bytes = min((room_bytes - fit.constant_bytes) / self._backward_factor(), _GROWTH * largest_bytes)
        limits = [(fit, most_bytes), *zip(_EACH_TERM, self._index_limit.caps, strict=True)]
        if len(self._latest) < _ENOUGH_CALLS:
            limits.append((_EACH_TERM[1], room_bytes * self._largest[0] / max(self._largest[1], 1)))
        return Limits(most_rows, tuple(limits))

    def _backward_factor(self) -> float:
        forward_bytes, step_bytes = np.maximum(np.array(self._latest) - self._forward.fit.constant_bytes, 1).T
        is_large = forward_bytes >= 0.8 * forward_bytes.max()
        return float(np.clip((step_bytes / forward_bytes)[is_large].max(), 1, _MOST_BACKWARD_FACTOR))
