"""The path under which release 0.1 pickled ``MemGuard``, and which config files may name."""

from typing import Any

import memguard


def __getattr__(name: str) -> Any:
    if name != "MemGuard":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return memguard.MemGuard
