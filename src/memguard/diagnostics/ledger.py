"""Keeping account of a run: its totals, the examples that it left out, and each training step.

A usual step only joins a queue. Every two seconds, the steps in it are added up, looked over for trends and written
to the run log, all at once. A step that is not usual is dealt with straight away, and so is the queue before it.
"""

import logging
import shlex
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import mean, median

import torch

from memguard.batches.signature import Example, Signature
from memguard.diagnostics.notices import Notices
from memguard.diagnostics.pace import AttentionTuner, Pace
from memguard.diagnostics.trends import Trends
from memguard.errors import MemGuardError
from memguard.formats.runlog import EndEvent, SkipEvent, Stats, StepRecord, is_logged
from memguard.loop import Loop
from memguard.memory.meter import Stopwatch
from memguard.options import Options
from memguard.units import GIB, counted, format_bytes

MAX_SIGNATURES = 10_000
_LEAST_SEEN = 100  # So that one early skip is not half of the data.
_MOST_QUEUED, _QUEUE_SECONDS = 32, 2.0
_MANY_SHAPES = 5
_MANY_RESCUES, _RESCUE_WINDOW = 10, 100


@dataclass(slots=True)
class SignatureRow:
    """The highest peaks of the batches with one signature. For a batch that was split, they are its micro-batches'."""

    signature: Signature
    steps: int = 0
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    optimizer_peak_bytes: int = 0
    ooms: int = 0
    splits: int = 0
    #: Of the first step with this signature, and the mean of the later ones.
    first_seconds: float | None = None
    repeat_seconds: float | None = None

    def add_time(self, seconds: float) -> bool:
        """Returns whether it is the first."""
        if self.first_seconds is None:
            self.first_seconds = seconds
            return True
        so_far = seconds if self.repeat_seconds is None else self.repeat_seconds
        self.repeat_seconds = so_far + (seconds - so_far) / max(self.steps - 1, 1)
        return False


class Ledger:
    """A guard's totals over all its runs, overall and by signature. Its size is bounded, however long they are."""

    def __init__(self) -> None:
        self.stats = Stats()
        self.skipped_ids: deque[str] = deque(maxlen=10_000)
        #: Of any training batch.
        self.most_frames = 0
        self._rows: OrderedDict[Signature, SignatureRow] = OrderedDict()

    def table(self) -> list[SignatureRow]:
        return [replace(self._rows[signature]) for signature in sorted(self._rows)]

    def note_peaks(self, allocated_bytes: int, reserved_bytes: int) -> None:
        self.stats.peak_allocated_bytes = max(self.stats.peak_allocated_bytes, allocated_bytes)
        self.stats.peak_reserved_bytes = max(self.stats.peak_reserved_bytes, reserved_bytes)

    def count(self, examples: int) -> None:
        """A batch has been trained. Its record follows once the optimizer has stepped."""
        self.stats.steps += 1
        self.stats.examples += examples

    def add(self, record: StepRecord) -> SignatureRow | None:
        """Returns the row that it was added to, if it has a signature."""
        self.stats.allocator_retries += record.retries
        if record.signature is None:
            return None
        self.most_frames = max(self.most_frames, record.signature.frames)
        row = self._rows.pop(record.signature, None) or SignatureRow(record.signature)
        self._rows[record.signature] = row
        if len(self._rows) > MAX_SIGNATURES:
            self._rows.popitem(last=False)
        row.peak_allocated_bytes = max(row.peak_allocated_bytes, record.peak_allocated_bytes)
        row.peak_reserved_bytes = max(row.peak_reserved_bytes, record.peak_reserved_bytes)
        row.optimizer_peak_bytes = max(row.optimizer_peak_bytes, record.optimizer_peak_bytes)
        row.steps += 1
        row.ooms += record.ooms
        row.splits += record.pieces > 0
        return row


class DoesNotFitError(MemGuardError, torch.OutOfMemoryError):
    """The run stopped for a lack of memory that smaller batches cannot cure."""


