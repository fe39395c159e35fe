"""A folder's run logs as runs, with each rank's steps and events."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from math import nan
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memguard.diagnostics.pace import Pace
from memguard.errors import FileFormatError
from memguard.formats.runlog import DAMAGED, EVENTS, EndEvent, Event, StartEvent, Totals, log_paths, read_events
from memguard.planning.buckets import Buckets
from memguard.records import LARGEST, read_record, stored
from memguard.units import counted

#: A row for each logged step, with the columns below. What a step lacks is NaN.
Steps = NDArray[np.void]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_ALWAYS = (
    *("count", "step", "time", "resting_bytes", "batch_peak_bytes", "optimizer_peak_bytes", "peak_reserved_bytes"),
    *("outside_bytes", "other_process_bytes", "capacity_bytes", "target_bytes", "retries", "ooms", "pieces"),
)
_SOMETIMES = (
    *("predicted_bytes", "bucket", "real_frames", "real_tokens", "seconds", "is_new_shape"),
    *("offloaded_bytes", "recomputed_blocks", "needed_bytes"),
)
_SIZES = ("batch_size", "frames", "tokens")
_COLUMNS = np.dtype([(name, float) for name in (*_ALWAYS, *_SOMETIMES, *_SIZES, *(f"drawn_{s}" for s in _SIZES))])
_NO_SIZES = dict.fromkeys(_SIZES)


@dataclass
class RankLog:
    """One rank's steps and events in one run."""

    start: StartEvent
    #: The end of the same process's run before it, whose counts it continues if it used the same guard.
    earlier: EndEvent | None
    #: The file, and the positions of the run's first and last event there.
    path: Path
    first_position: int
    last_position: int
    unit: str = "frames"
    #: By kind, as the records of ``formats.events``.
    events: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    #: For each ``sampler`` event, how many steps and how many ``plan`` events came before it.
    sampler_starts: list[tuple[int, int]] = field(default_factory=list)
    _values: "array[float]" = field(default_factory=lambda: array("d"))

    @property
    def steps(self) -> Steps:
        return np.frombuffer(self._values, dtype=_COLUMNS)

    @property
    def end(self) -> EndEvent | None:
        return next(iter(self.events["end"]), None)

    @property
    def totals(self) -> Totals:
        """Exact once the run has ended. Until then, what the log shows."""
        steps, end = self.steps, self.end
        first = int(steps["count"][0]) if len(steps) else end.steps if end else 0
        if end is not None:
            earlier = self.earlier if first and self.earlier and self.earlier.steps <= first else EndEvent()
            before, after = stored(earlier), stored(end)
            totals = read_record(Totals, {key: after[key] - before[key] for key in stored(Totals())})
            # Release 0.1 did not count micro-batches.
            return replace(totals, microbatches=totals.microbatches or int(steps["pieces"].sum()))
        logged = set(steps["count"][~ran_whole(steps)].tolist())
        return Totals(
            steps=int(steps["count"][-1]) - first + 1 if len(steps) else 0,
            ooms=int(steps["ooms"].sum())
            + sum(o.stage != "train" or o.count not in logged for o in self.events["oom"]),
            splits=int(np.count_nonzero(steps["pieces"])),
            skipped_examples=sum(len(skip.examples) for skip in self.events["skip"]),
            allocator_retries=int(steps["retries"].sum()),
            offloads=int(np.count_nonzero(is_offloaded(steps))),
            microbatches=int(steps["pieces"].sum()),
            recomputes=int(np.count_nonzero(is_recomputed(steps))),
        )

    def add(self, event: Event) -> None:
        """Raises ``KeyError``, ``TypeError``, ``ValueError`` or ``OverflowError`` for a damaged event."""
        kind = event["event"]
        if kind == "step":  # Most of a log, so these go into columns without becoming records.
            signature, shape = event["signature"] or _NO_SIZES, event["shape"] or _NO_SIZES
            rest = [*map(event.get, _SOMETIMES), *[signature[s] for s in _SIZES], *[shape[s] for s in _SIZES]]
            values = array("d", [event[name] for name in _ALWAYS] + [nan if v is None else v for v in rest])
            if not abs(sum(values[: len(_ALWAYS)])) < LARGEST or max(map(abs, values)) >= LARGEST:
                raise ValueError("a step has a number that is out of range")
            self._values += values
            self.unit = str(signature.get("unit", self.unit))
        elif kind in EVENTS:
            self.events[kind].append(read_record(EVENTS[kind], event))
            if kind == "sampler":
                self.sampler_starts.append((len(self.steps), len(self.events["plan"])))


