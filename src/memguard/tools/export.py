"""The plan that a run ended on, from its log: for ``plan=``, and as fixed batch sizes for NeMo and Lhotse."""

import math
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from memguard.errors import FileFormatError
from memguard.formats.plan import BINS, SIZES, FixedSize, exported_document
from memguard.planning.plan import COST_SCALE, Plan
from memguard.tools.history import RankLog, Steps, read_runs

_LONG_TAIL = 1.5
_UNIT_KEYS = "token_equivalent_duration", "measure_total_length"
#: JSON has no infinity.
_NO_RATIO = 1_000_000
#: NeMo leaves out an example that is in no bucket, so there are buckets for examples this much larger than any seen.
_HEADROOM = 1.5


def learned_plan(path: Path, number: int | None, warn: Callable[[str], None]) -> dict[str, Any]:
    """The plan file's contents for run ``number``, or for the last run that trained with a memguard sampler."""
    runs = read_runs(path, number, warn)
    if not any(run.ranks[0].events["sampler"] for run in runs):
        raise FileFormatError(f"{path} has no plan, because the run used no memguard sampler.")
    # Ranks that share their data share their plan.
    if not (trained := [run for run in runs if len(_sampled_steps(run.ranks[0]))]):
        raise FileFormatError(f"{path} has no plan yet, because no run has trained a step.")
    run = trained.pop()
    if others := [str(other.number) for other in trained if other.overlaps(run)]:
        warn(
            f"this is the plan of run {run.number}. Run {', '.join(others)} used the folder at the same time: "
            "choose with --run, by the numbers in `memguard report`."
        )
    return _FixedSizes(run.ranks[0]).document()


def _sampled_steps(log: RankLog) -> Steps:
    """The steps of the last sampler that trained any."""
    steps = log.steps
    # An example that did not fit alone must get no bucket, since without the guard nothing would rescue it.
    is_unfit = (steps.drawn_batch_size == 1) & steps.is_rescued
    steps = steps[(steps.drawn_tokens >= 0) & (steps.drawn_frames > 0) & ~is_unfit]
    return steps[steps.sampler == steps.sampler.max(initial=0)]


class _FixedSizes:
    """A run's last plan as a batch size for each bucket. Each size holds the largest batch of its bucket."""

    def __init__(self, log: RankLog) -> None:
        self._start, self._steps = log.start, _sampled_steps(log)
        sampler = log.events["sampler"][int(self._steps.sampler[0])]
        if sampler.samplers > 1:
            raise FileFormatError(
                f"{log.path} is of a run that drew from {sampler.samplers} samplers, and holds only the first one's "
                "plan. Export each from a run of its own."
            )
        self._plan, self._buckets, self._constraint = Plan.from_dict(sampler.plan), sampler.buckets, sampler.constraint

    def document(self) -> dict[str, Any]:
        sizes = self._by_length()
        nemo = self._for_nemo(sizes) if self._buckets.frames_per_second or self._constraint else None
        return exported_document(self._plan, self._buckets, sizes, self._start.run_id, nemo)

    def _by_length(self) -> list[FixedSize]:
        buckets, constraint = self._buckets, self._constraint
        sampled, usual_top = buckets.largest[-1][0], buckets.usual[-1][0]
        longest = max(sampled if self._may_fit(sampled, 0) else usual_top, int(self._steps.drawn_frames.max()))
        tops = [*buckets.edges, max(longest, constraint.get("longest_frames", 0))]
        # A corrupt transcript that was sampled, but never trained, must not set the size for its whole bucket.
        tokens = [
            min(most, 2 * usual + 8) for (_, most), (_, usual) in zip(buckets.largest, buckets.usual, strict=True)
        ]
        for frames, trained in self._steps[["drawn_frames", "drawn_tokens"]].tolist() if self._start.run_id else ():
            bucket = buckets.index(int(frames))
            tokens[bucket] = max(tokens[bucket], int(trained))
        if tops[-1] > _LONG_TAIL * usual_top:  # A few long examples must not set the size for all in the last bucket.
            tops.insert(-1, usual_top)
            tokens.append(max(buckets.largest[-1][1], tokens[-1]))
        sizes = list(map(self._size, tops, tokens))
        if constraint and "longest_frames" not in constraint:
            sizes += self._with_headroom(sizes[-1], frames=_HEADROOM)
        return sizes

    def _for_nemo(self, sizes: list[FixedSize]) -> dict[str, Any]:
        """The keys of a ``train_ds`` that give it these sizes, in the units in which it measured this run's data."""
        constraint, per_second = self._constraint, self._buckets.frames_per_second
        settings: dict[str, Any] = {"use_bucketing": True, "batch_duration": None}
        if not per_second:
            settings |= {"use_multimodal_sampling": True, "measure_total_length": True}
            settings |= {key: constraint[key] for key in _UNIT_KEYS if key in constraint}
        if "max_ratio" in constraint:  # It has an entry for each of the earlier buckets.
            settings["max_tps" if per_second else "max_tpt"] = _NO_RATIO
        bins: list[Any] = [size.length(per_second) for size in sizes]
        if self._buckets.counts_token_ids and (per_second or constraint.get("dimensions") == 2):
            sizes = [cell for size in sizes for cell in self._by_tokens(size)]
            bins = [[size.length(per_second), size.tokens] for size in sizes]
            # In strict mode, an example with more tokens than its duration's buckets hold is left out.
            settings |= {"pretokenize": True, "bucketing_2d_strict_mode": False}
        return settings | {"num_buckets": len(bins), BINS: bins, SIZES: [size.batch_size for size in sizes]}

    def _by_tokens(self, largest: FixedSize) -> list[FixedSize]:
        frames, bucket = largest.frames, self._buckets.index(largest.frames)
        usual, most = self._buckets.usual[bucket][1], max(largest.tokens, 1)
        tops = sorted({max(min(tokens, most), 1) for tokens in (usual, round(math.sqrt(usual * most)), most)})
        cells = [self._size(frames, tokens) for tokens in tops]
        cells[-1] = FixedSize(frames, most, min(largest.batch_size, cells[-1].batch_size))
        if (sampled := self._buckets.largest[bucket][1]) > most and self._may_fit(frames, sampled):
            cells.append(self._size(frames, sampled))
        cells += self._with_headroom(cells[-1])
        return [cell for cell, following in pairwise(cells) if cell.batch_size > following.batch_size] + cells[-1:]

    def _size(self, frames: int, tokens: int) -> FixedSize:
        return FixedSize(frames, tokens, self._buckets.within_constraint(self._plan.batch_size(frames, tokens), frames))

    def _with_headroom(self, known: FixedSize, frames: float = 1.0) -> list[FixedSize]:
        """No term of a batch's memory grows faster than the square of its lengths, whatever the plan predicts."""
        shape = math.ceil(known.frames * frames), math.ceil(known.tokens * _HEADROOM)
        size = min(int(known.batch_size / _HEADROOM**2), self._plan.batch_size(*shape))
        return [FixedSize(*shape, size)] if size else []

    def _may_fit(self, frames: int, tokens: int) -> bool:
        """Alone, and with no offloading."""
        plan = self._plan
        return (
            not plan.is_unfit(frames, tokens) and plan.cost(frames, tokens) <= self._start.capacity_bytes * COST_SCALE
        )
