"""On simulated times, in which cuDNN's kernel takes ``planning`` seconds more on a new shape."""

import random
from contextlib import ExitStack

import pytest
import torch

from memguard.diagnostics.attention import AttentionTuner
from memguard.diagnostics.notices import Notices
from memguard.diagnostics.pace import Pace


def simulate(folder, *, is_on, planning, saving=0.0):
    """Returns whether the kernel was on at the end."""
    rng, pace, seen = random.Random(0), Pace(), set()
    with ExitStack() as undo:
        tuner = AttentionTuner(Notices(folder, 0, 1), undo, is_on=is_on)
        for _ in range(60):
            work, has_kernel = rng.randrange(50, 100), torch.backends.cuda.cudnn_sdp_enabled()
            seconds = 0.002 * work * (1 - saving * has_kernel) + planning * (has_kernel and work not in seen)
            pace.add(seconds, work, is_new_shape=work not in seen, retried=False)
            tuner.add(seconds, work, pace)
            seen.add(work)
        was_on = torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
    return was_on


@pytest.fixture(autouse=True)
def _kernel_is_on():
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(True)
    yield
    torch.backends.cuda.enable_cudnn_sdp(was_on)


@pytest.mark.parametrize(("planning", "saving", "stays_on"), [(0.3, 0.0, False), (0.01, 0.2, True), (0.0, 0.0, True)])
def test_the_kernel_is_left_off_only_if_that_is_faster(tmp_path, capsys, planning, saving, stays_on):
    assert simulate(tmp_path, is_on=True, planning=planning, saving=saving) is stays_on
    assert ("turned cuDNN's attention kernel off" in capsys.readouterr().out) is not stays_on


@pytest.mark.parametrize(("planning", "notices"), [(0.3, 1), (0.005, 0)])
def test_without_the_option_a_high_cost_is_named_once_with_its_fix(tmp_path, capsys, planning, notices):
    assert simulate(tmp_path, is_on=False, planning=planning)
    assert capsys.readouterr().out.count("enable_cudnn_sdp(False)") == notices
