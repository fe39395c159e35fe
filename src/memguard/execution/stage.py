"""Guarding the steps of one stage: training, validation, testing or prediction."""

from collections import deque
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from memguard.batches.signature import Signature
from memguard.batches.tensors import shapes_in, shapes_of, tensors_in
from memguard.batches.transfers import Transfers
from memguard.diagnostics.ledger import Ledger, StepRecord
from memguard.diagnostics.notices import Notices
from memguard.diagnostics.oom import ErrorKind
from memguard.diagnostics.reporter import BatchFacts, OOMReporter
from memguard.diagnostics.skips import SkipCounter
from memguard.errors import MemGuardError, UnknownLayoutError
from memguard.execution.arming import OffloadPolicy
from memguard.execution.executor import StepExecutor
from memguard.execution.handler import OOMHandler
from memguard.formats.incident import PastStep
from memguard.loop import Loop
from memguard.memory.footprint import size_of
from memguard.memory.meter import Meter, Stopwatch
from memguard.memory.offload import Offloader
from memguard.memory.peaks import PeakTracker
from memguard.options import Options
from memguard.ranks import RankGroup
from memguard.splitting.adapter import Result, StepAdapter
from memguard.splitting.collectives import Collectives
from memguard.splitting.job import Job
from memguard.splitting.microbatches import Splitter
from memguard.splitting.outputs import Merger
from memguard.splitting.reduction import Reduction
from memguard.splitting.sync import DDPSync, NoSync, accumulation_obstacle, reduced_by, sync_obstacle

# The budget answers these causes, or nothing should: they say nothing against the batch's bucket.
_NOT_THE_BUCKET = ("outlier", "other_process", "outside_allocator", "leak", "fragmentation")
_WITHOUT_LAYOUT = {False: "an OOM on such a batch ends the run", True: "such a batch can only be offloaded, not split"}


@dataclass
class Step:
    """One batch, from its arrival until what it showed has been learned."""

    facts: BatchFacts
    handler: OOMHandler
    #: The loop's count of optimizer steps, and the guard's of training batches, when it began.
    number: int
    count: int
    predicted_bytes: int | None = None
    stopwatch: Stopwatch | None = None
    transfers: Transfers | None = None
    #: Until the user has been told how it went.
    job: Job | None = None
    #: How it went. A batch that ran whole has no micro-batches.
    microbatches: int = 0
    is_rerun: bool = False
    is_planned: bool = False
    is_split: bool = False
    has_skipped: bool = False
    has_offloaded: bool = False


