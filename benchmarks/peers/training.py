"""One arm under a real Trainer, timed by the clock."""

import re
import time
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader

from benchmarks.lengths import FRAMES_PER_SECOND, NoiseDataset
from benchmarks.peers.arms import Guarded, Peer, Recipe
from benchmarks.peers.cases import Corpus, Setting, corpus_of
from benchmarks.workloads import precision_on
from memguard import is_oom

_LOADING = {"num_workers": 8, "persistent_workers": True, "multiprocessing_context": "fork", "pin_memory": True}


class Step(NamedTuple):
    epoch: int
    #: The padded shape.
    size: int
    frames: int
    tokens: int
    #: What was trained, without padding.
    real_frames: int
    #: From the end of the step before, so that loading, planning and the start of an epoch count.
    seconds: float
    peak_share: float | None
    #: These two count from the start of the run.
    ooms: int
    compiled_graphs: int


def speed(steps: Sequence[Step]) -> float:
    """Unpadded audio seconds per second."""
    return sum(step.real_frames for step in steps) / FRAMES_PER_SECOND / sum(step.seconds for step in steps)


@dataclass
class Outcome:
    steps: list[Step] = field(default_factory=list)
    ooms: int = 0
    #: How often the allocator had to empty its cache to find room.
    retries: int = 0
    #: Examples of the corpus that the arm leaves out.
    dropped: int = 0
    error: str | None = None
    notices: list[str] = field(default_factory=list)


class _Timeline(pl.Callback):
    """Marks the end of each step. It never waits for the device."""

    def __init__(self, run: Peer | Guarded, device: torch.device) -> None:
        self._run, self._is_cuda = run, device.type == "cuda"
        self._marks: list[Any] = []
        self._skips = 0
        self._batches: list[tuple[int, list[str], list[str], int, int]] = []

    def on_train_start(self, *_: Any) -> None:
        counters.clear()
        self._mark()

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        skipped, graphs = self._run.skipped_ids[self._skips :], counters["stats"]["unique_graphs"]
        self._skips += len(skipped)
        self._batches.append((trainer.current_epoch, batch["ids"], skipped, self._run.ooms, graphs))
        self._mark()

    def steps(self, corpus: Corpus) -> list[Step]:
        steps, shares, timed = [], self._run.shares(), zip(self._batches, self._seconds(), strict=True)
        for count, ((epoch, ids, skipped, *counts), seconds) in enumerate(timed):
            shape = len(ids), *map(max, zip(*corpus.lengths_of(ids), strict=True))
            real_frames = sum(frames for frames, _ in corpus.lengths_of(set(ids) - set(skipped)))
            share = round(shares[count], 3) if count in shares else None
            steps.append(Step(epoch, *shape, real_frames, round(seconds, 4), share, *counts))
        return steps

    def _mark(self) -> None:
        if self._is_cuda:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def _seconds(self) -> list[float]:
        if not self._is_cuda:
            return [end - start for start, end in pairwise(self._marks)]
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self._marks)]


def train(
    arm: str, setting: Setting, recipe: Recipe | None, *callbacks: pl.Callback, is_alone: bool = True, **length: int
) -> Outcome:
    """Train a peer by its ``recipe``, or memguard without one, for the Trainer's ``max_epochs`` or ``max_steps``."""
    device, outcome = setting.device, Outcome()
    with ExitStack() as stack:
        run = Peer(arm, setting, recipe, stack) if recipe else Guarded(arm, setting, stack)
        dataset, timeline = NoiseDataset(run.workload.vocabulary), _Timeline(run, device)
        trainer = pl.Trainer(
            accelerator=device.type,
            devices=1,
            precision=precision_on(device),
            callbacks=[run.callback, timeline, *callbacks],
            use_distributed_sampler=False,
            barebones=True,
            **run.options,
            **length,
        )
        try:
            trainer.fit(run.module, DataLoader(dataset, None, sampler=run.sampler, **{} if setting.tiny else _LOADING))
        except Exception as error:
            traceback.print_exc()
            outcome.error, outcome.ooms = describe(error), int(is_oom(error))
            if is_alone and isinstance(run, Peer):
                run.check_is_alone()
        outcome.steps, outcome.notices = timeline.steps(corpus_of(setting)), run.notices()
        outcome.ooms, outcome.dropped = max(outcome.ooms, run.ooms), run.dropped
        outcome.retries = torch.cuda.memory_stats(device)["num_alloc_retries"] if device.type == "cuda" else 0
        return outcome


def describe(error: BaseException) -> str:
    """Its first line, without the folders that torch was built in."""
    return re.sub(r"/\S*/", "", f"{type(error).__name__}: {error}".splitlines()[0])[:160]
