"""The two batches of transformers that are more than padded tensors under well-known names."""

from collections import UserDict
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from memguard.batches.containers import rebuild
from memguard.batches.extents import Extent
from memguard.batches.layout import Layout
from memguard.batches.padded import PaddedLayout, PaddedReader
from memguard.batches.ragged import take_items
from memguard.batches.roles import IGNORED_LABEL
from memguard.batches.signature import Example, Signature

_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k")
_LONGEST = ("max_length_q", "max_length_k")


class EncodingLayout(PaddedLayout):
    """A fast tokenizer's ``BatchEncoding``, which keeps an ``Encoding`` for each row beside its tensors."""

    def matches(self, batch: Any) -> bool:
        return isinstance(batch, UserDict) and bool(vars(batch).get("_encodings"))

    def reader(self, batch: Any) -> PaddedReader:
        return _EncodingReader(batch)


class _EncodingReader(PaddedReader):
    def take(self, rows: Sequence[int], *, trims_start: bool = True) -> Any:
        microbatch = super().take(rows, trims_start=trims_start)
        # The public `encodings` has no setter.
        microbatch._encodings = take_items(self._fields.batch.encodings, rows)
        return microbatch


class FlattenedLayout(Layout):
    """``DataCollatorWithFlattening``: all examples end to end in a single row. Each counts as a row here."""

    def matches(self, batch: Any) -> bool:
        if not isinstance(batch, Mapping) or not isinstance(ids := batch.get("input_ids"), Tensor):
            return False
        if ids.ndim != 2 or ids.shape[0] != 1 or not ids.numel() or batch.get("attention_mask") is not None:
            return False
        marks = (getattr(batch.get(key), "shape", None) for key in ("position_ids", "seq_idx"))
        return isinstance(batch.get("cu_seq_lens_q"), Tensor) or ids.shape in marks

    def signature(self, batch: Any) -> Signature:
        lengths = _lengths(batch)
        longest = Signature(len(lengths), max(lengths), max(lengths) if "labels" in batch else 0, unit="tokens")
        return longest.with_extents(map(_extent, lengths))

    def examples(self, batch: Any) -> list[Example]:
        lengths = _lengths(batch)
        if "labels" not in batch:
            return [Example(length, extents=(_extent(length),)) for length in lengths]
        counted = (batch["labels"][0] != IGNORED_LABEL).cpu().split(lengths)
        return [Example(len(labels), int(labels[1:].sum()), extents=(_extent(len(labels)),)) for labels in counted]

    def take(self, batch: Any, rows: Sequence[int]) -> Any:
        every, shape = _lengths(batch), batch["input_ids"].shape
        lengths = [every[row] for row in rows]
        microbatch = {}
        for key, value in batch.items():
            if key in _BOUNDARIES:
                microbatch[key] = value.new_tensor([0, *accumulate(lengths)])
            elif key in _LONGEST:
                microbatch[key] = value.new_tensor(max(lengths)) if isinstance(value, Tensor) else max(lengths)
            elif key == "seq_idx":
                microbatch[key] = value.new_tensor([[row for row, length in enumerate(lengths) for _ in range(length)]])
            elif isinstance(value, Tensor) and value.shape[:2] == shape:
                parts = value.detach().split(every, dim=1)
                microbatch[key] = torch.cat([parts[row] for row in rows], dim=1).requires_grad_(value.requires_grad)
        rest = {key: value for key, value in batch.items() if key not in microbatch}
        microbatch.update(PaddedReader(rest, size=len(every), has_input=False).take(rows))
        return rebuild(batch, {key: microbatch[key] for key in batch})


def _extent(length: int) -> Extent:
    return Extent((length,), length, packs_inputs=True, packs_tokens=True)


def _lengths(batch: Any) -> list[int]:
    if isinstance(boundaries := batch.get("cu_seq_lens_q"), Tensor):
        return [end - start for start, end in pairwise(boundaries.tolist())]
    if isinstance(positions := batch.get("position_ids"), Tensor):
        restarts = positions[0].diff() <= 0
    else:
        restarts = batch["seq_idx"][0].diff() != 0
    starts = [place + 1 for place in restarts.nonzero().flatten().tolist()]
    return [end - start for start, end in pairwise([0, *starts, batch["input_ids"].shape[1]])]
