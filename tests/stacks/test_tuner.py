"""The Tuner runs the training loop itself, with the Trainer's callbacks swapped out."""

from importlib import import_module

import pytest
import torch

from memguard import MemGuard, MemGuardError, MemoryBatchSampler
from tests.toy import ROOMY, Toy, Utterances, dumps, lengths, loader, pl, too_many, trainer

Tuner = import_module(f"{pl.__name__}.tuner").Tuner
SIZES = lengths(64)


class Tunable(Toy):
    lr, batch_size, sampler = 0.002, 8, None

    def train_dataloader(self):
        return loader(SIZES, batch_sampler=self.sampler) if self.sampler else loader(SIZES, self.batch_size)


class Crowded(Tunable):
    def loss(self, batch):
        if len(batch["ids"]) > 10:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return super().loss(batch)


def sampled(model, **options):
    data = Utterances(SIZES)
    model.sampler = MemoryBatchSampler(data.frames, data.tokens, num_buckets=2, **options)
    return model


def test_lr_find_is_rescued_and_sees_the_whole_batchs_losses(tmp_path):
    def losses(model, *guards):
        return Tuner(trainer(tmp_path, *guards)).lr_find(model, num_training=6, max_lr=0.01, update_attr=False)

    guard = MemGuard(memory_limit=ROOMY)
    found = losses(Tunable(spike=too_many(3, "middle")), guard)
    assert guard.stats.offloads == 6
    assert found.results["loss"] == losses(Tunable()).results["loss"]


def test_a_fit_after_lr_find_trains_the_whole_epoch(tmp_path):
    model, fitter = sampled(Tunable()), trainer(tmp_path, MemGuard(memory_limit="4MiB"))
    Tuner(fitter).lr_find(model, num_training=4, update_attr=False)
    model.times_trained.zero_()
    fitter.fit(model)
    assert model.times_trained[:64].tolist() == [1] * 64


@pytest.mark.skipif(
    pl.__version__.startswith("2.4"), reason="Lightning 2.4 does not rewind its loader after the search"
)
def test_the_lr_finder_as_a_callback_costs_the_epoch_no_example(tmp_path):
    class Recount(pl.Callback):
        def on_train_start(self, trainer, module):
            module.times_trained.zero_()

    model = sampled(Tunable(spike=too_many(3, "forward")), max_batch_size=4)
    finder = pl.callbacks.LearningRateFinder(num_training_steps=4, update_attr=False)
    trainer(tmp_path, MemGuard(memory_limit=ROOMY), finder, Recount()).fit(model)
    assert model.times_trained[:64].tolist() == [1] * 64


def test_scale_batch_size_meets_its_ooms(tmp_path):
    model, guard = Crowded(), MemGuard(memory_limit=ROOMY)
    fitter = trainer(tmp_path, guard)
    assert Tuner(fitter).scale_batch_size(model, steps_per_trial=1) == 8
    assert (guard.stats.ooms, dumps(tmp_path)) == (0, [])
    model.spike = too_many(3, "forward")
    fitter.fit(model)
    assert guard.stats.offloads == 8


def test_scale_batch_size_has_nothing_to_do_for_a_memguard_sampler(tmp_path):
    with pytest.raises(MemGuardError, match="nothing to scale"):
        Tuner(trainer(tmp_path, MemGuard(memory_limit=ROOMY))).scale_batch_size(sampled(Tunable()))
