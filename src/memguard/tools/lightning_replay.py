"""The loop for replaying a LightningModule: a real Trainer, stopped inside a step.

A step may log, read its trainer or rely on autocast, and only Lightning can give it all of those.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from torch.utils.data import DataLoader

from memguard.errors import MemGuardError
from memguard.formats.dump import Dump
from memguard.formats.incident import Incident
from memguard.memory.choose import default_device
from memguard.patches import Patches
from memguard.tools.replay import ModelStep, to_default_device, wrong_factory

_HOOKS = {"train": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
_STEPS_LEFT = 100_000  # For schedules that are built on trainer.estimated_stepping_batches.


class _Done(Exception):
    """Leaves the Trainer's loop before it updates a weight."""


def lightning_loop(module: Any, dump: Dump, precision: str, work: Callable[[ModelStep], None]) -> None:
    """Call ``work`` in place of the step of the dump's stage."""
    lightning, incident = _package_of(module), dump.incident
    if incident.stage not in _HOOKS:
        raise MemGuardError(f"the dump's stage is {incident.stage!r}, which has no step to run.")
    method, hook = "fit" if incident.stage == "train" else incident.stage, _HOOKS[incident.stage]

    def to_device(batch: Any) -> Any:
        batch = trainer.precision_plugin.convert_input(batch)
        if type(module).transfer_batch_to_device is lightning.LightningModule.transfer_batch_to_device:
            batch = to_default_device(batch)
        else:
            batch = module.transfer_batch_to_device(batch, default_device(), 0)
        return module.on_after_batch_transfer(batch, 0) if incident.phase == "transfer" else batch

    def intercept(step: Callable[..., Any], first: Any, *rest: Any) -> None:
        def forward(batch: Any) -> Any:
            if isinstance(first, Iterator):
                output = step(iter([(batch, incident.batch_idx, 0)]))
            else:
                output = step(batch, *[incident.batch_idx, incident.dataloader_idx][: len(rest)])
            if incident.stage != "train" or not module.automatic_optimization:
                return None
            return output["loss"] if isinstance(output, dict) else output

        model_step = ModelStep(
            module,
            trainer.optimizers,
            forward,
            backward=lambda loss: trainer.strategy.backward(loss, next(iter(trainer.optimizers), None)),
            update=lambda optimizer: optimizer.step(lambda: 0.0),  # Lightning gives every optimizer a closure.
            to_device=to_device,
            clears_gradients_late=True,
        )
        work(model_step)
        raise _Done

    with Patches() as patches, warnings.catch_warnings(), suppress(_Done):
        # Lightning's advice on workers and loggers is about a Trainer that the user did not make.
        warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning")
        patches.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.INFO)
        trainer = _trainer(lightning, incident, precision)
        # A dump's batch has been through the transfer hooks already, and each trial moves its own copy.
        patches.set(module, "on_before_batch_transfer", lambda batch, *_, **__: batch)
        patches.set(trainer.strategy, "batch_to_device", lambda batch, *_, **__: batch)
        patches.set(module, "configure_callbacks", list)
        patches.wrap(trainer.strategy, hook, intercept)
        loader: DataLoader[Any] = DataLoader([None], batch_size=None, collate_fn=lambda _: dump.batch)  # type: ignore[arg-type]
        getattr(trainer, method)(module, loader if incident.dataloader_idx is None else [loader] * 2)
        raise MemGuardError(f"Lightning never called the model's {hook}.")


def _trainer(lightning: Any, incident: Incident, precision: str) -> Any:
    environments = import_module(f"{lightning.__name__}.plugins.environments")
    # These two properties have no setter, and a model's behaviour may depend on them.
    clock = {"global_step": incident.step, "current_epoch": incident.epoch}
    try:
        return type("Trainer", (lightning.Trainer,), clock)(
            accelerator=default_device().type,
            devices=1,
            precision=precision,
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
        raise MemGuardError(str(error)) from None


def _package_of(module: object) -> Any:
    """``pytorch_lightning`` or ``lightning.pytorch``, since a Trainer takes only its own package's modules."""
    for base in type(module).__mro__:
        if base.__name__ == "LightningModule" and base.__module__.endswith(".core.module"):
            return import_module(base.__module__.removesuffix(".core.module"))
    raise wrong_factory(module)
