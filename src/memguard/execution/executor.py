"""Running one batch: whole if it fits, and otherwise in micro-batches that add up to it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from memguard.batches.signature import Signature
from memguard.batches.tensors import copy_batch, tensors_in
from memguard.diagnostics.oom import ErrorKind
from memguard.errors import MemGuardError, UnknownLayoutError
from memguard.execution.gauge import Failure, Gauge
from memguard.execution.job import Job, Listener, Work
from memguard.execution.merge import Result
from memguard.execution.microbatches import Microbatch, Splitter
from memguard.execution.optimizer import size_of
from memguard.execution.outputs import park
from memguard.execution.probe import probe
from memguard.execution.reduction import Reduction
from memguard.execution.rollback import Rollback
from memguard.execution.sync import TALKS, Alone

T = TypeVar("T")

_IN_A_GRAPH = (
    "the batch comes out of trained layers, which its micro-batches could not train. Run those inside the step."
)


class Runner:
    """A failure in backward leaves gradients half added up, with no way to tell how far. So they are cleared, and all
    that went into them is run again: the batch's earlier micro-batches, and the earlier batches of an accumulation.
    """

    def __init__(
        self, gauge: Gauge, splitter: Splitter, reduction: Reduction, rollback: Rollback, peers: Alone, *, trains: bool
    ) -> None:
        self._gauge, self._splitter, self._reduction = gauge, splitter, reduction
        self._rollback, self._peers = rollback, peers
        self._trains = trains
        self._has_met_graph = False
        #: The earlier batches whose gradients are being accumulated.
        self.accumulated: list[Job] = []

    def run(self, batch: Any, signature: Signature | None, work: Work, listener: Listener) -> Job:
        with self._peers.step(batch) as batch:
            self._has_met_graph |= work.has_backward and any(tensor.grad_fn for tensor in tensors_in(batch))
            job = Job(batch, signature, work, self._rollback.take())
            failure = None
            if signature is None or not self._gauge.expects_failure(signature) or not self._open(job, None, listener):
                outcome = self._attempt(partial(self._run_whole, job), signature, is_whole=True)
                if isinstance(outcome, Result):
                    job.results = [outcome]
                    if self._obstacle:
                        listener.on_obstacle(None, self._obstacle)
                    return job
                failure = outcome
                self._gauge.note_copy()
                is_single = signature is not None and signature.batch_size == 1
                self._hear(failure, job, signature, listener, thoroughly=is_single)
                job.failed_rows = {(0,)} if is_single else set()
                self._open(job, failure, listener)
            work.zero_grad()
            with self._peers.splitting(has_backward=work.has_backward), self._rollback.splitting():
                self._run_pieces(job, failure, listener)
            job.is_mixed = bool(job.skipped) and self._peers.has_sent_gradients
        return job

    def can_split(self, batch: Any) -> bool:
        with self._gauge.meter.unwatched():
            return self._obstacle is None and self._splitter.is_sure_to_split(batch)

    @property
    def _obstacle(self) -> str | None:
        return TALKS if self._peers.talks_in_forward else _IN_A_GRAPH if self._has_met_graph else None

    def _run_whole(self, job: Job) -> Result:
        batch, loss = job.batch, None
        job.batch = copy_batch(batch)  # The step may edit its batch.
        try:
            with self._peers.forward():
                result = job.work.forward(batch)
            if job.work.has_backward:
                job.work.zero_grad()
                self._gauge.phase = "backward"
                loss = self._peers.before_whole_backward(result.loss)
                if loss is not None:
                    with self._peers.forward():
                        scaled = job.work.before_backward(loss)
                    job.work.backward(scaled)
        except Exception:
            self._peers.note_failure(loss)
            raise
        return result

    def _open(self, job: Job, failure: Failure | None, listener: Listener) -> bool:
        """Make the batch's first parts, if it can be split."""
        try:
            if self._obstacle:
                raise UnknownLayoutError(self._obstacle)
            with self._gauge.meter.unwatched():
                job.whole = self._splitter.whole(job.batch)
                job.parts = self._divide(job.whole, has_failed=failure is not None)
        except UnknownLayoutError as error:
            job.whole = None
            listener.on_obstacle(failure, str(error))
        return job.is_split

    def _run_pieces(self, job: Job, failure: Failure | None, listener: Listener) -> None:
        assert job.whole is not None
        if self._trains:
            self._probe(job, listener)
        is_clean = failure is None or failure.phase != "backward"
        while not ((is_clean or self._start_over(job, listener)) and self._run_parts(job, listener)):
            is_clean = False
        # Evaluation needs the weights only now, and a step that gives no number is spared the extra runs.
        if not self._trains and any(result.loss is not None or result.logs for result in job.results):
            snapshot = self._rollback.take()
            self._probe(job, listener)
            snapshot.restore()
            self._weigh(job)

    def _probe(self, job: Job, listener: Listener) -> None:
        assert job.whole is not None
        wants_probe = len(job.whole.rows) > 1 and self._reduction.wants_probe(job.whole)
        if wants_probe and (finding := probe(job, self._splitter, self._peers, self._reduction)):
            listener.on_reduction(finding)

    def _start_over(self, job: Job, listener: Listener) -> bool:
        """Clear the gradients, and run the accumulation's earlier batches again as they ran before."""
        if (self.accumulated or [job])[0].work.has_kept_gradients:
            raise MemGuardError(
                "memguard cannot finish this batch: it has to clear the gradients, and optimizer_zero_grad has kept "
                "those of earlier batches in them. Accumulate with Trainer(accumulate_grad_batches=...) instead."
            )
        self._peers.clear_gradients()
        for earlier in self.accumulated:
            with earlier.snapshot.revisited():
                if not self._run_parts(earlier, listener):
                    return False
        return True

    def _run_parts(self, job: Job, listener: Listener) -> bool:
        """Returns False if the gradients are spoiled."""
        if job.whole is None:
            job.whole = self._splitter.whole(job.batch)
            job.parts = [job.whole]
        job.snapshot.restore()
        job.results = []
        shares = self._shares(job)
        while (done := len(job.results)) < len(job.parts):
            part, snapshot = job.parts[done], self._rollback.take()
            outcome = self._attempt(partial(self._run_part, job, part, shares[done]), part.signature)
            self._peers.check_is_silent()
            if isinstance(outcome, Result) and (outcome.loss is not None or not self._trains):
                job.results.append(outcome)
                listener.on_microbatch()
                continue
            count = len(job.parts)
            if isinstance(outcome, Failure):
                self._answer(outcome, job, done, listener)
            else:
                job.declined.append(job.parts.pop(done))
            snapshot.restore()
            in_backward = isinstance(outcome, Failure) and outcome.phase == "backward"
            were_shares_wrong = done > 0 and len(job.parts) < count
            if job.work.has_backward and (in_backward or were_shares_wrong):
                return False
            shares = self._shares(job)
        self._weigh(job)
        return True

    def _weigh(self, job: Job) -> None:
        assert job.whole is not None
        shares, logged = self._shares(job), self._reduction.logged_shares(job.whole, job.parts)
        job.results = [
            replace(result, share=shares[place], logged_shares={name: each[place] for name, each in logged.items()})
            for place, result in enumerate(job.results)
        ]

    def _answer(self, failure: Failure, job: Job, place: int, listener: Listener) -> None:
        """Divide the part that failed. One example is given up once it has failed with the cache emptied too."""
        part = job.parts[place]
        is_last_try = len(part.rows) == 1 and part.rows in job.failed_rows
        job.failed_rows.add(part.rows)
        self._hear(failure, job, part.signature, listener, thoroughly=len(part.rows) == 1 and not is_last_try)
        if is_last_try:
            job.skipped.append(job.parts.pop(place))
            listener.on_unfit(failure, part, job.batch)
        elif len(part.rows) > 1:
            job.parts[place:] = self._redivide(job.parts[place:])

    def _shares(self, job: Job) -> list[float]:
        assert job.whole is not None
        return self._reduction.shares(job.whole, job.parts, job.skipped + job.declined)

    def _run_part(self, job: Job, part: Microbatch, share: float) -> Result:
        piece = part.build()
        signature, piece_bytes = self._splitter.signature(piece), size_of(tensors_in(piece))
        with self._peers.forward():
            result = job.work.forward(piece)
            # With no tokens its mean is NaN, and weighs nothing.
            if job.work.has_backward and result.loss is not None and share:
                self._gauge.phase = "backward"
                job.work.backward(job.work.before_backward(result.loss * share))
        self._gauge.close_microbatch(signature, piece_bytes)
        return park(
            replace(result.detached(), rows=part.rows), self._gauge.meter, self._gauge.budget.gpu.capacity_bytes
        )

    def _attempt(self, run: Callable[[], T], signature: Signature | None, *, is_whole: bool = False) -> T | Failure:
        """The answer is returned, not handled here: inside ``except`` the failed graph is still alive."""
        self._gauge.open_attempt(signature, is_whole=is_whole)
        try:
            return run()
        except MemGuardError:
            raise
        except Exception as error:
            failure = self._gauge.examine(error, signature)
            if failure is None or failure.kind is not ErrorKind.OOM:
                raise
            return failure

    def _hear(
        self, failure: Failure, job: Job, signature: Signature | None, listener: Listener, *, thoroughly: bool = False
    ) -> None:
        self._gauge.let_go(failure, thoroughly=thoroughly)
        if signature is not None:
            self._gauge.learn_from(failure, signature)
        listener.on_failure(failure, job.batch)

    def _divide(self, part: Microbatch, *, has_failed: bool) -> list[Microbatch]:
        if len(part.rows) == 1:
            return [part]
        parts = self._splitter.divide(part, *self._gauge.microbatch_limit(part.signature, has_failed=has_failed))
        if not self._trains and len({len(piece.rows) for piece in parts}) == 1 and len(parts[-1].rows) > 1:
            # Only micro-batches of different sizes show which of their outputs have a row for each example.
            parts[-1:] = self._splitter.divide(parts[-1], lambda size: size.batch_size, len(parts[-1].rows) - 1)
        return parts

    def _redivide(self, parts: list[Microbatch]) -> list[Microbatch]:
        """The first has just failed. The others that cost as much would fail too."""
        cost, _ = self._gauge.microbatch_limit(parts[0].signature, has_failed=True)
        failed_cost = cost(parts[0].signature)
        with self._gauge.meter.unwatched():
            return [
                piece
                for part in parts
                for piece in (
                    self._divide(part, has_failed=True) if cost(part.signature) >= 0.9 * failed_cost else [part]
                )
            ]
