"""Training a model with all the memory that it wants and with too little, to compare the two to the bit."""

import gc
import random
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from benchmarks.ballast import ballast
from memguard import Guard
from memguard.rescue.retry import RetryOperators

KIB, MIB, GIB = 2**10, 2**20, 2**30
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
#: By device: the models' width, the frames of a batch of scale 1, and the memory that a tight run has.
WIDTH, FRAMES, ROOM = {"cpu": 32, "cuda": 512}, {"cpu": 25, "cuda": 3000}, {"cpu": 2 * MIB, "cuda": 3 * GIB}
ROWS = 4


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.linear, self.dropout = nn.BatchNorm1d(width), nn.Linear(width, 2 * width), nn.Dropout(0.1)
        self.project = nn.Linear(2 * width, width)

    def forward(self, hidden):
        return hidden + self.project(self.dropout(self.linear(self.norm(hidden.mT).mT).tanh())) / 4


class PlainBlock(Block):
    """It draws no random numbers, and does not save its input."""

    def forward(self, hidden):
        return hidden + self.project(self.linear(2 * hidden).tanh()) / 4


class Net(nn.Module):
    """Twelve blocks. A batch of scale 1 needs about two thirds of ``ROOM``."""

    def __init__(self, width, block=Block, layers=12):
        super().__init__()
        self.front, self.head = nn.Linear(8, width), nn.Linear(width, 5)
        self.blocks = nn.ModuleList(block(width) for _ in range(layers))

    def encode(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return hidden

    def loss(self, hidden, batch):
        return self.head(hidden).float().logsumexp(-1).mean()

    def forward(self, batch):
        return self.loss(self.encode(self.front(batch["features"])), batch)


def batch_of(scale, device, seed=0):
    frames = int(FRAMES[device] * scale)
    features = torch.randn(ROWS, frames, 8, generator=torch.Generator().manual_seed(seed))
    return {"features": features.to(device), "feature_lens": torch.full((ROWS,), frames, device=device)}


@dataclass
class Trained:
    model: nn.Module
    #: All that must be the same: the losses, weights, buffers and generators.
    state: dict
    calls: int
    guard: Guard | None

    @property
    def stats(self):
        return self.guard.stats


@contextmanager
def room(device, size_bytes):
    """Yields the guard's options. A GPU is really full, and the CPU has its meter."""
    with ExitStack() as stack:
        if device == "cuda":
            stack.enter_context(ballast(size_bytes))
        yield {} if device == "cuda" else {"memory_limit": size_bytes}


def train(make, scales, device="cpu", folder=None, *, room_bytes=None, step=None, optimizer=None, **options):
    """With a ``folder``, under a guard. ``step(model, batch)`` gives the loss."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    if device == "cuda":  # Or the weights could hold on to a large segment that an earlier test has left.
        gc.collect()
        torch.cuda.empty_cache()
    model = make(WIDTH[device]).to(device)
    optimizer = (optimizer or torch.optim.SGD)(model.parameters(), lr=0.01)
    losses, calls, guard = [], [], None

    def compute_loss(batch):
        calls.append(1)
        return step(model, batch) if step else model(batch)

    with ExitStack() as stack:
        if folder is not None:
            limit = {} if "memory_limit" in options else stack.enter_context(room(device, room_bytes or ROOM[device]))
            guard = stack.enter_context(Guard(model, optimizer, dump_dir=folder, **limit, **options))
        for index, scale in enumerate(scales):
            batch = batch_of(scale, device, index)
            if guard:
                losses.append(guard.backward(batch, compute_loss).loss.item())
                while index == 1 and len(scales) > 4 and not all(pin.done() for pin in _pinning(guard)):
                    time.sleep(0.05)  # Until the reserve stands, every step would be watched.
            else:
                (loss := compute_loss(batch)).backward()
                losses.append(loss.item())
            optimizer.step()
            optimizer.zero_grad()
    draws = [random.random(), np.random.rand(), torch.rand(()).item(), torch.rand((), device=device).item()]
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    return Trained(model, {"losses": losses, "draws": draws, **weights}, len(calls), guard)


def is_watched():
    return any(isinstance(mode, RetryOperators) for mode in _get_current_dispatch_mode_stack())


def reserve_of(guard):
    return guard._session._rescuer.reserve


def _pinning(guard):
    return getattr(reserve_of(guard), "_pinning", ())


def compare(folder, make, scales, device="cpu", *, step=None, optimizer=None, atol=0, **options):
    """The guarded run comes first, so that in a new process it meets cold libraries. Returns it."""
    guarded = train(make, scales, device, folder, step=step, optimizer=optimizer, **options)
    guarded.model.cpu()
    plain = train(make, scales, device, step=step, optimizer=optimizer)
    torch.testing.assert_close(guarded.state, plain.state, rtol=0, atol=atol)
    assert guarded.calls == len(scales)
    guarded.plain = plain.model
    return guarded


def helps(trained):
    """The counts of unforeseen overflows, of steps with recomputed blocks, and of steps that used the host."""
    return trained.stats.ooms, trained.stats.recomputes, trained.stats.offloads
