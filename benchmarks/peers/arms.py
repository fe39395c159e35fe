"""Setting each arm up for a Trainer, and reading off afterwards how it went."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pytorch_lightning as pl
import torch
from lhotse.dataset import DynamicBucketingSampler

from benchmarks.figures import peak_bytes
from benchmarks.peers.cases import Corpus, Setting, corpus_of
from benchmarks.peers.durations import DurationBudget
from benchmarks.peers.halving import Halving
from benchmarks.peers.names import EXPANDABLE, HALVING, UNGROUPED
from benchmarks.peers.oomptimizer import BucketSizes
from benchmarks.peers.probes import Cap
from memguard import MemGuard, MemoryBucketingSampler
from memguard.formats.runlog import log_paths, read_events
from memguard.memory.allocator import expandable_segments
from memguard.memory.meter import GpuMemory
from memguard.sampling import packer, stream

#: What tuning found for a peer.
Recipe = DurationBudget | BucketSizes

_GENEROUS = 2


@contextmanager
def peers_allocator(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.init()
            stack.enter_context(expandable_segments())
        yield


def sampler_of(arm: str, recipe: Recipe, corpus: Corpus, seed: int) -> DynamicBucketingSampler:
    if arm == HALVING:
        assert isinstance(recipe, DurationBudget)
        recipe = DurationBudget(_GENEROUS * recipe.max_duration)
    return recipe.sampler(corpus, seed)


class Peer:
    """``state`` is the microbatch size that halving has come down to."""

    def __init__(self, arm: str, setting: Setting, recipe: Recipe, seed: int, state: Any, stack: ExitStack) -> None:
        corpus = corpus_of(setting)
        stack.enter_context(peers_allocator(setting.device))
        self.workload = setting.build_model()
        self._meter = stack.enter_context(closing(setting.open_meter()))
        self._cap = Cap(self._meter)
        self.callbacks: list[pl.Callback] = [self._cap]
        self.module: pl.LightningModule = self.workload
        if arm == HALVING:
            self.module = Halving(self.workload, self._meter, state)
        self.sampler = sampler_of(arm, recipe, corpus, seed)
        self.dropped = len(corpus.cuts) - len(self.sampler.cuts[0])
        self.skipped_ids: list[str] = []

    @property
    def ooms(self) -> int:
        return self._meter.read().ooms

    @property
    def card(self) -> GpuMemory:
        return self._meter.gpu(self._meter.read().reserved_bytes)

    def shares(self) -> dict[int, float]:
        return self._cap.shares

    def state(self) -> int | None:
        return self.module.microbatch_size if isinstance(self.module, Halving) else None


class Guarded:
    """``state`` is the guard's, as a checkpoint holds it."""

    def __init__(self, arm: str, setting: Setting, seed: int, state: Any, stack: ExitStack) -> None:
        if arm == EXPANDABLE:
            stack.enter_context(peers_allocator(setting.device))
        if arm == UNGROUPED:
            stack.enter_context(without_token_groups())
        self.module = self.workload = setting.build_model()
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._guard = MemGuard(
            memory_limit=setting.memory_limit,
            allocator="keep" if arm == EXPANDABLE else "auto",
            dump_dir=self._folder,
            resume_data=False,
        )
        self.callbacks: list[pl.Callback] = [self._guard]
        if state is not None:
            self.callbacks.append(
                pl.callbacks.LambdaCallback(on_fit_start=lambda *_: self._guard.load_state_dict(state))
            )
        cuts = corpus_of(setting).cuts
        self.sampler = MemoryBucketingSampler(cuts, num_buckets=setting.num_buckets, shuffle=True, seed=seed)

    @property
    def ooms(self) -> int:
        return self._guard.stats.ooms

    @property
    def dropped(self) -> int:
        return self._guard.stats.skipped_examples

    @property
    def skipped_ids(self) -> list[str]:
        return self._guard.skipped_ids

    def shares(self) -> dict[int, float]:
        steps = (event for event in read_events(log_paths(self._folder)[0]) if event["event"] == "step")
        return {step["count"]: peak_bytes(step) / step["capacity_bytes"] for step in steps}

    def state(self) -> dict[str, Any]:
        return self._guard.state_dict()


@contextmanager
def without_token_groups() -> Iterator[None]:
    """Leave each bucket whole and in random order. ``tokens_fn`` would hide the tokens from the plan too."""
    line_up = packer.line_up
    with (
        mock.patch.object(
            packer, "line_up", lambda frames, tokens, *rest: line_up(frames, np.ones_like(tokens), *rest)
        ),
        mock.patch.object(stream, "group_edges", lambda frames, tokens, plan: plan.edges),
    ):
        yield
