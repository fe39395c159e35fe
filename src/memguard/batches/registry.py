"""Finding a batch's reader, and the functions that work on a batch of any known layout.

The signature is wanted on every step, so a reader is asked only about a batch of a new structure. That is all of it
but its values and exact sizes: containers, keys, dtypes, numbers of axes, and how its sizes compare. These rules hold:

1. A batch has a structure only if each of its tensors and lists has one entry for each row.
2. A reader that ``is_measured_by_sizes`` chooses its frames and tokens among those sizes, by the structure alone.
   What is remembered is the ranks of the two that it chose, so the result is the reader's, whatever came before.
3. No value is read from a device, which would wait for it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from memguard.batches.fields import MOST_CHANNELS, SHORTEST_WAVEFORM, USUAL_FEATURE_SIZES
from memguard.batches.grouped import CombinedReader, ConversationReader, K2Reader
from memguard.batches.layout import Layout, Reader, UsersReader
from memguard.batches.packed import FlattenedReader, PackedReader
from memguard.batches.padded import PaddedReader
from memguard.batches.signature import Example, Signature
from memguard.batches.tensors import Kind, kind_of, once_a_class, opener_of
from memguard.errors import MemGuardError, UnknownLayoutError

_L = TypeVar("_L", bound=Layout | type[Layout])

_MOST_NODES, _MOST_STRUCTURES = 128, 1024
#: The numbers that readers compare sizes with, or give in place of one.
_THRESHOLDS = (0, 1, MOST_CHANNELS, SHORTEST_WAVEFORM)

#: The user's, the latest first.
_layouts: list[Layout] = []
#: For each structure: the ranks of its frames and tokens among its sizes, and its unit.
_remembered: dict[Hashable, tuple[int, int, str]] = {}


def register_layout(layout: _L) -> _L:
    """Try ``layout`` before all earlier ones. Takes an instance or a class, and works as a class decorator."""
    instance: object = layout() if isinstance(layout, type) and issubclass(layout, Layout) else layout
    if not isinstance(instance, Layout):
        raise TypeError(f"register_layout got {layout!r}. Give a subclass of memguard.Layout, or an instance of one.")
    _layouts.insert(0, instance)
    return layout


def reader_of(batch: Any, *, is_combined: bool = False) -> Reader:
    """For taking many micro-batches from ``batch``, which must not be edited meanwhile.

    ``is_combined`` is for a loop that knows that each item of ``batch`` comes from a loader of its own.
    """
    for layout in _layouts:
        if layout.matches(batch):
            return UsersReader(layout, batch)
    for reader in (K2Reader, ConversationReader, FlattenedReader, PackedReader):
        if isinstance(batch, Mapping) and reader.matches(batch):
            return reader(batch)
    if is_combined or CombinedReader.matches(batch):
        return CombinedReader(batch, signature_of, reader_of)
    return PaddedReader(batch)


def signature_of(batch: Any) -> Signature:
    """The padded sizes of ``batch``."""
    for layout in _layouts:
        if layout.matches(batch):
            return layout.signature(batch)
    if (found := _structure_of(batch)) is None:
        return reader_of(batch).signature()
    structure, rows, sizes = found
    if (remembered := _remembered.get(structure)) is not None:
        frames, tokens, unit = remembered
        return Signature(rows, sizes[frames], sizes[tokens], unit=unit)
    signature = (reader := reader_of(batch)).signature()
    if reader.is_measured_by_sizes:
        if len(_remembered) >= _MOST_STRUCTURES:  # A batch's keys may be new at every step.
            _remembered.clear()
        _remembered[structure] = sizes.index(signature.frames), sizes.index(signature.tokens), signature.unit
    return signature


def _structure_of(batch: Any) -> tuple[Hashable, int, list[int]] | None:
    """With it come the number of rows, and the other sizes in rising order."""
    key: list[Any] = []
    nodes, rows, sizes = [batch], set[int](), [*_THRESHOLDS]
    # Where a tensor has three or more axes, time is told by the usual numbers of features and by the host's lengths.
    rival_sizes: list[int] = []
    vectors: list[tuple[int, Any]] = []
    for node in nodes:
        cls = type(node)
        node_kind, is_root = _walked_kind(cls), not key
        if node_kind is Kind.TENSOR and node.layout is torch.strided and not node.is_nested:
            shape, dtype = tuple(node.shape), node.dtype
            key.append((dtype, len(shape)))
            rows.update(shape[:1])
            sizes += shape[1:]
            if len(shape) > 2:
                rival_sizes += shape[1:]
            elif len(shape) == 1 and node.is_cpu and not (dtype.is_floating_point or dtype.is_complex):
                vectors.append((len(key), node))
        elif node_kind is Kind.SEQUENCE and not is_root:
            classes = frozenset(map(type, node))
            if set(map(_walked_kind, classes)) != {Kind.LEAF}:
                return None  # Its sizes decide whether its items are rows or fields.
            key.append((cls, classes))
            rows.add(len(node))
            if str in classes and classes <= {str, type(None)}:
                sizes.append(max(map(len, filter(None, node)), default=0))
            elif classes == {int} and min(node) >= 0:
                vectors.append((len(key), np.array(node)))
        elif node_kind in (Kind.SEQUENCE, Kind.NAMEDTUPLE):
            key.append((cls, len(node)))
            nodes += node
        elif node_kind in (Kind.MAPPING, Kind.OBJECT):
            contents = opener_of(cls)(node)
            key.append((cls, tuple(contents)))
            nodes += contents.values()
        elif node_kind is Kind.LEAF:
            key.append(cls)
        else:
            return None
        if len(nodes) > _MOST_NODES:
            return None
    if len(rows) != 1 or not (size := rows.pop()):
        return None
    rising = sorted(set(sizes))
    key += size == 1, size >= SHORTEST_WAVEFORM, *map(rising.index, sizes)
    key += map(USUAL_FEATURE_SIZES.__contains__, rival_sizes)
    for place, vector in vectors if rival_sizes else ():
        if (longest := max(vector.tolist())) in rival_sizes:
            key.append((place, rising.index(longest)))
    return tuple(key), size, rising


@once_a_class
def _walked_kind(cls: type) -> Kind | None:
    """None for the classes whose contents a reader looks at, but ``_structure_of`` does not."""
    is_closed_mapping = issubclass(cls, Mapping) and kind_of(cls) is not Kind.MAPPING
    is_odd = cls is not str and issubclass(cls, str | np.ndarray | PackedSequence)
    return None if is_closed_mapping or is_odd else kind_of(cls)


def examples_of(batch: Any) -> list[Example]:
    """The rows of ``batch`` without their padding. Unlike ``signature_of``, it reads values, on any device."""
    return reader_of(batch).examples()


def take(batch: Any, rows: Sequence[int]) -> Any:
    """A batch of ``rows`` in that order, trimmed to the longest, that shares no tensor memory with ``batch``."""
    size, chosen = signature_of(batch).batch_size, [int(row) for row in rows]
    if not chosen or not all(0 <= row < size for row in chosen):
        raise ValueError(f"rows={chosen} is not accepted. Give one or more of the rows 0 to {size - 1}.")
    return reader_of(batch).take(chosen)


def split_batch(batch: Any, pieces: int) -> list[Any]:
    """Split ``batch`` into ``pieces`` trimmed batches of near-equal size, or into single examples if it has fewer.

    Examples of similar length go together, the longest into the first micro-batch. Each keeps its rows in order.
    """
    if isinstance(pieces, bool) or not isinstance(pieces, Integral) or pieces < 1:
        raise ValueError(f"pieces={pieces!r} is not accepted. Give a whole number, 1 or more.")
    reader = reader_of(batch)
    examples = reader.examples()
    shortest_first = sorted(range(len(examples)), key=lambda row: (examples[row].frames, examples[row].tokens, -row))
    count = min(pieces, len(examples))
    if len({len(example.sources) for example in examples}) > 1:  # Dealt out, so that each gets its share of audio.
        fullest_first = sorted(shortest_first, key=lambda row: len(examples[row].sources))[::-1]
        return [reader.take(sorted(fullest_first[start::count])) for start in range(count)]
    # The first groups get the spare examples, so those go where rows are cheapest.
    return [reader.take(sorted(group.tolist())) for group in reversed(np.array_split(shortest_first, count))]


@dataclass(frozen=True)
class Measurer:
    """Measures a run's batches: by the user's ``signature_fn`` and ``split_fn`` if there are any, or by their layout.

    Its methods raise ``UnknownLayoutError`` if there is no telling.
    """

    signature_fn: Callable[[Any], Signature] | None = None
    split_fn: Callable[[Any, int], Sequence[Any]] | None = None
    is_combined: Callable[[Any], bool] = lambda _: False

    def reader(self, batch: Any) -> Reader:
        return reader_of(batch, is_combined=self.is_combined(batch))

    def signature(self, batch: Any) -> Signature:
        if self.signature_fn is None:
            return self.reader(batch).signature() if self.is_combined(batch) else signature_of(batch)
        signature = self.signature_fn(batch)
        if not isinstance(signature, Signature):
            raise TypeError(f"signature_fn returned a {type(signature).__name__}. It must return a memguard.Signature.")
        # Its sizes may be tensors or numpy's integers, which neither hash by value nor go into JSON.
        sizes = int(signature.batch_size), int(signature.frames), int(signature.tokens)
        return Signature(*sizes, unit=signature.unit)

    def examples(self, batch: Any, reader: Reader | None = None) -> list[Example]:
        """``reader`` is the batch's, if it has been made already."""
        if self.signature_fn is None:
            return (reader or self.reader(batch)).examples()
        if (signature := self.signature(batch)).batch_size == 1:
            return [Example(signature.frames, signature.tokens)]
        if self.split_fn is not None:
            parts = self.split(batch, signature.batch_size)
        elif len((reader := reader or self.reader(batch)).examples()) == signature.batch_size:
            parts = [reader.take([row]) for row in range(signature.batch_size)]
        else:
            raise UnknownLayoutError("signature_fn counts other examples than memguard does. Give split_fn= too.")
        return [example for part in parts for example in self.examples(part)]

    def split(self, batch: Any, count: int) -> list[Any]:
        """By ``split_fn``, whose answer is checked."""
        assert self.split_fn is not None
        batches, size = list(self.split_fn(batch, count)), self.signature(batch).batch_size
        sizes = [self.signature(child).batch_size for child in batches]
        if sum(sizes) != size or max(sizes) == size:
            raise MemGuardError(
                f"split_fn was asked for {count} micro-batches of a batch of {size}, and returned sizes of {sizes}. "
                "It must return two or more that together hold every example once."
            )
        return [child for child, child_size in zip(batches, sizes, strict=True) if child_size]
