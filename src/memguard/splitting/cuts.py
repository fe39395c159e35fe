"""Grouping a batch's examples into the micro-batches that take the least time within a memory limit."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Rows = NDArray[np.intp]
#: Of micro-batches with these sizes, padded frames and padded tokens.
Estimate = Callable[[Floats, Floats, Floats], Floats]

# Neighbours that together take less than this share of the limit, and of the batch, are never parted.
_FINEST_SHARE = 1 / 32
_MOST_BLOCKS = 128  # In one micro-batch.
_PENALTY = 1e4  # For passing a limit, as a multiple of the time. It is finite, since one example may pass it.


@dataclass(frozen=True)
class Cutter:
    seconds: Estimate
    #: Of the most that a micro-batch may be.
    share: Estimate

    def cut(self, frames: Floats, tokens: Floats) -> list[list[int]]:
        """The best cuts of the examples in order of frames, of tokens or of time, and then of neighbours by tokens."""
        alone = self.seconds(np.ones_like(frames), frames, tokens)
        orders = [np.lexsort((tokens, frames))]
        if not np.ptp(tokens):
            return [group.tolist() for group in self._cut_in_order(orders[0], frames, tokens)[1]]
        orders += [np.lexsort((frames, tokens)), np.argsort(alone, kind="stable")]
        _, groups = min((self._cut_in_order(order, frames, tokens) for order in orders), key=lambda found: found[0])
        index = 0
        while index + 1 < len(groups):
            pair = groups[index : index + 2]
            rows = np.concatenate(pair)
            total, others = self._cut_in_order(rows[np.lexsort((frames[rows], tokens[rows]))], frames, tokens)
            shapes = np.array([(len(group), frames[group].max(), tokens[group].max()) for group in pair]).T
            if total < 0.999 * self._cost(*shapes).sum():
                groups[index : index + 2] = others
                index += len(others) - 1
            index += 1
        return [group.tolist() for group in groups]

    def _cut_in_order(self, order: Rows, frames: Floats, tokens: Floats) -> tuple[float, list[Rows]]:
        """By dynamic programming over blocks of neighbours."""
        frames, tokens = frames[order], tokens[order]
        starts = self._block_starts(frames, tokens)
        count, width = len(starts), min(len(starts), _MOST_BLOCKS)

        def running(combine: np.ufunc, values: Floats) -> Floats:
            """At [i, k], over the blocks i to i + k."""
            blocks = np.concatenate([combine.reduceat(values, starts), np.zeros(width - 1)])
            return combine.accumulate(sliding_window_view(blocks, width), axis=1)

        sizes = running(np.add, np.ones_like(frames))
        costs = self._cost(sizes, running(np.maximum, frames), running(np.maximum, tokens))
        rest, lengths = np.full(count + width, np.inf), np.zeros(count, np.intp)
        rest[count] = 0
        for block in reversed(range(count)):
            totals = costs[block] + rest[block + 1 : block + 1 + width]
            best = totals.argmin()
            rest[block], lengths[block] = totals[best], best + 1
        cuts, block = [], lengths[0]
        while block < count:
            cuts.append(starts[block])
            block += lengths[block]
        return float(rest[0]), np.split(order, cuts)

    def _block_starts(self, frames: Floats, tokens: Floats) -> Rows:
        shares = self.share(np.ones_like(frames), frames, tokens)
        shares /= _FINEST_SHARE * min(shares.sum(), 1)
        is_start = np.diff(np.cumsum(shares).astype(np.int64), prepend=-1) > 0
        is_start[1:] |= shares[:-1] >= 1
        return np.flatnonzero(is_start)

    def _cost(self, sizes: Floats, frames: Floats, tokens: Floats) -> Floats:
        share = self.share(sizes, frames, tokens)
        return self.seconds(sizes, frames, tokens) * np.where((share > 1) & (sizes > 1), _PENALTY * share, 1)
