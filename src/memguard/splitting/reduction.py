"""How much each micro-batch's loss, or any other number that the step gives, counts towards the whole batch's."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from memguard.batches.signature import Example
from memguard.errors import MemGuardError
from memguard.splitting.microbatches import Microbatch

#: One of ``REDUCTIONS``, or the user's function, which gives a micro-batch's weight.
Reduction = str | Callable[[Any], float]

#: What an example weighs in each kind of mean, and its name in a notice.
_MEANS: dict[str, tuple[Callable[[Example], float], str]] = {
    "mean": (lambda example: 1, "a mean over examples"),
    "token_mean": (lambda example: example.tokens, "a mean over tokens"),
    "frame_mean": (lambda example: example.frames, "a mean over the input's length"),
    "segment_mean": (lambda example: example.segments, "a mean over supervisions"),
    "token_mean-1": (lambda example: max(example.tokens - 1, 0), "a mean over all tokens but the first"),
    "token_mean+1": (lambda example: example.tokens + 1, "a mean over tokens and an end mark"),
    "frame_mean-1": (lambda example: max(example.frames - 1, 0), "a mean over all input positions but the first"),
}
#: Of those that fit alike, the first is taken.
REDUCTIONS: tuple[Reduction, ...] = (*_MEANS, "sum")


def weights_of(reduction: Reduction, whole: Microbatch, parts: Sequence[Microbatch]) -> list[float]:
    """The factors with which the values of ``parts`` add up to that of ``whole``."""
    if reduction == "sum":
        return [1.0] * len(parts)
    if callable(reduction):
        total, *weights = (_weigh(reduction, part) for part in (whole, *parts))
    else:
        has_tokens = any(example.tokens for example in whole.examples)  # In a batch of text alone, they are its frames.
        weigh, _ = _MEANS["frame_mean" if reduction == "token_mean" and not has_tokens else reduction]
        weights = [sum(map(weigh, part.examples)) for part in parts]
        total = sum(weights)
    return [weight / total if total else 1 / len(parts) for weight in weights]


def differ(weights: Sequence[float], others: Sequence[float], tolerance: float) -> bool:
    return any(not math.isclose(a, b, rel_tol=tolerance) for a, b in zip(weights, others, strict=True))


def nearest(errors: dict[Reduction, float]) -> Reduction:
    """The first whose error is the least, but for rounding."""
    least = min(errors.values())
    return next(reduction for reduction, error in errors.items() if error <= max(1.2 * least, 1e-6))


def described(reduction: Reduction) -> str:
    if callable(reduction):
        return "weighed by your function"
    return f'{"a sum" if reduction == "sum" else _MEANS[reduction][1]} ("{reduction}")'


def _weigh(function: Callable[[Any], float], part: Microbatch) -> float:
    weight = float(function(part.build()))
    if not 0 <= weight < math.inf:
        raise MemGuardError(f"loss_reduction returned {weight}. It must return a weight, such as a token count.")
    return weight
