"""Trying whether a batch can be trained, as one would without memguard."""

from collections.abc import Callable, Sequence

import torch

from benchmarks.lengths import NoiseDataset
from benchmarks.workloads import Workload
from memguard import is_oom
from memguard.memory.meter import GpuMemory, Meter
from memguard.units import format_bytes


def fits(work: Callable[[], object], meter: Meter, device: torch.device) -> bool:
    """Do ``work``, and tell whether it got through without running out of memory."""
    ooms = meter.read().ooms
    try:
        work()
    except RuntimeError as error:
        # torchaudio's loss hides an OOM behind an error of its own, and only the counter shows it.
        if meter.read().ooms == ooms and not is_oom(error):
            raise
    else:
        return True
    # A failed backward leaves tensors in autograd's queue until the next one.
    torch.zeros((), device=device, requires_grad=True).clone().backward()
    return False


def check_is_alone(*gpus: GpuMemory) -> None:
    """A failure that a neighbour caused would make a peer's tuning too small, and nothing would show it."""
    for gpu in gpus:
        if gpu.other_process_bytes > gpu.capacity_bytes / 100:
            held = format_bytes(gpu.other_process_bytes)
            raise ValueError(f"Other processes hold {held} of the memory. Measure on a free GPU.")


def loss_of(model: Workload, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """Under the autocast of the benchmarks' Trainers. Under another, they would compile a model again."""
    device = model.device
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda", cache_enabled=False):
        return model.training_step({name: tensor.to(device) for name, tensor in batch.items()}, 0)


class Trial:
    """Runs whole steps, with no Trainer."""

    def __init__(self, model: Workload, meter: Meter) -> None:
        self._model, self._meter = model, meter
        self._dataset = NoiseDataset(model.vocabulary)
        self._optimizer = model.configure_optimizers()
        meter.adopt(model.parameters())
        self([(16, 1)])  # Makes the optimizer's state, which every later step has to fit beside.

    def __call__(self, lengths: Sequence[tuple[int, int]]) -> float | None:
        """The share of the free memory that a batch of these frames and tokens took, or None if it did not fit."""
        batch, before = self._dataset.batch_of(lengths), self._meter.read()
        gpu = self._meter.gpu(before.reserved_bytes)  # The cap follows the CUDA context, which grows as kernels load.
        self._meter.reset_peak()
        has_fitted = fits(lambda: self._step(batch), self._meter, self._model.device)
        self._optimizer.zero_grad()
        if not has_fitted:
            check_is_alone(gpu, self._meter.gpu(self._meter.read().reserved_bytes))
        step_bytes = self._meter.read().peak_allocated_bytes - before.allocated_bytes
        return step_bytes / (gpu.usable_bytes - before.allocated_bytes) if has_fitted else None

    def _step(self, batch: dict[str, torch.Tensor]) -> None:
        with self._meter.watching(batch.values()):
            loss_of(self._model, batch).backward()
            self._optimizer.step()
