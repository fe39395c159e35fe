"""The two samplers, without a guard."""

import copy
import inspect
import itertools
import json
import pickle

import numpy as np
import pytest
import torch
from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler
from lhotse.dataset.sampling.base import CutSampler, TimeConstraint
from lhotse.testing.dummies import dummy_recording

from memguard import MemGuardError, MemoryBatchSampler, MemoryBucketingSampler
from memguard.errors import FileFormatError
from memguard.formats.plan import plan_document
from memguard.planning.plan import Ceiling, Plan
from tests.sampling.data import lazy_cuts, make_cuts, row_of
from tests.toy import lengths

SIZES = lengths(600)
FRAMES, TOKENS = zip(*SIZES, strict=True)


def rows(sampler, limit=None):
    return [[row_of(cut) for cut in batch] for batch in itertools.islice(sampler, limit)]


def flat(batches):
    return sorted(row for batch in batches for row in batch)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_ceiling_is_a_bound_and_nothing_is_lost(tmp_path, is_lazy, shuffle):
    cuts = lazy_cuts(SIZES, tmp_path) if is_lazy else make_cuts(SIZES)
    options = {"max_duration": 12, "max_cuts": 20, "quadratic_duration": 3}
    sampler = MemoryBucketingSampler(cuts, **options, shuffle=shuffle, buffer_size=200, num_buckets=5)
    batches = rows(sampler)
    assert isinstance(sampler, CutSampler)
    assert flat(batches) == list(range(600))
    assert sampler.diagnostics.kept_cuts == 600
    used = [len(batch) * ((seconds := max(FRAMES[row] for row in batch) / 100) + seconds**2 / 3) for batch in batches]
    assert 11.5 < max(used) <= 12 + 1e-9
    assert max(map(len, batches)) == 20


def test_a_batch_may_reach_its_ceiling_exactly():
    assert [len(batch) for batch in MemoryBucketingSampler(make_cuts([(110, 5)] * 30), max_duration=11)] == [10] * 3


def test_batches_differ_between_epochs_and_are_spread_over_the_epoch():
    sizes = lengths(4000)
    sampler = MemoryBucketingSampler(make_cuts(sizes), max_duration=10, shuffle=True, num_buckets=8)
    first, again = rows(sampler), rows(sampler)
    sampler.set_epoch(1)
    second = rows(sampler)
    assert first == again
    assert not set(map(frozenset, first)) & set(map(frozenset, second))
    pairs = [
        {pair for batch in epoch for pair in itertools.combinations(sorted(batch), 2)} for epoch in (first, second)
    ]
    assert len(pairs[0] & pairs[1]) < 0.25 * len(pairs[0])
    longest = [max(sizes[row][0] for row in batch) for batch in first]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.15
    assert abs(np.corrcoef(longest[1:], longest[:-1])[0, 1]) < 0.15


def test_tokens_are_grouped_within_buckets():
    sizes = lengths(4000)

    def token_padding(**options):
        batches = rows(
            MemoryBucketingSampler(make_cuts(sizes), max_duration=20, shuffle=True, num_buckets=8, **options)
        )
        return 1 - sum(u for _, u in sizes) / sum(len(b) * max(sizes[row][1] for row in b) for b in batches)

    assert token_padding() < 0.12 < 0.3 < token_padding(tokens_fn=lambda cut: 0)


def test_filter_and_map():
    sampler = MemoryBucketingSampler(make_cuts(SIZES), max_duration=10)
    sampler.filter(lambda cut: cut.duration > 0.5).map(lambda cuts: cuts.modify_ids(lambda name: f"{name}_mapped"))
    cuts = [cut for batch in sampler for cut in batch]
    assert sorted(map(row_of, cuts)) == [row for row in range(600) if FRAMES[row] > 50]
    assert all(cut.id.endswith("_mapped") and cut.dataloading_info["rank"] == 0 for cut in cuts)
    assert sampler.diagnostics.discarded_cuts == 600 - len(cuts)


