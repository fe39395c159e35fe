"""Lightning's steps, for a batch that may be split. Under default options nothing here is used."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from memguard.adapters.lightning.logs import HeldLogs, says_its_reduction
from memguard.patches import Patches
from memguard.splitting.step import Result, StepAdapter, Weigh


class _LoggingStep(StepAdapter):
    def __init__(self, logs: HeldLogs) -> None:
        self._logs = logs

    def logged_values(self, result: Result) -> dict[str, Any]:
        return {call.name: call.value for call in result.logs if not says_its_reduction(call)}

    def publish_logs(self, earlier: Sequence[Result], weigh: Weigh) -> None:
        self._logs.publish(earlier, weigh)


class TrainingStep(_LoggingStep):
    """The parts of the closure of Lightning's automatic optimization."""

    def __init__(self, trainer: Any, logs: HeldLogs, kwargs: dict[str, Any], optimizer: Any, batch_idx: int) -> None:
        super().__init__(logs)
        self._trainer, self._kwargs, self._optimizer, self._batch_idx = trainer, kwargs, optimizer, batch_idx
        self._loop = trainer.fit_loop.epoch_loop.automatic_optimization
        self._zero_grad = self._loop._make_zero_grad_fn(batch_idx, optimizer)

    def run(self, batch: Any, backward: Callable[[Tensor | None], None]) -> Result:
        with self._logs.holding() as calls:
            result = self._loop._training_step({**self._kwargs, "batch": batch})
            logged = list(calls)  # What backward's hooks log counts only in the last micro-batch, which is not held.
            backward(result.closure_loss)
        return Result(result.extra, result.loss, logged)

    def run_whole(self, batch: Any, on_backward: Callable[[], None] = lambda: None) -> Result:
        make_closure = type(self._loop)._make_closure
        result = make_closure(self._loop, {**self._kwargs, "batch": batch}, self._optimizer, self._batch_idx).closure()
        return Result(result.extra, result.loss)

    def skip(self, module: nn.Module) -> Result:
        """With no loss, Lightning would not apply the gradients of an accumulation's earlier batches under a scaler."""
        self._clear_gradients()
        has_gradients = any(parameter.grad is not None for parameter in module.parameters())
        return Result({}, torch.zeros((), device=self._trainer.strategy.root_device) if has_gradients else None)

    def backward(self, loss: Tensor) -> None:
        """``Strategy.backward`` without its end, which ``finish`` runs once for the batch."""
        strategy, module = self._trainer.strategy, self._trainer.lightning_module
        self._clear_gradients()
        strategy.pre_backward(loss)
        strategy.precision_plugin.backward(
            strategy.precision_plugin.pre_backward(loss, module), module, self._optimizer
        )

    def finish(self, result: Result) -> Any:
        """What the closure returns."""
        strategy = self._trainer.strategy
        if result.microbatches and result.loss is not None:
            strategy.post_backward(strategy.precision_plugin.post_backward(result.loss, self._trainer.lightning_module))
        return self._loop.output_result_cls(result.loss, extra=result.outputs)

    def _clear_gradients(self) -> None:
        zero_grad, self._zero_grad = self._zero_grad, None
        if zero_grad is not None:
            zero_grad()


class EvaluationStep(_LoggingStep):
    """A call of ``validation_step``, ``test_step`` or ``predict_step``, whose first argument is the batch."""

    def __init__(self, logs: HeldLogs, step: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        super().__init__(logs)
        self._step, self._args, self._kwargs = step, args, kwargs

    def run(self, batch: Any, backward: Callable[[Tensor | None], None]) -> Result:
        with self._logs.holding() as calls:
            outputs = self._call(batch)
            backward(None)
        return Result(outputs, None, calls)

    def run_whole(self, batch: Any, on_backward: Callable[[], None] = lambda: None) -> Result:
        return Result(self._call(batch))

    def _call(self, batch: Any) -> Any:
        if self._args:
            return self._step(batch, *self._args[1:], **self._kwargs)
        return self._step(**{**self._kwargs, "batch": batch})


def closure_through(trainer: Any, logs: HeldLogs, run: Callable[[StepAdapter], Result]) -> AbstractContextManager[Any]:
    """Inside, the closure leaves forward and backward to ``run``.

    Wrapping ``training_step`` would not do, since Lightning clears the gradients between it and backward.
    """

    def make_closure(make: Callable[..., Any], *args: Any) -> Any:
        @torch.enable_grad()
        def closure(*_: Any, **__: Any) -> Any:
            step = TrainingStep(trainer, logs, *args)
            return step.finish(run(step))

        stock = make(*args)
        stock.closure = closure
        return stock

    patches = Patches()
    patches.wrap(trainer.fit_loop.epoch_loop.automatic_optimization, "_make_closure", make_closure)
    return patches
