"""Telling which of the batches that the loop has fetched it is training."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from memguard.batches.tensors import shapes_in, tensors_in
from memguard.sampling.data import FetchedBatch

_HELD_BATCHES = 16


class FetchedBatches:
    """The batches that the loop has fetched and not yet trained. It may prefetch some, and pass over others."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[FetchedBatch, list[tuple[int, ...]]]] = deque()
        #: The batch taken last, which the loop may train a second time.
        self._last: Any = None
        self._prefetches = self._has_taken = False

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def may_yet_be_trained(self) -> bool:
        """Whether those that wait were prefetched, rather than passed over."""
        return bool(self._waiting) and (self._prefetches or not self._has_taken)

    def add(self, arrival: FetchedBatch) -> None:
        self._last = None
        self._waiting.append((arrival, shapes_in(arrival.batch)))
        if len(self._waiting) > _HELD_BATCHES:
            old, shapes = self._waiting[-1 - _HELD_BATCHES]
            self._waiting[-1 - _HELD_BATCHES] = replace(old, batch=None), shapes

    def take(self, batch: Any) -> tuple[list[FetchedBatch], FetchedBatch]:
        """Those that were passed over, and the one that ``batch`` is or was made from.

        In doubt it is the oldest, so that a checkpoint never counts a batch that was not trained.
        """
        if not self._waiting or (batch is self._last and batch is not None):
            return [], FetchedBatch()
        index = next(self._matches(batch), 0) if len(self._waiting) > 1 else 0
        *passed_over, taken = (self._waiting.popleft()[0] for _ in range(index + 1))
        self._last = batch if self._waiting else None
        self._has_taken, self._prefetches = True, self._prefetches or bool(self._waiting)
        return passed_over, taken

    def drain(self) -> list[FetchedBatch]:
        self._last = None
        return [self._waiting.popleft()[0] for _ in range(len(self._waiting))]

    def _matches(self, batch: Any) -> Iterator[int]:
        """The places of those that ``batch`` may come from, by ever weaker signs."""
        arrivals, shapes, tensors = [a for a, _ in self._waiting], shapes_in(batch), set(map(id, tensors_in(batch)))
        yield from (i for i, arrival in enumerate(arrivals) if arrival.batch is batch)
        yield from (i for i, arrival in enumerate(arrivals) if tensors & set(map(id, tensors_in(arrival.batch))))
        if shapes:
            yield from (i for i, (_, known) in enumerate(self._waiting) if set(shapes) <= set(known))
            yield from (i for i, a in enumerate(arrivals) if a.info and shapes[0][:1] == (len(a.info.ids),))