class SkipCounter:
    """Counts the training examples that are left out, by the guard or by the sampler, against those seen."""

    def __init__(self, options: Options, ledger: Ledger, notices: Notices) -> None:
        self._options, self._ledger, self._notices = options, ledger, notices
        self._set_aside = self._skipped = 0
        self._trained_before = ledger.stats.examples

    @property
    def is_allowed(self) -> bool:
        return self._options.on_unfit == "skip"

    def skip(self, example: Example) -> None:
        """It is left out of the batch in hand."""
        self._skipped += 1
        self._record([example], "failed alone")
        self._check(self._skipped, self._seen)

    def set_aside(self, examples: Sequence[Example], among: int) -> None:
        """The sampler left them out, having read ``among`` examples."""
        ids = ", ".join(str(example.id) for example in examples[:10]) + (", ..." if len(examples) > 10 else "")
        text = f"{counted(len(examples), 'example')} can never fit, by the memory model: {ids}."
        if not self.is_allowed:
            raise DoesNotFitError(f'{text} Cut such examples shorter, or pass on_unfit="skip".')
        self._set_aside += len(examples)
        self._record(examples, "set aside")
        self._notices.show(
            "set_aside",
            text,
            f"Left out before loading; {self._notices.log.path} has the ids.",
            "If your Dataset crops them, pass set_aside=False.",
        )
        self._check(self._set_aside, max(among, self._seen * self._notices.world_size))

    @property
    def _seen(self) -> int:
        return self._ledger.stats.examples - self._trained_before + self._skipped

    def _record(self, examples: Sequence[Example], how: str) -> None:
        self._ledger.stats.skipped_examples += len(examples)
        self._ledger.skipped_ids.extend(example.id for example in examples if example.id is not None)
        self._notices.log.write(SkipEvent(self._notices.step, "train", how, tuple(examples)))

    def _check(self, skipped: int, seen: int) -> None:
        allowed = self._options.max_skipped_fraction
        if skipped > allowed * max(seen, _LEAST_SEEN):
            raise DoesNotFitError(
                f"{skipped} of {seen} examples do not fit even alone, which is past max_skipped_fraction={allowed:g}. "
                f"{self._notices.log.path} lists them. Cut them shorter, use a larger GPU, or raise the fraction."
            )


