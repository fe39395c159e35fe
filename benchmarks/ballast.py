"""Making a large GPU really full. A cap does not: under one, cuBLAS and cuFFT still find room."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from memguard.memory.nvidia import Driver
from memguard.memory.reserve import pooled_bytes


@contextmanager
def ballast(leave_bytes: int) -> Iterator[None]:
    """Take all of the GPU outside torch, but for ``leave_bytes``, which include what torch holds now."""
    gc.collect()
    torch.cuda.empty_cache()
    held_bytes = torch.cuda.memory_reserved() - pooled_bytes(torch.cuda.current_device())
    size_bytes = torch.cuda.mem_get_info()[0] + held_bytes - leave_bytes
    driver = Driver(torch.cuda.current_device())
    if size_bytes <= 0 or (address := driver.allocate(size_bytes)) is None:
        raise ValueError(f"This GPU cannot be filled so that {leave_bytes} bytes are left.")
    try:
        yield
    finally:
        driver.free(address)
