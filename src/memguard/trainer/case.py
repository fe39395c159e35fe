"""What becomes of one batch that does not fit: the diagnosis, the dump, and what the user is told."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any, NoReturn

from memguard.batches.signature import Example, Signature
from memguard.diagnostics.diagnosis import diagnose
from memguard.diagnostics.oom import ErrorKind
from memguard.diagnostics.outliers import is_ordinary, name_of
from memguard.errors import MemGuardError
from memguard.execution.gauge import Failure, Gauge
from memguard.execution.job import Job
from memguard.execution.microbatches import Microbatch
from memguard.formats.causes import Diagnosis
from memguard.formats.incident import Incident
from memguard.sampling.stream import BatchInfo
from memguard.trainer.archive import Saved, versions
from memguard.trainer.context import Context
from memguard.trainer.identify import with_ids
from memguard.trainer.skips import DoesNotFitError
from memguard.units import counted

_NOT_EXACT = (
    "in micro-batches, BatchNorm, dropout and losses that compare examples are not what they are in the whole batch.",
    "Nor is a model that hears its padding, and the step's own counters and lists see every attempt.",
)


class Case:
    """Listens to the runner. A batch gets one dump and one notice, however often its micro-batches fail."""

    def __init__(
        self, context: Context, gauge: Gauge, stage: str, batch: Any = None, draw: BatchInfo | None = None
    ) -> None:
        self.batch, self.draw = batch, draw
        self.signature: Signature | None = None
        self.batch_idx = context.seam.batch_idx if stage == "train" else 0
        self.dataloader_idx: int | None = None
        self.ooms = 0
        self.incident: Incident | None = None
        self.diagnosis: Diagnosis | None = None
        self._context, self._gauge, self._stage = context, gauge, stage
        self._saved = Saved(None, "")
        self._is_dump_stale = self._is_told = False
        #: A failure put down to a footprint that is still a guess, which the first micro-batch to fit will settle.
        self._doubted: Failure | None = None

    def on_failure(self, failure: Failure, batch: Any) -> None:
        self.batch = batch
        if failure.kind not in (ErrorKind.DEVICE_FAULT, ErrorKind.PERHAPS_OOM):
            self.ooms += 1
            self._context.ledger.stats.ooms += 1
        self._context.ledger.note_peaks(failure.memory.peak_allocated_bytes, failure.peak_reserved_bytes)
        if self.incident is None:
            self.incident = self._incident(failure)
            self.diagnosis = diagnose(self.incident)
            self._saved = self._context.archive.save(self.incident, self.diagnosis, batch)
            if self.diagnosis.cause == "fragmentation":
                self._gauge.budget.note_fragmentation(failure.memory.expected_bytes - failure.memory.resting_bytes)
            if self.diagnosis.cause == "static" and failure.phase in ("forward", "backward"):
                self._stop_if_sure(failure)

    def on_unfit(self, failure: Failure, part: Microbatch, batch: Any) -> None:
        assert self.incident is not None
        skips, row = self._context.skips, self._row_of(part)
        if batch is not self.batch or row is None:
            self._stop(failure, "Stopped: an example that had fitted earlier in this accumulation no longer does.")
        self.incident = replace(self.incident, failed_alone=(*self.incident.failed_alone, row))
        skips.streak += is_ordinary(self.incident, row)
        self.diagnosis, self._is_dump_stale = diagnose(self.incident, is_hopeless=skips.is_hopeless), True
        if skips.is_hopeless or self.diagnosis.cause == "static":
            self._stop(failure, "Stopped, since ordinary examples fail even alone.")
        name = name_of(row, self.incident.examples[row])
        if self._stage == "predict":
            self._stop(failure, f"Stopped: {name} fails even alone, and its prediction cannot be left out.")
        if self._context.options.on_unfit == "raise":
            self._stop(failure, f'Stopped: {name} fails even alone, and on_unfit="raise".')

    def on_obstacle(self, failure: Failure | None, reason: str) -> None:
        if failure is not None:
            self.give_up(f"Cannot split it: {reason}")
            raise failure.exception
        self._context.journal.notice(
            f"{self._stage}_obstacle", *f"recovery is off in {self._stage} steps: {reason}".splitlines(), once=True
        )

    def on_reduction(self, finding: str) -> None:
        self._context.journal.notice(finding, finding, once=True)

    def on_microbatch(self) -> None:
        self._context.skips.streak = 0
        if self._doubted is None:
            return
        assert self.incident is not None
        failure, self._doubted = self._doubted, None
        self._context.note_gradients()
        self.incident = replace(self.incident, footprint=self._context.footprint())
        self.diagnosis, self._is_dump_stale = diagnose(self.incident), True
        if self.diagnosis.cause == "static":
            self._stop(failure, "Stopped.")

    def close(self, job: Job) -> None:
        """The batch has run in micro-batches."""
        context = self._context
        context.ledger.stats.splits += 1
        size = sum(len(part.rows) for part in job.parts)
        verb = "Trained" if self._stage == "train" else "Ran"
        pieces = counted(len(job.parts), "micro-batch", "micro-batches")
        outcome = f"{verb} {'the other' if job.skipped or job.declined else 'all'} {size} in {pieces}." if size else ""
        if declined := sum(len(part.rows) for part in job.declined):
            headline = (
                f"{context.journal.who}training_step returned None for micro-batches of a batch ({self.signature})."
            )
            context.journal.notice("declined", headline, f"{counted(declined, 'example')} went untrained.")
        skipped: list[Example] = []
        if self.incident is not None:
            skipped = [self.incident.examples[row] for row in self.incident.failed_alone]
            names = ", ".join(name_of(row, self.incident.examples[row]) for row in self.incident.failed_alone[:5])
            outcome = f"Skipped {names}{' and more' * (len(skipped) > 5)}. {outcome}" if skipped else outcome
            if job.is_mixed:
                outcome += " The gradients that had already gone to other ranks include what was skipped."
            self._tell(outcome.strip())
        else:
            headline = f"{context.journal.who}split a batch that would not have fitted ({self.signature})."
            context.journal.notice("presplit", headline, f"{outcome} Later ones are only logged.", once=True)
        if self._stage == "train":
            context.journal.notice("not_exact", *_NOT_EXACT, once=True)
        if skipped:
            context.skips.add(skipped, self._stage, among=size + len(skipped))

    def give_up(self, outcome: str) -> None:
        if self.incident is not None and not self._is_told:
            self._tell(*outcome.splitlines())

    @contextmanager
    def explaining(self, outcome: str, phase: str | None = None) -> Iterator[None]:
        """Dump and explain a memory error that is going to end the run."""
        try:
            yield
        except Exception as error:
            self.explain(error, outcome, phase)
            raise

    def explain(self, error: Exception, outcome: str, phase: str | None = None) -> None:
        if not self._is_told and not getattr(error, "memguard_told", False):
            failure = None if isinstance(error, MemGuardError) else self._gauge.examine(error, self.signature)
            if failure is not None:
                self.give_up("Its micro-batches then failed too.")
                self.incident, self._is_told = None, False
                failure = replace(failure, phase=phase or failure.phase)
                with suppress(DoesNotFitError):  # The error on its way up is the one to keep.
                    self.on_failure(failure, self.batch)
                outcome = _FATAL_OUTCOMES.get(failure.kind, outcome)
            self.give_up("Could not finish the batch." if failure is None else outcome)
        with suppress(AttributeError):
            error.memguard_told = True  # type: ignore[attr-defined]

    def _stop_if_sure(self, failure: Failure) -> None:
        """Before the first backward it is not known which parameters get a gradient, and so optimizer state."""
        is_training, is_single = self._stage == "train", self.signature is None or self.signature.batch_size == 1
        if self._context.unused is not None or (is_training and is_single):
            self._stop(failure, "Stopped.")
        self._doubted = failure if is_training else None

    def _stop(self, failure: Failure, outcome: str) -> NoReturn:
        assert self.diagnosis is not None
        self._tell(outcome)
        diagnosis = self.diagnosis
        raise DoesNotFitError(
            f"Out of memory (cause: {diagnosis.cause}): {diagnosis.evidence} {outcome} {diagnosis.remedy}"
        ) from failure.exception

    def _tell(self, *outcome: str) -> None:
        incident, diagnosis, journal = self.incident, self.diagnosis, self._context.journal
        assert incident is not None
        assert diagnosis is not None
        self._is_told = True
        if self._is_dump_stale and self._saved.path is not None:
            self._saved = self._context.archive.save(incident, diagnosis, self.batch, replacing=self._saved.path)
        journal.log.write(
            "oom",
            count=self._context.ledger.stats.steps,
            **{key: getattr(incident, key) for key in ("step", "stage", "phase")},
            signature=incident.signature and asdict(incident.signature),
            bucket=self.draw and self.draw.bucket,
            needed_bytes=incident.memory.needed_bytes,
            **asdict(diagnosis),
            outcome=" ".join(outcome),
            dump=self._saved.path and self._saved.path.name,
        )
        what = "met an error that is no memory problem" if diagnosis.cause == "not_oom" else "ran out of memory"
        where = incident.phase if incident.phase == "outside a step" else f"in {incident.phase}"
        where = where if self._stage == "train" else f"in a {self._stage} batch"
        shape = f" ({incident.signature})" if incident.signature else ""
        candidates = f" It may be: {', '.join(diagnosis.candidates)}." if diagnosis.candidates else ""
        journal.show(
            f"oom_{diagnosis.cause}",
            f"{journal.who}{what} {where} at step {incident.step}{shape}.",
            f"Cause ({diagnosis.cause}): {diagnosis.evidence}{candidates}",
            *outcome[:-1],
            f"{outcome[-1]} {self._saved.text}",
            diagnosis.remedy,
        )

    def _incident(self, failure: Failure) -> Incident:
        context, trainer, draw = self._context, self._context.trainer, self.draw
        examples: tuple[Example, ...] = ()
        # A dead device or an odd batch must not cost the dump.
        with suppress(Exception), context.meter.unwatched():
            self.signature = self.signature or context.splitter.signature(self.batch)
            examples = with_ids(context.splitter.examples(self.batch), draw.examples if draw else ())
        frames_per_second = None
        if draw and examples and context.frames_per_second:
            frames_per_second = context.frames_per_second * max(e.frames for e in examples) / draw.shape.frames
        return Incident(
            stage=self._stage,
            phase=failure.phase,
            step=trainer.global_step,
            error=failure.error,
            memory=replace(failure.memory, leaked_bytes=context.trends.leaked_bytes),
            epoch=trainer.current_epoch,
            batch_idx=self.batch_idx,
            dataloader_idx=self.dataloader_idx,
            rank=context.journal.rank,
            world_size=context.journal.world_size,
            device=context.meter.name,
            precision=str(trainer.precision),
            accumulate_grad_batches=trainer.accumulate_grad_batches,
            time=time.time(),
            signature=self.signature,
            examples=examples or (draw.examples if draw else ()),
            footprint=context.footprint(),
            history=tuple(context.history.get(self._stage, ())),
            slopes=self._gauge.model.fit.slopes if self._gauge.model.has_measurements else (0.0,) * 6,
            frames_per_second=frames_per_second,
            versions=versions(),
        )

    def _row_of(self, part: Microbatch) -> int | None:
        """A user's ``split_fn`` may reorder the examples, so the row is checked against the lengths."""
        assert self.incident is not None
        lengths = [(example.frames, example.tokens) for example in self.incident.examples]
        wanted = part.examples[0].frames, part.examples[0].tokens
        rows = [row for row in (part.rows[0], *range(len(lengths))) if row not in self.incident.failed_alone]
        return next((row for row in rows if row < len(lengths) and lengths[row] == wanted), None)


_FATAL_OUTCOMES = {
    ErrorKind.DEVICE_FAULT: "Not tried again: a smaller batch would not help.",
    ErrorKind.PERHAPS_OOM: "Not tried again: the GPU was not full.",
    ErrorKind.FATAL_OOM: "Not tried again: this error leaves the device's libraries broken.",
    ErrorKind.BAD_SIZE: "Not tried again, and nothing is learned from it.",
    ErrorKind.HOST: "Not tried again.",
}
