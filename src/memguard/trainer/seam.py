"""Every private name of Lightning that memguard uses.

A callback's hooks run before and after a step, and none runs when it fails. To run a step again, or to reach a sampler
before its first batch is drawn, there is no way but through the loops. Everything is taken from the running trainer,
since ``pytorch_lightning`` and ``lightning.pytorch`` may both be installed, in different versions.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from memguard.execution.attributes import rehearsal
from memguard.execution.merge import LogCall, Result
from memguard.patches import Patches

Wrapper = Callable[..., Any]


class Seam:
    def __init__(self, trainer: Any, patches: Patches) -> None:
        self.trainer = trainer
        self._patches = patches
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._held: list[LogCall] = []
        # One object for the whole run, or torch.compile would compile anew for each.
        self._hold = torch.compiler.disable(self._hold_log)

    def on_exit(self, close: Callable[[], None]) -> None:
        """Call ``close`` however the run ends. ``Callback.teardown`` is skipped after an exception."""

        def teardown(original: Callable[[], None]) -> None:
            try:
                original()
            finally:
                close()

        self._patches.wrap(self.trainer, "_teardown", teardown)

    def stay_hooked(self, callback: object) -> None:
        """The Tuner's ``lr_find`` runs the loop with a callback of its own in place of all others."""
        trainer = self.trainer

        def run(original: Callable[[], None]) -> None:
            with Patches() as patches:
                if callback not in trainer.callbacks and not self.is_scaling_batch_size:
                    patches.set(trainer, "callbacks", [*trainer.callbacks, callback])
                original()

        self._patches.wrap(trainer.fit_loop, "run", run)

    def wrap_step(self, target: object, name: str, wrapper: Wrapper) -> None:
        """Wrap a part of the step, except during a search for a batch size, which must meet its OOMs."""

        def call(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if self.is_scaling_batch_size else wrapper(original, *args, **kwargs)

        self._patches.wrap(target, name, call)

    def wrap_train_loader(self, wrapper: Wrapper) -> None:
        """``wrapper(original)`` returns the training loaders, before Lightning has touched them."""
        self._patches.wrap(self.trainer.fit_loop._data_source, "dataloader", wrapper)

    def wrap_iterating(self, wrapper: Wrapper) -> None:
        """``wrapper(original, *args)`` goes round the two calls in which Lightning may make its training iterator."""
        self._patches.wrap(self.trainer.fit_loop, "setup_data", wrapper)
        self._patches.wrap(self._epoch_loop, "on_run_start", wrapper)

    def watch_step_estimate(self, on_unknown: Callable[[], None]) -> None:
        """``estimated_stepping_batches`` answers -1 without a word. A property can be wrapped only on its class."""
        cls, name = type(self.trainer), "estimated_stepping_batches"
        original = getattr(cls, name)

        def estimate(trainer: Any) -> Any:
            steps = original.fget(trainer)
            if steps == -1 and trainer is self.trainer:
                on_unknown()
            return steps

        self._patches.callback(
            partial(setattr, cls, name, original) if name in vars(cls) else partial(delattr, cls, name)
        )
        setattr(cls, name, property(estimate))

    def wrap_batches(self, wrapper: Wrapper) -> None:
        """``wrapper(original, *args)`` goes round all that is done for one batch, in any stage."""
        trainer = self.trainer
        self.wrap_step(self._epoch_loop, "advance", wrapper)
        self.wrap_step(trainer.predict_loop, "_predict_step", wrapper)
        for loop in (self._epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            self.wrap_step(loop, "_evaluation_step", wrapper)

    def wrap_training_step(self, wrapper: Wrapper) -> None:
        """``wrapper(original, *args)`` goes round forward, backward and the optimizer. ``args`` end in kwargs."""
        for loop in (self._epoch_loop.automatic_optimization, self._epoch_loop.manual_optimization):
            self.wrap_step(loop, "run", wrapper)

    def replace_closure(self, run: Callable[["TrainingWork", Any], Result]) -> None:
        """Have ``run(work, batch)`` do forward and backward. Wrapping ``training_step`` would not do: Lightning zeroes
        the gradients after it."""
        loop = self._epoch_loop.automatic_optimization

        def make_closure(original: Wrapper, kwargs: "OrderedDict[str, Any]", optimizer: Any, batch_idx: int) -> Any:
            @torch.enable_grad()
            def closure(*_: Any, **__: Any) -> Any:
                work = TrainingWork(self, loop, kwargs, optimizer, loop._make_zero_grad_fn(batch_idx, optimizer))
                result = run(work, kwargs["batch"])
                return loop.output_result_cls(result.loss, extra=result.output)

            stock = original(kwargs, optimizer, batch_idx)
            stock.closure = closure
            return stock

        self.wrap_step(loop, "_make_closure", make_closure)

    @property
    def is_scaling_batch_size(self) -> bool:
        """The Tuner's ``scale_batch_size`` runs the loops with no callbacks at all."""
        return not self.trainer.callbacks

    @property
    def uses_distributed_sampler(self) -> bool:
        connector = self.trainer._accelerator_connector
        return bool(connector.use_distributed_sampler and connector.is_distributed)

    @property
    def batch_idx(self) -> int:
        return int(self._epoch_loop.batch_idx)

    @property
    def fetched(self) -> tuple[int, Any]:
        """For a step that takes ``dataloader_iter``: how many batches it has fetched, and the latest."""
        fetcher = self.trainer.fit_loop._data_fetcher
        return fetcher.fetched, fetcher._batch

    def logging_step(self) -> int | None:
        """The step under which Lightning logs this batch, or None if it does not."""
        is_due = self.trainer._logger_connector.should_update_logs and not self.trainer.fit_loop._should_accumulate()
        return int(self._epoch_loop._batches_that_stepped) if is_due else None

    @contextmanager
    def holding_logs(self, calls: list[LogCall]) -> Iterator[None]:
        """Collect what is logged in ``calls``, after Lightning has checked it but before it counts or is synced."""
        module, results = self.trainer.lightning_module, self.trainer._results
        hook, self._held = module._current_fx_name, calls
        with Patches() as patches:
            if results is not None:
                patches.set(results, "log", self._hold)
            patches.callback(setattr, module, "_current_fx_name", hook)  # Lightning does not restore it on an error.
            yield

    def log(self, calls: list[LogCall]) -> None:
        for call in calls:
            self.trainer._results.log(call.hook, call.name, call.value, **call.options)

    def _hold_log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        self._held.append(LogCall(hook, name, value, options))


class TrainingWork:
    """The parts of Lightning's closure, so that they can be run more than once."""

    def __init__(self, seam: Seam, loop: Any, kwargs: "OrderedDict[str, Any]", optimizer: Any, zero_grad: Any) -> None:
        #: This is the first batch since the optimizer stepped.
        self.opens_accumulation = zero_grad is not None
        #: Lightning leaves it out of the epoch in which StochasticWeightAveraging updates BatchNorm.
        self.has_backward = not loop._skip_backward
        self.has_kept_gradients = False
        self._seam, self._loop, self._optimizer, self._zero_grad = seam, loop, optimizer, zero_grad
        self._kwargs = {**kwargs, "batch": None}
        self._trainer = seam.trainer
        self._logs: list[LogCall] = []

    def forward(self, batch: Any) -> Result:
        self._logs = []
        with self._seam.holding_logs(self._logs):
            result = self._loop._training_step({**self._kwargs, "batch": batch})
        return Result(result.extra, result.closure_loss, self._logs, self._trainer.accumulate_grad_batches)

    def zero_grad(self) -> None:
        zero_grad, self._zero_grad = self._zero_grad, None
        if zero_grad is None:
            return
        if self._trainer.lightning_module.optimizer_zero_grad.__qualname__ == "LightningModule.optimizer_zero_grad":
            zero_grad()
            return
        with Patches() as patches:
            calls: list[object] = []
            patches.wrap(self._optimizer, "zero_grad", lambda original, *a, **k: calls.append(original(*a, **k)))
            zero_grad()
        parameters = (parameter for group in self._optimizer.param_groups for parameter in group["params"])
        self.has_kept_gradients = not calls and any(parameter.grad is not None for parameter in parameters)

    def before_backward(self, loss: Tensor) -> Tensor:
        """This, ``backward`` and ``finish`` make up ``Strategy.backward``. The last runs once for the batch."""
        strategy = self._trainer.strategy
        with self._seam.holding_logs(self._logs):
            strategy.pre_backward(loss)
            scaled: Tensor = strategy.precision_plugin.pre_backward(loss, self._trainer.lightning_module)
        return scaled

    def backward(self, loss: Tensor) -> None:
        trainer = self._trainer
        with trainer.profiler.profile(f"[Strategy]{type(trainer.strategy).__name__}.backward"):
            trainer.precision_plugin.backward(loss, trainer.lightning_module, self._optimizer)

    def finish(self, loss: Tensor) -> None:
        strategy = self._trainer.strategy
        strategy.post_backward(strategy.precision_plugin.post_backward(loss, self._trainer.lightning_module))

    @contextmanager
    def rehearsal(self, *, as_evaluation: bool) -> Iterator[None]:
        module = self._trainer.lightning_module
        with rehearsal(module, self._trainer.strategy.root_device, as_evaluation=as_evaluation), Patches() as patches:
            # Out of training mode a step may sync its metrics, as NeMo's does, and only this rank is rehearsing.
            for child in module.modules():
                if isinstance(child, Metric):
                    patches.set(child, "distributed_available_fn", lambda: False)
            yield
