"""Telling the user, in the terminal and the run log, and keeping the guard's own failures from ending the run."""

import logging
import os
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from memguard.errors import MemGuardError
from memguard.formats.runlog import RunLog
from memguard.log import say

_ALWAYS_SHOWN = 16


class Notices:
    def __init__(self, folder: Path, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self.step = 0
        self.log = RunLog(folder, rank, self._on_log_error, partial(self.best_effort, "logging"))
        self._counts = Counter[str]()
        self._told: set[tuple[str, object]] = set()

    @property
    def who(self) -> str:
        """The start of a sentence about this rank."""
        return f"rank {self.rank} " if self.world_size > 1 else ""

    def notice(
        self,
        kind: str,
        headline: str,
        *details: str,
        once: bool = False,
        once_for: object = None,
        by_all_ranks: bool = False,
    ) -> None:
        """Show and record. ``by_all_ranks`` is for what every rank finds alike, which only the first then shows."""
        if (kind, once_for) in self._told:
            return
        if once or once_for is not None:
            self._told.add((kind, once_for))
        self.log.notice(kind, " ".join(filter(None, (headline, *details))), step=self.step)
        if not by_all_ranks or self.rank == 0:
            self.show(kind, headline, *details)

    def show(self, kind: str, headline: str, *details: str, level: int = logging.WARNING) -> None:
        """Show only. What keeps happening is shown ever more rarely."""
        self._counts[kind] += 1
        count = self._counts[kind]
        if count > _ALWAYS_SHOWN:
            if count.bit_count() > 1:
                return
            details += (f"That makes {count} such notices. Not all are shown; {self.log.path} has them.",)
        with self.best_effort("printing"):
            say(headline, *details, level=level)

    def best_effort(self, activity: str) -> "_Boundary":
        """The one boundary around measuring, logging, printing and planning: a failure is told once, and passed over.

        Nothing inside may send a collective or change the training. A ``MemGuardError`` is a decision to stop.
        With ``MEMGUARD_STRICT=1``, which the tests set, nothing is passed over.
        """
        return _Boundary(activity, self._on_failure)

    def _on_failure(self, activity: str, error: Exception) -> None:
        kind = f"failed_{activity.replace(' ', '_')}"
        if not self._counts[kind]:
            self._counts[kind] = 1  # First, since the notice may fail in the same way.
            headline = f"warning: {self.who and f'on {self.who.strip()}, '}{activity} failed, and training goes on."
            with suppress(Exception):
                self.notice(kind, headline, _describe(error), "Later failures of this kind are not reported.")

    def _on_log_error(self, error: OSError) -> None:
        if not self._counts["log_error"]:
            self.show("log_error", f"warning: could not write the run log ({error}). Training goes on.")


class _Boundary:
    """A step passes some twenty of these, and one made by ``contextmanager`` costs four times as much."""

    def __init__(self, activity: str, on_failure: Callable[[str, Exception], None]) -> None:
        self._activity, self._on_failure = activity, on_failure

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, MemGuardError) or is_from_signal_handler(error):
            return False
        if os.environ.get("MEMGUARD_STRICT") == "1":
            return False
        self._on_failure(self._activity, error)
        return True


def is_from_signal_handler(error: BaseException) -> bool:
    """A handler may raise at any line, to stop the run. It is known by its argument: the frame that it interrupted."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        values = list(frame.f_locals.values())
        values += [item for value in values if type(value) is tuple for item in value[-1:]]
        if frame.f_back is not None and any(value is frame.f_back for value in values):
            return True
    return False


def _describe(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {str(error)[:300]} ({Path(place.filename).name}, line {place.lineno})"
