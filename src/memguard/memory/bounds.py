"""Bounds from measured steps, which hold whatever the memory model says.

Memory, and the size of any one tensor, is a non-negative sum of a batch's six terms (``Signature.terms``). So a batch
that is at most k times a measured one in every term needs at most k times as much, and one that is at least a k-th of
it at least a k-th.
"""

import math
from collections.abc import Sequence

import numpy as np

from memguard.batches.signature import Signature
from memguard.memory.model import Floats

_MOST_KEPT = 256
_ALIKE = 1.5
_NEAR, _TELLING_STEPS = 1 / 4, 8
_UNSURE = 0.6  # Of a cap. A tensor that is twice what the caps say is then still under the limit.
_NOISE = 1.25  # Steps of one shape differ by less than this, as under LayerDrop.


class Bounds:
    """Bounds a value that grows with a batch. Each row holds a measured batch's six ``terms``, and its value."""

    def __init__(self, rows: Sequence[Sequence[float]] = ()) -> None:
        self._rows: Floats = np.array(rows, np.float64).reshape(-1, 7)

    def __len__(self) -> int:
        return len(self._rows)

    def to_rows(self) -> list[list[float]]:
        rows: list[list[float]] = self._rows.tolist()
        return rows

    def bound(self, terms: Sequence[float]) -> tuple[float, float]:
        """The most that such a batch's value can be, and the least k that it takes to reach it from a measured one."""
        if not len(self._rows):
            return math.inf, math.inf
        factors = np.maximum.reduce(np.divide(terms, self._rows[:, :6]), axis=1)
        bounds = np.maximum(factors, 1.0) * self._rows[:, 6]
        return bounds.item(bounds.argmin()), factors.item(factors.argmin())

    def least(self, terms: Sequence[float]) -> float:
        """The least that such a batch's value can be."""
        return float(self._lower_bounds(terms).max(initial=0))

    def has_like(self, terms: Sequence[float], factor: float) -> bool:
        """Whether a measured batch is within ``factor`` of this one, both ways and in every term."""
        ratios = np.maximum(np.array(terms, np.float64), 1) / self._rows[:, :6]
        return bool(((ratios.max(axis=1) <= factor) & (ratios.min(axis=1) >= 1 / factor)).any())

    def add(self, terms: Sequence[float], value: float) -> None:
        """Adds a measured batch, and forgets the rows that it proves wrong, since the training has changed."""
        row = np.array([*terms, value], np.float64).clip(min=1)
        bounds = np.maximum((row[:6] / self._rows[:, :6]).max(axis=1), 1) * self._rows[:, 6]
        stand = (bounds >= value) & (self._lower_bounds(terms) <= _NOISE * value)
        self._rows = np.vstack([self._rows[stand], row])[-_MOST_KEPT:]

    def _lower_bounds(self, terms: Sequence[float]) -> Floats:
        factors = (np.maximum(np.array(terms, np.float64), 1) / self._rows[:, :6]).min(axis=1)
        bounds: Floats = np.minimum(factors, 1) * self._rows[:, 6]
        return bounds


class IndexLimit:
    """Keeps a growing sampler's batches from a tensor of 2^31 elements, which some kernels refuse or index wrongly.

    A tensor that grows with one term has no more elements for each unit of it than any measured step's largest had. So
    a cap on each term holds for batches of any shape, and is no tighter than it must be for shapes like those measured.
    """

    #: With a margin for what the model pads.
    most_elements = 0.75 * 2**31

    def __init__(self, rows: Sequence[Sequence[float]] = ()) -> None:
        #: Of the largest tensor in a step.
        self.elements, self._steps = Bounds(rows), len(rows)
        #: The most that a batch may have of each of its ``terms``.
        self.caps = self._find_caps()

    @property
    def is_young(self) -> bool:
        return self._steps < _TELLING_STEPS

    def observe(self, shape: Signature, elements: int) -> None:
        # A batch of one may be a recording that the Dataset crops, and would then vouch for any length.
        if shape.batch_size > 1 or not len(self.elements):
            self.elements.add(shape.terms, elements)
            self._steps += 1
            self.caps = self._find_caps()

    def is_unsure(self, shape: Signature) -> bool:
        """Whether such a batch may be near the limit, and too few like it have been seen."""
        is_near = any(term > _UNSURE * cap for term, cap in zip(shape.terms, self.caps, strict=True))
        is_new = is_near and (self.is_young or not self.elements.has_like(shape.terms, _ALIKE))
        return is_new and shape.batch_size > 1

    def _find_caps(self) -> list[float]:
        if not len(self.elements):
            return [math.inf] * 6
        rows = np.array(self.elements.to_rows())
        counts, terms_an_element = rows[:, 6], rows[:, :6] / rows[:, 6:]
        most = terms_an_element.max(axis=0)
        # A tensor that grows with a sum of terms, as a speech LM's logits do, is larger than any one of them says.
        # Steps near the limit show by how much, and until then it may be twice. A count that batches of different
        # sizes share is of a tensor that does not grow.
        is_fixed = ((counts == counts[:, None]) & (rows[:, 0] != rows[:, :1])).any(axis=1)
        is_telling = (counts > _NEAR * self.most_elements) & ~is_fixed
        is_known = not self.is_young and is_telling.any()
        share = (terms_an_element[is_telling] / most).max(axis=1).min() if is_known else 0.5
        caps: list[float] = (most * self.most_elements * share).tolist()
        return caps
