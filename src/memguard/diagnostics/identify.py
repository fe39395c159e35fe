"""Giving a batch's rows the ids that the sampler drew, for layouts that carry none."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from memguard.batches.signature import Example
from memguard.memory.model import Floats

_MOST_MATCHED, _MOST_NAMED = 4096, 8
# In the logarithm of a length: how far speed perturbation moves frames, and a tokenizer tokens.
_LOOSE_SLACK = np.array([0.25, 0.5])


def with_ids(rows: Sequence[Example], drawn: Sequence[Example]) -> tuple[Example, ...]:
    """A dataset may reorder its rows and count in other units, so they are matched by their relative lengths.

    A row that could be one of several gets all their ids, joined by "or": a wrong one would blame a sound example.
    """
    if len(rows) != len(drawn) or len(rows) > _MOST_MATCHED or all(row.id is not None for row in rows):
        return tuple(rows)
    ours, theirs = _lengths(rows), _lengths(drawn)
    gaps = np.abs(_relative(ours)[:, None] - _relative(theirs)[None]) * (ours.any(axis=0) & theirs.any(axis=0))
    places = np.arange(len(rows))
    _, matches = linear_sum_assignment(np.square(gaps).sum(axis=2))
    misses, rounding = gaps[places, matches].max(axis=0), 2 / np.maximum(np.minimum(ours, theirs).min(axis=0), 8)
    is_exact = misses <= rounding
    is_shuffled = is_exact[0] and gaps[places, places, 0].max() > rounding[0]
    is_sorted = np.any(_sortedness(ours) & ~_sortedness(theirs))
    if not is_shuffled and not is_sorted:
        return tuple(replace(row, id=example.id) for row, example in zip(rows, drawn, strict=True))
    could_be: Any = (gaps <= np.where(is_exact, misses + 1e-9, _LOOSE_SLACK)).all(axis=2)
    could_be[places, matches] = True
    if not is_sorted:  # Perturbed lengths can look shuffled by chance.
        could_be[places, places] |= (gaps[places, places] <= _LOOSE_SLACK).all(axis=1)
    return tuple(replace(row, id=_either(drawn, marks)) for row, marks in zip(rows, could_be, strict=True))


def _lengths(examples: Sequence[Example]) -> Floats:
    return np.array([(example.frames, example.tokens) for example in examples], dtype=np.float64)


def _relative(lengths: Floats) -> Floats:
    logarithms = np.log(np.maximum(lengths, 1))
    relative: Floats = logarithms - np.median(logarithms, axis=0)
    return relative


def _sortedness(lengths: Floats) -> np.ndarray:
    """For frames and tokens, whether they ascend, and whether they descend. Equal lengths do neither."""
    steps = np.diff(lengths, axis=0)
    sortedness: np.ndarray = np.array([(steps >= 0).all(axis=0), (steps <= 0).all(axis=0)]) & steps.any(axis=0)
    return sortedness


def _either(drawn: Sequence[Example], marks: np.ndarray) -> str:
    ids = [str(drawn[place].id) for place in np.flatnonzero(marks).tolist()]
    return " or ".join(ids[:_MOST_NAMED] + ["..."] * (len(ids) > _MOST_NAMED))
