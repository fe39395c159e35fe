"""Opening and rebuilding whatever holds a batch's fields: mappings, sequences and objects with attributes."""

import copy
from collections import UserDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from functools import lru_cache
from inspect import isfunction
from operator import attrgetter
from types import MappingProxyType, MemberDescriptorType
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

# Manifests, arrays and handles are values: what they hold is not the batch's to copy or split.
_OPAQUE_PACKAGES = frozenset({"lhotse", "numpy", "torch", "tokenizers", "pathlib", "enum", "logging", "uuid"})


class Kind(Enum):
    LEAF = auto()
    TENSOR = auto()
    MAPPING = auto()
    SEQUENCE = auto()
    NAMEDTUPLE = auto()
    OBJECT = auto()


def _classify(cls: type) -> Kind:
    if issubclass(cls, Tensor):
        return Kind.TENSOR
    if issubclass(cls, dict | UserDict | MappingProxyType):
        return Kind.MAPPING
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return Kind.NAMEDTUPLE
    if cls.__module__ == "builtins":
        return Kind.SEQUENCE if cls in (list, tuple) else Kind.LEAF
    if issubclass(cls, str | bytes | int | float) or any(
        base.__module__.partition(".")[0] in _OPAQUE_PACKAGES or "__call__" in vars(base) for base in cls.__mro__
    ):
        return Kind.LEAF
    if issubclass(cls, list | tuple | deque):
        return Kind.SEQUENCE
    return Kind.OBJECT if cls.__dictoffset__ or _slots(cls) else Kind.LEAF


kind_of: Callable[[type], Kind] = lru_cache(maxsize=1024)(_classify)


def kind(value: object) -> Kind:
    return kind_of(type(value))


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    """The keys, indices or attribute names of a container, each with its value."""
    node_kind = kind(node)
    if node_kind is Kind.MAPPING:
        return (node.data if isinstance(node, UserDict) else node).items()
    if node_kind is Kind.SEQUENCE:
        return enumerate(node)
    if node_kind is Kind.NAMEDTUPLE:
        pairs = zip(node._fields, node, strict=True)
        # torch keeps `batch_sizes` on the host whatever happens to the rest.
        return [pair for pair in pairs if pair[0] != "batch_sizes"] if isinstance(node, PackedSequence) else pairs
    return attributes(node).items() if node_kind is Kind.OBJECT else ()


def _find_opener(cls: type) -> Callable[[Any], Any] | None:
    if issubclass(cls, UserDict):
        return attrgetter("data")
    if issubclass(cls, PackedSequence):
        return lambda node: [value for _, value in children(node)]
    if kind_of(cls) is Kind.OBJECT:
        return attributes if _slots(cls) else vars
    return None


#: For walks that run on every step: what gives the dict of a mapping's or an object's ``children``, or the values of
#: any other's, mostly with no call in Python. It is None where a container is that itself.
opener_of: Callable[[type], Callable[[Any], Any] | None] = lru_cache(maxsize=1024)(_find_opener)


def attributes(node: Any) -> dict[str, Any]:
    slots = {name: getattr(node, name) for name in _slots(node.__class__) if hasattr(node, name)}
    return {**vars(node), **slots} if type(node).__dictoffset__ else slots


def rebuild(node: Any, values: dict[Any, Any]) -> Any:
    """A container of the same class as ``node`` with ``values`` for its children."""
    cls, node_kind = type(node), kind(node)
    if cls is dict:
        return values
    if node_kind is Kind.MAPPING:
        return _rebuild_mapping(node, values)
    if node_kind is Kind.NAMEDTUPLE:
        return tuple.__new__(cls, [values.get(name, old) for name, old in zip(node._fields, node, strict=True)])
    if node_kind is Kind.SEQUENCE:
        return sequence_like(node, values.values())
    return with_attributes(cls, values)


def sequence_like(node: Any, items: Iterable[Any]) -> Any:
    if type(node) is list:
        return list(items)
    if isinstance(node, tuple):
        return tuple.__new__(type(node), items)
    copied = copy.copy(node)
    copied.clear()
    copied.extend(items)
    return copied


def with_attributes(cls: Any, values: Mapping[str, Any]) -> Any:
    """An instance made without ``__init__``, which would collate or check its arguments a second time."""
    # A __new__ that is written in Python may take arguments too.
    base = next(base for base in cls.__mro__ if not isfunction(base.__new__))
    instance = base.__new__(cls)
    slots = _slots(cls)
    for name, value in values.items():
        if name in slots:
            object.__setattr__(instance, name, value)
        else:
            vars(instance)[name] = value
    return instance


def _rebuild_mapping(node: Any, values: dict[Any, Any]) -> Any:
    if isinstance(node, MappingProxyType):
        return MappingProxyType(values)
    state = attributes(node)
    if isinstance(node, UserDict):
        return with_attributes(type(node), {**state, "data": values})
    # Dicts with attribute access often keep each item a second time, as an attribute.
    copied = with_attributes(type(node), {name: values.get(name, value) for name, value in state.items()})
    if isinstance(node, defaultdict):
        copied.default_factory = node.default_factory
    if state and vars(node) is node:
        copied.__dict__ = copied
    for key, value in values.items():
        copied[key] = value
    return copied


def _find_slots(cls: type) -> tuple[str, ...]:
    declared = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return tuple(name for names in declared for name, slot in names.items() if isinstance(slot, MemberDescriptorType))


_slots: Callable[[type], tuple[str, ...]] = lru_cache(maxsize=1024)(_find_slots)
