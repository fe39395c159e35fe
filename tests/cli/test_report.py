import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

from memguard import MemGuard, MemoryBatchSampler
from memguard.cli.output import BAD_INPUT, OK
from memguard.formats.runlog import is_logged
from memguard.tools.charts import envelope, spread
from memguard.units import MIB
from tests.cli.evidence import CULPRIT, Named, dump_outlier, imported_by, run, run_json
from tests.deep import Deep, train
from tests.toy import Toy, Utterances, events, fit, lengths, loader, too_many, trainer

CHARTS = {"memory", "signature", "predicted", "sizes", "time"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.ids, self.text = path.read_text(encoding="utf-8"), set(), set(), ""
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.ids.add(dict(attributes).get("id"))

    def handle_data(self, data):
        self.text += data


def report(folder, *options):
    summary = run_json("report", folder, *options)
    return summary, Page(folder / summary["page"])


def write_log(folder, lines, rank=0):
    (folder / f"run-rank{rank}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    """A run whose sampler starts with batches that are too large."""
    folder, sizes = tmp_path_factory.mktemp("sampled"), lengths(600)
    data = Utterances(sizes)
    sampler = MemoryBatchSampler(data.frames, data.tokens, max_frames=4000, shuffle=True, num_buckets=4)
    return folder, fit(folder, Toy(), loader(sizes, batch_sampler=sampler), limit="4MiB").stats


@pytest.fixture
def log(sampled):
    return [json.loads(line) for line in (sampled[0] / "memguard/run-rank0.jsonl").read_text().splitlines()]


def test_a_sampled_run_has_every_part_and_the_guards_totals(sampled):
    folder, stats = sampled
    summary, page = report(folder)
    assert stats.ooms > 0
    assert [summary[name] for name in ("steps", "ooms", "splits")] == [stats.steps, stats.ooms, stats.splits]
    assert len(summary["plan_changes"]) == stats.plan_changes
    assert page.ids >= CHARTS | {"failures", "buckets", "notices", "plans", "runs"}
    assert events(folder, "oom")[0]["remedy"] in page.text
    assert not re.search(r"https?:|<script|<link|src=|@import", page.source)

    steps = [step for step in events(folder, "step") if step["bucket"] == 0]
    padded = sum(step["shape"]["batch_size"] * step["shape"]["frames"] for step in steps)
    padding = 1 - sum(step["real_frames"] for step in steps) / padded
    assert summary["training"]["buckets"][0]["frame_padding"] == pytest.approx(padding)


def test_a_run_in_which_every_batch_is_split(tmp_path):
    data = loader(lengths(96, frames=(40, 60)), 16)
    stats = fit(tmp_path, Toy(), data, limit="1MiB", guard={"keep_batches": True}).stats
    summary, page = report(tmp_path)
    assert summary["splits"] == stats.steps
    assert summary["microbatches"] == stats.microbatches > 2 * stats.steps
    assert page.ids >= {"memory", "signature", "sizes", "time", "microbatches"}
    (bucket,) = summary["training"]["buckets"]
    assert bucket["microbatches"] == np.median([step["pieces"] for step in events(tmp_path, "step")])
    assert min(bucket["step_seconds"], bucket["examples_per_second"]) > 0


def test_a_batch_that_was_split_shows_what_it_would_have_needed(tmp_path):
    stats = fit(tmp_path, Toy(), loader(lengths(48, frames=(40, 60)), 8), "1MiB", {"on_oom": "split"}).stats
    assert (stats.splits > 0, stats.offloads, stats.recomputes) == (True, 0, 0)
    assert "true need" in report(tmp_path)[1].text


@pytest.mark.parametrize("has_ended", [True, False])
def test_offloads(tmp_path, has_ended):
    stats = train(tmp_path, Deep("contrastive"), "2MiB", data=loader([(30, 4)] * 4 + [(400, 9)] * 2, 2))
    most = max(step["offloaded_bytes"] for step in events(tmp_path, "step"))
    if not has_ended:
        path = tmp_path / "memguard/run-rank0.jsonl"
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    summary, page = report(tmp_path)
    assert (summary["offloads"], summary["peak_offloaded_bytes"]) == (stats.offloads, most)
    assert "offloaded" in page.ids
    assert f"{stats.offloads} offloaded" in run("report", tmp_path).output


def test_the_true_need_and_the_time_that_rescues_cost(log, tmp_path):
    def step(count, need, seconds, **help):
        sizes = {"needed_bytes": need * MIB, "batch_peak_bytes": min(need, 4) * MIB, "resting_bytes": 0}
        plain = {"ooms": 0, "pieces": 0, "offloaded_bytes": 0, "recomputed_blocks": 0, "optimizer_peak_bytes": 0}
        return logged | plain | sizes | {"count": count, "step": count, "seconds": seconds} | help

    logged = next(event for event in log if event["event"] == "step")
    fitted = [step(count, 1 + count % 3, 0.1 * (1 + count % 3)) for count in range(9)]
    rescued = [step(9, 8, 1.0, recomputed_blocks=3), step(10, 12, 6.2, offloaded_bytes=8 * MIB)]
    for rank in range(2):
        write_log(tmp_path, [log[0] | {"rank": rank, "world_size": 2}, *fitted, *rescued], rank)
    summary, page = report(tmp_path)
    assert [summary[key] for key in ("peak_share", "need_share", "recomputes", "offloads")] == [1, 3, 2, 2]
    assert summary["training"]["rescued_step_seconds"] == pytest.approx(7.2)
    assert summary["training"]["rescue_cost_seconds"] == pytest.approx(0.2 + 5)
    assert ("true need" in page.text, "rescues" in page.ids) == (True, True)

    write_log(tmp_path, [log[0], *rescued])
    assert report(tmp_path / "run-rank0.jsonl")[0]["training"]["rescue_cost_seconds"] is None


def test_a_log_from_before_offloading(log, tmp_path):
    new = ("offloaded_bytes", "offloads", "microbatches", "run_id", "needed_bytes", "recomputed_blocks", "recomputes")
    write_log(tmp_path, [{key: value for key, value in event.items() if key not in new} for event in log])
    summary, page = report(tmp_path)
    assert (summary["offloads"], summary["peak_offloaded_bytes"]) == (0, 0)
    assert page.ids >= CHARTS
    assert "offloaded" not in page.ids


def test_ids_stay_text_in_a_run_without_a_sampler(tmp_path):
    dump_outlier(tmp_path, Named())
    summary, page = report(tmp_path)
    assert summary["causes"] == {"outlier": 1}
    assert page.text.count(f"{CULPRIT}|[bold red]<script>alert(1)</script>[/]\\x1b[2J") == 1
    assert "script" not in page.tags
    assert summary["training"]["buckets"][-1]["bucket"] == "to 128 frames"


def test_a_unit_stays_text_in_the_charts(log, tmp_path):
    unit = r"</text><script>$\x$"
    write_log(tmp_path, [e | {"signature": e["signature"] | {"unit": unit}} if "signature" in e else e for e in log])
    _, page = report(tmp_path)
    assert f"batch size x {unit}" in page.text
    assert "script" not in page.tags


@pytest.mark.parametrize("steps", [0, 1, 20])
def test_a_killed_run(log, tmp_path, steps):
    cut = [place for place, event in enumerate(log) if event["event"] == "step"][steps]
    write_log(tmp_path, log[:cut])
    with (tmp_path / "run-rank0.jsonl").open("a") as file:
        file.write(json.dumps(log[cut])[:40])
    summary, page = report(tmp_path)
    assert (summary["status"], summary["steps"]) == ("running or killed", steps)
    assert ("memory" in page.ids) == (steps > 0)
    assert sum(event.get("ooms", 0) for event in log[:cut]) <= summary["ooms"] <= len(summary["failures"])


def test_runs_that_share_a_folder_and_a_callback(tmp_path):
    class Validating(Toy):
        def validation_step(self, batch, batch_idx):
            return self.loss(batch)

    data, guard = loader(lengths(16)), MemGuard(memory_limit="64MiB")
    fit(tmp_path, Toy(), data)
    first = trainer(tmp_path, guard)
    first.fit(Toy(spike=too_many(4, "forward")), data)
    first.save_checkpoint(tmp_path / "last.ckpt")
    trainer(tmp_path, guard, max_epochs=3).fit(Toy(), data, ckpt_path=tmp_path / "last.ckpt")
    trainer(tmp_path, guard).validate(Validating(), data, verbose=False)

    summary, _ = report(tmp_path)
    assert [(run["stage"], run["steps"]) for run in summary["runs"]] == [*[("fit", 2)] * 2, ("fit", 4), ("validate", 0)]
    assert summary["ooms"] == summary["runs"][1]["ooms"] == guard.stats.ooms
    assert summary["training"]["runs"] == [2, 3]
    assert report(tmp_path, "--run", 4)[0]["training"] is None
    assert run("report", tmp_path, "--run", 5).exit_code == BAD_INPUT


def test_a_million_steps_on_several_ranks_keep_their_peak(log, tmp_path):
    steps = [event for event in log if event["event"] == "step" and not event["ooms"]]
    counts = [count for count in (*range(2000), *range(2000, 10**6, 100)) if is_logged(count)]
    for rank in range(3):
        lines = [steps[count % len(steps)] | {"count": count, "step": count} for count in counts]
        lines[3000] |= {"batch_peak_bytes": 5 * MIB} if rank == 2 else {}
        others = [event for event in log[1:] if event["event"] not in ("step", "end")]
        write_log(tmp_path, [log[0] | {"rank": rank, "world_size": 3}, *others, *lines], rank)
    summary, page = report(tmp_path)
    assert (len(summary["runs"]), summary["steps"]) == (1, counts[-1] + 1)
    assert [rank["peak_share"] == 1.25 for rank in summary["training"]["ranks"]] == [False, False, True]
    assert summary["plan_changes"][0]["ranks"] == [0, 1, 2]
    assert "ranks" in page.ids
    assert len(page.source) < 2 * MIB


def test_thinning_keeps_the_extremes():
    x, y = np.arange(200_000.0), np.random.default_rng(0).random(200_000)
    y[123_457] = 1.5
    for thinned in (envelope(x, y), spread(x, y)):
        assert len(thinned[0]) <= 1200
        assert thinned[1].max() == 1.5


def test_damage_costs_only_what_is_damaged(log, tmp_path):
    step = next(event for event in log if event["event"] == "step")
    write_log(tmp_path, [*log, step | {"retries": "x"}, {"event": "oom"}, {"event": "of a later release"}])
    with (tmp_path / "run-rank0.jsonl").open("a") as file:
        file.write('\n{"event": "end",}\n')
    (tmp_path / "run-rank1.jsonl").touch()
    result = run("report", tmp_path)
    assert result.exit_code == OK
    assert "passed over 3 damaged events" in result.stderr
    assert "run-rank1.jsonl is not a memguard run log" in result.stderr


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (None, "holds no run log"),
        ({"format": "other"}, "not a memguard run log"),
        ({"version": 2}, "Upgrade"),
        ({"capacity_bytes": None}, "capacity_bytes cannot be"),
    ],
)
def test_bad_input_gets_one_line(log, tmp_path, start, message):
    if start:
        write_log(tmp_path, [log[0] | start])
    result = run("report", tmp_path)
    assert result.exit_code == BAD_INPUT
    (line,) = result.stderr.splitlines()
    assert message in line


def test_never_writes_over_the_evidence(sampled, tmp_path):
    folder = shutil.copytree(sampled[0] / "memguard", tmp_path / "copy")
    (folder / "train.log").write_text("step 1\n")
    for target in (folder / "train.log", folder / "run-rank0.jsonl", next(folder.glob("oom-*.pt"))):
        before = target.read_bytes()
        assert run("report", folder, "-o", target).exit_code == BAD_INPUT
        assert target.read_bytes() == before
    assert [run("report", folder).exit_code for _ in range(2)] == [0, 0]


def test_imports_no_training_library(sampled, tmp_path):
    imported = imported_by("report", sampled[0], "-o", tmp_path / "new/page.html")
    assert not imported & {"torch", "lhotse", "lightning", "pytorch_lightning"}
    assert (tmp_path / "new/page.html").exists()
