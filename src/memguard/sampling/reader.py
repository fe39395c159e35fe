"""Reading a stream of examples into arrays of their lengths, and finding a saved place in it."""

import time
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from memguard.log import say
from memguard.planning.buckets import Buckets
from memguard.planning.cursor import Bookmark, Cursor

Ints = NDArray[np.int64]

_REPORT_SECONDS = 10.0


class StreamChangedError(Exception):
    """The data are not what a cursor was taken from."""


class Measurer(Protocol):
    """Tells the lengths and the name of a source's items."""

    def measure(self, item: Any) -> tuple[int, int]:
        """Frames and tokens."""

    def name(self, item: Any) -> str: ...

    def fingerprint(self, item: Any) -> str:
        """What tells items of one length apart, and is the same at every reading."""


class Limiter(Protocol):
    """A limit of the user's that a ``Ceiling`` cannot express, and that is therefore asked about each batch."""

    def group(self, item: Any) -> int:
        """Items of different groups never share a batch."""

    def takes(self, items: Iterable[Any]) -> int:
        """How many of the first ``items`` may make a batch. At least one."""


@dataclass(frozen=True)
class Rows:
    """Examples, as columns."""

    #: In the stream.
    positions: Ints
    items: NDArray[Any]
    frames: Ints
    tokens: Ints
    groups: Ints

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        parts = [part for part in parts if len(part)] or [NO_ROWS]
        if len(parts) == 1:
            return parts[0]
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: slice | NDArray[Any]) -> "Rows":
        return Rows(
            self.positions[index], self.items[index], self.frames[index], self.tokens[index], self.groups[index]
        )


NO_ROWS = Rows(*[np.zeros(0, dtype=np.int64)] * 5)


def compact(lengths: Ints) -> Ints:
    """For lengths that are read at random, which is faster the more of them the processor's cache holds."""
    return lengths.astype(np.min_scalar_type(lengths.max(initial=0)), copy=False)


class RowReader:
    """Reads any iterable. It may have ``Bookmark``s among its items, and begins with one if it begins part-way."""

    #: Whether a pool takes so long to read that a little of the next is read with each batch.
    is_slow = True

    def __init__(self, items: Iterable[Any], measurer: Measurer, limiter: Limiter | None = None) -> None:
        self.measurer, self.limiter = measurer, limiter
        #: A checksum of the 1st, 2nd, 4th, 8th, ... item. They soon show a stream that is in another order.
        self.landmarks: list[int] = []
        self._bookmarks: deque[Bookmark] = deque()
        self._position = 0
        self._numbered = self._number(items)

    def read(self, count: int) -> Rows:
        return self._rows(list(islice(self._numbered, count)))

    def seek(self, cursor: Cursor, positions: Ints) -> Rows:
        """Read up to ``cursor``, and measure only the examples at ``positions``."""
        self.landmarks, wanted, found = list(cursor.landmarks), set(positions.tolist()), []
        report_at = time.monotonic() + _REPORT_SECONDS
        while self._position < cursor.read and (entry := next(self._numbered, None)):
            if entry[0] in wanted:
                found.append(entry)
            if time.monotonic() > report_at:
                report_at = time.monotonic() + _REPORT_SECONDS
                say(f"finding the checkpoint's place in the data: read {self._position:,} of {cursor.read:,} examples.")
        return self._rows(found)

    def bookmark_before(self, position: int) -> Bookmark | None:
        """The latest from which ``position`` can be reached. Earlier ones are forgotten."""
        bookmarks = self._bookmarks
        while len(bookmarks) > 1 and bookmarks[1].position <= position:
            bookmarks.popleft()
        return bookmarks[0] if bookmarks and bookmarks[0].position <= position else None

    def _number(self, items: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        for item in items:
            if type(item) is Bookmark:
                self._position = item.position
                self._bookmarks.append(item)
                continue
            self._position += 1
            if self._position.bit_count() == 1:
                self._pass_landmark(self._position.bit_length() - 1, item)
            yield self._position - 1, item

    def _pass_landmark(self, index: int, item: Any) -> None:
        checksum = zlib.crc32(ascii(self.measurer.fingerprint(item)).encode())
        if index == len(self.landmarks):
            self.landmarks.append(checksum)
        elif index < len(self.landmarks) and self.landmarks[index] != checksum:
            raise StreamChangedError

    def _rows(self, entries: list[tuple[int, Any]]) -> Rows:
        if not entries:
            return NO_ROWS
        positions, items = zip(*entries, strict=True)
        frames, tokens = np.array(list(map(self.measurer.measure, items)), dtype=np.int64).T
        groups = np.array(list(map(self.limiter.group, items))) if self.limiter else np.zeros_like(frames)
        return Rows(np.array(positions), np.fromiter(items, dtype=object, count=len(items)), frames, tokens, groups)


class Bucketing(NamedTuple):
    """How a source's buckets are found: ``num_buckets`` from so large a sample, unless ``edges`` are given."""

    num_buckets: int
    edges: tuple[int, ...] | None
    sample_size: int = 10_000


class Source(ABC):
    """The data behind a sampler, and how they are to be shuffled and put into buckets."""

    #: Whether a pass costs no reading, and whether its order is meant to be another at every start.
    is_in_memory, is_random = True, False
    #: Whether a pass is known to end, and whether it is known never to.
    is_finite, is_endless = True, False
    #: How many examples there are before any are filtered out, if that is known without reading them.
    size: int | None

    def __init__(self, shuffle: bool, seed: Any, bucketing: Bucketing) -> None:
        self.shuffle, self.seed, self.bucketing = shuffle, seed, bucketing
        #: False for seeds that are drawn anew in each process.
        self.has_fixed_seed = isinstance(seed, int)

    @abstractmethod
    def open(self, epoch: int, seed: int, bookmark: Bookmark | None) -> RowReader: ...

    @abstractmethod
    def estimate_buckets(self) -> Buckets:
        """From a sample of the data."""

    @property
    def kept_size(self) -> int | None:
        """How many of them a pass gives, if that is known without reading a file."""
        return self.size

    def resolve_seed(self) -> int:
        return int(self.seed)

    def measure_as(self, saved: Buckets) -> None:  # noqa: B027
        """Go on in the units of a saved state."""

    def discard(self, items: list[Any]) -> None:  # noqa: B027
        """Take note of items that will not be trained."""

    def mark_as_repeat(self, items: list[Any]) -> list[Any]:
        """They pad the epoch's last step, and another rank has them too."""
        return items


def shuffled_indices(count: int, seed: int, epoch: int) -> Ints:
    return np.random.default_rng([seed, epoch, 0, 1]).permutation(count)
