"""Packing a pool of examples into batches that obey a plan."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise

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
_RUN_BATCHES = 64
_MAX_HALVINGS, _TRIED_EDGES = 3, 16


def line_up(frames: Ints, tokens: Ints, edges: Sequence[int], rng: np.random.Generator, noise: float) -> Ints:
    """An order in which neighbours are alike in both frames and tokens.

    It goes up one bucket by tokens and down the next. So a run of neighbours pads little on either axis, and what is
    left over of one bucket fills a batch with similar ones of the next.
    """
    has_tokens = tokens.any()
    keys = (tokens if has_tokens else frames).astype(np.float64)
    if noise:
        keys += rng.random(len(keys))
        keys *= rng.uniform(1 - noise, 1 + noise, len(keys))
    # Bucket, key and index in one integer: sorting values is many times faster than np.lexsort.
    index_bits = len(keys).bit_length()
    key_bits = min(63 - index_bits - len(edges).bit_length(), 52)
    keys *= 2**key_bits / (keys.max(initial=0) + 1)
    packed: Ints = keys.astype(np.int64)
    buckets = np.arange(len(edges) + 1)
    masks = (buckets << key_bits) | (buckets & has_tokens) * (2**key_bits - 1)  # Every other bucket's keys descend.
    if frames.max(initial=0) < len(frames):  # A table is several times faster than a search for each.
        packed ^= masks[np.searchsorted(edges, np.arange(frames.max() + 1))][frames]
    else:
        packed ^= masks[np.searchsorted(edges, frames)]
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
