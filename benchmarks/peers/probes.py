"""Callbacks that time an arm, and that cap and measure one that has no guard."""

import time
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import pytorch_lightning as pl
import torch

from memguard.memory.meter import Meter


class Timeline(pl.Callback):
    """Times from the end of each step to the end of the next, so that loading counts. It never waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self.ids: list[list[str]] = []
        self._on_cuda = device.type == "cuda"
        self._marks: list[Any] = []

    def on_train_start(self, *_: Any) -> None:
        self._mark()

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.ids.append(batch["ids"])
        self._mark()

    def seconds(self) -> list[float]:
        if not self._on_cuda:
            return [end - start for start, end in pairwise(self._marks)]
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self._marks)]

    def _mark(self) -> None:
        if self._on_cuda:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())


class Deadline(pl.Callback):
    """Ends a stretch once the steps past its first ``after_steps`` have taken ``seconds``."""

    def __init__(self, seconds: float, after_steps: int) -> None:
        self._seconds, self._after_steps = seconds, after_steps
        self._started = 0.0

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step <= self._after_steps:
            self._started = time.monotonic()
        elif time.monotonic() - self._started >= self._seconds:
            trainer.should_stop = True


class Cap(pl.Callback):
    """Keeps a peer under the cap that the guard would have, and measures its peaks as the guard does."""

    def __init__(self, meter: Meter) -> None:
        #: By step: the share of the card that was in use at the peak.
        self.shares: dict[int, float] = {}
        self._meter = meter
        self._step = ExitStack()

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._meter.adopt(module.parameters())

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        self._meter.reset_peak()
        self._step.enter_context(self._meter.watching(filter(torch.is_tensor, batch.values())))

    def on_train_batch_end(self, *_: Any) -> None:
        self._step.close()
        reading = self._meter.read()
        card = self._meter.gpu(reading.reserved_bytes)
        self.shares[len(self.shares)] = 1 - (card.usable_bytes - reading.peak_allocated_bytes) / card.capacity_bytes

    def on_exception(self, *_: Any) -> None:
        self._step.close()
