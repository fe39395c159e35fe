"""The place in the data where it passes between the guard, a DataLoader's wrapper and its workers."""

from itertools import islice

import pytest
from lightning_fabric import Fabric

from memguard.sampling import channel
from tests.loops.parts import Net, guarded, ids_of, sgd, summed
from tests.sampling.test_guarded import index_loader
from tests.sampling.test_iterators import SIZES, times, wrapped
from tests.toy import Toy, events, fit


def trained_rows(guard, model, optimizer, batches):
    rows = []
    for batch in batches:
        guard.backward(batch, summed(model))
        optimizer.step()
        rows += ids_of(batch)
    return rows


def test_a_look_at_the_first_batch_keeps_the_place_under_a_wrapper_that_counts_passes(tmp_path):
    def data():
        return Fabric(accelerator="cpu").setup_dataloaders(index_loader(SIZES, max_frames=600))

    optimizer = sgd(model := Net())
    with guarded(tmp_path, model, optimizer) as guard:
        rows, state = trained_rows(guard, model, optimizer, islice(guard.batches(data()), 5)), guard.state_dict()
    with guarded(tmp_path, model, optimizer) as guard:
        guard.load_state_dict(state)
        next(guard.batches(resumed := data()))
        rows += trained_rows(guard, model, optimizer, guard.batches(resumed))
    assert sorted(rows) == list(range(len(SIZES)))


def test_persistent_workers_give_plain_batches_once_the_guard_is_closed(tmp_path):
    data, optimizer = wrapped(1), sgd(model := Net())
    with guarded(tmp_path, model, optimizer) as guard:
        trained_rows(guard, model, optimizer, guard.batches(data))
    assert sorted(row for batch in data for row in ids_of(batch)) == list(range(len(SIZES)))


@pytest.mark.usefixtures("forgiving")
def test_workers_that_cannot_be_written_to_are_replaced(tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(channel, "atomic_write", full_disk)
    fit(tmp_path, model := Toy(), wrapped(1), max_epochs=2)
    rows = [row for batch in model.batches for row in batch]
    assert times(model) == {2}
    assert rows[: len(SIZES)] != rows[len(SIZES) :]
    assert any("sending_a_plan" in event["kind"] for event in events(tmp_path, "notice"))
