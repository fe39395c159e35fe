"""Schedules over ``max_epochs``, where nobody knows how many steps an epoch will take."""

from importlib import import_module
from itertools import accumulate

import pytest
import torch
from lhotse.dataset import DynamicBucketingSampler
from torch.utils.data import DataLoader

from memguard import Guard, MemGuard, MemGuardError
from tests.sampling.data import FromCuts, lazy_cuts, make_cuts, row_of
from tests.sampling.test_guarded import cut_loader, index_loader
from tests.toy import ROOMY, Toy, fit, lengths, pl, trainer

SIZES = lengths(300)


class OneCycle(Toy):
    interval, frequency = "step", 1

    def configure_optimizers(self):
        optimizer, self.total = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        self.total //= self.frequency
        self.schedule, self.places = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.002, total_steps=self.total), []
        return [optimizer], [{"scheduler": self.schedule, "interval": self.interval, "frequency": self.frequency}]

    def on_train_batch_end(self, *_):
        self.places.append(self.schedule.last_epoch)


def data():
    return index_loader(SIZES, max_frames=2000)


@pytest.mark.parametrize("limit", [ROOMY, "3MiB"])
def test_a_scheduler_follows_the_data_whatever_shrinks(tmp_path, limit):
    guard = fit(tmp_path, model := OneCycle(), data(), limit, max_epochs=3)
    assert model.places[-1] == model.total == 3 * data().batch_sampler.num_batches(0)
    assert (guard.stats.steps > 1.5 * model.total) is (limit != ROOMY)
    done = [count / 900 * model.total for count in accumulate(map(len, model.batches))]
    assert model.places == pytest.approx(done, abs=1)


@pytest.mark.parametrize(("options", "total"), [({"accumulate_grad_batches": 4}, 8), ({"limit_train_batches": 5}, 10)])
def test_it_ends_with_the_run_under_accumulation_and_a_limit(tmp_path, options, total):
    fit(tmp_path, model := OneCycle(), data(), "3MiB", max_epochs=2, **options)
    assert model.places[-1] == model.total == total
    assert sorted(set(model.places) - {0}) == list(range(1, total + 1))


@pytest.mark.parametrize(
    ("options", "steps"), [({"max_steps": 1000}, None), ({"limit_train_batches": 1000}, None), ({"max_steps": 36}, 36)]
)
def test_a_limit_that_your_batches_would_not_reach_does_not_stretch_the_schedule(tmp_path, options, steps):
    guard = fit(tmp_path, model := OneCycle(), data(), "3MiB", max_epochs=2, **options)
    assert model.places[-1] == model.total == 2 * data().batch_sampler.num_batches(0) < guard.stats.steps
    assert guard.stats.steps == steps if steps else guard.stats.examples == 600


def test_a_max_steps_that_they_would_reach_is_the_estimate(tmp_path):
    fit(tmp_path, model := OneCycle(), data(), "3MiB", max_epochs=2, max_steps=20)
    assert (model.total, model.places) == (20, list(range(1, 21)))


@pytest.mark.parametrize("limit", [ROOMY, "3MiB"])
def test_a_scheduler_with_a_frequency_ends_with_the_run(tmp_path, limit):
    (model := OneCycle()).frequency = 2
    fit(tmp_path, model, data(), limit, max_epochs=3)
    assert model.places[-1] == model.total == 3 * data().batch_sampler.num_batches(0) // 2


def test_it_resumes_where_it_was_with_the_total_that_it_had(tmp_path):
    class Stopping(OneCycle):
        def on_train_batch_end(self, *_):
            super().on_train_batch_end()
            if self.global_step == 12:
                self.trainer.save_checkpoint(tmp_path / "last.ckpt")
                self.trainer.should_stop = True

    fit(tmp_path, first := Stopping(), data(), "3MiB", max_epochs=2)
    fitter = trainer(tmp_path, MemGuard(memory_limit=ROOMY), max_epochs=2)
    fitter.fit(second := OneCycle(), index_loader(SIZES, max_frames=1000), ckpt_path=tmp_path / "last.ckpt")
    assert second.places[-1] == second.total == first.total
    done = [count / 600 * first.total for count in accumulate(map(len, first.batches + second.batches))]
    assert first.places + second.places == pytest.approx(done, abs=1)


@pytest.mark.parametrize("max_steps", [-1, 40])
def test_lr_find_sweeps_its_whole_range_and_the_fit_after_it_follows_the_data(tmp_path, max_steps):
    def sweep(fitter):
        tuner = import_module(f"{pl.__name__}.tuner").Tuner(fitter)
        options = {
            "num_training": max(max_steps, 8),
            "max_lr": 0.01,
            "early_stop_threshold": None,
            "update_attr": False,
        }
        return tuner.lr_find(model, data(), **options).results["lr"]

    model, fitter = OneCycle(), trainer(tmp_path, MemGuard(memory_limit="3MiB"), max_epochs=2, max_steps=max_steps)
    assert sweep(trainer(tmp_path, max_epochs=9, max_steps=100)) == sweep(fitter)
    fitter.fit(model, data())
    assert model.places[0] <= 1
    assert model.places[-1] == model.total == 2 * data().batch_sampler.num_batches(0)


