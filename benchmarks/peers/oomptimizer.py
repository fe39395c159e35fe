"""A batch size for each bucket, searched before training. Re-implemented from a description of NeMo's OOMptimizer."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from lhotse.cut import Cut
from lhotse.dataset import DynamicBucketingSampler
from lhotse.dataset.sampling.dynamic_bucketing import FixedBucketBatchSizeConstraint

from benchmarks.lengths import FRAMES_PER_SECOND, Lengths, frames_in, lengths_of_cut
from benchmarks.peers.cases import Corpus
from benchmarks.peers.search import largest
from benchmarks.trial import Trial

#: The most frames and the most tokens in a bucket.
Corner = tuple[int, int]

SEARCH_SHARE = 0.9

_TOKENS_PER_SECOND = 12
_OUTLIER_DEVIATIONS = 4
_START_SIZE = 32


@dataclass(frozen=True)
class BucketSizes:
    #: Frames, tokens and batch size, shortest first. Buckets that hold not even one example are left out.
    buckets: Sequence[Sequence[int]]
    by_tokens: bool

    def holds(self, lengths: Lengths) -> list[bool]:
        axes = 2 if self.by_tokens else 1
        return (lengths[:, None, :axes] <= np.array(self.buckets)[:, :axes]).all(axis=2).any(axis=1).tolist()

    def scaled(self, share: float) -> "BucketSizes":
        buckets = [[frames, tokens, max(int(share * size), 1)] for frames, tokens, size in self.buckets]
        return BucketSizes(buckets, self.by_tokens)

    def sampler(self, corpus: Corpus) -> DynamicBucketingSampler:
        sizes = [size for _, _, size in self.buckets]
        if self.by_tokens:
            constraint = _CornerConstraint([(frames, tokens) for frames, tokens, _ in self.buckets], sizes)
        else:
            tops = [frames / FRAMES_PER_SECOND for frames, _, _ in self.buckets]
            constraint = FixedBucketBatchSizeConstraint(tops, sizes)
        cuts, bins = corpus.only(self.holds(corpus.lengths)), constraint.max_seq_len_buckets
        return DynamicBucketingSampler(cuts, constraint=constraint, duration_bins=bins, shuffle=True)


class _CornerConstraint(FixedBucketBatchSizeConstraint):
    """Puts a cut in the first bucket that holds it on both axes."""

    def measure_length(self, example: Cut) -> Corner:
        return lengths_of_cut(example)

    def select_bucket(self, buckets: Sequence[Corner], example: Any = None, example_len: Any = None) -> int:
        length = example_len or self.measure_length(example)
        bucket = bisect_left(buckets, length)
        while buckets[bucket][1] < length[1]:
            bucket += 1
        return bucket


def tune_sizes(trial: Trial, corpus: Corpus, *, by_tokens: bool) -> BucketSizes:
    tops = sorted({*map(frames_in, corpus.duration_bins), int(corpus.lengths[:, 0].max())})
    if by_tokens:
        corners = token_corners(corpus.lengths, tops)
    else:
        corners = [(top, math.ceil(top * _TOKENS_PER_SECOND / FRAMES_PER_SECOND)) for top in tops]
    found: list[tuple[int, int, int]] = []
    for corner in reversed(corners):
        start = 2 * found[-1][2] if found else _START_SIZE
        guess = _guess(corner, found) if found else _START_SIZE / 4
        if size := largest(lambda size, corner=corner: trial([corner] * size), start, guess):
            found.append((*corner, size))
    if not found:
        raise ValueError("Not even a batch of one fits in any bucket. Raise the memory limit.")
    return BucketSizes([list(bucket) for bucket in reversed(found)], by_tokens)


def token_corners(lengths: Lengths, tops: Sequence[int]) -> list[Corner]:
    """Each duration bucket, less its outliers in token rate, cut in two halves with equal totals of tokens."""
    corners, buckets = set(), np.searchsorted(tops, lengths[:, 0])
    for bucket, top in enumerate(tops):
        frames, tokens = lengths[buckets == bucket].T
        rates = tokens / frames
        tokens = np.sort(tokens[rates <= rates.mean() + _OUTLIER_DEVIATIONS * rates.std()])
        middle = np.searchsorted(tokens.cumsum(), tokens.sum() / 2)
        corners |= {(top, int(tokens[middle])), (top, int(tokens[-1]))}
    return sorted(corners)


def _guess(corner: Corner, found: Sequence[tuple[int, int, int]]) -> float:
    """Scaled from the searched bucket that is most alike."""
    frames, _, size = min(found, key=lambda bucket: np.abs(np.log(np.divide(bucket[:2], corner))).sum())
    return 1.02 * size * frames / corner[0]
