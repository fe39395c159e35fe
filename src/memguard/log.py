"""The ``memguard`` logger, and the handler that prints its notices beside a progress bar."""

import logging
import random
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress

# Importing rich draws a random number, and a script may have seeded the generator before it makes its guard.
_random_state = random.getstate()
try:
    import rich
    from rich.text import Text
finally:
    random.setstate(_random_state)

# Control characters and direction overrides, with which a transcript could redraw or reorder the terminal.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PREFIX = "memguard: "

logger = logging.getLogger("memguard")


def plain(text: object, style: str = "") -> Text:
    """``text`` on one line, with no markup read and no control character obeyed."""
    return Text(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text)), style=style)


def clipped(text: object, most_characters: int) -> str:
    """``plain``, cut short. Laying text out takes far longer than reading it, and a file may hold any amount."""
    return plain(str(text)[:most_characters]).plain + ("..." if len(str(text)) > most_characters else "")


def say(headline: str, *details: str, level: int = logging.WARNING) -> None:
    """Log a notice: what happened, then an indented line for each detail."""
    lines = [_PREFIX + plain(headline).plain, *(plain(f"  {detail}").plain for detail in details if detail)]
    logger.log(level, "%s", "\n".join(lines))


class ConsoleHandler(logging.Handler):
    """Prints to standard output, unless the program's own logging already shows the notice in the terminal."""

    def __init__(self) -> None:
        super().__init__()
        self._has_failed = False

    def emit(self, record: logging.LogRecord) -> None:
        if any(_is_on_terminal(handler) and record.levelno >= handler.level for handler in _handlers()):
            return
        text, console = self.format(record), rich.get_console()
        try:
            with _tqdm_bars_lifted():
                if console.is_terminal or console.is_jupyter:
                    # Lightning's RichProgressBar draws on this console, and only its output stays off the bar's line.
                    styled = Text(text)
                    styled.highlight_regex(f"^{_PREFIX}", "bold")
                    console.print(styled, soft_wrap=True)
                else:  # Not through rich, which exits the program on a closed pipe.
                    encoded = text.encode(console.encoding, "backslashreplace")
                    print(encoded.decode(console.encoding), file=console.file, flush=True)
        except (OSError, ValueError) as error:
            if not self._has_failed:
                self._has_failed = True
                with suppress(OSError, ValueError):
                    print(f"{_PREFIX}cannot print ({error}). Training goes on.", file=sys.stderr)


def _handlers() -> Iterator[logging.Handler]:
    yield from logger.handlers
    if logger.propagate:
        yield from logging.root.handlers


def _is_on_terminal(handler: logging.Handler) -> bool:
    return isinstance(handler, logging.StreamHandler) and handler.stream in (sys.stdout, sys.stderr)


def _tqdm_bars_lifted() -> AbstractContextManager[object]:
    tqdm = sys.modules.get("tqdm")
    # Its lock is one of multiprocessing's, and making it would fix the start method.
    return tqdm.tqdm.external_write_mode(nolock=True) if tqdm else nullcontext()


# What the user set up before this import stays.
if not logger.handlers:
    logger.addHandler(ConsoleHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
