"""The batches of NeMo's SALM: ``input_ids`` has a row for each conversation, and ``audios`` one for each audio."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from torch import Tensor

from memguard.batches.fields import name_of
from memguard.batches.layout import Reader, ReadingLayout, unknown_layout
from memguard.batches.lengths import Span
from memguard.batches.packed import PackedReader, is_offsets
from memguard.batches.ragged import is_cut_set, take_items
from memguard.batches.signature import Example, Extent, Signature
from memguard.batches.tensors import copy_batch, rebuild

_AUDIOS = ("audios", "packed_audio_samples")
_BY_CONVERSATION = frozenset({"input_ids", "loss_mask", "text_cu_seqlens", "conversations"})
_ABOUT_AUDIO = frozenset({"audio", "spk"})


class ConversationLayout(ReadingLayout):
    """A conversation's ``frames`` are the samples of all its audios."""

    def matches(self, batch: Any) -> bool:
        if not isinstance(batch, Mapping) or not any(isinstance(batch.get(key), Tensor) for key in _AUDIOS):
            return False
        if not all(isinstance(batch.get(key), Tensor) for key in ("audio_lens", "input_ids", "loss_mask")):
            return False
        is_packed = is_offsets("text_cu_seqlens", batch.get("text_cu_seqlens"))
        return bool(batch["audio_lens"].ndim == 1 and (is_packed or batch["input_ids"].ndim == 2))

    def signature(self, batch: Any) -> Signature:
        return _ConversationReader(batch).signature()

    def reader(self, batch: Any) -> Reader:
        return _ConversationReader(batch)


class _ConversationReader:
    can_keep_padding = True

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

    def take(self, rows: Sequence[int], *, trims_start: bool = True, trims: bool = True) -> Any:
        taken = self._text.take(rows, trims_start=trims_start, trims=trims)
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
        totals = [getattr(conversation, "total_length", None) for conversation in self._counted] or text_lengths
        packs = self._batch.get("audio_cu_seqlens") is not None, self._is_packed
        return [
            Extent(tuple(self._audio_lengths[audios.start : audios.stop]), total or length, *packs)
            for audios, total, length in zip(self._audios, totals, text_lengths, strict=True)
        ]

    @property
    def _counted(self) -> list[Any]:
        """NeMo refuses to count a conversation's length without ``token_equivalent_duration``."""
        can_count = None not in [getattr(each, "token_equivalent_duration", 1) for each in self._conversations]
        return self._conversations if can_count else []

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
        fields = {key: value for key, value in self._batch.items() if key not in self._by_audio}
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
        if key in _BY_CONVERSATION or not (isinstance(value, list | tuple) or getattr(value, "shape", None)):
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


def _without_rows(key: str, value: Any) -> Any:
    if is_offsets(key, value):
        return value.new_zeros(1)
    return value.new_empty(0) if isinstance(value, Tensor) else copy_batch(value[:0])
