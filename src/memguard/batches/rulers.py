"""Length vectors and masks, and how well one of them explains an axis of a tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from memguard.batches.fields import Field

Ints = NDArray[np.int64]

_USUAL_PADDING = (0, 1, -1, -100)
# A tensor may be this much longer than its lengths say, for a BOS and an EOS.
_MAX_SHIFT = 2


class Evidence(IntEnum):
    NONE = 0
    #: Everything outside the rows' bounds has one value.
    CONSTANT = 1
    #: That, and the data reaches up to the bounds.
    EXACT = 2


@dataclass(frozen=True, eq=False)
class Ruler:
    """A length for each row. A mask also fixes the size of the axis, and where on it each row lies."""

    source: Field
    lengths: Ints
    size: int | None = None
    starts: Ints | None = None
    #: Whether the name says that this is about padding, as ``attention_mask`` does and ``loss_mask`` does not.
    declared: bool = False


@dataclass(frozen=True, eq=False)
class Span:
    """Where each row's data lies on one axis of a tensor. A micro-batch keeps from the least start to the greatest end."""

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
class Fit:
    field: Field
    ruler: Ruler
    span: Span
    evidence: Evidence
    #: How much longer the axis is than the ruler.
    slack: int


def rulers_in(field: Field, size: int) -> Iterator[Ruler]:
    if field.is_ragged or field.shape[0] != size:
        return
    if field.is_integer and field.shape[1:] in ((), (1,)) and not field.name.is_class:
        lengths = field.data.cpu().numpy().astype(np.int64).reshape(-1)
        if lengths.min() >= 0 and (len(field.shape) == 1 or field.name.is_length):
            yield Ruler(field, lengths, declared=field.name.is_length)
    elif len(field.shape) == 2 and field.shape[1] and is_mask(field):
        marked, words = field.data.bool().cpu().numpy(), field.name.words
        # A padding mask marks the padding in torch and fairseq, but the data in some transformers models.
        for real, declared in ((marked, "attention" in words), (~marked, "pad" in words and not marked[:, 0].any())):
            if real.any():
                starts, ends = bounds_of(real)
                yield Ruler(field, ends - starts, field.shape[1], starts, declared or bool(real.all()))


def is_mask(field: Field) -> bool:
    if field.data.dtype is torch.bool:
        return True
    return (field.name.is_mask or not field.name.words) and bool(((field.data == 0) | (field.data == 1)).all())


def bounds_of(real: NDArray[np.bool_]) -> tuple[Ints, Ints]:
    """Each row's first true position, and the one past its last."""
    ends = np.where(real.any(axis=1), real.shape[1] - real[:, ::-1].argmax(axis=1), 0)
    return real.argmax(axis=1), ends


def fit(field: Field, batch_axis: int, axis: int, ruler: Ruler) -> Fit | None:
    """The best way to lay ``ruler`` along ``axis``: from the left or the right, with or without a shift."""
    size, lengths = field.shape[axis], ruler.lengths
    rows = field.data.detach().movedim((batch_axis, axis), (0, 1))
    if ruler.starts is not None:
        if size != ruler.size:
            return None
        span = Span(axis, ruler.starts, ruler.starts + lengths, lengths)
        return Fit(field, ruler, span, _weigh(rows, span.starts, span.ends)[0], slack=0)

    slack = size - int(lengths.max())
    if slack < -1 or size == 0:
        return None
    options = []
    for shift in range(min(slack, 0), min(slack, _MAX_SHIFT) + 1):
        shifted = np.maximum(lengths + shift, 0)
        options.append((_weigh(rows, np.zeros_like(lengths), shifted), True, -shift))
        options.append((_weigh(rows, size - shifted, np.full_like(lengths, size)), False, -shift))
    (evidence, _), pads_right, least_shift = max(options)
    # An EOS that equals the padding cannot be seen, so tokens keep a small slack whatever the values say.
    kept = np.maximum(lengths + (slack if field.is_integer and slack <= _MAX_SHIFT else -least_shift), 0)
    starts = np.zeros_like(kept) if pads_right else size - kept
    return Fit(field, ruler, Span(axis, starts, starts + kept, np.minimum(lengths, size)), evidence, slack)


def _weigh(rows: Tensor, starts: Ints, ends: Ints) -> tuple[Evidence, bool]:
    """How much the values outside the bounds look like padding, and whether they have a usual padding value."""
    padded = np.flatnonzero((starts > 0) | (ends < rows.shape[1]))
    if not len(padded) or not rows.numel():
        return Evidence.NONE, False
    # One cell of each padded row refutes most wrong guesses without a pass over the tensor.
    probes = rows[padded.tolist(), np.where(starts > 0, 0, ends)[padded].tolist()]
    pad = probes[0]
    if not (probes == pad).all():
        return Evidence.NONE, False
    positions = np.arange(rows.shape[1])
    outside = (positions < starts[:, None]) | (positions >= ends[:, None])
    is_pad = _equals(rows, pad)
    usual = bool((pad == pad.flatten()[0]).all()) and (pad.numel() > 1 or pad.item() in _USUAL_PADDING)
    if not is_pad[outside].all() or (outside.sum() == 1 and not usual):
        return Evidence.NONE, False
    # A BOS or EOS that every row has in the same column is as constant as padding.
    columns = outside.any(axis=0)
    if columns.sum() <= _MAX_SHIFT and is_pad[:, columns].all():
        return Evidence.NONE, False
    filled = padded[ends[padded] > starts[padded]]
    edges = np.where(starts[filled] > 0, starts[filled], ends[filled] - 1)
    exact = 2 * is_pad[filled, edges].sum() < len(filled) and is_pad[~outside].mean() < 0.5
    return Evidence.EXACT if exact else Evidence.CONSTANT, usual


def _equals(rows: Tensor, cell: Tensor) -> NDArray[np.bool_]:
    """For each row and position, whether all features there equal those of ``cell``."""
    features = tuple(range(2, rows.ndim))
    # On the host numpy is several times faster at this, but it has no bfloat16.
    if rows.is_cpu and rows.dtype is not torch.bfloat16:
        return np.asarray((rows.numpy() == cell.numpy()).all(axis=features))
    return (rows == cell).reshape(*rows.shape[:2], -1).all(dim=2).cpu().numpy()
