"""Measuring a padded batch on every step, from what an earlier batch of the same structure showed.

A batch's structure is all of it but its sizes and values: its containers, its keys, the dtype and number of axes of
each tensor, and the classes in each list. The result must equal ``PaddedReader``'s, so these rules hold:

1. Only what follows from the structure is remembered. What follows from sizes is decided anew, by ``roles``.
2. That is used only if every tensor and list has one entry for each row. The reader measures any other batch.
"""

from collections import UserDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from memguard.batches.fields import Field, Path, main_input, name_of, time_axis, unit_of
from memguard.batches.layout import ReadingLayout
from memguard.batches.padded import PaddedReader
from memguard.batches.ragged import PaddedData
from memguard.batches.signature import Signature
from memguard.batches.tensors import Kind, children, kind_of, opener_of

_MOST_NODES = 128
#: A cache by structure is emptied at this size, since a batch's keys may be new at every step.
MOST_STRUCTURES = 256


class PaddedLayout(ReadingLayout):
    """The fallback layout. It matches anything, and says why when it cannot read a batch."""

    def matches(self, batch: Any) -> bool:
        return True

    def signature(self, batch: Any) -> Signature:
        return remembered_signature(batch) or PaddedReader(batch).signature()

    def reader(self, batch: Any) -> PaddedReader:
        return PaddedReader(batch)


class Structure(NamedTuple):
    """A batch after one quick walk."""

    #: Equal for batches of the same structure.
    key: tuple[Hashable, ...]
    #: Its containers and what they hold, breadth first. A list of values counts as one.
    nodes: list[Any]
    #: The first sizes of its tensors and lists.
    sizes: set[int]


def structure_of(batch: Any) -> Structure | None:
    """None for a batch in which sizes decide what is a field, such as one with a list of tensors."""
    key: list[Any] = []
    nodes, sizes = [batch], set()
    for node in nodes:
        cls = type(node)
        node_kind, is_root = _plain_kind(cls), not key
        if node_kind is Kind.TENSOR and node.layout is torch.strided and not node.is_nested:
            key.append((node.dtype, node.ndim))
            sizes.update(node.shape[:1])
        elif node_kind is Kind.LEAF:
            key.append(cls)
        elif node_kind is Kind.SEQUENCE and not is_root:
            classes = frozenset(map(type, node))
            if list(map(_plain_kind, classes)).count(Kind.LEAF) < len(classes):
                return None
            key.append((cls, classes))
            sizes.add(len(node))
        elif node_kind is Kind.MAPPING or (node_kind is Kind.OBJECT and is_root):
            contents = opener(node) if (opener := opener_of(cls)) else node
            key.append((cls, tuple(contents), tuple(vars(node)) if UserDict in cls.__mro__ else ()))
            nodes += contents.values()
        elif node_kind in (Kind.SEQUENCE, Kind.NAMEDTUPLE):
            key.append((cls, len(node)))
            nodes += node
        else:
            return None
        if len(nodes) > _MOST_NODES:
            return None
    return Structure(tuple(key), nodes, sizes)


def _find_plain_kind(cls: type) -> Kind | None:
    """None for the classes whose contents a layout reads, but the walk does not."""
    is_closed_mapping = issubclass(cls, Mapping) and kind_of(cls) is not Kind.MAPPING
    is_ragged = issubclass(cls, PackedSequence) or getattr(cls, "_fields", None) == PaddedData.FIELDS
    return None if is_closed_mapping or is_ragged or issubclass(cls, np.ndarray) else kind_of(cls)


_plain_kind: Callable[[type], Kind | None] = lru_cache(maxsize=1024)(_find_plain_kind)


@dataclass(frozen=True)
class _Places:
    """Where the fields that ``PaddedReader`` measures lie among a structure's nodes."""

    sequences: dict[int, Path]
    masks: list[int]
    vectors: list[int]
    texts: list[int]


_places: dict[Hashable, _Places | None] = {}


def remembered_signature(batch: Any, *, size: int | None = None, has_input: bool = True) -> Signature | None:
    """What ``PaddedReader`` gives with these arguments, or None where it has to be asked."""
    if (structure := structure_of(batch)) is None:
        return None
    key, nodes, sizes = structure
    if len(sizes) != 1 or not (rows := sizes.pop()) or size not in (None, rows):
        return None
    if key not in _places:
        if len(_places) >= MOST_STRUCTURES:
            _places.clear()
        _places[key] = _find_places(nodes)
    if (places := _places.get(key)) is None:
        return None

    sequences = [Field(path, nodes[place], nodes[place]) for place, path in places.sequences.items()]
    source = main_input(sequences) if sequences and has_input else None
    frames, widths, node_at = 1, [], nodes.__getitem__
    for field in sequences:
        if field is source or field.is_integer:
            is_matrix = len(field.shape) == 2
            axis = 1 if is_matrix else time_axis(field, map(node_at, places.masks), map(node_at, places.vectors))
            if axis is None:
                return None
            if field is source:
                frames = field.shape[axis]
            else:
                widths.append(field.shape[axis])
    if not widths:
        for place in places.texts:
            widths += map(len, filter(None, nodes[place]))
    return Signature(rows, frames, max(widths, default=0), unit="frames" if source is None else unit_of(source))


def _find_places(nodes: list[Any]) -> _Places | None:
    paths: list[Path] = [()]
    for path, node in zip(paths, nodes, strict=True):
        if not path or kind_of(type(node)) is not Kind.SEQUENCE:
            paths += [(*path, key) for key, _ in children(node)]
        elif int in map(type, node) and (name_of(path).is_length or not name_of(path).words):
            return None  # Its values decide whether it holds lengths.
    if not any(isinstance(node, torch.Tensor) and node.ndim for node in nodes):
        return None
    reader = PaddedReader(nodes[0])
    place_of = {path: place for place, path in enumerate(paths)}
    return _Places(
        {place_of[field.path]: field.path for field in reader.sequences},
        [place_of[field.path] for field in reader.masks],
        [place_of[field.path] for field in reader.vectors],
        [place_of[path] for path in reader.texts],
    )
