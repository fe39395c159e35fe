"""The scenarios at their small size, under the CPU meter."""

import os
import re
import subprocess
import sys

import pytest
import torch

from examples.scenarios import many_short, memory_steps_up, model_too_large, uneven_speed
from examples.scenarios.common import ON_CUDA, events
from memguard import load_dump

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_CUDA, reason="with a CUDA device the scenarios run at full size")]


def counts(out, rank=0):
    (end,) = events(out, "end", rank)
    return end["ooms"], end["recomputes"] + end["offloads"], end["skipped_examples"]


def test_each_step_up_is_named_and_the_target_holds(tmp_path):
    memory_steps_up.run(tmp_path)

    notices = events(tmp_path, "notice")
    assert list(dict.fromkeys(notice["kind"] for notice in notices)) == [
        "new_shape",
        "validation",
        "leak",
        "smaller_batches",
    ]
    steps = events(tmp_path, "step")
    shares = [step["batch_peak_bytes"] / step["capacity_bytes"] for step in steps]
    assert max(shares[:20]) < 0.5
    assert 0.8 < max(shares) < 0.87
    most_need_bytes = max(step["batch_peak_bytes"] - step["resting_bytes"] for step in steps)
    assert steps[-1]["resting_bytes"] + most_need_bytes > 0.9 * steps[-1]["capacity_bytes"], "no need to shrink"
    assert counts(tmp_path) == (0, 0, 0)


def test_one_rank_skips_the_long_transcript_and_the_other_goes_on(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "examples.scenarios.long_transcript", "--out", tmp_path]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=pytestconfig.rootpath, env=env, capture_output=True, text=True, timeout=150)

    assert done.returncode == 0, done.stderr
    assert "the ranks' weights are identical: True" in done.stdout
    (oom,) = events(tmp_path, "oom")
    dump = load_dump(tmp_path / "memguard" / oom["dump"])
    assert oom["cause"] == "outlier"
    assert [dump.batch["ids"][row] for row in dump.diagnosis.culprits] == ["cut-340"]
    assert counts(tmp_path, 0)[2] == 1
    assert [skip["examples"][0]["id"] for skip in events(tmp_path, "skip")] == ["cut-340"]
    assert counts(tmp_path, 1) == (0, 0, 0)
    assert len(events(tmp_path, "step", 0)) == len(events(tmp_path, "step", 1)) > oom["step"] + 1


def test_a_model_too_large_is_explained_and_trains_with_its_state_on_the_host(tmp_path):
    model_too_large.run(tmp_path)

    (moved,) = events(tmp_path, "notice")
    assert re.search(r"state stays on the host. .* now takes .* over 3 GPUs", moved["text"])
    assert events(tmp_path, "oom") == []
    (end,) = events(tmp_path, "end")
    assert (end["steps"], end["skipped_examples"], end["failed"]) == (8, 0, False)


def test_only_the_batches_of_many_short_examples_are_capped(tmp_path):
    many_short.run(tmp_path)

    ooms = events(tmp_path, "oom")
    assert {oom["cause"] for oom in ooms} == {"many_short"}
    assert ooms[0]["step"] >= 10
    (short, *long), usual = events(tmp_path, "plan")[-1]["after"], events(tmp_path, "sampler")[0]["buckets"]["usual"]
    allowed = [many_short.MAX_FRAMES // frames for frames, _ in usual]
    assert short < 0.6 * allowed[0]
    assert long == allowed[1:]
    assert sum(step["signature"]["batch_size"] for step in events(tmp_path, "step")) == 1700
    assert counts(tmp_path)[1] >= len(ooms)
    assert counts(tmp_path)[2] == 0


def test_shapes_are_timed_and_a_timeout_is_not_retried(tmp_path):
    with torch.backends.cudnn.flags():  # The Trainer leaves benchmark on.
        lines = uneven_speed.run(tmp_path)

    assert sum("ms at first, then" in line for line in lines) == len(uneven_speed.LENGTHS)
    assert [notice["kind"] for notice in events(tmp_path, "notice")] == ["cudnn_benchmark"]
    assert [oom["cause"] for oom in events(tmp_path, "oom")] == ["not_oom"]
    assert lines[-1].endswith("timed out=1")
    assert counts(tmp_path) == (0, 0, 0)
