"""Length vectors and masks: how well each explains an axis of a tensor, and so which axis holds the rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from memguard.batches.fields import Field, Fields, format_path
from memguard.batches.layout import unknown_layout
from memguard.errors import UnknownLayoutError

Ints = NDArray[np.int64]

_USUAL_PADDING = (0, 1, -1, -100)
_MOST_COMPARED, _COMPARED_ROWS = 2**22, 6
# A tensor may be this much longer than its lengths say, for a BOS and an EOS.
_MAX_SHIFT = 2


class PaddingEvidence(IntEnum):
    NONE = 0
    #: Everything outside the rows' bounds has one value.
    CONSTANT = 1
    #: That, and the data reaches up to the bounds.
    EXACT = 2


@dataclass(frozen=True, eq=False)
class LengthHint:
    """A field that may give each row's length. A mask also gives the axis's size, and where each row lies on it."""

    source: Field
    lengths: Ints
    size: int | None = None
    starts: Ints | None = None
    #: Whether the name says that this is about padding, as ``attention_mask`` does and ``loss_mask`` does not.
    declared: bool = False


@dataclass(frozen=True, eq=False)
class Span:
    """Where each row's data lies on one axis. A micro-batch keeps from the least start to the greatest end."""

    axis: int
    starts: Ints
    ends: Ints
    lengths: Ints

    @classmethod
    def from_start(cls, axis: int, lengths: Ints) -> "Span":
        return cls(axis, np.zeros_like(lengths), lengths, lengths)

    def kept(self, rows: list[int], trims_start: bool) -> tuple[int, int]:
        """The start and the length of what a micro-batch of ``rows`` keeps."""
        start = int(self.starts[rows].min()) if trims_start else 0
        return start, int(self.ends[rows].max()) - start


@dataclass(frozen=True, eq=False)
class AxisMatch:
    field: Field
    hint: LengthHint
    span: Span
    evidence: PaddingEvidence
    #: How much longer the axis is than the longest length.
    slack: int


def length_hints_in(field: Field, size: int) -> Iterator[LengthHint]:
    if field.is_ragged or field.shape[0] != size:
        return
    if field.is_integer and field.shape[1:] in ((), (1,)) and not field.name.is_class:
        lengths = field.data.cpu().numpy().astype(np.int64).reshape(-1)
        if lengths.min() >= 0 and (len(field.shape) == 1 or field.name.is_length):
            yield LengthHint(field, lengths, declared=field.name.is_length)
    elif len(field.shape) == 2 and field.shape[1] and is_mask(field):
        marked, words = field.data.bool().cpu().numpy(), field.name.words
        # A padding mask marks the padding in torch and fairseq, but the data in some transformers models.
        for real, declared in ((marked, "attention" in words), (~marked, "pad" in words and not marked[:, 0].any())):
            if real.any():
                starts, ends = bounds_of(real)
                yield LengthHint(field, ends - starts, field.shape[1], starts, declared or bool(real.all()))


def is_mask(field: Field) -> bool:
    if field.data.dtype is torch.bool:
        return True
    return (field.name.is_mask or not field.name.words) and bool(((field.data == 0) | (field.data == 1)).all())


def bounds_of(real: NDArray[np.bool_]) -> tuple[Ints, Ints]:
    """Each row's first true position, and the one past its last."""
    ends = np.where(real.any(axis=1), real.shape[1] - real[:, ::-1].argmax(axis=1), 0)
    return real.argmax(axis=1), ends


def match_axis(field: Field, batch_axis: int, axis: int, hint: LengthHint) -> AxisMatch | None:
    """How ``hint`` best matches ``axis``: from the left or the right, with or without a shift."""
    size, lengths = field.shape[axis], hint.lengths
    rows = field.data.detach().movedim((batch_axis, axis), (0, 1))
    if hint.starts is not None:
        if size != hint.size:
            return None
        span = Span(axis, hint.starts, hint.starts + lengths, lengths)
        return AxisMatch(field, hint, span, _check_padding(rows, span.starts, span.ends)[0], slack=0)

    slack = size - int(lengths.max())
    if slack < -1 or size == 0:
        return None
    options = []
    for shift in range(min(slack, 0), min(slack, _MAX_SHIFT) + 1):
        shifted = np.maximum(lengths + shift, 0)
        options.append((_check_padding(rows, np.zeros_like(lengths), shifted), True, -shift))
        options.append((_check_padding(rows, size - shifted, np.full_like(lengths, size)), False, -shift))
    (evidence, _), pads_right, least_shift = max(options)
    # An EOS that equals the padding cannot be seen, so tokens keep a small slack whatever the values say.
    kept = np.maximum(lengths + (slack if field.is_integer and slack <= _MAX_SHIFT else -least_shift), 0)
    starts = np.zeros_like(kept) if pads_right else size - kept
    return AxisMatch(field, hint, Span(axis, starts, starts + kept, np.minimum(lengths, size)), evidence, slack)


