"""The forms that Lhotse's samplers take: constraints, paired CutSets and text. A ceiling is a ceiling in all."""

import copy
import json
import random
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lhotse import CutSet
from lhotse.cut.text import TextExample
from lhotse.dataset import DynamicBucketingSampler, DynamicCutSampler, IterableDatasetWrapper
from lhotse.dataset.sampling.base import TimeConstraint, TokenConstraint
from lhotse.dataset.sampling.dynamic_bucketing import FixedBucketBatchSizeConstraint
from torch.utils.data import DataLoader

from memguard import MemGuardError, MemoryBucketingSampler
from memguard.planning.plan import COST_SCALE
from memguard.sampling.cuts import stand_in_for
from tests.sampling.data import FromCuts, is_allowed, lazy_cuts, make_cuts, row_of
from tests.toy import Toy, events, fit, lengths

pytestmark = pytest.mark.filterwarnings("ignore:You are using Dynamic", "error:.*cannot find its place")

SIZES = lengths(300)
CUTS = make_cuts(SIZES)
TEXTS = [TextExample(f"{row} " * (row % 29 + 1), tokens=np.arange(row % 29 + 1)) for row in range(200)]


@dataclass
class Table(FixedBucketBatchSizeConstraint):
    """Buckets of (seconds, characters): an example goes in the first that holds it."""

    def measure_length(self, example):
        return example.duration, len(example.supervisions[0].text)

    def select_bucket(self, buckets, example=None, example_len=None):
        seconds, characters = example_len or self.measure_length(example)
        return next(i for i, top in enumerate(self.max_seq_len_buckets) if seconds <= top[0] and characters <= top[1])


class InTokens(TokenConstraint):
    def measure_length(self, example):
        return round(example.duration / 0.08) + len(example.supervisions[0].text)


class FixedInTokens(FixedBucketBatchSizeConstraint):
    measure_length = InTokens.measure_length


@dataclass
class FewCharacters(TimeConstraint):
    """It limits something that it does not measure."""

    characters: int = 0

    def add(self, example):
        super().add(example)
        self.characters += len(example.supervisions[0].text)

    def exceeded(self):
        return self.characters > 60 or super().exceeded()

    def reset(self):
        super().reset()
        self.characters = 0


def random_constraint(rng):
    """With the bins that Lhotse's sampler would be given."""

    def sizes(count):
        return [rng.randint(1, 30) for _ in range(count)]

    seconds, tokens = [rng.uniform(0.3, 0.6), rng.uniform(0.6, 1), 1.3], [rng.randint(8, 15), rng.randint(16, 30), 99]
    table = [(top, characters) for top in seconds for characters in (rng.randint(3, 12), 99)]
    return rng.choice(
        [
            (TimeConstraint(rng.uniform(0.5, 20), quadratic_duration=rng.choice([None, 2])), seconds),
            (TimeConstraint(max_cuts=rng.randint(1, 30)), seconds),
            (FewCharacters(max_duration=rng.uniform(2, 20)), seconds),
            (InTokens(rng.randint(30, 500), rng.choice([None, 9]), quadratic_length=rng.choice([None, 40])), tokens),
            (FixedBucketBatchSizeConstraint(seconds, sizes(3)), seconds),
            (FixedInTokens(tokens, sizes(3)), tokens),
            (Table(table, sizes(6)), table),
        ]
    )


