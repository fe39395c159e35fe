"""Measuring a run's batches: by the user's ``signature_fn`` and ``split_fn`` if there are any, or by their layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from memguard.batches.layout import Reader
from memguard.batches.registry import layout_of, reader_of
from memguard.batches.signature import Example, Signature
from memguard.errors import MemGuardError, UnknownLayoutError


@dataclass(frozen=True)
class Measurer:
    """Its methods raise ``UnknownLayoutError`` if there is no telling."""

    signature_fn: Callable[[Any], Signature] | None = None
    split_fn: Callable[[Any, int], Sequence[Any]] | None = None
    is_combined: Callable[[Any], bool] = lambda _: False

    def reader(self, batch: Any) -> Reader:
        return reader_of(batch, is_combined=self.is_combined(batch))

    def signature(self, batch: Any) -> Signature:
        if self.signature_fn is None:
            return layout_of(batch, is_combined=self.is_combined(batch)).signature(batch)
        signature = self.signature_fn(batch)
        if not isinstance(signature, Signature):
            raise TypeError(f"signature_fn returned a {type(signature).__name__}. It must return a memguard.Signature.")
        # Its sizes may be tensors or numpy's integers, which neither hash by value nor go into JSON.
        sizes = int(signature.batch_size), int(signature.frames), int(signature.tokens)
        return Signature(*sizes, unit=signature.unit)

    def examples(self, batch: Any, reader: Reader | None = None) -> list[Example]:
        """``reader`` is the batch's, if it has been made already."""
        if self.signature_fn is None:
            return (reader or self.reader(batch)).examples()
        if (signature := self.signature(batch)).batch_size == 1:
            return [Example(signature.frames, signature.tokens)]
        if self.split_fn is not None:
            parts = self.split(batch, signature.batch_size)
        elif len((reader := reader or self.reader(batch)).examples()) == signature.batch_size:
            parts = [reader.take([row]) for row in range(signature.batch_size)]
        else:
            raise UnknownLayoutError("signature_fn counts other examples than memguard does. Give split_fn= too.")
        return [example for part in parts for example in self.examples(part)]

    def split(self, batch: Any, count: int) -> list[Any]:
        """By ``split_fn``, whose answer is checked."""
        assert self.split_fn is not None
        batches, size = list(self.split_fn(batch, count)), self.signature(batch).batch_size
        sizes = [self.signature(child).batch_size for child in batches]
        if sum(sizes) != size or max(sizes) == size:
            raise MemGuardError(
                f"split_fn was asked for {count} micro-batches of a batch of {size}, and returned sizes of {sizes}. "
                "It must return two or more that together hold every example once."
            )
        return [child for child, child_size in zip(batches, sizes, strict=True) if child_size]
