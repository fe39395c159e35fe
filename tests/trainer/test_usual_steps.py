"""Lightning clears the gradients between forward and backward, so what a step begins with varies."""

import random

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from memguard import MemGuard
from tests.rescue.rig import GIB, Net, batch_of, is_watched


class Module(pl.LightningModule):
    """Its gradients are a large part of its memory."""

    def __init__(self, layer_drop):
        super().__init__()
        self.net, self.layer_drop, self.random, self.watched = Net(96, layers=6), layer_drop, random.Random(0), []

    def training_step(self, batch):
        self.watched.append(is_watched())
        hidden = self.net.front(batch["features"])
        for block in self.net.blocks:
            hidden = block(hidden) if self.random.random() >= self.layer_drop else hidden
        return self.net.loss(hidden, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


@pytest.mark.parametrize(("accumulation", "layer_drop"), [(4, 0), (1, 0.1), (4, 0.1)])
def test_a_run_that_fits_soon_has_no_step_watched_and_recomputes_nothing(tmp_path, accumulation, layer_drop):
    def fit(limit_bytes):
        module, guard = Module(layer_drop), MemGuard(memory_limit=limit_bytes, dump_dir=tmp_path)
        trainer = pl.Trainer(
            accelerator="cpu",
            max_epochs=1,
            accumulate_grad_batches=accumulation,
            callbacks=[guard],
            logger=False,
            enable_checkpointing=False,
        )
        trainer.fit(module, DataLoader([batch_of(0.4, "cpu")] * 32, batch_size=None))
        return module.watched, guard.stats

    watched, stats = fit(int(fit(GIB)[1].peak_allocated_bytes / 0.95))
    assert watched[:3] == [True] * 3
    assert watched[16:] == [False] * 16
    assert (stats.ooms, stats.recomputes, stats.offloads) == (0, 0, 0)
