"""What all file formats share: the atomic write, and the limit on nesting."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from memguard.errors import FileFormatError

DRAFT_PREFIX = ".draft-"
MAX_DEPTH = 100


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


class TooDeepError(FileFormatError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is nested more than {MAX_DEPTH} levels deep, which is past memguard's limit.")


def is_too_deep(value: object) -> bool:
    """Whether containers are nested more than ``MAX_DEPTH`` levels deep, as they are in one that holds itself."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple | set)}.values()
        if not containers:
            return False
        level = [item for c in containers for item in ((*c, *c.values()) if isinstance(c, dict) else c)]
    return True


def parse_json(data: bytes, path: Path, **options: Any) -> Any:
    """``json.loads`` within the limit. It takes bytes, so that a BOM or UTF-16 from an editor is understood."""
    try:
        value = json.loads(data, **options)
    except RecursionError:
        raise TooDeepError(path) from None
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH and is_too_deep(value):
        raise TooDeepError(path)
    return value
