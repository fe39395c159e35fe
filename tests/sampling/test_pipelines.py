"""Lazy pipelines give every rank and every resumed run one order, or are refused by name."""

import itertools
import json
import os
import pickle
import random
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler, IterableDatasetWrapper
from lhotse.testing.dummies import dummy_cut
from torch.utils.data import DataLoader

from memguard import MemGuardError, MemoryBucketingSampler
from memguard.sampling.cuts import stand_in_for
from tests.ranks import ddp, run_ranks
from tests.sampling.data import FromCuts, WorkersShare, needs_indexes
from tests.sampling.test_resume import SIZES, counts, interrupted, resumed
from tests.toy import Toy, fit

pytestmark = pytest.mark.filterwarnings(
    "ignore:A lambda was passed", "ignore:Found cut with", "ignore:create_index", "error:.*cannot find its place"
)

COUNT = 180
MODULE_GENERATOR = random.Random()


class Corpus:
    def __init__(self, folder):
        rng, self.folder = random.Random(0), folder
        self.cuts = [dummy_cut(i, duration=rng.randint(100, 900) / 100, recording_duration=10) for i in range(COUNT)]
        self.cuts = [cut.drop_features() for cut in self.cuts]
        self.paths = [folder / f"cuts{index}.jsonl" for index in range(6)]
        for index, path in enumerate(self.paths):
            CutSet(self.cuts[index::6]).to_file(path)
        CutSet(self.cuts).to_file(folder / "all.jsonl")
        (folder / "shar").mkdir()
        CutSet(self.cuts).to_shar(folder / "shar", fields={}, shard_size=20)

    def plain(self):
        return CutSet.from_jsonl_lazy(self.folder / "all.jsonl")

    def parts(self):
        return [CutSet.from_jsonl_lazy(path).shuffle(buffer_size=10) for path in self.paths]

    def shar(self, **options):
        return CutSet.from_shar(in_dir=self.folder / "shar", shuffle_shards=True, **options)

    def noise(self):
        return CutSet(self.cuts[:10])


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return Corpus(tmp_path_factory.mktemp("corpus"))


class Shuffles:
    def __init__(self, cuts, rng):
        self.cuts, self.rng = list(cuts), rng

    def __iter__(self):
        self.rng.shuffle(self.cuts)
        return iter(self.cuts)


class CountsPasses:
    def __init__(self, cuts):
        self.cuts, self.passes, self.items = cuts, 0, 0

    def __iter__(self):
        self.passes += 1
        for cut in random.Random(self.passes).sample(self.cuts, len(self.cuts)):
            self.items += 1
            yield cut


class Entropic(CountsPasses):
    def __iter__(self):
        return iter(sorted(self.cuts, key=lambda cut: os.urandom(4)))


def cropping(draw):
    return lambda cut: cut.truncate(duration=round(cut.duration * (0.5 + draw() / 2), 2), preserve_id=True)


def crop_by_module_generator(cut):
    return cut.truncate(duration=round(cut.duration * MODULE_GENERATOR.uniform(0.5, 1), 2), preserve_id=True)


def peeked_at(cuts):
    next(iter(cuts))
    return cuts


PIPELINES = {
    "shuffle": lambda c: c.plain().shuffle(buffer_size=50),
    "shuffle, filter": lambda c: c.plain().shuffle(random.Random(1), buffer_size=50).filter(lambda cut: True),
    "shuffle, perturb": lambda c: c.plain().shuffle(buffer_size=50).perturb_speed(1.1).perturb_volume(2.0),
    "shuffle, mix": lambda c: c.plain().shuffle(buffer_size=50).mix(c.noise(), mix_prob=0.3, preserve_id="left"),
    "mix": lambda c: c.plain().mix(c.noise(), mix_prob=0.3, preserve_id="left"),
    "mix by generator": lambda c: c.plain().mix(c.noise(), mix_prob=0.3, preserve_id="left", seed=random.Random()),
    "mux": lambda c: CutSet.mux(*c.parts()),
    "randomized mux": lambda c: CutSet.mux(*c.parts(), seed="randomized"),
    "from_files": lambda c: CutSet.from_files(c.paths),
    "seeded from_files": lambda c: CutSet.from_files(c.paths, seed=3).repeat(1),
    "from_files, read before": lambda c: peeked_at(CutSet.from_files(c.paths)),
    "shar": lambda c: c.shar().map(lambda cut: cut),
    "map by random": lambda c: c.plain().map(cropping(random.random)),
    "map by numpy": lambda c: c.plain().map(cropping(lambda: np.random.rand())),
    "map by torch": lambda c: c.plain().map(cropping(lambda: torch.rand(()).item())),
    "map by closure": lambda c: c.plain().map(cropping(np.random.default_rng().random)),
    "map by global": lambda c: c.plain().map(crop_by_module_generator),
    "own, by random": lambda c: Shuffles(c.cuts, random),
    "own, by generator": lambda c: CutSet(Shuffles(c.cuts, np.random.RandomState())).filter(lambda cut: True),
    "own, by count": lambda c: CountsPasses(c.cuts),
}


