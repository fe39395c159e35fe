"""The run log: one JSON object a line, one file a rank, appended to by every run that uses the folder.

Each kind of event is one record, which the guard writes and the commands read. docs/report.md describes the fields.
An event names its run in ``run_id``, so jobs may share a file. Release 0.1 wrote none: there an event belongs to
the ``start`` before it.
"""

import hashlib
import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

from memguard.batches.signature import Example, Signature
from memguard.errors import FileFormatError
from memguard.memory.meter import Footprint
from memguard.planning.buckets import Buckets
from memguard.records import RUN_LOG_VERSION, check_version, stored
from memguard.units import MIB, counted

FORMAT = "memguard-run"
PATTERN = "run-rank*.jsonl"
DAMAGED = "damaged"
_LONGEST_LINE = 16 * MIB

Event = dict[str, Any]


@dataclass(frozen=True)
class StartEvent:
    """A run begins on one rank."""

    time: float
    stage: str
    rank: int
    world_size: int
    device: str
    capacity_bytes: int
    memory_fraction: float
    versions: dict[str, str] = field(default_factory=dict)
    #: Of this rank's run, of all ranks' launch, and of this rank's process. ``RunLog.start`` fills them in.
    run_id: str | None = None
    job_id: str | None = None
    process_id: str | None = None


@dataclass(frozen=True)
class SamplerEvent:
    """The guard starts to steer a sampler."""

    name: str
    buckets: Buckets
    #: As ``Plan.to_dict`` gave it, like that of a ``PlanEvent``.
    plan: Any
    #: The fields of the user's constraint, and how many samplers the DataLoader drew from.
    constraint: dict[str, Any] = field(default_factory=dict)
    samplers: int = 1


@dataclass
class StepRecord:
    """One training batch, as it went. Each step makes one, and a frozen record takes five times as long to make."""

    #: The guard's own count of batches, from 0, and the loop's count of optimizer steps.
    count: int
    step: int
    signature: Signature | None
    resting_bytes: int
    #: The peak of forward and backward, of the optimizer's step, and of the allocator's holdings in either.
    batch_peak_bytes: int
    optimizer_peak_bytes: int
    peak_reserved_bytes: int
    #: What was expected of forward and backward before the step ran.
    predicted_bytes: int | None
    outside_bytes: int
    other_process_bytes: int
    capacity_bytes: int
    target_bytes: int
    retries: int = 0
    ooms: int = 0
    #: 0 for a batch that ran whole.
    pieces: int = 0
    #: From the sampler: its bucket, the padded shape in its units, and the frames and tokens without padding.
    bucket: int | None = None
    shape: Signature | None = None
    real_frames: int = 0
    real_tokens: int = 0
    #: The most that it kept on the host at once.
    offloaded_bytes: int = 0
    #: How many calls of blocks it recomputed.
    recomputed_blocks: int = 0
    #: What it would have peaked at on an endless GPU. The peaks above are what was on this one. 0 in older logs.
    needed_bytes: int = 0
    time: float = field(default_factory=time.time)
    #: The device tells a step's time a little later, and these are filled in then.
    seconds: float | None = None
    is_new_shape: bool | None = None

    @property
    def was_rescued(self) -> bool:
        return bool(self.offloaded_bytes or self.recomputed_blocks)

    @property
    def peak_allocated_bytes(self) -> int:
        return max(self.batch_peak_bytes, self.optimizer_peak_bytes)

    @property
    def share(self) -> float:
        """How full the GPU was at the peak, counting all that was on it but the allocator's idle cache."""
        return (self.peak_allocated_bytes + self.outside_bytes + self.other_process_bytes) / self.capacity_bytes


@dataclass(frozen=True)
class OomEvent:
    """A batch did not fit, whether that was predicted or not."""

    count: int
    step: int
    stage: str
    phase: str
    signature: Signature | None
    needed_bytes: int
    cause: str
    evidence: str
    remedy: str
    outcome: str
    dump: str | None = None
    bucket: int | None = None
    candidates: tuple[str, ...] = ()
    culprits: tuple[int, ...] = ()


@dataclass(frozen=True)
class PlanEvent:
    """The plan changes."""

    step: int
    reason: str
    #: Each bucket's typical batch size.
    before: tuple[int, ...]
    after: tuple[int, ...]
    plan: Any
    count: int = 0

    @property
    def moved(self) -> list[tuple[int, int, int]]:
        """Each bucket that changed, with its size before and after."""
        return [(b, old, new) for b, (old, new) in enumerate(zip(self.before, self.after, strict=False)) if old != new]


@dataclass(frozen=True)
class SkipEvent:
    """Examples are left out."""

    step: int
    stage: str
    how: str
    examples: tuple[Example, ...]


@dataclass(frozen=True)
class NoticeEvent:
    """The guard warns or informs."""

    step: int
    kind: str
    text: str


@dataclass
class Totals:
    """The counts that the guard keeps, and that the report adds up over runs and ranks."""

    #: Training batches, whether whole or in micro-batches.
    steps: int = 0
    #: Steps that passed the GPU's capacity without that being predicted, survived or not.
    ooms: int = 0
    #: Batches run in micro-batches.
    splits: int = 0
    skipped_examples: int = 0
    allocator_retries: int = 0
    #: Steps that used the host reserve.
    offloads: int = 0
    #: Those that the split training batches ran as.
    microbatches: int = 0
    #: Steps with recomputed blocks.
    recomputes: int = 0

    def in_words(self) -> str:
        counts = [counted(self.steps, "step"), counted(self.ooms, "OOM")]
        counts += [f"{self.recomputes} recomputed"] * bool(self.recomputes)
        counts += [f"{self.offloads} offloaded"] * bool(self.offloads)
        counts += [f"{counted(self.splits, 'batch', 'batches')} split"] * bool(self.splits)
        counts += [f"{counted(self.skipped_examples, 'example')} skipped"] * bool(self.skipped_examples)
        return ", ".join(counts)


