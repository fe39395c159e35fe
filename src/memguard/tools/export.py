"""The plan that a run ended on, from its log, for ``plan=`` and for samplers that take fixed sizes."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from memguard.errors import FileFormatError
from memguard.formats.plan import exported_document
from memguard.formats.runlog import SamplerEvent
from memguard.planning.plan import Plan
from memguard.tools.fixed_sizes import Lengths, nemo_settings, sizes_by_length
from memguard.tools.history import RankLog, Steps, is_rescued, read_runs, select_runs


def learned_plan(path: Path, number: int | None, warn: Callable[[str], None]) -> dict[str, Any]:
    """The plan file's contents for run ``number``, or for the last run that trained with a memguard sampler."""
    runs = select_runs(read_runs(path, warn), number, path)
    if not any(run.ranks[0].sampler_starts for run in runs):
        raise FileFormatError(f"{path} has no plan, because the run used no memguard sampler.")
    # Ranks that share their data share their plan.
    if not (trained := [(run, found) for run in runs if (found := _last_sampler(run.ranks[0]))]):
        raise FileFormatError(f"{path} has no plan yet, because no run has trained a step.")
    run, (sampler, steps) = trained.pop()
    if others := [str(other.number) for other, _ in trained if other.overlaps(run)]:
        warn(
            f"this is the plan of run {run.number}. Run {', '.join(others)} used the folder at the same time: "
            "choose with --run, by the numbers in `memguard report`."
        )
    if sampler.samplers > 1:
        raise FileFormatError(
            f"{path} is of a run that drew from {sampler.samplers} samplers, and holds only the first one's plan. "
            "Export each from a run of its own."
        )
    plan, run_id, most_tokens = Plan.from_dict(sampler.plan), run.start.run_id, dict[int, int]()
    for frames, tokens in steps[["drawn_frames", "drawn_tokens"]].tolist() if run_id else ():
        bucket = sampler.buckets.index(int(frames))
        most_tokens[bucket] = max(int(tokens), most_tokens.get(bucket, 0))
    longest_frames = int(steps["drawn_frames"].max())
    lengths = Lengths(sampler.buckets, longest_frames, most_tokens, sampler.constraint, run.start.capacity_bytes)
    sizes = sizes_by_length(plan, lengths)
    is_for_nemo = lengths.buckets.frames_per_second or lengths.constraint
    nemo = nemo_settings(plan, lengths, sizes) if is_for_nemo else None
    return exported_document(plan, lengths.buckets, sizes, run_id, nemo)


def _last_sampler(log: RankLog) -> tuple[SamplerEvent, Steps] | None:
    """The last that trained a step, with the plan that it ended on, and its steps."""
    spans = pairwise([*log.sampler_starts, (len(log.steps), len(log.events["plan"]))])
    for sampler, (first, last) in reversed(list(zip(log.events["sampler"], spans, strict=True))):
        steps, changes = log.steps[first[0] : last[0]], log.events["plan"][first[1] : last[1]]
        # An example that did not fit alone must get no bucket, since without the guard nothing would rescue it.
        is_unfit = (steps["drawn_batch_size"] == 1) & is_rescued(steps)
        if len(steps := steps[(steps["drawn_tokens"] >= 0) & (steps["drawn_frames"] > 0) & ~is_unfit]):
            return replace(sampler, plan=changes[-1].plan) if changes else sampler, steps
    return None
