"""The steps of one stage: training, or the validation, testing or prediction on one DataLoader."""

import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import nn

from memguard.batches.signature import Signature
from memguard.diagnostics.reporter import BatchFacts
from memguard.formats.incident import Diagnosis, PastStep
from memguard.formats.runlog import StepRecord
from memguard.memory.meter import Stopwatch
from memguard.memory.peaks import PeakTracker
from memguard.rescue.forecast import Forecast, Forecaster
from memguard.rescue.rescuer import Rescuer

_UNSEEN_GROWTH = 3  # A batch that shows no tensors is taken to be this many times the largest so far.


@dataclass
class Step:
    """One batch, from when it is ready until what it showed has been learned."""

    facts: BatchFacts
    stage: "Stage"
    #: The loop's count of optimizer steps, and the guard's of training batches, when it began.
    number: int
    count: int
    #: The signature, or for a layout that is not known one row with all of the batch's elements.
    size: Signature
    forecast: Forecast
    stopwatch: Stopwatch | None = None
    started_at: float = field(default_factory=time.perf_counter)
    #: The splitter runs it, in micro-batches or whole.
    may_split: bool = False
    #: Its only example was left out, so the step is not called.
    is_skipped: bool = False
    #: How many of its examples were left out.
    left_out: int = 0
    #: How it went. A batch that ran whole has no micro-batches.
    microbatches: int = 0
    recomputed_blocks: int = 0
    has_used_host: bool = False
    #: It needed more than the GPU has, and that was not predicted.
    is_oom: bool = False
    #: Set once it has been reported as not fitting, so that this happens only once.
    diagnosis: Diagnosis | None = None

    @property
    def trained_examples(self) -> int:
        """A collator may pack examples or repeat them, so a sampler knows their number better than the batch does."""
        if self.is_skipped:
            return 0
        if self.facts.info:
            return max(len(self.facts.info.ids) - self.left_out, 0)
        return self.facts.signature.batch_size if self.facts.signature else 0


