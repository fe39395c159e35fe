"""``guard_trainer``, for transformers' Trainer. It does not import transformers, which memguard does not depend on.

Each call of the Trainer's is one run of the guard. A method that stands in for one of the Trainer's takes the original
first. ``train`` and ``evaluation_loop`` stay wrapped, and all others only for the length of a call.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memguard.adapters.base import BaseGuard
from memguard.adapters.plain import Guard, InferenceStep
from memguard.adapters.plain_loop import PlainLoop
from memguard.batches.fields import IGNORED_LABEL
from memguard.diagnostics.reporter import BatchFacts
from memguard.errors import MemGuardError
from memguard.log import say
from memguard.options import checked_options
from memguard.patches import Patches, Wrapped
from memguard.private import transformers as private
from memguard.sampling.loaders import SamplerLocation, find_sampler
from memguard.sampling.samplers import ResumableSampler
from memguard.session import Session
from memguard.splitting.step import Result, StepAdapter
from memguard.updates import innermost

Method = Callable[..., Any]

#: Where the guard's state is among the ``stateful_callbacks`` of a checkpoint's ``trainer_state.json``.
_STATE_KEY = "memguard"
_MIXED_PRECISIONS = {"fp16": "16-mixed", "bf16": "bf16-mixed", "fp8": "transformer-engine"}
_WEIGHT_PRECISIONS = {torch.float16: "16-true", torch.bfloat16: "bf16-true", torch.float64: "64-true"}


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
    return TrainerGuard(trainer, options)


class TransformersLoop(PlainLoop):
    """The facts of one call of a Trainer, which replaces its model, optimizer and state in each ``train()``."""

    sets_epoch = runs_between_steps = True

    def __init__(self, trainer: Any, *, has_sampler: bool = False) -> None:
        optimizer = innermost(trainer.optimizer)
        super().__init__(trainer.model_wrapped, [optimizer] if hasattr(optimizer, "param_groups") else [])
        self._trainer, self.device, self.root_dir = trainer, trainer.args.device, Path(trainer.args.output_dir)
        self.steps_optimizers_itself = trainer.is_deepspeed_enabled
        dtype = next((p.dtype for p in self.module.parameters() if p.is_floating_point()), torch.float32)
        mixed = _MIXED_PRECISIONS.get(trainer.accelerator.mixed_precision)
        self.precision = mixed or _WEIGHT_PRECISIONS.get(dtype, "32-true")
        #: The training data come from a memguard sampler, whose epochs the Trainer cannot count.
        self.has_sampler = has_sampler
        #: The guard's figures for the latest optimizer step.
        self.metrics: dict[str, float] = {}

    @property
    def model(self) -> nn.Module:
        model: nn.Module = self._trainer.model_wrapped  # An evaluation may wrap it after it has begun.
        return model

    @property
    def step(self) -> int:
        return int(self._trainer.state.global_step)

    @property
    def epoch(self) -> int:
        return super().epoch if self.has_sampler else int(self._trainer.state.epoch or 0)

    @property
    def accumulation(self) -> int:
        return int(self._trainer.args.gradient_accumulation_steps)

    def step_name(self, stage: str) -> str:
        return "training_step" if stage == "train" else "prediction_step"

    def obstacle(self, stage: str) -> str | None:
        if self._trainer.is_deepspeed_enabled:
            return "DeepSpeed runs the step in its own way"
        name = self._trainer.args.optim
        if stage == "train" and name.endswith(("lomo", "layerwise")):
            return f"optim={getattr(name, 'value', name)!r} updates the weights during backward"
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step}

    def log_metrics(self, metrics: dict[str, float]) -> None:
        self.metrics = metrics


class TrainerGuard(Guard):
    """The guard of one Trainer. It is a ``Guard`` whose loop is the Trainer's."""

    _loop: TransformersLoop

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        BaseGuard.__init__(self, checked_options(**{"resume_data": not trainer.args.ignore_data_skip, **options}))
        self._trainer, self._loop = trainer, TransformersLoop(trainer)
        self._backward = lambda loss: trainer.accelerator.backward(loss)
        #: What is undone as soon as the Trainer has set itself up.
        self._setup = Patches()
        self._check_arguments()
        for name, wrapper in (("train", self._train), ("evaluation_loop", self._evaluate)):
            method = getattr(trainer, name)
            setattr(trainer, name, Wrapped(method.__wrapped__ if type(method) is Wrapped else method, wrapper))

    def _check_arguments(self) -> None:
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

    def _reopen(self) -> None:
        """Only the Trainer's calls open a run."""

    # Training.

    def _train(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        trainer, handler = self._trainer, self._trainer.callback_handler
        self._check_arguments()
        with self, Patches() as patches, self._setup:
            self._setup.wrap(trainer, "get_train_dataloader", self._get_train_dataloader)
            self._setup.wrap(trainer, private.TRAIN_SAMPLER, _get_train_sampler)
            patches.wrap(handler, "on_train_begin", self._on_train_begin)
            return original(*args, **kwargs)

    def _get_train_dataloader(self, original: Method) -> Any:
        if (location := _location_of(loader := original(), self)) is None:
            return loader
        if location.is_in_dataset and location.loader.batch_size is not None:
            raise _misplaced(location.sampler, "DataLoader(dataset, batch_size=None)")
        # The sampler resumes by itself. The Trainer would skip as many batches again as it had trained.
        self._setup.set(self._trainer.args, "ignore_data_skip", True)
        return SteeredLoader(location.loader, self, self._trainer)

    def _on_train_begin(self, original: Method, *args: Any) -> Any:
        """The model is wrapped, the optimizer is made, and a checkpoint's state is loaded."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        self._setup.close()
        if has_sampler := isinstance(handler.train_dataloader, SteeredLoader):  # A callback's own pass is no training.
            handler.train_dataloader = handler.train_dataloader.loader
        self._loop = loop = TransformersLoop(trainer, has_sampler=has_sampler)
        session = self._open_run("fit")
        if state := trainer.state.stateful_callbacks.pop(_STATE_KEY, None):
            if state["loop"]["step"] != loop.step:  # A run without a guard has copied it from an earlier checkpoint.
                state["sampler"] = None
            self.load_state_dict(state)
        if loop.step and has_sampler and loop.rank == 0 and not (state and state["sampler"]):
            say("the checkpoint holds no place in the data, so the sampler starts from its first batch.")
        if session is not None:
            self._follow_training(session)
        return original(*args)

    def _follow_training(self, session: Session) -> None:
        trainer, handler, loop = self._trainer, self._trainer.callback_handler, self._loop

        def tell(target: object, name: str, event: Callable[[], object]) -> None:
            def before(original: Method, *args: Any, **kwargs: Any) -> Any:
                event()
                return original(*args, **kwargs)

            session.patches.wrap(target, name, before)

        def begin_epoch() -> None:
            loop.batch_idx = 0
            if not loop.has_sampler:
                session.epoch_ended()

        def end_step() -> None:
            loop.after_update(None)  # Also after a step that fired no hook of the optimizer's.
            session.end_step()
            correct_epoch()

        def correct_epoch() -> None:
            if loop.has_sampler:  # The Trainer sets it after each update, as if a pass were max_steps long.
                trainer.state.epoch = loop.epoch + (self.epoch_progress or 0.0)

        tell(handler, "on_epoch_begin", begin_epoch)
        session.patches.wrap(trainer, "training_step", self._training_step)
        tell(trainer.accelerator, "backward", session.backward_started)
        tell(handler, "on_step_end", end_step)
        tell(handler, "on_epoch_end", correct_epoch)  # Older Trainers may end a pass with no update.
        for hook in ("on_epoch_end", "on_evaluate", "on_train_end"):
            tell(handler, hook, session.pass_ending)
        session.patches.wrap(trainer, private.SAVE_CHECKPOINT, partial(self._save_checkpoint, session))
        session.patches.wrap(trainer, "log", self._log)
        for callback in handler.callbacks:
            if any(base.__name__ in ("ProgressCallback", "PrinterCallback") for base in type(callback).__mro__):
                session.patches.wrap(callback, "on_log", _print_without_metrics)
        if loop.has_sampler:
            SamplerThroughput(trainer, self, session.patches)
        self._start_training(session)

    def _training_step(self, original: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        step = TrainerStep(self._trainer, model, lambda batch: original(model, batch, *args, **kwargs))
        return self._run(BatchFacts("train", inputs), step).loss

    def _log(self, original: Method, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "loss" in logs:
            logs.update(self._loop.metrics)
        return original(logs, *args, **kwargs)

    def _save_checkpoint(self, session: Session, original: Method, *args: Any, **kwargs: Any) -> Any:
        session.pass_ending()
        # Not a stateful callback: the Trainer restores one only on request, and then by making another.
        states = self._trainer.state.stateful_callbacks
        states[_STATE_KEY] = self.state_dict()
        try:
            return original(*args, **kwargs)
        finally:
            del states[_STATE_KEY]

    # Evaluation and prediction.

    def _evaluate(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        """Inside ``train()``, it is a part of that run."""
        with nullcontext() if self._session else self, Patches() as patches:
            if self._session is None:
                self._loop = TransformersLoop(self._trainer)
                self._open_run("predict" if kwargs.get("description") == "Prediction" else "validate")
            patches.wrap(self._trainer, "prediction_step", self._prediction_step)
            return original(*args, **kwargs)

    def _prediction_step(
        self, original: Method, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """A step that returns its outputs, or generates, needs other memory. So it has its own stage."""
        trainer = self._trainer
        step = InferenceStep(lambda batch: original(model, batch, prediction_loss_only, *args, **kwargs))
        step.pad_id = _pad_token_id(trainer)
        # In training such a loss is a sum, since it is divided by the whole batch's count. Here it counts for itself.
        step.follows_loss_reduction = not (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func)
        outputs = self._run(BatchFacts("validate" if prediction_loss_only else "predict", inputs), step).outputs
        if self._session is not None and not prediction_loss_only:
            self._session.pass_ending()  # The Trainer joins each batch's outputs to all before, on the device.
        return outputs


class TrainerStep(StepAdapter):
    """``step(batch)`` runs to its end, and its call of ``accelerator.backward`` goes to the splitter.

    Every micro-batch gets the whole accumulation's ``num_items_in_batch``. A loss that divides by it is then a sum
    over examples, and one that ignores it stays a mean. A model's signature does not tell which; trial runs do.
    """

    def __init__(self, trainer: Any, model: Any, step: Callable[[Any], Any]) -> None:
        self._trainer, self._model, self._step = trainer, model, step
        self._backward, self._backward_options = trainer.accelerator.backward, dict[str, Any]()

    def prepare(self) -> None:
        """The step begins so. After an evaluation, a schedule-free optimizer then moves the weights."""
        self._model.train()
        if callable(train := getattr(self._trainer.optimizer, "train", None)):
            train()

    def run(self, batch: Any, backward: Callable[[Tensor | None], None]) -> Result:
        calls: list[None] = []

        def send_to_splitter(loss: Tensor, **options: Any) -> None:
            self._backward_options = options
            calls.append(None)
            backward(loss)

        with Patches() as patches:
            patches.set(self._trainer.accelerator, "backward", send_to_splitter)
            loss = self._step(batch)
        if not calls:
            backward(None)
        return Result(None, loss)

    def run_whole(self, batch: Any, on_backward: Callable[[], None] = lambda: None) -> Result:
        return Result(None, self._step(batch))

    def backward(self, loss: Tensor) -> None:
        self._backward(loss, **self._backward_options)


class SteeredLoader:
    """What the Trainer iterates in place of a DataLoader with a memguard sampler. Each pass is the next epoch."""

    def __init__(self, loader: Any, guard: Guard, trainer: Any) -> None:
        self.loader, self._guard, self._trainer = loader, guard, trainer
        #: The Trainer's count of steps when each of the latest passes began.
        self._steps_at_start: deque[int] = deque(maxlen=3)

    def __iter__(self) -> Iterator[Any]:
        starts, is_empty = self._steps_at_start, True
        starts.append(step := self._trainer.state.global_step)
        if starts.count(step) == 3:  # Older Trainers take no step on an epoch's last, short accumulation.
            raise MemGuardError(
                "Two epochs took no optimizer step, since the sampler puts all data in fewer than "
                f"{self._trainer.args.gradient_accumulation_steps} batches. Lower gradient_accumulation_steps, or give "
                "the sampler a max_batch_size."
            )
        for batch in self._pass(is_next_epoch=len(starts) > 1):
            is_empty = False
            yield batch
        if is_empty and len(starts) == 1:  # Resumed after an epoch's last batch. An empty epoch would end training.
            yield from self._pass(is_next_epoch=True)

    def _pass(self, *, is_next_epoch: bool) -> Iterator[Any]:
        args, location = self._trainer.args, _location_of(self.loader, self._guard)
        if is_next_epoch and location is not None and not location.is_in_dataset:
            location.sampler.set_epoch(location.cores[0].epoch + 1)
        with Patches() as patches:
            if self.loader.generator is None:
                # A DataLoader draws its workers' seed from the global generator, which a resumed run must not move.
                seeds = np.random.SeedSequence([args.seed, args.process_index, self._trainer.state.global_step])
                patches.set(self.loader, "generator", torch.Generator().manual_seed(int(seeds.generate_state(1)[0])))
            for batch in self._guard.batches(self.loader):
                patches.close()
                yield batch


class SamplerThroughput:
    """Corrects the examples a second, which the Trainer works out from batches of one size."""

    def __init__(self, trainer: Any, guard: Guard, patches: Patches) -> None:
        self._trainer, self._guard = trainer, guard
        #: This rank's count before this call of ``train()``, and that of all ranks since.
        self._examples_before, self._examples = guard.stats.examples, 0
        patches.wrap(trainer, "store_flos", self._sum_examples)
        patches.wrap(trainer, "log", self._log)

    def _sum_examples(self, original: Method) -> None:
        """``store_flos`` is a collective itself, just before the last log. One rank may call ``log`` alone."""
        original()
        own = torch.tensor(self._guard.stats.examples - self._examples_before, device=self._trainer.args.device)
        self._examples = int(self._trainer.accelerator.reduce(own, "sum"))

    def _log(self, original: Method, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "train_samples_per_second" in logs and logs.get("train_runtime"):
            logs["train_samples_per_second"] = round(self._examples / logs["train_runtime"], 3)
        return original(logs, *args, **kwargs)


def _location_of(loader: Any, guard: Guard) -> SamplerLocation | None:
    with Patches() as patches:
        return find_sampler(loader, guard.options.adopt_sampler, patches)


def _print_without_metrics(original: Method, *args: Any, logs: dict[str, Any], **kwargs: Any) -> Any:
    """The guard's metrics are for the loggers, and would fill each of the console's lines."""
    hidden = {name: logs.pop(name) for name in list(logs) if name.startswith("memguard/")}
    try:
        return original(*args, logs=logs, **kwargs)  # Not a copy: it takes total_flos out, for the caller too.
    finally:
        logs.update(hidden)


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


def _pad_token_id(trainer: Any) -> int:
    """What ``generate`` puts after a sequence that has ended."""
    for name in ("pad_token_id", "eos_token_id") if getattr(trainer.args, "predict_with_generate", False) else ():
        token = private.generation_options(trainer).get(name, getattr(trainer.model.generation_config, name))
        if token is not None:
            return int(np.ravel(token)[0])
    return IGNORED_LABEL
