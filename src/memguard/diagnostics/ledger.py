"""The run's totals: overall and by signature. Its size is bounded, however long the run."""

import logging
import shlex
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import mean, median

import torch

from memguard.batches.signature import Example, Signature
from memguard.diagnostics.attention import AttentionTuner
from memguard.diagnostics.notices import Notices
from memguard.diagnostics.pace import Pace
from memguard.diagnostics.trends import Trends
from memguard.errors import MemGuardError
from memguard.formats.runlog import Stats, StepRecord, is_logged
from memguard.loop import Loop
from memguard.memory.meter import Stopwatch
from memguard.options import Options
from memguard.units import GIB, counted, format_bytes

MAX_SIGNATURES = 10_000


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


class Ledger:
    def __init__(self) -> None:
        self.stats = Stats()
        self.skipped_ids: deque[str] = deque(maxlen=10_000)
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

    def add(self, record: StepRecord) -> None:
        self.stats.allocator_retries += record.retries
        self.note_peaks(record.peak_allocated_bytes, record.peak_reserved_bytes)

        if record.signature is not None:
            row = self._row(record.signature)
            row.peak_allocated_bytes = max(row.peak_allocated_bytes, record.peak_allocated_bytes)
            row.peak_reserved_bytes = max(row.peak_reserved_bytes, record.peak_reserved_bytes)
            row.optimizer_peak_bytes = max(row.optimizer_peak_bytes, record.optimizer_peak_bytes)
            row.steps += 1
            row.ooms += record.ooms
            row.splits += record.pieces > 0

    def add_time(self, signature: Signature, seconds: float) -> bool:
        """A step's time is known a little after its memory. Returns whether its shape was new."""
        row = self._row(signature)
        if row.first_seconds is None:
            row.first_seconds = seconds
            return True
        mean = seconds if row.repeat_seconds is None else row.repeat_seconds
        row.repeat_seconds = mean + (seconds - mean) / max(row.steps - 1, 1)
        return False

    def _row(self, signature: Signature) -> SignatureRow:
        if signature not in self._rows:
            self._rows[signature] = SignatureRow(signature)
            if len(self._rows) > MAX_SIGNATURES:
                self._rows.popitem(last=False)
        self._rows.move_to_end(signature)
        return self._rows[signature]


_LEAST_SEEN = 100  # So that one early skip is not half of the data.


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
        self._notices.log.skip(examples, step=self._notices.step, stage="train", how=how)

    def _check(self, skipped: int, seen: int) -> None:
        allowed = self._options.max_skipped_fraction
        if skipped > allowed * max(seen, _LEAST_SEEN):
            raise DoesNotFitError(
                f"{skipped} of {seen} examples do not fit even alone, which is past max_skipped_fraction={allowed:g}. "
                f"{self._notices.log.path} lists them. Cut them shorter, use a larger GPU, or raise the fraction."
            )


_MANY_SHAPES = 5
_FLUSH_STEPS, _FLUSH_SECONDS = 8, 1.0
_MANY_RESCUES, _RESCUE_WINDOW = 10, 100


