"""Finding the largest ``max_duration`` that fits as one would without memguard: by trying."""

from collections.abc import Callable

from benchmarks.lengths import FRAMES_PER_SECOND, Lengths
from benchmarks.trial import Trial
from benchmarks.workloads import Workload
from memguard.memory.meter import Meter


def largest_max_duration(model: Workload, lengths: Lengths, meter: Meter) -> float:
    """The seconds in the largest batch of the worst shape, the most frames by the most tokens, that can be trained.

    Where not even one such example fits, the longest utterances are passed over until one does.
    """
    trial = Trial(model, meter)

    def fits(batch: list[tuple[int, int]]) -> bool:
        if (share := trial(batch)) is None:
            meter.release_cache()
        return share is not None

    longest_first, passed_over = lengths[lengths[:, 0].argsort()[::-1]], 0
    while passed_over < len(lengths):
        frames, tokens = longest_first[passed_over:].max(axis=0).tolist()
        if size := _largest(lambda size, shape=(frames, tokens): fits([shape] * size)):
            return size * frames / FRAMES_PER_SECOND
        passed_over = 2 * passed_over + 1
    raise ValueError("Not even a batch of one fits. Raise the memory limit.")


def _largest(fits: Callable[[int], bool]) -> int:
    good, bad = 0, 1
    while fits(bad):
        good, bad = bad, 2 * bad
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if fits(middle) else (good, middle)
    return good
