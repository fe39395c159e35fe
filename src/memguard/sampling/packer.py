"""Packing a pool of examples into batches that obey a plan."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memguard.planning.plan import Plan
from memguard.sampling.reader import Ints, compact

Flags = NDArray[np.bool_]

#: Noise on the order, or an example would have the same neighbours in every epoch. A pool that is only a part of the
#: epoch has other examples each time, and needs less.
NOISE_IN_WHOLE, NOISE_IN_PART = 0.06, 0.02
#: A group holds this many batches or more, so that the members of a batch are still random.
_MIN_BATCHES = 2
_MOST_GROUPS = 8  # In a bucket.
#: Padded tokens take time even where they take no memory, so a group goes by frames only to save more than this share.
_LEAST_SAVING = 0.008
_RUN_BATCHES = 64


class Groups(NamedTuple):
    """Ranges of frames: the most in each but the last, and whether each is ordered by frames instead of by tokens."""

    edges: Sequence[int]
    by_frames: Sequence[bool] = ()


def choose_groups(frames: Ints, tokens: Ints, plan: Plan) -> Groups:
    """The plan's buckets, each divided as far as padded frames cost more than padded tokens.

    g groups pad a g-th of a bucket's frames. Each is one more pass through its range of tokens, which pads about as
    much as one batch that spans all of that range. Batches that the user sized keep their buckets, so that what the
    guard learns does not change them.
    """
    if plan.ceiling.sets_batches or not any(plan.costs):
        return Groups(plan.edges)
    order = np.argsort(frames, kind="stable")
    bounds = np.searchsorted(frames[order], plan.edges, side="right")
    edges: list[int] = []
    by_frames: list[bool] = []
    for bucket, inside in enumerate(np.split(order, bounds)):
        inner, is_by_frames = _divide_bucket(frames[inside], tokens[inside], plan) if len(inside) else ([], False)
        edges += [*inner, *plan.edges[bucket : bucket + 1]]
        by_frames += [is_by_frames] * (len(inner) + 1)
    return Groups(edges, by_frames)


def _divide_bucket(frames: Ints, tokens: Ints, plan: Plan) -> tuple[list[int], bool]:
    """The edges inside a bucket, whose ``frames`` ascend, and whether even its groups pad more by frames."""
    usual = round(frames.mean()), round(tokens.mean())
    cost = plan.cost(*usual)
    # What a standard deviation of each length adds, as a share of an example's cost.
    of_frames = plan.cost(usual[0] + round(frames.std()), usual[1]) / cost - 1
    of_tokens = plan.cost(usual[0], usual[1] + round(tokens.std())) / cost - 1
    batches = len(frames) / plan.batch_size(int(frames[-1]), usual[1])
    best = round(math.sqrt(batches * of_frames / max(of_tokens, 1e-6)))
    count = max(min(best, int(batches / _MIN_BATCHES), _MOST_GROUPS), 1)
    tops = frames[len(frames) * np.arange(1, count) // count]
    return np.unique(tops[tops < frames[-1]]).tolist(), of_frames / count > of_tokens + _LEAST_SAVING


def line_up(frames: Ints, tokens: Ints, groups: Groups, rng: np.random.Generator, noise: float) -> Ints:
    """An order in which neighbours are alike in both frames and tokens.

    It goes up one group by tokens and down the next. So a run of neighbours pads little on either axis, and what is
    left over of one group fills a batch with similar ones of the next.
    """
    numbers, has_tokens = np.arange(len(groups.edges) + 1), tokens.any()
    if frames.max(initial=0) < len(frames):  # A table is several times faster than a search for each.
        group_of = np.searchsorted(groups.edges, np.arange(frames.max() + 1))[frames]
    else:
        group_of = np.searchsorted(groups.edges, frames)
    keys, noises = (tokens if has_tokens else frames).astype(np.float64), np.array(noise)
    descends = (numbers & has_tokens).astype(bool)
    if any(groups.by_frames):  # Frames differ far less inside a group than tokens do, so they get the lesser noise.
        by_frames, descends = np.array(groups.by_frames)[group_of], descends & ~np.array(groups.by_frames)
        keys, noises = np.where(by_frames, frames, keys), np.where(by_frames, min(noise, NOISE_IN_PART), noise)
    if noise:
        keys += rng.random(len(keys))
        keys *= rng.uniform(1 - noises, 1 + noises, len(keys))
    # Group, key and index in one integer: sorting values is many times faster than np.lexsort.
    index_bits = len(keys).bit_length()
    key_bits = min(63 - index_bits - len(groups.edges).bit_length(), 52)
    keys *= 2**key_bits / (keys.max(initial=0) + 1)
    packed: Ints = keys.astype(np.int64)
    packed ^= ((numbers << key_bits) | descends * (2**key_bits - 1))[group_of]
    packed <<= index_bits
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= 2**index_bits - 1
    return packed


def spread(anchors: Flags) -> Ints:
    """An order in which the other examples are evenly spread among the anchors, and an anchor comes last."""
    places = np.zeros(len(anchors))
    for kind, shift in ((anchors, 1), (~anchors, 0.5)):
        places[kind] = (np.arange(kind.sum()) + shift) / kind.sum()
    return np.argsort(places, kind="stable")


#: A slice of the sorted pool, and the lengths that it is padded to: start, end, frames, tokens. A plain tuple, as the
#: garbage collector soon stops tracking those.
Batch = tuple[int, int, int, int]


class Packer:
    """Cuts a sorted pool into batches. The work is by the batch, not by the example, as every rank packs for all.

    ``takes(start, end)`` says how many of those examples the user's constraint allows in a batch. With ``anchors``,
    each batch gets one of those examples, even if it is then larger than the plan allows and has to be rescued.
    """

    def __init__(
        self,
        frames: Ints,
        tokens: Ints,
        plan: Plan,
        takes: Callable[[int, int], int] | None = None,
        anchors: Flags | None = None,
    ) -> None:
        #: The places just after each anchor.
        self._anchor_ends = None if anchors is None else (np.flatnonzero(anchors) + 1).tolist()
        self._plan, self._takes, self._batch_size = plan, takes, cache(plan.batch_size)
        self._frames, self._tokens = _RangeMax(frames), _RangeMax(tokens)
        #: The shapes at which the plan refused one more example.
        self._refused: set[tuple[int, int]] = set()

    @property
    def was_limited_by_memory(self) -> bool:
        return any(self._batch_size(*shape) < self._plan.allowed_size(shape[0]) for shape in self._refused)

    def pack(self, start: int, end: int) -> list[Batch]:
        """Consecutive batches, each as long as is allowed. An example that would overflow one starts the next."""
        batches: list[Batch] = []
        size = 1
        while start < end:
            stop = end
            if self._takes is not None:
                most = self._batch_size(self._frames.values[start], self._tokens.values[start])
                stop = start + self._takes(start, min(start + most + 1, end))
            batches.append(batch := self._with_anchor(self._longest(start, min(start + size, stop), stop), end))
            is_repeated, size = batch[1] - start == size, batch[1] - start
            if is_repeated and self._takes is None and self._anchor_ends is None:
                batches += self._run_of(size, start + size, end)
            start = batches[-1][1]
        return batches

    def split_among_ranks(self, batches: list[Batch], ranks: int) -> list[list[Batch]]:
        """Make an epoch's last batches a whole number of steps. Examples repeat only if there are too few for that.

        A part may fall into a bucket with a tighter limit than its batch had, and then it takes a step more.
        """
        count = -(-len(batches) // ranks) * ranks
        while not all(map(self._obeys, parts := self._divide(batches, count))):
            count += ranks
        *steps, last = (parts[start : start + ranks] for start in range(0, len(parts), ranks))
        return [*steps, [last[rank % len(last)] for rank in range(ranks)]]

    def most_parts(self, batch: Batch) -> int:
        return len(self._bounds_in(batch)) - 1

    def first_part(self, batch: Batch, parts: int) -> tuple[Batch, Batch]:
        """The first of so many parts, and the rest."""
        bounds = self._bounds_in(batch)
        middle = bounds[(len(bounds) - 1) // parts]
        return self.batch(batch[0], middle), self.batch(middle, batch[1])

    def batch(self, start: int, end: int) -> Batch:
        return start, end, self._frames.of(start, end), self._tokens.of(start, end)

    def _anchor_ends_in(self, start: int, end: int) -> list[int]:
        ends = self._anchor_ends
        return ends[bisect_right(ends, start) : bisect_right(ends, end)] if ends else []

    def _bounds_in(self, batch: Batch) -> Sequence[int]:
        """Its ends, and where it may be cut between them."""
        start, end, _, _ = batch
        ends = self._anchor_ends_in(start, end)
        return [start, *ends[:-1], end] if ends else range(start, end + 1)

    def _with_anchor(self, batch: Batch, stop: int) -> Batch:
        """Lengthened up to the next anchor, if it has none. Only an unfit example may so pass the user's limits."""
        (start, end, frames, tokens), ends = batch, self._anchor_ends
        if not ends or start >= ends[-1] or not end < (longer := ends[bisect_right(ends, start)]) <= stop:
            return batch
        is_allowed = longer - start <= self._plan.allowed_size(self._frames.of(start, longer))
        is_allowed = is_allowed and (self._takes is None or self._takes(start, longer) == longer - start)
        return self.batch(start, longer) if is_allowed or self._plan.is_unfit(frames, tokens) else batch

    def _longest(self, start: int, guess: int, stop: int) -> Batch:
        """Neighbouring batches are much the same size, so the search starts from a ``guess`` at the end."""
        batch_size, end = self._batch_size, guess
        frames, tokens = self._frames.of(start, end), self._tokens.of(start, end)
        while end - start > (size := batch_size(frames, tokens)):
            end = start + size
            frames, tokens = self._frames.of(start, end), self._tokens.of(start, end)
        while end < stop:
            shape = max(frames, self._frames.values[end]), max(tokens, self._tokens.values[end])
            if end - start >= batch_size(*shape):
                self._refused.add(shape)
                break
            (frames, tokens), end = shape, end + 1
        return start, end, frames, tokens

    def _run_of(self, size: int, start: int, end: int) -> list[Batch]:
        """The next batches, for as long as ``_longest`` would give them ``size`` examples. It is only faster."""
        starts = range(start, min(start + _RUN_BATCHES * size, end - size), size)
        frames, next_frames = self._frames.of_each(starts, size)
        tokens, next_tokens = self._tokens.of_each(starts, size)
        larger = list(zip(next_frames, next_tokens, strict=True))
        count, batch_size = 0, self._batch_size
        while count < len(larger) and batch_size(frames[count], tokens[count]) >= size >= batch_size(*larger[count]):
            count += 1
        self._refused.update(larger[:count])
        bounds = range(start, start + (count + 1) * size, size)
        return list(zip(bounds, bounds[1:], frames, tokens, strict=False))

    def _obeys(self, batch: Batch) -> bool:
        start, end, frames, tokens = batch
        is_allowed = self._takes is None or self._takes(start, end) == end - start
        return self.most_parts(batch) == 1 or (is_allowed and end - start <= self._batch_size(frames, tokens))

    def _divide(self, batches: list[Batch], count: int) -> list[Batch]:
        sizes = np.array(list(map(self.most_parts, batches)))
        shares = np.ones(len(batches), dtype=np.int64)
        for _ in range(min(count, sizes.sum()) - len(batches)):
            shares[np.argmax(sizes / shares)] += 1
        parts = []
        for batch, share in zip(batches, shares.tolist(), strict=True):
            possible = self._bounds_in(batch)
            size, larger = divmod(len(possible) - 1, share)
            bounds = (possible[part * size + min(part, larger)] for part in range(share + 1))
            parts += [self.batch(*span) for span in pairwise(bounds)]
        return parts


