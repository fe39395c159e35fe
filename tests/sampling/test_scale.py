"""How much is read to start and to resume. It must not depend on the size of the corpus or the length of the run."""

import json
import random
from itertools import islice

import pytest
from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler

from memguard import MemoryBatchSampler, MemoryBucketingSampler
from memguard.sampling import pipelines, reader
from memguard.sampling.cuts import stand_in_for
from tests.sampling.data import lazy_cuts, make_cuts, needs_indexes
from tests.toy import lengths

pytestmark = pytest.mark.filterwarnings("error:.*cannot find its place")
SIZES = lengths(400)


@pytest.fixture
def reads():
    """Goes in ``cuts.map``, and counts what passes. It is a class, because a sampler copies its pipeline."""

    class Reads:
        count = 0

        def __call__(self, cut):
            Reads.count += 1
            return cut

        def during(self, work):
            before = Reads.count
            work()
            return Reads.count - before

    return Reads()


def ids(sampler, count):
    return [list(batch.ids) for batch in islice(sampler, count)]


def resumed_from(sampler, fresh):
    fresh.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    return fresh


@pytest.mark.parametrize("buffer_size", [500, 3000])
def test_given_bins_it_starts_with_at_most_twice_lhotses_reading(tmp_path, reads, buffer_size):
    cuts = lazy_cuts(SIZES, tmp_path).repeat().map(reads)
    theirs = DynamicBucketingSampler(cuts, max_duration=9, duration_bins=[0.5, 0.9], buffer_size=buffer_size)
    ours = stand_in_for(theirs, keep_sizes=True)
    assert reads.during(lambda: ids(ours, 1)) <= 2 * reads.during(lambda: ids(theirs, 1))


def test_a_concurrent_sampler_starts_on_a_part_of_its_buffer(tmp_path, reads):
    cuts = lazy_cuts(SIZES, tmp_path).repeat().map(reads)
    sampler = MemoryBucketingSampler(cuts, max_duration=9, duration_bins=[0.5], buffer_size=10_000, concurrent=True)
    assert reads.during(lambda: ids(sampler, 1)) <= 2 * 1000


def test_a_stream_with_a_random_seed_is_not_read_again(tmp_path, reads, capsys):
    def make():
        parts = [cuts.filter(lambda cut, part=part: int(cut.id) % 4 == part).repeat() for part in range(4)]
        mixed = CutSet.mux(*parts, seed="trng").map(reads)
        return MemoryBucketingSampler(mixed, max_duration=20, duration_bins=[0.5], buffer_size=200, seed="trng")

    cuts = lazy_cuts(SIZES, tmp_path)
    assert sum(map(len, ids(first := make(), 120))) > 2000
    assert reads.during(lambda: ids(resumed_from(first, make()), 1)) < 1100
    assert "read with a random seed" in capsys.readouterr().out


def test_reading_up_to_the_place_shows_progress(tmp_path, monkeypatch, capsys):
    first, second = (MemoryBucketingSampler(lazy_cuts(SIZES, tmp_path), max_cuts=5, buffer_size=50) for _ in range(2))
    ids(first, 30)
    monkeypatch.setattr(reader, "_REPORT_SECONDS", -1)
    ids(resumed_from(first, second), 1)
    assert f"read 100 of {first.core.cursor.read} examples" in capsys.readouterr().out


def test_indices_resume_on_many_ranks_with_nothing_lost():
    frames = [size for size, _ in lengths(20_000)]

    def make(world_size):
        return MemoryBatchSampler(frames, max_frames=400, shuffle=True, world_size=world_size, rank=0)

    list(islice(first := make(1024), 2))
    rest = [row for batch in resumed_from(first, make(1)) for row in batch]
    assert len(set(rest)) == len(rest) == 20_000 - first.core.cursor.consumed < 12_000


@needs_indexes
@pytest.mark.parametrize(
    "build",
    [
        lambda a, b: a.repeat(),
        lambda a, b: (a + b).repeat(),
        lambda a, b: CutSet.mux(a.repeat(), b.repeat(), weights=[3, 1], seed=1).shuffle(random.Random(0), 40),
    ],
    ids=["repeat", "chain", "mux"],
)
def test_indexed_manifests_resume_without_reading_up_to_the_place(tmp_path, reads, monkeypatch, build):
    def make():
        parts = (CutSet.from_file(tmp_path / f"{name}.jsonl", indexed=True) for name in "ab")
        cuts = build(*parts).map(reads)
        return MemoryBucketingSampler(cuts, max_duration=20, duration_bins=[0.5], buffer_size=100, shuffle=True)

    for name in "ab":
        make_cuts(SIZES).modify_ids(lambda cut_id, name=name: cut_id + name).to_file(tmp_path / f"{name}.jsonl")
    monkeypatch.setattr(pipelines, "_BOOKMARK_EVERY", 64)
    whole = ids(make(), 200)
    for taken in (85, 140):
        ids(first := make(), taken)
        assert reads.during(lambda: ids(resumed_from(first, make()), 1)) < 800
        assert ids(resumed_from(first, make()), 200 - taken) == whole[taken:]
