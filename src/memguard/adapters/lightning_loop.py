"""Following a Trainer's loops: the facts that the session asks for, and the events that no callback's hook shows.

Hooks run before and after a step, and none runs when it fails. To be around a step there is no way but through the
loops. A training batch passes ``_advance``, ``_receive``, ``_transfer`` and ``_train``, and a batch of an evaluation
passes ``_receive``, ``_transfer`` and ``_evaluate``.

The Tuner's ``scale_batch_size`` runs the loops with no callbacks. It must meet its OOMs, so all pass its calls on.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from memguard.adapters.lightning_resume import Counters
from memguard.adapters.lightning_splitting import EvaluationStep, HeldLogs, closure_through
from memguard.batches.transfers import Transfers
from memguard.diagnostics.reporter import BatchFacts
from memguard.loop import Loop
from memguard.options import Options
from memguard.patches import Patches
from memguard.private import lightning as private
from memguard.rescue.stage import Step
from memguard.sampling.data import FetchedBatch
from memguard.session import Session

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

Original = Callable[..., Any]

#: Each stage's step.
HOOKS = {"train": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
_KNOWN_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")


def _trainers(path: str) -> Any:
    """A property that reads the Trainer's, with no Python call of ours."""
    return property(attrgetter(f"trainer.{path}"))


