"""The report: its figures as plain data, which ``--json`` prints, and as a page that needs no other file or script."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timezone
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from memguard._version import __version__
from memguard.batches.signature import Signature
from memguard.diagnostics.pace import Pace
from memguard.log import clipped
from memguard.memory.meter import Footprint
from memguard.records import read_record, stored
from memguard.tools.charts import draw_charts
from memguard.tools.history import COUNTS, LoggedRun, RankLog, Steps, Training, steps_of
from memguard.units import format_bytes

Row = dict[str, Any]

_LATEST_STEPS, _NAMED_BUCKETS, _MOST_ROWS, _MOST_CHARACTERS = 20, 4, 200, 1000


def make_report(folder: Path, runs: list[LoggedRun], problems: list[str]) -> tuple[Row, str]:
    """The figures and the page. Totals and lists cover ``runs``, and "training" covers the one that is charted."""
    training = Training(trained) if (trained := [run for run in runs if run.span]) else None
    steps = steps_of(rank for run in runs for rank in run.ranks)
    rows, ooms = list(map(_run, runs)), _listed(runs, "oom", lambda _, oom: [stored(oom)])
    summary = {
        "status": runs[-1].status,
        **_summed(rows),
        "peak_share": max(steps.peak_share.tolist(), default=None),
        "need_share": max(steps.need_share.tolist(), default=None),
        "peak_offloaded_bytes": int(steps.offloaded_bytes.max(initial=0)),
        "causes": dict(Counter(oom["cause"] for oom in ooms for _ in oom["ranks"]).most_common()),
        "runs": rows,
        "training": training and _training(training),
        "failures": ooms,
        "notices": _listed(runs, "notice", lambda _, notice: [{"step": notice.step, "text": notice.text}]),
        "skips": _listed(runs, "skip", _skips),
        "plan_changes": _listed(runs, "plan", _plan_change),
    }
    charts = {name: Markup(svg) for name, svg in draw_charts(training).items()} if training else {}
    # A page gets passed around, so it does not give the whole path.
    title = folder.parent.name if folder.name == "memguard" else folder.name
    return summary, _page(**summary, title=title, charts=charts, problems=problems)


def is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1024).lstrip().lower().startswith(b"<!doctype html")


def _summed(rows: list[Row]) -> Row:
    return {name: sum(row[name] for row in rows) for name in COUNTS}


def _run(run: LoggedRun) -> Row:
    first = run.ranks[0]
    return {
        "run": run.number,
        **{key: value for key, value in stored(first.start).items() if key not in ("rank", "job_id", "process_id")},
        "status": run.status,
        "first_step": min(run.span[:1], default=None),
        **_summed([rank.totals for rank in run.ranks]),
        "steps": max(rank.totals["steps"] for rank in run.ranks),  # All ranks take the same ones.
        "footprint": next(map(stored, first.events["footprint"]), None),
    }


def _training(training: Training) -> Row:
    steps = training.steps
    whole = steps[~steps.is_split & ~steps.is_helped & (steps.batch_peak_bytes > 0)]
    by_rank = groupby(sorted(training.ranks, key=lambda log: log.start.rank), lambda log: log.start.rank)
    rescued, usual_seconds = training.rescues()
    is_cost_known = np.isfinite(usual_seconds).all()
    return {
        "runs": [run.number for run in training.runs],
        "median_prediction_error": _median(np.abs(whole.predicted_bytes / whole.batch_peak_bytes - 1)),
        "pace": _pace(training.runs[-1].ranks[0]),
        "rescued_step_seconds": _wall_seconds(rescued, rescued.seconds),
        "rescue_cost_seconds": _wall_seconds(rescued, rescued.seconds - usual_seconds) if is_cost_known else None,
        "buckets": list(_buckets(training)),
        "ranks": [_rank(list(logs)) for _, logs in by_rank],
    }


def _wall_seconds(steps: Steps, seconds: Any) -> float:
    """Ranks wait for each other, so a step counts once, with its longest time."""
    longest: dict[tuple[float, float], float] = {}
    for step, own in zip(steps[["count", "step"]].tolist(), seconds.tolist(), strict=True):
        longest[step] = max(longest.get(step, 0), own)
    return sum(longest.values())


def _pace(log: RankLog) -> list[str]:
    """The cost of new shapes and of retries. An ``end`` event covers every step."""
    if log.end is not None:
        return list(log.end.pace)
    pace = Pace()
    for step in log.steps[log.steps.is_usual & log.steps.is_timed]:
        step_bytes = step.batch_peak_bytes - step.resting_bytes
        pace.add(step.seconds, step_bytes, is_new_shape=step.is_new_shape == 1, retried=step.retries > 0)
    return [f"Of those logged, {line}" for line in pace.summary()]


def _buckets(training: Training) -> Iterator[Row]:
    """Those of the last sampler. Without one, lengths are grouped by powers of two."""
    events = training.runs[-1].ranks[0].events
    if not events["sampler"]:
        powers = np.ceil(np.log2(np.maximum(training.steps.frames, 1)))
        for power in np.unique(powers[np.isfinite(powers)]):
            yield _bucket(f"to {2 ** int(power)} {training.unit}", training.steps[powers == power])
        return
    buckets, planned = (
        events["sampler"][-1].buckets,
        dict(enumerate(events["plan"][-1].after if events["plan"] else ())),
    )
    # A resumed run may have other buckets.
    steps = steps_of(r for r in training.ranks if any(s.buckets.edges == buckets.edges for s in r.events["sampler"]))
    for index in range(len(buckets.edges) + 1):
        if len(inside := steps[steps.bucket == index]):
            yield _bucket(buckets.label(index), inside, planned.get(index), buckets.frames_per_second or 0)


def _bucket(label: str, steps: Steps, planned_size: int | None = None, frames_per_second: int = 0) -> Row:
    latest, timed = steps[-_LATEST_STEPS:], _timed(steps)
    return {
        "bucket": label,
        "planned_size": planned_size,
        "logged_steps": len(steps),
        "batch_size": _median(np.where(np.isnan(latest.batch_size), latest.drawn_batch_size, latest.batch_size)),
        "microbatches": _median(np.maximum(latest.pieces, 1)),
        **_peaks_and_time(latest),
        "frame_padding": _padding(steps, "frames"),
        "token_padding": _padding(steps, "tokens"),
        "examples_per_second": _ratio(np.nansum(timed.batch_size), timed.seconds.sum()) or None,
        "audio_seconds_per_second": _ratio(timed.real_frames.sum(), timed.seconds.sum() * frames_per_second),
        "ooms": int(steps.ooms.sum()),
    }


def _rank(logs: list[RankLog]) -> Row:
    start, totals = logs[-1].start, _summed([log.totals for log in logs])
    return {"rank": start.rank, "device": start.device, **totals, **_peaks_and_time(steps_of(logs))}


def _peaks_and_time(steps: Steps) -> Row:
    return {
        "peak_allocated_bytes": int(steps.peak_bytes.max(initial=0)),
        "peak_offloaded_bytes": int(steps.offloaded_bytes.max(initial=0)),
        "peak_share": max(steps.peak_share.tolist(), default=None),
        "step_seconds": _median(_timed(steps).seconds),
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


def _plan_change(rank: RankLog, change: Any) -> Iterator[Row]:
    if change.moved and rank.events["sampler"]:
        buckets = rank.events["sampler"][-1].buckets
        moved = [move for move in change.moved if move[0] <= len(buckets.edges)]
        moved.sort(key=lambda move: min(move[1:]) / max(*move[1:], 1))
        largest = [{"bucket": buckets.label(b), "before": old, "after": new} for b, old, new in moved[:_NAMED_BUCKETS]]
        yield {"step": change.step, "reason": change.reason, "resized": len(moved), "largest": largest}


def _timed(steps: Steps) -> Steps:
    """The timed steps that were not split, or if there are none, as under ``keep_batches``, the others."""
    whole = steps.is_timed & ~steps.is_split
    return steps[whole if whole.any() else steps.is_timed & (steps.ooms == 0)]


def _padding(steps: Steps, axis: str) -> float | None:
    """As the sampler drew the batches. Micro-batches are trimmed, so they have less."""
    padded = np.nansum(steps.drawn_batch_size * steps[f"drawn_{axis}"])
    return _ratio(padded - np.nansum(steps[f"real_{axis}"]), padded)


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole > 0 else None


def _median(values: Any) -> float | None:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else None


def _page(**values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("memguard.tools", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        bytes=format_bytes,
        duration=_duration,
        figure=lambda value, spec=",": None if value is None else format(value, spec),
        footprint=partial(read_record, Footprint),
        ranks=_ranges,
        signature=partial(read_record, Signature),
        time=_time,
    )
    return environment.get_template("page.html").render(values, most_rows=_MOST_ROWS, version=__version__)


def _as_text(value: Any) -> str:
    """Applied to all that the template prints, before it is escaped."""
    return value if isinstance(value, Markup) else "\N{EN DASH}" if value is None else clipped(value, _MOST_CHARACTERS)


def _ranges(ranks: list[int]) -> str:
    """Such as ``0-3, 7``."""
    spans = [[rank for _, rank in span] for _, span in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def _duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    size, unit = next((pair for pair in ((3600, "h"), (60, "min")) if seconds >= 2 * pair[0]), (1, "s"))
    return f"{seconds / size:,.{2 if 0 < seconds < 1 else 1}f} {unit}"


def _time(seconds: float) -> str | None:
    try:
        return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%d %H:%M UTC")
    except (OverflowError, OSError, ValueError):
        return None