@settings(max_examples=40)
@given(st.integers(0, 10**6))
def test_no_adopted_batch_is_one_that_the_constraint_forbids(seed):
    rng = random.Random(seed)
    (constraint, bins), world_size = random_constraint(rng), rng.randint(1, 3)
    options = {"constraint": constraint, "shuffle": rng.random() < 0.7, "seed": seed, "world_size": world_size}
    buffer_size, has_buckets = rng.choice([20, 100, 1000]), rng.random() < 0.8
    change_at, room, ranks = rng.randint(0, 12), rng.randint(100, 3000), []
    for rank in range(world_size):
        if has_buckets:
            theirs = DynamicBucketingSampler(CUTS, duration_bins=bins, buffer_size=buffer_size, rank=rank, **options)
        else:
            theirs = DynamicCutSampler(CUTS, shuffle_buffer_size=buffer_size, rank=rank, **options)
        batches = iter(ours := stand_in_for(theirs, keep_sizes=True))
        ranks.append(list(islice(batches, change_at)))
        plan = replace(ours.core.plan, costs=(0, COST_SCALE, COST_SCALE, 0, 0, 0))
        ours.core.schedule(replace(plan, limit_bytes=(room,) * len(plan.limit_bytes)))
        ranks[-1] += batches
    assert all(is_allowed(constraint, batch) for batches in ranks for batch in batches)
    assert len(set(map(len, ranks))) == 1
    ids = [cut.id for batches in ranks for batch in batches for cut in batch]
    assert sorted(int(name) for name in ids if "_dup" not in name) == list(range(len(SIZES)))


def test_each_bucket_of_a_table_gets_its_own_size_and_resumes():
    constraint = Table([(0.7, 8), (0.7, 99), (1.3, 12), (1.3, 99)], [16, 4, 8, 2])

    def make():
        return MemoryBucketingSampler(CUTS, constraint=constraint, shuffle=True, buffer_size=100)

    batches, sizes = list(make()), {}
    for batch in batches:
        sizes.setdefault(constraint.select_bucket(None, batch[0]), []).append(len(batch))
    assert [sorted(sizes[bucket])[1] for bucket in range(4)] == [16, 4, 8, 2]
    first, resumed = make(), make()
    list(islice(first, 20))
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [list(batch.ids) for batch in resumed] == [list(batch.ids) for batch in batches[20:]]


def test_in_an_endless_stream_a_rare_bucket_does_not_wait_for_ever():
    cuts = make_cuts([(200, 5)]).to_eager() + make_cuts([(50, 5)] * 2000).modify_ids(lambda name: f"{name}_")
    constraint = FixedBucketBatchSizeConstraint([1.0, 3.0], [10, 10])
    batches = islice(MemoryBucketingSampler(list(cuts), constraint=constraint, buffer_size=30), 60)
    assert [len(batch) for batch in batches if batch[0].duration == 2] == [1]


def test_buckets_that_have_no_examples_are_reported_within_the_constraint(tmp_path):
    sampler = MemoryBucketingSampler(CUTS, constraint=InTokens(900), duration_bins=[2, 15, 25, 99, 255], shuffle=True)
    fit(tmp_path, Toy(), DataLoader(FromCuts(SIZES), sampler=sampler, batch_size=None), "3MiB", max_steps=8)
    plans = events(tmp_path, "plan")
    assert plans[0]["before"][-1] == 900 // 256
    assert max(size for plan in plans for size in plan["before"] + plan["after"]) <= 900 // 2


def test_a_sampler_without_buckets_keeps_its_order():
    theirs = DynamicCutSampler(CUTS, max_cuts=7, shuffle_buffer_size=50)
    assert [list(batch.ids) for batch in stand_in_for(theirs, keep_sizes=True)] == [list(b.ids) for b in theirs]


def test_adopted_ranks_share_one_order_whatever_the_seed(tmp_path):
    cuts = lazy_cuts(SIZES, tmp_path)
    cuts = CutSet.mux(cuts, cuts.modify_ids(lambda name: str(int(name) + 300)), seed="trng")
    options = {"max_duration": 9, "shuffle": True, "seed": "trng", "world_size": 2, "buffer_size": 100}
    ranks = [stand_in_for(DynamicBucketingSampler(cuts, rank=rank, **options), keep_sizes=True) for rank in range(2)]
    assert sorted(row_of(cut) for sampler in ranks for batch in sampler for cut in batch) == list(range(600))


class Triple(TimeConstraint):
    def measure_length(self, example):
        return 1, 2, 3


