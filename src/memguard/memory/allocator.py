"""Setting up the CUDA allocator against fragmentation."""

import ctypes
import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from memguard.private.torch import allocator_snapshot, configure_allocator
from memguard.units import MIB

_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_USUAL_PAGE_MIB = 20
_MIN_PAGES_PER_GPU, _MIN_PAGES_PER_CAP = 500, 200
_SYS_PIDFD_GETFD = 438  # The same on x86-64 and Arm. Python has no wrapper for it.
_PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")

#: Whether expandable segments worked, for each GPU on which they were tried.
_works_on: dict[int, bool] = {}


@contextmanager
def expandable_segments(page_mib: int = _USUAL_PAGE_MIB, index: int | None = None) -> Iterator[bool]:
    """Let new segments grow, unless the user configured the allocator or that fails on this GPU. Yields whether it did.

    Batches change shape at every step. With fixed segments, the blocks that one shape frees have the wrong sizes for
    the next, and a batch fails while a third of the GPU is unused.
    """
    if (
        sys.platform != "linux"
        or torch.version.hip
        or not is_native()
        or user_settings()
        or (_may_send_gpu_tensors() and not _children_can_open_segments())
    ):
        yield False
        return
    configure_allocator(_settings(expandable=True, page_mib=page_mib))
    try:
        if _segments_can_grow(torch.cuda.current_device() if index is None else index):
            yield True
            return
    finally:
        configure_allocator(_settings(expandable=False, page_mib=_USUAL_PAGE_MIB))
        configure_allocator("")  # Or a later run would take the line above for the user's.
    yield False


@contextmanager
def fixed_segments() -> Iterator[None]:
    """Around filling a pool. Before torch 2.10 its segments would grow too, on the GPU and past its own allocator."""
    settings = user_settings()
    is_needed = torch.__version__ < "2.10" and are_segments_expandable()
    if is_needed:
        configure_allocator(f"{settings},expandable_segments:False".lstrip(","))
    try:
        yield
    finally:
        if is_needed:
            configure_allocator(settings)


def largest_split_bytes() -> int:
    """The largest block that the allocator will share among requests, which ``max_split_size_mb`` limits."""
    size_bytes: int = _current_settings().get("max_split_size", -1)
    return (size_bytes - 1) // (2 * MIB) * 2 * MIB if 0 < size_bytes < 2**50 else 2**50


def is_native() -> bool:
    """False under ``backend:cudaMallocAsync``, which has no segments, snapshot or history, and counts no OOMs."""
    return torch.cuda.get_allocator_backend() == "native"


def are_segments_expandable() -> bool:
    """Whoever turned them on."""
    return bool(_current_settings().get("expandable_segments"))


def page_mib_for(total_bytes: int, cap_bytes: int) -> int:
    """The size by which segments should grow.

    Before a retry or an OOM the allocator unmaps its cache, and then it maps it again, at a cost for each page. That
    weighs most on the short steps of a fast GPU, and fast GPUs are large, so pages grow with the GPU. They stay a
    small share of the cap, since a page that is partly in use is not freed.
    """
    max_bytes = min(total_bytes // _MIN_PAGES_PER_GPU, cap_bytes // _MIN_PAGES_PER_CAP)
    return _USUAL_PAGE_MIB * max(max_bytes // (_USUAL_PAGE_MIB * MIB), 1)


def user_settings() -> str:
    """The allocator's settings, from the environment or from a call such as NeMo makes."""
    made_by_call = _current_settings().get("PYTORCH_CUDA_ALLOC_CONF", "")
    return str(made_by_call or next((os.environ[name] for name in _VARIABLES if os.environ.get(name)), ""))


def _current_settings() -> dict[str, Any]:
    # Only the snapshot reports settings that were made by a call.
    return dict(allocator_snapshot().get("allocator_settings", {})) if is_native() else {}


def _segments_can_grow(index: int) -> bool:
    """Call with expandable segments on. Some WSL2 and Jetson drivers claim to support them, and fail to map a page."""
    if index not in _works_on:
        torch.cuda.empty_cache()
        cached_bytes = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
        try:
            torch.empty(cached_bytes + 2 * MIB, dtype=torch.uint8, device=torch.device("cuda", index))
        except torch.OutOfMemoryError:  # That shows nothing, so the next run tries again.
            return False
        except RuntimeError:
            _works_on[index] = False
        else:
            _works_on[index] = True
            torch.cuda.empty_cache()
    return _works_on[index]


def _may_send_gpu_tensors() -> bool:
    """CUDA IPC needs a start method other than fork. A process that was itself spawned only inherits its method."""
    default = multiprocessing.get_all_start_methods()[0]
    chosen = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.parent_process() is None and chosen not in (None, default, "fork")


def _children_can_open_segments() -> bool:
    """To receive a tensor in an expandable segment, a process calls pidfd_getfd on the sender.

    Kernels before 5.6 lack that call, containers often block it, and Yama forbids it on a parent.
    """
    try:
        if _PTRACE_SCOPE.exists() and _PTRACE_SCOPE.read_text().strip() != "0":
            return False
        process = os.pidfd_open(os.getpid())
    except (AttributeError, OSError):  # Some builds of Python have no pidfd_open.
        return False
    copy: int = ctypes.CDLL(None).syscall(_SYS_PIDFD_GETFD, process, process, 0)
    os.close(process)
    if copy >= 0:
        os.close(copy)
    return copy >= 0


def _settings(*, expandable: bool, page_mib: int) -> str:
    pages = f",large_segment_size_mb:{page_mib}" if torch.__version__ >= "2.11" else ""
    return f"expandable_segments:{expandable}{pages}"