@dataclass
class Stats(Totals):
    """This rank's counts."""

    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    examples: int = 0
    plan_changes: int = 0


@dataclass
class EndEvent(Stats):
    """A run ends. The counts are over all the runs of its guard."""

    failed: bool = False
    pace: tuple[str, ...] = ()


#: By the word in ``event``. A reader treats starts and steps apart.
EVENTS: dict[str, type] = {
    "end": EndEvent,
    "footprint": Footprint,
    "notice": NoticeEvent,
    "oom": OomEvent,
    "plan": PlanEvent,
    "sampler": SamplerEvent,
    "skip": SkipEvent,
}
_KINDS = {record: kind for kind, record in EVENTS.items()} | {StartEvent: "start", StepRecord: "step"}
#: The latest of each is written again if the file loses them, because readers need them to interpret later events.
_HEADER = "start", "footprint", "sampler", "plan"


def is_logged(count: int) -> bool:
    """Whether an uneventful step goes in the log: the first 2,000 do, then about 2,000 for each tenfold."""
    return count % int(10 ** max(len(str(count // 2)) - 3, 0)) == 0


class RunLog:
    """Writes the events of one run on one rank. It raises nothing: whatever goes wrong is given to ``on_error``."""

    def __init__(self, folder: Path, rank: int, on_error: Callable[[Exception], None]) -> None:
        self.path = folder / f"run-rank{rank}.jsonl"
        self._on_error, self._run_id = on_error, secrets.token_hex(6)
        self._header: dict[str, bytes] = {}
        self._start_offset = 0

    def start(self, **fields: Any) -> None:
        """Takes the fields of a ``StartEvent`` other than its time and its ids."""
        process_id = _digest(socket.gethostname(), os.getpid())
        self.write(StartEvent(time.time(), **fields, run_id=self._run_id, job_id=_job_id(), process_id=process_id))

    def write(self, *records: object) -> None:
        try:
            lines = list(map(self._line, records))
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                self._append(file, lines)
        except Exception as error:
            self._on_error(error)

    def _line(self, record: object) -> bytes:
        kind = _KINDS[type(record)]
        event = {"event": kind, "time": round(time.time(), 3), "run_id": self._run_id, **stored(record)}
        if kind == "start":
            event |= {"format": FORMAT, "version": RUN_LOG_VERSION}
        # Unlike pydantic, json can write the surrogates that an id from an undecodable file name holds.
        line = json.dumps(event, separators=(",", ":")).encode() + b"\n"
        if kind == "sampler":
            self._header.pop("plan", None)
        if kind in _HEADER:
            self._header[kind] = line
        return line

    def _append(self, file: IO[bytes], lines: list[bytes]) -> None:
        start = self._header.get("start", b"")
        file.seek(self._start_offset)
        has_start = file.read(len(start)) == start
        if not has_start:  # The run has just begun, or its file was deleted or emptied.
            lines = [*(line for line in self._header.values() if line not in lines), *lines]
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        if file.read(1) not in (b"", b"\n"):  # A killed run or a full disk left half a line.
            lines = [b"\n", *lines]
        data = b"".join(lines)
        file.write(data)  # In one call, so that another job's lines cannot land inside ours.
        file.flush()
        if not has_start:
            self._start_offset = file.tell() - len(data) + data.index(start)


def _job_id() -> str:
    """The same on all ranks without a collective. Two running jobs cannot share a rendezvous address."""
    address = os.environ.get("MASTER_ADDR", "localhost")
    host = socket.gethostname() if address in ("localhost", "127.0.0.1", "::1") else address
    return _digest(host, *map(os.environ.get, ("MASTER_PORT", "SLURM_JOB_ID")))


def _digest(*parts: object) -> str:
    """Logs get passed around, so they hold no host names."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def log_paths(path: Path) -> list[Path]:
    """The logs at ``path``, by rank. It may be one log, the guard's folder, or the folder above that."""
    path = path.expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise FileNotFoundError(f"{path} does not exist.")
    paths = list(path.glob(PATTERN)) or list((path / "memguard").glob(PATTERN))
    if not paths:
        raise FileFormatError(f"{path} holds no run log ({PATTERN}). Give the guard's dump_dir.")
    return sorted(paths, key=lambda log: (len(log.name), log.name))


def read_events(path: Path) -> Iterator[Event]:
    """Every event, or ``DAMAGED`` for a line that is no JSON. A live or killed run's last half line is ignored."""
    has_start = False
    with path.open("rb", buffering=MIB) as file:
        for line in iter(partial(file.readline, _LONGEST_LINE), b""):
            try:
                # A host that crashed may have left a run of zero bytes, which the next event follows at once.
                event = json.loads(line[line.rfind(b"\0") + 1 :])
            except (ValueError, RecursionError):
                event = {"event": DAMAGED} if line.endswith(b"\n") and line.strip(b"\0\r\n\t ") else None
            if not isinstance(event, dict) or not isinstance(event.get("event"), str):
                continue
            if event["event"] == "start" and event.get("format") == FORMAT:
                has_start = True
                check_version(event.get("version"), RUN_LOG_VERSION, path)
            if has_start:
                yield event
    if not has_start:
        raise FileFormatError(f"{path} is not a memguard run log.")
