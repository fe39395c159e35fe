"""The host reserve of a CUDA device: pools of pinned memory that torch's allocator falls back to.

The allocator asks a pool that is marked ``use_on_oom`` for a block when the GPU has none, with these rules:

1. It takes only from segments that the pool already has, so the pool is filled ahead.
2. A segment serves one stream, and either requests of up to 1 MiB or larger ones. A request must fit one segment.
3. No counter tells that the pool was used. A request is served from the start of a free block, so a mark is put there.
4. It asks the pool before it empties its own cache. So a pool is *shut* by allocating most of it, as a *plug*.
"""

import ctypes
import mmap
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from memguard.memory.allocator import fixed_segments, is_native, largest_split_bytes
from memguard.memory.footprint import storages_of
from memguard.memory.nvidia import Driver
from memguard.private.torch import custom_allocator, free_cublas_workspaces, hiding_allocated
from memguard.units import MIB

_SEGMENT_BYTES, _LEAST_LARGE_BYTES = 2 * MIB, 20 * MIB
_MARK = 0x6D656D6775617264
_SMALL_SEGMENTS = 32  # For each stream of a pool.
_LEAST_SHARE_BYTES = _SMALL_SEGMENTS * _SEGMENT_BYTES + _LEAST_LARGE_BYTES
_ROUNDING_BYTES = 8 * MIB  # An error gives the size of a request to a hundredth of a GiB.
# Before 2.10 the allocator goes on asking a pool that has been deleted.
_CAN_DELETE_POOLS = torch.__version__ >= "2.10"


class _Segments:
    """The allocator behind every pool. It gives the address that ``offers`` has for a size, and frees nothing.

    Both functions are called under the allocator's lock, so neither runs Python code. That could let another thread
    take the GIL and wait for the lock, and it could meet a Ctrl-C, which ctypes would turn into a wrong address.
    """

    def __init__(self) -> None:
        self.offers: dict[int, int] = {}
        allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(self.offers.get)
        self._functions = allocate, ctypes.CDLL(None).getpid  # Any C function will do for freeing.
        addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in self._functions)
        self.allocator = custom_allocator(*addresses)


#: Made on first use and never freed, since the allocator keeps the addresses of its functions.
_segments: list[_Segments] = []


