"""What the guard costs: on a step that fits, and on one that runs out of memory. Prints JSON.

python -m benchmarks.overhead usual
python -m benchmarks.overhead recovered --memory-limit h100-80gb --batch-size 120
"""

import argparse
import json
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.host_clock import GUARD, LOOP, MODEL, SAMPLER, HostClock, timing
from benchmarks.lengths import NoiseDataset, load_lengths, make_cuts
from benchmarks.workloads import MODELS, SIZES, Workload, build, precision_on, require_gpu
from memguard import Guard, MemGuard, MemoryBucketingSampler
from memguard.memory.choose import default_device

FRAMES, TOKENS, WARM_UP_STEPS = 1400, 90, 4
#: Memory is held until the step is short of this share of its need, as a batch too large is.
SHORTFALLS = {"short_by_5_percent": 0.05, "short_by_40_percent": 0.4}
#: When all the work is done, the card is asked for in this many requests. For one that large, the allocator first gives
#: back its whole cache, which the pieces then have to map again.
REQUESTS = {"filled_at_the_end_of_backward": 256, "one_request_at_the_end_of_backward": 1}
#: The guard's work depends on how many layers there are, and not on their width or the length of the input.
NARROW_DIM, SHORTER_BY, MOST_CUTS = 32, 16, 8


def new_trainer(*callbacks: pl.Callback, **options: Any) -> pl.Trainer:
    device = default_device()
    options |= {"accelerator": device.type, "devices": 1, "precision": precision_on(device), "logger": False}
    options |= dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(max_epochs=1, callbacks=list(callbacks), **options)


# A usual step.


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


def usual(args: argparse.Namespace, folder: str) -> dict[str, Any]:
    """The cross-check needs no list of the guard's hooks: it is how much longer a step takes outside the model."""
    options = {"dump_dir": folder, "memory_limit": None if torch.cuda.is_available() else "4GiB"}
    result = {}
    for name, train in (("lightning", in_lightning), ("plain_loop", in_plain_loop)):
        guarded = host_ms(train, args.size, args.warm_up, args.steps, options)
        unguarded = host_ms(train, args.size, args.warm_up // 8, -(-args.steps // 4), None)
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


# A step that runs out of memory.


class Marks(pl.Callback):
    """Waits for the device after each step, so that none of the guard's work hides behind the model's."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *_: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


class Squeeze(pl.Callback):
    """Makes every other step run out of memory at first try, though the same batch has fitted before."""

    def __init__(self, guard: MemGuard, way: str) -> None:
        self._guard, self._way = guard, way
        self._is_due = False

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        first = next(layer for layer in module.modules() if isinstance(layer, nn.Linear) and layer.weight.requires_grad)
        self._hook = first.register_forward_hook(self._after_first_layer)

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        self._is_due = batch_idx >= WARM_UP_STEPS and batch_idx % 2 == 0

    def on_train_end(self, *_: Any) -> None:
        self._hook.remove()

    def _after_first_layer(self, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        is_due, self._is_due = self._is_due, False
        if not is_due:
            return
        limit_bytes = self._guard.options.limit_bytes or 0
        take = partial(torch.empty, dtype=torch.uint8, device=output.device)
        if self._way in SHORTFALLS:
            held = take(limit_bytes - int((1 - SHORTFALLS[self._way]) * self._guard.table()[0].peak_allocated_bytes))
            output.register_hook(lambda gradient, held=held: gradient)  # The graph keeps it, and no longer.
        else:
            count = REQUESTS[self._way]
            output.register_hook(lambda gradient: [take(limit_bytes // count) for _ in range(count + 1)].clear())


def time_steps(model: Workload, batch_size: int, steps: int, *callbacks: pl.Callback) -> list[float]:
    device, marks = default_device(), Marks()
    batch = {
        "features": torch.randn(batch_size, FRAMES, 80),
        "feature_lens": torch.full((batch_size,), FRAMES),
        "tokens": torch.randint(1, model.vocabulary, (batch_size, TOKENS)),
        "token_lens": torch.full((batch_size,), TOKENS),
    }
    batch = {key: value.pin_memory() if device.type == "cuda" else value for key, value in batch.items()}
    batch["ids"] = [str(row) for row in range(batch_size)]
    new_trainer(*callbacks, marks).fit(model, DataLoader([batch] * (WARM_UP_STEPS + steps), batch_size=None))
    return [end - start for start, end in pairwise(marks.times[WARM_UP_STEPS - 1 :])]


def recovered(args: argparse.Namespace, folder: str) -> dict[str, Any]:
    run = partial(time_steps, build(args.model, args.size, default_device()), args.batch_size, args.steps)
    make_guard = partial(MemGuard, memory_limit=args.memory_limit, dump_dir=folder, max_dumps=0, loss_reduction="mean")
    step_seconds = median(seconds for _ in range(args.repeats) for seconds in run(make_guard()))
    result: dict[str, Any] = {"usual_step_ms": round(1000 * step_seconds, 2)}
    for name in (*SHORTFALLS, *REQUESTS):
        seconds = run(guard := make_guard(), Squeeze(guard, name))
        result[name] = {
            "ooms": guard.stats.ooms,
            "recovered_step_in_steps": round(median(seconds[::2]) / step_seconds, 2),
            "least_and_most": [round(pick(seconds[::2]) / step_seconds, 2) for pick in (min, max)],
            "next_step_in_steps": round(median(seconds[1::2]) / step_seconds, 2),
        }
    return result


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("usual", help="the guard's work on the host, timed directly")
    command.set_defaults(measure=usual)
    command.add_argument("--size", choices=SIZES, default="full", help="for the number of layers")
    command.add_argument("--warm-up", type=int, default=40, help="steps, in which the guard settles")
    command.add_argument("--steps", type=int, default=100)
    command = commands.add_parser("recovered", help="a step that runs out of memory, in usual steps")
    command.set_defaults(measure=recovered)
    command.add_argument("--model", choices=MODELS, default="rnnt")
    command.add_argument("--size", choices=SIZES, default="full")
    command.add_argument("--memory-limit", default="v100-32gb")
    command.add_argument("--batch-size", type=int, default=48, help=f"of {FRAMES} frames and {TOKENS} tokens each")
    command.add_argument("--steps", type=int, default=12)
    command.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args(argv)
    if args.measure is recovered and args.size == "full":
        require_gpu(parser, "--size tiny --memory-limit 256MiB --batch-size 2")
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        result = args.measure(args, folder)
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU meter"
    print(json.dumps({"card": card, "torch": torch.__version__, **result}))


if __name__ == "__main__":
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    main()
