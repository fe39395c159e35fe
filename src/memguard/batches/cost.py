"""The memory model's formula, apart from its fitting, so that reading a dump does not import SciPy."""

from collections.abc import Sequence
from typing import Any, TypeVar

#: A number, or an array of them.
Size = TypeVar("Size", bound=Any)


def batch_terms(b: Size, t: Size, u: Size) -> tuple[Size, ...]:
    """``B, BT, BU, BT², BTU, BU²``, for B examples of T frames and U tokens."""
    return b, b * t, b * u, b * t * t, b * t * u, b * u * u


def example_cost(slopes: Sequence[float], frames: Size, tokens: Size) -> Any:
    """The bytes for one row of a batch, from the slopes of those terms."""
    b, bt, bu, btt, btu, buu = slopes
    return b + frames * (bt + btt * frames + btu * tokens) + tokens * (bu + buu * tokens)
