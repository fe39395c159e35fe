"""The patches of Lightning's loops that hand its steps and its data to the guard.

A callback's hooks run before and after a step, and none runs when it fails. To run a step again, or to reach a sampler
before its first batch is drawn, there is no way but through the loops.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from memguard.batches.transfers import Transfers
from memguard.diagnostics.reporter import BatchFacts
from memguard.errors import MemGuardError
from memguard.execution.stage import Step
from memguard.guard import Guard
from memguard.integrations.lightning.epoch_length import EpochLength
from memguard.integrations.lightning.logs import HeldLogs
from memguard.integrations.lightning.loop import HOOKS, LightningLoop
from memguard.integrations.lightning.steps import EvaluationStep, TrainingStep
from memguard.patches import Patches
from memguard.run import Run
from memguard.splitting.sync import reduced_by
from memguard.steering.channel import Arrival
from memguard.steering.loaders import SamplerSite, check_evaluation_loader, has_sampler, sampler_names, why_unsteered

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
    def __init__(self, callback: object, guard: Guard, run: Run, loop: LightningLoop) -> None:
        self._callback, self._guard, self._run, self._loop = callback, guard, run, loop
        self._trainer = trainer = loop.trainer
        self._logs: dict[str, HeldLogs] = defaultdict(partial(HeldLogs, trainer))
        #: What is undone when the batch in hand is done, and that batch as the DataLoader gave it.
        self._batch_scope: ExitStack | None = None
        self._arrival: Arrival | None = None
        self._host_batch: Any = None
        self._transfers: Transfers | None = None
        self._has_stepped = False
        self._fetches_its_own = trainer.state.fn == "fit" and loop.takes_iterator("train")

        patches, fit_loop, epoch_loop = run.patches, trainer.fit_loop, trainer.fit_loop.epoch_loop
        # The data.
        patches.wrap(fit_loop._data_source, "dataloader", self._load)
        patches.wrap(epoch_loop.val_loop._data_source, "dataloader", self._load_validation)
        patches.wrap(fit_loop, "setup_data", self._iterate)
        patches.wrap(epoch_loop, "on_run_start", self._iterate)
        patches.wrap(trainer.precision_plugin, "convert_input", self._receive)
        patches.wrap(trainer.strategy, "batch_to_device", self._transfer)
        self._watch_step_estimate(EpochLength(trainer, run))
        # The steps.
        self._wrap_step(epoch_loop, "advance", self._advance)
        self._wrap_step(epoch_loop.automatic_optimization, "run", self._train)
        self._wrap_step(epoch_loop.manual_optimization, "run", self._train)
        self._wrap_step(epoch_loop.automatic_optimization, "_make_closure", self._make_closure)
        self._wrap_step(trainer.predict_loop, "_predict_step", self._around_batch)
        for evaluation_loop in (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            self._wrap_step(evaluation_loop, "_evaluation_step", self._around_batch)
        for stage in ("validate", "test", "predict"):
            self._wrap_step(trainer.strategy, HOOKS[stage], partial(self._evaluate, stage))
        # The run.
        patches.wrap(fit_loop, "run", self._stay_hooked)
        if hasattr(trainer.strategy, "configure_ddp"):
            patches.wrap(trainer.strategy, "configure_ddp", self._configure_ddp)

    # The steps.

    def _advance(self, advance: Original, *args: Any) -> None:
        """All that Lightning does for one training batch."""
        data, self._arrival, self._has_stepped = self._run.data, None, False
        if data.progress is not None and data.progress.seen.counters is None:
            data.progress.amend(counters=self._loop.counters())
        try:
            with data.fetching():
                self._around_batch(advance, *args)
            if self._arrival is not None and not self._has_stepped:  # Lightning passes over a batch that is None.
                self._loop.is_in_batch = True
                data.pass_over(self._arrival)
        except StopIteration:
            data.end_epoch(is_exhausted=self._arrival is None)
            data.commit()
            raise
        finally:
            self._arrival, self._loop.is_in_batch = None, False
            self._run.updates.release_signals()

    def _around_batch(self, run_batch: Original, *args: Any, **kwargs: Any) -> Any:
        outer = self._batch_scope, self._host_batch
        self._host_batch = None
        try:
            with ExitStack() as self._batch_scope:
                if self._trainer.training and self._fetches_its_own:
                    self._batch_scope.enter_context(self._run.watching(None))
                return run_batch(*args, **kwargs)
        finally:
            self._batch_scope, self._host_batch = outer

    def _train(self, run_step: Original, *args: Any) -> Any:
        """Forward, backward and the optimizer. The last of ``args`` holds the step's own."""
        run, loop, batch = self._run, self._loop, args[-1].get("batch")
        arrival = Arrival(self._host_batch, *((self._arrival.info, self._arrival.worker) if self._arrival else ()))
        loop.is_in_batch = self._has_stepped = True
        fetched, step_number = self._trainer.fit_loop._data_fetcher.fetched, loop.step
        try:
            with self._guard.training_step(batch, arrival, loop.batch_idx) as step, ExitStack() as after:
                if self._fetches_its_own:
                    after.callback(self._catch_up, step, fetched)
                output = run_step(*args)
                for optimizer in loop.optimizers:  # For one that has no hooks.
                    run.updates.end(optimizer)
                if loop.step != step_number:  # Also where a GradScaler has skipped the update.
                    run.data.commit()
        finally:
            run.end_update_phase()
        self._guard.finish_step()
        return output

    def _make_closure(self, make: Original, kwargs: dict[str, Any], optimizer: Any, batch_idx: int) -> Any:
        """Wrapping ``training_step`` would not do: Lightning clears the gradients between it and backward."""
        run, trainer, stock = self._run, self._trainer, make(kwargs, optimizer, batch_idx)

        @torch.enable_grad()
        def closure(*_: Any, **__: Any) -> Any:
            assert run.step is not None
            adapter = TrainingStep(trainer, self._logs["train"], kwargs, optimizer, batch_idx)
            accumulates = trainer.accumulate_grad_batches > 1
            if adapter.opens_accumulation:
                run.start_accumulation({})
                # Later batches run backward on top of this one's gradients, and it is they that the plan must hold.
                run.training.tracker.is_usual &= not accumulates
            run.step.facts.batch, run.step.transfers, self._transfers = kwargs["batch"], self._transfers, None
            result = run.execute(run.step, adapter, may_accumulate=accumulates and adapter.has_backward)
            loss, outputs = (result.loss, result.outputs) if result else (None, {})
            if result is None and any(p.grad is not None for p in self._loop.module.parameters()):
                loss = torch.zeros((), device=self._loop.device)  # Earlier batches' gradients, or other ranks'.
            if loss is not None and adapter.has_backward:
                adapter.after_backward(loss)
            return trainer.fit_loop.epoch_loop.automatic_optimization.output_result_cls(loss, extra=outputs)

        if run.training.executor is not None:
            stock.closure = closure
        return stock

    def _catch_up(self, step: Step, fetched: int) -> None:
        """A step that takes ``dataloader_iter`` shows its batch only afterwards."""
        run, fetcher = self._run, self._trainer.fit_loop._data_fetcher
        for _ in range(fetcher.fetched - fetched):
            self._arrival = run.data.receive(None)
            run.data.advance(self._arrival)
            step.facts.batch, step.facts.info = fetcher._batch, self._arrival.info
        if step.facts.batch is not None:
            with run.notices.best_effort("reading a batch"):
                step.facts.signature = run.training.signature_of(step.facts.batch)
        if self._loop.step != step.number:
            run.data.commit()

    def _evaluate(self, stage: str, step: Original, *args: Any, **kwargs: Any) -> Any:
        def run_step(batch: Any) -> Any:
            return step(batch, *args[1:], **kwargs) if args else step(**{**kwargs, "batch": batch})

        if not args and "batch" not in kwargs:
            return step(**kwargs)
        given = {**kwargs, **dict(zip(("batch", "batch_idx", "dataloader_idx"), args, strict=False))}
        batch = given["batch"]
        if self._run.stage(stage).executor is None:  # Its logs need not be held, and its batch may be an iterator.
            facts = BatchFacts(stage, None if isinstance(batch, Iterator) else batch)
            with self._run.explaining(self._run.stage(stage).begin(facts)):
                return run_step(batch)
        facts = BatchFacts(stage, batch, None, None, given.get("batch_idx", 0), given.get("dataloader_idx"))
        result = self._run.evaluate(facts, EvaluationStep(self._logs[stage], run_step), self._host_batch)
        return result and result.outputs

    # The data.

    def _load(self, load: Callable[[], Any]) -> Any:
        """Steer the sampler before Lightning draws its first batch."""
        run, adopt, loaded = self._run, self._guard.options.adopt_sampler, load()
        run.notices.step, loaders = self._loop.step, list(_loaders_in(loaded))
        if len(loaders) > 1:
            run.data.detach()
            if any(has_sampler(loader, "no") for loader in loaders):
                headline = "with several training DataLoaders, samplers keep their sizes. Batches are still split."
                run.notices.notice("several_loaders", headline, once=True, by_all_ranks=True)
        elif not run.data.attach(loaders[0], self._accepts) and adopt != "no" and not why_unsteered(loaders[0], adopt):
            found = " and ".join(sampler_names(loaders[0])) or "no sampler"
            headline = f"warning: adopt_sampler found no DynamicBucketingSampler or DynamicCutSampler, but {found}."
            run.notices.notice("no_sampler", headline, "Batch sizes stay as they are.", once=True, by_all_ranks=True)
        source = self._trainer.fit_loop.epoch_loop.val_loop._data_source
        if self._trainer.enable_validation and not source.is_module():
            check_evaluation_loader(source.instance)
        return loaded

    def _load_validation(self, load: Callable[[], Any]) -> Any:
        check_evaluation_loader(loaded := load())
        return loaded

    def _accepts(self, site: SamplerSite) -> bool:
        """Refuse the Trainer settings that do the sampler's job, or need the epoch's length that it leaves unknown."""
        trainer, name, connector = self._trainer, site.feeds[0].config.name, self._trainer._accelerator_connector
        if self._is_scaling_batch_size:
            raise MemGuardError(f"{name} sets the batch sizes, so scale_batch_size has nothing to scale. Leave it out.")
        if connector.use_distributed_sampler and connector.is_distributed and not site.is_in_dataset:
            raise MemGuardError(
                f"{name} shares the data among ranks itself. Pass Trainer(use_distributed_sampler=False), and give "
                "your other DataLoaders a DistributedSampler."
            )
        has_length = self._guard.options.keep_batches and site.can_count_steps
        for option in ("val_check_interval", "limit_train_batches"):
            if isinstance(value := getattr(trainer, option), float) and 0 < value < 1 and not has_length:
                raise MemGuardError(
                    f"{option}={value} is a share of an epoch, but with {name} the number of batches in an epoch is "
                    f"not known. Give a number of batches, such as {option}=1000."
                )
        if is_hidden := site.is_in_dataset and self._fetches_its_own:
            headline = f"warning: {name} is not steered: it is inside the dataset, and the step takes dataloader_iter."
            self._run.notices.notice("unsteered", headline, once=True, by_all_ranks=True)
        return not is_hidden

    def _iterate(self, make_iterator: Original, *args: Any) -> Any:
        """Around the two calls in which Lightning may make its training iterator."""
        with self._run.data.fetching(is_new_pass=True):
            return make_iterator(*args)

    def _receive(self, convert: Original, batch: Any) -> Any:
        if self._batch_scope is not None and self._trainer.training and self._arrival is None and not self._has_stepped:
            self._arrival = self._run.data.receive(batch)
            batch = self._arrival.batch
        return convert(batch)

    def _transfer(self, transfer: Original, batch: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if self._batch_scope is None or self._host_batch is not None or self._fetches_its_own:
            return transfer(batch, *args, **kwargs)
        self._host_batch = batch
        self._batch_scope.enter_context(self._run.watching(batch))
        self._transfers = Transfers() if self._guard.options.keep_batches and trainer.training else None
        try:
            with self._transfers or nullcontext():
                return transfer(batch, *args, **kwargs)
        except Exception as error:
            stage = "validate" if trainer.sanity_checking else trainer.state.stage.value
            facts = BatchFacts(stage, batch, None, self._arrival.info if self._arrival and trainer.training else None)
            self._run.explain(error, "The batch could not even be moved to the device.", "transfer", facts)
            raise

    def _watch_step_estimate(self, length: EpochLength) -> None:
        """``estimated_stepping_batches`` answers -1 without a word. A property can be wrapped only on its class."""
        cls, name = type(self._trainer), "estimated_stepping_batches"
        original = getattr(cls, name)

        def estimate(trainer: Any) -> Any:
            steps = original.fget(trainer)
            if steps == -1 and trainer is self._trainer and (controller := self._run.data.controller):
                text = (
                    f"trainer.{name} is -1, because with {controller.channel.feed.config.name} the number of steps in "
                    "an epoch is not known. A schedule built on it would train at a learning rate of zero. Set "
                    "Trainer(max_steps=...)."
                )
                if not trainer.optimizers:
                    raise MemGuardError(text)
                self._run.notices.notice("no_estimate", f"warning: {text}", once=True, by_all_ranks=True)
            return length.total_steps(steps) if trainer is self._trainer else steps

        undo = partial(setattr, cls, name, original) if name in vars(cls) else partial(delattr, cls, name)
        self._run.patches.callback(undo)
        setattr(cls, name, property(estimate))

    # The run.

    def _stay_hooked(self, run_loop: Original) -> None:
        """The Tuner's ``lr_find`` runs the loop with a callback of its own in place of all others."""
        with Patches() as patches:
            if self._callback not in self._trainer.callbacks and not self._is_scaling_batch_size:
                patches.set(self._trainer, "callbacks", [*self._trainer.callbacks, self._callback])
            run_loop()

    def _configure_ddp(self, configure: Original) -> None:
        configure()
        if isinstance(model := self._trainer.strategy.model, DistributedDataParallel):
            self._loop.reduced = reduced_by(model)

    def _wrap_step(self, target: object, name: str, wrapper: Original) -> None:
        """Except during a search for a batch size, which must meet its OOMs."""

        def call(original: Original, *args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if self._is_scaling_batch_size else wrapper(original, *args, **kwargs)

        self._run.patches.wrap(target, name, call)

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
