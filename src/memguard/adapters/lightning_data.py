"""A memguard sampler under a Trainer: steering it, and telling Lightning how long its epochs are.

The sampler has to be reached before its first batch is drawn, and no hook runs between the loading and that. Nothing
here is on the way of a step, except for schedulers that follow the data.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

from torch.utils.data import DataLoader

from memguard.adapters.lightning_loop import LightningLoop, Original
from memguard.adapters.lightning_resume import UnfinishedEpoch
from memguard.errors import MemGuardError
from memguard.options import Options
from memguard.patches import Patches
from memguard.private import lightning as private
from memguard.sampling.core import SamplerCore
from memguard.sampling.loaders import (
    SamplerLocation,
    check_evaluation_loader,
    has_sampler,
    sampler_names,
    why_unsteered,
)
from memguard.sampling.position import DataPosition
from memguard.session import Session

#: Epochs are counted ahead until they add up to this many examples. Later ones are estimated.
_COUNTED_EXAMPLES, _LEAST_COUNTED_EPOCHS = 3_000_000, 3


class Steering:
    """The wrappers that hand a fit's training DataLoader to the session."""

    def __init__(self, options: Options, session: Session, loop: LightningLoop, unfinished: UnfinishedEpoch) -> None:
        self._options, self._session, self._loop, self._unfinished = options, session, loop, unfinished
        self._trainer: Any = loop.trainer
        self._length = EpochLength(loop, session)
        wrap, trainer = session.patches.wrap, self._trainer
        wrap(private.training_source(trainer), "dataloader", self._load)
        wrap(private.validation_source(trainer), "dataloader", self._load_validation)
        # The two calls in which Lightning may make its training iterator.
        wrap(trainer.fit_loop, "setup_data", self._set_up)
        wrap(trainer.fit_loop.epoch_loop, "on_run_start", self._iterate)

    def _set_up(self, set_up: Original, *args: Any) -> None:
        self._iterate(set_up, *args)
        self._length.set_for_epoch()

    def _iterate(self, make_iterator: Original, *args: Any) -> None:
        with self._session.data.fetching(is_new_pass=True):
            make_iterator(*args)

    def _load(self, load: Callable[[], Any]) -> Any:
        self._session.notices.step, loaded = self._loop.step, load()
        with self._unfinished.placing_sampler():
            self._attach(*_loaders_in(loaded))
        if self._trainer.enable_validation and not (source := private.validation_source(self._trainer)).is_module():
            check_evaluation_loader(source.instance)
        return loaded

    def _load_validation(self, load: Callable[[], Any]) -> Any:
        check_evaluation_loader(loaded := load())
        return loaded

    def _attach(self, loader: Any, *others: Any) -> None:
        data, notice, adopt = self._session.data, self._session.notices.notice, self._options.adopt_sampler
        if others:
            data.detach()
            if any(has_sampler(each, "no") for each in (loader, *others)):
                self._length.has_unsteered_sampler = True
                headline = "with several training DataLoaders, samplers keep their sizes."
                notice("several_loaders", headline, once=True, by_all_ranks=True)
        elif not data.attach(loader, self._accepts) and adopt != "no" and not why_unsteered(loader, adopt):
            found = " and ".join(sampler_names(loader)) or "no sampler"
            headline = f"warning: adopt_sampler found no DynamicBucketingSampler or DynamicCutSampler, but {found}."
            notice("no_sampler", headline, "Batch sizes stay as they are.", once=True, by_all_ranks=True)

    def _accepts(self, location: SamplerLocation) -> bool:
        """Refuse the Trainer settings that do the sampler's job, or need the epoch's length that it leaves unknown."""
        trainer, name = self._trainer, location.cores[0].config.name
        if not trainer.callbacks:
            raise MemGuardError(f"{name} sets the batch sizes, so scale_batch_size has nothing to scale. Leave it out.")
        if private.adds_distributed_sampler(trainer) and not location.is_in_dataset:
            raise MemGuardError(
                f"{name} shares the data among ranks itself. Pass Trainer(use_distributed_sampler=False), and give "
                "your other DataLoaders a DistributedSampler."
            )
        has_length = self._options.keep_batches and location.can_count_steps
        for option in ("val_check_interval", "limit_train_batches"):
            if isinstance(value := getattr(trainer, option), float) and 0 < value < 1 and not has_length:
                raise MemGuardError(
                    f"{option}={value} is a share of an epoch, but with {name} the number of batches in an epoch is "
                    f"not known. Give a number of batches, such as {option}=1000."
                )
        if is_hidden := location.is_in_dataset and self._loop.takes_iterator("train"):
            self._length.has_unsteered_sampler = True
            headline = f"warning: {name} is not steered: it is inside the dataset, and the step takes dataloader_iter."
            self._session.notices.notice("unsteered", headline, once=True, by_all_ranks=True)
        return not is_hidden


