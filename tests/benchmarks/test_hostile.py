import json
import multiprocessing
import time

import pytest
import torch

from benchmarks import hostile
from benchmarks.peers.hazards import PHASES, Neighbour
from memguard.units import GIB

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


@pytest.fixture
def run(tmp_path, capsys):
    def run(*options):
        hostile.main(["--tiny", "--commit=abc", "--corrupt-every=300", f"--out={tmp_path}", *options])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith("{")]

    return run


def test_memguard_outlasts_a_neighbour_and_unfreezing(run):
    (result,) = run("--steps=120", "--hazards", "neighbour", "unfreeze")
    assert (result["finished"], result["trained_steps"], result["dropped"]) == (True, 120, 0)
    assert list(result["phases"]) == list(PHASES)
    assert result["neighbour_share"] == pytest.approx(1 / 3, abs=0.01)
    assert result["phases"]["unfrozen"]["peak_share"] > 0.6


def test_what_corrupt_transcripts_do_to_each_arm(run, tmp_path):
    guarded, plain, by_tokens = run(
        "--steps=40", "--hazards=corrupt", "--arm", "memguard", "max_duration", "oomptimizer-2d"
    )
    assert guarded["finished"]
    assert guarded["dropped"] <= guarded["corrupt_transcripts"] == 5
    assert (plain["finished"], plain["ooms"]) == (False, 1)
    assert "out of memory" in plain["error"]
    assert by_tokens["finished"]
    assert by_tokens["dropped"] >= 5
    assert len((tmp_path / "hostile.jsonl").read_text().splitlines()) == 3


def test_a_run_by_the_clock_ends(run):
    (result,) = run("--seconds=1", "--hazards=unfreeze")
    assert (result["finished"], result["last_phase"]) == (True, "unfrozen")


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
