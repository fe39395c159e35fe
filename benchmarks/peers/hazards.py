"""What befalls a hostile run, and when."""

import multiprocessing
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pytorch_lightning as pl
import torch

from memguard.units import MIB

CORRUPT, NEIGHBOUR, UNFREEZE = HAZARDS = ("corrupt", "neighbour", "unfreeze")
#: Each phase, and the share of the run at which it ends.
PHASES = {
    "start": 0.1,
    "calm": 0.2,
    "neighbour": 0.35,
    "neighbour leaving": 0.4,
    "calm again": 0.5,
    "unfreezing": 0.6,
    "unfrozen": 1.0,
}

_CHUNK_BYTES = 256 * MIB
_POLL_SECONDS, _ARRIVAL_SECONDS = 0.01, 3


class Neighbour:
    """A second process on the GPU. It takes a third, or as much of that as comes free, for as long as it is asked."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._is_wanted, self._is_over = multiprocessing.RawValue("b", 0), multiprocessing.RawValue("b", 0)
        self._most_share = multiprocessing.RawValue("d", 0.0)

    @property
    def most_share(self) -> float:
        return self._most_share.value

    def want(self, is_wanted: bool) -> None:
        """As it arrives, the run empties its cache and waits. Else the neighbour would get only the crumbs."""
        is_arriving, self._is_wanted.value = is_wanted and not self._is_wanted.value, is_wanted
        if is_arriving and torch.cuda.is_initialized():
            torch.cuda.empty_cache()
            deadline = time.monotonic() + _ARRIVAL_SECONDS
            while self.most_share < 1 / 3 and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)

    @contextmanager
    def running(self, most_seconds: float) -> Iterator[None]:
        """Enter before this process starts CUDA, which would not survive the fork."""
        process = multiprocessing.Process(target=self._live, args=(most_seconds,), daemon=True)
        process.start()
        try:
            yield
        finally:
            self._is_over.value = True
            process.join(timeout=30)

    def _live(self, most_seconds: float) -> None:
        deadline, parent = time.monotonic() + most_seconds, multiprocessing.parent_process()
        assert parent is not None
        _, total_bytes = torch.cuda.mem_get_info()  # Makes the context now, while the GPU has room for it.
        capacity_bytes = min(self._limit_bytes, total_bytes)
        # Under a cap, the part of the GPU beyond it has to be filled before the run feels anything.
        beyond_bytes = total_bytes - capacity_bytes
        chunks: list[torch.Tensor] = []
        while not self._is_over.value and time.monotonic() < deadline and parent.is_alive():
            if self._is_wanted.value:
                with suppress(torch.OutOfMemoryError):
                    while len(chunks) * _CHUNK_BYTES < beyond_bytes + capacity_bytes / 3:
                        chunks.append(torch.empty(_CHUNK_BYTES, dtype=torch.uint8, device="cuda"))
                share = (len(chunks) * _CHUNK_BYTES - beyond_bytes) / capacity_bytes
                self._most_share.value = max(self._most_share.value, share)
            elif chunks:
                chunks.clear()
                torch.cuda.empty_cache()
            time.sleep(_POLL_SECONDS)


class Ballast:
    """The CPU meter sees no other process, so there a tensor of this one's stands in for it."""

    def __init__(self, limit_bytes: int) -> None:
        self.most_share = 0.0
        self._limit_bytes = limit_bytes
        self._tensor: torch.Tensor | None = None

    def want(self, is_wanted: bool) -> None:
        if not is_wanted:
            self._tensor = None
        elif self._tensor is None:
            self._tensor = torch.empty(self._limit_bytes // 3, dtype=torch.uint8)
            self.most_share = 1 / 3


class Script(pl.Callback):
    """Takes a run through ``PHASES``: by its steps if the Trainer has a number of them, and else by the clock."""

    def __init__(self, hazards: Collection[str], neighbour: Neighbour | Ballast, seconds: float) -> None:
        #: The phase of each step that began.
        self.phases: list[str] = []
        self._hazards, self._neighbour, self._seconds = hazards, neighbour, seconds
        self._started = 0.0

    def on_train_start(self, *_: Any) -> None:
        self._started = time.monotonic()

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, *_: Any) -> None:
        if trainer.max_steps > 0:
            progress = trainer.global_step / trainer.max_steps
        else:
            progress = trainer.strategy.broadcast((time.monotonic() - self._started) / self._seconds)
        phase = next((name for name, end in PHASES.items() if progress < end), "unfrozen")
        self.phases.append(phase)
        self._neighbour.want(NEIGHBOUR in self._hazards and phase == "neighbour")
        optimizer = trainer.optimizers[0]
        if UNFREEZE in self._hazards and progress >= PHASES["calm again"] and len(optimizer.param_groups) == 1:
            frozen = [weight for weight in module.parameters() if not weight.requires_grad]
            optimizer.add_param_group({"params": [weight.requires_grad_() for weight in frozen]})
        if progress >= 1:
            trainer.should_stop = True
