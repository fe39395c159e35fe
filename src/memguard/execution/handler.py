"""Deciding, for one batch that does not fit, whether the run goes on, and what the user is told."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from memguard.batches.signature import Example
from memguard.diagnostics.diagnosis import after_stopping
from memguard.diagnostics.ledger import Ledger
from memguard.diagnostics.notices import Notices
from memguard.diagnostics.oom import ErrorKind
from memguard.diagnostics.outliers import is_ordinary, name_of
from memguard.diagnostics.reporter import BatchFacts, OOMReporter, SavedDump
from memguard.diagnostics.skips import DoesNotFitError, SkipCounter
from memguard.errors import MemGuardError
from memguard.execution.failures import Failure, examine
from memguard.formats.causes import Diagnosis
from memguard.formats.incident import Incident, PastStep
from memguard.memory.peaks import PeakTracker
from memguard.splitting.check import Verdict
from memguard.splitting.job import Job
from memguard.splitting.microbatches import Microbatch
from memguard.splitting.reduction import Reduction
from memguard.units import counted

_HOST_FULL = "\nOffloading reached max_offload_bytes."
_FATAL_OUTCOMES = {
    ErrorKind.DEVICE_FAULT: "Not tried again: a smaller batch would not help.",
    ErrorKind.PERHAPS_OOM: "Not tried again: the GPU was not full.",
    ErrorKind.FATAL_OOM: "Not tried again: this error leaves the device's libraries broken.",
    ErrorKind.BAD_SIZE: "Not tried again, and nothing is learned from it.",
    ErrorKind.HOST: "Not tried again.",
}


class OOMHandler:
    """The executor calls it as a batch fails and is run again. It stops the run by raising.

    A batch gets one dump and one notice, however often its micro-batches fail.
    """

    def __init__(
        self,
        facts: BatchFacts,
        tracker: PeakTracker,
        history: Sequence[PastStep],
        reporter: OOMReporter,
        skips: SkipCounter,
        ledger: Ledger,
        notices: Notices,
    ) -> None:
        #: The kind of each attempt that failed.
        self.failures: list[ErrorKind] = []
        self.incident: Incident | None = None
        self.diagnosis: Diagnosis | None = None
        self._facts, self._tracker, self._history = facts, tracker, history
        self._reporter, self._skips, self._ledger, self._notices = reporter, skips, ledger, notices
        self._saved = SavedDump(None, "")
        self._is_dump_stale = self._is_told = False
        #: A failure put down to a footprint that is still a guess, which the first micro-batch to fit will settle.
        self._doubted: Failure | None = None

    def on_failure(self, failure: Failure, batch: Any, *, is_counted: bool = True) -> None:
        self._facts.batch = batch
        if is_counted:
            self.failures.append(failure.kind)
            self._ledger.stats.ooms += 1
        self._ledger.note_peaks(failure.memory.peak_allocated_bytes, failure.peak_reserved_bytes)
        if self.incident is None:
            self.incident = self._reporter.incident(failure, self._facts, self._history, self._tracker.model)
            self.diagnosis = self._reporter.diagnose(self.incident)
            self._saved = self._reporter.save(self.incident, self.diagnosis, batch)
            if self.diagnosis.cause == "static" and failure.phase in ("forward", "backward"):
                self._stop_if_sure(failure)

    def on_unfit(self, failure: Failure, microbatch: Microbatch, batch: Any) -> None:
        assert self.incident is not None
        skips, row = self._skips, self._row_of(microbatch)
        if batch is not self._facts.batch or row is None:
            self._stop(failure, "Stopped: an example that had fitted earlier in this accumulation no longer does.")
        self.incident = replace(self.incident, failed_alone=(*self.incident.failed_alone, row))
        skips.streak += is_ordinary(self.incident, row)
        self.diagnosis = self._reporter.diagnose(self.incident, is_hopeless=skips.is_hopeless)
        self._is_dump_stale = True
        if skips.is_hopeless or self.diagnosis.cause == "static":
            self._stop(failure, "Stopped, since ordinary examples fail even alone.")
        name = name_of(row, self.incident.examples[row])
        if self._facts.stage == "predict":
            self._stop(failure, f"Stopped: {name} fails even alone, and its prediction cannot be left out.")
        if not skips.is_allowed:
            self._stop(failure, f'Stopped: {name} fails even alone, and on_unfit="raise".')

    def on_obstacle(self, failure: Failure | None, reason: str | None, *, is_host_full: bool = False) -> None:
        """No fallback applies. After a failure, this raises."""
        if failure is None:
            if reason is not None:
                stage = self._facts.stage
                text = f"{stage} batches cannot be split: {reason}"
                self._notices.notice(f"{stage}_obstacle", *text.splitlines(), once=True)
            return
        if failure.kind is ErrorKind.PERHAPS_OOM:
            self._give_up("It failed again, on a GPU that was not full.")
        else:
            reason = reason or "a micro-batch may not be without tokens, or of one row under BatchNorm."
            self._give_up(f"Cannot split it: {reason}{_HOST_FULL * is_host_full}")
        raise failure.exception

    def stop_unsplit(self, reason: str, cause: Exception | None, *, has_offloaded: bool) -> NoReturn:
        """A split went wrong, and the batch cannot run whole either."""
        offloading = "Offloading could not hold it" if has_offloaded else "Offloading is off"
        outcome = f"Stopped: the batch does not fit whole, and cannot be split: {reason} {offloading}."
        self._give_up(outcome)
        raise DoesNotFitError(f"Out of memory. {outcome} Use smaller batches.") from cause

    def on_verdict(self, verdict: Verdict, reduction: Reduction, *, may_offload: bool) -> None:
        notices = self._notices
        if verdict.has_passed and verdict.error is not None:
            rounding = f"In 16 bits that cannot be checked closely: {verdict.measurement}." * verdict.is_rounded
            if text := reduction.finding() or (rounding and "the gradient check passed."):
                notices.notice(f"checked_{verdict.kind}", text, rounding, once=True)
        elif not verdict.has_passed and may_offload and not verdict.has_collectives:
            headline = f"a split would change this model's gradient: {verdict.why}."
            notices.notice("check_failed", headline, "So a batch that does not fit is offloaded instead.", once=True)
        if verdict.doubted_batches:
            notices.notice("check_changed", *verdict.doubts)

    def on_reduction(self, finding: str) -> None:
        self._notices.notice(finding, finding, once=True)

    def on_success(self) -> None:
        """A micro-batch has fitted."""
        self._skips.streak = 0
        if self._doubted is None:
            return
        assert self.incident is not None
        failure, self._doubted = self._doubted, None
        self._reporter.note_gradients()
        self.incident = replace(self.incident, footprint=self._reporter.footprint())
        self.diagnosis, self._is_dump_stale = self._reporter.diagnose(self.incident), True
        if self.diagnosis.cause == "static":
            self._stop(failure, "Stopped.")

    def close(self, job: Job | None, *, has_offloaded: bool = False) -> None:
        """The batch has run."""
        facts, skipped = self._facts, self._skipped()
        if job is not None and job.is_rerun:
            self._ledger.stats.splits += job.is_split
            self._ledger.stats.microbatches += len(job.microbatches) * job.is_split * (facts.stage == "train")
            self._tell_outcome(job, has_offloaded=has_offloaded)
        else:
            self._skips.streak = 0
            if has_offloaded:
                self._tell_ahead("offloaded", "Trained it whole, with saved tensors on the host.")
        self._ledger.stats.offloads += has_offloaded
        self._skips.count_batch(facts.stage, facts.signature.batch_size if facts.signature else 0, skipped)

    def explain(self, error: Exception, outcome: str, phase: str | None = None) -> None:
        """Dump and explain a memory error that is going to end the run."""
        if not self._is_told and not getattr(error, "memguard_told", False):
            with self._notices.best_effort("diagnosing"):
                self._explain(error, outcome, phase)
        with suppress(AttributeError):
            error.memguard_told = True  # type: ignore[attr-defined]

    def _explain(self, error: Exception, outcome: str, phase: str | None) -> None:
        failure = None if isinstance(error, MemGuardError) else examine(error, self._tracker, self._facts.signature)
        if failure is None:
            self._give_up("Could not finish the batch.")
            return
        self._give_up("Its micro-batches then failed too.")
        self.incident, self._is_told = None, False
        is_counted = failure.kind not in (ErrorKind.DEVICE_FAULT, ErrorKind.PERHAPS_OOM)
        with suppress(DoesNotFitError):  # The error on its way up is the one to keep.
            self.on_failure(replace(failure, phase=phase or failure.phase), self._facts.batch, is_counted=is_counted)
        self._give_up(_FATAL_OUTCOMES.get(failure.kind, outcome))

    def _tell_outcome(self, job: Job, *, has_offloaded: bool) -> None:
        notices, is_training = self._notices, self._facts.stage == "train"
        verb, size = "Trained" if is_training else "Ran", sum(len(part.rows) for part in job.microbatches)
        which = "the other" if job.skipped or job.declined else "all"
        parts = counted(len(job.microbatches), "micro-batch", "micro-batches")
        outcome = f"{verb} {which} {size} in {parts}." * (size > 0) if job.is_split else f"{verb} it on a second try."
        if has_offloaded:
            outcome = f"{outcome if job.is_split else 'Trained it whole.'} Saved tensors were offloaded to the host."
        if declined := sum(len(part.rows) for part in job.declined):
            headline = f"{notices.who}the step returned None for micro-batches of a batch ({job.signature})."
            notices.notice("declined", headline, f"{counted(declined, 'example')} went untrained.")
        if self.incident is None:
            if (is_news := job.is_split and not job.is_planned) or has_offloaded:
                self._tell_ahead("split" if is_news else "offloaded", outcome)
        else:
            if rows := self.incident.failed_alone:
                names = ", ".join(name_of(row, self.incident.examples[row]) for row in rows[:5])
                outcome = f"Skipped {names}{' and more' * (len(rows) > 5)}. {outcome}"
            if job.is_mixed:
                outcome += " The gradients that had already gone to other ranks include what was skipped."
            self._tell(outcome.strip())
        self._tell_inexactness(job)

    def _tell_ahead(self, verb: str, outcome: str) -> None:
        headline = f"{self._notices.who}{verb} a batch that would not have fitted ({self._facts.signature})."
        kind = "presplit" if verb == "split" else "offloaded"
        self._notices.notice(kind, headline, f"{outcome} Later ones are only logged.", once=True)

    def _tell_inexactness(self, job: Job) -> None:
        notices, verdict, is_divided = self._notices, job.verdict, len(job.microbatches) > 1
        if is_divided and verdict is not None and not verdict.has_passed:
            # Again if the error is in another module, or of another order.
            size = verdict.error and math.isfinite(verdict.error) and round(math.log(verdict.error, 4))
            headline = f"warning: a split batch's gradient is approximate: {verdict.why}."
            detail = "Offloading could not hold the batch. " * bool(job.failed_offloaded)
            detail += "This is said again only if the module, or the size of the error, changes."
            notices.notice("not_exact", headline, detail, once_for=(verdict.module, size))
        if is_divided and job.sent:
            headline = f"warning: a {self._facts.stage} step that holds collectives was split."
            detail = "A torchmetrics sum, such as a WER, is exact. What else it syncs lacks some of the examples."
            notices.notice("split_collectives", headline, detail, once=True)
        if self.failures and job.edited_parameter is not None:
            headline = f"warning: the step edits a parameter ({job.edited_parameter}), as did the attempt that failed."
            detail = "That edit stays. From now on, steps that may not fit are offloaded ahead where that is on."
            notices.notice("edited_parameter", headline, detail)

    def _skipped(self) -> list[Example]:
        return [self.incident.examples[row] for row in self.incident.failed_alone] if self.incident else []

    def _give_up(self, outcome: str) -> None:
        if self.incident is not None and not self._is_told:
            self._tell_of_stop(*outcome.splitlines())

    def _stop_if_sure(self, failure: Failure) -> None:
        signature, is_training = self._facts.signature, self._facts.stage == "train"
        if self._reporter.knows_footprint or (is_training and (signature is None or signature.batch_size == 1)):
            self._stop(failure, "Stopped.")
        self._doubted = failure if is_training else None

    def _stop(self, failure: Failure, outcome: str) -> NoReturn:
        assert self.diagnosis is not None
        self._tell_of_stop(outcome)
        diagnosis = self.diagnosis
        raise DoesNotFitError(
            f"Out of memory (cause: {diagnosis.cause}): {diagnosis.evidence} {outcome} {diagnosis.remedy}"
        ) from failure.exception

    def _tell_of_stop(self, *outcome: str) -> None:
        assert self.diagnosis is not None
        if (diagnosis := after_stopping(self.diagnosis)) != self.diagnosis:
            self.diagnosis, self._is_dump_stale = diagnosis, True
        self._tell(*outcome)

    def _tell(self, *outcome: str) -> None:
        assert self.incident is not None
        assert self.diagnosis is not None
        self._is_told = True
        if self._is_dump_stale and self._saved.path is not None:
            self._saved = self._reporter.save(self.incident, self.diagnosis, self._facts.batch, self._saved.path)
        self._reporter.tell(self.incident, self.diagnosis, self._facts.info, self._saved, *outcome)

    def _row_of(self, microbatch: Microbatch) -> int | None:
        """A user's ``split_fn`` may reorder the examples, so the row is checked against the lengths."""
        assert self.incident is not None
        lengths = [(example.frames, example.tokens) for example in self.incident.examples]
        wanted = microbatch.examples[0].frames, microbatch.examples[0].tokens
        rows = [row for row in (microbatch.rows[0], *range(len(lengths))) if row not in self.incident.failed_alone]
        return next((row for row in rows if row < len(lengths) and lengths[row] == wanted), None)
