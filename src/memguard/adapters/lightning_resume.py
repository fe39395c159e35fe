"""Making Lightning resume where the weights and the sampler stand.

Lightning saves its progress counters as they are at that line, and guesses on resuming what was finished. So with a
steered sampler:

1. A checkpoint gets the counters of the last batch that the weights hold.
2. Lightning alone would run an epoch that has no batch left once more. Such an epoch is saved as finished, with a note
   from which a guard reopens it, to validate and end it.
3. Lightning counts an epoch that a fit stopped inside as done. That Trainer's next fit goes on with it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from memguard.patches import Patches
from memguard.private import lightning as private
from memguard.session import Session

_OPEN_EPOCH = "memguard.open_epoch"
_NO_DATA_ERRORS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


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
            fit_loop["epoch_loop.state_dict"][private.LOGGING_STEP_KEY],
            is_last_batch=True,
            is_validated=note["is_validated"],
        )

    def write_to(self, fit_loop: dict[str, Any]) -> None:
        begun = self.epoch + (self.batches > 0)
        epochs = {"ready": begun, "started": begun, "processed": self.epoch, "completed": self.epoch}
        fit_loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
        fit_loop["epoch_loop.batch_progress"] = {
            "total": dict.fromkeys(epochs, self.total_batches),
            "current": dict.fromkeys(epochs, self.batches),
            "is_last_batch": self.is_last_batch,
        }
        # Lightning counts the last batch's logging step when it goes through the end of that batch again.
        fit_loop["epoch_loop.state_dict"][private.LOGGING_STEP_KEY] = self.logging_step - self.is_last_batch


class UnfinishedEpoch:
    """The epoch that a fit begins with, if rule 2 or 3 applies. ``last_fit`` is where this Trainer's last one ended."""

    def __init__(self, trainer: Any, session: Session, last_fit: Counters | None) -> None:
        self.trainer, self._session = trainer, session
        is_cut_short = last_fit and last_fit.batches and not last_fit.is_last_batch
        self._stopped = last_fit if last_fit and is_cut_short and last_fit.epoch < trainer.current_epoch else None
        #: The reopened epoch, and the patches that last until it has ended.
        self._open: Counters | None = None
        self._patches = session.patches.enter_context(Patches())

    def reopen(self, saved_loop: dict[str, Any]) -> None:
        """Call with a checkpoint's state of the fit loop, before Lightning loads it."""
        trainer, patches = self.trainer, self._patches
        patches.close()
        if not private.can_set_next_validation(trainer) or (counters := Counters.of_open_epoch(saved_loop)) is None:
            return
        counters.write_to(saved_loop)
        patches.set(self, "_open", counters)
        patches.wrap(trainer.fit_loop.epoch_loop, "advance", self._advance)
        patches.wrap(trainer.fit_loop, "on_advance_end", self._end_epoch)

    @contextmanager
    def placing_sampler(self) -> Iterator[None]:
        """Around the attaching of the training DataLoader."""
        data, stopped = self._session.data, None if self.trainer.ckpt_path else self._stopped
        data.continues_epoch, self._stopped = stopped is not None, None
        yield
        if (position := data.position) is None:
            return
        if self._open is not None:  # Unless its stream outlives epochs, the sampler is already at the next one.
            next_epoch = None if position.seen.cursors else position.epoch
            position.amend(counters=self._open, next_epoch=next_epoch)
        elif stopped is not None and position.seen.cursors:
            position.amend(counters=stopped)
            stopped.write_to(state := self.trainer.fit_loop.state_dict())
            self.trainer.fit_loop.load_state_dict(state)

    def _advance(self, advance: Callable[..., None], *args: Any) -> None:
        loop = self.trainer.fit_loop.epoch_loop
        if self._open is not None and loop.restarting and loop.batch_progress.is_last_batch:
            private.set_next_validation(self.trainer, is_skipped=self._open.is_validated)
            loop.val_loop.restarting = False
        else:
            advance(*args)

    def _end_epoch(self, end: Callable[[], None]) -> None:
        with self._patches as patches:
            for owner in (*self.trainer.callbacks, self.trainer.lightning_module):
                patches.wrap(owner, "on_train_epoch_end", self._without_batches)
            end()

    def _without_batches(self, hook: Callable[..., None], *args: Any) -> None:
        """A hook that needs a training batch's outputs or metrics would otherwise end every resumed run."""
        try:
            hook(*args)
        except Exception as error:
            if not isinstance(error, _NO_DATA_ERRORS) and type(error).__name__ != "MisconfigurationException":
                raise
            with self._session.notices.best_effort("on_train_epoch_end of an epoch resumed after its last batch"):
                raise