def seed_process(seed):
    for set_seed in (random.seed, np.random.seed, torch.manual_seed, MODULE_GENERATOR.seed):
        set_seed(seed)


def make(cuts, **options):
    defaults = {"max_duration": 40, "num_buckets": 3, "buffer_size": 40, "num_cuts_for_bins_estimate": 30}
    return MemoryBucketingSampler(cuts, **{**defaults, "shuffle": True, **options})


def rows(batches, limit=None):
    found = []
    for batch in itertools.islice(batches, limit):
        random.random(), np.random.rand(), torch.rand(()), MODULE_GENERATOR.random()  # As a training step would.
        found += [int(cut.id.split("_")[0][-4:]) for cut in batch if "_dup" not in cut.id]
    return found


@pytest.mark.filterwarnings("ignore:.*seeded alike on all ranks")
@pytest.mark.parametrize("name", PIPELINES)
def test_ranks_and_resumed_runs_read_one_order(corpus, name):
    def in_process(seed, **options):
        seed_process(seed)
        sampler = make(PIPELINES[name](corpus), **options)
        sampler.set_epoch(1)
        return sampler

    first = in_process(1, world_size=2, rank=0)
    seen = rows(first, 6) + rows(in_process(2, world_size=2, rank=1), 6)
    resumed = in_process(3)
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert sorted(seen + rows(resumed)) == list(range(COUNT))


@pytest.mark.parametrize("name", PIPELINES)
def test_epochs_differ_and_the_programs_generators_are_left_alone(corpus, name):
    def epoch(number):
        sampler.set_epoch(number)
        return [(cut.id, cut.duration, type(cut)) for batch in itertools.islice(sampler, 95) for cut in batch]

    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item(), MODULE_GENERATOR.random()

    sampler = make(PIPELINES[name](corpus), shuffle=False, max_duration=None, max_cuts=1, buffer_size=1)
    seed_process(0)
    expected = draws()
    seed_process(0)
    assert epoch(0) != epoch(1) == epoch(1)
    assert draws() == expected


@pytest.mark.parametrize("endless", [lambda c: CutSet.infinite_mux(*c.parts()), lambda c: c.shar().repeat()])
def test_an_endless_pipeline_resumes(corpus, endless):
    sampler, resumed = make(endless(corpus)), make(endless(corpus))
    batches = iter(sampler)
    rows(batches, 40)
    resumed.load_state_dict(sampler.state_dict())
    assert rows(resumed, 20) == rows(batches, 20)


def test_a_shuffles_own_seed_counts(corpus):
    seeds = (0, 1, 2**200, "text", 0.5)
    orders = {tuple(rows(make(corpus.plain().shuffle(random.Random(seed), buffer_size=50)), 3)) for seed in seeds}
    assert len(orders) == len(seeds)


def test_resuming_a_shuffle_by_an_unseeded_generator_asks_for_a_seed(corpus):
    sampler, again = (make(corpus.plain().shuffle(random.Random(), buffer_size=50)) for _ in range(2))
    rows(sampler, 6)
    again.load_state_dict(sampler.state_dict())
    with pytest.warns(UserWarning, match="seed any generator given to cuts.shuffle"):
        assert sorted(rows(again)) == list(range(COUNT))


def test_a_run_that_shuffled_by_an_unseeded_generator_goes_on_without_it(corpus):
    """The file is from a release that gave ``shuffle(random.Random(), buffer_size=50)`` one order."""
    stored = json.loads((Path(__file__).parents[1] / "data" / "unseeded-shuffle-format-1.json").read_text())
    fresh, restored = (make(corpus.plain().shuffle(buffer_size=50)) for _ in range(2))
    fresh.set_epoch(1)
    restored.load_state_dict(stored["state"])
    assert rows(fresh) == stored["seen"] + stored["rest"]
    assert rows(restored) == stored["rest"]


