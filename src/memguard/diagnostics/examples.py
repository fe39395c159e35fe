"""The examples of a batch that did not fit: their ids, which cost most, and which are unlike the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median_low, quantiles
from typing import Any

import numpy as np

from memguard.batches.signature import Example, Signature
from memguard.formats.incident import Incident

_MOST_MATCHED, _MOST_NAMED, _LONGEST_ID = 4096, 8, 300
_ENOUGH_HISTORY, _RATE_FACTOR = 8, 4
# In the logarithm of a length: how far speed perturbation moves frames, and a tokenizer tokens.
_LOOSE_SLACK = np.array([0.25, 0.5])


def with_ids(rows: Sequence[Example], drawn: Sequence[Example]) -> tuple[Example, ...]:
    """A dataset may reorder its rows and count in other units, so they are matched by their relative lengths.

    A row that could be one of several gets all their ids, joined by "or": a wrong one would blame a sound example.
    """
    if len(rows) != len(drawn) or len(rows) > _MOST_MATCHED or all(row.id is not None for row in rows):
        return tuple(rows)
    from scipy.optimize import linear_sum_assignment  # The commands do without it.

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


def _lengths(examples: Sequence[Example]) -> np.ndarray:
    return np.array([(example.frames, example.tokens) for example in examples], dtype=np.float64)


def _relative(lengths: np.ndarray) -> np.ndarray:
    logarithms = np.log(np.maximum(lengths, 1))
    relative: np.ndarray = logarithms - np.median(logarithms, axis=0)
    return relative


def _sortedness(lengths: np.ndarray) -> np.ndarray:
    """For frames and tokens, whether they ascend, and whether they descend. Equal lengths do neither."""
    steps = np.diff(lengths, axis=0)
    sortedness: np.ndarray = np.array([(steps >= 0).all(axis=0), (steps <= 0).all(axis=0)]) & steps.any(axis=0)
    return sortedness


def _either(drawn: Sequence[Example], marks: np.ndarray) -> str:
    ids = [str(drawn[place].id) for place in np.flatnonzero(marks).tolist()]
    return " or ".join(ids[:_MOST_NAMED] + ["..."] * (len(ids) > _MOST_NAMED))


def name_of(row: int, example: Example) -> str:
    return f"example {row}" if example.id is None else f"example {row} (id {example.id[:_LONGEST_ID]})"


def example_bytes(example: Example, slopes: Sequence[float]) -> int | None:
    """What the memory model says that ``example`` needs in a batch of its own. None if it had learned no slope."""
    return round(Signature.holding([example]).cost(slopes)) if any(slopes) else None


def costliest_first(examples: Sequence[Example], slopes: Sequence[float]) -> list[int]:
    """The rows. Without slopes, frames times tokens stands in for the cost, so that either can stand out."""

    def cost(row: int) -> tuple[int, int]:
        example = examples[row]
        return example_bytes(example, slopes) or 0, example.frames * (example.tokens + 1)

    return sorted(range(len(examples)), key=cost, reverse=True)


@dataclass(frozen=True)
class Outlier:
    """An example that is to blame."""

    row: int
    #: Its transcript is far too long for its audio. Otherwise the example is only long.
    is_dense: bool
    #: Completes "example N ...".
    evidence: str


def find_outliers(incident: Incident) -> list[Outlier]:
    """The rows that are far past their batch and the run so far. Users filter on them, so doubtful ones stay out."""
    examples, past = incident.examples, [step.signature for step in incident.history]
    if len(examples) + len(past) < 2 or not examples:
        return []
    unit = incident.signature.unit if incident.signature else "frames"
    found = {
        outlier.row: outlier
        for outlier in (
            *_long([e.tokens for e in examples], [size.tokens for size in past], "tokens"),
            *_long([e.frames for e in examples], [size.frames for size in past], unit),
            *_dense(incident, past, unit),
        )
    }
    return sorted(found.values(), key=lambda one: (one.row not in incident.failed_alone, -examples[one.row].tokens))


def _dense(incident: Incident, past: list[Signature], unit: str) -> Iterator[Outlier]:
    sizes: list[Example | Signature] = [*incident.examples, *past]
    usual_rate = median_low([size.tokens / size.frames for size in sizes if size.frames] or [0.0])
    usual_tokens = median_low(size.tokens for size in past or sizes)
    scale = incident.frames_per_second or (16_000 if unit == "samples" else 100)
    per = "a second" if incident.frames_per_second else f"per {scale:,} {unit}"
    for row, example in enumerate(incident.examples):
        rate = example.tokens / max(example.frames, 1)
        has_input = example.sources or not example.extents  # A conversation may be text alone.
        if usual_rate and has_input and rate > _RATE_FACTOR * usual_rate and example.tokens > 2 * usual_tokens:
            yield Outlier(
                row, True, f"has {_figure(rate * scale)} tokens {per}; the usual is {_figure(usual_rate * scale)}"
            )


def _long(lengths: list[int], past: list[int], unit: str) -> Iterator[Outlier]:
    """At most half of a batch, with a gap below them. A batch of long examples is cured by a smaller one."""
    factor = 2 if len(past) >= _ENOUGH_HISTORY else 4
    usual = quantiles(past, n=20, method="inclusive")[-1] if len(past) >= _ENOUGH_HISTORY else max(past, default=0)
    ranked = [*sorted(lengths, reverse=True), 0]
    gaps = [n for n in range(1, max(len(lengths) // 2, 1) + 1) if ranked[n - 1] > factor * max(ranked[n], usual) > 0]
    for row, length in enumerate(lengths):
        if gaps and length >= ranked[gaps[-1] - 1]:
            others = f"95% of recent batches have at most {usual:.0f}"
            if len(past) < _ENOUGH_HISTORY:
                others = f"most others have at most {max(usual, median_low(lengths) * (len(lengths) > 1)):.0f}"
            yield Outlier(row, False, f"has {length} {unit}; {others}")


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"
