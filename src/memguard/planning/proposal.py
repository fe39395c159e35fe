"""The plan that one rank proposes, in a form that ranks can merge with one all-reduce."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from memguard.memory.model import Floats


class Reason(IntEnum):
    """Why a plan moves. Where ranks differ, the first listed is given."""

    OTHER_PROCESS = 0
    RESTING_MEMORY = 1
    SHIFT = 2
    ALLOCATOR = 3
    RESUMED = 4
    OOM = 5
    OVER_BUDGET = 6
    GROWING = 7
    REFINED = 8

    @property
    def text(self) -> str:
        return (
            "memory outside this process's allocator changed",
            "the memory held between steps changed",
            "steps now need a different amount of memory",
            "the allocator's retries or fragmentation changed",
            "the run resumed",
            "a batch did not fit",
            "a batch peaked over the budget",
            "growing towards the budget",
            "the memory model improved",
        )[self]


@dataclass(frozen=True)
class Proposal:
    """Every field is such that the least over all ranks is the safe choice. Its size does not depend on the data."""

    #: For each bucket: the batch size at its usual shape, not rounded.
    sizes: Floats
    #: For each bucket: 0 where a batch was measured over the budget, so that any shrinking is due, else 1.
    slack: Floats
    reach_frames: Floats
    reach_tokens: Floats
    #: The fit's slopes from the first rank, and infinity from the others.
    slopes: Floats
    index_caps: Floats
    reach_size: float
    #: Negated, as are the next three, since the largest is the safe one.
    unfit_bytes: float
    margin: float
    measured_frames: float
    measured_tokens: float
    reason: float

    @staticmethod
    def length(buckets: int) -> int:
        return 4 * buckets + 18

    def to_array(self) -> Floats:
        return np.concatenate([np.atleast_1d(np.asarray(value, dtype=np.float64)) for value in vars(self).values()])

    @classmethod
    def from_array(cls, array: Floats, buckets: int) -> "Proposal":
        sizes, slack, frames, tokens, slopes, caps, rest = np.split(array, np.cumsum([*[buckets] * 4, 6, 6]))
        return cls(sizes, slack, frames, tokens, slopes, caps, *rest.tolist())
