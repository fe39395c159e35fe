"""One microbatch size, halved for good at each OOM. Re-implemented from a description of Composer's."""

from typing import Any

import pytorch_lightning as pl
import torch

from benchmarks.trial import fits
from benchmarks.workloads import Workload
from memguard.memory.meter import Meter


class Halving(pl.LightningModule):
    def __init__(self, workload: Workload, meter: Meter) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.workload = workload
        #: None until the first OOM.
        self.microbatch_size: int | None = None
        self._meter = meter

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        optimizer, rows = self.optimizers(), len(batch["ids"])
        optimizer.zero_grad()
        while not fits(lambda: self._accumulate(batch, batch_idx), self._meter, self.device):
            optimizer.zero_grad()
            self._meter.release_cache()
            self.microbatch_size = min(self.microbatch_size or rows, rows) // 2
            if not self.microbatch_size:
                raise torch.OutOfMemoryError("A microbatch of one ran out of memory.")
        optimizer.step()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.workload.configure_optimizers()

    def _accumulate(self, batch: dict[str, Any], batch_idx: int) -> None:
        rows = len(batch["ids"])
        size = self.microbatch_size or rows
        for start in range(0, rows, size):
            microbatch = {name: values[start : start + size] for name, values in batch.items()}
            loss = self.workload.training_step(microbatch, batch_idx) * len(microbatch["ids"]) / rows
            with torch.autocast(self.device.type, enabled=False):  # Lightning's autocast spans the whole of this step.
                self.manual_backward(loss)
