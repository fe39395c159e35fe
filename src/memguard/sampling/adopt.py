"""Replacing a sampler of Lhotse's that a framework built."""

from dataclasses import replace

from lhotse.dataset import DynamicBucketingSampler, DynamicCutSampler
from lhotse.dataset.sampling.base import TimeConstraint

from memguard.planning.plan import Ceiling
from memguard.sampling.cuts import MemoryBucketingSampler

#: Without bins, only the plan needs a sample, and Lhotse's sampler takes none.
_SAMPLE_WITHOUT_BUCKETS = 1000


def stand_in_for(sampler: DynamicBucketingSampler | DynamicCutSampler, *, keep_sizes: bool) -> MemoryBucketingSampler:
    """A sampler with the same cuts, filters, transforms, buckets and ranks.

    With ``keep_sizes`` its batch sizes are the ceiling. Otherwise batches grow to fill the budget.
    """
    has_buckets = isinstance(sampler, DynamicBucketingSampler)
    if has_buckets:
        options = {name: getattr(sampler, name) for name in ("duration_bins", "buffer_size", "sync_buckets")}
        options |= {"num_cuts_for_bins_estimate": sampler.num_cuts_for_bins_estimate, "concurrent": sampler.concurrent}
    else:
        options = {"buffer_size": sampler.shuffle_buffer_size, "num_cuts_for_bins_estimate": _SAMPLE_WITHOUT_BUCKETS}
    # Under a random seed, Lhotse's ranks each take a share of an order of their own. Ours share one, and so a seed.
    is_shared = sampler.world_size > 1
    stand_in = MemoryBucketingSampler(
        *sampler.cuts,
        constraint=sampler.constraint
        or TimeConstraint(sampler.max_duration, sampler.max_cuts, quadratic_duration=sampler.quadratic_duration),
        shuffle=sampler.shuffle,
        seed=0 if is_shared and isinstance(sampler.seed, str) else sampler.seed,
        drop_last=sampler.drop_last,
        consistent_ids=sampler.consistent_ids,
        world_size=sampler.world_size,
        rank=sampler.rank,
        **options,
    )
    config = stand_in.feed.config
    stand_in.feed.config = replace(
        config,
        ceiling=config.ceiling if keep_sizes else Ceiling(),
        settings=replace(config.settings, sorts=has_buckets),
        drops_loaded_state=sampler._just_restored_state,
    )
    for pipeline in stand_in.source.pipelines:
        pipeline.pins_random_seeds = is_shared
    stand_in.set_epoch(sampler.epoch)
    # filter() and map() keep their arguments under these names, and offer no way to read them back.
    stand_in.filter(sampler._filter_fn)
    for transform in sampler._transforms:
        stand_in.map(transform)
    return stand_in
