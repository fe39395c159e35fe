"""Running a script in a process of its own, with and without ``memguard run``."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import torch

import memguard

PATHS = [Path(memguard.__file__).parents[1], Path(__file__).parents[2]]
MEMGUARD_RUN = (sys.executable, "-m", "memguard", "run")


def start(folder, *command, paths=()):
    variables = {"PYTHONPATH": os.pathsep.join(map(str, [*paths, *PATHS])), "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=folder, env=os.environ | variables, start_new_session=True, **pipes)


def run(folder, *command, code=0, paths=()):
    """Returns what it printed."""
    with start(folder, *command, paths=paths) as process:
        try:
            output = process.communicate(timeout=120)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on to its ranks.
            raise
    assert process.returncode == code, output
    return output


def write(folder, text, name="train.py"):
    (folder / name).write_text(dedent(text))
    return name


def final_stats(folder, rank=0):
    last = json.loads((folder / "memguard" / f"run-rank{rank}.jsonl").read_text().splitlines()[-1])
    assert last["event"] == "end"
    return last


def compare(folder, limit, *command):
    """The command saves its weights in ``weights.pt``. Under ``limit`` it must save those of an unguarded run."""
    run(folder, sys.executable, *command)
    expected = torch.load(folder / "weights.pt")
    (folder / "weights.pt").unlink()
    output = run(folder, *MEMGUARD_RUN, "--memory-limit", limit, *command)
    torch.testing.assert_close(torch.load(folder / "weights.pt"), expected, rtol=0, atol=0)
    return output