class Recorder:
    """``static_bytes`` tells what the weights and the optimizer's state hold now."""

    def __init__(
        self,
        loop: Loop,
        ledger: Ledger,
        notices: Notices,
        static_bytes: Callable[[], int],
        attention: AttentionTuner | None,
    ) -> None:
        self._attention = attention
        self.pace = Pace()
        self.trends = Trends(static_bytes)
        self._loop, self._ledger, self._notices = loop, ledger, notices
        #: Steps whose time the device has yet to tell.
        self._untimed: deque[tuple[StepRecord, Stopwatch]] = deque()
        self._flush_at = 0.0
        self._accumulated_examples = 0
        self._highest_share = 0.0
        #: Whether each of the latest steps needed help, and its time.
        self._latest: deque[tuple[bool, float]] = deque(maxlen=_RESCUE_WINDOW)

    @property
    def usual_seconds(self) -> float | None:
        """The time of the latest steps that fitted."""
        self.flush()
        return self._usual_seconds()

    def _usual_seconds(self) -> float | None:
        usual = [seconds for is_slow, seconds in self._latest if not is_slow]
        return median(usual) if usual else None

    def add(self, record: StepRecord, stopwatch: Stopwatch, *, is_resizing: bool) -> None:
        notices = self._notices
        self._ledger.add(record)
        self._untimed.append((record, stopwatch))
        if self._attention:
            self._attention.end_step(record.count)
        if len(self._untimed) >= _FLUSH_STEPS or record.was_rescued or time.monotonic() > self._flush_at:
            self.flush()
        for finding in self.trends.add(record, is_resizing=is_resizing):
            where = f"on {notices.who.strip()}, " if notices.who else ""
            notices.notice(finding.kind, where + finding.text, finding.remedy)
        with notices.best_effort("logging metrics"):
            self._log_metrics(record)

    def flush(self, *, is_last: bool = False) -> None:
        """Log the steps whose time is known. Asking the device for several at once costs a step less."""
        self._flush_at = time.monotonic() + _FLUSH_SECONDS
        while self._untimed:
            record, stopwatch = self._untimed[0]
            seconds = stopwatch.seconds()
            if seconds is None and not is_last and len(self._untimed) < 64:
                return
            self._untimed.popleft()
            self._write(record, seconds)

    def print_summary(self, pace: list[str]) -> None:
        stats, who = self._ledger.stats, self._notices.who
        peak, folder = format_bytes(stats.peak_allocated_bytes), self._notices.log.path.parent
        self._notices.show(
            "summary",
            f"{who and f'on {who}alone: '}{stats.in_words()}. The peak was {peak}.",
            *pace,
            f"For charts and each bucket's figures, run: memguard report {shlex.quote(str(folder))}",
            level=logging.INFO,
        )

    def _write(self, record: StepRecord, seconds: float | None) -> None:
        is_new_shape = None
        if seconds is not None and record.count:
            self._price_rescues(record, seconds)
            if self._attention and (shape := record.signature) and not (record.ooms or record.was_rescued):
                self._attention.add(record.count, seconds, shape.batch_size * shape.frames, self.pace)
        if seconds is not None and record.signature is not None and not (record.pieces or record.was_rescued):
            is_new_shape = self._ledger.add_time(record.signature, seconds)
            if record.count:  # The first step also loads kernels and makes the optimizer's state.
                step_bytes = record.batch_peak_bytes - record.resting_bytes
                self.pace.add(seconds, step_bytes, is_new_shape=is_new_shape, retried=record.retries > 0)
            if is_new_shape and self.pace.new_shapes.count == _MANY_SHAPES and torch.backends.cudnn.benchmark:
                self._notices.notice(
                    "cudnn_benchmark",
                    "warning: cudnn.benchmark is on, and batches vary in shape.",
                    "cuDNN then times its kernels again for each new shape, which is slow, takes memory, and picks "
                    "differently from run to run. Turn it off: in Lightning, Trainer(benchmark=False).",
                    once=True,
                    by_all_ranks=True,
                )
        is_record = record.share > self._highest_share
        self._highest_share = max(record.share, self._highest_share + 0.001 * is_record)
        if is_logged(record.count) or record.ooms or record.was_rescued or is_record:
            self._notices.log.step(record, seconds=seconds, is_new_shape=is_new_shape)

    def _price_rescues(self, record: StepRecord, seconds: float) -> None:
        self._latest.append((record.was_rescued, seconds))
        if not record.was_rescued or len(slow := [s for is_slow, s in self._latest if is_slow]) < _MANY_RESCUES:
            return
        others = f", against {usual:.3g} s for the others" if (usual := self._usual_seconds()) else ""
        parts = (
            "Much of their memory is outside the model's blocks, so micro-batches are faster: keep_batches=True gives "
            'the same updates, and on_oom="split" cuts only these batches, exactly or not.'
        )
        self._notices.notice(
            "many_rescues",
            f"{len(slow)} of the last {len(self._latest)} steps did not fit, and took {mean(slow):.3g} s each{others}.",
            parts if record.offloaded_bytes and not record.pieces else "",
            "Smaller batches are faster, and a memguard sampler finds them.",
            once=True,
        )

    def _log_metrics(self, record: StepRecord) -> None:
        loop, stats, shape = self._loop, self._ledger.stats, record.signature or record.shape
        self._accumulated_examples += shape.batch_size if shape else 0
        if loop.step == record.step:
            return
        examples, self._accumulated_examples = self._accumulated_examples, 0
        metrics = {
            "peak_allocated_gib": record.peak_allocated_bytes / GIB,
            "peak_reserved_gib": record.peak_reserved_bytes / GIB,
            "share_of_capacity": record.share,
            "batch_size": shape.batch_size if shape else 0,
            # The ranks' batches are alike, so this stands for a sum that would need a collective.
            "effective_batch_size": examples * self._notices.world_size,
            "microbatches": max(record.pieces, 1),
            "ooms": stats.ooms,
            "splits": stats.splits,
            "offloads": stats.offloads,
            "recomputes": stats.recomputes,
            "skipped_examples": stats.skipped_examples,
            "plan_changes": stats.plan_changes,
        }
        loop.log_metrics({f"memguard/{name}": value for name, value in metrics.items()})
