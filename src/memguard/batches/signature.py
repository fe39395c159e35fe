"""The sizes that decide how much memory a batch needs, and the terms in which that memory is linear.

It imports neither torch nor SciPy, so that reading a run's files does not.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field, replace
from operator import ge, mul
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

#: A number, or an array of them.
Size = TypeVar("Size", bound=Any)


def batch_terms(b: Size, t: Size, u: Size) -> tuple[Size, ...]:
    """``B, BT, BU, BT², BTU, BU²``, for B examples of T frames and U tokens."""
    return b, b * t, b * u, b * t * t, b * t * u, b * u * u


def example_cost(slopes: Sequence[float], frames: Size, tokens: Size) -> Any:
    """The bytes for one row of a batch, from the slopes of those terms."""
    b, bt, bu, btt, btu, buu = slopes
    return b + frames * (bt + btt * frames + btu * tokens) + tokens * (bu + buu * tokens)


class Extent(NamedTuple):
    """One row's share of a batch."""

    #: The length of each of its inputs. A conversation may have any number of audios.
    inputs: tuple[int, ...]
    #: The length of its sequence of tokens, with those that the loss leaves out.
    positions: int
    #: Rows lie end to end, with no padding.
    packs_inputs: bool = False
    packs_tokens: bool = False
    #: Which of several combined batches it lies in.
    source: Hashable = None


def _terms(rows: list[Extent]) -> tuple[float, ...]:
    first = rows[0]
    frames, squared_frames = _sums([length for row in rows for length in row.inputs], is_packed=first.packs_inputs)
    tokens, squared_tokens = _sums([row.positions for row in rows], is_packed=first.packs_tokens)
    # Packed rows are one sequence to a model, whose attention mask may pair every position with every other.
    sequences = 1 if first.packs_inputs and first.packs_tokens else len(rows)
    return len(rows), frames, tokens, squared_frames, frames * tokens / sequences, squared_tokens


def _sums(lengths: Sequence[int], *, is_packed: bool) -> tuple[int, int]:
    """Of the lengths and of their squares, with padding."""
    if is_packed:
        return sum(lengths), sum(length * length for length in lengths)
    longest = max(lengths, default=0)
    return len(lengths) * longest, len(lengths) * longest * longest


# An attribute that replace() keeps, but that is no field: it is not compared, printed, stored or in astuple().
if TYPE_CHECKING:
    _T = TypeVar("_T")
    _Hidden = Annotated[_T, None]
else:
    _Hidden = InitVar


@dataclass(frozen=True)
class Example:
    """One row of a batch, without its padding."""

    frames: int
    tokens: int = 0
    id: str | None = None
    #: How many utterances the row holds: more than one where cuts were concatenated.
    segments: int = 1
    _: KW_ONLY
    #: What the row takes up, where ``frames`` and ``tokens`` do not tell.
    extents: _Hidden[tuple[Extent, ...]] = ()

    def __post_init__(self, extents: tuple[Extent, ...]) -> None:  # type: ignore[override]
        object.__setattr__(self, "extents", extents)
        _make_ints(self, "frames", "tokens", "segments")
        if self.id is not None and type(self.id) is not str:
            object.__setattr__(self, "id", str(self.id.item() if hasattr(self.id, "item") else self.id))

    @property
    def sizes(self) -> tuple[int, int]:
        """The two lengths that its memory follows."""
        return self.frames, max(extent.positions for extent in self.extents) if self.extents else self.tokens

    @property
    def sources(self) -> set[Hashable]:
        """Which of the batch's inputs it has a part in. A model may fail on a micro-batch that lacks one altogether."""
        return {extent.source for extent in self.extents if extent.inputs}


@dataclass(frozen=True, order=True)
class Signature:
    """A batch's padded sizes. ``frames`` is in the batch's own time unit, which ``unit`` names."""

    batch_size: int
    frames: int
    tokens: int = 0
    unit: str = field(default="frames", compare=False, repr=False, kw_only=True)
    _: KW_ONLY
    #: ``terms`` for each row, where they do not follow from the longest sizes, as in a batch without padding.
    row_terms: _Hidden[tuple[float, ...] | None] = None

    def __post_init__(self, row_terms: tuple[float, ...] | None) -> None:  # type: ignore[override]
        object.__setattr__(self, "row_terms", row_terms)
        _make_ints(self, "batch_size", "frames", "tokens")

    @classmethod
    def holding(cls, examples: Sequence[Example], unit: str = "frames") -> "Signature":
        """The signature of a batch of ``examples``, padded to the longest."""
        padded = cls(len(examples), max(e.frames for e in examples), max(e.tokens for e in examples), unit=unit)
        return padded.with_extents(x for e in examples for x in e.extents) if examples[0].extents else padded

    def with_extents(self, extents: Iterable[Extent]) -> "Signature":
        """With the terms of these rows, which equal ``batch_terms`` for padded rows of one input each."""
        by_source = defaultdict(list)
        for extent in extents:
            by_source[extent.source].append(extent)
        return self.with_terms([sum(column) for column in zip(*map(_terms, by_source.values()), strict=True)])

    def with_terms(self, terms: Sequence[float]) -> "Signature":
        return replace(self, row_terms=tuple(term / self.batch_size for term in terms))

    @property
    def terms(self) -> tuple[float, ...]:
        """The sizes in which memory is linear."""
        if self.row_terms is None:
            return batch_terms(self.batch_size, self.frames, self.tokens)
        return tuple(self.batch_size * term for term in self.row_terms)

    def cost(self, slopes: Sequence[float]) -> float:
        """The bytes that grow with the batch, from the slopes of its ``terms``."""
        if self.row_terms is None:
            return self.batch_size * float(example_cost(slopes, self.frames, self.tokens))
        return self.batch_size * float(sum(map(mul, slopes, self.row_terms)))

    def covers(self, other: "Signature") -> bool:
        """Whether this is at least as large as ``other`` on every axis."""
        if self.row_terms or other.row_terms:
            return all(map(ge, self.terms, other.terms))
        return self.batch_size >= other.batch_size and self.frames >= other.frames and self.tokens >= other.tokens

    def __str__(self) -> str:
        text = f"{self.batch_size} x {self.frames} {self.unit}"
        return f"{text} x {self.tokens} {'labels' if self.unit == 'tokens' else 'tokens'}" if self.tokens else text


def _make_ints(record: object, *names: str) -> None:
    """A layout may give NumPy numbers or tensors, which overflow, hash by identity and cannot be written as JSON."""
    for name in names:
        size = getattr(record, name)
        if type(size) is not int:
            size = size.item() if hasattr(size, "item") else size
            object.__setattr__(record, name, int(size) if isinstance(size, float) and size.is_integer() else size)
