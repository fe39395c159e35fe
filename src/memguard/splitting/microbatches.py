"""Taking micro-batches from a batch, by its layout or by the user's ``split_fn``, and how much each then weighs."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from memguard.batches.layout import Reader
from memguard.batches.registry import Measurer
from memguard.batches.signature import Example, Signature
from memguard.batches.tensors import copy_batch
from memguard.errors import MemGuardError
from memguard.splitting.planner import Cutter, Estimate

_SAMPLE_ROWS = 5

#: One of ``REDUCTIONS``, or the user's function, which gives a micro-batch's weight.
Reduction = str | Callable[[Any], float]

#: What an example weighs in each kind of mean, and its name in a notice.
_MEANS: dict[str, tuple[Callable[[Example], float], str]] = {
    "mean": (lambda example: 1, "a mean over examples"),
    "token_mean": (lambda example: example.tokens, "a mean over tokens"),
    "frame_mean": (lambda example: example.frames, "a mean over the input's length"),
    "segment_mean": (lambda example: example.segments, "a mean over supervisions"),
    "token_mean-1": (lambda example: max(example.tokens - 1, 0), "a mean over all tokens but the first"),
    "token_mean+1": (lambda example: example.tokens + 1, "a mean over tokens and an end mark"),
    "frame_mean-1": (lambda example: max(example.frames - 1, 0), "a mean over all input positions but the first"),
}
#: Of those that fit alike, the first is taken.
REDUCTIONS: tuple[Reduction, ...] = (*_MEANS, "sum")


@dataclass(frozen=True, eq=False)
class Microbatch:
    """Some of a batch's rows. Its tensors are made anew for each call of the step, which may then edit them."""

    rows: tuple[int, ...]
    examples: tuple[Example, ...]
    signature: Signature
    build: Callable[[], Any]


