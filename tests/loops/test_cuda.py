"""A plain loop with fp16 and a GradScaler, under a cap that its batches really pass. It runs on the CPU meter too."""

import statistics
from contextlib import closing, nullcontext
from dataclasses import dataclass

import pytest
import torch

from memguard import MemoryBatchSampler, load_dump
from memguard.memory.cuda import CudaMeter
from tests.loops.parts import Net, Unguarded, guarded, times_trained, weights_of
from tests.toy import MOST_EXAMPLES, dumps, empty_gpu_cache, events, lengths, loader


@dataclass(frozen=True)
class Machine:
    device: str
    width: int
    frames: tuple
    #: For tensors. On a GPU the context comes on top.
    room_bytes: int
    examples: int

    def limit_bytes(self):
        if self.device == "cpu":
            return self.room_bytes
        empty_gpu_cache()
        with closing(CudaMeter(torch.device("cuda", 0))) as meter:
            reserved_bytes = meter.read().reserved_bytes
            return reserved_bytes + meter.gpu(reserved_bytes).outside_bytes + self.room_bytes


MACHINES = [
    pytest.param(Machine("cuda", 512, (200, 400), 2**31, 4000), marks=pytest.mark.cuda, id="cuda"),
    pytest.param(Machine("cpu", 16, (30, 60), 2**20, 400), id="cpu"),
]


def train(machine, data, folder=None, *, every=1, overflows=False, **options):
    """Without a folder there is no guard. With ``overflows`` the scaler skips the first step."""
    model = Net(width=machine.width).to(machine.device)
    tally, *others = model.parameters()
    optimizer = torch.optim.SGD([{"params": [tally], "lr": 2**-7}, {"params": others}], lr=1e-5)
    scaler = torch.amp.GradScaler(machine.device, 2.0**42 if overflows else 4.0, backoff_factor=2**-40)

    def compute_loss(batch):
        with torch.autocast(machine.device, torch.float16):
            return model(batch).sum()

    def backward(loss):
        scaler.scale(loss).backward()

    guard = guarded(folder, model, optimizer, backward=backward, **options) if folder else Unguarded(backward)
    with guard if folder else nullcontext():
        for index, batch in enumerate(guard.batches(data), 1):
            guard.backward(batch, compute_loss)
            if index % every == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    assert scaler.get_scale() == 4
    return model, guard


@pytest.mark.parametrize("machine", MACHINES)
def test_it_recovers_and_settles(tmp_path, machine):
    sizes = lengths(machine.examples, frames=machine.frames)
    too_large, loop = loader(sizes[:128], 32), {"every": 2, "overflows": True}
    expected = weights_of(train(machine, too_large, **loop)[0])[MOST_EXAMPLES:]
    model, guard = train(machine, too_large, tmp_path, memory_limit=machine.limit_bytes(), **loop)
    assert (guard.stats.offloads, guard.stats.splits) == (4, 0)
    assert load_dump(dumps(tmp_path)[0]).incident.error.type == "OutOfMemoryError"
    assert times_trained(model, 128) == [0] * 64 + [1] * 64
    moved = expected - weights_of(Net(width=machine.width))[MOST_EXAMPLES:]
    assert (weights_of(model)[MOST_EXAMPLES:] - expected).norm() <= (machine.device == "cuda") * 0.02 * moved.norm()

    steered = loader(sizes, batch_sampler=MemoryBatchSampler(*zip(*sizes, strict=True), num_buckets=3, shuffle=True))
    model, guard = train(machine, steered, tmp_path / "steered", memory_limit=machine.limit_bytes())
    assert (times_trained(model, len(sizes)), guard.stats.ooms) == ([1] * len(sizes), 0)
    steps = events(tmp_path / "steered", "step")
    shares = [(step["batch_peak_bytes"] + step["outside_bytes"]) / step["target_bytes"] for step in steps]
    print(f"{len(shares)} steps, as shares of the budget:", *(f"{share:.2f}" for share in shares))
    assert statistics.median(shares[len(shares) // 2 :]) > 0.75
    assert max(shares) < 1.05
    # CUDA's allocator asks the reserve before it empties its cache, so a batch that fits may use the host.
    assert guard.stats.offloads <= (3 if machine.device == "cuda" else 0), [
        (step["count"], step["retries"], step["offloaded_bytes"]) for step in steps if step["offloaded_bytes"]
    ]
