"""Stored formats: old files open, keys and versions are fixed, jobs share a folder, and edits are obeyed or refused."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from memguard import Example, MemGuard, MemoryBucketingSampler, Signature, load_dump
from memguard.cli.output import BAD_INPUT
from memguard.diagnostics.ledger import Ledger, Recorder
from memguard.diagnostics.notices import Notices
from memguard.errors import FileFormatError
from memguard.formats.dump import MAX_DEPTH, dump_document
from memguard.formats.files import atomic_write
from memguard.formats.runlog import (
    EndEvent,
    NoticeEvent,
    OomEvent,
    PlanEvent,
    RunLog,
    SamplerEvent,
    SkipEvent,
    StepRecord,
    read_events,
)
from memguard.memory.meter import Footprint
from memguard.planning.buckets import Buckets
from memguard.planning.plan import COST_SCALE, Ceiling, Plan
from memguard.records import check_version, read_record, stored
from tests.cli.evidence import run, run_json
from tests.sampling.data import lazy_cuts, make_cuts
from tests.sampling.test_guarded import LIMIT, SIZES, cut_loader
from tests.test_released import RELEASE, key_paths
from tests.toy import Toy, pl, trainer

#: Never written anew. A new format gets new files.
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


def test_lengths_with_a_fraction_are_read_and_huge_numbers_are_not():
    assert read_record(Example, stored(Example(12.5, id="caf\udce9"))) == Example(12, id="caf\udce9")
    for frames in (10**400, float("inf"), float("nan")):
        with pytest.raises(FileFormatError, match="frames cannot be"):
            read_record(Example, {"frames": frames})


def test_a_usual_step_only_joins_a_queue(tmp_path):
    notices, shape, calls = Notices(tmp_path, 0, 1), Signature(8, 90, 9), []
    notices.log = started(tmp_path)
    loop, stopwatch = SimpleNamespace(step=99, log_metrics=len), SimpleNamespace(seconds=lambda: 0.1)
    recorder = Recorder(loop, Ledger(), notices, lambda: 10, None)
    fields = shape, np.int64(10), 500, 20, 600, 480, 0, 0, 1000, 850
    *earlier, usual, late = records = [StepRecord(n, n, *fields, time=2.1 * (n == 7)) for n in range(8)]
    for record in earlier:
        recorder.add(record, stopwatch, is_resizing=False)
    sys.setprofile(lambda frame, event, _: calls.append(event))
    recorder.add(usual, stopwatch, is_resizing=False)
    sys.setprofile(None)
    assert calls.count("call") <= 6
    recorder.add(late, stopwatch, is_resizing=False)
    steps = [event for event in read_events(notices.log.path) if event["event"] == "step"]
    assert all(stored(record).items() <= step.items() for record, step in zip(records, steps, strict=True))


def test_records_are_stored_as_built_in_types():
    example = Example(np.int64(30), torch.tensor(4), "a")
    assert json.dumps(stored(example)) == '{"frames": 30, "tokens": 4, "id": "a", "segments": 1}'
    incident = load_dump(RELEASE / "oom-outlier.pt").incident
    assert read_record(type(incident), json.loads(json.dumps(stored(incident)))) == incident


def test_earlier_versions_are_accepted():
    assert [check_version(found, 3, "It") for found in (1, 2.0, 3)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("found", "words"),
    [(4, "Upgrade"), (None, "no version"), *((bad, "no release") for bad in (0, True, "1", 1.5, [1], float("nan")))],
)
def test_other_versions_are_refused(found, words):
    with pytest.raises(FileFormatError, match=f"^The state .*{words}"):
        check_version(found, 3, "The state")


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path):
    def write(text):
        with atomic_write(tmp_path / "new/file.txt", private=True) as draft:
            draft.write_text("half")
            draft.write_text(text)

    write("old")
    with pytest.raises(TypeError):
        write(None)
    (path,) = (tmp_path / "new").iterdir()
    assert (path.name, path.read_text(), path.stat().st_mode & 0o777) == ("file.txt", "old", 0o600)


def plan_of(size):
    """``size`` examples in each of two buckets."""
    return replace(Plan.opening((50,), Ceiling()), limit_bytes=(size, size), costs=(COST_SCALE, 0, 0, 0, 0, 0))


def started(folder, size=8, rank=0, world_size=1, device="CPU"):
    log = RunLog(folder, rank, pytest.fail)
    facts = {"stage": "fit", "capacity_bytes": 1000, "memory_fraction": 0.85, "versions": {}}
    log.start(rank=rank, world_size=world_size, device=device, **facts)
    buckets = Buckets.estimate([(40, 4), (90, 9)], 2, [50], 100)
    log.write(SamplerEvent("MemoryBucketingSampler", buckets, plan_of(1).to_dict()), Footprint(1, 1, 2))
    log.write(PlanEvent(0, "growing", (1, 1), (size, size), plan_of(size).to_dict()))
    return log


def train(log, *steps):
    for step in steps:
        shape = Signature(8, 90, 9)
        record = StepRecord(step, step, shape, 10, 500, 20, 600, 480, 0, 0, 1000, 850, bucket=1, shape=shape)
        log.write(replace(record, seconds=0.1, is_new_shape=False))


def finish(log, steps):
    log.write(EndEvent(steps=steps))


def test_each_event_has_its_released_keys(tmp_path):
    log, dump = started(tmp_path), load_dump(RELEASE / "oom-outlier.pt")
    train(log, 0)
    sizes, outcome = (dump.signature, dump.incident.memory.needed_bytes), "Skipped it."
    log.write(OomEvent(0, 0, "train", "forward", *sizes, outcome=outcome, **vars(dump.diagnosis)))
    log.write(SkipEvent(0, "train", "failed alone", dump.incident.examples), NoticeEvent(0, "leak", "A leak."))
    finish(log, 1)
    logs = log.path, RELEASE / log.path.name
    now, released = (key_paths([{event["event"]: event} for event in read_events(path)]) for path in logs)
    assert released - now == set()


def test_two_jobs_at_once_are_told_apart(tmp_path):
    first, second = started(tmp_path, size=4), started(tmp_path, size=16)
    for step in range(3):
        train(first, step)
        train(second, 2 * step, 2 * step + 1)
    finish(second, 6)
    summary = run_json("report", tmp_path)
    assert [(r["steps"], r["status"]) for r in summary["runs"]] == [(3, "running or killed"), (6, "finished")]
    assert [run_json("export", tmp_path, "--run", n)["bucket_batch_size"] for n in (1, 2)] == [[4, 4], [16, 16]]
    assert "plan of run 2. Run 1 used the folder at the same time" in run("export", tmp_path).stderr

    train(started(tmp_path), 3, 4)
    assert run_json("report", tmp_path)["training"]["runs"] == [1, 3]
    assert run("export", tmp_path).stderr == ""


def test_the_ranks_of_two_jobs_are_told_apart(tmp_path, monkeypatch):
    for job, rank in [(1, 0), (2, 0), (2, 1), (1, 1)]:
        monkeypatch.setenv("MASTER_PORT", str(job))
        train(started(tmp_path, rank=rank, world_size=2, device=f"GPU of job {job}"), 0)
    ranks = run_json("report", tmp_path, "--run", 1)["training"]["ranks"]
    assert [rank["device"] for rank in ranks] == ["GPU of job 1"] * 2


def test_logs_stay_readable_after_their_folder_is_deleted(tmp_path):
    logs = [started(tmp_path / "memguard", size) for size in (4, 16)]
    shutil.rmtree(tmp_path / "memguard")
    for step in range(3):
        for log in logs:
            train(log, step)
    assert [event["event"] for event in read_events(logs[0].path)].count("start") == 2
    assert [r["steps"] for r in run_json("report", tmp_path)["runs"]] == [3, 3]
    assert run_json("export", tmp_path, "--run", 1)["bucket_batch_size"] == [4, 4]


def test_a_new_run_follows_a_killed_one_of_release_0_1(tmp_path):
    (tmp_path / "run-rank0.jsonl").write_bytes((RUN / "run-rank0.jsonl").read_bytes()[:-30])
    train(started(tmp_path), 0, 1)
    assert sorted(r["steps"] for r in run_json("report", tmp_path)["runs"]) == [2, 10]


@pytest.fixture
def exported(tmp_path):
    train(started(tmp_path), 0)
    return run_json("export", tmp_path)


def largest_batch(folder, document, key=None, value=None):
    """Under ``document``, with the dotted ``key`` set to ``value``."""
    if key:
        *parents, last = key.split(".")
        node = document
        for parent in parents:
            node = node[parent]
        node[last] = value
    (folder / "edited.json").write_text(document if isinstance(document, str) else json.dumps(document))
    return max(map(len, MemoryBucketingSampler(make_cuts([(90, 9)] * 48), plan=folder / "edited.json")))


@pytest.mark.parametrize(
    ("key", "value", "size"),
    [
        ("_comment", "for the V100s", 8),
        ("bucket_batch_size", [8.0, 8.0], 8),
        ("plan.limit_bytes", [8, 12], 12),
        ("plan.costs", [2 * COST_SCALE, 0, 0, 0, 0, 0], 4),
        ("plan.reach_size", 3, 3),
        ("plan.reach_frames", [180, 180], 2),
        ("plan.ceiling.size", 4, 4),
        ("plan.ceiling.frames", 270, 3),
        ("plan.ceiling.bucket_sizes", [8, 6], 6),
    ],
)
def test_an_edit_of_the_plan_is_obeyed(exported, tmp_path, key, value, size):
    assert largest_batch(tmp_path, exported, key, value) == size


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("bucket_batch_size", [4, 4]),
        ("bucket_batch_size", 4),
        ("bucket_duration_bins", [0.5, 2]),
        ("bucket_max_tokens", [4, 5]),
        ("format", "mine"),
        ("version", "1"),
        ("frames_per_second", 50),
        ("max_duration", 100),
        ("plan.max_cuts", 4),
        ("plan.ceiling.sise", 4),
        ("plan.ceiling.size", 0),
        ("plan.ceiling.size", True),
        ("plan.ceiling.bucket_sizes", [4]),
        ("plan.ceiling", None),
        ("plan.costs", [1, 2]),
        ("plan.limit_bytes", "8MiB"),
        ("plan.measured", [[1], 2]),
        ("plan.reach_size", float("inf")),
    ],
)
def test_any_other_edit_is_refused_by_its_key(exported, tmp_path, key, value):
    with pytest.raises(FileFormatError, match=key.removeprefix("plan.")):
        largest_batch(tmp_path, exported, key, value)


def test_a_repeated_key_is_refused(exported, tmp_path):
    with pytest.raises(FileFormatError, match=r"plan\.ceiling\.size' is given more than once"):
        largest_batch(tmp_path, json.dumps(exported).replace('"ceiling": {', '"ceiling": {"size": 4, '))


def test_edits_of_a_plan_of_release_0_1(tmp_path):
    def released():
        return json.loads((RUN / "plan.json").read_text())

    assert largest_batch(tmp_path, released(), "plan.ceiling.size", 4) == 4
    for key in ("bucket_batch_size", "bucket_duration_bins", "bucket_max_tokens", "plan.limit_bytes"):
        with pytest.raises(FileFormatError, match=key.removeprefix("plan.")):
            largest_batch(tmp_path, released(), key, [4] * 6)
    without_lists = {key: value for key, value in released().items() if not key.startswith("bucket_")}
    assert largest_batch(tmp_path, without_lists, "plan.reach_size", 3) == 3


@pytest.mark.parametrize("text", ["[" * 200_000, '{"a":' * 150 + "1" + "}" * 150], ids=["unclosed", "whole"])
def test_deep_json_is_no_plan_and_no_event(tmp_path, text):
    with pytest.raises(FileFormatError, match="is not a plan"):
        largest_batch(tmp_path, text)
    (tmp_path / "run-rank0.jsonl").write_text((RUN / "run-rank0.jsonl").read_text() + text)
    assert run_json("report", tmp_path)["steps"] == 10


def test_the_events_on_both_sides_of_a_hole_are_read(tmp_path):
    lines = (RUN / "run-rank0.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "holed").write_bytes(b"".join([*lines[:9], bytes(40 * 2**20), *lines[9:]]))
    assert list(read_events(tmp_path / "holed")) == list(read_events(RUN / "run-rank0.jsonl"))


@pytest.mark.parametrize("key", ["batch", "outline", "examples"])
def test_a_small_dump_that_unfolds_without_end_is_refused(tmp_path, key):
    lists = ["a"]
    for _ in range(40):
        lists = [lists, lists]
    one_long_id = "x" * 100_000
    parts = {"batch": lists, "outline": lists, "examples": [{"frames": 1, "id": one_long_id} for _ in range(5000)]}
    torch.save(torch.load(RELEASE / "oom-outlier.pt") | {key: parts[key]}, tmp_path / "shared.pt")
    result = run("inspect", tmp_path / "shared.pt", "--json")
    assert (result.exit_code, "repeats its own parts" in result.stderr) == (BAD_INPUT, True)


def test_a_dump_is_not_called_damaged_when_ram_is_short(monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    (line,) = run("inspect", RELEASE / "oom-outlier.pt").stderr.splitlines()
    assert "not enough free RAM" in line


def test_a_deep_dump_is_refused_in_one_line_and_never_written(tmp_path):
    dump, batch = load_dump(RELEASE / "oom-outlier.pt"), []
    for _ in range(MAX_DEPTH + 20):
        batch = [batch]
    document = dump_document(dump.incident, dump.diagnosis, batch, with_batch=True)
    torch.save(document, tmp_path / "written.pt")
    assert load_dump(tmp_path / "written.pt").diagnosis == dump.diagnosis
    torch.save(document | {"batch": batch}, tmp_path / "deep.pt")
    (line,) = run("inspect", tmp_path / "deep.pt").stderr.splitlines()
    assert f"more than {MAX_DEPTH} levels" in line
