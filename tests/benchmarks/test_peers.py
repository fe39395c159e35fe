import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.peers.__main__ import main
from benchmarks.peers.arms import without_token_groups
from benchmarks.peers.cases import CASES, Corpus
from benchmarks.peers.durations import tune_budgets
from benchmarks.peers.isolation import Isolation
from benchmarks.peers.names import LABELS
from benchmarks.peers.oomptimizer import BucketSizes, token_corners
from benchmarks.peers.search import bisect, largest
from benchmarks.peers.speed import Mix, Step, clock_speed, epoch_speed
from benchmarks.peers.store import Store
from benchmarks.peers.stretch import WARM_UP_STEPS
from benchmarks.peers.summary import summarise
from benchmarks.peers.targets import verdicts
from memguard import MemoryBucketingSampler
from memguard.memory.cpu import CpuMeter

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:You are using DynamicBucketingSampler", "ignore:.*use of fork"),
]


def run(folder, *options):
    usual = ["--case=rnnt-librispeech", "--tiny", "--steps=3", "--repeats=1", "--growth-steps=20", "--commit=abc"]
    assert main(["run", *usual, f"--out={folder}", *options]) == 0
    return Store(folder)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    return run(tmp_path_factory.mktemp("peers"))


@pytest.fixture
def folder(measured, tmp_path):
    return shutil.copytree(measured.folder, tmp_path / "copy")


@pytest.fixture(scope="module")
def corpus():
    rng = np.random.default_rng(0)
    return Corpus(np.stack([rng.integers(100, 2000, 600), rng.integers(5, 100, 600)], axis=1), num_buckets=3)


def test_every_arm_trains_under_the_cap(measured):
    rows = {row["arm"]: row for row in measured.results()}
    assert set(rows) == {*LABELS, "growth"}
    for arm in LABELS:
        assert (rows[arm]["error"], len(rows[arm]["steps"])) == (None, 8)
        assert 0.4 < max(Step(*step).peak_share for step in rows[arm]["steps"]) <= 1
        assert (rows[arm]["run"]["card"], rows[arm]["run"]["commit"]) == ("CPU meter", "abc")
    padding = {arm: rows[arm]["mix"]["token_padding"] for arm in LABELS}
    assert padding["memguard"] < padding["oomptimizer-2d"] < min(padding["max_duration"], padding["memguard-ungrouped"])
    assert rows["halving"]["ooms"] > rows["memguard"]["ooms"] == 0
    assert rows["halving"]["microbatch_size"] < max(step[0] for step in rows["halving"]["steps"])
    assert rows["memguard"]["steps"][0][0] > 2 * rows["growth"]["steps"][0][0]


def test_a_cut_off_run_goes_on_without_tuning_again(measured, folder):
    with (folder / "results.jsonl").open("a") as file:
        file.write('{"run":{"ca')
    store = run(folder, "--repeats=2", "--arms", "oomptimizer-2d")
    assert store.results()[:-1] == measured.results()
    assert (store.results()[-1]["arm"], store.results()[-1]["repeat"]) == ("oomptimizer-2d", 1)
    assert store.tunings() == measured.tunings()


def test_a_budget_that_fails_is_backed_off_and_another_commit_is_kept_apart(folder):
    tuning = next(row for row in Store(folder).tunings() if row["arm"] == "max_duration")
    too_large = 3 * tuning["recipe"]["max_duration"] // 2
    Store(folder).add_tuning({**tuning, "recipe": {"max_duration": too_large}})
    (case,) = summarise(run(folder, "--commit=def", "--arms", "max_duration").results())
    (arm,) = case.arms.values()
    assert arm.crashes == len(arm.rows) - len(arm.finished) > 0
    assert [row["tuning"]["recipe"]["max_duration"] for row in arm.rows[:2]] == [too_large, int(0.9 * too_large)]


def test_a_crash_beside_another_process_changes_no_tuning_and_is_no_result(folder, monkeypatch, capsys):
    store, gpu = Store(folder), CpuMeter.gpu
    tuning = next(row for row in store.tunings() if row["arm"] == "max_duration")
    store.add_tuning({**tuning, "recipe": {"max_duration": 3 * tuning["recipe"]["max_duration"]}})
    before = store.tunings(), store.results()
    monkeypatch.setattr(CpuMeter, "gpu", lambda *args: replace(gpu(*args), other_process_bytes=2**20))
    options = ["--case=rnnt-librispeech", "--tiny", "--arms=max_duration", "--commit=def"]
    assert main(["run", *options, f"--out={folder}"]) == 1
    assert "not measured. ValueError: Other processes hold 1.0 MiB" in capsys.readouterr().out
    assert (store.tunings(), store.results()) == before


def test_what_a_library_writes_to_stderr_goes_to_the_log(tmp_path, capfd):
    Isolation(torch.device("cpu"), tmp_path / "output.log").run(os.write, 2, b"frame #0")
    assert ((tmp_path / "output.log").read_text(), capfd.readouterr().err) == ("frame #0", "")


def test_a_stretch_ends_early_when_its_time_is_up(folder):
    row = run(folder, "--arms=halving", "--steps=1000000", "--most-seconds=1").results()[-1]
    assert (row["arm"], row["error"]) == ("halving", None)
    assert WARM_UP_STEPS < len(row["steps"]) < 1000000
    assert row["mix"]


