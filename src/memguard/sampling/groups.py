"""Narrowing the buckets wherever padded frames cost more than padded tokens."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from memguard.planning.plan import Plan
from memguard.sampling.packer import Ints

#: A group holds this many batches or more, so that an example's company is still left to chance.
_LEAST_BATCHES = 2
_MOST_HALVINGS, _TRIED_EDGES = 3, 16


def group_edges(frames: Ints, tokens: Ints, plan: Plan) -> list[int]:
    """The plan's edges, and those between them that lower the cost of a pool's padding.

    Batches that the user sized keep their buckets, so that what the guard learns does not change them.
    """
    if plan.ceiling.sets_batches or not any(plan.costs):
        return list(plan.edges)
    order = np.argsort(frames, kind="stable")
    lengths = np.stack([frames[order], tokens[order]])
    bounds = [0, *np.searchsorted(lengths[0], plan.edges, side="right"), len(order)]
    buckets = (lengths[:, start:end] for start, end in pairwise(bounds) if end > start)
    return sorted([*plan.edges, *(edge for bucket in buckets for edge in _inner_edges(bucket, plan, _MOST_HALVINGS))])


def _inner_edges(lengths: Ints, plan: Plan, halvings: int) -> Iterator[int]:
    """An edge saves the examples under it their padding up to the longest. Its price is one more pass through the
    range of tokens, and a pass pads about as much as half a batch that spans all of that range.
    """
    frames, tokens = lengths
    usual_tokens = int(tokens.sum()) // len(tokens)
    size = plan.batch_size(int(frames[-1]), usual_tokens)
    # The counts of examples that an edge can have under it.
    counts = np.flatnonzero(np.diff(frames)) + 1
    counts = counts[np.minimum(counts, len(frames) - counts) >= _LEAST_BATCHES * size]
    if not halvings or not len(counts):
        return
    top_cost = plan.cost(int(frames[-1]), usual_tokens)
    saving, count = max(
        (count * (top_cost - plan.cost(int(frames[count - 1]), usual_tokens)), count)
        for count in counts[:: len(counts) // _TRIED_EDGES + 1].tolist()
    )
    edge, under = int(frames[count - 1]), tokens[:count]
    if 2 * saving > size * (plan.cost(edge, int(under.max())) - plan.cost(edge, int(under.min()))):
        yield edge
        yield from _inner_edges(lengths[:, :count], plan, halvings - 1)
        yield from _inner_edges(lengths[:, count:], plan, halvings - 1)
