"""Lightning's progress counters, as a checkpoint should hold them."""

from dataclasses import dataclass
from typing import Any

_OPEN_EPOCH = "memguard.open_epoch"


@dataclass(frozen=True)
class Counters:
    """Lightning's progress between two batches."""

    epoch: int
    batches: int
    total_batches: int
    logging_step: int
    #: The epoch has trained its last batch, and has yet to end.
    is_last_batch: bool = False
    #: The validation after that batch has run.
    is_validated: bool = False

    def at_next_epoch(self) -> "Counters":
        return Counters(self.epoch + 1, 0, self.total_batches, self.logging_step)

    def save(self, fit_loop: dict[str, Any], *, ended_epochs: int) -> None:
        """Lightning alone would run an epoch that has no batch left once more, so that one is saved as a note."""
        (self.at_next_epoch() if self.is_last_batch else self).write_to(fit_loop)
        if self.is_last_batch and ended_epochs <= self.epoch:
            fit_loop[_OPEN_EPOCH] = {"batches": self.batches, "is_validated": self.is_validated}

    @classmethod
    def of_open_epoch(cls, fit_loop: dict[str, Any]) -> "Counters | None":
        """Those that ``save`` noted, if any."""
        if (note := fit_loop.get(_OPEN_EPOCH)) is None:
            return None
        return cls(
            fit_loop["epoch_progress"]["current"]["completed"] - 1,
            note["batches"],
            fit_loop["epoch_loop.batch_progress"]["total"]["completed"],
            fit_loop["epoch_loop.state_dict"]["_batches_that_stepped"],
            is_last_batch=True,
            is_validated=note["is_validated"],
        )

    def write_to(self, fit_loop: dict[str, Any]) -> None:
        """Lightning saves its counters as they are at that line, and guesses on resuming what was finished."""
        begun = self.epoch + (self.batches > 0)
        epochs = {"ready": begun, "started": begun, "processed": self.epoch, "completed": self.epoch}
        fit_loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
        fit_loop["epoch_loop.batch_progress"] = {
            "total": dict.fromkeys(epochs, self.total_batches),
            "current": dict.fromkeys(epochs, self.batches),
            "is_last_batch": self.is_last_batch,
        }
        # Lightning counts the last batch's logging step when it goes through the end of that batch again.
        fit_loop["epoch_loop.state_dict"]["_batches_that_stepped"] = self.logging_step - self.is_last_batch