class LightningLoop(Loop):
    """The facts of one run of a Trainer."""

    sets_epoch = True
    phase_before_step = "transfer"
    model = _trainers("strategy.model")
    rank = _trainers("global_rank")
    world_size = _trainers("world_size")
    step = _trainers("global_step")
    epoch = _trainers("current_epoch")
    accumulation = _trainers("accumulate_grad_batches")

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.module, self.device = trainer, trainer.lightning_module, trainer.strategy.root_device
        self.root_dir = Path("." if "://" in str(trainer.default_root_dir) else trainer.default_root_dir)
        self.precision, self.opaque, self.has_one_epoch = trainer.precision, (type(trainer),), trainer.max_epochs == 1
        self.is_fit = trainer.state.fn == "fit"
        #: Lightning has begun the batch in hand, and not yet counted it as a logging step.
        self.is_in_batch = False
        #: Where schedulers follow the data: their steps in an epoch, and those that they have made.
        self.epoch_steps = self.scheduler_steps = 0

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return list(self.trainer.optimizers) if self.is_fit else ()

    @property
    def steps_optimizers_itself(self) -> bool:  # type: ignore[override]
        return not self.module.automatic_optimization  # The module's own setup may change it.

    @property
    def is_last_batch(self) -> bool:
        return self.trainer.is_last_batch or self.is_at_batch_limit

    @property
    def is_at_batch_limit(self) -> bool:
        return self.trainer.fit_loop.batch_idx + 1 >= self.trainer.num_training_batches

    def will_use_gradients(self, *, is_epoch_over: bool = False) -> bool:
        return not is_epoch_over

    def counters(self, *, is_epoch_over: bool = False) -> Counters:
        progress = self.trainer.fit_loop.epoch_loop.batch_progress
        logging_step = private.logging_step(self.trainer) + self.is_in_batch
        is_last_batch = self.is_in_batch and self.is_last_batch
        counters = Counters(self.epoch, progress.current.ready, progress.total.ready, logging_step, is_last_batch)
        return counters.at_next_epoch() if is_epoch_over else counters

    def state_dict(self) -> dict[str, Any]:
        return {"epoch_steps": self.epoch_steps, "scheduler_steps": self.scheduler_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch_steps, self.scheduler_steps = state.get("epoch_steps", 0), state.get("scheduler_steps", 0)

    def after_update(self, optimizer: Optimizer | None) -> bool:
        return False  # The schedulers have yet to step.

    def is_combined(self, batch: Any) -> bool:
        if self.trainer.training and type(batch) is not type(self.trainer.train_dataloader):  # The usual step's answer.
            return False
        loaders = private.combined_loaders(self.trainer)
        # A hook may have made another batch of theirs.
        is_alike = loaders is not None and type(batch) is type(loaders) and len(batch) == len(loaders)
        return is_alike and (not isinstance(batch, Mapping) or batch.keys() == loaders.keys())

    def step_name(self, stage: str) -> str:
        return HOOKS[stage]

    def obstacle(self, stage: str) -> str | None:
        # By name, because the classes exist once in each Lightning package. A subclass passes if it leaves the step be.
        cls, hook = type(self.trainer.strategy), HOOKS[stage]
        known = next((base for base in cls.__mro__ if base.__name__ in _KNOWN_STRATEGIES), None)
        if known is None or any(getattr(cls, name) is not getattr(known, name) for name in ("backward", hook)):
            return f"{cls.__name__} runs the step in its own way"
        if self.takes_iterator(stage):
            return f"{hook} takes dataloader_iter, and fetches its own batches"
        if self.model is not self.module and not isinstance(self.model, DistributedDataParallel):
            return f"the model is wrapped in {type(self.model).__name__}"
        if stage == "train" and private.skips_backward(self.trainer):
            return "weight averaging is updating BatchNorm"
        if stage == "train" and self.steps_optimizers_itself:
            return "with manual optimization the step itself updates the weights"
        return None

    def takes_iterator(self, stage: str) -> bool:
        return "dataloader_iter" in inspect.signature(getattr(self.module, HOOKS[stage])).parameters

    def log_metrics(self, metrics: dict[str, float]) -> None:
        trainer = self.trainer
        if trainer.loggers and private.is_logging_due(trainer) and not private.is_accumulating(trainer):
            for logger in trainer.loggers:
                logger.log_metrics(dict(metrics), step=private.logging_step(trainer))


class LoopPatches:
    """The wrappers that tell the session of each batch, until the run ends. Each takes Lightning's method first."""

    def __init__(self, guard: object, options: Options, session: Session, loop: LightningLoop, saves: "Saves") -> None:
        self._guard, self._options, self._session, self._loop, self._saves = guard, options, session, loop, saves
        self._trainer: Any = loop.trainer
        #: The training batch in hand as the DataLoader gave it, and whether Lightning is about to fetch one.
        self._fetched: FetchedBatch | None = None
        self._is_fetching = False
        #: Any batch from its fetch until its step begins, and what it was just before its transfer.
        self._on_its_way: BatchFacts | None = None
        self._host_batch: Any = None
        self._logs = HeldLogs(trainer := self._trainer)
        self._fetches_its_own = loop.is_fit and loop.takes_iterator("train")

        wrap, epoch_loop = session.patches.wrap, trainer.fit_loop.epoch_loop
        wrap(trainer.fit_loop, "run", self._run_loop)
        wrap(trainer.fit_loop, "on_advance_end", self._end_pass)
        for evaluation_loop in (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            wrap(evaluation_loop, "run", self._run_loop)
            wrap(evaluation_loop, "on_run_end", self._end_pass)
        wrap(epoch_loop, "advance", self._advance)
        wrap(trainer.precision_plugin, "convert_input", self._receive)
        wrap(trainer.strategy, "batch_to_device", self._transfer)
        wrap(epoch_loop.automatic_optimization, "run", self._train)
        wrap(epoch_loop.manual_optimization, "run", self._train)
        for stage in ("validate", "test", "predict"):
            wrap(trainer.strategy, HOOKS[stage], partial(self._evaluate, stage))

    def _run_loop(self, run: Original) -> Any:
        session, trainer = self._session, self._trainer
        if not trainer.callbacks:
            session.step_aside()
            return run()
        session.pass_ending()
        with Patches() as patches:
            if self._guard not in trainer.callbacks:  # The Tuner's lr_find puts its own callback in place of all.
                patches.set(trainer, "callbacks", [*trainer.callbacks, self._guard])
            try:
                return run()
            except Exception as error:
                if self._on_its_way is not None:
                    session.explain(error, "transfer", self._on_its_way)
                raise
            finally:
                self._on_its_way = self._host_batch = None

    def _end_pass(self, run_hooks: Original) -> Any:
        if self._trainer.callbacks:
            self._session.pass_ending()
        return run_hooks()

    def _advance(self, advance: Original, *args: Any) -> None:
        """All that Lightning does for one training batch."""
        data, loop = self._session.data, self._loop
        if not self._trainer.callbacks:
            return advance(*args)  # type: ignore[no-any-return]
        if data.position is not None and data.position.seen.counters is None:
            data.position.amend(counters=loop.counters())
        self._is_fetching = not self._fetches_its_own
        try:
            with data.fetching():
                advance(*args)
            if self._fetched is not None and not loop.is_in_batch:  # Lightning passes over a batch that is None.
                loop.is_in_batch, self._on_its_way = True, None
                data.pass_over(self._fetched)
        except StopIteration:
            self._on_its_way = None
            data.end_epoch(is_exhausted=self._fetched is None)
            raise
        finally:
            try:
                self._saves.batch_ended()
            finally:
                self._fetched, self._is_fetching, loop.is_in_batch = None, False, False
                self._session.updates.release_signals()

    def _receive(self, convert: Original, batch: Any) -> Any:
        """Each loop's first use of a batch, before any hook of the user's sees it."""
        session, trainer = self._session, self._trainer
        if self._is_fetching:
            self._fetched, self._is_fetching = session.data.receive(batch), False
            facts = BatchFacts("train", self._fetched.batch, None, self._fetched.info)
        elif (trainer.evaluating or trainer.sanity_checking or trainer.predicting) and not self._is_aside:
            facts = BatchFacts("validate" if trainer.sanity_checking else trainer.state.stage.value, batch)
        else:
            return convert(batch)
        self._on_its_way, self._host_batch = facts, None
        session.batch_fetched(facts.stage, facts.batch)
        return convert(facts.batch)

    def _transfer(self, transfer: Original, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self._on_its_way is not None and self._host_batch is None:
            self._host_batch = batch
            if self._options.keep_batches and self._on_its_way.stage == "train":
                self._session.splitter.transfers = transfers = Transfers()
                with transfers:
                    return transfer(batch, *args, **kwargs)
        return transfer(batch, *args, **kwargs)

    def _train(self, run_step: Original, *args: Any) -> Any:
        """Forward, backward and the optimizer. The last of ``args`` holds the step's own."""
        session, trainer, given = self._session, self._trainer, args[-1]
        if not trainer.callbacks:
            return run_step(*args)
        fetched = FetchedBatch(self._host_batch, self._fetched.info if self._fetched else None)
        facts = BatchFacts("train", given.get("batch"), None, fetched.info, trainer.fit_loop.batch_idx)
        self._loop.is_in_batch, self._on_its_way, self._host_batch = True, None, None
        accumulation, count = trainer.accumulate_grad_batches, private.training_fetcher(trainer).fetched
        opens_accumulation = accumulation > 1 and facts.batch_idx % accumulation == 0
        with session.holding(facts.batch):
            step = session.begin_step(facts, fetched, opens_accumulation=opens_accumulation)
            self._saves.step_began(step.number)
            if facts.batch is not given.get("batch"):  # An outlier has been left out.
                given["batch"] = facts.batch
            with session.run_step(step):
                try:
                    if step.may_split:
                        with closure_through(trainer, self._logs, partial(session.splitter.run, step)):
                            output = run_step(*args)
                    else:
                        output = {} if step.is_skipped else run_step(*args)
                finally:
                    if self._fetches_its_own:
                        self._catch_up(step, private.training_fetcher(trainer).fetched - count)
                if session.updates.is_updating:  # Its optimizer has no hooks.
                    session.updates.end(trainer.optimizers[0])
            session.end_step()
        return output

    def _catch_up(self, step: Step, count: int) -> None:
        """A step that takes ``dataloader_iter`` shows its ``count`` batches only afterwards."""
        session = self._session
        for _ in range(count):
            self._fetched = session.data.receive(None)
            session.data.advance(self._fetched, step.number)
            step.facts.batch, step.facts.info = private.last_fetched(self._trainer), self._fetched.info
        if step.facts.batch is not None:
            step.facts.signature = session.signature_of(step.facts.batch)

    def _evaluate(self, stage: str, run_step: Original, *args: Any, **kwargs: Any) -> Any:
        if self._is_aside:
            return run_step(*args, **kwargs)
        session, fetched, self._on_its_way, self._host_batch = self._session, FetchedBatch(self._host_batch), None, None
        given = {**kwargs, **dict(zip(("batch", "batch_idx", "dataloader_idx"), args, strict=False))}
        batch = None if isinstance(given.get("batch"), Iterator) else given.get("batch")
        facts = BatchFacts(stage, batch, None, None, given.get("batch_idx", 0), given.get("dataloader_idx"))
        with session.holding(batch), session.run_step(step := session.begin_step(facts, fetched)):
            if step.may_split:
                return session.splitter.run(step, EvaluationStep(self._logs, run_step, args, kwargs)).outputs
            return run_step(*args, **kwargs)

    @property
    def _is_aside(self) -> bool:
        """Whether a call comes from inside a step, or from the search for a batch size."""
        return self._session.is_in_step or not self._trainer.callbacks


class Saves:
    """Lets checkpoints be saved only when the weights, the step count and the schedulers agree.

    A save that is asked for between the start of an update and the schedulers' step waits for the batch's end.
    """

    def __init__(self, trainer: Any, session: Session, is_mid_update: Callable[[], bool]) -> None:
        self._trainer, self._session, self._is_mid_update = trainer, session, is_mid_update
        self._is_last_batch = private.last_batch_test(trainer)
        self._waiting: list[Callable[[], None]] = []
        #: The step count when the step in hand began, until its schedulers have stepped.
        self._step: int | None = None
        self._has_begun_scheduling = False
        session.patches.wrap(trainer.fit_loop.epoch_loop, "update_lr_schedulers", self._step_schedulers)
        session.patches.wrap(trainer, "save_checkpoint", self._save)
        for callback in trainer.checkpoint_callbacks:  # It would link to the missing file, and remove an earlier one.
            session.patches.wrap(callback, "on_exception", self._unless_mid_update)

    def step_began(self, count: int) -> None:
        self._step, self._has_begun_scheduling = count, False

    def batch_ended(self) -> None:
        """However it ended."""
        if self._step is not None and not self._has_begun_scheduling:
            self._finish_update()
        self._step = None
        while self._waiting:
            self._unless_mid_update(self._waiting.pop(0))

    def _step_schedulers(self, step: Original, interval: str, *args: Any, **kwargs: Any) -> None:
        self._has_begun_scheduling = True
        step(interval, *args, **kwargs)
        if self._step is not None and (interval == "epoch" or not self._is_last_batch()):
            self._step = None

    def _finish_update(self) -> None:
        """After an error that came when the weights were updated, but before Lightning had taken note of it."""
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        if self._session.has_updated and not self._is_mid_update() and trainer.lightning_module.automatic_optimization:
            with self._session.notices.best_effort("stepping the schedulers"):
                if trainer.global_step == self._step:
                    loop.automatic_optimization.optim_progress.optimizer.step.increment_completed()
                loop.update_lr_schedulers("step", update_plateau_schedulers=False)
                if self._is_last_batch():
                    loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _save(self, save: Original, *args: Any, **kwargs: Any) -> None:
        session, is_counted = self._session, self._trainer.global_step != self._step
        # With manual optimization the step itself runs the schedulers.
        is_behind = self._trainer.lightning_module.automatic_optimization if is_counted else session.has_updated
        if self._step is not None and (session.updates.is_updating or is_behind):
            self._waiting.append(partial(save, *args, **kwargs))
        else:
            self._unless_mid_update(save, *args, **kwargs)

    def _unless_mid_update(self, save: Original, *args: Any, **kwargs: Any) -> None:
        if self._is_mid_update():  # An error of ours would take the place of the run's own.
            headline = "no checkpoint is saved: the optimizer stopped half-way through its update."
            self._session.notices.notice("torn", headline, once=True)
        else:
            save(*args, **kwargs)
