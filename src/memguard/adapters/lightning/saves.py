"""Saving checkpoints only when the weights, the step count and the schedulers agree."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from memguard.session import Session

Original = Callable[..., Any]


class Saves:
    """A save that is asked for between the start of an update and the schedulers' step waits for the batch's end."""

    def __init__(self, trainer: Any, session: Session, is_mid_update: Callable[[], bool]) -> None:
        self._trainer, self._session, self._is_mid_update = trainer, session, is_mid_update
        self._loop = trainer.fit_loop.epoch_loop
        self._waiting: list[Callable[[], None]] = []
        #: The step count when the batch in hand began, until its schedulers have stepped.
        self._step: int | None = None
        self._has_begun_scheduling = False
        session.patches.wrap(self._loop, "advance", self._advance)
        session.patches.wrap(self._loop, "update_lr_schedulers", self._step_schedulers)
        session.patches.wrap(trainer, "save_checkpoint", self._save)
        for callback in trainer.checkpoint_callbacks:  # It would link to the missing file, and remove an earlier one.
            session.patches.wrap(callback, "on_exception", self._unless_mid_update)

    def _advance(self, advance: Original, *args: Any, **kwargs: Any) -> None:
        self._step, self._has_begun_scheduling, self._session.has_updated = self._trainer.global_step, False, False
        with ExitStack() as after:
            after.callback(self._flush)
            after.callback(self._finish_update)
            advance(*args, **kwargs)

    def _step_schedulers(self, step: Original, interval: str, *args: Any, **kwargs: Any) -> None:
        self._has_begun_scheduling = True
        step(interval, *args, **kwargs)
        if interval == "epoch" or not self._loop._num_ready_batches_reached():
            self._step = None

    def _finish_update(self) -> None:
        """After an error that came when the weights were updated, but before Lightning had taken note of it."""
        loop, is_whole = self._loop, self._session.has_updated and not self._is_mid_update()
        if is_whole and not self._has_begun_scheduling and self._is_automatic:
            with self._session.notices.best_effort("stepping the schedulers"):
                if self._trainer.global_step == self._step:
                    loop.automatic_optimization.optim_progress.optimizer.step.increment_completed()
                loop.update_lr_schedulers("step", update_plateau_schedulers=False)
                if loop._num_ready_batches_reached():
                    loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _flush(self) -> None:
        self._step = None
        while self._waiting:
            self._unless_mid_update(self._waiting.pop(0))

    def _save(self, save: Original, *args: Any, **kwargs: Any) -> None:
        if self._is_in_update:
            self._waiting.append(partial(save, *args, **kwargs))
        else:
            self._unless_mid_update(save, *args, **kwargs)

    def _unless_mid_update(self, save: Original, *args: Any, **kwargs: Any) -> None:
        if self._is_mid_update():  # An error of ours would take the place of the run's own.
            headline = "no checkpoint is saved: the optimizer stopped half-way through its update."
            self._session.notices.notice("torn", headline, once=True)
        else:
            save(*args, **kwargs)

    @property
    def _is_in_update(self) -> bool:
        if self._step is None:
            return False
        is_counted = self._trainer.global_step != self._step
        # With manual optimization the step itself runs the schedulers.
        return self._session.updates.is_updating or (self._is_automatic if is_counted else self._session.has_updated)

    @property
    def _is_automatic(self) -> bool:
        return bool(self._trainer.lightning_module.automatic_optimization)
