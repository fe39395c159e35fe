"""Padding-free batches: rows lie end to end, and a vector such as ``cu_seqlens`` says where each begins."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from memguard.batches.fields import IGNORED_LABEL, Field, name_of
from memguard.batches.layout import Reader, unknown_layout
from memguard.batches.padded import PaddedReader
from memguard.batches.ragged import Flat, number_like, take_rows
from memguard.batches.signature import Example, Extent, Signature
from memguard.batches.tensors import rebuild

_ABOUT_OFFSETS = frozenset({"cu", "seq", "max", "packed"})
# TRL adds empty sequences up to a multiple of this many offsets, so that a compiled model sees few shapes.
_OFFSETS_MULTIPLE = 16


def is_offsets(key: Any, value: Any) -> bool:
    is_vector = isinstance(value, Tensor) and value.ndim == 1 and not value.is_floating_point()
    return is_vector and name_of((key,)).words >= {"cu", "seq", "len"}


class PackedReader(PaddedReader):
    """A mapping with offsets, whose fields have the same rows. Any of them may be padded rather than packed."""

    is_measured_by_sizes = False

    @staticmethod
    def matches(batch: Mapping[Any, Any]) -> bool:
        return any(is_offsets(key, value) for key, value in batch.items())

    def __init__(self, batch: Mapping[Any, Any], *, size: int | None = None, **options: Any) -> None:
        self._batch = batch
        self._row_lengths = {key: _lengths(batch, key) for key, value in batch.items() if is_offsets(key, value)}
        sizes = {*map(len, self._row_lengths.values()), size} - {None}
        if len(sizes) != 1 or not (size := sizes.pop()):
            raise unknown_layout(batch, "its offsets count different numbers of rows, or none")
        rest = {key: self._as_rows(key, value, size) for key, value in batch.items() if key not in self._row_lengths}
        super().__init__(rest, size=size, **options)
        self._fields.batch = batch  # As messages should show it.

    def signature(self) -> Signature:
        return super().signature().with_extents(self._extents(is_padded=True))

    def examples(self) -> list[Example]:
        pairs = zip(super().examples(), self._extents(is_padded=False), strict=True)
        return [replace(example, extents=(extent,)) for example, extent in pairs]

    def _extents(self, *, is_padded: bool) -> list[Extent]:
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

    def take(self, rows: Sequence[int], *, trims: bool = True) -> Any:
        taken = super().take(rows, trims=trims)
        for key, value in self._batch.items():
            if key in self._row_lengths:
                taken[key] = value.new_tensor([0, *accumulate(self._row_lengths[key][row] for row in rows)])
            elif _is_longest(key, value) and (lengths := self._lengths_for(key, max, int(value))):
                taken[key] = number_like(value, max(lengths[row] for row in rows))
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


class FlattenedReader(Reader):
    """Tokens from transformers' ``DataCollatorWithFlattening``, or TRL's ``padding_free`` and ``packing``.

    In a batch of a single row, each sequence is an example. In one of several rows, each row is, and stays whole.
    """

    @staticmethod
    def matches(batch: Mapping[Any, Any]) -> bool:
        ids = batch.get("input_ids")
        if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.numel() or batch.get("attention_mask") is not None:
            return False
        has_marks = ids.shape in [getattr(batch.get(key), "shape", None) for key in ("position_ids", "seq_idx")]
        has_offsets = isinstance(batch.get("cu_seq_lens_q"), Tensor)
        return (has_marks or has_offsets) if len(ids) == 1 else (has_marks and has_offsets)

    def __init__(self, batch: Mapping[str, Any]) -> None:
        self._batch, self._shape = batch, batch["input_ids"].shape
        self._is_one_row = self._shape[0] == 1
        self._widths = list(filter(None, self._sequences)) if self._is_one_row else [self._shape[1]] * self._shape[0]
        #: Rows of one width have none, since their sizes tell as much.
        self._extents = list(map(_packed_extent, self._widths)) if self._is_one_row else []

    def signature(self) -> Signature:
        longest = max(self._widths)
        padded = Signature(len(self._widths), longest, longest if "labels" in self._batch else 0, unit="tokens")
        return padded.with_extents(self._extents) if self._extents else padded

    def examples(self) -> list[Example]:
        tokens = [0] * len(self._by_example)
        if "labels" in self._batch:
            counted = (self._batch["labels"].flatten() != IGNORED_LABEL).cpu().split(self._widths)
            tokens = [int(labels[1:].sum()) for labels in counted]
        sizes = zip(self._widths, tokens, strict=True)
        return [Example(*pair, extents=tuple(self._extents[row : row + 1])) for row, pair in enumerate(sizes)]

    def take(self, rows: Sequence[int], *, trims: bool = True) -> Any:
        batch, lengths = self._batch, [length for row in rows for length in self._by_example[row]]
        offsets, taken = [0, *accumulate(lengths)], {}
        if self._sequences[-1] == 0:
            offsets += offsets[-1:] * (-len(offsets) % _OFFSETS_MULTIPLE)
        for key, value in batch.items():
            if key in ("cu_seq_lens_q", "cu_seq_lens_k"):
                taken[key] = value.new_tensor(offsets)
            elif key in ("max_length_q", "max_length_k"):
                taken[key] = number_like(value, max(lengths))
            elif key == "seq_idx":
                numbers = [number for number, length in enumerate(lengths) for _ in range(length)]
                taken[key] = value.new_tensor(numbers).view(1 if self._is_one_row else len(rows), -1)
            elif isinstance(value, Tensor) and value.shape[:2] == self._shape:
                taken[key] = Flat(value, 1, self._widths).take(rows) if self._is_one_row else take_rows(value, rows)
        rest = {key: value for key, value in batch.items() if key not in taken}
        taken |= PaddedReader(rest, size=len(self._widths), has_input=False).take(rows, trims=trims)
        return rebuild(batch, {key: taken[key] for key in batch})

    @cached_property
    def _sequences(self) -> list[int]:
        """The length of each sequence, with the empty ones that pad the offsets."""
        batch = self._batch
        if isinstance(batch.get("cu_seq_lens_q"), Tensor):
            if sum(lengths := _lengths(batch, "cu_seq_lens_q")) != self._shape.numel():
                raise unknown_layout(batch, "its cu_seq_lens_q does not rise to the number of its input_ids")
            return lengths
        has_positions = getattr(batch.get("position_ids"), "shape", None) == self._shape
        restarts = batch["position_ids"][0].diff() <= 0 if has_positions else batch["seq_idx"][0].diff() != 0
        starts = [place + 1 for place in restarts.nonzero().flatten().tolist()]
        return [end - start for start, end in pairwise([0, *starts, self._shape[1]])]

    @cached_property
    def _by_example(self) -> list[list[int]]:
        """The lengths of the sequences in each example."""
        ends, lengths = list(accumulate(self._widths)), list(filter(None, self._sequences))
        examples: list[list[int]] = [[] for _ in ends]
        for length, end in zip(lengths, accumulate(lengths), strict=True):
            examples[bisect_left(ends, end)].append(length)
        if list(map(sum, examples)) != self._widths:
            raise unknown_layout(self._batch, "its cu_seq_lens_q has a sequence that runs from one row into the next")
        return examples


def _lengths(batch: Mapping[Any, Any], key: Any) -> list[int]:
    offsets = batch[key].flatten().tolist()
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


def _packed_extent(length: int) -> Extent:
    return Extent((length,), length, packs_inputs=True, packs_tokens=True)
