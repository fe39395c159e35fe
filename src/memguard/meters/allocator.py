"""Setting up the CUDA allocator against fragmentation."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


@contextmanager
def expandable_segments() -> Iterator[bool]:
    """Let new segments grow, unless the user configured the allocator. Yields whether it did.

    Batches change shape at every step. With fixed segments, memory freed by one shape is in the wrong pieces for the
    next, and a batch fails while a third of the card stands unused.
    """
    if (
        sys.platform != "linux"
        or torch.version.hip
        or torch.cuda.get_allocator_backend() != "native"
        or user_settings()
    ):
        yield False
        return
    _configure("expandable_segments:True")
    try:
        yield True
    finally:
        _configure("expandable_segments:False")
        _configure("")  # Or a later run would take the line above for the user's.


def user_settings() -> str:
    """The allocator's settings, from the environment or from a call such as NeMo makes."""
    # Only the snapshot reports settings that were made by a call.
    made_by_call = torch.cuda.memory._snapshot().get("allocator_settings", {}).get("PYTORCH_CUDA_ALLOC_CONF", "")
    return str(made_by_call or next((os.environ[name] for name in _VARIABLES if os.environ.get(name)), ""))


def _configure(settings: str) -> None:
    # The environment is read once, when CUDA starts, and torch has no public setter.
    setter = getattr(torch._C, "_accelerator_setAllocatorSettings", None) or torch.cuda.memory._set_allocator_settings
    setter(settings)
