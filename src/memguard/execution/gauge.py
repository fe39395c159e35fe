"""Measuring the attempts of one stage, and knowing from them what will fit."""

import gc
import traceback
from collections import deque
from dataclasses import dataclass, replace

import torch
from torch import nn

from memguard.batches.signature import Signature
from memguard.diagnostics.message import parse_figures
from memguard.diagnostics.oom import ErrorKind, classify, error_text
from memguard.execution.attributes import detach_kept, graph_mark
from memguard.execution.microbatches import Cost
from memguard.execution.optimizer import size_of
from memguard.formats.incident import ErrorRecord, MemoryState
from memguard.memory.budget import Budget
from memguard.memory.meter import Meter, Reading
from memguard.memory.model import Fit, MemoryModel

_FAILURE_STEPS = 1000  # How long a signature that failed is split without being tried.
_FIRST_MEND_WAIT, _LONGEST_MEND_WAIT = 8, 256  # In steps. Where mending does not help, it must not cost much either.
_GUESS = Fit(slopes=(0.0, 1.0, 0.0, 0.0, 0.02, 0.0))


@dataclass(frozen=True)
class Failure:
    """A memory error, or one that is taken for it, and the GPU as it was then."""

    exception: Exception
    kind: ErrorKind
    phase: str
    error: ErrorRecord
    memory: MemoryState
    peak_reserved_bytes: int


