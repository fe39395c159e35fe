"""The two batches of transformers that are more than padded tensors under well-known names."""

from collections import UserDict
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from memguard.batches.fields import IGNORED_LABEL
from memguard.batches.layout import Reader, ReadingLayout, unknown_layout
from memguard.batches.padded import PaddedReader
from memguard.batches.ragged import Flat, take_items, take_rows
from memguard.batches.signature import Example, Extent, Signature
from memguard.batches.structure import PaddedLayout
from memguard.batches.tensors import rebuild

_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k")
_LONGEST = ("max_length_q", "max_length_k")
# TRL adds empty sequences up to a multiple of this many offsets, so that a compiled model sees few shapes.
_OFFSETS_MULTIPLE = 16


class EncodingLayout(PaddedLayout):
    """A ``BatchEncoding``. That of a fast tokenizer keeps an ``Encoding`` for each row beside its tensors."""

    def matches(self, batch: Any) -> bool:
        return isinstance(batch, UserDict) and "_encodings" in vars(batch)

    def reader(self, batch: Any) -> PaddedReader:
        return _EncodingReader(batch)


class _EncodingReader(PaddedReader):
    def take(self, rows: Sequence[int], *, trims_start: bool = True, trims: bool = True) -> Any:
        microbatch = super().take(rows, trims_start=trims_start, trims=trims)
        if encodings := self._fields.batch._encodings:
            microbatch._encodings = take_items(encodings, rows)  # The public `encodings` has no setter.
        return microbatch


class FlattenedLayout(ReadingLayout):
    """Sequences that lie end to end, from ``DataCollatorWithFlattening`` or TRL's ``padding_free`` and ``packing``.

    In a batch of a single row, each sequence is an example. In one of several rows, each row is, and stays whole.
    """

    @staticmethod
    def may_match(batch: Any) -> bool:
        """Whether a batch of this structure matches at some sizes."""
        if not isinstance(batch, Mapping) or not isinstance(ids := batch.get("input_ids"), Tensor):
            return False
        is_marked = any(batch.get(key) is not None for key in ("position_ids", "seq_idx", "cu_seq_lens_q"))
        return is_marked and ids.ndim == 2 and batch.get("attention_mask") is None

    def matches(self, batch: Any) -> bool:
        if not self.may_match(batch) or not (ids := batch["input_ids"]).numel():
            return False
        has_marks = ids.shape in [getattr(batch.get(key), "shape", None) for key in ("position_ids", "seq_idx")]
        has_offsets = isinstance(batch.get("cu_seq_lens_q"), Tensor)
        return (has_marks or has_offsets) if len(ids) == 1 else (has_marks and has_offsets)

    def signature(self, batch: Any) -> Signature:
        rows, width = batch["input_ids"].shape
        if rows > 1:
            return Signature(rows, width, width if "labels" in batch else 0, unit="tokens")
        lengths = list(filter(None, _lengths(batch)))
        longest = Signature(len(lengths), max(lengths), max(lengths) if "labels" in batch else 0, unit="tokens")
        return longest.with_extents(map(_extent, lengths))

    def reader(self, batch: Any) -> Reader:
        return _FlattenedReader(batch)


class _FlattenedReader:
    can_keep_padding = True

    def __init__(self, batch: Mapping[str, Any]) -> None:
        self._batch, self._shape = batch, batch["input_ids"].shape
        self._is_one_row, lengths = self._shape[0] == 1, _lengths(batch)
        self._pads_offsets = lengths[-1] == 0
        #: The lengths of the sequences in each example.
        self._sequences = [[length] for length in lengths if length] if self._is_one_row else _by_row(batch, lengths)
        self._widths = list(map(sum, self._sequences))

    def examples(self) -> list[Example]:
        tokens = [0] * len(self._widths)
        if "labels" in self._batch:
            counted = (self._batch["labels"].flatten() != IGNORED_LABEL).cpu().split(self._widths)
            tokens = [int(labels[1:].sum()) for labels in counted]
        return [
            Example(width, count, extents=(_extent(width),) if self._is_one_row else ())
            for width, count in zip(self._widths, tokens, strict=True)
        ]

    def take(self, rows: Sequence[int], *, trims_start: bool = True, trims: bool = True) -> Any:
        batch, lengths = self._batch, [length for row in rows for length in self._sequences[row]]
        offsets, height = [0, *accumulate(lengths)], 1 if self._is_one_row else len(rows)
        if self._pads_offsets:
            offsets += offsets[-1:] * (-len(offsets) % _OFFSETS_MULTIPLE)
        microbatch = {}
        for key, value in batch.items():
            if key in _BOUNDARIES:
                microbatch[key] = value.new_tensor(offsets)
            elif key in _LONGEST:
                microbatch[key] = value.new_tensor(max(lengths)) if isinstance(value, Tensor) else max(lengths)
            elif key == "seq_idx":
                numbers = [number for number, length in enumerate(lengths) for _ in range(length)]
                microbatch[key] = value.new_tensor(numbers).view(height, -1)
            elif isinstance(value, Tensor) and value.shape[:2] == self._shape:
                microbatch[key] = (
                    Flat(value, 1, self._widths).take(rows) if self._is_one_row else take_rows(value, rows)
                )
        rest = {key: value for key, value in batch.items() if key not in microbatch}
        others = PaddedReader(rest, size=len(self._widths), has_input=False)
        microbatch.update(others.take(rows, trims_start=trims_start, trims=trims))
        return rebuild(batch, {key: microbatch[key] for key in batch})


def _by_row(batch: Any, lengths: list[int]) -> list[list[int]]:
    size, width = batch["input_ids"].shape
    rows: list[list[int]] = [[] for _ in range(size)]
    for length, end in zip(lengths, accumulate(lengths), strict=True):
        if length:
            rows[(end - 1) // width].append(length)
    if any(sum(row) != width for row in rows):
        raise unknown_layout(batch, "its cu_seq_lens_q has a sequence that runs from one row into the next")
    return rows


def _extent(length: int) -> Extent:
    return Extent((length,), length, packs_inputs=True, packs_tokens=True)


def _lengths(batch: Any) -> list[int]:
    if isinstance(boundaries := batch.get("cu_seq_lens_q"), Tensor):
        lengths = [end - start for start, end in pairwise(boundaries.flatten().tolist())]
        if sum(lengths) != batch["input_ids"].numel() or min(lengths) < 0:
            raise unknown_layout(batch, "its cu_seq_lens_q does not rise from 0 to the number of its input_ids")
        return lengths
    if getattr(positions := batch.get("position_ids"), "shape", None) == batch["input_ids"].shape:
        restarts = positions[0].diff() <= 0
    else:
        restarts = batch["seq_idx"][0].diff() != 0
    starts = [place + 1 for place in restarts.nonzero().flatten().tolist()]
    return [end - start for start, end in pairwise([0, *starts, batch["input_ids"].shape[1]])]
