"""The plan that a run ended on, from its log, for ``plan=`` and for samplers that take fixed sizes."""

from pathlib import Path
from typing import Any

from memguard.errors import FileFormatError
from memguard.formats.runlog import log_paths, read_events
from memguard.planning.buckets import Buckets
from memguard.planning.plan import Plan, plan_document

_LONG_TAIL = 1.5


def learned_plan(path: Path) -> dict[str, Any]:
    """The plan file's contents. Ranks that share their data share their plan, so the first rank's log serves."""
    log = log_paths(path)[0]
    buckets = plan = trained = None
    longest = 0
    try:
        for event in read_events(log):
            if event["event"] == "sampler":
                buckets, plan = Buckets.from_dict(event["buckets"]), event["plan"]
                longest = 0
            elif event["event"] == "plan":
                plan = event["plan"]
            elif event["event"] == "step" and event["shape"]:
                longest = max(longest, event["shape"]["frames"])
            if longest:  # A finished job that is started again trains no step.
                trained = buckets, plan, longest
    except (KeyError, TypeError) as error:
        raise FileFormatError(f"{log} is damaged ({type(error).__name__}: {error}).") from None
    if buckets is None:
        raise FileFormatError(f"{log} has no plan, because the run used no memguard sampler.")
    if trained is None:
        raise FileFormatError(f"{log} has no plan yet, because no run has trained a step.")
    buckets, plan, longest = trained
    assert buckets is not None
    final = Plan.from_dict(plan)
    return {**plan_document(final, buckets.frames_per_second), **_fixed_sizes(final, buckets, longest)}


def _fixed_sizes(plan: Plan, buckets: Buckets, longest: int) -> dict[str, list[Any]]:
    """A fixed size must hold the bucket's worst batch, so these are smaller than the plan's usual ones."""
    sampled, usual_top = buckets.largest[-1][0], buckets.usual[-1][0]
    tops = [*buckets.edges, max(usual_top if plan.is_unfit(sampled, 0) else sampled, longest)]
    # One corrupt transcript in the sample must not set the size for its whole bucket.
    tokens = [min(most, 2 * usual + 8) for (_, most), (_, usual) in zip(buckets.largest, buckets.usual, strict=True)]
    if tops[-1] > _LONG_TAIL * usual_top:  # A few long examples must not set the size for all in the last bucket.
        tops.insert(-1, usual_top)
        tokens.append(buckets.largest[-1][1])
    scale = buckets.frames_per_second
    return {
        "bucket_duration_bins": [top / scale if scale else top for top in tops],
        "bucket_batch_size": [plan.batch_size(*shape) for shape in zip(tops, tokens, strict=True)],
        "bucket_max_tokens": tokens,
    }
