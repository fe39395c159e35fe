"""What a transformers Trainer tells the guard about its loop."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from memguard.adapters.plain.loop import PlainLoop
from memguard.updates import innermost

_MIXED_PRECISIONS = {"fp16": "16-mixed", "bf16": "bf16-mixed", "fp8": "transformer-engine"}
_WEIGHT_PRECISIONS = {torch.float16: "16-true", torch.bfloat16: "bf16-true", torch.float64: "64-true"}


class TransformersLoop(PlainLoop):
    """The Trainer replaces its model, optimizer and state in each ``train()``, so none of them is kept here."""

    sets_epoch = True
    runs_between_steps = True

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer.model, None, lambda loss: trainer.accelerator.backward(loss))
        self.trainer = trainer
        #: The training data come from a memguard sampler, whose epochs the Trainer cannot count.
        self.has_sampler = False
        #: The guard's figures for the latest optimizer step.
        self.metrics: dict[str, float] = {}

    @property
    def model(self) -> nn.Module:
        model: nn.Module = self.trainer.model_wrapped
        return model

    @property
    def ddp(self) -> DistributedDataParallel | None:
        return next((layer for layer in self._wrappers() if isinstance(layer, DistributedDataParallel)), None)

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        optimizer = innermost(self.trainer.optimizer)
        return [optimizer] if hasattr(optimizer, "param_groups") else []

    @property
    def steps_optimizers_itself(self) -> bool:  # type: ignore[override]
        return bool(self.trainer.is_deepspeed_enabled)

    @property
    def device(self) -> torch.device:
        device: torch.device = self.trainer.args.device
        return device

    @property
    def root_dir(self) -> Path:
        return Path(self.trainer.args.output_dir)

    @property
    def step(self) -> int:
        return int(self.trainer.state.global_step)

    @property
    def epoch(self) -> int:
        return super().epoch if self.has_sampler else int(self.trainer.state.epoch or 0)

    @property
    def precision(self) -> str:
        dtype = next((p.dtype for p in self.module.parameters() if p.is_floating_point()), torch.float32)
        mixed = _MIXED_PRECISIONS.get(self.trainer.accelerator.mixed_precision)
        return mixed or _WEIGHT_PRECISIONS.get(dtype, "32-true")

    @property
    def accumulation(self) -> int:
        return int(self.trainer.args.gradient_accumulation_steps)

    def step_name(self, stage: str) -> str:
        return "training_step" if stage == "train" else "prediction_step"

    def obstacle(self, stage: str) -> str | None:
        if self.trainer.is_deepspeed_enabled:
            return "DeepSpeed runs the step in its own way"
        name = self.trainer.args.optim
        if stage == "train" and name.endswith(("lomo", "layerwise")):
            return f"optim={getattr(name, 'value', name)!r} updates the weights during backward"
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step}

    def log_metrics(self, metrics: dict[str, float]) -> None:
        self.metrics = metrics
