"""Finding the rows and the padding of a batch's tensors, from its length vectors, masks and values.

1. Trimming data is a wrong result, and leaving padding on is harmless. So an unclear axis gets a wider span, or none.
2. Taking rows along a wrong axis is a wrong result too. So a tensor whose rows are unclear makes the batch unknown.

docs/layouts.md promises the order in which ``find_spans`` tries its rules.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from memguard.batches.fields import (
    IGNORED_LABEL,
    USUAL_FEATURE_SIZES,
    Field,
    Fields,
    Path,
    format_path,
    likely_time_axis,
    name_of,
)
from memguard.batches.layout import unknown_layout
from memguard.errors import UnknownLayoutError

Ints = NDArray[np.int64]
Values = Tensor | NDArray[Any]
_Axis = tuple[Field, int]

_NUMPY_DTYPES = (torch.float16, torch.float32, torch.float64, torch.int16, torch.int32, torch.int64)
_USUAL_PADDING = (0, 1, -1, -100)
_MOST_COMPARED, _COMPARED_ROWS = 2**22, 6
# A tensor may be this much longer than its lengths say, for a BOS and an EOS.
_MAX_SHIFT = 2


class PaddingEvidence(IntEnum):
    """How much a tensor's values bear some lengths out."""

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

    def kept(self, rows: list[int]) -> tuple[int, int]:
        """The start and the length of what a micro-batch of ``rows`` keeps."""
        start = int(self.starts[rows].min())
        return start, int(self.ends[rows].max()) - start


@dataclass(frozen=True, eq=False)
class AxisMatch:
    """A hint that could measure one axis of a tensor."""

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


def is_causal(inputs: Field, labels: Field) -> bool:
    """Whether ``labels`` repeat ``inputs``, as they do for a language model that shifts them itself."""
    if inputs.is_ragged or labels.is_ragged or inputs.shape != labels.shape or inputs.path[-1:] != ("input_ids",):
        return False
    return bool(((labels.data == inputs.data.to(labels.data.device)) | (labels.data == IGNORED_LABEL)).all())


def bounds_of(real: NDArray[np.bool_]) -> tuple[Ints, Ints]:
    """Each row's first true position, and the one past its last."""
    ends = np.where(real.any(axis=1), real.shape[1] - real[:, ::-1].argmax(axis=1), 0)
    return real.argmax(axis=1), ends


def _match_axis(field: Field, batch_axis: int, axis: int, hint: LengthHint) -> AxisMatch | None:
    """How ``hint`` best matches ``axis``: from the left or the right, with or without a shift."""
    size, lengths = field.shape[axis], hint.lengths
    rows = _fastest_view(field.data.detach().movedim((batch_axis, axis), (0, 1)))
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


def _fastest_view(tensor: Tensor) -> Values:
    """On the host numpy is several times faster, and wakes no threads that would compete with the loader's workers.

    After ``Tensor.numpy`` the user could never resize the tensor again.
    """
    is_plain = type(tensor) is Tensor and tensor.dtype in _NUMPY_DTYPES and not tensor.is_neg()
    return np.from_dlpack(tensor) if is_plain and tensor.is_cpu else tensor


