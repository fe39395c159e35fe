"""Looking inside the objects that hold a DataLoader or a sampler."""

import copy
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from memguard.sampling.generators import reachable

_MAX_DEPTH, _MAX_ITEMS = 6, 256
_PROBE_BATCHES = 3


def inner_loader(wrapper: Any) -> DataLoader[Any] | None:
    """``wrapper`` if it is a DataLoader, or else the only one that it holds."""
    for name in (path := _path_to_loader(wrapper)) or ():
        wrapper = vars(wrapper)[name]
    return None if path is None else wrapper


def passes_batches_on(wrapper: Any) -> bool:
    """Whether it gives its DataLoader's batches untouched and one by one, so that they can be matched with what the
    sampler drew. A copy of it is tried on stand-in batches."""
    drawn: list[Any] = []
    with suppress(Exception):
        probe = _replaced(wrapper, _path_to_loader(wrapper) or [], _Probe(drawn))
        seen = [(batch is drawn[-1], len(drawn)) for batch in islice(probe, _PROBE_BATCHES + 1)]
        return seen == [(True, count + 1) for count in range(_PROBE_BATCHES)]
    return False


def objects_in(root: Any) -> Iterable[Any]:
    """``root``, and what it holds in attributes and small containers. Each comes once."""
    return reachable([root], _contents, _MAX_DEPTH)


class _Probe:
    def __init__(self, drawn: list[Any]) -> None:
        self._drawn = drawn

    def __iter__(self) -> Iterator[Any]:
        for _ in range(_PROBE_BATCHES):
            self._drawn.append({})
            yield self._drawn[-1]


def _path_to_loader(wrapper: Any, depth: int = 3) -> list[str] | None:
    """The attributes that lead to the only DataLoader."""
    if isinstance(wrapper, DataLoader):
        return []
    attributes = getattr(wrapper, "__dict__", {})
    # NeMo's BroadcastingDataLoader has _is_source where it sends batches to ranks that have no sampler.
    if not depth or not hasattr(type(wrapper), "__iter__") or "_is_source" in attributes:
        return None
    paths = [
        [name, *path] for name, value in attributes.items() if (path := _path_to_loader(value, depth - 1)) is not None
    ]
    return paths[0] if len(paths) == 1 else None


def _replaced(holder: Any, path: list[str], loader: _Probe) -> Any:
    if not path:
        return loader
    twin = object.__new__(type(holder))  # copy.copy would meet the __getattr__ of a wrapper that has no attributes yet.
    vars(twin).update({name: copy.copy(v) if type(v) in (list, dict) else v for name, v in vars(holder).items()})
    vars(twin)[path[0]] = _replaced(vars(holder)[path[0]], path[1:], loader)
    return twin


def _contents(value: Any) -> Any:
    cls = type(value)
    if issubclass(cls, list | tuple | dict):
        return () if len(value) > _MAX_ITEMS else value.values() if isinstance(value, dict) else value
    is_opaque = issubclass(cls, type | nn.Module) or inspect.ismodule(value) or not cls.__dictoffset__
    return () if is_opaque or not hasattr(cls, "__iter__") else vars(value).values()
