import json
import multiprocessing
import time

import pytest
import torch

from benchmarks import hostile
from benchmarks.peers.hazards import PHASES, Neighbour
from benchmarks.peers.hostile_table import hostile_sections
from benchmarks.peers.store import Store
from memguard.units import GIB

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*use of fork")]


@pytest.fixture
def run(tmp_path, capsys):
    def run(*options):
        hostile.main(["--tiny", "--commit=abc", "--corrupt-every=300", f"--out={tmp_path}", *options])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith("{")]

    return run


@pytest.mark.costly
def test_memguard_outlasts_a_neighbour_and_unfreezing(run):
    (result,) = run("--steps=400", "--hazards", "neighbour", "unfreeze")
    assert (result["finished"], result["trained_steps"], result["dropped"]) == (True, 400, 0)
    assert list(result["phases"]) == list(PHASES)
    assert result["neighbour_share"] == pytest.approx(1 / 3, abs=0.01)
    assert sum(phase["ooms"] for phase in result["phases"].values()) == result["ooms"] > 0
    assert result["phases"]["calm"]["ooms"] == 0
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
    rows = Store(tmp_path).hostile_runs()
    died = {name: rows[0][name] for name in ("run", "hazards", "corrupt_transcripts")}
    died |= {"arm": "halving", "finished": False, "error": "BrokenProcessPool: it was terminated"}
    elsewhere = {**rows[1], "arm": "elsewhere", "run": {**rows[1]["run"], "card": "another"}}
    rows[0]["run"] = {**rows[0]["run"], "commit": "old"}
    heading, conditions, outcomes, phases = hostile_sections([elsewhere, *rows, died])
    assert "commit abc (memguard: old)." in conditions
    assert heading == "## Hostile run: rnnt-librispeech, 6MiB, corrupt"
    assert [line.split(" | ")[1] for line in outcomes.splitlines()[2:]] == [
        "finished",
        f'crashed in "{plain["last_phase"]}" (OutOfMemoryError)',
        "finished",
        "died (BrokenProcessPool)",
    ]
    assert sum(int(line.split(" | ")[1]) for line in phases.splitlines()[2:]) == 40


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
