"""Any nesting of padded tensors, length vectors, masks and per-row lists: NeMo's, SpeechBrain's and most batches."""

from collections import UserDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from memguard.batches.fields import (
    IGNORED_LABEL,
    USUAL_FEATURE_SIZES,
    Field,
    Fields,
    Path,
    format_path,
    likely_time_axis,
    main_input,
    name_of,
    unit_of,
)
from memguard.batches.layout import Reader, unknown_layout
from memguard.batches.padding import (
    Axes,
    LengthHint,
    Span,
    bounds_of,
    find_axes,
    find_spans,
    is_causal,
    is_mask,
    length_hints_in,
)
from memguard.batches.ragged import Flat, is_cut_set, number_like, take_items, take_rows
from memguard.batches.signature import Example, Signature
from memguard.errors import UnknownLayoutError
from memguard.private.speechbrain import BATCH_SIZE_ATTRIBUTE

_BATCH_SIZE_NAMES = ({"batch", "size"}, {"bsz"}, {"num", "sentence"}, {"num", "example"}, {"num", "utterance"})


class PaddedReader(Reader):
    """A batch whose layout has to be guessed, or the part of another layout's batch that has one number of rows.

    That layout passes the number, and the ``known`` spans of some tensors. With ``has_input=False`` the part holds
    only what goes with an input that is kept elsewhere.
    """

    is_measured_by_sizes = True

    def __init__(
        self, batch: Any, *, size: int | None = None, known: Mapping[Path, Span] | None = None, has_input: bool = True
    ) -> None:
        self._fields = fields = Fields(batch, size)
        self._known = known
        self.size = fields.size
        # The fields with a length. One is the input, and the others of integers are targets.
        sequences = [
            field
            for field in fields.arrays
            if (len(field.shape) > 1 or field.shape[0] != self.size)
            and not (field.is_companion or field.name.is_length)
        ]
        self._input = main_input(sequences) if sequences and has_input else None
        self._targets = [field for field in sequences if field.is_integer and field is not self._input]

    def signature(self) -> Signature:
        self._check_rows()
        if self._input is None:
            return Signature(self.size, 1, self.padded_tokens())
        return Signature(self.size, self._width(self._input), self.padded_tokens(), unit=unit_of(self._input))

    def padded_tokens(self) -> int:
        if self._targets:
            return max(map(self._width, self._targets))
        return max(map(max, self._texts.values()), default=0)

    def examples(self) -> list[Example]:
        return [Example(*row) for row in zip(self._frames(), self.tokens(), self.ids(), strict=True)]

    def tokens(self) -> list[int]:
        """For each row, what a per-token loss would count."""
        for field in self._fields.arrays:
            if field.name.words >= {"loss", "mask"} and self._axes.batch_axis.get(field) == 0 and len(field.shape) > 1:
                return field.data.flatten(1).count_nonzero(dim=1).tolist()  # type: ignore[no-any-return]
        targets = [field for field in self._targets if field.is_ragged or len(field.shape) == 1 or not is_mask(field)]
        if not targets:
            # The characters of the translation, where there is one beside the transcript.
            path = max(self._texts, key=lambda path: name_of(path).is_target, default=None)
            return [0] * self.size if path is None else self._texts[path]
        target = max(targets, key=lambda field: (field.name.is_target, self._width(field), not field.name.is_input))
        if len(target.shape) != 2 or target not in self._axes.batch_axis:
            return self._lengths(target)
        labels = target.data.movedim(self._axes.batch_axis[target], 0)
        if any(field is not target and is_causal(field, target) for field in self._fields.arrays):
            # No position predicts the first token.
            labels = labels[:, 1:]
        elif not (labels == IGNORED_LABEL).any():
            return self._lengths(target) if target in self._spans else _count_unpadded(labels)
        return (labels != IGNORED_LABEL).sum(dim=1).tolist()  # type: ignore[no-any-return]

    def ids(self) -> list[str | None]:
        for items in self._fields.lists.values():
            names = [getattr(item, "id", None) for item in items]
            if is_cut_set(items) or all(isinstance(name, str) for name in names):
                return names
        named = {path: list(map(str, items)) for path, items in self._fields.lists.items() if name_of(path).is_id}
        for path, ids in named.items():
            if name_of(path[-1:]).words & {"id", "uttid", "uid"}:
                return list(ids)
        for ids in named.values():  # An "utt" may as well be the utterance's words.
            if all(name.isascii() and " " not in name for name in ids):
                return list(ids)
        for field in self._fields.arrays:
            if field.name.is_id and field.is_integer and field.shape == (self.size,):
                return [str(item) for item in field.data.tolist()]
        return [None] * self.size

    def take(self, rows: Sequence[int], *, trims: bool = True) -> Any:
        rows, axes, values = list(rows), self._axes, {}
        for path, number in self._fields.numbers.items():
            if path and (count := self._recounted(path, number, rows, trims)) is not None:
                values[path] = number_like(number, count)
        for path, items in self._fields.lists.items():
            values[path] = take_items(items, rows)
        for field in self._fields.arrays:
            if field.is_ragged:
                values[field.path] = field.data.take(rows, trims=trims)
            elif isinstance(field.value, list | tuple):
                values[field.path] = take_items(field.value, rows)
            elif field in axes.flat:
                values[field.path] = _like(field.value, Flat(field.data, 0, self._lengths(field)).take(rows))
            elif field in axes.batch_axis:
                tensor = field.data
                for axis, span in self._spans.get(field, {}).items() if trims else ():
                    tensor = tensor.narrow(axis, *span.kept(rows))
                values[field.path] = _like(field.value, take_rows(tensor, rows, axes.batch_axis[field]))
        batch, microbatch = self._fields.batch, self._fields.replace(values)
        if isinstance(batch, UserDict):  # A BatchEncoding keeps an Encoding for each row beside its items.
            for name, items in vars(batch).items():
                if isinstance(items, list) and len(items) == self.size:
                    vars(microbatch)[name] = take_items(items, rows)
        return microbatch

    @cached_property
    def _hints(self) -> list[LengthHint]:
        self.is_measured_by_sizes = False  # All that follows from the hints follows from values.
        return [hint for field in self._fields.arrays for hint in length_hints_in(field, self.size)]

    @cached_property
    def _axes(self) -> Axes:
        if self._fields.ambiguities:
            raise unknown_layout(self._fields.batch, self._fields.ambiguities[0])
        return find_axes(self._fields, self._hints)

    @cached_property
    def _spans(self) -> dict[Field, dict[int, Span]]:
        return find_spans(self._fields, self._axes, self._hints, self._known or _fairseq_spans(self._fields.batch))

    def _check_rows(self) -> None:
        """A lone tensor with another number of rows may be a table that all share. Data with rows of its own is not."""
        others = [field for field in self._fields.arrays if field.shape[0] != 1 and self.size not in field.shape[:2]]
        is_data = any(field.name.is_input or field.name.is_target for field in others)
        if is_data or len({field.shape[0] for field in others}) < len(others):
            find_axes(self._fields, self._hints)

    def _width(self, field: Field) -> int:
        """The padded length of ``field``, from shapes where they are enough."""
        shape = field.shape
        if field.is_ragged or (len(shape) == 2 and shape[0] == self.size):
            return shape[1]
        if len(shape) > 2 and shape[0] == self.size:
            return shape[self._time_axis(field)]
        if shape[1:2] == (self.size,) and (len(shape) > 2 or field.is_integer):
            return shape[0]
        try:
            hint = self._axes.flat.get(field)
        except UnknownLayoutError:
            if field is self._input:
                raise
            # A stray tensor stops a split, but need not stop the batch from being measured.
            return 0
        return shape[0] if hint is None else int(hint.lengths.max())

    def _time_axis(self, field: Field) -> int:
        """For a tensor of three or more axes with its rows first.

        Lengths on the host cost nothing to read. Those on a device are left alone, since that would wait for it.
        """
        longest = set()
        for other in self._fields.arrays:
            if len(other.shape) == 2 and other.is_companion:
                longest.add(other.shape[1])
            elif other.shape == (self.size,) and other.is_integer and not other.name.is_class and other.data.is_cpu:
                longest.add(max(other.data.tolist()))
        axes = range(1, len(field.shape))
        likely, tight = likely_time_axis(field, axes), [axis for axis in axes if field.shape[axis] in longest]
        if not tight or tight == [likely]:
            return likely
        # A length that equals a usual number of features may be a coincidence. Then only the padding can tell.
        if len(tight) == 1 and field.shape[tight[0]] not in USUAL_FEATURE_SIZES:
            return tight[0]
        self.is_measured_by_sizes = False
        with suppress(UnknownLayoutError):
            if field.data.is_cpu and field in self._spans:
                return next(iter(self._spans[field]))
        return likely

    def _frames(self) -> list[int]:
        return [1] * self.size if self._input is None else self._lengths(self._input)

    def _lengths(self, field: Field) -> list[int]:
        if field.is_ragged:
            return field.data.lengths  # type: ignore[no-any-return]
        if field in self._axes.flat:
            return self._axes.flat[field].lengths.tolist()  # type: ignore[no-any-return]
        if field in self._spans:
            return next(iter(self._spans[field].values())).lengths.tolist()  # type: ignore[no-any-return]
        return [self._width(field)] * self.size

    @cached_property
    def _texts(self) -> dict[Path, list[int]]:
        """The characters in each row of each field of text. A row may have a text for each speaker."""
        texts = {}
        for path, items in self._fields.lists.items():
            if name_of(path).is_text:
                rows = [item if isinstance(item, list) else [item] for item in items]
                if all(isinstance(text, str | None) for row in rows for text in row):
                    texts[path] = [sum(map(len, filter(None, row))) for row in rows]
        return texts

    def _recounted(self, path: Path, number: Any, rows: list[int], trims: bool) -> int | None:
        """A micro-batch's own value of a number that describes the whole batch. None for any other number."""
        words = name_of(path[-1:]).words
        if path[-1] == BATCH_SIZE_ATTRIBUTE or words in _BATCH_SIZE_NAMES:
            return len(rows) if number == self.size else None
        is_total, is_longest = words in ({"num", "token"}, {"total", "token"}), words >= {"max", "len"}
        if not is_total and not (is_longest and trims):
            return None
        tokens = np.array(self.tokens())
        for counts in (tokens, np.array(self._frames()), *(hint.lengths for hint in self._hints), tokens + 1):
            if is_total and counts.sum() == int(number):
                return int(counts[rows].sum())
        if is_total:
            raise unknown_layout(self._fields.batch, f"{format_path(path)} is not the sum of any lengths in it")
        sizes = {
            span.kept(rows)[1]
            for field, spans in self._spans.items()
            for axis, span in spans.items()
            if field.shape[axis] == number
        }
        if len(sizes) > 1:
            raise unknown_layout(self._fields.batch, f"{format_path(path)} could be the length of more than one tensor")
        return sizes.pop() if sizes else None


