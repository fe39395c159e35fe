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
    lines = capsys.readouterr().out.splitlines()
    split, whole = (json.loads(line) for line in lines if line.startswith("{"))
    assert lines[-1].startswith("| **geometric mean**")
    assert (list(split["speed_ups"]), split["baseline_batches"]) == (["fixed", "token_cap"], [0, 2])
    assert [split["memguard"][name] for name in ("splits", "ooms")] == [3, 0]
    assert split["memguard"]["total_seconds"] >= round(sum(split["memguard"]["seconds"]), 2)
    assert whole["memguard"]["microbatches"] == [1, 1]


def test_a_speed_up_counts_all_of_memguards_time():
    assert keep_batches.speed_up({"seconds": [1.0] * 4, "total_seconds": 6.0}, {"seconds": [4.0, 2.0]}) == 2


def test_the_tables_mean_is_geometric_and_leaves_batch_norm_out(tmp_path, capsys):
    results = [
        {"case": case, "speed_ups": {"fixed": fixed, "token_cap": 1}, "memguard": {"seconds": [5, 1, 2]}}
        for case, fixed in {"aed-ami": 8, "ctc-ami": 2, "ctc-ami-batchnorm": 0.1}.items()
    ]
    (tmp_path / "results").write_text("\n".join(map(json.dumps, results)))
    keep_batches.main(["--table", str(tmp_path / "results")])
    lines = capsys.readouterr().out.splitlines()
    assert lines[2] == "| aed-ami | 3 | 8.00 | 1.00 | 5.0 s | 1.50 s |"
    assert "| **4.00** | **1.00** |" in lines[-1]


def test_the_loss_curves_agree(tmp_path, capsys):
    loss_curves.main([str(tmp_path / "curves.png"), "--tiny"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["largest_difference"] < 1e-4
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
