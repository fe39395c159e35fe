"""Calls of the CUDA driver that torch does not offer. Unlike the runtime's, a failed one leaves no error behind."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

_PORTABLE_AND_MAPPED = 3
_CAN_USE_HOST_POINTERS = 91  # CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM


class Driver:
    """For the context that torch uses on one GPU. Any thread may call it, and holds no GIL meanwhile."""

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
