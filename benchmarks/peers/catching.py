"""The peers that catch an OOM."""

from typing import Any

import pytorch_lightning as pl
import torch

from benchmarks.trial import fits
from benchmarks.workloads import Workload
from memguard.memory.meter import Meter


class _Catching(pl.LightningModule):
    """Trains a workload in micro-batches, and tells of an OOM instead of raising it."""

    def __init__(self, workload: Workload, meter: Meter) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.workload = workload
        #: None for whole batches.
        self.microbatch_size: int | None = None
        self._meter = meter

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.workload.configure_optimizers()

    def try_backward(self, batch: dict[str, Any], batch_idx: int) -> bool:
        """Returns whether it fitted. If not, there are no gradients."""
        self.optimizers().zero_grad()
        if fits(lambda: self._accumulate(batch, batch_idx), self._meter, self.device):
            return True
        self.optimizers().zero_grad()
        self._meter.release_cache()
        return False

    def _accumulate(self, batch: dict[str, Any], batch_idx: int) -> None:
        rows = len(batch["ids"])
        size = self.microbatch_size or rows
        for start in range(0, rows, size):
            microbatch = {name: values[start : start + size] for name, values in batch.items()}
            loss = self.workload.training_step(microbatch, batch_idx) * len(microbatch["ids"]) / rows
            with torch.autocast(self.device.type, enabled=False):  # Lightning's autocast spans the whole of this step.
                self.manual_backward(loss)


class Halving(_Catching):
    """One micro-batch size, halved for good at each OOM. Re-implemented from a description of Composer's."""

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        rows = len(batch["ids"])
        while not self.try_backward(batch, batch_idx):
            self.microbatch_size = min(self.microbatch_size or rows, rows) // 2
            if not self.microbatch_size:
                raise torch.OutOfMemoryError("A microbatch of one ran out of memory.")
        self.optimizers().step()


class Skipping(_Catching):
    """Leaves out a batch that runs out of memory, as fairseq does, and adds its ids to ``skipped_ids``."""

    def __init__(self, workload: Workload, meter: Meter, skipped_ids: list[str]) -> None:
        super().__init__(workload, meter)
        self._skipped_ids = skipped_ids

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        if not self.try_backward(batch, batch_idx):
            self._skipped_ids += batch["ids"]
        self.optimizers().step()  # Without gradients it only counts the step.
