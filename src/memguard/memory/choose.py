"""Picking the meter for a device."""

import torch

from memguard.memory.cpu import CpuMeter
from memguard.memory.cuda import CudaMeter
from memguard.memory.meter import Meter


def open_meter(device: torch.device, limit_bytes: int | None, *, tune_allocator: bool = True) -> Meter | None:
    """None where there is nothing to measure: a CPU without a limit, or a device of another kind."""
    if device.type == "cuda":
        return CudaMeter(device, limit_bytes, tune_allocator=tune_allocator)
    if device.type == "cpu" and limit_bytes is not None:
        return CpuMeter(limit_bytes)
    return None


def default_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
