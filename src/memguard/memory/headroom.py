"""Keeping a little of a full GPU free, for all that allocates past torch.

A step that spills takes the GPU down to its last 2 MiB. cuFFT's plans and cuBLAS's handles then fail, and so does
loading a kernel on its first use. The driver never tries that again, so the failure has to be prevented.

A cap would do, but torch counts the host reserve against it, and allows none above the GPU's size. So a *spare* is held
outside torch while its allocator fills the GPU. Once the GPU is nearly full the spare is freed, and the allocator is
*frozen* by a cap of almost nothing: it goes on using its cache and the reserve, and takes no more of the GPU.
"""

import math
from collections.abc import Callable

import torch

from memguard.memory.meter import Headroom
from memguard.memory.nvidia import Driver
from memguard.units import MIB

_PART_BYTES = 128 * MIB
# Asking the driver takes longer than most operators. So it is asked once their results could have filled the GPU.
_BYTES_PER_ELEMENT = 16  # With room for scratch space.
# Before 2.10 a cap cannot be lifted again, so the spare is only lent to an operator that has failed.
_CAN_FREEZE = torch.__version__ >= "2.10"


class GpuHeadroom(Headroom):
    """The spare of a CUDA device. ``freeze(is_frozen)`` sets or lifts the cap."""

    def __init__(self, index: int, driver: Driver | None, freeze: Callable[[bool], None]) -> None:
        self._index, self._driver, self._freeze = index, driver, freeze
        self._parts: list[int] = []
        self._wanted_parts = 0
        self._is_frozen = False
        self._safe_elements = 0.0

    @property
    def spare_bytes(self) -> int:
        return len(self._parts) * _PART_BYTES

    def keep(self, size_bytes: int) -> None:
        self._wanted_parts = 0 if self._driver is None else -(-size_bytes // _PART_BYTES)
        self._thaw()

    def check(self, new_elements: float = math.inf) -> bool:
        self._safe_elements -= new_elements
        if self._safe_elements > 0 or not (self._wanted_parts and _CAN_FREEZE):
            return False
        free_bytes = torch.cuda.mem_get_info(self._index)[0]
        free_parts, self._safe_elements = free_bytes / _PART_BYTES, (free_bytes - 4 * _PART_BYTES) / _BYTES_PER_ELEMENT
        if self._is_frozen and free_parts > self._wanted_parts + 2:
            self._thaw()
            return True
        if not self._is_frozen and free_parts < 1:
            self._set_frozen(is_frozen=True)
            while self.lend():
                pass
        return False

    def lend(self) -> bool:
        if self._driver is None or not self._parts:
            return False
        self._driver.free(self._parts.pop())
        return True

    def _thaw(self) -> None:
        self._safe_elements = 0
        while self._driver and len(self._parts) < self._wanted_parts and (part := self._driver.allocate(_PART_BYTES)):
            self._parts.append(part)
        while len(self._parts) > self._wanted_parts:
            self.lend()
        self._set_frozen(is_frozen=False)

    def _set_frozen(self, *, is_frozen: bool) -> None:
        if is_frozen != self._is_frozen:
            self._is_frozen = is_frozen
            self._freeze(is_frozen)