class _RangeMax:
    """The maximum of any slice in constant time, from tables of the maxima of all slices of 1, 2, 4, ... values."""

    def __init__(self, values: Ints) -> None:
        self._arrays = [compact(values)]
        #: Indexing a memoryview gives a Python int, and is several times faster than indexing an array.
        self.values = self._arrays[0].data
        self._views = [self.values]

    def of(self, start: int, end: int) -> int:
        level = self._level(end - start)
        return max(self._views[level][start], self._views[level][end - (1 << level)])

    def of_each(self, starts: range, length: int) -> tuple[list[int], list[int]]:
        """For slices of ``length``, and for the same with one more value."""
        if not starts:
            return [], []
        first, stop, step, level = starts.start, starts.stop, starts.step, self._level(length)
        table, shift = self._arrays[level], length - (1 << level)
        maxima = np.maximum(table[first:stop:step], table[first + shift : stop + shift : step])
        return maxima.tolist(), np.maximum(maxima, self._arrays[0][first + length : stop + length : step]).tolist()

    def _level(self, length: int) -> int:
        while length >> len(self._arrays):
            last, width = self._arrays[-1], 1 << len(self._arrays) - 1
            self._arrays.append(np.maximum(last[:-width], last[width:]))
            self._views.append(self._arrays[-1].data)
        return length.bit_length() - 1
