"""Passes over a sampler that no guard steers, in which a guard's state holds no place."""

from dataclasses import dataclass
from typing import Any, ClassVar

from memguard.errors import MemGuardError


@dataclass
class UnsteeredPass:
    """How far one pass has got, in steps of its epoch."""

    #: The pass that drew a batch last in this process, until a training step has claimed that.
    latest: ClassVar["UnsteeredPass | None"] = None

    name: str
    epoch: int
    trained: int
    drawn: int = 0
    is_all_drawn: bool = False

    def note_draw(self, step: int, *, is_last: bool) -> None:
        self.drawn, self.is_all_drawn, UnsteeredPass.latest = step, is_last, self


class RepeatCheck:
    """Refuses to resume a loop that iterates its DataLoader itself, if that would train batches a second time."""

    def __init__(self) -> None:
        self._pass: UnsteeredPass | None = None
        self._saved: dict[str, Any] | None = None
        UnsteeredPass.latest = None

    def note_step(self, *, resumes_data: bool) -> None:
        """A step begins on a batch that no steered sampler drew."""
        now, UnsteeredPass.latest = UnsteeredPass.latest or self._pass, None
        saved, self._pass = self._saved, now
        if now and saved and resumes_data and now.epoch == saved["epoch"] and now.drawn <= saved["trained"]:
            raise MemGuardError(
                f"The guard's state was saved after {saved['trained']} batches of epoch {now.epoch}, and {now.name} is "
                "giving them again: the state holds a place in the data only if the loop iterates "
                "guard.batches(loader). Do that from now on, and pass resume_data=False this once to start the epoch "
                "again; or load the sampler's own state."
            )
        self._saved = None
        if now is not None:
            now.trained = min(now.trained + 1, now.drawn)

    def state_dict(self) -> dict[str, Any] | None:
        if (now := self._pass) is None:
            return self._saved
        return None if now.is_all_drawn and now.trained == now.drawn else {"epoch": now.epoch, "trained": now.trained}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._saved, self._pass = state, None
