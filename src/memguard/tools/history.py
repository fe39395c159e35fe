"""A folder's run logs as runs, with each rank's steps and events.

1. An event belongs to the ``start`` with its ``run_id``. Release 0.1 wrote no ids: there it is the latest ``start``.
2. A damaged event, or one rank's unreadable log, costs only itself, with a warning.
3. The log samples its steps, so only the counts of an ``end`` event are exact.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from math import nan
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from memguard.errors import FileFormatError
from memguard.formats.runlog import (
    DAMAGED,
    EVENTS,
    EndEvent,
    Event,
    StartEvent,
    StepRecord,
    Totals,
    log_paths,
    read_events,
)
from memguard.records import LARGEST, read_record, stored
from memguard.units import counted

#: A record array of logged steps, with the columns below and those of ``RankLog.steps``. What a step lacks is NaN.
Steps: TypeAlias = Any

COUNTS = tuple(stored(Totals()))
#: A step's numbers, with the defaults for older logs, and those that may be null.
_ALWAYS = {each.name: each.default for each in fields(StepRecord) if each.type in (int, float)}
_SOMETIMES = ("predicted_bytes", "bucket", "seconds", "is_new_shape")
_SIZES = dict.fromkeys(("batch_size", "frames", "tokens"))
#: The sizes are the batch's, then the sampler's. ``sampler`` is the index of the latest ``sampler`` event.
_COLUMNS = (*_ALWAYS, *_SOMETIMES, *_SIZES, *(f"drawn_{size}" for size in _SIZES), "sampler")


@dataclass
class RankLog:
    """One rank's steps and events in one run."""

    start: StartEvent
    #: The end of the same process's run before it, whose counts it continues if it used the same guard.
    earlier: EndEvent | None
    #: The file, and the positions of the run's events there.
    path: Path
    positions: range
    unit: str = "frames"
    #: By kind, as the records of ``formats.events``. A sampler's has the plan that it ended on.
    events: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    _values: "array[float]" = field(default_factory=lambda: array("d"))

    def add(self, event: Event) -> None:
        """Raises ``KeyError``, ``TypeError``, ``ValueError`` or ``OverflowError`` for a damaged event."""
        kind, samplers = event["event"], self.events["sampler"]
        if kind == "step":  # Most of a log, so these go into columns without becoming records.
            signature, shape = event["signature"] or _SIZES, event["shape"] or _SIZES
            rest = [*map(event.get, _SOMETIMES), *[sizes[name] for sizes in (signature, shape) for name in _SIZES]]
            values = array("d", [*map(event.get, _ALWAYS, _ALWAYS.values()), *[nan if v is None else v for v in rest]])
            if not abs(sum(values[: len(_ALWAYS)])) < LARGEST or max(map(abs, values)) >= LARGEST:
                raise ValueError("a step has a number that is out of range")
            self._values.extend([*values, len(samplers) - 1])
            self.unit = str(signature.get("unit", self.unit))
        elif kind in EVENTS:
            self.events[kind].append(read_record(EVENTS[kind], event))
            if kind == "plan" and samplers:
                samplers[-1] = replace(samplers[-1], plan=event["plan"])

    @cached_property
    def steps(self) -> Steps:
        """Ask once the log has been read."""
        s = SimpleNamespace(**dict(zip(_COLUMNS, np.reshape(self._values, (-1, len(_COLUMNS))).T, strict=True)))
        s.peak_bytes = np.maximum(s.batch_peak_bytes, s.optimizer_peak_bytes)
        # The peak that an endless GPU would have had. Older logs tell only what was on the GPU and on the host.
        s.needed_bytes = np.where(s.needed_bytes > 0, s.needed_bytes, s.peak_bytes + s.offloaded_bytes)
        # The budget counts everything on the GPU, except the allocator's unused cache.
        s.foreign_bytes = s.outside_bytes + s.other_process_bytes
        s.peak_share = (s.peak_bytes + s.foreign_bytes) / np.maximum(s.capacity_bytes, 1)
        s.need_share = (s.needed_bytes + s.foreign_bytes) / np.maximum(s.capacity_bytes, 1)
        s.is_split, s.is_offloaded, s.is_recomputed = s.pieces > 0, s.offloaded_bytes > 0, s.recomputed_blocks > 0
        s.is_helped = s.is_offloaded | s.is_recomputed
        s.is_rescued = s.is_helped | (s.ooms > 0)  # Also one that was skipped, or that release 0.1 ran again.
        s.is_usual = ~s.is_split & ~s.is_rescued  # Only such a step's peak is what its batch needs.
        s.is_timed = (s.seconds > 0) & (s.count > 0)  # The first also loads kernels.
        return np.rec.fromarrays(list(vars(s).values()), [(name, column.dtype) for name, column in vars(s).items()])

    @property
    def end(self) -> EndEvent | None:
        return next(iter(self.events["end"]), None)

    @cached_property
    def totals(self) -> dict[str, int]:
        """Each of ``COUNTS``, for this run alone."""
        steps, end = self.steps, self.end
        first = int(steps.count[0]) if len(steps) else end.steps if end else 0
        microbatches = int(steps.pieces.sum())
        if end is not None:
            earlier = self.earlier if first and self.earlier and self.earlier.steps <= first else EndEvent()
            totals = {name: getattr(end, name) - getattr(earlier, name) for name in COUNTS}
            return totals | {"microbatches": totals["microbatches"] or microbatches}  # Release 0.1 did not count them.
        logged = set(steps.count[~steps.is_usual].tolist())
        ooms_without_a_step = sum(oom.stage != "train" or oom.count not in logged for oom in self.events["oom"])
        return {
            "steps": int(steps.count[-1]) - first + 1 if len(steps) else 0,
            "ooms": int(steps.ooms.sum()) + ooms_without_a_step,
            "splits": int(steps.is_split.sum()),
            "skipped_examples": sum(len(skip.examples) for skip in self.events["skip"]),
            "allocator_retries": int(steps.retries.sum()),
            "offloads": int(steps.is_offloaded.sum()),
            "microbatches": microbatches,
            "recomputes": int(steps.is_recomputed.sum()),
        }


