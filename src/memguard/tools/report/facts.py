"""Labelled lines for the terminal."""

from collections.abc import Mapping

from rich.table import Table

from memguard.log import plain

_MOST_CHARACTERS = 2000


def clipped(text: str, most_characters: int) -> str:
    """Laying text out takes far longer than reading it, and a file may hold any amount."""
    return text if len(text) <= most_characters else f"{text[:most_characters]}..."


def fact_grid(facts: Mapping[str, str]) -> Table:
    """A label and its text on each line. Those without text are left out."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in facts.items():
        if text:
            grid.add_row(label, plain(clipped(text, _MOST_CHARACTERS)))
    return grid
