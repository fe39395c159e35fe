"""Each place where a log prints an OOM or a look-alike.

Every writer's lines are joined without white space, so that neither wrapping nor interleaving hides a message.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, islice

from memguard.diagnostics.logs.lines import Line
from memguard.diagnostics.message import squeeze
from memguard.diagnostics.oom import KNOWN_WORDING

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