@dataclass
class LoggedRun:
    """One call of a Trainer, or one guarded loop, on all of its ranks. Runs are numbered from 1, by their starts."""

    number: int
    ranks: list[RankLog]

    @property
    def status(self) -> str:
        ends = [rank.end for rank in self.ranks]
        if any(end and end.failed for end in ends):
            return "failed"
        return "finished" if all(ends) else "running or killed"

    @cached_property
    def span(self) -> range:
        """The optimizer steps that it took."""
        steps = steps_of(self.ranks).step
        return range(int(steps.min()), int(steps.max()) + 1) if len(steps) else range(0)

    def overlaps(self, other: "LoggedRun") -> bool:
        """Whether the two wrote to the log at the same time. Positions tell, since hosts' clocks may differ."""
        a, b = self.ranks[0], other.ranks[0]
        return a.path == b.path and a.positions.start < b.positions.stop and b.positions.start < a.positions.stop


class Training:
    """The last run that trained, after the runs that it resumed: what the report's charts and their tables cover."""

    def __init__(self, trained: list[LoggedRun]) -> None:
        """``trained`` each have steps."""
        self.runs = runs = trained[-1:]
        while (first := runs[0]).span.start and (
            trained := [run for run in trained if run.number < first.number and not run.overlaps(first)]
        ):
            concurrent = [run for run in trained if run.overlaps(trained[-1])]
            runs.insert(0, min(concurrent, key=lambda run: abs(run.span.stop - first.span.start)))
        self.ranks = [rank for run in runs for rank in run.ranks]
        self.steps = steps_of(self.ranks)
        self.unit = next(rank.unit for rank in reversed(self.ranks) if len(rank.steps))

    def events(self, kind: str) -> list[Any]:
        return [event for rank in self.ranks for event in rank.events[kind]]

    def rescues(self) -> tuple[Steps, Any]:
        """The timed steps that were rescued, and an estimate of each one's seconds on an endless GPU.

        It takes time to grow with a step's own memory, as it did in the larger half of the steps that fitted. Where
        none has fitted, the estimates are NaN.
        """
        steps = self.steps
        own_bytes = np.maximum(steps.needed_bytes - steps.resting_bytes, 1)
        rescued, usual, seconds_per_byte = steps.is_rescued & (steps.seconds > 0), steps.is_usual & steps.is_timed, nan
        if usual.any():
            larger = usual & (own_bytes >= np.median(own_bytes[usual]))
            seconds_per_byte = np.median(steps.seconds[larger] / own_bytes[larger])
        return steps[rescued], own_bytes[rescued] * seconds_per_byte


