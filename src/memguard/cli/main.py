"""The commands and their arguments. Each imports what it needs only once it runs, so that help is instant."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from memguard.cli.output import NOTHING_FOUND, OK, complain, destination, fail, print_json, show
from memguard.cli.run import USAGE, start_guarded
from memguard.errors import FileFormatError, MemGuardError
from memguard.units import counted

JsonFlag = Annotated[bool, Option("--json", help="Print JSON for scripts.")]
RunFolder = Annotated[Path, Argument(metavar="DIR", help="The guard's dump_dir, its parent, or one run log.")]
RunNumber = Annotated[int | None, Option(min=1, help="Only this one of the folder's runs, counted from 1.")]


class _Commands(TyperGroup):
    """Turns input that a command cannot use, or a file that it cannot write, into one line and ``BAD_INPUT``."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # The reader has seen enough, and Typer leaves quietly.
            raise
        except (FileFormatError, MemGuardError, OSError) as error:
            fail(error)


app = typer.Typer(
    cls=_Commands,
    help="Keep a training run from running out of memory, or find out why one did.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


# Everything after the script is the script's, and the guard's options are those of ``Options``.
@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def run(words: Annotated[list[str] | None, Argument(metavar=USAGE, show_default=False)] = None) -> None:
    """Run a training script under the guard, with no edit.

    The options are the guard's, as in --memory-limit 24GiB and --dump-dir exp/memguard.
    A COMMAND is a launcher, such as torchrun, or a shell script.
    """
    start_guarded(words or [])


@app.command()
def demo(out: Annotated[Path, Option(help="The folder for the dump and the run log.")] = Path("memguard-demo")) -> None:
    """Watch a small transducer run out of memory, and then train under the guard as it would with room."""
    from memguard.demo.story import tell

    try:
        tell(out.expanduser())
    except MemGuardError as error:
        fail(f"the demo failed: {error}", NOTHING_FOUND)


@app.command()
def explain(
    logs: Annotated[list[str], Argument(metavar="LOG...", help="Log files, or - for standard input.")],
    as_json: JsonFlag = False,
    limit: Annotated[int, Option(min=0, help="Show this many errors in full. JSON has them all.")] = 20,
) -> None:
    """Diagnose each out-of-memory error in a training log. The run need not have used memguard."""
    from memguard.cli.explain import explain_logs

    raise typer.Exit(explain_logs(logs, limit, as_json=as_json))


@app.command()
def export(
    path: RunFolder,
    output: Annotated[Path | None, Option("--output", "-o", help="By default, plan.json beside the logs.")] = None,
    as_json: JsonFlag = False,
    run: RunNumber = None,
) -> None:
    """Write the batch sizes that a run learned: for a sampler's plan=, and as bucket sizes for NeMo and Lhotse."""
    from memguard.formats.files import atomic_write
    from memguard.formats.plan import BINS, SIZES, TOKENS, is_plan_file
    from memguard.formats.runlog import log_paths
    from memguard.tools.export import learned_plan

    document = learned_plan(path, run, complain)
    output = destination(output or log_paths(path)[0].parent / "plan.json", is_plan_file, "is not a plan")
    with atomic_write(output) as draft:
        draft.write_text(json.dumps(document, indent=2) + "\n")
    if as_json:
        print_json(document)
        return
    settings = document.get("nemo") or {key: document[key] for key in (BINS, SIZES)}
    use = "put these in NeMo's train_ds" if document.get("nemo") else "use these fixed sizes"
    show(f"# Wrote {output}. Pass it to the sampler as plan=, or {use}:", "dim")
    for key, value in settings.items():
        show(f"{key}: {json.dumps(value)}")
    show("# NeMo leaves out an example that is past the last bin.", "dim")
    if any(document[TOKENS]) and not isinstance(settings[BINS][0], list):
        unit = "tokens" if document.get("counts_token_ids") else "characters, or what tokens_fn counts"
        show(f"# The sizes hold up to these numbers of {unit}: {document[TOKENS]}", "dim")


@app.command()
def inspect(
    paths: Annotated[list[Path], Argument(metavar="DUMP|DIR...", help="Dumps, or folders that hold them.")],
    as_json: JsonFlag = False,
    top: Annotated[int, Option(min=0, help="Show this many examples, and every culprit. JSON has all.")] = 10,
    traceback: Annotated[bool, Option("--traceback", help="Show the whole error.")] = False,
    manifest: Annotated[Path | None, Option(help="Write the culprits' cuts to this .jsonl(.gz).")] = None,
    ids: Annotated[Path | None, Option(help="Write the culprits' ids to this file, one a line.")] = None,
    force: Annotated[bool, Option("--force", help="Replace those files if they exist.")] = False,
) -> None:
    """Show what failed, why, and which examples are to blame."""
    from memguard.cli.inspect import CulpritFiles, inspect_dumps

    manifest, ids = (path and destination(path, lambda _: force, "--force is not given") for path in (manifest, ids))
    raise typer.Exit(inspect_dumps(paths, CulpritFiles(manifest, ids), top, with_traceback=traceback, as_json=as_json))


@app.command()
def replay(
    path: Annotated[Path, Argument(metavar="DUMP", help="An oom-*.pt file.")],
    model: Annotated[
        str,
        Option(
            help="pkg.module:factory or file.py:factory. It takes nothing, and returns a LightningModule, "
            "(model, compute_loss) or (model, compute_loss, optimizer)."
        ),
    ],
    memory_limit: Annotated[str | None, Option(help="A size or a GPU. By default, the dump's capacity.")] = None,
    precision: Annotated[str | None, Option(help="Such as bf16-mixed. By default, the run's.")] = None,
    accumulate: Annotated[bool, Option("--accumulate", help="As if the run accumulated gradients.")] = False,
    traceback: Annotated[bool, Option("--traceback", help="Show where an error in the model arose.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a dump's batch through your model, and find the smallest subset of it that runs out of memory."""
    from memguard.cli.replay import replay_dump, replay_record, show_replay

    result = replay_dump(path, model, memory_limit, precision, accumulates=accumulate, with_traceback=traceback)
    if as_json:
        print_json(replay_record(result))
    else:
        show_replay(result)
    raise typer.Exit(NOTHING_FOUND if result.whole.fits else OK)


@app.command()
def report(
    path: RunFolder,
    output: Annotated[Path | None, Option("--output", "-o", help="By default, report.html beside the logs.")] = None,
    run: RunNumber = None,
    as_json: JsonFlag = False,
) -> None:
    """Draw a run's memory, OOMs, batch sizes and speed on one HTML page. The run may be live, or killed."""
    from memguard.formats.files import atomic_write
    from memguard.formats.runlog import Totals, log_paths
    from memguard.records import read_record
    from memguard.tools.history import read_runs
    from memguard.tools.report import is_page, make_report

    folder, problems = log_paths(path)[0].parent, list[str]()
    output = destination(output or folder / "report.html", is_page, "is not an HTML page")
    runs = read_runs(path, run, problems.append)
    for problem in problems:
        complain(problem)
    summary, page = make_report(folder.resolve(), runs, problems)
    with atomic_write(output) as draft:
        draft.write_text(page, encoding="utf-8")
    if as_json:
        print_json({"page": str(output), **summary})
    else:
        show(f"{counted(len(runs), 'run')} ({summary['status']}): {read_record(Totals, summary).in_words()}.")
        show(f"Wrote {output}")
