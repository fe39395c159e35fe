import json
import statistics

import pytest
from lhotse.dataset import DynamicBucketingSampler
from lhotse.dataset.sampling.dynamic_bucketing import FixedBucketBatchSizeConstraint
from torch.utils.data import DataLoader

from memguard import MemGuard
from memguard.cli.output import BAD_INPUT, OK
from tests.cli.evidence import run, run_json
from tests.sampling.data import FromCuts, lazy_cuts
from tests.sampling.test_guarded import LIMIT, SIZES, cut_loader, shares
from tests.toy import Toy, fit, loader, trainer


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    cuts = lazy_cuts(SIZES, folder)
    fit(folder, Toy(), cut_loader(cuts), LIMIT)
    return folder, cuts


def test_a_frozen_plan_repeats_exactly_with_or_without_a_guard(learned, tmp_path):
    folder, cuts = learned
    result = run("export", folder)
    assert result.exit_code == OK
    plan = folder / "memguard" / "plan.json"
    assert f"bucket_batch_size: {json.loads(plan.read_text())['bucket_batch_size']}" in result.stdout

    guarded, alone = Toy(), Toy()
    guard = fit(tmp_path, guarded, cut_loader(cuts, plan=plan), LIMIT)
    trainer(tmp_path).fit(alone, cut_loader(cuts, plan=plan, workers=1))
    assert guarded.batches == alone.batches
    assert (guard.stats.splits, guard.stats.plan_changes) == (0, 0)
    assert 0.78 < statistics.median(shares(tmp_path)) <= 0.85


def test_the_fixed_sizes_serve_lhotses_own_sampler(learned, tmp_path):
    folder, cuts = learned
    document = run_json("export", folder, "-o", tmp_path / "plan.json")
    bins = document["bucket_duration_bins"]
    constraint = FixedBucketBatchSizeConstraint(bins, document["bucket_batch_size"])
    sampler = DynamicBucketingSampler(cuts, constraint=constraint, duration_bins=bins)
    guard = fit(tmp_path, Toy(), DataLoader(FromCuts(SIZES), sampler=sampler, batch_size=None), LIMIT)
    assert (guard.stats.examples, guard.stats.splits) == (len(SIZES), 0)
    assert 0.75 < max(shares(tmp_path)) <= 0.85


def test_a_run_without_a_sampler_and_a_folder_without_a_run(tmp_path):
    assert run("export", tmp_path).exit_code == BAD_INPUT
    fit(tmp_path, Toy(), loader(SIZES[:16]))
    result = run("export", tmp_path)
    assert result.exit_code == BAD_INPUT
    assert "used no memguard sampler" in result.stderr


@pytest.mark.slow
def test_a_long_tail_gets_its_own_bin_and_a_cut_that_never_fits_none(tmp_path):
    sizes = [*SIZES[:600], (400, 20), (30_000, 20)]
    fit(tmp_path, Toy(), cut_loader(lazy_cuts(sizes, tmp_path), sizes, buffer_size=200), LIMIT)
    document = run_json("export", tmp_path)
    assert document["bucket_duration_bins"][-2:] == [pytest.approx(1.19, abs=0.02), 4]
    assert document["bucket_batch_size"][-2] > 2 * document["bucket_batch_size"][-1]

    again = cut_loader(lazy_cuts(sizes, tmp_path), sizes, plan=tmp_path / "memguard/plan.json")
    guard = fit(tmp_path / "roomy", Toy(), again)
    assert guard.stats.examples == len(sizes)


def test_a_finished_job_that_is_started_again_keeps_its_plan(tmp_path):
    cuts = lazy_cuts(SIZES, tmp_path)
    fitter = trainer(tmp_path, MemGuard(memory_limit=LIMIT), max_steps=10)
    fitter.fit(Toy(), cut_loader(cuts))
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    document = run_json("export", tmp_path)
    again = trainer(tmp_path, MemGuard(memory_limit=LIMIT), max_steps=10)
    again.fit(Toy(), cut_loader(cuts), ckpt_path=tmp_path / "last.ckpt")
    assert run_json("export", tmp_path) == document


@pytest.mark.parametrize(
    "contents",
    [
        "trainer:\n  max_steps: 10\n",
        '{"format": "other"}',
        "see memguard-plan\n",
        '{"seed": 1, "sizes": {"format": "memguard-plan"}}',
    ],
)
def test_a_file_that_is_no_plan_is_not_replaced(learned, tmp_path, contents):
    (target := tmp_path / "config.json").write_text(contents)
    result = run("export", learned[0], "-o", target)
    assert (result.exit_code, target.read_text()) == (BAD_INPUT, contents)
    assert "is not a plan" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_earlier_plan_is_replaced_however_it_was_saved(learned, tmp_path, encoding):
    document = run_json("export", learned[0], "-o", target := tmp_path / "plan.json")
    target.write_text(json.dumps(document | {"plan": None}, indent=4, sort_keys=True), encoding, newline="\r\n")
    assert run("export", learned[0], "-o", target).exit_code == OK
    assert json.loads(target.read_text()) == document