def steps_of(ranks: Iterable[RankLog]) -> Steps:
    """In the order of time."""
    steps = np.concatenate([rank.steps for rank in ranks])
    return steps[np.argsort(steps["time"], kind="stable")].view(np.recarray)


def read_runs(path: Path, number: int | None, warn: Callable[[str], None]) -> list[LoggedRun]:
    """All the runs at ``path``, or the one that ``--run`` asks for."""
    parts: list[RankLog] = []
    errors: list[Exception] = []
    for log in log_paths(path):
        try:
            parts += _read_log(log, warn)
        except (FileFormatError, OSError) as error:
            errors.append(error)
    if not parts:
        raise errors[0]
    for problem in errors:
        warn(str(problem))
    runs = _group_ranks(parts)
    if number is not None and number > len(runs):
        raise FileFormatError(f"--run {number} is not there: {path} holds {counted(len(runs), 'run')}.")
    return runs if number is None else [runs[number - 1]]


def _read_log(path: Path, warn: Callable[[str], None]) -> list[RankLog]:
    parts: list[RankLog] = []
    by_id: dict[str, RankLog] = {}
    damaged, reason = 0, ""
    for position, event in enumerate(read_events(path)):
        kind, run_id = event["event"], event["run_id"] if isinstance(event.get("run_id"), str) else ""
        try:
            if kind == "start" and not (run_id and run_id in by_id):  # An emptied file gets its start again.
                by_id.pop(run_id, None)
                start = read_record(StartEvent, event)
                earlier = next((p.end for p in reversed(parts) if p.start.process_id == start.process_id), None)
                by_id[run_id] = RankLog(start, earlier, path, range(position, position + 1))
                parts.append(by_id[run_id])
            elif (part := by_id.get(run_id)) and kind != DAMAGED:
                part.positions = range(part.positions.start, position + 1)
                part.add(event)
            else:
                damaged += kind in (*EVENTS, "step", DAMAGED)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            damaged, reason = damaged + 1, str(error)
    if not parts:
        raise FileFormatError(f"{path} holds no run whose start can be read: {reason}.")
    if damaged:
        warn(f"{path}: passed over {counted(damaged, 'damaged event')}.")
    return parts


def _group_ranks(parts: list[RankLog]) -> list[LoggedRun]:
    """A rank joins a run that still lacks it: one of its own job if there is one, and the nearest in time."""
    groups: list[list[RankLog]] = []
    for part in sorted(parts, key=lambda part: part.start.rank):
        own = part.start
        joinable = [
            (first.job_id != own.job_id, abs(first.time - own.time), index)
            for index, (first, last) in enumerate((group[0].start, group[-1].start) for group in groups)
            if last.rank != own.rank and (first.stage, first.world_size) == (own.stage, own.world_size)
        ]
        if joinable:
            groups[min(joinable)[-1]].append(part)
        else:
            groups.append([part])
    groups.sort(key=lambda group: group[0].start.time)
    return [LoggedRun(number, group) for number, group in enumerate(groups, 1)]
