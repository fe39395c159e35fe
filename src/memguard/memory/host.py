"""The host's RAM: how much of it a rank may take, and the buffers that hold offloaded tensors."""

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from memguard.units import GIB, KIB, MIB

_SHARE_OF_FREE_RAM = 0.5
_ASSUMED_FREE_BYTES = 4 * GIB  # Where there is no /proc.
_CHUNK_BYTES, _ALIGNMENT_BYTES = 128 * MIB, 512
_MEMINFO, _OWN_CGROUPS, _CGROUPS = Path("/proc/meminfo"), Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
#: The file with the limit, the file with the usage, and the line of memory.stat with the cache that can be dropped.
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_V2 = ("memory.max", "memory.current", "inactive_file")
_LOCAL_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")


def available_host_bytes() -> int:
    """Free RAM, and what the kernel would take back from its caches. 0 where that is not known."""
    with suppress(OSError):
        if found := re.search(r"^MemAvailable:\s*(\d+) kB", _MEMINFO.read_text(), re.MULTILINE):
            return int(found[1]) * KIB
    return 0


def default_host_bytes() -> int:
    """This rank's share of the RAM that is free now."""
    free_bytes = min([available_host_bytes() or _ASSUMED_FREE_BYTES, *_free_in_cgroups()])
    return int(_SHARE_OF_FREE_RAM * max(free_bytes, 0) / _local_ranks())


def _free_in_cgroups() -> Iterator[int]:
    """The room under each limit, from this process's cgroup up to the root, which in a container is its own."""
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, usage, cache = _V1 if controllers else _V2
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = _CGROUPS / controllers / group
            with suppress(OSError, ValueError):  # Not mounted, or the limit is "max".
                free_bytes = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stats = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                yield free_bytes + int(stats.get(cache, 0))


def _local_ranks() -> int:
    # Slurm writes "8(x2),4". Lightning's own launcher sets none of these, and under srun there may be one task a node.
    told = [int(found[0]) for name in _LOCAL_RANK_COUNTS if (found := re.match(r"\d+", os.environ.get(name, "")))]
    world_size = torch.distributed.get_world_size() if _is_distributed() else 1
    return max(*told, min(world_size, torch.cuda.device_count() or world_size), 1)


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class _Extent(NamedTuple):
    chunk: int
    start: int
    stop: int


class HostCopy:
    """Room on the host for one storage, in several parts. It returns to the buffers when nothing refers to it."""

    def __init__(self, parts: list[Tensor], extents: list[_Extent], returned: deque[_Extent]) -> None:
        self._parts, self._extents, self._returned = parts, extents, returned

    def __del__(self) -> None:
        self._returned.extend(self._extents)

    def pair_with(self, data: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each part, and the bytes of ``data`` that belong in it."""
        for part in self._parts:
            yield part[: len(data)], data[: len(part)]
            data = data[len(part) :]


class HostBuffers:
    """At most ``max_bytes`` of RAM, taken when first needed and then reused.

    torch rounds each pinned allocation up to a power of two and keeps it. So this takes chunks of such sizes, and
    spreads a storage over whichever parts of them are free.
    """

    def __init__(self, max_bytes: int | None, *, pinned: bool) -> None:
        self._given_max_bytes = self._max_bytes = max_bytes
        self._is_pinned = pinned
        self._chunks: dict[int, Tensor] = {}
        self._chunk_ids = count()
        self._free: list[_Extent] = []
        # A copy may die in any thread, and in the middle of take().
        self._returned: deque[_Extent] = deque()

    @property
    def max_bytes(self) -> int:
        if self._max_bytes is None:  # Found late, when the data loader's workers have taken their share.
            self._max_bytes = default_host_bytes()
        return self._max_bytes

    @property
    def reserved_bytes(self) -> int:
        return sum(len(chunk) for chunk in self._chunks.values())

    @property
    def used_bytes(self) -> int:
        self._collect()
        return self.reserved_bytes - sum(extent.stop - extent.start for extent in self._free)

    def take(self, size_bytes: int) -> HostCopy | None:
        """None if that much more would pass the bound, or the host refuses it."""
        size_bytes += -size_bytes % _ALIGNMENT_BYTES
        wanted_bytes = self.used_bytes + size_bytes
        if wanted_bytes > self.max_bytes:
            return None
        while self.reserved_bytes < wanted_bytes:
            if not self._grow():
                return None
        extents = []
        while size_bytes:
            chunk, start, stop = self._free.pop(0)
            end = min(stop, start + size_bytes)
            extents.append(_Extent(chunk, start, end))
            size_bytes -= end - start
            if end < stop:
                self._free.insert(0, _Extent(chunk, end, stop))
        return HostCopy([self._chunks[chunk][start:stop] for chunk, start, stop in extents], extents, self._returned)

    def release(self) -> None:
        """Give back every chunk that holds nothing."""
        self._collect()
        empty = {chunk for chunk, start, stop in self._free if stop - start == len(self._chunks[chunk])}
        self._free = [extent for extent in self._free if extent.chunk not in empty]
        self._chunks = {key: chunk for key, chunk in self._chunks.items() if key not in empty}
        if not self._chunks:
            self._max_bytes = self._given_max_bytes
        if empty and self._is_pinned:
            torch.cuda.synchronize()  # torch keeps a block that a copy may still use.
            torch._C._host_emptyCache()

    def _grow(self) -> bool:
        size_bytes = min(_CHUNK_BYTES, 1 << (self.max_bytes - self.reserved_bytes).bit_length() - 1)
        try:
            chunk = torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=self._is_pinned)
        except RuntimeError:
            self._max_bytes = self.reserved_bytes
            return False
        self._chunks[key := next(self._chunk_ids)] = chunk
        self._free.append(_Extent(key, 0, size_bytes))
        return True

    def _collect(self) -> None:
        if not self._returned:
            return
        returned = [self._returned.pop() for _ in range(len(self._returned))]
        merged: list[_Extent] = []
        for extent in sorted(self._free + returned):
            if merged and (merged[-1].chunk, merged[-1].stop) == (extent.chunk, extent.start):
                merged[-1] = merged[-1]._replace(stop=extent.stop)
            else:
                merged.append(extent)
        self._free = merged
