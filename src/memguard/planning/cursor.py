"""A sampler's position in an epoch, and what it knows of the batch that led there, as plain data."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, StrictInt

from memguard.batches.signature import Example, Signature
from memguard.planning.plan import Plan
from memguard.records import read_record, stored


class Bookmark(NamedTuple):
    """What lets a source go on from ``position`` without reading up to there."""

    position: int
    state: str


class Turn(NamedTuple):
    """Where samplers are combined: which of them draw next, after ``number`` steps of them all."""

    number: int
    state: str


@dataclass(frozen=True)
class Cursor:
    """The pool of examples as it was last packed, the plan that packed it, and how many of its steps were taken.

    Examples are stored as positions in the stream, so the cursor is valid under any later plan or number of ranks.
    """

    epoch: int
    seed: StrictInt
    world_size: int
    plan: Plan
    #: How many times the pool was packed, and how many steps were drawn, before this packing.
    num_packings: Annotated[int, Field(validation_alias="cuts")]
    first_step: int
    #: How many examples the stream had given. Bit i of ``waiting`` is set if example ``read - 1 - i`` is in the pool.
    read: int
    waiting: str
    #: Of the pool's examples. It shows whether the stream is still the same.
    checksum: int
    #: ``waiting``, less the steps taken. It stays valid if another release or NumPy packs the pool differently.
    left: str
    taken: int = 0
    #: No step of the epoch is left.
    done: bool = False
    #: Checksums of the stream's 1st, 2nd, 4th, 8th, ... example.
    landmarks: tuple[int, ...] = ()
    #: Before the oldest example in the pool.
    bookmark: Bookmark | None = None
    #: How many of the steps before this packing came of dividing batches.
    added_steps: int = 0
    turn: Turn | None = field(default=None, compare=False)

    @property
    def step(self) -> int:
        """The number of the next step."""
        return self.first_step + self.taken

    @property
    def fingerprint(self) -> int:
        """The same on all ranks that have taken the same examples of the same data."""
        return zlib.crc32(repr((self.checksum, self.seed, self.epoch, self.taken, self.left)).encode())

    @property
    def consumed(self) -> int:
        """How many examples have left the pool in this epoch."""
        return self.read - int(self.left or "0", 16).bit_count()

    def positions(self, packed: str) -> NDArray[np.int64]:
        """The positions in ``waiting`` or ``left``, in ascending order."""
        return self.read - 1 - np.flatnonzero(_unpack(packed))[::-1]

    def after_step(self, positions: NDArray[np.int64], *, done: bool) -> "Cursor":
        bits = _unpack(self.left)
        bits[self.read - 1 - positions] = 0
        return replace(self, taken=self.taken + 1, left=_pack(bits), done=done)

    def to_dict(self) -> dict[str, Any]:
        return {"cuts" if key == "num_packings" else key: value for key, value in stored(self).items()}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Cursor":
        return read_record(cls, data, "cursor")


@dataclass(frozen=True)
class BatchInfo:
    """One rank's batch of one step, in the sampler's units."""

    ids: Sequence[str]
    frames: Sequence[int]
    tokens: Sequence[int]
    shape: Signature
    bucket: int | None
    #: The position just after this step.
    cursor: Cursor
    #: It pads the epoch's last step with an example that an earlier rank has.
    is_repeat: bool = False
    #: The end may be within a few steps.
    is_ending: bool = False
    #: The DataLoader worker whose copy of the sampler drew it.
    worker: int = 0
    #: Where samplers are combined: which of them drew this, and in a record of the whole batch, what each drew.
    sampler: int = 0
    parts: tuple["BatchInfo", ...] = ()

    @property
    def draws(self) -> tuple["BatchInfo", ...]:
        return self.parts or (self,)

    @property
    def examples(self) -> tuple[Example, ...]:
        return tuple(map(Example, self.frames, self.tokens, self.ids))


def pack_positions(positions: NDArray[np.int64], read: int) -> str:
    bits = np.zeros(read - positions.min(initial=read), dtype=np.uint8)
    bits[read - 1 - positions] = 1
    return _pack(bits)


def _pack(bits: NDArray[np.uint8]) -> str:
    return np.packbits(bits).tobytes().hex()


def _unpack(packed: str) -> NDArray[np.uint8]:
    return np.unpackbits(np.frombuffer(bytes.fromhex(packed), dtype=np.uint8))
