"""With ``keep_batches`` an epoch has a length. Without it, the guard knows how much of the data is done."""

import re

import pytest
import torch

from memguard import Guard, MemGuard, MemGuardError
from tests.sampling.data import lazy_cuts
from tests.sampling.test_guarded import cut_loader, index_loader
from tests.toy import ROOMY, Toy, events, fit, lengths, loader, pl, trainer

SIZES = lengths(260)
KEEP = {"keep_batches": True}


class Scheduled(Toy):
    def __init__(self):
        super().__init__()
        self.lengths, self.validated_at = [], []

    def configure_optimizers(self):
        optimizer, self.total = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.002, total_steps=self.total)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_train_epoch_start(self):
        self.lengths.append((self.trainer.num_training_batches, len(self.trainer.train_dataloader)))

    def validation_step(self, batch, batch_idx):
        self.validated_at.append(self.current_epoch)


def shuffled(kind, folder):
    if kind == "indices":
        return index_loader(SIZES, max_frames=500, buffer_size=60)
    return cut_loader(lazy_cuts(SIZES, folder), SIZES, max_duration=5, buffer_size=60)


@pytest.mark.parametrize("kind", ["indices", "lazy cuts"])
def test_every_epoch_has_its_exact_length(tmp_path, kind):
    model, data = Scheduled(), shuffled(kind, tmp_path)
    sampler = data.batch_sampler or data.sampler
    counts = list(map(sampler.num_batches, range(3)))
    fitter = trainer(tmp_path, MemGuard(memory_limit=ROOMY, **KEEP), max_epochs=3, val_check_interval=0.5)
    fitter.fit(model, data, loader(SIZES[:2]))
    assert kind == "indices" or len(set(counts)) > 1
    assert model.lengths == list(zip(counts, counts, strict=True))
    assert model.total == fitter.global_step == sum(counts)
    assert model.times_trained[:260].tolist() == [3] * 260
    assert model.validated_at == [0, 0, 1, 1, 2, 2]
    with pytest.raises(TypeError, match="only while a guard with keep_batches"):
        len(sampler)


def test_a_resumed_epoch_has_the_length_that_is_left_of_it(tmp_path):
    first, second = Toy(), Toy()
    fitter = trainer(tmp_path, MemGuard(memory_limit=ROOMY), max_steps=5)
    fitter.fit(first, index_loader(SIZES, max_frames=2000))
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    fitter = trainer(tmp_path, MemGuard(memory_limit=ROOMY, **KEEP), max_epochs=2)
    fitter.fit(second, index_loader(SIZES, max_frames=900), ckpt_path=tmp_path / "last.ckpt")
    assert (first.times_trained + second.times_trained)[:260].tolist() == [2] * 260


@pytest.mark.parametrize("keeps", [False, True])
def test_batches_are_kept_or_the_user_hears_once_that_they_shrank(tmp_path, keeps):
    model, data = Toy(), index_loader(SIZES, max_frames=3000)
    fit(tmp_path, model, data, "5MiB", guard={"keep_batches": keeps}, max_steps=10)
    told = [event["text"] for event in events(tmp_path, "notice") if event["kind"] == "smaller_batches"]
    trainer(tmp_path, max_steps=10).fit(unguarded := Toy(), index_loader(SIZES, max_frames=3000))
    assert (model.batches == unguarded.batches) is keeps
    assert ["keep_batches=True" in text for text in told] == [True] * (not keeps)


def test_the_share_that_the_user_hears_is_that_of_all_buckets(tmp_path):
    fit(tmp_path, Toy(), index_loader(lengths(900), max_frames=6000, num_buckets=20), "3MiB", max_steps=10)
    [text] = [event["text"] for event in events(tmp_path, "notice") if event["kind"] == "smaller_batches"]
    first, *_, last = events(tmp_path, "plan")
    share = torch.tensor(last["after"]).div(torch.tensor(first["before"])).mean()
    assert int(re.search(r"(\d+)%", text)[1]) / 100 == pytest.approx(float(share), abs=0.05)


def test_keeping_batches_takes_a_ceiling(tmp_path):
    with pytest.raises(MemGuardError, match=r"keep_batches=True .* Give it max_frames="):
        fit(tmp_path, Toy(), index_loader(SIZES), guard=KEEP)


def test_an_endless_stream_has_no_length(tmp_path):
    data = cut_loader(lazy_cuts(SIZES, tmp_path).repeat(), SIZES, max_duration=5, duration_bins=[1], buffer_size=60)
    with pytest.raises(MemGuardError, match="cannot count its batches"):
        data.sampler.num_batches()
    assert fit(tmp_path, Toy(), data, guard=KEEP, max_steps=2).stats.steps == 2


def test_the_share_of_the_data_that_is_done_is_offered_and_shown(tmp_path):
    class Watching(pl.callbacks.TQDMProgressBar):
        def on_train_batch_end(self, trainer, module, *_):
            seen.append((guard.epoch_progress, self.get_metrics(trainer, module)["data"]))

    seen, model, guard = [], Toy(), MemGuard(memory_limit="8MiB")
    trainer(tmp_path, guard, Watching(), enable_progress_bar=True).fit(model, index_loader(SIZES))
    done = torch.tensor(list(map(len, model.batches))).cumsum(0) / 260
    assert [share for share, _ in seen] == pytest.approx(done.tolist())
    assert seen[-1][1] == "100%, 0:00:00 left"


def test_the_size_of_filtered_data_is_known_from_the_second_epoch_on(tmp_path):
    cuts = lazy_cuts(SIZES, tmp_path).filter(bool)
    model, data = Toy(), cut_loader(cuts, SIZES, max_duration=60)
    with Guard(model, memory_limit=ROOMY, dump_dir=tmp_path) as guard:
        epochs = [[], []]
        for epoch, shares in enumerate(epochs):
            data.sampler.set_epoch(epoch)
            for batch in guard.batches(data):
                model.zero_grad()
                guard.backward(batch, model.loss)
                shares.append(guard.epoch_progress)
    assert epochs[0][0] is None
    assert 0 < epochs[1][0] < epochs[1][-1] == 1

    state, data = guard.state_dict(), cut_loader(cuts, SIZES, max_duration=60)
    with Guard(model, memory_limit=ROOMY, dump_dir=tmp_path) as resumed:
        resumed.load_state_dict(state)
        data.sampler.set_epoch(2)
        resumed.backward(batch := next(iter(resumed.batches(data))), model.loss)
        assert resumed.epoch_progress == len(batch["ids"]) / len(SIZES)
        other = cut_loader(cuts.filter(lambda cut: cut.duration > 0.5), SIZES, max_duration=60)
        resumed.backward(next(iter(resumed.batches(other))), model.loss)
        assert resumed.epoch_progress is None
