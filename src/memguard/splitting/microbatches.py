"""Dividing a batch into micro-batches, by its layout or by the user's functions."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import median_low
from typing import Any

from memguard.batches.layout import Reader
from memguard.batches.registry import layout_of, reader_of
from memguard.batches.signature import Example, Signature
from memguard.batches.tensors import copy_batch
from memguard.batches.transfers import Transfers
from memguard.diagnostics.notices import is_from_signal_handler
from memguard.errors import MemGuardError, UnknownLayoutError
from memguard.splitting.collectives import Sent

Cost = Callable[[Signature], float]


@dataclass(frozen=True)
class Microbatch:
    """Some of a batch's examples. Its tensors are made anew for each attempt, which may then edit them."""

    rows: tuple[int, ...]
    examples: tuple[Example, ...]
    build: Callable[[], Any]
    #: Gives the whole batch's reader, from which the rows are taken. A batch that the user splits may have none.
    root: Callable[[], Reader]
    #: Why it cannot be divided. A batch whose layout is unknown has this, and neither rows nor examples.
    unreadable: str | None = None
    #: It has failed once, and is tried again as it was.
    is_retry: bool = False
    is_offloaded: bool = False
    #: The collectives that it has sent, if the other ranks have a micro-batch to match it.
    sent: list[Sent] | None = None

    @property
    def shape(self) -> Signature:
        return Signature.holding(self.examples)

    @property
    def signature(self) -> Signature | None:
        return self.shape if self.examples else None


