"""The user's limits on a batch: Lhotse's arguments, and any ``SamplingConstraint``."""

import copy
import math
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from lhotse import MonoCut, SupervisionSegment
from lhotse.dataset.sampling.base import SamplingConstraint, TimeConstraint
from lhotse.dataset.sampling.dynamic_bucketing import FixedBucketBatchSizeConstraint
from lhotse.utils import Seconds

from memguard.errors import MemGuardError
from memguard.planning.plan import UNLIMITED, Ceiling
from memguard.sampling.measuring import FRAMES_PER_SECOND, first_of, frames_in, name_of
from memguard.units import optional_whole_number, positive_number

#: A duration that no count of tokens equals.
_ODD_SECONDS = 1.2345
#: The fields that an export repeats or has to undo.
_EXPORTED_FIELDS = ("token_equivalent_duration", "measure_total_length", "max_ratio")


class ConstraintLimiter:
    """Lets a constraint measure its own examples and judge each batch, so that no class of them needs to be known."""

    def __init__(self, constraint: SamplingConstraint) -> None:
        if not isinstance(constraint, SamplingConstraint):
            raise TypeError(f"constraint={reprlib.repr(constraint)} is not accepted. Give a SamplingConstraint.")
        # Deep, since SamplingConstraint.copy() shares the counters of a constraint that wraps another.
        self._constraint = copy.deepcopy(constraint)
        self._name = type(constraint).__name__
        self._bins = constraint.max_seq_len_buckets if isinstance(constraint, FixedBucketBatchSizeConstraint) else None
        self.is_timed = self._measures_seconds()
        #: Otherwise it only counts examples, and so also takes those that its measure_length() would fail on.
        self.limits_lengths = type(constraint) is not TimeConstraint or constraint.max_duration is not None

    @property
    def ceiling(self) -> Ceiling:
        """What of the constraint can be said in a plan. The constraint itself may be tighter."""
        constraint, ceiling = self._constraint, Ceiling()
        if type(constraint) is TimeConstraint and not getattr(constraint, "concatenate_cuts", False):
            ceiling = ceiling_of(constraint.max_duration, constraint.max_cuts, constraint.quadratic_duration)
        elif self._bins is not None:
            ceiling = Ceiling(bucket_sizes=tuple(self._largest_sizes().values()))
        return replace(ceiling, has_constraint=True)

    @property
    def edges(self) -> tuple[int, ...] | None:
        """Those of its own buckets, if it has any."""
        return None if self._bins is None else tuple(self._largest_sizes())[:-1]

    @property
    def fields(self) -> dict[str, Any]:
        values = {name: getattr(self._constraint, name, None) for name in _EXPORTED_FIELDS}
        fields = {name: np.asarray(value).tolist() for name, value in values.items() if value is not None}
        if self._bins is not None:
            fields |= {"longest_frames": max(self._largest_sizes()), "dimensions": np.size(self._bins[0])}
        return {"name": self._name, **fields}

    def measure_length(self, example: Any) -> Any:
        try:
            length = self._constraint.measure_length(example)
        except Exception as error:
            raise self._refusal(example, f"its measure_length() raised {error!r}") from error
        is_pair = isinstance(length, tuple | list) and len(length) == 2
        if not all(isinstance(number, Real | None) for number in (length if is_pair else [length])):
            reason = f"its measure_length() gave {reprlib.repr(length)}, where one number or two are needed"
            raise self._refusal(example, reason)
        return length

    def group(self, item: Any) -> int:
        if self._bins is None:
            return 0
        example = first_of(item)
        bucket = self._constraint.select_bucket(self._bins, example_len=self.measure_length(example))
        if bucket is None or bucket >= len(self._bins):
            reason = f"its length, {self.measure_length(example)}, is in none of the buckets. Filter such examples out"
            raise self._refusal(example, reason)
        return int(bucket)

    def takes(self, items: Iterable[Any]) -> int:
        constraint, count = self._constraint, 0
        constraint.reset()
        for item in items:
            constraint.add(first_of(item))
            if constraint.exceeded():
                break
            count += 1
            if constraint.close_to_exceeding():
                break
        return max(count, 1)

    def _measures_seconds(self) -> bool:
        segment = SupervisionSegment("", "", 0, _ODD_SECONDS, text="", custom={"tokens": []})
        try:
            length = self._constraint.measure_length(MonoCut("", 0, _ODD_SECONDS, 0, supervisions=[segment]))
            return bool(np.ravel(length)[0] == _ODD_SECONDS)
        except Exception:  # It is for other examples than cuts.
            return False

    def _largest_sizes(self) -> dict[int, int]:
        """By the top of each bucket. In two dimensions several buckets have the same."""
        sizes: dict[int, int] = {}
        for bucket, size in zip(self._constraint.max_seq_len_buckets, self._constraint.batch_sizes, strict=True):
            edge = _edge(bucket, is_timed=self.is_timed)
            sizes[edge] = max(int(size), sizes.get(edge, 1))
        return sizes

    def _refusal(self, example: Any, reason: str) -> MemGuardError:
        return MemGuardError(f"{self._name} cannot batch the {type(example).__name__} {name_of(example)!r}: {reason}.")


def ceiling_of(max_duration: Seconds | None, max_cuts: int | None, quadratic_duration: Seconds | None) -> Ceiling:
    def frames(name: str, seconds: Seconds | None) -> int:
        if seconds is None or seconds == math.inf:
            return UNLIMITED
        return min(max(math.floor(round(positive_number(name, seconds) * FRAMES_PER_SECOND, 6)), 1), UNLIMITED - 1)

    size = optional_whole_number("max_cuts", max_cuts, least=1) or UNLIMITED
    return Ceiling(frames("max_duration", max_duration), frames("quadratic_duration", quadratic_duration), size)


def edges_of(duration_bins: Sequence[Any], *, is_timed: bool) -> tuple[int, ...]:
    if isinstance(duration_bins, str) or not isinstance(duration_bins, Iterable):
        raise TypeError(f"duration_bins={duration_bins!r} is not accepted. Give a list of seconds, shortest first.")
    edges = [_edge(top, is_timed=is_timed) for top in duration_bins]
    if edges != sorted(edges):
        raise ValueError(f"duration_bins={list(duration_bins)!r} is not accepted. Give them shortest first.")
    return tuple(sorted(set(edges)))


def _edge(top: Any, *, is_timed: bool) -> int:
    """``top`` is a length, or a (length, tokens) pair."""
    length = positive_number("duration_bins", top[0] if isinstance(top, tuple | list | np.ndarray) else top)
    return frames_in(length) if is_timed else math.floor(length)
