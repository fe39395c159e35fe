"""The meter for a CUDA device."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from memguard.memory.allocator import are_segments_expandable, expandable_segments, is_native, page_mib_for
from memguard.memory.host import available_host_bytes
from memguard.memory.limits import GPUS
from memguard.memory.meter import GpuMemory, Reading
from memguard.memory.nvml import Processes
from memguard.units import GIB, MIB, format_compared

# Without NVML, memory outside the allocator counts as this process's own against a limit only up to this.
_USUAL_CONTEXT_BYTES = int(1.5 * GIB)
_NOTABLE_BYTES = 16 * MIB
# Reserving memory ahead leaves this much of the cap for small tensors.
# Reserving up to the cap also leaves this share of the GPU for NCCL, cuFFT and the like.
_SPARE_BYTES, _SPARE_SHARE = 512 * MIB, 0.05


class CudaMeter:
    """Reads the caching allocator's counters, and asks the driver and NVML about the rest of the GPU."""

    def __init__(self, device: torch.device, limit_bytes: int | None = None, *, tune_allocator: bool = True) -> None:
        self._index = torch.cuda.current_device() if device.index is None else device.index
        properties = torch.cuda.get_device_properties(self._index)
        self.name = str(properties.name)
        self._total_bytes = int(properties.total_memory)
        self._limit_bytes = _checked_limit(limit_bytes, self._total_bytes, self.name)
        self._is_integrated = bool(properties.is_integrated)
        # With no cap, cudaMallocAsync reports a fraction of about 2e8.
        self._user_fraction = min(torch.cuda.get_per_process_memory_fraction(self._index), 1.0)
        self._is_capped = self._limit_bytes is not None or self._user_fraction < 1
        self._processes = Processes(str(properties.uuid))
        self._foreign_bytes = -GIB
        self._gpu = GpuMemory(self._total_bytes)

        self._undo = ExitStack()
        self._undo.callback(self._processes.close)
        if self._limit_bytes is not None:
            self._undo.callback(torch.cuda.set_per_process_memory_fraction, self._user_fraction, self._index)
            self.release_cache()  # The cap holds only for new segments.
        page_mib = page_mib_for(self._total_bytes, self._limit_bytes or int(self._user_fraction * self._total_bytes))
        self._is_tuned = tune_allocator and self._undo.enter_context(expandable_segments(page_mib, self._index))
        self.gpu(self.read().reserved_bytes)

    @property
    def has_expandable_segments(self) -> bool:
        return self._is_tuned or are_segments_expandable()

    def read(self) -> Reading:
        # Five times cheaper than memory_stats() or max_memory_allocated(), which flatten the same dict.
        stats = torch.cuda.memory_stats_as_nested_dict(self._index)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        return Reading(
            allocated["current"],
            reserved["current"],
            # Under cudaMallocAsync a reset sets the driver's peaks to zero.
            max(allocated["peak"], allocated["current"]),
            max(reserved["peak"], reserved["current"]),
            stats["num_alloc_retries"],
            stats["num_ooms"],
        )

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._index)

    def gpu(self, reserved_bytes: int) -> GpuMemory:
        try:
            free_bytes, _ = torch.cuda.mem_get_info(self._index)
        except RuntimeError:  # The CUDA context is broken. The dump gets the last figures.
            return self._gpu
        if self._is_integrated:  # The GPU shares the host's RAM, and CUDA counts the page cache as used.
            free_bytes = max(free_bytes, available_host_bytes())
        foreign_bytes = max(self._total_bytes - free_bytes - reserved_bytes, 0)
        if abs(foreign_bytes - self._foreign_bytes) > _NOTABLE_BYTES:
            self._foreign_bytes = foreign_bytes
            self._gpu = self._attribute(foreign_bytes, self._processes.outside_bytes(reserved_bytes))
            if self._limit_bytes is not None:
                allowed_bytes = max(self._gpu.capacity_bytes - self._gpu.outside_bytes, 0)
                torch.cuda.set_per_process_memory_fraction(allowed_bytes / self._total_bytes, self._index)
        return self._gpu

    def _attribute(self, foreign_bytes: int, outside_bytes: int | None) -> GpuMemory:
        attributed = outside_bytes is not None
        if outside_bytes is None:
            outside_bytes = _USUAL_CONTEXT_BYTES if self._is_capped else foreign_bytes
        outside_bytes = min(outside_bytes, foreign_bytes)
        capacity_bytes = min(
            self._limit_bytes or self._total_bytes, int(self._user_fraction * self._total_bytes) + outside_bytes
        )
        # Other processes fill the part of the GPU beyond the limit first.
        other_bytes = max(foreign_bytes - outside_bytes - (self._total_bytes - capacity_bytes), 0)
        return GpuMemory(capacity_bytes, outside_bytes, other_bytes, attributed)

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        pass

    def watching(self, batch: Iterable[Tensor]) -> AbstractContextManager[None]:
        return nullcontext()

    def unwatched(self) -> AbstractContextManager[object]:
        return nullcontext()

    def stopwatch(self) -> "_Stopwatch":
        return _Stopwatch(torch.cuda.current_stream(self._index))

    def is_alive(self) -> bool:
        try:
            torch.cuda.synchronize(self._index)
        except RuntimeError:
            return False
        return True

    def release_cache(self) -> None:
        torch.cuda.empty_cache()

    def mend_cache(self) -> None:
        """Defragment the cache, by mapping it again as one range up to the cap.

        The allocator checks the whole size of a request against a cap, even if a segment would grow by only a page. So
        it retries long before it is full, and each retry leaves holes that cause the next. A full cache need not grow.
        """
        if not (self._is_tuned and self._is_capped):
            return
        self.release_cache()
        reserved_bytes = self.read().reserved_bytes
        size_bytes = min(
            self.gpu(reserved_bytes).usable_bytes - reserved_bytes - _SPARE_BYTES,
            torch.cuda.mem_get_info(self._index)[0] - int(_SPARE_SHARE * self._total_bytes),
        )
        self._allocate(size_bytes)

    def fit_cache(self, size_bytes: int) -> None:
        """An OOM leaves the cache empty or full. An empty one grows more quickly at once than tensor by tensor. A full
        one has no room for a page of small tensors, and to get that page the allocator would unmap it all.
        """
        if not self._is_tuned:
            return
        reading = self.read()
        max_bytes = self.gpu(reading.reserved_bytes).usable_bytes - _SPARE_BYTES
        size_bytes = min(size_bytes, max_bytes - reading.allocated_bytes)
        if reading.reserved_bytes > max_bytes:
            kept = self._allocate(size_bytes)
            self.release_cache()
            del kept
        elif reading.reserved_bytes - reading.allocated_bytes < size_bytes:
            self._allocate(size_bytes)

    def _allocate(self, size_bytes: int) -> Tensor | None:
        try:
            return torch.empty(max(size_bytes, 0), dtype=torch.uint8, device=torch.device("cuda", self._index))
        except torch.OutOfMemoryError:  # Another process took it first, or the free memory is fragmented.
            return None

    def record_history(self) -> None:
        if not is_native():
            return
        # torch documents these two under their private names.
        torch.cuda.memory._record_memory_history(max_entries=20_000, stacks="python")
        self._undo.callback(torch.cuda.memory._record_memory_history, enabled=None)

    def snapshot(self) -> dict[str, Any] | None:
        snapshot: dict[str, Any] | None = torch.cuda.memory._snapshot(self._index) if is_native() else None
        return snapshot

    def close(self) -> None:
        with suppress(RuntimeError):  # If the CUDA context is broken, the error that broke it is the one to show.
            self._undo.close()


class _Stopwatch:
    """Events in the stream, since the host runs ahead of the device and its clock would time the wrong step."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._start, self._end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._start.record(stream)

    def stop(self) -> None:
        self._end.record(self._stream)

    def seconds(self) -> float | None:
        try:
            return self._start.elapsed_time(self._end) / 1000 if self._end.query() else None
        except RuntimeError:  # The CUDA context is broken, which the step itself reports.
            return None


def _checked_limit(limit_bytes: int | None, total_bytes: int, name: str) -> int | None:
    if limit_bytes is None or limit_bytes <= total_bytes:
        return limit_bytes
    if limit_bytes in GPUS.values() and limit_bytes < 1.02 * total_bytes:  # GPUs of one name differ a little.
        return total_bytes
    limit, total = format_compared(limit_bytes, total_bytes)
    raise ValueError(
        f"memory_limit is {limit}, more than the {total} of this GPU "
        f"({name}). Lower it, or leave it out to use the whole GPU."
    )
