"""The run log: one JSON object a line, one file a rank, appended to by every run that uses the folder.

Each event names its run in ``run_id``, so jobs may share a file. Release 0.1 wrote none: there an event belongs to
the ``start`` before it.
"""

import hashlib
import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import IO, Any, Concatenate, ParamSpec

from pydantic_core import to_json

from memguard.batches.signature import Example
from memguard.errors import FileFormatError
from memguard.formats.causes import Diagnosis
from memguard.formats.incident import Incident
from memguard.formats.versions import RUN_LOG_VERSION, check_version
from memguard.memory.meter import Footprint
from memguard.planning.buckets import Buckets
from memguard.planning.plan import Plan
from memguard.records import as_builtin, stored
from memguard.units import MIB

FORMAT = "memguard-run"
PATTERN = "run-rank*.jsonl"
DAMAGED = "damaged"

Event = dict[str, Any]
P = ParamSpec("P")

_FLUSH_SECONDS = 2.0
_LONGEST_LINE = 16 * MIB
#: The latest of each is written again if the file loses them, because readers need them to interpret later events.
_HEADER_EVENTS = ("start", "footprint", "sampler", "plan")


def is_logged(count: int) -> bool:
    """Whether an uneventful step goes in the log: the first 2,000 do, then about 2,000 for each tenfold."""
    return count % int(10 ** max(len(str(count // 2)) - 3, 0)) == 0


def _within_boundary(method: Callable[Concatenate["RunLog", P], None]) -> Callable[Concatenate["RunLog", P], None]:
    @wraps(method)
    def call(log: "RunLog", /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            method(log, *args, **kwargs)
        except Exception:
            with log._boundary():
                raise

    return call


class RunLog:
    """Writes one rank's events. Steps are buffered for two seconds.

    A failed write goes to ``on_error``. Any other error is raised inside ``boundary()``, which may pass over it.
    """

    def __init__(
        self,
        folder: Path,
        rank: int,
        on_error: Callable[[OSError], None],
        boundary: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.path = folder / f"run-rank{rank}.jsonl"
        self._on_error, self._boundary = on_error, boundary
        self._run_id: str | None = None
        self._header: dict[str, bytes] = {}
        self._start_offset = 0
        self._pending: list[bytes] = []
        self._flushed_at = 0.0

    @_within_boundary
    def start(
        self,
        *,
        stage: str,
        rank: int,
        world_size: int,
        device: str,
        capacity_bytes: int,
        memory_fraction: float,
        versions: dict[str, str],
    ) -> None:
        self._run_id, self._header = secrets.token_hex(6), {}
        self.write(
            "start",
            format=FORMAT,
            version=RUN_LOG_VERSION,
            stage=stage,
            rank=rank,
            world_size=world_size,
            device=device,
            capacity_bytes=capacity_bytes,
            memory_fraction=memory_fraction,
            versions=versions,
            job_id=_job_id(),
            process_id=_digest(socket.gethostname(), os.getpid()),
        )

    @_within_boundary
    def sampler(self, /, name: str, buckets: Buckets, plan: Plan, **details: Any) -> None:
        self.write("sampler", name=name, buckets=stored(buckets), plan=plan.to_dict(), **details)

    @_within_boundary
    def footprint(self, footprint: Footprint) -> None:
        self.write("footprint", **stored(footprint))

    @_within_boundary
    def step(self, record: object, *, seconds: float | None, is_new_shape: bool | None) -> None:
        """``record`` is a ``StepRecord``. This runs at every step, so it is encoded in one call."""
        now = time.time()
        event = {"event": "step", "time": round(now, 3), "run_id": self._run_id, **vars(record)}
        event["seconds"], event["is_new_shape"] = seconds, is_new_shape
        self._pending.append(to_json(event, fallback=as_builtin) + b"\n")
        if now - self._flushed_at > _FLUSH_SECONDS:
            self._flush()

    @_within_boundary
    def oom(
        self,
        incident: Incident,
        diagnosis: Diagnosis,
        *,
        count: int,
        bucket: int | None,
        outcome: str,
        dump: Path | None,
    ) -> None:
        self.write(
            "oom",
            count=count,
            step=incident.step,
            stage=incident.stage,
            phase=incident.phase,
            signature=incident.signature and stored(incident.signature),
            bucket=bucket,
            needed_bytes=incident.memory.needed_bytes,
            **stored(diagnosis),
            outcome=outcome,
            dump=dump and dump.name,
        )

    @_within_boundary
    def plan(
        self, plan: Plan, *, count: int, step: int, reason: str, before: Sequence[int], after: Sequence[int]
    ) -> None:
        self.write("plan", count=count, step=step, reason=reason, before=before, after=after, plan=plan.to_dict())

    @_within_boundary
    def skip(self, examples: Iterable[Example], *, step: int, stage: str, how: str) -> None:
        rows = [{"id": example.id, "frames": example.frames, "tokens": example.tokens} for example in examples]
        self.write("skip", step=step, stage=stage, how=how, examples=rows)

    @_within_boundary
    def notice(self, kind: str, text: str, *, step: int) -> None:
        self.write("notice", step=step, kind=kind, text=text)

    @_within_boundary
    def end(self, stats: object, *, failed: bool, pace: Sequence[str]) -> None:
        self.write("end", **stored(stats), failed=failed, pace=pace)

    def write(self, event: str, **fields: Any) -> None:
        fields = {"event": event, "time": round(time.time(), 3), "run_id": self._run_id, **fields}
        # Unlike pydantic, json can write the surrogates that an id from an undecodable file name holds.
        line = json.dumps(fields, separators=(",", ":"), default=as_builtin).encode() + b"\n"
        self._pending.append(line)
        if event == "sampler":
            self._header.pop("plan", None)
        if event in _HEADER_EVENTS:
            self._header[event] = line
        self._flush()

    def _flush(self) -> None:
        self._flushed_at, lines, self._pending = time.time(), self._pending, []
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                self._append(file, lines)
        except OSError as error:
            self._on_error(error)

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
