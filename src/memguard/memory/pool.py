"""One stretch of pinned host memory that torch's CUDA allocator falls back to.

The allocator asks a pool that is marked ``use_on_oom`` for a block when the GPU has none, with these rules:

1. It takes only from segments that the pool already has, so the pool is filled ahead.
2. A segment serves one stream, and either requests of up to 1 MiB or larger ones. A request must fit one segment.
3. No counter tells that the pool was used. A request is served from the start of a free block, so a mark is put there.
"""

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from memguard.memory.allocator import fixed_segments
from memguard.memory.driver import Driver
from memguard.units import MIB

SEGMENT_BYTES, LEAST_LARGE_BYTES = 2 * MIB, 20 * MIB
_MARK = 0x6D656D6775617264


class _Segments:
    """The allocator behind every pool. It hands out the stretch that is being filled, and frees nothing."""

    def __init__(self) -> None:
        self.free = range(0)
        self._allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)(self._take)
        # Any C function will do for freeing. One in Python would wait for the GIL under the allocator's lock.
        self._functions = self._allocate, ctypes.CDLL(None).getpid
        addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in self._functions)
        self.allocator = torch._C._cuda_customAllocator(*addresses)  # type: ignore[arg-type]

    def _take(self, size_bytes: int, device: int, stream: int) -> int | None:
        if size_bytes > len(self.free):
            return None
        address, self.free = self.free.start, self.free[size_bytes:]
        return address


#: Made on first use and never freed, since the allocator keeps the addresses of its functions.
_segments: list[_Segments] = []


class HostPool:
    """Making one pins its memory, which any thread may do. Raises ``OSError`` if the host or the driver refuses."""

    def __init__(self, driver: Driver, index: int, size_bytes: int) -> None:
        self.size_bytes, self._driver, self._index = size_bytes, driver, index
        memory = mmap.mmap(-1, size_bytes + SEGMENT_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_DONTFORK)  # Or each new DataLoader worker would copy it.
        with suppress(OSError):  # The kernel has no huge pages, which pin twice as fast.
            memory.madvise(mmap.MADV_HUGEPAGE)
        words = np.frombuffer(memory, np.int64)
        self._words = words[-words.ctypes.data % SEGMENT_BYTES // 8 :][: size_bytes // 8]
        self.addresses = range(self._words.ctypes.data, self._words.ctypes.data + size_bytes)
        torch.from_numpy(self._words[:: mmap.PAGESIZE // 8]).zero_()  # All cores touch pages faster than the driver.
        if not driver.pin(self.addresses.start, size_bytes):
            raise OSError("the CUDA driver refused to pin it")
        self.pool: Any = None
        self._marks = np.zeros(0, np.intp)

    def fill(self, segments: Sequence[tuple[int, int]]) -> None:
        """Give the allocator these segments, each a stream and a size. It raises the allocator's peaks."""
        _segments[:] = _segments or [_Segments()]
        _segments[0].free = self.addresses
        self.pool, blocks = torch.cuda.MemPool(_segments[0].allocator, use_on_oom=True), []
        try:
            with fixed_segments(), torch.cuda.use_mem_pool(self.pool, self._index):
                for stream, size_bytes in segments:
                    requests = [MIB, MIB] if size_bytes == SEGMENT_BYTES else [size_bytes]
                    blocks += [torch.cuda.caching_allocator_alloc(each, self._index, stream) for each in requests]
        finally:
            _segments[0].free = range(0)
            for block in blocks:
                torch.cuda.caching_allocator_delete(block)
        self.mark()

    @property
    def was_used(self) -> bool:
        """Since ``mark``. It shows only once the device has written there."""
        return bool((self._words[self._marks] != _MARK).any())

    def mark(self) -> bool:
        """Call while the device has no work in this pool. Returns whether the pool holds no tensor."""
        free, is_empty = [], True
        for segment in self.pool.snapshot():
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] == "inactive":
                    free.append((address - self.addresses.start) // 8)
                else:
                    is_empty = False
                address += block["size"]
        self._marks = np.array(free, np.intp)
        self._words[self._marks] = _MARK
        return is_empty

    def close(self) -> None:
        """Call only if it holds no tensor. The memory goes with the last reference to this object."""
        self.pool = None
        self._driver.unpin(self.addresses.start)
