"""Reading a lazy CutSet in an order that depends only on the sampler's seed and the epoch.

A lazy CutSet is a graph of iterables, here called layers. They keep state from one pass to the next, and draw from
generators that differ between processes, so two ranks, or a run and its resumption, would read different orders.
Each pass therefore reads a fresh copy of the layers, with every generator that they can reach seeded for that pass.
A generator that the user gave to a shuffle also counts with its own state, so the user has to seed it.
"""

import ast
import base64
import copy
import inspect
import os
import pickle
import random
import threading
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from types import CellType, ModuleType
from typing import Any

import numpy as np
import torch

from memguard.batches.tensors import attributes, with_attributes
from memguard.planning.cursor import Bookmark
from memguard.private import lhotse

#: A longer list is data. It is copied, but what it holds is not, unless that is a layer.
_MAX_NESTED_ITEMS = 1000
_MAX_COUNTED_BYTES = 2**28
_CONTAINERS = (list, tuple, deque, set, dict)
_BOOKMARK_EVERY = 4096
#: Swapping the states takes as long as reading a few cuts, so it is done once for this many.
_CHUNK = 128
_MAX_DEPTH, _MAX_ITEMS = 4, 64
#: By process id, because a forked worker may inherit a lock that is held.
_locks: defaultdict[int, threading.RLock] = defaultdict(threading.RLock)

GLOBAL_GENERATORS = (random, np.random, torch.default_generator)
_GENERATOR_CLASSES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


@dataclass(frozen=True)
class PassSeed:
    """All that the order of one pass may depend on."""

    seed: int
    epoch: int
    #: Set where each rank or worker reads data of its own, and may rely on generators that differ from the others'.
    #: It has a number for each of ``GLOBAL_GENERATORS``.
    process_seeds: Sequence[int] | None = None

    def derive(self, *key: object) -> int:
        return zlib.crc32(repr((self.seed, self.epoch, key)).encode())