class Gauge:
    """A step's memory is counted from its resting memory: what is allocated at its start, less batch and gradients."""

    def __init__(self, meter: Meter, fraction: float, trained: nn.Module | None = None) -> None:
        self.meter = meter
        self.model = MemoryModel()
        self._opening = meter.read()
        self.budget = Budget(fraction, meter.gpu(self._opening.reserved_bytes))
        self.phase = "forward"
        #: The highest peaks of the step's phases that succeeded, and whether the step is a usual one to learn from.
        self.batch_peak_bytes = self.optimizer_peak_bytes = self.peak_reserved_bytes = 0
        self.resting_bytes = self.retries = 0
        self.is_usual = False
        self._trained = trained
        self._steps = self._batch_bytes = self._gradient_bytes = self._counted_at_bytes = 0
        self._ooms = self._opening.ooms
        self._attempt_start_bytes = self._graph_mark = 0
        self._is_untried = self._is_mend_due = self._is_cache_unfit = False
        self._may_mend_at, self._mend_wait = 0, _FIRST_MEND_WAIT
        #: The whole batch, and any copy of it, which stay on the device while its micro-batches run.
        self._held_bytes = 0
        self._fit_at_open = Fit()
        #: Of the step's largest micro-batch: the bytes that were predicted to grow with it, and those that did.
        self._largest_piece = (1.0, 0.0)
        self._failed: deque[tuple[int, Signature, int]] = deque(maxlen=64)

    def open_step(self, batch_bytes: int) -> None:
        self._steps += 1
        if self._is_mend_due:
            self._mend_cache()
        self._opening = reading = self.meter.read()
        self.meter.reset_peak()
        self._ooms, self._batch_bytes, self.phase = reading.ooms, batch_bytes, "forward"
        self.batch_peak_bytes = self.optimizer_peak_bytes = self.peak_reserved_bytes = 0
        self._held_bytes, gradient_bytes = batch_bytes, self._gradient_bytes
        self.resting_bytes = self._resting(reading)
        # Lightning keeps the last step's gradients through forward, but not before the first or after a validation.
        self.is_usual = self._steps > 1 and self._gradient_bytes >= gradient_bytes
        resting_bytes = self.resting_bytes if self.is_usual or self._steps == 1 else self.budget.resting_bytes
        self.budget.update(self.meter.gpu(reading.reserved_bytes), resting_bytes)
        self.model.start_bytes = self.resting_bytes
        self._fit_at_open, self._largest_piece = self.model.fit, (1.0, 0.0)
        self._is_untried = True

    def open_attempt(self, signature: Signature | None, *, is_whole: bool) -> None:
        """A usual step's only attempt starts from the step's own reading, so that a phase costs one read."""
        reading, is_first, self._is_untried = self._opening, is_whole and self._is_untried, False
        is_cache_unfit, self._is_cache_unfit = self._is_cache_unfit, False
        if not is_first:
            if is_cache_unfit and signature is not None and self.model.has_usual_steps:
                self.meter.fit_cache(round(self.model.fit.step_bytes(signature)))
            reading = self.meter.read()
            self.meter.reset_peak()
        self._ooms, self._attempt_start_bytes, self.phase = reading.ooms, reading.allocated_bytes, "forward"
        self._graph_mark = graph_mark()

    def close_microbatch(self, signature: Signature, piece_bytes: int) -> None:
        """Learn from a micro-batch as if it had been a batch: with a copy of itself, and without the batch it came from."""
        peak_bytes, fit = self._fold().peak_allocated_bytes - self._held_bytes + piece_bytes, self._fit_at_open
        if self.model.has_usual_steps and (predicted_bytes := fit.batch_bytes(signature)) > self._largest_piece[0]:
            held_bytes = self.resting_bytes + fit.constant_bytes + self.model.fixed_bytes
            self._largest_piece = predicted_bytes, peak_bytes - held_bytes
        self.model.observe(signature, max(peak_bytes, 0), rough=True)

    def estimate_whole(self, signature: Signature) -> int:
        """What the batch that has just run in micro-batches would have needed whole, above resting memory."""
        fit, (predicted_bytes, measured_bytes) = self._fit_at_open, self._largest_piece
        if measured_bytes <= 0:
            return round(self.model.fit.step_bytes(signature))
        return round(fit.constant_bytes + fit.batch_bytes(signature) * measured_bytes / predicted_bytes)

    def open_optimizer_phase(self) -> Reading:
        reading = self._fold()
        self.meter.reset_peak()
        self.phase, self._is_untried = "optimizer", False
        return reading

    def close_optimizer_phase(self) -> None:
        """For manual optimization, where a step may go on after an optimizer's."""
        self._fold()
        self.meter.reset_peak()
        self.phase = "forward"

    def close_step(self, signature: Signature | None, *, is_whole: bool) -> None:
        reading = self._fold()
        self.retries = reading.retries - self._opening.retries
        if not self.is_usual:  # The optimizer's state may be new, and the plan must not wait a step to hear of it.
            copy_bytes = self._held_bytes - self._batch_bytes
            self.budget.update(self.meter.gpu(reading.reserved_bytes), max(self._resting(reading) - copy_bytes, 0))
        if is_whole:
            self.budget.note_step(retried=self.retries > 0)
            self._is_mend_due = self.retries > 0 and self._steps >= self._may_mend_at
            if signature is not None:
                optimizer_bytes = self.optimizer_peak_bytes if self.is_usual and self.optimizer_peak_bytes else None
                falls = self.model.falls
                self.model.observe(
                    signature, self.batch_peak_bytes, optimizer_peak_bytes=optimizer_bytes, rough=not self.is_usual
                )
                if self.model.falls > falls:  # What failed before may fit now.
                    self._failed.clear()

    def predict(self, signature: Signature | None) -> int | None:
        """The expected peak of forward and backward."""
        if signature is None or not self.model.has_measurements:
            return None
        return self.resting_bytes + round(self.model.fit.step_bytes(signature))

    def expects_failure(self, signature: Signature) -> bool:
        """Whether trying this batch whole would only waste a step. One example is always tried."""
        if signature.batch_size == 1:
            return False
        room_bytes = self.budget.hard_room_bytes
        is_guess = signature.batch_size == 2 and self.model.knows_only_singles
        if not is_guess and (self.predict(signature) or 0) - self.resting_bytes > room_bytes:
            return not self.model.has_held(signature, room_bytes)
        return any(
            self._steps - step < _FAILURE_STEPS and signature.covers(failed) and room_bytes < 1.02 * room_then
            for step, failed, room_then in self._failed
        )

    def microbatch_limit(self, part: Signature, *, has_failed: bool) -> tuple[Cost, float]:
        """What the micro-batches of ``part`` cost, and the most that one may. They aim at the budget."""
        fit, half = self.model.fit, replace(part, batch_size=-(-part.batch_size // 2))
        if not self.model.has_measurements or not any(fit.slopes):
            return _GUESS.batch_bytes, _GUESS.batch_bytes(half)
        # Unlike a whole batch, a micro-batch runs backward on top of the gradients of those before it.
        fixed_bytes = (
            self._held_bytes + fit.constant_bytes + (self.model.fixed_bytes if self.model.has_usual_steps else 0)
        )
        limit_bytes = self.budget.room_bytes / (1 + min(fit.margin, 0.1)) - fixed_bytes
        if limit_bytes <= 0:  # The model alone is past the budget.
            limit_bytes = (self.budget.hard_room_bytes - fixed_bytes) / 2
        if has_failed:
            limit_bytes = min(limit_bytes, fit.batch_bytes(half))
        return fit.batch_bytes, limit_bytes

    def examine(self, exception: Exception, signature: Signature | None = None) -> Failure | None:
        """Call while ``exception`` is being handled. None if it has nothing to do with memory."""
        kind, reading = classify(exception), self.meter.read()
        gpu = self.meter.gpu(reading.reserved_bytes)
        message = error_text(exception)
        if kind in (ErrorKind.OTHER, ErrorKind.PERHAPS_OOM):
            # torchaudio and k2 hide the allocator's error behind one of their own, but its counter moves.
            is_hidden = reading.ooms > self._ooms and isinstance(exception, RuntimeError)
            is_full = reading.peak_reserved_bytes > 0.9 * gpu.usable_bytes
            if kind is ErrorKind.OTHER and not is_hidden:
                return None
            if kind is ErrorKind.OTHER:
                message = "(Its text is left out: it does not speak of memory, and may quote the batch.)"
            if is_hidden or is_full:
                kind, exception.memguard_oom = ErrorKind.OOM, True  # type: ignore[attr-defined]
        if kind is ErrorKind.OOM and not self.meter.is_alive():
            kind = ErrorKind.DEVICE_FAULT

        # By now the frames that failed have let go of some tensors, so the message knows better what was held.
        figures = parse_figures(message)
        memory = MemoryState(
            **vars(gpu),
            allocated_bytes=figures.allocated_bytes or reading.allocated_bytes,
            reserved_bytes=figures.reserved_bytes or reading.reserved_bytes,
            peak_allocated_bytes=reading.peak_allocated_bytes,
            requested_bytes=min(figures.requested_bytes or 0, 2**62),
            resting_bytes=self.resting_bytes,
            predicted_bytes=self.predict(signature) if self.model.has_usual_steps else None,
            allocator_retries=reading.retries,
        )
        self.budget.update(gpu, self.budget.resting_bytes)
        frames = "".join(traceback.format_tb(exception.__traceback__))
        record = ErrorRecord(type(exception).__name__, kind.value, message, frames)
        return Failure(exception, kind, self.phase, record, memory, reading.peak_reserved_bytes)

    def learn_from(self, failure: Failure, signature: Signature) -> None:
        """An OOM is a lower bound. A bound far past the GPU is cut back, or one wild request would bend the fit."""
        needed_bytes = min(failure.memory.needed_bytes, int(1.5 * max(failure.memory.usable_bytes, 0)))
        self.model.observe(signature, needed_bytes, oom=True)
        if not self.model.has_held(signature):
            self._failed.append((self._steps, signature, self.budget.hard_room_bytes))

    def note_copy(self) -> None:
        self._held_bytes = 2 * self._batch_bytes

    def let_go(self, failure: Failure, *, thoroughly: bool = False) -> None:
        """Free the failed attempt's graph, which its traceback and autograd's queue still hold."""
        links: list[BaseException] = [failure.exception]
        for link in links:
            link.__traceback__ = None
            causes = (link.__cause__, link.__context__, getattr(link, "inner_exception", None))
            links += [cause for cause in causes if isinstance(cause, BaseException) and cause not in links]
        if failure.phase == "backward":
            with self.meter.unwatched(), torch.enable_grad():
                torch.zeros((), requires_grad=True).backward()
        start_bytes = max(self._attempt_start_bytes, self._opening.allocated_bytes)
        spare_bytes = 2 * self._batch_bytes + self.model.fixed_bytes + self.budget.gpu.capacity_bytes // 50
        if thoroughly or self.meter.read().allocated_bytes > start_bytes + spare_bytes:
            if self._trained is not None:
                detach_kept(self._trained, self._graph_mark)
            gc.collect()  # It takes as long as a step, so only when something is left.
        if thoroughly or self.meter.read().ooms == self._ooms:
            self.meter.release_cache()  # The request was a library's own, which the cache cannot serve.
        else:
            self._is_cache_unfit = True

    def _mend_cache(self) -> None:
        self._is_mend_due, self._may_mend_at = False, self._steps + self._mend_wait
        self._mend_wait = min(2 * self._mend_wait, _LONGEST_MEND_WAIT)
        self.meter.mend_cache()

    def _fold(self) -> Reading:
        reading = self.meter.read()
        if self.phase == "optimizer":
            self.optimizer_peak_bytes = reading.peak_allocated_bytes
        else:
            self.batch_peak_bytes = max(self.batch_peak_bytes, reading.peak_allocated_bytes)
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, reading.peak_reserved_bytes)
        return reading

    def _resting(self, reading: Reading) -> int:
        held_bytes = reading.allocated_bytes - self._batch_bytes
        if self._trained is not None and abs(held_bytes - self._counted_at_bytes) > held_bytes // 200:
            self._counted_at_bytes = held_bytes
            self._gradient_bytes = size_of(parameter.grad for parameter in self._trained.parameters())
            self.model.fixed_bytes = self._gradient_bytes or self.model.fixed_bytes
        return max(held_bytes - self._gradient_bytes, 0)
