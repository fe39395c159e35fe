"""Each of Lhotse's undeclared names is used once, so that a release which moves one fails here, and not in a run."""

import pytest
from lhotse import CutSet
from lhotse.dataset import DynamicCutSampler, IterableDatasetWrapper, RoundRobinSampler, ZipSampler
from lhotse.testing.dummies import dummy_cut

from memguard.private import lhotse as private
from tests.sampling.data import make_cuts, needs_indexes, resumable_cuts, row_of
from tests.toy import lengths

pytestmark = pytest.mark.filterwarnings("ignore:You are using Dynamic", "ignore:create_index")
CUTS = make_cuts(lengths(40))


def sampler():
    return DynamicCutSampler(CUTS, max_cuts=4)


def manifests(folder):
    for part in range(8):
        CutSet(list(CUTS)[part::8]).to_file(folder / f"{part}.jsonl")
    return sorted(folder.glob("*.jsonl"))


def test_classes_by_name():
    assert private.is_instance(sampler(), "dataset.ZipSampler", "dataset.DynamicCutSampler")
    assert not private.is_instance(sampler(), "dataset.RoundRobinSampler", "lazy.LazyShuffler")
    assert all(hasattr(DynamicCutSampler, name) for name in private.BATCHING_METHODS)


def test_filters_and_transforms():
    filtered = sampler().filter(lambda cut: row_of(cut) > 0).filter(lambda cut: row_of(cut) < 3)
    assert [row_of(cut) for cut in CUTS if private.filter_of(filtered)(cut)] == [1, 2]
    assert (private.has_filter(sampler()), private.has_filter(filtered)) == (False, True)
    assert private.transforms_of(sampler().map(sorted)) == [sorted]
    zipped = ZipSampler(sampler(), sampler())
    private.transforms_of(zipped).append(lambda cuts: cuts.subset(first=1))
    assert len(next(iter(zipped))) == 1


def test_a_loaded_state(tmp_path):
    fresh, other = (DynamicCutSampler(resumable_cuts(lengths(40), tmp_path), max_cuts=4) for _ in range(2))
    assert not private.has_loaded_state(fresh)
    fresh.load_state_dict(other.state_dict())
    assert private.has_loaded_state(fresh)


def test_the_wrappers_iterator():
    class Ids:
        def __getitem__(self, cuts):
            return list(cuts.ids)

    batches, wrapper = list(sampler()), IterableDatasetWrapper(Ids(), sampler())
    private.set_iterator(wrapper, iter(batches[3:]))
    assert next(wrapper) == list(batches[3].ids)


@pytest.mark.parametrize("kind", ["files", "shar", "mix"])
def test_the_count_of_passes_sets_the_order(tmp_path, kind):
    def epoch(number):
        if kind == "files":
            cuts = CutSet.from_files(paths)
        elif kind == "shar":
            cuts = CutSet.from_shar(in_dir=tmp_path / "shar", shuffle_shards=True, stateful_shuffle=True)
        else:
            from_disk = CutSet.from_jsonl_lazy(tmp_path / "dummies.jsonl")
            cuts = from_disk.mix(dummies, mix_prob=0.5, preserve_id="left")
        private.set_pass_count(cuts.data, number, seed=5)
        return [(cut.id, type(cut)) for cut in cuts]

    paths, dummies = manifests(tmp_path), CutSet([dummy_cut(index).drop_features() for index in range(30)])
    dummies.to_file(tmp_path / "dummies.jsonl")
    (tmp_path / "shar").mkdir()
    CUTS.to_shar(tmp_path / "shar", fields={}, shard_size=5)
    assert epoch(0) != epoch(1) == epoch(1)


@needs_indexes
def test_a_loaded_place_is_forgotten(tmp_path):
    read, loaded = (resumable_cuts(lengths(40), tmp_path).data for _ in range(2))
    next(iter(read))
    for count in (39, 40):
        loaded.load_state_dict(read.state_dict())
        if count == 40:
            private.forget_loaded_place(loaded)
        assert sum(1 for _ in loaded) == count


@needs_indexes
def test_a_chain_resumes_in_its_second_pass(tmp_path):
    def chain():
        first, second = (CutSet.from_file(path, indexed=True) for path in paths[:2])
        return (first + second).data

    paths = manifests(tmp_path)
    read, resumed = chain(), chain()
    whole = [cut.id for cut in read]
    next(iter(read))
    resumed.load_state_dict(private.without_stale_parts(read.state_dict()))
    assert [cut.id for cut in resumed] == whole[1:]


def test_another_function_makes_a_samplers_batches():
    zipped = ZipSampler(sampler(), sampler())
    private.set_next_batch(zipped, lambda: private.next_batch(zipped).subset(first=1))
    assert private.is_fused(zipped)
    assert len(next(iter(zipped))) == 1
    private.set_next_batch(zipped, None)
    assert len(next(zipped)) == 8


@pytest.mark.parametrize("randomize", [False, True])
def test_a_round_robins_turn(randomize):
    def make():
        parts = (DynamicCutSampler(CUTS.subset(first=4 * size), max_cuts=size) for size in (1, 2, 3))
        return RoundRobinSampler(*parts, randomize=randomize, seed=3)

    robin, other = make(), iter(make())
    robin.set_epoch(2)
    private.set_first_turn(other, 2)
    assert private.turn_of(other) == private.turn_of(iter(robin))
    for _ in range(12):
        while (inner := private.next_in_turn(other)).diagnostics.kept_batches == 4:
            private.drop_from_turns(other)
        assert len(next(other)) == len(next(robin)) == inner.max_cuts
        private.set_turn(copied := make(), *private.turn_of(robin))
        assert private.turn_of(copied) == private.turn_of(other)
