"""Making the shuffles of a lazy CutSet, and of its Shar shards, repeatable."""

import copy
import random
import zlib
from collections.abc import Iterator
from typing import Any

from lhotse.lazy import LazyShuffler
from lhotse.shar.readers.lazy import LazySharIterator

from memguard.batches.containers import with_attributes

#: The attributes in which a lazy layer keeps the one under it.
_INNER = ("iterator", "cuts")


class LazyShuffles:
    """A lazy shuffle carries its generator on from one pass to the next, so a resumed run or another rank would see
    another order. Here each pass starts from the generator's first state, the seed and the epoch."""

    def __init__(self, iterable: Any) -> None:
        self.iterable = iterable
        self._shufflers = [
            (
                shuffler,
                zlib.crc32(repr(shuffler.rng.getstate()).encode()) if isinstance(shuffler.rng, random.Random) else None,
            )
            for shuffler in _layers(iterable)
            if isinstance(shuffler, LazyShuffler)
        ]
        self._readers = [(reader, reader.epoch) for reader in _layers(iterable) if isinstance(reader, LazySharIterator)]

    def reseed(self, seed: int, epoch: int, *, also_unseeded: bool) -> None:
        """One that uses Python's global generator may rely on that to differ between ranks or workers."""
        for index, (shuffler, origin) in enumerate(self._shufflers):
            if origin is not None or also_unseeded:
                shuffler.rng = random.Random(f"{origin} {index} {seed} {epoch}")
        for reader, first_epoch in self._readers:
            reader.epoch = first_epoch + epoch

    def twin(self) -> "LazyShuffles":
        """Over copies of Lhotse's lazy layers, which share the data under them."""
        # Under copy.copy, Lhotse's __setstate__ would have both share one dict of attributes.
        layers = filter(_is_lhotses, _layers(self.iterable))
        copies = {id(layer): with_attributes(type(layer), vars(layer)) for layer in layers}
        for layer in copies.values():
            for name in vars(layer).keys() & _INNER:
                setattr(layer, name, copies.get(id(inner := getattr(layer, name)), inner))
            if "iterators" in vars(layer):
                layer.iterators = [copies.get(id(inner), inner) for inner in layer.iterators]
        twin = copy.copy(self)
        twin.iterable = copies.get(id(self.iterable), self.iterable)
        twin._shufflers = [(copies[id(shuffler)], origin) for shuffler, origin in self._shufflers]
        twin._readers = [(copies[id(reader)], first_epoch) for reader, first_epoch in self._readers]
        return twin


def _is_lhotses(layer: Any) -> bool:
    return any(base.__module__.startswith("lhotse.") for base in type(layer).__mro__)


def _layers(iterable: Any) -> Iterator[Any]:
    yield iterable
    if _is_lhotses(iterable):
        wrapped = [getattr(iterable, name, None) for name in _INNER]
        for inner in (*wrapped, *getattr(iterable, "iterators", ())):
            yield from _layers(inner)
