"""The speed of keep_batches against accumulation tuned by hand, on the same batches. Prints a JSON line a case.

python -m benchmarks.keep_batches --librispeech librispeech.csv --ami ami.csv
"""

import argparse
import gc
import json
import logging
import math
import time
from collections.abc import Callable
from contextlib import closing
from itertools import islice, pairwise
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from lhotse.dataset import DynamicBucketingSampler
from torch.utils.data import DataLoader

from benchmarks.lengths import FEATURES, Lengths, load_lengths, make_cuts
from benchmarks.peers.cases import LONGEST_SECONDS, Setting
from benchmarks.peers.search import largest
from benchmarks.trial import Trial, fits
from benchmarks.workloads import Workload, precision_on, require_gpu
from memguard import MemGuard
from memguard.sampling.cuts import FRAMES_PER_SECOND

CASES = ("ctc-librispeech", "rnnt-librispeech", "speechlm-librispeech", "rnnt-ami", "aed-ami", "speechlm-ami")
# The micro-batches have grown by then, and the gradient check next runs at the 16th and the 32nd batch.
WARM_UP, TIMED = 8, 7
#: An arm that is cut by hand stops after the batch in which it passes this, if it has timed two.
MOST_SECONDS = 5
ACCUMULATION = 4
#: Token caps to try while they get faster, as shares of the largest that fits.
CAP_SHARES = (0.7, 0.5, 0.35)

Batch = dict[str, torch.Tensor]
#: The seconds and the micro-batches of each timed batch.
Timing = dict[str, Any]
#: From a batch's lengths to the rows of each micro-batch.
Cuts = Callable[[Lengths], list[np.ndarray]]


def in_order(size: int) -> Cuts:
    return lambda lengths: np.split(np.arange(len(lengths)), range(size, len(lengths), size))


def sorted_first(size: int) -> Cuts:
    return lambda lengths: np.split(np.argsort(-lengths[:, 0]), range(size, len(lengths), size))