@dataclass(frozen=True)
class Splitter:
    signature_fn: Callable[[Any], Signature] | None = None
    split_fn: Callable[[Any, int], Sequence[Any]] | None = None
    trims_start: bool = True
    is_combined: Callable[[Any], bool] = lambda _: False

    def reader(self, batch: Any) -> Reader:
        return reader_of(batch, is_combined=self.is_combined(batch))

    def signature(self, batch: Any) -> Signature:
        """Raises ``UnknownLayoutError`` if there is no telling."""
        if self.signature_fn is None:
            return layout_of(batch, is_combined=self.is_combined(batch)).signature(batch)
        signature = self.signature_fn(batch)
        if not isinstance(signature, Signature):
            raise TypeError(f"signature_fn returned a {type(signature).__name__}. It must return a memguard.Signature.")
        # Its sizes may be tensors or numpy's integers, which neither hash by value nor go into JSON.
        sizes = int(signature.batch_size), int(signature.frames), int(signature.tokens)
        return Signature(*sizes, unit=signature.unit)

    def is_sure_to_split(self, batch: Any) -> bool:
        """Whether a larger batch of this kind can be split. One example cannot show that of a lone ``signature_fn``."""
        if self.signature_fn is not None:
            return self.split_fn is not None
        try:
            return bool(self.reader(batch).examples())
        except UnknownLayoutError:
            return False

    def whole(self, batch: Any, transfers: Transfers | None = None) -> Microbatch:
        read = partial(transfers.reader, read=self.reader) if transfers else self.reader
        root, build = cache(partial(read, batch)), partial(copy_batch, batch)
        try:
            examples = self._examples(batch, root)
        except Exception as error:
            if isinstance(error, MemGuardError) or is_from_signal_handler(error):
                raise
            reason = str(error) if isinstance(error, UnknownLayoutError) else f"reading it raised {error!r}."
            return Microbatch((), (), build, root, unreadable=reason)
        return Microbatch(tuple(range(len(examples))), examples, build, root)

    def examples(self, batch: Any) -> tuple[Example, ...]:
        return self._examples(batch, cache(partial(self.reader, batch)))

    def _examples(self, batch: Any, root: Callable[[], Reader]) -> tuple[Example, ...]:
        if self.signature_fn is None:
            return tuple(root().examples())
        size = self.signature(batch).batch_size
        if size == 1:
            singles = [batch]
        elif self.split_fn is not None:
            singles = self._singles(batch, size)
        elif len(root().examples()) == size:
            singles = [root().take([row]) for row in range(size)]
        else:
            raise UnknownLayoutError("signature_fn counts other examples than memguard does. Give split_fn= too.")
        return tuple(Example(signature.frames, signature.tokens) for signature in map(self.signature, singles))

    @property
    def can_select(self) -> bool:
        """Whether any rows can be taken together. A ``split_fn`` chooses them itself."""
        return self.split_fn is None

    def divide(
        self, part: Microbatch, cost: Cost, limit: float, *, needs_tokens: bool = False, needs_pairs: bool = False
    ) -> list[Microbatch]:
        """Two or more micro-batches of like examples that each cost at most ``limit``, the costliest first.

        If each needs some of the batch's tokens, or two rows, they may cost more, and there may be only one.
        """
        is_valid = _validity(part, needs_tokens=needs_tokens, needs_pairs=needs_pairs)
        if self.split_fn is not None:
            count = min(max(math.ceil(cost(part.shape) / max(limit, 1e-9)), 2), len(part.rows))
            parts = self._by_split_fn(part, count)
            while count > 1 and not all(is_valid(child.examples) for child in parts):
                count -= 1
                parts = self._by_split_fn(part, count)
            return sorted(parts, key=lambda child: -cost(replace(child.shape, batch_size=1)))
        costs = [cost(Signature.holding([example])) for example in part.examples]
        groups: list[list[int]] = []
        frames = tokens = 0
        for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
            example = part.examples[index]
            frames, tokens = max(frames, example.frames), max(tokens, example.tokens)
            size = len(groups[-1]) + 1 if groups else len(costs)
            # An example twice as costly as the next would pad all that joined it, and may not fit at all.
            stands_out = len(groups) == 1 and size == 2 and max(costs) > 2 * costs[index]
            shape = Signature(size, frames, tokens)
            if example.extents and groups:
                shape = Signature.holding([example, *(part.examples[other] for other in groups[-1])])
            if size == len(costs) or stands_out or cost(shape) > limit:
                groups.append([])
                frames, tokens = example.frames, example.tokens
            groups[-1].append(index)
        if len(groups[-1]) == 1 and len(groups[-2]) > 2:  # BatchNorm refuses a single row, and squeeze() misreads it.
            groups[-1].append(groups[-2].pop())
        return self.grouped(part, groups, needs_tokens=needs_tokens, needs_pairs=needs_pairs)

    def grouped(
        self, part: Microbatch, groups: list[list[int]], *, needs_tokens: bool, needs_pairs: bool
    ) -> list[Microbatch]:
        """``groups`` of its examples, changed as little as it takes to give each what it needs."""
        is_valid = _validity(part, needs_tokens=needs_tokens, needs_pairs=needs_pairs)
        _make_valid(groups, lambda group: is_valid([part.examples[index] for index in group]))
        return [self._select(part, group) for group in groups] if len(groups) > 1 else [part]

    def halve(self, part: Microbatch, *, needs_pairs: bool) -> list[Microbatch]:
        """Itself, if the halves could not both have tokens or the two rows that they need."""
        if self.split_fn is not None:
            return self.divide(part, lambda _: 2.0, 1.0, needs_tokens=True, needs_pairs=needs_pairs)
        indices, half = sorted(range(len(part.rows)), key=lambda i: part.examples[i].frames), len(part.rows) // 2
        return self.grouped(part, [indices[:half], indices[half:]], needs_tokens=True, needs_pairs=needs_pairs)

    def sample(self, part: Microbatch, size: int, *, has_outliers: bool) -> tuple[Microbatch, list[Microbatch]] | None:
        """Up to ``size`` examples that differ as much as usual ones do, and the same in two parts."""
        if self.split_fn is not None:
            children = self._by_split_fn(part, -(-len(part.rows) // size))
            together = max(children, key=lambda child: (1 < len(child.rows) <= size, len(set(child.examples))))
            return (together, self._by_split_fn(together, 2)) if len(together.rows) > 1 else None
        examples, full = part.examples, _with_all_inputs(part)
        rows = [row for row in full if examples[row].tokens] or full
        frames, tokens = (median_low(getattr(examples[row], name) for row in rows) for name in ("frames", "tokens"))
        usual = [row for row in rows if examples[row].frames <= 3 * frames and examples[row].tokens <= 3 * tokens]
        rows = usual if len(usual) > 1 and not has_outliers else rows
        rows.sort(key=lambda row: (examples[row].tokens, examples[row].frames))
        by_frames = sorted(rows, key=lambda row: examples[row].frames)
        most_segments = max(rows, key=lambda row: examples[row].segments)
        chosen = list(dict.fromkeys([rows[0], rows[-1], most_segments, by_frames[0], by_frames[-1], *rows]))[:size]
        chosen.sort(key=rows.index)
        if len(chosen) < 2:
            return None
        half = -(-len(chosen) // 2)
        return self._select(part, chosen), [self._select(part, chosen[:half]), self._select(part, chosen[half:])]

    def outlier(self, part: Microbatch, cost: Cost) -> Microbatch | None:
        """The example that costs more than twice any other, if there is one."""
        costs = [cost(Signature.holding([example])) for example in part.examples]
        *_, second, first = sorted(costs)
        return self._select(part, [costs.index(first)]) if self.can_select and first > 2 * second else None

    def without(self, whole: Microbatch, left_out: Sequence[Microbatch]) -> list[Microbatch]:
        """The rest of the batch as one micro-batch, if any is left."""
        if not left_out:
            return [whole]
        if not self.can_select:
            raise MemGuardError("memguard cannot run this batch without the examples that do not fit: split_fn cannot.")
        rows = sorted(set(whole.rows).difference(*(part.rows for part in left_out)))
        return [self._select(whole, rows)] if rows else []

    def singles(self, part: Microbatch) -> list[Microbatch]:
        if len(part.rows) == 1:
            return [part]
        return [single for child in self.divide(part, lambda _: 1.0, 0.0) for single in self.singles(child)]

    def pairs(self, part: Microbatch) -> list[Microbatch]:
        """Small micro-batches that each hold short examples of unlike lengths."""
        if self.split_fn is not None:
            return [child for child in self._by_split_fn(part, len(part.rows) // 2) if len(child.rows) > 1]
        examples = part.examples
        usual_tokens = sorted(example.tokens for example in examples)[len(examples) // 2]
        indices = [index for index in _with_all_inputs(part) if examples[index].tokens <= 3 * usual_tokens]
        indices = sorted(indices, key=lambda index: examples[index].frames)[: max(len(indices) * 3 // 4, 2)]
        indices.sort(key=lambda index: (examples[index].tokens, examples[index].frames))
        return [self._select(part, [indices[i], indices[-1 - i]]) for i in range(len(indices) // 2)]

    def _select(self, part: Microbatch, indices: list[int]) -> Microbatch:
        indices = sorted(indices)
        rows = tuple(part.rows[index] for index in indices)
        build = partial(part.root().take, rows, trims_start=self.trims_start)
        return Microbatch(rows, tuple(part.examples[index] for index in indices), build, part.root)

    def _by_split_fn(self, part: Microbatch, count: int) -> list[Microbatch]:
        if count < 2:
            return [part]
        parts, start = [], 0
        for child in self._split(part.build(), count, len(part.rows)):
            examples = self.examples(child)
            parts.append(
                Microbatch(part.rows[start : start + len(examples)], examples, partial(copy_batch, child), part.root)
            )
            start += len(examples)
        return parts

    def _singles(self, batch: Any, size: int) -> list[Any]:
        if size == 1:
            return [batch]
        batches = self._split(batch, size, size)
        return [single for child in batches for single in self._singles(child, self.signature(child).batch_size)]

    def _split(self, batch: Any, count: int, size: int) -> list[Any]:
        assert self.split_fn is not None
        batches = list(self.split_fn(batch, count))
        sizes = [self.signature(child).batch_size for child in batches]
        if sum(sizes) != size or max(sizes) == size:
            raise MemGuardError(
                f"split_fn was asked for {count} micro-batches of a batch of {size}, and returned sizes of {sizes}. "
                "It must return two or more that together hold every example once."
            )
        return [child for child, child_size in zip(batches, sizes, strict=True) if child_size]


def _validity(part: Microbatch, *, needs_tokens: bool, needs_pairs: bool) -> Callable[[Sequence[Example]], bool]:
    """One that needs tokens needs each of the batch's inputs too, such as audio among conversations of text alone."""
    has_tokens = needs_tokens and any(example.tokens for example in part.examples)
    sources = _sources(part.examples) if needs_tokens else set()

    def is_valid(examples: Sequence[Example]) -> bool:
        has_enough = len(examples) > needs_pairs and (not has_tokens or any(each.tokens for each in examples))
        return has_enough and (not sources or sources <= _sources(examples))

    return is_valid


def _sources(examples: Sequence[Example]) -> set[Hashable]:
    return set().union(*(example.sources for example in examples))


def _with_all_inputs(part: Microbatch) -> list[int]:
    """The examples that are sure to run alone, if there are two. Otherwise all."""
    sources = _sources(part.examples)
    full = [index for index, example in enumerate(part.examples) if example.sources == sources]
    return full if len(full) > 1 else list(range(len(part.examples)))


def _make_valid(groups: list[list[int]], is_valid: Callable[[list[int]], bool]) -> None:
    """A group that is not valid borrows a row from one that can spare it, or else joins its neighbour."""
    while len(groups) > 1 and (group := next((group for group in groups if not is_valid(group)), None)) is not None:
        offers = ((other, row) for other in reversed(groups) if other is not group for row in reversed(other))
        loan = next(
            ((o, row) for o, row in offers if is_valid([*group, row]) and is_valid([r for r in o if r != row])), None
        )
        if loan is not None:
            loan[0].remove(loan[1])
            group.append(loan[1])
        else:
            index = groups.index(group)
            groups[index - 1 if index else 1] += group
            del groups[index]
