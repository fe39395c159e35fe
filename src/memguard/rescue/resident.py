"""Keeping optimizer state on the host for good, for a model that would leave the GPU no room for a batch."""

import time

from memguard.diagnostics.notices import Notices
from memguard.loop import Loop
from memguard.memory.footprint import size_of, state_tensors, static_tensors
from memguard.memory.meter import Meter
from memguard.memory.peaks import PeakTracker
from memguard.units import counted, format_bytes

# Shares of the GPU.
_FULL = 0.9
_UNKNOWN_BATCH_SHARE = 1 / 8  # Before the first batch, and for a sampler's, whose size follows the room.
_MOST_BATCH_SHARE = 1 / 4  # A batch that needs more is too large, and is recomputed like any other.
_BATCH_MARGIN = 1.25


class ResidentState:
    """Moves as little state as lets a step fit, and more if a later one does not. The update works on it in place.

    The notice waits for the next update, to say how long that took. ``tracker`` is the training's.
    """

    def __init__(self, loop: Loop, meter: Meter, tracker: PeakTracker, notices: Notices) -> None:
        #: A memguard sampler sizes the batches.
        self.has_sampler = False
        self._loop, self._meter, self._tracker, self._notices = loop, meter, tracker, notices
        #: State has gone to the host, and the user has yet to be told.
        self.is_news = False
        self._gpus = 0
        self._update_started_at: float | None = None

    @property
    def is_needed(self) -> bool:
        """Whether the model is too large for the GPU, and has state that could go."""
        share = _FULL if self._tracker.steps else 1  # Until a step has failed to fit, one may.
        most_bytes, held_bytes = share * self._tracker.usable_bytes, self._meter.read().allocated_bytes
        # Counting takes long. The gradients and DDP's buckets are each no larger than all that is held now.
        if (held_bytes + self._meter.reserve.resident_bytes) * (2 + (self._notices.world_size > 1)) < most_bytes:
            return False
        return next(state_tensors(self._loop.optimizers), None) is not None and self._model_bytes() > most_bytes

    def move_out(self, most_bytes: int) -> None:
        """Call between steps: before the first, and after one that did not fit."""
        if not self.is_needed:
            return
        tracker, reserve, budget = self._tracker, self._meter.reserve, self._tracker.budget
        usable_bytes, model_bytes, was_resident = tracker.usable_bytes, self._model_bytes(), reserve.resident_bytes
        aim_bytes, batch_bytes = _FULL * usable_bytes, _BATCH_MARGIN * self._batch_bytes()
        if self.has_sampler:
            aim_bytes = budget.target_bytes - budget.gpu.foreign_bytes
        if self.has_sampler or not tracker.steps:
            batch_bytes = _UNKNOWN_BATCH_SHARE * usable_bytes
        need_bytes = model_bytes + min(batch_bytes, _MOST_BATCH_SHARE * usable_bytes)
        # An update may need scratch space, as large as the weights for a foreach one.
        need_bytes = max(need_bytes, tracker.needs.get("optimizer", 0) + was_resident)
        wanted_bytes, moved = min(need_bytes - aim_bytes, most_bytes), []
        for tensor in state_tensors(self._loop.optimizers) if wanted_bytes > was_resident else ():
            if wanted_bytes > 0 and tensor.device.type == self._loop.device.type and tensor.ndim:
                moved.append(tensor)
                wanted_bytes -= size_of([tensor])
        if reserve.move_out(moved):
            budget.forget_resting()
            tracker.update_resting()
            self.is_news |= not was_resident
            self._gpus = -(-model_bytes * self._notices.world_size // int((1 - _MOST_BATCH_SHARE) * usable_bytes))

    def update_started(self) -> None:
        """Call while ``is_news``, as ``update_finished``."""
        if self._meter.is_alive():  # That waits for the device, so that the clock is right.
            self._update_started_at = time.perf_counter()

    def update_finished(self, step_started_at: float) -> None:
        if self._update_started_at is not None and self._meter.is_alive():
            now = time.perf_counter()
            update_seconds, step_seconds = now - self._update_started_at, now - step_started_at
            self._tell(f"the update now takes {update_seconds:.2g} s of a step's {step_seconds:.2g} s")

    def close(self) -> None:
        if self.is_news:
            self._tell("each update is slower")

    def _tell(self, cost: str) -> None:
        self.is_news, size = False, format_bytes(self._meter.reserve.resident_bytes)
        self._notices.notice(
            "state_on_host",
            f"the model leaves the GPU no room for batches, so {size} of the optimizer's state stays on the host.",
            f"The result is the same, and {cost}. Sharding the model over {counted(self._gpus, 'GPU')} (FSDP or "
            "DeepSpeed) would avoid that.",
            by_all_ranks=True,
        )

    def _gradient_bytes(self) -> int:
        """Of the parameters that have had a gradient, as their state shows."""
        optimizers = self._loop.optimizers
        return size_of([each for optimizer in optimizers for each, state in optimizer.state.items() if state])

    def _model_bytes(self) -> int:
        """What training holds whatever the batch, on the GPU and the host together."""
        loop, ddp = self._loop, self._loop.ddp
        has_buckets = ddp is not None and not ddp.gradient_as_bucket_view
        return size_of(static_tensors(loop.model, loop.optimizers)) + self._gradient_bytes() * (1 + has_buckets)

    def _batch_bytes(self) -> int:
        """What the latest batch needed beside the gradients. The first had none in its forward, and the next may."""
        tracker = self._tracker
        first_bytes = tracker.needs.get("forward", 0) * (tracker.steps == 1)
        return max(max(tracker.batch_need_bytes - self._gradient_bytes(), first_bytes) - tracker.resting_bytes, 0)
