"""Lightning's steps and what they log, for a batch that may be split. No usual step comes here."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from memguard.patches import Patches
from memguard.private import lightning as private
from memguard.splitting.step import Result, StepAdapter, Weigh, weighed


@dataclass(frozen=True)
class LogCall:
    """One ``self.log``, after Lightning has checked it."""

    hook: str
    name: str
    value: Any
    options: dict[str, Any]

    @property
    def reduction(self) -> str:
        reduce_fx = self.options.get("reduce_fx")
        return str(getattr(reduce_fx, "__name__", reduce_fx)).lower()

    @property
    def says_its_reduction(self) -> bool:
        return not isinstance(self.value, Tensor) or self.reduction in ("sum", "max", "min")


class HeldLogs:
    """Holds back what micro-batches log. Only ``publish`` reaches Lightning, so ``sync_dist`` sends once a batch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._calls, self._patches = trainer, list[LogCall](), Patches()
        #: By name: the first ``batch_size`` that was logged, for as long as all have been the same.
        self._fixed_sizes: dict[str, int | None] = {}
        # One object, or torch.compile would compile anew for each.
        self._hold = torch.compiler.disable(self._hold_call)

    @contextmanager
    def holding(self) -> Iterator[list[LogCall]]:
        self._calls = []
        with self._patches as patches:
            if (results := private.results(self._trainer)) is not None:
                patches.set(results, "log", self._hold)
            yield self._calls

    def publish(self, earlier: Sequence[Result], weigh: Weigh, rows: int) -> None:
        """With what was held last. From here on, nothing is held."""
        self._patches.close()
        groups: dict[tuple[str, str, int], dict[int, LogCall]] = defaultdict(dict)
        for index, logged in enumerate([*(result.logs for result in earlier), self._calls]):
            repeats = Counter[tuple[str, str]]()
            for call in logged:
                repeats[call.hook, call.name] += 1
                groups[call.hook, call.name, repeats[call.hook, call.name]][index] = call
        for (hook, name, _), calls in groups.items():
            *_, last = calls.values()
            sizes: list[Any] = [call.options.get("batch_size") for call in calls.values()]
            size, weights = None if None in sizes else sum(sizes), list(weigh(name))
            if size != rows and self._fixed_sizes[name]:
                size = self._fixed_sizes[name]
            elif size and size < rows and set(weights) != {1}:  # A mean over some rows, such as one language's.
                own = dict(zip(calls, sizes, strict=True))
                weights = [own.get(index, 0) / size for index in range(len(weights))]
            options = {**last.options, "batch_size": size}
            private.results(self._trainer).log(hook, name, _merged(calls, weights), **options)

    def _hold_call(self, hook: str, name: str, value: Any, **options: Any) -> None:
        self._calls.append(LogCall(hook, name, value, options))
        size = options.get("batch_size")
        is_fixed = isinstance(size, int) and self._fixed_sizes.get(name, size) == size
        self._fixed_sizes[name] = size if is_fixed else None


def _merged(calls: dict[int, LogCall], weights: Sequence[float]) -> Any:
    """``calls`` are by the index of their micro-batch, since some may not have made one."""
    *_, last = calls.values()
    values, own = [call.value for call in calls.values()], [weights[index] for index in calls]
    if len(values) == 1 or not isinstance(last.value, Tensor):  # A torchmetrics object has counted them all itself.
        return last.value
    if last.says_its_reduction:
        return getattr(torch, last.reduction)(torch.stack(values))
    share = 1 if len(own) == len(weights) else min(sum(own), 1) or 1
    return weighed(values, [weight / share for weight in own])


class _LoggingStep(StepAdapter):
    """A step that may call ``self.log``."""

    def __init__(self, logs: HeldLogs) -> None:
        self._logs = logs

    def logged_values(self, result: Result) -> dict[str, Any]:
        return {call.name: call.value for call in result.logs if not call.says_its_reduction}

    def publish_logs(self, earlier: Sequence[Result], weigh: Weigh, size: int) -> None:
        self._logs.publish(earlier, weigh, size)


class TrainingStep(_LoggingStep):
    """The parts of the closure of Lightning's automatic optimization."""

    def __init__(self, trainer: Any, logs: HeldLogs, make_closure: Callable[..., Any], *args: Any) -> None:
        super().__init__(logs)
        self._trainer, self._make_closure = trainer, make_closure
        self._kwargs, self._optimizer, self._batch_idx = args
        self._zero_grad = private.zero_grad_function(trainer, self._optimizer, self._batch_idx)

    def run(self, batch: Any, backward: Callable[[Tensor | None], None]) -> Result:
        with self._logs.holding() as calls:
            result = private.run_training_step(self._trainer, {**self._kwargs, "batch": batch})
            logged = list(calls)  # What backward's hooks log counts only in the last micro-batch, which is not held.
            backward(result.closure_loss)
        return Result(result.extra, result.loss, logged)

    def run_whole(self, batch: Any, on_backward: Callable[[], None] = lambda: None) -> Result:
        result = self._make_closure({**self._kwargs, "batch": batch}, self._optimizer, self._batch_idx).closure()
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
        loop = self._trainer.fit_loop.epoch_loop.automatic_optimization
        return loop.output_result_cls(result.loss, extra=result.outputs)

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


def closure_through(trainer: Any, logs: HeldLogs, run: Callable[[StepAdapter], Result]) -> Patches:
    """Inside, the closure leaves forward and backward to ``run``.

    Wrapping ``training_step`` would not do, since Lightning clears the gradients between it and backward.
    """

    def make_closure(make: Callable[..., Any], *args: Any) -> Any:
        @torch.enable_grad()
        def closure(*_: Any, **__: Any) -> Any:
            step = TrainingStep(trainer, logs, make, *args)
            return step.finish(run(step))

        stock = make(*args)
        stock.closure = closure
        return stock

    patches = Patches()
    patches.wrap(trainer.fit_loop.epoch_loop.automatic_optimization, private.MAKE_CLOSURE, make_closure)
    return patches
