"""``memguard report``: a run as one HTML page."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from memguard.cli.destination import checked_renewal
from memguard.cli.output import JsonFlag, complain, one_line_errors, print_json
from memguard.formats.files import atomic_write
from memguard.log import plain
from memguard.units import counted


def report(
    path: Annotated[Path, typer.Argument(metavar="DIR", help="The guard's dump_dir, its parent, or one run log.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The page. By default, report.html beside the logs.")
    ] = None,
    run: Annotated[int | None, typer.Option(min=1, help="Only this one of the folder's runs, counted from 1.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Draw a run's memory, OOMs, batch sizes and speed on one HTML page. The run may be live, or killed."""
    from memguard.formats.runlog import log_paths
    from memguard.tools.history import TrainingHistory, latest_training, read_runs, select_runs
    from memguard.tools.report.page import render_page
    from memguard.tools.report.summary import summarise

    problems: list[str] = []
    with one_line_errors():
        folder = log_paths(path)[0].parent
        output = checked_renewal(output or folder / "report.html", "an HTML page", _is_page)
        runs = select_runs(read_runs(path, problems.append), run, path)
        for problem in problems:
            complain(problem)
        training = TrainingHistory(chain) if (chain := latest_training(runs)) else None
        summary = summarise(runs, training)
        with atomic_write(output) as draft:
            draft.write_text(render_page(_title(folder), summary, training, problems), encoding="utf-8")
    if as_json:
        print_json({"page": str(output), **summary})
    else:
        _print(summary, output)


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1024).lstrip().lower().startswith(b"<!doctype html")


def _title(folder: Path) -> str:
    """The run's own name. A page gets passed around, so it does not give the whole path."""
    folder = folder.resolve()
    return folder.parent.name if folder.name == "memguard" else folder.name


def _print(summary: dict[str, Any], page: Path) -> None:
    from memguard.formats.runlog import Totals
    from memguard.records import read_record

    counts = read_record(Totals, summary).in_words()
    console = Console(soft_wrap=True)
    console.print(plain(f"{counted(len(summary['runs']), 'run')} ({summary['status']}): {counts}."))
    console.print(plain("Wrote ").append(plain(page, style="bold")))
