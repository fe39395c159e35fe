"""One try at a batch or a micro-batch: its forward and backward, and telling whether memory made it fail."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from memguard.batches.signature import Signature
from memguard.batches.tensors import copy_batch, tensors_in
from memguard.diagnostics.notices import Notices, is_from_signal_handler
from memguard.diagnostics.oom import ErrorKind, is_allocation_failure
from memguard.errors import MemGuardError
from memguard.execution.failures import Failure, examine
from memguard.memory.footprint import size_of
from memguard.memory.peaks import PeakTracker
from memguard.splitting.adapter import Result
from memguard.splitting.attributes import graph_mark
from memguard.splitting.collectives import CollectiveRefusedError, Sent
from memguard.splitting.job import Job
from memguard.splitting.microbatches import Microbatch, Splitter
from memguard.splitting.outputs import park
from memguard.splitting.rollback import Rollback
from memguard.splitting.sync import NoSync

#: What a try runs inside, such as offloading.
Context = AbstractContextManager[object]


class EditsGradientsError(Exception):
    """The step of a micro-batch changed the gradients, other than by its backward."""


class UncheckedLossError(Exception):
    """The first micro-batch's loss is not the one that the gradient check has seen."""


class Attempts:
    """A failure is returned, and not handled here: inside ``except`` the failed graph is still alive."""

    def __init__(
        self, tracker: PeakTracker, splitter: Splitter, rollback: Rollback, sync: NoSync, notices: Notices
    ) -> None:
        #: From before the latest try.
        self.graph_mark = 0
        self._tracker, self._splitter, self._rollback, self._notices = tracker, splitter, rollback, notices
        self._sync, self._collectives = sync, sync.collectives

    def whole(self, job: Job, context: Context) -> Result | Failure:
        """Just as the batch would run unguarded."""
        # Comparing values waits for the device, but sees edits through .data too.
        by_value = job.is_rerun or self._tracker.steps.bit_count() == 1
        return self._try(partial(self._run_whole, job), job.signature, context, not job.is_rerun, by_value)

    def microbatch(
        self, job: Job, weight: float, context: Context, parameters: list[Tensor], *, may_send: bool
    ) -> Result | Failure:
        """The job's next one, whose forward must leave the gradients of ``parameters`` alone."""
        index = len(job.results)
        run = partial(self._run_microbatch, job, index, weight, parameters, may_send=may_send)
        return self._try(run, job.microbatches[index].signature, context, False, not job.is_on_plan)

    def filler(self, job: Job, microbatch: Microbatch) -> None:
        """Forward and backward with no weight, for the sake of the collectives that they hold."""
        snapshot = self._rollback.take(is_recovering=True)

        def backward(loss: Tensor | None) -> None:
            self._backward(job, None if loss is None else 0 * loss, may_send=True)

        self._run_step(job, microbatch.build(), backward, [], may_send=True)
        snapshot.restore()

    def _try(
        self, run: Callable[[], Result], signature: Signature | None, context: Context, is_first: bool, by_value: bool
    ) -> Result | Failure:
        with self._notices.best_effort("measuring"):
            self._tracker.open_attempt(signature, is_whole=is_first)
        self.graph_mark, rollback = graph_mark(), self._rollback
        try:
            with rollback.resetting_switches(), rollback.watching_parameters(by_value=by_value), context:
                return run()
        except MemGuardError:
            raise
        except Exception as error:
            failure = examine(error, self._tracker, signature)
            if failure is None or not _is_recoverable(failure):
                raise
            return failure

    def _run_whole(self, job: Job) -> Result:
        losses: list[Tensor | None] = []

        def backward(loss: Tensor | None) -> None:
            if losses:
                job.obstacle = "the step runs backward more than once."
            job.step.zero_grad()
            self._reducing_backward(job, loss, losses)

        try:
            batch = job.whole.build() if job.whole else self._set_aside_copy(job)
            return self._run_step(job, batch, backward, job.sent, may_send=True)
        except Exception:
            self._sync.note_failure(losses[-1] if losses else None)
            raise
        finally:
            losses.clear()

    def _set_aside_copy(self, job: Job) -> Any:
        """Returns the batch as it came. The job keeps a copy, since the step may edit its batch."""
        batch = job.batch
        try:
            job.batch = copy_batch(batch)
        except Exception as error:
            if is_from_signal_handler(error) or examine(error, self._tracker):
                raise
            job.snapshot = None
        return batch

    def _run_microbatch(
        self, job: Job, index: int, weight: float, parameters: list[Tensor], *, may_send: bool
    ) -> Result:
        microbatch, tracker = job.microbatches[index], self._tracker
        batch = microbatch.build()
        signature = self._splitter.signature(batch) if microbatch.rows else None
        size_bytes = size_of(tensors_in(batch))
        parameters = parameters if len(job.microbatches) > 1 else []
        marks = _gradient_marks(parameters)
        marks_after: list[tuple[int, int] | None] = []
        losses: list[Tensor | None] = []

        def backward(loss: Tensor | None) -> None:
            if marks != _gradient_marks(parameters):
                raise EditsGradientsError
            if index == 0 and loss is not None and job.is_known_loss and not job.is_known_loss(loss):
                raise UncheckedLossError
            if loss is None or not weight:  # With no tokens its mean is NaN, and weighs nothing.
                return
            if job.is_on_plan and index + 1 == len(job.microbatches):
                self._reducing_backward(job, loss * weight, losses)
            else:
                self._backward(job, loss * weight, may_send=job.is_on_plan or not self._sync.is_reducing)
            marks_after.extend(_gradient_marks(parameters) if job.step.goes_on_after_backward else ())

        try:
            sent = job.sent if microbatch.sent is None else microbatch.sent
            result = self._run_step(job, batch, backward, sent, may_send=may_send or microbatch.sent is not None)
            if marks_after and marks_after != _gradient_marks(parameters):
                raise EditsGradientsError
        except Exception:
            if losses:
                self._sync.note_failure(losses[-1])
            raise
        finally:
            losses.clear()
        result = replace(result.detached(), rows=microbatch.rows)
        if signature is not None and not microbatch.is_offloaded:
            with self._notices.best_effort("measuring"):
                tracker.close_microbatch(signature, size_bytes, is_planned=job.is_on_plan)
        return park(result, tracker.meter, tracker.budget.gpu.capacity_bytes) if job.is_split else result

    def _run_step(
        self, job: Job, batch: Any, backward: Callable[[Tensor | None], None], sent: list[Sent], *, may_send: bool
    ) -> Result:
        with self._collectives.watching(sent, may_send=may_send):
            result = job.step.run(batch, backward) if job.step.has_backward else job.step.forward(batch)
        if self._collectives.was_refused:  # The step caught the error.
            raise CollectiveRefusedError
        return result

    def _reducing_backward(self, job: Job, loss: Tensor | None, losses: list[Tensor | None]) -> None:
        """The batch's last backward, during which DDP sends each gradient as it is ready."""
        self._tracker.open_backward()
        with self._collectives.expecting():
            losses.append(self._sync.before_last_backward(loss))
        self._backward(job, losses[-1], may_send=True)

    def _backward(self, job: Job, loss: Tensor | None, *, may_send: bool) -> None:
        if loss is not None:
            self._tracker.open_backward()
            scaled = job.step.before_backward(loss)
            with self._collectives.in_backward(may_send=may_send), self._sync.reducing():
                job.step.backward(scaled)


def _gradient_marks(parameters: list[Tensor]) -> list[tuple[int, int] | None]:
    gradients = (parameter.grad for parameter in parameters)
    return [None if gradient is None else (id(gradient), gradient._version) for gradient in gradients]


def _is_recoverable(failure: Failure) -> bool:
    if failure.kind is ErrorKind.PERHAPS_OOM:  # The GPU may have been full for a moment.
        return is_allocation_failure(failure.exception)
    return failure.kind in (ErrorKind.OOM, ErrorKind.INDEX_LIMIT)
