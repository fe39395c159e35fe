"""Checking that a command's output replaces no dump, run log or unrelated file."""

import zipfile
from collections.abc import Callable
from pathlib import Path


def checked_destination(path: Path, *, may_replace: bool) -> Path:
    """Raises ``OSError`` for a path that must not be written. A dump or a run log never may be."""
    from memguard.formats import runlog

    path = path.expanduser()
    target = path.resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give a file's name.")
    if target.suffix == ".pt" or target.match(runlog.PATTERN) or (target.is_file() and zipfile.is_zipfile(target)):
        raise FileExistsError(f"{path} could be a dump or a run log, so it is not written. Give another name.")
    if target.is_file() and not may_replace:
        raise FileExistsError(f"{path} exists. Give another name, or --force to replace it.")
    return path


def checked_renewal(path: Path, what: str, is_one: Callable[[Path], bool]) -> Path:
    """As ``checked_destination``, for a file that may replace only its own kind."""
    path = checked_destination(path, may_replace=True)
    if path.is_file() and path.stat().st_size and not is_one(path):
        raise FileExistsError(f"{path} exists, and is not {what}. Give another name.")
    return path
