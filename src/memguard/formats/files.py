"""Replacing a file in one step, so that no reader sees half of it."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DRAFT_PREFIX = ".draft-"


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
