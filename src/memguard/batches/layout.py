"""What memguard has to know about one way of laying out a batch: a ``Layout`` of the user's, or one of our readers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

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


class Reader(ABC):
    """One batch, whose layout is worked out once for all the micro-batches that are taken from it.

    Its methods are those of a ``Layout``, and raise ``UnknownLayoutError`` where there is no telling.
    """

    #: Whether ``take`` accepts ``trims=False``, and then leaves all of the batch's padding on.
    can_keep_padding = True
    #: Whether the signature that it gave follows from what the registry remembers a batch by.
    is_measured_by_sizes = False

    @abstractmethod
    def examples(self) -> list[Example]: ...

    @abstractmethod
    def take(self, rows: Sequence[int], *, trims: bool = True) -> Any: ...

    def signature(self) -> Signature:
        return Signature.holding(self.examples())


class UsersReader(Reader):
    """A batch of a registered ``Layout``."""

    can_keep_padding = False

    def __init__(self, layout: Layout, batch: Any) -> None:
        self._layout, self._batch = layout, batch

    def signature(self) -> Signature:
        return self._layout.signature(self._batch)

    def examples(self) -> list[Example]:
        return self._layout.examples(self._batch)

    def take(self, rows: Sequence[int], *, trims: bool = True) -> Any:
        if not trims:
            raise ValueError(f"{type(self._layout).__name__}.take trims its rows, and cannot keep the batch's padding.")
        return self._layout.take(self._batch, list(rows))  # A tensor would take a tuple for one index an axis.


def unknown_layout(batch: Any, reason: str) -> UnknownLayoutError:
    return UnknownLayoutError(
        f"memguard cannot tell how this batch is laid out: {reason}.\n"
        f"  The batch: {outline(batch)}\n"
        "  Give the guard signature_fn= and split_fn=, where signature_fn(batch) returns a Signature and "
        "split_fn(batch, pieces) returns a list of batches, or describe the layout with memguard.register_layout."
    )
