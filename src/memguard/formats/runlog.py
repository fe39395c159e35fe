"""The run log: one JSON object a line, one file a rank, appended to by every run that uses the folder."""

import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from memguard.errors import FileFormatError

FORMAT, VERSION = "memguard-run", 1
PATTERN = "run-rank*.jsonl"

Event = dict[str, Any]

_FLUSH_SECONDS = 2.0


def is_logged(count: int) -> bool:
    """Whether an uneventful step goes in the log: the first 2,000 do, then about 2,000 for each tenfold."""
    return count % int(10 ** max(len(str(count // 2)) - 3, 0)) == 0


class RunLog:
    def __init__(self, folder: Path, rank: int, on_error: Callable[[OSError], None]) -> None:
        self.path = folder / f"run-rank{rank}.jsonl"
        self._on_error = on_error
        self._lines: list[str] = []
        self._flushed_at = 0.0
        self._is_line_open = True  # A killed run or a full disk may have left half a line.

    def start(self, **fields: Any) -> None:
        self.write("start", format=FORMAT, version=VERSION, **fields)

    def write(self, event: str, **fields: Any) -> None:
        now = time.time()
        self._lines.append(json.dumps({"event": event, "time": round(now, 3), **fields}, separators=(",", ":")))
        if event != "step" or now - self._flushed_at > _FLUSH_SECONDS:
            self._flushed_at = now
            self._flush()

    def _flush(self) -> None:
        text, self._lines = "\n".join(self._lines) + "\n", []
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                if self._is_line_open and file.tell():
                    file.seek(-1, os.SEEK_END)
                    text = text if file.read(1) == b"\n" else f"\n{text}"
                file.write(text.encode())
            self._is_line_open = False
        except OSError as error:
            self._is_line_open = True
            self._on_error(error)


def log_paths(path: Path) -> list[Path]:
    """The logs at ``path``, by rank. It may be one log, the guard's folder, or the Trainer's folder above that."""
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
    """Every whole event. A live or killed run ends in half a line, which is passed over."""
    has_start = False
    with path.open("rb") as file:
        for line in file:
            try:
                event = json.loads(line)
            except ValueError:
                continue
            if not isinstance(event, dict) or "event" not in event:
                continue
            if event["event"] == "start" and event.get("format") == FORMAT:
                has_start = True
                if event.get("version") != VERSION:
                    raise FileFormatError(
                        f"{path} has run log format {event.get('version')!r}, and this memguard reads {VERSION}. "
                        "Upgrade memguard, if the log is from a newer one."
                    )
            if has_start:
                yield event
    if not has_start:
        raise FileFormatError(f"{path} is not a memguard run log.")
