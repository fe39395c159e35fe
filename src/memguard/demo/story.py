"""The demo's three runs, and its check of all that it says of them.

The first is under a cap without the guard, the second under the same cap with it, and the third has room to spare.
"""

import gc
import logging
import shlex
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import pytorch_lightning as pl
import rich
import torch
from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

from memguard.adapters.lightning import MemGuard
from memguard.batches.tensors import tensors_in
from memguard.demo.model import MadeUpSpeech, SmallTransducer, make_model
from memguard.errors import MemGuardError
from memguard.formats import runlog
from memguard.formats.files import DUMP_PATTERN
from memguard.log import plain
from memguard.memory.choose import default_device, open_meter
from memguard.memory.meter import Meter
from memguard.patches import Patches
from memguard.sampling.cuts import MemoryBucketingSampler
from memguard.units import GIB, counted, format_bytes

_CUTS, _EPOCHS, _MAX_DURATION = 400, 3, 60
_SAMPLING: dict[str, Any] = {"max_duration": _MAX_DURATION, "num_buckets": 4, "shuffle": True}
_MARKER = ".memguard-demo"


class Tally(pl.Callback):
    """An account of what was trained that owes nothing to the guard: it is from what ``training_step`` returned."""

    def __init__(self) -> None:
        #: The ids in each batch, how often the model was called, and each epoch's losses.
        self.batches: list[list[str]] = []
        self.calls = 0
        self.losses: list[list[float]] = [[] for _ in range(_EPOCHS)]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        pl_module.encode.register_forward_pre_hook(lambda *_: setattr(self, "calls", self.calls + 1))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if outputs:
            self.batches.append(outputs["ids"])
            self.losses[trainer.current_epoch].append(float(outputs["loss"]))

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        losses = self.losses[trainer.current_epoch]
        _show(f"epoch {trainer.current_epoch + 1} of {_EPOCHS}: {len(losses)} steps, loss {fmean(losses):.2f} a token")


@contextmanager
def _quiet_libraries() -> Iterator[None]:
    logger = logging.getLogger("pytorch_lightning")
    with Patches() as patches, warnings.catch_warnings():
        patches.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        warnings.simplefilter("ignore")
        yield


@_quiet_libraries()
def tell(folder: Path) -> None:
    """Raises ``MemGuardError`` if the runs do not go as the demo says they do."""
    _clear(folder)
    device, speech, tally = default_device(), MadeUpSpeech(_CUTS), Tally()
    limit_bytes, cuts = _measure_limit(speech, device), speech.cuts
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    _show(f"Training a small transducer on {len(cuts)} Lhotse cuts of made-up speech, on {where}.")
    _show(f"Memory is capped at {format_bytes(limit_bytes)}, too little for max_duration={_MAX_DURATION}.")

    _heading("Without memguard")
    _show(_die_unguarded(speech, limit_bytes), "red")
    gc.collect()  # The failed run's tensors are held by its traceback's cycles.

    _heading("With MemGuard and MemoryBucketingSampler")
    guard = MemGuard(memory_limit=limit_bytes, dump_dir=folder)
    weights = _fit(make_model(), speech, MemoryBucketingSampler(cuts, **_SAMPLING), _EPOCHS, guard, tally)
    same_batches = [CutSet.from_cuts(cuts[name] for name in ids) for ids in tally.batches]
    dumps, (first, *_, last) = sorted(folder.glob(DUMP_PATTERN)), map(fmean, tally.losses)
    claims = {
        "rescue a batch": guard.stats.offloads > 0,
        "call the model once for each batch": tally.calls == len(tally.batches),
        "end with the weights of a run with room": torch.equal(weights, _fit(make_model(), speech, same_batches, 1)),
        "save a dump": bool(dumps),
        "shrink its batches": guard.stats.plan_changes > 0,
        "train every cut once an epoch": Counter(chain(*tally.batches)) == Counter([*cuts.ids] * _EPOCHS),
        "lower its loss": last < first,
    }
    if false := [claim for claim, is_true in claims.items() if not is_true]:
        raise MemGuardError(f"the guarded run did not {' or '.join(false)}.")
    _show(
        f"Finished, with {counted(guard.stats.offloads, 'batch', 'batches')} rescued. The model was called "
        f"{tally.calls} times for {len(tally.batches)} batches. All {len(cuts)} cuts were trained exactly once in each "
        f"of {_EPOCHS} epochs, and the loss fell from {first:.2f} to {last:.2f}.",
        "green",
    )
    _heading("The same batches, with no cap and no guard")
    _show(f"All {len(weights):,} weights are identical to the guarded run's, bit for bit.", "green")
    _heading("Try next")
    replay = ["replay", dumps[0], "--model", "memguard.demo.model:make_model"]
    for command in (["inspect", folder], ["report", folder], replay, ["export", folder]):
        _show(f"  memguard {shlex.join(map(str, command))}")


def _clear(folder: Path) -> None:
    """Remove what an earlier demo left, but never the evidence of a real run."""
    earlier = [*folder.glob(DUMP_PATTERN), *folder.glob(runlog.PATTERN)]
    if earlier and not (folder / _MARKER).exists():
        raise FileExistsError(f"{folder} holds the log or dumps of a run that was not a demo. Give another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()
    for path in earlier:
        path.unlink()


def _measure_limit(speech: MadeUpSpeech, device: torch.device) -> int:
    """The memory that training takes on half of a batch. On a GPU that includes the CUDA context, whatever its size."""
    first = next(iter(MemoryBucketingSampler(speech.cuts, **_SAMPLING)))
    half, model = speech[first.subset(first=len(first) // 2)], make_model()
    whole_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 64 * GIB
    with _capped(model, whole_bytes) as meter, meter.watching(tensors_in(half)):
        meter.reset_peak()
        model.to(device).training_step(model.transfer_batch_to_device(half, device, 0), 0)["loss"].backward()
        model.configure_optimizers().step()
        reading = meter.read()
        return reading.peak_allocated_bytes + meter.gpu(reading.reserved_bytes).outside_bytes


def _die_unguarded(speech: MadeUpSpeech, limit_bytes: int) -> str:
    """Returns how it died."""
    model, sampler = make_model(), DynamicBucketingSampler(speech.cuts, **_SAMPLING)
    try:
        with _capped(model, limit_bytes) as meter, meter.watching(()):
            _fit(model, speech, sampler, _EPOCHS)
    except torch.OutOfMemoryError as error:
        return f"Died at step {model.global_step}. torch.OutOfMemoryError: {'. '.join(str(error).split('. ')[:2])}."
    raise MemGuardError("the unguarded run did not run out of memory.")


def _capped(model: SmallTransducer, limit_bytes: int) -> closing[Meter]:
    meter = open_meter(default_device(), limit_bytes)
    assert meter is not None
    meter.adopt(model.parameters())
    return closing(meter)


def _fit(model: SmallTransducer, speech: MadeUpSpeech, sampler: Any, epochs: int, *callbacks: Any) -> torch.Tensor:
    """Returns the weights."""
    alone: dict[str, Any] = {"accelerator": default_device().type, "devices": 1, "use_distributed_sampler": False}
    trainer = pl.Trainer(max_epochs=epochs, callbacks=list(callbacks), barebones=True, **alone)
    trainer.fit(model, DataLoader(speech, sampler=sampler, batch_size=None))
    return parameters_to_vector(model.parameters()).detach().cpu()


def _heading(text: str) -> None:
    _show("")
    _show(text, "bold underline")


def _show(text: str, style: str = "") -> None:
    rich.get_console().print(plain(text, style), soft_wrap=True)
