"""``keep_batches``: choosing each batch's micro-batches ahead, checking that they are exact, and agreeing on them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import NoReturn

import numpy as np
import torch
from torch import nn

from memguard.batches.signature import Signature
from memguard.diagnostics.notices import Notices
from memguard.errors import MemGuardError
from memguard.memory.model import Fit
from memguard.memory.peaks import PeakTracker
from memguard.options import Options
from memguard.ranks import RankGroup
from memguard.splitting.check import GradientCheck, Verdict
from memguard.splitting.cuts import Cutter
from memguard.splitting.job import Job
from memguard.splitting.microbatches import Microbatch, Splitter
from memguard.splitting.reach import Reach
from memguard.splitting.sizer import MicrobatchSizer
from memguard.splitting.timing import TimeFit, TimeModel
from memguard.splitting.trials import batch_norm_in

_MOST_FAILED_CHECKS = 3  # In a row, after one that passed. A single one may be its sample's fault.
_MOST_DEFERRED_CHECKS = 20  # A GradScaler may overflow nearly so often at first.
_REMEDY = (
    "Mask the padding if the model sees it. If the loss has several terms, sum each over the micro-batch and divide it "
    "by the whole batch's count, as in memguard.whole_batch(batch)['token_lens'].sum(). A loss that compares examples "
    "with each other cannot be cut: leave keep_batches off. To accept the error, pass on_oom='split'."
)


class BatchKeeper:
    """All ranks run the same number of micro-batches, since any step may turn out to hold a collective."""

    def __init__(
        self,
        module: nn.Module,
        tracker: PeakTracker,
        splitter: Splitter,
        sizer: MicrobatchSizer,
        check: GradientCheck,
        group: RankGroup | None,
        notices: Notices,
        options: Options,
        *,
        sees_collectives: bool,
    ) -> None:
        self._module, self._tracker, self._splitter, self._sizer = module, tracker, splitter, sizer
        self._check, self._group, self._notices, self._options = check, group, notices, options
        self._times, self._reach = TimeModel(), Reach(tracker)
        tracker.reads_forward = True
        self._has_passed = False
        self._failed_checks = 0
        if group is not None and not sees_collectives:
            check.enter_lockstep(self._is_true_on_any)

    def plan(self, job: Job, *, may_offload: bool) -> int:
        """Set the job's micro-batches. Returns how many more this rank has to run, to no effect, to keep in step."""
        assert job.whole is not None
        has_batch_norm = batch_norm_in(self._module) is not None
        with self._tracker.meter.unwatched():
            parts = [job.whole] if job.no_split else self._cut(job.whole, needs_pairs=has_batch_norm)
            count = self._most(len(parts))
            while len(parts) < count and not job.no_split and self._halve_one(parts, needs_pairs=has_batch_norm):
                pass
        if count == 1:
            return 0
        job.verdict = self._agreed_verdict(job, parts)
        job.microbatches, job.is_planned = [self._prepared(part, may_offload=may_offload) for part in parts], True
        if has_batch_norm:
            headline = "BatchNorm sees micro-batches, not the whole batch, as under any gradient accumulation."
            self._notices.notice("keep_batch_norm", headline, once=True, by_all_ranks=True)
        return count - len(parts)

    def check_again(self, job: Job) -> None:
        """On this rank alone, which has found another loss than the one that was checked."""
        job.verdict = self._check.verdict(job, job.microbatches, self._tracker.steps)
        if not self._may_go_on(job.verdict):
            self._stop(job.verdict.why)

    @contextmanager
    def measuring(self, signature: Signature | None, arming: AbstractContextManager[None]) -> Iterator[None]:
        """Around one forward and backward."""
        tracker = self._tracker
        stopwatch = tracker.meter.stopwatch()
        with arming:
            yield
        stopwatch.stop()
        if signature is not None and not tracker.offloaded_bytes:
            with self._notices.best_effort("measuring"):
                self._times.observe(signature, stopwatch)
                self._reach.observe(signature)

    def _cut(self, whole: Microbatch, *, needs_pairs: bool) -> list[Microbatch]:
        if len(whole.rows) < 2:
            return [whole]
        limits, splitter = self._reach.limits(whole.examples), self._splitter
        frames, tokens = np.array([each.sizes for each in whole.examples], dtype=np.float64).T
        if splitter.can_select:
            groups = Cutter(self._time_fit(limits.work).seconds, limits.share).cut(frames, tokens)
            parts = splitter.grouped(whole, groups, needs_tokens=True, needs_pairs=needs_pairs)
        elif (rows := 1 / limits.share(np.ones(1), frames.max(), tokens.max())[0]) < len(whole.rows):
            parts = splitter.divide(whole, _size, max(int(rows), 1), needs_tokens=True, needs_pairs=needs_pairs)
        else:
            parts = [whole]
        return [smaller for part in parts for smaller in self._under_failures(part, needs_pairs=needs_pairs)]

    def _time_fit(self, work: Fit) -> TimeFit:
        is_timed = not (self._options.is_repeatable or torch.are_deterministic_algorithms_enabled())
        return (self._times.fit(work) if is_timed else None) or TimeFit.by_memory(
            work, self._tracker.budget.target_bytes
        )

    def _under_failures(self, part: Microbatch, *, needs_pairs: bool) -> list[Microbatch]:
        if len(part.rows) < 2 or not self._sizer.has_failed(part.shape):
            return [part]
        cost, limit = self._sizer.limit(part.shape, has_failed=True)
        return self._splitter.divide(part, cost, limit, needs_tokens=True, needs_pairs=needs_pairs)

    def _halve_one(self, parts: list[Microbatch], *, needs_pairs: bool) -> bool:
        for part in sorted((part for part in parts if len(part.rows) > 1), key=lambda part: -len(part.rows)):
            halves = self._splitter.halve(part, needs_pairs=needs_pairs)
            if len(halves) == 2:
                index = next(index for index, each in enumerate(parts) if each is part)
                parts[index : index + 1] = halves
                return True
        return False

    def _prepared(self, part: Microbatch, *, may_offload: bool) -> Microbatch:
        is_too_large = len(part.rows) == 1 and self._sizer.expects_failure(part.shape)
        return replace(part, sent=[], is_offloaded=may_offload and is_too_large)

    def _agreed_verdict(self, job: Job, parts: list[Microbatch]) -> Verdict:
        check, steps = self._check, self._tracker.steps
        verdict = check.verdict(job, parts, steps)
        if not check.is_in_lockstep and self._is_true_on_any(verdict.has_collectives):
            check.enter_lockstep(self._is_true_on_any)
            verdict = check.verdict(job, parts, steps)
        verdict = verdict if len(parts) > 1 else Verdict(True)
        may_go_on = len(parts) == 1 or self._may_go_on(verdict)
        if self._is_true_on_any(not may_go_on):
            self._stop("the gradient check failed on another rank, whose log says why" if may_go_on else verdict.why)
        return verdict

    def _may_go_on(self, verdict: Verdict) -> bool:
        """Where it has not passed, the batch's notice gives the error."""
        notices = self._notices
        if verdict.doubted_batches:
            notices.notice("check_changed", *verdict.doubts)
        if verdict.has_passed:
            self._has_passed, self._failed_checks = True, 0
            if verdict.is_rounded:
                detail = f"In 16 bits that cannot be checked closely: {verdict.measurement}."
                notices.notice("checked_roughly", "the gradient check passed.", detail, once=True, by_all_ranks=True)
        if verdict.has_passed or self._options.on_oom == "split":
            return True
        self._failed_checks += 1
        self._check.make_due()
        most = _MOST_DEFERRED_CHECKS if verdict.is_deferred else _MOST_FAILED_CHECKS if self._has_passed else 1
        return self._failed_checks < most

    def _stop(self, why: str) -> NoReturn:
        when = " It passed earlier in the run, so the loss has changed." * (
            self._has_passed and self._failed_checks > 0
        )
        reason = f"micro-batches would change the gradient: {why}"
        raise MemGuardError(f"keep_batches stopped the run, since {reason}.{when} {_REMEDY}")

    def _is_true_on_any(self, condition: bool) -> bool:
        return bool(self._most(condition))

    def _most(self, number: int) -> int:
        """Over all ranks."""
        return number if self._group is None else -int(self._group.minimum(np.array([-float(number)]))[0])


def _size(signature: Signature) -> int:
    return signature.batch_size
