"""Running one batch as micro-batches, of which the whole batch is the case of one."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from memguard.batches.signature import Signature
from memguard.batches.tensors import copy_batch, tensors_in
from memguard.diagnostics.notices import Notices, is_from_signal_handler
from memguard.diagnostics.oom import ErrorKind, is_allocation_failure
from memguard.errors import MemGuardError
from memguard.execution.adapter import Result
from memguard.execution.arming import OffloadPolicy
from memguard.execution.attributes import graph_mark
from memguard.execution.check import GradientCheck
from memguard.execution.collectives import UNSEEN
from memguard.execution.failures import Failure, examine, release
from memguard.execution.fallbacks import HOLDS_COLLECTIVE, Fallbacks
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
from memguard.execution.sync import NoSync

_IN_A_GRAPH = "the batch comes out of trained layers, which its micro-batches could not train. Run those in the step."
_NOT_COPIED = "memguard could not copy the batch or the model's buffers before the step."
_EDITS_GRADIENTS = "the step clears or changes gradients itself, which would lose those of its other micro-batches."


class _EditsGradientsError(Exception):
    pass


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
        offload: OffloadPolicy,
        notices: Notices,
        *,
        trains: bool,
        splits_first: bool,
    ) -> None:
        self.rollback = rollback = Rollback(module, tracker.budget.gpu.capacity_bytes, trains=trains)
        self._module, self._tracker, self._splitter, self._reduction = module, tracker, splitter, reduction
        self._sync, self._offload, self._notices, self._trains = sync, offload, notices, trains
        self._collectives = collectives = sync.collectives
        self._sizer = MicrobatchSizer(tracker)
        self._probe = Probe(module, splitter, collectives, rollback, reduction)
        check = GradientCheck(
            module, splitter, reduction, rollback, collectives, tracker.meter, sync.parameters, offload.room_for_trial
        )
        self._fallbacks = Fallbacks(
            module, tracker, splitter, self._sizer, reduction, check if trains else None, offload, collectives,
            splits_first=splits_first,
        )  # fmt: skip
        self._has_met_graph = self._edits_gradients = False
        self._graph_mark = 0
        #: The earlier batches whose gradients are being accumulated, and a copy of the gradients from before those.
        self._accumulated: list[Job] = []
        self._base_gradients: dict[Tensor, Tensor] | None = {}

    def run(self, job: Job, handler: OOMHandler) -> None:
        """Leaves in ``job.results`` what each micro-batch gave."""
        with self._sync.step(has_backward=job.step.has_backward):
            if self._prepare(job):
                self._fall_back(job, 0, None, handler)
            # While the batch is whole and has added nothing to the gradients, it runs just as it would unguarded.
            is_spoiled = False
            while not job.is_split and not is_spoiled:
                outcome = self._attempt_whole(job, handler)
                if isinstance(outcome, Result):
                    job.results = [outcome]
                    return
                self._fall_back(job, 0, outcome, handler)
                is_spoiled = outcome.phase == "backward"
            job.step.zero_grad()
            with self._sync.splitting(has_backward=job.step.has_backward), self.rollback.splitting():
                self._run_microbatches(job, handler, is_spoiled=is_spoiled)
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
        if self._edits_gradients or self._collectives.were_seen_in_backward:
            job.no_split = _EDITS_GRADIENTS if self._edits_gradients else HOLDS_COLLECTIVE
        with self._notices.best_effort("copying the model's buffers"):
            self._has_met_graph |= job.step.has_backward and any(tensor.grad_fn for tensor in tensors_in(job.batch))
            job.snapshot = self.rollback.take()
        with self._notices.best_effort("measuring"):
            signature = job.signature
            is_worth_asking = signature is not None and (signature.batch_size > 1 or self._offload.is_on)
            return signature is not None and is_worth_asking and self._sizer.expects_failure(signature)
        return False

    def _obstacle(self, job: Job | None) -> str | None:
        """Why the batch cannot be run again at all."""
        if self._collectives.were_unseen:
            return UNSEEN
        if self._has_met_graph:
            return _IN_A_GRAPH
        return job and (_NOT_COPIED if job.snapshot is None else job.obstacle)

    # One attempt.

    def _attempt_whole(self, job: Job, handler: OOMHandler) -> Result | Failure:
        if not job.is_rerun:
            # A second attempt cannot take back an edit of a parameter, or a collective of backward.
            is_final = self.rollback.edited_parameter is not None or self._collectives.were_seen_in_backward
            arming = self._offload.ahead(job.signature, can_retry=not (is_final or self._obstacle(job)))
        else:
            assert job.snapshot is not None
            job.snapshot.restore()
            job.step.zero_grad()
            arming = self._arming(job.microbatches[0])
        outcome = self._attempt(partial(self._run_whole, job), job.signature, arming, is_first=not job.is_rerun)
        if isinstance(outcome, Failure):
            self._tracker.note_copy()
            return outcome
        if job.is_rerun:
            handler.on_success()
        if job.signature is not None and not self._offload.has_moved:
            self._sizer.learn_from_success(job.signature)
        if obstacle := self._obstacle(None):
            handler.on_obstacle(None, obstacle)
        return outcome

    def _attempt(
        self,
        run: Callable[[], Result],
        signature: Signature | None,
        arming: AbstractContextManager[None],
        *,
        is_first: bool = False,
    ) -> Result | Failure:
        """A failure is returned, not handled here: inside ``except`` the failed graph is still alive."""
        with self._notices.best_effort("measuring"):
            self._tracker.open_attempt(signature, is_whole=is_first)
        self._graph_mark = graph_mark()
        # Comparing values waits for the device, but sees edits through .data too.
        by_value = not is_first or self._tracker.steps.bit_count() == 1
        try:
            with self.rollback.resetting_switches(), self.rollback.watching_parameters(by_value=by_value), arming:
                return run()
        except MemGuardError:
            raise
        except Exception as error:
            failure = examine(error, self._tracker, signature)
            if failure is None or not _is_recoverable(failure):
                raise
            return failure

    def _arming(self, microbatch: Microbatch) -> AbstractContextManager[None]:
        return self._offload.rescue() if microbatch.is_offloaded else nullcontext()

    def _run_whole(self, job: Job) -> Result:
        losses: list[Tensor | None] = []

        def backward(loss: Tensor | None) -> None:
            if losses:
                job.obstacle = "the step runs backward more than once."
            job.step.zero_grad()
            self._tracker.phase = "backward"
            with self._collectives.expecting():
                losses.append(self._sync.before_whole_backward(loss))
            self._backward(job, losses[-1], may_send=True)

        try:
            return self._run_step(job, job.whole.build() if job.whole else self._set_aside_copy(job), backward, True)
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

    def _run_microbatch(self, job: Job, microbatch: Microbatch, weight: float, *, is_earlier: bool) -> Result:
        batch = microbatch.build()
        signature = self._splitter.signature(batch) if microbatch.rows else None
        size_bytes = size_of(tensors_in(batch))
        gradients = self._gradient_marks() if len(job.microbatches) > 1 and self._trains else None

        def backward(loss: Tensor | None) -> None:
            if gradients is not None and gradients != self._gradient_marks():
                raise _EditsGradientsError
            if loss is not None and weight:  # With no tokens its mean is NaN, and weighs nothing.
                self._tracker.phase = "backward"
                self._backward(job, loss * weight, may_send=not self._sync.is_reducing)

        may_send = not is_earlier and (len(job.microbatches) == 1 or not self._trains)
        result = replace(self._run_step(job, batch, backward, may_send).detached(), rows=microbatch.rows)
        if signature is not None and not microbatch.is_offloaded:
            with self._notices.best_effort("measuring"):
                self._tracker.close_microbatch(signature, size_bytes)
                self._sizer.learn_from_success(signature)
        return park(result, self._tracker.meter, self._tracker.budget.gpu.capacity_bytes) if job.is_split else result

    def _run_step(self, job: Job, batch: Any, backward: Callable[[Tensor | None], None], may_send: bool) -> Result:
        with self._collectives.watching(job.sent, may_send=may_send):
            result = job.step.run(batch, backward) if job.step.has_backward else job.step.forward(batch)
        if self._collectives.was_refused:  # The step caught the error.
            raise RuntimeError(HOLDS_COLLECTIVE)
        return result

    def _backward(self, job: Job, loss: Tensor | None, *, may_send: bool) -> None:
        if loss is not None:
            scaled = job.step.before_backward(loss)
            with self._collectives.in_backward(may_send=may_send), self._sync.reducing():
                job.step.backward(scaled)

    def _gradient_marks(self) -> list[tuple[int, int] | None]:
        gradients = (parameter.grad for parameter in self._sync.parameters())
        return [None if gradient is None else (id(gradient), gradient._version) for gradient in gradients]

    # A batch that did not fit.

    def _fall_back(self, job: Job, index: int, failure: Failure | None, handler: OOMHandler) -> None:
        """After a failure, a fallback applies or this raises. A batch only predicted to fail may have to be tried."""
        if failure is not None:
            self._learn_from(failure, job, job.microbatches[index] if job.is_rerun else None, handler)
        if not (obstacle := self._obstacle(job)):
            self._read(job)
            self._keep_edited_parameters(job)
            if self._fallbacks.apply(job, index, failure, handler):
                return
            obstacle = job.microbatches[index].unreadable or job.no_split
        if failure is None:
            job.whole, job.microbatches = None, []
        handler.on_obstacle(failure, obstacle, is_host_full=self._offload.is_host_full)

    def _learn_from(self, failure: Failure, job: Job, failed: Microbatch | None, handler: OOMHandler) -> None:
        signature, was_offloaded = (failed.signature, failed.is_offloaded) if failed else (job.signature, False)
        is_single = signature is not None and signature.batch_size == 1 and not (failed and failed.is_retry)
        kept = (self._module, self._graph_mark) if self._trains else None
        release(failure, self._tracker, kept, thoroughly=is_single and not was_offloaded)
        if failed is not None and was_offloaded:
            job.failed_offloaded.add(failed.rows)
        if signature is not None:
            with self._notices.best_effort("measuring"):
                self._sizer.learn_from_failure(
                    failure, signature, is_whole=not job.is_split, was_offloaded=was_offloaded
                )
        if failure.phase == "backward" and job.sent and self._collectives.has_comm_hook:
            job.obstacle = "the step holds collectives, and those of its backward cannot be told from DDP's hook's."
        handler.on_failure(failure, job.batch)

    def _keep_edited_parameters(self, job: Job) -> None:
        """Those that the batch's snapshot lacks are taken as they are now, so that no further attempt adds an edit."""
        assert job.snapshot is not None
        if (name := self.rollback.edited_parameter) is not None and name not in job.snapshot.parameters:
            job.snapshot.parameters, job.edited_parameter = self.rollback.take(is_recovering=True).parameters, name

    def _read(self, job: Job) -> None:
        if job.whole is None:
            with self._tracker.meter.unwatched():
                job.whole = self._splitter.whole(job.batch)
            job.microbatches = [job.whole]

    def _run_microbatches(self, job: Job, handler: OOMHandler, *, is_spoiled: bool) -> None:
        if self._trains:
            self._find_reductions(job, handler)
        while not ((not is_spoiled or self._start_over(job, handler)) and self._run_in_turn(job, handler)):
            is_spoiled = job.step.has_backward
        # Evaluation needs the weights only now, and a step that gives no number is spared the extra runs.
        if not self._trains and any(self._probe.values_of(job, result) for result in job.results):
            self._find_reductions(job, handler)
            self._weigh_results(job)

    def _run_in_turn(self, job: Job, handler: OOMHandler, *, is_earlier: bool = False) -> bool:
        """Returns False if all has to start again."""
        assert job.snapshot is not None
        job.snapshot.restore()
        job.results, job.must_restart = [], False
        weights = self._weights(job)
        while (index := len(job.results)) < len(job.microbatches):
            self._keep_edited_parameters(job)
            job.snapshot.rewind()
            microbatch, snapshot = job.microbatches[index], self.rollback.take(is_recovering=True)
            run = partial(self._run_microbatch, job, microbatch, weights[index], is_earlier=is_earlier)
            try:
                outcome = self._attempt(run, microbatch.signature, self._arming(microbatch))
            except Exception as error:
                self._give_up_splitting(job, error, handler)
                snapshot.restore()
                return False
            self._collectives.check_all_were_seen()
            if isinstance(outcome, Result) and (outcome.loss is not None or not self._trains or not job.is_split):
                job.results.append(outcome)
                handler.on_success()
                continue
            count = len(job.microbatches)
            snapshot.restore()
            if isinstance(outcome, Failure):
                self._fall_back(job, index, outcome, handler)
            else:
                job.declined.append(job.microbatches.pop(index))
            in_backward = isinstance(outcome, Failure) and outcome.phase == "backward"
            were_weights_wrong = index > 0 and len(job.microbatches) < count
            if job.must_restart or (job.step.has_backward and (in_backward or were_weights_wrong)):
                return False
            weights = self._weights(job)
        self._weigh_results(job)
        return True

    def _give_up_splitting(self, job: Job, error: Exception, handler: OOMHandler) -> None:
        """Call while ``error`` is being handled. The batch is then run whole and offloaded, or this raises."""
        is_ours = isinstance(error, _EditsGradientsError) or self._collectives.was_refused
        if isinstance(error, MemGuardError) or is_from_signal_handler(error) or not self._trains:
            raise error
        if len(job.microbatches) == 1 and is_ours:
            raise MemGuardError(
                "memguard cannot finish this batch: its backward holds collectives, whose order among DDP's own a "
                'second attempt cannot keep. Pass offload="always", or lower memory_fraction.'
            ) from error
        if len(job.microbatches) == 1 or (not is_ours and examine(error, self._tracker) is not None):
            raise error
        self._edits_gradients |= isinstance(error, _EditsGradientsError)
        raised = f"the step raised {error!r} on a micro-batch."
        job.no_split = _EDITS_GRADIENTS if self._edits_gradients else HOLDS_COLLECTIVE if is_ours else raised
        self._fallbacks.unsplit(job)
        if not self._fallbacks.apply(job, 0, None, handler):
            handler.stop_unsplit(job.no_split, None if is_ours else error, has_offloaded=bool(job.failed_offloaded))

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
                if not self._run_in_turn(earlier, handler, is_earlier=True):
                    return False
            earlier.results = []
        return True

    def _find_reductions(self, job: Job, handler: OOMHandler) -> None:
        """Of the step's other values, and of its loss where the gradient check has not told."""
        if len(job.microbatches) > 1 and (finding := self._probe.run(job)):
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


def _is_recoverable(failure: Failure) -> bool:
    if failure.kind is ErrorKind.PERHAPS_OOM:  # The GPU may have been full for a moment.
        return is_allocation_failure(failure.exception)
    return failure.kind in (ErrorKind.OOM, ErrorKind.INDEX_LIMIT)
