"""Telling which batch a step runs on, out of all that the script's DataLoaders have given."""

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from memguard.adapters.plain.fetched import FetchedBatches
from memguard.sampling.data import FetchedBatch


@dataclass(eq=False)
class Source:
    """One iterator of a DataLoader."""

    #: Whether the script still has the iterator.
    is_open: bool = True
    #: A backward has followed one of its batches, or a step without gradients has run on one.
    trains: bool = False
    evaluates: bool = False
    waiting: FetchedBatches = field(default_factory=FetchedBatches)


@dataclass(frozen=True)
class Taken:
    """A step's batch. If it has several sources, it is a tuple with a batch from each."""

    sources: tuple[Source, ...] = ()
    arrival: FetchedBatch = field(default_factory=FetchedBatch)
    passed_over: tuple[FetchedBatch, ...] = ()


class Batches:
    """A step takes a batch from each source that was fetched from since the last step. Any thread may fetch."""

    def __init__(self) -> None:
        #: The sources that were fetched from since the last step began.
        self.fresh: list[Source] = []
        self._sources = weakref.WeakKeyDictionary[object, Source]()
        self._lock = threading.RLock()

    def source_of(self, iterator: object) -> Source:
        if (source := self._sources.get(iterator)) is None:
            source = self._sources[iterator] = Source()
            weakref.finalize(iterator, setattr, source, "is_open", False)
        return source

    def add(self, source: Source, arrival: FetchedBatch | None = None) -> None:
        """With no ``arrival`` too, a loop that prefetches moves on to its next batch."""
        with self._lock:
            if arrival is not None:
                source.waiting.add(arrival)
            # A loader that was only looked at, or read to its end before this one, has no part in the next step.
            self.fresh = [other for other in self.fresh if other.is_open and other is not source]
            self.fresh += [source] * bool(source.waiting)

    def take(self, given: Tensor | None, otherwise: tuple[Source, ...] = ()) -> Taken:
        """``given`` is the model's largest input. A loop that fetches several batches at once has no fresh source."""
        with self._lock:
            sources = tuple(source for source in self.fresh or otherwise if source.waiting)
            self.fresh, taken = [], [source.waiting.take(given) for source in sources]
        if not taken:
            return Taken()
        passed_over = tuple(arrival for arrivals, _ in taken for arrival in arrivals)
        if len(taken) == 1:
            return Taken(sources, taken[0][1], passed_over)
        steered = next((arrival for _, arrival in taken if arrival.info), FetchedBatch())
        batch: Any = tuple(arrival.batch for _, arrival in taken)
        return Taken(sources, FetchedBatch(batch, steered.info), passed_over)
