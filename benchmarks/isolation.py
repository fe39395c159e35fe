"""A process for each measurement, so that none inherits another's kernel caches, allocator or dead CUDA context."""

import gc
import logging
import multiprocessing
import os
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch

T = TypeVar("T")
#: Sends a report to the parent, and waits for the next turn.
Pause = Callable[[Any], None]

_FORK = multiprocessing.get_context("fork")


class Isolation:
    """Runs work in forks, which saves each process the imports. The caller must therefore never start CUDA."""

    def __init__(self, device: torch.device, log: Path) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        self._log = log
        self.gpu = self.run(_gpu_name, device)

    def run(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        return self.run_together(partial(function, *args, **kwargs))[0]

    def run_together(self, *works: Callable[[], T]) -> list[T]:
        with ProcessPoolExecutor(len(works), _FORK, _end_with_parent) as pool:
            return list(pool.map(partial(_quietly, log=self._log), works))

    def in_turns(self, work: Callable[[Pause], object]) -> "Turns":
        return Turns(work, self._log)


class Turns:
    """A process that starts at once, and from its first pause on runs only when it is told to.

    If it has died, waiting for it raises ``EOFError``, and the log says why.
    """

    def __init__(self, work: Callable[[Pause], object], log: Path) -> None:
        self._pipe, theirs = _FORK.Pipe()
        self._scratch = tempfile.TemporaryDirectory()
        work = partial(_take_turns, work, theirs, self._scratch.name)
        self._process = _FORK.Process(target=_quietly, args=(work, log))
        self._process.start()
        theirs.close()

    def wait(self) -> Any:
        """Until its next pause. Returns what it reports there."""
        return self._pipe.recv()

    def turn(self) -> Any:
        with suppress(BrokenPipeError):
            self._pipe.send(None)
        return self.wait()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._scratch.cleanup()


def _take_turns(work: Callable[[Pause], object], parent: Connection, scratch: str) -> None:
    def pause(report: Any) -> None:
        parent.send(report)
        parent.recv()

    _end_with_parent()
    tempfile.tempdir = scratch  # It is killed in a pause, and cannot clean up.
    try:
        work(pause)
    except Exception:
        traceback.print_exc()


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
        return "CPU meter"
    if not torch.cuda.is_available():
        raise ValueError("There is no GPU here. Give --tiny to run on the CPU.")
    return torch.cuda.get_device_name(device)
