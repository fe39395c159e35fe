"""What every arm of a comparison shares: the model, the data and the memory cap."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from lhotse import CutSet
from lhotse.dataset.sampling.dynamic_bucketing import estimate_duration_buckets

from benchmarks.lengths import Lengths, load_lengths, make_cuts
from benchmarks.workloads import Workload, build
from memguard.memory.choose import open_meter
from memguard.memory.limits import parse_limit
from memguard.memory.meter import Meter
from memguard.sampling.cuts import FRAMES_PER_SECOND

#: Each case's model, lengths and memory limit. Without a limit it has the whole card.
CASES: dict[str, tuple[str, str, str | None]] = {
    "ctc-librispeech": ("ctc", "librispeech", "v100-32gb"),
    "rnnt-librispeech": ("rnnt", "librispeech", "v100-32gb"),
    "speechlm-librispeech": ("speechlm", "librispeech", "v100-32gb"),
    "rnnt-ami": ("rnnt", "ami", "v100-32gb"),
    "aed-ami": ("aed", "ami", "v100-32gb"),
    "speechlm-ami": ("speechlm", "ami", "v100-32gb"),
    "speechlm-whole-card": ("speechlm", "librispeech", None),
    "rnnt8k-whole-card": ("rnnt8k", "librispeech", None),
}
CAPPED_CASES = tuple(name for name, (_, _, limit) in CASES.items() if limit)
TINY_LIMIT = "6MiB"

_TINY_CUTS, _TINY_DIVISOR = 1500, 10
_CORRUPT_FACTOR = 30


@dataclass(frozen=True)
class Setting:
    case: str
    model: str
    lengths: str
    memory_limit: str | None
    divide_tokens: float = 1
    longest_seconds: float = 40
    cudnn_attention: bool = False
    #: A tiny model on a few short utterances, under the CPU meter.
    tiny: bool = False
    #: The lower half of the encoder starts frozen.
    frozen: bool = False
    #: One transcript in this many is far too long.
    corrupt_every: int | None = None

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.tiny else torch.device("cuda", 0)

    @property
    def num_buckets(self) -> int:
        return 4 if self.tiny else 30

    def build_model(self) -> Workload:
        model = build(self.model, "tiny" if self.tiny else "full", self.device, cudnn_attention=self.cudnn_attention)
        if self.frozen:
            encoder = model.network.encoder
            for layer in (encoder.front, *encoder.blocks[: -(-len(encoder.blocks) // 2)]):
                layer.requires_grad_(False)
        return model

    def open_meter(self, limit_bytes: int | None = None, *, tune_allocator: bool = False) -> Meter:
        """A meter that holds the process to ``limit_bytes``, or else to the case's cap."""
        if limit_bytes is None and self.memory_limit is not None:
            limit_bytes = parse_limit(self.memory_limit)
        meter = open_meter(self.device, limit_bytes, tune_allocator=tune_allocator)
        assert meter is not None
        return meter


class Corpus:
    def __init__(self, lengths: Lengths, num_buckets: int) -> None:
        self.lengths = lengths
        self.cuts = make_cuts(lengths)
        #: The peers' boundaries between duration buckets, in seconds.
        self.duration_bins = [float(edge) for edge in estimate_duration_buckets(self.cuts, num_buckets)]
        self._by_id = dict(zip(self.cuts.ids, map(tuple, lengths.tolist()), strict=True))

    def lengths_of(self, ids: Iterable[str]) -> list[tuple[int, int]]:
        return [self._by_id[name] for name in ids]

    def only(self, is_kept: Iterable[bool]) -> CutSet:
        return CutSet.from_cuts(cut for cut, keep in zip(self.cuts, is_kept, strict=True) if keep)


@cache
def corpus_of(setting: Setting) -> Corpus:
    """Cached, so that forked processes find it made."""
    lengths = load_lengths(setting.lengths, divide_tokens=setting.divide_tokens)
    # Shuffled, since Lhotse's sampler mixes only what is in its buffer.
    lengths = np.random.default_rng(0).permutation(lengths)
    lengths = lengths[lengths[:, 0] <= setting.longest_seconds * FRAMES_PER_SECOND]
    if len(lengths) < 10 * setting.num_buckets:
        raise ValueError(
            f"{setting.lengths} has {len(lengths)} utterances of up to {setting.longest_seconds:g} s, "
            f"and {setting.num_buckets} buckets need at least {10 * setting.num_buckets}."
        )
    if setting.tiny:
        lengths = -(-lengths[:_TINY_CUTS] // _TINY_DIVISOR)
    if setting.corrupt_every:
        lengths[:: setting.corrupt_every, 1] *= _CORRUPT_FACTOR
    return Corpus(lengths, setting.num_buckets)
