"""A folder's run logs as runs, each with its ranks' steps and events."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import nan
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memguard.errors import FileFormatError
from memguard.formats.events import EVENTS, End, Start, Totals
from memguard.formats.records import read_record
from memguard.formats.runlog import Event, log_paths, read_events
from memguard.units import counted

#: A row for each logged step, with the columns below. What a step lacks is NaN.
Steps = NDArray[np.void]

_ALWAYS = (
    *("count", "step", "time", "resting_bytes", "batch_peak_bytes", "optimizer_peak_bytes", "peak_reserved_bytes"),
    *("outside_bytes", "other_process_bytes", "capacity_bytes", "target_bytes", "retries", "ooms", "pieces"),
)
_SOMETIMES = ("predicted_bytes", "bucket", "real_frames", "real_tokens", "seconds", "is_new_shape")
_SIZES = ("batch_size", "frames", "tokens")
_COLUMNS = np.dtype([(name, float) for name in (*_ALWAYS, *_SOMETIMES, *_SIZES, *(f"drawn_{s}" for s in _SIZES))])
_NO_SIZES = dict.fromkeys(_SIZES)


@dataclass
class RankRun:
    """One rank's part of one call of ``fit``, ``validate``, ``test`` or ``predict``."""

    start: Start
    #: The end of the run before it in the same file, whose counts it carries on if it used the same callback.
    earlier: End | None
    unit: str = "frames"
    #: By kind, as the records of ``evidence.events``.
    events: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    _values: "array[float]" = field(default_factory=lambda: array("d"))

    @property
    def steps(self) -> Steps:
        return np.frombuffer(self._values, dtype=_COLUMNS)

    @property
    def end(self) -> End | None:
        return next(iter(self.events["end"]), None)

    @property
    def totals(self) -> Totals:
        """Exact once the run has ended. Until then, what the log shows."""
        steps, end = self.steps, self.end
        first = int(steps["count"][0]) if len(steps) else end.steps if end else 0
        if end is not None:
            earlier = self.earlier if first and self.earlier and self.earlier.steps <= first else End()
            return Totals(**{name: getattr(end, name) - getattr(earlier, name) for name in vars(Totals())})
        failed = set(steps["count"][steps["ooms"] > 0].tolist())
        return Totals(
            steps=int(steps["count"][-1]) - first + 1 if len(steps) else 0,
            ooms=int(steps["ooms"].sum())
            + sum(o.stage != "train" or o.count not in failed for o in self.events["oom"]),
            splits=int(np.count_nonzero(steps["pieces"])),
            skipped_examples=sum(len(skip.examples) for skip in self.events["skip"]),
            allocator_retries=int(steps["retries"].sum()),
        )

    def add(self, event: Event) -> None:
        """Raises ``KeyError``, ``TypeError``, ``ValueError`` or ``OverflowError`` for a damaged event."""
        kind = event["event"]
        if kind == "step":  # Most of a log, so these go into columns without becoming records.
            signature, shape = event["signature"] or _NO_SIZES, event["shape"] or _NO_SIZES
            rest = [*map(event.get, _SOMETIMES), *[signature[s] for s in _SIZES], *[shape[s] for s in _SIZES]]
            self._values += array("d", [event[name] for name in _ALWAYS] + [nan if v is None else v for v in rest])
            self.unit = str(signature.get("unit", self.unit))
        elif kind in EVENTS:
            self.events[kind].append(read_record(EVENTS[kind], event))


@dataclass
class Run:
    #: From 1, in the order of their starts.
    number: int
    ranks: list[RankRun]

    @property
    def start(self) -> Start:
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


def read_runs(path: Path, warn: Callable[[str], None]) -> list[Run]:
    """A log that cannot be read gets a warning, unless none can."""
    parts: list[RankRun] = []
    errors: list[Exception] = []
    for log in log_paths(path):
        try:
            parts += list(_rank_runs(log, warn))
        except (FileFormatError, OSError) as error:
            errors.append(error)
    if not parts:
        raise errors[0] if errors else FileFormatError(f"{path} holds no run whose start can be read.")
    for problem in errors:
        warn(str(problem))
    return _matched(parts)


def latest_training(runs: list[Run]) -> list[Run]:
    """The last run that trained, after the runs that it resumed."""
    chain: list[Run] = []
    for run in runs:
        if run.first_step is not None:
            chain = [*chain, run] if run.first_step else [run]
    return chain


def _rank_runs(path: Path, warn: Callable[[str], None]) -> Iterator[RankRun]:
    current: RankRun | None = None
    damaged = 0
    for event in read_events(path):
        try:
            if event["event"] == "start":
                earlier, current = current.end if current else None, None
                yield (current := RankRun(read_record(Start, event), earlier))
            elif current is not None:
                current.add(event)
        except (KeyError, TypeError, ValueError, OverflowError):
            damaged += 1
    if damaged:
        warn(f"{path}: passed over {counted(damaged, 'damaged event')}.")


def _matched(parts: list[RankRun]) -> list[Run]:
    """The logs name no run, so a rank joins the like run that started nearest in time and still lacks it."""
    groups: list[list[RankRun]] = []
    for part in sorted(parts, key=lambda part: part.start.rank):
        start = part.start
        open_groups = [
            group
            for group in groups
            if group[-1].start.rank != start.rank
            and (group[0].start.stage, group[0].start.world_size) == (start.stage, start.world_size)
        ]
        if open_groups:
            min(open_groups, key=lambda group: abs(group[0].start.time - start.time)).append(part)
        else:
            groups.append([part])
    groups.sort(key=lambda group: group[0].start.time)
    return [Run(number, group) for number, group in enumerate(groups, 1)]