class Pipeline:
    """A CutSet's data, which are a list or the outermost layer."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        #: Lhotse's layers as they were given. The user's own are not copied yet, so that changes to them take effect.
        self.root = (
            iterable
            if isinstance(iterable, list)
            else _Copier(_is_fixed_layer, separates_shuffles=False).copy(iterable)
        )
        #: Seeds such as "trng" give way to ones that follow from the pass's.
        self.pins_random_seeds = False

    @property
    def is_random(self) -> bool:
        return not self.pins_random_seeds and any(value == "trng" for _, _, value in _seed_options(self._layers()))

    @property
    def is_finite(self) -> bool:
        return all(_is_lhotses(type(layer)) and not _repeats_endlessly(layer) for layer in self._layers())

    @property
    def is_endless(self) -> bool:
        layers = self._layers()
        may_stop = any(_stops_early(each) or "mix_in_cuts" in attributes(each) for each in layers)
        return any(map(_repeats_endlessly, layers)) and not may_stop

    @property
    def shuffles_by_own_generator(self) -> bool:
        return any(_is_shuffle(layer) and _is_given(layer.rng) for layer in self._layers())

    def size(self) -> int | None:
        """How many examples a pass has, where that takes an index or a count of the lines in small local files."""
        if isinstance(self.root, list):
            return len(self.root)
        copier = _Copier(_is_layer)
        root = copier.copy(self.root)
        if any(map(_stops_early, copier.layers)):  # Its length is that of all its parts.
            return None
        paths = [Path(path) for layer in copier.layers if isinstance(path := attributes(layer).get("path"), str | Path)]
        # As of a filter, an endless repeat, or a URL.
        with suppress(TypeError, NotImplementedError, AttributeError, OSError):
            is_small = sum(path.stat().st_size for path in paths) < _MAX_COUNTED_BYTES
            is_in_memory = all(type(layer).__module__ in ("lhotse.lazy", "lhotse.cut.set") for layer in copier.layers)
            is_local = all(map(Path.is_file, paths)) if paths else is_in_memory
            if is_local and (is_small or getattr(root, "is_indexed", False)):
                return len(root)
        return None

    def read(self, seed: PassSeed, then: Callable[[Any], Iterable[Any]], functions: Sequence[Any]) -> Iterator[Any]:
        """One pass over ``then(copy)``. ``functions`` are those of the user's that ``then`` calls."""
        copier = _Copier(_is_layer)
        root = self.root if isinstance(self.root, list) else copier.copy(self.root)
        layers = copier.layers
        code = [*_code_in(layers), *functions]
        generators = [found for found in find_generators([*layers, *functions]) if not _is_unseedable(found)]
        # The copies of one shuffle share the generator of the last. Stored positions depend on this numbering.
        shufflers = [(layer, copier.originals[id(layer)]) for layer in layers if _is_shuffle(layer)]
        rngs = {id(given): _shuffle_generator(given.rng, index, seed) for index, (_, given) in enumerate(shufflers)}
        for shuffler, given in shufflers:
            shuffler.rng = rngs[id(given)]
        for index, layer in enumerate(layers):
            lhotse.forget_loaded_place(layer)
            self._set_epoch(layer, index, seed)
        for index, (layer, name, value) in enumerate(list(_seed_options(layers)) if self.pins_random_seeds else ()):
            if isinstance(value, str):
                object.__setattr__(layer, name, seed.derive("pinned", index) >> 1)
        if not code and not any(_seed_options(layers)):
            yield from then(root)
            return

        own = seed.process_seeds
        seeds = [seed.derive("global", index, own and own[index]) for index in range(len(GLOBAL_GENERATORS))]
        for index, generator in enumerate(generators):
            seeds.append(seed.derive("held", index, own and zlib.crc32(pickle.dumps(state_of(generator)))))
        yield from read_with_seeds(_lazily(then, root), [*GLOBAL_GENERATORS, *generators], seeds)

    def unshareable_option(self, *, in_worker: bool) -> str | None:
        """An option that is meant to give each process other data."""
        layers = self._layers()
        for layer, name, value in () if self.pins_random_seeds else _seed_options(layers):
            options = attributes(layer)
            is_used = options.get("shuffle_iters", options.get("shuffle_shards", True)) or options.get("slice_length")
            if is_used and (value == "trng" or (value == "randomized" and in_worker)):
                return f"{type(layer).__name__} has {name}={value!r}"
        for layer in layers:
            if attributes(layer).get("split_for_dataloading"):
                return f"{type(layer).__name__} has split_for_dataloading=True"
        return "it draws from a SystemRandom" if any(map(_is_unseedable, find_generators(layers))) else None

    def code_names(self, functions: Sequence[Any]) -> list[str]:
        """The functions and the user's layers, which may do anything."""
        code = (item.func if isinstance(item, partial) else item for item in [*_code_in(self._layers()), *functions])
        return list(dict.fromkeys(getattr(item, "__qualname__", type(item).__name__) for item in code))

    def _layers(self) -> list[Any]:
        copier = _Copier(_is_layer)
        copier.copy(self.root)
        return copier.layers

    def _set_epoch(self, layer: Any, index: int, seed: PassSeed) -> None:
        """A fresh copy would repeat its first pass in every epoch, so its count of passes is set."""
        values, epoch = attributes(layer), seed.epoch
        if not _is_lhotses(type(layer)):
            counters = self._pass_counters.get(index, ())
            for name in counters:
                object.__setattr__(layer, name, values[name] + epoch)
            if type(values.get("epoch")) is int and "epoch" not in counters and not hasattr(layer, "set_epoch"):
                object.__setattr__(layer, "epoch", max(layer.epoch, epoch))
        else:
            own = seed.process_seeds
            lhotse.set_pass_count(layer, epoch, seed.derive("files", index, own and own[0]))

    @cached_property
    def _pass_counters(self) -> dict[int, list[str]]:
        """For each of the user's layers, the attributes that rise by one whenever a pass begins."""
        counters = {}
        for index, layer in enumerate(self._layers()):
            if not _is_lhotses(type(layer)) and not hasattr(layer, "set_epoch") and _integers(layer):
                probe = _Copier(_is_layer).copy(layer)
                generators = [*GLOBAL_GENERATORS, *(g for g in find_generators([probe]) if not _is_unseedable(g))]
                counters[index] = list(read_with_seeds(_rising(probe), generators, [0] * len(generators)))
        return counters


class _Unseeded(random.Random):
    """In place of the ``random`` module, which a lazy shuffle holds by default and which cannot be pickled."""