@pytest.mark.parametrize(("seed", "world_size", "count"), [(1, 2, 1), (1, 1, 0), (None, 2, 0)])
def test_ranks_with_no_guard_are_warned_once_of_a_shuffles_own_generator(corpus, recwarn, seed, world_size, count):
    warnings.simplefilter("always")
    sampler = make(corpus.plain().shuffle(seed and random.Random(seed), buffer_size=50), world_size=world_size, rank=0)
    rows(sampler), rows(sampler)
    assert sum("seeded alike on all ranks" in str(warning.message) for warning in recwarn) == count


def _shuffled_on_a_rank(rank, folder):
    def run(seed):
        cuts = CutSet(WorkersShare(SIZES)).shuffle(random.Random(seed), buffer_size=50)
        data = DataLoader(FromCuts(SIZES), sampler=make(cuts, max_duration=8), batch_size=None)
        fit(folder, Toy(), data, use_distributed_sampler=False, max_steps=4, **ddp())

    warnings.filterwarnings("error", ".*seeded alike on all ranks")
    run(0)
    with pytest.raises(MemGuardError, match=r"seed any generator given to cuts\.shuffle"):
        run(rank)
    return "stopped"


def test_a_guard_on_two_ranks_asks_for_a_seed_only_if_their_orders_differ(tmp_path):
    assert [outcome.value for outcome in run_ranks(_shuffled_on_a_rank, tmp_path)] == ["stopped"] * 2


@needs_indexes
def test_indexed_manifests(tmp_path):
    def rank(number):
        seed_process(number)
        cuts = CutSet.from_files(corpus.paths, indexed=True).shuffle(buffer_size=20)
        return rows(make(cuts.mix(corpus.noise(), mix_prob=0.3, preserve_id="left"), world_size=2, rank=number))

    corpus = Corpus(tmp_path)
    assert sorted(rank(0) + rank(1)) == list(range(COUNT))


INDEXED = {
    "file": lambda c: CutSet.from_file(c.folder / "all.jsonl", indexed=True),
    "chain": lambda c: CutSet.from_files(c.paths, indexed=True, shuffle_iters=False),
    "mux": lambda c: CutSet.mux(*(CutSet.from_file(path, indexed=True) for path in c.paths), seed=1),
    "shuffle": lambda c: INDEXED["chain"](c).shuffle(random.Random(1), buffer_size=120),
}


@needs_indexes
@pytest.mark.parametrize("name", INDEXED)
@pytest.mark.parametrize("peeked_batches", [0, 1])
def test_a_place_that_lhotses_sampler_loaded_shortens_no_epoch(corpus, name, peeked_batches):
    options = {"max_duration": 40, "num_buckets": 3, "buffer_size": 30}
    earlier, later = (DynamicBucketingSampler(INDEXED[name](corpus), **options) for _ in range(2))
    rows(earlier, 5)
    later.load_state_dict(earlier.state_dict())
    rows(iter(later), peeked_batches)
    adopted = stand_in_for(later, keep_sizes=True)
    for epoch in range(2):
        adopted.set_epoch(epoch)
        assert sorted(rows(adopted)) == list(range(COUNT))


@needs_indexes
@pytest.mark.parametrize("name", INDEXED)
def test_repeated_indexed_manifests_resume_from_any_bookmark(corpus, name, monkeypatch):
    def sampler():
        return make(INDEXED[name](corpus).repeat(2, preserve_id=True))

    monkeypatch.setattr("memguard.sampling.pipelines._BOOKMARK_EVERY", 16)
    first = sampler()
    steps = [(rows([batch]), first.state_dict()) for batch in first]
    for taken in range(1, len(steps), 3):
        later = sampler()
        later.load_state_dict(steps[taken - 1][1])
        assert rows(later) == [row for batch, _ in steps[taken:] for row in batch]


def test_a_random_filter_on_the_sampler(corpus):
    def rank(number):
        seed_process(number)
        return rows(make(corpus.cuts, world_size=2, rank=number).filter(lambda cut: random.random() < 0.8))

    both = rank(0) + rank(1)
    assert 120 < len(both) == len(set(both)) < 170


