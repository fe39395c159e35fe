"""The lines of a log as a program wrote them, without what launchers, loggers and terminals added."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from memguard.units import parse_number

_LONGEST_LINE = 1000

# Colours and hyperlinks, also as JSON and repr() spell them, then byte-order marks and the NULs of a file's holes.
_DECORATION = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\\(?:u001b|x1b)\[[0-9;]*m|\ufeff|\x00\x00*"
)
_PREFIX = re.compile(
    r"""(?:(?:
        \[rank:?\ ?(?P<rank>\d{1,6})\]:?                                  # torch, Lightning
      | \[[a-z_]+(?P<torchrun>\d{1,6})\]:
      | \[\d+,(?P<mpirun>\d{1,6})\]<std(?:out|err)>:
      | \ {0,5}(?P<srun>\d{1,6}):(?=\ |$)
      | \((?P<ray>[\w.]+\ pid=\d+)[^)]{0,60}\)
      | \[?(?:\d{4}[-/]\d\d[-/]\d\d[T\ ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?
      | (?:-\ |\|\ )?\[?(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\b\]?(?::|\ +[-|])?
    )[\ \t]?)*""",
    re.VERBOSE,
)
# Ranks write over each other and over progress bars, so a rank's line can start in the middle of another.
_RANK_TAG = re.compile(r"(?=\[rank\d+\]:)")
_RICH_LOG_ORIGIN = re.compile(r" \w+\.py:\d+ *$")


class Line(NamedTuple):
    """A named tuple, since a log may have millions."""

    #: As ``grep -n`` counts. A progress bar's redraws and the lines of a JSON record share one.
    number: int
    text: str
    rank: int | None
    #: Tells apart the processes whose lines are interleaved.
    writer: int | str | None


def split_lines(passages: Iterable[tuple[int, str]]) -> Iterator[Line]:
    """A line without a prefix goes to the last writer: a terminal that wraps a line does not repeat its prefix."""
    writer: int | str | None = None
    for first_number, passage in passages:
        for number, raw in enumerate(passage.split("\n"), first_number):
            for text, rank, label in _unwrap(raw):
                if label is not None:
                    writer = label
                for start in range(0, len(text), _LONGEST_LINE):
                    yield Line(number, text[start : start + _LONGEST_LINE], rank, writer)


def _unwrap(raw: str) -> Iterator[tuple[str, int | None, int | str | None]]:
    if not raw.isprintable() or "\\" in raw:
        raw = _DECORATION.sub("", raw)
    rank: int | None = None
    ray_worker = None
    pending = raw.split("\r")[::-1]
    while pending:
        text = pending.pop()
        if (prefix := _PREFIX.match(text)) and prefix.end():
            text, ray_worker = text[prefix.end() :], prefix["ray"] or ray_worker
            if digits := prefix["rank"] or prefix["srun"] or prefix["mpirun"] or prefix["torchrun"]:
                rank = int(digits)
        if text.startswith("{") and (fields := _json_fields(text)):
            rank = _rank_in(fields, default=rank)
            pending += _lines_in(fields)[::-1]
        elif "[rank" in text and len(parts := [part for part in _RANK_TAG.split(text) if part]) > 1:
            pending += parts[::-1]
        else:
            text = _RICH_LOG_ORIGIN.sub("", text) if ".py:" in text else text
            yield text.strip("│"), rank, ray_worker if rank is None else rank


def _json_fields(text: str) -> list[tuple[str, object]]:
    """The innermost keys and values of a JSON object. Empty if ``text`` is not one."""
    try:
        fields = list(json.loads(text).items())
    except (ValueError, RecursionError):
        return []
    for key, value in fields:
        if isinstance(value, dict):
            fields += value.items()
        elif isinstance(value, list):
            fields += [(key, item) for item in value]
    return [(key, value) for key, value in fields if not isinstance(value, dict | list)]


def _rank_in(fields: list[tuple[str, object]], default: int | None) -> int | None:
    ranks = (parse_number(str(value)) for key, value in fields if key.lower() in ("rank", "global_rank"))
    return next((int(rank) for rank in ranks if rank is not None and rank >= 0), default)


def _lines_in(fields: list[tuple[str, object]]) -> list[str]:
    """Single words are levels, stream names and the like, which would land in the middle of a wrapped message."""
    texts = (value for _, value in fields if isinstance(value, str) and len(value.split(maxsplit=1)) > 1)
    return [line for text in texts for line in _DECORATION.sub("", text).splitlines()]
