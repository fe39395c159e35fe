import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.isolation import Isolation
from benchmarks.lengths import load_lengths
from benchmarks.peers.__main__ import main
from benchmarks.peers.arms import peers_for
from benchmarks.peers.cases import Corpus, Setting, corpus_of
from benchmarks.peers.durations import tune_budget
from benchmarks.peers.oomptimizer import BucketSizes, token_corners
from benchmarks.peers.search import bisect, largest
from benchmarks.peers.table import epoch_tables, fastest_peers, has_all_peers, hostile_tables, latest_runs
from benchmarks.peers.training import Step
from benchmarks.store import Store
from memguard.memory.cpu import CpuMeter

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:You are using DynamicBucketingSampler", "ignore:.*use of fork"),
]


def run(folder, *options):
    main(["--case=rnnt-librispeech", "--tiny", f"--out={folder}", *options])
    return Store(folder)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peers")
    run(folder, "--epochs=2", "--arms", "memguard", "max_duration", "oomptimizer-85")
    return folder


@pytest.fixture
def folder(measured, tmp_path):
    return shutil.copytree(measured, tmp_path / "copy")


@pytest.fixture(scope="module")
def corpus():
    rng = np.random.default_rng(0)
    return Corpus(np.stack([rng.integers(100, 2000, 600), rng.integers(5, 100, 600)], axis=1), num_buckets=3)


def test_each_arm_trains_whole_epochs_under_the_cap(measured):
    arms = {row["arm"]: row for row in Store(measured).read("epochs")}
    lengths = corpus_of(Setting("rnnt-librispeech", "librispeech", "6MiB", tiny=True)).lengths
    assert list(arms) == ["memguard", "max_duration", "oomptimizer-85"]
    for arm in arms.values():
        steps = [Step(*step) for step in arm["steps"]]
        assert arm["error"] is None
        assert 0.5 < max(step.peak_share for step in steps) <= 1
        for epoch in (0, 1):
            assert sum(step.size for step in steps if step.epoch == epoch) == len(lengths) - arm["dropped"]
    assert 0 < arms["memguard"]["steps_to_budget"] < len(arms["memguard"]["steps"])
    assert sum(Step(*step).real_frames for step in arms["memguard"]["steps"]) == 2 * lengths[:, 0].sum()


