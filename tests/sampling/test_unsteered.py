"""A plain loop that iterates its DataLoader itself, so that the guard's state holds no place in the data."""

from itertools import islice, product

import pytest
from torch.utils.data import DataLoader

from memguard import MemGuardError, MemoryBucketingSampler
from tests.loops.parts import Net, guarded, ids_of, sgd, summed
from tests.sampling.data import FromCuts, make_cuts
from tests.sampling.test_guarded import index_loader
from tests.toy import events, lengths

SIZES = lengths(120)


def data(workers=0):
    return index_loader(SIZES, workers, max_frames=600)


def train(folder, batches, state=None, **options):
    """Returns the rows that were trained, and the guard's state."""
    rows, optimizer = [], sgd(model := Net())
    with guarded(folder, model, optimizer, **options) as guard:
        guard.load_state_dict(state or {})
        for batch in batches:
            guard.backward(batch, summed(model))
            optimizer.step()
            rows += ids_of(batch)
        return rows, guard.state_dict()


@pytest.mark.parametrize("ahead", [0, 1])
def test_batches_that_the_loop_had_fetched_ahead_are_not_lost_in_silence(tmp_path, capsys, ahead):
    def four_of(batches):
        yield from list(islice(batches, 4 + ahead))[:4]

    first, second = data(), data()
    _, state = train(tmp_path, four_of(first))
    second.batch_sampler.load_state_dict(first.batch_sampler.state_dict())
    train(tmp_path, second, state)
    assert ("goes on after 5 batches of epoch 0, of which the guard saw 4" in capsys.readouterr().out) == bool(ahead)


@pytest.mark.parametrize(("workers", "steps"), [(0, 1), (0, 6), (2, 1), (1, 6), (1, -1)])
def test_resuming_is_refused_before_anything_is_repeated(tmp_path, workers, steps):
    _, state = train(tmp_path, islice(data(workers), steps % data().batch_sampler.num_batches()))
    with pytest.raises(MemGuardError, match=r"guard\.batches\(loader\).*resume_data=False"):
        train(tmp_path, data(workers), state)
    assert sorted(train(tmp_path, data(workers), state, resume_data=False)[0]) == list(range(120))


@pytest.mark.parametrize(("way", "workers"), product(["the sampler's state", "skipping"], [0, 2]))
def test_a_loop_that_finds_its_own_place_goes_on(tmp_path, way, workers):
    first, second = data(workers), data(workers)
    rows, state = train(tmp_path, islice(first, 6))
    if way != "skipping":
        second.batch_sampler.load_state_dict(first.batch_sampler.state_dict())
    rows += train(tmp_path, islice(second, 6 * (way == "skipping"), None), state)[0]
    assert sorted(rows) == list(range(120))
    assert not events(tmp_path, "notice")


@pytest.mark.parametrize("kind", ["indices", "cuts"])
@pytest.mark.parametrize("steps", [0, 1, 6, -2, -1])
def test_the_samplers_own_state_is_not_past_what_workers_prefetched(kind, steps):
    def make_one(workers):
        if kind == "indices":
            return (loader := data(workers)), loader.batch_sampler
        sampler = MemoryBucketingSampler(make_cuts(SIZES), max_duration=6, shuffle=True)
        return DataLoader(FromCuts(SIZES), None, sampler=sampler, num_workers=workers), sampler

    (first, saved), (second, resumed) = make_one(2), make_one(0)
    rows = [row for batch in islice(first, steps % (saved.num_batches() + 1)) for row in ids_of(batch)]
    resumed.load_state_dict(saved.state_dict())
    rest = [row for batch in second for row in ids_of(batch)]
    assert sorted(rows + rest) == list(range(120))


@pytest.mark.parametrize(("steps", "epoch"), [(None, 0), (6, 1)])
def test_so_does_one_that_begins_a_new_epoch(tmp_path, steps, epoch):
    _, state = train(tmp_path, islice(data(), steps))
    (batches := data()).batch_sampler.set_epoch(epoch)
    assert sorted(train(tmp_path, batches, state)[0]) == list(range(120))