@dataclass
class LoggedRun:
    #: From 1, in the order of their starts.
    number: int
    ranks: list[RankLog]

    @property
    def start(self) -> StartEvent:
        return self.ranks[0].start

    @property
    def status(self) -> str:
        ends = [rank.end for rank in self.ranks]
        if any(end and end.failed for end in ends):
            return "failed"
        return "finished" if all(ends) else "running or killed"

    @property
    def first_step(self) -> int | None:
        return min((int(rank.steps["step"][0]) for rank in self.ranks if len(rank.steps)), default=None)

    @property
    def last_step(self) -> int:
        return max((int(rank.steps["step"][-1]) for rank in self.ranks if len(rank.steps)), default=0)

    def overlaps(self, other: "LoggedRun") -> bool:
        """Whether the two wrote to the log at the same time. Positions tell, since hosts' clocks may differ."""
        a, b = self.ranks[0], other.ranks[0]
        return a.path == b.path and a.first_position <= b.last_position and b.first_position <= a.last_position


def read_runs(path: Path, warn: Callable[[str], None]) -> list[LoggedRun]:
    """A log that cannot be read gets a warning, unless none can."""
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
    return _group_ranks(parts)


def select_runs(runs: list[LoggedRun], number: int | None, path: Path) -> list[LoggedRun]:
    """What ``--run`` asks for."""
    if number is not None and number > len(runs):
        raise FileFormatError(f"--run {number} is not there: {path} holds {counted(len(runs), 'run')}.")
    return runs if number is None else [runs[number - 1]]


def latest_training(runs: list[LoggedRun]) -> list[LoggedRun]:
    """The last run that trained, after the runs that it resumed."""
    trained = [run for run in runs if run.first_step is not None]
    chain = trained[-1:]
    while chain and (first_step := chain[0].first_step):
        trained = [run for run in trained if run.number < chain[0].number and not run.overlaps(chain[0])]
        if not trained:
            break
        concurrent = [run for run in trained if run.overlaps(trained[-1])]
        chain.insert(0, min(concurrent, key=lambda run: abs(run.last_step + 1 - first_step)))
    return chain


def _read_log(path: Path, warn: Callable[[str], None]) -> list[RankLog]:
    """An event belongs to the run with its ``run_id``, or without one, to the latest that has none."""
    parts: list[RankLog] = []
    by_id: dict[str, RankLog] = {}
    latest_by_process: dict[str | None, RankLog] = {}
    damaged, reason = 0, ""
    for position, event in enumerate(read_events(path)):
        kind, run_id = event["event"], event["run_id"] if isinstance(event.get("run_id"), str) else ""
        try:
            if kind == "start" and not (run_id and run_id in by_id):  # An emptied file gets its start again.
                by_id.pop(run_id, None)
                start = read_record(StartEvent, event)
                previous = latest_by_process.get(start.process_id)
                parts.append(RankLog(start, previous.end if previous else None, path, position, position))
                by_id[run_id] = latest_by_process[start.process_id] = parts[-1]
            elif run_id in by_id and kind != DAMAGED:
                by_id[run_id].last_position = position
                by_id[run_id].add(event)
            else:
                damaged += kind in (*EVENTS, "step", DAMAGED)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            damaged += 1
            reason = str(error)
    if not parts:
        raise FileFormatError(f"{path} holds no run whose start can be read: {reason}.")
    if damaged:
        warn(f"{path}: passed over {counted(damaged, 'damaged event')}.")
    return parts


def _group_ranks(parts: list[RankLog]) -> list[LoggedRun]:
    """A rank joins a run that still lacks it: one of its own job if there is one, and the nearest in time."""
    groups: list[list[RankLog]] = []
    for part in sorted(parts, key=lambda part: part.start.rank):
        start = part.start
        open_groups = [
            group
            for group in groups
            if group[-1].start.rank != start.rank
            and (group[0].start.stage, group[0].start.world_size) == (start.stage, start.world_size)
        ]
        if open_groups:
            same_job = [group for group in open_groups if group[0].start.job_id == start.job_id]
            min(same_job or open_groups, key=lambda group: abs(group[0].start.time - start.time)).append(part)
        else:
            groups.append([part])
    groups.sort(key=lambda group: group[0].start.time)
    return [LoggedRun(number, group) for number, group in enumerate(groups, 1)]


def peak_bytes(steps: Steps) -> Floats:
    peaks: Floats = np.maximum(steps["batch_peak_bytes"], steps["optimizer_peak_bytes"])
    return peaks


def needed_bytes(steps: Steps) -> Floats:
    """The peak that an endless GPU would have had. Older logs tell only what was on the GPU and on the host."""
    on_both = peak_bytes(steps) + np.nan_to_num(steps["offloaded_bytes"])
    return np.where(steps["needed_bytes"] > 0, steps["needed_bytes"], on_both)


def foreign_bytes(steps: Steps) -> Floats:
    foreign: Floats = steps["outside_bytes"] + steps["other_process_bytes"]
    return foreign