class EpochLength:
    """Corrects what Lightning derives from an epoch's length, ``estimated_stepping_batches`` above all.

    1. A sampler that keeps its sizes has a length. Lightning asks for it once, but a shuffled epoch packs into a few
       batches more or fewer than the last, so each is counted.
    2. Where sizes follow memory, no one knows the length, and Lightning's estimate is -1 without a word. The progress
       bar then shows the share of the data that is done.
    3. Under a ceiling, the estimate is what the user's batches would take, and the schedulers are *paced*: after any
       share of the data, they have made that share of the estimate's steps. So they end with the run, whatever shrinks.
    """

    def __init__(self, loop: LightningLoop, session: Session) -> None:
        self._loop, self._session, self._data = loop, session, session.data
        self._trainer: Any = loop.trainer
        self._is_paced = self.has_unsteered_sampler = False
        #: Those of this Trainer's last fit, if any. They stay until ``configure_optimizers`` has returned.
        self._old_optimizers = self._trainer.optimizers
        loop.epoch_steps = loop.scheduler_steps = 0
        trainer, patches = self._trainer, session.patches
        cls: Any = type(trainer)  # A property can be patched only on its class.
        original = cls.estimated_stepping_batches.fget
        estimate = property(lambda asked: self._estimate(original(asked)) if asked is trainer else original(asked))
        patches.set(cls, "estimated_stepping_batches", estimate)
        if trainer.progress_bar_callback is not None:
            patches.wrap(trainer.progress_bar_callback, "get_metrics", self._with_share)

    def set_for_epoch(self) -> None:
        trainer, fit_loop, core = self._trainer, self._trainer.fit_loop, self._sized_core
        if core is None or not math.isfinite(fit_loop.max_batches):  # A wrapper may hide the length.
            return
        count = fit_loop.max_batches = self._batches(core, fit_loop.epoch_progress.current.processed)
        private.training_loader(trainer).limits = [count]
        if isinstance(share := trainer.val_check_interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(int(count * share), 1)

    @property
    def _sized_core(self) -> SamplerCore | None:
        core, location = self._data.core, self._data.location
        return core if core and location and core.steering.keeps_sizes and location.can_count_steps else None

    def _batches(self, core: SamplerCore, epoch: int) -> int:
        count, limit = core.count_steps(epoch), self._trainer.limit_train_batches
        return min(count, limit) if isinstance(limit, int) else max(int(count * limit), 1)

    def _with_share(self, get_metrics: Original, *args: Any, **kwargs: Any) -> Any:
        metrics, position = get_metrics(*args, **kwargs), self._data.position
        if position is None or self._sized_core is not None or (share := position.share) is None:
            return metrics
        left = "" if (seconds := position.seconds_left) is None else f", {timedelta(seconds=round(seconds))} left"
        return {**metrics, "data": f"{share:.0%}{left}"}

    def _estimate(self, steps: float) -> float:
        """In place of Lightning's ``steps``."""
        trainer, core = self._trainer, self._sized_core
        is_configuring = not trainer.optimizers or trainer.optimizers is self._old_optimizers
        if not ((position := self._data.position) or self.has_unsteered_sampler) or trainer.max_epochs == -1:
            return steps
        if core is not None and math.isfinite(trainer.num_training_batches):
            return self._counted_steps(core)
        if is_configuring and position is not None:
            self._pace(position, steps)
        if self._is_paced:
            return self._paced_steps
        if steps != -1:
            return steps
        if is_configuring:
            raise MemGuardError(self._refusal())
        self._session.notices.notice("no_estimate", f"warning: {self._refusal()}", once=True, by_all_ranks=True)
        return steps

    def _counted_steps(self, core: SamplerCore) -> float:
        trainer = self._trainer
        epochs, most = max(trainer.max_epochs, 1), math.inf if trainer.max_steps == -1 else trainer.max_steps
        counted = min(epochs, max(_COUNTED_EXAMPLES // (core.source.size or 1), _LEAST_COUNTED_EPOCHS))
        steps: list[int] = []
        while len(steps) < counted and sum(steps) < most:
            steps.append(math.ceil(self._batches(core, len(steps)) / trainer.accumulate_grad_batches))
        # Rather too many than too few, for which OneCycleLR would raise.
        later = 2 * max(steps, default=0) - min(steps, default=0) + 1
        return min(sum(steps) + later * (epochs - len(steps)), most)

    def _pace(self, position: DataPosition, most_steps: float) -> None:
        """If the sampler has a ceiling and data of known size, and the epochs end before Lightning's ``most_steps``."""
        trainer, loop, core = self._trainer, self._loop, position.location.cores[0]
        has_ceiling = core.config.frozen is not None or core.config.ceiling.sets_batches  # max_cuts alone is none.
        can_count = has_ceiling and position.location.can_count_steps and position.share is not None
        if self._is_paced or not can_count or loop.steps_optimizers_itself:
            return
        if not trainer.ckpt_path:  # A resumed scheduler has the total that it was made with.
            batches = min(core.count_own_steps(), self._most_batches)
            loop.epoch_steps = math.ceil(batches / trainer.accumulate_grad_batches)
            if most_steps != -1 and most_steps <= self._paced_steps:
                loop.epoch_steps = 0
            loop.scheduler_steps = loop.epoch * loop.epoch_steps  # A further fit's scheduler begins at its start.
        if loop.epoch_steps > 0:
            self._is_paced = True
            self._session.patches.wrap(trainer.fit_loop, "on_run_start", self._start)
            self._session.patches.wrap(trainer.fit_loop.epoch_loop, "update_lr_schedulers", self._step_schedulers)

    @property
    def _paced_steps(self) -> int:
        steps, most_steps = self._loop.epoch_steps * max(int(self._trainer.max_epochs), 1), self._trainer.max_steps
        return steps if most_steps == -1 else min(steps, int(most_steps))

    @property
    def _most_batches(self) -> float:
        limit = self._trainer.limit_train_batches
        return limit if isinstance(limit, int) else math.inf

    def _start(self, start: Callable[[], None]) -> None:
        """A module that sets its own rate from ``global_step`` would run past the estimate."""
        if not any(config.interval == "step" for config in self._trainer.lr_scheduler_configs):
            raise MemGuardError(self._refusal())
        start()

    def _step_schedulers(self, step: Original, interval: str, update_plateau_schedulers: bool) -> None:
        trainer, loop, position = self._trainer, self._loop, self._data.position
        is_search = any(private.is_from_lr_find(config.scheduler) for config in trainer.lr_scheduler_configs)
        if position is None or interval != "step" or update_plateau_schedulers or is_search:
            step(interval, update_plateau_schedulers=update_plateau_schedulers)
            return
        batches = trainer.fit_loop.batch_idx + 1
        share = 1 if loop.is_last_batch else max(position.share or 0, batches / self._most_batches)
        # Batches that have shrunk may reach max_steps first.
        by_steps = loop.step * self._paced_steps // trainer.max_steps if trainer.max_steps > 0 else 0
        due = min(max(int((loop.epoch + share) * loop.epoch_steps), by_steps), self._paced_steps)
        while loop.scheduler_steps < due and not private.is_accumulating(trainer):
            loop.scheduler_steps += 1
            with Patches() as patches:  # Lightning would judge each one's frequency by the batch's index.
                for config in trainer.lr_scheduler_configs:
                    patches.set(config, "frequency", batches + 1 if loop.scheduler_steps % config.frequency else 1)
                step(interval, update_plateau_schedulers=False)

    def _refusal(self) -> str:
        name, ceiling = "a memguard sampler", "max_duration"
        if (core := self._data.core) is not None:
            name, ceiling = core.config.name, core.config.ceiling_name
        return (
            f"With {name} the number of steps in an epoch is not known, so a schedule that is built on "
            "trainer.estimated_stepping_batches would train at wrong learning rates. Set Trainer(max_steps=...) in "
            f"place of max_epochs. Or use a single sampler with {ceiling}= and data of known size, and "
            'return a scheduler with interval="step" from configure_optimizers. To resume, do not change keep_batches.'
        )


def _loaders_in(loaders: Any) -> Iterator[Any]:
    loaders = getattr(loaders, "flattened", loaders)  # A CombinedLoader.
    items = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
    if isinstance(items, list | tuple) and any(isinstance(item, DataLoader) for item in items):
        for item in items:
            yield from _loaders_in(item)
    else:
        yield loaders
