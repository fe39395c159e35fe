"""The errors in anyone's training log, each diagnosed and reported once.

1. Each writer's lines are joined without white space, so that neither wrapping nor interleaving hides a message.
2. A *mention* is a place in that text where an OOM or a look-alike is printed, and is not merely quoted.
3. A mention is dropped if it prints an earlier failure again, or is only its consequence.
"""

import re
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice
from typing import BinaryIO

from memguard.diagnostics.diagnosis import KILLED, RAISED_BY_A_LIBRARY, Case, Setup, decide
from memguard.diagnostics.log_lines import Line, read_lines
from memguard.diagnostics.oom import (
    KILLED_FOR_MEMORY,
    KNOWN_WORDING,
    ErrorKind,
    Figures,
    classify,
    parse_figures,
    squeeze,
)
from memguard.formats.incident import Diagnosis, ErrorRecord, MemoryState

_BATCH_LINES = 2000
# A batch is read with this many lines on either side, for the messages that cross its edges.
_MARGIN_LINES = 200
# These are in characters of squeezed text.
_LONGEST_MESSAGE = 1500
_LONGEST_LEAD_IN = 24
_LONGEST_ASIDE = 200
_EXCERPT_CHARACTERS = 160
_TRACEBACK_LINES, _CHAIN_LINES = 180, 300
# How far a second printing of an error may lie behind the first: past the tracebacks of a node's other ranks.
_REPEAT_LINES = 2000
_REPEAT_ERRORS = 64
# When one rank fails, its launcher kills the others within this many lines.
_TEARDOWN_LINES = 100
# A process survives none of these, so all its reports of one are about the same failure.
_FINAL_KINDS = (ErrorKind.FATAL_OOM, ErrorKind.DEVICE_FAULT)

_OWN_MEMORY_ERROR = re.compile(r"MemoryError: (?!.*alloc)\S")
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


@dataclass
class LoggedError:
    """A failure as a log mentions it."""

    line_number: int
    rank: int | None
    #: How the message begins, to show to the user.
    excerpt: str
    #: The words by which the error is known, squeezed. Empty for a report of SIGKILL.
    wordings: tuple[str, ...] = ()
    #: The squeezed text from those words on. It may run past the end of the message, but not into another.
    text: str = ""
    #: The last lines of its traceback.
    traceback: str = ""
    #: How it has been printed so far. A traceback, a logger and a launcher's summary each have their own way.
    styles: frozenset[object] = frozenset()
    #: Whether it was raised while the writer's previous mention was handled, and another error while it was.
    wraps_previous: bool = False
    is_wrapped: bool = False
    #: Whether the log has shown so far that expandable segments are on.
    has_expandable_segments: bool = False

    @cached_property
    def kind(self) -> ErrorKind:
        kind = classify("".join(self.wordings)) if self.wordings else ErrorKind.HOST
        is_absurd = kind in (ErrorKind.OOM, ErrorKind.HOST) and parse_figures(self.text).is_request_absurd
        return ErrorKind.BAD_SIZE if is_absurd else kind

    @cached_property
    def figures(self) -> Figures:
        has_figures = self.kind in (ErrorKind.OOM, ErrorKind.HOST, ErrorKind.FATAL_OOM, ErrorKind.BAD_SIZE)
        return parse_figures(self.text if has_figures else "")

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return self._diagnose(self.traceback)

    @cached_property
    def identity(self) -> object:
        """A launcher's summary repeats an error without all of its traceback, so that is no part of it."""
        if self.kind in _FINAL_KINDS or not self.wordings or KILLED_FOR_MEMORY.search("".join(self.wordings)):
            return self._diagnose("").evidence
        return self.kind, self.figures if self.figures.requested_bytes else self.wordings[-1]

    def absorb(self, later: "LoggedError") -> bool:
        """Take in ``later`` if it is this failure printed again. A loop that fails alike prints alike each time."""
        if self.rank != later.rank and None not in (self.rank, later.rank):
            return False
        if later.styles <= self.styles and not self.is_wrapped and self.kind not in _FINAL_KINDS:
            return False
        self.styles, self.is_wrapped = self.styles | later.styles, later.is_wrapped
        self.rank = later.rank if self.rank is None else self.rank
        return True

    def explains(self, other: "LoggedError") -> bool:
        """Whether ``other`` is only a consequence of this failure: a kill, or an error that wraps it."""
        if not other.wordings:
            lines_later = other.line_number - self.line_number
            is_kill = not self.wordings or (self.kind is ErrorKind.HOST and abs(lines_later) <= _TEARDOWN_LINES)
            is_raised = "Error" in self.excerpt and "File " in self.traceback
            return is_kill or (is_raised and 0 <= lines_later <= _TEARDOWN_LINES)
        if not (other.wraps_previous and self.is_wrapped and self.rank == other.rank):
            return False
        is_vague = other.kind is ErrorKind.OOM and not other.figures.requested_bytes
        is_on_gpu = self.kind in (ErrorKind.OOM, ErrorKind.PERHAPS_OOM)
        return is_on_gpu and (is_vague or other.kind in (ErrorKind.HOST, ErrorKind.PERHAPS_OOM))

    def _diagnose(self, traceback: str) -> Diagnosis:
        if not self.wordings:
            return KILLED
        if self.wordings == ("MemoryError",) and _OWN_MEMORY_ERROR.search(self.excerpt):
            return RAISED_BY_A_LIBRARY
        error = ErrorRecord("", self.kind.value, "".join(self.wordings), traceback)
        memory, setup = _memory_in(self.figures), Setup(has_expandable_segments=self.has_expandable_segments)
        return decide(Case("", "", 0, error, memory, figures=self.figures, setup=setup, is_from_log=True))


