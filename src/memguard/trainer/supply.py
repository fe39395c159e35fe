"""The training data: finding their sampler whenever Lightning loads them, and putting it under the guard."""

from collections.abc import Callable
from typing import Any

from memguard.errors import MemGuardError
from memguard.trainer.context import Context
from memguard.trainer.lesson import Lesson
from memguard.trainer.link import Link
from memguard.trainer.loaders import find_sampler, loaders_in
from memguard.trainer.steering import Steering
from memguard.trainer.support import check_loader, check_sampler_habits, takes_iterator
from memguard.trainer.training import Training


class Supply:
    def __init__(self, context: Context, training: Training) -> None:
        #: What an earlier fit of this model learned.
        self.lesson: Lesson | None = None
        self._context, self._training = context, training
        self._saved: dict[str, Any] | None = None
        self._is_restored = False
        context.seam.wrap_train_loader(self._load)
        context.seam.wrap_iterating(self.in_trainers_turn)
        context.seam.watch_step_estimate(self._refuse_unknown_steps)

    def state_dict(self) -> dict[str, Any] | None:
        steering = self._training.steering
        return steering.state_dict() if steering else self._saved

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """It takes effect when the data are next loaded."""
        self._saved, self.lesson, self._is_restored = state, None, True

    def in_trainers_turn(self, run: Callable[..., Any], *args: Any) -> Any:
        """The turn ends early once a batch has been fetched."""
        if self._training.steering is not None:
            self._training.steering.link.turn.set(is_trainers=True)
        try:
            return run(*args)
        finally:
            if self._training.steering is not None:
                self._training.steering.link.turn.set(is_trainers=False)

    def _load(self, load: Callable[[], Any]) -> Any:
        """Take the sampler in hand, before Lightning draws its first batch."""
        context, training, loaded = self._context, self._training, load()
        context.journal.step = self._context.trainer.global_step
        loaders = list(loaders_in(loaded))
        if len(loaders) > 1:
            if any(find_sampler(loader, "no", context.patches) for loader in loaders):
                headline = "with several training DataLoaders, samplers keep their sizes. Batches are still split."
                context.journal.notice("several_loaders", headline, once=True, by_all_ranks=True)
            return loaded
        found = find_sampler(loaders[0], context.options.adopt_sampler, context.patches)
        if found is None:
            if context.options.adopt_sampler != "no":
                headline = "warning: adopt_sampler found no DynamicBucketingSampler in the training DataLoader."
                context.journal.notice("no_sampler", headline, once=True, by_all_ranks=True)
            training.steering = None
            return loaded
        check_sampler_habits(context.seam, found)
        check_loader(found, context.journal.world_size)
        if found.is_in_dataset and takes_iterator(context.trainer.lightning_module.training_step):
            return loaded
        is_reload = training.steering is not None and not self._is_restored  # reload_dataloaders_every_n_epochs
        if training.steering is not None and is_reload:
            self._saved = training.steering.state_dict()
        elif self.lesson is not None:
            self._saved = self.lesson.for_sampler(found.sampler.feed, context.trainer.current_epoch)
        self._is_restored = False
        link = Link(context, found)
        training.steering = Steering(
            context, link, training.gauge.budget, self._saved, is_reload=is_reload, can_split=training.can_split
        )
        return loaded

    def _refuse_unknown_steps(self) -> None:
        if self._training.steering is None:
            return
        name = self._training.steering.link.feed.config.name
        text = (
            f"trainer.estimated_stepping_batches is -1, because with {name} the number of steps in an epoch is not "
            "known. A schedule built on it would train at a learning rate of zero. Set Trainer(max_steps=...)."
        )
        if not self._context.trainer.optimizers:
            raise MemGuardError(text)
        self._context.journal.notice("no_estimate", f"warning: {text}", once=True, by_all_ranks=True)
