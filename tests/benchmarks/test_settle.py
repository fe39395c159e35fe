import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks import settle
from benchmarks.figures import figures_of
from benchmarks.largest_batch import largest_max_duration
from benchmarks.lengths import NoiseDataset, draw_lengths, load_lengths, make_cuts
from benchmarks.workloads import MODELS, Workload
from memguard.memory.cpu import CpuMeter
from memguard.units import MIB

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(settle, "default_device", lambda: torch.device("cpu"))
    # The sizes here suit the plain loss. torchaudio's needs other amounts of memory.
    monkeypatch.setattr("examples.conformer_transducer.model.rnnt_loss", None)
    rng = np.random.default_rng(0)
    rows = np.stack([rng.integers(80, 120, 3000), rng.integers(20, 30, 3000)], axis=1)
    np.savetxt(tmp_path / "lengths.csv", rows, fmt="%d", delimiter=",", header="frames,tokens", comments="")

    def run(*options):
        settle.main(["--size=tiny", f"--lengths={tmp_path / 'lengths.csv'}", "--memory-limit=8MiB", *options])
        return json.loads(capsys.readouterr().out)

    return run


def test_settles_from_batches_twice_too_large(run):
    result = run("--oversize=2", "--steps=40", "--settled-after=25", "--workers=1")
    assert (result["steps"], result["skipped_examples"]) == (40, 0)
    assert result["recomputes"] + result["offloads"] > result["settled"]["rescues"] == 0
    assert result["ooms"] > 0
    assert result["plan_changes"] > 0
    assert 0.7 < result["settled"]["share_of_capacity"]["mean"] <= result["settled"]["share_of_capacity"]["max"] < 0.87
    assert 0 <= result["settled"]["token_padding"] < 0.3


def test_grows_without_a_ceiling_and_reads_only_its_own_run(run, tmp_path):
    fixed = run("--max-duration=3", "--steps=3", "--workers=0", f"--out={tmp_path}")
    assert (fixed["max_duration"], fixed["settled"], fixed["first_step_near_budget"]) == (3, None, None)
    grown = run("--steps=40", "--settled-after=25", "--workers=0", f"--out={tmp_path}")
    assert (grown["max_duration"], grown["steps"], grown["ooms"]) == (None, 40, 0)
    assert grown["settled"]["budget_use"] > 0.85
    assert 0 < grown["first_step_near_budget"] < 25


@pytest.mark.parametrize("fixed", ["gradients", "copies"])
def test_grows_where_two_thirds_of_a_step_are_fixed(run, fixed):
    result = run(f"--fixed={fixed}", "--steps=50", "--workers=2")
    assert 0.66 < result["first_budget_uses"][1] < 0.8
    assert 0 < result["first_step_near_budget"] <= 40
    assert result["ooms"] == 0


def test_the_teardown_after_the_last_step_is_no_part_of_the_speed(run, tmp_path):
    run("--max-duration=3", "--steps=8", "--workers=0", f"--out={tmp_path}")
    path = tmp_path / "run-rank0.jsonl"
    events = [json.loads(line) for line in path.read_text().splitlines()]
    for step in (event for event in events if event["event"] == "step"):
        step.update(time=step["count"] + 60 * (step["count"] == 7), real_frames=500)
    path.write_text("".join(json.dumps(event) + "\n" for event in events))
    assert figures_of(tmp_path, settled_after=0)["settled"]["audio_seconds_per_second"] == 5


def test_the_search_passes_over_what_cannot_fit_alone():
    def search(lengths, limit_bytes):
        with closing(CpuMeter(limit_bytes)) as meter:
            return largest_max_duration(Workload("rnnt", "tiny"), np.array(lengths), meter)

    seconds = search([(100, 3), (50, 6)], 2 * MIB)
    assert search([(100, 6), (4000, 100)], 2 * MIB) == seconds
    assert 1.9 * seconds < search([(100, 6)], 4 * MIB) < 2.4 * seconds
    with pytest.raises(ValueError, match="batch of one"):
        search([(4000, 100)], 2 * MIB)


def test_a_search_on_a_crowded_gpu_is_refused():
    class Crowded(CpuMeter):
        def gpu(self, reserved_bytes):
            return replace(super().gpu(reserved_bytes), other_process_bytes=MIB // 2)

    with closing(Crowded(2 * MIB)) as meter, pytest.raises(ValueError, match=r"Other processes hold 512\.0 KiB"):
        largest_max_duration(Workload("rnnt", "tiny"), np.array([(100, 6)]), meter)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", MODELS)
def test_every_model_gives_all_its_weights_a_gradient(name, device):
    model = Workload(name, "tiny").to(device)
    batch = NoiseDataset(model.vocabulary).batch_of([(2, 1), (37, 5), (61, 3)])
    with torch.autocast(device, torch.bfloat16):
        loss = model.training_step({key: value.to(device) for key, value in batch.items()}, 0)
    loss.backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad)


def test_lengths_come_back_as_a_batch_that_owns_its_memory(tmp_path):
    (tmp_path / "characters.csv").write_text("frames,tokens\n29,10\n113,0\n", encoding="utf-8-sig")
    batch = NoiseDataset(50)[make_cuts(load_lengths(tmp_path / "characters.csv", divide_tokens=3))]
    assert (batch["feature_lens"].tolist(), batch["token_lens"].tolist()) == ([29, 113], [4, 1])
    assert (batch["tokens"] > 0).sum(1).tolist() == [4, 1]
    assert batch["features"].untyped_storage().nbytes() == 2 * 113 * 80 * 4


@pytest.mark.parametrize(("name", "median_frames"), [("librispeech", 1380), ("ami", 190)])
def test_built_in_lengths_have_their_corpus_median(name, median_frames):
    assert np.median(draw_lengths(name)[:, 0]) == pytest.approx(median_frames, rel=0.05)


@pytest.mark.parametrize("text", [None, "", "seconds,words\n1,2\n", "frames,tokens\n1.5,2\n"])
def test_a_bad_lengths_file_is_named(tmp_path, text):
    if text is not None:
        (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(ValueError, match=r"bad\.csv"):
        load_lengths(tmp_path / "bad.csv")
