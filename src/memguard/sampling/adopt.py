"""Replacing a ``DynamicBucketingSampler`` that a framework built."""

from dataclasses import replace
from numbers import Real
from typing import Any

from lhotse.dataset import DynamicBucketingSampler
from lhotse.dataset.sampling.base import TimeConstraint
from lhotse.dataset.sampling.dynamic_bucketing import FixedBucketBatchSizeConstraint

from memguard.errors import MemGuardError
from memguard.planning.plan import Ceiling
from memguard.sampling.cuts import MemoryBucketingSampler, ceiling_of, frames_in


def stand_in_for(sampler: DynamicBucketingSampler, *, keep_sizes: bool) -> MemoryBucketingSampler:
    """A sampler with the same cuts, filters, transforms, buckets and ranks.

    With ``keep_sizes`` its batch sizes are the ceiling. Otherwise batches grow to fill the budget.
    """
    if len(sampler.cuts) != 1:
        raise MemGuardError(f"adopt_sampler cannot take over a sampler that draws from {len(sampler.cuts)} CutSets.")
    constraint = sampler.constraint or TimeConstraint(
        sampler.max_duration, sampler.max_cuts, quadratic_duration=sampler.quadratic_duration
    )
    bins = [_seconds(edge) for edge in sampler.duration_bins]
    if isinstance(constraint, FixedBucketBatchSizeConstraint):
        bins, ceiling = _fixed_sizes(constraint)
    elif isinstance(constraint, TimeConstraint) and not getattr(constraint, "concatenate_cuts", False):
        ceiling = ceiling_of(constraint.max_duration, constraint.max_cuts, constraint.quadratic_duration)
    else:
        raise MemGuardError(
            f"adopt_sampler cannot take over a sampler with {constraint!r}. It knows max_duration, max_cuts, and "
            "fixed batch sizes by bucket."
        )
    stand_in = MemoryBucketingSampler(
        sampler.cuts[0],
        duration_bins=bins,
        shuffle=sampler.shuffle,
        seed=sampler.seed,
        drop_last=sampler.drop_last,
        buffer_size=sampler.buffer_size,
        sync_buckets=sampler.sync_buckets,
        world_size=sampler.world_size,
        rank=sampler.rank,
    )
    stand_in.feed.config = replace(stand_in.feed.config, ceiling=ceiling if keep_sizes else Ceiling())
    stand_in.set_epoch(sampler.epoch)
    # filter() and map() keep their arguments under these names, and offer no way to read them back.
    stand_in.filter(sampler._filter_fn)
    for transform in sampler._transforms:
        stand_in.map(transform)
    return stand_in


def _fixed_sizes(constraint: FixedBucketBatchSizeConstraint) -> tuple[list[float], Ceiling]:
    sizes: dict[int, int] = {}
    bins = {}
    for bucket, size in zip(constraint.max_seq_len_buckets, constraint.batch_sizes, strict=True):
        edge = frames_in(_seconds(bucket))
        bins[edge], sizes[edge] = _seconds(bucket), max(int(size), sizes.get(edge, 1))
    return list(bins.values())[:-1], Ceiling(bucket_sizes=tuple(sizes.values()))


def _seconds(bucket: Any) -> float:
    """NeMo's two-dimensional buckets are (seconds, tokens)."""
    return float(bucket if isinstance(bucket, Real) else bucket[0])
