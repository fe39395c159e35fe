"""Lightning's steps, in parts that the executor can run more than once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from memguard.integrations.lightning.logs import HeldLogs, LogCall
from memguard.patches import Patches
from memguard.splitting.adapter import Result, StepAdapter


class _LoggingStep(StepAdapter):
    def __init__(self, logs: HeldLogs) -> None:
        self._logs = logs

    def logged_values(self, result: Result) -> dict[str, Any]:
        return {call.name: call.value for call in result.logs}

    def publish_logs(self, results: Sequence[Result], *, is_split: bool) -> None:
        self._logs.publish(results, is_split=is_split)


class TrainingStep(_LoggingStep):
    """The parts of the closure of Lightning's automatic optimization."""

    def __init__(self, trainer: Any, logs: HeldLogs, kwargs: dict[str, Any], optimizer: Any, batch_idx: int) -> None:
        super().__init__(logs)
        self._trainer, self._optimizer, self._kwargs = trainer, optimizer, {**kwargs, "batch": None}
        self._loop = trainer.fit_loop.epoch_loop.automatic_optimization
        self._zero_grad = self._loop._make_zero_grad_fn(batch_idx, optimizer)
        self._calls: list[LogCall] = []
        #: This is the first batch since the optimizer stepped.
        self.opens_accumulation = self._zero_grad is not None
        # Lightning leaves it out of the epoch in which StochasticWeightAveraging updates BatchNorm.
        self.has_backward = not self._loop._skip_backward

    def forward(self, batch: Any) -> Result:
        self._calls = []
        with self._logs.holding(self._calls):
            result = self._loop._training_step({**self._kwargs, "batch": batch})
        return Result(result.extra, result.closure_loss, self._trainer.accumulate_grad_batches, self._calls)

    def zero_grad(self) -> None:
        zero_grad, self._zero_grad = self._zero_grad, None
        if zero_grad is None:
            return
        with Patches() as patches:
            calls: list[object] = []
            patches.wrap(self._optimizer, "zero_grad", lambda original, *a, **k: calls.append(original(*a, **k)))
            with self._logs.holding(self._calls):
                zero_grad()
        parameters = (parameter for group in self._optimizer.param_groups for parameter in group["params"])
        self.has_kept_gradients = not calls and any(parameter.grad is not None for parameter in parameters)

    def before_backward(self, loss: Tensor) -> Tensor:
        """This, ``backward`` and ``after_backward`` make up ``Strategy.backward``. The last runs once for the batch."""
        strategy = self._trainer.strategy
        with self._logs.holding(self._calls):
            strategy.pre_backward(loss)
            scaled: Tensor = strategy.precision_plugin.pre_backward(loss, self._trainer.lightning_module)
        return scaled

    def backward(self, loss: Tensor) -> None:
        trainer = self._trainer
        profile = trainer.profiler.profile(f"[Strategy]{type(trainer.strategy).__name__}.backward")
        with profile, self._logs.holding(self._calls):
            trainer.precision_plugin.backward(loss, trainer.lightning_module, self._optimizer)

    def after_backward(self, loss: Tensor) -> None:
        strategy = self._trainer.strategy
        strategy.post_backward(strategy.precision_plugin.post_backward(loss, self._trainer.lightning_module))


class EvaluationStep(_LoggingStep):
    has_backward = False

    def __init__(self, logs: HeldLogs, step: Callable[[Any], Any]) -> None:
        super().__init__(logs)
        self._step = step

    def forward(self, batch: Any) -> Result:
        calls: list[LogCall] = []
        with self._logs.holding(calls):
            outputs = self._step(batch)
        return Result(outputs, _loss_in(outputs, calls), logs=calls)


def _loss_in(outputs: Any, calls: list[LogCall]) -> Tensor | None:
    """These steps need not return their loss, and most only log it."""
    returned = outputs.items() if isinstance(outputs, Mapping) else [("loss", outputs)]
    named = [*returned, *((call.name, call.value) for call in calls)]
    scalars = (value for name, value in named if "loss" in str(name) and isinstance(value, Tensor) and value.ndim == 0)
    return next(scalars, None)
