"""One training run, written as a user would for each of memguard's four interfaces.

A framework is imported when its loop is first used, and memguard only in a guarded run, so that start-up can be timed.
"""

import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import memguard

Batch = dict[str, Tensor]
Options = dict[str, Any]


class Mixed(nn.Module):
    """A network in bf16 on a GPU, with its loss in a dict as transformers' Trainer wants it."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.device = network, next(network.parameters()).device

    def forward(self, **batch: Tensor) -> dict[str, Tensor]:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            return {"loss": self.network(**batch)}


@dataclass
class Job:
    """What to train, whichever loop does it."""

    model: Mixed
    optimizer: torch.optim.Optimizer
    loader: DataLoader[Any]
    #: How many batches to train, which is a multiple of ``accumulation``.
    batches: int
    accumulation: int = 1
    #: Called with the guard, or with None, when a batch and its update are done.
    after_batch: Callable[[Any], object] = lambda guard: None


def train(interface: str, job: Job, options: Options | None) -> None:
    """Under a guard with these ``options``, or with None unguarded."""
    with tempfile.TemporaryDirectory() as folder:
        INTERFACES[interface](job, None if options is None else {"dump_dir": folder, **options})


def _plain(job: Job, options: Options | None) -> None:
    if options is None:
        return _loop(job, None, job.loader, _backward)
    with memguard.Guard(job.model, job.optimizer, **options) as guard:
        return _loop(job, guard, guard.batches(job.loader), guard.backward)


def _script(job: Job, options: Options | None) -> None:
    """``protect`` is what ``memguard run`` calls in the script's process."""
    with nullcontext() if options is None else memguard.protect(**options) as guard:
        _loop(job, guard, job.loader, _backward)


def _loop(job: Job, guard: Any, batches: Any, backward: Callable[..., object]) -> None:
    def compute_loss(batch: Batch) -> Tensor:
        return job.model(**batch)["loss"]

    for count, batch in enumerate(islice(batches, job.batches), 1):
        backward({name: tensor.to(job.model.device) for name, tensor in batch.items()}, compute_loss)
        if count % job.accumulation == 0:
            job.optimizer.step()
            job.optimizer.zero_grad()
        job.after_batch(guard)


def _backward(batch: Batch, compute_loss: Callable[[Batch], Tensor]) -> None:
    compute_loss(batch).backward()


def _lightning(job: Job, options: Options | None) -> None:
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = job.model

        def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
            self.log("loss", loss := self.model(**batch)["loss"], batch_size=1)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return job.optimizer

    guard = None if options is None else memguard.MemGuard(**options)
    marks = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: job.after_batch(guard))
    pl.Trainer(
        accelerator=job.model.device.type,
        devices=1,
        strategy=leave_on_device(job.model.device),
        max_steps=job.batches // job.accumulation,
        accumulate_grad_batches=job.accumulation,
        callbacks=[marks] if guard is None else [guard, marks],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), job.loader)


def leave_on_device(device: torch.device) -> Any:
    """A strategy of Lightning's that does not end by moving the model and its optimizer to the host, for seconds."""
    from pytorch_lightning.strategies import SingleDeviceStrategy

    class LeaveOnDevice(SingleDeviceStrategy):
        def teardown(self) -> None:
            pass

    return LeaveOnDevice(device)


def _transformers(job: Job, options: Options | None) -> None:
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    class WithLoader(Trainer):
        def get_train_dataloader(self) -> DataLoader[Any]:
            return job.loader

    class Marks(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            job.after_batch(guard)

        on_substep_end = on_step_end

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=job.model.device.type == "cpu",
            max_steps=job.batches // job.accumulation,
            gradient_accumulation_steps=job.accumulation,
            max_grad_norm=0,
            lr_scheduler_type="constant",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = WithLoader(job.model, arguments, optimizers=(job.optimizer, None), callbacks=[Marks()])
        trainer.remove_callback(PrinterCallback)
        guard = None if options is None else memguard.guard_trainer(trainer, **options)
        trainer.train()


INTERFACES = {"plain": _plain, "run": _script, "transformers": _transformers, "lightning": _lightning}
#: What a script has imported before it makes a guard. Any optimizer imports ``torch._dynamo``.
IMPORTS = {
    "plain": "torch._dynamo",
    "run": "torch._dynamo",
    "transformers": "transformers.trainer",
    "lightning": "pytorch_lightning",
}
