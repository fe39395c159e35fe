"""Nothing is lost when Lightning makes an iterator anew, or the user's code makes one of its own."""

import random
from collections import Counter

import pytest
from lhotse import CutSet
from lhotse.dataset import IterableDatasetWrapper
from torch.utils.data import DataLoader

from memguard import MemGuard, MemGuardError, MemoryBatchSampler, MemoryBucketingSampler
from tests.sampling.data import FromCuts, lazy_cuts, make_cuts
from tests.sampling.test_guarded import cut_loader, index_loader, is_for_this_worker
from tests.sampling.test_resume import interrupted, resumed
from tests.toy import ROOMY, Toy, events, fit, lengths, loader, pl, trainer

SIZES = lengths(120)


def wrapped(workers, **options):
    sampler = MemoryBucketingSampler(make_cuts(SIZES), shuffle=True, max_duration=8, world_size=1, rank=0, **options)
    dataset = IterableDatasetWrapper(FromCuts(SIZES), sampler)
    sampler.filter(is_for_this_worker)
    return DataLoader(dataset, batch_size=None, num_workers=workers, persistent_workers=workers > 0)


def times(*models):
    return set(sum(model.times_trained for model in models)[: len(SIZES)].tolist())


class Validated(Toy):
    def __init__(self):
        super().__init__()
        self.validated = []

    def validation_step(self, batch, batch_idx):
        self.validated += batch["ids"]


@pytest.mark.parametrize("workers", [0, 1])
def test_resuming_from_a_checkpoint_saved_after_validation(tmp_path, workers):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "last", save_on_train_epoch_end=False)
    first, second, held_out = Validated(), Validated(), loader(SIZES[:4])
    trainer(tmp_path, MemGuard(memory_limit=ROOMY), saver, enable_checkpointing=True).fit(
        first, wrapped(workers), held_out
    )
    fitter = trainer(tmp_path, MemGuard(memory_limit=ROOMY), max_epochs=2)
    fitter.fit(second, wrapped(workers), held_out, ckpt_path=tmp_path / "last.ckpt")
    assert times(first) == times(second) == {1}


@pytest.mark.parametrize(("workers", "is_same_loader"), [(0, False), (1, True)])
def test_reloading_at_every_epoch(tmp_path, workers, is_same_loader):
    class Data(pl.LightningDataModule):
        kept = wrapped(workers)

        def train_dataloader(self):
            return self.kept if is_same_loader else wrapped(workers)

    model = Toy()
    fit(tmp_path, model, Data(), max_epochs=3, reload_dataloaders_every_n_epochs=1)
    assert times(model) == {3}
    assert max(Counter(map(frozenset, model.batches)).values()) < 3


@pytest.mark.parametrize("workers", [0, 2])
def test_short_epochs_go_on_from_the_last_trained_batch(tmp_path, workers):
    model = Toy()
    fit(tmp_path, model, wrapped(workers, buffer_size=30), limit_train_batches=3, max_steps=40)
    rows = [row for batch in model.batches for row in batch]
    assert sorted(rows[:120]) == sorted(rows[120:240]) == list(range(120))
    assert rows[:120] != rows[120:240]


def test_epochs_that_end_before_their_limit_still_differ(tmp_path):
    model = Toy()
    fit(tmp_path, model, wrapped(0), limit_train_batches=1000, max_epochs=2)
    rows = [row for batch in model.batches for row in batch]
    assert times(model) == {2}
    assert rows[:120] != rows[120:]


@pytest.mark.parametrize("is_lazy", [False, True])
def test_short_epochs_that_start_a_manifest_anew_are_pointed_out(tmp_path, is_lazy):
    cuts = lazy_cuts(SIZES, tmp_path) if is_lazy else make_cuts(SIZES)
    fit(tmp_path, Toy(), cut_loader(cuts, SIZES, max_duration=8), limit_train_batches=2, max_epochs=3)
    assert [event["kind"] for event in events(tmp_path, "notice")] == ["unread"] * is_lazy


class Peeks(Validated):
    def on_train_start(self):
        self.counted = sum(len(batch["ids"]) for batch in self.trainer.train_dataloader)

    def on_train_batch_end(self, *_):
        if self.global_step % 4 == 0:
            next(iter(self.trainer.train_dataloader))


def persistent():
    sampler = MemoryBatchSampler(*zip(*SIZES, strict=True), max_frames=1500, shuffle=True)
    return loader(SIZES, batch_sampler=sampler, num_workers=1, persistent_workers=True)


FRONTS = {
    "cuts": lambda: cut_loader(make_cuts(SIZES), SIZES, max_duration=8),
    "indices": lambda: index_loader(SIZES),
    "persistent": persistent,
    "wrapped": lambda: wrapped(0),
    "wrapped_persistent": lambda: wrapped(1),
}


@pytest.mark.parametrize("front", FRONTS)
def test_other_passes_over_the_training_loader_leave_the_trainers_alone(tmp_path, front):
    data, model = FRONTS[front](), Peeks()
    trainer(tmp_path, MemGuard(memory_limit="8MiB"), max_epochs=2, val_check_interval=5).fit(model, data, data)
    assert (times(model), model.counted) == ({2}, 120)
    assert len(set(Counter(model.validated).values())) == 1
    assert len(set(model.validated)) == 120
    assert data.persistent_workers is ("persistent" in front)


