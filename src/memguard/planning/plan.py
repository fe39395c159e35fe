"""The plan: all that the packer knows of memory.

It holds integers only, so that every rank and every resumed run cuts the same batches from it.
"""

import json
import os
from bisect import bisect_left
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from memguard.errors import FileFormatError
from memguard.units import MIB

FORMAT, VERSION = "memguard-plan", 1
UNLIMITED = 2**53
#: Costs count in this fraction of a byte, since a squared audio sample costs far less than one.
COST_SCALE = 2**32
#: Sizes that memory sets keep this many binary digits: 32, 34, ... 64, 68, ... Kernels are chosen anew for each shape.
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

    @property
    def sets_batches(self) -> bool:
        """Whether the user chose the batches, so that the plan starts from them instead of growing."""
        return self.frames < UNLIMITED or bool(self.bucket_sizes)

    def within(self, other: "Ceiling") -> "Ceiling":
        """The tighter of each limit."""
        quadratic_frames = min(self.quadratic_frames, other.quadratic_frames)
        return Ceiling(min(self.frames, other.frames), quadratic_frames, min(self.size, other.size), self.bucket_sizes)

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
    #: How far measurements vouch for each bucket, as batch size times frames, and for any as batch size.
    reach_frames: tuple[int, ...]
    reach_size: int = UNLIMITED
    #: What an example adds to a batch, for each of ``1, T, U, T², TU, U²``, times ``COST_SCALE``.
    costs: tuple[int, ...] = (0,) * 6
    #: An example that costs more can never fit.
    unfit_bytes: int = UNLIMITED
    #: The most frames and tokens that were measured.
    measured: tuple[int, ...] = (0, 0)
    ceiling: Ceiling = field(default_factory=Ceiling)

    @classmethod
    def opening(cls, edges: tuple[int, ...], ceiling: Ceiling) -> "Plan":
        """The plan before anything is measured."""
        count = len(edges) + 1
        return cls(edges, (UNLIMITED,) * count, (UNLIMITED,) * count, ceiling=ceiling)

    def cost(self, frames: int, tokens: int) -> int:
        one, t, u, tt, tu, uu = self.costs
        return max(one + frames * (t + tt * frames + tu * tokens) + tokens * (u + uu * tokens), 1)

    def batch_size(self, frames: int, tokens: int) -> int:
        """The most examples in a batch that is padded to ``frames`` and ``tokens``. One always goes."""
        frames = max(frames, 1)
        bucket = bisect_left(self.edges, frames)
        size = min(
            self.limit_bytes[bucket] * COST_SCALE // self.cost(frames, tokens),
            self.reach_frames[bucket] // frames,
            self.reach_size,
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
        # Far out, a trace of noise in a squared term would outweigh the rest, so those go on as straight lines.
        _, _, _, tt, _, uu = self.costs
        doubt = tt * frames * max(frames - most_frames, 0) + uu * tokens * max(tokens - most_tokens, 0)
        return self.cost(frames, tokens) - doubt > self.unfit_bytes * COST_SCALE

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = json.loads(json.dumps(asdict(self)))
        return data

    @classmethod
    def from_dict(cls, data: Any) -> "Plan":
        try:
            ceiling = Ceiling(**{key.name: _integers(data["ceiling"][key.name]) for key in fields(Ceiling)})
            values = {key.name: _integers(data[key.name]) for key in fields(cls) if key.name != "ceiling"}
            plan = cls(**values, ceiling=ceiling)
            count = len(plan.edges) + 1
            if {len(plan.limit_bytes), len(plan.reach_frames), len(ceiling.bucket_sizes) or count} != {count}:
                raise ValueError(f"{count - 1} edges need {count} limits")
            if list(plan.edges) != sorted(plan.edges):
                raise ValueError("the edges do not ascend")
            plan.batch_size(1, 1), plan.is_unfit(UNLIMITED, 1)
        except KeyError as error:
            raise FileFormatError(f"the plan lacks {error}") from None
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise FileFormatError(f"the plan is damaged: {error}") from None
        return plan


def _integers(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_integers(item) for item in value)
    if not isinstance(value, int | float) or not 0 <= value < float("inf") or value != int(value):
        raise ValueError(f"{value!r} is not a whole number, 0 or more")
    return int(value)


def plan_document(plan: Plan, frames_per_second: int | None) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "frames_per_second": frames_per_second, "plan": plan.to_dict()}


def read_plan(path: str | os.PathLike[str], frames_per_second: int | None) -> Plan:
    """Read what ``memguard export`` wrote, for a sampler that counts in the given unit."""
    path = Path(path).expanduser()
    document = _read_document(path)
    if document.get("version") != VERSION:
        raise FileFormatError(f"{path} has plan format {document.get('version')!r}, not {VERSION}. Upgrade memguard.")
    if document.get("frames_per_second") != frames_per_second:
        other = "MemoryBatchSampler" if frames_per_second else "MemoryBucketingSampler"
        raise FileFormatError(f"{path} was learned by a {other}, which measures length in another unit.")
    try:
        return Plan.from_dict(document.get("plan"))
    except FileFormatError as error:
        raise FileFormatError(f"{path}: {error}.") from None


def is_plan_file(path: Path) -> bool:
    """Of any version, and for either sampler."""
    try:
        _read_document(path)
    except FileFormatError:
        return False
    return True


def _read_document(path: Path) -> dict[str, Any]:
    if path.is_dir():
        raise FileFormatError(f"{path} is a folder. `memguard export {path}` writes its plan to a file.")
    if path.stat().st_size > 16 * MIB:
        raise FileFormatError(f"{path} is over 16 MiB, so it is not a plan.")
    try:
        document = json.loads(path.read_bytes())  # As bytes, so that a BOM or UTF-16 from an editor is understood.
    except ValueError as error:
        raise FileFormatError(f"{path} is not a plan from `memguard export`: it is not whole JSON ({error}).") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise FileFormatError(f"{path} is not a plan from `memguard export`.")
    return document
