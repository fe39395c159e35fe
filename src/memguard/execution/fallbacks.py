"""What is done with a batch or a micro-batch that does not fit: the first of an ordered list that applies."""

from collections.abc import Callable
from dataclasses import replace

from torch import nn

from memguard.diagnostics.oom import ErrorKind
from memguard.errors import UnknownLayoutError
from memguard.execution.arming import OffloadPolicy
from memguard.execution.failures import Failure
from memguard.execution.handler import OOMHandler
from memguard.memory.peaks import PeakTracker
from memguard.splitting.check import GradientCheck
from memguard.splitting.collectives import Collectives
from memguard.splitting.job import Job
from memguard.splitting.microbatches import Microbatch, Splitter
from memguard.splitting.reduction import Reduction
from memguard.splitting.sizer import MicrobatchSizer
from memguard.splitting.trials import batch_norm_in

#: Changes how a job's micro-batch is run, and returns whether it applied. With no failure, one is predicted.
Fallback = Callable[[Job, int, Failure | None, OOMHandler], bool]

HOLDS_COLLECTIVE = "the step holds a collective, and the other ranks would not follow its micro-batches."


class Fallbacks:
    """``check`` is None in evaluation, which has no gradient to change."""

    def __init__(
        self,
        module: nn.Module,
        tracker: PeakTracker,
        splitter: Splitter,
        sizer: MicrobatchSizer,
        reduction: Reduction,
        check: GradientCheck | None,
        offload: OffloadPolicy,
        collectives: Collectives,
        *,
        splits_first: bool,
    ) -> None:
        self._module, self._tracker, self._splitter, self._sizer = module, tracker, splitter, sizer
        self._reduction, self._check, self._offload, self._collectives = reduction, check, offload, collectives
        self._splits_first = splits_first
        self._in_order: list[Fallback] = [self._retry, self._split_if_exact, self._offload_it, self._split, self._skip]

    def apply(self, job: Job, index: int, failure: Failure | None, handler: OOMHandler) -> bool:
        if failure is not None and failure.kind is ErrorKind.PERHAPS_OOM:
            return self._retry(job, index, failure, handler)
        return any(fallback(job, index, failure, handler) for fallback in self._in_order)

    def _retry(self, job: Job, index: int, failure: Failure | None, handler: OOMHandler) -> bool:
        """Once, with the cache emptied: after a library's failure on a GPU with room, or where little else is left."""
        microbatch = job.microbatches[index]
        if failure is None or microbatch.is_retry or failure.kind is ErrorKind.INDEX_LIMIT:
            return False
        is_stuck = len(microbatch.rows) < 2 or job.no_split is not None or (bool(job.sent) and not job.is_split)
        if failure.kind is ErrorKind.PERHAPS_OOM or (is_stuck and not self._offload.is_on):
            job.microbatches[index] = replace(microbatch, is_retry=True)
            return True
        return False

    def _split_if_exact(self, job: Job, index: int, failure: Failure | None, handler: OOMHandler) -> bool:
        """A batch that is already in several micro-batches has nothing more to lose."""
        if (parts := self._divide(job, index, failure)) is None:
            return False
        if self._check is not None and job.verdict is None:
            job.verdict = self._check.verdict(job, parts, self._tracker.steps)
            job.no_split = HOLDS_COLLECTIVE if job.verdict.has_collectives else None
            handler.on_verdict(job.verdict, self._reduction, may_offload=self._offload.is_on and not self._splits_first)
        is_exact = job.verdict is None or job.verdict.has_passed
        if job.no_split or not (is_exact or self._splits_first or len(job.microbatches) > 1):
            return False
        job.microbatches[index:] = parts
        return True

    def _offload_it(self, job: Job, index: int, failure: Failure | None, handler: OOMHandler) -> bool:
        microbatch = job.microbatches[index]
        if not self._offload.is_on or microbatch.is_offloaded or microbatch.rows in job.failed_offloaded:
            return False
        signature = microbatch.signature
        is_too_large = failure is not None and failure.kind is ErrorKind.INDEX_LIMIT
        is_hopeless = signature is not None and signature.batch_size > 1 and self._sizer.has_failed_offloaded(signature)
        if is_too_large or (is_hopeless and job.no_split is None and not job.sent):
            return False
        if failure is not None or self._tracker.may_hold_garbage():
            self._tracker.collect_garbage()  # This may be the batch's last try.
        job.microbatches[index] = replace(microbatch, is_offloaded=True)
        return True

    def _split(self, job: Job, index: int, failure: Failure | None, handler: OOMHandler) -> bool:
        """Although the result is not exact."""
        if (parts := self._divide(job, index, failure, is_last_resort=True)) is None:
            return False
        if self._check is not None and job.verdict is None:
            job.verdict = self._check.verdict(job, parts, self._tracker.steps)
        job.microbatches[index:] = parts
        return True

    def _skip(self, job: Job, index: int, failure: Failure | None, handler: OOMHandler) -> bool:
        """One example: the only one, or one that dwarfs those from which it may not be parted."""
        microbatch = job.microbatches[index]
        is_awaited = self._collectives.were_seen and (job.is_planned or not job.is_split)
        if failure is None or not microbatch.rows or job.sent or is_awaited:
            return False
        with self._tracker.meter.unwatched():
            unfit = microbatch if len(microbatch.rows) == 1 else None
            if unfit is None and job.no_split is None:
                unfit = self._splitter.outlier(microbatch, self._sizer.limit(microbatch.shape, has_failed=True)[0])
            if unfit is None:
                return False
            job.skipped.append(unfit)
            is_inexact = job.verdict is not None and not job.verdict.has_passed and not self._splits_first
            if unfit is microbatch and not (is_inexact and self._splitter.can_select):
                del job.microbatches[index]
            else:  # Without it, the rest may fit whole.
                self.unsplit(job)
        handler.on_unfit(failure, unfit, job.batch)
        return True

    def unsplit(self, job: Job) -> None:
        assert job.whole is not None
        job.microbatches, job.declined = self._splitter.without(job.whole, job.skipped), []
        job.must_restart = True

    def _divide(
        self, job: Job, index: int, failure: Failure | None, *, is_last_resort: bool = False
    ) -> list[Microbatch] | None:
        """The micro-batch in parts, then the later ones, divided too if they cost as much. None if it cannot be."""
        first, *later = job.microbatches[index:]
        if job.sent and self._check is not None:
            job.no_split = HOLDS_COLLECTIVE
        # In evaluation, the first micro-batch sends what the whole has not, and the others get the same answers.
        is_waiting = bool(job.sent) and not job.is_split and not is_last_resort
        if len(first.rows) < 2 or job.no_split or is_waiting:
            return None
        cost, _ = self._sizer.limit(first.shape, has_failed=True)
        try:
            with self._tracker.meter.unwatched():
                parts = self._parts(job, first, has_failed=failure is not None, is_last_resort=is_last_resort)
                if len(parts) < 2:
                    return None
                for part in later:
                    is_doomed = len(part.rows) > 1 and cost(part.shape) >= 0.9 * cost(first.shape)
                    parts += self._parts(job, part, has_failed=True, is_last_resort=False) if is_doomed else [part]
        except UnknownLayoutError as error:
            job.no_split = str(error)
            return None
        return parts

    def _parts(self, job: Job, microbatch: Microbatch, *, has_failed: bool, is_last_resort: bool) -> list[Microbatch]:
        cost, limit = self._sizer.limit(microbatch.shape, has_failed=has_failed)
        if self._check is None:
            parts = self._splitter.divide(microbatch, cost, limit, needs_tokens=not is_last_resort)
            if len({len(part.rows) for part in parts}) == 1 and len(parts[-1].rows) > 1 and len(parts) > 1:
                # Only micro-batches of different sizes show which of their outputs have a row for each example.
                parts[-1:] = self._splitter.divide(parts[-1], lambda size: size.batch_size, len(parts[-1].rows) - 1)
            return parts
        # A mean over tokens gives a micro-batch without any no weight, and BatchNorm has no statistics for one row.
        needs_tokens = not is_last_resort or self._reduction.may_count_tokens
        needs_pairs = batch_norm_in(self._module) is not None and not (is_last_resort and self._splits_first)
        return self._splitter.divide(microbatch, cost, limit, needs_tokens=needs_tokens, needs_pairs=needs_pairs)