class HostPool:
    """One stretch of pinned memory. Any thread may make one. Raises ``OSError`` if the host or the driver refuses."""

    def __init__(self, driver: Driver, index: int, size_bytes: int) -> None:
        self.size_bytes, self._driver, self._index = size_bytes, driver, index
        memory = mmap.mmap(-1, size_bytes + _SEGMENT_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_DONTFORK)  # Or each new DataLoader worker would copy it.
        with suppress(OSError):  # The kernel has no huge pages, which pin twice as fast.
            memory.madvise(mmap.MADV_HUGEPAGE)
        words = np.frombuffer(memory, np.int64)
        self._words = words[-words.ctypes.data % _SEGMENT_BYTES // 8 :][: size_bytes // 8]
        self.addresses = range(self._words.ctypes.data, self._words.ctypes.data + size_bytes)
        torch.from_numpy(self._words[:: mmap.PAGESIZE // 8]).zero_()  # All cores touch pages faster than the driver.
        if not driver.pin(self.addresses.start, size_bytes):
            raise OSError("the CUDA driver refused to pin it")
        self.pool: Any = None
        self._marks, self._unused = np.zeros(0, np.intp), b""

    def fill(self, segments: Sequence[tuple[int, int]]) -> None:
        """Give the allocator these segments, each a stream and a size. It raises the allocator's peaks."""
        _segments[:] = _segments or [_Segments()]
        self.pool, offers = torch.cuda.MemPool(_segments[0].allocator, use_on_oom=True), _segments[0].offers
        blocks, start, end = [], self.addresses.start, self.addresses.stop
        try:
            with fixed_segments(), torch.cuda.use_mem_pool(self.pool, self._index):
                for stream, size_bytes in segments:
                    # The allocator's settings may round a size up. Its address then tells what it has taken.
                    sizes = range(size_bytes, min(2 * size_bytes, end - start) + 1, _SEGMENT_BYTES)
                    offers.update((each, end - each) for each in sizes)
                    requests = [MIB, MIB] if size_bytes == _SEGMENT_BYTES else [size_bytes]
                    blocks += [self._allocate(each, stream) for each in requests]
                    offers.clear()
                    end = blocks[-len(requests)].data_ptr()
        finally:
            offers.clear()
            blocks.clear()
        self.mark()

    def plug(self, open_bytes: int) -> list[UntypedStorage]:
        """Take all but the first ``open_bytes`` of each empty segment. Raises torch's OOM if that is refused."""
        large = [each for each in self.pool.snapshot() if each["total_size"] > 2 * open_bytes]
        plugs = []
        with torch.cuda.use_mem_pool(self.pool, self._index):
            for segment in (each for each in large if not each["active_size"]):
                front = self._allocate(open_bytes, segment["stream"])
                if front.data_ptr() == segment["address"]:  # It is not, inside a pool of the user's.
                    plugs.append(self._allocate(segment["total_size"] - open_bytes, segment["stream"]))
        return plugs

    @property
    def was_used(self) -> bool:
        """Since ``mark``. It shows only once the device has written there."""
        return self._words[self._marks].tobytes() != self._unused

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
        self._unused = self._words[self._marks].tobytes()
        return is_empty

    def close(self) -> None:
        """Call only if it holds no tensor. The memory goes with the last reference to this object."""
        self.pool = None
        self._driver.unpin(self.addresses.start)

    def _allocate(self, size_bytes: int, stream: int) -> UntypedStorage:
        """Unlike torch's other ways to allocate, this keeps the GIL, so ``_Segments`` does not wait for it."""
        own = torch.cuda.ExternalStream(stream, self._index) if stream else torch.cuda.default_stream(self._index)
        with torch.cuda.stream(own):
            return UntypedStorage(size_bytes, device=torch.device("cuda", self._index))


#: By GPU. Like the allocator they belong to the process: a pool that still holds a tensor outlives its guard.
_pools: dict[int, list[HostPool]] = defaultdict(list)


def pooled_bytes(index: int) -> int:
    """How much of what torch counts as reserved on this GPU is on the host."""
    return sum([pool.size_bytes for pool in _pools[index] if pool.pool is not None])


class HostReserve:
    """Pinned host memory in which an allocation succeeds that the GPU cannot serve. ``Reserve`` describes the methods.

    ``resizing(is_growing)`` is entered around each change of the pools, for the meter to keep its cap and its peaks.
    """

    def __init__(self, index: int, resizing: Callable[[bool], AbstractContextManager[object]]) -> None:
        self.obstacle = _obstacle(index)
        self._index, self._resizing, self._pools = index, resizing, _pools[index]
        self.driver = Driver(index) if self.obstacle is None else None
        self._standing: list[HostPool] = []
        self._pinning: list[Future[HostPool]] = []
        self._plugs = ExitStack()
        # Before 2.10 the allocator empties its cache first.
        self.is_shut, self._can_shut = False, torch.__version__ >= "2.10"
        #: The pools of the tensors that were moved to the host for good, each with the size of those tensors.
        self._homes: dict[HostPool, int] = {}
        self._count()

    def stand(self, size_bytes: int) -> None:
        if self.driver is None:
            return
        if not _CAN_DELETE_POOLS:  # An earlier guard's.
            self._standing = list(self._pools)
        size_bytes -= sum(pool.size_bytes for pool in self._standing)
        # One live tensor holds a whole pool, so there are two. A request must fit one, so the first is large.
        sizes = [_rounded(share * size_bytes // 4) for share in (3, 1) if share * size_bytes >= 4 * _LEAST_SHARE_BYTES]
        executor = ThreadPoolExecutor(1, "memguard-pin")
        self._pinning = [executor.submit(HostPool, self.driver, self._index, size) for size in sizes]
        executor.shutdown(wait=False)
        self._count()

    def take_up_standing(self) -> None:
        while self._pinning and self._pinning[0].done():
            with self._noting_refusal():
                pool, current = self._pinning.pop(0).result(), self._stream
                # The second pool serves the streams that the first step has used beside the current one, as FSDP does.
                others = self._streams() - {current} if self._standing else set()
                self._fill(pool, sorted(others)[: pool.size_bytes // _LEAST_SHARE_BYTES] or [current])
                self._standing.append(pool)
            self._count()

    def grow(self, size_bytes: int, request_bytes: int = 0) -> bool:
        request_bytes = _rounded(request_bytes + _ROUNDING_BYTES) * (request_bytes > largest_split_bytes())
        size_bytes = max(_rounded(size_bytes + _ROUNDING_BYTES) - request_bytes, _LEAST_LARGE_BYTES)
        size_bytes += request_bytes + _SMALL_SEGMENTS * _SEGMENT_BYTES
        with suppress(OSError, torch.OutOfMemoryError):
            if self.driver is not None:
                self._fill(HostPool(self.driver, self._index, size_bytes), [self._stream], request_bytes)
                return True
        return False

    def shut(self, open_bytes: int) -> None:
        if self.is_shut or not self._can_shut:
            return
        open_bytes = max(_rounded(open_bytes), _LEAST_LARGE_BYTES)
        with self._resizing(False):
            try:
                plugs = [plug for pool in self._pools for plug in pool.plug(open_bytes)]
            except torch.OutOfMemoryError:  # The allocator's settings do not let a block be divided so.
                plugs, self._can_shut = [], False
            if plugs:
                self.is_shut = True
                self._plugs.callback(plugs.clear)
                self._plugs.enter_context(hiding_allocated(self._index, sum(plug.nbytes() for plug in plugs)))

    def open(self) -> bool:
        was_shut, self.is_shut = self.is_shut, False
        if was_shut:
            with self._resizing(False):
                self._plugs.close()
        return was_shut

    def holds(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and self._holds(tensor.data_ptr())

    def was_used(self) -> bool:
        return any(pool.was_used for pool in self._pools if pool not in self._homes)

    def forget_use(self) -> None:
        self.open()
        torch.cuda.synchronize(self._index)
        are_empty = [pool.mark() for pool in self._pools if pool not in self._homes]
        if not all(are_empty) and self._has_dropped_workspaces():
            for pool in self._pools:
                pool.mark()

    def bring_back(self, tensors: Iterable[Tensor]) -> None:
        born = [each for each in storages_of(tensors) if self._holds(each.data_ptr()) and not self._is_home(each)]
        torch.cuda.synchronize(self._index)  # They may be in use on any stream.
        for storage in born:
            _allocate_anew(storage)
            if self._holds(storage.data_ptr()):
                break
        torch.cuda.synchronize(self._index)

    def move_out(self, tensors: Iterable[Tensor]) -> bool:
        moved = [each for each in storages_of(tensors) if each.nbytes() > MIB and not self._is_home(each)]
        if not moved or not self.grow(sum(each.nbytes() + 512 for each in moved)):
            return False
        home = self._pools[-1]
        with torch.cuda.use_mem_pool(home.pool, self._index):
            for storage in moved:
                _allocate_anew(storage)
        self._homes[home] = sum(each.nbytes() for each in moved if each.data_ptr() in home.addresses)
        self._count()
        return True

    def shrink(self, *, keeps_standing: bool = True) -> None:
        self.open()
        if not keeps_standing:
            for pinning in self._pinning:
                pinning.cancel()
                pinning.add_done_callback(_discard)
            self._standing, self._pinning = [], []
            self._count()
        if not self._pools:
            return
        torch.cuda.synchronize(self._index)
        empty = [pool for pool in self._pools if pool.mark()]
        for pool in empty if _CAN_DELETE_POOLS else ():
            if pool not in self._standing:
                with self._resizing(False):
                    self._pools.remove(pool)
                    pool.close()
        self._homes = {pool: size_bytes for pool, size_bytes in self._homes.items() if pool not in empty}
        self._count()

    def _count(self) -> None:
        """Call after each change. Every step reads these figures."""
        self.size_bytes, self.resident_bytes = pooled_bytes(self._index), sum(self._homes.values())
        self.standing_bytes, self.is_pinning = sum(pool.size_bytes for pool in self._standing), bool(self._pinning)

    @property
    def _stream(self) -> int:
        return int(torch.cuda.current_stream(self._index).cuda_stream)

    def _streams(self) -> set[int]:
        return {segment["stream"] for segment in torch.cuda.memory_snapshot() if segment["device"] == self._index}

    def _holds(self, address: int) -> bool:
        return any(address in pool.addresses for pool in self._pools)

    def _is_home(self, storage: UntypedStorage) -> bool:
        return any(storage.data_ptr() in pool.addresses for pool in self._homes)

    def _fill(self, pool: HostPool, streams: list[int], request_bytes: int = 0) -> None:
        """Under ``max_split_size_mb`` a larger segment serves only a request of its own size."""
        segments = [(streams[0], request_bytes)] * bool(request_bytes)
        share_bytes = (pool.size_bytes - request_bytes) // len(streams) // _SEGMENT_BYTES * _SEGMENT_BYTES
        large_bytes, most_bytes = share_bytes - _SMALL_SEGMENTS * _SEGMENT_BYTES, largest_split_bytes()
        sizes = [min(most_bytes, large_bytes - start) for start in range(0, large_bytes, most_bytes)]
        sizes = [size for size in sizes if size >= _LEAST_LARGE_BYTES] + [_SEGMENT_BYTES] * _SMALL_SEGMENTS
        segments += [(stream, size) for stream in streams for size in sizes]
        with self._resizing(True), torch.cuda.device(self._index):
            self._pools.append(pool)
            try:
                pool.fill(segments)
            finally:  # What the allocator has taken, which is less after a refusal.
                pool.size_bytes = sum(each["total_size"] for each in pool.pool.snapshot()) if pool.pool else 0
                self._count()

    @contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            self.obstacle = f"pinning it failed ({str(error).splitlines()[0][:200]})"

    def _has_dropped_workspaces(self) -> bool:
        """cuBLAS keeps its workspace for good, and it may have been born here. A CUDA graph may know its address."""
        known = {(0, 0), *(tuple(pool.pool.id) for pool in self._pools)}
        if any(tuple(segment["segment_pool_id"]) not in known for segment in torch.cuda.memory_snapshot()):
            return False
        free_cublas_workspaces()
        return True


def _obstacle(index: int) -> str | None:
    if sys.platform != "linux" or torch.version.hip:
        return "it needs Linux and an NVIDIA GPU"
    if not is_native():
        return "the allocator's backend is cudaMallocAsync"
    if torch.cuda.get_device_properties(index).is_integrated:
        return "this GPU shares the host's RAM"
    try:
        return None if Driver(index).can_use_host_pointers else "this GPU cannot work on the host's memory in place"
    except OSError as error:
        return f"the CUDA driver's library did not load ({error})"


def _discard(pinning: Future[HostPool]) -> None:
    if not pinning.cancelled() and pinning.exception() is None:
        pinning.result().close()


def _allocate_anew(storage: UntypedStorage) -> None:
    """In place, so that every tensor and view of it follows."""
    with suppress(torch.OutOfMemoryError):
        storage.resize_(storage.nbytes())


def _rounded(size_bytes: int) -> int:
    return -(-size_bytes // _SEGMENT_BYTES) * _SEGMENT_BYTES
