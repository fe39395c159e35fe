"""What a Trainer tells the guard about its loop."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from memguard.adapters.lightning.counters import Counters
from memguard.loop import Loop

#: Each stage's step.
HOOKS = {"train": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
_KNOWN_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")


class LightningLoop(Loop):
    sets_epoch = True
    phase_before_step = "transfer"

    def __init__(self) -> None:
        self.trainer: Any = None
        #: Lightning has begun the batch in hand, and not yet counted it as a logging step.
        self.is_in_batch = False
        #: Where schedulers follow the data: their steps in an epoch, and those that they have made.
        self.epoch_steps = self.scheduler_steps = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(LightningLoop())

    @property
    def model(self) -> nn.Module:
        model: nn.Module = self.trainer.strategy.model
        return model

    @property
    def module(self) -> nn.Module:
        module: nn.Module = self.trainer.lightning_module
        return module

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return list(self.trainer.optimizers) if self.trainer.state.fn == "fit" else ()

    @property
    def steps_optimizers_itself(self) -> bool:  # type: ignore[override]
        return not self.trainer.lightning_module.automatic_optimization

    @property
    def opaque(self) -> tuple[type, ...]:
        return (type(self.trainer),)

    @property
    def device(self) -> torch.device:
        device: torch.device = self.trainer.strategy.root_device
        return device

    @property
    def rank(self) -> int:
        return int(self.trainer.global_rank)

    @property
    def world_size(self) -> int:
        return int(self.trainer.world_size)

    @property
    def root_dir(self) -> Path:
        root = str(self.trainer.default_root_dir)
        return Path("." if "://" in root else root)

    @property
    def step(self) -> int:
        return int(self.trainer.global_step)

    @property
    def epoch(self) -> int:
        return int(self.trainer.current_epoch)

    @property
    def batch_idx(self) -> int:
        return int(self.trainer.fit_loop.epoch_loop.batch_idx)

    @property
    def precision(self) -> str:
        return str(self.trainer.precision)

    @property
    def accumulation(self) -> int:
        return int(self.trainer.accumulate_grad_batches)

    @property
    def is_last_batch(self) -> bool:
        return bool(self.trainer.is_last_batch) or self.is_at_batch_limit

    @property
    def is_at_batch_limit(self) -> bool:
        return bool(self.batch_idx + 1 >= self.trainer.num_training_batches)

    @property
    def has_one_epoch(self) -> bool:
        return bool(self.trainer.max_epochs == 1)

    def will_use_gradients(self, *, is_epoch_over: bool = False) -> bool:
        return not is_epoch_over

    def counters(self, *, is_epoch_over: bool = False) -> Counters:
        loop = self.trainer.fit_loop.epoch_loop
        progress, logging_step = loop.batch_progress, loop._batches_that_stepped + self.is_in_batch
        is_last_batch = self.is_in_batch and self.is_last_batch
        counters = Counters(self.epoch, progress.current.ready, progress.total.ready, logging_step, is_last_batch)
        return counters.at_next_epoch() if is_epoch_over else counters

    def state_dict(self) -> dict[str, Any]:
        return {"epoch_steps": self.epoch_steps, "scheduler_steps": self.scheduler_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch_steps, self.scheduler_steps = state.get("epoch_steps", 0), state.get("scheduler_steps", 0)

    def is_combined(self, batch: Any) -> bool:
        loader = getattr(self.trainer._active_loop, "_combined_loader", None)
        if loader is None or loader._mode == "sequential" or len(loader.flattened) < 2:
            return False
        loaders = loader.iterables  # A hook may have made another batch of theirs.
        is_alike = type(batch) is type(loaders) and len(batch) == len(loaders)
        return is_alike and (not isinstance(batch, Mapping) or batch.keys() == loaders.keys())

    def step_name(self, stage: str) -> str:
        return HOOKS[stage]

    def obstacle(self, stage: str) -> str | None:
        module, strategy, hook = self.trainer.lightning_module, self.trainer.strategy, HOOKS[stage]
        # By name, because the classes exist once in each Lightning package. A subclass passes if it leaves the step be.
        cls = type(strategy)
        known = next((base for base in cls.__mro__ if base.__name__ in _KNOWN_STRATEGIES), None)
        if known is None or any(getattr(cls, name) is not getattr(known, name) for name in ("backward", hook)):
            return f"{cls.__name__} runs the step in its own way"
        if self.takes_iterator(stage):
            return f"{hook} takes dataloader_iter, and fetches its own batches"
        if strategy.model is not module and not isinstance(strategy.model, DistributedDataParallel):
            return f"the model is wrapped in {type(strategy.model).__name__}"
        if stage == "train" and self.trainer.fit_loop.epoch_loop.automatic_optimization._skip_backward:
            return "weight averaging is updating BatchNorm"
        if stage == "train" and not module.automatic_optimization:
            return "with manual optimization the step itself updates the weights"
        return None

    def takes_iterator(self, stage: str) -> bool:
        return "dataloader_iter" in inspect.signature(getattr(self.module, HOOKS[stage])).parameters

    def log_metrics(self, metrics: dict[str, float]) -> None:
        trainer = self.trainer
        if (
            trainer.loggers
            and trainer._logger_connector.should_update_logs
            and not trainer.fit_loop._should_accumulate()
        ):
            for logger in trainer.loggers:
                logger.log_metrics(dict(metrics), step=trainer.fit_loop.epoch_loop._batches_that_stepped)