class Stage:
    """Each stage has a memory model of its own, since a step without gradients needs far less."""

    def __init__(
        self,
        name: str,
        loop: Loop,
        options: Options,
        meter: Meter,
        offloader: Offloader | None,
        splitter: Splitter,
        reporter: OOMReporter,
        skips: SkipCounter,
        ledger: Ledger,
        notices: Notices,
    ) -> None:
        self.tracker = PeakTracker(meter, options.memory_fraction, loop.module if name == "train" else None)
        self.offload = OffloadPolicy(
            offloader if name == "train" else None, self.tracker, loop.model, is_always=options.offload == "always"
        )
        #: None until ``prepare``, and where a step cannot be run again.
        self.executor: StepExecutor | None = None
        #: What the user is told when an OOM in this stage is not recovered.
        self.outcome = "Not recovered."
        self._name, self._loop, self._options, self._splitter = name, loop, options, splitter
        self._ledger, self._notices = ledger, notices
        #: The latest batches that fitted whole.
        self._history: deque[PastStep] = deque(maxlen=128)
        self.new_handler = partial(
            OOMHandler, tracker=self.tracker, history=self._history, reporter=reporter, skips=skips, ledger=ledger,
            notices=notices,
        )  # fmt: skip
        self._device_type = loop.device.type
        self._is_prepared = False

    def obstacle(self) -> str | None:
        """Why a step of this stage cannot be run again, if it cannot."""
        loop = self._loop
        return loop.obstacle(self._name) or sync_obstacle(loop.model, loop.ddp, trains=self._name == "train")

    def prepare(self, undo: ExitStack) -> None:
        """Call once the model is wrapped."""
        if self._is_prepared:
            return
        loop, options, trains = self._loop, self._options, self._name == "train"
        self._is_prepared = True
        obstacle, group = 'on_oom="raise"' if options.on_oom == "raise" else self.obstacle(), None
        if trains and options.keep_batches:
            if refusal := loop.obstacle(self._name) or accumulation_obstacle(loop.model, loop.ddp):
                raise MemGuardError(
                    f"keep_batches cannot run this training in micro-batches: {refusal}. It works on one device, under "
                    "DDP and under FSDP2, with one backward in a step."
                )
            if loop.world_size > 1:
                undo.callback((group := RankGroup(loop.device)).close)
        elif obstacle is not None:
            self._go_without_retries(obstacle)
            return
        optimizers, collectives = loop.optimizers if trains else (), Collectives(is_on=obstacle is None)
        sync = NoSync(loop.module, optimizers, collectives)
        if (ddp := loop.ddp) is not None:
            sync = DDPSync(ddp, loop.ddp_parameters or reduced_by(ddp), optimizers, collectives, undo, trains=trains)
        splitter = self._splitter
        reduction = Reduction(options.loss_reduction, may_differ=not trains, reads_outputs=loop.reads_outputs)
        if self._name == "predict":  # Its outputs may lie along its inputs, as a generated text follows its prompt.
            splitter, reduction = replace(splitter, trims_start=False), Reduction("mean")
        self.executor = StepExecutor(
            loop.module, self.tracker, splitter, reduction, sync, self.offload, self._notices, options,
            trains=trains, obstacle=obstacle, group=group,
        )  # fmt: skip

    def _go_without_retries(self, obstacle: str) -> None:
        notice = partial(self._notices.notice, once=True, by_all_ranks=True)
        if self._options.on_oom == "raise":
            self.outcome = 'Raising it, as on_oom="raise".'
            return
        self.outcome = f"Not recovered: {obstacle}."
        if not self.offload.is_on:
            where = "" if self._name == "train" else f" in {self._name} steps"
            detail = "memguard still measures, plans and dumps, but an OOM ends the run."
            notice("recovery_off", f"recovery is off{where}: {obstacle}.", detail)
        elif self._options.offload != "always":
            detail = 'An OOM that nothing foretells ends the run, unless offload="always".'
            notice("offload_ahead", f"steps that may not fit are offloaded ahead, since {obstacle}.", detail)

    def arming(self, step: Step) -> AbstractContextManager[None]:
        """Around all of a step. If it cannot be run again, offloading has to be armed before it."""
        return nullcontext() if self.executor else self.offload.ahead(step.facts.signature, can_retry=False)

    def begin(self, facts: BatchFacts, host_batch: Any = None) -> Step:
        """Find the batch's signature and predict its peak. ``host_batch`` is the batch before it was moved."""
        step, batch_bytes = Step(facts, self.new_handler(facts), self._loop.step, self._ledger.stats.steps), 0
        with self._notices.best_effort("reading a batch"):
            tensors = tensors_in(facts.batch)
            batch_bytes = size_of(tensor for tensor in tensors if tensor.device.type == self._device_type)
            if facts.batch is not None:
                # Some layouts are told by their values, and reading those on the device would wait for it.
                is_moved = type(host_batch) is type(facts.batch) and facts.batch is not host_batch
                is_same = is_moved and shapes_in(host_batch) == shapes_of(tensors)
                facts.signature = self.signature_of(host_batch if is_same else facts.batch)
        with self._notices.best_effort("measuring"):
            self.tracker.open_step(batch_bytes)
            self.offload.begin_step()
            if self._name == "train":
                step.predicted_bytes = self.tracker.predict(facts.signature)
                step.stopwatch = self.tracker.meter.stopwatch()
        return step

    def signature_of(self, batch: Any) -> Signature | None:
        try:
            with self.tracker.meter.unwatched():
                signature = self._splitter.signature(batch)
        except UnknownLayoutError as error:
            detail = f"Until then it measures and dumps, but {_WITHOUT_LAYOUT[self.offload.is_on]}."
            self._notices.notice("layout", *str(error).splitlines(), detail, once=True, by_all_ranks=True)
            return None
        return signature if signature.batch_size > 0 else None

    def execute(self, step: Step, adapter: StepAdapter) -> Result | None:
        """Run the batch, and put its micro-batches' results together. There is none if all of it was skipped."""
        if self.executor is None:
            result = adapter.run_once(step.facts.batch, self._before_backward)
            adapter.publish_logs([result], is_split=False)
            return result
        step.job = job = Job(step.facts.batch, step.facts.signature, adapter, step.transfers)
        self.executor.run(job, step.handler)
        step.is_rerun, step.is_split, step.has_skipped = job.is_rerun, job.is_split, bool(job.skipped)
        step.is_planned, step.transfers, job.transfers = job.is_planned, None, None
        step.microbatches = len(job.microbatches) * job.is_split
        adapter.publish_logs(job.results, is_split=job.is_split)
        results, job.results = job.results, []
        return self._merge(results, job) if job.is_split else results[0]

    def learn(self, step: Step) -> None:
        tracker, signature, diagnosis = self.tracker, step.facts.signature, step.handler.diagnosis
        if step.handler.incident is not None and diagnosis is not None and diagnosis.cause == "fragmentation":
            memory = step.handler.incident.memory
            tracker.budget.note_fragmentation(memory.expected_bytes - memory.resting_bytes)
        is_whole = not step.is_rerun or (step.has_offloaded and not step.is_split)
        tracker.close_step(signature, is_whole=is_whole, is_planned=step.is_planned)
        self.offload.note_step(step.predicted_bytes)
        self._ledger.note_peaks(tracker.batch_peak_bytes, tracker.peak_reserved_bytes)
        if signature is not None and not (step.is_rerun or step.has_offloaded):
            self._history.append(PastStep(step.number, signature, tracker.resting_bytes, tracker.batch_peak_bytes))

    def bytes_needed(self, step: Step) -> int | None:
        """What the batch needs whole, above resting memory. None if this step says nothing about its bucket."""
        tracker, handler, signature = self.tracker, step.handler, step.facts.signature
        if not step.is_split and not handler.failures:
            return tracker.batch_peak_bytes + tracker.offloaded_bytes - tracker.resting_bytes
        is_odd = handler.diagnosis is not None and handler.diagnosis.cause in _NOT_THE_BUCKET
        if signature is None or step.has_skipped or is_odd or set(handler.failures) - {ErrorKind.OOM}:
            return None
        return max(
            tracker.estimate_whole(signature), int(1.02 * tracker.budget.hard_room_bytes) * bool(handler.failures)
        )

    def record_of(self, step: Step) -> StepRecord:
        tracker, info, gpu = self.tracker, step.facts.info, self.tracker.budget.gpu
        return StepRecord(
            count=step.count,
            step=step.number,
            signature=step.facts.signature,
            resting_bytes=tracker.resting_bytes,
            batch_peak_bytes=tracker.batch_peak_bytes,
            optimizer_peak_bytes=tracker.optimizer_peak_bytes,
            peak_reserved_bytes=tracker.peak_reserved_bytes,
            predicted_bytes=step.predicted_bytes,
            outside_bytes=gpu.outside_bytes,
            other_process_bytes=gpu.other_process_bytes,
            capacity_bytes=gpu.capacity_bytes,
            target_bytes=tracker.budget.target_bytes,
            retries=tracker.retries,
            ooms=len(step.handler.failures),
            pieces=step.microbatches,
            offloaded_bytes=tracker.offloaded_bytes,
            bucket=info.bucket if info else None,
            shape=info.shape if info else None,
            real_frames=sum(info.frames) if info else 0,
            real_tokens=sum(info.tokens) if info else 0,
        )

    def _before_backward(self) -> None:
        self.tracker.phase = "backward"

    def _merge(self, results: list[Result], job: Job) -> Result | None:
        losses = [result.loss * result.weight for result in results if result.loss is not None and result.weight]
        if not results or (self._name == "train" and not losses):
            return None
        if self._name == "train" and (not job.is_planned or self.tracker.steps.bit_count() == 1):  # It waits.
            self._warn_if_partly_finite(losses)
        merger = Merger(results, self.tracker.meter, partial(self._on_misfit, job.signature))
        outputs = merger.merge()
        if merger.has_left_on_host:
            name = self._loop.step_name(self._name)
            headline = f"what {name} returned for a split batch is too large for the device."
            self._notices.notice("outputs_on_host", headline, "It is left on the CPU.", once=True)
        return Result(outputs, sum(losses[1:], losses[0]) if losses else None)

    def _warn_if_partly_finite(self, losses: list[Tensor]) -> None:
        if len({bool(loss.isfinite()) for loss in losses}) > 1:
            self._notices.notice(
                "not_finite",
                "warning: the loss of some of a batch's micro-batches is not finite, and so is the batch's gradient.",
                "If the loss divides by a count that can be zero, take that count from memguard.whole_batch(batch).",
            )

    def _on_misfit(self, signature: Signature | None, misfit: str) -> None:
        returns = f"{self._loop.step_name(self._name)} returns {misfit}."
        if self._name != "train":
            raise MemGuardError(
                f"A {self._name} batch ({signature}) does not fit whole, and the outputs of its micro-batches cannot "
                f"be merged: {returns} Use smaller batches for it."
            )
        self._notices.notice("unmerged_output", returns, "For a split batch, it is the last micro-batch's.", once=True)