def explain_log(stream: BinaryIO, name: str, warn: Callable[[str], None]) -> Iterator[LoggedError]:
    """Each OOM and look-alike in ``stream``, in order. ``warn`` is told if only a part of it can be read."""
    recent: deque[LoggedError] = deque()
    for error in _find_mentions(read_lines(stream, name, warn)):
        while recent and (len(recent) > _REPEAT_ERRORS or recent[0].line_number < error.line_number - _REPEAT_LINES):
            yield recent.popleft()
        if not _is_repeat(error, recent) and not any(earlier.explains(error) for earlier in recent):
            # A shell reports the kill before the scheduler gives the reason.
            if recent and not recent[-1].wordings and error.explains(recent[-1]):
                recent.pop()
            recent.append(error)
    yield from recent


def _is_repeat(error: LoggedError, recent: Iterable[LoggedError]) -> bool:
    for earlier in [earlier for earlier in recent if earlier.identity == error.identity][::-1]:
        if earlier.absorb(error):
            return True
        if earlier.rank == error.rank:  # Only a rank's latest failure of this sort can be printed again.
            break
    return False


def _find_mentions(lines: Iterator[Line]) -> Iterator[LoggedError]:
    window = list(islice(lines, _MARGIN_LINES))
    first, is_expandable = 0, False
    while first < len(window):
        window += (more := list(islice(lines, _BATCH_LINES)))
        last = len(window) - _MARGIN_LINES if more else len(window)
        indices_by_writer, found = defaultdict(list), []
        for index, line in enumerate(window):
            indices_by_writer[line.writer].append(index)
        for indices in indices_by_writer.values():
            output = _ProcessOutput([window[index] for index in indices])
            found += [(indices[position], mention) for position, mention in (*output.mentions(), *output.kills())]
            is_expandable |= output.shows_expandable_segments
        for index, mention in sorted(found, key=lambda pair: pair[0]):
            if first <= index < last:
                mention.has_expandable_segments = is_expandable
                yield mention
        first = min(last, _MARGIN_LINES)
        del window[: last - first]


class _ProcessOutput:
    """The lines of one writer as one squeezed text."""

    def __init__(self, lines: list[Line]) -> None:
        squeezed = [squeeze(line.text) for line in lines]
        self._lines = lines
        self._text = "".join(squeezed)
        self.shows_expandable_segments = bool(_EXPANDABLE.search(self._text))
        self._starts = list(accumulate(map(len, squeezed), initial=0))

    def mentions(self) -> Iterator[tuple[int, LoggedError]]:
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

    def kills(self) -> Iterator[tuple[int, LoggedError]]:
        if not any(word in self._text for word in ("illed", "KILL", "ignal", "xit", "XIT", "withcode")):
            return  # The pattern is slow, and most logs have none of these.
        for position, line in enumerate(self._lines):
            if (match := _SIGKILL.search(line.text)) and not _LISTING.match(line.text):
                excerpt = _shorten(line.text[max(match.end() - _EXCERPT_CHARACTERS, 0) :].strip())
                yield position, LoggedError(line.number, _rank_of(line, line.text), excerpt)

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

    def _mention(self, matches: list[re.Match[str]], previous_end: int, end: int) -> tuple[int, LoggedError]:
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
        text = self._text[start : min(end, start + _LONGEST_MESSAGE)]
        return position, LoggedError(
            line_number=line.number,
            rank=rank,
            excerpt=_shorten(shown.strip()),
            wordings=tuple(match[0] for match in matches),
            text=text,
            is_wrapped="aboveexception" in text,
            styles=frozenset([(rank, matches[0][0], self._text.endswith("Error:", 0, start), line.text[:2] == "  ")]),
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


def _memory_in(figures: Figures) -> MemoryState:
    """Under a cap that the request ran into, the cap is the capacity, as ``memory_limit`` is the guard's."""
    requested, allocated = figures.requested_bytes, figures.allocated_bytes
    capacity = figures.capacity_bytes or figures.allowed_bytes
    if requested is None or allocated is None or not capacity:
        return MemoryState(capacity_bytes=0)
    reserved, free = figures.reserved_bytes or allocated, figures.free_bytes
    if free is None:
        free = max(0, capacity - (figures.process_bytes or reserved))
    if figures.allowed_bytes is not None and (room := max(0, figures.allowed_bytes - reserved)) < min(free, requested):
        capacity, free = reserved + room, room
    foreign = max(capacity - free - reserved, 0)
    own = _own_bytes(figures, reserved, foreign + reserved)
    outside = foreign if own is None else min(max(own - reserved, 0), foreign)
    return MemoryState(
        capacity_bytes=max(capacity, 1),
        outside_bytes=outside,
        other_process_bytes=foreign - outside,
        attributed=own is not None,
        allocated_bytes=allocated,
        reserved_bytes=reserved,
        requested_bytes=requested,
    )


def _own_bytes(figures: Figures, reserved: int, used: int) -> int | None:
    """All that this process holds. In a container torch fails to recognise it, and lists it among the others."""
    if figures.process_bytes is not None:
        return figures.process_bytes
    listed = figures.listed_process_bytes
    if used - sum(listed) >= reserved:
        return None
    return min((size for size in listed if size >= reserved), default=None)
