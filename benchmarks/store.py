"""The folder of raw results. Each is a line of JSON, added as soon as it is known."""

import hashlib
import json
from pathlib import Path
from typing import Any

import memguard

Row = dict[str, Any]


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

    def report(self, name: str, row: Row, *unprinted: str) -> None:
        """Add the row, and print it but for its bulky keys."""
        self.add(name, row)
        print(json.dumps({key: value for key, value in row.items() if key not in unprinted}), flush=True)
