"""A process for each measurement, so that none inherits another's kernel caches, allocator or dead CUDA context."""

import gc
import logging
import multiprocessing
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import Any, TypeVar

import torch

from memguard.memory.cpu import CpuMeter

T = TypeVar("T")


class Isolation:
    """Forks where it can, which saves each process the imports. The caller must therefore never start CUDA."""

    def __init__(self, device: torch.device, log: Path) -> None:
        self._log = log
        self._context: BaseContext = multiprocessing.get_context("fork")
        try:
            self.card = self.run(_card_name, device)
        except RuntimeError:  # Some import started CUDA, which does not survive a fork.
            self._context = multiprocessing.get_context("spawn")
            self.card = self.run(_card_name, device)

    def run(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        with ProcessPoolExecutor(1, mp_context=self._context) as pool:
            return pool.submit(_quietly, partial(function, *args, **kwargs), self._log).result()


def _quietly(work: Callable[[], T], log: Path) -> T:
    gc.freeze()  # Or a collection would walk the corpus in the middle of some arm's step.
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    with log.open("a") as file, redirect_stdout(file):
        os.dup2(file.fileno(), 2)  # For each OOM inside torchaudio's loss, torch writes a C++ backtrace there.
        return work()


def _card_name(device: torch.device) -> str:
    if device.type == "cpu":
        return CpuMeter.name
    if not torch.cuda.is_available():
        raise ValueError("There is no GPU here. Give --tiny to run on the CPU.")
    return torch.cuda.get_device_name(device)
