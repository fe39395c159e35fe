"""The few parts of a log that may hold an error. The rest is never decoded or split into lines."""

from collections.abc import Iterable, Iterator

from memguard.units import KIB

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
# Of a traceback that may begin further back. Rich pads its box to the terminal's width, so no path need be near.
_TRACEBACK_SIGNS = b".py", "│".encode()
_BEFORE_BYTES, _TRACEBACK_BYTES = 1 * KIB, 16 * KIB
# Room for a message that is wrapped, coloured and interleaved with those of other ranks.
_AFTER_BYTES = 4 * KIB
_LONGEST_LINE_BYTES = 32 * KIB


def find_passages(chunks: Iterable[bytes]) -> Iterator[tuple[int, str]]:
    """The text around each needle, with the number of its first line. Passages never overlap."""
    line_number, held, owed_bytes = 1, b"", 0
    for block in _whole_lines(chunks):
        data, position = held + block, 0
        spans = sorted(_spans(data))
        if owed_bytes > 0:
            spans.insert(0, (0, owed_bytes))
        for start, end in spans:
            if min(end, len(data)) > position:
                start, end = _line_start(data, start, position), _line_end(data, end)
                line_number += data.count(b"\n", position, start)
                yield line_number, data[start:end].decode(errors="replace")
                line_number += data.count(b"\n", start, end)
                position = end
        owed_bytes = max((end for _, end in spans), default=0) - len(data)
        kept = _line_start(data, len(data) - _TRACEBACK_BYTES, position)
        line_number += data.count(b"\n", position, kept)
        held = data[kept:]


def _spans(data: bytes) -> Iterator[tuple[int, int]]:
    for needle in _NEEDLES:
        found = data.find(needle)
        while found >= 0:
            start = found - _BEFORE_BYTES
            if any(data.find(sign, max(start, 0), found) >= 0 for sign in _TRACEBACK_SIGNS):
                start = found - _TRACEBACK_BYTES
                start = min(max(start, data.rfind(b"Traceback", max(start, 0), found)), found - _BEFORE_BYTES)
            # The span also covers any further hits in the stretch that the search jumps over.
            yield start, found + _BEFORE_BYTES + _AFTER_BYTES
            found = data.find(needle, found + _BEFORE_BYTES)


def _whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        cut = _line_start(data, len(data), 0)
        yield data[:cut]
        rest = data[cut:]
    yield rest


def _line_start(data: bytes, position: int, floor: int) -> int:
    """Where the line at ``position`` starts, but not before ``floor``. An endless line is cut between words."""
    position = max(position, floor)
    reach = max(floor, position - _LONGEST_LINE_BYTES)
    if (found := data.rfind(b"\n", reach, position)) >= 0:
        return found + 1
    return floor if reach == floor else data.rfind(b" ", reach, position) + 1 or position


def _line_end(data: bytes, position: int) -> int:
    reach = position + _LONGEST_LINE_BYTES
    if (found := data.find(b"\n", position, reach)) >= 0:
        return found + 1
    return len(data) if reach >= len(data) else data.find(b" ", position, reach) + 1 or position