def _check_padding(rows: Tensor, starts: Ints, ends: Ints) -> tuple[PaddingEvidence, bool]:
    """How much the values outside the bounds look like padding, and whether they have a usual padding value."""
    padded = np.flatnonzero((starts > 0) | (ends < rows.shape[1]))
    if not len(padded) or not rows.numel():
        return PaddingEvidence.NONE, False
    # One cell of each padded row rules out most wrong guesses without a pass over the tensor.
    probes = rows[padded.tolist(), np.where(starts > 0, 0, ends)[padded].tolist()]
    pad = probes[0]
    if not (probes == pad).all():
        return PaddingEvidence.NONE, False
    if rows.ndim > 2 and rows.numel() > _MOST_COMPARED:
        # Every row has been probed, so some of them will do. A pass over all takes as long as a small step.
        some = padded[np.argsort((ends - starts)[padded])][:: -(-len(padded) // _COMPARED_ROWS)]
        rows, starts, ends, padded = rows[some.tolist()], starts[some], ends[some], np.arange(len(some))
    positions = np.arange(rows.shape[1])
    outside = (positions < starts[:, None]) | (positions >= ends[:, None])
    is_pad = _equals(rows, pad)
    usual = bool((pad == pad.flatten()[0]).all()) and (pad.numel() > 1 or pad.item() in _USUAL_PADDING)
    if not is_pad[outside].all() or (outside.sum() == 1 and not usual):
        return PaddingEvidence.NONE, False
    # A BOS or EOS that every row has in the same column is as constant as padding.
    columns = outside.any(axis=0)
    if columns.sum() <= _MAX_SHIFT and is_pad[:, columns].all():
        return PaddingEvidence.NONE, False
    filled = padded[ends[padded] > starts[padded]]
    edges = np.where(starts[filled] > 0, starts[filled], ends[filled] - 1)
    exact = 2 * is_pad[filled, edges].sum() < len(filled) and is_pad[~outside].mean() < 0.5
    return PaddingEvidence.EXACT if exact else PaddingEvidence.CONSTANT, usual


def _equals(rows: Tensor, cell: Tensor) -> NDArray[np.bool_]:
    """For each row and position, whether all features there equal those of ``cell``."""
    features = tuple(range(2, rows.ndim))
    # On the host numpy is several times faster at this, but it has no bfloat16.
    if rows.is_cpu and rows.dtype is not torch.bfloat16:
        return np.asarray((rows.numpy() == cell.numpy()).all(axis=features))
    return (rows == cell).reshape(*rows.shape[:2], -1).all(dim=2).cpu().numpy()


@dataclass
class Axes:
    """A tensor in neither table is shared by all rows."""

    batch_axis: dict[Field, int] = field(default_factory=dict)
    #: Tensors whose rows lie end to end, as CTC targets may, each with its lengths.
    flat: dict[Field, LengthHint] = field(default_factory=dict)


def find_axes(fields: Fields, hints: list[LengthHint]) -> Axes:
    axes, size = Axes(), fields.size
    vectors = [hint for hint in hints if hint.size is None]
    time_major, square = [], []
    for array in fields.arrays:
        if array.is_ragged:
            if array.shape[0] != size:
                raise _unassignable(fields, array)
        elif hint := _flat_hint(array, vectors, fields):
            axes.flat[array] = hint
        elif array.shape[0] == size:
            axes.batch_axis[array] = 0
            if size > 1 and array.shape[1:2] == (size,):
                square.append(array)
        elif array.shape[1:2] == (size,):
            time_major.append(array)
        elif array.shape[0] != 1:
            raise _unassignable(fields, array)

    # Without lengths, (T, B, F) beside B labels cannot be told from (B, T, F) beside T positions.
    if time_major and not any(_runs_along_first_axis(array, vectors) for array in time_major):
        raise _unassignable(fields, time_major[0])
    leads = {a: _padding_explained(a, 1, vectors) - _padding_explained(a, 0, vectors) for a in square}
    time_major += [array for array, lead in leads.items() if lead > 0]
    axes.batch_axis.update(dict.fromkeys(time_major, 1))
    for array, lead in leads.items():
        # Rows come first, unless the rest of the batch is in the style of torch's time-major RNNs and CTC loss.
        if lead == 0 and (time_major or (axes.flat and len(array.shape) > 2)):
            raise unknown_layout(
                fields.batch, f"either of the first two axes of {format_path(array.path)} could be its rows"
            )
    return axes


def _flat_hint(array: Field, vectors: list[LengthHint], fields: Fields) -> LengthHint | None:
    size, total = fields.size, array.shape[0]
    sums = [hint for hint in vectors if hint.source is not array and hint.lengths.sum() == total]
    named = [hint for hint in sums if hint.declared and hint.source.name.stem == array.name.stem]
    if not sums or (total == size and not (named and len(array.shape) == 1)):
        return None
    if array.shape[1:2] == (size,) and (size == 1 or _runs_along_first_axis(array, vectors)):
        return None
    candidates = named or sums
    if len({tuple(hint.lengths) for hint in candidates}) > 1:
        raise unknown_layout(
            fields.batch, f"more than one length vector adds up to the size of {format_path(array.path)}"
        )
    return candidates[0]


def _runs_along_first_axis(array: Field, vectors: list[LengthHint]) -> bool:
    tight = any(hint.lengths.max() == array.shape[0] for hint in vectors)
    return tight or _padding_explained(array, 1, vectors) > 0


def _padding_explained(array: Field, batch_axis: int, vectors: list[LengthHint]) -> int:
    """The most padding that any length vector accounts for, if rows lie on ``batch_axis`` and time on the other."""
    matches = (match_axis(array, batch_axis, 1 - batch_axis, hint) for hint in vectors)
    spans = [found.span for found in matches if found and found.evidence is PaddingEvidence.EXACT]
    return max((int((array.shape[span.axis] - span.ends + span.starts).sum()) for span in spans), default=0)


def _unassignable(fields: Fields, array: Field) -> UnknownLayoutError:
    path = format_path(array.path)
    reason = f"it seems to have {fields.size} rows, and nothing shows which parts of {path} belong to each"
    return unknown_layout(fields.batch, reason)
