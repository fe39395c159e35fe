"""Going on with an epoch that Lightning would count as done."""

from collections.abc import Callable
from typing import Any

from memguard.adapters.lightning.counters import Counters
from memguard.patches import Patches
from memguard.session import Session

Original = Callable[..., Any]

_NO_DATA_ERRORS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class UnfinishedEpoch:
    """Either a checkpoint was saved after the epoch's last batch, or this Trainer's last fit stopped inside it."""

    def __init__(self, trainer: Any, session: Session, last_fit: Counters | None) -> None:
        self._trainer, self._session, self._fit_loop = trainer, session, trainer.fit_loop
        is_cut_short = last_fit and last_fit.batches and not last_fit.is_last_batch
        self._stopped = last_fit if last_fit and is_cut_short and last_fit.epoch < trainer.current_epoch else None
        self._open: Counters | None = None
        session.patches.wrap(self._fit_loop._data_source, "dataloader", self._load)
        session.patches.wrap(self._fit_loop.epoch_loop, "advance", self._advance)
        session.patches.wrap(self._fit_loop, "on_advance_end", self._end_epoch)

    def reopen(self, fit_loop: dict[str, Any]) -> None:
        """Call with a checkpoint's state of the loop, before Lightning loads it."""
        can_reopen = hasattr(self._fit_loop.epoch_loop, "_skip_next_val")  # From Lightning 2.5 on.
        self._open = Counters.of_open_epoch(fit_loop) if can_reopen else None
        if self._open is not None:
            self._open.write_to(fit_loop)

    def _load(self, load: Original) -> Any:
        data, stopped = self._session.data, None if self._trainer.ckpt_path else self._stopped
        data.continues_epoch, self._stopped = stopped is not None, None
        loaded = load()
        if (position := data.position) is None:
            return loaded
        if self._open is not None:  # Unless its stream outlives epochs, the sampler is already at the next one.
            next_epoch = None if position.seen.cursors else position.epoch
            position.amend(counters=self._open, next_epoch=next_epoch)
        elif stopped is not None and position.seen.cursors:
            position.amend(counters=stopped)
            stopped.write_to(state := self._fit_loop.state_dict())
            self._fit_loop.load_state_dict(state)
        return loaded

    def _advance(self, advance: Original, *args: Any, **kwargs: Any) -> None:
        loop = self._fit_loop.epoch_loop
        if self._open is not None and loop.restarting and loop.batch_progress.is_last_batch:
            loop._skip_next_val, loop.val_loop.restarting = self._open.is_validated, False
        else:
            advance(*args, **kwargs)

    def _end_epoch(self, end: Original) -> None:
        with Patches() as patches:
            if self._open is not None:
                for owner in (*self._trainer.callbacks, self._trainer.lightning_module):
                    patches.wrap(owner, "on_train_epoch_end", self._without_batches)
            self._open = None
            end()

    def _without_batches(self, hook: Original, *args: Any, **kwargs: Any) -> None:
        """A hook that needs a training batch's outputs or metrics would otherwise end every resumed run."""
        try:
            hook(*args, **kwargs)
        except Exception as error:
            if not isinstance(error, _NO_DATA_ERRORS) and type(error).__name__ != "MisconfigurationException":
                raise
            with self._session.notices.best_effort("on_train_epoch_end of an epoch resumed after its last batch"):
                raise
