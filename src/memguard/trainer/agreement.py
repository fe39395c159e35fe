"""Agreeing with the other ranks, by messages of a fixed size."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from memguard.errors import MemGuardError
from memguard.memory.model import Floats

_FAR_STEPS = 7


class Agreement:
    def __init__(self, name: str) -> None:
        self._name = name
        # On the host, so that no step has to wait for its device.
        self._group: Any = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")

    def least(self, values: Floats, same: int) -> Floats:
        """The least of each value over all ranks. ``same`` is a checksum that must not differ between them."""
        message = torch.from_numpy(np.append(values, [same, -same]))
        dist.all_reduce(message, op=dist.ReduceOp.MIN, group=self._group)
        if message[-2] != -message[-1]:
            raise MemGuardError(
                f"The ranks' {self._name}s do not see the same data in the same order, so examples would be lost and "
                "others repeated. Give all ranks the same data, seed and arguments; or, if each reads its own share, "
                "pass world_size=1 and rank=0."
            )
        least: Floats = message[:-2].numpy()
        return least


class FinishLine:
    """Ranks that each read their own data may run out at different steps, and DDP would then hang without a word."""

    def __init__(self, name: str) -> None:
        self._name, self._agreement = name, Agreement(name)
        self._wait_steps, self._is_midway = 0, False

    def check(self, *, is_near: bool, is_there: bool) -> None:
        """Call at every step. Ranks talk now and then, and at every step once one of them may be near its end."""
        self._is_midway = not is_there
        if self._wait_steps:
            self._wait_steps -= 1
            return
        none_near, none_there, all_there = self._agreement.least(
            np.array([not is_near, not is_there, is_there], float), 0
        )
        self._wait_steps = _FAR_STEPS if none_near else 0
        if not none_there and not all_there:
            raise self._uneven()

    def check_was_agreed(self) -> None:
        """Call when the data end. If that was not seen a step ahead, the other ranks are already in their next."""
        if self._is_midway:
            raise self._uneven()

    def _uneven(self) -> MemGuardError:
        return MemGuardError(
            f"One rank's {self._name} is out of data while others have more, and DDP would hang. With batch sizes "
            "that follow memory, equal shares do not take equal steps. Give every rank all the data and leave "
            "world_size and rank out; or repeat each share endlessly, and set max_steps."
        )
