"""A stream's latest draws, kept in case they were only prefetched."""

from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

from memguard.batches.signature import Example
from memguard.planning.cursor import BatchInfo, Cursor

T = TypeVar("T")


@dataclass(frozen=True)
class Drawn(Generic[T]):
    items: list[T]
    draw: BatchInfo
    #: What was set aside on the way to this draw.
    set_aside: list[Example]


class Lookback(Generic[T]):
    """A new DataLoader iterator throws away what the last had prefetched. Reading the stream again up to the last
    trained batch would do, but an endless one would take longer each time."""

    def __init__(self, length: int = 0) -> None:
        self._latest: deque[Drawn[T]] = deque(maxlen=length)
        self._again: deque[Drawn[T]] = deque()

    def keep(self, drawn: Drawn[T]) -> None:
        self._latest.append(drawn)

    def rewind(self, cursor: Cursor | None) -> bool:
        """Give again the draws that came after ``cursor``. False, and all is forgotten, if it is not among them."""
        cursors = [drawn.draw.cursor for drawn in self._latest]
        if cursor not in cursors:
            self._latest.clear()
            self._again.clear()
            return False
        assert cursor is not None
        self._again = deque(list(self._latest)[cursors.index(cursor) + 1 :])
        return True

    def again(self) -> Drawn[T] | None:
        return self._again.popleft() if self._again else None
