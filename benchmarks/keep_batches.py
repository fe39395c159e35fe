"""The speed of keep_batches against accumulation tuned by hand. Prints a JSON line as each case ends, and then a table.

python -m benchmarks.keep_batches --librispeech librispeech.csv --ami ami.csv
python -m benchmarks.keep_batches --table benchmarks/results/keep_batches.jsonl

memguard's time is that of one whole ``fit`` by the clock, with its start-up and every check. The baselines are timed
warm, on a few evenly spaced batches among the same ones, and their tuning is not counted.
"""

import argparse
import gc
import json
import logging
import time
from collections.abc import Callable
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import fmean, geometric_mean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.lengths import FEATURES, Lengths, load_lengths
from benchmarks.peers.cases import LONGEST_SECONDS, Setting
from benchmarks.peers.search import largest
from benchmarks.trial import Trial, fits
from benchmarks.workloads import Workload, precision_on, require_gpu
from memguard import MemGuard
from memguard.sampling.cuts import FRAMES_PER_SECOND

#: A case is named model-corpus, and may end in -batchnorm.
CASES = ("aed-ami", "ctc-librispeech", "rnnt-ami", "speechlm-librispeech", "ctc-librispeech-batchnorm")

Batch = dict[str, torch.Tensor]
#: The seconds and the micro-batches of each batch.
Timing = dict[str, Any]
#: From a batch's lengths to the rows of each micro-batch.
Cuts = Callable[[Lengths], list[np.ndarray]]


def in_order(size: int) -> Cuts:
    return lambda lengths: np.split(np.arange(len(lengths)), range(size, len(lengths), size))


