"""Printing that shares the terminal with a progress bar and keeps users' text as text."""

import re
import sys
from contextlib import AbstractContextManager, nullcontext

import rich
from rich.text import Text

# Control characters and direction overrides, with which a transcript could redraw or reorder the terminal.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object, style: str = "") -> Text:
    """``text`` on one line, with no markup read and no control character obeyed."""
    return Text(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text)), style=style)


def say(headline: str, *details: str) -> None:
    """Print a notice: what happened, then an indented line for each detail."""
    lines = [Text("memguard: ", style="bold").append(plain(headline, style="not bold"))]
    lines += [plain(f"  {detail}") for detail in details if detail]
    # Lightning's RichProgressBar draws on the global console, and only output sent there stays off the bar's line.
    with _tqdm_bars_lifted():
        rich.get_console().print(Text("\n").join(lines), soft_wrap=True)


def _tqdm_bars_lifted() -> AbstractContextManager[object]:
    tqdm = sys.modules.get("tqdm")
    # Its lock is one of multiprocessing's, and making it would fix the start method.
    return tqdm.tqdm.external_write_mode(nolock=True) if tqdm else nullcontext()