class Stage:
    """Takes one stage's steps from their forecast to what is learned from them.

    Each stage has a memory model of its own, since a step without gradients needs far less. ``trained`` is the model,
    if this stage trains it.
    """

    def __init__(self, name: str, tracker: PeakTracker, rescuer: Rescuer, trained: nn.Module | None) -> None:
        self.name, self.tracker, self.forecaster = name, tracker, Forecaster(tracker, rescuer.keeper, trained)
        #: For each loss, the latest batches that fitted whole.
        self.history: dict[Hashable, deque[PastStep]] = defaultdict(lambda: deque(maxlen=128))
        self._rescuer, self._trained = rescuer, trained
        self._step: Step | None = None
        self._unfrozen_at: int | None = None

    def begin(self, facts: BatchFacts, elements: int, number: int, count: int) -> Step:
        """Makes the ``Step`` and its forecast, once the tracker has opened it. ``elements`` counts all its tensors."""
        self.forecaster.notice_changes()
        size = facts.signature or Signature(1, elements)
        seen = size if facts.signature or elements else Signature(_UNSEEN_GROWTH, 0)
        forecast = self.forecaster.forecast(facts.signature, seen)
        stopwatch = None if self._trained is None else self.tracker.meter.stopwatch()
        self._step = Step(facts, self, number, count, size, forecast, stopwatch)
        return self._step

    def forecast(self, signature: Signature, *, held_bytes: int = 0) -> Forecast:
        """For some of the rows of the batch in hand, beside which ``held_bytes`` stay on the device."""
        return self.forecaster.forecast(signature, signature, held_bytes)

    @contextmanager
    def running(self, step: Step, forecast: Forecast) -> Iterator[None]:
        """Around one forward and backward, with the help that ``forecast`` asks for."""
        recomputer = self._rescuer.recomputer
        try:
            with self._rescuer.helping(forecast):
                yield
        finally:
            step.recomputed_blocks += recomputer.dropped_calls
        if recomputer.droppable_bytes is not None:
            self.tracker.fold()
            step_bytes = max(self.tracker.batch_need_bytes - self.tracker.resting_bytes, 1)
            self.forecaster.droppable_share = min(recomputer.droppable_bytes / step_bytes, 1)

    @contextmanager
    def microbatch(self, signature: Signature) -> Iterator[None]:
        """Around a micro-batch, which is learned from as if it had been a batch."""
        assert self._step is not None
        tracker, step = self.tracker, self._step
        with self._apart() as start_bytes:
            with self.running(step, self.forecast(signature, held_bytes=tracker.held_bytes)):
                yield
            tracker.fold()
            # Learn what it needs on top of all the gradients, as any micro-batch but the first has them.
            gradient_bytes = max(start_bytes - tracker.held_bytes - tracker.resting_bytes, 0)
            need_bytes = tracker.batch_need_bytes - tracker.held_bytes
            need_bytes += max(tracker.model.fixed_bytes - gradient_bytes, 0)
            tracker.model.observe(signature, max(need_bytes, 0), rough=tracker.steps == 1)
            was_recomputed = self._rescuer.recomputer.dropped_calls > 0
            self.forecaster.learn(signature, need_bytes, was_recomputed=was_recomputed, is_microbatch=True)

    @contextmanager
    def trial(self, *, is_watched: bool) -> Iterator[None]:
        """Around a trial run, which is no part of the step's account."""
        tracker = self.tracker
        tracker.fold()
        kept = dict(tracker.needs), tracker.peak_allocated_bytes
        with self._apart(), self._rescuer.helping(Forecast(is_watched=is_watched, most_excess_bytes=is_watched)):
            yield
        tracker.fold()
        if self._rescuer.reserve.was_used():
            self._rescuer.keeper.clear_spill()
        tracker.meter.reset_peak()
        tracker.needs, tracker.peak_allocated_bytes = kept

    def learn(self, step: Step) -> None:
        """Closes the step. If it ran whole, its need goes to the memory model, the bounds and the history."""
        tracker, signature = self.tracker, step.facts.signature
        self._step, self._unfrozen_at = None, self.unfrozen_at
        is_whole = not (step.microbatches or step.is_skipped)
        tracker.close_step(signature if is_whole else None, has_used_host=step.has_used_host)
        if self._rescuer.has_unfrozen:
            self.forecaster.forget()
        if not is_whole:
            return
        need_bytes = tracker.batch_need_bytes
        self.forecaster.learn(step.size, need_bytes, was_recomputed=step.recomputed_blocks > 0)
        if signature is not None and need_bytes <= tracker.usable_bytes:
            self.history[step.facts.loss].append(PastStep(step.number, signature, tracker.resting_bytes, need_bytes))

    def record_of(self, step: Step) -> StepRecord:
        tracker, info, gpu = self.tracker, step.facts.info, self.tracker.budget.gpu
        most_bytes = min(tracker.peak_allocated_bytes, gpu.usable_bytes)
        return StepRecord(
            count=step.count,
            step=step.number,
            signature=step.facts.signature,
            resting_bytes=tracker.resting_bytes,
            batch_peak_bytes=min(tracker.batch_need_bytes, most_bytes),
            optimizer_peak_bytes=min(tracker.needs.get("optimizer", 0), most_bytes),
            peak_reserved_bytes=tracker.peak_reserved_bytes,
            predicted_bytes=step.forecast.predicted_bytes,
            outside_bytes=gpu.outside_bytes,
            other_process_bytes=gpu.other_process_bytes,
            capacity_bytes=gpu.capacity_bytes,
            target_bytes=tracker.budget.target_bytes,
            retries=tracker.retries,
            ooms=int(step.is_oom),
            pieces=step.microbatches,
            bucket=info.bucket if info else None,
            shape=info.shape if info else None,
            real_frames=sum(info.frames) if info else 0,
            real_tokens=sum(info.tokens) if info else 0,
            offloaded_bytes=max(tracker.spilled_bytes, step.has_used_host * 1),
            recomputed_blocks=step.recomputed_blocks,
            needed_bytes=tracker.need_bytes,
        )

    def let_go(self) -> None:
        self.tracker.let_go()
        self.forecaster.let_go()

    @property
    def unfrozen_at(self) -> int | None:
        """The number of the latest step that trained more layers than the one before it."""
        is_now = self._rescuer.has_unfrozen or self.forecaster.unfrozen_at == self.tracker.steps
        return self._step.number if self._step and is_now else self._unfrozen_at

    @property
    def largest_elements(self) -> int:
        """Of any tensor in the latest micro-batch or trial run. It is 0 if that was not watched."""
        return self._rescuer.largest_elements

    def most_bytes(self, room_bytes: float) -> float:
        """The largest need that can be met with so much room on the GPU."""
        return self.forecaster.most_bytes(room_bytes)

    @contextmanager
    def _apart(self) -> Iterator[int]:
        """Measures what runs inside on its own, then merges it into the step's needs. Yields the opening bytes."""
        tracker = self.tracker
        start_bytes = tracker.fold().allocated_bytes
        tracker.meter.reset_peak()
        self._rescuer.largest_elements = 0
        earlier, tracker.needs, tracker.phase, tracker.dropped_bytes = tracker.needs, {}, "forward", 0
        try:
            yield start_bytes
        finally:
            for phase, need_bytes in earlier.items():
                tracker.needs[phase] = max(tracker.needs.get(phase, 0), need_bytes)
