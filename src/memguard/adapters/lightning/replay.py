"""A real Trainer, stopped inside a step, in which that step can be run as often as is needed.

A step may log, read its trainer or rely on autocast, and only Lightning can give it all of those.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from memguard.formats.incident import Incident
from memguard.patches import Patches
from memguard.tools.replay.bench import Bench, ReplayError

HOOKS = {"train": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
_STEPS_LEFT = 100_000  # For schedules that are built on trainer.estimated_stepping_batches.


class _Done(Exception):
    """Leaves the Trainer's loop before it updates a weight."""


class LightningBench(Bench):
    clears_gradients_late = True

    def __init__(self, module: Any, incident: Incident, precision: str) -> None:
        self._lightning = _package_of(module)
        if incident.stage not in HOOKS:
            raise ReplayError(f"the dump's stage is {incident.stage!r}, which has no step to run.")
        super().__init__(module, incident)
        self._precision = precision
        self.trainer: Any = None
        self._step: Callable[[Any], Any]

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return list(self.trainer.optimizers)

    def run(self, batch: Any, work: Callable[[], None]) -> None:
        stage = self._incident.stage
        method, hook = "fit" if stage == "train" else stage, HOOKS[stage]

        def intercept(step: Callable[..., Any], first: Any, *rest: Any) -> None:
            index, loader_index = self._incident.batch_idx, self._incident.dataloader_idx
            if isinstance(first, Iterator):
                self._step = lambda part: step(iter([(part, index, 0)]))
            else:
                self._step = lambda part: step(part, *[index, loader_index][: len(rest)])
            work()
            raise _Done

        with Patches() as patches, warnings.catch_warnings(), suppress(_Done):
            self._silence(patches)
            self.trainer = self._new_trainer()
            # A dump's batch has been through the transfer hooks already, and each attempt moves its own copy.
            patches.set(self.module, "on_before_batch_transfer", lambda batch, *_, **__: batch)
            patches.set(self.trainer.strategy, "batch_to_device", lambda batch, *_, **__: batch)
            patches.set(self.module, "configure_callbacks", list)
            patches.wrap(self.trainer.strategy, hook, intercept)
            loader: DataLoader[Any] = DataLoader([None], batch_size=None, collate_fn=lambda _: batch)  # type: ignore[arg-type]
            getattr(self.trainer, method)(
                self.module, loader if self._incident.dataloader_idx is None else [loader] * 2
            )
            raise ReplayError(f"Lightning never called the model's {hook}.")

    def to_device(self, batch: Any) -> Any:
        module, batch = self.module, self.trainer.precision_plugin.convert_input(batch)
        if type(module).transfer_batch_to_device is self._lightning.LightningModule.transfer_batch_to_device:
            batch = super().to_device(batch)
        else:
            batch = module.transfer_batch_to_device(batch, self.device, 0)
        return module.on_after_batch_transfer(batch, 0) if self._incident.phase == "transfer" else batch

    def forward(self, batch: Any) -> torch.Tensor | None:
        output = self._step(batch)
        if self._incident.stage != "train" or not self.module.automatic_optimization:
            return None
        loss: torch.Tensor | None = output["loss"] if isinstance(output, dict) else output
        return loss

    def backward(self, loss: torch.Tensor) -> None:
        self.trainer.strategy.backward(loss, next(iter(self.trainer.optimizers), None))

    def update(self, optimizer: Optimizer) -> None:
        optimizer.step(lambda: 0.0)  # Lightning gives every optimizer a closure.

    def _new_trainer(self) -> Any:
        incident, lightning = self._incident, self._lightning
        environments = import_module(f"{lightning.__name__}.plugins.environments")
        # These two properties have no setter, and a model's behaviour may depend on them.
        clock = {"global_step": incident.step, "current_epoch": incident.epoch}
        try:
            return type("Trainer", (lightning.Trainer,), clock)(
                accelerator=self.device.type,
                devices=1,
                precision=self._precision,
                plugins=[environments.LightningEnvironment()],  # One process, even in a SLURM job.
                max_epochs=-1,
                max_steps=incident.step + _STEPS_LEFT,
                limit_val_batches=1 if incident.stage == "validate" else 0,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
        except ValueError as error:
            raise ReplayError(str(error)) from None

    def _silence(self, patches: Patches) -> None:
        """Lightning's advice on workers and loggers is about a Trainer that the user did not make."""
        warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning")
        patches.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.INFO)


def _package_of(module: object) -> Any:
    """``pytorch_lightning`` or ``lightning.pytorch``, since a Trainer takes only its own package's modules."""
    for base in type(module).__mro__:
        if base.__name__ == "LightningModule" and base.__module__.endswith(".core.module"):
            return import_module(base.__module__.removesuffix(".core.module"))
    raise ReplayError.of_factory(module)
