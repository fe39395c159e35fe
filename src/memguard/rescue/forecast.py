"""Telling, before a step, whether it will fit and what help it should get."""

import math
from dataclasses import dataclass

from memguard.batches.signature import Signature
from memguard.memory.bounds import Bounds
from memguard.memory.peaks import PeakTracker

_FIRST_STEPS = 3  # The optimizer makes its state, and DDP its buckets a second time.
_WARY_STEPS = 8
_TRUSTED_STEPS = 4
_NEAR = 1.15  # A batch within this factor of a measured one is not a new shape.
_SURPRISE = 0.1  # Of the room.
_AIM = 0.85  # The share of the room that a recomputed step is to fill. The rest is for the replay and the cache.


@dataclass(frozen=True)
class Forecast:
    """What is expected of one forward and backward."""

    #: Its need, by the memory model.
    predicted_bytes: int | None = None
    #: It is predicted not to fit the GPU.
    is_too_large: bool = False
    #: The GPU and the host together cannot hold it, by a prediction that can be trusted.
    is_hopeless: bool = False
    #: Its operators are retried.
    is_watched: bool = False
    #: The activations to drop from the start, and what is expected to spill even so.
    drop_bytes: int = 0
    spill_bytes: int = 0
    #: How far past the GPU it may go at worst. 0 if measured steps show that it fits, or that ones very like it do.
    most_excess_bytes: float = 0


class Forecaster:
    """Keeps what one stage's steps have shown. Sizes are above resting memory, and the *room* is what the GPU has."""

    def __init__(self, tracker: PeakTracker) -> None:
        #: Of a step's need, the share that recomputing can save.
        self.droppable_share = 0.0
        self._tracker = tracker
        self._needs = Bounds()
        #: The batches for which recomputing was enough.
        self._recomputed = Bounds()
        self._wary_until = _FIRST_STEPS
        self._measured = 0

    @property
    def is_wary(self) -> bool:
        """Whether the step in hand, or between steps the next one, is watched whatever its batch."""
        return self._tracker.steps <= self._wary_until

    def beware(self, steps: int = _WARY_STEPS) -> None:
        """Watch the step in hand, and so many after it."""
        self._wary_until = max(self._wary_until, self._tracker.steps + steps)

    def forget(self) -> None:
        """The training has changed, so earlier steps bound nothing."""
        self._needs, self._recomputed = Bounds(), Bounds()
        self.beware(_FIRST_STEPS)

    def most_bytes(self, room_bytes: float, host_bytes: float) -> float:
        """The largest need that recomputing and the host can meet."""
        return (room_bytes + host_bytes) / (1 - min(self.droppable_share, 0.95))

    def forecast(
        self, signature: Signature | None, size: Signature, *, standing_bytes: int, host_bytes: int, held_bytes: int = 0
    ) -> Forecast:
        """``size`` stands in for a batch whose layout is unread. ``held_bytes`` lie beside a micro-batch."""
        tracker = self._tracker
        room_bytes = tracker.budget.gpu.usable_bytes - tracker.resting_bytes - held_bytes
        most_bytes, factor = self._needs.bound(size.terms)
        predicted_bytes = tracker.predict(signature)
        if most_bytes <= room_bytes:
            return Forecast(predicted_bytes, is_watched=self.is_wary)
        if predicted_bytes is None:
            return Forecast(is_watched=True, most_excess_bytes=most_bytes - room_bytes)
        # The model takes a few steps to follow a change in the training, and the bounds take one.
        least_bytes, margin = self._needs.least(size.terms), tracker.model.margin
        need_bytes = min(max(predicted_bytes - tracker.resting_bytes, least_bytes), most_bytes)
        if need_bytes <= room_bytes:
            is_known = factor <= _NEAR or most_bytes <= room_bytes + standing_bytes / 2
            is_watched = self.is_wary or not is_known or need_bytes * (1 + margin / 2) > room_bytes
            is_familiar = factor <= _NEAR and self._measured > 1
            most_excess_bytes = 0 if is_familiar else most_bytes - room_bytes
            return Forecast(predicted_bytes, is_watched=is_watched, most_excess_bytes=most_excess_bytes)

        # A young model's word is not enough to recompute a step that might have fitted.
        trusted_bytes = need_bytes / (1 + margin) * (self._measured >= _TRUSTED_STEPS)
        is_hopeless = max(least_bytes, trusted_bytes) > self.most_bytes(room_bytes, host_bytes)
        # Nor is it past the measured batches, where it may have let the gradients grow with them.
        grown_bytes = tracker.model.fixed_bytes * (factor - 1) if 1 < factor < math.inf else 0
        is_sure = is_hopeless or max(least_bytes, trusted_bytes - grown_bytes) > room_bytes
        return Forecast(
            predicted_bytes,
            is_too_large=True,
            is_hopeless=is_hopeless,
            is_watched=self.is_wary or not is_sure or self._recomputed.bound(size.terms)[1] > _NEAR,
            drop_bytes=math.ceil(need_bytes * (1 + margin / 2) - _AIM * room_bytes) * is_sure,
            spill_bytes=max(math.ceil(need_bytes * (1 - self.droppable_share) - room_bytes), 0) * is_sure,
            most_excess_bytes=most_bytes - room_bytes,
        )

    def learn(self, size: Signature, need_bytes: int, *, was_recomputed: bool, has_spilled: bool) -> None:
        tracker = self._tracker
        room_bytes = tracker.budget.gpu.usable_bytes - tracker.resting_bytes
        self._measured += 1
        if not tracker.is_usual and tracker.steps > 1:  # The next will have its gradients to begin with.
            need_bytes += tracker.model.fixed_bytes
        most_bytes, factor = self._needs.bound(size.terms)
        if need_bytes > most_bytes + _SURPRISE * room_bytes:
            self.beware()
        if factor > 1 or not 0.97 * most_bytes <= need_bytes <= most_bytes:
            self._needs.add(size.terms, need_bytes)
        if has_spilled and self._recomputed.bound(size.terms)[1] <= _NEAR:
            self._recomputed = Bounds()
        elif was_recomputed and not has_spilled:
            self._recomputed.add(size.terms, 1)
