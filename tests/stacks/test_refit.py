"""One guard through several calls of fit."""

import pytest
from lhotse.dataset import IterableDatasetWrapper
from torch.utils.data import DataLoader

from memguard import MemGuard, MemoryBatchSampler, MemoryBucketingSampler
from tests.sampling.data import FromCuts, make_cuts
from tests.toy import Toy, Utterances, lengths, loader, trainer

SIZES = lengths(300)


def data(sizes=SIZES):
    utterances = Utterances(sizes)
    return loader(sizes, batch_sampler=MemoryBatchSampler(utterances.frames, utterances.tokens, num_buckets=2))


@pytest.fixture
def taught(tmp_path):
    """A guard and its model after a fit, and the size of that fit's first batch."""
    guard, model = MemGuard(memory_limit="8MiB"), Toy()
    trainer(tmp_path, guard, max_steps=12).fit(model, data())
    opening_size = len(model.batches[0])
    model.batches.clear()
    model.times_trained.zero_()
    return guard, model, opening_size


def test_a_second_fit_starts_with_the_sizes_learned_and_reads_all_the_data(tmp_path, taught):
    guard, model, opening_size = taught
    trainer(tmp_path, guard).fit(model, data())
    assert len(model.batches[0]) > 3 * opening_size
    assert model.times_trained[:300].tolist() == [1] * 300
    assert guard.stats.ooms == 0


def test_the_same_trainer_goes_on_for_another_epoch(tmp_path):
    model, batches = Toy(), data()
    fitter = trainer(tmp_path, MemGuard(memory_limit="8MiB"))
    fitter.fit(model, batches)
    steps, fitter.fit_loop.max_epochs = len(model.batches), 2
    fitter.fit(model, batches)
    assert len(model.batches[steps]) > 3 * len(model.batches[0])
    assert model.times_trained[:300].tolist() == [2] * 300


@pytest.mark.parametrize("change", ["model", "frozen", "data"])
def test_what_was_learned_is_not_applied_to_something_else(tmp_path, taught, change):
    guard, model, opening_size = taught
    model = Toy() if change == "model" else model
    model.front.requires_grad_(change != "frozen")
    trainer(tmp_path, guard, max_steps=1).fit(
        model, data(lengths(300, frames=(30, 150)) if change == "data" else SIZES)
    )
    assert len(model.batches[0]) <= opening_size + 1


def test_reloading_may_give_the_same_loader_again(tmp_path):
    sampler = MemoryBucketingSampler(make_cuts(SIZES[:40]), max_duration=6, num_buckets=2)
    model = Toy()
    batches = DataLoader(IterableDatasetWrapper(FromCuts(SIZES), sampler), batch_size=None, num_workers=1)
    options = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}
    trainer(tmp_path, MemGuard(memory_limit="8MiB"), **options).fit(model, batches)
    assert model.times_trained[:40].tolist() == [2] * 40
