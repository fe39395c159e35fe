"""The report's figures and lists as plain data, which the page lays out and ``--json`` prints."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from memguard.formats.runlog import Totals
from memguard.records import stored
from memguard.tools.history import (
    Floats,
    LoggedRun,
    RankLog,
    Steps,
    TrainingHistory,
    is_offloaded,
    is_recomputed,
    is_split,
    need_shares,
    peak_bytes,
    peak_share,
    timed,
)

Row = dict[str, Any]

_LATEST_STEPS = 20
_NAMED_BUCKETS = 4


def summarise(runs: list[LoggedRun], training: TrainingHistory | None) -> Row:
    """Totals and lists cover ``runs``. The figures under "training" cover the one that is charted."""
    ooms = _listed(runs, "oom", lambda _, oom: [stored(oom)])
    totals = _totals(runs)
    shares = [share for run in runs for rank in run.ranks if (share := peak_share(rank.steps)) is not None]
    needs = np.concatenate([need_shares(rank.steps) for run in runs for rank in run.ranks])
    return {
        "status": runs[-1].status,
        **totals,
        "peak_share": max(shares, default=None),
        "need_share": max(needs.tolist(), default=None),
        "peak_offloaded_bytes": max(_most_offloaded(rank.steps) for run in runs for rank in run.ranks),
        "causes": dict(Counter(oom["cause"] for oom in ooms for _ in oom["ranks"]).most_common()),
        "runs": [_run(run) for run in runs],
        "training": training and _training(training),
        "failures": ooms,
        "notices": _listed(runs, "notice", lambda _, notice: [{"step": notice.step, "text": notice.text}]),
        "skips": _listed(runs, "skip", _skips),
        "plan_changes": _listed(runs, "plan", _plan_change),
    }


def _totals(runs: list[LoggedRun]) -> Row:
    """All ranks take the same steps, so those count once. Other counts are summed over ranks."""
    by_run = [[stored(rank.totals) for rank in run.ranks] for run in runs]
    totals = {name: sum(rank[name] for ranks in by_run for rank in ranks) for name in stored(Totals())}
    return totals | {"steps": sum(max(rank["steps"] for rank in ranks) for ranks in by_run)}


def _run(run: LoggedRun) -> Row:
    start = stored(run.start)
    del start["rank"], start["job_id"], start["process_id"]
    footprints = run.ranks[0].events["footprint"]
    return {
        "run": run.number,
        **start,
        "status": run.status,
        "first_step": run.first_step,
        **_totals([run]),
        "footprint": stored(footprints[0]) if footprints else None,
    }


def _training(training: TrainingHistory) -> Row:
    steps = training.steps
    steps = steps[~is_split(steps) & ~is_offloaded(steps) & ~is_recomputed(steps) & (steps["batch_peak_bytes"] > 0)]
    misses = steps["predicted_bytes"] / steps["batch_peak_bytes"] - 1
    changes = training.runs[-1].ranks[0].events["plan"]
    planned = dict(enumerate(changes[-1].after)) if changes else {}
    by_rank = defaultdict(list)
    for rank in training.ranks:
        by_rank[rank.start.rank].append(rank)
    return {
        "runs": [run.number for run in training.runs],
        "median_prediction_error": _median(np.abs(misses)),
        "pace": training.pace(),
        **_rescue_time(training),
        "buckets": [
            {"bucket": label, "planned_size": None if index is None else planned.get(index), **_bucket(training, rows)}
            for index, label, rows in training.by_bucket()
        ],
        "ranks": [_rank(number, parts) for number, parts in sorted(by_rank.items())],
    }


def _rescue_time(training: TrainingHistory) -> Row:
    """Ranks wait for each other, so a step that several of them had rescued counts once, with its longest time."""
    steps, usual_seconds = training.rescues()
    _, same_step = np.unique(np.stack([steps["count"], steps["step"]]), axis=1, return_inverse=True)

    def total(seconds: Floats) -> float:
        longest = np.zeros(len(steps))
        np.maximum.at(longest, same_step.ravel(), seconds)
        return float(longest.sum())

    is_known = np.isfinite(usual_seconds).all()
    return {
        "rescued_step_seconds": total(steps["seconds"]),
        "rescue_cost_seconds": total(steps["seconds"] - usual_seconds) if is_known else None,
    }


def _bucket(training: TrainingHistory, steps: Steps) -> Row:
    latest, timed_steps = steps[-_LATEST_STEPS:], _usual(steps)
    seconds, per_second = timed_steps["seconds"].sum(), training.buckets and training.buckets.frames_per_second
    return {
        "logged_steps": len(steps),
        "batch_size": _median(
            np.where(np.isnan(latest["batch_size"]), latest["drawn_batch_size"], latest["batch_size"])
        ),
        "microbatches": _median(np.maximum(latest["pieces"], 1)),
        "peak_allocated_bytes": int(peak_bytes(latest).max()),
        "peak_offloaded_bytes": _most_offloaded(latest),
        "peak_share": peak_share(latest),
        "frame_padding": _padding(steps, "frames"),
        "token_padding": _padding(steps, "tokens"),
        "step_seconds": _median(_usual(latest)["seconds"]),
        "examples_per_second": _ratio(np.nansum(timed_steps["batch_size"]), seconds) or None,
        "audio_seconds_per_second": _ratio(timed_steps["real_frames"].sum(), seconds * (per_second or 0)),
        "ooms": int(steps["ooms"].sum()),
    }


def _rank(number: int, parts: list[RankLog]) -> Row:
    steps = np.concatenate([part.steps for part in parts])
    return {
        "rank": number,
        "device": parts[-1].start.device,
        **{name: sum(stored(part.totals)[name] for part in parts) for name in stored(Totals())},
        "peak_allocated_bytes": int(peak_bytes(steps).max(initial=0)),
        "peak_share": peak_share(steps),
        "step_seconds": _median(_usual(steps)["seconds"]),
    }


def _listed(runs: list[LoggedRun], kind: str, describe: Callable[[RankLog, Any], Iterable[Row]]) -> list[Row]:
    """In the order of runs and steps. Identical events of several ranks make one row."""
    rows: dict[tuple[object, ...], Row] = {}
    for run in runs:
        for rank in run.ranks:
            seen = Counter[str]()
            for row in (row for event in rank.events[kind] for row in describe(rank, event)):
                seen[text := repr(row)] += 1
                shared = rows.setdefault((run.number, text, seen[text]), {"run": run.number, "ranks": [], **row})
                shared["ranks"].append(rank.start.rank)
    return sorted(rows.values(), key=lambda row: (row["run"], row["step"]))


def _skips(_: RankLog, skip: Any) -> Iterable[Row]:
    place = {"step": skip.step, "stage": skip.stage, "how": skip.how}
    return (place | {"id": example.id, "frames": example.frames, "tokens": example.tokens} for example in skip.examples)


def _plan_change(rank: RankLog, change: Any) -> Iterable[Row]:
    if not (moved := change.moved) or not rank.events["sampler"]:
        return []
    buckets = rank.events["sampler"][-1].buckets
    moved = [move for move in moved if move[0] <= len(buckets.edges)]
    moved.sort(key=lambda move: min(move[1:]) / max(*move[1:], 1))
    largest = [{"bucket": buckets.label(b), "before": old, "after": new} for b, old, new in moved[:_NAMED_BUCKETS]]
    return [{"step": change.step, "reason": change.reason, "resized": len(moved), "largest": largest}]


def _usual(steps: Steps) -> Steps:
    """The timed steps that were not split, or if there are none, as under ``keep_batches``, the others."""
    steps = timed(steps)
    return whole if len(whole := steps[~is_split(steps)]) else steps[steps["ooms"] == 0]


def _most_offloaded(steps: Steps) -> int:
    return int(np.nan_to_num(steps["offloaded_bytes"]).max(initial=0))


def _padding(steps: Steps, axis: str) -> float | None:
    """As the sampler drew the batches. Micro-batches are trimmed, so they have less."""
    filled = _ratio(np.nansum(steps[f"real_{axis}"]), np.nansum(steps["drawn_batch_size"] * steps[f"drawn_{axis}"]))
    return None if filled is None else 1 - filled


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole > 0 else None


def _median(values: Floats) -> float | None:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else None
