"""The parts of the training step's loop, which the callback calls in order."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from memguard.diagnostics.ledger import StepRecord
from memguard.execution.job import Job
from memguard.execution.merge import Result
from memguard.execution.optimizer import make_lean
from memguard.memory.meter import Stopwatch
from memguard.patches import Patches
from memguard.trainer.case import Case
from memguard.trainer.context import Context
from memguard.trainer.recorder import Recorder
from memguard.trainer.seam import TrainingWork
from memguard.trainer.stage import Arrival, Stage
from memguard.trainer.steering import Steering

# The budget answers these causes, or nothing should: they say nothing against the batch's bucket.
_NOT_THE_BUCKET = ("outlier", "other_process", "outside_allocator", "leak", "fragmentation")


@dataclass
class Step:
    """One training batch on its way round the loop."""

    case: Case
    global_step: int
    predicted_bytes: int | None
    stopwatch: Stopwatch
    #: For a step that takes ``dataloader_iter``: how many batches had been fetched before it.
    fetched: int | None
    #: Set if the batch ran in micro-batches.
    split: Job | None = None


class Training:
    def __init__(self, context: Context, arrival: Arrival) -> None:
        self.stage = Stage(context, "train")
        self.gauge = self.stage.gauge
        self.recorder = Recorder(context)
        self.steering: Steering | None = None
        #: An OOM struck while the optimizer was updating the weights.
        self.is_torn = False
        self._context, self._arrival = context, arrival
        self._step_patches = Patches()
        self._step: Step | None = None
        self._weight_bytes, self._accumulation = 0, 1

    def start(self) -> None:
        context = self._context
        self.stage.prepare()
        self._weight_bytes = context.footprint().weight_bytes
        if self.stage.runner is not None:
            context.seam.replace_closure(self._forward_and_backward)
        if not context.trainer.lightning_module.automatic_optimization:
            for optimizer in context.trainer.optimizers:
                context.patches.callback(optimizer.register_step_post_hook(self._after_manual_step).remove)

    def open(self, kwargs: dict[str, Any]) -> Step:
        context = self._context
        context.journal.step = context.trainer.global_step
        if (accumulation := context.trainer.accumulate_grad_batches) != self._accumulation:  # A callback may set it.
            self._accumulation = accumulation
            context.trends.restart(accumulation)
            self.gauge.budget.set_accumulation(accumulation)
        case = self.stage.open(kwargs.get("batch"), self._arrival)
        fetched = None if "batch" in kwargs else context.seam.fetched[0]
        return Step(case, context.journal.step, self.gauge.predict(case.signature), context.meter.stopwatch(), fetched)

    @contextmanager
    def recovering(self, step: Step) -> Iterator[None]:
        """While Lightning runs the step, its closure is ``_forward_and_backward``."""
        self._step = step
        try:
            with self._step_patches:
                if step.fetched is not None:
                    self._step_patches.callback(self._catch_up, step.case, step.fetched)
                yield
        except Exception as error:
            self._explain(step.case, error)
            raise
        finally:
            self._step = None
        step.stopwatch.stop()

    def learn(self, step: Step) -> None:
        self.gauge.close_step(step.case.signature, is_whole=step.split is None)

    def record(self, step: Step) -> None:
        if step.split is not None:
            step.case.close(step.split)
        else:
            self._context.skips.streak = 0
        is_resizing = self.steering is not None and self.steering.is_moving
        self.recorder.add(self._record(step), step.stopwatch, is_resizing=is_resizing)

    def replan(self, step: Step) -> None:
        case, split, gauge = step.case, step.split, self.gauge
        if self.steering is None or case.draw is None:
            return
        gauge.budget.leak_rate = self._context.trends.leak_rate
        step_bytes: int | None = gauge.batch_peak_bytes - gauge.resting_bytes
        if split is not None:
            assert case.signature is not None
            step_bytes = gauge.estimate_whole(case.signature)
            if split.skipped or (case.diagnosis and case.diagnosis.cause in _NOT_THE_BUCKET):
                step_bytes = None
            elif case.ooms:
                step_bytes = max(step_bytes, int(1.02 * gauge.budget.hard_room_bytes))
        self.steering.link.mark_trained(case.draw)
        is_rough = split is not None or not gauge.is_usual
        self.steering.observe(case.draw, step_bytes, gauge.model.fixed_bytes, rough=is_rough, oom=case.ooms > 0)

    def can_split(self) -> bool:
        """Whether a batch like the one in hand could be trained in micro-batches."""
        runner, batch = self.stage.runner, self._arrival.host_batch
        return runner is not None and batch is not None and runner.can_split(batch)

    def before_backward(self) -> None:
        self.gauge.phase = "backward"

    def before_optimizer_step(self, optimizer: Any) -> None:
        if self._step is None:
            return
        if self._context.trainer.lightning_module.automatic_optimization:
            self._context.note_gradients()
        if self.stage.runner is not None and not isinstance(optimizer, torch.optim.LBFGS):
            self.stage.runner.accumulated.clear()
        free_bytes = self.gauge.budget.gpu.usable_bytes - self.gauge.open_optimizer_phase().allocated_bytes
        on_cuda = self._context.trainer.strategy.root_device.type == "cuda"
        if free_bytes < 6 * self._weight_bytes and make_lean(
            optimizer, free_bytes, self._step_patches, foreach_is_default=on_cuda
        ):
            headline = "the optimizer's step would not fit, so it runs with foreach=False, which needs less memory."
            self._context.journal.notice("lean_optimizer", headline, "fused=True needs as little.", once=True)

    def _after_manual_step(self, *_: Any) -> None:
        self.gauge.close_optimizer_phase()

    def _forward_and_backward(self, work: TrainingWork, batch: Any) -> Result:
        runner, step, trainer = self.stage.runner, self._step, self._context.trainer
        assert runner is not None
        assert step is not None
        if work.opens_accumulation:
            runner.accumulated.clear()
            # Later batches run backward on top of this one's gradients, and it is they that the plan must hold.
            self.gauge.is_usual &= trainer.accumulate_grad_batches == 1
        job = runner.run(batch, step.case.signature, work, step.case)
        step.split = job if job.is_split else None
        self.stage.log(job)
        result = self._combined(job) if job.is_split else job.results[0]
        if not job.results and (trainer.world_size > 1 or runner.accumulated):
            result = Result({}, torch.zeros((), device=trainer.strategy.root_device))  # The optimizer must still step.
        if result.loss is not None and work.has_backward:
            work.finish(result.loss)
        job.results = []
        if trainer.accumulate_grad_batches > 1 and work.has_backward:
            runner.accumulated.append(job)
        else:
            job.batch = None
        return result

    def _combined(self, job: Job) -> Result:
        losses = [result.loss * result.share for result in job.results if result.loss is not None and result.share]
        if not losses:
            return Result({})
        trained = [result for result in job.results if result.loss is not None]
        return Result(self.stage.merge(trained, self._tell_misfit), sum(losses[1:], losses[0]))

    def _tell_misfit(self, misfit: str) -> None:
        headline, detail = (
            f"training_step returns {misfit}.",
            "For a split batch, hooks get only the last micro-batch's.",
        )
        self._context.journal.notice("unmerged_output", headline, detail, once=True)

    def _catch_up(self, case: Case, fetched: int) -> None:
        """A step that takes ``dataloader_iter`` shows its batch only afterwards."""
        count, case.batch = self._context.seam.fetched
        if count > fetched:
            case.signature = self.stage.signature(case.batch)
        for _ in range(count - fetched if self.steering else 0):
            assert self.steering is not None
            case.draw = self._arrival.draw = self.steering.link.receive(None)[1]

    def _explain(self, case: Case, error: Exception) -> None:
        is_updating = self.gauge.phase == "optimizer"
        outcome = "An optimizer's step cannot be run again, and some weights may be updated. No checkpoint is saved."
        case.explain(error, outcome if is_updating else self.stage.outcome)
        self.is_torn = is_updating and case.incident is not None and case.incident.phase == "optimizer"

    def _record(self, step: Step) -> StepRecord:
        case, gauge, draw, gpu = step.case, self.gauge, step.case.draw, self.gauge.budget.gpu
        return StepRecord(
            count=self._context.ledger.stats.steps,
            step=step.global_step,
            signature=case.signature,
            resting_bytes=gauge.resting_bytes,
            batch_peak_bytes=gauge.batch_peak_bytes,
            optimizer_peak_bytes=gauge.optimizer_peak_bytes,
            peak_reserved_bytes=gauge.peak_reserved_bytes,
            predicted_bytes=step.predicted_bytes,
            outside_bytes=gpu.outside_bytes,
            other_process_bytes=gpu.other_process_bytes,
            capacity_bytes=gpu.capacity_bytes,
            target_bytes=gauge.budget.target_bytes,
            retries=gauge.retries,
            ooms=case.ooms,
            pieces=len(step.split.parts) if step.split else 0,
            bucket=draw.bucket if draw else None,
            shape=draw.shape if draw else None,
            real_frames=sum(draw.frames) if draw else 0,
            real_tokens=sum(draw.tokens) if draw else 0,
        )
