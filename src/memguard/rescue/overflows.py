"""Counting, dumping and explaining what did not fit: a step that was rescued, and an error that ends the run."""

import time
from contextlib import suppress
from dataclasses import asdict, replace

from memguard.diagnostics.ledger import Ledger, Recorder
from memguard.diagnostics.notices import Notices
from memguard.diagnostics.oom import ErrorKind, is_oom
from memguard.diagnostics.reporter import BatchFacts, Failure, OOMReporter, examine
from memguard.errors import MemGuardError
from memguard.formats.incident import Diagnosis, ErrorRecord, MemoryState
from memguard.memory.meter import Reading
from memguard.options import Options
from memguard.ranks import exchange_stop, forget_stop
from memguard.rescue.rescuer import Rescuer
from memguard.rescue.stage import Stage, Step
from memguard.units import counted, format_bytes, format_compared

_BATCH_PHASES = ("forward", "backward", "transfer")
_HABIT_STEPS = 100  # What overflows again within so many steps, and not for a batch's sake, is no news.
_MID_UPDATE = "Some weights may be updated already, and others not. No checkpoint is saved."
_FATAL_OUTCOMES = {
    ErrorKind.DEVICE_FAULT: "Stopped: more memory would not help.",
    ErrorKind.PERHAPS_OOM: "Stopped: the GPU was not full.",
    ErrorKind.FATAL_OOM: "Stopped: this error leaves the device's libraries broken.",
    ErrorKind.BAD_SIZE: "Stopped, and nothing is learned from it.",
    ErrorKind.HOST: "Stopped.",
    ErrorKind.INDEX_LIMIT: "Stopped: more memory would not help.",
}


