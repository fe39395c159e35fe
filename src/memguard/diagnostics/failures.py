"""Telling whether an error is about memory, and recording how the GPU stood when a step did not fit."""

import traceback
from dataclasses import asdict, dataclass

from memguard.diagnostics.message import parse_figures
from memguard.diagnostics.oom import ErrorKind, classify, error_text
from memguard.diagnostics.places import format_frames
from memguard.formats.incident import ErrorRecord, MemoryState
from memguard.memory.peaks import PeakTracker
from memguard.units import format_compared


@dataclass(frozen=True)
class Failure:
    """A step that did not fit, or an error that is taken for that, and the GPU as it was then."""

    kind: ErrorKind
    phase: str
    error: ErrorRecord
    memory: MemoryState


def examine(exception: Exception, tracker: PeakTracker, predicted_bytes: int | None = None) -> Failure | None:
    """Call while ``exception`` is being handled. None if it has nothing to do with memory."""
    kind, reading = classify(exception), tracker.fold()
    gpu = tracker.meter.gpu(reading.reserved_bytes)
    message = error_text(exception)
    if kind in (ErrorKind.OTHER, ErrorKind.PERHAPS_OOM):
        # torchaudio and k2 hide the allocator's error behind one of their own, but its counter moves.
        is_hidden = reading.ooms > tracker.known_ooms and isinstance(exception, RuntimeError)
        is_full = reading.peak_reserved_bytes > 0.9 * gpu.usable_bytes
        if kind is ErrorKind.OTHER and not is_hidden:
            return None
        if kind is ErrorKind.OTHER:
            message = "(Its text is left out: it does not speak of memory, and may quote the batch.)"
        if is_hidden or is_full:
            kind, exception.memguard_oom = ErrorKind.OOM, True  # type: ignore[attr-defined]
    if kind in (ErrorKind.OOM, ErrorKind.INDEX_LIMIT) and not tracker.meter.is_alive():
        kind = ErrorKind.DEVICE_FAULT

    # By now the frames that failed have let go of some tensors, so the message knows better what was held. But it
    # takes the host reserve for the GPU's.
    figures = parse_figures(message)
    allocated_bytes, reserved_bytes = reading.allocated_bytes, reading.reserved_bytes
    if not tracker.meter.reserve.size_bytes:
        allocated_bytes = figures.allocated_bytes or allocated_bytes
        reserved_bytes = figures.reserved_bytes or reserved_bytes
    else:
        allocated_bytes = max(allocated_bytes, min(reading.peak_allocated_bytes, figures.allocated_bytes or 0))
    memory = MemoryState(
        **asdict(gpu),
        allocated_bytes=allocated_bytes + tracker.dropped_bytes,
        reserved_bytes=reserved_bytes,
        peak_allocated_bytes=reading.peak_allocated_bytes + tracker.dropped_bytes,
        requested_bytes=min(figures.requested_bytes or 0, 2**62),
        resting_bytes=tracker.resting_bytes,
        predicted_bytes=predicted_bytes,
        allocator_retries=reading.retries,
    )
    tracker.budget.update(gpu, tracker.budget.resting_bytes)
    frames = format_frames(traceback.walk_tb(exception.__traceback__))
    return Failure(kind, tracker.phase, ErrorRecord(type(exception).__name__, kind.value, message, frames), memory)


def overflow(
    tracker: PeakTracker,
    phase: str,
    needed_bytes: int,
    predicted_bytes: int | None,
    frames: str = "",
    refused_bytes: int = 0,
) -> Failure:
    """For a step that was rescued. A watched one shows where it first ran out, and the largest request that failed."""
    reading = tracker.meter.read()
    gpu = tracker.meter.gpu(reading.reserved_bytes)
    needed, usable = format_compared(needed_bytes, gpu.usable_bytes)
    held_bytes = min(max(needed_bytes - refused_bytes, 0), gpu.usable_bytes)
    memory = MemoryState(
        **asdict(gpu),
        allocated_bytes=held_bytes,
        reserved_bytes=held_bytes,
        requested_bytes=refused_bytes,
        peak_allocated_bytes=needed_bytes,
        resting_bytes=tracker.resting_bytes,
        predicted_bytes=predicted_bytes,
        allocator_retries=reading.retries,
    )
    message = f"Averted. The step needed {needed}, and the device had {usable} for it."
    return Failure(ErrorKind.OOM, phase, ErrorRecord("OutOfMemoryError", ErrorKind.OOM.value, message, frames), memory)
