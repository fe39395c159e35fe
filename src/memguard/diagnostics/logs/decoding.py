"""A log as chunks of UTF-8, however it was saved."""

import codecs
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import BinaryIO

from memguard.errors import FileFormatError
from memguard.units import KIB

# Small enough to stay in the processor's cache while it is searched several times.
CHUNK_BYTES = 256 * KIB

_GZIP = b"\x1f\x8b"
_GZIP_WINDOW = zlib.MAX_WBITS | 16
_UNREADABLE = {
    b"PK\x03\x04": "is a zip archive or a torch file, not a log. For a dump, use `memguard inspect`",
    b"\xfd7zXZ\x00": "is compressed with xz. Pipe it in: `xzcat LOG | memguard explain -`",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Pipe it in: `zstdcat LOG | memguard explain -`",
    b"BZh91AY&SY": "is compressed with bzip2. Pipe it in: `bzcat LOG | memguard explain -`",
}
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_chunks(stream: BinaryIO, name: str, warn: Callable[[str], None]) -> Iterator[bytes]:
    """The text in ``stream``, which may be a pipe. Invalid bytes stay, to be replaced if they are ever decoded."""
    head, chunks = _peek(iter(lambda: stream.read(CHUNK_BYTES), b""))
    if head.startswith(_GZIP):
        head, chunks = _peek(_gunzip(chunks, name, warn))
    for magic, problem in _UNREADABLE.items():
        if head.startswith(magic):
            raise FileFormatError(f"{name} {problem}.")
    if encoding := _wide_encoding(head):
        return (text.encode() for text in codecs.iterdecode(chunks, encoding, errors="replace"))
    return chunks


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = b""
    while len(head) < KIB and (chunk := next(chunks, None)) is not None:
        head += chunk
    return head[: 4 * KIB], chain([head], chunks)


def _gunzip(chunks: Iterator[bytes], name: str, warn: Callable[[str], None]) -> Iterator[bytes]:
    """Unlike ``gzip.open``, this reads on from a peeked pipe, and keeps all that comes before a cut."""
    member = zlib.decompressobj(_GZIP_WINDOW)
    try:
        for packed in chunks:
            while packed:
                if member.eof:
                    member = zlib.decompressobj(_GZIP_WINDOW)
                yield member.decompress(packed, CHUNK_BYTES)
                packed = member.unused_data.lstrip(b"\0") if member.eof else member.unconsumed_tail
        yield member.flush()
    except zlib.error:
        warn(f"{name} is damaged. Only a part of it was read.")
    else:
        if not member.eof:
            warn(f"{name} is cut off. It was read as far as it goes.")


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each ASCII character. A hole in a file is zero in both halves.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None
