"""The folder of raw results. Each is a line of JSON, added as soon as it is known, and tables are made of them."""

import hashlib
import json
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import memguard

Row = dict[str, Any]


def provenance() -> Row:
    """What tells this run from the others, and this version of memguard's source from another, committed or not."""
    paths = sorted(Path(memguard.__file__).parent.rglob("*.py"))
    source = hashlib.sha256(b"".join(path.read_bytes() for path in paths))
    return {"run": uuid.uuid4().hex[:8], "source": source.hexdigest()[:12]}


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def print_tables(tables: dict[str, str]) -> None:
    for table in tables.values():
        print(f"\n{table}", flush=True)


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


#: The results behind the figures in the docs.
PUBLISHED = Store(Path(__file__).parent / "results")
