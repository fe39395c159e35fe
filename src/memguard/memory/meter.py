"""What the guard asks of a device, and the records in which it answers."""

# ruff: noqa: B027

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from memguard.units import format_bytes

if TYPE_CHECKING:
    from torch import Tensor

_NOTHING = nullcontext()


@dataclass(slots=True)
class Reading:
    """The allocator's counters. Peaks run from the last reset, counts from the start of the process.

    Allocated bytes include what has spilled into the host reserve, so they can pass the GPU's capacity. Reserved bytes
    are the GPU's alone.
    """

    allocated_bytes: int
    reserved_bytes: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    retries: int = 0
    ooms: int = 0


@dataclass(frozen=True)
class GpuMemory:
    """The device as a whole, or the part of it that ``memory_limit`` leaves."""

    capacity_bytes: int
    #: This process, outside the allocator: the CUDA context, NCCL, cuFFT.
    outside_bytes: int = 0
    other_process_bytes: int = 0
    #: False without NVML, when ``outside_bytes`` may include other processes.
    attributed: bool = True

    @cached_property
    def foreign_bytes(self) -> int:
        """What is held outside this process's allocator."""
        return self.outside_bytes + self.other_process_bytes

    @cached_property
    def usable_bytes(self) -> int:
        """The most that the allocator can hold."""
        return self.capacity_bytes - self.foreign_bytes


@dataclass(frozen=True)
class Footprint:
    """Memory that does not depend on the batch. Gradients and optimizer state count even before they exist."""

    weight_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes

    def gpus_needed(self, bytes_per_gpu: float) -> int:
        """How many GPUs it takes, fully sharded, to leave a quarter of each for batches."""
        return max(math.ceil(self.total_bytes / max(0.75 * bytes_per_gpu, 1)), 2)

    def __str__(self) -> str:
        return (
            f"{format_bytes(self.weight_bytes)} of weights + {format_bytes(self.gradient_bytes)} of gradients + "
            f"{format_bytes(self.optimizer_bytes)} of optimizer state = {format_bytes(self.total_bytes)}"
        )


class Stopwatch(Protocol):
    """Times the device's work from when it was made."""

    def stop(self) -> None: ...

    def seconds(self) -> float | None:
        """None until the device has finished the work. It never waits."""


class Reserve(Protocol):
    """Host memory in which an allocation succeeds that the device cannot serve."""

    #: Why there can be none, if there cannot.
    obstacle: str | None
    size_bytes: int
    #: What ``move_out`` has put there for good. Readings leave it out.
    resident_bytes: int
    #: The part that stays between steps, and whether some of it is still to be taken up.
    standing_bytes: int
    is_pinning: bool
    is_shut: bool

    def stand(self, size_bytes: int) -> None:
        """Begin to bring the standing part up to this size, without waiting for it."""

    def take_up_standing(self) -> None:
        """Call between steps. What has been pinned meanwhile is handed to the allocator."""

    def grow(self, size_bytes: int, request_bytes: int = 0) -> bool:
        """Add this much for the current stream, with room for one ``request_bytes``. Returns whether it could."""

    def shut(self, open_bytes: int) -> None:
        """Until ``open``, serve only about so much. For more, the allocator empties its cache, or else fails."""

    def open(self) -> bool:
        """Returns whether it was shut."""

    def holds(self, tensor: "Tensor") -> bool: ...

    def was_used(self) -> bool:
        """Whether anything spilled since ``forget_use`` or ``shrink``. It does not wait, and so may be a step late."""

    def forget_use(self) -> None: ...

    def bring_back(self, tensors: Iterable["Tensor"]) -> None:
        """Move those that were born on the host to the device, in place, as far as there is room."""

    def move_out(self, tensors: Iterable["Tensor"]) -> bool:
        """Move these to the host for good, in place. Returns whether any were moved."""

    def shrink(self, *, keeps_standing: bool = True) -> None:
        """Give back what holds no tensor. It waits for the device."""


class Headroom:
    """Keeps some of the device from torch's allocator, for libraries and for loading kernels. This base keeps none."""

    def keep(self, size_bytes: int) -> None:
        """Keep about this much from now on. It has to be followed by calls of ``check``."""

    def check(self, new_elements: float = math.inf) -> bool:
        """Call before each operator, with the size of the last one's results.

        Returns whether the allocator has just been given more of the device.
        """
        return False

    def lend(self) -> bool:
        """Free a part of what is still held. Returns whether there was any."""
        return False


class Meter(ABC):
    """Reads one device's memory. Only ``is_alive``, ``snapshot`` and what changes the cache may wait for it."""

    name: str
    reserve: Reserve
    headroom = Headroom()
    #: For how long usual steps may go by an answer of ``gpu``, since asking again takes time.
    gpu_seconds = 0.0

    @abstractmethod
    def read(self) -> Reading: ...

    @abstractmethod
    def reset_peak(self) -> None: ...

    @abstractmethod
    def gpu(self, reserved_bytes: int) -> GpuMemory:
        """Who holds the device's memory, given that the allocator holds ``reserved_bytes``."""

    @abstractmethod
    def stopwatch(self) -> Stopwatch:
        """Start timing the device's work."""

    @abstractmethod
    def close(self) -> None:
        """Undo whatever the meter set up."""

    # For a meter that does its own counting.

    def adopt(self, tensors: Iterable["Tensor"]) -> None:
        """Count long-lived tensors that were made before the meter started."""

    def watching(self, batch: Iterable["Tensor"]) -> AbstractContextManager[None]:
        """The context in which ``batch`` is on the device and the model runs."""
        return _NOTHING

    def watch_between_steps(self, *, refuses: bool) -> None:
        """Go on counting outside ``watching``. It ``refuses`` no tensor there unless all of them are the device's."""

    def unwatched(self) -> AbstractContextManager[object]:
        """A context for work on the host, such as writing a dump."""
        return _NOTHING

    # For a device with a caching allocator.

    @property
    def most_standing_bytes(self) -> float:
        """The largest reserve under which the meter can keep up its cap."""
        return math.inf

    @property
    def has_expandable_segments(self) -> bool:
        """Whether the allocator's segments can grow, whoever turned that on. It may take a snapshot to find out."""
        return False

    def is_alive(self) -> bool:
        """Whether the device still runs work after an error."""
        return True

    def release_cache(self) -> None: ...

    def mend_cache(self) -> None:
        """Call between steps, after the allocator has struggled. It may take a step's time, and raises the peaks."""

    def record_history(self) -> None:
        """Start keeping what ``snapshot`` needs to say where each block was allocated."""

    def snapshot(self) -> dict[str, Any] | None:
        """The allocator's record of every block, if it keeps one."""
        return None
