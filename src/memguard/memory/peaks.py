"""Measuring each step of one stage, and teaching the memory model."""

import time
from bisect import bisect_left
from itertools import accumulate
from operator import attrgetter

from torch import Tensor, nn

from memguard.batches.signature import Signature
from memguard.memory.budget import Budget
from memguard.memory.footprint import parameters_of, size_of
from memguard.memory.meter import Meter, Reading
from memguard.memory.model import MemoryModel

_FIRST_MEND_WAIT, _LONGEST_MEND_WAIT = 8, 256  # In steps. Where mending does not help, it must not cost much either.
_MORE_ROOM = 1.1  # As after a neighbour has left.
_RECOUNT_STEPS, _RELIST_STEPS = 32, 128
_SAMPLED_PARAMETERS = 24
_GPU_STEPS = 4  # However short the steps are, the driver is asked about the rest of the GPU so often.
OUTSIDE = "outside a step"
_gradient_of = attrgetter("grad")


class PeakTracker:
    """Follows a step through its phases: forward, backward, optimizer, and outside.

    A step's *need* is what it would have peaked at on an endless GPU: with what spilled to the host, and with the
    activations that were dropped to be recomputed. The model is fitted to the need above the step's *resting* memory,
    which is what is allocated at its start, less batch and gradients.
    """

    def __init__(self, meter: Meter, fraction: float, trained: nn.Module | None = None) -> None:
        self.meter = meter
        self.model = MemoryModel()
        self._opening = meter.read()
        self.budget = Budget(fraction, meter.gpu(self._opening.reserved_bytes))
        #: The most that the allocator can hold, as of the step in hand.
        self.usable_bytes = self.budget.gpu.usable_bytes
        self.phase = OUTSIDE
        self.steps = 0
        #: The need of each phase so far.
        self.needs: dict[str, int] = {}
        #: The most that was allocated at once, on the GPU and the host together, and the most that the GPU held.
        self.peak_allocated_bytes = self.peak_reserved_bytes = 0
        #: Activations that are dropped now.
        self.dropped_bytes = 0
        self.resting_bytes = self.retries = 0
        #: The allocator's count of OOMs, as far as they have been dealt with, and as it was last read.
        self.known_ooms = self.ooms = self._opening.ooms
        #: False for the first step, and for one that starts without the gradients that the last one started with.
        self.has_usual_start = False
        #: The latest step used the host, although what it held at once would have fitted the GPU.
        self.has_spilled_needlessly = False
        #: The batch on the device, which stays there while its micro-batches run.
        self.held_bytes = 0
        self._gradients = None if trained is None else _Gradients(trained)
        #: The gradients that the step began with.
        self.opening_gradient_bytes = 0
        self._gradient_bytes = 0
        self._gpu_due_at = 0.0
        self._is_mend_due = False
        self._may_mend_at, self._mend_wait = 0, _FIRST_MEND_WAIT
        #: What the allocator could hold when its cache was last mended.
        self._mended_bytes = 0

    @property
    def need_bytes(self) -> int:
        """Of the phase that has needed most."""
        return max(self.needs.values(), default=0)

    @property
    def batch_need_bytes(self) -> int:
        """Of forward and backward."""
        return max(self.needs.get("forward", 0), self.needs.get("backward", 0))

    @property
    def spilled_bytes(self) -> int:
        """The least that the step must have had on the host."""
        return max(self.peak_allocated_bytes - self.usable_bytes, 0)

    @property
    def room_bytes(self) -> int:
        """What a step can take of the GPU, above its resting memory."""
        return self.usable_bytes - self.resting_bytes

    @property
    def has_overflowed(self) -> bool:
        """Whether the step so far has needed more than the GPU has, or was refused a request."""
        return self.ooms > self.known_ooms or max(self.needs.values(), default=0) > self.usable_bytes

    def open_step(self, batch_bytes: int, reading: Reading) -> None:
        """Starts measuring a step, and updates the budget. ``reading`` is from just now."""
        self.steps += 1
        if self._is_mend_due:
            self._mend_cache()
            reading = self.meter.read()
        self.meter.reset_peak()
        self._opening, self.phase, self.needs, self.held_bytes = reading, "forward", {}, batch_bytes
        self.peak_allocated_bytes = self.peak_reserved_bytes = self.dropped_bytes = 0
        self.known_ooms = self.ooms = reading.ooms
        self.resting_bytes = self._resting(reading)
        # Without those gradients it needs less than its shape will at other times.
        self.has_usual_start = self.steps > 1 and self._gradient_bytes >= self.opening_gradient_bytes
        self.opening_gradient_bytes = self._gradient_bytes
        resting_bytes = self.resting_bytes if self.has_usual_start or self.steps == 1 else self.budget.resting_bytes
        if self.has_usual_start and self.steps % _GPU_STEPS and time.monotonic() < self._gpu_due_at:
            self.budget.update(self.budget.gpu, resting_bytes)
        else:
            self._update_budget(reading, resting_bytes)
        self.model.start_bytes = self.resting_bytes

    def fold(self) -> Reading:
        """Count the peak so far towards the phase in hand."""
        reading = self.meter.read()
        if self.phase != OUTSIDE:
            need_bytes = reading.peak_allocated_bytes + self.dropped_bytes
            self.needs[self.phase] = max(self.needs.get(self.phase, 0), need_bytes)
            self.peak_allocated_bytes = max(self.peak_allocated_bytes, reading.peak_allocated_bytes)
            self.peak_reserved_bytes = max(self.peak_reserved_bytes, reading.peak_reserved_bytes)
            self.retries, self.ooms = reading.retries - self._opening.retries, reading.ooms
        return reading

    def switch(self, phase: str) -> None:
        """Ends the phase in hand and begins ``phase``, which also takes any stretch outside the step before it."""
        if self.phase not in (OUTSIDE, phase):
            self.fold()
            self.meter.reset_peak()
        self.phase = phase

    def open_backward(self, *, is_apart: bool = True) -> None:
        """Unless it ``is_apart``, the forward's peak counts as the backward's, which saves reading the counters."""
        if self.phase == "forward" and not is_apart:
            self.phase = "backward"
        self.switch("backward")

    def open_optimizer_phase(self) -> None:
        self.switch("optimizer")
        # A loop that clears its gradients before each step has none for open_step to count.
        if self._gradients is not None and not self.opening_gradient_bytes and self.steps % _RECOUNT_STEPS == 1:
            self.model.fixed_bytes = self._gradients.size_bytes(self.steps) or self.model.fixed_bytes

    def note_dropped(self, size_bytes: int) -> None:
        """Call after ``fold``, once activations were dropped or, with a negative size, are about to be recomputed."""
        self.dropped_bytes = max(self.dropped_bytes + size_bytes, 0)
        self.meter.reset_peak()

    def close_step(self, signature: Signature | None, *, has_used_host: bool = False) -> None:
        """Ends the step, and teaches the memory model if the batch ran whole and so has a ``signature``."""
        self.switch(OUTSIDE)
        if not self.has_usual_start:  # The optimizer's state may be new, and the plan must not wait a step for it.
            self.update_resting()
        has_fitted = self.need_bytes <= self.usable_bytes
        self.budget.note_step(retried=self.retries > 0 and has_fitted)
        # The allocator turns to the host reserve where it would have retried. The cache is then emptied in any case,
        # and one that grew again step by step would spill at each new peak.
        self.has_spilled_needlessly = is_needless = has_used_host and not self.spilled_bytes
        self._is_mend_due = is_needless or (has_fitted and self.retries > 0 and self.steps >= self._may_mend_at)
        if is_needless:
            gpu = self.meter.gpu(self.meter.read().reserved_bytes)  # A neighbour may have come since the step began.
            self.has_spilled_needlessly = self.peak_allocated_bytes <= gpu.usable_bytes
            self.budget.note_spill(self.need_bytes + gpu.foreign_bytes)
        if signature is not None:
            self.model.observe(
                signature,
                self.batch_need_bytes,
                optimizer_peak_bytes=self.needs.get("optimizer") if self.has_usual_start else None,
                rough=not self.has_usual_start,
                is_opening=not self.has_usual_start,
            )

    def expect_full_gpu(self) -> None:
        """Call after each step of a run whose batches grow to the budget.

        Under a cap its cache will need mending. To wait until a step has spilled for that reason would cost seconds.
        """
        if self.need_bytes > self.usable_bytes:  # Its rescue may have emptied the cache.
            self._mended_bytes = 0
        if self.usable_bytes < 2 * self.peak_reserved_bytes:
            self._is_mend_due |= self.usable_bytes > _MORE_ROOM * self._mended_bytes

    def update_resting(self) -> None:
        """Between steps, after what the model holds has changed."""
        reading = self.meter.read()
        self._update_budget(reading, self._resting(reading))

    def let_go(self) -> None:
        """Hold no parameter, and list them anew at the next step."""
        if self._gradients is not None:
            self._gradients.let_go()

    def predict(self, signature: Signature | None) -> int | None:
        """The expected need of forward and backward."""
        if signature is None or not self.model.has_measurements:
            return None
        return self.resting_bytes + round(self.model.fit.step_bytes(signature))

    def _mend_cache(self) -> None:
        self._is_mend_due, self._may_mend_at = False, self.steps + self._mend_wait
        self._mend_wait = min(2 * self._mend_wait, _LONGEST_MEND_WAIT)
        self._mended_bytes = self.usable_bytes
        self.meter.mend_cache()

    def _update_budget(self, reading: Reading, resting_bytes: int) -> None:
        gpu = self.meter.gpu(reading.reserved_bytes)
        self.usable_bytes, self._gpu_due_at = gpu.usable_bytes, time.monotonic() + self.meter.gpu_seconds
        self.budget.update(gpu, resting_bytes)

    def _resting(self, reading: Reading) -> int:
        if self._gradients is not None:
            self._gradient_bytes = self._gradients.size_bytes(self.steps)
            self.model.fixed_bytes = self._gradient_bytes or self.model.fixed_bytes
        return max(reading.allocated_bytes - self.held_bytes - self._gradient_bytes, 0)


