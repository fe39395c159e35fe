"""The lines of a log that may hold an error, as a program wrote them, however the log was saved and decorated.

A log may have many GiB, so it is streamed in blocks. Only those near a *needle* are decoded and split into lines.
"""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

import filetype  # type: ignore[import-untyped]

from memguard.errors import FileFormatError
from memguard.units import KIB, parse_number

_CHUNK_BYTES, BLOCK_BYTES = 32 * KIB, 2 * KIB
# Around a needle: room for its traceback, and for a message that is wrapped, coloured and interleaved with others.
_TRACEBACK_BLOCKS, _MESSAGE_BLOCKS = 8, 2
_LONGEST_LINE = 1000

# Faster readers, such as xopen's, drop the last text before a cut, which is where a killed job's error is.
_DECOMPRESSORS: dict[str, Callable[[Any], io.BufferedIOBase]] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}
_UNREADABLE = {
    "zip": "is a zip archive or a torch file, not a log. For a dump, use `memguard inspect`",
    "zst": "is compressed with zstd. Pipe it in: `zstdcat LOG | memguard explain -`",
}
# Each costs a pass over the whole log, so they are few. Most errors hold several, and a wrap breaks only one.
# None is a word that logs print at every step, as "memory" is.
_NEEDLES = (
    b"rror:",
    b"Error\x1b",
    b"MemoryError",
    b"ut of memory",
    b" allocate ",
    b"FAILED",
    b"_ERROR",
    b"CUDNN_",
    b"CUDA calloc",
    b" signal",
    b"shared memory",
    b"kill event",
    b"memory limit",
    b"_MEM",
    b"bad_alloc",
    b"WinError",
    b"illed",
    b"KILL",
    b"xit",
    b"with code",
    b"32Bit",
    b"32-bit",
    b"expandable_seg",
)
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
    """A line of a log. It is a named tuple, since there may be millions."""

    #: As ``grep -n`` counts. A progress bar's redraws and the lines of a JSON record share one.
    number: int
    text: str
    rank: int | None
    #: Tells apart the processes whose lines are interleaved.
    writer: int | str | None


def read_lines(stream: BinaryIO, name: str, warn: Callable[[str], None]) -> Iterator[Line]:
    """A line without a prefix goes to the last writer: a terminal that wraps a line does not repeat its prefix."""
    writer: int | str | None = None
    for first_number, block in _near_needles(_blocks(_as_utf8(_decompress(stream, name, warn), name))):
        for number, raw in enumerate(block.decode(errors="replace").split("\n"), first_number):
            for text, rank, label in _unwrap(raw):
                writer = writer if label is None else label
                for start in range(0, len(text), _LONGEST_LINE):
                    yield Line(number, text[start : start + _LONGEST_LINE], rank, writer)


def _decompress(stream: Any, name: str, warn: Callable[[str], None]) -> Iterator[bytes]:
    buffered = io.BufferedReader(stream, _CHUNK_BYTES)
    try:
        decompressor = _DECOMPRESSORS.get(_format_of(buffered.peek(), name))
        reader = decompressor(buffered) if decompressor else buffered
        yield from iter(lambda: reader.read1(_CHUNK_BYTES), b"")
    except EOFError:
        warn(f"{name} is cut off. It was read as far as it goes.")
    except (OSError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # The disk failed, not the format.
            raise
        warn(f"{name} is damaged. Only a part of it was read.")
    finally:
        if not buffered.closed:
            buffered.detach()  # The stream is the caller's to close.


def _format_of(head: bytes, name: str) -> str:
    found = filetype.archive_match(head)
    if found and found.extension in _UNREADABLE:
        raise FileFormatError(f"{name} {_UNREADABLE[found.extension]}.")
    return str(found.extension) if found else ""


def _as_utf8(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Invalid bytes stay, to be replaced if they are ever decoded."""
    head = b""
    while len(head) < _CHUNK_BYTES and (chunk := next(chunks, b"")):
        head += chunk
    _format_of(head, name)
    # Windows marks its UTF-16. A log that was rotated while it was open starts with a hole, which is no such mark.
    encoding = json.detect_encoding(head) if any(head[:4]) else "utf-8"
    hole = bytes(_CHUNK_BYTES)
    chunks = chain([head], (chunk for chunk in chunks if chunk != hole))
    return chunks if encoding.startswith("utf-8") else map(str.encode, codecs.iterdecode(chunks, encoding, "replace"))


def _blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Whole lines, a little over ``BLOCK_BYTES`` of them at a time. An endless line is cut between words."""
    rest = b""
    for chunk in chain(chunks, [None]):
        text, start = rest + (chunk or b""), 0
        while len(text) - start > (0 if chunk is None else _CHUNK_BYTES):  # Until then, a line may yet end.
            least = start + BLOCK_BYTES
            end = text.find(b"\n", least) + 1 or (len(text) if chunk is None else text.find(b" ", least) + 1 or least)
            yield text[start:end]
            start = end
        rest = text[start:]


def _near_needles(blocks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """The blocks around each needle, each once, and with the number of its first line."""
    passed_over: deque[tuple[int, bytes]] = deque(maxlen=_TRACEBACK_BLOCKS)
    number, owed_blocks = 1, 0
    for block in blocks:
        if any(map(block.__contains__, _NEEDLES)):
            # Rich pads a traceback's box to the terminal's width, so no path need be near.
            has_traceback = any(b".py" in earlier or "│".encode() in earlier for _, earlier in passed_over)
            yield from passed_over if has_traceback else list(passed_over)[-1:]
            passed_over.clear()
            owed_blocks = 1 + _MESSAGE_BLOCKS
        if owed_blocks:
            owed_blocks -= 1
            yield number, block
        else:
            passed_over.append((number, block))
        number += block.count(b"\n")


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
