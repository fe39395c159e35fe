"""Batches whose fields differ in their rows: an example may own any number of supervisions, audios or loaders' rows.

Each reader sorts the fields into groups with the same rows, and has another reader take the examples' rows of each.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from torch import Tensor

from memguard.batches.fields import name_of
from memguard.batches.layout import Reader, unknown_layout
from memguard.batches.packed import PackedReader, is_offsets
from memguard.batches.padded import PaddedReader
from memguard.batches.padding import Ints, Span
from memguard.batches.ragged import is_cut_set, sent_to, take_items, take_rows
from memguard.batches.signature import Example, Extent, Signature
from memguard.batches.tensors import Kind, children, copy_batch, kind, rebuild

_INTERVALS = {"frames": ("start_frame", "num_frames"), "samples": ("start_sample", "num_samples")}
_POSITIONS = frozenset({"sequence_idx", *_INTERVALS["frames"], *_INTERVALS["samples"]})
# Word boundaries are lists of integers, which would pass for token ids.
_ALIGNMENTS = frozenset({"word", "word_start", "word_end"})
_BY_CONVERSATION = frozenset({"input_ids", "loss_mask", "text_cu_seqlens", "conversations"})
_ABOUT_AUDIO = frozenset({"audio", "spk"})


class K2Reader(Reader):
    """The dict of Lhotse's ``K2SpeechRecognitionDataset``: a row of ``inputs`` holds any number of supervisions."""

    @staticmethod
    def matches(batch: Mapping[Any, Any]) -> bool:
        if not isinstance(supervisions := batch.get("supervisions"), Mapping):
            return False
        keys = "sequence_idx", *_INTERVALS["frames" if "num_frames" in supervisions else "samples"]
        tensors = batch.get("inputs"), *map(supervisions.get, keys)
        return all(isinstance(tensor, Tensor) for tensor in tensors) and batch["inputs"].ndim > 1

    def __init__(self, batch: Mapping[str, Any]) -> None:
        self._batch, self._supervisions, shape = batch, batch["supervisions"], batch["inputs"].shape
        self._unit = "frames" if "num_frames" in self._supervisions else "samples"
        # Channels, if any, come before time, and features after it.
        self._time_axis = len(shape) - 1 if self._unit == "samples" else max(len(shape) - 2, 1)
        self._size, self._width = shape[0], shape[self._time_axis]

    def signature(self) -> Signature:
        if len(self._supervisions["sequence_idx"]) == self._size:
            annotations = _annotations(self._batch, self._size)
            tokens, self.is_measured_by_sizes = annotations.padded_tokens(), annotations.is_measured_by_sizes
        else:
            tokens = max(example.tokens for example in self.examples())
        return Signature(self._size, self._width, tokens, unit=self._unit)

    def examples(self) -> list[Example]:
        owners, size, (by_row, by_supervision) = self._owners, self._size, self._groups
        rows = _annotations(by_row, size)
        tokens, ids = rows.tokens(), rows.ids()
        if by_supervision and len(owners):
            supervisions = _annotations(by_supervision, len(owners))
            if not any(tokens):
                tokens = np.bincount(owners, supervisions.tokens(), size).astype(int).tolist()
            for row, name in zip(owners, supervisions.ids(), strict=True):
                ids[row] = ids[row] or name
        segments = np.bincount(owners, minlength=size).tolist()
        return [Example(*row) for row in zip(self._ends.tolist(), tokens, ids, segments, strict=True)]

    def take(self, rows: Sequence[int], *, trims: bool = True) -> Any:
        batch, supervisions, (row_reader, supervision_reader) = self._batch, self._supervisions, self._readers
        kept = [np.flatnonzero(self._owners == row).tolist() for row in rows]
        chosen = [index for indices in kept for index in indices]
        microbatch = row_reader.take(rows, trims=trims) | supervision_reader.take(chosen, trims=trims)
        taken = microbatch["supervisions"]
        taken.update({key: take_rows(supervisions[key], chosen) for key in _POSITIONS & supervisions.keys()})
        new_owners, old = [row for row, indices in enumerate(kept) for _ in indices], supervisions["sequence_idx"]
        taken["sequence_idx"] = sent_to(old.device, new_owners, old.dtype)
        microbatch["supervisions"] = rebuild(supervisions, {key: taken[key] for key in supervisions})
        return rebuild(batch, {key: microbatch[key] for key in batch})

    @cached_property
    def _owners(self) -> Ints:
        """The row of each supervision."""
        owners = np.array(self._supervisions["sequence_idx"].tolist(), dtype=np.int64)
        if ((owners < 0) | (owners >= self._size)).any():
            raise unknown_layout(self._batch, "its sequence_idx names rows that its inputs do not have")
        return owners

    @cached_property
    def _ends(self) -> Ints:
        """Where each row's last supervision ends. A row without one has no known end, and stays whole."""
        starts, lengths = (np.array(self._supervisions[key].tolist(), dtype=np.int64) for key in _INTERVALS[self._unit])
        ends = np.zeros(self._size, dtype=np.int64)
        np.maximum.at(ends, self._owners, starts + lengths)
        return np.where((ends == 0) | (ends > self._width), self._width, ends)

    @cached_property
    def _groups(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The fields with an item for each row, and those with one for each supervision, if that is another thing."""
        by_row, count = {**self._batch, "supervisions": _without(self._supervisions, _POSITIONS)}, len(self._owners)
        if np.array_equal(self._owners, np.arange(self._size)):
            return by_row, {}
        keys = [key for key, value in by_row.items() if key == "supervisions" or _count(value) == count != self._size]
        return by_row, {key: by_row.pop(key) for key in keys}

    @cached_property
    def _readers(self) -> tuple[PaddedReader, PaddedReader]:
        (by_row, by_supervision), span = self._groups, Span.from_start(self._time_axis, self._ends)
        rows = PaddedReader(by_row, size=self._size, known={("inputs",): span})
        return rows, PaddedReader(by_supervision, size=len(self._owners), has_input=False)


class ConversationReader(Reader):
    """The dict of NeMo's SALM: ``input_ids`` has a row for each conversation, and ``audios`` one for each audio.

    A conversation's ``frames`` are the samples of all its audios.
    """

    @staticmethod
    def matches(batch: Mapping[Any, Any]) -> bool:
        tensors = {key for key, value in batch.items() if isinstance(value, Tensor)}
        if not (tensors & {"audios", "packed_audio_samples"} and tensors >= {"audio_lens", "input_ids", "loss_mask"}):
            return False
        is_packed = is_offsets("text_cu_seqlens", batch.get("text_cu_seqlens"))
        return bool(batch["audio_lens"].ndim == 1 and (is_packed or batch["input_ids"].ndim == 2))

    def __init__(self, batch: Mapping[str, Any]) -> None:
        self._batch, self._audio_lengths = batch, [int(length) for length in batch["audio_lens"].tolist()]
        self._is_packed = batch.get("text_cu_seqlens") is not None
        self._size = len(batch["text_cu_seqlens"]) - 1 if self._is_packed else len(batch["input_ids"])
        if self._size < 1:
            raise unknown_layout(batch, "it is empty")
        conversations: Any = batch.get("conversations")
        is_listed = isinstance(conversations, list | tuple) or is_cut_set(conversations)
        self._conversations = list(conversations) if is_listed and len(conversations) == self._size else []
        #: Each conversation's rows of the audio.
        self._audios = [range(*bounds) for bounds in pairwise([0, *accumulate(self._count_audios())])]

    def signature(self) -> Signature:
        widths = self._text_lengths if self._is_packed else [self._batch["input_ids"].shape[1]] * self._size
        extents = self._extents(widths)
        frames = max(sum(extent.inputs) for extent in extents)
        return Signature(self._size, frames, max(widths), unit="samples").with_extents(extents)

    def examples(self) -> list[Example]:
        names = [getattr(conversation, "id", None) for conversation in self._conversations] or self._text.ids()
        rows = zip(self._extents(self._text_lengths), self._text.tokens(), names, strict=True)
        return [Example(sum(extent.inputs), tokens, name, extents=(extent,)) for extent, tokens, name in rows]

    def take(self, rows: Sequence[int], *, trims: bool = True) -> Any:
        taken = self._text.take(rows, trims=trims)
        if self._conversations:
            taken["conversations"] = take_items(self._batch["conversations"], rows)
        if audios := [audio for row in rows for audio in self._audios[row]]:
            taken |= self._audio.take(audios, trims=trims)
        else:
            taken |= {key: _without_rows(key, value) for key, value in self._by_audio.items()}
        return rebuild(self._batch, {key: taken[key] for key in self._batch})

    def _count_audios(self) -> list[int]:
        total = len(self._audio_lengths)
        counts = [len(each.list_cuts()) if hasattr(each, "list_cuts") else 0 for each in self._conversations]
        if counts and sum(counts) == total:
            return counts
        if total == 0:
            return [0] * self._size
        if total == self._size and not any(counts) and not self._has_uneven_placeholders():
            return [1] * self._size
        raise unknown_layout(
            self._batch,
            f"it has {total} audios for {self._size} rows of text, and no 'conversations' that say whose each is",
        )

    def _has_uneven_placeholders(self) -> bool:
        """The token that stands for an audio is added to the vocabulary, and so has the highest id."""
        ids = self._batch["input_ids"].cpu()
        rows = ids.flatten().split(self._text_lengths) if self._is_packed else ids
        marks = [int((row == highest).sum()) for highest in [ids.max()] for row in rows] if ids.numel() else []
        return sum(marks) == self._size and set(marks) != {1}

    def _extents(self, text_lengths: list[int]) -> list[Extent]:
        """The language model's sequence has each audio's frames in it, which only the conversation has counted."""
        totals: list[Any] = text_lengths
        # NeMo refuses to count a conversation's length without `token_equivalent_duration`.
        if None not in [getattr(each, "token_equivalent_duration", 1) for each in self._conversations]:
            totals = [getattr(each, "total_length", None) for each in self._conversations] or totals
        packs = self._batch.get("audio_cu_seqlens") is not None, self._is_packed
        return [
            Extent(tuple(self._audio_lengths[audios.start : audios.stop]), total or length, *packs)
            for audios, total, length in zip(self._audios, totals, text_lengths, strict=True)
        ]

    @cached_property
    def _text_lengths(self) -> list[int]:
        """Padding is on the left, and the batch does not say which id it is."""
        if self._is_packed:
            return self._batch["text_cu_seqlens"].diff().tolist()  # type: ignore[no-any-return]
        ids, width = self._batch["input_ids"].cpu().numpy(), int(self._batch["input_ids"].shape[1])
        own = [np.asarray(getattr(conversation, "input_ids", ())) for conversation in self._conversations]
        ends_rows = (len(each) and np.array_equal(row[-len(each) :], each) for row, each in zip(ids, own, strict=True))
        if own and all(ends_rows) and max(map(len, own)) == width:
            return list(map(len, own))
        return [width] * self._size

    @cached_property
    def _text(self) -> PackedReader:
        fields = _without(self._batch, self._by_audio)
        if self._conversations:
            del fields["conversations"]
        if self._is_packed:
            return PackedReader(fields, size=self._size, has_input=False)
        lengths, width = np.array(self._text_lengths), self._batch["input_ids"].shape[1]
        span = Span(1, width - lengths, np.full_like(lengths, width), lengths)
        return PackedReader(fields, size=self._size, known={("input_ids",): span}, has_input=False)

    @cached_property
    def _audio(self) -> PackedReader:
        return PackedReader(self._by_audio, size=len(self._audio_lengths))

    @cached_property
    def _by_audio(self) -> dict[str, Any]:
        return {key: value for key, value in self._batch.items() if self._goes_with_audio(key, value)}

    def _goes_with_audio(self, key: str, value: Any) -> bool:
        if key in _BY_CONVERSATION or _count(value) is None:
            return False
        if name_of((key,)).words & _ABOUT_AUDIO:
            return True
        if len(value) != len(self._audio_lengths) or all(len(audios) == 1 for audios in self._audios):
            return False
        if len(value) != self._size:
            return True
        if getattr(value, "shape", None) == self._batch["input_ids"].shape:
            return False
        raise unknown_layout(self._batch, f"{key!r} could have an item for each audio, or for each conversation")


class CombinedReader(Reader):
    """A batch from each of several loaders, as Lightning's ``CombinedLoader`` gives them. They may differ in size.

    Row i holds row i of each batch that has one. A batch of which no row is taken is None, as at a loader's end.
    """

    @staticmethod
    def matches(batch: Any) -> bool:
        """Only the loop knows that parts are independent of each other, unless each is plainly a whole batch."""
        parts = _parts(batch).values() if kind(batch) in (Kind.MAPPING, Kind.SEQUENCE) else ()
        return bool(parts) and all(
            isinstance(part, Mapping) and (K2Reader.matches(part) or ConversationReader.matches(part)) for part in parts
        )

    def __init__(self, batch: Any, measure: Callable[[Any], Signature], read: Callable[[Any], Reader]) -> None:
        self._batch, self._parts, self._measure, self._read = batch, _parts(batch), measure, read
        if not self._parts:
            raise unknown_layout(batch, "it is empty")

    @property
    def can_keep_padding(self) -> bool:  # type: ignore[override]
        return all(reader.can_keep_padding for reader in self._readers.values())

    def signature(self) -> Signature:
        signatures = list(map(self._measure, self._parts.values()))
        sizes = map(max, zip(*((each.batch_size, each.frames, each.tokens) for each in signatures), strict=True))
        unit = max(signatures, key=lambda signature: signature.frames).unit
        terms = [sum(column) for column in zip(*(signature.terms for signature in signatures), strict=True)]
        return Signature(*sizes, unit=unit).with_terms(terms)

    def examples(self) -> list[Example]:
        size = max(map(len, self._examples.values()))
        return [
            _joined({key: rows[row] for key, rows in self._examples.items() if row < len(rows)}) for row in range(size)
        ]

    def take(self, rows: Sequence[int], *, trims: bool = True) -> Any:
        taken = dict.fromkeys(key for key, _ in children(self._batch))
        for key, reader in self._readers.items():
            if own := [row for row in rows if row < len(self._examples[key])]:
                taken[key] = reader.take(own, trims=trims)
        return rebuild(self._batch, taken)

    @cached_property
    def _readers(self) -> dict[Any, Reader]:
        return {key: self._read(part) for key, part in self._parts.items()}

    @cached_property
    def _examples(self) -> dict[Any, list[Example]]:
        return {key: reader.examples() for key, reader in self._readers.items()}


def _annotations(fields: Mapping[str, Any], size: int) -> PaddedReader:
    """What a K2 batch says about its inputs, without what could be mistaken for tokens."""
    rest = _without(fields, {"inputs"})
    if "supervisions" in rest:
        rest["supervisions"] = _without(rest["supervisions"], _POSITIONS | _ALIGNMENTS)
    return PaddedReader(rest, size=size, has_input=False)


def _without(fields: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in keys}


def _count(value: Any) -> int | None:
    return len(value) if isinstance(value, list | tuple) or getattr(value, "shape", None) else None


def _without_rows(key: str, value: Any) -> Any:
    if is_offsets(key, value):
        return value.new_zeros(1)
    return value.new_empty(0) if isinstance(value, Tensor) else copy_batch(value[:0])


def _parts(batch: Any) -> dict[Any, Any]:
    return {key: part for key, part in children(batch) if part is not None}


def _joined(examples: dict[Any, Example]) -> Example:
    each = examples.values()
    extents = tuple(
        extent._replace(source=(key, extent.source))
        for key, example in examples.items()
        for extent in example.extents or [Extent((example.frames,), example.tokens)]
    )
    name = "+".join(example.id for example in each if example.id is not None) or None
    frames, tokens = max(example.frames for example in each), sum(example.tokens for example in each)
    return Example(frames, tokens, name, sum(example.segments for example in each), extents=extents)
