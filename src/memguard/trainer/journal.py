"""Where a run's news goes: the terminal and the run log."""

from collections import Counter
from pathlib import Path

from memguard.diagnostics.console import say
from memguard.formats.runlog import RunLog

_ALWAYS_SHOWN = 16


class Journal:
    def __init__(self, folder: Path, rank: int, world_size: int) -> None:
        self.folder, self.rank, self.world_size = folder, rank, world_size
        self.step = 0
        self.log = RunLog(folder, rank, self._on_log_error)
        self._counts = Counter[str]()

    @property
    def who(self) -> str:
        """The start of a sentence about this rank."""
        return f"rank {self.rank} " if self.world_size > 1 else ""

    def notice(self, kind: str, headline: str, *details: str, once: bool = False, by_all_ranks: bool = False) -> None:
        """Print and log. ``by_all_ranks`` is for what every rank finds alike, which only the first then prints."""
        if once and self._counts[kind]:
            return
        self.log.write("notice", step=self.step, kind=kind, text=" ".join(filter(None, (headline, *details))))
        if by_all_ranks and self.rank > 0:
            self._counts[kind] += 1
        else:
            self.show(kind, headline, *details)

    def show(self, kind: str, headline: str, *details: str) -> None:
        """Print only. What keeps happening is shown ever more rarely."""
        self._counts[kind] += 1
        count = self._counts[kind]
        if count <= _ALWAYS_SHOWN:
            say(headline, *details)
        elif count.bit_count() == 1:
            say(headline, *details, f"That makes {count} such notices. Not all are shown; {self.log.path} has them.")

    def _on_log_error(self, error: OSError) -> None:
        if not self._counts["log_error"]:
            self.show("log_error", f"warning: could not write the run log ({error}). Training goes on.")
