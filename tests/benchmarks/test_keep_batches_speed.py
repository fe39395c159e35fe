import json

import numpy as np
import pytest

from benchmarks import keep_batches, loss_curves

pytestmark = pytest.mark.slow


def test_the_cuts_by_hand_hold_each_example_once():
    lengths = np.array([[10, 1], [40, 2], [20, 3], [30, 4], [15, 5]])
    assert [rows.tolist() for rows in keep_batches.in_order(2)(lengths)] == [[0, 1], [2, 3], [4]]
    assert [rows.tolist() for rows in keep_batches.sorted_first(2)(lengths)] == [[1, 3], [2, 4], [0]]
    assert [rows.tolist() for rows in keep_batches.under_cap(60)(lengths)] == [[1], [3, 2], [4, 0]]


def test_the_speech_lm_passes_the_gradient_check_and_every_arm_is_timed(capsys):
    keep_batches.main(["--tiny", "speechlm-ami"])
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert list(result["speed_ups"]) == ["fixed", "sorted", "token_cap", "bucketed"]
    assert (result["memguard_ooms"], len(result["memguard"]["seconds"])) == (0, keep_batches.TIMED)
    assert min(result["memguard"]["microbatches"]) > 1


def test_a_speed_up_is_over_the_batches_that_both_arms_timed():
    assert keep_batches.speed_up({"seconds": [1.0, 2.0, 50.0]}, {"seconds": [4.0, 2.0]}) == 2


def test_the_loss_curves_agree(tmp_path, capsys):
    loss_curves.main([str(tmp_path / "curves.png"), "--tiny"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["largest_difference"] < 1e-4
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
