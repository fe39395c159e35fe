"""What a release stored, every later one opens. These files are never made anew; a new format gets new ones."""

import json
from pathlib import Path

from memguard import MemGuard, MemoryBucketingSampler
from tests.cli.evidence import run_json
from tests.sampling.data import lazy_cuts, make_cuts
from tests.sampling.test_guarded import LIMIT, SIZES, cut_loader
from tests.toy import Toy, pl, trainer

RUN = Path(__file__).parent / "data/run-format-1"


def test_a_run_log(tmp_path):
    summary = run_json("report", RUN, "-o", tmp_path / "report.html")
    assert (summary["steps"], summary["splits"] > 0) == (10, True)
    assert run_json("export", RUN, "-o", tmp_path / "plan.json") == json.loads((RUN / "plan.json").read_text())


def test_a_plan():
    batches = list(MemoryBucketingSampler(make_cuts([(120, 20)] * 30), plan=RUN / "plan.json"))
    assert [len(batch) for batch in batches][:2] == [7] * 2


def test_a_checkpoints_state(tmp_path):
    saved = json.loads((RUN / "checkpoint-state.json").read_text())

    class Restore(pl.Callback):
        def on_fit_start(self, *_):
            guard.load_state_dict(saved["state"])

    model, guard = Toy(), MemGuard(memory_limit=LIMIT)
    data = cut_loader(lazy_cuts(SIZES, tmp_path), max_duration=24, buffer_size=400)
    trainer(tmp_path, guard, Restore()).fit(model, data)
    assert sorted(saved["trained"] + [row for batch in model.batches for row in batch]) == list(range(len(SIZES)))
    assert guard.stats.ooms == 0
