"""The meter for a CUDA device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from memguard.memory.allocator import are_segments_expandable, expandable_segments, is_native, page_mib_for
from memguard.memory.headroom import GpuHeadroom
from memguard.memory.host import available_host_bytes
from memguard.memory.meter import GpuMemory, Meter, Reading
from memguard.memory.nvidia import Processes
from memguard.memory.reserve import HostReserve, pooled_bytes
from memguard.private.torch import allocator_snapshot, record_allocations
from memguard.units import GIB, GPUS, MIB, format_compared

# Without NVML, memory outside the allocator counts as this process's own against a limit only up to this.
_USUAL_CONTEXT_BYTES = int(1.5 * GIB)
_NOTABLE_BYTES = 16 * MIB
# Reserving memory ahead leaves this share of the cap for small tensors, up to this size. It leaves the same share of
# the GPU for NCCL, cuFFT and the like.
_SPARE_BYTES, _SPARE_SHARE = 512 * MIB, 0.05
_FROZEN_FRACTION = 1e-6

#: By GPU: the memory fraction that a meter left set, and the user's own, to which it had added the pools.
_left_fractions: dict[int, tuple[float, float]] = {}


class CudaMeter(Meter):
    """Reads the caching allocator's counters, and asks the driver and NVML about the rest of the GPU."""

    gpu_seconds = 0.5

    def __init__(self, device: torch.device, limit_bytes: int | None = None, *, tune_allocator: bool = True) -> None:
        self._index = torch.cuda.current_device() if device.index is None else device.index
        properties = torch.cuda.get_device_properties(self._index)
        self.name = str(properties.name)
        self._total_bytes = int(properties.total_memory)
        self._limit_bytes = _checked_limit(limit_bytes, self._total_bytes, self.name)
        self._is_integrated = bool(properties.is_integrated)
        # With no cap, cudaMallocAsync reports a fraction of about 2e8.
        fraction = min(torch.cuda.get_per_process_memory_fraction(self._index), 1.0)
        left, users = _left_fractions.get(self._index, (1.0, 1.0))
        self._user_fraction = users if abs(fraction - left) < 1e-6 else fraction
        #: What the allocator may take of the GPU.
        self._allowed_bytes = int(self._user_fraction * self._total_bytes)
        self._pooled_bytes = pooled_bytes(self._index)
        #: The peaks from before the reserve last changed, which had to reset the allocator's.
        self._earlier_peaks = (0, 0)
        self.reserve: HostReserve = HostReserve(self._index, self._resizing)
        self.headroom: GpuHeadroom = GpuHeadroom(self._index, self.reserve.driver, self._freeze)
        self._is_frozen = False
        self._is_capped = self._limit_bytes is not None or self._user_fraction < 1
        self._processes = Processes(str(properties.uuid))
        self._foreign_bytes = -GIB
        self._gpu = GpuMemory(self._total_bytes)

        self._undo = ExitStack()
        self._undo.callback(self._processes.close)
        self._undo.callback(self._restore_cap)
        self._undo.callback(self.reserve.shrink, keeps_standing=False)
        self._undo.callback(self.headroom.keep, 0)
        if self._limit_bytes is not None:
            self.release_cache()  # The cap holds only for new segments.
        gpu = self.gpu(self.read().reserved_bytes)
        page_mib = page_mib_for(self._total_bytes - self._foreign_bytes, gpu.capacity_bytes)
        self._is_tuned = tune_allocator and self._undo.enter_context(expandable_segments(page_mib, self._index))
        self.gpu(self.read().reserved_bytes)

    @property
    def has_expandable_segments(self) -> bool:
        return self._is_tuned or are_segments_expandable()

    @property
    def most_standing_bytes(self) -> int:
        """torch counts the reserve against a memory fraction, which cannot be more than 1."""
        is_capped = self._gpu.capacity_bytes < 0.99 * self._total_bytes
        return self._total_bytes - self._allowed_bytes if is_capped else self._total_bytes

    def read(self) -> Reading:
        # Five times cheaper than memory_stats() or max_memory_allocated(), which flatten the same dict.
        stats = torch.cuda.memory_stats_as_nested_dict(self._index)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        resident_bytes, (earlier_allocated, earlier_reserved) = self.reserve.resident_bytes, self._earlier_peaks
        return Reading(
            allocated["current"] - resident_bytes,
            reserved["current"] - self._pooled_bytes,
            # Under cudaMallocAsync a reset sets the driver's peaks to zero.
            max(max(allocated["peak"], allocated["current"]) - resident_bytes, earlier_allocated),
            max(max(reserved["peak"], reserved["current"]) - self._pooled_bytes, earlier_reserved),
            stats["num_alloc_retries"],
            stats["num_ooms"],
        )

    def reset_peak(self) -> None:
        self._earlier_peaks = (0, 0)
        torch.cuda.reset_peak_memory_stats(self._index)

    def gpu(self, reserved_bytes: int) -> GpuMemory:
        try:
            free_bytes, _ = torch.cuda.mem_get_info(self._index)
        except RuntimeError:  # The CUDA context is broken. The dump gets the last figures.
            return self._gpu
        if self._is_integrated:  # The GPU shares the host's RAM, and CUDA counts the page cache as used.
            free_bytes = max(free_bytes, available_host_bytes())
        reserved_bytes += self.headroom.spare_bytes
        foreign_bytes = max(self._total_bytes - free_bytes - reserved_bytes, 0)
        if abs(foreign_bytes - self._foreign_bytes) > _NOTABLE_BYTES:
            self._foreign_bytes = foreign_bytes
            self._gpu = self._attribute(foreign_bytes, self._processes.outside_bytes(reserved_bytes))
            if self._limit_bytes is not None:
                self._allowed_bytes = max(self._gpu.capacity_bytes - self._gpu.outside_bytes, 0)
                self._set_cap()
        return self._gpu

    @contextmanager
    def _resizing(self, is_growing: bool) -> Iterator[None]:
        """Around a change of the reserve, which torch takes for the GPU's memory."""
        reading = self.read()
        self._set_cap(is_lifted=is_growing)  # The cache may be past the cap, by segments from before there was one.
        try:
            yield
        finally:
            self._pooled_bytes = pooled_bytes(self._index)
            self._set_cap()
            self.reset_peak()
            self._earlier_peaks = reading.peak_allocated_bytes, reading.peak_reserved_bytes

    def _freeze(self, is_frozen: bool) -> None:
        self._is_frozen = is_frozen
        self._set_cap()

    def _set_cap(self, *, is_lifted: bool = False) -> None:
        fraction = min((self._allowed_bytes + self._pooled_bytes) / self._total_bytes, 1.0)
        fraction = 1.0 if is_lifted else _FROZEN_FRACTION if self._is_frozen else fraction
        # Before torch 2.10, setting even 1 would cap the GPU and the reserve together.
        if fraction != min(torch.cuda.get_per_process_memory_fraction(self._index), 1.0):
            torch.cuda.set_per_process_memory_fraction(fraction, self._index)

    def _restore_cap(self) -> None:
        if self._is_capped:
            fraction = min(self._user_fraction + self._pooled_bytes / self._total_bytes, 1.0)
            torch.cuda.set_per_process_memory_fraction(fraction, self._index)
            _left_fractions.pop(self._index, None)
            if self._pooled_bytes:
                _left_fractions[self._index] = fraction, self._user_fraction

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
        usable_bytes = self.gpu(reserved_bytes).usable_bytes
        size_bytes = min(
            usable_bytes - reserved_bytes - min(_SPARE_BYTES, int(_SPARE_SHARE * usable_bytes)),
            torch.cuda.mem_get_info(self._index)[0] - int(_SPARE_SHARE * self._total_bytes),
        )
        with suppress(torch.OutOfMemoryError):  # Another process took it first.
            torch.empty(max(size_bytes, 0), dtype=torch.uint8, device=torch.device("cuda", self._index))

    def record_history(self) -> None:
        if is_native():
            record_allocations(max_entries=20_000, stacks="python")
            self._undo.callback(record_allocations, enabled=None)

    def snapshot(self) -> dict[str, Any] | None:
        return allocator_snapshot(self._index) if is_native() else None

    def close(self) -> None:
        with suppress(RuntimeError):  # If the CUDA context is broken, the error that broke it is the one to show.
            self._undo.close()


class _Stopwatch:
    """Times by CUDA events, since the host runs ahead of the device and its clock would time the wrong step."""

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