def test_resuming_for_more_epochs_does_not_hurry_the_scheduler_past_max_steps(tmp_path):
    class Linear(OneCycle):
        def configure_optimizers(self):
            optimizer, self.total = Toy.configure_optimizers(self), self.trainer.estimated_stepping_batches
            self.schedule, self.places = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=self.total), []
            return [optimizer], [{"scheduler": self.schedule, "interval": "step"}]

    (fitter := trainer(tmp_path, MemGuard(memory_limit="3MiB"), max_epochs=1, max_steps=60)).fit(Linear(), data())
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    fitter = trainer(tmp_path, MemGuard(memory_limit="3MiB"), max_epochs=10, max_steps=60)
    fitter.fit(model := Linear(), data(), ckpt_path=tmp_path / "last.ckpt")
    assert (model.total, model.places[-3:]) == (60, [58, 59, 60])


def test_a_further_fit_steps_its_new_scheduler_from_the_start_as_lightning_does(tmp_path):
    (fitter := trainer(tmp_path, MemGuard(memory_limit="3MiB"))).fit(model := OneCycle(), data())
    epoch_steps, fitter.fit_loop.max_epochs = model.total, 2
    fitter.fit(model, data())
    assert model.places[0] <= 1
    assert (model.places[-1], model.total) == (epoch_steps, 2 * epoch_steps)


@pytest.mark.parametrize("setting", [{"interval": "epoch"}, {"automatic_optimization": False}])
def test_the_estimate_is_refused_where_lightning_steps_no_scheduler_by_the_batch(tmp_path, setting):
    model = OneCycle()
    for name, value in setting.items():
        setattr(model, name, value)
    with pytest.raises(MemGuardError, match='interval="step"'):
        fit(tmp_path, model, data(), max_epochs=2)
    assert not model.batches


def filtered(batches):
    batches.sampler.filter(lambda cut: row_of(cut) % 3 == 0)
    return batches


@pytest.mark.filterwarnings("ignore:You are using Dynamic")
@pytest.mark.parametrize("adopt", ["no", "shrink"])
def test_it_keeps_pace_with_what_the_samplers_filter_leaves(tmp_path, adopt):
    batches = cut_loader(make_cuts(SIZES), SIZES, max_duration=6)
    if adopt != "no":
        theirs = DynamicBucketingSampler(make_cuts(SIZES), max_duration=6, num_buckets=3)
        batches = DataLoader(FromCuts(SIZES), sampler=theirs, batch_size=None)
    fit(tmp_path, model := OneCycle(), filtered(batches), guard={"adopt_sampler": adopt}, max_epochs=2)
    done = [count / 200 * model.total for count in accumulate(map(len, model.batches))]
    assert model.places == pytest.approx(done, abs=1)
    assert model.places[-1] == model.total > 20


UNKNOWN_LENGTHS = {
    "a filter on a manifest": lambda folder: filtered(cut_loader(lazy_cuts(SIZES, folder), SIZES, max_duration=6)),
    "several loaders": lambda _: [data(), data()],
    "only a number of examples": lambda _: index_loader(SIZES, max_batch_size=512),
}


@pytest.mark.parametrize("kind", UNKNOWN_LENGTHS)
def test_the_estimate_is_refused_where_nothing_tells_how_many_steps_an_epoch_takes(tmp_path, kind):
    with pytest.raises(MemGuardError, match="in place of max_epochs"):
        fit(tmp_path, OneCycle(), UNKNOWN_LENGTHS[kind](tmp_path), max_epochs=2)


def test_so_it_is_under_a_max_steps_that_the_run_may_not_reach(tmp_path):
    (model := OneCycle()).interval = "epoch"
    with pytest.raises(MemGuardError, match="in place of max_epochs"):
        fit(tmp_path, model, data(), max_epochs=2, max_steps=40)


def test_a_plain_loop_steps_its_scheduler_by_the_epochs_progress(tmp_path):
    model, batches = Toy(), index_loader(SIZES)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer := model.configure_optimizers(), 0.002, total_steps=200)
    with Guard(model, optimizer, memory_limit="3MiB", dump_dir=tmp_path) as guard:
        for epoch in range(2):
            batches.batch_sampler.set_epoch(epoch)
            for batch in guard.batches(batches):
                optimizer.zero_grad()
                guard.backward(batch, model.loss)
                assert schedule.last_epoch < 200  # Past its end, the rate may be negative.
                optimizer.step()
                while schedule.last_epoch < int(100 * (epoch + guard.epoch_progress)):
                    schedule.step()
            assert schedule.last_epoch == 100 * (epoch + 1)