def used_bytes(steps: Steps) -> Floats:
    """What the budget counts: everything on the GPU at the peak, except the allocator's unused cache."""
    return peak_bytes(steps) + foreign_bytes(steps)


def peak_share(steps: Steps) -> float | None:
    return float(np.max(used_bytes(steps) / np.maximum(steps["capacity_bytes"], 1))) if len(steps) else None


def need_shares(steps: Steps) -> Floats:
    shares: Floats = (needed_bytes(steps) + foreign_bytes(steps)) / np.maximum(steps["capacity_bytes"], 1)
    return shares


def is_recomputed(steps: Steps) -> Mask:
    mask: Mask = steps["recomputed_blocks"] > 0
    return mask


def is_rescued(steps: Steps) -> Mask:
    mask: Mask = is_offloaded(steps) | is_recomputed(steps) | (steps["ooms"] > 0)
    return mask


def is_offloaded(steps: Steps) -> Mask:
    mask: Mask = steps["offloaded_bytes"] > 0
    return mask


def is_split(steps: Steps) -> Mask:
    mask: Mask = steps["pieces"] > 0
    return mask


def ran_whole(steps: Steps) -> Mask:
    """With no help of any kind. Only such a step's peak is what its batch needs."""
    mask: Mask = ~is_split(steps) & ~is_rescued(steps)
    return mask


def timed(steps: Steps) -> Steps:
    """The timed steps. The first also loads kernels, so it is left out."""
    chosen: Steps = steps[(steps["seconds"] > 0) & (steps["count"] > 0)]
    return chosen


class TrainingHistory:
    """A run and the runs that it resumed, over all ranks, as the columns that charts and tables share."""

    def __init__(self, runs: list[LoggedRun]) -> None:
        """``runs`` each have steps."""
        self.runs = runs
        self.ranks = [rank for run in runs for rank in run.ranks]
        steps = np.concatenate([rank.steps for rank in self.ranks])
        self.steps: Steps = steps[np.argsort(steps["time"], kind="stable")]
        self.unit = next(rank.unit for rank in reversed(self.ranks) if len(rank.steps))
        samplers = runs[-1].ranks[0].events["sampler"]
        self.buckets: Buckets | None = samplers[-1].buckets if samplers else None

    def events(self, kind: str) -> Iterator[Any]:
        return (event for rank in self.ranks for event in rank.events[kind])

    def rescues(self) -> tuple[Steps, Floats]:
        """The timed steps that were rescued, and an estimate of each one's seconds on an endless GPU.

        It takes time to grow with a step's own memory, as it did in the larger half of the steps that fitted. Where
        none has fitted, the estimates are NaN.
        """

        def own_bytes(steps: Steps) -> Floats:
            added: Floats = np.maximum(needed_bytes(steps) - steps["resting_bytes"], 1)
            return added

        rescued, usual = self.steps[is_rescued(self.steps) & (self.steps["seconds"] > 0)], timed(self.steps)
        if not len(usual := usual[ran_whole(usual)]):
            return rescued, np.full(len(rescued), nan)
        usual = usual[own_bytes(usual) >= np.median(own_bytes(usual))]
        return rescued, own_bytes(rescued) * np.median(usual["seconds"] / own_bytes(usual))

    def by_bucket(self) -> Iterator[tuple[int | None, str, Steps]]:
        """Each bucket's index, label and steps. Without a sampler, lengths are grouped by powers of two."""
        if self.buckets is not None:
            buckets = self.buckets
            matching = [r for r in self.ranks if any(s.buckets.edges == buckets.edges for s in r.events["sampler"])]
            steps = self.steps
            if len(matching) < len(self.ranks):  # A resumed run may have other buckets.
                steps = np.concatenate([rank.steps for rank in matching])
                steps = steps[np.argsort(steps["time"], kind="stable")]
            for bucket in range(len(buckets.edges) + 1):
                if (inside := steps["bucket"] == bucket).any():
                    yield bucket, buckets.label(bucket), steps[inside]
        else:
            powers = np.ceil(np.log2(np.maximum(self.steps["frames"], 1)))
            for power in np.unique(powers[np.isfinite(powers)]):
                yield None, f"to {2 ** int(power)} {self.unit}", self.steps[powers == power]

    def pace(self) -> list[str]:
        """The cost of new shapes and of retries on the last run's first rank. An ``end`` event covers every step."""
        rank = self.runs[-1].ranks[0]
        if rank.end is not None:
            return list(rank.end.pace)
        pace = Pace()
        for step in timed(rank.steps[ran_whole(rank.steps)]):
            step_bytes = step["batch_peak_bytes"] - step["resting_bytes"]
            pace.add(step["seconds"], step_bytes, is_new_shape=step["is_new_shape"] == 1, retried=step["retries"] > 0)
        return [f"Of those logged, {line}" for line in pace.summary()]
