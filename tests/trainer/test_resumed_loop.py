"""A run that is stopped and resumed has the schedule, the validations and the epoch ends of one that is not."""

import signal
from contextlib import suppress

import pytest
import torch

from memguard import MemGuard
from tests.toy import collate, loader, pl, trainer
from tests.trainer.test_checkpoints import SIZES, Counting, Interruption, Job, Killed, data, on_signal

needs_open_epochs = pytest.mark.skipif(pl.__version__.startswith("2.4."), reason="2.4 jumps to the next epoch")


class Scheduled(Counting):
    """``act(self)`` is called at ``place``, in the update of the ``at``-th batch."""

    def __init__(self, place=None, act=None, at=3):
        super().__init__(self.reach_place)
        self.place, self.act, self.at = place, act, at

    def reach_place(self, place):
        if place == self.place and self.trainer.fit_loop.total_batch_idx + 1 == self.at:
            self.place = None
            self.act(self)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.param_groups[0]["lr"] = 1.0
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for _ in range(2)]
        return [optimizer], [{"scheduler": schedulers[0], "interval": "step"}, schedulers[1]]

    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        self.reach_place("optimizer_step")

    def lr_scheduler_step(self, scheduler, metric):
        self.reach_place("lr_scheduler_step")
        scheduler.step()


