"""The plan that a run ended on, from its log, for ``plan=`` and for samplers that take fixed sizes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from memguard.errors import FileFormatError
from memguard.formats.plan import exported_document
from memguard.formats.records import read_record
from memguard.formats.runlog import events_by_run, log_paths
from memguard.planning.buckets import Buckets
from memguard.planning.plan import Plan
from memguard.tools.history import read_runs, select_runs

_LONG_TAIL = 1.5


@dataclass(frozen=True)
class _SamplerState:
    buckets: Buckets
    plan: Any
    #: Of the batches trained so far.
    longest_frames: int = 0


def learned_plan(path: Path, number: int | None, warn: Callable[[str], None]) -> dict[str, Any]:
    """The plan file's contents for run ``number``, or for the last run that trained with a memguard sampler."""
    log = log_paths(path)[0]  # Ranks that share their data share their plan.
    states = _sampler_states(log)
    runs = select_runs(read_runs(path, warn), number, path)
    planned = [
        (run, states[first.index]) for run in runs if (first := run.ranks[0]).path == log and first.index in states
    ]
    trained = [(run, state) for run, state in planned if state.longest_frames]
    if not planned:
        raise FileFormatError(f"{log} has no plan, because the run used no memguard sampler.")
    if not trained:
        raise FileFormatError(f"{log} has no plan yet, because no run has trained a step.")
    run, state = trained.pop()
    if others := [str(other.number) for other, _ in trained if other.overlaps(run)]:
        warn(
            f"this is the plan of run {run.number}. Run {', '.join(others)} used the folder at the same time: "
            "choose with --run, by the numbers in `memguard report`."
        )
    plan = Plan.from_dict(state.plan)
    shapes = _largest_shapes(plan, state.buckets, state.longest_frames)
    return exported_document(plan, state.buckets.frames_per_second, shapes, run.start.run_id)


def _sampler_states(log: Path) -> dict[int | None, _SamplerState]:
    """By run: the last state of its last sampler that trained a step, or else of its first."""
    current: dict[int | None, _SamplerState] = {}
    chosen: dict[int | None, _SamplerState] = {}
    try:
        for index, event in events_by_run(log):
            kind, state = event["event"], current.get(index)
            if kind == "sampler":
                state = _SamplerState(read_record(Buckets, event["buckets"]), event["plan"])
            elif state is None:
                continue
            elif kind == "plan":
                state = replace(state, plan=event["plan"])
            elif kind == "step" and event["shape"] and event["shape"]["frames"] > state.longest_frames:
                state = replace(state, longest_frames=int(event["shape"]["frames"]))
            current[index] = state
            if state.longest_frames or index not in chosen:
                chosen[index] = state
    except FileFormatError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise FileFormatError(f"{log} is damaged ({type(error).__name__}: {error}).") from None
    return chosen


def _largest_shapes(plan: Plan, buckets: Buckets, longest_frames: int) -> list[tuple[int, int]]:
    """The (frames, tokens) that each fixed size must hold. They are larger than the bucket's usual batch."""
    sampled, usual_top = buckets.largest[-1][0], buckets.usual[-1][0]
    tops = [*buckets.edges, max(usual_top if plan.is_unfit(sampled, 0) else sampled, longest_frames)]
    # One corrupt transcript in the sample must not set the size for its whole bucket.
    tokens = [min(most, 2 * usual + 8) for (_, most), (_, usual) in zip(buckets.largest, buckets.usual, strict=True)]
    if tops[-1] > _LONG_TAIL * usual_top:  # A few long examples must not set the size for all in the last bucket.
        tops.insert(-1, usual_top)
        tokens.append(buckets.largest[-1][1])
    return list(zip(tops, tokens, strict=True))