def _count_unpadded(labels: Tensor) -> list[int]:
    """Lengths of token ids that come without any: an id is padding if it occurs at the ends of rows alone."""
    values = labels.cpu().numpy().astype(np.int64)
    # Any other id must come twice running, which an end mark does not.
    repeated = values[values[:, -1] == values[:, -2], -1] if values.shape[1] > 1 else values[:0, 0]
    for pad in (-1, 0, *np.unique(repeated)):
        real = values != pad
        if not real.all() and (bounds_of(real)[1] == real.sum(axis=1)).all():
            return real.sum(axis=1).tolist()  # type: ignore[no-any-return]
    return [labels.shape[1]] * len(labels)


def _fairseq_spans(batch: Any) -> dict[Path, Span]:
    """fairseq's targets come without lengths. The id that pads them is the one that leaves ``ntokens`` others."""
    if not isinstance(batch, Mapping) or not isinstance(inputs := batch.get("net_input"), Mapping):
        return {}
    target = batch.get("target")
    if not isinstance(target, Tensor) or target.ndim != 2 or target.is_floating_point() or not target.numel():
        return {}
    paths: list[Path] = [("target",)]
    if getattr(inputs.get("prev_output_tokens"), "shape", None) == target.shape:
        paths.append(("net_input", "prev_output_tokens"))
    ids = target.cpu().numpy()
    for pad in [None, *sorted({*ids[:, 0], *ids[:, -1]})]:
        real = ids != pad
        starts, ends = bounds_of(real)
        if real.sum() == (ends - starts).sum() == int(batch.get("ntokens", -1)):
            return dict.fromkeys(paths, Span(1, starts, ends, ends - starts))
    return {}


def _like(value: Any, tensor: Tensor) -> Any:
    """A field that came as a numpy array goes on as one."""
    return tensor.numpy().astype(value.dtype, copy=False) if isinstance(value, np.ndarray) else tensor
