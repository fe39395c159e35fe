"""The folder of raw results. Each is a line of JSON, added as soon as it is known."""

import hashlib
import json
import platform
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lhotse
import pytorch_lightning as pl
import torch

import memguard
from benchmarks.peers.cases import Setting, corpus_of

Row = dict[str, Any]


def conditions_of(setting: Setting, gpu: str) -> Row:
    """All that a peer's tuning depends on."""
    versions = {package.__name__: str(package.__version__) for package in (torch, pl, lhotse)}
    return {
        **asdict(setting),
        "lengths": Path(setting.lengths).name,
        "lengths_checksum": zlib.crc32(corpus_of(setting).lengths.tobytes()),
        "gpu": gpu,
        "versions": {"python": platform.python_version(), **versions},
    }


def source_checksum() -> str:
    """Tells one version of memguard's source from another, committed or not."""
    paths = sorted(Path(memguard.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


class Store:
    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"{folder} is a file. Give a folder for the results.")
        self._folder = folder
        #: What the guard and the failed runs printed.
        self.log = folder / "output.log"

    def read(self, name: str) -> list[Row]:
        path = self._folder / f"{name}.jsonl"
        try:
            return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
        except ValueError as error:
            raise ValueError(f"{path} is damaged, or was cut off. Delete the line at fault: {error}") from None

    def add(self, name: str, row: Row) -> None:
        with (self._folder / f"{name}.jsonl").open("a") as file:
            file.write(json.dumps(row, separators=(",", ":")) + "\n")
