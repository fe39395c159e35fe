"""The patches of Lightning's loops that hand its steps and its data to the guard.

A callback's hooks run before and after a step, and none runs when it fails. To be around a step, or to reach a sampler
before its first batch is drawn, there is no way but through the loops.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from memguard.adapters.lightning.epoch_length import EpochLength
from memguard.adapters.lightning.logs import HeldLogs
from memguard.adapters.lightning.loop import HOOKS, LightningLoop
from memguard.adapters.lightning.schedules import Schedules
from memguard.adapters.lightning.steps import EvaluationStep, closure_through
from memguard.batches.transfers import Transfers
from memguard.diagnostics.reporter import BatchFacts
from memguard.errors import MemGuardError
from memguard.options import Options
from memguard.patches import Patches
from memguard.sampling.data import FetchedBatch
from memguard.sampling.loaders import (
    SamplerLocation,
    check_evaluation_loader,
    has_sampler,
    sampler_names,
    why_unsteered,
)
from memguard.session import Session
from memguard.stage import Step

Original = Callable[..., Any]


def close_on_teardown(trainer: Any, close: Callable[[], None]) -> None:
    """However the run ends. ``Callback.teardown`` is skipped after an exception."""
    patches = Patches()

    def teardown(original: Original) -> None:
        ending = sys.exc_info()[1]
        try:
            original()
        except Exception:
            if ending is None:  # Lightning's teardown fails after an error in the DataLoader, and would hide that.
                raise
        finally:
            with patches:
                close()

    patches.wrap(trainer, "_teardown", teardown)


class LoopPatches:
    """Tells the session what a Trainer's loops do, until the run ends."""

    def __init__(self, callback: object, options: Options, session: Session, loop: LightningLoop) -> None:
        self._callback, self._options, self._session, self._loop = callback, options, session, loop
        self._trainer = trainer = loop.trainer
        #: What is undone when the batch in hand is done, and that batch as the DataLoader gave it.
        self._batch_scope: ExitStack | None = None
        self._arrival: FetchedBatch | None = None
        self._host_batch: Any = None
        #: The batch in hand, from its fetch until its step begins.
        self._on_its_way: BatchFacts | None = None
        self._has_stepped = self._is_fetched = False
        self._logs = HeldLogs(trainer)
        self._fetches_its_own = trainer.state.fn == "fit" and loop.takes_iterator("train")

        patches, fit_loop, epoch_loop = session.patches, trainer.fit_loop, trainer.fit_loop.epoch_loop
        # The data.
        patches.wrap(fit_loop._data_source, "dataloader", self._load)
        patches.wrap(epoch_loop.val_loop._data_source, "dataloader", self._load_validation)
        patches.wrap(fit_loop, "setup_data", self._iterate)
        patches.wrap(epoch_loop, "on_run_start", self._iterate)
        patches.wrap(trainer.precision_plugin, "convert_input", self._receive)
        patches.wrap(trainer.strategy, "batch_to_device", self._transfer)
        Schedules(loop, session, EpochLength(trainer, session))
        # The steps.
        self._wrap_step(epoch_loop, "advance", self._advance)
        self._wrap_step(epoch_loop.automatic_optimization, "run", self._train)
        self._wrap_step(epoch_loop.manual_optimization, "run", self._train)
        self._wrap_step(trainer.predict_loop, "_predict_step", self._around_batch)
        for evaluation_loop in (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            self._wrap_step(evaluation_loop, "_evaluation_step", self._around_batch)
        for any_loop in (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            self._wrap_step(any_loop, "on_run_start", self._between_passes)
            self._wrap_step(any_loop, "on_run_end", self._between_passes)
        self._wrap_step(fit_loop, "on_advance_end", self._between_passes)
        for stage in ("validate", "test", "predict"):
            self._wrap_step(trainer.strategy, HOOKS[stage], partial(self._evaluate, stage))
        # The run.
        patches.wrap(fit_loop, "run", self._stay_hooked)

    # The steps.

    def _advance(self, advance: Original, *args: Any) -> None:
        """All that Lightning does for one training batch."""
        data, self._arrival, self._has_stepped = self._session.data, None, False
        if data.position is not None and data.position.seen.counters is None:
            data.position.amend(counters=self._loop.counters())
        try:
            with data.fetching():
                self._around_batch(advance, *args)
            if self._arrival is not None and not self._has_stepped:  # Lightning passes over a batch that is None.
                self._loop.is_in_batch = True
                data.pass_over(self._arrival)
        except StopIteration:
            data.end_epoch(is_exhausted=self._arrival is None)
            raise
        finally:
            self._arrival, self._loop.is_in_batch = None, False
            self._session.updates.release_signals()

    def _around_batch(self, run_batch: Original, *args: Any, **kwargs: Any) -> Any:
        outer = self._batch_scope, self._host_batch, self._is_fetched
        self._host_batch, self._is_fetched = None, False
        try:
            with ExitStack() as self._batch_scope:
                return run_batch(*args, **kwargs)
        except Exception as error:
            if self._on_its_way is not None:
                self._session.explain(error, "transfer", self._on_its_way)
            raise
        finally:
            self._on_its_way = None
            self._batch_scope, self._host_batch, self._is_fetched = outer

    def _train(self, run_step: Original, *args: Any) -> Any:
        """Forward, backward and the optimizer. The last of ``args`` holds the step's own."""
        session, loop, trainer = self._session, self._loop, self._trainer
        arrival = FetchedBatch(self._host_batch, self._arrival.info if self._arrival else None)
        facts = BatchFacts("train", args[-1].get("batch"), None, arrival.info, loop.batch_idx)
        loop.is_in_batch = self._has_stepped = True
        self._on_its_way = None
        fetched, accumulation = trainer.fit_loop._data_fetcher.fetched, trainer.accumulate_grad_batches
        opens_accumulation = accumulation > 1 and facts.batch_idx % accumulation == 0
        step = session.begin_step(facts, arrival, opens_accumulation=opens_accumulation)
        if step.facts.batch is not args[-1].get("batch"):  # An outlier has been left out.
            args[-1]["batch"] = step.facts.batch
        with session.run_step(step), self._splitting(step) if step.may_split else nullcontext():
            try:
                output = {} if step.is_skipped and not step.may_split else run_step(*args)
            finally:
                if self._fetches_its_own:
                    self._catch_up(step, fetched)
            if session.updates.is_updating:  # Its optimizer has no hooks.
                session.updates.end(loop.optimizers[0])
        session.end_step()
        return output

    def _splitting(self, step: Step) -> AbstractContextManager[object]:
        return closure_through(self._trainer, self._logs, partial(self._session.splitter.run, step))

    def _catch_up(self, step: Step, fetched: int) -> None:
        """A step that takes ``dataloader_iter`` shows its batch only afterwards."""
        session, fetcher = self._session, self._trainer.fit_loop._data_fetcher
        for _ in range(fetcher.fetched - fetched):
            self._arrival = session.data.receive(None)
            session.data.advance(self._arrival, step.number)
            step.facts.batch, step.facts.info = fetcher._batch, self._arrival.info
        if step.facts.batch is not None:
            step.facts.signature = session.signature_of(step.facts.batch)

    def _evaluate(self, stage: str, run_step: Original, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        if session.is_in_step:
            return run_step(*args, **kwargs)
        self._on_its_way = None
        given = {**kwargs, **dict(zip(("batch", "batch_idx", "dataloader_idx"), args, strict=False))}
        batch = None if isinstance(given.get("batch"), Iterator) else given.get("batch")
        facts = BatchFacts(stage, batch, None, None, given.get("batch_idx", 0), given.get("dataloader_idx"))
        step = session.begin_step(facts, FetchedBatch(self._host_batch))
        with session.run_step(step):
            if step.may_split:
                return session.splitter.run(step, EvaluationStep(self._logs, run_step, args, kwargs)).outputs
            return run_step(*args, **kwargs)

    def _between_passes(self, run_hooks: Original, *args: Any, **kwargs: Any) -> Any:
        self._session.pass_ending()
        return run_hooks(*args, **kwargs)

    # The data.

    def _load(self, load: Callable[[], Any]) -> Any:
        """Steer the sampler before Lightning draws its first batch."""
        session, adopt, loaded = self._session, self._options.adopt_sampler, load()
        session.notices.step, loaders = self._loop.step, list(_loaders_in(loaded))
        if len(loaders) > 1:
            session.data.detach()
            if any(has_sampler(loader, "no") for loader in loaders):
                headline = "with several training DataLoaders, samplers keep their sizes."
                session.notices.notice("several_loaders", headline, once=True, by_all_ranks=True)
        elif (
            not session.data.attach(loaders[0], self._accepts)
            and adopt != "no"
            and not why_unsteered(loaders[0], adopt)
        ):
            found = " and ".join(sampler_names(loaders[0])) or "no sampler"
            headline = f"warning: adopt_sampler found no DynamicBucketingSampler or DynamicCutSampler, but {found}."
            session.notices.notice(
                "no_sampler", headline, "Batch sizes stay as they are.", once=True, by_all_ranks=True
            )
        source = self._trainer.fit_loop.epoch_loop.val_loop._data_source
        if self._trainer.enable_validation and not source.is_module():
            check_evaluation_loader(source.instance)
        return loaded

    def _load_validation(self, load: Callable[[], Any]) -> Any:
        check_evaluation_loader(loaded := load())
        return loaded

    def _accepts(self, site: SamplerLocation) -> bool:
        """Refuse the Trainer settings that do the sampler's job, or need the epoch's length that it leaves unknown."""
        trainer, name, connector = self._trainer, site.cores[0].config.name, self._trainer._accelerator_connector
        if self._is_scaling_batch_size:
            raise MemGuardError(f"{name} sets the batch sizes, so scale_batch_size has nothing to scale. Leave it out.")
        if connector.use_distributed_sampler and connector.is_distributed and not site.is_in_dataset:
            raise MemGuardError(
                f"{name} shares the data among ranks itself. Pass Trainer(use_distributed_sampler=False), and give "
                "your other DataLoaders a DistributedSampler."
            )
        has_length = self._options.keep_batches and site.can_count_steps
        for option in ("val_check_interval", "limit_train_batches"):
            if isinstance(value := getattr(trainer, option), float) and 0 < value < 1 and not has_length:
                raise MemGuardError(
                    f"{option}={value} is a share of an epoch, but with {name} the number of batches in an epoch is "
                    f"not known. Give a number of batches, such as {option}=1000."
                )
        if is_hidden := site.is_in_dataset and self._fetches_its_own:
            headline = f"warning: {name} is not steered: it is inside the dataset, and the step takes dataloader_iter."
            self._session.notices.notice("unsteered", headline, once=True, by_all_ranks=True)
        return not is_hidden

    def _iterate(self, make_iterator: Original, *args: Any) -> Any:
        """Around the two calls in which Lightning may make its training iterator."""
        with self._session.data.fetching(is_new_pass=True):
            return make_iterator(*args)

    def _receive(self, convert: Original, batch: Any) -> Any:
        if self._batch_scope is not None and not self._is_fetched and not self._session.is_in_step:
            self._is_fetched, info = True, None
            if self._trainer.training:
                self._arrival = self._session.data.receive(batch)
                batch, info = self._arrival.batch, self._arrival.info
            self._on_its_way = BatchFacts(self._stage, batch, None, info)
            self._session.batch_fetched(self._stage, batch)
        return convert(batch)

    def _transfer(self, transfer: Original, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self._batch_scope is None or self._host_batch is not None or self._session.is_in_step:
            return transfer(batch, *args, **kwargs)
        self._host_batch = batch
        self._batch_scope.enter_context(self._session.holding(batch))
        transfers = Transfers() if self._options.keep_batches and self._trainer.training else None
        self._session.splitter.transfers = transfers
        with transfers or nullcontext():
            return transfer(batch, *args, **kwargs)

    @property
    def _stage(self) -> str:
        return "validate" if self._trainer.sanity_checking else str(self._trainer.state.stage.value)

    # The run.

    def _stay_hooked(self, run_loop: Original) -> None:
        """The Tuner's ``lr_find`` runs the loop with a callback of its own in place of all others."""
        with Patches() as patches:
            if self._callback not in self._trainer.callbacks and not self._is_scaling_batch_size:
                patches.set(self._trainer, "callbacks", [*self._trainer.callbacks, self._callback])
            run_loop()

    def _wrap_step(self, target: object, name: str, wrapper: Original) -> None:
        """Except during a search for a batch size, which must meet its OOMs."""

        def call(original: Original, *args: Any, **kwargs: Any) -> Any:
            if self._trainer.callbacks:
                return wrapper(original, *args, **kwargs)
            self._session.step_aside()
            return original(*args, **kwargs)

        self._session.patches.wrap(target, name, call)

    @property
    def _is_scaling_batch_size(self) -> bool:
        """The Tuner's ``scale_batch_size`` runs the loops with no callbacks at all."""
        return not self._trainer.callbacks


def _loaders_in(loaders: Any) -> Iterator[Any]:
    loaders = getattr(loaders, "flattened", loaders)  # A CombinedLoader.
    items = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
    if isinstance(items, list | tuple) and any(isinstance(item, DataLoader) for item in items):
        for item in items:
            yield from _loaders_in(item)
    else:
        yield loaders