def under_cap(cap_frames: int) -> Cuts:
    def cut(lengths: Lengths) -> list[np.ndarray]:
        rest, groups = np.argsort(-lengths[:, 0]), []
        while len(rest):
            group, rest = np.split(rest, [max(cap_frames // lengths[rest[0], 0], 1)])
            groups.append(group)
        return groups

    return cut


def in_quarters(lengths: Lengths) -> list[np.ndarray]:
    return np.array_split(np.arange(len(lengths)), min(ACCUMULATION, len(lengths)))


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

    def __init__(self, count: Callable[[], int], most_seconds: float = math.inf) -> None:
        self._count, self._most_seconds = count, most_seconds
        self._marks: list[tuple[Any, float, int]] = []

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._mark(pl_module.device)

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        self._mark(pl_module.device)
        trainer.should_stop = len(self._marks) > 3 and self._marks[-1][1] - self._marks[1][1] > self._most_seconds

    def timing(self, start: int, stop: int | None = None) -> Timing:
        if self._marks[-1][0] is not None:
            torch.cuda.synchronize()
        pairs = list(pairwise(self._marks))[start:stop]
        seconds = [a[0].elapsed_time(b[0]) / 1000 if a[0] is not None else b[1] - a[1] for a, b in pairs]
        return {"seconds": [round(each, 4) for each in seconds], "microbatches": [b[2] - a[2] for a, b in pairs]}

    def _mark(self, device: torch.device) -> None:
        event = torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if device.type == "cuda" else None
        self._marks.append((event, time.perf_counter(), self._count()))


class Bench:
    def __init__(self, setting: Setting, lengths: Lengths, batch_size: int) -> None:
        self.setting, self.lengths, self.batch_size = setting, lengths, batch_size
        self.workload = setting.build_model()

    def batch_of(self, lengths: Lengths) -> Batch:
        """With zeros for padding, and pinned, as a DataLoader would give it."""
        device, (frames, tokens) = self.setting.device, torch.from_numpy(lengths).T.contiguous()
        is_real = torch.arange(int(frames.max()), device=device) < frames.to(device)[:, None]
        labels = torch.randint(1, self.workload.vocabulary, (len(lengths), int(tokens.max())))
        batch = {
            "features": torch.randn(*is_real.shape, FEATURES, device=device).masked_fill_(~is_real[..., None], 0),
            "feature_lens": frames,
            "tokens": labels.masked_fill(torch.arange(labels.shape[1]) >= tokens[:, None], 0),
            "token_lens": tokens,
        }
        pinned = {"device": "cpu", "pin_memory": device.type == "cuda"}
        return {name: torch.empty_like(tensor, **pinned).copy_(tensor) for name, tensor in batch.items()}

    def random_batches(self, count: int) -> list[Batch]:
        return [self.batch_of(part) for part in np.split(self.lengths[: count * self.batch_size], count)]

    def bucketed_batches(self, max_frames: int, count: int) -> list[Batch]:
        lengths = self.lengths[:10_000]
        sampler = DynamicBucketingSampler(
            make_cuts(lengths), max_duration=max_frames / FRAMES_PER_SECOND, num_buckets=4 if self.setting.tiny else 30
        )
        rows = ([int(cut.id.removeprefix("cut-")) for cut in cuts] for cuts in islice(sampler, count))
        return [self.batch_of(lengths[each]) for each in rows]

    def largest_that_survive(self) -> tuple[int, int]:
        """The fixed size and the cap on padded frames that fit the longest audio, and the longest transcript."""
        gc.collect()  # The last case's model.
        extremes = [tuple(self.lengths[self.lengths[:, column].argmax()].tolist()) for column in (0, 1)]
        with closing(self.setting.open_meter(tune_allocator=True)) as meter:
            trial = Trial(self.workload, meter)

            def share_of(rows: Callable[[int], int]) -> float | None:
                shares = [trial([example] * max(rows(example[0]), 1)) for example in dict.fromkeys(extremes)]
                return None if None in shares else max(filter(None, shares))

            size = largest(lambda size: share_of(lambda _: size), start=2, guess=2)
            frames = size * extremes[0][0]
            return size, largest(lambda cap: share_of(lambda longest: cap // longest), start=frames, guess=frames)

    def by_hand(self, cuts: Cuts, batches: list[Batch]) -> Timing | None:
        """None after an OOM. A small batch goes first, and makes the optimizer's state."""
        model = Accumulating(self.workload, cuts)
        clock, batches = Clock(lambda: model.microbatches, MOST_SECONDS), [self.batch_of(self.lengths[-4:]), *batches]
        with closing(self.setting.open_meter(tune_allocator=True)) as meter:
            has_fitted = fits(lambda: self.fit(model, batches, clock), meter, self.setting.device)
        return clock.timing(1) if has_fitted else None

    def guarded(self, random: list[Batch], bucketed: list[Batch]) -> dict[str, Any]:
        guard = MemGuard(memory_limit=self.setting.memory_limit, keep_batches=True)
        clock = Clock(lambda: guard.stats.microbatches + guard.stats.steps - guard.stats.splits)
        self.fit(self.workload, random + bucketed, guard, clock)
        return {
            "memguard_warming_up": clock.timing(0, WARM_UP),
            "memguard": clock.timing(WARM_UP, len(random)),
            "bucketed_memguard": clock.timing(len(random) + 1),
            "memguard_ooms": guard.stats.ooms,
            "memguard_peak_gib": round(guard.stats.peak_allocated_bytes / 2**30, 2),
        }

    def fit(self, model: pl.LightningModule, batches: list[Batch], *callbacks: pl.Callback) -> None:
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
            trainer.fit(model, DataLoader(batches, batch_size=None, collate_fn=dict))


def lengths_of(batch: Batch) -> Lengths:
    return torch.stack([batch["feature_lens"], batch["token_lens"]], dim=1).numpy()


def speed_up(timing: Timing, baseline: Timing) -> float:
    """Over the batches that both have timed."""
    seconds, baseline_seconds = map(sum, zip(*zip(timing["seconds"], baseline["seconds"], strict=False), strict=True))
    return round(baseline_seconds / seconds, 3)


def shrinking(run: Callable[[int], Timing | None], value: int) -> Timing:
    """Run at ``value``, and after an OOM at smaller ones."""
    while (timing := run(value)) is None:
        value = int(0.9 * value)
    return {"setting": value, **timing}


def measure(bench: Bench) -> dict[str, Any]:
    size, cap = bench.largest_that_survive()
    random = bench.random_batches(WARM_UP + TIMED)
    timed, bucketed = random[WARM_UP:], []

    def in_buckets(max_frames: int) -> Timing | None:
        bucketed[:] = bench.bucketed_batches(ACCUMULATION * max_frames, 1 + TIMED)
        return bench.by_hand(in_quarters, bucketed[1:])

    best = shrinking(lambda cap: bench.by_hand(under_cap(cap), timed), cap)
    cap = best["setting"]
    for share in CAP_SHARES:
        smaller = shrinking(lambda cap: bench.by_hand(under_cap(cap), timed), int(share * cap))
        if speed_up(smaller, best) < 1:
            break
        best = smaller
    arms = {
        "fixed": shrinking(lambda size: bench.by_hand(in_order(size), timed), size),
        "sorted": shrinking(lambda size: bench.by_hand(sorted_first(size), timed), size),
        "token_cap": best,
        "bucketed": shrinking(in_buckets, cap),
    }
    ours = bench.guarded(random, bucketed)
    speed_ups = {name: speed_up(ours["bucketed_" * (name == "bucketed") + "memguard"], arms[name]) for name in arms}
    audio_seconds = sum(int(batch["feature_lens"].sum()) for batch in timed) / FRAMES_PER_SECOND
    speed = round(audio_seconds / sum(ours["memguard"]["seconds"]))
    return {"speed_ups": speed_ups, "audio_seconds_a_second": speed, **arms, **ours}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="case", help=f"by default all of: {', '.join(CASES)}")
    parser.add_argument("--librispeech", default="librispeech", help="a CSV file of frames and word pieces")
    parser.add_argument("--ami", help="a CSV file of frames and characters")
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, to check the benchmark itself")
    args = parser.parse_args(argv)
    if not args.tiny:
        require_gpu(parser, "--tiny")
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    logging.getLogger("memguard").setLevel(logging.WARNING)
    for case in args.cases or CASES:
        corpus = case.split("-")[1]
        setting = Setting(case, corpus, "10MiB" if args.tiny else "v100-32gb", tiny=args.tiny)
        source = getattr(args, corpus) or corpus
        lengths = np.random.default_rng(0).permutation(
            load_lengths(source, divide_tokens=3 if source == args.ami else 1)
        )
        lengths = lengths[lengths[:, 0] <= LONGEST_SECONDS * FRAMES_PER_SECOND]
        result = measure(Bench(setting, *((-(-lengths[:2000] // 10), 16) if args.tiny else (lengths, 256))))
        gpu = "CPU meter" if args.tiny else torch.cuda.get_device_name()
        print(json.dumps({"case": case, "gpu": gpu, "torch": torch.__version__, **result}), flush=True)


if __name__ == "__main__":
    main()
