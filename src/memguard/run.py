"""The parts of one guarded run, and the calls with which an adapter takes a step through them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch

from memguard.batches.tensors import tensors_in
from memguard.diagnostics.attention import AttentionTuner
from memguard.diagnostics.ledger import Ledger
from memguard.diagnostics.notices import Notices
from memguard.diagnostics.oom import is_oom
from memguard.diagnostics.recorder import Recorder
from memguard.diagnostics.reporter import BatchFacts, OOMReporter, versions
from memguard.diagnostics.skips import SkipCounter
from memguard.diagnostics.summary import print_summary
from memguard.errors import MemGuardError
from memguard.execution.stage import Stage, Step
from memguard.formats.versions import GUARD_STATE_VERSION
from memguard.loop import Loop
from memguard.memory.footprint import make_lean, size_of, static_tensors
from memguard.memory.meter import Meter
from memguard.memory.offload import Offloader
from memguard.memory.peaks import OUTSIDE
from memguard.options import Options
from memguard.patches import Patches
from memguard.ranks import announce_stop, announced_stop
from memguard.splitting.adapter import Result, StepAdapter
from memguard.splitting.microbatches import Splitter
from memguard.steering.channel import Arrival
from memguard.steering.data import TrainingData
from memguard.units import format_compared
from memguard.updates import UpdateWatcher

_TORN = "An optimizer's step cannot be run again, and some weights may be updated. No checkpoint is saved."


class Run:
    """A training step is ``begin_step``, ``execute``, the optimizer's update, ``count``, ``record`` and ``replan``."""

    def __init__(
        self,
        name: str,
        loop: Loop,
        options: Options,
        meter: Meter,
        ledger: Ledger,
        before_save: Callable[[], None] = lambda: None,
    ) -> None:
        self.patches = Patches()
        self.patches.callback(meter.close)
        self.loop, self.meter, self._options, self._ledger = loop, meter, options, ledger
        self.notices = notices = Notices(options.dump_dir or loop.root_dir / "memguard", loop.rank, loop.world_size)
        self.updates = UpdateWatcher(self._before_update, self._after_update)
        self._splitter = Splitter(options.signature_fn, options.split_fn, is_combined=loop.is_combined)
        self._skips = SkipCounter(options, ledger, notices)
        is_cuda = loop.device.type == "cuda"
        attention = AttentionTuner(notices, self.patches, is_on=options.tune_attention) if is_cuda else None
        self._recorder = Recorder(loop, ledger, notices, lambda: size_of(self._static_tensors()), attention)
        self._reporter = OOMReporter(loop, options, meter, self._splitter, ledger, notices, self._recorder.trends)
        self._offloader = None
        if options.offload != "never" and options.on_oom != "raise":
            self._offloader = Offloader(
                meter, loop.device, options.max_offload_bytes, partial(notices.notice, once=True)
            )
            self.patches.callback(self._offloader.release)
        self._stages: dict[tuple[str, int], Stage] = {}
        self._stage: Stage | None = None
        self.training = self._get_stage("train")
        self.data = TrainingData(loop, options, self.training, self._skips, ledger, notices, before_save)
        self.patches.callback(self.data.close)
        #: The training step that has begun and is not yet recorded.
        self.step: Step | None = None
        self._update_scope = Patches()
        #: An optimizer has stepped since the latest training step began.
        self.has_updated = False
        self._is_update_outside_step = False
        self._weight_bytes: int | None = None
        self._accumulation, self._first_step = 1, ledger.stats.steps
        if options.dump_snapshot:
            meter.record_history()
        notices.log.start(
            stage=name,
            rank=notices.rank,
            world_size=notices.world_size,
            device=meter.name,
            capacity_bytes=self.training.tracker.budget.gpu.capacity_bytes,
            memory_fraction=options.memory_fraction,
            versions=versions(),
        )

    # A training step.

    def start_training(self) -> None:
        """Call once the model is wrapped and the optimizers exist."""
        if self._weight_bytes is None:
            self.stage("train")
            self._weight_bytes = self._reporter.footprint().weight_bytes
            with self.notices.best_effort("measuring"):
                self._reporter.warn_at_start(self.training.tracker.budget)

    def begin_step(self, batch: Any, arrival: Arrival, batch_idx: int) -> Step:
        """Find the batch's signature, and predict its peak."""
        self.stage("train")
        self.end_update_phase()
        self.updates.watch(self.loop.optimizers)
        self.notices.step, self.has_updated = self.loop.step, False
        if (accumulation := self.loop.accumulation) != self._accumulation:
            self._accumulation = accumulation
            self._recorder.trends.restart(accumulation)
            self.training.tracker.budget.set_accumulation(accumulation)
        if (controller := self.data.controller) is not None:
            self._reporter.has_sampler = controller.channel.feed.is_resized
            self._reporter.frames_per_second = controller.channel.feed.buckets.frames_per_second
        self.data.advance(arrival)
        self.step = self.training.begin(BatchFacts("train", batch, None, arrival.info, batch_idx), arrival.batch)
        return self.step

    def execute(self, step: Step, adapter: StepAdapter, *, may_accumulate: bool) -> Result | None:
        """Forward and backward, whole or by a fallback. None if no example of the batch could be trained."""
        if (executor := self.training.executor) is not None:
            with self.notices.best_effort("measuring"):
                executor.accumulation.note_gradients()
        result, job = self.training.execute(step, adapter), step.job
        if job is not None and executor is not None:
            if may_accumulate:
                executor.accumulation.add(job, result.loss if result else None)
            else:
                job.batch = None
            if executor.accumulation.has_rerun_differently:
                self.notices.notice(
                    "rerun_differs",
                    "warning: this update's gradient may be wrong: earlier batches of its accumulation had to be run "
                    "again, and gave another loss or other gradients.",
                    f"Something that {self.loop.step_name('train')} reads has changed since, such as a loop variable, "
                    "or a hook has edited the gradients."
                    + " From now on the gradients are copied before each batch instead, which takes their memory once "
                    "more." * self.loop.can_copy_gradients,
                    once=True,
                )
        return result

    def start_accumulation(
        self, base_gradients: dict[torch.Tensor, torch.Tensor] | None, parameters: Sequence[torch.Tensor] = ()
    ) -> None:
        if self.training.executor is not None:
            self.training.executor.accumulation.start(base_gradients, parameters)

    def begin_update_phase(self, optimizer: Any) -> None:
        """The gradients are complete, and ``optimizer`` is about to use them."""
        tracker = self.training.tracker
        if not isinstance(optimizer, torch.optim.LBFGS):  # That one runs the batch again.
            self.start_accumulation({})
        if self.step is None or tracker.phase == "optimizer":
            return
        with self.notices.best_effort("measuring"):
            if not self.loop.steps_optimizers_itself:
                self._reporter.note_gradients()
            free_bytes = tracker.budget.gpu.usable_bytes - tracker.open_optimizer_phase().allocated_bytes
            if free_bytes < 6 * (self._weight_bytes or 0) and make_lean(
                optimizer, free_bytes, self._update_scope, foreach_is_default=self.loop.device.type == "cuda"
            ):
                headline = "the optimizer's step would not fit, so it runs with foreach=False, which needs less memory."
                self.notices.notice("lean_optimizer", headline, "fused=True needs as little.", once=True)

    def end_update_phase(self) -> None:
        self._update_scope.close()

    def count(self, step: Step) -> None:
        """Tell the user what became of the batch. It raises if too many examples have been skipped."""
        self._stop_clock(step)
        job, step.job = step.job, None
        step.has_offloaded = self.training.offload.has_moved
        step.handler.close(job, has_offloaded=step.has_offloaded)
        shape = step.facts.signature or (step.facts.info and step.facts.info.shape)
        self._ledger.count(shape.batch_size if shape else 0)

    def record(self, step: Step) -> None:
        """Learn from the step, and log it. This rank does so alone."""
        self.step, controller = None, self.data.controller
        with self.notices.best_effort("measuring"):
            self.training.learn(step)
        with self.notices.best_effort("logging"):
            if step.stopwatch is not None:
                is_resizing = controller is not None and controller.is_moving
                self._recorder.add(self.training.record_of(step), step.stopwatch, is_resizing=is_resizing)
        with self.notices.best_effort("planning"):
            self.data.learn(step, self._recorder.trends.leak_rate)
        step.facts.batch = None

    def replan(self, step: Step) -> None:
        """Change the sampler's batch sizes if they are off. All ranks do this together."""
        self.data.replan(step)

    def end_epoch(self) -> None:
        self.data.end_pass()
        with self.notices.best_effort("copying the model's buffers"):
            if self.training.executor is not None:
                self.training.executor.rollback.refresh()

    # An evaluation step.

    def evaluate(self, facts: BatchFacts, adapter: StepAdapter, host_batch: Any = None) -> Result | None:
        stage = self.stage(facts.stage, facts.dataloader_idx or 0)
        step = stage.begin(facts, host_batch)
        with self.explaining(step):
            result = stage.execute(step, adapter)
        with self.notices.best_effort("measuring"):
            stage.learn(step)
        step.handler.close(step.job)
        return result

    # Errors that end the run.

    @contextmanager
    def explaining(self, step: Step) -> Iterator[None]:
        """Around a step. A memory error that it does not recover from is dumped and explained."""
        stage = self._stages[step.facts.stage, step.facts.dataloader_idx or 0]
        try:
            with stage.arming(step):
                yield
        except Exception as error:
            step.handler.explain(error, _TORN if self.updates.is_updating else stage.outcome)
            raise

    def explain(self, error: Exception, outcome: str, phase: str, facts: BatchFacts | None = None) -> None:
        """Likewise, for an error from outside ``explaining``."""
        if self.step is not None and self.updates.is_updating:
            self.step.handler.explain(error, _TORN)
        self.training.new_handler(facts or BatchFacts("train")).explain(error, outcome, phase)

    def share_stop(self, error: Exception) -> None:
        """When memory ends one rank's run, the others fail too, and say why."""
        notices = self.notices
        if notices.world_size == 1:
            return
        with notices.best_effort("telling the other ranks"):
            if (reason := announced_stop()) is not None:
                notices.notice("other_rank", reason, "That rank's log has more.")
            elif is_oom(error) or isinstance(error, MemGuardError):
                announce_stop(f"rank {notices.rank} stopped the run: {str(error).splitlines()[0]}")

    # The run as a whole.

    @contextmanager
    def watching(self, batch: Any) -> Iterator[None]:
        """The stretch in which ``batch`` is on the device."""
        tensors = chain.from_iterable(map(tensors_in, [batch]))  # Lazily, since only the CPU meter looks at them.
        with ExitStack() as stack:
            with self.notices.best_effort("measuring"):
                stack.enter_context(self.meter.watching(tensors))
            yield

    def state_dict(self) -> dict[str, Any]:
        budget = self.training.tracker.budget
        return {
            "version": GUARD_STATE_VERSION,
            "memory_fraction": budget.fraction,
            "capacity_bytes": budget.gpu.capacity_bytes,
            "resting_bytes": budget.resting_bytes,
            "backoff": budget.backoff,
            "model": self.training.tracker.model.state_dict(),
            "sampler": self.data.state_dict(),
            "loop": self.loop.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], *, saved_by: str = "checkpoint") -> None:
        budget = self.training.tracker.budget
        self.training.tracker.model.load_state_dict(state["model"])
        self.data.load_state_dict(state["sampler"], saved_by=saved_by)
        self.loop.load_state_dict(state.get("loop", {}))
        budget.update(budget.gpu, state["resting_bytes"])
        was_bytes, capacity_bytes = state["capacity_bytes"], budget.gpu.capacity_bytes
        if state["memory_fraction"] == budget.fraction and abs(was_bytes - capacity_bytes) < capacity_bytes / 100:
            budget.backoff = state["backoff"]
        elif state["sampler"] is not None:
            was, now = format_compared(was_bytes, capacity_bytes)
            self.notices.notice(
                "resume",
                f"the checkpoint was made at {state['memory_fraction']:.0%} of {was}, and this run "
                f"is at {budget.fraction:.0%} of {now}.",
                "Batch sizes are planned anew from what was learned. The rest of the epoch keeps its examples, and "
                "takes a different number of steps.",
                by_all_ranks=True,
            )

    def close(self, *, has_failed: bool) -> None:
        stats, controller = self._ledger.stats, self.data.controller
        self.end_update_phase()
        with ExitStack() as last, self.patches, self.notices.best_effort("logging"):
            last.callback(self.updates.close)
            self._recorder.flush(is_last=True)
            pace = self._recorder.pace.summary()
            self.notices.log.end(stats, failed=has_failed, pace=pace)
            if self.notices.rank == 0 and stats.steps > self._first_step:
                buckets = controller.planner.buckets if controller else None
                print_summary(self._ledger, buckets, self._options.memory_fraction, pace, self.notices.who)

    def _before_update(self, optimizer: Any) -> None:
        self._is_update_outside_step = self.training.tracker.phase == OUTSIDE
        if self._is_update_outside_step:
            self._update_scope.enter_context(self.watching(None))
        self.begin_update_phase(optimizer)

    def _after_update(self, optimizer: Any) -> bool:
        """Returns whether the weights are whole again, with no other optimizer still to step."""
        self.has_updated = True
        self.data.commit()
        self.end_update_phase()
        if self.step is not None:
            self._stop_clock(self.step)
            with self.notices.best_effort("measuring"):
                if self._is_update_outside_step:
                    self.training.tracker.pause()
                elif self.loop.steps_optimizers_itself:
                    self.training.tracker.close_optimizer_phase()
        return self.loop.after_update(optimizer)

    def _stop_clock(self, step: Step) -> None:
        with self.notices.best_effort("measuring"):
            if step.stopwatch is not None:
                step.stopwatch.stop()

    def _get_stage(self, name: str, dataloader_idx: int = 0) -> Stage:
        if (key := (name, dataloader_idx)) not in self._stages:
            parts = self.meter, self._offloader, self._splitter, self._reporter, self._skips, self._ledger, self.notices
            self._stages[key] = Stage(name, self.loop, self._options, *parts)
        return self._stages[key]

    def stage(self, name: str, dataloader_idx: int = 0) -> Stage:
        """Each DataLoader has its own, since the step may do other work for each."""
        stage, previous = self._get_stage(name, dataloader_idx), self._stage
        if stage is not previous:
            self._stage = stage
            if previous is not None and previous.executor is not None:
                previous.executor.rollback.release()
            if name != "train":
                self._recorder.trends.note_validation()
            with self.notices.best_effort("measuring"):
                self.meter.adopt(self._static_tensors())
            with self.notices.best_effort("preparing recovery"):
                stage.prepare(self.patches)
        return stage

    def _static_tensors(self) -> Iterator[torch.Tensor]:
        return static_tensors(self.loop.module, self.loop.optimizers)
