"""The plan: the limits from which a sampler computes each batch's size.

It holds integers only, so that every rank and every resumed run packs the same batches from it.
"""

import reprlib
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, PlainValidator, model_validator

from memguard.errors import FileFormatError
from memguard.records import read_record, stored

UNLIMITED = 2**53
#: Costs count in this fraction of a byte, since a squared audio sample costs far less than one.
COST_SCALE = 2**32
#: Batch sizes are rounded down by at most 6% (32, 34, ... 64, 68, ...), so that fewer shapes occur.
_SIZE_BITS = 5


def _whole(least: int) -> PlainValidator:
    """People edit plans, so nothing is rounded or converted."""

    def validate(value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, int | float) or value < least or value % 1 != 0:
            raise ValueError(f"{reprlib.repr(value)} is not a whole number, {least} or more")
        return int(value)

    return PlainValidator(validate)


Whole = Annotated[int, _whole(0)]
Positive = Annotated[int, _whole(1)]


@dataclass(frozen=True)
class Ceiling:
    """The user's own limits, which no plan grows past."""

    #: Batch size times the longest example's frames.
    frames: Positive = UNLIMITED
    #: An example of T frames counts as ``T + T² / quadratic_frames``.
    quadratic_frames: Positive = UNLIMITED
    size: Positive = UNLIMITED
    #: A batch size for each bucket, where the user had fixed them.
    bucket_sizes: tuple[Whole, ...] = ()
    #: The sampler also asks a constraint of the user's about each batch.
    has_constraint: bool = False

    @property
    def sets_batches(self) -> bool:
        """Whether the user chose the batches, so that the plan starts from them instead of growing."""
        return self.frames < UNLIMITED or bool(self.bucket_sizes) or self.has_constraint

    @property
    def limits_batches(self) -> bool:
        return self.sets_batches or self.size < UNLIMITED

    def within(self, other: "Ceiling") -> "Ceiling":
        """The tighter of each limit."""
        return Ceiling(
            min(self.frames, other.frames),
            min(self.quadratic_frames, other.quadratic_frames),
            min(self.size, other.size),
            self.bucket_sizes,
            other.has_constraint,
        )

    def batch_size(self, bucket: int, frames: int) -> int:
        size = min(self.size, self.bucket_sizes[bucket]) if self.bucket_sizes else self.size
        if self.quadratic_frames == UNLIMITED:
            return min(size, self.frames // frames)
        return min(size, self.frames * self.quadratic_frames // (frames * (self.quadratic_frames + frames)))


@dataclass(frozen=True)
class Plan:
    """Gives the batch size for any padded shape: the least that memory, growth, kernels and the user allow."""

    #: The most frames in each bucket but the last. A batch belongs to the bucket of its longest example.
    edges: tuple[Whole, ...]
    #: What a batch may cost, in each bucket.
    limit_bytes: tuple[Whole, ...]
    #: Caps on growth past what was measured: on batch size times frames in each bucket, and on batch size in all.
    reach_frames: tuple[Whole, ...]
    reach_size: Whole = UNLIMITED
    #: What an example adds to a batch, for each of ``1, T, U, T², TU, U²``, times ``COST_SCALE``.
    costs: Annotated[tuple[Whole, ...], Field(min_length=6, max_length=6)] = (0,) * 6
    #: An example that costs more can never fit.
    unfit_bytes: Whole = UNLIMITED
    #: The most frames and tokens that were measured.
    measured: Annotated[tuple[Whole, ...], Field(min_length=2, max_length=2)] = (0, 0)
    ceiling: Ceiling = field(default_factory=Ceiling)
    #: A like cap on batch size times tokens in each bucket.
    reach_tokens: tuple[Whole, ...] = ()
    #: Caps on batch size times each of ``1, T, U, T², TU, U²``, which keep tensors under a kernel's index limit.
    index_caps: tuple[Whole, ...] = ()
    #: An unfit example is not set aside, but gets one companion. Should it be too large as loaded, its rank then still
    #: has a step to run beside the others.
    pairs_unfit: bool = False

    @classmethod
    def opening(cls, edges: tuple[int, ...], ceiling: Ceiling) -> "Plan":
        """The plan before anything is measured."""
        count = len(edges) + 1
        return cls(edges, (UNLIMITED,) * count, (UNLIMITED,) * count, ceiling=ceiling)

    def cost(self, frames: int, tokens: int) -> int:
        one, t, u, tt, tu, uu = self.costs
        return max(one + frames * (t + tt * frames + tu * tokens) + tokens * (u + uu * tokens), 1)

    def batch_size(self, frames: int, tokens: int) -> int:
        """The most examples in a batch that is padded to ``frames`` and ``tokens``. At least one."""
        frames = max(frames, 1)
        bucket = bisect_left(self.edges, frames)
        size = min(
            self.limit_bytes[bucket] * COST_SCALE // self.cost(frames, tokens),
            self.reach_frames[bucket] // frames,
            self.reach_size,
            self.reach_tokens[bucket] // tokens if tokens and self.reach_tokens else UNLIMITED,
            self.indexable_size(frames, tokens),
        )
        if size >= (allowed := self.ceiling.batch_size(bucket, frames)):
            return max(allowed, 1)
        spare_bits = max(size.bit_length() - _SIZE_BITS, 0)
        return max(size >> spare_bits << spare_bits, 1)

    def indexable_size(self, frames: int, tokens: int) -> int:
        if not self.index_caps:
            return UNLIMITED
        terms = 1, frames, tokens, frames * frames, frames * tokens, tokens * tokens
        return min([cap // term for cap, term in zip(self.index_caps, terms, strict=True) if term])

    def allowed_size(self, frames: int) -> int:
        """``batch_size`` if memory were no concern."""
        return max(self.ceiling.batch_size(bisect_left(self.edges, frames), max(frames, 1)), 1)

    @property
    def knows_unfit(self) -> bool:
        return self.unfit_bytes < UNLIMITED

    def is_unfit(self, frames: int, tokens: int) -> bool:
        most_frames, most_tokens = self.measured
        if frames <= most_frames and tokens <= most_tokens:
            return False
        # Far past the measured lengths, noise in a squared term would dominate, so those are extrapolated linearly.
        _, _, _, tt, _, uu = self.costs
        excess = tt * frames * max(frames - most_frames, 0) + uu * tokens * max(tokens - most_tokens, 0)
        return self.cost(frames, tokens) - excess > self.unfit_bytes * COST_SCALE

    def to_dict(self) -> dict[str, Any]:
        """As run logs, plan files and checkpoints store it. The keys that a plan may lack are left out if unset."""
        data = stored(self)
        for key in ("reach_tokens", "index_caps", "pairs_unfit"):
            if not data[key]:
                del data[key]
        if not self.ceiling.has_constraint:
            del data["ceiling"]["has_constraint"]
        return data

    @classmethod
    def from_dict(cls, data: Any) -> "Plan":
        """Raises ``FileFormatError``, naming the key that is wrong. A default would lift a limit, so none is used."""
        plan = read_record(cls, data, "plan")
        whole = plan.to_dict()
        missing = [key for key in whole if key not in data]
        if missing := missing or [f"ceiling.{key}" for key in whole["ceiling"] if key not in data["ceiling"]]:
            raise FileFormatError(f"plan.{missing[0]} is missing")
        return plan

    @model_validator(mode="after")
    def _check_buckets(self) -> "Plan":
        count = len(self.edges) + 1
        lengths = {
            "limit_bytes": len(self.limit_bytes),
            "reach_frames": len(self.reach_frames),
            "reach_tokens": len(self.reach_tokens) or count,
            "ceiling.bucket_sizes": len(self.ceiling.bucket_sizes) or count,
        }
        for key, length in lengths.items():
            if length != count:
                raise ValueError(f"{count - 1} edges need {count} limits, and {key} has {length}")
        if len(self.index_caps) not in (0, 6):
            raise ValueError(f"index_caps needs 6 caps, and has {len(self.index_caps)}")
        if list(self.edges) != sorted(self.edges):
            raise ValueError("the edges do not ascend")
        return self
