"""Cutting a pool of examples into batches that obey a plan."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from memguard.planning.plan import Plan

Ints = NDArray[np.int64]
#: Places in the pool.
Batch = list[int]

#: Noise on the order, or an example would meet the same neighbours in every epoch. A pool that is only a part of the
#: epoch has other examples each time, and needs less.
NOISE_IN_WHOLE, NOISE_IN_PART = 0.06, 0.02


def line_up(frames: Ints, tokens: Ints, edges: Sequence[int], rng: np.random.Generator, noise: float) -> Ints:
    """An order in which neighbours are alike in both frames and tokens.

    It goes up one bucket by tokens and down the next. So a run of neighbours pads little on either axis, and what is
    left over of one bucket fills a batch with its likes from the next.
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
    """Runs of ``order``, each as long as the plan allows, and the frames and tokens to which each is padded.

    An example that would overflow a batch starts the next.
    """
    batches: list[Batch] = []
    shapes: list[tuple[int, int]] = []
    batch: Batch = []
    most_frames = most_tokens = size = 0
    for place in order:
        is_larger = frames[place] > most_frames or tokens[place] > most_tokens
        if is_larger or len(batch) >= size:
            most_frames, most_tokens = max(most_frames, frames[place]), max(most_tokens, tokens[place])
            size = plan.batch_size(most_frames, most_tokens)
            if not batch or len(batch) >= size:
                most_frames, most_tokens = frames[place], tokens[place]
                size = plan.batch_size(most_frames, most_tokens)
                batches.append(batch := [])
                shapes.append((0, 0))
            shapes[-1] = most_frames, most_tokens
        batch.append(place)
    return batches, shapes


def share_out(batches: list[Batch], ranks: int, obeys: Callable[[Batch], bool]) -> list[list[Batch]]:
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
