"""Several samplers inside Lhotse's ``RoundRobinSampler`` or ``ZipSampler``."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from memguard.batches.signature import Signature
from memguard.patches import Patches
from memguard.sampling.feed import Feed
from memguard.sampling.stream import BatchInfo


def is_fused(sampler: object) -> bool:
    module = sys.modules.get("lhotse.dataset.sampling")
    return module is not None and isinstance(sampler, module.RoundRobinSampler | module.ZipSampler)


def members_of(sampler: Any) -> list[Any]:
    """The samplers that make the batches, each once."""
    if not is_fused(sampler):
        return [sampler]
    return list({id(member): member for inner in sampler.samplers for member in members_of(inner)}.values())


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
