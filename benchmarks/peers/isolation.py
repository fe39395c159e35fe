"""A process for each measurement, so that none inherits another's kernel caches, allocator or dead CUDA context."""

import gc
import logging
import multiprocessing
import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from memguard.memory.cpu import CpuMeter

T = TypeVar("T")


class Isolation:
    """Forks, which saves each process the imports. The caller must therefore never start CUDA."""

    def __init__(self, device: torch.device, log: Path) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        self._log = log
        self.gpu = self.run(_gpu_name, device)

    def run(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        return self.run_together(partial(function, *args, **kwargs))[0]

    def run_together(self, *works: Callable[[], T]) -> list[T]:
        with ProcessPoolExecutor(len(works), multiprocessing.get_context("fork"), _end_with_parent) as pool:
            return list(pool.map(partial(_quietly, log=self._log), works))


def _end_with_parent() -> None:
    """A Trainer handles SIGTERM itself, and its process would then wait for more work and keep its memory."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    threading.Thread(target=lambda: parent.join() or os._exit(1), daemon=True).start()


def _quietly(work: Callable[[], T], log: Path) -> T:
    gc.freeze()  # Or a collection would walk the corpus in the middle of some arm's step.
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.simplefilter("ignore")
    with log.open("a", buffering=1) as file, redirect_stdout(file), redirect_stderr(file):
        os.dup2(file.fileno(), 2)  # For each OOM inside torchaudio's loss, torch writes a C++ backtrace there.
        return work()


def _gpu_name(device: torch.device) -> str:
    if device.type == "cpu":
        return CpuMeter.name
    if not torch.cuda.is_available():
        raise ValueError("There is no GPU here. Give --tiny to run on the CPU.")
    return torch.cuda.get_device_name(device)
