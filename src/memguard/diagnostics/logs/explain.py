"""The errors in a log, each diagnosed and reported once."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import BinaryIO

from memguard.diagnostics.by_message import KILLED, RAISED_BY_A_LIBRARY
from memguard.diagnostics.diagnosis import diagnose_message
from memguard.diagnostics.logs.decoding import read_chunks
from memguard.diagnostics.logs.lines import split_lines
from memguard.diagnostics.logs.mentions import Mention, find_mentions
from memguard.diagnostics.logs.passages import find_passages
from memguard.diagnostics.message import Figures, parse_figures
from memguard.diagnostics.oom import KILLED_FOR_MEMORY, ErrorKind, classify
from memguard.diagnostics.setup import Setup
from memguard.formats.causes import Diagnosis

# How far a second printing of an error may lie behind the first: past the tracebacks of a node's other ranks.
_REPEAT_LINES = 2000
_REPEAT_ERRORS = 64
# When one rank fails, its launcher kills the others within this many lines.
_TEARDOWN_LINES = 100
# A process survives none of these, so all its reports of one are about the same failure.
_FINAL_KINDS = (ErrorKind.FATAL_OOM, ErrorKind.DEVICE_FAULT)
_OWN_MEMORY_ERROR = re.compile(r"MemoryError: (?!.*alloc)\S")

_classify = lru_cache(maxsize=256)(classify)


@dataclass(frozen=True)
class LoggedError:
    line_number: int
    rank: int | None
    #: How the message begins.
    excerpt: str
    kind: ErrorKind
    figures: Figures
    diagnosis: Diagnosis


def explain_log(stream: BinaryIO, name: str, warn: Callable[[str], None]) -> Iterator[LoggedError]:
    """Diagnose each OOM and look-alike in ``stream``. ``warn`` is told if only a part of it can be read."""
    return _once_each(find_mentions(split_lines(find_passages(read_chunks(stream, name, warn)))))


class _Failure:
    """One failure, and the ways in which the log has printed it so far."""

    def __init__(self, mention: Mention) -> None:
        wording = "".join(mention.wordings)
        self.is_sigkill = not wording
        kind, figures = ErrorKind.HOST if self.is_sigkill else _classify(wording), parse_figures(mention.text)
        if kind in (ErrorKind.OOM, ErrorKind.HOST) and figures.is_request_absurd:
            kind = ErrorKind.BAD_SIZE
        elif kind not in (ErrorKind.OOM, ErrorKind.HOST, ErrorKind.FATAL_OOM):
            figures = Figures()
        diagnosis = KILLED if self.is_sigkill else _diagnose(mention, kind, figures)
        self.error = LoggedError(mention.line_number, mention.rank, mention.excerpt, kind, figures, diagnosis)
        is_one_failure = kind in _FINAL_KINDS or self.is_sigkill or KILLED_FOR_MEMORY.search(wording)
        details = None if is_one_failure else figures if figures.requested_bytes else mention.wordings[-1]
        # A launcher's summary repeats the error without all of its traceback, so that is no part of its identity.
        bare = _diagnose(replace(mention, traceback=""), kind, figures) if mention.traceback else diagnosis
        self.identity = (bare.evidence, details)
        self._styles = {mention.style}
        self._chained = "aboveexception" in mention.text
        self._is_raised = "Error" in mention.excerpt and "File " in mention.traceback
        self.is_wrapper = mention.wraps_previous and (
            kind in (ErrorKind.HOST, ErrorKind.PERHAPS_OOM) or (kind is ErrorKind.OOM and not figures.requested_bytes)
        )

    def explains(self, other: "_Failure") -> bool:
        """Whether ``other`` is only a consequence of this failure: an error that wraps it, or a kill."""
        if other.is_sigkill:
            lines_later = other.error.line_number - self.error.line_number
            is_kill = self.is_sigkill or (self.error.kind is ErrorKind.HOST and abs(lines_later) <= _TEARDOWN_LINES)
            return is_kill or (self._is_raised and 0 <= lines_later <= _TEARDOWN_LINES)
        is_on_gpu = self.error.kind in (ErrorKind.OOM, ErrorKind.PERHAPS_OOM)
        return other.is_wrapper and is_on_gpu and self._chained and self.error.rank == other.error.rank

    def absorb(self, later: "_Failure") -> bool:
        """Take in ``later`` if it is this failure printed again. A loop that fails alike prints alike each time."""
        rank, later_rank = self.error.rank, later.error.rank
        if rank != later_rank and None not in (rank, later_rank):
            return False
        if later._styles <= self._styles and not self._chained and self.error.kind not in _FINAL_KINDS:
            return False
        self._styles |= later._styles
        self._chained = later._chained
        if rank is None:
            self.error = replace(self.error, rank=later_rank)
        return True


def _diagnose(mention: Mention, kind: ErrorKind, figures: Figures) -> Diagnosis:
    if mention.wordings == ("MemoryError",) and _OWN_MEMORY_ERROR.search(mention.excerpt):
        return RAISED_BY_A_LIBRARY
    setup = Setup(has_expandable_segments=mention.has_expandable_segments)
    return diagnose_message(kind, "".join(mention.wordings), figures, mention.traceback, setup)


def _once_each(mentions: Iterable[Mention]) -> Iterator[LoggedError]:
    recent: deque[_Failure] = deque()
    for failure in map(_Failure, mentions):
        horizon = failure.error.line_number - _REPEAT_LINES
        while recent and (len(recent) > _REPEAT_ERRORS or recent[0].error.line_number < horizon):
            yield recent.popleft().error
        may_follow = failure.is_sigkill or failure.is_wrapper
        if not (_is_repeat(failure, recent) or (may_follow and any(earlier.explains(failure) for earlier in recent))):
            # A shell reports the kill before the scheduler gives the reason.
            if recent and recent[-1].is_sigkill and failure.explains(recent[-1]):
                recent.pop()
            recent.append(failure)
    yield from (failure.error for failure in recent)


def _is_repeat(failure: _Failure, recent: deque[_Failure]) -> bool:
    for earlier in reversed(recent):
        if earlier.identity == failure.identity:
            if earlier.absorb(failure):
                return True
            # Only a rank's latest failure of this sort can be the one that is printed again.
            if earlier.error.rank == failure.error.rank:
                break
    return False