class _Gradients:
    """Tells how much a model's gradients hold.

    Looking at every parameter takes longer than all else in a step. So the answer is kept for a while, and given again
    whenever the same ones among a few parameters have a gradient.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.let_go()

    def let_go(self) -> None:
        #: Each parameter, and the size of its gradient.
        self._sizes: list[tuple[Tensor, int]] = []
        self._sample: list[Tensor] = []
        self._answers: dict[tuple[type, ...], int] = {}
        self._relist_at = 0

    def size_bytes(self, step: int) -> int:
        if step >= self._relist_at:
            parameters = [each for each in parameters_of(self._module) if not nn.parameter.is_lazy(each)]
            self._sizes = [(each, size_of([each if each.grad is None else each.grad])) for each in parameters]
            self._answers, self._relist_at = {}, step + min(step, _RELIST_STEPS)
            self._sample = _sample_by_size([entry for entry in self._sizes if entry[0].requires_grad] or self._sizes)
        elif step % _RECOUNT_STEPS == 1:
            self._answers = {}
        if (pattern := tuple(map(type, map(_gradient_of, self._sample)))) not in self._answers:
            self._answers[pattern] = sum([size for parameter, size in self._sizes if parameter.grad is not None])
        return self._answers[pattern]


def _sample_by_size(sizes: list[tuple[Tensor, int]]) -> list[Tensor]:
    """Evenly over the bytes, so that no large part of the model is missed."""
    ends = list(accumulate(size for _, size in sizes))
    places = {
        bisect_left(ends, ends[-1] * index / _SAMPLED_PARAMETERS) for index in range(1, _SAMPLED_PARAMETERS + 1) if ends
    }
    return [sizes[place][0] for place in places]
