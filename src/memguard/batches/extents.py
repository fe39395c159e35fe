"""What rows take up in a batch that is not simply padded to its longest input and its longest target."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple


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


def terms_of(extents: Iterable[Extent]) -> tuple[float, ...]:
    """The counterparts of ``batch_terms``, which they equal for padded rows of one input each."""
    by_source = defaultdict(list)
    for extent in extents:
        by_source[extent.source].append(extent)
    return tuple(map(sum, zip(*map(_terms, by_source.values()), strict=True)))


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
