"""What the guard costs: on a step that fits, and on one that runs out of memory. Prints JSON.

python -m benchmarks.overhead usual --memory-limit h100-80gb --batch-size 80
python -m benchmarks.overhead recovered --memory-limit h100-80gb --batch-size 120
"""

import argparse
import json
import logging
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from functools import partial
from statistics import median
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.peers.arms import peers_allocator
from benchmarks.peers.probes import Timeline
from benchmarks.workloads import MODELS, SIZES, Workload, build, precision_on
from memguard import MemGuard
from memguard.memory.choose import default_device

FRAMES, TOKENS, WARM_UP_STEPS = 1400, 90, 4
#: Memory is held until the step is short of this share of its need, as a batch too large is.
SHORTFALLS = {"short_by_5_percent": 0.05, "short_by_40_percent": 0.4}
#: When all the work is done, the card is asked for in this many requests. For one that large, the allocator first gives
#: back its whole cache, which the pieces then have to map again.
REQUESTS = {"filled_at_the_end_of_backward": 256, "one_request_at_the_end_of_backward": 1}


class Wait(pl.Callback):
    """Keeps the host from running ahead of the device, so that none of the guard's work hides behind the model's."""

    def on_train_batch_end(self, *_: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()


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
    device = default_device()
    timeline = Timeline(device)
    batch = {
        "features": torch.randn(batch_size, FRAMES, 80),
        "feature_lens": torch.full((batch_size,), FRAMES),
        "tokens": torch.randint(1, model.vocabulary, (batch_size, TOKENS)),
        "token_lens": torch.full((batch_size,), TOKENS),
    }
    batch = {key: value.pin_memory() if device.type == "cuda" else value for key, value in batch.items()}
    batch["ids"] = [str(row) for row in range(batch_size)]
    options = {"accelerator": device.type, "devices": 1, "precision": precision_on(device), "barebones": True}
    trainer = pl.Trainer(max_epochs=1, callbacks=[*callbacks, timeline], **options)
    trainer.fit(model, DataLoader([batch] * (WARM_UP_STEPS + steps), batch_size=None))
    return timeline.seconds()[WARM_UP_STEPS:]


def usual(run: Callable[..., list[float]], make_guard: Callable[[], MemGuard], repeats: int) -> dict[str, Any]:
    result = {}
    for name, callbacks in (("running_freely", []), ("waiting_at_each_step", [Wait()])):
        times: dict[str, list[float]] = {"unguarded_ms": [], "guarded_ms": []}
        for repeat in range(repeats):
            for arm in list(times)[:: -1 if repeat % 2 else 1]:
                guards = [make_guard()] if arm == "guarded_ms" else []
                times[arm].append(round(1000 * median(run(*guards, *callbacks)), 2))
        result[name] = times
    return result


def recovered(run: Callable[..., list[float]], make_guard: Callable[[], MemGuard], repeats: int) -> dict[str, Any]:
    step_seconds = median(seconds for _ in range(repeats) for seconds in run(make_guard(), Wait()))
    result: dict[str, Any] = {"usual_step_ms": round(1000 * step_seconds, 2)}
    for name in (*SHORTFALLS, *REQUESTS):
        seconds = run(guard := make_guard(), Squeeze(guard, name), Wait())
        result[name] = {
            "ooms": guard.stats.ooms,
            "recovered_step_in_steps": round(median(seconds[::2]) / step_seconds, 2),
            "least_and_most": [round(pick(seconds[::2]) / step_seconds, 2) for pick in (min, max)],
            "next_step_in_steps": round(median(seconds[1::2]) / step_seconds, 2),
        }
    return result


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("usual", "recovered"))
    parser.add_argument("--model", choices=MODELS, default="rnnt")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--memory-limit", default="v100-32gb")
    parser.add_argument("--batch-size", type=int, default=48, help=f"of {FRAMES} frames and {TOKENS} tokens each")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=2)
    args, device = parser.parse_args(argv), default_device()
    # Unguarded runs get the same allocator as guarded ones, or its speed would count as the guard's.
    allocator = peers_allocator(device) if args.step == "usual" else nullcontext()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr), allocator:
        run = partial(time_steps, build(args.model, args.size, device), args.batch_size, args.steps)
        guard = partial(MemGuard, memory_limit=args.memory_limit, dump_dir=folder, max_dumps=0, loss_reduction="mean")
        result = (usual if args.step == "usual" else recovered)(run, guard, args.repeats)
    card = torch.cuda.get_device_name() if device.type == "cuda" else "CPU meter"
    print(json.dumps({"card": card, "torch": torch.__version__, **result}))


if __name__ == "__main__":
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    main()
