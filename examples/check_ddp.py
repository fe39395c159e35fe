"""Check on your own machine that DDP goes on in step when one rank runs out of memory.

    python examples/check_ddp.py --devices 2

It trains a small model twice on the same batches, of which some on the last rank are twice too large for the limit:
once with room and no guard, and once under the limit and the guard. The weights must be identical. On GPUs it uses
NCCL. It prints PASSED, or exits with an error; a hang ends at the timeout.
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

ON_CUDA = torch.cuda.is_available()
LAYERS, WIDTH, STEPS = 8, 128, 8
LIMIT_BYTES = 2**32 if ON_CUDA else 2**25
FRAME_BYTES = LAYERS * 9 * WIDTH * 4  # What backward needs of each frame.


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1))
            for _ in range(LAYERS)
        )

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        hidden = batch["features"]
        for block in self.blocks:
            hidden = hidden + block(hidden)
        loss = hidden.square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self) -> DataLoader[Any]:
        generator = torch.Generator().manual_seed(self.global_rank)
        is_last_rank = self.global_rank == self.trainer.world_size - 1
        shares = [2 if is_last_rank and step % 3 == 0 else 0.1 for step in range(STEPS)]
        lengths = [int(share * LIMIT_BYTES / FRAME_BYTES) // 4 for share in shares]
        batches = [
            {"features": torch.randn(4, length, WIDTH, generator=generator), "feature_lens": torch.full((4,), length)}
            for length in lengths
        ]
        return DataLoader(batches, batch_size=None)


def train(devices: int, accumulation: int, *, is_guarded: bool) -> tuple[Tensor, int]:
    """Every rank's weights, and the number of steps in which some rank recomputed blocks."""
    with tempfile.TemporaryDirectory() as folder:
        model, guard = Model(), MemGuard(memory_limit=LIMIT_BYTES, dump_dir=folder)
        trainer = pl.Trainer(
            accelerator="cuda" if ON_CUDA else "cpu",
            devices=devices,
            strategy=pl.strategies.DDPStrategy(bucket_cap_mb=0.3, timeout=timedelta(minutes=2)),
            accumulate_grad_batches=accumulation,
            max_epochs=1,
            callbacks=[guard] if is_guarded else [],
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model)
    device = trainer.strategy.root_device
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().to(device)
    rescues = trainer.strategy.reduce(torch.tensor(guard.stats.recomputes, device=device), reduce_op="sum")
    return trainer.strategy.all_gather(weights).reshape(devices, -1), int(rescues)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", type=int, default=torch.cuda.device_count() or 2)
    devices = parser.parse_args().devices
    for accumulation in (1, 2):
        expected, _ = train(devices, accumulation, is_guarded=False)
        found, rescues = train(devices, accumulation, is_guarded=True)
        if not (rescues and (found == expected[0]).all()):
            error = float((found - expected[0]).abs().max())
            sys.exit(f"FAILED with accumulation {accumulation}: {rescues} rescues, weights up to {error:.1e} apart.")
    if torch.distributed.get_rank() == 0:
        print(f"PASSED on {devices} {torch.distributed.get_backend()} ranks: identical weights.")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
