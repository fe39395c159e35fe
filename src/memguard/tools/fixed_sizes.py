"""A plan as fixed batch sizes by bucket, for NeMo and Lhotse. Each size holds the largest batch of its bucket."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from memguard.formats.plan import BINS, SIZES, FixedSize
from memguard.planning.buckets import Buckets
from memguard.planning.plan import COST_SCALE, Plan

_LONG_TAIL = 1.5
_UNIT_KEYS = "token_equivalent_duration", "measure_total_length"
#: JSON has no infinity.
_NO_RATIO = 1_000_000
#: NeMo leaves out an example that is in no bucket, so there are buckets for examples this much larger than any seen.
_HEADROOM = 1.5


@dataclass(frozen=True)
class Lengths:
    """What a run knows of its data."""

    buckets: Buckets
    #: Of the batches that were trained: the most frames, and by bucket the most tokens.
    longest_frames: int
    most_tokens: dict[int, int]
    #: The fields of the user's constraint. Empty if there was none.
    constraint: dict[str, Any]
    capacity_bytes: int

    def may_fit(self, plan: Plan, frames: int, tokens: int) -> bool:
        """Alone, and with no offloading."""
        return not plan.is_unfit(frames, tokens) and plan.cost(frames, tokens) <= self.capacity_bytes * COST_SCALE


def sizes_by_length(plan: Plan, lengths: Lengths) -> list[FixedSize]:
    buckets = lengths.buckets
    sampled, usual_top = buckets.largest[-1][0], buckets.usual[-1][0]
    longest = max(sampled if lengths.may_fit(plan, sampled, 0) else usual_top, lengths.longest_frames)
    tops = [*buckets.edges, max(longest, lengths.constraint.get("longest_frames", 0))]
    # A corrupt transcript that was sampled, but never trained, must not set the size for its whole bucket.
    tokens = [
        max(min(most, 2 * usual + 8), lengths.most_tokens.get(bucket, 0))
        for bucket, ((_, most), (_, usual)) in enumerate(zip(buckets.largest, buckets.usual, strict=True))
    ]
    if tops[-1] > _LONG_TAIL * usual_top:  # A few long examples must not set the size for all in the last bucket.
        tops.insert(-1, usual_top)
        tokens.append(max(buckets.largest[-1][1], tokens[-1]))
    sizes = [_fixed_size(plan, buckets, *shape) for shape in zip(tops, tokens, strict=True)]
    if lengths.constraint and "longest_frames" not in lengths.constraint:
        sizes += _with_headroom(plan, sizes[-1], frames=_HEADROOM)
    return sizes


def nemo_settings(plan: Plan, lengths: Lengths, sizes: list[FixedSize]) -> dict[str, Any]:
    """The keys of a NeMo ``train_ds`` that give it these sizes, in the units in which it measured this run's data."""
    constraint, per_second = lengths.constraint, lengths.buckets.frames_per_second
    settings: dict[str, Any] = {"use_bucketing": True, "batch_duration": None}
    if not per_second:
        settings |= {"use_multimodal_sampling": True, "measure_total_length": True}
        settings |= {key: constraint[key] for key in _UNIT_KEYS if key in constraint}
    if "max_ratio" in constraint:  # It has an entry for each of the earlier buckets.
        settings["max_tps" if per_second else "max_tpt"] = _NO_RATIO
    bins: list[Any] = [size.length(per_second) for size in sizes]
    if lengths.buckets.counts_token_ids and (per_second or constraint.get("dimensions") == 2):
        sizes = [cell for size in sizes for cell in _by_tokens(plan, lengths, size)]
        bins = [[size.length(per_second), size.tokens] for size in sizes]
        # In strict mode, an example with more tokens than its duration's buckets hold is left out.
        settings |= {"pretokenize": True, "bucketing_2d_strict_mode": False}
    return settings | {"num_buckets": len(bins), BINS: bins, SIZES: [size.batch_size for size in sizes]}


def _by_tokens(plan: Plan, lengths: Lengths, largest: FixedSize) -> list[FixedSize]:
    buckets, bucket = lengths.buckets, lengths.buckets.index(largest.frames)
    usual, most = buckets.usual[bucket][1], max(largest.tokens, 1)
    tops = sorted({max(min(tokens, most), 1) for tokens in (usual, round(math.sqrt(usual * most)), most)})
    cells = [_fixed_size(plan, buckets, largest.frames, tokens) for tokens in tops]
    cells[-1] = FixedSize(largest.frames, most, min(largest.batch_size, cells[-1].batch_size))
    if (sampled := buckets.largest[bucket][1]) > most and lengths.may_fit(plan, largest.frames, sampled):
        cells.append(_fixed_size(plan, buckets, largest.frames, sampled))
    cells += _with_headroom(plan, cells[-1])
    return [cell for cell, following in pairwise(cells) if cell.batch_size > following.batch_size] + cells[-1:]


def _fixed_size(plan: Plan, buckets: Buckets, frames: int, tokens: int) -> FixedSize:
    return FixedSize(frames, tokens, buckets.within_constraint(plan.batch_size(frames, tokens), frames))


def _with_headroom(plan: Plan, known: FixedSize, frames: float = 1.0) -> Iterator[FixedSize]:
    """No term of a batch's memory grows faster than the square of its lengths, whatever the plan predicts."""
    shape = math.ceil(known.frames * frames), math.ceil(known.tokens * _HEADROOM)
    if size := min(int(known.batch_size / _HEADROOM**2), plan.batch_size(*shape)):
        yield FixedSize(*shape, size)
