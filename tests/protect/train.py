"""A script with no word of the guard. The sixth batch of its last rank is three times as long as the others."""

import os
import random
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(32, 32), nn.Dropout(0.1)

    def forward(self, hidden):
        return hidden + self.dropout(self.linear(hidden).tanh())


def train(rank=0, world_size=1, store=None):
    torch.manual_seed(rank)
    random.seed(rank)
    model = called = nn.Sequential(*(Block() for _ in range(8)))
    if world_size > 1:
        dist.init_process_group("gloo", store, timedelta(seconds=120), world_size, rank)
        called = nn.parallel.DistributedDataParallel(model)
    sizes = [300 if (step, rank) == (5, world_size - 1) else 100 for step in range(7)]
    batches = [{"features": torch.randn(4, size, 32), "feature_lens": torch.full((4,), size)} for size in sizes]
    optimizer = torch.optim.AdamW(model.parameters())
    workers = {"num_workers": 1, "multiprocessing_context": "spawn"} if "workers" in sys.argv else {}
    for batch in DataLoader(batches, batch_size=None, **workers):
        optimizer.zero_grad()
        called(batch["features"] * random.random()).square().mean().backward()
        optimizer.step()
    if rank == 0:
        torch.save(model.state_dict(), "weights.pt")
    if world_size > 1:
        del called  # If DDP is the last to hold a gloo group, torch may deadlock as it frees that.
        dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1:2] in (["spawn"], ["fork"]):
        store = f"file://{os.getcwd()}/store{os.getpid()}"
        torch.multiprocessing.start_processes(train, (2, store), 2, start_method=sys.argv[1])
    else:
        train(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
