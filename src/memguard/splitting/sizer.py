"""Knowing, from the memory model and from earlier failures, what will not fit and how large a micro-batch may be."""

import math
from collections import deque
from dataclasses import dataclass, replace

from memguard.batches.signature import Signature
from memguard.diagnostics.oom import ErrorKind
from memguard.execution.failures import Failure
from memguard.memory.budget import IndexLimit
from memguard.memory.model import Fit
from memguard.memory.peaks import PeakTracker
from memguard.splitting.microbatches import Cost

_FAILURE_STEPS = 1000  # How long a signature that failed is split without being tried.
# The same, for its first few failures, if a batch as large has fitted before. They may be accidents.
_DOUBTED_STEPS = (0, 16, 64, 256)
_UNSURE_STEPS = 7  # As many as the memory model has terms.
#: Relative sizes, until something has been measured.
GUESS = Fit(slopes=(0.0, 1.0, 0.0, 0.0, 0.02, 0.0))


@dataclass(frozen=True)
class _Failed:
    step: int
    signature: Signature
    #: The room that the attempt had. A micro-batch has less than a whole batch.
    room_bytes: int
    until_step: int
    was_offloaded: bool


class MicrobatchSizer:
    """A shape that failed is not tried again until there is more room for it."""

    def __init__(self, tracker: PeakTracker) -> None:
        self._tracker = tracker
        self._failed: deque[_Failed] = deque(maxlen=64)
        self._falls = 0
        self._index_limit = IndexLimit()

    def expects_failure(self, signature: Signature, *, can_afford_failure: bool = False) -> bool:
        """Whether trying this batch whole would only waste a step. If it can afford to, it doubts a young fit."""
        tracker = self._tracker
        room_bytes = tracker.budget.hard_room_bytes
        if self.has_failed(signature):
            return True
        is_guess = signature.batch_size == 2 and tracker.model.knows_only_singles
        doubt = tracker.model.margin if can_afford_failure and tracker.steps <= _UNSURE_STEPS else 0
        is_too_large = (tracker.predict(signature) or 0) - tracker.resting_bytes > (1 + doubt) * room_bytes
        return is_too_large and not is_guess and not tracker.model.has_held(signature, room_bytes)

    def indexable_share(self, signature: Signature) -> float:
        """How much of such a batch is known to stay within the kernels' index limits."""
        return min((self._index_limit.most_frames or math.inf) / max(signature.batch_size * signature.frames, 1), 1)

    def has_failed(self, signature: Signature) -> bool:
        room_bytes = self._tracker.budget.hard_room_bytes
        return self._index_limit.has_failed(signature) or bool(self._failures_within(signature, room_bytes))

    def has_failed_offloaded(self, signature: Signature) -> bool:
        room_bytes = self._tracker.budget.hard_room_bytes
        failures = self._failures_within(signature, room_bytes)
        return self._index_limit.has_failed(signature) or any(failed.was_offloaded for failed in failures)

    def limit(self, signature: Signature, *, has_failed: bool) -> tuple[Cost, float]:
        """What micro-batches of ``signature`` cost, and the most that one may. They aim at the budget."""
        cost, limit = self._memory_limit(signature)
        failed = self._failures_within(signature, self._tracker.budget.hard_room_bytes - self._overhead_bytes)
        limit = min(
            [limit, *(cost(_half(shape)) for shape in [*(f.signature for f in failed), *[signature] * has_failed])]
        )
        if (most_frames := self._index_limit.most_frames) is None:
            return cost, limit
        return lambda size: max(cost(size), limit * size.batch_size * size.frames / most_frames), limit

    def learn_from_success(self, signature: Signature) -> None:
        self._index_limit.note_success(signature)
        for failed in [failed for failed in self._failed if signature.covers(failed.signature)]:
            self._failed.remove(failed)

    def learn_from_failure(
        self, failure: Failure, signature: Signature, *, is_whole: bool, was_offloaded: bool
    ) -> None:
        """An OOM is a lower bound. A bound far past the GPU is cut back, or one wild request would bend the fit."""
        tracker = self._tracker
        if failure.kind is ErrorKind.INDEX_LIMIT:
            self._index_limit.note_failure(signature)
        elif failure.kind is ErrorKind.OOM:
            overhead_bytes = 0 if is_whole else self._overhead_bytes
            needed_bytes = min(failure.memory.needed_bytes, int(1.5 * max(failure.memory.usable_bytes, 0)))
            if not was_offloaded:
                tracker.model.observe(signature, max(needed_bytes - overhead_bytes, 0), oom=True)
            earlier = [failed.signature for failed in self._failed if failed.step < tracker.steps]
            repeats = sum(signature.covers(shape) or shape.covers(signature) for shape in earlier)
            is_doubted = repeats < len(_DOUBTED_STEPS) and tracker.model.has_held(signature)
            until_step = tracker.steps + (_DOUBTED_STEPS[repeats] if is_doubted else _FAILURE_STEPS)
            room_bytes = tracker.budget.hard_room_bytes - overhead_bytes
            self._failed.append(_Failed(tracker.steps, signature, room_bytes, until_step, was_offloaded))

    @property
    def _overhead_bytes(self) -> int:
        """A micro-batch runs beside the batch that it came from, and on top of the gradients of those before it."""
        return self._tracker.held_bytes + self._tracker.model.fixed_bytes

    def _failures_within(self, signature: Signature, room_bytes: int) -> list[_Failed]:
        """The failures of shapes no larger than this one, with as much room."""
        tracker = self._tracker
        if tracker.model.falls > self._falls:  # Steps need less than they did, so what failed may fit now.
            self._falls = tracker.model.falls
            self._failed.clear()
        while self._failed and tracker.steps - self._failed[0].step >= _FAILURE_STEPS:
            self._failed.popleft()
        return [
            failed
            for failed in self._failed
            if signature.covers(failed.signature)
            and room_bytes < 1.02 * failed.room_bytes
            and tracker.steps < failed.until_step
        ]

    def _memory_limit(self, signature: Signature) -> tuple[Cost, float]:
        model, budget = self._tracker.model, self._tracker.budget
        fit = model.fit
        if not model.has_measurements or not any(fit.slopes):
            return GUESS.batch_bytes, GUESS.batch_bytes(_half(signature))
        fixed_bytes = self._tracker.held_bytes + fit.constant_bytes + model.fixed_bytes * model.has_usual_steps
        limit_bytes = budget.room_bytes / (1 + min(fit.margin, 0.1)) - fixed_bytes
        if limit_bytes <= 0:  # The model alone is past the budget.
            limit_bytes = (budget.hard_room_bytes - fixed_bytes) / 2
        return fit.batch_bytes, limit_bytes


def _half(signature: Signature) -> Signature:
    return replace(signature, batch_size=-(-signature.batch_size // 2))
