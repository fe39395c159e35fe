"""One arm under a real Trainer, for a stretch of steps."""

import multiprocessing
import traceback
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader

from benchmarks.lengths import NoiseDataset
from benchmarks.peers.arms import Guarded, Peer, Recipe, sampler_of
from benchmarks.peers.cases import Corpus, Setting, corpus_of
from benchmarks.peers.probes import Timeline
from benchmarks.peers.speed import Mix, Step
from benchmarks.workloads import precision_on
from memguard import is_oom
from memguard.memory.meter import GpuMemory

#: Left out of every arm's speed: they load kernels, start the workers and make the optimizer's state.
WARM_UP_STEPS = 5

_LOADING = {"num_workers": 4, "persistent_workers": True, "multiprocessing_context": "fork", "pin_memory": True}


@dataclass
class Stretch:
    steps: list[Step] = field(default_factory=list)
    ooms: int = 0
    #: How many of them had come by the end of each step.
    ooms_so_far: list[int] = field(default_factory=list)
    #: Examples of the corpus that the arm leaves out.
    dropped: int = 0
    error: str | None = None
    #: Who held the card when a peer crashed.
    crash_card: GpuMemory | None = None
    mix: Mix | None = None
    #: What the arm has learned, for its next stretch.
    state: Any = None

    @property
    def timed(self) -> list[Step]:
        return self.steps[WARM_UP_STEPS:]


class _LeaveOnDevice(SingleDeviceStrategy):
    def teardown(self) -> None:
        """The process is about to end, and moving a large model and its optimizer to the host takes seconds."""


def train(
    arm: str,
    setting: Setting,
    recipe: Recipe | None,
    *,
    steps: int,
    seed: int = 0,
    state: Any = None,
    survey: bool = True,
    callbacks: Sequence[pl.Callback] = (),
) -> Stretch:
    """Train a peer by its ``recipe``, or memguard without one. With ``survey``, list a whole epoch too."""
    corpus, device, timeline = corpus_of(setting), setting.device, Timeline(setting.device)
    with ExitStack() as stack:
        if survey and recipe:  # A peer's batches do not depend on its training, so a spare core lists them meanwhile.
            pool = stack.enter_context(ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")))
            listing = pool.submit(_peers_epoch, arm, setting, recipe, seed)
        run = Peer(arm, setting, recipe, seed, state, stack) if recipe else Guarded(arm, setting, seed, state, stack)
        loader = DataLoader(
            NoiseDataset(run.workload.vocabulary),
            sampler=run.sampler,
            batch_size=None,
            **({} if setting.tiny else _LOADING),
        )
        stretch = Stretch()
        tally = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: stretch.ooms_so_far.append(run.ooms))
        trainer = pl.Trainer(
            accelerator=device.type,
            devices=1,
            strategy=_LeaveOnDevice(device),
            precision=precision_on(device),
            max_steps=steps,
            max_epochs=-1,
            callbacks=[*run.callbacks, timeline, tally, *callbacks],
            use_distributed_sampler=False,
            barebones=True,
        )
        try:
            trainer.fit(run.module, loader)
        except Exception as error:
            print(traceback.format_exc())
            stretch.error, stretch.ooms = describe(error), int(is_oom(error))
            stretch.crash_card = run.card if isinstance(run, Peer) else None
        stretch.steps = _steps_of(timeline, run, corpus)
        stretch.ooms, stretch.dropped, stretch.state = max(stretch.ooms, run.ooms), run.dropped, run.state()
        if survey and stretch.error is None:
            epoch = listing.result() if recipe else _epoch(run.sampler, corpus)
            stretch.mix = Mix.of(epoch or stretch.steps)
        return stretch


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:160]


def _peers_epoch(arm: str, setting: Setting, recipe: Recipe, seed: int) -> list[Step]:
    corpus = corpus_of(setting)
    return _epoch(sampler_of(arm, recipe, corpus, seed), corpus)


def _epoch(sampler: Any, corpus: Corpus) -> list[Step]:
    sampler.drop_last = True  # Each bucket's last, part-filled batch matters only because the corpus is small.
    return [Step.holding(corpus.lengths_of(batch.ids)) for batch in sampler]


def _steps_of(timeline: Timeline, run: Peer | Guarded, corpus: Corpus) -> list[Step]:
    steps, shares, skipped = [], run.shares(), set(run.skipped_ids)
    for count, (ids, seconds) in enumerate(zip(timeline.ids, timeline.seconds(), strict=True)):
        step = Step.holding(corpus.lengths_of(ids))
        lost_frames = sum(frames for frames, _ in corpus.lengths_of(skipped.intersection(ids)))
        share = round(shares[count], 4) if count in shares else None
        steps.append(
            step._replace(real_frames=step.real_frames - lost_frames, seconds=round(seconds, 6), peak_share=share)
        )
    return steps
