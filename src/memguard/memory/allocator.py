"""Setting up the CUDA allocator against fragmentation."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from memguard.units import MIB

_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_USUAL_PAGE_MIB = 20
_MIN_PAGES_PER_GPU, _MIN_PAGES_PER_CAP = 500, 200


@contextmanager
def expandable_segments(page_mib: int = _USUAL_PAGE_MIB) -> Iterator[bool]:
    """Let new segments grow, unless the user configured the allocator. Yields whether it did.

    Batches change shape at every step. With fixed segments, the blocks that one shape frees have the wrong sizes for
    the next, and a batch fails while a third of the GPU is unused.
    """
    if (
        sys.platform != "linux"
        or torch.version.hip
        or torch.cuda.get_allocator_backend() != "native"
        or user_settings()
    ):
        yield False
        return
    _configure(_settings(expandable=True, page_mib=page_mib))
    try:
        yield True
    finally:
        _configure(_settings(expandable=False, page_mib=_USUAL_PAGE_MIB))
        _configure("")  # Or a later run would take the line above for the user's.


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
    # Only the snapshot reports settings that were made by a call.
    made_by_call = torch.cuda.memory._snapshot().get("allocator_settings", {}).get("PYTORCH_CUDA_ALLOC_CONF", "")
    return str(made_by_call or next((os.environ[name] for name in _VARIABLES if os.environ.get(name)), ""))


def _settings(*, expandable: bool, page_mib: int) -> str:
    pages = f",large_segment_size_mb:{page_mib}" if torch.__version__ >= "2.11" else ""
    return f"expandable_segments:{expandable}{pages}"


def _configure(settings: str) -> None:
    # The environment is read once, when CUDA starts, and torch has no public setter.
    setter = getattr(torch._C, "_accelerator_setAllocatorSettings", None) or torch.cuda.memory._set_allocator_settings
    setter(settings)
