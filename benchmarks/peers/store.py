"""The folder of raw results. Each is a line of JSON, added as soon as it is known."""

import json
import platform
import zlib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lhotse
import pytorch_lightning as pl
import torch

from benchmarks.peers.cases import Setting, corpus_of

Row = dict[str, Any]


def conditions_of(setting: Setting, card: str) -> Row:
    """All that a peer's tuning depends on."""
    versions = {package.__name__: str(package.__version__) for package in (torch, pl, lhotse)}
    return {
        **asdict(setting),
        "lengths": Path(setting.lengths).name,
        "lengths_checksum": zlib.crc32(corpus_of(setting).lengths.tobytes()),
        "card": card,
        "versions": {"python": platform.python_version(), **versions},
    }


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        #: What the guard and the failed runs printed.
        self.log = folder / "output.log"

    def results(self) -> list[Row]:
        return self._read("results")

    def add_result(self, row: Row) -> None:
        self._add("results", row)

    def tunings(self) -> list[Row]:
        return self._read("tuning")

    def add_tuning(self, row: Row) -> None:
        self._add("tuning", row)

    def hostile_runs(self) -> list[Row]:
        return self._read("hostile")

    def add_hostile(self, row: Row) -> None:
        self._add("hostile", row)

    def _read(self, name: str) -> list[Row]:
        path, rows = self.folder / f"{name}.jsonl", []
        for line in path.read_text().splitlines() if path.exists() else ():
            with suppress(json.JSONDecodeError):  # A run that was cut off may have left half a line.
                rows.append(json.loads(line))
        return rows

    def _add(self, name: str, row: Row) -> None:
        path = self.folder / f"{name}.jsonl"
        is_line_open = path.exists() and not path.read_bytes().endswith(b"\n")
        with path.open("a") as file:
            file.write("\n" * is_line_open + json.dumps(row, separators=(",", ":")) + "\n")
