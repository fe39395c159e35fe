"""Setting each arm up for a Trainer, and reading off afterwards how it went."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from benchmarks.figures import peak_bytes
from benchmarks.loops import leave_on_device
from benchmarks.peers.cases import Setting, corpus_of
from benchmarks.peers.catching import Halving, Skipping
from benchmarks.peers.durations import DurationBudget
from benchmarks.peers.oomptimizer import BucketSizes
from benchmarks.peers.sharded import Sharded, sharded_options
from benchmarks.trial import check_is_alone
from memguard import MemGuard, MemoryBucketingSampler
from memguard.formats.runlog import Event, log_paths, read_events
from memguard.memory.allocator import expandable_segments
from memguard.memory.meter import Meter

MEMGUARD, CUDNN, TUNED, FSDP2 = GUARDED = ("memguard", "memguard-cudnn", "memguard-tune-attention", "memguard-fsdp2")
MAX_DURATION, QUADRATIC, OOMPTIMIZER_1D, OOMPTIMIZER_2D = TUNED_PEERS = (
    "max_duration",
    "quadratic_duration",
    "oomptimizer-1d",
    "oomptimizer-2d",
)
#: Those that catch an OOM, for the hostile run.
HALVING, SKIPPING, HALF_MEMORY = CATCHING_PEERS = ("halving", "skip-on-oom", "half-memory")
#: The finest of a case's OOMptimizer arms, with smaller batches. The largest that fit may not be the fastest.
HEADROOM = "oomptimizer-85"
PEERS = (*TUNED_PEERS, HEADROOM)

#: What tuning found for a peer.
Recipe = DurationBudget | BucketSizes

_GUARD_OPTIONS: dict[str, dict[str, Any]] = {TUNED: {"tune_attention": True}, FSDP2: {"offload": "always"}}


def peers_for(model: str) -> list[str]:
    """Tokens take no memory in a CTC model, so there 2D buckets are only more buckets."""
    return [arm for arm in PEERS if not (arm == OOMPTIMIZER_2D and model in ("ctc", "wav2vec2"))]


@contextmanager
def peers_allocator(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.init()
            stack.enter_context(expandable_segments())
        yield


class _Cap(pl.Callback):
    """Keeps a peer under the cap that the guard would have, and measures its peaks as the guard does."""

    def __init__(self, meter: Meter) -> None:
        self.shares: dict[int, float] = {}
        self._meter = meter
        self._step = ExitStack()

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._meter.adopt(module.parameters())

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        self._meter.reset_peak()
        self._step.enter_context(self._meter.watching(filter(torch.is_tensor, batch.values())))

    def on_train_batch_end(self, *_: Any) -> None:
        self._step.close()
        reading = self._meter.read()
        gpu = self._meter.gpu(reading.reserved_bytes)
        self.shares[len(self.shares)] = 1 - (gpu.usable_bytes - reading.peak_allocated_bytes) / gpu.capacity_bytes

    def on_exception(self, *_: Any) -> None:
        self._step.close()


class Peer:
    def __init__(self, arm: str, setting: Setting, recipe: Recipe, stack: ExitStack) -> None:
        corpus = corpus_of(setting)
        stack.enter_context(peers_allocator(setting.device))
        self.workload = setting.build_model()
        self._meter = stack.enter_context(closing(setting.open_meter()))
        self.callback = _Cap(self._meter)
        self.skipped_ids: list[str] = []
        self.module: pl.LightningModule = self.workload
        if arm == HALVING:
            self.module = Halving(self.workload, self._meter)
        elif arm in CATCHING_PEERS:
            self.module = Skipping(self.workload, self._meter, self.skipped_ids)
        self.options = {"strategy": leave_on_device(setting.device)}
        self.sampler = recipe.sampler(corpus)
        self._filtered = len(corpus.cuts) - len(self.sampler.cuts[0])

    @property
    def dropped(self) -> int:
        return self._filtered + len(self.skipped_ids)

    @property
    def ooms(self) -> int:
        return self._meter.read().ooms

    def shares(self) -> dict[int, float]:
        """By step: the share of the GPU that was in use at the peak."""
        return self.callback.shares

    def notices(self) -> list[str]:
        return [f"micro-batches of {self.module.microbatch_size}"] if isinstance(self.module, Halving) else []

    def check_is_alone(self) -> None:
        check_is_alone(self._meter.gpu(self._meter.read().reserved_bytes))


class Guarded:
    def __init__(self, arm: str, setting: Setting, stack: ExitStack) -> None:
        self.workload = setting.build_model(cudnn_attention=arm in (CUDNN, TUNED))
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.callback = MemGuard(
            memory_limit=setting.memory_limit, dump_dir=self._folder, **_GUARD_OPTIONS.get(arm, {})
        )
        self.module = Sharded(self.workload) if arm == FSDP2 else self.workload
        self.options = sharded_options() if arm == FSDP2 else {"strategy": leave_on_device(setting.device)}
        self.sampler = MemoryBucketingSampler(corpus_of(setting).cuts, shuffle=True)

    @property
    def ooms(self) -> int:
        return self.callback.stats.ooms

    @property
    def dropped(self) -> int:
        return self.callback.stats.skipped_examples

    @property
    def skipped_ids(self) -> list[str]:
        return self.callback.skipped_ids

    def shares(self) -> dict[int, float]:
        return {step["count"]: peak_bytes(step) / step["capacity_bytes"] for step in self._events("step")}

    def notices(self) -> list[str]:
        return [notice["text"] for notice in self._events("notice")]

    def _events(self, kind: str) -> list[Event]:
        return [event for path in log_paths(self._folder) for event in read_events(path) if event["event"] == kind]