def _check_padding(rows: Values, starts: Ints, ends: Ints) -> tuple[PaddingEvidence, bool]:
    """How much the values outside the bounds look like padding, and whether they have a usual padding value."""
    padded = np.flatnonzero((starts > 0) | (ends < rows.shape[1]))
    if not len(padded) or 0 in rows.shape:
        return PaddingEvidence.NONE, False
    # One cell of each padded row rules out most wrong guesses without a pass over the tensor.
    probes = rows[padded.tolist(), np.where(starts > 0, 0, ends)[padded].tolist()]
    pad = probes[0]
    if not (probes == pad).all():
        return PaddingEvidence.NONE, False
    if rows.ndim > 2 and prod(rows.shape) > _MOST_COMPARED:
        # Every row has been probed, so some of them will do. A pass over all takes as long as a small step.
        some = padded[np.argsort((ends - starts)[padded])][:: -(-len(padded) // _COMPARED_ROWS)]
        rows, starts, ends, padded = rows[some.tolist()], starts[some], ends[some], np.arange(len(some))
    positions = np.arange(rows.shape[1])
    outside = (positions < starts[:, None]) | (positions >= ends[:, None])
    is_pad = _equals(rows, pad)
    usual = bool((pad == pad.flatten()[0]).all()) and (prod(pad.shape) > 1 or pad.item() in _USUAL_PADDING)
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


def _equals(rows: Values, cell: Values) -> NDArray[np.bool_]:
    """For each row and position, whether all features there equal those of ``cell``."""
    is_equal: Any = rows == cell
    is_equal = is_equal.reshape(*rows.shape[:2], -1).all(2)
    return np.asarray(is_equal.cpu() if isinstance(is_equal, Tensor) else is_equal)


class Axes(NamedTuple):
    """Where the rows of each tensor lie. A tensor in neither table is shared by all rows."""

    batch_axis: dict[Field, int]
    #: Tensors whose rows lie end to end, as CTC targets may, each with its lengths.
    flat: dict[Field, LengthHint]


def find_axes(fields: Fields, hints: list[LengthHint]) -> Axes:
    axes, size = Axes({}, {}), fields.size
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
    matches = (_match_axis(array, batch_axis, 1 - batch_axis, hint) for hint in vectors)
    spans = [found.span for found in matches if found and found.evidence is PaddingEvidence.EXACT]
    return max((int((array.shape[span.axis] - span.ends + span.starts).sum()) for span in spans), default=0)


def _unassignable(fields: Fields, array: Field) -> UnknownLayoutError:
    path = format_path(array.path)
    reason = f"it seems to have {fields.size} rows, and nothing shows which parts of {path} belong to each"
    return unknown_layout(fields.batch, reason)


def find_spans(
    fields: Fields, axes: Axes, hints: list[LengthHint], known: Mapping[Path, Span]
) -> dict[Field, dict[int, Span]]:
    """For each tensor, the spans of the axes that have lengths. The first is its time axis."""
    pairing = _Pairing(fields, axes, hints, known)
    pairing.by_name()
    pairing.by_values()
    pairing.by_longest()
    pairing.by_shared_lengths()
    pairing.by_ignored_labels()
    pairing.tie_equal_sizes()
    return pairing.spans


class _Pairing:
    """Pairs tensors with lengths, rule by rule. Each rule looks only at the tensors that the earlier ones left."""

    def __init__(self, fields: Fields, axes: Axes, hints: list[LengthHint], known: Mapping[Path, Span]) -> None:
        self.fields, self.batch_axis = fields, axes.batch_axis
        lengths = {hint.source for hint in hints if hint.size is None}
        tensors = [array for array in axes.batch_axis if len(array.shape) > 1 and array not in lengths]
        self.companions = [a for a in tensors if a.is_companion or (a.is_integer and is_mask(a))]
        self.tensors = [array for array in fields.arrays if array in tensors and array not in self.companions]
        #: The sizes in the tensors that all rows share, such as position ids. Nothing trims those.
        shared = (a for a in fields.arrays if not (a.is_ragged or a in axes.batch_axis or a in axes.flat))
        self.shared_sizes = {size for array in shared for size in array.shape[1:]}
        self.spans = {a: {known[a.path].axis: known[a.path]} for a in self.tensors if a.path in known}
        self.hints, self.used = hints, set(axes.flat.values())
        self.hint_of: dict[Field, LengthHint] = {}
        #: Tensors whose span was read off ignored labels, which may as well lie along another tensor.
        self.from_labels: set[Field] = set()
        self.matches = {array: list(self._matches(array)) for array in self._unpaired()}

    def by_name(self) -> None:
        for array in self._unpaired():
            named = (found for found in self.matches[array] if array in self._named_by(found.hint))
            self._choose(found for found in named if found.slack == 0 or found.evidence)

    def by_values(self) -> None:
        for array in self._unpaired():
            # With a shift, another tensor's lengths can come close enough to pass for this one's.
            settled = {f.span.axis for f in self.matches[array] if f.slack == 0 and f.hint.size is None}
            exact = (found for found in self.matches[array] if found.evidence is PaddingEvidence.EXACT)
            self._choose(found for found in exact if found.slack == 0 or found.span.axis not in settled)

    def by_longest(self) -> None:
        """Augmentation can leave noise in the padding. Then the longest length has to equal the size of the axis."""
        tight = [f for array in self._unpaired() for f in self.matches[array] if f.slack == 0 and f.hint.size is None]
        pairs: dict[LengthHint, list[AxisMatch]] = {}
        for hint in self.hints:
            if hint in self.used or (hint.declared and self._names_a_field(hint)):
                continue
            taken = {matches[0].field for matches in pairs.values()}
            matches = [found for found in tight if found.hint is hint]
            if len({found.field for found in matches}) > 1:
                matches = [f for f in matches if f.field not in taken and self._directly_follows(hint.source, f.field)]
            if matches:
                pairs[hint] = matches
        # One unnamed vector may be class labels that match by chance. Two that match two tensors are lengths.
        corroborated = len({matches[0].field for matches in pairs.values()}) + len(self.used) > 1
        for array in self._unpaired():
            matches = [found for matches in pairs.values() for found in matches if found.field is array]
            self._choose([f for f in matches if f.hint.declared] or (matches if corroborated else []))

    def by_shared_lengths(self) -> None:
        """Lengths that measure one tensor also measure others of about that size, if those hold only padding there."""
        for array in self._unpaired():
            self._choose(f for f in self.matches[array] if f.hint in self.used and f.evidence and abs(f.slack) <= 1)

    def by_ignored_labels(self) -> None:
        for labels in self.tensors:
            if not labels.is_integer or len(labels.shape) != 2 or labels.name.is_input:
                continue
            axis = 1 - self.batch_axis[labels]
            ignored = (labels.data.movedim(axis, 1).cpu().numpy().astype(np.int64)) == IGNORED_LABEL
            if not ignored.any():
                continue
            span = Span.from_start(axis, np.maximum(bounds_of(~ignored)[1], 1))
            for array in self._unpaired():
                follows = array.shape == labels.shape and ("decoder" in array.name.words or is_causal(array, labels))
                if array is labels or follows:
                    self.spans[array] = {axis: span}
                    self.from_labels.add(array)

    def tie_equal_sizes(self) -> None:
        """Axes of one size may have to stay of one size, unless each has lengths of its own."""
        groups: dict[int, list[_Axis]] = defaultdict(list)
        for array, spans in self.spans.items():
            for axis in spans:
                groups[array.shape[axis]].append((array, axis))
        unpaired = self._unpaired()
        for size, members in groups.items():
            companions = [(a, axis) for a in self.companions for axis in self._axes(a) if a.shape[axis] == size]
            owners = {companion: self._owner(companion, members) for companion, _ in companions}
            is_bound = size in self.shared_sizes
            if is_bound or any(self._stays_whole(a) or self._may_lie_along(unpaired, a, size) for a, _ in members):
                self._widen(members, np.zeros(self.fields.size, np.int64), np.full(self.fields.size, size))
            elif None in owners.values() or any(array in self.from_labels for array, _ in members):
                self._unite(members)
            else:
                for hint in self.used:
                    if sharing := [member for member in members if self.hint_of.get(member[0]) is hint]:
                        self._unite(sharing)
            for companion, axis in companions:
                owner, owners_axis = owners[companion] or members[0]
                self.spans.setdefault(companion, {})[axis] = replace(self.spans[owner][owners_axis], axis=axis)

    def _owner(self, companion: Field, members: list[_Axis]) -> _Axis | None:
        """The tensor that a mask is named after, or whose padding it declares."""
        for array, axis in members:
            hint = self.hint_of.get(array)
            shares_name = companion.name.stem and companion.name.stem == array.name.stem
            if shares_name or (hint and hint.declared and hint.source is companion):
                return array, axis
        return None

    def _stays_whole(self, array: Field) -> bool:
        # Lengths given as shares of the padded length would be wrong for a trimmed tensor.
        shares = (a for a in self.fields.arrays if a.name.is_length and not a.is_integer and len(a.shape) == 1)
        is_whispers = array.shape[1:] in ((80, 3000), (128, 3000))  # It refuses an input that is not 30 seconds long.
        return is_whispers or any(bool(vector.data.max() <= 1) for vector in shares)

    def _choose(self, candidates: Iterable[AxisMatch]) -> None:
        """Pair a tensor with the best of its candidates, which may lie on more than one axis."""
        matches = list(candidates)
        if not matches:
            return
        evidence, is_tight = max((found.evidence, found.slack == 0) for found in matches)
        best = [found for found in matches if (found.evidence, found.slack == 0) == (evidence, is_tight)]
        array, axes = best[0].field, sorted({found.span.axis for found in best})
        trims = any(found.span.lengths.min() < array.shape[found.span.axis] for found in best)
        # Both axes of an alignment of frames to tokens have lengths, but only the values can show that.
        if len(axes) > 1 and trims and evidence is not PaddingEvidence.EXACT:
            return
        for axis in axes:
            tied = sorted((f for f in best if f.span.axis == axis), key=lambda found: found.span.lengths.sum())
            span = tied[0].span if evidence is PaddingEvidence.EXACT else _union([found.span for found in tied])
            self.spans.setdefault(array, {})[axis] = span
            self.hint_of.setdefault(array, tied[0].hint)
            self.used.add(tied[0].hint)

    def _unite(self, members: list[_Axis]) -> None:
        shared = _union([self.spans[array][axis] for array, axis in members])
        self._widen(members, shared.starts, shared.ends)

    def _widen(self, members: list[_Axis], starts: Ints, ends: Ints) -> None:
        for array, axis in members:
            self.spans[array][axis] = replace(self.spans[array][axis], starts=starts, ends=ends)

    def _may_lie_along(self, unpaired: list[Field], other: Field, size: int) -> bool:
        for array in unpaired:
            shift = 1 if array.name.stem & other.name.stem and array.is_integer and other.is_integer else 0
            # The last of three axes holds features.
            axes = self._axes(array)[:-1] or self._axes(array)
            if any(abs(array.shape[axis] - size) <= shift for axis in axes):
                return True
        return False

    def _named_by(self, hint: LengthHint) -> list[Field]:
        """The tensors that a hint's name points at: ``audio_lens`` at ``audio``, ``src_lengths`` at ``src_tokens``."""
        if not hint.declared:
            return []
        name = hint.source.name
        if name.stem and (same := [array for array in self.tensors if array.name.stem == name.stem]):
            return same
        within = [array for array in self.tensors if name.stem <= array.name.words]
        if hint.size is not None:
            within = [a for a in within if hint.size in a.shape[1:]]
        inputs = [array for array in within if array.name.is_input]
        candidates = inputs or (within if name.stem else [])
        return candidates if len(candidates) == 1 else []

    def _names_a_field(self, hint: LengthHint) -> bool:
        stem = hint.source.name.stem
        names = [*(array.name for array in self.fields.arrays), *map(name_of, self.fields.lists)]
        return bool(stem) and any(stem == name.stem for name in names if not name.is_length)

    def _directly_follows(self, vector: Field, array: Field) -> bool:
        """True in (x, x_lens, y, y_lens). In (x, y, x_lens, y_lens), ``x_lens`` follows ``y`` and means nothing."""
        arrays = self.fields.arrays
        place = arrays.index(array)
        return arrays[place + 1 : place + 2] == [vector] and (place == 0 or arrays[place - 1] not in self.tensors)

    def _matches(self, array: Field) -> Iterator[AxisMatch]:
        axes = self._axes(array)
        for axis in axes:
            holds_features = array.shape[axis] in USUAL_FEATURE_SIZES and axis != likely_time_axis(array, axes)
            for hint in self.hints:
                found = None if hint.source is array else _match_axis(array, self.batch_axis[array], axis, hint)
                if found and (found.evidence or not holds_features):
                    yield found

    def _axes(self, array: Field) -> list[int]:
        return [axis for axis in range(len(array.shape)) if axis != self.batch_axis[array]]

    def _unpaired(self) -> list[Field]:
        return [array for array in self.tensors if array not in self.spans]


def _union(spans: list[Span]) -> Span:
    starts, ends = np.min([span.starts for span in spans], axis=0), np.max([span.ends for span in spans], axis=0)
    return replace(spans[0], starts=starts, ends=ends)