def under_cap(cap_frames: int) -> Cuts:
    def cut(lengths: Lengths) -> list[np.ndarray]:
        rest, groups = np.argsort(-lengths[:, 0]), []
        while len(rest):
            group, rest = np.split(rest, [max(cap_frames // lengths[rest[0], 0], 1)])
            groups.append(group)
        return groups

    return cut


class FrameBatchNorm(nn.BatchNorm1d):
    """Over the channels of (batch, frames, channels), as in the Conformer's paper."""

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return super().forward(hidden.mT).mT


class Accumulating(pl.LightningModule):
    """Micro-batches as one writes them by hand: trimmed, and chosen from lengths on the host."""

    def __init__(self, workload: Workload, cuts: Cuts) -> None:
        super().__init__()
        self.workload, self.cuts, self.automatic_optimization, self.microbatches = workload, cuts, False, 0

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        self.lengths = lengths_of(batch)
        return batch

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        optimizer: Any = self.optimizers()
        optimizer.zero_grad()
        for rows in self.cuts(self.lengths):
            (frames, tokens), index = (
                self.lengths[rows].max(0),
                torch.from_numpy(rows).to(self.device, non_blocking=True),
            )
            trimmed = {**batch, "features": batch["features"][:, :frames], "tokens": batch["tokens"][:, :tokens]}
            microbatch = {name: tensor.index_select(0, index) for name, tensor in trimmed.items()}
            self.manual_backward(self.workload.training_step(microbatch, batch_idx) * len(rows) / len(self.lengths))
            self.microbatches += 1
        optimizer.step()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.workload.configure_optimizers()


class Clock(pl.Callback):
    """Times each batch from the end of the last on the device, which it never waits for."""

    def __init__(self, count: Callable[[], int]) -> None:
        self._count = count
        self._marks: list[tuple[Any, float, int]] = []

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._mark(pl_module.device)

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        self._mark(pl_module.device)

    def timing(self, start: int = 0) -> Timing:
        if self._marks[-1][0] is not None:
            torch.cuda.synchronize()
        pairs = list(pairwise(self._marks))[start:]
        seconds = [a[0].elapsed_time(b[0]) / 1000 if a[0] is not None else b[1] - a[1] for a, b in pairs]
        return {"seconds": [round(each, 4) for each in seconds], "microbatches": [b[2] - a[2] for a, b in pairs]}

    def _mark(self, device: torch.device) -> None:
        event = torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if device.type == "cuda" else None
        self._marks.append((event, time.perf_counter(), self._count()))


class Bench:
    def __init__(self, setting: Setting, lengths: Lengths, batch_size: int) -> None:
        self.setting, self.lengths, self.batch_size = setting, lengths, batch_size
        self.workload = setting.build_model()
        for block in self.workload.network.encoder.blocks if setting.case.endswith("-batchnorm") else ():
            block.convolution.norm = FrameBatchNorm(block.convolution.depthwise.out_channels, device=setting.device)
        noise = torch.randn(batch_size * int(lengths[:, 0].max()) * FEATURES, device=setting.device)
        self._noise = self._on_host(noise)

    def batch_of(self, lengths: Lengths) -> Batch:
        """Pinned, as a DataLoader would give it. All batches' features are views of one stretch of noise."""
        frames, tokens = torch.from_numpy(lengths).T.contiguous()
        shape = torch.Size((len(lengths), int(frames.max()), FEATURES))
        labels = torch.randint(1, self.workload.vocabulary, (len(lengths), int(tokens.max())))
        return {
            "features": self._noise[: shape.numel()].view(shape),
            "feature_lens": self._on_host(frames),
            "tokens": self._on_host(labels.masked_fill(torch.arange(labels.shape[1]) >= tokens[:, None], 0)),
            "token_lens": self._on_host(tokens),
        }

    def random_batches(self, count: int) -> list[Batch]:
        return [self.batch_of(part) for part in np.split(self.lengths[: count * self.batch_size], count)]

    def largest_that_survives(self) -> int:
        """The fixed size that fits the longest audio, and the longest transcript."""
        gc.collect()  # The last case's model.
        extremes = [tuple(self.lengths[self.lengths[:, column].argmax()].tolist()) for column in (0, 1)]
        with closing(self.setting.open_meter(tune_allocator=True)) as meter:
            trial = Trial(self.workload, meter)

            def share_of(size: int) -> float | None:
                shares = [trial([example] * size) for example in dict.fromkeys(extremes)]
                return None if None in shares else max(filter(None, shares))

            return largest(share_of, start=2, guess=2)

    def by_hand(self, cuts: Cuts, batches: list[Batch]) -> Timing | None:
        """None after an OOM. A small batch goes first, and makes the optimizer's state."""
        model = Accumulating(self.workload, cuts)
        clock, batches = Clock(lambda: model.microbatches), [self.batch_of(self.lengths[-4:]), *batches]
        with closing(self.setting.open_meter(tune_allocator=True)) as meter:
            has_fitted = fits(lambda: self.fit(model, batches, clock), meter, self.setting.device)
        return clock.timing(1) if has_fitted else None

    def guarded(self, batches: list[Batch]) -> Timing:
        guard = MemGuard(memory_limit=self.setting.memory_limit, keep_batches=True)
        clock = Clock(lambda: guard.stats.microbatches + guard.stats.steps - guard.stats.splits)
        total_seconds = self.fit(self.workload, batches, guard, clock)
        counts = {name: getattr(guard.stats, name) for name in ("splits", "ooms", "offloads", "recomputes")}
        peak_gib = round(guard.stats.peak_allocated_bytes / 2**30, 2)
        return {"total_seconds": round(total_seconds, 2), **counts, "peak_gib": peak_gib, **clock.timing()}

    def fit(self, model: pl.LightningModule, batches: list[Batch], *callbacks: pl.Callback) -> float:
        """Returns its seconds by the clock."""
        device = self.setting.device
        self.workload.zero_grad()
        gc.collect()
        with TemporaryDirectory() as folder:
            trainer = pl.Trainer(
                accelerator=device.type, devices=1, precision=precision_on(device), max_epochs=1, logger=False,
                enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
                callbacks=list(callbacks), default_root_dir=folder,
            )  # fmt: skip
            trainer.strategy.teardown = lambda: None  # It would move the model to the host.
            started_at = time.perf_counter()
            trainer.fit(model, DataLoader(batches, batch_size=None, collate_fn=dict))
            torch.zeros((), device=device).item()  # It waits for the device.
            return time.perf_counter() - started_at

    def _on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(tensor, device="cpu", pin_memory=self.setting.device.type == "cuda").copy_(tensor)


def lengths_of(batch: Batch) -> Lengths:
    return torch.stack([batch["feature_lens"], batch["token_lens"]], dim=1).numpy()


def speed_up(timing: Timing, baseline: Timing) -> float:
    """The baseline's mean time for a batch, over memguard's with everything counted."""
    return round(float(np.mean(baseline["seconds"])) * len(timing["seconds"]) / timing["total_seconds"], 3)


def shrinking(run: Callable[[int], Timing | None], value: int) -> Timing:
    """Run at ``value``, and after an OOM at smaller ones."""
    while (timing := run(value)) is None:
        value = int(0.9 * value)
    return {"setting": value, **timing}


def measure(bench: Bench, count: int, baseline_count: int) -> dict[str, Any]:
    size, batches = bench.largest_that_survives(), bench.random_batches(count)
    places = np.linspace(0, count - 1, baseline_count).round().astype(int).tolist()
    some, cap = [batches[place] for place in places], size * int(bench.lengths[:, 0].max())
    arms = {
        "fixed": shrinking(lambda size: bench.by_hand(in_order(size), some), size),
        "token_cap": shrinking(lambda cap: bench.by_hand(under_cap(cap), some), cap),
    }
    ours = bench.guarded(batches)
    speed_ups = {name: speed_up(ours, arm) for name, arm in arms.items()}
    return {"speed_ups": speed_ups, "baseline_batches": places, **arms, "memguard": ours}


def table(results: list[dict[str, Any]]) -> str:
    """In Markdown. The geometric mean leaves out the cases with BatchNorm, whose baselines give other updates."""

    def row(*cells: object) -> str:
        return f"| {' | '.join(map(str, cells))} |"

    lines = [row("case", "batches", "fixed size", "token cap", "first batch", "later batches"), "|---" * 6 + "|"]
    for result in results:
        first, *later = result["memguard"]["seconds"]
        speed_ups = (f"{each:.2f}" for each in result["speed_ups"].values())
        lines.append(row(result["case"], 1 + len(later), *speed_ups, f"{first:.1f} s", f"{fmean(later):.2f} s"))
    exact = [result["speed_ups"].values() for result in results if not result["case"].endswith("-batchnorm")]
    if exact:
        means = (f"**{geometric_mean(column):.2f}**" for column in zip(*exact, strict=True))
        lines.append(row("**geometric mean**, without BatchNorm", "", *means, "", ""))
    return "\n".join(lines)


def run_case(case: str, args: argparse.Namespace) -> dict[str, Any]:
    started_at, corpus = time.perf_counter(), case.split("-")[1]
    setting = Setting(case, corpus, "10MiB" if args.tiny else "v100-32gb", tiny=args.tiny)
    source = getattr(args, corpus) or corpus
    lengths = np.random.default_rng(0).permutation(load_lengths(source, divide_tokens=3 if source == args.ami else 1))
    lengths = lengths[lengths[:, 0] <= LONGEST_SECONDS * FRAMES_PER_SECOND]
    count = args.batchnorm_batches if case.endswith("-batchnorm") else args.batches
    sizes = (-(-lengths[:2000] // 10), 16) if args.tiny else (lengths, 256)
    result = measure(Bench(setting, *sizes), count, args.baseline_batches)
    gpu = "CPU meter" if args.tiny else torch.cuda.get_device_name()
    case_seconds = round(time.perf_counter() - started_at, 1)
    return {"case": case, "gpu": gpu, "torch": torch.__version__, "case_seconds": case_seconds, **result}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="case", help=f"by default all of: {', '.join(CASES)}")
    parser.add_argument("--librispeech", default="librispeech", help="a CSV file of frames and word pieces")
    parser.add_argument("--ami", help="a CSV file of frames and characters")
    parser.add_argument("--batches", type=int, default=100, help="how many batches memguard trains")
    parser.add_argument("--batchnorm-batches", type=int, default=6, help="the same, in a case with BatchNorm")
    parser.add_argument("--baseline-batches", type=int, default=3, help="how many of them each baseline trains")
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, to check the benchmark itself")
    parser.add_argument("--table", type=Path, help="measure nothing, and print the table of this file's JSON lines")
    args = parser.parse_args(argv)
    if args.table:
        print(table([json.loads(line) for line in args.table.read_text().splitlines() if line.startswith("{")]))
        return
    if min(args.batches, args.batchnorm_batches) < 2:
        parser.error("memguard must train at least 2 batches.")
    if not args.tiny:
        require_gpu(parser, "--tiny")
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    logging.getLogger("memguard").setLevel(logging.WARNING)
    results = []
    for case in args.cases or CASES:
        results.append(run_case(case, args))
        print(json.dumps(results[-1]), flush=True)
    print(table(results))


if __name__ == "__main__":
    main()
