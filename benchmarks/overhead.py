"""What the guard costs: on a step that fits, and on one that runs out of memory. Prints JSON.

python -m benchmarks.overhead --model rnnt --memory-limit v100-32gb --batch-size 48
"""

import argparse
import json
import logging
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stdout
from statistics import median
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.peers.arms import peers_allocator
from benchmarks.workloads import MODELS, SIZES, Workload, build, precision_on
from memguard import MemGuard
from memguard.meters.choose import default_device

FRAMES, TOKENS, WARM_UP_STEPS = 1400, 90, 4


class Clock(pl.Callback):
    """Times whole steps, from one to the next, so that all that the guard does between them counts too."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._last = 0.0

    def on_train_batch_start(self, *_: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.seconds.append(now - self._last)
        self._last = now


class Squeeze(pl.Callback):
    """Makes every other step run out of memory at first try, though the same batch has fitted before.

    For that try, memory is held until the step is short of a ``share`` of its need, as a batch too large is.
    Without one, the try asks for more than the card has at the very end of backward. That is the worst case: all its
    work is lost, and the allocator gives its whole cache back before it gives up.
    """

    def __init__(self, guard: MemGuard, share: float | None) -> None:
        self._guard, self._share = guard, share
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
        limit_bytes = self._guard.options.limit_bytes or 0
        if is_due and self._share is None:
            output.register_hook(lambda gradient: gradient.new_empty(limit_bytes, dtype=torch.uint8).sum())
        elif is_due:
            peak_bytes = self._guard.table()[0].peak_allocated_bytes
            held = output.new_empty(limit_bytes - int((1 - self._share) * peak_bytes), dtype=torch.uint8)
            output.register_hook(lambda gradient, held=held: gradient)  # The graph keeps it, and no longer.


def time_steps(model: Workload, batch_size: int, steps: int, *callbacks: pl.Callback) -> list[float]:
    device, clock = default_device(), Clock()
    batch = {
        "features": torch.randn(batch_size, FRAMES, 80),
        "feature_lens": torch.full((batch_size,), FRAMES),
        "tokens": torch.randint(1, model.vocabulary, (batch_size, TOKENS)),
        "token_lens": torch.full((batch_size,), TOKENS),
    }
    batch = {key: value.pin_memory() if device.type == "cuda" else value for key, value in batch.items()}
    options = {"accelerator": device.type, "devices": 1, "precision": precision_on(device), "barebones": True}
    trainer = pl.Trainer(max_epochs=1, callbacks=[clock, *callbacks], **options)
    trainer.fit(model, DataLoader([batch] * (WARM_UP_STEPS + steps + 1), batch_size=None))
    return clock.seconds[WARM_UP_STEPS + 1 :]


def measure(args: argparse.Namespace, folder: str) -> dict[str, Any]:
    device = default_device()
    model = build(args.model, args.size, device)

    def guard() -> MemGuard:
        return MemGuard(memory_limit=args.memory_limit, dump_dir=folder, max_dumps=0, loss_reduction="mean")

    plain, guarded = [], []
    for _ in range(args.repeats):
        plain.append(median(time_steps(model, args.batch_size, args.steps)))
        guarded.append(median(time_steps(model, args.batch_size, args.steps, last := guard())))
    result: dict[str, Any] = {
        "card": torch.cuda.get_device_name() if device.type == "cuda" else "CPU meter",
        "torch": torch.__version__,
        "peak_allocated_gib": round(last.stats.peak_allocated_bytes / 2**30, 2),
        "unguarded_ms": [round(1000 * seconds, 2) for seconds in plain],
        "guarded_ms": [round(1000 * seconds, 2) for seconds in guarded],
    }
    for name, share in (("short_by_5_percent", 0.05), ("short_by_40_percent", 0.4), ("at_the_end_of_backward", None)):
        seconds = time_steps(model, args.batch_size, args.steps, last := guard(), Squeeze(last, share))
        result[name] = {
            "ooms": last.stats.ooms,
            "recovered_step_in_steps": round(median(seconds[::2]) / median(guarded), 2),
            "next_step_in_steps": round(median(seconds[1::2]) / median(guarded), 2),
        }
    return result


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="rnnt")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--memory-limit", default="v100-32gb")
    parser.add_argument("--batch-size", type=int, default=48, help=f"of {FRAMES} frames and {TOKENS} tokens each")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args(argv)
    # The unguarded runs get the allocator that the guard would choose, or its speed would count as the guard's.
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr), peers_allocator(default_device()):
        result = measure(args, folder)
    print(json.dumps(result))


if __name__ == "__main__":
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    main()
