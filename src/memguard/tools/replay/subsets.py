"""Finding the smallest subset of a batch that fails, and the largest that fits, in few runs."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

from memguard.batches.signature import Example, Signature

Rows = tuple[int, ...]

_SINGLES = 3
_CHECKED_ROW_BY_ROW = 8


class SubsetSearch:
    """For a batch that fails whole. It takes it that adding an example never lowers the need for memory."""

    def __init__(self, examples: Sequence[Example], order: Sequence[int], fits: Callable[[Rows], bool]) -> None:
        """``order`` has every row, the most suspect first."""
        self._examples, self._order, self._fits = examples, list(order), fits
        self._fitted: list[frozenset[int]] = [frozenset()]
        self._failed = [frozenset(order)]

    def smallest_failing(self) -> Rows:
        """No example can be left out of it."""
        # Every example is padded to the longest audio and the longest text, so those two make a subset fail soonest.
        longest = max(self._order, key=lambda row: self._examples[row].frames)
        wordiest = max(self._order, key=lambda row: self._examples[row].tokens)
        order = list(dict.fromkeys([self._order[0], longest, wordiest, *self._order]))
        rows = next(([row] for row in order[:_SINGLES] if self._fails([row])), None)
        rows = rows or order[: self._fitting_count(order) + 1]
        while smaller := next(filter(self._fails, self._reductions(rows)), None):
            rows = smaller
        return tuple(sorted(rows))

    def largest_fitting(self) -> Rows:
        """As many of the cheapest examples as fit. It is always a subset that was run."""
        order = [row for row in reversed(self._order) if frozenset([row]) not in self._failed]
        if self._fails(order):
            self._fitting_count(order)
        largest = max(self._fitted, key=len)
        return tuple(sorted(largest))

    def _fitting_count(self, order: list[int]) -> int:
        """How many of the first rows fit, given that all do not."""
        return bisect_left(range(1, len(order)), True, key=lambda count: self._fails(order[:count]))

    def _reductions(self, rows: list[int]) -> Iterator[list[int]]:
        """The last row is what tipped the others over, so it stays."""
        *others, last = rows
        is_small = len(rows) <= _CHECKED_ROW_BY_ROW
        if others:
            yield [last]
        for chunks in (2,) if is_small else (2, 4):
            size = max(-(-len(others) // chunks), 1)
            for start in range(0, len(others), size):
                yield [*others[:start], *others[start + size :], last]
        for row in others:
            rest = [kept for kept in rows if kept != row]
            # By now no few rows are to blame, and the shape decides: a run for each row would only repeat it.
            if is_small or not any(self._shape(fit).covers(self._shape(rest)) for fit in self._fitted if fit):
                yield rest

    def _shape(self, rows: Sequence[int] | frozenset[int]) -> Signature:
        return Signature.holding([self._examples[row] for row in rows])

    def _fails(self, rows: Sequence[int]) -> bool:
        subset = frozenset(rows)
        if any(subset <= fitted for fitted in self._fitted):
            return False
        if any(subset >= failed for failed in self._failed):
            return True
        fits = self._fits(tuple(sorted(subset)))
        (self._fitted if fits else self._failed).append(subset)
        return not fits
