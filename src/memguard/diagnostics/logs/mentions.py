"""Each place where a log prints an OOM or a look-alike.

Every writer's lines are joined without white space, so that neither wrapping nor interleaving hides a message.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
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

_FRAME = re.compile(r'File ".*", line \d+, in \S+\s*$')
# Rich's gutter, its box of local variables (one may hold the error), and IPython's arrow.
_LISTING = re.compile(r"\s*(?:❱|\d+ │|│[\s│]*\w+ += |-+> *\d)")
_STATEMENT = re.compile(r"\s*(?:\d+  |(?:\d+ )?(?:if|elif|except|raise|assert|return|#) )")
_EXCEPTION = re.compile(r"(?:Error|Exception)(?:: \S|\s*$)")
_REQUEST = re.compile(r"allocate \d")
_ADVICE = re.compile(r"(?:avoid|prevent|incaseof|ifyou(?:get|see|hit|encounter|runinto))(?:an?)?\W?$", re.IGNORECASE)
_RANK_IN_TEXT = re.compile(r"(?<![a-z_])(?:global_)?rank[ :=]{0,2}(\d{1,6})\b|\((\d{1,4})/\d+\) ", re.IGNORECASE)


@dataclass(frozen=True)
class Mention:
    line_number: int
    rank: int | None
    #: How the message begins, to show to the user.
    excerpt: str
    #: The words by which the error is known, squeezed.
    wordings: tuple[str, ...]
    #: The squeezed text from those words on. It may run past the end of the message, but not into another.
    text: str
    #: How it was printed. A traceback, a logger and a launcher's summary each print the same error their own way.
    style: tuple[object, ...]


def find_mentions(lines: Iterator[Line]) -> Iterator[Mention]:
    """In the order of the log."""
    window = list(islice(lines, _MARGIN_LINES))
    first = 0
    while first < len(window):
        more = list(islice(lines, _BATCH_LINES))
        window += more
        last = len(window) - _MARGIN_LINES if more else len(window)
        yield from (mention for index, mention in _read(window) if first <= index < last)
        first = min(last, _MARGIN_LINES)
        del window[: last - first]


def _read(lines: list[Line]) -> list[tuple[int, Mention]]:
    indices_by_writer = defaultdict(list)
    for index, line in enumerate(lines):
        indices_by_writer[line.writer].append(index)
    found = [
        (indices[position], mention)
        for indices in indices_by_writer.values()
        for position, mention in _ProcessOutput([lines[index] for index in indices]).mentions()
    ]
    return sorted(found, key=lambda pair: pair[0])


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
        for message, end in zip(messages, ends, strict=False):
            yield self._mention(message, end)

    def _continues(self, previous: re.Match[str], match: re.Match[str]) -> bool:
        """Whether both belong to one message, as in "CUDA error: CUBLAS_..." or "... (Cannot allocate memory)"."""
        between = self._text[previous.end() : match.start()]
        if match[0] == previous[0] or "Error:" in between:
            return False
        if previous[0].endswith(":") or between == ":":
            return len(between) <= _LONGEST_LEAD_IN
        return between.endswith(("(", "`")) and len(between) <= _LONGEST_ASIDE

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

    def _mention(self, matches: list[re.Match[str]], end: int) -> tuple[int, Mention]:
        start = matches[0].start()
        position = self._position(start)
        line = self._lines[position]
        lead, rest = _cut_before_word(line.text, start - self._starts[position])
        rank = line.rank
        if rank is None and (named := _RANK_IN_TEXT.search(lead)):
            rank = int(named[1] or named[2])
        shown = lead + rest if len(lead) < _EXCERPT_CHARACTERS / 2 else rest
        return position, Mention(
            line_number=line.number,
            rank=rank,
            excerpt=_shorten(shown.strip()),
            wordings=tuple(match[0] for match in matches),
            text=self._text[start : min(end, start + _LONGEST_MESSAGE)],
            style=(rank, matches[0][0], self._text.endswith("Error:", 0, start), line.text.startswith("  ")),
        )

    def _position(self, offset: int) -> int:
        return bisect_right(self._starts, offset) - 1


def _cut_before_word(text: str, squeezed_offset: int) -> tuple[str, str]:
    """Cut ``text`` before the word that holds the character at ``squeezed_offset``."""
    for word in re.finditer(r"\S+", text):
        squeezed_offset -= len(word[0])
        if squeezed_offset < 0:
            return text[: word.start()], text[word.start() :]
    return text, ""


def _shorten(text: str) -> str:
    return text if len(text) <= _EXCERPT_CHARACTERS else text[:_EXCERPT_CHARACTERS].rsplit(" ", 1)[0] + " ..."
