"""What memguard has to know about one way of laying out a batch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from memguard.batches.signature import Example, Signature
from memguard.batches.tensors import outline
from memguard.errors import UnknownLayoutError


class Layout(ABC):
    """Measures and splits one kind of batch. Subclass it and pass it to ``register_layout``."""

    @abstractmethod
    def matches(self, batch: Any) -> bool:
        """Whether ``batch`` has this layout. It is asked on every step, about batches of any kind."""

    @abstractmethod
    def examples(self, batch: Any) -> list[Example]:
        """The rows of ``batch``, in order and without their padding."""

    @abstractmethod
    def take(self, batch: Any, rows: Sequence[int]) -> Any:
        """A batch of ``rows`` in that order, trimmed to the longest, that shares no tensor memory with ``batch``."""

    def signature(self, batch: Any) -> Signature:
        """The padded sizes. It runs on every step, so override it where shapes alone give the answer."""
        return Signature.holding(self.examples(batch))


class Reader(Protocol):
    """One batch, whose layout is worked out once for all the micro-batches that are taken from it."""

    @property
    def can_keep_padding(self) -> bool:
        """Whether ``take`` accepts ``trims=False``. A user's ``Layout`` always trims."""

    def examples(self) -> list[Example]: ...

    def take(self, rows: Sequence[int], *, trims_start: bool = True, trims: bool = True) -> Any:
        """Without ``trims_start``, padding on the left stays on. Without ``trims``, all the batch's padding does."""


class ReadingLayout(Layout):
    """A layout that has to read a batch's values, which takes time and waits for the GPU."""

    @abstractmethod
    def reader(self, batch: Any) -> Reader: ...

    def examples(self, batch: Any) -> list[Example]:
        return self.reader(batch).examples()

    def take(self, batch: Any, rows: Sequence[int]) -> Any:
        return self.reader(batch).take(rows)


def unknown_layout(batch: Any, reason: str) -> UnknownLayoutError:
    return UnknownLayoutError(
        f"memguard cannot tell how this batch is laid out: {reason}.\n"
        f"  The batch: {outline(batch)}\n"
        "  Give the guard signature_fn= and split_fn=, where signature_fn(batch) returns a Signature and "
        "split_fn(batch, pieces) returns a list of batches, or describe the layout with memguard.register_layout."
    )
