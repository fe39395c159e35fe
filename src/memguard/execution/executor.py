"""Running one batch: whole if it fits, and otherwise by the first fallback that applies."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from memguard.batches.signature import Signature
from memguard.batches.tensors import copy_batch, tensors_in
from memguard.diagnostics.notices import Notices, is_from_signal_handler
from memguard.diagnostics.oom import ErrorKind, is_allocation_failure
from memguard.errors import MemGuardError, UnknownLayoutError
from memguard.execution.adapter import Result
from memguard.execution.attributes import graph_mark
from memguard.execution.failures import Failure, examine, release
from memguard.execution.handler import OOMHandler
from memguard.execution.job import Job
from memguard.execution.microbatches import Microbatch, Splitter
from memguard.execution.optimizer import size_of
from memguard.execution.outputs import park
from memguard.execution.peaks import PeakTracker
from memguard.execution.probe import Probe
from memguard.execution.reduction import Reduction
from memguard.execution.rollback import Rollback
from memguard.execution.sizer import MicrobatchSizer
from memguard.execution.sync import COMMUNICATES, NoSync

#: Changes how a job's micro-batch is run, and returns whether it applied. With no failure, one is predicted.
Fallback = Callable[[Job, int, Failure | None, OOMHandler], bool]

_IN_A_GRAPH = "the batch comes out of trained layers, which its micro-batches could not train. Run those in the step."
_NOT_COPIED = "memguard could not copy the batch or the model's buffers before the step."


class StepExecutor:
    """A failure in backward leaves gradients half added up, with no way to tell how far. So they are cleared, and all
    that went into them is run again: the batch's earlier micro-batches, and the earlier batches of an accumulation.
    """

    def __init__(
        self,
        module: nn.Module,
        tracker: PeakTracker,
        splitter: Splitter,
        reduction: Reduction,
        sync: NoSync,
        notices: Notices,
        *,
        trains: bool,
    ) -> None:
        self.rollback = Rollback(module, tracker.budget.gpu.capacity_bytes, with_lists=not trains)
        self._module, self._tracker, self._splitter, self._reduction = module, tracker, splitter, reduction
        self._sync, self._notices, self._trains = sync, notices, trains
        self._sizer = MicrobatchSizer(tracker)
        self._probe = Probe(module, splitter, sync, self.rollback, reduction)
        self._fallbacks: list[Fallback] = [self._retry, self._split, self._skip]
        self._has_met_graph = False
        self._graph_mark = 0
        #: The earlier batches whose gradients are being accumulated, and a copy of the gradients from before those.
        self._accumulated: list[Job] = []
        self._base_gradients: dict[Tensor, Tensor] | None = {}

    def run(self, job: Job, handler: OOMHandler) -> None:
        """Leaves in ``job.results`` what each micro-batch gave."""
        with self._sync.step(has_backward=job.step.has_backward):
            is_too_large = self._prepare(job)
            failure = None
            if not (is_too_large and self._fall_back(job, 0, None, handler)):
                outcome = self._attempt(partial(self._run_whole, job), job.signature, is_whole=True)
                if isinstance(outcome, Result):
                    job.results = [outcome]
                    self._note_success(job, handler)
                    return
                failure = outcome
                self._tracker.note_copy()
                self._fall_back(job, 0, failure, handler)
            job.step.zero_grad()
            with self._sync.splitting(has_backward=job.step.has_backward), self.rollback.splitting():
                self._run_microbatches(job, handler, is_spoiled=failure is not None and failure.phase == "backward")
            job.is_mixed = bool(job.skipped) and self._sync.has_sent_gradients

    def start_accumulation(self, base_gradients: dict[Tensor, Tensor] | None) -> None:
        """Forget the batches so far. ``base_gradients`` are copies of any that stay, or None if those are unknown."""
        self._accumulated, self._base_gradients = [], base_gradients

    def accumulate(self, job: Job) -> None:
        """Keep ``job``, whose gradients the next batch may add to."""
        self._accumulated.append(job)

    def can_split(self, batch: Any) -> bool:
        with self._tracker.meter.unwatched():
            return self._obstacle(None) is None and self._splitter.is_sure_to_split(batch)

    def _prepare(self, job: Job) -> bool:
        """Take what running the batch again would need. Returns whether it is expected not to fit."""
        with self._notices.best_effort("copying the model's buffers"):
            self._has_met_graph |= job.step.has_backward and any(tensor.grad_fn for tensor in tensors_in(job.batch))
            job.snapshot = self.rollback.take()
        with self._notices.best_effort("measuring"):
            return job.signature is not None and self._sizer.expects_failure(job.signature)
        return False

    def _obstacle(self, job: Job | None) -> str | None:
        if self._sync.has_collectives:
            return COMMUNICATES
        if self._has_met_graph:
            return _IN_A_GRAPH
        return job and (_NOT_COPIED if job.snapshot is None else job.obstacle)

    def _note_success(self, job: Job, handler: OOMHandler) -> None:
        if job.signature is not None:
            self._sizer.learn_from_success(job.signature)
        if obstacle := self._obstacle(None):
            handler.on_obstacle(None, obstacle)

    # One attempt.

    def _attempt(
        self, run: Callable[[], Result], signature: Signature | None, *, is_whole: bool = False
    ) -> Result | Failure:
        """A failure is returned, not handled here: inside ``except`` the failed graph is still alive."""
        with self._notices.best_effort("measuring"):
            self._tracker.open_attempt(signature, is_whole=is_whole)
        self._graph_mark = graph_mark()
        try:
            with self.rollback.resetting_switches():
                return run()
        except MemGuardError:
            raise
        except Exception as error:
            failure = examine(error, self._tracker, signature)
            if failure is None or not _is_recoverable(failure):
                raise
            return failure

    def _run_whole(self, job: Job) -> Result:
        batch, losses = job.batch, []
        try:
            job.batch = copy_batch(batch)  # The step may edit its batch.
        except Exception as error:
            if is_from_signal_handler(error) or examine(error, self._tracker):
                raise
            job.snapshot = None

        def backward(loss: Tensor | None) -> None:
            if losses:
                job.obstacle = "the step runs backward more than once."
            with self._sync.expecting_collectives():
                job.step.zero_grad()
                self._tracker.phase = "backward"
                losses.append(self._sync.before_whole_backward(loss))
            self._backward(job, losses[-1])

        try:
            return self._run_step(job, batch, backward)
        except Exception:
            self._sync.note_failure(losses[-1] if losses else None)
            raise
        finally:
            losses.clear()

    def _run_microbatch(self, job: Job, microbatch: Microbatch, weight: float) -> Result:
        batch = microbatch.build()
        signature = self._splitter.signature(batch) if microbatch.rows else None
        size_bytes = size_of(tensors_in(batch))

        def backward(loss: Tensor | None) -> None:
            if loss is not None and weight:  # With no tokens its mean is NaN, and weighs nothing.
                self._tracker.phase = "backward"
                self._backward(job, loss * weight)

        result = replace(self._run_step(job, batch, backward).detached(), rows=microbatch.rows)
        if signature is not None:
            with self._notices.best_effort("measuring"):
                self._tracker.close_microbatch(signature, size_bytes)
                self._sizer.learn_from_success(signature)
        return park(result, self._tracker.meter, self._tracker.budget.gpu.capacity_bytes) if job.is_split else result

    def _run_step(self, job: Job, batch: Any, backward: Callable[[Tensor | None], None]) -> Result:
        with self._sync.watching_collectives():
            return job.step.run(batch, backward) if job.step.has_backward else job.step.forward(batch)

    def _backward(self, job: Job, loss: Tensor | None) -> None:
        if loss is not None:
            scaled = job.step.before_backward(loss)
            with self._sync.expecting_collectives():
                job.step.backward(scaled)

    # The micro-batches of a batch that did not fit.

    def _run_microbatches(self, job: Job, handler: OOMHandler, *, is_spoiled: bool) -> None:
        if self._trains:
            self._find_reduction(job, handler)
        while not ((not is_spoiled or self._start_over(job, handler)) and self._run_in_turn(job, handler)):
            is_spoiled = True
        # Evaluation needs the weights only now, and a step that gives no number is spared the extra runs.
        if not self._trains and any(self._probe.values_of(job, result) for result in job.results):
            snapshot = self.rollback.take()
            self._find_reduction(job, handler)
            snapshot.restore()
            self._weigh_results(job)

    def _run_in_turn(self, job: Job, handler: OOMHandler) -> bool:
        """Returns False if the gradients are spoiled."""
        assert job.snapshot is not None
        job.snapshot.restore()
        job.results = []
        weights = self._weights(job)
        while (index := len(job.results)) < len(job.microbatches):
            microbatch, snapshot = job.microbatches[index], self.rollback.take()
            run = partial(self._run_microbatch, job, microbatch, weights[index])
            outcome = self._attempt(run, microbatch.signature)
            self._sync.check_no_collectives()
            if isinstance(outcome, Result) and (outcome.loss is not None or not self._trains or not microbatch.rows):
                job.results.append(outcome)
                handler.on_success()
                continue
            count = len(job.microbatches)
            if isinstance(outcome, Failure):
                self._fall_back(job, index, outcome, handler)
            else:
                job.declined.append(job.microbatches.pop(index))
            snapshot.restore()
            in_backward = isinstance(outcome, Failure) and outcome.phase == "backward"
            were_weights_wrong = index > 0 and len(job.microbatches) < count
            if job.step.has_backward and (in_backward or were_weights_wrong):
                return False
            weights = self._weights(job)
        self._weigh_results(job)
        return True

    def _start_over(self, job: Job, handler: OOMHandler) -> bool:
        """Clear the gradients, and run the accumulation's earlier batches again as they ran before."""
        if (self._accumulated or [job])[0].step.has_kept_gradients:
            raise MemGuardError(
                "memguard cannot finish this batch: it has to clear the gradients, and optimizer_zero_grad has kept "
                "those of earlier batches in them. Accumulate with Trainer(accumulate_grad_batches=...) instead."
            )
        if self._base_gradients is None:
            raise MemGuardError(
                "memguard cannot finish this batch: it has to clear the gradients, and could not copy those that "
                "earlier batches left. Under DDP, accumulate inside no_sync()."
            )
        self._sync.reset_gradients(self._base_gradients)
        for earlier in self._accumulated:
            if obstacle := self._obstacle(earlier):
                raise MemGuardError(f"memguard cannot run an earlier batch of this accumulation again: {obstacle}")
            assert earlier.snapshot is not None
            self._read(earlier)
            with earlier.snapshot.revisited():
                if not self._run_in_turn(earlier, handler):
                    return False
            earlier.results = []
        return True

    def _read(self, job: Job) -> None:
        if job.whole is None:
            with self._tracker.meter.unwatched():
                job.whole = self._splitter.whole(job.batch)
            job.microbatches = [job.whole]

    def _find_reduction(self, job: Job, handler: OOMHandler) -> None:
        if job.is_split and (finding := self._probe.run(job)):
            handler.on_reduction(finding)

    def _weights(self, job: Job) -> list[float]:
        assert job.whole is not None
        if not job.is_split:
            return [1.0]
        return self._reduction.weights(job.whole, job.microbatches, job.skipped + job.declined)

    def _weigh_results(self, job: Job) -> None:
        assert job.whole is not None
        if job.is_split:
            weights, others = self._weights(job), self._reduction.value_weights(job.whole, job.microbatches)
            job.results = [
                replace(result, weight=weights[i], value_weights={name: each[i] for name, each in others.items()})
                for i, result in enumerate(job.results)
            ]

    # The fallbacks, in their order.

    def _fall_back(self, job: Job, index: int, failure: Failure | None, handler: OOMHandler) -> bool:
        """After a failure this returns True or raises. A batch that was only predicted to fail may have to be tried."""
        if failure is not None:
            failed = job.microbatches[index] if job.is_rerun else None
            signature = failed.signature if failed else job.signature
            is_single = signature is not None and signature.batch_size == 1 and not (failed and failed.is_retry)
            release(
                failure, self._tracker, (self._module, self._graph_mark) if self._trains else None, thoroughly=is_single
            )
            if signature is not None:
                with self._notices.best_effort("measuring"):
                    self._sizer.learn_from_failure(failure, signature, is_whole=not job.is_split)
            handler.on_failure(failure, job.batch)
        if not (obstacle := self._obstacle(job)):
            self._read(job)
            if any(fallback(job, index, failure, handler) for fallback in self._fallbacks):
                return True
            obstacle = job.microbatches[index].unreadable
        if failure is None:
            job.whole, job.microbatches = None, []
        handler.on_obstacle(failure, obstacle)
        return False

    def _retry(self, job: Job, index: int, failure: Failure | None, handler: OOMHandler) -> bool:
        """Once, with the cache emptied: a library that failed to allocate on a GPU with room, or a single example."""
        microbatch = job.microbatches[index]
        if failure is None or microbatch.is_retry:
            return False
        if failure.kind is ErrorKind.PERHAPS_OOM or (failure.kind is ErrorKind.OOM and len(microbatch.rows) == 1):
            job.microbatches[index] = replace(microbatch, is_retry=True)
            return True
        return False

    def _split(self, job: Job, index: int, failure: Failure | None, handler: OOMHandler) -> bool:
        """Divide the micro-batch, and with it the later ones that cost as much and so would fail too."""
        first, *later = job.microbatches[index:]
        if len(first.rows) < 2 or (failure is not None and failure.kind is ErrorKind.PERHAPS_OOM):
            return False
        cost, _ = self._sizer.limit(first.shape, has_failed=True)
        try:
            with self._tracker.meter.unwatched():
                parts = self._divide(first, has_failed=failure is not None)
                for part in later:
                    is_doomed = len(part.rows) > 1 and cost(part.shape) >= 0.9 * cost(first.shape)
                    parts += self._divide(part, has_failed=True) if is_doomed else [part]
        except UnknownLayoutError as error:
            job.microbatches[index] = replace(first, unreadable=str(error))
            return False
        job.microbatches[index:] = parts
        return True

    def _skip(self, job: Job, index: int, failure: Failure | None, handler: OOMHandler) -> bool:
        if failure is None or failure.kind is ErrorKind.PERHAPS_OOM or len(job.microbatches[index].rows) != 1:
            return False
        job.skipped.append(job.microbatches.pop(index))
        handler.on_unfit(failure, job.skipped[-1], job.batch)
        return True

    def _divide(self, microbatch: Microbatch, *, has_failed: bool) -> list[Microbatch]:
        parts = self._splitter.divide(microbatch, *self._sizer.limit(microbatch.shape, has_failed=has_failed))
        if not self._trains and len({len(part.rows) for part in parts}) == 1 and len(parts[-1].rows) > 1:
            # Only micro-batches of different sizes show which of their outputs have a row for each example.
            parts[-1:] = self._splitter.divide(parts[-1], lambda size: size.batch_size, len(parts[-1].rows) - 1)
        return parts


def _is_recoverable(failure: Failure) -> bool:
    if failure.kind is ErrorKind.PERHAPS_OOM:  # The GPU may have been full for a moment.
        return is_allocation_failure(failure.exception)
    return failure.kind in (ErrorKind.OOM, ErrorKind.INDEX_LIMIT)
