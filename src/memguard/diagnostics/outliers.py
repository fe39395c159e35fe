"""The examples of a failed batch: which cost most, and which are unlike the rest."""

from collections.abc import Sequence
from statistics import median_low

import numpy as np

from memguard.batches.signature import Example, Signature
from memguard.formats.incident import Incident

_ENOUGH_HISTORY = 8
_RATE_FACTOR = 4


def name_of(row: int, example: Example) -> str:
    return f"example {row}" if example.id is None else f"example {row} (id {example.id})"


def example_bytes(example: Example, slopes: Sequence[float]) -> int | None:
    """What the memory model says that ``example`` needs in a batch of its own. None if it had learned no slope."""
    return round(Signature.holding([example]).cost(slopes)) if any(slopes) else None


def costliest_first(examples: Sequence[Example], slopes: Sequence[float]) -> list[int]:
    """The rows. Without slopes, frames times tokens stands in for the cost, so that either can stand out."""

    def cost(row: int) -> tuple[int, int]:
        example = examples[row]
        return example_bytes(example, slopes) or 0, example.frames * (example.tokens + 1)

    return sorted(range(len(examples)), key=cost, reverse=True)


def find_outliers(incident: Incident) -> dict[int, str]:
    """Each row that is far past its batch and the run so far, with the sentence that shows it."""
    examples, past = incident.examples, [step.signature for step in incident.history]
    if len(examples) + len(past) < 2 or not examples:
        return {}
    unit = incident.signature.unit if incident.signature else "frames"
    middle_frames, middle_tokens = median_low(e.frames for e in examples), median_low(e.tokens for e in examples)
    sizes: list[Example | Signature] = [*examples, *past]
    rates = [size.tokens / size.frames for size in sizes if size.frames]
    usual_rate = median_low(rates) if rates else 0.0
    # A sampler puts like examples together, so a batch is compared with its own median only until there is a history.
    if len(past) >= _ENOUGH_HISTORY or len(examples) == 1:
        factor = 2 if len(past) >= _ENOUGH_HISTORY else 4
        long_frames, long_tokens = np.quantile([(size.frames, size.tokens) for size in past], 0.95, axis=0)
        others = "95% of recent batches have at most"
    else:
        factor, others = 4, "most others have at most"
        long_frames = max([middle_frames, *(size.frames for size in past)])
        long_tokens = max([middle_tokens, *(size.tokens for size in past)])
    usual_tokens = median_low([size.tokens for size in past]) if past else middle_tokens
    scale = incident.frames_per_second or (16_000 if unit == "samples" else 100)
    per = "a second" if incident.frames_per_second else f"per {scale:,} {unit}"

    dense, long = {}, {}
    for row, example in enumerate(examples):
        rate = example.tokens / max(example.frames, 1)
        has_input = example.sources or not example.extents  # A conversation may be text alone.
        if usual_rate and has_input and rate > _RATE_FACTOR * usual_rate and example.tokens > 2 * usual_tokens:
            dense[row] = f"has {_figure(rate * scale)} tokens {per}; the usual is {_figure(usual_rate * scale)}"
        elif example.frames > factor * long_frames:
            long[row] = f"has {example.frames} {unit}; {others} {long_frames:.0f}"
        elif long_tokens and example.tokens > factor * long_tokens:
            long[row] = f"has {example.tokens} tokens; {others} {long_tokens:.0f}"
    if len(long) > max(len(examples) / 2, 1):  # A batch of long examples, which a smaller batch cures.
        long = {row: text for row, text in long.items() if row in incident.failed_alone}
    return {row: f"{name_of(row, examples[row])} {text}" for row, text in (dense | long).items()}


def is_ordinary(incident: Incident, row: int) -> bool:
    """Whether this example is no larger than is usual: in the batches that fitted, or before any has, in its own."""
    example = incident.examples[row]
    sizes = [step.signature for step in incident.history] or incident.examples
    slack = 1.0 if incident.history else 1.25
    usual_frames, usual_tokens = median_low(s.frames for s in sizes), median_low(s.tokens for s in sizes)
    return example.frames <= slack * usual_frames and example.tokens <= slack * usual_tokens


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"
