"""Measuring each step of one stage, and teaching the memory model."""

import gc

from torch import nn

from memguard.batches.signature import Signature
from memguard.memory.budget import Budget
from memguard.memory.footprint import parameters_of, size_of
from memguard.memory.meter import Meter, Reading
from memguard.memory.model import Fit, MemoryModel

_FIRST_MEND_WAIT, _LONGEST_MEND_WAIT = 8, 256  # In steps. Where mending does not help, it must not cost much either.
_RECOUNT_STEPS = 32
OUTSIDE = "outside a step"


class PeakTracker:
    """A step's memory is counted from its resting memory: what is allocated at its start, less batch and gradients."""

    def __init__(self, meter: Meter, fraction: float, trained: nn.Module | None = None) -> None:
        self.meter = meter
        self.model = MemoryModel()
        self._opening = meter.read()
        self.budget = Budget(fraction, meter.gpu(self._opening.reserved_bytes))
        self.phase = "forward"
        self.steps = 0
        #: The highest peaks of the step's phases that succeeded, and whether the step is a usual one to learn from.
        self.batch_peak_bytes = self.optimizer_peak_bytes = self.peak_reserved_bytes = 0
        self.resting_bytes = self.retries = 0
        #: The most that the step kept on the host at once.
        self.offloaded_bytes = 0
        self.is_usual = False
        #: The whole batch, and any copy of it, which stay on the device while its micro-batches run.
        self.held_bytes = 0
        #: Whether the peak of each attempt's forward is read too, which costs one more reading.
        self.reads_forward = False
        self._forward_peak_bytes = 0
        self._trained = trained
        self._batch_bytes = self._gradient_bytes = self._opening_gradient_bytes = self._counted_at_bytes = 0
        #: Resting memory, as it was after garbage was last collected.
        self._clean_bytes = 0
        self._attempt_start = self._opening
        self._is_untried = self._is_mend_due = self._is_cache_unfit = False
        self._may_mend_at, self._mend_wait = 0, _FIRST_MEND_WAIT
        self._fit_at_open = Fit()
        #: Of the step's largest micro-batch: the bytes that were predicted to grow with it, and those that did.
        self._largest_microbatch = (1.0, 0.0)

    def open_step(self, batch_bytes: int) -> None:
        self.steps += 1
        if self._is_mend_due:
            self._mend_cache()
        self._opening = self._attempt_start = reading = self.meter.read()
        self.meter.reset_peak()
        self._batch_bytes, self.offloaded_bytes, self.phase = batch_bytes, 0, "forward"
        self.batch_peak_bytes = self.optimizer_peak_bytes = self.peak_reserved_bytes = 0
        self.held_bytes = batch_bytes
        self.resting_bytes = self._resting(reading)
        # A step that starts without the gradients that the last one started with needs less than a usual one.
        self.is_usual = self.steps > 1 and self._gradient_bytes >= self._opening_gradient_bytes
        self._opening_gradient_bytes = self._gradient_bytes
        resting_bytes = self.resting_bytes if self.is_usual or self.steps == 1 else self.budget.resting_bytes
        self.budget.update(self.meter.gpu(reading.reserved_bytes), resting_bytes)
        self.model.start_bytes = self.resting_bytes
        self._fit_at_open, self._largest_microbatch = self.model.fit, (1.0, 0.0)
        self._is_untried = True

    def open_attempt(self, signature: Signature | None, *, is_whole: bool) -> None:
        """A usual step's only attempt starts from the step's own reading, so that a phase costs one read."""
        is_first, self._is_untried = is_whole and self._is_untried, False
        is_cache_unfit, self._is_cache_unfit = self._is_cache_unfit, False
        self.phase = "forward"
        if not is_first:
            if is_cache_unfit and signature is not None and self.model.has_usual_steps:
                self.meter.fit_cache(round(self.model.fit.step_bytes(signature)))
            self._attempt_start = self.meter.read()
            self.meter.reset_peak()

    def open_backward(self) -> None:
        if self.reads_forward and self.phase == "forward":
            self._forward_peak_bytes = self.meter.read().peak_allocated_bytes
        self.phase = "backward"

    def attempt_bytes(self) -> tuple[int, int]:
        """How far above its start the latest attempt peaked: in forward, and in all."""
        start_bytes, peak_bytes = self._attempt_start.allocated_bytes, self.meter.read().peak_allocated_bytes
        forward_bytes = self._forward_peak_bytes if self.phase == "backward" else peak_bytes
        return max(forward_bytes - start_bytes, 0), max(peak_bytes - start_bytes, 0)

    def close_microbatch(self, signature: Signature, microbatch_bytes: int, *, is_planned: bool) -> None:
        """Learn from it as if it had been a batch: with a copy of itself, and without the batch that it came from."""
        peak_bytes, fit = self._fold().peak_allocated_bytes - self.held_bytes + microbatch_bytes, self._fit_at_open
        if is_planned:  # The usual one runs on top of the gradients of those before it.
            gradient_bytes = self._attempt_start.allocated_bytes - self.held_bytes - self.resting_bytes
            peak_bytes += max(self.model.fixed_bytes - max(gradient_bytes, 0), 0)
        elif (
            self.model.has_usual_steps and (predicted_bytes := fit.batch_bytes(signature)) > self._largest_microbatch[0]
        ):
            held_bytes = self.resting_bytes + fit.constant_bytes + self.model.fixed_bytes
            self._largest_microbatch = predicted_bytes, peak_bytes - held_bytes
        is_usual = is_planned and self.steps > 1 and not self.offloaded_bytes
        self.model.observe(signature, max(peak_bytes, 0), rough=not is_usual)

    def open_optimizer_phase(self) -> Reading:
        reading = self._fold()
        self.meter.reset_peak()
        self.phase, self._is_untried = "optimizer", False
        # A loop that clears its gradients before each step has none for open_step to count.
        if self._trained is not None and not self._opening_gradient_bytes and (self.steps - 1) % _RECOUNT_STEPS == 0:
            self.model.fixed_bytes = self._count_gradients() or self.model.fixed_bytes
        return reading

    def close_optimizer_phase(self) -> None:
        """For a step that goes on after an optimizer's."""
        self._fold()
        self.meter.reset_peak()
        self.phase = "forward"

    def pause(self) -> None:
        """What the user's loop does from here on is no part of the step, until an optimizer's phase opens."""
        self._fold()
        self.phase = OUTSIDE

    def close_step(self, signature: Signature | None, *, is_whole: bool, is_planned: bool = False) -> None:
        reading = self._fold()
        self.retries = reading.retries - self._opening.retries
        if not self.is_usual:  # The optimizer's state may be new, and the plan must not wait a step for it.
            copy_bytes = self.held_bytes - self._batch_bytes
            self.budget.update(self.meter.gpu(reading.reserved_bytes), max(self._resting(reading) - copy_bytes, 0))
        if is_whole and self.offloaded_bytes and signature is not None:
            self.model.observe(signature, self.batch_peak_bytes + self.offloaded_bytes, rough=True)
        elif is_whole or is_planned:
            self.budget.note_step(retried=self.retries > 0)
            self._is_mend_due = self.retries > 0 and self.steps >= self._may_mend_at
            if is_whole and signature is not None:
                optimizer_bytes = self.optimizer_peak_bytes if self.is_usual and self.optimizer_peak_bytes else None
                self.model.observe(
                    signature,
                    self.batch_peak_bytes,
                    optimizer_peak_bytes=optimizer_bytes,
                    rough=not self.is_usual,
                    is_opening=not self.is_usual,
                )

    def predict(self, signature: Signature | None) -> int | None:
        """The expected peak of forward and backward."""
        if signature is None or not self.model.has_measurements:
            return None
        return self.resting_bytes + round(self.model.fit.step_bytes(signature))

    def estimate_whole(self, signature: Signature) -> int:
        """What the batch that has just run as micro-batches would have needed whole, above resting memory."""
        fit, (predicted_bytes, measured_bytes) = self._fit_at_open, self._largest_microbatch
        if measured_bytes <= 0:
            return round(self.model.fit.step_bytes(signature))
        return round(fit.constant_bytes + fit.batch_bytes(signature) * measured_bytes / predicted_bytes)

    def note_copy(self) -> None:
        """The batch that failed, and the copy from which it is run again, are both still held."""
        self.held_bytes = 2 * self._batch_bytes

    def allocator_has_failed(self) -> bool:
        """Whether torch's allocator has refused a request in this attempt."""
        return self.meter.read().ooms > self._attempt_start.ooms

    def holds_failed_attempt(self) -> bool:
        """Whether much more is allocated than before the attempt."""
        start_bytes = max(self._attempt_start.allocated_bytes, self._opening.allocated_bytes)
        spare_bytes = 2 * self._batch_bytes + self.model.fixed_bytes + self.budget.gpu.capacity_bytes // 50
        return self.meter.read().allocated_bytes > start_bytes + spare_bytes

    def may_hold_garbage(self) -> bool:
        """Whether resting memory has grown since the last collection, as when a step catches errors of its own."""
        return self.resting_bytes > 1.01 * self._clean_bytes

    def collect_garbage(self) -> None:
        """Free the tensors in reference cycles. It takes as long as a step, so call it only on a sign of some."""
        before_bytes = self.meter.read().allocated_bytes
        gc.collect()
        self._clean_bytes = self.resting_bytes - (before_bytes - self.meter.read().allocated_bytes)

    def fit_cache_to_next_attempt(self) -> None:
        self._is_cache_unfit = True

    def _mend_cache(self) -> None:
        self._is_mend_due, self._may_mend_at = False, self.steps + self._mend_wait
        self._mend_wait = min(2 * self._mend_wait, _LONGEST_MEND_WAIT)
        self.meter.mend_cache()

    def _fold(self) -> Reading:
        reading = self.meter.read()
        if self.phase == OUTSIDE:
            return reading
        if self.phase == "optimizer":
            self.optimizer_peak_bytes = max(self.optimizer_peak_bytes, reading.peak_allocated_bytes)
        else:
            self.batch_peak_bytes = max(self.batch_peak_bytes, reading.peak_allocated_bytes)
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, reading.peak_reserved_bytes)
        return reading

    def _resting(self, reading: Reading) -> int:
        held_bytes = reading.allocated_bytes - self._batch_bytes
        if self._trained is not None and abs(held_bytes - self._counted_at_bytes) > held_bytes // 200:
            self._counted_at_bytes = held_bytes
            self._gradient_bytes = self._count_gradients()
            self.model.fixed_bytes = self._gradient_bytes or self.model.fixed_bytes
        return max(held_bytes - self._gradient_bytes, 0)

    def _count_gradients(self) -> int:
        assert self._trained is not None
        return size_of(parameter.grad for parameter in parameters_of(self._trained))
