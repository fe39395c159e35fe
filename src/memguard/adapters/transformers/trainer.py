"""``guard_trainer``, and all of its patches of the Trainer."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from memguard.adapters.base import BaseGuard
from memguard.adapters.plain.guard import Guard
from memguard.adapters.transformers.loop import TransformersLoop
from memguard.adapters.transformers.steps import PredictionStep, TrainerStep
from memguard.errors import MemGuardError
from memguard.log import say
from memguard.options import checked_options
from memguard.patches import Patches, Wrapped
from memguard.sampling.loaders import SamplerLocation, find_sampler
from memguard.sampling.samplers import ResumableSampler

#: Where the guard's state is among the ``stateful_callbacks`` of a checkpoint's ``trainer_state.json``.
_STATE_KEY = "memguard"

Method = Callable[..., Any]


def guard_trainer(trainer: Any, **options: Any) -> Guard:
    """Guard every later ``train()``, ``evaluate()`` and ``predict()`` of a transformers ``Trainer`` or a subclass.

    Args:
        trainer: The Trainer. A second call replaces its guard.
        **options: Those of ``MemGuard``.
    """
    if not all(hasattr(trainer, name) for name in ("accelerator", "callback_handler", "get_batch_samples")):
        raise TypeError(
            f"trainer is a {type(trainer).__name__}. Give a Trainer of transformers 4.46 or later. Lightning's takes "
            "callbacks=[MemGuard()]."
        )
    guard = TrainerGuard(trainer, options)
    guard.check_arguments()
    for name, wrapper in (("train", guard._run_training), ("evaluation_loop", guard._evaluation_loop)):
        method = getattr(trainer, name)
        original = method.__wrapped__ if type(method) is Wrapped else method
        setattr(trainer, name, Wrapped(original, wrapper))
    return guard


class TrainerGuard(Guard):
    """The guard of one Trainer, each of whose calls is a run.

    A method that replaces one of the Trainer's takes the original first. All but ``_run_training`` and
    ``_evaluation_loop`` are in place for one call only.
    """

    _loop: TransformersLoop

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        checked = checked_options(**{"resume_data": not trainer.args.ignore_data_skip, **options})
        BaseGuard.__init__(self, TransformersLoop(trainer), checked)
        self._trainer = trainer
        self._is_open = False
        #: What is undone as soon as the Trainer has set itself up.
        self._setup = Patches()

    def check_arguments(self) -> None:
        trainer, reduction = self._trainer, self.options.loss_reduction
        if trainer.args.auto_find_batch_size:
            raise MemGuardError(
                "auto_find_batch_size=True starts training again with smaller batches after an OOM, while memguard "
                "finishes the batch. Set auto_find_batch_size=False."
            )
        if trainer.args.n_gpu > 1:
            raise MemGuardError(
                f"The Trainer would use nn.DataParallel on {trainer.args.n_gpu} GPUs, and memguard watches one GPU a "
                f"process. Launch with torchrun --nproc-per-node {trainer.args.n_gpu}, or set CUDA_VISIBLE_DEVICES=0."
            )
        if reduction not in ("auto", "sum") and (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func):
            raise MemGuardError(
                f"loss_reduction={reduction!r} could give a wrong gradient: the Trainer passes num_items_in_batch, and "
                'a loss that divides by it is a sum over micro-batches. Leave loss_reduction="auto". If the model '
                "ignores num_items_in_batch, you can set trainer.model_accepts_loss_kwargs = False instead."
            )

    # Training.

    def _run_training(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        self.check_arguments()
        with self._closing(), Patches() as patches, self._setup:
            self._setup.wrap(trainer, "get_train_dataloader", self._get_train_dataloader)
            self._setup.wrap(trainer, "_get_train_sampler", _get_train_sampler)
            patches.wrap(trainer.callback_handler, "on_train_begin", self._on_train_begin)
            patches.wrap(trainer.callback_handler, "on_epoch_begin", self._on_epoch_begin)
            patches.wrap(trainer.callback_handler, "on_step_end", self._on_step_end)
            for hook in ("on_epoch_end", "on_evaluate", "on_train_end"):
                patches.wrap(trainer.callback_handler, hook, self._between_passes)
            patches.wrap(trainer, "_save_checkpoint", self._between_passes)
            patches.wrap(trainer, "training_step", self._train_batch)
            patches.wrap(trainer, "log", self._log)
            for callback in trainer.callback_handler.callbacks:
                if any(base.__name__ in ("ProgressCallback", "PrinterCallback") for base in type(callback).__mro__):
                    patches.wrap(callback, "on_log", _print_without_metrics)
            patches.wrap(trainer, "_save_checkpoint", self._save_checkpoint)
            return original(*args, **kwargs)

    def _get_train_dataloader(self, original: Method) -> Any:
        loader = original()
        site = _site_of(loader, self)
        self._loop.has_sampler = site is not None
        if site is None:
            return loader
        if site.is_in_dataset and site.loader.batch_size is not None:
            raise _misplaced(site.sampler, "DataLoader(dataset, batch_size=None)")
        # The sampler resumes by itself. The Trainer would skip as many batches again as it had trained.
        self._setup.set(self._trainer.args, "ignore_data_skip", True)
        return SteeredLoader(site.loader, self, self._loop, self._trainer.args.seed)

    def _on_train_begin(self, original: Method, *args: Any) -> Any:
        """The model is wrapped, the optimizer is made, and a checkpoint's state is loaded."""
        loop, handler = self._loop, self._trainer.callback_handler
        self._setup.close()
        if isinstance(handler.train_dataloader, SteeredLoader):  # A callback's own pass is not training.
            handler.train_dataloader = handler.train_dataloader.loader
        loop.load_state_dict({})
        self._is_open = True
        if session := self._open("fit"):
            session.patches.wrap(self._trainer.accelerator, "backward", self._backward)
        if state := self._trainer.state.stateful_callbacks.pop(_STATE_KEY, None):
            if state["loop"]["step"] != loop.step:  # A run without a guard has copied it from an earlier checkpoint.
                state["sampler"] = None
            self.load_state_dict(state)
        if loop.step and loop.has_sampler and loop.rank == 0 and not (state and state["sampler"]):
            say("the checkpoint holds no place in the data, so the sampler starts from its first batch.")
        if session is not None:
            session.training_started()
        return original(*args)

    def _on_epoch_begin(self, original: Method, *args: Any) -> Any:
        self._loop.batch_idx = 0
        if self._session is not None and not self._loop.has_sampler:
            self._session.epoch_ended()
        return original(*args)

    def _between_passes(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        if self._session is not None:
            self._session.pass_ending()
        return original(*args, **kwargs)

    def _train_batch(self, original: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        step = TrainerStep(self._trainer, model, lambda batch: original(model, batch, *args, **kwargs))
        return self._train(inputs, step).loss

    def _backward(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        if self._session is not None:
            self._session.backward_started()
        return original(*args, **kwargs)

    def _on_step_end(self, original: Method, *args: Any) -> Any:
        if (session := self._session) is not None:  # Also after a step that fired no hook of the optimizer's.
            self._loop.after_update(None)
            session.end_step()
        return original(*args)

    def _log(self, original: Method, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "loss" in logs:
            logs.update(self._loop.metrics)
        return original(logs, *args, **kwargs)

    def _save_checkpoint(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        # Not a stateful callback: the Trainer restores one only on request, and then by making another.
        states = self._trainer.state.stateful_callbacks
        states[_STATE_KEY] = self.state_dict()
        try:
            return original(*args, **kwargs)
        finally:
            del states[_STATE_KEY]

    # Evaluation and prediction.

    def _evaluation_loop(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        with Patches() as patches:
            if not self._is_open:
                patches.enter_context(self._closing())
                self._is_open = True
                self._open("predict" if kwargs.get("description") == "Prediction" else "validate")
            patches.wrap(self._trainer, "prediction_step", self._prediction_step)
            return original(*args, **kwargs)

    def _prediction_step(
        self, original: Method, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """A step that returns its outputs, or generates, needs other memory. So it has its own stage."""
        step = PredictionStep(
            self._trainer, lambda batch: original(model, batch, prediction_loss_only, *args, **kwargs)
        )
        outputs = self._evaluate(inputs, step, "validate" if prediction_loss_only else "predict")
        if self._session is not None and not prediction_loss_only:
            self._session.pass_ending()  # The Trainer joins each batch's outputs to all before, on the device.
        return outputs

    # One call of the Trainer's is one run of the guard's.

    def _resume(self, *, reopens: bool = True) -> Any:
        return super()._resume(reopens=False)

    @contextmanager
    def _closing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise
        else:
            self.close()
        finally:
            self._is_open = False


class SteeredLoader:
    """What the Trainer iterates in place of a DataLoader with a memguard sampler. Each pass is the next epoch."""

    def __init__(self, loader: Any, guard: Guard, loop: TransformersLoop, seed: int) -> None:
        self.loader, self._guard, self._loop, self._seed = loader, guard, loop, seed
        self._passes = 0
        self._steps_at_start: deque[int] = deque(maxlen=3)

    def __iter__(self) -> Iterator[Any]:
        self._check_progress()
        is_empty = True
        for batch in self._next_pass():
            is_empty = False
            yield batch
        if is_empty and self._passes == 1:  # Resumed after an epoch's last batch. An empty epoch would end training.
            yield from self._next_pass()

    def _check_progress(self) -> None:
        """Older Trainers take no step on an epoch's last, short accumulation, and would go on for ever."""
        loop = self._loop
        self._steps_at_start.append(loop.step)
        if self._steps_at_start.count(loop.step) == 3:
            raise MemGuardError(
                f"Two epochs took no optimizer step, since the sampler puts all data in fewer than {loop.accumulation} "
                "batches. Lower gradient_accumulation_steps, or give the sampler a max_batch_size."
            )

    def _next_pass(self) -> Iterator[Any]:
        loop, site = self._loop, _site_of(self.loader, self._guard)
        assert site is not None
        if self._passes and not site.is_in_dataset:
            site.sampler.set_epoch(site.cores[0].epoch + 1)
        self._passes += 1
        with Patches() as patches:
            if self.loader.generator is None:
                # A DataLoader draws its workers' seed from the global generator, which a resumed run must not move.
                seed = np.random.SeedSequence([self._seed, loop.rank, loop.step]).generate_state(1)[0]
                patches.set(self.loader, "generator", torch.Generator().manual_seed(int(seed)))
            for batch in self._guard.batches(self.loader):
                patches.close()
                yield batch


def _site_of(loader: Any, guard: Guard) -> SamplerLocation | None:
    with Patches() as patches:
        return find_sampler(loader, guard.options.adopt_sampler, patches)


def _print_without_metrics(original: Method, *args: Any, logs: dict[str, Any], **kwargs: Any) -> Any:
    """The guard's metrics are for the loggers, and would fill each of the console's lines."""
    shown = {name: value for name, value in logs.items() if not name.startswith("memguard/")}
    return original(*args, logs=shown, **kwargs)


def _get_train_sampler(original: Method, *args: Any, **kwargs: Any) -> Any:
    sampler = original(*args, **kwargs)
    if isinstance(sampler, ResumableSampler):
        raise _misplaced(sampler, "a DataLoader with this sampler")
    return sampler


def _misplaced(sampler: Any, fix: str) -> MemGuardError:
    return MemGuardError(
        f"{sampler.core.config.name} makes whole batches, which the Trainer's own DataLoader would batch again. "
        f"Override get_train_dataloader to return {fix}, without accelerator.prepare()."
    )