def test_the_table_and_the_plot_come_from_the_raw_results(folder, capsys):
    assert main(["table", str(folder)]) == 0
    text = capsys.readouterr().out
    assert text == (folder / "table.md").read_text(encoding="utf-8")
    for words in ("OOMptimizer-style 2D†", "Re-implemented", "not its speed", "commit abc", "too little measured"):
        assert words in text
    assert (folder / "table.png").read_bytes().startswith(b"\x89PNG")


def test_cudnn_attention_is_a_row_of_its_own_and_no_part_of_the_targets(measured):
    plain = measured.results()
    other = [{**row, "run": {**row["run"], "cudnn_attention": True}, "ooms": 9} for row in plain]
    cases = summarise([*plain, *other])
    assert [case.name for case in cases] == ["rnnt-librispeech", "rnnt-librispeech, cuDNN attention"]
    assert list(verdicts(cases)) == list(verdicts(summarise(plain)))


def test_the_manuals_page_is_what_the_raw_results_give(tmp_path):
    root, page = Path(__file__).parents[2], tmp_path / "benchmarks-results.md"
    assert main(["table", str(root / "benchmarks/results"), f"--page={page}"]) == 0
    assert page.read_text(encoding="utf-8") == (root / "docs" / page.name).read_text(encoding="utf-8")


def test_targets_are_judged_on_ratios(measured):
    rows, step = [], Step(10, 1000, 50, 10_000, 500)
    for case in CASES:
        for arm, speed in {"memguard": 1.3, "max_duration": 1, "oomptimizer-2d": 1.25}.items():
            row = json.loads(json.dumps(next(row for row in measured.results() if row["arm"] == arm)))
            row["run"]["case"] = case
            rows.append({**row, "steps": [step._replace(seconds=1 / speed)] * 8, "mix": vars(Mix.of([step]))})
    found = [(verdict.measured[:6], verdict.is_met) for verdict in verdicts(summarise(rows))]
    assert found[:3] == [("1.300x", True), ("1.040x", False), ("1.040x", True)]
    assert [verdict.is_met for verdict in verdicts(summarise(rows[:-3]))][:3] == [True, False, None]


@pytest.mark.parametrize("guess", [1, 90, 5000])
@pytest.mark.parametrize("most", [0, 1, 7, 32, 100, 3001])
def test_the_quick_search_finds_what_bisection_does(most, guess):
    found = largest(lambda size: (size / (most + 0.5)) ** 0.8 if size <= most else None, 32, guess)
    assert found == bisect(lambda size: size <= most, 32)[0]
    assert most / 1.05 <= found <= most


def test_a_good_guess_takes_two_trials():
    tried = []
    assert largest(lambda size: tried.append(size) or (size / 101 if size <= 101 else None), 32, 101) >= 97
    assert len(tried) == 2


def test_the_budget_survives_the_batches_that_lhotse_does_not_think_pessimistic(corpus):
    def trial(lengths):
        share = len(lengths) * np.prod(np.max(lengths, axis=0)) / 3e6
        return share if share <= 1 else None

    (budget,) = tune_budgets(trial, corpus, [None])
    shares = [trial(corpus.lengths_of(batch.ids)) for batch in budget.sampler(corpus, seed=0)]
    assert None not in shares
    assert max(shares) > 0.8


def test_corners_halve_the_tokens_and_leave_outliers_out():
    lengths = np.array([(100, 10)] * 40 + [(100, 20)] * 20 + [(100, 900), (200, 30)])
    assert token_corners(lengths, [100, 200]) == [(100, 10), (100, 20), (200, 30)]


def test_a_cut_goes_to_the_first_bucket_that_holds_it_or_is_dropped():
    corpus = Corpus(np.array([(90, 5)] * 8 + [(90, 25)] * 2 + [(150, 8)] * 3 + [(90, 31)]), num_buckets=2)
    sampler = BucketSizes([[100, 10, 4], [200, 10, 3], [200, 30, 2]], by_tokens=True).sampler(corpus, seed=0)
    batches = sorted(corpus.lengths_of(batch.ids) for batch in sampler)
    assert batches == [[(90, 5)] * 4, [(90, 5)] * 4, [(90, 25)] * 2, [(150, 8)] * 3]


def test_token_groups_are_off_only_for_a_while(corpus):
    def padding():
        sampler = MemoryBucketingSampler(corpus.cuts, max_cuts=20, num_buckets=3, shuffle=True)
        return Mix.of([Step.holding(corpus.lengths_of(batch.ids)) for batch in sampler]).token_padding

    with without_token_groups():
        assert padding() > 0.35
    assert padding() < 0.15


def test_a_lopsided_stretch_gives_the_speed_of_the_epoch():
    quick, slow = Step(100, 200, 10, 20_000, 1000, seconds=0.1), Step(10, 2000, 100, 20_000, 1000, seconds=0.3)
    stretch, epoch = [quick] * 9 + [slow], [quick, slow]
    assert clock_speed(stretch) > 1.5 * clock_speed(epoch)
    assert epoch_speed(stretch, Mix.of(epoch)) == pytest.approx(clock_speed(epoch))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--lengths=missing.csv"], "missing.csv is not a file"),
        (["--lengths=ami", "--case", "rnnt-ami", "ctc-librispeech"], "one corpus"),
        (["--longest=1"], "buckets need at least"),
        (["--steps=0"], "above 0"),
    ],
)
def test_bad_options_are_refused_at_once(tmp_path, capsys, options, words):
    with pytest.raises(SystemExit):
        run(tmp_path / "out", *options)
    assert words in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
