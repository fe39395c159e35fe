"""A meter for the CPU, so that tests and the demo meet real out-of-memory errors without a GPU."""

import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from memguard.memory.footprint import storages_of
from memguard.memory.meter import GpuMemory, Meter, Reading
from memguard.memory.modes import LastingMode, as_called
from memguard.private.torch import is_collective, schema_of
from memguard.units import format_bytes

_BLOCK_BYTES = 512  # The CUDA allocator's granularity.


class CpuMeter(Meter):
    """Counts the bytes of live tensors, and raises ``torch.OutOfMemoryError`` past its capacity and its reserve.

    It sees what operators return, and storages that are resized. Scratch space inside an operator is not counted, nor
    is what a DataLoader makes.
    """

    name = "CPU meter"

    def __init__(self, capacity_bytes: int) -> None:
        self.reserve: _Reserve = _Reserve(self)
        self.capacity_bytes = capacity_bytes
        self.live_bytes = self._peak_bytes = self._ooms = 0
        #: Above 0 while the host's own work runs.
        self.pauses = 0
        self._sizes: dict[int, int] = {}
        self._finalizers: dict[int, weakref.ref[Any]] = {}
        self._disowned = weakref.WeakSet[UntypedStorage]()
        self._mode, self._depth = _CountOutputs(self), 0
        #: None while nothing is counted between steps.
        self._refuses_between_steps: bool | None = None

    def read(self) -> Reading:
        held_bytes, peak_held_bytes = (min(each, self.capacity_bytes) for each in (self.live_bytes, self._peak_bytes))
        return Reading(self.live_bytes, held_bytes, self._peak_bytes, peak_held_bytes, ooms=self._ooms)

    def reset_peak(self) -> None:
        self._peak_bytes = self.live_bytes

    def gpu(self, reserved_bytes: int) -> GpuMemory:
        return _whole(self.capacity_bytes)

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self.count(tensor, is_new=True, enforce=False)

    def disown(self, storage: UntypedStorage) -> int:
        """Stop charging for it. Returns what it was charged."""
        size_bytes = self._sizes.get(id(storage), 0)
        self._disowned.add(storage)
        if size_bytes:
            self._free(id(storage), None)
        return size_bytes

    @contextmanager
    def watching(self, batch: Iterable[Tensor]) -> Iterator[None]:
        # The batch is charged only for now, like the copy that a GPU would get: its owner may keep it for good.
        plain = (tensor for tensor in batch if type(tensor) is Tensor and tensor.layout == torch.strided)
        batch_bytes = sum(_round(each.nbytes) for each in plain if id(each.untyped_storage()) not in self._sizes)
        self._charge(batch_bytes, enforce=False)
        self._depth += 1
        self._switch()
        try:
            yield
        finally:
            self._depth -= 1
            self.live_bytes -= batch_bytes
            self._switch()

    def watch_between_steps(self, *, refuses: bool) -> None:
        self._refuses_between_steps = refuses
        self._switch()

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        self.pauses += 1
        try:
            yield
        finally:
            self.pauses -= 1

    def stopwatch(self) -> "_Stopwatch":
        return _Stopwatch()

    def close(self) -> None:
        self._refuses_between_steps = None
        self._mode.switch(is_on=False)
        self._finalizers.clear()

    def _switch(self) -> None:
        if (is_on := self._depth > 0 or self._refuses_between_steps is not None) != self._mode.is_on:
            self._mode.switch(is_on=is_on)

    def count(self, tensor: Tensor, *, is_new: bool, enforce: bool = True) -> None:
        """Charge for a new storage, or for the growth of a known one."""
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            for name in tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ():
                if isinstance(inner := getattr(tensor, name), Tensor):  # Such as a DTensor's local tensor.
                    self.count(inner, is_new=is_new, enforce=enforce)
        elif tensor.layout == torch.strided and not tensor.is_meta:
            storage = tensor.untyped_storage()
            if (is_new or id(storage) in self._sizes) and not (self._disowned and storage in self._disowned):
                self._set_size(storage, storage.nbytes(), enforce=enforce)

    def note_resize(self, storage: UntypedStorage, size_bytes: int) -> None:
        if storage.device.type == "cpu" and (id(storage) in self._sizes or storage.nbytes() == 0):
            self._set_size(storage, size_bytes, enforce=True)

    def _set_size(self, storage: UntypedStorage, size_bytes: int, *, enforce: bool) -> None:
        size_bytes, known_bytes = _round(size_bytes), self._sizes.get(key := id(storage))
        if size_bytes == known_bytes:
            return
        self._charge(size_bytes - (known_bytes or 0), enforce=enforce)
        if known_bytes is None:
            self._finalizers[key] = weakref.ref(storage, partial(self._free, key))
        self._sizes[key] = size_bytes

    def _charge(self, size_bytes: int, *, enforce: bool) -> None:
        free_bytes = self.capacity_bytes - self.live_bytes
        is_enforced = enforce and (self._depth or self._refuses_between_steps)
        host_bytes = 0 if self.reserve.is_shut else self.reserve.size_bytes - self.reserve.resident_bytes
        if is_enforced and size_bytes > max(free_bytes + host_bytes, 0):
            self._ooms += 1
            raise torch.OutOfMemoryError(
                f"CPU meter out of memory. Tried to allocate {_as_torch_prints(size_bytes)}. The meter has a total "
                f"capacity of {_as_torch_prints(self.capacity_bytes)} of which {_as_torch_prints(max(free_bytes, 0))} "
                f"is free. Of the allocated memory {_as_torch_prints(self.live_bytes)} is allocated by PyTorch, and "
                "0 bytes is reserved by PyTorch but unallocated."
            )
        self.live_bytes += size_bytes
        self._peak_bytes = max(self._peak_bytes, self.live_bytes)
        self.reserve.is_used |= size_bytes > max(free_bytes, 0)

    def _free(self, key: int, _: object) -> None:
        self._finalizers.pop(key, None)
        self.live_bytes -= self._sizes.pop(key)