def steps_in(path):
    """By the weights, by Lightning's count, and by each scheduler."""
    state = torch.load(path, weights_only=False)
    schedules = [scheduler["last_epoch"] for scheduler in state["lr_schedulers"]]
    return [int(state["state_dict"]["second"].sum()) // 4, state["global_step"], *schedules]


@pytest.mark.parametrize("at", [3, 10])
@pytest.mark.parametrize(
    ("place", "error"),
    [
        ("mid_update", None),
        ("optimizer_step", None),
        ("lr_scheduler_step", None),
        ("optimizer_step", Killed),
        ("optimizer_step", SystemExit),
    ],
)
def test_a_save_in_the_update_has_its_step_and_its_schedule(tmp_path, place, error, at):
    def save(model):
        model.trainer.save_checkpoint(job.checkpoint)
        if error:
            raise error

    job = Job(tmp_path, checkpoint=tmp_path / "saved.ckpt")
    with suppress(*[error] * bool(error)):
        job.trainer().fit(Scheduled(place, save, at), data())
    assert steps_in(job.checkpoint) == [at, at, at, at // 10]
    assert job.fit(job.trainer(), Scheduled()).counts() == {2}


def test_a_waiting_save_is_written_before_a_signal_ends_the_run(tmp_path):
    def save(model):
        model.trainer.save_checkpoint(tmp_path / "saved.ckpt")
        signal.raise_signal(signal.SIGUSR1)

    def leave():
        raise SystemExit

    with on_signal(leave), pytest.raises(SystemExit):
        Job(tmp_path).trainer().fit(Scheduled("mid_update", save), data())
    assert steps_in(tmp_path / "saved.ckpt") == [3, 3, 3, 0]


def test_a_save_after_the_update_does_not_wait(tmp_path):
    class Saving(pl.Callback):
        def save(self, trainer, *_):
            trainer.save_checkpoint(path := tmp_path / "saved.ckpt")
            path.unlink()

        on_train_batch_start = on_before_backward = on_train_batch_end = on_train_epoch_end = save

    job = Job(tmp_path, epochs=1, accumulate=4, is_guard_first=False)
    assert job.fit(job.trainer(Saving()), Scheduled()).counts() == {1}


def test_torn_weights_leave_the_earlier_checkpoints_as_they_were(tmp_path, capsys):
    def save_and_fail(model):
        model.trainer.save_checkpoint(folder / "torn.ckpt")
        raise Killed

    folder = tmp_path / "checkpoints"
    saver = pl.callbacks.ModelCheckpoint(folder, "{step}-{epoch}", save_last="link", every_n_train_steps=2)
    saver.save_on_exception = True
    with pytest.raises(Killed):
        Job(tmp_path).trainer(saver).fit(Scheduled("mid_update", save_and_fail, at=4), data())
    assert {path.name: steps_in(path)[0] for path in folder.iterdir()} == {"step=2-epoch=0.ckpt": 2, "last.ckpt": 2}
    assert "".join(capsys.readouterr()).count("no checkpoint is saved") == 1


class Stopping(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.fit_loop.total_batch_idx == 4


@pytest.mark.parametrize("how", ["a checkpoint", "a second fit"])
@pytest.mark.parametrize(
    ("stop", "kind"), [("max_steps", "indices"), ("should_stop", "cuts"), ("max_steps", "wrapped")]
)
def test_the_rest_of_an_epoch_that_was_stopped_early_is_trained(tmp_path, stop, how, kind):
    job, model = Job(tmp_path, accumulate=2, make_data=lambda: data(kind)), Counting()
    fitter = job.trainer(*[Stopping()] * (stop == "should_stop"))
    fitter.fit_loop.epoch_loop.max_steps = 2 if stop == "max_steps" else -1
    assert job.fit(fitter, model).counts() == {0, 1}
    if how == "a checkpoint":
        job.checkpoint = tmp_path / "stopped.ckpt"
        fitter.save_checkpoint(job.checkpoint)
        job.assert_finishes_exactly()
    else:
        fitter.callbacks = [callback for callback in fitter.callbacks if not isinstance(callback, Stopping)]
        fitter.fit_loop.epoch_loop.max_steps, fitter.should_stop = 100, False
        assert (job.fit(fitter, model).counts(), fitter.global_step) == ({2}, 10)


@pytest.mark.parametrize("point", ["on_train_epoch_start", "transfer", "on_train_batch_end"])
@pytest.mark.parametrize("kind", ["indices", "wrapped"])
def test_a_checkpoint_right_after_the_data_are_reloaded(tmp_path, kind, point):
    class Reloading(pl.LightningDataModule):
        def train_dataloader(self):
            return data(kind)

    def fit(model, *callbacks, **options):
        fitter = Job(tmp_path, epochs=3, accumulate=2).trainer(*callbacks)
        fitter.reload_dataloaders_every_n_epochs, saver.trainer = 1, fitter
        fitter.fit(model, Reloading(), **options)
        return model.counts()

    saver = Interruption("save", point, 2 if point == "on_train_epoch_start" else 11)
    saver.path = tmp_path / "saved.ckpt"
    with pytest.raises(Killed):
        fit(Counting(saver.reach), saver)
    assert fit(Counting(), ckpt_path=saver.path) == {3}


def test_a_checkpoint_after_an_epoch_whose_last_batch_is_none(tmp_path):
    def with_a_gap():
        batches, seen = data(), []
        batches.collate_fn = lambda items: seen.append(items) or (collate(items) if len(seen) < 10 else None)
        return batches

    job = Job(tmp_path, epochs=1, checkpoint=tmp_path / "saved.ckpt")
    fitter = job.trainer()
    fitter.fit(Counting(), with_a_gap())
    fitter.save_checkpoint(job.checkpoint)
    assert job.run().first.sum() == 36


class Diary(pl.Callback):
    def __init__(self):
        self.entries = []

    def note(self, what, trainer):
        self.entries.append((what, trainer.current_epoch, trainer.fit_loop.epoch_loop._batches_that_stepped))

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.note(batch["ids"], trainer)

    def on_validation_epoch_end(self, trainer, model):
        self.note(f"validated {trainer.fit_loop.epoch_loop.val_loop.batch_progress.current.completed}", trainer)

    def on_train_epoch_end(self, trainer, model):
        self.note("ended", trainer)


@needs_open_epochs
@pytest.mark.parametrize(
    ("kind", "validates", "points"),
    [
        ("indices", True, [("on_train_batch_end", 10)]),
        ("indices", False, [("on_train_batch_end", 10)]),
        ("indices", True, [("on_train_batch_end", 20)]),
        ("cuts", True, [("on_validation_start", 1), ("on_validation_end", 1), ("on_train_epoch_end", 1)]),
        ("wrapped", True, [("on_train_batch_end", 10), ("on_validation_end", 1), ("on_train_batch_end", 3)]),
        ("wrapped", False, [("on_train_batch_end", 10), ("on_train_epoch_end", 1)]),
    ],
)
def test_an_epoch_that_was_saved_after_its_last_batch_is_validated_and_ended_once(tmp_path, kind, validates, points):
    class Exiting(Interruption):
        def save(self):
            super().save()
            raise SystemExit

    def fit(diary, checkpoint=None, exit_at=None):
        exiting = Exiting("save", *exit_at or ("", 1))
        exiting.trainer, exiting.path = Job(tmp_path).trainer(diary, exiting), tmp_path / "saved.ckpt"
        with suppress(SystemExit):
            exiting.trainer.fit(Counting(), data(kind), loader(SIZES) if validates else None, ckpt_path=checkpoint)
        assert exiting.has_happened == bool(exit_at)
        return exiting.path

    whole, resumed, checkpoint = Diary(), Diary(), None
    fit(whole)
    for point in [*points, None]:
        checkpoint = fit(resumed, checkpoint, point)
    assert resumed.entries == whole.entries


@needs_open_epochs
@pytest.mark.usefixtures("forgiving")
def test_an_epoch_end_that_needs_training_batches_does_not_end_the_resumed_run(tmp_path, capsys):
    class Averaging(Counting):
        losses = ()

        def training_step(self, batch, batch_idx):
            self.losses += (loss := super().training_step(batch, batch_idx),)
            return loss

        def on_train_epoch_end(self):
            self.log("loss", torch.stack(self.losses).mean())

    job = Job(tmp_path)
    assert job.interrupt("save", "on_train_batch_end", 10)
    assert job.fit(job.trainer(pl.callbacks.EarlyStopping("loss")), Averaging()).counts() == {2}
    assert "on_train_epoch_end" in "".join(capsys.readouterr())


def test_an_idle_guard_resumes_after_an_epochs_last_batch_with_the_next_epoch(tmp_path):
    job, model = Job(tmp_path), Counting()
    assert job.interrupt("save", "on_train_batch_end", 10)
    trainer(tmp_path, MemGuard(), max_epochs=2).fit(model, data(), ckpt_path=job.checkpoint)
    assert model.counts() == {2}
