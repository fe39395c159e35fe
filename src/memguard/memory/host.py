"""The host's RAM: how much of it is free, for this rank to take."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from memguard.units import GIB, KIB

_ASSUMED_FREE_BYTES = 4 * GIB  # Where there is no /proc.
_MEMINFO, _OWN_CGROUPS, _CGROUPS = Path("/proc/meminfo"), Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
#: The file with the limit, the file with the usage, and the lines of memory.stat with the cache that can be dropped.
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))
_V2 = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_LOCAL_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")


def available_host_bytes() -> int:
    """Free RAM, and what the kernel would take back from its caches. 0 where that is not known."""
    with suppress(OSError):
        if found := re.search(r"^MemAvailable:\s*(\d+) kB", _MEMINFO.read_text(), re.MULTILINE):
            return int(found[1]) * KIB
    return 0


def free_host_bytes() -> int:
    """This rank's share of the RAM that is free now, within every cgroup's limit."""
    free_bytes = min([available_host_bytes() or _ASSUMED_FREE_BYTES, *_free_in_cgroups()])
    return max(free_bytes, 0) // _local_ranks()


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
                yield free_bytes + sum(int(stats.get(name, 0)) for name in cache)


def _local_ranks() -> int:
    # Slurm writes "8(x2),4". Lightning's own launcher sets none of these, and under srun there may be one task a node.
    told = [int(found[0]) for name in _LOCAL_RANK_COUNTS if (found := re.match(r"\d+", os.environ.get(name, "")))]
    world_size = torch.distributed.get_world_size() if _is_distributed() else 1
    return max(*told, min(world_size, torch.cuda.device_count() or world_size), 1)


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
