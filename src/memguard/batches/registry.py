"""Finding a batch's layout, and the functions that work on a batch of any known one."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from memguard.batches.combined import CombinedLayout
from memguard.batches.conversations import ConversationLayout
from memguard.batches.fairseq import FairseqLayout
from memguard.batches.huggingface import EncodingLayout, FlattenedLayout
from memguard.batches.k2 import K2Layout
from memguard.batches.layout import Layout, Reader, ReadingLayout
from memguard.batches.packed import PackedLayout
from memguard.batches.signature import Example, Signature
from memguard.batches.structure import MOST_STRUCTURES, PaddedLayout, structure_of
from memguard.errors import MemGuardError, UnknownLayoutError

_L = TypeVar("_L", bound=Layout | type[Layout])


def register_layout(layout: _L) -> _L:
    """Try ``layout`` before all earlier ones. Takes an instance or a class, and works as a class decorator."""
    instance: object = layout() if isinstance(layout, type) and issubclass(layout, Layout) else layout
    if not isinstance(instance, Layout):
        raise TypeError(f"register_layout got {layout!r}. Give a subclass of memguard.Layout, or an instance of one.")
    _layouts.insert(0, instance)
    return layout


def layout_of(batch: Any, *, is_combined: bool = False) -> Layout:
    """The first layout that matches. The last one matches any batch, and raises later if it cannot read it.

    ``is_combined`` is for a loop that knows that each item of ``batch`` comes from a loader of its own.
    """
    for layout in _layouts:
        if layout.matches(batch):
            return layout
    structure = structure_of(batch)
    built_in = _by_structure.get(structure.key) if structure else None
    if built_in is None:
        built_in = next(layout for layout in _BUILT_IN if layout.matches(batch))
        if structure and not FlattenedLayout.may_match(batch):
            if len(_by_structure) >= MOST_STRUCTURES:
                _by_structure.clear()
            _by_structure[structure.key] = built_in
    return _COMBINED if is_combined and built_in is _BUILT_IN[-1] else built_in


def reader_of(batch: Any, *, is_combined: bool = False) -> Reader:
    """For taking many micro-batches from ``batch``, which must not be edited meanwhile."""
    layout = layout_of(batch, is_combined=is_combined)
    return layout.reader(batch) if isinstance(layout, ReadingLayout) else _LayoutReader(layout, batch)


@dataclass(frozen=True)
class _LayoutReader:
    """The reader for a layout that has none of its own."""

    layout: Layout
    batch: Any
    can_keep_padding = False

    def examples(self) -> list[Example]:
        return self.layout.examples(self.batch)

    def take(self, rows: Sequence[int], *, trims_start: bool = True, trims: bool = True) -> Any:
        if not trims:
            raise ValueError(f"{type(self.layout).__name__}.take trims its rows, and cannot keep the batch's padding.")
        return self.layout.take(self.batch, list(rows))  # A tensor would take a tuple for one index an axis.


def signature_of(batch: Any) -> Signature:
    """The padded sizes of ``batch``."""
    return layout_of(batch).signature(batch)


def examples_of(batch: Any) -> list[Example]:
    """The rows of ``batch`` without their padding. Unlike ``signature_of``, it reads values, on any device."""
    return layout_of(batch).examples(batch)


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


_WHOLE_BATCHES = [K2Layout(), ConversationLayout()]
_COMBINED = CombinedLayout(signature_of, reader_of, lambda _: True)

#: The user's, the latest first.
_layouts: list[Layout] = []
_by_structure: dict[Hashable, Layout] = {}
#: Whether one of these matches follows from a batch's structure, except for ``FlattenedLayout``.
_BUILT_IN: list[Layout] = [
    *_WHOLE_BATCHES,
    FlattenedLayout(),
    PackedLayout(),
    EncodingLayout(),
    FairseqLayout(),
    CombinedLayout(signature_of, reader_of, lambda part: any(layout.matches(part) for layout in _WHOLE_BATCHES)),
    PaddedLayout(),
]


@dataclass(frozen=True)
class Measurer:
    """Its methods raise ``UnknownLayoutError`` if there is no telling."""

    signature_fn: Callable[[Any], Signature] | None = None
    split_fn: Callable[[Any, int], Sequence[Any]] | None = None
    is_combined: Callable[[Any], bool] = lambda _: False

    def reader(self, batch: Any) -> Reader:
        return reader_of(batch, is_combined=self.is_combined(batch))

    def signature(self, batch: Any) -> Signature:
        if self.signature_fn is None:
            return layout_of(batch, is_combined=self.is_combined(batch)).signature(batch)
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
