"""On simulated times, in which cuDNN's kernel takes ``planning`` seconds more on a new shape."""

import random
from contextlib import ExitStack

import pytest
import torch

from memguard.diagnostics.notices import Notices
from memguard.diagnostics.pace import AttentionTuner, Pace


def simulate(folder, *, is_on, planning, saving=0.0):
    """Returns whether each step had the kernel. Batches grow at first, and times are noisy and come two steps late."""
    rng, pace, seen, steps, kernels = random.Random(0), Pace(), set(), [], []
    with ExitStack() as undo:
        tuner = AttentionTuner(Notices(folder, 0, 1), undo, is_on=is_on)
        for count in range(80):
            work, has_kernel = min(4 * count + 4, rng.randrange(50, 100)), torch.backends.cuda.cudnn_sdp_enabled()
            seconds = max(0.05, 0.002 * work * (1 - saving * has_kernel)) * rng.uniform(0.9, 1.1)
            steps.append((seconds + planning * (has_kernel and work not in seen), work, work not in seen))
            seen.add(work)
            kernels.append(has_kernel)
            if tuner.is_tuning:
                tuner.end_step(count)
            if count >= 2:
                seconds, work, is_new = steps[count - 2]
                pace.add(seconds, work, is_new_shape=is_new, retried=False)
                tuner.add(count - 2, seconds, work, pace)
    assert torch.backends.cuda.cudnn_sdp_enabled() is kernels[0]
    return kernels


@pytest.fixture(autouse=True)
def _kernel_is_on():
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(True)
    yield
    torch.backends.cuda.enable_cudnn_sdp(was_on)


@pytest.mark.parametrize(
    ("planning", "saving", "stays_on"), [(0.3, 0, False), (0.03, 0, False), (0.005, 0.2, True), (0, 0, True)]
)
def test_the_kernel_is_left_off_only_if_that_is_faster(tmp_path, capsys, planning, saving, stays_on):
    assert simulate(tmp_path, is_on=True, planning=planning, saving=saving)[-20:] == [stays_on] * 20
    assert ("turned cuDNN's attention kernel off" in capsys.readouterr().out) is not stays_on


def test_a_far_slower_kernel_gets_few_steps(tmp_path):
    assert sum(simulate(tmp_path, is_on=True, planning=0.3)) <= 5


@pytest.mark.parametrize("is_on", [False, True])
def test_a_kernel_that_the_user_turned_off_stays_off(tmp_path, capsys, is_on):
    torch.backends.cuda.enable_cudnn_sdp(False)
    assert not any(simulate(tmp_path, is_on=is_on, planning=0, saving=0.5))
    assert not capsys.readouterr().out


@pytest.mark.parametrize(("planning", "notices"), [(0.3, 1), (0.005, 0)])
def test_without_the_option_a_high_cost_is_named_once_with_its_fix(tmp_path, capsys, planning, notices):
    assert all(simulate(tmp_path, is_on=False, planning=planning))
    assert capsys.readouterr().out.count("enable_cudnn_sdp(False)") == notices
