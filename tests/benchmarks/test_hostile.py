import json
import multiprocessing
import time

import pytest
import torch

from benchmarks import hostile
from benchmarks.peers.hazards import PHASES, Neighbour
from benchmarks.peers.table import hostile_tables
from benchmarks.peers.training import Step
from benchmarks.store import Store
from memguard.units import GIB

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*use of fork")]


@pytest.fixture
def run(tmp_path, capsys):
    def run(*options):
        hostile.main(["--tiny", "--corrupt-every=50", f"--out={tmp_path}", *options])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith("{")]

    return run


def test_memguard_outlasts_a_neighbour_and_unfreezing(run):
    (result,) = run("--steps=200", "--arms=memguard", "--hazards", "neighbour", "unfreeze")
    assert (result["error"], result["dropped"]) == (None, 0)
    assert list(result["phases"]) == list(PHASES)
    assert result["neighbour_share"] == pytest.approx(1 / 3, abs=0.01)
    assert result["phases"]["calm"]["ooms_so_far"] == 0
    assert result["phases"]["unfrozen"]["peak_share"] > 0.6


def test_what_corrupt_transcripts_do_to_each_arm(run, tmp_path):
    guarded, plain = run("--steps=40", "--hazards=corrupt", "--arms", "memguard", "max_duration")
    assert guarded["dropped"] <= guarded["corrupt_transcripts"] == 4
    assert sum(phase["steps"] for phase in guarded["phases"].values()) == 40
    cells = [line.split(" | ") for line in hostile_tables(Store(tmp_path))["hostile"].splitlines()[2:]]
    assert [row[1] for row in cells] == ["finished", f'OutOfMemoryError in "{plain["last_phase"]}"']
    assert cells[0][5].endswith(f" / {guarded['phases']['unfrozen']['audio_seconds_per_second']}")


def test_the_peers_that_skip_count_what_they_drop_and_get_no_speed_for_it(run, tmp_path):
    run("--steps=30", "--arms", "skip-on-oom", "half-memory")
    skipping, half = rows = Store(tmp_path).read("hostile")
    assert 0 < half["tuning"]["recipe"]["max_duration"] < 0.6 * skipping["tuning"]["recipe"]["max_duration"]
    for row in rows:
        skipped = [step for step in (Step(*each) for each in row["steps"]) if not step.real_frames]
        assert (row["error"], len(skipped)) == (None, row["ooms"])
        assert 0 < sum(step.size for step in skipped) == row["dropped"]


def test_sharded_ranks_end_a_run_by_the_clock_together(run):
    (result,) = run("--seconds=2", "--arms=memguard-fsdp2", "--hazards=unfreeze")
    assert (result["error"], result["last_phase"]) == (None, "unfrozen")


@pytest.mark.skipif(multiprocessing.get_start_method() != "fork", reason="the stand-in card must be inherited")
def test_the_neighbour_takes_a_third_of_the_cap_and_ends_by_itself(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 8 * GIB))
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    neighbour, others = Neighbour(limit_bytes=3 * GIB), set(multiprocessing.active_children())
    neighbour.want(True)
    with neighbour.running(most_seconds=0.3):
        deadline = time.monotonic() + 30
        while set(multiprocessing.active_children()) - others:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert neighbour.most_share == pytest.approx(1 / 3)
