"""Getting plans to samplers inside DataLoader workers."""

import json
from pathlib import Path

from memguard.formats.files import atomic_write
from memguard.planning.cursor import Cursor
from memguard.planning.plan import Plan


class PlanFile:
    """A small file that the guard replaces and workers read. A new worker starts with the latest contents anyway.

    A path, unlike shared memory, still means the same after fork, spawn, ``deepcopy`` or dill.
    """

    def __init__(self, folder: str) -> None:
        self._path = Path(folder) / "plan.json"
        self._text = ""
        self._serial = 0

    def post(self, plan: Plan, epoch: int, cursors: dict[int, Cursor]) -> None:
        """``cursors`` says where each worker's next pass goes on from. A worker without one starts the epoch."""
        places = {worker: cursor.to_dict() for worker, cursor in cursors.items()}
        self._serial += 1
        self._text = json.dumps({"plan": plan.to_dict(), "epoch": epoch, "cursors": places})
        with atomic_write(self._path, sync=False) as draft:
            draft.write_text(f"{self._serial}\n{self._text}")

    def has_news(self) -> bool:
        try:
            serial, text = self._path.read_text().split("\n")
        except (OSError, ValueError):  # The worker keeps the last plan.
            return False
        if int(serial) <= self._serial:
            return False
        self._serial, self._text = int(serial), text
        return True

    def read(self) -> tuple[Plan, int, dict[int, Cursor]]:
        self.has_news()
        contents = json.loads(self._text)
        cursors = {int(worker): Cursor.from_dict(cursor) for worker, cursor in contents["cursors"].items()}
        return Plan.from_dict(contents["plan"]), contents["epoch"], cursors
