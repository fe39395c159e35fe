"""The peers' search for the largest value that fits: double or halve, then bisect to within 5%."""

import math
from collections.abc import Callable

_TOLERANCE = 1.05


def bisect(fits: Callable[[int], bool], start: int) -> tuple[int, int]:
    """The largest value found to fit, which is 0 if none does, and the smallest found not to."""
    good, bad, value = 0, 0, start
    while not bad or bad > max(good + 1, good * _TOLERANCE):
        good, bad = (value, bad) if fits(value) else (good, value)
        value = (good + bad) // 2 if bad else 2 * good
    return good, bad


def largest(trial: Callable[[int], float | None], start: int, guess: float) -> int:
    """The answer of ``bisect``, in fewer trials. A trial gives the share of memory that it took, or None on an OOM.

    What lies under a value that fitted fits too, and what lies over one that failed fails. So it is enough to try the
    two values at which the bisection ends. A wrong ``guess`` of where that is costs trials, and changes no answer.
    """
    passed, failed = 0, math.inf

    def is_expected(value: int) -> bool:
        return value <= passed or (value < failed and value <= guess)

    while True:
        good, bad = bisect(is_expected, start)
        if good <= passed and bad >= failed:
            return good
        value = good if good > passed else bad
        if (share := trial(value)) is not None:
            passed, guess = value, 0.99 * value / share
        else:
            failed, guess = value, min(guess, (max(passed, 0.6 * value) + value) / 2)
