"""The place in the data where it passes between the guard, a DataLoader's wrapper and its workers."""

from itertools import islice

import pytest
from lightning_fabric import Fabric

from memguard.sampling import channel
from tests.loops.parts import Net, guarded, ids_of, sgd, summed
from tests.loops.test_steering import make
from tests.sampling.test_guarded import index_loader
from tests.sampling.test_iterators import SIZES, times, wrapped
from tests.toy import Toy, Utterances, events, fit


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


@pytest.mark.parametrize(
    ("kind", "workers", "way"),
    [("indices", 0, "guard"), ("wrapped", 1, "guard"), ("indices", 1, "sampler"), ("cuts", 0, "sampler")],
)
@pytest.mark.parametrize("saved_epoch", [0, 1])
def test_a_loop_that_saved_after_its_pass_gets_no_more_of_that_epoch(tmp_path, kind, workers, way, saved_epoch):
    def train(epochs, state=None):
        optimizer, (data, sampler) = sgd(model := Net()), make(kind, workers=workers)
        with guarded(tmp_path, model, optimizer) as guard:
            holder, passes = guard if way == "guard" else sampler, []
            if state:
                holder.load_state_dict(state)
            for epoch in epochs:
                (data.dataset if kind == "wrapped" else sampler).set_epoch(epoch)
                passes.append(trained_rows(guard, model, optimizer, guard.batches(data)))
            return passes, holder.state_dict()

    whole, state = train(range(3))[0], train(range(saved_epoch + 1))[1]
    assert train(range(saved_epoch + 1, 3), state)[0] == whole[saved_epoch + 1 :]
    passes, state = train([saved_epoch], state)  # It is stopped a second time, in the same validation.
    assert passes == [[]]
    assert train(range(saved_epoch, 3), state)[0] == [[], *whole[saved_epoch + 1 :]]


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_loop_that_saves_only_its_stateful_loader_resumes_a_sampler_inside_the_dataset(tmp_path, workers):
    loader_class = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    optimizer, rows, state = sgd(model := Net()), [], {}
    for steps in (3, 2, None):
        data = loader_class(wrapped(workers).dataset, batch_size=None, num_workers=workers)
        data.load_state_dict(state)
        with guarded(tmp_path, model, optimizer) as guard:
            rows += trained_rows(guard, model, optimizer, islice(guard.batches(data), steps))
            state = data.state_dict()
    assert sorted(rows) == list(range(len(SIZES)))


@pytest.mark.parametrize(("kind", "workers"), [("indices", 0), ("cuts", 2), ("wrapped", 1), ("adopted", 0)])
def test_a_loop_that_catches_its_loaders_error_gets_the_rest_of_the_epoch(tmp_path, monkeypatch, kind, workers):
    bad, load = ids_of(list(make(kind, workers=workers)[0])[2]), Utterances.__getitem__

    def load_unless_corrupt(self, index):
        if index == bad[0]:
            raise OSError("a corrupt file")
        return load(self, index)

    monkeypatch.setattr(Utterances, "__getitem__", load_unless_corrupt)
    optimizer = sgd(model := Net())
    with guarded(tmp_path, model, optimizer) as guard:
        batches = guard.batches(make(kind, workers=workers)[0])
        rows = trained_rows(guard, model, optimizer, islice(batches, 2))
        with pytest.raises(OSError, match="a corrupt file"):
            next(batches)
        rows += trained_rows(guard, model, optimizer, islice(batches, 2))
        state = guard.state_dict()
        rest = trained_rows(guard, model, optimizer, batches)
    assert sorted(rows + rest + bad) == list(range(36))
    if kind != "adopted":  # Lhotse's own sampler is not steered here.
        with guarded(tmp_path, model, optimizer) as guard:
            guard.load_state_dict(state)
            assert trained_rows(guard, model, optimizer, guard.batches(make(kind, workers=workers)[0])) == rest
