"""``memguard explain``: the OOMs in any training log, for people and for scripts."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from memguard.cli.output import BAD_INPUT, NOTHING_FOUND, OK, complain, show, show_facts
from memguard.diagnostics.explain import LoggedError, explain_log
from memguard.errors import FileFormatError
from memguard.formats.runlog import PATTERN
from memguard.log import plain


def explain_logs(logs: list[str], limit: int, *, as_json: bool) -> int:
    """Returns the exit code. Errors are printed as they are found, since all of them may not fit in memory."""
    causes, unreadable, count = Counter[str](), list[str](), 0
    for count, (log, error) in enumerate(_read(logs, unreadable), 1):
        causes[error.diagnosis.cause] += 1
        if as_json:
            sys.stdout.write(("[\n" if count == 1 else ",\n") + json.dumps(_record(log, error)))
        elif count <= limit:
            _show(log, error)
    if as_json:
        print("\n]" if count else "[]")
    elif count > min(1, limit):
        show(f"{count:,} in all: {', '.join(f'{times:,} {cause}' for cause, times in causes.most_common())}.", "bold")
        if count > limit:
            show(f"{count - limit:,} not shown. Raise --limit, or use --json.")
    elif not count and not unreadable:
        show("No out-of-memory error found.")
    return BAD_INPUT if unreadable else OK if count else NOTHING_FOUND


def _read(logs: list[str], unreadable: list[str]) -> Iterator[tuple[str, LoggedError]]:
    """A log that cannot be read is added to ``unreadable``, and does not keep the others from being read."""
    for log in logs:
        name = "<stdin>" if log == "-" else log
        if Path(log).match(PATTERN):
            complain(f"{log} is the guard's run log, which holds no error messages. `memguard report` lists its OOMs.")
        try:
            with nullcontext(sys.stdin.buffer) if log == "-" else open(log, "rb") as stream:
                yield from ((name, error) for error in explain_log(stream, name, warn=complain))
        except (FileFormatError, OSError) as problem:
            complain(problem)
            unreadable.append(log)


def _record(log: str, error: LoggedError) -> dict[str, object]:
    place = {"log": log, "line": error.line_number, "rank": error.rank}
    diagnosis = {key: value for key, value in vars(error.diagnosis).items() if key != "culprits"}
    return {**place, **diagnosis, "kind": error.kind.value, "message": error.excerpt, "figures": vars(error.figures)}


def _show(log: str, error: LoggedError) -> None:
    diagnosis, rank = error.diagnosis, "" if error.rank is None else f", rank {error.rank}"
    facts = {"Message": error.excerpt, "Evidence": diagnosis.evidence}
    facts |= {"Candidates": ", ".join(diagnosis.candidates), "Remedy": diagnosis.remedy}
    show_facts(f"{log}:{error.line_number}{rank}", plain(diagnosis.cause, "red"), facts)
