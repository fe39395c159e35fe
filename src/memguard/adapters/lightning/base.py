"""A callback base class for whichever Lightning packages are installed."""

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from lightning_utilities.core import rank_zero


def _callback_classes() -> tuple[type, ...]:
    """Each Trainer and each CLI checks for its own package's class, so the guard inherits from all."""
    # Both packages send their messages through this one logger, which the later import would take from the user's.
    log = getattr(rank_zero, "log", None)
    classes = []
    with suppress(ImportError):
        classes.append(import_module("lightning.pytorch").Callback)
    classes.append(import_module("pytorch_lightning").Callback)
    if log is not None and log.name != rank_zero.__name__:
        rank_zero.log = log
    return tuple(reversed(classes))


if TYPE_CHECKING:
    from pytorch_lightning import Callback as Callback
else:
    Callback = type("Callback", _callback_classes(), {"__module__": __name__})