class Overflows:
    """Finds out that something did not fit, counts it, and has it reported with what became of it.

    A step gets at most one dump and one notice, however many of its phases pass the GPU's capacity.
    """

    def __init__(
        self,
        options: Options,
        rescuer: Rescuer,
        reporter: OOMReporter,
        recorder: Recorder,
        ledger: Ledger,
        notices: Notices,
    ) -> None:
        self._options, self._rescuer, self._reporter = options, rescuer, reporter
        self._recorder, self._ledger, self._notices = recorder, ledger, notices
        #: For each phase that is no batch's own, the count of batches when it last overflowed.
        self._overflowed_at: dict[str, int] = {}
        #: The count of batches when a step last failed. Its error held its tensors past its end.
        self._failed_at: int | None = None
        if notices.world_size > 1:
            forget_stop(notices.rank)

    def check_step(self, step: Step) -> None:
        """Call after its backward, and again after its update."""
        tracker, stats = step.stage.tracker, self._ledger.stats
        if not step.has_used_host and (tracker.spilled_bytes or self._rescuer.reserve.was_used()):
            step.has_used_host, stats.offloads = True, stats.offloads + 1
        if tracker.ooms > tracker.known_ooms:
            self._warn_of_caught_error(step)
        usable_bytes = tracker.usable_bytes
        if tracker.need_bytes <= usable_bytes:
            return
        if tracker.needs.get("optimizer", 0) > usable_bytes:  # No forecast covers it.
            step.stage.forecaster.beware()
        phase = next(phase for phase, need_bytes in tracker.needs.items() if need_bytes > usable_bytes)
        if phase == "optimizer" and self._rescuer.keeper.will_move_state_out:  # That has a notice of its own.
            return
        if step.diagnosis is not None or self._is_habit(phase):
            self._reporter.name_place(self._rescuer.frames, phase)
            return
        step.is_oom = not (step.forecast.is_too_large and phase in _BATCH_PHASES)
        stats.ooms += step.is_oom
        need_bytes = tracker.batch_need_bytes if phase in _BATCH_PHASES else tracker.needs[phase]
        failure = self._averted(step.stage, phase, need_bytes, step.forecast.predicted_bytes, is_oom=step.is_oom)
        step.diagnosis = self._report(failure, step.stage, step.facts, self._cost_of(step))

    def foresee(self, step: Step, outcome: str, left_out: tuple[int, ...] = ()) -> None:
        """For a batch that would not have fitted, and so is split or runs without the rows ``left_out``."""
        tracker, predicted_bytes = step.stage.tracker, step.forecast.predicted_bytes
        if step.diagnosis is None and (need_bytes := predicted_bytes or tracker.predict(step.facts.signature)):
            failure = self._averted(step.stage, "forward", need_bytes, predicted_bytes, is_oom=False, has_run=False)
            step.diagnosis = self._report(replace(failure, left_out=left_out), step.stage, step.facts, outcome)

    def check_outside(self, stage: Stage, reading: Reading, facts: BatchFacts, phase: str) -> None:
        """For the stretch since the last step. Memory that is still held is the coming step's to account for."""
        tracker, need_bytes = stage.tracker, reading.peak_allocated_bytes
        spilled_bytes = need_bytes - max(tracker.usable_bytes, reading.allocated_bytes)
        if spilled_bytes <= 0:
            return
        if self._failed_at == self._ledger.stats.steps:
            self._failed_at = None
            self._rescuer.keeper.clear_spill()
            return
        self._ledger.stats.offloads += 1
        stage.forecaster.beware()
        if not self._is_habit(phase):
            self._ledger.stats.ooms += 1
            failure = self._averted(stage, phase, need_bytes, None, is_oom=True)
            self._report(failure, stage, facts, f"It went on, with {format_bytes(spilled_bytes)} on the host.")
        self._reporter.name_place(self._rescuer.frames, phase)
        self._rescuer.keeper.clear_spill()

    def explain(self, error: Exception, stage: Stage, step: Step, *, is_mid_update: bool) -> None:
        """For an error that ends a step."""
        self._failed_at = self._ledger.stats.steps
        predicted_bytes = step.forecast.predicted_bytes if stage.tracker.model.has_usual_steps else None
        if (failure := self._examine(error, stage, predicted_bytes)) is not None:
            self._stop(failure, stage, step.facts, *[_MID_UPDATE] * is_mid_update)
            if failure.kind is ErrorKind.OOM and step.facts.signature and failure.phase in _BATCH_PHASES:
                stage.tracker.model.observe(step.facts.signature, failure.memory.needed_bytes, oom=True)

    def explain_outside(self, error: Exception, stage: Stage, facts: BatchFacts, phase: str) -> None:
        if (failure := self._examine(error, stage, None)) is not None:
            self._stop(replace(failure, phase=phase), stage, facts)

    def share_stop(self, error: Exception) -> None:
        """When memory ends one rank's run, the others fail too, and say why."""
        notices = self._notices
        if notices.world_size == 1:
            return
        with notices.best_effort("telling the other ranks"):
            is_ours = is_oom(error) or isinstance(error, MemGuardError)
            own = f"rank {notices.rank} stopped the run: {str(error).splitlines()[0]}" if is_ours else None
            if (reason := exchange_stop(notices.rank, notices.world_size, own)) is not None:
                notices.notice("other_rank", reason, "That rank's log has more.")

    def _examine(self, error: Exception, stage: Stage, predicted_bytes: int | None) -> Failure | None:
        """Each error once, however many layers it passes on its way up."""
        if isinstance(error, MemGuardError) or getattr(error, "memguard_told", False):
            return None
        with suppress(AttributeError):
            error.memguard_told = True  # type: ignore[attr-defined]
        with self._notices.best_effort("diagnosing"):
            return examine(error, stage.tracker, predicted_bytes)
        return None

    def _stop(self, failure: Failure, stage: Stage, facts: BatchFacts, *more: str) -> None:
        self._ledger.stats.ooms += failure.kind not in (ErrorKind.DEVICE_FAULT, ErrorKind.PERHAPS_OOM)
        outcome = _FATAL_OUTCOMES.get(failure.kind) or self._why_not_rescued()
        self._report(failure, stage, facts, outcome, *more)

    def _why_not_rescued(self) -> str:
        options, rescuer = self._options, self._rescuer
        if options.on_oom == "raise":
            return 'Raising it, as on_oom="raise".'
        if options.offload == "never":
            return "Stopped: it needs the host's memory, and offload=False."
        if rescuer.reserve.obstacle is not None:
            return f"Stopped: it needs the host's memory, and {rescuer.reserve.obstacle}."
        if rescuer.keeper.is_host_full:
            more = "Raise max_offload_bytes" + ", or pass keep_batches=True" * (not options.keep_batches)
            return f"Stopped: the GPU and {format_bytes(rescuer.keeper.host_bytes)} of the host cannot hold it. {more}."
        if not rescuer.is_watching:
            return 'Stopped: nothing foretold it, and it outgrew the standing reserve. offload="always" would help.'
        return "Stopped: the allocation that failed cannot be tried again. Smaller batches would help."

    def _averted(
        self,
        stage: Stage,
        phase: str,
        need_bytes: int,
        predicted_bytes: int | None,
        *,
        is_oom: bool,
        has_run: bool = True,
    ) -> Failure:
        """A watched step shows where it first ran out, and the largest request that was refused."""
        frames, refused_bytes = (self._rescuer.frames, self._rescuer.refused_bytes) if has_run else ("", 0)
        reading = stage.tracker.meter.read()
        gpu = stage.tracker.meter.gpu(reading.reserved_bytes)
        held_bytes = min(max(need_bytes - refused_bytes, 0), gpu.usable_bytes)
        memory = MemoryState(
            **asdict(gpu),
            allocated_bytes=held_bytes,
            reserved_bytes=held_bytes,
            requested_bytes=refused_bytes,
            peak_allocated_bytes=need_bytes,
            resting_bytes=stage.tracker.resting_bytes,
            predicted_bytes=predicted_bytes,
            allocator_retries=reading.retries,
        )
        needed, usable = format_compared(need_bytes, gpu.usable_bytes)
        verb = "needed" if has_run else "was predicted to need"
        message = f"Averted. The step {verb} {needed}, and the device had {usable} for it."
        error = ErrorRecord("OutOfMemoryError", ErrorKind.OOM.value, message, frames)
        return Failure(ErrorKind.OOM, phase, error, memory, "rescued" if is_oom else "foreseen")

    def _report(self, failure: Failure, stage: Stage, facts: BatchFacts, *outcome: str) -> Diagnosis:
        failure = replace(failure, unfrozen_at=stage.unfrozen_at)
        return self._reporter.report(failure, facts, stage.history[facts.loss], stage.tracker.model, *outcome)

    def _cost_of(self, step: Step) -> str:
        tracker = step.stage.tracker
        # This waits for the device, so that the clock is right. The check of a replay has waited for nearly all.
        if self._rescuer.is_watching or step.has_used_host or not step.recomputed_blocks:
            tracker.meter.is_alive()
        helps = [f"{counted(step.recomputed_blocks, 'block')} recomputed"] * (step.recomputed_blocks > 0)
        helps += [f"{format_bytes(tracker.spilled_bytes)} on the host"] * (tracker.spilled_bytes > 0)
        is_training = step.stage.name == "train"
        how = f"in {counted(step.microbatches, 'micro-batch', 'micro-batches')}" if step.microbatches else "whole"
        self._recorder.flush()
        usual_seconds = self._recorder.usual_seconds() if is_training else None
        usual = f"; a step that fits takes {usual_seconds:.2g} s" if usual_seconds else ""
        return (
            f"{'Trained' if is_training else 'Ran'} it {how}, with {' and '.join(helps) or 'the cache emptied'}. "
            f"That took {time.perf_counter() - step.started_at:.2g} s{usual}."
        )

    def _is_habit(self, phase: str) -> bool:
        count, last = self._ledger.stats.steps, self._overflowed_at.get(phase)
        if phase not in _BATCH_PHASES:
            self._overflowed_at[phase] = count
        return last is not None and count - last < _HABIT_STEPS

    def _warn_of_caught_error(self, step: Step) -> None:
        """cuDNN catches one while it looks for a workspace, and so may the model, and go on without a term."""
        tracker = step.stage.tracker
        tracker.known_ooms = tracker.ooms
        if self._options.on_oom == "raise" or (self._rescuer.is_watching and not self._rescuer.keeper.is_host_full):
            return
        step.stage.forecaster.beware()
        self._notices.notice(
            "caught_oom",
            f"warning: {self._notices.who}ran out of memory at step {step.number}, and the step caught the error.",
            "cuDNN does so harmlessly. If the model did, it may have left something out. The next steps are watched.",
        )
