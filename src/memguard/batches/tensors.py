"""Opening, copying and describing a batch of any layout, known or not: its containers and the tensors in them."""

import copy
from collections import UserDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum, auto
from functools import lru_cache
from inspect import isfunction
from itertools import islice
from operator import attrgetter
from types import MappingProxyType, MemberDescriptorType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_T = TypeVar("_T")

# Manifests, arrays and handles are values: what they hold is not the batch's to copy or split.
_OPAQUE_PACKAGES = frozenset({"lhotse", "numpy", "torch", "tokenizers", "pathlib", "enum", "logging", "uuid"})
# How much of a batch its outline shows.
_MAX_DEPTH, _MAX_FIELDS, _MAX_POSITIONS = 6, 24, 8


class Kind(IntEnum):  # A plain Enum is hashed by a call in Python, and a set of these is made on every step.
    """What a value is to a walk over a batch. An object is opened by its attributes, and a leaf not at all."""

    LEAF = auto()
    TENSOR = auto()
    MAPPING = auto()
    SEQUENCE = auto()
    NAMEDTUPLE = auto()
    OBJECT = auto()


def once_a_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    """``lru_cache``, typed so that it takes a class. A hit makes no call in Python."""
    return lru_cache(maxsize=1024)(function)


@once_a_class
def kind_of(cls: type) -> Kind:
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


def kind(value: object) -> Kind:
    return kind_of(type(value))


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    """The keys, indices or attribute names of a container, each with its value."""
    return opener_of(type(node))(node).items()


@once_a_class
def opener_of(cls: type) -> Callable[[Any], dict[Any, Any]]:
    """What gives ``children`` as a dict. For the usual mappings and objects, it makes no call in Python."""
    match kind_of(cls):
        case Kind.MAPPING:
            return attrgetter("data") if issubclass(cls, UserDict) else dict
        case Kind.OBJECT:
            return attributes if _slots(cls) else vars
        case Kind.SEQUENCE:
            return lambda node: dict(enumerate(node))
        case Kind.NAMEDTUPLE:
            # torch keeps `batch_sizes` on the host whatever happens to the rest.
            hidden = "batch_sizes" if issubclass(cls, PackedSequence) else None
            return lambda node: {name: value for name, value in zip(node._fields, node, strict=True) if name != hidden}
    return lambda _: {}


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


@once_a_class
def _slots(cls: type) -> tuple[str, ...]:
    declared = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return tuple(name for names in declared for name, slot in names.items() if isinstance(slot, MemberDescriptorType))


def tensors_in(batch: Any) -> list[Tensor]:
    """Every tensor in ``batch``, each once, in the order in which ``map_tensors`` meets them."""
    found: list[Tensor] = []
    seen, pending = set(), [batch]
    while pending:
        node = pending.pop()
        node_kind = kind_of(type(node))
        if node_kind is Kind.LEAF or id(node) in seen:
            continue
        seen.add(id(node))
        if node_kind is Kind.TENSOR:
            found.append(node)
        elif node_kind is not Kind.SEQUENCE:
            pending += reversed(opener_of(type(node))(node).values())
        elif set(map(kind_of, set(map(type, node)))) != {Kind.LEAF}:  # A long list of strings or cuts is passed over.
            pending += reversed(node)
    return found


def shapes_in(batch: Any) -> list[tuple[int, ...]]:
    return shapes_of(tensors_in(batch))


def shapes_of(tensors: list[Tensor]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors if not tensor.is_nested]


def map_tensors(batch: Any, fn: Callable[[Any], Any], *, also: type | tuple[()] = ()) -> Any:
    """``batch`` in new containers of the same classes, with ``fn`` applied to its tensors and instances of ``also``.

    A tensor that the batch holds twice is mapped once, so that the two fields stay one tensor.
    """
    return _map(batch, fn, also, {})


def _map(node: Any, fn: Callable[[Any], Any], also: type | tuple[()], done: dict[int, Any]) -> Any:
    if id(node) not in done:
        # A reference back to a container that is still being copied keeps pointing at the original.
        done[id(node)], node_kind = node, kind(node)
        if node_kind is Kind.TENSOR or isinstance(node, also):
            done[id(node)] = fn(node)
        elif node_kind is not Kind.LEAF and (node_kind is not Kind.OBJECT or tensors_in(node)):
            done[id(node)] = rebuild(node, {key: _map(child, fn, also, done) for key, child in children(node)})
    return done[id(node)]


def copy_batch(batch: Any) -> Any:
    """A copy that a step may edit in place. What is neither tensor nor array, such as a string or a cut, is shared."""
    return map_tensors(batch, _copy, also=np.ndarray)


def _copy(value: Any) -> Any:
    """An expanded tensor, or any other whose elements share memory, stays as small as it is."""
    if isinstance(value, np.ndarray):
        return value.copy()
    source = value.detach()
    if source.layout is torch.strided and not source.is_nested:
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(source.shape, source.stride(), strict=True))
        if span < source.numel():
            twin = source.as_strided((span,), (1,)).clone().as_strided(source.shape, source.stride())
            return twin.detach().requires_grad_(value.requires_grad)
    return source.clone().requires_grad_(value.requires_grad)


def outline(node: Any, depth: int = _MAX_DEPTH) -> str:
    """Its structure without its contents, such as ``{inputs: float32[4, 300, 80], text: list[4 x str]}``."""
    name, node_kind = type(node).__name__, kind(node)
    if isinstance(node, Tensor) and node.is_nested:
        return f"nested {str(node.dtype).removeprefix('torch.')}[{node.size(0)}, ...]"
    if isinstance(node, Tensor):
        return f"{str(node.dtype).removeprefix('torch.')}{list(node.shape)}"
    if isinstance(node, np.ndarray):
        return f"numpy {node.dtype.name}{list(node.shape)}"
    if node_kind is Kind.LEAF or depth == 0:
        return "None" if node is None else name
    if node_kind is Kind.SEQUENCE:
        items = [outline(item, depth - 1) for item in islice(node, _MAX_POSITIONS)]
        if len(node) > _MAX_POSITIONS or (len(node) > 1 and len(set(items)) == 1):
            return f"{name}[{len(node)} x {items[0]}{'' if len(set(items)) == 1 else ', ...'}]"
        return f"{name}[{', '.join(items)}]"
    pairs = list(children(node))
    fields = [f"{_key(key)}: {outline(value, depth - 1)}" for key, value in pairs[:_MAX_FIELDS]]
    if len(pairs) > _MAX_FIELDS:
        fields.append(f"and {len(pairs) - _MAX_FIELDS} more")
    return f"{'' if type(node) is dict else name}{{{', '.join(fields)}}}"


def _key(key: object) -> str:
    # A key that does not look like a field's name may be contents: a transcript, a path, an utterance id.
    return key if isinstance(key, str) and key.isidentifier() else f"<{type(key).__name__}>"
