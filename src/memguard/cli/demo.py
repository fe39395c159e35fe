"""``memguard demo``."""

from pathlib import Path
from typing import Annotated

import typer

from memguard.cli.output import NOTHING_FOUND, complain, one_line_errors
from memguard.errors import MemGuardError


def demo(
    out: Annotated[Path, typer.Option(help="The folder for the dump and the run log.")] = Path("memguard-demo"),
) -> None:
    """Watch a small transducer run out of memory, and then train under the guard as it would with room."""
    from memguard.demo.story import tell

    with one_line_errors():
        try:
            tell(out.expanduser())
        except MemGuardError as error:
            complain(f"the demo failed: {error}")
            raise typer.Exit(NOTHING_FOUND) from None
