"""One guarded run. An adapter tells it what the loop does, in this order for each batch:

1. ``batch_fetched``: the DataLoader has given it, and it is still on the host.
2. ``begin_step``: it is ready for the step. Its need is predicted.
3. ``run_step``: the adapter calls the user's step once inside it, and tells ``backward_started`` on the way. For a
   step that ``may_split`` it calls ``splitter.run`` there instead, and for one that ``is_skipped`` nothing.
4. ``update_started``: an optimizer is about to step. ``updates`` sees that, and its end, through the optimizer's hooks.
5. ``end_step``: the step is learned from and logged, and the sampler's batches are resized.

``epoch_ended`` follows each pass over the data. The run ends with ``finish`` and then ``close``, after an error too.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch

from memguard.batches.registry import Measurer
from memguard.batches.signature import Signature
from memguard.batches.tensors import shapes_in, shapes_of, tensors_in
from memguard.diagnostics.ledger import Ledger, Recorder, SkipCounter
from memguard.diagnostics.notices import Notices
from memguard.diagnostics.pace import AttentionTuner
from memguard.diagnostics.reporter import BatchFacts, OOMReporter, versions
from memguard.errors import UnknownLayoutError
from memguard.loop import Loop
from memguard.memory.footprint import size_of, static_tensors
from memguard.memory.meter import Meter
from memguard.memory.peaks import OUTSIDE, PeakTracker
from memguard.options import Options
from memguard.patches import Patches
from memguard.records import GUARD_STATE_VERSION
from memguard.rescue.overflows import Overflows
from memguard.rescue.rescuer import Rescuer
from memguard.rescue.stage import Stage, Step
from memguard.sampling.data import FetchedBatch, TrainingData
from memguard.splitting.splitter import Splitter
from memguard.units import format_compared
from memguard.updates import UpdateWatcher

GROWN = 1.15  # A batch with this many times the elements of the largest so far is watched.
_IDLE_STEPS = 4  # A stage that has waited for more steps of others begins a new pass over its data.


class Session:
    """Owns the state of one run: one ``fit``, one evaluation, or the lifetime of a plain loop's guard."""

    def __init__(self, name: str, loop: Loop, options: Options, meter: Meter, ledger: Ledger) -> None:
        #: Undone when the run ends. An adapter adds its own.
        self.patches = Patches()
        self.patches.callback(meter.close)
        meter.reset_peak()
        self._loop, self._meter, self._options, self._ledger = loop, meter, options, ledger
        self._device_type = loop.device.type
        folder = (options.dump_dir or loop.root_dir / "memguard").absolute()  # The script may change directory.
        self.notices = notices = Notices(folder, loop.rank, loop.world_size)
        tracker = PeakTracker(meter, options.memory_fraction, loop.module)
        notices.log.start(
            stage=name,
            rank=notices.rank,
            world_size=notices.world_size,
            device=meter.name,
            capacity_bytes=tracker.budget.gpu.capacity_bytes,
            memory_fraction=options.memory_fraction,
            versions=versions(),
        )
        self._rescuer = Rescuer(loop, options, meter, tracker, notices)
        self.patches.callback(self._rescuer.close)
        self._resident = self._rescuer.keeper.state
        self._training = Stage("train", tracker, self._rescuer, loop.module)
        self._stages = {("train", 0): self._training}
        self._stage: Stage | None = None

        self._measurer = Measurer(options.signature_fn, options.split_fn, is_combined=loop.is_combined)
        self._skips = SkipCounter(options, ledger, notices)
        is_cuda = self._device_type == "cuda"
        attention = AttentionTuner(notices, self.patches, is_on=options.tune_attention) if is_cuda else None
        self._recorder = Recorder(loop, ledger, notices, lambda: size_of(self._static_tensors()), attention)
        self._reporter = OOMReporter(loop, options, meter, self._measurer, ledger, notices, self._recorder)
        self._overflows = Overflows(options, self._rescuer, self._reporter, self._recorder, ledger, notices)
        self.splitter = Splitter(loop, options, self._measurer, self._overflows, self._skips, notices, self.patches)
        #: Called before the place in the data is saved, for a loop whose progress is found out by looking.
        self.before_save: Callable[[], None] = lambda: None
        self.data = TrainingData(loop, options, self._training, self._skips, ledger, notices, self._before_save)
        self.patches.callback(self.data.close)
        self.updates = UpdateWatcher(self._before_update, self._after_update)

        #: The training step that has begun and is not yet recorded.
        self.step: Step | None = None
        #: The same step, kept past ``record_step`` until ``end_step`` has let the sampler plan again.
        self._unplanned: Step | None = None
        #: An optimizer has stepped since the latest training step began.
        self.has_updated = False
        #: The user's step is being called.
        self.is_in_step = False
        self._update_scope = ExitStack()
        self._is_update_outside_step = self._has_started = False
        self._updated: set[int] = set()
        #: By stage: the most elements that a fetched batch has had, and the count of all steps at its latest.
        self._most_elements: dict[str, int] = {}
        self._latest_steps: dict[Stage, int] = {}
        self._steps, self._accumulation = 0, 1
        if options.dump_snapshot:
            meter.record_history()
        self._rescuer.watch()  # A checkpoint that is loaded now may hold more state than fits.

    # The loop.

    def training_started(self) -> None:
        """Call once the model is wrapped and the optimizers exist."""
        if not self._has_started:
            self._has_started = True
            self._enter(self._training)
            with self.notices.best_effort("measuring"):
                self._reporter.warn_at_start(self._training.tracker.budget)
                if self._rescuer.keeper.will_move_state_out:
                    self._rescuer.keeper.move_state_out()  # It came from a checkpoint.
                    self._rescuer.keeper.clear_spill()

    def batch_fetched(self, stage: str, batch: Any) -> None:
        """Watches the batch's way to the device, with the hooks around that, if it is by far the largest yet."""
        previous, most = self._stage, self._most_elements.get(stage, 0)
        if previous is not None:
            self._check_outside(previous)
        elements = sum([tensor.numel() for tensor in tensors_in(batch)])
        is_new = elements > GROWN * most or previous is None or previous.name != stage
        self._most_elements[stage] = elements if elements > GROWN * most else most
        self._rescuer.watch(is_on=is_new or (previous is not None and previous.forecaster.is_wary))

    def holding(self, batch: Any) -> AbstractContextManager[None]:
        """The stretch in which ``batch`` is on the device, which only the CPU meter has to be told."""
        return self._meter.watching(chain.from_iterable(map(tensors_in, [batch])))

    def begin_step(
        self, facts: BatchFacts, arrival: FetchedBatch, *, opens_accumulation: bool = False, inputs: Any = None
    ) -> Step:
        """Reads the batch's signature, starts measuring, and forecasts whether the step will fit.

        ``arrival`` has the batch as it was fetched. A step that ``opens_accumulation`` drops the last gradients.
        With no batch, the step's size is judged by the model's ``inputs``.
        """
        stage = self._stage_of(facts)
        if stage is not self._stage:
            self._enter(stage)
        self._steps = self._latest_steps[stage] = self._steps + 1
        if stage is self._training:
            self._begin_training_step(arrival)
        tensors, facts.step = tensors_in(inputs if facts.batch is None else facts.batch), self._loop.step
        facts.as_given = dict(facts.batch) if type(facts.batch) is dict else None
        facts.signature = self._signature(facts.batch, tensors, arrival.batch)
        reading, tracker = self._meter.read(), stage.tracker
        if reading.peak_allocated_bytes > tracker.usable_bytes:
            self._overflows.check_outside(stage, reading, facts, self._loop.phase_before_step)
        self._rescuer.reset()
        tracker.open_step(size_of([each for each in tensors if each.device.type == self._device_type]), reading)
        tracker.has_usual_start &= not opens_accumulation
        step = stage.begin(facts, sum([each.numel() for each in tensors]), facts.step, self._ledger.stats.steps)
        step.forecast.is_watched |= self.data.wants_watching(step)
        if stage is self._training:
            self.step = self._unplanned = step
        if (self.splitter.is_asked or step.forecast.is_hopeless) and self._loop.calls_step:
            self.splitter.prepare(step)
        return step

    @contextmanager
    def run_step(self, step: Step, *, is_continued: bool = False) -> Iterator[None]:
        """Around the user's step, which gets the help that its forecast asks for.

        A step that did not fit is dumped and explained, whether it was rescued or raised.
        A training step ``is_continued`` for each further forward and backward on its batch.
        """
        stage, self.is_in_step, had_recomputed = step.stage, True, step.recomputed_blocks > 0
        if is_continued:
            self._rescuer.tracker = stage.tracker
            stage.tracker.switch("forward")
        try:
            if step.may_split or not self._rescuer.has_work(step.forecast):
                yield
            else:
                with stage.running(step, step.forecast):
                    yield
        except BaseException as error:
            self._on_failed_step(step, error)
            raise
        finally:
            self.is_in_step = False
        self._ledger.stats.recomputes += step.recomputed_blocks > 0 and not had_recomputed
        self._pause(step)
        if is_continued:
            return
        self._ledger.stats.splits += step.microbatches > 0
        if stage is self._training:
            self._ledger.stats.microbatches += step.microbatches
            self._ledger.count(step.trained_examples)
        else:
            self._learn(step)

    def backward_started(self) -> None:
        if self.step is not None and self.is_in_step:
            # The forward's own peak is read only for a helped step's notice, or for a sampler that is growing.
            self._training.tracker.open_backward(is_apart=self._rescuer.watch_if_spilling() or self.data.fills_budget)

    def update_started(self, optimizer: Any) -> None:
        """The gradients are complete, and ``optimizer`` is about to use them."""
        tracker = self._training.tracker
        if self.step is None or tracker.phase == "optimizer":
            return
        self._rescuer.tracker = tracker
        tracker.open_optimizer_phase()
        if self._resident.is_news:
            self._resident.update_started()
        if id(optimizer) not in self._updated:  # It is about to make its state.
            self._updated.add(id(optimizer))
            self._rescuer.watch()
            self._rescuer.expect_only_these_layers()
            if not self._loop.steps_optimizers_itself:
                self._reporter.note_gradients()
        elif (forecaster := self._training.forecaster).has_lightened:  # The layers that it left out may come back.
            forecaster.has_lightened = False
            self._rescuer.expect_only_these_layers()
        self._rescuer.watch_if_spilling()

    def end_step(self) -> None:
        """Records the step and lets the sampler plan again. All ranks call it together, after the optimizers' turn."""
        step, self._unplanned = self._unplanned, None
        self.record_step()
        if step is not None:
            self.data.replan(step)

    def record_step(self) -> None:
        """The part of ``end_step`` that this rank can do alone."""
        if (step := self.step) is None:
            return
        self.step, controller = None, self.data.controller
        self._update_scope.close()
        try:  # This is ``best_effort``, written out since every step pays for its calls.
            self._learn(step)
            self.data.learn(step, self._recorder.leak_rate, self._rescuer.largest_elements)
        except Exception as error:
            self.notices.pass_over("measuring", error)
        try:
            assert step.stopwatch is not None
            is_resizing = controller is not None and controller.is_moving
            self._recorder.add(self._training.record_of(step), step.stopwatch, is_resizing=is_resizing)
        except Exception as error:
            self.notices.pass_over("logging", error)

    def flush(self) -> None:
        """Bring the ledger up to date, between steps."""
        self.record_step()
        self._recorder.flush()

    def pass_ending(self) -> None:
        """The hooks that begin or end an epoch or an evaluation are about to run, and their need is not known."""
        self._rescuer.watch()

    def step_aside(self) -> None:
        """The loop is about to look for the largest batch that fits, and must meet its OOMs."""
        self._rescuer.step_aside()

    def let_go(self) -> None:
        """The loop has dropped a model. Until the next step, hold no optimizer or parameter."""
        if not self.updates.is_updating:
            self.updates.watch(())
        self._training.let_go()
        self._rescuer.let_go()

    def epoch_ended(self) -> None:
        self.data.end_pass()
        self._recorder.flush()
        self._training.forecaster.beware(1)
        self._rescuer.watch()

    def explain(self, error: Exception, phase: str = OUTSIDE, facts: BatchFacts | None = None) -> None:
        """Dump and explain an error from outside ``run_step`` that is going to end the run, if it is about memory."""
        if self.step is not None and self.updates.is_updating:
            self._overflows.explain(error, self._training, self.step, is_mid_update=True)
        stage = self._stage or self._training
        self._overflows.explain_outside(error, stage, facts or BatchFacts(stage.name), phase)

    def close(self, error: BaseException | None = None) -> None:
        """Undo all that was set up, and finish the log. ``error`` is what ended the run, if anything did."""
        with ExitStack() as last, self.patches, self._update_scope, self.notices.best_effort("logging"):
            last.callback(self.updates.close)
            self._resident.close()
            self._recorder.close(has_failed=error is not None)

    def finish(self, error: BaseException | None = None) -> None:
        """Before ``close``, while the state can still be saved: account for whatever is left."""
        if isinstance(error, Exception):
            self.explain(error)
            self._overflows.share_stop(error)
        if not self.updates.is_updating:
            self.record_step()
        if error is None and self._stage is not None:
            with self.notices.best_effort("measuring"):
                self._check_outside(self._stage)

    # What was learned.

    def state_dict(self) -> dict[str, Any]:
        self._before_save()
        tracker = self._training.tracker
        return {
            "version": GUARD_STATE_VERSION,
            "memory_fraction": tracker.budget.fraction,
            "capacity_bytes": tracker.budget.gpu.capacity_bytes,
            "resting_bytes": tracker.budget.resting_bytes,
            "backoff": tracker.budget.backoff,
            "model": tracker.model.state_dict(),
            "erratic_gap": self._training.forecaster.erratic.saved_gap(tracker.steps),
            "sampler": self.data.state_dict(),
            "loop": self._loop.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], *, saved_by: str = "checkpoint") -> None:
        budget = self._training.tracker.budget
        self._training.tracker.model.load_state_dict(state["model"])
        self._training.forecaster.erratic.resume(state.get("erratic_gap"), self._training.tracker.steps)
        self.data.load_state_dict(state["sampler"], saved_by=saved_by)
        self._loop.load_state_dict(state.get("loop", {}))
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

    def signature_of(self, batch: Any) -> Signature | None:
        try:
            with self._meter.unwatched():
                signature = self._measurer.signature(batch)
            return signature if signature.batch_size > 0 else None
        except UnknownLayoutError as error:
            detail = "Until then it cannot predict this batch's memory, or split it."
            self.notices.notice("layout", *str(error).splitlines(), detail, once=True, by_all_ranks=True)
        except Exception as error:
            self.notices.pass_over("reading a batch", error)
        return None

    # The parts of the above.

    def _stage_of(self, facts: BatchFacts) -> Stage:
        """Each DataLoader has its own ``Stage``, since the step may do other work for each."""
        if (key := (facts.stage, facts.dataloader_idx or 0)) not in self._stages:
            tracker = PeakTracker(self._meter, self._options.memory_fraction)
            self._stages[key] = Stage(facts.stage, tracker, self._rescuer, None)
        return self._stages[key]

    def _enter(self, stage: Stage) -> None:
        self._stage, self._rescuer.tracker = stage, stage.tracker
        if stage is not self._training:
            self._recorder.note_validation()
        if self._steps - self._latest_steps.get(stage, -_IDLE_STEPS) >= _IDLE_STEPS:
            stage.forecaster.beware(1)
            self._rescuer.watch()
        self._meter.adopt(self._static_tensors())
        self._meter.watch_between_steps(refuses=self._loop.runs_between_steps)

    def _begin_training_step(self, arrival: FetchedBatch) -> None:
        loop = self._loop
        self.record_step()
        self.updates.watch(loop.optimizers)
        self.notices.step, self.has_updated = loop.step, False
        if (accumulation := loop.accumulation) != self._accumulation:
            self._accumulation = accumulation
            self._recorder.restart(accumulation)
            self._training.tracker.budget.set_accumulation(accumulation)
        if (core := self.data.core) is not None:
            self._reporter.has_sampler = self._resident.has_sampler = core.is_resized
            self._reporter.frames_per_second = core.buckets.frames_per_second
        self.data.advance(arrival, self.notices.step)

    def _signature(self, batch: Any, tensors: list[torch.Tensor], fetched: Any) -> Signature | None:
        if batch is None:
            return None
        # Some layouts are told by their values, and reading those on the device would wait for it.
        is_moved = type(fetched) is type(batch) and batch is not fetched
        return self.signature_of(fetched if is_moved and shapes_in(fetched) == shapes_of(tensors) else batch)

    def _check_outside(self, stage: Stage) -> None:
        if self._rescuer.reserve.was_used():
            self._overflows.check_outside(stage, self._meter.read(), BatchFacts(stage.name), OUTSIDE)

    def _learn(self, step: Step) -> None:
        tracker, is_spilling = step.stage.tracker, self._meter.reserve.was_used()
        if is_spilling and step.stage is self._training and not step.has_used_host and tracker.phase == OUTSIDE:
            self._check_outside(step.stage)  # The loop may have done more since the update.
        tracker.switch(OUTSIDE)
        if is_spilling or tracker.has_overflowed:
            self._overflows.check_step(step)
        step.stage.learn(step)
        on_gpu_bytes = min(tracker.peak_allocated_bytes, tracker.usable_bytes)
        self._ledger.note_peaks(on_gpu_bytes, tracker.peak_reserved_bytes)
        step.facts.batch, step.facts.as_given, self._rescuer.tracker = None, None, tracker
        self._rescuer.keeper.settle(tracker, has_used_host=step.has_used_host)

    def _on_failed_step(self, step: Step, error: BaseException) -> None:
        if isinstance(error, Exception):
            self._overflows.explain(error, step.stage, step, is_mid_update=self.updates.is_updating)
        step.stage.tracker.phase = OUTSIDE
        step.stage.forecaster.beware()  # The loop may catch the error, and go on.
        self._meter.reset_peak()
        if step is self.step and not self.updates.is_updating:
            self.step = None

    def _before_update(self, optimizer: Any) -> None:
        self._is_update_outside_step = not self.is_in_step
        if self._is_update_outside_step:
            self._update_scope.enter_context(self.holding(None))
        self.update_started(optimizer)

    def _after_update(self, optimizer: Any) -> bool:
        """Returns whether the weights are whole again, with no other optimizer still to step."""
        self.has_updated = True
        self.data.weights_updated()
        self._update_scope.close()
        if self.step is not None and self._resident.is_news:
            self._resident.update_finished(self.step.started_at)
        if self.step is not None and self._is_update_outside_step:
            self._pause(self.step)
        elif self.step is not None and self._loop.steps_optimizers_itself:
            self._training.tracker.switch("forward")
        return self._loop.after_update(optimizer)

    def _before_save(self) -> None:
        if not self.is_in_step:
            self.before_save()

    def _pause(self, step: Step) -> None:
        """The step's forward and backward, or its update, is over. More of either may follow."""
        if step.stopwatch is not None:
            step.stopwatch.stop()
        step.stage.tracker.switch(OUTSIDE)
        if step.stage.tracker.has_overflowed:
            self._overflows.check_step(step)

    def _static_tensors(self) -> Iterator[torch.Tensor]:
        return static_tensors(self._loop.module, self._loop.optimizers)
