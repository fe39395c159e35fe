"""The guard's time on the host in a step that fits, under Lightning and in a plain loop. Prints JSON.

python -m benchmarks.overhead
"""

import argparse
import json
import logging
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import islice
from typing import Any
from unittest import mock

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.host_clock import GUARD, LOOP, MODEL, SAMPLER, HostClock, timing
from benchmarks.lengths import NoiseDataset, load_lengths, make_cuts
from benchmarks.workloads import SIZES, Workload, build, precision_on
from memguard import Guard, MemGuard, MemoryBucketingSampler
from memguard.memory.choose import default_device

#: The guard's work depends on how many layers there are, and not on their width or the length of the input.
NARROW_DIM, SHORTER_BY, MOST_CUTS = 32, 16, 8


def new_trainer(*callbacks: pl.Callback, **options: Any) -> pl.Trainer:
    device = default_device()
    options |= {"accelerator": device.type, "devices": 1, "precision": precision_on(device), "logger": False}
    options |= dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(max_epochs=1, callbacks=list(callbacks), **options)


def narrow_model(size: str, clock: HostClock) -> Workload:
    with mock.patch.dict(SIZES, narrow=replace(SIZES[size], dim=NARROW_DIM, heads=2)):
        model = build("ctc", "narrow", default_device())
    for layer in [layer for layer in model.modules() if isinstance(layer, nn.Conv1d)]:
        layer.statistics = nn.BatchNorm1d(NARROW_DIM, device=model.device)  # The buffers that most Conformers have.
    model.training_step = clock.timed(MODEL, model.training_step)
    return model


def in_lightning(clock: HostClock, model: Workload, loader: Any, steps: int, options: dict[str, Any] | None) -> None:
    def time_optimizer(trainer: pl.Trainer, _: Workload) -> None:
        trainer.optimizers[0].step = clock.timed(MODEL, trainer.optimizers[0].step)

    def step_and_log(batch: dict[str, Any], batch_idx: int) -> Tensor:
        model.log("loss", loss := step(batch, batch_idx))
        return loss

    step, model.training_step = model.training_step, step_and_log
    marks = pl.callbacks.LambdaCallback(on_train_start=time_optimizer, on_train_batch_end=lambda *_: clock.end_step())
    new_trainer(*([MemGuard(**options)] if options else []), marks, max_steps=steps).fit(model, loader)


def in_plain_loop(clock: HostClock, model: Workload, loader: Any, steps: int, options: dict[str, Any] | None) -> None:
    device, optimizer = model.device, model.configure_optimizers()
    guard = Guard(model, optimizer, **options) if options else None

    def compute_loss(batch: dict[str, Any]) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            return model.training_step(batch, 0)

    for on_host in islice(clock.timed_items(GUARD, guard.batches(loader)) if guard else loader, steps):
        batch = {key: value.to(device) if torch.is_tensor(value) else value for key, value in on_host.items()}
        optimizer.zero_grad()
        guard.backward(batch, clock.timed(LOOP, compute_loss)) if guard else compute_loss(batch).backward()
        clock.timed(MODEL, optimizer.step)()
        clock.end_step()
    if guard:
        guard.close()


def host_ms(train: Callable[..., None], size: str, warm_up: int, steps: int, options: Any) -> dict[str, Any]:
    """For each account, its milliseconds in each step after the warm-up."""
    lengths = load_lengths()[: MOST_CUTS * (warm_up + steps + 50)] // SHORTER_BY + 1
    sampler = MemoryBucketingSampler(make_cuts(lengths), max_cuts=MOST_CUTS, shuffle=True)
    with timing(clock := HostClock()):
        model = narrow_model(size, clock)
        loader = DataLoader(NoiseDataset(model.vocabulary), sampler=sampler, batch_size=None)
        train(clock, model, loader, warm_up + steps, options)
    timed = clock.steps[warm_up:]
    return {account: 1000 * np.array([step[account] for step in timed]) for account in (GUARD, SAMPLER, MODEL, LOOP)}


def measure(args: argparse.Namespace, folder: str) -> dict[str, Any]:
    """The cross-check needs no list of the guard's hooks: it is how much longer a step takes outside the model."""
    options = {"dump_dir": folder, "memory_limit": None if torch.cuda.is_available() else "4GiB"}
    result = {}
    for name, train in (("lightning", in_lightning), ("plain_loop", in_plain_loop)):
        guarded = host_ms(train, args.size, args.warm_up, args.steps, options)
        unguarded = host_ms(train, args.size, args.warm_up // 8, -(-args.steps // 3), None)
        figures = {
            "median_ms": np.median(guarded[GUARD]),
            "mean_ms": np.mean(guarded[GUARD]),
            "p99_ms": np.percentile(guarded[GUARD], 99),
            "guarded_minus_unguarded_ms": np.median(guarded[GUARD] + guarded[LOOP]) - np.median(unguarded[LOOP]),
            "sampler_ms": np.median(guarded[SAMPLER]),
            "guarded_model_ms": np.median(guarded[MODEL]),
            "unguarded_model_ms": np.median(unguarded[MODEL]),
        }
        result[name] = {key: round(float(value), 3) for key, value in figures.items()}
    return result


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="full", help="for the number of layers")
    parser.add_argument("--warm-up", type=int, default=16, help="steps, in which the guard settles")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        result = measure(args, folder)
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU meter"
    print(json.dumps({"card": card, "torch": torch.__version__, **result}))


if __name__ == "__main__":
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    main()