@pytest.mark.filterwarnings("ignore:A lambda was passed")
def test_an_endless_mux(tmp_path):
    cuts = lazy_cuts(SIZES, tmp_path)
    short, long = cuts.filter(lambda cut: cut.duration < 0.5), cuts.filter(lambda cut: cut.duration >= 0.5)
    mixed = CutSet.mux(short.repeat(), long.repeat(), weights=[3, 1])
    sampler = MemoryBucketingSampler(
        mixed, max_duration=10, shuffle=True, buffer_size=300, num_cuts_for_bins_estimate=500
    )
    drawn = flat(rows(sampler, 200))
    assert len(drawn) > 3000
    assert np.mean([FRAMES[row] < 50 for row in drawn]) == pytest.approx(0.75, abs=0.04)


def test_padded_cuts_resume_though_their_ids_are_made_up(tmp_path):
    def make():
        return MemoryBucketingSampler(CutSet.from_jsonl_lazy(tmp_path / "c.jsonl").pad(duration=2), max_duration=20)

    CutSet.from_cuts(dummy_recording(index).to_cut() for index in range(600)).to_file(tmp_path / "c.jsonl")
    sampler, other = make(), make()
    next(iter(sampler))
    other.load_state_dict(sampler.state_dict())
    assert sum(map(len, other)) == 590


def test_shar(tmp_path):
    cuts = CutSet.from_cuts(dummy_recording(index, with_data=True).to_cut() for index in range(12))
    cuts.to_shar(tmp_path, {"recording": "wav"}, shard_size=5)
    batches = list(MemoryBucketingSampler(CutSet.from_shar(in_dir=tmp_path), max_duration=5, shuffle=True))
    assert [len(batch) for batch in batches] == [5, 5, 2]
    assert len({cut.id for batch in batches for cut in batch}) == 12
    assert batches[0][0].load_audio().shape == (1, 16000)


def test_ranks_share_the_data_and_mark_their_padding():
    samplers = [MemoryBucketingSampler(make_cuts(SIZES[:9]), max_cuts=2, world_size=4, rank=rank) for rank in range(4)]
    ids = [[cut.id for batch in sampler for cut in batch] for sampler in samplers]
    assert {len(names) for names in ids} == {3}
    assert sorted(int(name) for names in ids for name in names if "_dup" not in name) == list(range(9))


@pytest.mark.parametrize("front", ["cuts", "indices"])
def test_state_dict_resumes_the_same_batches(tmp_path, front):
    def make():
        if front == "cuts":
            return MemoryBucketingSampler(lazy_cuts(SIZES, tmp_path), max_duration=10, shuffle=True, buffer_size=100)
        return MemoryBatchSampler(FRAMES, TOKENS, max_frames=1000, shuffle=True, buffer_size=100)

    read = rows if front == "cuts" else lambda sampler, limit=None: list(itertools.islice(sampler, limit))
    sampler = make()
    sampler.set_epoch(3)
    whole = read(sampler)
    read(sampler, 17)
    resumed = make()
    resumed.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    resumed.set_epoch(3)
    for other in (pickle.loads(pickle.dumps(sampler)), copy.deepcopy(sampler), resumed):
        assert read(other) == whole[17:]
        assert read(other) == whole


def test_resuming_in_another_order_warns_and_loses_nothing():
    cuts = make_cuts([(50, 5)] * 600)
    sampler = MemoryBucketingSampler(cuts, max_duration=10)
    rows(sampler, 5)
    other = MemoryBucketingSampler(list(cuts)[::-1], max_duration=10)
    other.load_state_dict(sampler.state_dict())
    with pytest.warns(UserWarning, match="starts again"):
        assert flat(rows(other)) == list(range(600))


def test_the_batch_sampler_serves_any_dataset():
    sampler = MemoryBatchSampler(torch.tensor(FRAMES), max_frames=500, max_batch_size=12, shuffle=True)
    batches = [batch.tolist() for batch in torch.utils.data.DataLoader(range(600), batch_sampler=sampler)]
    assert flat(batches) == list(range(600))
    assert max(len(batch) * max(FRAMES[row] for row in batch) for batch in batches) <= 500
    assert max(map(len, batches)) == 12


