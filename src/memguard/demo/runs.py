"""The demo's three runs: under a cap without the guard, under the same cap with it, and with room to spare."""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import pytorch_lightning as pl
import torch
from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

from memguard.adapters.lightning.callback import MemGuard
from memguard.batches.tensors import tensors_in
from memguard.demo.corpus import NamedBatches
from memguard.demo.model import SmallTransducer, make_model
from memguard.formats.runlog import Stats
from memguard.memory.choose import open_meter
from memguard.memory.meter import Meter
from memguard.sampling.cuts import MemoryBucketingSampler
from memguard.units import GIB

EPOCHS = 3
MAX_DURATION = 60
_SAMPLING: dict[str, Any] = {"max_duration": MAX_DURATION, "num_buckets": 4, "shuffle": True}


class Tally(pl.Callback):
    """Keeps its own account of what was trained, from what ``training_step`` returned."""

    def __init__(self, report: Callable[[str], None]) -> None:
        #: The ids in each batch, and how often the model was called.
        self.batches: list[list[str]] = []
        self.calls = 0
        #: The mean of each epoch.
        self.losses: list[float] = []
        self._step_losses: list[float] = []
        self._report = report

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        pl_module.encode.register_forward_pre_hook(self._count_call)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if outputs:
            self.batches.append(outputs["ids"])
            self._step_losses.append(float(outputs["loss"]))

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        losses, self._step_losses = self._step_losses, []
        self.losses.append(fmean(losses))
        self._report(f"epoch {len(self.losses)} of {EPOCHS}: {len(losses)} steps, loss {self.losses[-1]:.2f} a token")

    def _count_call(self, *_: Any) -> None:
        self.calls += 1


def measure_limit(cuts: CutSet, device: torch.device) -> int:
    """The memory that training takes on half of a batch. On a GPU that includes the CUDA context, whatever its size."""
    first = next(iter(MemoryBucketingSampler(cuts, **_SAMPLING)))
    half = NamedBatches()[first.subset(first=len(first) // 2)]
    whole_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 64 * GIB
    with _capped(device, whole_bytes) as meter:
        model = make_model().to(device)
        optimizer = model.configure_optimizers()
        meter.adopt(model.parameters())
        meter.reset_peak()
        with meter.watching(tensors_in(half)):
            model.training_step(model.transfer_batch_to_device(half, device, 0), 0)["loss"].backward()
            optimizer.step()
        reading = meter.read()
        return reading.peak_allocated_bytes + meter.gpu(reading.reserved_bytes).outside_bytes


def train_unguarded(cuts: CutSet, device: torch.device, limit_bytes: int) -> tuple[int, str] | None:
    """The step at which it ran out of memory, and the error. None if it finished."""
    model, trainer = make_model(), _trainer(device, EPOCHS)
    with _capped(device, limit_bytes) as meter:
        meter.adopt(model.parameters())
        try:
            with meter.watching(()):
                trainer.fit(model, _loader(DynamicBucketingSampler(cuts, **_SAMPLING)))
        except torch.OutOfMemoryError as error:
            return trainer.global_step, str(error)
    return None


def train_guarded(
    cuts: CutSet, device: torch.device, limit_bytes: int, folder: Path, tally: Tally
) -> tuple[torch.Tensor, Stats]:
    """The weights, and the guard's counts."""
    gc.collect()  # The failed run's tensors are held by its traceback's cycles.
    model, guard = make_model(), MemGuard(memory_limit=limit_bytes, dump_dir=folder)
    _trainer(device, EPOCHS, guard, tally).fit(model, _loader(MemoryBucketingSampler(cuts, **_SAMPLING)))
    return _weights(model), guard.stats


def train_with_room(cuts: CutSet, device: torch.device, batches: list[list[str]]) -> torch.Tensor:
    """The weights after those batches, with no cap and no guard."""
    model, by_id = make_model(), {cut.id: cut for cut in cuts}
    _trainer(device, 1).fit(model, _loader([CutSet.from_cuts(map(by_id.get, ids)) for ids in batches]))
    return _weights(model)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    logger = logging.getLogger("pytorch_lightning")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _capped(device: torch.device, limit_bytes: int) -> closing[Meter]:
    meter = open_meter(device, limit_bytes)
    assert meter is not None
    return closing(meter)


def _weights(model: SmallTransducer) -> torch.Tensor:
    return parameters_to_vector(model.parameters()).detach().cpu()


def _loader(sampler: Any) -> DataLoader[Any]:
    return DataLoader(NamedBatches(), sampler=sampler, batch_size=None)


def _trainer(device: torch.device, epochs: int, *callbacks: Any) -> pl.Trainer:
    return pl.Trainer(
        accelerator=device.type,
        devices=1,
        max_epochs=epochs,
        callbacks=list(callbacks),
        use_distributed_sampler=False,
        barebones=True,
    )
