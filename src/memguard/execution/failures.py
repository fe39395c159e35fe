"""Telling whether an error is about memory, and freeing what the attempt that raised it still holds."""

import traceback
from dataclasses import dataclass

import torch
from torch import nn

from memguard.batches.signature import Signature
from memguard.diagnostics.message import parse_figures
from memguard.diagnostics.oom import ErrorKind, classify, error_text
from memguard.formats.incident import ErrorRecord, MemoryState
from memguard.memory.peaks import PeakTracker
from memguard.splitting.attributes import detach_kept

#: A module that may have stored some of an attempt's graph, and the ``graph_mark`` from before the attempt.
Stash = tuple[nn.Module, int]


@dataclass(frozen=True)
class Failure:
    """A memory error, or one that is taken for it, and the GPU as it was then."""

    exception: Exception
    kind: ErrorKind
    phase: str
    error: ErrorRecord
    memory: MemoryState
    peak_reserved_bytes: int


def examine(exception: Exception, tracker: PeakTracker, signature: Signature | None = None) -> Failure | None:
    """Call while ``exception`` is being handled. None if it has nothing to do with memory."""
    kind, reading = classify(exception), tracker.meter.read()
    gpu = tracker.meter.gpu(reading.reserved_bytes)
    message = error_text(exception)
    if kind in (ErrorKind.OTHER, ErrorKind.PERHAPS_OOM):
        # torchaudio and k2 hide the allocator's error behind one of their own, but its counter moves.
        is_hidden = tracker.allocator_has_failed() and isinstance(exception, RuntimeError)
        is_full = reading.peak_reserved_bytes > 0.9 * gpu.usable_bytes
        if kind is ErrorKind.OTHER and not is_hidden:
            return None
        if kind is ErrorKind.OTHER:
            message = "(Its text is left out: it does not speak of memory, and may quote the batch.)"
        if is_hidden or is_full:
            kind, exception.memguard_oom = ErrorKind.OOM, True  # type: ignore[attr-defined]
    if kind in (ErrorKind.OOM, ErrorKind.INDEX_LIMIT) and not tracker.meter.is_alive():
        kind = ErrorKind.DEVICE_FAULT

    # By now the frames that failed have let go of some tensors, so the message knows better what was held.
    figures = parse_figures(message)
    memory = MemoryState(
        **vars(gpu),
        allocated_bytes=figures.allocated_bytes or reading.allocated_bytes,
        reserved_bytes=figures.reserved_bytes or reading.reserved_bytes,
        peak_allocated_bytes=reading.peak_allocated_bytes,
        requested_bytes=min(figures.requested_bytes or 0, 2**62),
        resting_bytes=tracker.resting_bytes,
        predicted_bytes=tracker.predict(signature) if tracker.model.has_usual_steps else None,
        allocator_retries=reading.retries,
    )
    tracker.budget.update(gpu, tracker.budget.resting_bytes)
    frames = "".join(traceback.format_tb(exception.__traceback__))
    record = ErrorRecord(type(exception).__name__, kind.value, message, frames)
    return Failure(exception, kind, tracker.phase, record, memory, reading.peak_reserved_bytes)


def drop_traceback(exception: BaseException) -> None:
    """Its frames hold the attempt's tensors, in cycles that only the garbage collector would free."""
    links = [exception]
    for link in links:
        link.__traceback__ = None
        causes = (link.__cause__, link.__context__, getattr(link, "inner_exception", None))
        links += [cause for cause in causes if isinstance(cause, BaseException) and cause not in links]


def collect_leftovers(tracker: PeakTracker, stash: Stash | None, *, thoroughly: bool = False) -> None:
    """What an unfinished attempt has left in cycles, or in the module. Call once its error has been handled."""
    if thoroughly or tracker.holds_failed_attempt():
        if stash is not None:
            detach_kept(*stash)
        tracker.collect_garbage()


def release(failure: Failure, tracker: PeakTracker, stash: Stash | None = None, *, thoroughly: bool = False) -> None:
    """Free the failed attempt's graph, which its traceback and autograd's queue still hold."""
    drop_traceback(failure.exception)
    if failure.phase == "backward":
        with tracker.meter.unwatched(), torch.enable_grad():
            torch.zeros((), requires_grad=True).backward()
    collect_leftovers(tracker, stash, thoroughly=thoroughly)
    if thoroughly or not tracker.allocator_has_failed():
        tracker.meter.release_cache()  # The request was a library's own, which the cache cannot serve.
    else:
        tracker.fit_cache_to_next_attempt()
