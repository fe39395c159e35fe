"""Training in a plain loop with and without a guard, to compare the updates."""

import random
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from memguard import Guard, is_trial
from tests.deep import Network
from tests.toy import events, lengths, loader

KEEP, SPLIT = {"keep_batches": "repeatable"}, {"on_oom": "split"}
SIZE, LIMIT = 24, "1MiB"


def batches(count=2, size=SIZE, seed=0):
    return list(loader(lengths(count * size, seed, frames=(10, 100), tokens_a_frame=(0.05, 0.3)), size))


def small(loss="attention", **options):
    return Network(loss, layers=3, **options)


@dataclass
class Run:
    model: nn.Module
    results: list
    #: For each batch, the batches that the step was called on outside trial runs, and how many trial runs it had.
    calls: list
    trials: list
    stats: object = None

    @property
    def counts(self):
        return [len(calls) for calls in self.calls]


def train(folder, model, data, step=None, limit=LIMIT, **options):
    """``step(model, batch, index)`` gives the loss. With ``limit=None`` there is no guard."""
    torch.manual_seed(1)
    random.seed(1)
    np.random.seed(1)
    optimizer, run = torch.optim.SGD(model.parameters(), lr=0.01), Run(model, [], [], [])
    guard = limit and Guard(model, optimizer, memory_limit=limit, dump_dir=folder / "memguard", **options)

    def compute_loss(batch):
        if is_trial():
            run.trials[-1] += 1
        else:
            run.calls[-1].append(batch["ids"])
        return step(model, batch, len(run.results)) if step else model(batch)

    with guard or nullcontext():
        for batch in data:
            run.calls.append([])
            run.trials.append(0)
            optimizer.zero_grad()
            if guard:
                run.results.append(guard.backward(batch, compute_loss))
            else:
                result = compute_loss(batch)
                (result[0] if isinstance(result, tuple) else result).backward()
                run.results.append(result)
            optimizer.step()
    run.stats = guard and guard.stats
    return run


def same_updates(folder, make, data=None, step=None, **options):
    """Asserts that the guard's weights and buffers are an unguarded run's, and returns the guarded run."""
    data = data or batches()
    reference, run = train(folder, make(), data, step, None), train(folder, make(), data, step, **options or KEEP)
    torch.testing.assert_close(run.model.state_dict(), reference.model.state_dict(), rtol=1e-5, atol=1e-6)
    return run


def said(folder, kind, rank=0):
    return [event["text"] for event in events(folder, "notice", rank) if event["kind"] == kind]


class HearsPadding(Network):
    """Its convolution carries the padding into the last frames, as a Conformer's does."""

    def __init__(self, loss="attention", **options):
        super().__init__(loss, layers=2, **options)
        self.blocks.append(Convolution(self.front.out_features))


class Convolution(nn.Conv1d):
    def __init__(self, width):
        super().__init__(width, width, 15, padding=7, groups=width)

    def forward(self, hidden):
        return super().forward(hidden.mT).mT
