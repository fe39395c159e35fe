"""One call of ``fit``, ``validate``, ``test`` or ``predict`` under guard: wiring the parts in, and taking them out."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from memguard.batches.tensors import tensors_in
from memguard.diagnostics.ledger import Ledger
from memguard.diagnostics.summary import print_summary
from memguard.diagnostics.trends import Trends
from memguard.execution.job import HOOKS
from memguard.execution.microbatches import Splitter
from memguard.execution.optimizer import size_of, static_tensors
from memguard.execution.sync import reduced_by
from memguard.memory.meter import Meter
from memguard.options import Options
from memguard.patches import Patches
from memguard.trainer.archive import Archive, versions
from memguard.trainer.case import Case
from memguard.trainer.context import Context
from memguard.trainer.evaluation import Evaluation
from memguard.trainer.journal import Journal
from memguard.trainer.lesson import Lesson
from memguard.trainer.preflight import warn_at_start
from memguard.trainer.seam import Seam
from memguard.trainer.skips import Skips
from memguard.trainer.stage import Arrival
from memguard.trainer.state import restore, saved_state
from memguard.trainer.supply import Supply
from memguard.trainer.support import takes_iterator
from memguard.trainer.switches import Switches
from memguard.trainer.training import Training


class Run:
    def __init__(
        self, trainer: Any, guard: object, options: Options, meter: Meter, ledger: Ledger, on_close: Callable[[], None]
    ) -> None:
        self._patches = patches = Patches()
        patches.callback(meter.close)
        root = str(trainer.default_root_dir)
        folder = options.dump_dir or Path("." if "://" in root else root) / "memguard"
        journal = Journal(folder, trainer.global_rank, trainer.world_size)
        self._context = context = Context(
            trainer=trainer,
            options=options,
            patches=patches,
            seam=Seam(trainer, patches),
            meter=meter,
            splitter=Splitter(options.signature_fn, options.split_fn),
            ledger=ledger,
            journal=journal,
            archive=Archive(folder, options, meter),
            skips=Skips(options, ledger, journal),
            trends=Trends(lambda: size_of(self._static_tensors())),
        )
        self._arrival = Arrival()
        self._batch_scope: ExitStack | None = None
        self._is_interrupted = False
        self.trainer = trainer
        self.is_fit = trainer.state.fn == "fit"
        self.training = Training(context, self._arrival)

        if options.dump_snapshot:
            meter.record_history()
        journal.log.start(
            stage=str(trainer.state.fn.value),
            rank=journal.rank,
            world_size=journal.world_size,
            device=meter.name,
            capacity_bytes=self.training.gauge.budget.gpu.capacity_bytes,
            memory_fraction=options.memory_fraction,
            versions=versions(),
        )
        context.seam.on_exit(on_close)
        context.seam.stay_hooked(guard)
        self._supply = Supply(context, self.training)
        context.seam.wrap_batches(self._around_batch)
        patches.wrap(trainer.precision_plugin, "convert_input", self._receive)
        patches.wrap(trainer.strategy, "batch_to_device", self._transfer)
        if hasattr(trainer.strategy, "configure_ddp"):
            patches.wrap(trainer.strategy, "configure_ddp", self._configure_ddp)
        switches = Switches(trainer.lightning_module)
        for hook in HOOKS.values():
            patches.wrap(trainer.strategy, hook, switches.reset_on_error)
        for name in ("validate", "test", "predict"):
            context.seam.wrap_step(trainer.strategy, HOOKS[name], Evaluation(context, name, self._arrival).step)

    def wrap_training_step(self, wrapper: Callable[..., Any]) -> None:
        self._context.seam.wrap_training_step(wrapper)

    def start_training(self) -> None:
        self._context.meter.adopt(self._static_tensors())
        self.training.start()
        warn_at_start(self._context, self.training.gauge.budget)

    def start_evaluation(self) -> None:
        self._context.meter.adopt(self._static_tensors())
        self._context.trends.note_validation()

    def end_epoch(self) -> None:
        self.training.stage.prepare()
        if self.training.steering is not None:
            self.training.steering.link.end_epoch()

    def interrupt(self, error: BaseException) -> None:
        context, self._is_interrupted = self._context, True
        if isinstance(error, Exception):
            Case(context, self.training.gauge, "train").explain(error, "Not recovered.", "outside a step")
        if self.training.is_torn:
            for callback in context.trainer.checkpoint_callbacks:
                self._patches.set(callback, "on_exception", lambda *_: None)

    def state_dict(self) -> dict[str, Any]:
        return saved_state(self.training.gauge, self._supply.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._supply.load_state_dict(restore(state, self.training.gauge, self._context.journal))

    def take_up(self, lesson: Lesson) -> None:
        """Go on from what an earlier fit learned."""
        restore(lesson.state, self.training.gauge, self._context.journal)
        self._supply.lesson = lesson

    def close(self) -> None:
        context, training = self._context, self.training
        with self._patches:
            training.recorder.flush(is_last=True)
            pace = training.recorder.pace.summary()
            context.journal.log.write("end", **asdict(context.ledger.stats), failed=self._is_interrupted, pace=pace)
            if self.is_fit and context.journal.rank == 0 and context.ledger.stats.steps:
                buckets = training.steering.planner.buckets if training.steering else None
                print_summary(context.ledger, buckets, context.options.memory_fraction, pace, context.journal.who)

    def _static_tensors(self) -> Any:
        return static_tensors(self.trainer.lightning_module, self.trainer.optimizers)

    def _configure_ddp(self, configure: Callable[[], None]) -> None:
        configure()
        if isinstance(model := self.trainer.strategy.model, DistributedDataParallel):
            self._context.reduced = reduced_by(model)

    def _around_batch(self, run: Callable[..., Any], *args: Any) -> Any:
        trainer, outer = self._context.trainer, self._batch_scope
        try:
            with ExitStack() as self._batch_scope:
                if trainer.training and self._fetches_its_own:
                    self._batch_scope.enter_context(self._context.meter.watching(()))
                return self._supply.in_trainers_turn(run, *args) if trainer.training else run(*args)
        except StopIteration:
            if trainer.training and self._arrival.draw is None and self.training.steering is not None:
                self.training.steering.note_end_of_data()
            raise
        finally:
            self._batch_scope, self._arrival.host_batch, self._arrival.draw = outer, None, None

    def _receive(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        steering = self.training.steering
        if self._batch_scope is not None and self._context.trainer.training and steering is not None:
            batch, self._arrival.draw = steering.link.receive(batch)
            if batch is None and self._arrival.draw is not None:  # Lightning passes it over, but the peers count it.
                steering.link.mark_trained(self._arrival.draw)
                steering.observe(self._arrival.draw, None, self.training.gauge.model.fixed_bytes, rough=True, oom=False)
        return convert(batch)

    def _transfer(self, transfer: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        context, trainer = self._context, self._context.trainer
        if self._batch_scope is None or self._arrival.host_batch is not None or self._fetches_its_own:
            return transfer(batch, *args, **kwargs)
        self._arrival.host_batch = batch
        self._batch_scope.enter_context(context.meter.watching(tensors_in(batch)))
        try:
            return transfer(batch, *args, **kwargs)
        except Exception as error:
            stage = (
                "train" if trainer.training else "validate" if trainer.sanity_checking else trainer.state.stage.value
            )
            case = Case(context, self.training.gauge, stage, batch, self._arrival.draw)
            case.explain(error, "The batch could not even be moved to the device.", "transfer")
            raise

    @cached_property
    def _fetches_its_own(self) -> bool:
        return self.is_fit and takes_iterator(self._context.trainer.lightning_module.training_step)