def test_the_arm_with_headroom_has_smaller_batches_than_the_search_found(measured):
    found = next(row for row in Store(measured).read("tuning") if row["arm"] == "oomptimizer-2d")["recipe"]
    used = Store(measured).read("epochs")[-1]["tuning"]["recipe"]
    assert used["buckets"] == [[frames, tokens, max(size * 85 // 100, 1)] for frames, tokens, size in found["buckets"]]


def with_too_large_a_budget(folder):
    store = Store(folder)
    tuning = next(row for row in store.read("tuning") if row["arm"] == "max_duration")
    store.add("tuning", {**tuning, "recipe": {"max_duration": int(1.15 * tuning["recipe"]["max_duration"]) + 1}})
    return store


def test_a_saved_budget_is_used_and_backed_off_until_it_survives(folder):
    known = len(with_too_large_a_budget(folder).read("tuning"))
    store = run(folder, "--epochs=1", "--arms=max_duration")
    budgets = [row["recipe"]["max_duration"] for row in store.read("tuning")[known - 1 :]]
    arm = store.read("epochs")[-1]
    assert budgets == sorted(set(budgets), reverse=True)
    assert (arm["error"], arm["tuning"]["recipe"]["max_duration"]) == (None, budgets[-1])
    assert budgets[-1] < budgets[0]


def test_a_crash_beside_another_process_changes_no_tuning_and_is_no_result(folder, monkeypatch, capsys):
    store, gpu = with_too_large_a_budget(folder), CpuMeter.gpu
    before = store.read("tuning"), store.read("epochs")
    monkeypatch.setattr(CpuMeter, "gpu", lambda *args: replace(gpu(*args), other_process_bytes=2**20))
    with pytest.raises(SystemExit):
        run(folder, "--arms=max_duration")
    assert "Other processes hold 1.0 MiB" in capsys.readouterr().err
    assert (store.read("tuning"), store.read("epochs")) == before


def test_what_a_library_writes_to_stderr_goes_to_the_log(tmp_path, capfd):
    Isolation(torch.device("cpu"), tmp_path / "output.log").run(os.write, 2, b"frame #0")
    assert ((tmp_path / "output.log").read_text(), capfd.readouterr().err) == ("frame #0", "")


def add_run(store, case, run="new", conditions=None, **speeds):
    """Each epoch is a step of one second and one of three, and all of its audio is in the first. None is a crash."""
    for arm, by_epoch in speeds.items():
        steps = [
            Step(epoch, 1, 500 * speed, 1, frames, seconds, 0.85, 0, 0)
            for epoch, speed in enumerate(by_epoch or ())
            for frames, seconds in ((400 * speed, 1), (0, 3))
        ]
        row = {"case": case, "arm": arm, "run": run, "source": run, "conditions": {"gpu": "g", **(conditions or {})}}
        tuning = None if arm.startswith("memguard") else {"recipe": {"buckets": [[1, 1, 1]]}}
        store.add("epochs", row | {"steps": steps, "tuning": tuning, "ooms": 0, "error": None if by_epoch else "OOM"})


def test_the_ratio_is_to_the_best_peer_that_finished_in_the_same_run(tmp_path):
    store = Store(tmp_path)
    add_run(store, "rnnt-ami", "old", memguard=[1, 1, 1], **{"oomptimizer-1d": [999] * 3})
    add_run(store, "rnnt-ami", memguard=[50, 380, 420], max_duration=[100] * 3, quadratic_duration=None)
    add_run(store, "aed-ami", memguard=[200] * 3, max_duration=[100], quadratic_duration=[90, 200, 200])
    tables = epoch_tables(store)
    assert tables["peers"].splitlines()[2:] == [
        "| rnnt-ami | 50 / 400 | 100 / 100 | max_duration, quadratic_duration (crashed) | 0.50 | **4.00** ± 0.20 |",
        "| aed-ami | 200 / 200 | 100 / 200 | max_duration, quadratic_duration | 2.00 | **1.00** ± 0.00 |",
        "| geometric mean |  |  |  | 1.00 | **2.00** |",
    ]
    assert tables["details"].splitlines()[2] == "| rnnt-ami | 0 | 0 | 4.00 | 60.0% / 60.0% | 85% / 85% |"


@pytest.mark.parametrize("other", [{"memory_limit": "1GiB"}, {"versions": {"torch": "2.6"}}, {"gpu": "h"}])
def test_cases_under_other_conditions_make_no_table(tmp_path, other):
    store = Store(tmp_path)
    add_run(store, "rnnt-ami", memguard=[1], max_duration=[1])
    add_run(store, "aed-ami", conditions=other, memguard=[1], max_duration=[1])
    with pytest.raises(ValueError, match="The cases differ"):
        epoch_tables(store)


def test_cases_of_other_source_are_warned_of(tmp_path, capsys):
    store = Store(tmp_path)
    add_run(store, "rnnt-ami", "old", memguard=[1], max_duration=[1])
    add_run(store, "aed-ami", memguard=[1], max_duration=[1])
    epoch_tables(store)
    assert "different versions of memguard's source" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("quadratic", "chosen"),
    [
        ([90, 90], {"max_duration": 3}),
        ([1005, 900], {"max_duration": 3}),
        ([1100, 995], {"quadratic_duration": 3}),
        ([1100, 900], {"max_duration": 3, "quadratic_duration": 1}),
    ],
)
def test_the_fastest_peers_are_those_of_the_last_run_with_all_of_them(tmp_path, quadratic, chosen):
    store, slow = Store(tmp_path), dict.fromkeys(peers_for("aed"), (1, 1))
    add_run(store, "aed-ami", "old", **slow | {"max_duration": [1000, 1000], "quadratic_duration": quadratic})
    add_run(store, "aed-ami", memguard=[1, 1], **{"oomptimizer-1d": [9999, 9999]})
    assert fastest_peers(latest_runs(store.read("epochs"), has_all_peers)["aed-ami"], 3) == chosen


def test_a_run_of_the_fastest_peers_says_which_they_are(folder, capsys):
    speeds = dict.fromkeys(peers_for("rnnt"), (1, 1)) | {"max_duration": [9, 1], "oomptimizer-1d": [1, 9]}
    add_run(Store(folder), "rnnt-librispeech", **speeds)
    rows = run(folder, "--fastest", "--epochs=2").read("epochs")[-3:]
    assert {row["arm"]: len(row["speeds"]) for row in rows} == {"memguard": 2, "oomptimizer-1d": 2, "max_duration": 1}
    assert "| max_duration, oomptimizer-1d |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("without", "with_cudnn", "cells"),
    [
        ([100] * 3, [50, 80, 80], "50 / 80 | 0.50 | **0.80** ± 0.00"),
        (None, [50, 80, 80], "50 / 80 |  | "),
        ([100] * 3, None, "crashed |  | "),
    ],
)
def test_the_attention_kernels_ratio_is_of_two_runs_that_finished(tmp_path, without, with_cudnn, cells):
    add_run(store := Store(tmp_path), "aed-ami", **{"memguard": without, "memguard-cudnn": with_cudnn})
    assert epoch_tables(store)["attention"].splitlines()[2:] == [f"| aed-ami | memguard-cudnn | {cells} |"]


def test_the_mean_counts_every_epoch_when_one_case_has_fewer(tmp_path):
    store = Store(tmp_path)
    add_run(store, "aed-ami", memguard=[100] * 2, max_duration=[100] * 2)
    add_run(store, "rnnt-ami", memguard=[100, 700, 100], max_duration=[100] * 3)
    assert epoch_tables(store)["peers"].endswith("| 1.00 | **2.00** |")


def add_hostile(store, arm, speed=None, **changes):
    """Its first second has no audio. Without a ``speed`` it crashes."""
    steps = [Step(0, 1, 1, 1, frames, 1, None, 0, 0) for frames in (0, 100 * (speed or 0))]
    row = {"arm": arm, "run": "new", "conditions": {}, "hazards": [], "length": "60 s", "ooms": 1, "dropped": 7}
    row |= {"last_phase": "calm", "phases": {"calm": {"audio_seconds_per_second": speed}}, "steps": steps}
    store.add("hostile", row | {"error": None if speed is not None else "OOM: no room"} | changes)


def test_the_hostile_ratios_are_to_the_peers_that_survived_the_same_run(tmp_path):
    store = Store(tmp_path)
    add_hostile(store, "halving", 10, run="old")
    add_hostile(store, "max_duration", run="old")
    for arm, speed in (("half-memory", 40), ("memguard", 100), ("skip-on-oom", 0)):
        add_hostile(store, arm, speed)
    assert hostile_tables(store)["hostile"].splitlines()[2:] == [
        "| memguard | finished | 2 | 1 | 7 | 50 / 100 |  |",
        "| half-memory | finished | 2 | 1 | 7 | 20 / 40 | 2.50 / 2.50 |",
        "| skip-on-oom | finished | 2 | 1 | 7 | 0 / 0 | ∞ / ∞ |",
        '| max_duration | OOM in "calm" | 2 | 1 | 7 |  |  |',
    ]


@pytest.mark.parametrize("other", [{"hazards": ["corrupt"]}, {"length": "5 s"}, {"conditions": {"gpu": "h"}}])
def test_hostile_runs_of_another_kind_stay_out_of_the_table(tmp_path, other):
    store = Store(tmp_path)
    for arm, changes in (("first", {}), ("other", other), ("last", {})):
        add_hostile(store, arm, **changes)
    assert [line.split()[1] for line in hostile_tables(store)["hostile"].splitlines()[2:]] == ["first", "last"]


def test_a_worker_ends_when_its_parent_is_killed(tmp_path):
    code = (
        "import os, pathlib, signal, sys, time, torch; from benchmarks.isolation import Isolation\n"
        "def work(): os.kill(os.getppid(), signal.SIGKILL); time.sleep(100)\n"
        "Isolation(torch.device('cpu'), pathlib.Path(sys.argv[1])).run(work)"
    )
    # It returns once the worker has let go of the pipe too.
    command = [sys.executable, "-c", code, str(tmp_path / "log")]
    assert subprocess.run(command, stdout=subprocess.PIPE, timeout=60, check=False).returncode == -signal.SIGKILL


@pytest.mark.parametrize("text", ["frames, tokens\n1463, 66\n", "frames,tokens\r\n1463.0,66\r\n,\r\n"])
def test_lengths_as_people_save_them(tmp_path, text):
    (tmp_path / "lengths.csv").write_bytes(text.encode("utf-8-sig"))
    assert load_lengths(tmp_path / "lengths.csv").tolist() == [[1463, 66]]


@pytest.mark.parametrize("line", ["1,463,66", "-5,3", "1.5,3", "7"])
def test_a_line_that_is_not_two_lengths_is_named(tmp_path, line):
    (tmp_path / "lengths.csv").write_text(f"frames,tokens\n100,5\n{line}\n100,5\n")
    with pytest.raises(ValueError, match="line 3"):
        load_lengths(tmp_path / "lengths.csv")


def test_results_that_cannot_be_read_are_named(tmp_path):
    (tmp_path / "epochs.jsonl").write_text('{"arms": {"memg')
    with pytest.raises(ValueError, match=r"epochs\.jsonl is damaged"):
        Store(tmp_path).read("epochs")
    with pytest.raises(ValueError, match=r"epochs\.jsonl is a file"):
        Store(tmp_path / "epochs.jsonl")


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

    budget = tune_budget(trial, corpus, [None, 30])
    shares = [trial(corpus.lengths_of(batch.ids)) for batch in budget.batches(corpus, epochs=3)]
    assert None not in shares
    assert max(shares) > 0.8


def test_the_search_ends_if_any_budget_fits(corpus):
    with pytest.raises(ValueError, match="nothing to tune"):
        tune_budget(lambda lengths: 0.01, corpus, [None])


def test_corners_halve_the_tokens_and_leave_outliers_out():
    lengths = np.array([(100, 10)] * 40 + [(100, 20)] * 20 + [(100, 900), (200, 30)])
    assert token_corners(lengths, [100, 200]) == [(100, 10), (100, 20), (200, 30)]


def test_a_cut_goes_to_the_first_bucket_that_holds_it_or_is_dropped():
    corpus = Corpus(np.array([(90, 5)] * 8 + [(90, 25)] * 2 + [(150, 8)] * 3 + [(90, 31)]), num_buckets=2)
    sampler = BucketSizes([[100, 10, 4], [200, 10, 3], [200, 30, 2]], by_tokens=True).sampler(corpus)
    batches = sorted(corpus.lengths_of(batch.ids) for batch in sampler)
    assert batches == [[(90, 5)] * 4, [(90, 5)] * 4, [(90, 25)] * 2, [(150, 8)] * 3]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--librispeech=missing.csv"], "missing.csv is not a file"),
        (["--memory-limit=much"], "much"),
        (["--case=rnnt"], "rnnt is not of the form"),
        (["--epochs=0"], "above 0"),
        (["--fastest"], "Run it once without --fastest"),
    ],
)
def test_bad_options_are_refused_at_once(tmp_path, capsys, options, words):
    with pytest.raises(SystemExit):
        run(tmp_path / "out", *options)
    assert words in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
