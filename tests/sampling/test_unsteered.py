"""A plain loop that iterates its DataLoader itself, so that the guard's state holds no place in the data."""

from itertools import islice

import pytest

from memguard import MemGuardError
from tests.loops.parts import Net, guarded, ids_of, sgd, summed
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


@pytest.mark.parametrize(("workers", "steps"), [(0, 1), (0, 6), (2, 1), (1, 6), (1, -1)])
def test_resuming_is_refused_before_anything_is_repeated(tmp_path, workers, steps):
    _, state = train(tmp_path, islice(data(workers), steps % data().batch_sampler.num_batches()))
    with pytest.raises(MemGuardError, match=r"guard\.batches\(loader\).*resume_data=False"):
        train(tmp_path, data(workers), state)
    assert sorted(train(tmp_path, data(workers), state, resume_data=False)[0]) == list(range(120))


@pytest.mark.parametrize(("way", "workers"), [("the sampler's state", 0), ("skipping", 0), ("skipping", 2)])
def test_a_loop_that_finds_its_own_place_goes_on(tmp_path, way, workers):
    first, second = data(workers), data(workers)
    rows, state = train(tmp_path, islice(first, 6))
    if way != "skipping":
        second.batch_sampler.load_state_dict(first.batch_sampler.state_dict())
    rows += train(tmp_path, islice(second, 6 * (way == "skipping"), None), state)[0]
    assert sorted(rows) == list(range(120))
    assert not events(tmp_path, "notice")


def test_one_whose_samplers_state_is_past_prefetched_batches_is_told(tmp_path):
    first, second = data(2), data(2)
    _, state = train(tmp_path, islice(first, 6))
    second.batch_sampler.load_state_dict(first.batch_sampler.state_dict())
    train(tmp_path, second, state)
    assert "is 4 batches past the last that was trained" in events(tmp_path, "notice")[-1]["text"]


@pytest.mark.parametrize(("steps", "epoch"), [(None, 0), (6, 1)])
def test_so_does_one_that_begins_a_new_epoch(tmp_path, steps, epoch):
    _, state = train(tmp_path, islice(data(), steps))
    (batches := data()).batch_sampler.set_epoch(epoch)
    assert sorted(train(tmp_path, batches, state)[0]) == list(range(120))
