"""What NVIDIA's own libraries offer and torch does not: the CUDA driver's calls, and NVML's list of processes."""

import ctypes
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

import pynvml

_PORTABLE_AND_MAPPED = 3
_CAN_USE_HOST_POINTERS = 91  # CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM


class Driver:
    """The CUDA driver, in the context that torch uses on one GPU. Any thread may call it, and holds no GIL meanwhile.

    Unlike a failed call of the runtime, one of the driver leaves no error behind.
    """

    def __init__(self, index: int) -> None:
        self._cuda, self._device, self._context = ctypes.CDLL("libcuda.so.1"), c_int(), c_void_p()
        self._cuda.cuDeviceGet(byref(self._device), index)
        self._cuda.cuDevicePrimaryCtxRetain(byref(self._context), self._device)

    @property
    def can_use_host_pointers(self) -> bool:
        """Whether kernels reach pinned memory at the address that the host has for it."""
        answer = c_int()
        self._cuda.cuDeviceGetAttribute(byref(answer), _CAN_USE_HOST_POINTERS, self._device)
        return bool(answer.value)

    def pin(self, address: int, size_bytes: int) -> bool:
        with self._current():
            return not self._cuda.cuMemHostRegister_v2(
                c_void_p(address), c_size_t(size_bytes), c_uint(_PORTABLE_AND_MAPPED)
            )

    def unpin(self, address: int) -> None:
        with self._current():
            self._cuda.cuMemHostUnregister(c_void_p(address))

    def allocate(self, size_bytes: int) -> int | None:
        """Memory of the GPU that torch knows nothing of. None if there is not so much."""
        address = c_uint64()
        with self._current():
            return None if self._cuda.cuMemAlloc_v2(byref(address), c_size_t(size_bytes)) else address.value

    def free(self, address: int) -> None:
        with self._current():
            self._cuda.cuMemFree_v2(c_uint64(address))

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._cuda.cuCtxPushCurrent_v2(self._context)
        try:
            yield
        finally:
            self._cuda.cuCtxPopCurrent_v2(byref(c_void_p()))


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
