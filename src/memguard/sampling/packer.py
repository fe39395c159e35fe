"""Packing a pool of examples into batches that obey a plan."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from memguard.planning.plan import Plan

Ints = NDArray[np.int64]
#: Indices into the pool.
Batch = list[int]

#: Noise on the order, or an example would have the same neighbours in every epoch. A pool that is only a part of the
#: epoch has other examples each time, and needs less.
NOISE_IN_WHOLE, NOISE_IN_PART = 0.06, 0.02
#: A group holds this many batches or more, so that the members of a batch are still random.
_MIN_BATCHES = 2
_MAX_HALVINGS, _TRIED_EDGES = 3, 16


def line_up(frames: Ints, tokens: Ints, edges: Sequence[int], rng: np.random.Generator, noise: float) -> Ints:
    """An order in which neighbours are alike in both frames and tokens.

    It goes up one bucket by tokens and down the next. So a run of neighbours pads little on either axis, and what is
    left over of one bucket fills a batch with similar ones of the next.
    """
    buckets = np.searchsorted(edges, frames)
    has_tokens = tokens.any()
    keys = (tokens if has_tokens else frames).astype(np.float64)
    if noise:
        keys = (keys + rng.random(len(keys))) * rng.uniform(1 - noise, 1 + noise, len(keys))
    if has_tokens:
        keys[buckets % 2 == 1] *= -1
    return np.lexsort((keys, buckets))


def pack(
    order: Sequence[int], frames: Sequence[int], tokens: Sequence[int], plan: Plan
) -> tuple[list[Batch], list[tuple[int, int]]]:
    """Consecutive slices of ``order``, each as long as the plan allows, and the padded frames and tokens of each.

    An example that would overflow a batch starts the next.
    """
    batches: list[Batch] = []
    shapes: list[tuple[int, int]] = []
    batch: Batch = []
    max_frames = max_tokens = size = 0
    for index in order:
        is_larger = frames[index] > max_frames or tokens[index] > max_tokens
        if is_larger or len(batch) >= size:
            max_frames, max_tokens = max(max_frames, frames[index]), max(max_tokens, tokens[index])
            size = plan.batch_size(max_frames, max_tokens)
            if not batch or len(batch) >= size:
                max_frames, max_tokens = frames[index], tokens[index]
                size = plan.batch_size(max_frames, max_tokens)
                batches.append(batch := [])
                shapes.append((0, 0))
            shapes[-1] = max_frames, max_tokens
        batch.append(index)
    return batches, shapes


def split_among_ranks(batches: list[Batch], ranks: int, obeys: Callable[[Batch], bool]) -> list[list[Batch]]:
    """Make the last few batches of an epoch one for each rank. Examples repeat only if there are fewer than ranks.

    A part may fall into a bucket with a tighter limit than its batch had, and then it takes a step more.
    """
    count = ranks
    while not all(map(obeys, parts := _divide(batches, count))):
        count += ranks
    *steps, last = (parts[start : start + ranks] for start in range(0, len(parts), ranks))
    return [*steps, [last[rank % len(last)] for rank in range(ranks)]]


def _divide(batches: list[Batch], count: int) -> list[Batch]:
    sizes = np.array([len(batch) for batch in batches])
    shares = np.ones(len(batches), dtype=np.int64)
    for _ in range(min(count, sizes.sum()) - len(batches)):
        shares[np.argmax(sizes / shares)] += 1
    return [
        part.tolist() for batch, share in zip(batches, shares, strict=True) for part in np.array_split(batch, share)
    ]


def group_edges(frames: Ints, tokens: Ints, plan: Plan) -> list[int]:
    """The plan's bucket edges, and more between them wherever padded frames cost more than padded tokens.

    Batches that the user sized keep their buckets, so that what the guard learns does not change them.
    """
    if plan.ceiling.sets_batches or not any(plan.costs):
        return list(plan.edges)
    order = np.argsort(frames, kind="stable")
    lengths = np.stack([frames[order], tokens[order]])
    bounds = [0, *np.searchsorted(lengths[0], plan.edges, side="right"), len(order)]
    buckets = (lengths[:, start:end] for start, end in pairwise(bounds) if end > start)
    return sorted([*plan.edges, *(edge for bucket in buckets for edge in _inner_edges(bucket, plan, _MAX_HALVINGS))])


def _inner_edges(lengths: Ints, plan: Plan, halvings: int) -> Iterator[int]:
    """An edge saves the examples under it their padding up to the longest. Its price is one more pass through the
    range of tokens, and a pass pads about as much as half a batch that spans all of that range.
    """
    frames, tokens = lengths
    usual_tokens = int(tokens.sum()) // len(tokens)
    size = plan.batch_size(int(frames[-1]), usual_tokens)
    # The counts of examples that an edge can have under it.
    counts = np.flatnonzero(np.diff(frames)) + 1
    counts = counts[np.minimum(counts, len(frames) - counts) >= _MIN_BATCHES * size]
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