def test_with_no_ceiling_and_no_guard_it_says_what_it_needs():
    with pytest.raises(MemGuardError, match=r"max_duration= or plan=.*MemGuard"):
        iter(MemoryBucketingSampler(make_cuts(SIZES)))
    with pytest.raises(MemGuardError, match=r"max_frames= or plan=.*MemGuard"):
        iter(MemoryBatchSampler(FRAMES))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: MemoryBucketingSampler("cuts.jsonl"), "Give a CutSet"),
        (lambda: MemoryBucketingSampler(iter(make_cuts(SIZES))), "more than once"),
        (lambda: MemoryBucketingSampler([], max_duration=-1), "max_duration=-1"),
        (lambda: MemoryBucketingSampler([], duration_bins=[3, 2]), "shortest first"),
        (lambda: MemoryBucketingSampler([], world_size=2, rank=2), "below world_size=2"),
        (lambda: MemoryBucketingSampler([], tokens_fn="text"), "tokens_fn='text'"),
        (lambda: iter(MemoryBucketingSampler([], max_cuts=1, seed="trng", world_size=2, rank=0)), "same integer seed"),
        (lambda: MemoryBucketingSampler([], 100), "Give options by keyword"),
        (lambda: MemoryBucketingSampler([], constraint=TimeConstraint(10), max_cuts=3), "not both"),
        (lambda: MemoryBucketingSampler([], constraint=10), "Give a SamplingConstraint"),
        (lambda: MemoryBatchSampler([1.5, 2]), r"frames\[0\] is 1.5"),
        (lambda: MemoryBatchSampler([1, 2], [1]), "2 frames but 1 tokens"),
        (lambda: MemoryBatchSampler([]), "one length for each"),
    ],
)
def test_wrong_arguments(make, words):
    with pytest.raises((ValueError, TypeError, MemGuardError), match=words):
        make()


PLAN = json.dumps(plan_document(Plan.opening((50,), Ceiling(size=7)), 100), indent=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "plan.json").write_text(PLAN, encoding=encoding, newline="\r\n")
    assert max(map(len, MemoryBucketingSampler(make_cuts(SIZES), plan=tmp_path / "plan.json"))) == 7


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (PLAN[:200], "not whole JSON"),
        ("[]", "not a plan"),
        (PLAN.replace('"version": 1', '"version": 2'), "Upgrade"),
        (PLAN.replace('"frames_per_second": 100', '"frames_per_second": null'), "another unit"),
        (PLAN.replace('"size": 7', '"size": -7'), "-7 is not a whole number"),
        (PLAN.replace("50", "50, 60", 1), "2 edges need 3 limits"),
        (PLAN.replace('"costs"', '"prices"'), "plan.costs is missing"),
    ],
)
def test_a_bad_plan(tmp_path, text, words):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(FileFormatError, match=words):
        MemoryBucketingSampler(make_cuts(SIZES), plan=tmp_path / "plan.json")


def test_every_keyword_of_lhotses_sampler_is_accepted():
    parameters = inspect.signature(DynamicBucketingSampler).parameters.values()
    defaults = {parameter.name: parameter.default for parameter in parameters if parameter.name != "cuts"}
    assert flat(rows(MemoryBucketingSampler(make_cuts(SIZES), **{**defaults, "max_duration": 10}))) == list(range(600))


def test_shuffle_buffer_size_adds_to_the_buffer():
    def batches(**options):
        return rows(MemoryBucketingSampler(make_cuts(SIZES), max_duration=10, shuffle=True, **options))

    assert batches(buffer_size=50, shuffle_buffer_size=150, concurrent=True) == batches(buffer_size=200)
    assert batches(buffer_size=50) != batches(buffer_size=200)


@pytest.mark.parametrize("duration", [float("nan"), float("inf"), -0.001, 1e300, None])
@pytest.mark.parametrize("estimated_from", [1, 10_000])
def test_a_cut_with_an_impossible_duration_is_named(duration, estimated_from):
    cuts = list(make_cuts(SIZES))
    cuts[417].duration = duration
    with pytest.raises(ValueError, match="Cut '417' has duration="):
        list(MemoryBucketingSampler(cuts, max_duration=10, num_cuts_for_bins_estimate=estimated_from))
