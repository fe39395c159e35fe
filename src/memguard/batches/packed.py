"""Padding-free batches: rows lie end to end, and a vector such as ``cu_seqlens`` says where each begins."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from memguard.batches.fields import IGNORED_LABEL, Field, Path, name_of
from memguard.batches.layout import ReadingLayout, unknown_layout
from memguard.batches.lengths import Span
from memguard.batches.padded import PaddedReader
from memguard.batches.ragged import Flat
from memguard.batches.signature import Example, Extent, Signature
from memguard.batches.tensors import rebuild

_ABOUT_OFFSETS = frozenset({"cu", "seq", "max", "packed"})


class PackedLayout(ReadingLayout):
    def matches(self, batch: Any) -> bool:
        return isinstance(batch, Mapping) and any(is_offsets(key, value) for key, value in batch.items())

    def signature(self, batch: Any) -> Signature:
        return PackedReader(batch).signature()

    def reader(self, batch: Any) -> "PackedReader":
        return PackedReader(batch)


def is_offsets(key: Any, value: Any) -> bool:
    is_vector = isinstance(value, Tensor) and value.ndim == 1 and not value.is_floating_point()
    return is_vector and name_of((key,)).words >= {"cu", "seq", "len"}


class PackedReader(PaddedReader):
    """A mapping whose fields have the same rows. Any of them may be padded rather than packed."""

    def __init__(
        self,
        batch: Mapping[Any, Any],
        *,
        size: int | None = None,
        known: Mapping[Path, Span] | None = None,
        has_input: bool = True,
    ) -> None:
        self._batch = batch
        self._row_lengths = {key: _lengths(batch, key) for key, value in batch.items() if is_offsets(key, value)}
        sizes = {*map(len, self._row_lengths.values()), size} - {None}
        if len(sizes) != 1 or not (size := sizes.pop()):
            raise unknown_layout(batch, "its offsets count different numbers of rows, or none")
        rest = {key: self._as_rows(key, value, size) for key, value in batch.items() if key not in self._row_lengths}
        super().__init__(rest, size=size, known=known, has_input=has_input)
        self._fields.batch = batch  # As messages should show it.

    def signature(self) -> Signature:
        return super().signature().with_extents(self.extents(is_padded=True))

    def examples(self) -> list[Example]:
        pairs = zip(super().examples(), self.extents(is_padded=False), strict=True)
        return [replace(example, extents=(extent,)) for example, extent in pairs]

    def extents(self, *, is_padded: bool) -> list[Extent]:
        """With ``is_padded``, a padded field gives its width for every row, and none of its values is read."""

        def lengths(field: Field) -> list[int]:
            return [self._width(field)] * self.size if is_padded and not _is_flat(field) else self._lengths(field)

        text = max(self._targets, key=self._width, default=self._input)
        inputs = [()] * self.size if self._input is None else [(length,) for length in lengths(self._input)]
        positions = [0] * self.size if text is None else lengths(text)
        packs = _is_flat(self._input), _is_flat(text)
        return [Extent(*row, *packs) for row in zip(inputs, positions, strict=True)]

    def tokens(self) -> list[int]:
        flat = [field for field in self._fields.arrays if _is_flat(field) and len(field.shape) == 2]
        if mask := next((field for field in flat if field.name.words >= {"loss", "mask"}), None):
            return [int(row.count_nonzero()) for row in mask.data.on_host()]
        if labels := next((field for field in flat if field.name.is_target and field.is_integer), None):
            return [int((row != IGNORED_LABEL).sum()) for row in labels.data.on_host()]
        return super().tokens()

    def take(self, rows: Sequence[int], *, trims_start: bool = True, trims: bool = True) -> Any:
        taken = super().take(rows, trims_start=trims_start, trims=trims)
        for key, value in self._batch.items():
            if key in self._row_lengths:
                taken[key] = value.new_tensor([0, *accumulate(self._row_lengths[key][row] for row in rows)])
            elif _is_longest(key, value) and (lengths := self._lengths_for(key, max, int(value))):
                longest = max(lengths[row] for row in rows)
                taken[key] = torch.full_like(value, longest) if isinstance(value, Tensor) else longest
        return rebuild(self._batch, {key: taken[key] for key in self._batch})

    def _as_rows(self, key: Any, value: Any, size: int) -> Any:
        if not isinstance(value, Tensor) or not value.ndim or name_of((key,)).is_length:
            return value
        for axis in (0, 1) if value.ndim > 1 and len(value) == 1 else (0,):
            if lengths := self._lengths_for(key, sum, value.shape[axis]):
                if value.shape[axis] == size and set(lengths) != {1}:
                    raise unknown_layout(self._batch, f"{key!r} could be packed, or have an item for each row")
                is_named = any(_subject(name) & _subject(key) for name in self._row_lengths)
                if value.shape[axis] != size or axis == 1 or value.ndim == 1 or is_named:
                    return Flat(value, axis, lengths)
        return value

    def _lengths_for(self, key: Any, measure: Any, number: int) -> list[int] | None:
        """The lengths whose ``measure`` is ``number``. Where several are, the name of ``key`` has to tell."""
        fitting = {name: lengths for name, lengths in self._row_lengths.items() if measure(lengths) == number}
        named = [lengths for name, lengths in fitting.items() if _subject(name) & _subject(key)]
        candidates = set(map(tuple, named or fitting.values()))
        if len(candidates) > 1:
            raise unknown_layout(self._batch, f"{key!r} could go with any of {', '.join(map(repr, fitting))}")
        return list(candidates.pop()) if candidates else None


def _lengths(batch: Mapping[Any, Any], key: Any) -> list[int]:
    offsets = batch[key].tolist()
    lengths = [end - start for start, end in pairwise(offsets)]
    if offsets[:1] != [0] or min(lengths, default=0) < 0:
        raise unknown_layout(batch, f"{key!r} does not rise from 0")
    return lengths


def _subject(key: Any) -> frozenset[str]:
    return name_of((key,)).stem - _ABOUT_OFFSETS


def _is_flat(field: Field | None) -> bool:
    return field is not None and isinstance(field.data, Flat)


def _is_longest(key: Any, value: Any) -> bool:
    is_number = isinstance(value, int) or (isinstance(value, Tensor) and value.ndim == 0)
    return is_number and name_of((key,)).words >= {"max", "len"}
