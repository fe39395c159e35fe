"""The entry point. Subcommands import torch, Lightning and Lhotse only once they run, so that help is instant."""

import typer

from memguard.cli.demo import demo
from memguard.cli.explain import explain
from memguard.cli.export import export
from memguard.cli.inspect import inspect
from memguard.cli.replay import replay
from memguard.cli.report import report
from memguard.cli.run import SETTINGS, run

app = typer.Typer(
    help="Find out why a training run ran out of memory, and what fits.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def _main() -> None:
    pass


app.command(context_settings=SETTINGS)(run)
app.command()(demo)
app.command()(explain)
app.command()(export)
app.command()(inspect)
app.command()(replay)
app.command()(report)