@pytest.mark.parametrize(
    ("cuts", "options", "words"),
    [
        (CUTS, {"constraint": Triple(10)}, r"Triple cannot batch .* \(1, 2, 3\)"),
        (CUTS, {"constraint": TokenConstraint(10)}, "TokenConstraint cannot batch the MonoCut .*num_tokens"),
        (CUTS, {"constraint": FixedBucketBatchSizeConstraint([0.5], [3])}, "is in none of the buckets"),
        (TEXTS, {"max_duration": 10}, "in seconds, and a TextExample has no duration"),
        ([TextExample("hello")], {"max_cuts": 2}, "'hello' has neither a duration nor tokens"),
        ([*CUTS, *TEXTS], {"max_cuts": 2}, "Some examples have a duration and others have none"),
    ],
)
def test_what_cannot_be_batched_is_refused_by_name(cuts, options, words):
    with pytest.raises(MemGuardError, match=words):
        list(MemoryBucketingSampler(cuts, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"constraint": TokenConstraint(max_tokens=60, max_examples=4)},
        {"constraint": TimeConstraint(max_cuts=4)},
        {"max_cuts": 4},
        {"max_cuts": 4, "tokens_fn": lambda example: example.num_tokens},
    ],
)
def test_text_examples(options):
    sampler = MemoryBucketingSampler(cuts=CutSet(TEXTS), shuffle=True, **options)
    batches = list(sampler)
    assert sorted(example.text for batch in batches for example in batch) == sorted(text.text for text in TEXTS)
    assert all(is_allowed(options.get("constraint", TokenConstraint(max_examples=4)), batch) for batch in batches)
    assert max(map(len, batches)) == 4
    assert 25 < max(sampler.duration_bins) < 29


@pytest.mark.parametrize("kind", ["eager", "lazy", "shuffled"])
def test_paired_cut_sets(tmp_path, kind):
    def side(name, sizes):
        (tmp_path / name).mkdir()
        cuts = make_cuts(sizes) if kind == "eager" else lazy_cuts(sizes, tmp_path / name)
        return cuts.shuffle(random.Random(1), buffer_size=50) if kind == "shuffled" else cuts

    sampler = MemoryBucketingSampler(side("a", SIZES), side("b", SIZES[::-1]), max_duration=8, shuffle=True)
    sampler.filter(lambda cut: cut.duration > 0.3)
    resumed = copy.deepcopy(sampler)
    echo = type("Echo", (), {"__getitem__": lambda _, batch: batch})()
    batches = list(IterableDatasetWrapper(echo, sampler))
    assert all(list(source.ids) == list(target.ids) for source, target in batches)
    assert all(cut.duration == SIZES[-1 - row_of(cut)][0] / 100 for _, target in batches for cut in target)
    assert all(is_allowed(TimeConstraint(8.001), source) for source, _ in batches)
    kept = [row for row in range(300) if min(SIZES[row][0], SIZES[-1 - row][0]) > 30]
    assert sorted(row_of(cut) for source, _ in batches for cut in source) == kept
    list(islice(sampler, 5))
    resumed.load_state_dict(sampler.state_dict())
    assert [list(source.ids) for source, _ in resumed] == [list(source.ids) for source, _ in batches[5:]]


def test_pairs_in_different_orders():
    others = list(CUTS)[::-1]
    with pytest.raises(MemGuardError, match=r"not in the same order.*consistent_ids=False"):
        list(MemoryBucketingSampler(CUTS, others, max_cuts=5))
    assert sum(len(b) for _, b in MemoryBucketingSampler(CUTS, others, max_cuts=5, consistent_ids=False)) == 300


def test_token_ids_are_counted_under_a_constraint_unless_the_state_counted_characters():
    cuts = make_cuts(SIZES)
    for cut in cuts:
        cut.supervisions[0].tokens = [1, 2]
    earlier = MemoryBucketingSampler(cuts, max_duration=9, shuffle=True)
    rest = len(SIZES) - sum(map(len, islice(earlier, 4)))
    assert max(tokens for _, tokens in earlier.core.buckets.largest) > 2
    fresh, resumed = (MemoryBucketingSampler(cuts, constraint=TimeConstraint(9), shuffle=True) for _ in range(2))
    assert {tokens for _, tokens in fresh.core.buckets.largest} == {2}
    resumed.load_state_dict(earlier.state_dict())
    assert sum(map(len, resumed)) == rest
