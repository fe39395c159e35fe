"""How large the micro-batches of ``keep_batches`` may be, as they grow from small ones to the budget."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from memguard.batches.cost import example_cost
from memguard.batches.signature import Example, Signature
from memguard.memory.model import Fit, MemoryModel
from memguard.memory.peaks import PeakTracker
from memguard.splitting.cuts import Floats
from memguard.splitting.sizer import GUESS

_FIRST_ROWS = 8
_GROWTH = 3  # A micro-batch is at most this many times the largest that has been measured.
_MOST_BACKWARD_FACTOR = 2  # A larger peak than this many forward passes is taken for a fixed cost.


@dataclass(frozen=True)
class Limits:
    most_rows: int
    #: Each way of sizing a micro-batch, and the most that it allows.
    most_bytes: list[tuple[Fit, float]]

    @property
    def work(self) -> Fit:
        """The one that follows the work best."""
        return self.most_bytes[0][0]

    def share(self, sizes: Floats, frames: Floats, tokens: Floats) -> Floats:
        """Of the tightest limit."""
        each = (example_cost(fit.slopes, frames, tokens) / max(most, 1) for fit, most in self.most_bytes)
        shares: Floats = sizes * np.maximum(np.maximum.reduce(list(each)), 1 / self.most_rows)
        return shares


class Reach:
    """A small micro-batch may peak on something that does not grow, such as an embedding's gradient, and that hides how
    a large one will. So the peak of forward, which always grows, has a model of its own.
    """

    def __init__(self, tracker: PeakTracker) -> None:
        self._tracker, self._forward = tracker, MemoryModel()
        #: What the latest ones added to the memory that they started with: in forward, and in all.
        self._latest: deque[tuple[int, int]] = deque(maxlen=256)
        self._most_rows = 0

    def observe(self, signature: Signature) -> None:
        """Of the attempt that has just ended."""
        forward_bytes, step_bytes = self._tracker.attempt_bytes()
        self._forward.observe(signature, forward_bytes, rough=self._tracker.steps == 1)
        self._latest.append((forward_bytes, step_bytes))
        self._most_rows = max(self._most_rows, signature.batch_size)

    def limits(self, examples: Sequence[Example]) -> Limits:
        tracker, most_rows = self._tracker, max(_GROWTH * self._most_rows, _FIRST_ROWS)
        room_bytes = tracker.budget.room_bytes - tracker.held_bytes
        if self._latest and any((forward := self._forward.fit).slopes):
            forward_bytes, step_bytes = np.maximum(np.array(self._latest) - forward.constant_bytes, 1).T
            is_large = forward_bytes >= 0.8 * forward_bytes.max()
            factor = np.clip((step_bytes / forward_bytes)[is_large].max(), 1, _MOST_BACKWARD_FACTOR)
            spare_bytes = room_bytes - tracker.model.fixed_bytes - forward.constant_bytes
            most_bytes = [(forward, min(spare_bytes / factor, _GROWTH * forward_bytes.max()))]
        else:  # The costliest example has to fit in any case.
            costliest = max(GUESS.batch_bytes(Signature(1, each.frames, each.tokens)) for each in examples)
            most_bytes = [(GUESS, costliest * most_rows / _FIRST_ROWS)]
        if self._most_rows > 1 and tracker.model.has_measurements:  # Single examples show no fixed cost as such.
            fit = tracker.model.fit
            most_bytes.append((fit, room_bytes / (1 + min(fit.margin, 0.1)) - fit.constant_bytes))
        return Limits(most_rows, most_bytes)
