"""Labelled lines for the terminal."""

from collections.abc import Mapping

from rich.table import Table

from memguard.log import plain


def fact_grid(facts: Mapping[str, str]) -> Table:
    """A label and its text on each line. Those without text are left out."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in facts.items():
        if text:
            grid.add_row(label, plain(text))
    return grid
