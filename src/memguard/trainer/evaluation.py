"""Validation, test and predict steps under guard."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor

from memguard.batches.signature import Signature
from memguard.errors import MemGuardError
from memguard.execution.attributes import rehearsal
from memguard.execution.job import HOOKS
from memguard.execution.merge import LogCall, Result
from memguard.formats.incident import PastStep
from memguard.trainer.context import Context
from memguard.trainer.stage import Arrival, Stage
from memguard.trainer.support import takes_iterator


class Evaluation:
    """Each stage has a memory model of its own, since a step without gradients needs far less."""

    def __init__(self, context: Context, name: str, arrival: Arrival) -> None:
        self._context, self._name, self._arrival = context, name, arrival
        self._stage: Stage | None = None
        self._takes_batch = True

    def step(self, run: Callable[..., Any], batch: Any, *args: Any) -> Any:
        """Goes round the strategy's step."""
        context = self._context
        if self._stage is None:
            self._stage = Stage(context, self._name)
            self._stage.prepare()
            self._takes_batch = not takes_iterator(getattr(context.trainer.lightning_module, HOOKS[self._name]))
        stage, gauge = self._stage, self._stage.gauge
        case = stage.open(batch if self._takes_batch else None, self._arrival)
        case.batch_idx, case.dataloader_idx = args[0] if args else 0, args[1] if len(args) > 1 else None
        with case.explaining(stage.outcome):
            if stage.runner is None:
                return run(batch, *args)
            job = stage.runner.run(batch, case.signature, _Work(context, run, args), case)
            stage.log(job)
            is_merged = job.is_split and job.results
            output = stage.merge(job.results, partial(self._refuse, case.signature)) if is_merged else None

        gauge.close_step(case.signature, is_whole=not job.is_split)
        context.ledger.note_peaks(gauge.batch_peak_bytes, gauge.peak_reserved_bytes)
        if job.is_split:
            case.close(job)
            return output
        if case.signature is not None:
            past = PastStep(context.trainer.global_step, case.signature, gauge.resting_bytes, gauge.batch_peak_bytes)
            context.remember(self._name, past)
        return job.results[0].output

    def _refuse(self, signature: Signature | None, misfit: str) -> None:
        raise MemGuardError(
            f"A {self._name} batch ({signature}) does not fit whole, and the outputs of its micro-batches cannot be merged: "
            f"{HOOKS[self._name]} returns {misfit}. Use smaller batches for it."
        )


class _Work:
    has_backward = has_kept_gradients = False

    def __init__(self, context: Context, run: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._context, self._run, self._args = context, run, args

    def forward(self, batch: Any) -> Result:
        logs: list[LogCall] = []
        with self._context.seam.holding_logs(logs):
            output = self._run(batch, *self._args)
        return Result(output, _loss_in(output, logs), logs)

    def zero_grad(self) -> None:
        pass

    def before_backward(self, loss: Tensor) -> Tensor:
        return loss

    def backward(self, loss: Tensor) -> None:
        pass

    def rehearsal(self, *, as_evaluation: bool) -> AbstractContextManager[None]:
        trainer = self._context.trainer
        return rehearsal(trainer.lightning_module, trainer.strategy.root_device, as_evaluation=as_evaluation)


def _loss_in(output: Any, logs: list[LogCall]) -> Tensor | None:
    """These steps need not return their loss, and most only log it."""
    named = [
        *(output.items() if isinstance(output, Mapping) else [("loss", output)]),
        *((c.name, c.value) for c in logs),
    ]
    scalars = (value for name, value in named if "loss" in str(name) and isinstance(value, Tensor) and value.ndim == 0)
    return next(scalars, None)
