"""The run's totals: overall and by signature. Its size is bounded, however long the run."""

from collections import OrderedDict, deque
from dataclasses import dataclass, replace
from functools import cached_property

from memguard.batches.signature import Signature
from memguard.formats.events import Totals

MAX_SIGNATURES = 10_000


@dataclass
class Stats(Totals):
    """This rank's counts."""

    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    examples: int = 0
    plan_changes: int = 0


@dataclass(frozen=True)
class StepRecord:
    """One training batch, as it went."""

    #: The guard's own count of batches, from 0, and the loop's count of optimizer steps.
    count: int
    step: int
    signature: Signature | None
    resting_bytes: int
    #: The peak of forward and backward, of the optimizer's step, and of the allocator's holdings in either.
    batch_peak_bytes: int
    optimizer_peak_bytes: int
    peak_reserved_bytes: int
    #: What was expected of forward and backward before the step ran.
    predicted_bytes: int | None
    outside_bytes: int
    other_process_bytes: int
    capacity_bytes: int
    target_bytes: int
    retries: int = 0
    ooms: int = 0
    #: 0 for a batch that ran whole.
    pieces: int = 0
    #: From the sampler: its bucket, the padded shape in its units, and the frames and tokens without padding.
    bucket: int | None = None
    shape: Signature | None = None
    real_frames: int = 0
    real_tokens: int = 0
    #: The most that it kept on the host at once.
    offloaded_bytes: int = 0
    #: How many calls of blocks it recomputed.
    recomputed_blocks: int = 0
    #: What it would have peaked at on an endless GPU. The peaks above are what was on this one. 0 in older logs.
    needed_bytes: int = 0

    @property
    def was_rescued(self) -> bool:
        return bool(self.offloaded_bytes or self.recomputed_blocks)

    @cached_property
    def peak_allocated_bytes(self) -> int:
        return max(self.batch_peak_bytes, self.optimizer_peak_bytes)

    @cached_property
    def share(self) -> float:
        """How full the GPU was at the peak, counting all that was on it but the allocator's idle cache."""
        return (self.peak_allocated_bytes + self.outside_bytes + self.other_process_bytes) / self.capacity_bytes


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
