"""Bounds from measured steps, which hold whatever the memory model says.

Memory, and the size of any one tensor, is a non-negative sum of a batch's terms. So a batch that is at most k times a
measured one in every term needs at most k times as much, and one that is at least a k-th of it at least a k-th.
"""

import math
from collections.abc import Sequence

import numpy as np

from memguard.batches.signature import Signature
from memguard.memory.model import Floats

_MOST_KEPT = 256
_ALIKE = 1.5
_NOISE = 1.25  # Steps of one shape differ by less than this, as under LayerDrop.


class Bounds:
    """Some measured batches, each as its ``terms`` and a value that grows with them."""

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
        factors = (np.array(terms, np.float64) / self._rows[:, :6]).max(axis=1)
        return float((np.maximum(factors, 1) * self._rows[:, 6]).min()), float(factors.min())

    def least(self, terms: Sequence[float]) -> float:
        """The least that such a batch's value can be."""
        return float(self._lower_bounds(terms).max(initial=0))

    def has_like(self, terms: Sequence[float], factor: float) -> bool:
        """Whether a measured batch is within ``factor`` of this one, both ways and in every term."""
        ratios = np.maximum(np.array(terms, np.float64), 1) / self._rows[:, :6]
        return bool(((ratios.max(axis=1) <= factor) & (ratios.min(axis=1) >= 1 / factor)).any())

    def most_examples(self, example_terms: Floats, limit: float) -> Floats:
        """For each row of ``example_terms``: how many such examples are sure to keep the value under ``limit``."""
        vouched = self._rows[:, :6] * (limit / self._rows[:, 6:])
        sizes: Floats = (vouched / np.maximum(example_terms[:, None], 1e-9)).min(axis=2).max(axis=1, initial=0)
        return sizes

    def add(self, terms: Sequence[float], value: float) -> None:
        """Those that it proves wrong are forgotten, since the training has changed."""
        row = np.array([*terms, value], np.float64).clip(min=1)
        bounds = np.maximum((row[:6] / self._rows[:, :6]).max(axis=1), 1) * self._rows[:, 6]
        stand = (bounds >= value) & (self._lower_bounds(terms) <= _NOISE * value)
        self._rows = np.vstack([self._rows[stand], row])[-_MOST_KEPT:]

    def _lower_bounds(self, terms: Sequence[float]) -> Floats:
        factors = (np.maximum(np.array(terms, np.float64), 1) / self._rows[:, :6]).min(axis=1)
        bounds: Floats = np.minimum(factors, 1) * self._rows[:, 6]
        return bounds


class IndexLimit:
    """Keeps a growing sampler's batches from a tensor of 2^31 elements, which some kernels refuse or index wrongly."""

    #: With a margin for the longer examples of a bucket.
    most_elements = 0.75 * 2**31

    def __init__(self, rows: Sequence[Sequence[float]] = ()) -> None:
        #: Of the largest tensor in a step.
        self.elements = Bounds(rows)

    def observe(self, shape: Signature, elements: int) -> None:
        self.elements.add(shape.terms, elements)

    def is_unsure(self, shape: Signature) -> bool:
        """Whether such a batch may be near the limit, and none like it has been seen."""
        is_near = len(self.elements) > 0 and self.elements.bound(shape.terms)[0] > self.most_elements / 2
        return is_near and not self.elements.has_like(shape.terms, _ALIKE)

    def sizes(self, example_terms: Floats) -> Floats:
        """The most examples of each kind that are sure to stay under the limit."""
        if not len(self.elements):
            return np.full(len(example_terms), np.inf)
        return self.elements.most_examples(example_terms, self.most_elements)
