"""The plan: the limits from which a sampler computes each batch's size.

It holds integers only, so that every rank and every resumed run packs the same batches from it.
"""

import reprlib
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any

from memguard.errors import FileFormatError

UNLIMITED = 2**53
#: Costs count in this fraction of a byte, since a squared audio sample costs far less than one.
COST_SCALE = 2**32
#: Batch sizes are rounded down by at most 6% (32, 34, ... 64, 68, ...), so that fewer shapes occur.
_SIZE_BITS = 5


@dataclass(frozen=True)
class Ceiling:
    """The user's own limits, which no plan grows past."""

    #: Batch size times the longest example's frames.
    frames: int = UNLIMITED
    #: An example of T frames counts as ``T + T² / quadratic_frames``.
    quadratic_frames: int = UNLIMITED
    size: int = UNLIMITED
    #: A batch size for each bucket, where the user had fixed them.
    bucket_sizes: tuple[int, ...] = ()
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
    #: The most frames in each bucket but the last. A batch belongs to the bucket of its longest example.
    edges: tuple[int, ...]
    #: What a batch may cost, in each bucket.
    limit_bytes: tuple[int, ...]
    #: Caps on growth past what was measured: on batch size times frames in each bucket, and on batch size in all.
    reach_frames: tuple[int, ...]
    reach_size: int = UNLIMITED
    #: What an example adds to a batch, for each of ``1, T, U, T², TU, U²``, times ``COST_SCALE``.
    costs: tuple[int, ...] = (0,) * 6
    #: An example that costs more can never fit.
    unfit_bytes: int = UNLIMITED
    #: The most frames and tokens that were measured.
    measured: tuple[int, ...] = (0, 0)
    ceiling: Ceiling = field(default_factory=Ceiling)
    #: Until the memory model has earned trust: a cap on batch size times tokens in each bucket.
    reach_tokens: tuple[int, ...] = ()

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
        )
        if size >= (allowed := self.ceiling.batch_size(bucket, frames)):
            return max(allowed, 1)
        spare_bits = max(size.bit_length() - _SIZE_BITS, 0)
        return max(size >> spare_bits << spare_bits, 1)

    def allowed_size(self, frames: int) -> int:
        """``batch_size`` if memory were no concern."""
        return max(self.ceiling.batch_size(bisect_left(self.edges, frames), max(frames, 1)), 1)

    @property
    def sets_aside(self) -> bool:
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
        """As run logs, plan files and checkpoints store it. These keys never change."""
        return {
            "edges": list(self.edges),
            "limit_bytes": list(self.limit_bytes),
            "reach_frames": list(self.reach_frames),
            "reach_size": self.reach_size,
            **({"reach_tokens": list(self.reach_tokens)} if self.reach_tokens else {}),
            "costs": list(self.costs),
            "unfit_bytes": self.unfit_bytes,
            "measured": list(self.measured),
            "ceiling": {
                "frames": self.ceiling.frames,
                "quadratic_frames": self.ceiling.quadratic_frames,
                "size": self.ceiling.size,
                "bucket_sizes": list(self.ceiling.bucket_sizes),
                **({"has_constraint": True} if self.ceiling.has_constraint else {}),
            },
        }

    @classmethod
    def from_dict(cls, data: Any) -> "Plan":
        """Raises ``FileFormatError``, naming the key that is wrong."""
        plan = cls(
            edges=_integers(data, "edges"),
            limit_bytes=_integers(data, "limit_bytes"),
            reach_frames=_integers(data, "reach_frames"),
            reach_size=_integer(data, "reach_size"),
            reach_tokens=_integers(data, "reach_tokens") if "reach_tokens" in data else (),
            costs=_integers(data, "costs", count=6),
            unfit_bytes=_integer(data, "unfit_bytes"),
            measured=_integers(data, "measured", count=2),
            ceiling=Ceiling(
                frames=_integer(data, "ceiling.frames", least=1),
                quadratic_frames=_integer(data, "ceiling.quadratic_frames", least=1),
                size=_integer(data, "ceiling.size", least=1),
                bucket_sizes=_integers(data, "ceiling.bucket_sizes"),
                has_constraint=bool(data["ceiling"].get("has_constraint")),
            ),
        )
        count = len(plan.edges) + 1
        lengths = {
            "limit_bytes": len(plan.limit_bytes),
            "reach_frames": len(plan.reach_frames),
            "reach_tokens": len(plan.reach_tokens) or count,
            "ceiling.bucket_sizes": len(plan.ceiling.bucket_sizes) or count,
        }
        for key, length in lengths.items():
            if length != count:
                raise FileFormatError(f"{count - 1} edges need {count} limits, and plan.{key} has {length}")
        if list(plan.edges) != sorted(plan.edges):
            raise FileFormatError("plan.edges do not ascend")
        return plan


def _integer(data: Any, key: str, least: int = 0) -> int:
    return _whole(_look_up(data, key), key, least)


def _integers(data: Any, key: str, count: int | None = None) -> tuple[int, ...]:
    values = _look_up(data, key)
    if not isinstance(values, list | tuple) or count not in (None, len(values)):
        raise FileFormatError(f"plan.{key} must be a list of {f'{count} ' if count else ''}whole numbers")
    return tuple(_whole(value, key, 0) for value in values)


def _look_up(data: Any, key: str) -> Any:
    for part in key.split("."):
        if not isinstance(data, dict) or part not in data:
            raise FileFormatError(f"the plan lacks {key!r}")
        data = data[part]
    return data


def _whole(value: Any, key: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or value < least or value % 1 != 0:
        raise FileFormatError(f"in plan.{key}, {reprlib.repr(value)} is not a whole number, {least} or more")
    return int(value)
