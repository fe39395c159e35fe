"""``memguard replay``: from its arguments to a replay, and from that to text or JSON."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from traceback import print_exc
from typing import Any

from memguard.batches.signature import Signature
from memguard.cli.output import fail, show_facts
from memguard.errors import FileFormatError, MemGuardError
from memguard.formats.dump import open_dump
from memguard.log import plain
from memguard.tools.lightning_replay import lightning_loop
from memguard.tools.replay import Outcome, Replay, Rows, plain_loop
from memguard.units import counted, format_bytes, parse_limit

_MOST_NAMED = 12


def replay_dump(
    path: Path, factory: str, limit: str | None, precision: str | None, *, accumulates: bool, with_traceback: bool
) -> Replay:
    try:
        limit_bytes = None if limit is None else parse_limit(limit)
    except ValueError as error:
        fail(error)
    if path.expanduser().is_dir():
        fail(f"{path} is a folder. Give one dump; `memguard inspect {path}` lists them.")
    if (dump := open_dump(path)).stored_batch is None:
        fail(
            f'{path} holds metadata only, so there is no batch to run. A dump has one with dump_contents="batch", '
            "if the error came in a step and max_dump_bytes leaves room."
        )
    with redirect_stdout(sys.stderr):  # What the model prints must not land in the JSON.
        with _blaming(f"--model {factory} gave no model", with_traceback):
            made = _call_factory(factory)
        with _blaming("the replay met an error that is no out-of-memory error of the device", with_traceback):
            loop = plain_loop if isinstance(made, tuple) else lightning_loop
            replay = Replay(dump, limit_bytes, accumulates=accumulates or dump.incident.accumulate_grad_batches > 1)
            replay.run_in(partial(loop, made, dump, precision or dump.incident.precision))
    return replay


def _call_factory(reference: str) -> Any:
    source, _, name = reference.strip().rpartition(":")
    if not source or not name:
        raise ValueError("give pkg.module:factory or file.py:factory")
    sys.path.insert(0, str(Path.cwd()))
    factory = attrgetter(name)(_import_file(Path(source)) if source.endswith(".py") else import_module(source))
    if hasattr(factory, "named_parameters") and not isinstance(factory, type):
        raise TypeError(f"{name} is a model. Give a function that takes no arguments and returns it")
    return factory()


def _import_file(path: Path) -> object:
    """Under its own name where that is free, since a dump finds a batch's classes by their module's name."""
    path, name = path.expanduser().resolve(), path.stem if path.stem not in sys.modules else f"_memguard_{path.stem}"
    spec: Any = spec_from_file_location(name, path)
    sys.path.insert(0, str(path.parent))
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _blaming(what: str, with_traceback: bool) -> Iterator[None]:
    """The user's code may raise anything, and a script that parses its arguments on import exits."""
    try:
        yield
    except (MemGuardError, FileFormatError):
        raise
    except (Exception, SystemExit) as error:
        if with_traceback:
            print_exc()
        fail(f"{what} ({type(error).__name__}: {error}).{'' if with_traceback else ' --traceback shows where.'}")


def replay_record(replay: Replay) -> dict[str, Any]:
    def subset(rows: Rows) -> dict[str, Any] | None:
        ids, outcome = [replay.examples[row].id for row in rows], replay.subsets.get(rows, replay.whole)
        return {"rows": rows, "ids": ids, **asdict(outcome)} if rows else None

    return {
        "path": str(replay.dump.path),
        "cause": replay.dump.diagnosis.cause,
        "device": replay.device,
        "capacity_bytes": replay.capacity_bytes,
        **asdict(replay.whole),
        "smallest_failing": subset(replay.smallest_failing),
        "largest_fitting": subset(replay.largest_fitting),
        "runs": len(replay.subsets) + 1,
        "footprint": asdict(replay.footprint),
        "ballast_bytes": replay.ballast_bytes,
        "notes": replay.notes,
    }


def show_replay(replay: Replay) -> None:
    dump, ballast = replay.dump, f" {format_bytes(replay.ballast_bytes)} more stands for what else the run held."
    facts = {
        "Device": f"{replay.device}, {format_bytes(replay.capacity_bytes)}.",
        "Static": f"{replay.footprint}.{ballast if replay.ballast_bytes > replay.capacity_bytes // 1000 else ''}",
        "Whole batch": f"{dump.signature or dump.outline} {_verdict(replay.whole)}",
        "Smallest failing": _subset(replay, replay.smallest_failing) if replay.smallest_failing else "",
        "Largest fitting": _subset(replay, replay.largest_fitting) if replay.smallest_failing else "",
        "Runs": str(len(replay.subsets) + 1),
        "Note": " ".join(replay.notes),
    }
    show_facts(dump.path, plain("fits", "green") if replay.whole.fits else plain("out of memory", "red"), facts)


def _subset(replay: Replay, rows: Rows) -> str:
    if not rows:
        return "None: even the cheapest example fails alone."
    examples, whole = [replay.examples[row] for row in rows], replay.dump.signature
    names = [f"{row}" if e.id is None else f"{row} (id {e.id})" for row, e in zip(rows, examples, strict=True)]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    named = f"{counted(len(rows), 'example')}: row{'s' * (len(rows) > 1)} {', '.join(names[:_MOST_NAMED])}{more}"
    signature = Signature.holding(examples, whole.unit if whole else "frames")
    return f"{named}. {signature} {_verdict(replay.subsets.get(rows, replay.whole))}"


def _verdict(outcome: Outcome) -> str:
    peak = f"a peak of {format_bytes(outcome.peak_allocated_bytes)}"
    if outcome.needed_bytes is None:
        return f"fits, with {peak}."
    return f"fails in {outcome.phase} after {peak}, and needs at least {format_bytes(outcome.needed_bytes)}."
