"""Writing dumps so that a kill, a full disk or another rank never costs an earlier one."""

import os
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch

from memguard.units import format_bytes

PATTERN = "oom-*.pt"
_DRAFT_PREFIX = ".draft-"
_ORPHAN_SECONDS = 3600  # A younger draft may be another rank's, still being written.


class NoRoomError(Exception):
    """The dump would pass one of the folder's caps."""


class DumpFolder:
    """When a cap is reached, new dumps are left out. The first failures of a run explain it best."""

    def __init__(self, path: Path, max_dumps: int, max_bytes: int) -> None:
        self.path = path
        self._max_dumps, self._max_bytes = max_dumps, max_bytes

    def free_bytes(self, replacing: Path | None = None) -> int:
        """The room for one more dump."""
        sizes = []
        for dump in self.path.glob(PATTERN):
            with suppress(OSError):
                if dump != replacing:
                    sizes.append(dump.stat().st_size)
        if len(sizes) >= self._max_dumps:
            raise NoRoomError(f"{self.path} has reached max_dumps={self._max_dumps}")
        return self._max_bytes - sum(sizes)

    def new_path(self, step: int, rank: int) -> Path:
        names = (f"oom-step{step}-rank{rank}{f'-{again}' if again > 1 else ''}.pt" for again in count(1))
        return next(self.path / name for name in names if not (self.path / name).exists())

    def write(self, document: dict[str, Any], path: Path) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        is_new = not path.exists()
        descriptor, draft = tempfile.mkstemp(prefix=_DRAFT_PREFIX, dir=self.path)  # Readable by its owner only.
        try:
            with os.fdopen(descriptor, "wb") as file:
                torch.save(document, file)
                file.flush()
                os.fsync(file.fileno())
                size_bytes = file.tell()
            self._check_room(size_bytes, path)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        # Checking again afterwards keeps many ranks under the caps without a lock, which a network disk may hang on.
        try:
            self._check_room(size_bytes, path)
        except NoRoomError:
            if is_new:
                path.unlink(missing_ok=True)
                raise

    def sweep(self) -> None:
        """Remove the drafts of runs that were killed while writing."""
        with suppress(OSError):
            for draft in self.path.glob(f"{_DRAFT_PREFIX}*"):
                if time.time() - draft.stat().st_mtime > _ORPHAN_SECONDS:
                    draft.unlink(missing_ok=True)

    def _check_room(self, size_bytes: int, path: Path) -> None:
        if size_bytes > self.free_bytes(replacing=path):
            raise NoRoomError(f"{self.path} has reached max_dump_bytes={format_bytes(self._max_bytes)}")
