"""Knowing, from the memory model and from earlier failures, what will not fit and how large a micro-batch may be."""

from collections import deque
from dataclasses import dataclass, replace

from memguard.batches.signature import Signature
from memguard.diagnostics.oom import ErrorKind
from memguard.execution.failures import Failure
from memguard.execution.microbatches import Cost
from memguard.execution.peaks import PeakTracker
from memguard.memory.budget import IndexLimit
from memguard.memory.model import Fit

_FAILURE_STEPS = 1000  # How long a signature that failed is split without being tried.
_GUESS = Fit(slopes=(0.0, 1.0, 0.0, 0.0, 0.02, 0.0))


@dataclass(frozen=True)
class _Failed:
    step: int
    signature: Signature
    room_bytes: int


class MicrobatchSizer:
    def __init__(self, tracker: PeakTracker) -> None:
        self._tracker = tracker
        self._failed: deque[_Failed] = deque(maxlen=64)
        self._falls = 0
        self._index_limit = IndexLimit()

    def expects_failure(self, signature: Signature) -> bool:
        """Whether trying this batch whole would only waste a step. One example is always tried."""
        tracker = self._tracker
        if signature.batch_size == 1:
            return False
        if self._index_limit.has_failed(signature):
            return True
        if tracker.model.falls > self._falls:  # Steps need less than they did, so what failed may fit now.
            self._falls = tracker.model.falls
            self._failed.clear()
        room_bytes = tracker.budget.hard_room_bytes
        is_guess = signature.batch_size == 2 and tracker.model.knows_only_singles
        if not is_guess and (tracker.predict(signature) or 0) - tracker.resting_bytes > room_bytes:
            return not tracker.model.has_held(signature, room_bytes)
        return any(
            tracker.steps - failed.step < _FAILURE_STEPS
            and signature.covers(failed.signature)
            and room_bytes < 1.02 * failed.room_bytes
            for failed in self._failed
        )

    def limit(self, signature: Signature, *, has_failed: bool) -> tuple[Cost, float]:
        """What micro-batches of ``signature`` cost, and the most that one may. They aim at the budget."""
        cost, limit = self._memory_limit(signature, has_failed=has_failed)
        if (most_frames := self._index_limit.most_frames) is None:
            return cost, limit
        return lambda size: max(cost(size), limit * size.batch_size * size.frames / most_frames), limit

    def learn_from_success(self, signature: Signature) -> None:
        self._index_limit.note_success(signature)

    def learn_from_failure(self, failure: Failure, signature: Signature) -> None:
        """An OOM is a lower bound. A bound far past the GPU is cut back, or one wild request would bend the fit."""
        tracker = self._tracker
        if failure.kind is ErrorKind.INDEX_LIMIT:
            self._index_limit.note_failure(signature)
        elif failure.kind is ErrorKind.OOM:
            needed_bytes = min(failure.memory.needed_bytes, int(1.5 * max(failure.memory.usable_bytes, 0)))
            tracker.model.observe(signature, needed_bytes, oom=True)
            if not tracker.model.has_held(signature):
                self._failed.append(_Failed(tracker.steps, signature, tracker.budget.hard_room_bytes))

    def _memory_limit(self, signature: Signature, *, has_failed: bool) -> tuple[Cost, float]:
        model, budget = self._tracker.model, self._tracker.budget
        fit, half = model.fit, replace(signature, batch_size=-(-signature.batch_size // 2))
        if not model.has_measurements or not any(fit.slopes):
            return _GUESS.batch_bytes, _GUESS.batch_bytes(half)
        # Unlike a whole batch, a micro-batch runs backward on top of the gradients of those before it.
        fixed_bytes = self._tracker.held_bytes + fit.constant_bytes + model.fixed_bytes * model.has_usual_steps
        limit_bytes = budget.room_bytes / (1 + min(fit.margin, 0.1)) - fixed_bytes
        if limit_bytes <= 0:  # The model alone is past the budget.
            limit_bytes = (budget.hard_room_bytes - fixed_bytes) / 2
        if has_failed:
            limit_bytes = min(limit_bytes, fit.batch_bytes(half))
        return fit.batch_bytes, limit_bytes
