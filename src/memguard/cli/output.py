"""What every subcommand shares: exit codes, errors and JSON."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.console import Console

from memguard.errors import FileFormatError
from memguard.log import plain

#: The command worked.
OK = 0
#: The command worked, and found nothing: no dump in the folder, no OOM in the log or in the replay.
NOTHING_FOUND = 1
#: The input could not be read. Typer uses the same code for wrong arguments.
BAD_INPUT = 2

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def complain(problem: object) -> None:
    Console(stderr=True).print(plain(f"memguard: {problem}"), soft_wrap=True)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Turn a file that cannot be read or written into one line and ``BAD_INPUT``."""
    try:
        yield
    except (FileFormatError, OSError) as error:
        complain(error)
        raise typer.Exit(BAD_INPUT) from None
