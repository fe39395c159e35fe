"""How much memory a sampler sizes its batches for. A step may pass that, and is rescued only on a full GPU."""

from collections import deque

from memguard.memory.meter import GpuMemory

_HOLD_STEPS = 32  # Memory that was taken counts as taken for this long, so that a flicker does not move the plan.
_LEAD_STEPS = 8  # A plan serves batches that are trained about this much later.
_RETRY_WINDOW, _TOO_MANY_RETRIES = 32, 8
_RETRY_BACKOFF, _MOST_RETRY_BACKOFF = 0.02, 0.06
_SPILL_BACKOFF, _MOST_SPILL_BACKOFF = 0.06, 0.18
_FIRST_CALM_STEPS = 100


class Budget:
    """``fraction`` of the GPU, less what is there before a step, and less a share if the allocator struggles."""

    def __init__(self, fraction: float, gpu: GpuMemory) -> None:
        self.fraction = fraction
        self.gpu = gpu
        #: What the model holds between steps, gradients and the batch aside.
        self.resting_bytes = 0
        #: The share of the GPU given up to the allocator.
        self.backoff = 0.0
        #: The bytes that a leak adds with each batch.
        self.leak_rate = 0.0
        self._foreign = deque([gpu.foreign_bytes], maxlen=_HOLD_STEPS)
        self._resting = deque([0], maxlen=_HOLD_STEPS)
        self._retried: deque[bool] = deque(maxlen=_RETRY_WINDOW)
        self._calm_steps, self._calm_needed = 0, _FIRST_CALM_STEPS

    @property
    def target_bytes(self) -> int:
        """What everything on the GPU should stay under."""
        return int(self.gpu.capacity_bytes * max(self.fraction - self.backoff, self.fraction / 2))

    @property
    def target_room_bytes(self) -> int:
        """What a step should stay under, above its resting memory. ``PeakTracker.room_bytes`` is the hard limit."""
        return self.target_bytes - self.most_foreign_bytes - self.most_resting_bytes

    @property
    def most_foreign_bytes(self) -> int:
        """The most that was lately held outside the allocator."""
        return max(self._foreign)

    @property
    def most_resting_bytes(self) -> int:
        """The most that the model will soon hold at rest."""
        return max(self._resting) + int(self.leak_rate * _LEAD_STEPS)

    @property
    def hard_room_bytes(self) -> int:
        """What a step cannot pass, above its resting memory."""
        return self.gpu.usable_bytes - self.resting_bytes

    def is_well_over(self, need_bytes: int) -> bool:
        """Whether a step that needs so much is nearer to the one that made the budget back off than to the budget."""
        return need_bytes + self.gpu.foreign_bytes > self.target_bytes + _SPILL_BACKOFF / 2 * self.gpu.capacity_bytes

    def set_accumulation(self, batches: int) -> None:
        """What is held between steps rises through an accumulation, so its highest is remembered for a whole one."""
        self._resting = deque(self._resting, maxlen=max(_HOLD_STEPS, batches + 1))

    def update(self, gpu: GpuMemory, resting_bytes: int) -> None:
        self.gpu, self.resting_bytes = gpu, resting_bytes
        self._foreign.append(gpu.foreign_bytes)
        self._resting.append(resting_bytes)

    def forget_resting(self) -> None:
        """The model holds less from now on."""
        self._resting.clear()

    def note_step(self, *, retried: bool) -> None:
        """Lowers the budget while the allocator often retries, that is, empties its cache to find room."""
        self._retried.append(retried)
        self._calm_steps = 0 if retried else self._calm_steps + 1
        if retried and sum(self._retried) >= _TOO_MANY_RETRIES and len(self._retried) == _RETRY_WINDOW:
            self._back_off(_RETRY_BACKOFF, _MOST_RETRY_BACKOFF)
            self._retried.clear()
        elif self.backoff and self._calm_steps >= self._calm_needed:
            self.backoff = max(round(self.backoff - _RETRY_BACKOFF, 4), 0.0)
            self._calm_steps = 0
            self._calm_needed *= 2  # If the trouble comes back, each try is rarer than the last.

    def note_spill(self, used_bytes: int) -> None:
        """A step has used the host, with so much on the GPU in all.

        If that is within the budget, it lacked only a gap for one large tensor. That costs many steps' time, so once
        is enough to put the budget under that step, if it can go so low. Batches over it are being shrunk anyway.
        """
        slack = (self.target_bytes - used_bytes) / self.gpu.capacity_bytes
        if 0 <= slack < _MOST_SPILL_BACKOFF - self.backoff:
            self._back_off(slack + _SPILL_BACKOFF, _MOST_SPILL_BACKOFF)

    def _back_off(self, share: float, most_share: float) -> None:
        self.backoff, self._calm_steps = max(min(round(self.backoff + share, 4), most_share), self.backoff), 0