class _Reserve:
    """A model of the host reserve, as one sum. ``Reserve`` describes the methods."""

    is_pinning = False

    def __init__(self, meter: CpuMeter) -> None:
        self.obstacle: str | None = None
        self.size_bytes = self.standing_bytes = self.resident_bytes = 0
        self.is_used = self.is_shut = False
        self._meter = meter

    def stand(self, size_bytes: int) -> None:
        self.size_bytes, self.standing_bytes = self.size_bytes + size_bytes - self.standing_bytes, size_bytes

    def take_up_standing(self) -> None:
        pass

    def grow(self, size_bytes: int, request_bytes: int = 0) -> bool:
        self.size_bytes += size_bytes
        return True

    def shut(self, open_bytes: int) -> None:
        is_empty = self._meter.live_bytes <= self._meter.capacity_bytes
        self.is_shut = is_empty and self.size_bytes > self.resident_bytes

    def open(self) -> bool:
        was_shut, self.is_shut = self.is_shut, False
        return was_shut

    def holds(self, tensor: Tensor) -> bool:
        return self._meter.live_bytes > self._meter.capacity_bytes

    def was_used(self) -> bool:
        return self.is_used

    def forget_use(self) -> None:
        self.is_used = False

    def bring_back(self, tensors: Iterable[Tensor]) -> None:
        pass

    def move_out(self, tensors: Iterable[Tensor]) -> bool:
        moved_bytes = sum(map(self._meter.disown, storages_of(tensors)))
        self.size_bytes, self.resident_bytes = self.size_bytes + moved_bytes, self.resident_bytes + moved_bytes
        return moved_bytes > 0

    def shrink(self, *, keeps_standing: bool = True) -> None:
        self.standing_bytes *= keeps_standing
        spilled_bytes = min(self._meter.live_bytes - self._meter.capacity_bytes, self.size_bytes - self.resident_bytes)
        self.size_bytes, self.is_used = self.resident_bytes + max(self.standing_bytes, spilled_bytes), False


class _Stopwatch:
    """Times by the clock, since the CPU does its work at once."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._seconds: float | None = None

    def stop(self) -> None:
        self._seconds = time.perf_counter() - self._started

    def seconds(self) -> float | None:
        return self._seconds


class _CountOutputs(LastingMode):
    """Charges the meter for each operator's results, after the operator has run."""

    def __init__(self, meter: CpuMeter) -> None:
        super().__init__()
        self._meter = meter
        #: The profiler's open ranges, from the one in which a DataLoader makes a batch.
        self._loading = 0

    def around_resize(self, resize: Callable[[], Any], storage: UntypedStorage, size_bytes: int) -> Any:
        if not (self._meter.pauses or self._loading):
            self._meter.note_resize(storage, size_bytes)
        return resize()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*as_called(func, args), **(kwargs or {}))
        if result is None and func.__name__.startswith("_foreach_"):  # Under a mode it would not count its edits.
            torch.autograd.graph.increment_version(args[0])
        if func.namespace == "profiler":
            if "enter" in func.__name__:
                self._loading += bool(self._loading) or args[0].startswith("enumerate(DataLoader)")
            elif "exit" in func.__name__:
                self._loading -= bool(self._loading)
        is_view, is_new, enforce = _traits(func)
        if is_view or self._loading or self._meter.pauses or not self.is_on:
            return result
        for output in result if isinstance(result, tuple | list) else (result,):
            for tensor in output if isinstance(output, list) else (output,):
                if isinstance(tensor, Tensor):
                    self._meter.count(tensor, is_new=is_new, enforce=enforce)
        return result


_whole = cache(GpuMemory)


@cache
def _traits(operator: Any) -> tuple[bool, bool, bool]:
    """Whether its results are only views, whether they are new memory, and whether it may fail for want of that."""
    if operator is torch.ops.aten.lift_fresh.default:  # torch.tensor(...) shows up only as this.
        return False, True, True
    if (schema := schema_of(operator)) is None:  # It runs a function, and cannot be tried again.
        return False, True, False
    aliases = [result.alias_info for result in schema.returns]  # One that writes in place may resize.
    is_view = all(alias is not None and not alias.is_write for alias in aliases)
    # On a GPU a collective fails before it has sent anything, and this one is already sent.
    return is_view, all(alias is None for alias in aliases), not is_collective(operator)


def _round(size_bytes: int) -> int:
    return -(-size_bytes // _BLOCK_BYTES) * _BLOCK_BYTES


def _as_torch_prints(size_bytes: int) -> str:
    return format_bytes(size_bytes, decimals=2).replace(" B", " bytes")