class Recorder:
    """Takes each training step of one run to the ledger, the trends, the run log and the loop's loggers.

    ``static_bytes`` tells what the weights and the optimizer's state hold now.
    """

    def __init__(
        self,
        loop: Loop,
        ledger: Ledger,
        notices: Notices,
        static_bytes: Callable[[], int],
        attention: AttentionTuner | None,
    ) -> None:
        self._loop, self._ledger, self._notices = loop, ledger, notices
        self._static_bytes, self._attention = static_bytes, attention
        self._trends, self._pace = Trends(static_bytes), Pace()
        #: The bytes that a leak adds with each batch, and 0 once it has stopped.
        self.leak_rate = 0.0
        self._queue: list[tuple[StepRecord, Stopwatch, bool]] = []
        #: The queue is due at this time, and with a step that finds this much held.
        self._due_at, self._due_bytes = 0.0, 0.0
        #: Steps that have left the queue, and whose time the device has yet to tell.
        self._untimed: deque[tuple[StepRecord, Stopwatch, SignatureRow | None]] = deque()
        self._timed: deque[StepRecord] = deque(maxlen=_RESCUE_WINDOW)
        self._first_count, self._accumulated_examples, self._highest_share = ledger.stats.steps, 0, 0.0

    def add(self, record: StepRecord, stopwatch: Stopwatch, *, is_resizing: bool) -> None:
        """``is_resizing`` says that the sampler is changing the batches on purpose."""
        self._queue.append((record, stopwatch, is_resizing))
        is_usual = record.resting_bytes < self._due_bytes and not (record.was_rescued or record.retries)
        if self._attention is not None and self._attention.is_tuning:
            self._attention.end_step(record.count)
            is_usual = False
        if not is_usual or record.time > self._due_at or len(self._queue) >= _MOST_QUEUED:
            self._due_at = record.time + _QUEUE_SECONDS
            self.flush()
        if shape := record.signature or record.shape:
            self._accumulated_examples += shape.batch_size
        if self._loop.step != record.step:
            self._log_metrics(record, shape.batch_size if shape else 0)

    def flush(self, *, is_last: bool = False) -> None:
        """Deal with the queue now. Unless it ``is_last``, a step is logged only once its time is known."""
        queue, self._queue, notices = self._queue, [], self._notices
        with notices.best_effort("logging"):
            self._untimed.extend((record, stopwatch, self._ledger.add(record)) for record, stopwatch, _ in queue)
            if logged := list(filter(self._is_worth_logging, self._take_timed(is_last=is_last))):
                notices.log.write(*logged)
        with notices.best_effort("following trends"):
            for record, _, is_resizing in queue:
                for finding in self._trends.add(record, is_resizing=is_resizing):
                    where = f"on {notices.who.strip()}, " if notices.who else ""
                    notices.notice(finding.kind, where + finding.text, finding.remedy)
            self.leak_rate, self._due_bytes = self._trends.leak_rate, self._trends.telling_bytes

    def note_validation(self) -> None:
        self.flush()
        self._trends.note_validation()

    def restart(self, accumulation: int) -> None:
        """With another accumulation, other amounts are held between steps, so the trends begin anew."""
        self.flush()
        self._trends, self.leak_rate, self._due_bytes = Trends(self._static_bytes, accumulation), 0.0, 0.0

    def leaked_bytes(self) -> int:
        """What has built up between steps and looks like a leak."""
        self.flush()
        return self._trends.leaked_bytes

    def usual_seconds(self) -> float | None:
        """The time of the latest steps that fitted."""
        usual = [record.seconds or 0.0 for record in self._timed if not record.was_rescued]
        return median(usual) if usual else None

    def close(self, *, has_failed: bool) -> None:
        """Finish the run log, and sum up a run that has trained."""
        self.flush(is_last=True)
        stats, notices, pace = self._ledger.stats, self._notices, tuple(self._pace.summary())
        notices.log.write(EndEvent(**vars(stats), failed=has_failed, pace=pace))
        if notices.rank == 0 and stats.steps > self._first_count:
            whose, folder = notices.who and f"on {notices.who}alone: ", shlex.quote(str(notices.log.path.parent))
            headline = f"{whose}{stats.in_words()}. The peak was {format_bytes(stats.peak_allocated_bytes)}."
            more = f"For charts and each bucket's figures, run: memguard report {folder}"
            notices.show("summary", headline, *pace, more, level=logging.INFO)

    def _take_timed(self, *, is_last: bool) -> Iterator[StepRecord]:
        """The steps whose time is known. A broken device never tells, so the others do not wait for ever."""
        while self._untimed:
            record, stopwatch, row = self._untimed[0]
            record.seconds = stopwatch.seconds()
            if record.seconds is None and not is_last and len(self._untimed) < 2 * _MOST_QUEUED:
                return
            self._untimed.popleft()
            if record.seconds is not None:
                self._learn_time(record, record.seconds, row)
            yield record

    def _learn_time(self, record: StepRecord, seconds: float, row: SignatureRow | None) -> None:
        if row is not None and not (record.pieces or record.was_rescued):
            record.is_new_shape = row.add_time(seconds)
        if not record.count:  # The first step also loads kernels and makes the optimizer's state.
            return
        self._timed.append(record)
        if record.was_rescued:
            self._warn_of_many_rescues(record)
        elif self._attention is not None and (shape := record.signature) and not record.ooms:
            self._attention.add(record.count, seconds, shape.batch_size * shape.frames, self._pace)
        if record.is_new_shape is not None:
            step_bytes = record.batch_peak_bytes - record.resting_bytes
            self._pace.add(seconds, step_bytes, is_new_shape=record.is_new_shape, retried=record.retries > 0)
        if record.is_new_shape and self._pace.new_shapes == _MANY_SHAPES and torch.backends.cudnn.benchmark:
            self._notices.notice(
                "cudnn_benchmark",
                "warning: cudnn.benchmark is on, and batches vary in shape.",
                "cuDNN then times its kernels again for each new shape, which is slow, takes memory, and picks "
                "differently from run to run. Turn it off: in Lightning, Trainer(benchmark=False).",
                by_all_ranks=True,
            )

    def _is_worth_logging(self, record: StepRecord) -> bool:
        is_record = record.share > self._highest_share
        self._highest_share = max(record.share, self._highest_share + 0.001 * is_record)
        return is_logged(record.count) or record.ooms > 0 or record.was_rescued or is_record

    def _warn_of_many_rescues(self, latest: StepRecord) -> None:
        if len(slow := [record.seconds or 0.0 for record in self._timed if record.was_rescued]) < _MANY_RESCUES:
            return
        others = f", against {usual:.3g} s for the others" if (usual := self.usual_seconds()) else ""
        parts = (
            "Much of their memory is outside the model's blocks, so micro-batches are faster: keep_batches=True gives "
            'the same updates, and on_oom="split" cuts only these batches, exactly or not.'
        )
        self._notices.notice(
            "many_rescues",
            f"{len(slow)} of the last {len(self._timed)} steps did not fit, and took {mean(slow):.3g} s each{others}.",
            parts if latest.offloaded_bytes and not latest.pieces else "",
            "" if latest.shape else "Smaller batches are faster, and a memguard sampler finds them.",
            once=True,
        )

    def _log_metrics(self, record: StepRecord, batch_size: int) -> None:
        stats, examples, self._accumulated_examples = self._ledger.stats, self._accumulated_examples, 0
        metrics = {
            "memguard/peak_allocated_gib": record.peak_allocated_bytes / GIB,
            "memguard/peak_reserved_gib": record.peak_reserved_bytes / GIB,
            "memguard/share_of_capacity": record.share,
            "memguard/batch_size": batch_size,
            # The ranks' batches are alike, so this stands for a sum that would need a collective.
            "memguard/effective_batch_size": examples * self._notices.world_size,
            "memguard/microbatches": record.pieces or 1,
            "memguard/ooms": stats.ooms,
            "memguard/splits": stats.splits,
            "memguard/offloads": stats.offloads,
            "memguard/recomputes": stats.recomputes,
            "memguard/skipped_examples": stats.skipped_examples,
            "memguard/plan_changes": stats.plan_changes,
        }
        self._loop.log_metrics(metrics)
