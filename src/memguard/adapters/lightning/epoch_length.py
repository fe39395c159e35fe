"""Telling Lightning how long an epoch is, or how much of it is done where that cannot be known."""

import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from memguard.sampling.core import SamplerCore
from memguard.session import Session

#: Epochs are counted ahead until they add up to this many examples. Later ones are estimated.
_COUNTED_EXAMPLES, _LEAST_COUNTED_EPOCHS = 3_000_000, 3


class EpochLength:
    """Lightning asks for ``len()`` once, but a shuffled epoch packs into a few batches more or fewer than the last."""

    def __init__(self, trainer: Any, session: Session) -> None:
        self._trainer, self._data = trainer, session.data
        session.patches.wrap(trainer.fit_loop, "setup_data", self._set_up)
        if trainer.progress_bar_callback is not None:
            session.patches.wrap(trainer.progress_bar_callback, "get_metrics", self._with_share)

    def total_steps(self, estimate: float) -> float:
        """In place of Lightning's ``estimate``, which takes every epoch to be as long as the first."""
        trainer, feed = self._trainer, self._sized_feed
        if feed is None or trainer.max_epochs == -1 or not math.isfinite(trainer.num_training_batches):
            return estimate
        epochs, most = max(trainer.max_epochs, 1), math.inf if trainer.max_steps == -1 else trainer.max_steps
        counted = min(epochs, max(_COUNTED_EXAMPLES // (feed.source.size or 1), _LEAST_COUNTED_EPOCHS))
        steps: list[int] = []
        while len(steps) < counted and sum(steps) < most:
            steps.append(math.ceil(self._batches(feed, len(steps)) / trainer.accumulate_grad_batches))
        # Rather too many than too few, for which OneCycleLR would raise.
        later = 2 * max(steps, default=0) - min(steps, default=0) + 1
        return min(sum(steps) + later * (epochs - len(steps)), most)

    @property
    def _sized_feed(self) -> SamplerCore | None:
        core, location = self._data.core, self._data.location
        return core if core and location and core.steering.keeps_sizes and location.can_count_steps else None

    def _batches(self, feed: SamplerCore, epoch: int) -> int:
        count, limit = feed.count_steps(epoch), self._trainer.limit_train_batches
        return min(count, limit) if isinstance(limit, int) else max(int(count * limit), 1)

    def _set_up(self, set_up: Callable[..., None], *args: Any) -> None:
        set_up(*args)
        trainer, fit_loop, feed = self._trainer, self._trainer.fit_loop, self._sized_feed
        if feed is None or not math.isfinite(fit_loop.max_batches):  # A wrapper may hide the length.
            return
        count = fit_loop.max_batches = self._batches(feed, fit_loop.epoch_progress.current.processed)
        fit_loop._combined_loader.limits = [count]
        if isinstance(share := trainer.val_check_interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(int(count * share), 1)

    def _with_share(self, get_metrics: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        metrics, progress = get_metrics(*args, **kwargs), self._data.position
        if progress is None or self._sized_feed is not None or (share := progress.share) is None:
            return metrics
        left = "" if (seconds := progress.seconds_left) is None else f", {timedelta(seconds=round(seconds))} left"
        return {**metrics, "data": f"{share:.0%}{left}"}
