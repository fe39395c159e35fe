"""``memguard explain``: diagnose the OOMs in any training log."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Annotated

import typer
from rich.console import Console
from rich.padding import Padding

from memguard.cli.output import BAD_INPUT, NOTHING_FOUND, OK, JsonFlag, complain
from memguard.diagnostics.explain import LoggedError, explain_log
from memguard.errors import FileFormatError
from memguard.log import plain
from memguard.tools.report.facts import fact_grid


def explain(
    logs: Annotated[list[str], typer.Argument(metavar="LOG...", help="Log files, or - for standard input.")],
    as_json: JsonFlag = False,
    limit: Annotated[int, typer.Option(min=0, help="Show this many errors in full. JSON has them all.")] = 20,
) -> None:
    """Diagnose each out-of-memory error in a training log. The run need not have used memguard."""
    unreadable: list[str] = []
    errors = _read(logs, unreadable)
    count = _print_json(errors) if as_json else _print_text(errors, limit)
    if unreadable:
        raise typer.Exit(BAD_INPUT)
    if not count and not as_json:
        print("No out-of-memory error found.")
    raise typer.Exit(OK if count else NOTHING_FOUND)


def _read(logs: list[str], unreadable: list[str]) -> Iterator[tuple[str, LoggedError]]:
    """A log that cannot be read is added to ``unreadable``, and does not keep the others from being read."""
    for log in logs:
        name = "<stdin>" if log == "-" else log
        try:
            with nullcontext(sys.stdin.buffer) if log == "-" else open(log, "rb") as stream:
                for error in explain_log(stream, name, warn=complain):
                    yield name, error
        except (FileFormatError, OSError) as problem:
            complain(problem)
            unreadable.append(log)


def _print_json(errors: Iterable[tuple[str, LoggedError]]) -> int:
    """Write the list as it is found, one object a line, since it may not fit in memory."""
    count = 0
    sys.stdout.write("[")
    for count, (log, error) in enumerate(errors, 1):
        diagnosis = error.diagnosis
        record = {
            "log": log,
            "line": error.line_number,
            "rank": error.rank,
            "cause": diagnosis.cause,
            "candidates": diagnosis.candidates,
            "kind": error.kind.value,
            "message": error.excerpt,
            "figures": vars(error.figures),
            "evidence": diagnosis.evidence,
            "remedy": diagnosis.remedy,
        }
        sys.stdout.write(("\n" if count == 1 else ",\n") + json.dumps(record))
    print("\n]" if count else "]")
    return count


def _print_text(errors: Iterable[tuple[str, LoggedError]], limit: int) -> int:
    console = Console()
    causes: Counter[str] = Counter()
    count = 0
    for count, (log, error) in enumerate(errors, 1):
        causes[error.diagnosis.cause] += 1
        if count <= limit:
            _print_error(console, log, error)
    if count > min(1, limit):
        tally = ", ".join(f"{times:,} {cause}" for cause, times in causes.most_common())
        console.print(plain(f"{count:,} in all: {tally}.", style="bold"))
    if count > limit:
        console.print(plain(f"{count - limit:,} not shown. Raise --limit, or use --json."))
    return count


def _print_error(console: Console, log: str, error: LoggedError) -> None:
    diagnosis = error.diagnosis
    rank = "" if error.rank is None else f", rank {error.rank}"
    headline = plain(f"{log}:{error.line_number}{rank}: ", style="bold").append(diagnosis.cause, style="red")
    rows = {
        "Message": error.excerpt,
        "Evidence": diagnosis.evidence,
        "Candidates": ", ".join(diagnosis.candidates),
        "Remedy": diagnosis.remedy,
    }
    console.print(headline, soft_wrap=True)
    console.print(Padding(fact_grid(rows), (0, 0, 1, 2), expand=False))
