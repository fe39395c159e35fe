"""Running a function in real processes, joined on the loopback interface, with a timeout."""

import multiprocessing
import os
import pickle
import socket
import sys
import time
import traceback
import warnings
from dataclasses import dataclass
from datetime import timedelta

import pytest
import torch

from tests.toy import pl

TIMEOUT_SECONDS = 120
TIMEOUT = timedelta(seconds=TIMEOUT_SECONDS)

# The server imports torch and the rest once, and each rank is a quick fork of it.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.ranks", "tests.preload"])


@dataclass
class Outcome:
    value: object
    error: str | None
    output: str


def ddp(world_size=2, **options):
    options = {"process_group_backend": "gloo", "timeout": TIMEOUT, **options}
    return {"strategy": pl.strategies.DDPStrategy(**options), "devices": world_size}


def ddp_across_hosts(accelerator="cuda", world_size=2, **options):
    """The Trainer's options for ranks that were started with ``as_hosts``. On a GPU they use NCCL."""
    options = {"process_group_backend": "nccl" if accelerator == "cuda" else "gloo", **options}
    return ddp(1, **options) | {"accelerator": accelerator, "num_nodes": world_size}


def run_ranks(function, folder, *args, world_size=2, may_fail=False, as_hosts=False):
    """Call ``function(rank, folder, *args)`` on each rank. A rank that outlasts the timeout fails the test.

    With ``as_hosts`` each rank claims to be a host of its own. NCCL then lets them share one GPU, and joins them by
    sockets. Cap each rank's memory, or one starves the other.
    """
    torch.cuda.empty_cache()  # What earlier tests left in this process is of no use to the ranks.
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ranks = range(world_size)
    processes = [
        _context.Process(target=_main, args=(function, rank, world_size, port, folder, args, as_hosts))
        for rank in ranks
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + TIMEOUT_SECONDS
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    hung = [process for process in processes if process.is_alive()]
    for process in hung:
        process.kill()
    outputs = [(folder / f"rank{rank}.txt").read_text() for rank in ranks]
    if hung:
        pytest.fail("A rank hung.\n" + "\n".join(outputs))
    outcomes = []
    for rank, process in enumerate(processes):
        result = folder / f"rank{rank}.pickle"
        value, error = pickle.loads(result.read_bytes()) if result.exists() else (None, f"exit {process.exitcode}")
        result.unlink(missing_ok=True)
        outcomes.append(Outcome(value, error, outputs[rank]))
    if not may_fail and any(outcome.error for outcome in outcomes):
        pytest.fail("\n".join(f"{outcome.output}\n{outcome.error}" for outcome in outcomes))
    return outcomes


def _main(function, rank, world_size, port, folder, args, as_hosts):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE=str(world_size))
    if as_hosts:
        os.environ.update(LOCAL_RANK="0", NODE_RANK=str(rank), NCCL_HOSTID=f"host{rank}")
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    with (folder / f"rank{rank}.txt").open("w", buffering=1) as output:
        sys.stdout = sys.stderr = output
        try:
            result = function(rank, folder, *args), None
        except Exception:
            result = None, traceback.format_exc()
    (folder / f"rank{rank}.pickle").write_bytes(pickle.dumps(result))
    os._exit(0)  # At once, as a crash would, so that a peer that waits for this rank finds out.
