"""The sizes that decide how much memory a batch needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Example:
    """One row of a batch, without its padding."""

    frames: int
    tokens: int = 0
    id: str | None = None
    #: How many utterances the row holds: more than one where cuts were concatenated.
    segments: int = 1

    def __post_init__(self) -> None:
        _make_ints(self, "frames", "tokens", "segments")
        if self.id is not None and type(self.id) is not str:
            object.__setattr__(self, "id", str(self.id.item() if hasattr(self.id, "item") else self.id))


@dataclass(frozen=True, order=True)
class Signature:
    """A batch's padded sizes. ``frames`` is in the batch's own time unit, which ``unit`` names."""

    batch_size: int
    frames: int
    tokens: int = 0
    unit: str = field(default="frames", compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        _make_ints(self, "batch_size", "frames", "tokens")

    @classmethod
    def holding(cls, examples: Sequence[Example], unit: str = "frames") -> "Signature":
        """The signature of a batch of ``examples``, padded to the longest."""
        return cls(len(examples), max(e.frames for e in examples), max(e.tokens for e in examples), unit=unit)

    def covers(self, other: "Signature") -> bool:
        """Whether this is at least as large as ``other`` on every axis."""
        return self.batch_size >= other.batch_size and self.frames >= other.frames and self.tokens >= other.tokens

    def __str__(self) -> str:
        text = f"{self.batch_size} x {self.frames} {self.unit}"
        return f"{text} x {self.tokens} tokens" if self.tokens else text


def _make_ints(record: object, *names: str) -> None:
    """A layout may give NumPy numbers or tensors, which overflow, hash by identity and cannot be written as JSON."""
    for name in names:
        size = getattr(record, name)
        if type(size) is not int:
            size = size.item() if hasattr(size, "item") else size
            object.__setattr__(record, name, int(size) if isinstance(size, float) and size.is_integer() else size)
