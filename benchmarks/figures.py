"""What a run log says about how a run settled."""

from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.lengths import FRAMES_PER_SECOND
from memguard.formats.runlog import Event, log_paths, read_events
from memguard.units import GIB

_FIRST_STEPS, _LAST_STEPS = 30, 200
_NEAR_SHARE, _NEAR_STEPS = 0.1, 9
# A step is logged once the device has timed it. For the last ones, that is after the Trainer's teardown.
_LATE_STEPS = 3


def figures_of(folder: Path, *, settled_after: int = 100) -> dict[str, Any]:
    """The figures of the latest run in ``folder``, on its first rank."""
    events = list(read_events(log_paths(folder)[0]))
    events = events[max(index for index, event in enumerate(events) if event["event"] == "start") :]
    start, end = events[0], next(event for event in events if event["event"] == "end")
    steps = [event for event in events if event["event"] == "step"]
    whole = [step for step in steps if not step["pieces"]]
    rescued = [step for step in whole if _was_rescued(step)]
    settled = [step for step in steps if step["count"] >= settled_after]
    return {
        "card": start["device"],
        "capacity_gib": round(start["capacity_bytes"] / GIB, 2),
        "memory_fraction": start["memory_fraction"],
        "versions": start["versions"],
        "steps": end["steps"],
        "ooms": end["ooms"],
        f"ooms_in_last_{_LAST_STEPS}": sum(s["ooms"] for s in steps if s["count"] >= end["steps"] - _LAST_STEPS),
        "recomputes": end["recomputes"],
        "offloads": end["offloads"],
        "skipped_examples": end["skipped_examples"],
        "plan_changes": end["plan_changes"],
        "first_step_near_budget": first_near_budget({step["count"]: _budget_use(step) for step in whole}),
        # The first step makes the optimizer's state.
        "smallest_budget_use": round(min(map(_budget_use, steps[1:] or steps)), 2),
        "first_budget_uses": [round(_budget_use(step), 2) for step in steps[:_FIRST_STEPS]],
        "median_step_seconds": {
            "fitting": _median_seconds([step for step in whole if not _was_rescued(step)]),
            "rescued": _median_seconds(rescued),
        },
        "settled": _settled(settled) if len(settled) > 1 else None,
    }


def _was_rescued(step: Event) -> bool:
    return bool(step["recomputed_blocks"] or step["offloaded_bytes"])


def first_near_budget(budget_uses: Mapping[int, float]) -> int | None:
    """The first step that peaks within a tenth of the budget, and from which on most of the next few do too."""
    is_near = [abs(use - 1) <= _NEAR_SHARE for use in budget_uses.values()]
    stays_near = (near and sum(is_near[at : at + _NEAR_STEPS]) > _NEAR_STEPS / 2 for at, near in enumerate(is_near))
    return next(compress(budget_uses, stays_near), None)


def _settled(steps: Sequence[Event]) -> dict[str, Any]:
    shares = [peak_bytes(step) / step["capacity_bytes"] for step in steps]
    # By the clock, so that loading and the guard count too. A long run logs only a sample of its steps.
    first, last = steps[0], steps[max(len(steps) - 1 - _LATE_STEPS, 1)]
    step_seconds = (last["time"] - first["time"]) / (last["count"] - first["count"])
    audio_seconds = fmean(step["real_frames"] for step in steps) / FRAMES_PER_SECOND
    return {
        "from_step": steps[0]["count"],
        "share_of_capacity": {name: round(of(shares), 3) for name, of in (("mean", fmean), ("min", min), ("max", max))},
        "budget_use": round(fmean(map(_budget_use, steps)), 3),
        "steps_with_retries": sum(step["retries"] > 0 for step in steps),
        "rescues": sum(map(_was_rescued, steps)),
        "batch_size": round(fmean(step["shape"]["batch_size"] for step in steps), 1),
        "token_padding": _padding(steps, "tokens"),
        "frame_padding": _padding(steps, "frames"),
        "audio_seconds_per_second": round(audio_seconds / step_seconds),
    }


def peak_bytes(step: Event) -> int:
    allocated_bytes = max(step["batch_peak_bytes"], step["optimizer_peak_bytes"])
    return allocated_bytes + step["outside_bytes"] + step["other_process_bytes"]


def _budget_use(step: Event) -> float:
    return peak_bytes(step) / step["target_bytes"]


def _padding(steps: Sequence[Event], axis: str) -> float:
    padded = sum(step["shape"]["batch_size"] * step["shape"][axis] for step in steps)
    return round(1 - sum(step[f"real_{axis}"] for step in steps) / padded, 3)


def _median_seconds(steps: Sequence[Event]) -> float | None:
    # The first step also loads kernels.
    seconds = [step["seconds"] for step in steps if step["count"] and step["seconds"] is not None]
    return round(median(seconds), 3) if seconds else None
