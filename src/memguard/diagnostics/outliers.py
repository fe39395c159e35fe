"""The examples of a failed batch: which cost most, and which are unlike the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low, quantiles

from memguard.batches.signature import Example, Signature
from memguard.formats.incident import Incident

_ENOUGH_HISTORY = 8
_RATE_FACTOR = 4
_LONGEST_ID = 300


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
