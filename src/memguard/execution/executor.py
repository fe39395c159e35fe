"""Running one batch as micro-batches, of which the whole batch is the case of one."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from memguard.batches.tensors import tensors_in
from memguard.diagnostics.notices import Notices, is_from_signal_handler
from memguard.errors import MemGuardError
from memguard.execution.accumulation import Accumulation
from memguard.execution.arming import OffloadPolicy
from memguard.execution.attempts import Attempts, Context, EditsGradientsError, UncheckedLossError
from memguard.execution.failures import Failure, Stash, collect_leftovers, drop_traceback, examine, release
from memguard.execution.fallbacks import HOLDS_COLLECTIVE, Fallbacks
from memguard.execution.handler import OOMHandler
from memguard.memory.peaks import PeakTracker
from memguard.options import Options
from memguard.ranks import RankGroup
from memguard.splitting.adapter import Result
from memguard.splitting.check import GradientCheck
from memguard.splitting.collectives import UNSEEN
from memguard.splitting.job import Job
from memguard.splitting.keeper import BatchKeeper
from memguard.splitting.metric_sync import MetricSync
from memguard.splitting.microbatches import Microbatch, Splitter
from memguard.splitting.probe import Probe
from memguard.splitting.reduction import Reduction
from memguard.splitting.rollback import Rollback
from memguard.splitting.sizer import MicrobatchSizer
from memguard.splitting.sync import NoSync
from memguard.splitting.trials import Trials

_IN_A_GRAPH = "the batch comes out of trained layers, which its micro-batches could not train. Run those in the step."
_NOT_COPIED = "memguard could not copy the batch or the model's buffers before the step."
_EDITS_GRADIENTS = "the step clears or changes gradients itself, which would lose those of its other micro-batches."


class StepExecutor:
    """A failure in backward leaves gradients half added up, with no way to tell how far. So they are cleared, and all
    that went into them is run again: the batch's earlier micro-batches, and the earlier batches of an accumulation.

    ``obstacle`` is why no step can be run again, and ``group`` joins the ranks. Both are for ``keep_batches`` alone.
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
        options: Options,
        *,
        trains: bool,
        obstacle: str | None = None,
        group: RankGroup | None = None,
    ) -> None:
        self.rollback = rollback = Rollback(module, tracker.budget.gpu.capacity_bytes, trains=trains)
        self.accumulation = Accumulation(sync, can_rerun=obstacle is None)
        self._module, self._tracker, self._splitter, self._reduction = module, tracker, splitter, reduction
        self._sync, self._offload, self._notices, self._trains = sync, offload, notices, trains
        self._collectives, self._standing_obstacle = sync.collectives, obstacle and f"{obstacle}."
        self.sizer = sizer = MicrobatchSizer(tracker)
        self._attempts = Attempts(tracker, splitter, rollback, sync, notices)
        self._probe = Probe(module, splitter, sync.collectives, rollback, reduction)
        trials = Trials(
            module, rollback, sync, tracker.meter, offload.room_for_trial, quiets_batch_norm=options.keep_batches
        )
        self._check = check = GradientCheck(
            module, splitter, reduction, rollback, sync.collectives, tracker.meter, trials,
            keeps_batches=options.keep_batches,
        )  # fmt: skip
        self._fallbacks = Fallbacks(
            module, tracker, splitter, sizer, reduction, check if trains else None, offload, sync.collectives,
            splits_first=options.on_oom == "split",
        )  # fmt: skip
        self._metrics = MetricSync((), sync.collectives)
        self._keeper = None
        if trains and options.keep_batches:
            self._keeper = BatchKeeper(
                module, tracker, splitter, sizer, check, group, notices, options, sees_collectives=obstacle is None
            )
        self._has_met_graph = self._edits_gradients = False

    def run(self, job: Job, handler: OOMHandler) -> None:
        """Leaves in ``job.results`` what each micro-batch gave."""
        syncs_metrics = not self._trains and self._notices.world_size > 1
        self._metrics = MetricSync(self.rollback.metrics if syncs_metrics else (), self._collectives)
        with self._sync.step(has_backward=job.step.has_backward), job.running(), self._metrics.watching(self._module):
            is_too_large, is_spoiled = self._prepare(job), False
            fillers = self._plan(job)
            if job.is_planned:
                if self._run_planned(job, handler, fillers):
                    return
                is_spoiled = True
            elif is_too_large:
                self._fall_back(job, 0, None, handler)
            # While the batch is whole and has added nothing to the gradients, it runs just as it would unguarded.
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
            if signature is not None and (signature.batch_size > 1 or self._offload.is_on):
                # After a failure in DDP's backward, a second attempt has less room than a first would have had.
                can_afford_failure = self._notices.world_size == 1 and self._can_retry(job)
                return self.sizer.expects_failure(signature, can_afford_failure=can_afford_failure)
        return False

    def _obstacle(self, job: Job | None) -> str | None:
        """Why the batch cannot be run again at all."""
        if self._standing_obstacle or self._collectives.were_unseen:
            return self._standing_obstacle or UNSEEN
        if self._has_met_graph:
            return _IN_A_GRAPH
        if job is None:
            return None
        return _NOT_COPIED if job.snapshot is None else job.obstacle

    def _can_retry(self, job: Job) -> bool:
        """A second attempt cannot take back an edit of a parameter, or a collective of backward."""
        is_final = self.rollback.edited_parameter is not None or self._collectives.were_seen_in_backward
        return not (is_final or self._obstacle(job))

    def _context(self, job: Job, microbatch: Microbatch | None) -> Context:
        """For an attempt at ``microbatch``, or the first at the whole batch."""
        if microbatch is not None and microbatch.is_offloaded:
            return self._offload.rescue()
        if microbatch is not None and not job.is_on_plan:
            return nullcontext()
        signature = microbatch.signature if microbatch else job.signature
        arming = self._offload.ahead(signature, can_retry=self._can_retry(job), is_planned=self._keeper is not None)
        return self._keeper.measuring(signature, arming) if self._keeper else arming

    def _attempt_whole(self, job: Job, handler: OOMHandler) -> Result | Failure:
        if job.is_rerun:
            assert job.snapshot is not None
            job.snapshot.restore()
            job.step.zero_grad()
        self._metrics.begin_whole()
        outcome = self._attempts.whole(job, self._context(job, job.microbatches[0] if job.is_rerun else None))
        if isinstance(outcome, Failure):
            self._tracker.note_copy()
            return outcome
        if job.is_rerun:
            handler.on_success()
        if job.signature is not None and not self._offload.has_moved:
            self.sizer.learn_from_success(job.signature)
        if self._standing_obstacle is None and (obstacle := self._obstacle(None)):
            handler.on_obstacle(None, obstacle)
        return outcome

    # A batch whose micro-batches are chosen ahead.

    def _plan(self, job: Job) -> int:
        """Returns how many fillers keep this rank in step with the others."""
        if self._keeper is None:
            return 0
        self._sync.refuse_join()
        self._read(job)
        no_split, job.no_split = job.no_split, _IN_A_GRAPH if self._has_met_graph else None
        fillers = self._keeper.plan(job, may_offload=self._offload.is_on)
        if not job.is_planned:
            job.whole, job.microbatches = None, []
        job.no_split = HOLDS_COLLECTIVE if self._check.is_in_lockstep else no_split
        return fillers

    def _run_planned(self, job: Job, handler: OOMHandler, fillers: int) -> bool:
        """Returns False if one failed, and all has to start again."""
        job.step.zero_grad()
        self._find_reductions(job, handler)
        job.is_on_plan = True
        with self.rollback.splitting():
            for _ in range(fillers):
                self._attempts.filler(job, min(job.microbatches, key=lambda microbatch: len(microbatch.rows)))
            has_run = self._run_in_turn(job, handler)
        job.is_on_plan = False
        if has_run and job.step.has_backward:
            self._sync.finish()
        return has_run

    # A batch that did not fit.

    def _fall_back(self, job: Job, index: int, failure: Failure | None, handler: OOMHandler) -> None:
        """After a failure, a fallback applies or this raises. A batch only predicted to fail may have to be tried."""
        if failure is not None:
            self._learn_from(failure, job, job.microbatches[index] if job.is_rerun else None, handler)
        if job.is_planned and self._collectives.were_seen:
            job.no_split = HOLDS_COLLECTIVE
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
        release(failure, self._tracker, self._stash, thoroughly=is_single and not was_offloaded)
        if failed is not None and was_offloaded:
            job.failed_offloaded.add(failed.rows)
        if signature is not None:
            with self._notices.best_effort("measuring"):
                self.sizer.learn_from_failure(
                    failure, signature, is_whole=not job.is_split, was_offloaded=was_offloaded
                )
        if failure.phase == "backward" and (job.sent or (failed and failed.sent)) and self._collectives.has_comm_hook:
            job.obstacle = "the step holds collectives, and those of its backward cannot be told from DDP's hook's."
        handler.on_failure(failure, job.batch)

    @property
    def _stash(self) -> Stash | None:
        return (self._module, self._attempts.graph_mark) if self._trains else None

    def _keep_edited_parameters(self, job: Job) -> None:
        """Those that the batch's snapshot lacks are taken as they are now, so that no further attempt adds an edit."""
        assert job.snapshot is not None
        if (name := self.rollback.edited_parameter) is not None and name not in job.snapshot.parameters:
            job.snapshot.parameters, job.edited_parameter = self.rollback.take(is_recovering=True).parameters, name

    def _read(self, job: Job) -> None:
        if job.whole is None:
            with self._tracker.meter.unwatched():
                job.whole = self._splitter.whole(job.batch, job.transfers)
            job.microbatches = [job.whole]

    def _run_microbatches(self, job: Job, handler: OOMHandler, *, is_spoiled: bool) -> None:
        if self._trains:
            self._find_reductions(job, handler)
        start_over = partial(self.accumulation.start_over, job, partial(self._rerun, handler=handler))
        while not ((not is_spoiled or start_over()) and self._run_in_turn(job, handler)):
            is_spoiled = job.step.has_backward
        self._metrics.check_all_were_sent()
        # Evaluation needs the weights only now, and a step that gives no number is spared the extra runs.
        if not self._trains and any(self._probe.values_of(job, result) for result in job.results):
            self._find_reductions(job, handler)
            self._weigh_results(job)

    def _run_in_turn(self, job: Job, handler: OOMHandler, *, is_earlier: bool = False) -> bool:
        """Returns False if all has to start again."""
        assert job.snapshot is not None
        if not job.is_on_plan:
            job.snapshot.restore()
        job.results, job.must_restart = [], False
        is_checked = job.verdict is not None and len(job.microbatches) > 1 and not is_earlier
        job.is_known_loss = self._check.knows if is_checked else None
        weights, parameters = self._weights(job), self._sync.parameters() if job.step.has_backward else []
        while (index := len(job.results)) < len(job.microbatches):
            self._keep_edited_parameters(job)
            job.snapshot.rewind()
            microbatch, snapshot = job.microbatches[index], self.rollback.take(is_recovering=True)
            self._metrics.begin_microbatch(job, index)
            may_send = not is_earlier and (len(job.microbatches) == 1 or not self._trains)
            try:
                context = self._context(job, microbatch)
                outcome = self._attempts.microbatch(job, weights[index], context, parameters, may_send=may_send)
            except Exception as error:
                outcome, is_unchecked = None, isinstance(error, UncheckedLossError)
                if not is_unchecked:
                    self._give_up_splitting(job, error, handler)
                drop_traceback(error)
            if outcome is None:
                collect_leftovers(self._tracker, self._stash)
                snapshot.restore()
                if is_unchecked:
                    self._check_again(job, handler)
                return False
            if not job.is_on_plan:
                self._collectives.check_all_were_seen()
            if isinstance(outcome, Result) and (outcome.loss is not None or not self._trains or not job.is_split):
                job.results.append(outcome)
                handler.on_success()
                if microbatch.signature is not None and not microbatch.is_offloaded:
                    self.sizer.learn_from_success(microbatch.signature)
                continue
            count = len(job.microbatches)
            snapshot.restore()
            if isinstance(outcome, Failure):
                self._fall_back(job, index, outcome, handler)
            else:
                job.declined.append(job.microbatches.pop(index))
            in_backward = isinstance(outcome, Failure) and outcome.phase == "backward"
            were_weights_wrong = index > 0 and len(job.microbatches) < count
            if job.must_restart or job.is_on_plan or (job.step.has_backward and (in_backward or were_weights_wrong)):
                return False
            weights = self._weights(job)
        self._weigh_results(job)
        return True

    def _check_again(self, job: Job, handler: OOMHandler) -> None:
        if self._keeper is not None and job.is_planned:
            self._keeper.check_again(job)
        else:
            job.verdict = None
            self._fallbacks.unsplit(job)
            self._fallbacks.apply(job, 0, None, handler)

    def _give_up_splitting(self, job: Job, error: Exception, handler: OOMHandler) -> None:
        """Call while ``error`` is being handled. The batch is then run whole and offloaded, or this raises."""
        is_ours = isinstance(error, EditsGradientsError) or self._collectives.was_refused
        if isinstance(error, MemGuardError) or is_from_signal_handler(error) or not self._trains:
            raise error
        if job.is_planned and is_ours:
            reason = HOLDS_COLLECTIVE if self._collectives.was_refused else _EDITS_GRADIENTS
            raise MemGuardError(f"keep_batches cannot finish this batch: {reason}") from error
        if len(job.microbatches) == 1 and is_ours:
            raise MemGuardError(
                "memguard cannot finish this batch: its backward holds collectives, whose order among DDP's own a "
                'second attempt cannot keep. Pass offload="always", or lower memory_fraction.'
            ) from error
        if job.is_planned or len(job.microbatches) == 1 or (not is_ours and examine(error, self._tracker) is not None):
            raise error
        self._edits_gradients |= isinstance(error, EditsGradientsError)
        raised = f"the step raised {error!r} on a micro-batch."
        job.no_split = _EDITS_GRADIENTS if self._edits_gradients else HOLDS_COLLECTIVE if is_ours else raised
        self._fallbacks.unsplit(job)
        if not self._fallbacks.apply(job, 0, None, handler):
            handler.stop_unsplit(job.no_split, None if is_ours else error, has_offloaded=bool(job.failed_offloaded))

    def _rerun(self, earlier: Job, handler: OOMHandler) -> bool:
        """An earlier batch of the accumulation, as it ran before."""
        if obstacle := self._obstacle(earlier):
            raise MemGuardError(f"memguard cannot run an earlier batch of this accumulation again: {obstacle}")
        assert earlier.snapshot is not None
        self._read(earlier)
        with earlier.snapshot.revisited(), earlier.running():
            return self._run_in_turn(earlier, handler, is_earlier=True)

    def _find_reductions(self, job: Job, handler: OOMHandler) -> None:
        """Of the step's other values, and of its loss where the gradient check has not told."""
        is_allowed = len(job.microbatches) > 1 and self._standing_obstacle is None
        if is_allowed and (finding := self._probe.run(job)) and not job.is_planned:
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
