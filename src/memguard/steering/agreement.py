"""Checking that the ranks' samplers stay in step."""

import numpy as np

from memguard.errors import MemGuardError
from memguard.memory.model import Floats
from memguard.ranks import RankGroup

_FAR_STEPS = 7


def agreed_minimum(group: RankGroup, values: Floats, checksum: int, sampler_name: str) -> Floats:
    """The minimum of each value over all ranks, whose ``checksum`` of their data must be the same."""
    message = group.minimum(np.append(values, [checksum, -checksum]))
    if message[-2] != -message[-1]:
        raise MemGuardError(
            f"The ranks' {sampler_name}s do not see the same data in the same order, so examples would be lost and "
            "others repeated. Give all ranks the same data, seed and arguments, and seed any random.Random that "
            "shuffles the data; or, if each reads its own share, pass world_size=1 and rank=0."
        )
    return message[:-2]


class EndOfDataCheck:
    """Ranks that each read their own data may run out at different steps, and DDP would then hang without a word."""

    def __init__(self, group: RankGroup, sampler_name: str) -> None:
        self._group, self._name = group, sampler_name
        self._wait_steps, self._is_midway = 0, False

    def check(self, *, is_near_end: bool, is_at_end: bool) -> None:
        """Call at every step. Ranks talk now and then, and at every step once one of them may be near its end."""
        self._is_midway = not is_at_end
        if self._wait_steps:
            self._wait_steps -= 1
            return
        flags = np.array([not is_near_end, not is_at_end, is_at_end], float)
        none_near, none_at_end, all_at_end = self._group.minimum(flags)
        self._wait_steps = _FAR_STEPS if none_near else 0
        if not none_at_end and not all_at_end:
            raise self._uneven()

    def check_was_agreed(self) -> None:
        """Call when the data end. If that was not seen a step ahead, the other ranks are already in their next."""
        if self._is_midway:
            raise self._uneven()

    def _uneven(self) -> MemGuardError:
        return MemGuardError(
            f"One rank's {self._name} is out of data while others have more, and DDP would hang. With batch sizes "
            "that follow memory, equal shares do not take equal steps. Give every rank all the data and leave "
            "world_size and rank out; or repeat each share endlessly, and stop at a number of steps."
        )
