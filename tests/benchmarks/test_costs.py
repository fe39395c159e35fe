import json

import pytest

from benchmarks import keep_batches, large_model, loss_curves, padding, rescue, sampler_scale, sampler_speed

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("benchmark_module", "argv"),
    [(keep_batches, []), (large_model, []), (loss_curves, ["a.png"]), (rescue, [])],
)
def test_a_full_size_benchmark_is_refused_without_a_gpu(benchmark_module, argv, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit):
        benchmark_module.main(argv)
    assert "There is no GPU here. Give --" in capsys.readouterr().err


def test_both_samplers_draw_every_cut(capsys):
    sampler_speed.main(["--cuts", "2000"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["sampler"], row["cuts"]) for row in rows] == [("lhotse", 2000), ("memguard", 2000)]


def test_the_scale_benchmark_counts_what_is_read(capsys):
    sampler_scale.main(["--cuts", "1000", "--indices", "100000", "--ranks", "2"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith("{")]
    theirs, ours = (row["cuts_read"] for row in rows if row["figure"] == "start")
    assert 1000 < ours <= 2 * theirs
    assert {row["figure"] for row in rows} == {"indices", "start", "ranks", "resume"}


def test_groups_by_cost_pad_a_ctc_model_less(capsys):
    padding.main(["--models", "ctc"])
    result = json.loads(capsys.readouterr().out)
    assert 0 < result["by_cost"]["cost"] < 0.7 * result["by_bucket"]["cost"]
