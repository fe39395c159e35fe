"""Deciding which steps run with offloading armed, and how much they may keep on the device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import nn

from memguard.batches.signature import Signature
from memguard.memory.offload import Offloader
from memguard.memory.peaks import PeakTracker

_FIRST_STEPS = 3
_WARY_STEPS = 16  # After a surprise.
_IDLE_STEPS = 200  # Without offloading, after which its host memory is given back.
_SURPRISE = 0.05  # Of the GPU.


class OffloadPolicy:
    """``offloader`` is None where nothing is ever offloaded."""

    def __init__(
        self, offloader: Offloader | None, tracker: PeakTracker, module: nn.Module, *, is_always: bool
    ) -> None:
        #: The latest step moved tensors to the host, and had to stop for lack of room there.
        self.has_moved = self.is_host_full = False
        self._offloader, self._tracker, self._module, self._is_always = offloader, tracker, module, is_always
        self._wary_until = _FIRST_STEPS
        self._moved_at: int | None = None

    @property
    def is_on(self) -> bool:
        return self._offloader is not None

    @property
    def capacity_bytes(self) -> int:
        """The most that a step can keep on the host."""
        return self._offloader.max_host_bytes if self._offloader else 0

    def ahead(
        self, signature: Signature | None, *, can_retry: bool, is_planned: bool = False
    ) -> AbstractContextManager[None]:
        """Around a batch's first attempt. Nothing moves until the GPU is nearly full.

        A shape that ``is_planned`` was chosen to fit, so that being new does not make it risky.
        """
        if not self.is_on or (can_retry and not self._is_always):
            return nullcontext()
        if not self._is_always and not self._is_risky(signature, is_planned=is_planned):
            return nullcontext()
        tracker = self._tracker
        if (tracker.predict(signature) or 0) > tracker.budget.gpu.usable_bytes:
            return self.rescue()
        return self._armed(int(0.97 * tracker.budget.gpu.usable_bytes), retry_operators=not can_retry)

    def rescue(self) -> AbstractContextManager[None]:
        """Around an attempt that is known not to fit."""
        budget = self._tracker.budget
        return self._armed(budget.target_bytes - budget.gpu.foreign_bytes, retry_operators=True)

    def room_for_trial(self) -> AbstractContextManager[None]:
        """Around a trial run, which is no part of the batch's account."""
        if self._offloader is None:
            return nullcontext()
        usable_bytes = self._tracker.budget.gpu.usable_bytes
        return self._offloader.armed(self._module, keep_under_bytes=int(0.97 * usable_bytes), retry_operators=True)

    def begin_step(self) -> None:
        self.has_moved = self.is_host_full = False
        if self._offloader and self._moved_at is not None and self._tracker.steps - self._moved_at > _IDLE_STEPS:
            self._moved_at = None
            self._offloader.release()

    def note_step(self, predicted_bytes: int | None) -> None:
        tracker = self._tracker
        miss_bytes = tracker.batch_peak_bytes + tracker.offloaded_bytes - (predicted_bytes or tracker.batch_peak_bytes)
        if miss_bytes > _SURPRISE * tracker.budget.gpu.capacity_bytes:
            self._wary_until = tracker.steps + _WARY_STEPS

    def _is_risky(self, signature: Signature | None, *, is_planned: bool) -> bool:
        tracker = self._tracker
        if (
            signature is None
            or tracker.steps <= self._wary_until
            or not (is_planned or tracker.model.has_held(signature))
        ):
            return True
        return (tracker.predict(signature) or 0) - tracker.resting_bytes > tracker.budget.room_bytes

    @contextmanager
    def _armed(self, keep_under_bytes: int, *, retry_operators: bool) -> Iterator[None]:
        offloader = self._offloader
        assert offloader is not None
        try:
            with offloader.armed(self._module, keep_under_bytes=keep_under_bytes, retry_operators=retry_operators):
                yield
        finally:
            self.is_host_full |= offloader.is_host_full
            if offloader.moved_bytes:
                self._moved_at = self._tracker.steps
        self.has_moved |= offloader.moved_bytes > 0
        self._tracker.offloaded_bytes = max(self._tracker.offloaded_bytes, offloader.peak_moved_bytes)