class _Copier:
    """Copies layers and the containers between them. Cuts, functions and all else are shared with the original."""

    def __init__(self, is_copied: Callable[[type], bool], *, separates_shuffles: bool = True) -> None:
        #: The copies, outermost first.
        self.layers: list[Any] = []
        self.originals: dict[int, Any] = {}
        self._is_copied, self._separates_shuffles = is_copied, separates_shuffles
        self._done: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        if id(value) in self._done:
            return self._done[id(value)]
        if type(value) in _CONTAINERS:
            return self._copy_container(value)
        if self._is_copied(type(value)):
            return self._copy_layer(value)
        return copy.copy(value) if _is_position(type(value)) else value

    def _copy_container(self, container: Any) -> Any:
        cls, items = type(container), container.values() if isinstance(container, dict) else container
        self._done[id(container)] = container  # In case it holds itself.
        if cls is not set and (len(items) <= _MAX_NESTED_ITEMS or any(map(self._is_copied, set(map(type, items))))):
            items = [self.copy(item) for item in items]
        del self._done[id(container)]
        if cls is dict:
            return dict(zip(container, items, strict=True))
        return deque(items, container.maxlen) if cls is deque else cls(items)

    def _copy_layer(self, layer: Any) -> Any:
        # Under copy.copy, Lhotse's __setstate__ would have both share one dict of attributes.
        twin, start = with_attributes(type(layer), {}), len(self.layers)
        self._done[id(layer)], self.originals[id(twin)] = twin, layer
        self.layers.append(twin)
        for name, value in attributes(layer).items():
            is_default = value is random and _is_shuffle(layer)
            object.__setattr__(twin, name, _Unseeded(0) if is_default else self.copy(value))
        # Lhotse 2 keeps a shuffle's buffer on the instance, so two readers of one would take each other's cuts.
        if self._separates_shuffles and any(map(_is_shuffle, self.layers[start:])):
            del self._done[id(layer)]
        return twin


def _is_shuffle(layer: Any) -> bool:
    return lhotse.is_instance(layer, "lazy.LazyShuffler")


def _stops_early(layer: Any) -> bool:
    return bool(attributes(layer).get("stop_early"))


def _repeats_endlessly(layer: Any) -> bool:
    is_repeater = lhotse.is_instance(layer, "lazy.LazyRepeater") and layer.times is None
    return is_repeater or lhotse.is_instance(layer, "lazy.LazyInfiniteApproximateMultiplexer")


def _is_lhotses(cls: type) -> bool:
    """A subclass counts if it leaves the iterating to Lhotse."""
    return getattr(cls.__iter__, "__module__", "").startswith("lhotse.")  # type: ignore[attr-defined]


def _is_layer(cls: type) -> bool:
    # A copy of an object with __del__ would close the file that it shares with the original.
    if not issubclass(cls, Iterable) or issubclass(cls, Callable) or hasattr(cls, "__del__"):  # type: ignore[arg-type]
        return False
    return cls.__new__ is object.__new__ and inspect.isfunction(cls.__iter__)


def _is_position(cls: type) -> bool:
    """Lhotse 2's indexed readers keep their place in such an object, which two passes must not share."""
    return cls.__module__.startswith("lhotse.") and hasattr(cls, "load_state_dict") and not issubclass(cls, Iterable)


def _is_fixed_layer(cls: type) -> bool:
    """``IterableDatasetWrapper`` calls ``set_epoch`` on the original, so a layer that has one is copied late."""
    return _is_layer(cls) and _is_lhotses(cls) and not hasattr(cls, "set_epoch")


def _is_unseedable(generator: Any) -> bool:
    return isinstance(generator, random.SystemRandom)


def _is_given(generator: Any) -> bool:
    """Whether a shuffle got it from the user, so that the order depends on its state."""
    return isinstance(generator, random.Random) and not isinstance(generator, _Unseeded)


def _code_in(layers: list[Any]) -> list[Any]:
    values = (value for layer in layers for value in attributes(layer).values())
    items = (item for value in values for item in (value[:1] if isinstance(value, list | tuple) else [value]))
    return [*(layer for layer in layers if not _is_lhotses(type(layer))), *filter(callable, items)]


def _seed_options(layers: list[Any]) -> Iterator[tuple[Any, str, Any]]:
    """The seeds that are not plain numbers."""
    for layer in layers:
        for name, value in attributes(layer).items():
            if name.endswith("seed") and isinstance(value, str | random.Random):
                yield layer, name, value


def _shuffle_generator(given: Any, index: int, seed: PassSeed) -> random.Random:
    if _is_unseedable(given):
        return given  # type: ignore[no-any-return]
    if _is_given(given):
        origin: int | None = zlib.crc32(repr(given.getstate()).encode())
    else:
        origin = seed.process_seeds[0] if seed.process_seeds else None
    return random.Random(f"{origin} {index} {seed.seed} {seed.epoch}")


def _lazily(then: Callable[[Any], Iterable[Any]], root: Any) -> Iterator[Any]:
    yield from then(root)


