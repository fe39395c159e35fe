"""Ordering a failed batch's examples by what each costs."""

from collections.abc import Sequence

from memguard.batches.cost import example_cost
from memguard.batches.signature import Example


def example_bytes(example: Example, slopes: Sequence[float]) -> int | None:
    """What the memory model says that ``example`` needs in a batch of its own. None if it had learned no slope."""
    return round(example_cost(slopes, example.frames, example.tokens)) if any(slopes) else None


def costliest_first(examples: Sequence[Example], slopes: Sequence[float]) -> list[int]:
    """The rows. Without slopes, frames times tokens stands in for the cost, so that either can stand out."""

    def cost(row: int) -> tuple[int, int]:
        example = examples[row]
        return example_bytes(example, slopes) or 0, example.frames * (example.tokens + 1)

    return sorted(range(len(examples)), key=cost, reverse=True)
