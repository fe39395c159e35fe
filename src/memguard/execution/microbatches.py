"""Dividing a batch into micro-batches, by its layout or by the user's functions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from memguard.batches.layout import Reader
from memguard.batches.registry import examples_of, reader_of, signature_of
from memguard.batches.signature import Example, Signature
from memguard.batches.tensors import copy_batch
from memguard.diagnostics.notices import is_from_signal_handler
from memguard.errors import MemGuardError, UnknownLayoutError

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

    def signature(self, batch: Any) -> Signature:
        """Raises ``UnknownLayoutError`` if there is no telling."""
        if self.signature_fn is None:
            return signature_of(batch)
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
            return bool(examples_of(batch))
        except UnknownLayoutError:
            return False

    def whole(self, batch: Any) -> Microbatch:
        root, build = cache(partial(reader_of, batch)), partial(copy_batch, batch)
        try:
            examples = self._examples(batch, root)
        except Exception as error:
            if isinstance(error, MemGuardError) or is_from_signal_handler(error):
                raise
            reason = str(error) if isinstance(error, UnknownLayoutError) else f"reading it raised {error!r}."
            return Microbatch((), (), build, root, unreadable=reason)
        return Microbatch(tuple(range(len(examples))), examples, build, root)

    def examples(self, batch: Any) -> tuple[Example, ...]:
        return self._examples(batch, cache(partial(reader_of, batch)))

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

    def divide(self, part: Microbatch, cost: Cost, limit: float) -> list[Microbatch]:
        """Two or more micro-batches of like examples that each cost at most ``limit``, the costliest first."""
        if self.split_fn is not None:
            count = math.ceil(cost(part.shape) / max(limit, 1e-9))
            parts = self._by_split_fn(part, min(max(count, 2), len(part.rows)))
            return sorted(parts, key=lambda child: -cost(replace(child.shape, batch_size=1)))
        costs = [cost(Signature(1, example.frames, example.tokens)) for example in part.examples]
        groups: list[list[int]] = []
        frames = tokens = 0
        for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
            example = part.examples[index]
            frames, tokens = max(frames, example.frames), max(tokens, example.tokens)
            size = len(groups[-1]) + 1 if groups else len(costs)
            # An example twice as costly as the next would pad all that joined it, and may not fit at all.
            stands_out = len(groups) == 1 and size == 2 and max(costs) > 2 * costs[index]
            if size == len(costs) or stands_out or cost(Signature(size, frames, tokens)) > limit:
                groups.append([])
                frames, tokens = example.frames, example.tokens
            groups[-1].append(index)
        if len(groups[-1]) == 1 and len(groups[-2]) > 2:  # BatchNorm refuses a single row, and squeeze() misreads it.
            groups[-1].append(groups[-2].pop())
        return [self._select(part, group) for group in groups]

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
        indices = [index for index in range(len(examples)) if examples[index].tokens <= 3 * usual_tokens]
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