def _integers(layer: Any) -> dict[str, int]:
    return {name: value for name, value in attributes(layer).items() if type(value) is int}


def _rising(layer: Any) -> Iterator[str]:
    counts = [_integers(layer)]
    for length in (2, 3):  # Two lengths, so that a count of items is not taken for one of passes.
        deque(islice(layer, length), maxlen=0)
        counts.append(_integers(layer))
    yield from (name for name, n in counts[0].items() if [count.get(name) for count in counts] == [n, n + 1, n + 2])


def read_with_bookmarks(select: Callable[[Any], Iterable[Any]], start: Bookmark | None, root: Any) -> Iterator[Any]:
    """``select(root)`` from ``start`` on, with a bookmark now and then if ``root`` can restore one at once."""
    position, has_state = 0, getattr(root, "is_indexed", False)
    if start is not None:
        root.load_state_dict(ast.literal_eval(zlib.decompress(base64.b64decode(start.state)).decode()))
        position = start.position
        yield start
    for item in select(root):
        yield item
        position += 1
        if has_state and position % _BOOKMARK_EVERY == 0:
            try:
                state = repr(lhotse.without_stale_parts(root.state_dict()))
            except (NotImplementedError, RuntimeError):  # One of the layers keeps no state.
                has_state = False
            else:
                yield Bookmark(position, base64.b64encode(zlib.compress(state.encode(), 1)).decode())


# Random generators, which are seeded for a pass while the rest of the program keeps its own states.


def reachable(roots: Iterable[Any], inside: Callable[[Any], Iterable[Any]], depth: int) -> Iterable[Any]:
    """``roots`` and what is ``inside`` them, breadth first. Each comes once."""
    seen = level = {id(root): root for root in roots}
    for _ in range(depth):
        level = {id(inner): inner for value in level.values() for inner in inside(value) if id(inner) not in seen}
        seen |= level
    return seen.values()


def find_generators(roots: Iterable[Any]) -> list[Any]:
    """The generators that ``roots`` reach through attributes, closures, defaults and the globals that they name."""
    reached = reachable(roots, _references, _MAX_DEPTH)
    found = (value for value in reached if issubclass(type(value), _GENERATOR_CLASSES))
    return [generator for generator in found if generator is not torch.default_generator]


def draw_from_globals() -> list[int]:
    """One number from each of ``GLOBAL_GENERATORS``."""
    return [random.getrandbits(31), int(np.random.randint(2**31 - 1)), int(torch.randint(2**31, (), device="cpu"))]


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def read_with_seeds(items: Iterable[Any], generators: Sequence[Any], seeds: Sequence[int]) -> Iterator[Any]:
    """``items``, for which ``generators`` start from ``seeds``, whatever else they are used for between two items."""
    with _restoring(generators):
        for generator, seed in zip(generators, seeds, strict=True):
            _seed(generator, seed)
        iterator = iter(items)
        chunk, states = list(islice(iterator, _CHUNK)), list(map(state_of, generators))
    while chunk:
        yield from chunk
        with _restoring(generators):
            _set_states(generators, states)
            chunk, states = list(islice(iterator, _CHUNK)), list(map(state_of, generators))


@contextmanager
def _restoring(generators: Sequence[Any]) -> Iterator[None]:
    with _locks[os.getpid()]:
        states = list(map(state_of, generators))
        try:
            yield
        finally:
            _set_states(generators, states)


def _set_states(generators: Sequence[Any], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states, strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        elif hasattr(generator, "setstate"):
            generator.setstate(state)
        else:
            generator.set_state(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
        # Lhotse's seed="randomized" is the first word of the state, which is a constant until the first draw.
        generator.random()


def _references(value: Any) -> Iterable[Any]:
    cls = type(value)
    if issubclass(cls, (type, ModuleType, *_GENERATOR_CLASSES)):
        return ()
    if issubclass(cls, list | tuple | dict):
        return () if len(value) > _MAX_ITEMS else value.values() if isinstance(value, dict) else value
    if issubclass(cls, partial):
        return value.func, *value.args, *value.keywords.values()
    if inspect.ismethod(value) or inspect.isbuiltin(value):
        return value.__self__, getattr(value, "__func__", None)
    if inspect.isfunction(value):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return *cells, *named, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
    methods = [inspect.getattr_static(cls, name, None) for name in ("__call__", "__iter__")]
    return (*vars(value).values(), *filter(inspect.isfunction, methods)) if cls.__dictoffset__ else ()
