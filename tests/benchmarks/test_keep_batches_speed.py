import json

import numpy as np
import pytest

from benchmarks import keep_batches, loss_curves

pytestmark = pytest.mark.slow


def test_the_cuts_by_hand_hold_each_example_once():
    lengths = np.array([[10, 1], [40, 2], [20, 3], [30, 4], [15, 5]])
    assert [rows.tolist() for rows in keep_batches.in_order(2)(lengths)] == [[0, 1], [2, 3], [4]]
    assert [rows.tolist() for rows in keep_batches.under_cap(60)(lengths)] == [[1], [3, 2], [4, 0]]


def test_the_speech_lm_is_split_and_a_batch_norm_conformer_is_not(capsys):
    options = ["--tiny", "--batches=3", "--batchnorm-batches=2", "--baseline-batches=2"]
    keep_batches.main([*options, "speechlm-ami", "ctc-librispeech-batchnorm"])
    split, whole = (json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith("{"))
    assert (list(split["speed_ups"]), split["baseline_batches"]) == (["fixed", "token_cap"], [0, 2])
    assert [split["memguard"][name] for name in ("splits", "ooms")] == [3, 0]
    assert split["memguard"]["total_seconds"] >= round(sum(split["memguard"]["seconds"]), 2)
    assert whole["memguard"]["microbatches"] == [1, 1]


def test_a_speed_up_counts_all_of_memguards_time():
    assert keep_batches.speed_up({"seconds": [1.0] * 4, "total_seconds": 6.0}, {"seconds": [4.0, 2.0]}) == 2


def test_the_loss_curves_agree(tmp_path, capsys):
    loss_curves.main([str(tmp_path / "curves.png"), "--tiny"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["largest_difference"] < 1e-4
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
