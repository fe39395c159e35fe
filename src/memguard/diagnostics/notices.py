"""Telling the user, in the terminal and the run log, and keeping the guard's own failures from ending the run."""

import logging
import os
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

from memguard.errors import MemGuardError
from memguard.formats.runlog import NoticeEvent, RunLog
from memguard.log import say

_ALWAYS_SHOWN = 16


class Notices:
    """One rank's console and run log, in one run."""

    def __init__(self, folder: Path, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        #: The start of a sentence about this rank.
        self.who = f"rank {rank} " if world_size > 1 else ""
        self.step = 0
        self.log = RunLog(folder, rank, self._on_log_error)
        self._counts = Counter[str]()
        self._told: set[tuple[str, object]] = set()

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
        self.log.write(NoticeEvent(self.step, kind, " ".join(filter(None, (headline, *details)))))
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

        Nothing inside may send a collective or change the training.
        """
        return _Boundary(self, activity)

    def pass_over(self, activity: str, error: Exception) -> None:
        """What ``best_effort`` does with an error. A usual step calls it from an ``except``, which costs nothing.

        A ``MemGuardError`` is a decision to stop, and is raised. With ``MEMGUARD_STRICT=1``, as in the tests, all are.
        """
        if isinstance(error, MemGuardError) or is_from_signal_handler(error) or os.getenv("MEMGUARD_STRICT") == "1":
            raise error
        place = traceback.extract_tb(error.__traceback__)[-1]
        with suppress(Exception):  # The notice may fail in the same way.
            self.notice(
                f"failed_{activity.replace(' ', '_')}",
                f"warning: {self.who and f'on {self.who.strip()}, '}{activity} failed, and training goes on.",
                f"{type(error).__name__}: {str(error)[:300]} ({Path(place.filename).name}, line {place.lineno})",
                "Later failures of this kind are not reported.",
                once=True,
            )

    def _on_log_error(self, error: Exception) -> None:
        if not isinstance(error, OSError):
            self.pass_over("logging", error)
        elif not self._counts["log_error"]:
            self.show("log_error", f"warning: could not write the run log ({error}). Training goes on.")


class _Boundary:
    """The context of ``best_effort``. One made by ``contextmanager`` costs a step four times as much."""

    def __init__(self, notices: Notices, activity: str) -> None:
        self._notices, self._activity = notices, activity

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if isinstance(error, Exception):
            self._notices.pass_over(self._activity, error)
        return isinstance(error, Exception)


def is_from_signal_handler(error: BaseException) -> bool:
    """A handler may raise at any line, to stop the run. It is known by its argument: the frame that it interrupted."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        values = list(frame.f_locals.values())
        values += [item for value in values if type(value) is tuple for item in value[-1:]]
        if frame.f_back is not None and any(value is frame.f_back for value in values):
            return True
    return False