def test_nor_do_they_change_a_lazy_shuffle(tmp_path):
    def batches(model):
        cuts = lazy_cuts(SIZES, tmp_path).shuffle(random.Random(1), buffer_size=50).repeat(3, preserve_id=True)
        fit(tmp_path, model, cut_loader(cuts, SIZES, max_duration=8, buffer_size=40))
        return model.batches

    assert batches(Peeks()) == batches(Toy())


def test_a_look_at_a_batch_before_the_fit(tmp_path):
    data, model = wrapped(1), Toy()
    next(iter(data))
    fit(tmp_path, model, data)
    assert times(model) == {1}


def test_a_loader_that_starts_its_pass_at_the_first_batch_is_steered(tmp_path):
    class Lazy(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    model, sampler = Toy(), MemoryBucketingSampler(make_cuts(SIZES), shuffle=True)
    fit(tmp_path, model, Lazy(FromCuts(SIZES), sampler=sampler, batch_size=None), limit_train_batches=1000)
    assert times(model) == {1}
    assert max(map(len, model.batches)) > 10


def test_a_second_fit_goes_on_to_new_orders(tmp_path):
    data, model = wrapped(0), Toy()
    data.dataset.auto_increment_epoch = True
    fitter = trainer(tmp_path, MemGuard(memory_limit=ROOMY), max_epochs=2)
    fitter.fit(model, data)
    fitter.fit_loop.max_epochs = 4
    fitter.fit(model, data)
    rows = [row for batch in model.batches for row in batch]
    assert len({tuple(rows[start : start + 120]) for start in range(0, len(rows), 120)}) == 4


@pytest.mark.parametrize("resume_data", [False, True])
def test_short_epochs_differ_when_the_loader_is_reloaded(tmp_path, resume_data):
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return wrapped(0)

    model, options = Toy(), {"max_epochs": 3, "limit_train_batches": 2, "reload_dataloaders_every_n_epochs": 1}
    fit(tmp_path, model, Data(), guard={"resume_data": resume_data}, **options)
    assert len(set(map(frozenset, model.batches))) == 6


@pytest.mark.parametrize("is_older_than_the_run", [False, True])
def test_an_iterator_that_stays_open_on_a_wrapper_takes_nothing_or_stops_the_run(tmp_path, is_older_than_the_run):
    class PeeksLater(Toy):
        def on_train_batch_end(self, *_):
            if self.global_step == 1 and not is_older_than_the_run:
                self.open = iter(data)
            if self.global_step < 4:
                next(self.open)

    model, data = PeeksLater(), wrapped(0)
    if is_older_than_the_run:
        model.open = iter(data)
        with pytest.raises(MemGuardError, match="Another iterator over the training DataLoader"):
            fit(tmp_path, model, data)
    else:
        fit(tmp_path, model, data)
        assert times(model) == {1}


def test_a_loader_inside_a_dict(tmp_path):
    class Named(Toy):
        def training_step(self, batch, batch_idx):
            return self.loss(batch["speech"])

    model = Named()
    fit(tmp_path, model, {"speech": wrapped(0)})
    assert times(model) == {1}


def test_shuffled_shards_resume_in_a_later_epoch(tmp_path):
    (folder := tmp_path / "shar").mkdir()
    make_cuts(SIZES).to_shar(folder, fields={}, shard_size=10)

    def data():
        return cut_loader(CutSet.from_shar(in_dir=folder, shuffle_shards=True), SIZES, max_duration=8, buffer_size=40)

    first = interrupted(tmp_path, data(), step=20, max_epochs=2)
    assert times(first) == {1, 2}
    assert times(first, resumed(tmp_path, data(), max_epochs=2)[0]) == {2}


def test_a_state_taken_between_epochs_gives_the_next():
    sampler, restored = (MemoryBatchSampler(*zip(*SIZES, strict=True), max_frames=800, shuffle=True) for _ in range(2))
    list(sampler)
    sampler.set_epoch(1)
    restored.load_state_dict(sampler.state_dict())
    assert list(restored) == list(sampler) != []


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: loader(SIZES, batch_sampler=MemoryBatchSampler([50] * 80)), "80 examples, and the Dataset has 120"),
        (lambda: loader(SIZES, sampler=MemoryBatchSampler([50] * 120)), "as batch_sampler="),
        (lambda: loader(SIZES, batch_sampler=MemoryBucketingSampler(make_cuts(SIZES))), "as sampler="),
        (lambda: cut_loader(make_cuts(SIZES), tokens_fn=lambda cut: [1, 2]), r"tokens_fn returned \[1, 2\] for cut"),
        (lambda: cut_loader(make_cuts(SIZES), tokens_fn=lambda cut: -1), "tokens_fn returned -1 for cut"),
    ],
)
def test_a_loader_that_is_put_together_wrongly_says_how(tmp_path, make, words):
    with pytest.raises((MemGuardError, ValueError), match=words):
        fit(tmp_path, Toy(), make())
