"""Telling this process's share of a GPU from other processes'."""

import os
from collections.abc import Mapping
from contextlib import suppress

import pynvml


class Processes:
    """The processes on one GPU. NVML may be missing or refuse to answer; then nothing is known."""

    def __init__(self, uuid: str) -> None:
        self._handle = None
        self._started = False
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._started = True
            # Indices differ between NVML and CUDA, under CUDA_VISIBLE_DEVICES above all.
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")

    def outside_bytes(self, reserved_bytes: int) -> int | None:
        """What this process holds beyond its allocator's ``reserved_bytes``.

        The rest of the GPU's use is then others'. Their own entries are not used: they change between two calls, and
        NVML does not list the processes of other containers.
        """
        if self._handle is None:
            return None
        try:
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
        except pynvml.NVMLError:
            return None
        own_bytes = own_share({p.pid: p.usedGpuMemory or 0 for p in processes}, os.getpid(), reserved_bytes)
        return None if own_bytes is None else own_bytes - reserved_bytes

    def close(self) -> None:
        if self._started:
            self._handle, self._started = None, False
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()


def own_share(bytes_by_pid: Mapping[int, int], pid: int, reserved_bytes: int) -> int | None:
    """This process's entry. In a container NVML gives the host's ids: then take the smallest that is large enough."""
    if bytes_by_pid.get(pid, 0) > reserved_bytes:
        return bytes_by_pid[pid]
    return min((size for size in bytes_by_pid.values() if size > reserved_bytes), default=None)
