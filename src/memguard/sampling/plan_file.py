"""Getting plans to samplers inside DataLoader workers."""

import json
import os
from pathlib import Path

from memguard.planning.plan import Plan
from memguard.sampling.cursor import Cursor


class PlanFile:
    """A small file that the guard replaces and workers read.

    A path, unlike shared memory, still means the same after fork, spawn, ``deepcopy`` or dill.
    """

    def __init__(self, folder: str) -> None:
        self._path = Path(folder) / "board.json"
        self._text = ""

    def post(self, plan: Plan, epoch: int, cursors: dict[int, Cursor]) -> None:
        """``cursors`` says where each worker's next pass goes on from. A worker without one starts the epoch."""
        places = {worker: cursor.to_dict() for worker, cursor in cursors.items()}
        self._text = json.dumps({"plan": plan.to_dict(), "epoch": epoch, "cursors": places})
        draft = self._path.with_suffix(".tmp")
        draft.write_text(self._text)
        os.replace(draft, self._path)

    def has_news(self) -> bool:
        try:
            text = self._path.read_text()
        except OSError:  # The fit has ended, and its workers keep the last plan.
            return False
        is_new, self._text = text != self._text, text
        return is_new

    def read(self) -> tuple[Plan, int, dict[int, Cursor]]:
        self.has_news()
        notice = json.loads(self._text)
        cursors = {int(worker): Cursor.from_dict(cursor) for worker, cursor in notice["cursors"].items()}
        return Plan.from_dict(notice["plan"]), notice["epoch"], cursors
