"""Check on your own machine that DDP goes on in step when one rank runs out of memory.

    python examples/check_ddp.py --devices 2

It trains a small model twice, once with one rank short of memory in forward and at each depth of backward, and
compares the weights. On GPUs it uses NCCL. It prints PASSED, or exits with an error; a hang ends at the timeout.
"""

import argparse
import sys
import tempfile
from datetime import timedelta
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from memguard import MemGuard

LAYERS, WIDTH, BATCH_SIZE = 6, 256, 8
MORE_THAN_ANY_GPU_BYTES = 2**40
CPU_LIMIT_BYTES = 2**28


class Model(pl.LightningModule):
    def __init__(self, *, runs_short: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.runs_short = runs_short
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        hidden, target = batch
        is_short = self.runs_short and self.global_rank == self.trainer.world_size - 1 and len(hidden) > 2
        for depth, layer in enumerate(self.layers):
            hidden = layer(hidden).tanh()
            if is_short and depth == batch_idx % (LAYERS + 1) and hidden.requires_grad:
                hidden.register_hook(self.ask_too_much)
        if is_short and batch_idx % (LAYERS + 1) == LAYERS:
            self.ask_too_much()
        loss = nn.functional.mse_loss(hidden, target)
        self.log("loss", loss, sync_dist=True)
        return loss

    def ask_too_much(self, *_: Any) -> None:
        size_bytes = MORE_THAN_ANY_GPU_BYTES if self.device.type == "cuda" else 2 * CPU_LIMIT_BYTES
        torch.empty(size_bytes, dtype=torch.uint8, device=self.device)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.5)

    def train_dataloader(self) -> DataLoader[Any]:
        # Each batch is shorter than the last, so that an earlier failure does not get it split ahead.
        generator = torch.Generator().manual_seed(self.global_rank)
        lengths = range(2 * (LAYERS + 1), 0, -1)
        batches = [[torch.randn(BATCH_SIZE, n, WIDTH, generator=generator) for _ in range(2)] for n in lengths]
        return DataLoader(batches, batch_size=None)


def train(devices: int, accumulation: int, *, runs_short: bool) -> tuple[Tensor, int]:
    """Every rank's weights, and the number of batches that all ranks split."""
    with tempfile.TemporaryDirectory() as folder:
        guard = MemGuard(memory_limit=None if torch.cuda.is_available() else CPU_LIMIT_BYTES, dump_dir=folder)
        model = Model(runs_short=runs_short)
        trainer = pl.Trainer(
            accelerator="cuda" if torch.cuda.is_available() else "cpu",
            devices=devices,
            strategy=pl.strategies.DDPStrategy(bucket_cap_mb=0.3, timeout=timedelta(minutes=2)),
            accumulate_grad_batches=accumulation,
            max_epochs=1,
            callbacks=[guard],
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model)
    device = trainer.strategy.root_device
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().to(device)
    splits = trainer.strategy.reduce(torch.tensor(guard.stats.splits, device=device), reduce_op="sum")
    return trainer.strategy.all_gather(weights).reshape(devices, -1), int(splits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", type=int, default=torch.cuda.device_count() or 2)
    devices = parser.parse_args().devices
    start = nn.utils.parameters_to_vector(Model(runs_short=False).parameters()).detach()
    for accumulation in (1, 2):
        expected, _ = train(devices, accumulation, runs_short=False)
        found, splits = train(devices, accumulation, runs_short=True)
        error = float((found - expected).norm() / (expected.cpu() - start).norm())
        if not (splits and (found == found[0]).all() and error < 1e-3):
            sys.exit(f"FAILED with accumulation {accumulation}: {splits} splits, relative error {error:.1e}.")
    if torch.distributed.get_rank() == 0:
        print(f"PASSED on {devices} {torch.distributed.get_backend()} ranks: identical weights, error {error:.1e}.")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
