"""``memguard inspect``: what a dump says."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from memguard.cli.destination import checked_destination
from memguard.cli.output import BAD_INPUT, NOTHING_FOUND, JsonFlag, complain, one_line_errors, print_json
from memguard.errors import FileFormatError
from memguard.log import plain

if TYPE_CHECKING:
    from memguard.formats.dump import Dump


def inspect(
    paths: Annotated[list[Path], typer.Argument(metavar="DUMP|DIR...", help="Dumps, or folders that hold them.")],
    as_json: JsonFlag = False,
    top: Annotated[int, typer.Option(min=0, help="Show this many examples, and every culprit. JSON has all.")] = 10,
    traceback: Annotated[bool, typer.Option("--traceback", help="Show the whole error.")] = False,
    manifest: Annotated[Path | None, typer.Option(help="Write the culprits' cuts to this .jsonl(.gz).")] = None,
    ids: Annotated[Path | None, typer.Option(help="Write the culprits' ids to this file, one a line.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace those files if they exist.")] = False,
) -> None:
    """Show what failed, why, and which examples are to blame."""
    from memguard.cli.culprits import CulpritFiles
    from memguard.tools.report.dumps import dump_record, dump_view

    with one_line_errors():
        manifest, ids = (path and checked_destination(path, may_replace=force) for path in (manifest, ids))
        files = CulpritFiles(manifest, ids)
    console, records, causes = Console(), [], Counter[str]()
    unreadable: list[Path] = []
    for dump in _dumps(paths, unreadable):
        causes[dump.diagnosis.cause] += 1
        files.add(dump)
        if as_json:
            records.append(dump_record(dump))
        else:
            console.print(dump_view(dump, most_examples=top, with_traceback=traceback))

    if as_json:
        print_json(records)
    elif causes.total() > 1:
        tally = ", ".join(f"{times} {cause}" for cause, times in causes.most_common())
        console.print(plain(f"{causes.total()} dumps: {tally}.", style="bold"))
    elif not causes and not unreadable:
        print("No dump found.")
    with one_line_errors():
        code = files.write() if causes else NOTHING_FOUND
    raise typer.Exit(BAD_INPUT if unreadable else code)


def _dumps(paths: list[Path], unreadable: list[Path]) -> Iterator["Dump"]:
    """One at a time, since each holds a batch. What cannot be read is added to ``unreadable``."""
    from memguard.formats.dump import open_dump

    for path in (path for given in paths for path in _files(given.expanduser())):
        try:
            yield open_dump(path)
        except (FileFormatError, OSError) as error:
            complain(error)
            unreadable.append(path)


def _files(path: Path) -> list[Path]:
    """In the order of their steps."""
    from memguard.formats.files import DUMP_PATTERN

    if not path.is_dir():
        return [path]
    found = [*path.glob(DUMP_PATTERN), *(path / "memguard").glob(DUMP_PATTERN)]
    return sorted(found, key=lambda file: [(len(part), part) for part in file.stem.split("-")])
