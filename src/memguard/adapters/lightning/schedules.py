"""``estimated_stepping_batches`` and the schedulers that are built on it, where batch sizes follow memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from memguard.adapters.lightning.epoch_length import EpochLength
from memguard.adapters.lightning.loop import LightningLoop
from memguard.errors import MemGuardError
from memguard.session import Session

_NAME = "estimated_stepping_batches"


class Schedules:
    """Lightning's estimate is -1 without a word, since no one knows how many steps such an epoch takes.

    Under a ceiling the estimate is what the user's batches would take, and the schedulers then follow the data: after
    any share of it, they have made that share of the estimate's steps. So they end with the run, whatever shrinks.
    """

    def __init__(self, loop: LightningLoop, session: Session, length: EpochLength) -> None:
        self._loop, self._trainer, self._session, self._length = loop, loop.trainer, session, length
        self._is_paced = False
        loop.epoch_steps = loop.scheduler_steps = 0
        session.patches.wrap(self._trainer.fit_loop.epoch_loop, "update_lr_schedulers", self._step_schedulers)
        session.patches.wrap(self._trainer.fit_loop, "on_run_start", self._start)
        # A property can be wrapped only on its class.
        cls = type(self._trainer)
        original = getattr(cls, _NAME)
        undo = partial(setattr, cls, _NAME, original) if _NAME in vars(cls) else partial(delattr, cls, _NAME)
        session.patches.callback(undo)
        setattr(cls, _NAME, property(lambda trainer: self._estimate(trainer, original.fget(trainer))))

    def _estimate(self, trainer: Any, steps: float) -> float:
        loop, position = self._loop, self._session.data.position
        if trainer is not self._trainer:
            return steps
        if steps != -1 or position is None:
            return self._length.total_steps(steps)
        core, is_configuring = position.location.cores[0], not trainer.optimizers
        can_count = core.has_own_sizes and position.location.can_count_steps and position.share is not None
        if is_configuring and can_count and not loop.steps_optimizers_itself:
            if not trainer.ckpt_path:  # A resumed scheduler has the total that it was made with.
                batches = min(core.count_own_steps(), self._most_batches)
                loop.epoch_steps, loop.scheduler_steps = math.ceil(batches / trainer.accumulate_grad_batches), 0
            self._is_paced = loop.epoch_steps > 0
        if self._is_paced:
            return self._total_steps
        if is_configuring:
            raise MemGuardError(self._refusal())
        self._session.notices.notice("no_estimate", f"warning: {self._refusal()}", once=True, by_all_ranks=True)
        return steps

    @property
    def _total_steps(self) -> int:
        return self._loop.epoch_steps * max(int(self._trainer.max_epochs), 1)

    @property
    def _most_batches(self) -> float:
        limit = self._trainer.limit_train_batches
        return limit if isinstance(limit, int) else math.inf

    def _start(self, start: Callable[[], None]) -> None:
        """A module that sets its own rate from ``global_step`` would run past the estimate."""
        if self._is_paced and not any(config.interval == "step" for config in self._trainer.lr_scheduler_configs):
            raise MemGuardError(self._refusal())
        start()

    def _step_schedulers(self, step: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        loop, progress, count = self._loop, self._session.data.position, 1
        if self._is_paced and progress is not None and interval == "step" and not update_plateau_schedulers:
            share = 1 if loop.is_last_batch else max(progress.share or 0, (loop.batch_idx + 1) / self._most_batches)
            due = min(int((loop.epoch + share) * loop.epoch_steps), self._total_steps)
            count = 0 if self._trainer.fit_loop._should_accumulate() else max(due - loop.scheduler_steps, 0)
            loop.scheduler_steps += count
        for _ in range(count):
            step(interval, update_plateau_schedulers=update_plateau_schedulers)

    def _refusal(self) -> str:
        assert self._session.data.core is not None
        config = self._session.data.core.config
        return (
            f"trainer.{_NAME} is -1, because with {config.name} the number of steps in an epoch is not known. A "
            "schedule built on it would train at a learning rate of zero. Set Trainer(max_steps=...). Or give the "
            f'sampler {config.ceiling_name}= and data of known size, and return a scheduler with interval="step" from '
            "configure_optimizers."
        )
