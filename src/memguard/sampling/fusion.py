"""Several samplers inside Lhotse's ``RoundRobinSampler`` or ``ZipSampler``."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from memguard.batches.signature import Signature
from memguard.errors import MemGuardError
from memguard.patches import Patches
from memguard.planning.cursor import BatchInfo
from memguard.sampling.feed import Feed


def is_fused(sampler: object) -> bool:
    module = sys.modules.get("lhotse.dataset.sampling")
    return module is not None and isinstance(sampler, module.RoundRobinSampler | module.ZipSampler)


def members_of(sampler: Any) -> list[Any]:
    """The samplers that make the batches, each once."""
    if not is_fused(sampler):
        return [sampler]
    return list({id(member): member for inner in sampler.samplers for member in members_of(inner)}.values())


def shrink_together(sampler: Any) -> None:
    """Make partners of the samplers in each ``ZipSampler``, whose epoch ends with the first of them to run out."""
    if not is_fused(sampler):
        return
    feeds = [member.feed for member in members_of(sampler)]
    if not isinstance(sampler, sys.modules["lhotse.dataset.sampling"].ZipSampler) or len(feeds) == 1:
        for inner in sampler.samplers:
            shrink_together(inner)
    elif len(feeds) == len(sampler.samplers) and all(feed.has_own_sizes for feed in feeds):
        is_alike = all(feed.is_resized for feed in feeds) and len({f.buckets.frames_per_second for f in feeds}) == 1
        for feed in feeds:
            feed.partners, feed.is_merged = feeds, sampler.merge_batches and is_alike
    elif any(feed.is_resized for feed in feeds) and any(feed.size is not None for feed in feeds):
        raise MemGuardError(
            "These zipped samplers would be resized one by one, so the first to run out would end the epoch with the "
            "others' examples untrained. Zip the samplers themselves, each with a max_duration (or adopt them with "
            'adopt_sampler="shrink"); or repeat their data endlessly.'
        )


def join_each_batch(sampler: Any, patches: Patches) -> None:
    """As ``sampler.map`` would, but so that it can be undone. Its transforms run once for each of its batches."""
    feeds = [member.feed for member in members_of(sampler)]
    patches.set(sampler, "_transforms", [*sampler._transforms, partial(_after_batch, feeds)])


def join_draws(feeds: Sequence[Feed[Any]]) -> None:
    """Replace what the feeds drew for the latest batch by one record, which the first feed holds."""
    parts: list[BatchInfo] = []
    for index, feed in enumerate(feeds):
        own = []
        while feed.draws and not feed.draws[-1].parts:
            own.append(replace(feed.draws.pop(), sampler=index))
        parts += reversed(own)
    if not parts:
        return
    rows = (row for part in parts for row in zip(part.ids, part.frames, part.tokens, strict=True))
    ids, frames, tokens = zip(*rows, strict=True)
    buckets = feeds[0].buckets  # The run's tables list these.
    is_one_unit = all(feeds[part.sampler].buckets.frames_per_second == buckets.frames_per_second for part in parts)
    joined = replace(
        parts[0],
        ids=ids,
        frames=frames,
        tokens=tokens,
        shape=Signature(len(ids), max(frames), max(tokens)),
        bucket=buckets.index(max(frames)) if is_one_unit else None,
        is_ending=any(part.is_ending for part in parts),
        parts=tuple(parts),
    )
    feeds[0].draws.append(joined)


def _after_batch(feeds: Sequence[Feed[Any]], batch: Any) -> Any:
    join_draws(feeds)
    return batch