class Rows(Microbatch):
    """A whole batch, from which any rows can be taken.

    Every micro-batch gets a row with tokens and a row with each of the batch's inputs, such as audio among
    conversations of text alone, since a model may fail without them. With ``least_rows``, it gets that many too.
    """

    def __init__(self, batch: Any, signature: Signature, examples: Sequence[Example], reader: Reader | None) -> None:
        super().__init__(tuple(range(len(examples))), tuple(examples), signature, partial(copy_batch, batch))
        self.batch, self._reader, self.least_rows = batch, reader, 1
        self.can_keep_padding = reader is not None and reader.can_keep_padding
        self._has: list[set[Hashable]] = [each.sources | ({"tokens"} if each.tokens else set()) for each in examples]
        self.contents: frozenset[Hashable] = frozenset().union(*self._has)
        self._sizes = np.array([each.sizes for each in examples], dtype=np.float64)

    @property
    def padded_axes(self) -> frozenset[str]:
        """The axes along which trimming would shorten some row."""
        axes = ("frames", "tokens")
        return frozenset(a for a in axes if any(getattr(e, a) < getattr(self.signature, a) for e in self.examples))

    def take(self, rows: Sequence[int], *, trims: bool) -> Microbatch:
        assert self._reader is not None
        rows, trims = sorted(rows), trims or not self.can_keep_padding
        examples = tuple(self.examples[row] for row in rows)
        signature = Signature.holding(examples, self.signature.unit)
        if not trims and self.signature.row_terms is None:
            signature = replace(self.signature, batch_size=len(rows))
        return Microbatch(tuple(rows), examples, signature, partial(self._reader.take, rows, trims=trims))

    def cut(self, cutter: Cutter, *, trims: bool) -> list[Microbatch]:
        """The micro-batches that ``cutter`` finds fastest, the costliest first.

        With their padding they cost alike. The shortest rows then go first, so that a model which refuses them does
        so before anything is trained.
        """
        parts = self._mended(cutter.cut(*self._padded_sizes(trims=trims).T), trims=trims)
        if not trims:
            return sorted(parts, key=lambda part: max(example.frames for example in part.examples))
        return sorted(parts, key=lambda part: -part.signature.batch_size * part.signature.frames)

    def halves(self, part: Microbatch, *, trims: bool) -> list[Microbatch]:
        """Its shorter rows and its longer ones. There is only one if they could not both have what they need.

        Their sizes have no common divisor, so they cannot have equal shares of a class that only some rows have.
        """
        rows = sorted(part.rows, key=lambda row: self.examples[row].sizes)
        count = next((count for count in range(len(rows) // 2, 0, -1) if math.gcd(count, len(rows)) == 1), 0)
        count = max(count, self.least_rows)
        return self._mended([rows[:count], rows[count:]], trims=trims)

    def sample(self, *, is_smallest: bool = False) -> Microbatch:
        """A few rows that differ as much as any do, with all of the batch's padding."""
        rows: list[int] = []
        for name in ("frames", "tokens", "segments"):
            ordered = sorted(self.rows, key=lambda row: (getattr(self.examples[row], name), self.examples[row].sizes))
            rows += [ordered[-1], ordered[0]]
        count = 2 if is_smallest else _SAMPLE_ROWS
        return self.take(self._halvable(list(dict.fromkeys([*rows, *self.rows]))[:count]), trims=False)

    def cover(self, limit: Callable[[], Estimate], *, trims: bool) -> Iterator[Microbatch]:
        """Groups of like rows that together hold every row. Each is as large as ``limit()`` allows by then."""
        sizes, rest = self._padded_sizes(trims=trims), np.lexsort(self._sizes.T[::-1])[::-1]
        while len(rest):
            shares = limit()(np.arange(1.0, len(rest) + 1), *np.maximum.accumulate(sizes[rest]).T)
            count = max(int((shares <= 1).sum()), 2)
            yield self.take(self._halvable(rest[:count].tolist()), trims=trims)
            # A small group may be all of one rare class, so the next shares a row with it.
            rest = rest[count - (count < min(_SAMPLE_ROWS, len(rest))) :]

    def _padded_sizes(self, *, trims: bool) -> Any:
        return self._sizes if trims else np.broadcast_to(self._sizes.max(axis=0), self._sizes.shape)

    def _lack(self, rows: Sequence[int], times: int = 1) -> int:
        """How much ``rows`` lack of what ``times`` micro-batches need."""
        counts = (sum(need in self._has[row] for row in rows) for need in self.contents)
        return sum(max(times - count, 0) for count in counts) + max(times * self.least_rows - len(rows), 0)

    def _halvable(self, rows: list[int]) -> list[int]:
        """With as few of the shortest other rows as it takes."""
        for row in sorted(self.rows, key=lambda row: self.examples[row].sizes) if self._lack(rows, 2) else ():
            if row not in rows and self._lack([*rows, row], 2) < self._lack(rows, 2):
                rows.append(row)
        return rows

    def _mended(self, groups: list[list[int]], *, trims: bool) -> list[Microbatch]:
        """A group that lacks something borrows a row from one that can spare it, or else joins its neighbour."""
        while len(groups) > 1 and (group := next(filter(self._lack, groups), None)) is not None:
            offers = ((other, row) for other in groups if other is not group for row in other)
            for other, row in offers:
                if self._lack([*group, row]) < self._lack(group) and not self._lack([r for r in other if r != row]):
                    other.remove(row)
                    group.append(row)
                    break
            else:
                index = groups.index(group)
                groups[index - 1 if index else 1] += group
                del groups[index]
        return [self.take(group, trims=trims) for group in groups]


class UsersRows(Rows):
    """A whole batch that only the user's ``split_fn`` can divide. It chooses the rows and the padding itself."""

    def __init__(self, batch: Any, signature: Signature, measurer: Measurer) -> None:
        super().__init__(batch, signature, measurer.examples(batch), None)
        self._measurer = measurer

    def cut(self, cutter: Cutter, *, trims: bool) -> list[Microbatch]:
        return self._divide(self, math.ceil(len(self.rows) / self._most_rows(cutter.share)))

    def halves(self, part: Microbatch, *, trims: bool) -> list[Microbatch]:
        return self._divide(part, 2)

    def sample(self, *, is_smallest: bool = False) -> Microbatch:
        parts = self._divide(self, len(self.rows) // (2 if is_smallest else _SAMPLE_ROWS))
        return max(parts, key=lambda part: len(set(part.examples)))

    def cover(self, limit: Callable[[], Estimate], *, trims: bool) -> Iterator[Microbatch]:
        yield from self._divide(self, len(self.rows) // max(self._most_rows(limit()), 2))

    def _most_rows(self, share: Estimate) -> int:
        return max(int(1 / share(np.ones(1), *self._sizes.max(axis=0))[0]), 1)

    def _divide(self, part: Microbatch, count: int) -> list[Microbatch]:
        """Into ``count`` micro-batches, or fewer if each would not have what it needs."""
        for pieces in range(min(count, len(part.rows) // self.least_rows), 1, -1):
            parts, rows = [], iter(part.rows)
            for batch in self._measurer.split(part.build(), pieces):
                examples = tuple(self._measurer.examples(batch))
                own_rows = tuple(next(rows) for _ in examples)
                signature = self._measurer.signature(batch)
                parts.append(Microbatch(own_rows, examples, signature, partial(copy_batch, batch)))
            if not self.contents or all(child.signature.tokens for child in parts):
                return parts
        return [part]


def weights_of(reduction: Reduction, whole: Microbatch, parts: Sequence[Microbatch]) -> list[float]:
    """The factors with which the values of ``parts`` add up to that of ``whole``."""
    if reduction == "sum":
        return [1.0] * len(parts)
    if callable(reduction):
        total, *weights = (_weigh(reduction, part) for part in (whole, *parts))
    else:
        has_tokens = any(example.tokens for example in whole.examples)  # In a batch of text alone, they are its frames.
        weigh, _ = _MEANS["frame_mean" if reduction == "token_mean" and not has_tokens else reduction]
        weights = [sum(map(weigh, part.examples)) for part in parts]
        total = sum(weights)
    return [weight / total if total else 1 / len(parts) for weight in weights]


def differ(weights: Sequence[float], others: Sequence[float], tolerance: float) -> bool:
    return any(not math.isclose(a, b, rel_tol=tolerance) for a, b in zip(weights, others, strict=True))


def nearest(errors: dict[Reduction, float]) -> Reduction:
    """The first whose error is the least, but for rounding."""
    least = min(errors.values())
    return next(reduction for reduction, error in errors.items() if error <= max(1.2 * least, 1e-6))


def described(reduction: Reduction) -> str:
    if callable(reduction):
        return "weighed by your function"
    return f'{"a sum" if reduction == "sum" else _MEANS[reduction][1]} ("{reduction}")'


def _weigh(function: Callable[[Any], float], part: Microbatch) -> float:
    weight = float(function(part.build()))
    if not 0 <= weight < math.inf:
        raise MemGuardError(f"loss_reduction returned {weight}. It must return a weight, such as a token count.")
    return weight
