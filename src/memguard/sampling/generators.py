"""Reading data with seeded random generators, while the rest of the program keeps its own random state."""

import inspect
import os
import random
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from types import CellType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

#: Swapping the states takes as long as reading a few cuts, so it is done once for this many.
_CHUNK = 128
_MAX_DEPTH, _MAX_ITEMS = 4, 64
#: By process id, because a forked worker may inherit a lock that is held.
_locks: defaultdict[int, threading.RLock] = defaultdict(threading.RLock)

GLOBAL_GENERATORS = (random, np.random, torch.default_generator)
_GENERATOR_CLASSES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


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


def was_never_seeded(generator: random.Random) -> bool:
    """Whether this is an unused ``random.Random()``, whose state differs in every process.

    Python keeps no record of a seed, so this undoes the Mersenne Twister's two passes of seeding. They mix in a seed's
    few words over and over, or else 624 words from the system.
    """
    *words, position = generator.getstate()[1]
    if position != len(words) or words[0] != 2**31:
        return False
    state, start = np.array(words, dtype=np.uint32), np.random.MT19937(0)
    np.random.RandomState(start).seed(19650218)
    mixed = (state[3:] + np.arange(3, len(words), dtype=np.uint32)) ^ ((state[2:-1] ^ (state[2:-1] >> 30)) * 1566083941)
    key = mixed[1:] - (start.state["state"]["key"][4:] ^ ((mixed[:-1] ^ (mixed[:-1] >> 30)) * 1664525))
    return len(set(key.tolist())) > 600


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def read_with_seeds(items: Iterable[T], generators: Sequence[Any], seeds: Sequence[int]) -> Iterator[T]:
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
