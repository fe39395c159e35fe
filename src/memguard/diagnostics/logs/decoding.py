"""A log as chunks of UTF-8, however it was saved."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, BinaryIO

from memguard.errors import FileFormatError
from memguard.units import KIB

# Small enough to stay in the processor's cache while it is searched several times.
CHUNK_BYTES = 256 * KIB
_HEAD_BYTES = 16 * KIB

# Faster readers, such as xopen's, drop the last text before a cut, which is where a killed job's error is.
_DECOMPRESSORS: dict[str, Callable[[Any], io.BufferedIOBase]] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}
_UNREADABLE = {
    "zip": "is a zip archive or a torch file, not a log. For a dump, use `memguard inspect`",
    "zst": "is compressed with zstd. Pipe it in: `zstdcat LOG | memguard explain -`",
}


def read_chunks(stream: BinaryIO, name: str, warn: Callable[[str], None]) -> Iterator[bytes]:
    """The text in ``stream``, which may be a pipe. Invalid bytes stay, to be replaced if they are ever decoded."""
    chunks, head = _decompress(stream, name, warn), b""
    while len(head) < _HEAD_BYTES and (chunk := next(chunks, b"")):
        head += chunk
    _format_of(head, name)
    # Windows marks its UTF-16. A log that was rotated while it was open starts with a hole, which is no such mark.
    encoding = json.detect_encoding(head) if any(head[:4]) else "utf-8"
    hole = bytes(CHUNK_BYTES)
    chunks = chain([head], (chunk for chunk in chunks if chunk != hole))
    return chunks if encoding.startswith("utf-8") else map(str.encode, codecs.iterdecode(chunks, encoding, "replace"))


def _decompress(stream: Any, name: str, warn: Callable[[str], None]) -> Iterator[bytes]:
    buffered = io.BufferedReader(stream, _HEAD_BYTES)
    try:
        decompressor = _DECOMPRESSORS.get(_format_of(buffered.peek(), name))
        reader = decompressor(buffered) if decompressor else buffered
        yield from iter(lambda: reader.read1(CHUNK_BYTES), b"")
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
    import filetype  # type: ignore[import-untyped]  # Only `memguard explain` needs it.

    found = filetype.archive_match(head[:_HEAD_BYTES])
    if found and found.extension in _UNREADABLE:
        raise FileFormatError(f"{name} {_UNREADABLE[found.extension]}.")
    return str(found.extension) if found else ""
