"""Writing files so that a kill, a full disk or another process never damages an earlier one."""

import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from memguard.units import format_bytes

DUMP_PATTERN = "oom-*.pt"
DRAFT_PREFIX = ".draft-"
_ORPHAN_SECONDS = 3600  # A newer temporary file may be another process's, still being written.


@contextmanager
def atomic_write(path: Path, *, private: bool = False, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary file, which replaces ``path`` if the block ends without an error. Missing folders are made.

    Args:
        private: Only the owner may read the file.
        sync: Wait until the contents are on the disk, so that a power cut leaves the old file or the new one.
    """
    if path.exists() and not path.is_file():  # A pipe or a device, which a rename would remove.
        yield path
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # Lhotse chooses a manifest's format by the end of its name.
    draft = target.with_name(f"{DRAFT_PREFIX}{secrets.token_hex(8)}-{path.name[-40:]}")
    draft.touch(0o600 if private else 0o666, exist_ok=False)
    try:
        yield draft
        if sync:
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


class NoRoomError(Exception):
    """The dump would pass one of the folder's caps."""


class DumpFolder:
    """The dumps of all ranks and runs. At a cap, new ones are left out: the first failures explain a run best."""

    def __init__(self, path: Path, max_dumps: int, max_bytes: int) -> None:
        self.path = path
        self._max_dumps, self._max_bytes = max_dumps, max_bytes

    def allowing_any_count(self) -> "DumpFolder":
        """For the failure that stops a run, which rescues must not crowd out. A count of 0 still allows none."""
        return DumpFolder(self.path, self._max_dumps and sys.maxsize, self._max_bytes)

    def free_bytes(self, path: Path | None = None) -> int:
        """The room for one more dump, or for the one at ``path``."""
        others, free_bytes = [dump for dump in self.path.glob(DUMP_PATTERN) if dump != path], self._max_bytes
        if len(others) >= self._max_dumps:
            raise NoRoomError(f"{self.path} has reached max_dumps={self._max_dumps}")
        for dump in others:
            with suppress(OSError):
                free_bytes -= dump.stat().st_size
        return free_bytes

    def new_path(self, step: int, rank: int) -> Path:
        """An unused name, which is reserved against other jobs until ``write`` is done with it."""
        self.path.mkdir(parents=True, exist_ok=True)
        names = (f"oom-step{step}-rank{rank}{f'-{again}' if again > 1 else ''}.pt" for again in count(1))
        return next(self.path / name for name in names if _reserve(self.path / name))

    def write(self, document: dict[str, Any], path: Path) -> None:
        """``path`` is one from ``new_path``."""
        import torch  # The commands that only write a file do without it.

        try:
            with atomic_write(path, private=True) as draft:
                with draft.open("wb") as file:
                    torch.save(document, file)
                size_bytes = draft.stat().st_size
                self._check_room(size_bytes, path)
        finally:
            _reservation(path).unlink(missing_ok=True)
        # Checking again afterwards keeps many ranks under the caps without a lock, which a network disk may hang on.
        try:
            self._check_room(size_bytes, path)
        except NoRoomError:
            path.unlink(missing_ok=True)
            raise

    def sweep(self) -> None:
        """Remove the temporary files of runs that were killed while writing."""
        with suppress(OSError):
            for draft in self.path.glob(f"{DRAFT_PREFIX}*"):
                if time.time() - draft.stat().st_mtime > _ORPHAN_SECONDS:
                    draft.unlink(missing_ok=True)

    def _check_room(self, size_bytes: int, path: Path) -> None:
        if size_bytes > self.free_bytes(path):
            raise NoRoomError(f"{self.path} has reached max_dump_bytes={format_bytes(self._max_bytes)}")


def _reservation(path: Path) -> Path:
    return path.with_name(DRAFT_PREFIX + path.name)


def _reserve(path: Path) -> bool:
    try:
        _reservation(path).touch(exist_ok=False)
    except FileExistsError:
        return False
    # In this order, because another job gives up its reservation only once its dump is in place.
    if is_taken := path.exists():
        _reservation(path).unlink(missing_ok=True)
    return not is_taken
