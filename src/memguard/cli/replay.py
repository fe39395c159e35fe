"""``memguard replay``: run a dump through the user's model."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from traceback import print_exc
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.padding import Padding

from memguard.batches.signature import Signature
from memguard.cli.factory import find_factory
from memguard.cli.output import BAD_INPUT, NOTHING_FOUND, OK, JsonFlag, complain, one_line_errors, print_json
from memguard.errors import FileFormatError, MemGuardError
from memguard.log import plain
from memguard.memory.limits import parse_limit
from memguard.tools.report.facts import fact_grid
from memguard.units import counted, format_bytes

if TYPE_CHECKING:
    from memguard.formats.dump import Dump
    from memguard.tools.replay.bench import Bench
    from memguard.tools.replay.run import Replay
    from memguard.tools.replay.trials import Outcome

_MOST_NAMED = 12


def replay(
    path: Annotated[Path, typer.Argument(metavar="DUMP", help="An oom-*.pt file.")],
    model: Annotated[
        str,
        typer.Option(
            help="pkg.module:factory or file.py:factory. It takes nothing, and returns a LightningModule, "
            "(model, compute_loss) or (model, compute_loss, optimizer)."
        ),
    ],
    memory_limit: Annotated[str | None, typer.Option(help="A size or a GPU. By default, the dump's capacity.")] = None,
    precision: Annotated[str | None, typer.Option(help="Such as bf16-mixed. By default, the run's.")] = None,
    accumulate: Annotated[bool, typer.Option("--accumulate", help="As if the run accumulated gradients.")] = False,
    traceback: Annotated[bool, typer.Option("--traceback", help="Show where an error in the model arose.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a dump's batch through your model, and find the smallest subset of it that runs out of memory."""
    try:
        limit_bytes = None if memory_limit is None else parse_limit(memory_limit)
    except ValueError as error:
        complain(error)
        raise typer.Exit(BAD_INPUT) from None
    from memguard.tools.replay.run import replay_dump

    with one_line_errors():
        dump = _open(path)
    precision = precision or dump.incident.precision
    accumulate = accumulate or dump.incident.accumulate_grad_batches > 1
    with redirect_stdout(sys.stderr):  # What the model prints must not land in the JSON.
        with _blaming(f"--model {model} gave no model", traceback):
            bench = _bench(find_factory(model)(), dump, precision)
        with _blaming("the replay met an error that is no out-of-memory error of the device", traceback):
            result = replay_dump(dump, bench, limit_bytes=limit_bytes, accumulates=accumulate)
    if as_json:
        print_json(_record(dump, result))
    else:
        _print(dump, result)
    raise typer.Exit(NOTHING_FOUND if result.whole.fits else OK)


def _open(path: Path) -> "Dump":
    from memguard.formats.dump import open_dump

    if path.expanduser().is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give one dump; `memguard inspect {path}` lists them.")
    dump = open_dump(path)
    if dump.stored_batch is None:
        raise FileFormatError(
            f'{path} holds metadata only, so there is no batch to run. A dump has one with dump_contents="batch", '
            "if the error came in a step and max_dump_bytes leaves room."
        )
    return dump


def _bench(made: Any, dump: "Dump", precision: str) -> "Bench":
    from memguard.adapters.lightning.replay import LightningBench
    from memguard.tools.replay.bench import PlainBench

    return (PlainBench if isinstance(made, tuple) else LightningBench)(made, dump.incident, precision)


@contextmanager
def _blaming(what: str, with_traceback: bool) -> Iterator[None]:
    """The user's code may raise anything, and a script that parses its arguments on import exits."""
    try:
        yield
    except (MemGuardError, FileFormatError) as error:
        complain(error)
        raise typer.Exit(BAD_INPUT) from None
    except (Exception, SystemExit) as error:
        if with_traceback:
            print_exc()
        complain(f"{what} ({type(error).__name__}: {error}).{' --traceback shows where.' * (not with_traceback)}")
        raise typer.Exit(BAD_INPUT) from None


def _record(dump: "Dump", result: "Replay") -> dict[str, Any]:
    def subset(rows: tuple[int, ...] | None) -> dict[str, Any] | None:
        if not rows:
            return None
        return {"rows": rows, "ids": [result.examples[row].id for row in rows], **asdict(result.outcome_of(rows))}

    return {
        "path": str(dump.path),
        "cause": dump.diagnosis.cause,
        "device": result.device,
        "capacity_bytes": result.capacity_bytes,
        **asdict(result.whole),
        "smallest_failing": subset(result.smallest_failing),
        "largest_fitting": subset(result.largest_fitting),
        "runs": len(result.subsets) + 1,
        "footprint": asdict(result.footprint),
        "ballast_bytes": result.ballast_bytes,
        "notes": result.notes,
    }


def _print(dump: "Dump", result: "Replay") -> None:
    ballast = f" {format_bytes(result.ballast_bytes)} more stands for what else the run held."
    facts = {
        "Device": f"{result.device}, {format_bytes(result.capacity_bytes)}.",
        "Static": f"{result.footprint}.{ballast * (result.ballast_bytes > result.capacity_bytes // 1000)}",
        "Whole batch": f"{dump.signature or dump.outline} {_verdict(result.whole)}",
    }
    for label, rows in (("Smallest failing", result.smallest_failing), ("Largest fitting", result.largest_fitting)):
        if rows is not None:
            facts[label] = _subset(dump, result, rows) if rows else "None: even the cheapest example fails alone."
    facts |= {"Runs": str(len(result.subsets) + 1), "Note": " ".join(result.notes)}
    verdict = plain("fits", style="green") if result.whole.fits else plain("out of memory", style="red")
    console = Console()
    console.print(plain(f"{dump.path}: ", style="bold").append(verdict), soft_wrap=True)
    console.print(Padding(fact_grid(facts), (0, 0, 0, 2), expand=False))


def _subset(dump: "Dump", result: "Replay", rows: tuple[int, ...]) -> str:
    examples = [result.examples[row] for row in rows]
    names = [f"{row}" if e.id is None else f"{row} (id {e.id})" for row, e in zip(rows, examples, strict=True)]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    signature = Signature.holding(examples, dump.signature.unit if dump.signature else "frames")
    named = f"{counted(len(rows), 'example')}: row{'s' * (len(rows) > 1)} {', '.join(names[:_MOST_NAMED])}{more}"
    return f"{named}. {signature} {_verdict(result.outcome_of(rows))}"


def _verdict(outcome: "Outcome") -> str:
    peak = f"a peak of {format_bytes(outcome.peak_allocated_bytes)}"
    if outcome.needed_bytes is None:
        return f"fits, with {peak}."
    return f"fails in {outcome.phase} after {peak}, and needs at least {format_bytes(outcome.needed_bytes)}."
