"""A meter for the CPU, so that tests and the demo meet real out-of-memory errors without a GPU."""

import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

# The one way to see every operator, backward included. It is documented, but has no public home.
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from memguard.memory.meter import GpuMemory, Reading
from memguard.memory.operators import around_resize, is_collective
from memguard.units import format_bytes

_BLOCK_BYTES = 512  # The CUDA allocator's granularity.


class CpuMeter:
    """Counts the bytes of live tensors, and raises ``torch.OutOfMemoryError`` past its capacity.

    It sees what operators return, and storages that are resized. Scratch space inside an operator is not counted.
    """

    name = "CPU meter"
    has_expandable_segments = False

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._live_bytes = self._peak_bytes = self._ooms = 0
        self._sizes: dict[int, int] = {}
        self._finalizers: dict[int, weakref.ref[Any]] = {}

    def read(self) -> Reading:
        return Reading(self._live_bytes, self._live_bytes, self._peak_bytes, self._peak_bytes, ooms=self._ooms)

    def reset_peak(self) -> None:
        self._peak_bytes = self._live_bytes

    def gpu(self, reserved_bytes: int) -> GpuMemory:
        return GpuMemory(self._capacity_bytes)

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self.count(tensor, is_new=True, enforce=False)

    @contextmanager
    def watching(self, batch: Iterable[Tensor]) -> Iterator[None]:
        # The batch is charged only for now, like the copy that a GPU would get: its owner may keep it for good.
        batch_bytes = sum(_round(tensor.nbytes) for tensor in batch if tensor.layout == torch.strided)
        self._charge(batch_bytes, enforce=False)
        try:
            with _CountOutputs(self), around_resize(self._resize):
                yield
        finally:
            self._live_bytes -= batch_bytes

    def unwatched(self) -> AbstractContextManager[object]:
        return _disable_current_modes()

    def stopwatch(self) -> "_Stopwatch":
        return _Stopwatch()

    def is_alive(self) -> bool:
        return True

    def release_cache(self) -> None:
        pass

    def mend_cache(self) -> None:
        pass

    def fit_cache(self, size_bytes: int) -> None:
        pass

    def record_history(self) -> None:
        pass

    def snapshot(self) -> None:
        return None

    def close(self) -> None:
        self._finalizers.clear()

    def count(self, tensor: Tensor, *, is_new: bool, enforce: bool = True) -> None:
        """Charge for a new storage, or for the growth of a known one."""
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            for name in tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ():
                if isinstance(inner := getattr(tensor, name), Tensor):  # Such as a DTensor's local tensor.
                    self.count(inner, is_new=is_new, enforce=enforce)
        elif tensor.layout == torch.strided and not tensor.is_meta:
            storage = tensor.untyped_storage()
            if is_new or id(storage) in self._sizes:
                self._set_size(storage, storage.nbytes(), enforce=enforce)

    def _resize(self, resize: Callable[[], Any], storage: UntypedStorage, size_bytes: int) -> Any:
        if storage.device.type == "cpu" and (id(storage) in self._sizes or storage.nbytes() == 0):
            self._set_size(storage, size_bytes, enforce=True)
        return resize()

    def _set_size(self, storage: UntypedStorage, size_bytes: int, *, enforce: bool) -> None:
        size_bytes, known_bytes = _round(size_bytes), self._sizes.get(key := id(storage))
        if size_bytes == known_bytes:
            return
        self._charge(size_bytes - (known_bytes or 0), enforce=enforce)
        if known_bytes is None:
            self._finalizers[key] = weakref.ref(storage, partial(self._free, key))
        self._sizes[key] = size_bytes

    def _charge(self, size_bytes: int, *, enforce: bool) -> None:
        free_bytes = self._capacity_bytes - self._live_bytes
        if enforce and size_bytes > max(free_bytes, 0):
            self._ooms += 1
            raise torch.OutOfMemoryError(
                f"CPU meter out of memory. Tried to allocate {_as_torch_prints(size_bytes)}. The meter has a total "
                f"capacity of {_as_torch_prints(self._capacity_bytes)} of which {_as_torch_prints(max(free_bytes, 0))} "
                f"is free. Of the allocated memory {_as_torch_prints(self._live_bytes)} is allocated by PyTorch, and "
                "0 bytes is reserved by PyTorch but unallocated."
            )
        self._live_bytes += size_bytes
        self._peak_bytes = max(self._peak_bytes, self._live_bytes)

    def _free(self, key: int, _: object) -> None:
        self._finalizers.pop(key, None)
        self._live_bytes -= self._sizes.pop(key)


class _Stopwatch:
    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._seconds: float | None = None

    def stop(self) -> None:
        self._seconds = time.perf_counter() - self._started

    def seconds(self) -> float | None:
        return self._seconds


class _CountOutputs(TorchDispatchMode):
    def __init__(self, meter: CpuMeter) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._meter = meter

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise the mode's presence turns torch.compile off.
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if result is None and func.__name__.startswith("_foreach_"):  # Under a mode it would not count its edits.
            torch.autograd.graph.increment_version(args[0])
        is_view, is_new, enforce = _traits(func)
        if is_view:
            return result
        for output in result if isinstance(result, tuple | list) else (result,):
            for tensor in output if isinstance(output, list) else (output,):
                if isinstance(tensor, Tensor):
                    self._meter.count(tensor, is_new=is_new, enforce=enforce)
        return result


@cache
def _traits(operator: Any) -> tuple[bool, bool, bool]:
    """Whether its results are only views, whether they are new memory, and whether it may fail for want of that."""
    if operator is torch.ops.aten.lift_fresh.default:  # torch.tensor(...) shows up only as this.
        return False, True, True
    # An operator's schema is the only record of what its results alias. One that writes in place may resize.
    aliases = [result.alias_info for result in operator._schema.returns]
    is_view = all(alias is not None and not alias.is_write for alias in aliases)
    # On a GPU a collective fails before it has sent anything, and this one is already sent.
    return is_view, all(alias is None for alias in aliases), not is_collective(operator)


def _round(size_bytes: int) -> int:
    return -(-size_bytes // _BLOCK_BYTES) * _BLOCK_BYTES


def _as_torch_prints(size_bytes: int) -> str:
    return format_bytes(size_bytes, decimals=2).replace(" B", " bytes")
