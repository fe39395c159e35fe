"""What every arm of a comparison shares: the model, the data and the memory cap."""

import platform
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import lhotse
import numpy as np
import pytorch_lightning as pl
import torch
from lhotse import CutSet
from lhotse.dataset.sampling.dynamic_bucketing import estimate_duration_buckets
from torch import nn

from benchmarks.lengths import FRAMES_PER_SECOND, Lengths, NoiseDataset, load_lengths, make_cuts
from benchmarks.store import Row
from benchmarks.trial import loss_of
from benchmarks.workloads import Workload, build
from memguard.memory.choose import open_meter
from memguard.memory.meter import Meter
from memguard.units import parse_limit

#: The default ones. A case is named model-corpus, and may end in -compiled.
CASES = ("speechlm-librispeech", "wav2vec2-librispeech", "aed-ami", "rnnt-librispeech-compiled")
#: The peers'. Each further bucket adds a part-filled batch to a short epoch.
BUCKETS = {"librispeech": 16, "ami": 30}
LONGEST_SECONDS = 40

_TINY_CUTS, _TINY_DIVISOR, _TINY_BUCKETS = 200, 10, 3
_CORRUPT_FACTOR = 30


@dataclass(frozen=True)
class Setting:
    case: str
    #: A CSV file, or the name of a built-in distribution.
    lengths: str
    memory_limit: str | None
    hours: int = 16
    divide_tokens: float = 1
    #: A tiny model on a few short utterances, under the CPU meter.
    tiny: bool = False
    #: The lower half of the encoder starts frozen.
    frozen: bool = False
    #: One transcript in this many is far too long.
    corrupt_every: int | None = None

    @property
    def model(self) -> str:
        return self.case.split("-")[0]

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.tiny else torch.device("cuda", 0)

    @property
    def num_buckets(self) -> int:
        return _TINY_BUCKETS if self.tiny else BUCKETS[self.case.split("-")[1]]

    def build_model(self, *, cudnn_attention: bool = False) -> Workload:
        model = build(self.model, "tiny" if self.tiny else "full", self.device, cudnn_attention=cudnn_attention)
        if self.frozen:
            encoder = model.network.encoder
            for layer in (encoder.front, *encoder.blocks[: -(-len(encoder.blocks) // 2)]):
                layer.requires_grad_(False)
        if self.case.endswith("-compiled"):
            _compile(model, "eager" if self.tiny else "inductor")
        return model

    def open_meter(self, limit_bytes: int | None = None, *, tune_allocator: bool = False) -> Meter:
        """A meter that holds the process to ``limit_bytes``, or else to the case's cap."""
        if limit_bytes is None and self.memory_limit is not None:
            limit_bytes = parse_limit(self.memory_limit)
        meter = open_meter(self.device, limit_bytes, tune_allocator=tune_allocator)
        assert meter is not None
        return meter


def _compile(model: Workload, backend: str) -> None:
    """Each of the encoder's layers, before the clock starts. A batch of one gets a graph of its own."""
    for block in _layers(model):
        block.compile(dynamic=True, backend=backend)
    for size in (21, 1):
        loss_of(model, NoiseDataset(model.vocabulary).batch_of([(1300, 9)] * size)).backward()
    model.zero_grad()


def _layers(model: Workload) -> nn.ModuleList:
    """The encoder's, which come first in each of the models."""
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return next(stack for stack in stacks if any(isinstance(each, nn.Linear) for each in stack.modules()))


class Corpus:
    def __init__(self, lengths: Lengths, num_buckets: int) -> None:
        self.lengths = lengths
        self.cuts = make_cuts(lengths)
        #: The peers' boundaries between duration buckets, in seconds.
        self.duration_bins = [float(edge) for edge in estimate_duration_buckets(self.cuts, num_buckets)]
        self._by_id = dict(zip(self.cuts.ids, map(tuple, lengths.tolist()), strict=True))

    def lengths_of(self, ids: Iterable[str]) -> list[tuple[int, int]]:
        """Lhotse fills the ranks' last batches with copies, whose ids end in _dup and a number."""
        return [self._by_id[name.partition("_dup")[0]] for name in ids]

    def only(self, is_kept: Iterable[bool]) -> CutSet:
        return CutSet.from_cuts(cut for cut, keep in zip(self.cuts, is_kept, strict=True) if keep)


@cache
def corpus_of(setting: Setting) -> Corpus:
    """A fixed random subset. Cached, so that forked processes find it made."""
    lengths = np.random.default_rng(0).permutation(load_lengths(setting.lengths, divide_tokens=setting.divide_tokens))
    lengths = lengths[lengths[:, 0] <= LONGEST_SECONDS * FRAMES_PER_SECOND]
    lengths = lengths[lengths[:, 0].cumsum() <= setting.hours * 3600 * FRAMES_PER_SECOND]
    if len(lengths) < 10 * setting.num_buckets:
        raise ValueError(
            f"{setting.lengths} has {len(lengths)} utterances of up to {LONGEST_SECONDS} s in {setting.hours} hours, "
            f"and {setting.num_buckets} buckets need at least {10 * setting.num_buckets}."
        )
    if setting.tiny:
        lengths = -(-lengths[:_TINY_CUTS] // _TINY_DIVISOR)
    if setting.corrupt_every:
        lengths[:: setting.corrupt_every, 1] *= _CORRUPT_FACTOR
    return Corpus(lengths, setting.num_buckets)


def conditions_of(setting: Setting, gpu: str) -> Row:
    """All that a peer's tuning depends on."""
    versions = {package.__name__: str(package.__version__) for package in (torch, pl, lhotse)}
    return {
        **asdict(setting),
        "lengths": Path(setting.lengths).name,
        "lengths_checksum": zlib.crc32(corpus_of(setting).lengths.tobytes()),
        "gpu": gpu,
        "versions": {"python": platform.python_version(), **versions},
    }
