"""The errors in a log, each diagnosed and reported once."""

import re
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, islice
from typing import BinaryIO

from memguard.diagnostics.by_message import KILLED, RAISED_BY_A_LIBRARY
from memguard.diagnostics.diagnosis import diagnose_message
from memguard.diagnostics.log_lines import Line, find_passages, read_chunks, split_lines
from memguard.diagnostics.oom import (
    KILLED_FOR_MEMORY,
    KNOWN_WORDING,
    ErrorKind,
    Figures,
    classify,
    parse_figures,
    squeeze,
)
from memguard.diagnostics.setup import Setup
from memguard.formats.incident import Diagnosis

_BATCH_LINES = 2000
# A batch is read with this many lines on either side, for the messages that cross its edges.
_MARGIN_LINES = 200
# These are in characters of squeezed text.
_LONGEST_MESSAGE = 1500
_LONGEST_LEAD_IN = 24
_LONGEST_ASIDE = 200
_EXCERPT_CHARACTERS = 160
_TRACEBACK_LINES, _CHAIN_LINES = 180, 300

_FRAME = re.compile(r'File ".*", line \d+, in \S+\s*$')
# Rich's gutter, its box of local variables (one may hold the error), and IPython's arrow.
_LISTING = re.compile(r"\s*(?:❱|\d+ │|│[\s│]*\w+ += |-+> *\d)")
_STATEMENT = re.compile(r"\s*(?:\d+  |(?:\d+ )?(?:if|elif|except|raise|assert|return|#) )")
_EXCEPTION = re.compile(r"(?:Error|Exception)(?:: \S|\s*$)")
# A traceback's header, or the error that ended an earlier one.
_BEFORE_TRACEBACK = re.compile(r"Traceback \(most|\n[\w.]*(?:Error|Exception|Interrupt)\b")
_REQUEST = re.compile(r"allocate \d")
_ADVICE = re.compile(r"(?:avoid|prevent|incaseof|ifyou(?:get|see|hit|encounter|runinto))(?:an?)?\W?$", re.IGNORECASE)
_RANK_IN_TEXT = re.compile(r"(?<![a-z_])(?:global_)?rank[ :=]{0,2}(\d{1,6})\b|\((\d{1,4})/\d+\) ", re.IGNORECASE)
# Searched line by line, since it matters where a number ends. A shell gives -9 as 137, and sys.exit as 247.
_SIGKILL = re.compile(
    r"""(?:(?i:exit[\ _]?(?:code|status)|(?:exit(?:ed|s)|terminated)\ with\ (?:return\ )?(?:code|status))[\ :="]{1,12}
        | Exited\ \()(?:-9|137|247)(?!\.?\d)
      | (?i:(?:terminated|killed|exited|died)\ (?:with|by|on|due\ to)\ signal):?\ (?:9|SIGKILL)\b
      | Signal\ 9\ \(SIGKILL\)\ received | died\ with\ <Signals\.SIGKILL | SIGKILL\(-9\)
      | \btasks?\ [\d,-]+:\ Killed                                              # srun
      | (?:sh:|:\ (?:line\ )?\d+:|^\[\d+\][+-]?)\ +(?:\d+\ +)?[Kk]illed\b       # shells
      | (?:^|\])\ *Killed(?::\ 9)?\s*$                                          # also at the end of a progress bar
    """,
    re.VERBOSE,
)
# torch's own messages advise this setting, so it counts only where nothing introduces it as advice.
_EXPANDABLE = re.compile(
    r"(?<!setting)(?<!Set)(?<!Use)(?<!\"or)PYTORCH_(?:CUDA_)?ALLOC_CONF"
    r"[\w=:,.'\"]{1,100}?expandable_segments:True(?!toavoid)"
    r"|expandable_segments:memorymappingfailed|butunallocated\.Seedocumentation"
)


@dataclass(frozen=True)
class Mention:
    line_number: int
    rank: int | None
    #: How the message begins, to show to the user.
    excerpt: str
    #: The words by which the error is known, squeezed. Empty for a report of SIGKILL.
    wordings: tuple[str, ...]
    #: The squeezed text from those words on. It may run past the end of the message, but not into another.
    text: str
    #: How it was printed. A traceback, a logger and a launcher's summary each print the same error their own way.
    style: tuple[object, ...]
    #: The last lines of its traceback.
    traceback: str = ""
    #: Whether it was raised while the writer's previous mention was being handled.
    wraps_previous: bool = False
    #: Whether the log has shown so far that expandable segments are on.
    has_expandable_segments: bool = False


def find_mentions(lines: Iterator[Line]) -> Iterator[Mention]:
    """In the order of the log."""
    window = list(islice(lines, _MARGIN_LINES))
    first, is_expandable = 0, False
    while first < len(window):
        more = list(islice(lines, _BATCH_LINES))
        window += more
        last = len(window) - _MARGIN_LINES if more else len(window)
        found, shows_expandable = _read(window)
        is_expandable |= shows_expandable
        for index, mention in found:
            if first <= index < last:
                yield replace(mention, has_expandable_segments=True) if is_expandable else mention
        first = min(last, _MARGIN_LINES)
        del window[: last - first]


def _read(lines: list[Line]) -> tuple[list[tuple[int, Mention]], bool]:
    """The mentions with their indices, and whether these lines show that expandable segments are on."""
    indices_by_writer = defaultdict(list)
    for index, line in enumerate(lines):
        indices_by_writer[line.writer].append(index)
    found, is_expandable = [], False
    for indices in indices_by_writer.values():
        output = _ProcessOutput([lines[index] for index in indices])
        found += [(indices[position], mention) for position, mention in (*output.mentions(), *output.kills())]
        is_expandable |= output.shows_expandable_segments()
    return sorted(found, key=lambda pair: pair[0]), is_expandable


