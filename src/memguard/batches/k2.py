"""The dict of Lhotse's ``K2SpeechRecognitionDataset``: a row of ``inputs`` holds any number of supervisions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from memguard.batches.containers import rebuild
from memguard.batches.layout import Layout, unknown_layout
from memguard.batches.ragged import take_rows
from memguard.batches.rulers import Span
from memguard.batches.signature import Example, Signature
from memguard.batches.table import Table

_INTERVALS = {"frames": ("start_frame", "num_frames"), "samples": ("start_sample", "num_samples")}
_POSITIONS = frozenset({"sequence_idx", *_INTERVALS["frames"], *_INTERVALS["samples"]})
# Word boundaries are lists of integers, which would pass for token ids.
_ALIGNMENTS = frozenset({"word", "word_start", "word_end"})
_STANDARD = _POSITIONS | _ALIGNMENTS | {"text", "cut"}


class K2Layout(Layout):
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
            tokens = _annotations(batch, shape[0]).padded_tokens()
        return Signature(shape[0], shape[_time_axis(batch)], tokens, unit=_unit(supervisions))

    def examples(self, batch: Any) -> list[Example]:
        owners, size = _owners(batch), len(batch["inputs"])
        by_row, by_supervision = _separate(batch, owners)
        rows = _annotations(by_row, size)
        tokens, ids = rows.tokens(), rows.ids()
        if by_supervision and len(owners):
            supervisions = _annotations(by_supervision, len(owners))
            if not any(tokens):
                tokens = np.bincount(owners, supervisions.tokens(), size).astype(int).tolist()
            for row, name in zip(owners, supervisions.ids(), strict=True):
                ids[row] = ids[row] or name
        segments = np.bincount(owners, minlength=size).tolist()
        return [Example(*row) for row in zip(_ends(batch, owners).tolist(), tokens, ids, segments, strict=True)]

    def take(self, batch: Any, rows: Sequence[int]) -> Any:
        owners, supervisions = _owners(batch), batch["supervisions"]
        kept = [np.flatnonzero(owners == row).tolist() for row in rows]
        chosen = [index for indices in kept for index in indices]
        by_row, by_supervision = _separate(batch, owners)
        known = {("inputs",): Span.from_start(_time_axis(batch), _ends(batch, owners))}
        piece = Table(by_row, size=len(batch["inputs"]), known=known).take(rows)
        if by_supervision:
            piece.update(Table(by_supervision, size=len(owners), has_input=False).take(chosen))

        taken = piece["supervisions"]
        taken.update({key: take_rows(supervisions[key], chosen) for key in _POSITIONS & supervisions.keys()})
        new_owners = [row for row, indices in enumerate(kept) for _ in indices]
        taken["sequence_idx"] = supervisions["sequence_idx"].new_tensor(new_owners)
        piece["supervisions"] = rebuild(supervisions, {key: taken[key] for key in supervisions})
        return rebuild(batch, {key: piece[key] for key in batch})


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


def _annotations(fields: Mapping[str, Any], size: int) -> Table:
    """What a batch says about its inputs, without what could be mistaken for tokens."""
    rest = {key: value for key, value in fields.items() if key != "inputs"}
    if "supervisions" in rest:
        hidden = _POSITIONS | _ALIGNMENTS
        rest["supervisions"] = {key: value for key, value in rest["supervisions"].items() if key not in hidden}
    return Table(rest, size=size, has_input=False)
