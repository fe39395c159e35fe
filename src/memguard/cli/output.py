"""What the commands' output shares: exit codes, text in the terminal, and care for the files that it would replace."""

import json
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn

import typer
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from memguard.log import clipped, plain

#: The command worked; it worked, and found no dump or no OOM; it could not read its input, or its arguments.
OK, NOTHING_FOUND, BAD_INPUT = 0, 1, 2


def show(text: str, style: str = "") -> None:
    Console().print(plain(text, style), soft_wrap=True)


def show_facts(where: object, verdict: Text, facts: Mapping[str, str], *more: RenderableType) -> None:
    """A headline, and under it a labelled line for each fact that is not empty."""
    grid, console = Table.grid(padding=(0, 2)), Console()
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for label in filter(facts.get, facts):
        grid.add_row(label, Text(clipped(facts[label], 2000)))
    console.print(plain(f"{where}: ", style="bold").append(verdict), soft_wrap=True)
    console.print(Padding(Group(grid, *more), (0, 0, 1, 2), expand=False))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def complain(problem: object) -> None:
    """On standard error, which leaves standard output to ``--json``."""
    Console(stderr=True).print(plain(f"memguard: {problem}"), soft_wrap=True)


def fail(problem: object, code: int = BAD_INPUT) -> NoReturn:
    complain(problem)
    raise typer.Exit(code)


def destination(path: Path, may_replace: Callable[[Path], bool], otherwise: str) -> Path:
    """``path``, if it may be written. A dump or a run log never may. ``otherwise`` says why another file stays."""
    from memguard.formats.runlog import PATTERN

    path = path.expanduser()
    target = path.resolve()
    if target.is_dir():
        fail(f"{path} is a folder. Give a file's name.")
    if target.suffix == ".pt" or target.match(PATTERN) or (target.is_file() and zipfile.is_zipfile(target)):
        fail(f"{path} could be a dump or a run log, so it is not written. Give another name.")
    if target.is_file() and target.stat().st_size and not may_replace(target):
        fail(f"{path} exists, and {otherwise}. Give another name.")
    return path