class _ProcessOutput:
    """The lines of one writer as one squeezed text."""

    def __init__(self, lines: list[Line]) -> None:
        squeezed = [squeeze(line.text) for line in lines]
        self._lines = lines
        self._text = "".join(squeezed)
        self._starts = list(accumulate(map(len, squeezed), initial=0))

    def mentions(self) -> Iterator[tuple[int, Mention]]:
        """Each with the position of its first line."""
        messages: list[list[re.Match[str]]] = []
        for match in KNOWN_WORDING.finditer(self._text):
            if messages and self._continues(messages[-1][-1], match):
                messages[-1].append(match)
            elif not self._is_quoted(match):
                messages.append([match])
        ends = [message[0].start() for message in messages[1:]] + [len(self._text)]
        previous_end = 0
        for message, end in zip(messages, ends, strict=False):
            yield self._mention(message, previous_end, end)
            previous_end = message[-1].end()

    def kills(self) -> Iterator[tuple[int, Mention]]:
        if not any(word in self._text for word in ("illed", "KILL", "ignal", "xit", "XIT", "withcode")):
            return  # The pattern is slow, and most logs have none of these.
        for position, line in enumerate(self._lines):
            if (match := _SIGKILL.search(line.text)) and not _LISTING.match(line.text):
                excerpt = _shorten(line.text[max(match.end() - _EXCERPT_CHARACTERS, 0) :].strip())
                yield position, Mention(line.number, _rank_of(line, line.text), excerpt, (), "", ())

    def shows_expandable_segments(self) -> bool:
        return bool(_EXPANDABLE.search(self._text))

    def _continues(self, previous: re.Match[str], match: re.Match[str]) -> bool:
        """Whether both belong to one message, as in "CUDA error: CUBLAS_..." or "... (Cannot allocate memory)"."""
        between = self._text[previous.end() : match.start()]
        if match[0] == previous[0] or "Error:" in between:
            return False
        if (previous[0].endswith(":") or between in (":", ",")) and len(between) <= _LONGEST_LEAD_IN:
            return True
        is_same_line = self._position(previous.end() - 1) == self._position(match.start())
        is_aside = between.endswith(("(", "`")) or match[0].startswith("whencalling")
        return (is_same_line or is_aside) and len(between) <= _LONGEST_ASIDE

    def _is_quoted(self, match: re.Match[str]) -> bool:
        """Whether the words stand in a traceback's source line or in advice, and so report nothing."""
        position = self._position(match.start())
        text = self._lines[position].text
        # cuDNN warns of each plan that it passes over, and goes on to the next.
        if _LISTING.match(text) or "Warning: Plan failed" in text:
            return True
        if _REQUEST.search(text):
            return False
        under_frame = position > 0 and _FRAME.search(self._lines[position - 1].text) and not _EXCEPTION.search(text)
        lead = self._text[max(self._starts[position], match.start() - _LONGEST_LEAD_IN) : match.start()]
        return bool(under_frame or _STATEMENT.match(text) or _ADVICE.search(lead))

    def _mention(self, matches: list[re.Match[str]], previous_end: int, end: int) -> tuple[int, Mention]:
        start = matches[0].start()
        position = self._position(start)
        line = self._lines[position]
        lead, rest = _cut_before_word(line.text, start - self._starts[position])
        rank = _rank_of(line, lead)
        previous = self._position(previous_end - 1)
        before = self._lines[max(previous + 1, position - _TRACEBACK_LINES) : position]
        # Each error of a chain but the last is followed by a sentence about "the above exception".
        between = self._text[previous_end : self._starts[position]]
        is_chained = between.count("aboveexception") > between.count("Error:")
        shown = lead + rest if len(lead) < _EXCERPT_CHARACTERS / 2 else rest
        return position, Mention(
            line_number=line.number,
            rank=rank,
            excerpt=_shorten(shown.strip()),
            wordings=tuple(match[0] for match in matches),
            text=self._text[start : min(end, start + _LONGEST_MESSAGE)],
            style=(rank, matches[0][0], self._text.endswith("Error:", 0, start), line.text.startswith("  ")),
            traceback=_BEFORE_TRACEBACK.split("\n".join(earlier.text for earlier in before))[-1],
            wraps_previous=is_chained and previous >= 0 and line.number - self._lines[previous].number < _CHAIN_LINES,
        )

    def _position(self, offset: int) -> int:
        return bisect_right(self._starts, offset) - 1


def _rank_of(line: Line, text: str) -> int | None:
    if line.rank is None and (named := _RANK_IN_TEXT.search(text)):
        return int(named[1] or named[2])
    return line.rank


def _cut_before_word(text: str, squeezed_offset: int) -> tuple[str, str]:
    """Cut ``text`` before the word that holds the character at ``squeezed_offset``."""
    for word in re.finditer(r"\S+", text):
        squeezed_offset -= len(word[0])
        if squeezed_offset < 0:
            return text[: word.start()], text[word.start() :]
    return text, ""


def _shorten(text: str) -> str:
    return text if len(text) <= _EXCERPT_CHARACTERS else text[:_EXCERPT_CHARACTERS].rsplit(" ", 1)[0] + " ..."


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
