"""The plan that a run ended on, from its log, for ``plan=`` and for samplers that take fixed sizes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from memguard.errors import FileFormatError
from memguard.formats.plan import exported_document
from memguard.formats.runlog import events_by_run, log_paths
from memguard.planning.buckets import Buckets
from memguard.planning.plan import Plan
from memguard.records import read_record
from memguard.tools.fixed_sizes import Lengths, nemo_settings, sizes_by_length
from memguard.tools.history import read_runs, select_runs


@dataclass(frozen=True)
class _SamplerState:
    lengths: Lengths
    plan: Any
    #: How many samplers the DataLoader drew from.
    samplers: int


def learned_plan(path: Path, number: int | None, warn: Callable[[str], None]) -> dict[str, Any]:
    """The plan file's contents for run ``number``, or for the last run that trained with a memguard sampler."""
    log = log_paths(path)[0]  # Ranks that share their data share their plan.
    states = _sampler_states(log)
    runs = select_runs(read_runs(path, warn), number, path)
    planned = [
        (run, states[first.index]) for run in runs if (first := run.ranks[0]).path == log and first.index in states
    ]
    trained = [(run, state) for run, state in planned if state.lengths.longest_frames]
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
    if state.samplers > 1:
        raise FileFormatError(
            f"{log} is of a run that drew from {state.samplers} samplers, and holds only the first one's plan. Export "
            "each from a run of its own."
        )
    plan, run_id = Plan.from_dict(state.plan), run.start.run_id
    lengths = state.lengths if run_id else replace(state.lengths, most_tokens={})
    lengths = replace(lengths, capacity_bytes=run.start.capacity_bytes)
    sizes = sizes_by_length(plan, lengths)
    is_for_nemo = lengths.buckets.frames_per_second or lengths.constraint
    nemo = nemo_settings(plan, lengths, sizes) if is_for_nemo else None
    return exported_document(plan, lengths.buckets, sizes, run_id, nemo)


def _sampler_states(log: Path) -> dict[int | None, _SamplerState]:
    """By run: the last state of its last sampler that trained a step, or else of its first."""
    current: dict[int | None, _SamplerState] = {}
    chosen: dict[int | None, _SamplerState] = {}
    try:
        for index, event in events_by_run(log):
            kind, state = event["event"], current.get(index)
            if kind == "sampler":
                lengths = Lengths(read_record(Buckets, event["buckets"]), 0, {}, dict(event.get("constraint", {})))
                state = _SamplerState(lengths, event["plan"], int(event.get("samplers", 1)))
            elif state is None:
                continue
            elif kind == "plan":
                state = replace(state, plan=event["plan"])
            elif kind == "step" and event["shape"] and not _failed_alone(event):
                state = _after_step(state, int(event["shape"]["frames"]), int(event["shape"]["tokens"]))
            current[index] = state
            if state.lengths.longest_frames or index not in chosen:
                chosen[index] = state
    except FileFormatError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise FileFormatError(f"{log} is damaged ({type(error).__name__}: {error}).") from None
    return chosen


def _failed_alone(step: dict[str, Any]) -> bool:
    """Such an example must get no bucket, since without the guard nothing would rescue it."""
    return step["shape"]["batch_size"] == 1 and bool(
        step.get("ooms") or step.get("offloaded_bytes") or step.get("recomputed_blocks")
    )


def _after_step(state: _SamplerState, frames: int, tokens: int) -> _SamplerState:
    lengths, bucket = state.lengths, state.lengths.buckets.index(frames)
    if frames <= lengths.longest_frames and tokens <= lengths.most_tokens.get(bucket, 0):
        return state
    most_tokens = {**lengths.most_tokens, bucket: max(tokens, lengths.most_tokens.get(bucket, 0))}
    longest_frames = max(frames, lengths.longest_frames)
    return replace(state, lengths=replace(lengths, longest_frames=longest_frames, most_tokens=most_tokens))
