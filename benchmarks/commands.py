"""What the benchmarks' command lines share."""

import argparse
from collections.abc import Callable, Sequence


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def run_command(
    parser: argparse.ArgumentParser, command: Callable[[argparse.Namespace], object], argv: Sequence[str] | None
) -> None:
    """Bad input that the command finds is reported as the parser reports its own."""
    try:
        command(parser.parse_args(argv))
    except ValueError as error:
        parser.error(str(error))