@pytest.mark.parametrize(
    ("pipeline", "words"),
    [
        (lambda c: CutSet.mux(*c.parts(), seed="trng").repeat(), "LazyIteratorMultiplexer has seed='trng'"),
        (lambda c: c.plain().mix(c.noise(), seed="trng", preserve_id="left"), "LazyCutMixer has seed='trng'"),
        (lambda c: c.shar(seed="trng"), "LazySharIterator has seed='trng'"),
        (lambda c: c.shar(split_for_dataloading=True), "split_for_dataloading=True"),
        (lambda c: c.plain().shuffle(random.SystemRandom()), "SystemRandom"),
        (lambda c: Entropic(c.cuts), "because of Entropic"),
    ],
)
def test_an_order_that_cannot_repeat_is_refused_among_ranks(corpus, pipeline, words):
    with pytest.raises(MemGuardError, match=f"{words}.*world_size=1"):
        rows(make(pipeline(corpus), world_size=2, rank=1), 1)
    assert rows(make(pipeline(corpus)), 1)


def test_an_adopted_sampler_has_read_its_files_already(corpus):
    def rank(number):
        seed_process(number)
        cuts = CutSet.from_files(corpus.paths)
        theirs = DynamicBucketingSampler(
            cuts, max_duration=40, num_buckets=3, buffer_size=40, world_size=2, rank=number
        )
        return rows(stand_in_for(theirs, keep_sizes=True))

    assert sorted(rank(0) + rank(1)) == list(range(COUNT))


class Ids:
    def __getitem__(self, cuts):
        return [cut.id for cut in cuts]


@pytest.mark.parametrize("name", ["shuffle", "from_files", "own, by random"])
def test_workers_keep_their_different_seeds(corpus, name):
    torch.manual_seed(0)
    dataset = IterableDatasetWrapper(Ids(), make(PIPELINES[name](corpus)))
    batches = list(DataLoader(dataset, batch_size=None, num_workers=2))
    assert batches[0:10:2] != batches[1:10:2]


def test_changes_to_the_users_own_iterable_take_effect(corpus):
    own = CountsPasses(corpus.cuts[:50])
    sampler = make(CutSet(own).filter(lambda cut: True))
    assert len(rows(sampler)) == 50
    own.cuts = corpus.cuts
    assert len(rows(sampler)) == COUNT


def test_samplers_in_threads_do_not_disturb_each_other(corpus):
    def read():
        sampler = make(PIPELINES["map by random"](corpus))
        found.append([(cut.id, cut.duration) for batch in sampler for cut in batch])

    found, state = [], random.getstate()
    threads = [threading.Thread(target=read) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found[0] == found[1] == found[2]
    assert random.getstate() == state


def test_a_sampler_over_a_lazy_shuffle_can_be_pickled(corpus):
    sampler = make(PIPELINES["shuffle"](corpus))
    assert rows(pickle.loads(pickle.dumps(sampler))) == rows(sampler)


def halves_of_one_shuffle(corpus):
    cuts = corpus.plain().shuffle(buffer_size=30)
    short, long = cuts.filter(lambda cut: cut.duration < 5), cuts.filter(lambda cut: cut.duration >= 5)
    return CutSet.mux(short, long).shuffle(random.Random(2), buffer_size=20)


#: The pipeline and the epoch of each state that release 0.1.0 wrote, with Lhotse 1.33.
RELEASED = {
    "plain": (Corpus.plain, 2),
    "shuffle": (PIPELINES["shuffle"], 2),
    "shuffle, filter": (PIPELINES["shuffle, filter"], 2),
    "mux": (PIPELINES["mux"], 2),
    "halves": (halves_of_one_shuffle, 2),
    "shar": (PIPELINES["shar"], 2),
    "mix": (PIPELINES["mix"], 0),
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_state_of_the_first_release_resumes(corpus, name):
    stored = json.loads((Path(__file__).parents[1] / "data" / "lazy-states-format-1.json").read_text())[name]
    sampler = make(RELEASED[name][0](corpus))
    sampler.load_state_dict(stored["state"])
    assert rows(sampler) == stored["rest"]


def test_under_a_guard_an_unseeded_shuffle_resumes_inside_workers(tmp_path):
    def data(process):
        seed_process(process)
        sampler = MemoryBucketingSampler(
            CutSet(WorkersShare(SIZES)).shuffle(buffer_size=50), max_duration=8, buffer_size=100
        )
        return DataLoader(IterableDatasetWrapper(FromCuts(SIZES), sampler), batch_size=None, num_workers=2)

    first = interrupted(tmp_path, data(1))
    assert counts(first) == {0, 1}
    assert counts(first, resumed(tmp_path, data(2))[0]) == {1}
