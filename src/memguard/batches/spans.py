"""Which lengths belong to which axis of which tensor, and so how far a micro-batch may be trimmed.

Leaving padding on is harmless and trimming data is not, so an unclear case gets a wider span, or none.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from memguard.batches.fields import (
    IGNORED_LABEL,
    USUAL_FEATURE_SIZES,
    Field,
    Fields,
    Path,
    is_causal,
    is_whisper_input,
    likely_time_axis,
)
from memguard.batches.lengths import (
    Axes,
    AxisMatch,
    Ints,
    LengthHint,
    PaddingEvidence,
    Span,
    bounds_of,
    is_mask,
    match_axis,
)

_Axis = tuple[Field, int]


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
        self.matches = {array: self._matches(array, hints) for array in self._unpaired()}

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
        return is_whisper_input(array) or any(bool(vector.data.max() <= 1) for vector in shares)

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
        return bool(stem) and any(stem == name.stem for name in self.fields.names() if not name.is_length)

    def _directly_follows(self, vector: Field, array: Field) -> bool:
        """True in (x, x_lens, y, y_lens). In (x, y, x_lens, y_lens), ``x_lens`` follows ``y`` and means nothing."""
        arrays = self.fields.arrays
        place = arrays.index(array)
        return arrays[place + 1 : place + 2] == [vector] and (place == 0 or arrays[place - 1] not in self.tensors)

    def _matches(self, array: Field, hints: list[LengthHint]) -> list[AxisMatch]:
        matches = (
            match_axis(array, self.batch_axis[array], axis, hint)
            for axis in self._axes(array)
            for hint in hints
            if hint.source is not array
        )
        return [
            found for found in matches if found and (found.evidence or not self._holds_features(array, found.span.axis))
        ]

    def _holds_features(self, array: Field, axis: int) -> bool:
        return array.shape[axis] in USUAL_FEATURE_SIZES and axis != likely_time_axis(array, self._axes(array))

    def _axes(self, array: Field) -> list[int]:
        return [axis for axis in range(len(array.shape)) if axis != self.batch_axis[array]]

    def _unpaired(self) -> list[Field]:
        return [array for array in self.tensors if array not in self.spans]


def _union(spans: list[Span]) -> Span:
    starts, ends = np.min([span.starts for span in spans], axis=0), np.max([span.ends for span in spans], axis=0)
    return replace(spans[0], starts=starts, ends=ends)
