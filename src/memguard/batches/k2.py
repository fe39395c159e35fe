"""The dict of Lhotse's ``K2SpeechRecognitionDataset``: a row of ``inputs`` holds any number of supervisions."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from memguard.batches.layout import Reader, ReadingLayout, unknown_layout
from memguard.batches.lengths import Span
from memguard.batches.padded import PaddedReader
from memguard.batches.ragged import sent_to, take_rows
from memguard.batches.signature import Example, Signature
from memguard.batches.structure import remembered_signature
from memguard.batches.tensors import rebuild

_INTERVALS = {"frames": ("start_frame", "num_frames"), "samples": ("start_sample", "num_samples")}
_POSITIONS = frozenset({"sequence_idx", *_INTERVALS["frames"], *_INTERVALS["samples"]})
# Word boundaries are lists of integers, which would pass for token ids.
_ALIGNMENTS = frozenset({"word", "word_start", "word_end"})
_STANDARD = _POSITIONS | _ALIGNMENTS | {"text", "cut"}


class K2Layout(ReadingLayout):
    def matches(self, batch: Any) -> bool:
        if not isinstance(batch, Mapping) or not isinstance(supervisions := batch.get("supervisions"), Mapping):
            return False
        keys = ("sequence_idx", *_INTERVALS[_unit(supervisions)])
        inputs = batch.get("inputs")
        return (
            isinstance(inputs, Tensor)
            and inputs.ndim > 1
            and all(isinstance(supervisions.get(k), Tensor) for k in keys)
        )

    def signature(self, batch: Any) -> Signature:
        shape, supervisions = batch["inputs"].shape, batch["supervisions"]
        if supervisions["sequence_idx"].shape[0] != shape[0]:
            tokens = max(example.tokens for example in self.examples(batch))
        elif len(batch) == 2 and supervisions.keys() <= _STANDARD:
            tokens = max(map(len, filter(None, supervisions.get("text", ()))), default=0)
        else:
            remembered = remembered_signature(_without_inputs(batch), size=shape[0], has_input=False)
            tokens = remembered.tokens if remembered else _annotations(batch, shape[0]).padded_tokens()
        return Signature(shape[0], shape[_time_axis(batch)], tokens, unit=_unit(supervisions))

    def reader(self, batch: Any) -> Reader:
        return _K2Reader(batch)


class _K2Reader:
    can_keep_padding = True

    def __init__(self, batch: Any) -> None:
        self._batch, self._size, self._owners = batch, len(batch["inputs"]), _owners(batch)
        self._ends = _ends(batch, self._owners)
        self._by_row, self._by_supervision = _separate(batch, self._owners)

    def examples(self) -> list[Example]:
        owners, size = self._owners, self._size
        rows = _annotations(self._by_row, size)
        tokens, ids = rows.tokens(), rows.ids()
        if self._by_supervision and len(owners):
            supervisions = _annotations(self._by_supervision, len(owners))
            if not any(tokens):
                tokens = np.bincount(owners, supervisions.tokens(), size).astype(int).tolist()
            for row, name in zip(owners, supervisions.ids(), strict=True):
                ids[row] = ids[row] or name
        segments = np.bincount(owners, minlength=size).tolist()
        return [Example(*row) for row in zip(self._ends.tolist(), tokens, ids, segments, strict=True)]

    def take(self, rows: Sequence[int], *, trims_start: bool = True, trims: bool = True) -> Any:
        """The inputs are padded on the right, so ``trims_start`` has no bearing."""
        batch, supervisions = self._batch, self._batch["supervisions"]
        kept = [np.flatnonzero(self._owners == row).tolist() for row in rows]
        chosen = [index for indices in kept for index in indices]
        microbatch = self._row_reader.take(rows, trims=trims)
        if self._by_supervision:
            microbatch.update(self._supervision_reader.take(chosen, trims=trims))

        taken = microbatch["supervisions"]
        taken.update({key: take_rows(supervisions[key], chosen) for key in _POSITIONS & supervisions.keys()})
        new_owners, old = [row for row, indices in enumerate(kept) for _ in indices], supervisions["sequence_idx"]
        taken["sequence_idx"] = sent_to(old.device, new_owners, old.dtype)
        microbatch["supervisions"] = rebuild(supervisions, {key: taken[key] for key in supervisions})
        return rebuild(batch, {key: microbatch[key] for key in batch})

    @cached_property
    def _row_reader(self) -> PaddedReader:
        known = {("inputs",): Span.from_start(_time_axis(self._batch), self._ends)}
        return PaddedReader(self._by_row, size=self._size, known=known)

    @cached_property
    def _supervision_reader(self) -> PaddedReader:
        return PaddedReader(self._by_supervision, size=len(self._owners), has_input=False)


def _unit(supervisions: Mapping[str, Any]) -> str:
    return "frames" if "num_frames" in supervisions else "samples"


def _time_axis(batch: Any) -> int:
    """Channels, if any, come before time, and features after it."""
    last = int(batch["inputs"].ndim) - 1
    return last if _unit(batch["supervisions"]) == "samples" else max(last - 1, 1)


def _owners(batch: Any) -> np.ndarray:
    owners = np.array(batch["supervisions"]["sequence_idx"].tolist(), dtype=np.int64)
    if ((owners < 0) | (owners >= len(batch["inputs"]))).any():
        raise unknown_layout(batch, "its sequence_idx names rows that its inputs do not have")
    return owners


def _ends(batch: Any, owners: np.ndarray) -> np.ndarray:
    """Where each row's last supervision ends. A row without one has no known end, and stays whole."""
    supervisions, shape = batch["supervisions"], batch["inputs"].shape
    starts, lengths = (np.array(supervisions[key].tolist(), dtype=np.int64) for key in _INTERVALS[_unit(supervisions)])
    ends, width = np.zeros(shape[0], dtype=np.int64), shape[_time_axis(batch)]
    np.maximum.at(ends, owners, starts + lengths)
    return np.where((ends == 0) | (ends > width), width, ends)


def _separate(batch: Any, owners: np.ndarray) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields with an item for each row, and those with one for each supervision, if that is another thing."""
    size = len(batch["inputs"])
    by_row = dict(batch)
    by_row["supervisions"] = {key: value for key, value in batch["supervisions"].items() if key not in _POSITIONS}
    if np.array_equal(owners, np.arange(size)):
        return by_row, {}
    keys = [
        key
        for key, value in by_row.items()
        if key == "supervisions" or (len(owners) != size and _count(value) == len(owners))
    ]
    return by_row, {key: by_row.pop(key) for key in keys}


def _count(value: Any) -> int | None:
    return len(value) if isinstance(value, list | tuple) or getattr(value, "shape", None) else None


def _annotations(fields: Mapping[str, Any], size: int) -> PaddedReader:
    return PaddedReader(_without_inputs(fields), size=size, has_input=False)


def _without_inputs(fields: Mapping[str, Any]) -> dict[str, Any]:
    """What a batch says about its inputs, without what could be mistaken for tokens."""
    rest = {key: value for key, value in fields.items() if key != "inputs"}
    if "supervisions" in rest:
        hidden = _POSITIONS | _ALIGNMENTS
        rest["supervisions"] = {key: value for key, value in rest["supervisions"].items() if key not in hidden}
    return rest
