"""Finding, replacing and copying the tensors of a batch of any layout, known or not."""

import copy
from collections import UserDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from functools import lru_cache
from inspect import isfunction
from itertools import islice
from operator import attrgetter
from types import MappingProxyType, MemberDescriptorType
from typing import Any

import numpy as np
import torch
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
        elif node_kind is not Kind.SEQUENCE or not holds_only_leaves(node):
            contents = opener(node) if (opener := opener_of(type(node))) else node
            pending += [*(contents.values() if node_kind in (Kind.MAPPING, Kind.OBJECT) else contents)][::-1]
    return found


def shapes_in(batch: Any) -> list[tuple[int, ...]]:
    return shapes_of(tensors_in(batch))


def shapes_of(tensors: list[Tensor]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors if not tensor.is_nested]


def map_tensors(batch: Any, fn: Callable[[Tensor], Any]) -> Any:
    """``batch`` in new containers of the same classes, with ``fn(tensor)`` in place of each tensor.

    A tensor that the batch holds twice is mapped once, so that the two fields stay one tensor.
    """
    return _map(batch, fn, {}, copies_arrays=False)


def copy_batch(batch: Any) -> Any:
    """A copy that a step may edit in place. What is neither tensor nor array, such as a string or a cut, is shared."""
    return _map(batch, copy_tensor, {}, copies_arrays=True)


def copy_tensor(tensor: Tensor) -> Tensor:
    """An expanded tensor, or any other whose elements share memory, stays as small as it is."""
    source = tensor.detach() if tensor.requires_grad else tensor
    may_overlap = source.layout is torch.strided and not source.is_nested and not source.is_contiguous()
    if may_overlap and (span := _span(source)) < source.numel():
        twin = source.as_strided((span,), (1,)).clone().as_strided(source.shape, source.stride()).detach()
    else:
        twin = source.clone()
    return twin.requires_grad_() if tensor.requires_grad else twin


def holds_only_leaves(items: Any) -> bool:
    """A shortcut for long lists of strings, numbers or cuts, which looks at each class once."""
    kinds = list(map(kind_of, set(map(type, items))))
    return kinds.count(Kind.LEAF) == len(kinds)


def _span(tensor: Tensor) -> int:
    """How many places of its storage lie between its first element and its last."""
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _map(node: Any, fn: Callable[[Tensor], Any], done: dict[int, Any], *, copies_arrays: bool) -> Any:
    node_kind = kind(node)
    if node_kind is Kind.LEAF:
        return node.copy() if copies_arrays and isinstance(node, np.ndarray) else node
    if id(node) not in done:
        # A reference back to a container that is still being copied keeps pointing at the original.
        done[id(node)] = node
        if node_kind is Kind.TENSOR:
            done[id(node)] = fn(node)
        elif node_kind is Kind.SEQUENCE and holds_only_leaves(node) and np.ndarray not in map(type, node):
            done[id(node)] = sequence_like(node, node)
        elif node_kind is not Kind.OBJECT or tensors_in(node):
            done[id(node)] = rebuild(
                node, {key: _map(child, fn, done, copies_arrays=copies_arrays) for key, child in children(node)}
            )
    return done[id(node)]


_MAX_DEPTH = 6
_MAX_FIELDS = 24
_MAX_POSITIONS = 8


def outline(batch: Any) -> str:
    """Classes, keys, dtypes and shapes, such as ``{inputs: float32[4, 300, 80], text: list[4 x str]}``."""
    return _outline(batch, _MAX_DEPTH)


def _outline(node: Any, depth: int) -> str:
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
        items = [_outline(item, depth - 1) for item in islice(node, _MAX_POSITIONS)]
        if len(node) > _MAX_POSITIONS or (len(node) > 1 and len(set(items)) == 1):
            return f"{name}[{len(node)} x {items[0]}{'' if len(set(items)) == 1 else ', ...'}]"
        return f"{name}[{', '.join(items)}]"
    pairs = list(children(node))
    fields = [f"{_key(key)}: {_outline(value, depth - 1)}" for key, value in pairs[:_MAX_FIELDS]]
    if len(pairs) > _MAX_FIELDS:
        fields.append(f"and {len(pairs) - _MAX_FIELDS} more")
    return f"{'' if type(node) is dict else name}{{{', '.join(fields)}}}"


def _key(key: object) -> str:
    # A key that does not look like a field's name may be contents: a transcript, a path, an utterance id.
    return key if isinstance(key, str) and key.isidentifier() else f"<{type(key).__name__}>"
