"""A checkpoint resumes with nothing lost or repeated, and with what was learned."""

import json
import random
import statistics

import pytest
import torch
from lhotse.dataset import IterableDatasetWrapper
from torch.utils.data import DataLoader

from memguard import MemGuard, MemoryBucketingSampler
from memguard.errors import FileFormatError
from tests.sampling.data import FromCuts, lazy_cuts
from tests.sampling.test_guarded import LIMIT, SIZES, cut_loader, index_loader, shares, wrapped_loader
from tests.toy import ROOMY, Toy, events, fit, pl, trainer

needs_exact_restarts = pytest.mark.skipif(pl.__version__.startswith("2.4."), reason="2.4 restarts an epoch too many")


class Killed(Exception):
    pass


class KillAt(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            raise Killed


def interrupted(folder, data, step=40, model=None, limit=LIMIT, **options):
    """Train until a kill just after the checkpoint of ``step``."""
    model = model or Toy()
    saver = pl.callbacks.ModelCheckpoint(folder, "last", every_n_train_steps=step)
    with pytest.raises(Killed):
        fit(folder, model, data, limit, callbacks=[saver, KillAt(step)], enable_checkpointing=True, **options)
    return model


def resumed(folder, data, limit=LIMIT, guard=None, **options):
    model = Toy()
    guard = MemGuard(memory_limit=limit, dump_dir=folder / "resumed" / "memguard", **guard or {})
    trainer(folder, guard, **options).fit(model, data, ckpt_path=folder / "last.ckpt")
    return model, guard


def counts(*models):
    return set(sum(model.times_trained for model in models)[: len(SIZES)].tolist())


@pytest.mark.parametrize(("workers", "later_workers"), [(0, 2), pytest.param(2, 0, marks=pytest.mark.slow)])
def test_mid_epoch_with_any_worker_count(tmp_path, workers, later_workers):
    cuts = lazy_cuts(SIZES, tmp_path)
    first = interrupted(tmp_path, cut_loader(cuts, workers=workers, buffer_size=400), max_epochs=2)
    second, guard = resumed(tmp_path, cut_loader(cuts, workers=later_workers, buffer_size=400), max_epochs=2)
    assert counts(first) == {0, 1}
    assert counts(first, second) == {2}
    assert guard.stats.ooms == 0
    assert statistics.median(shares(tmp_path / "resumed")[:5]) > 0.7


def test_the_state_is_versioned_plain_data(tmp_path):
    interrupted(tmp_path, index_loader(), step=10)
    state = torch.load(tmp_path / "last.ckpt", weights_only=True)["callbacks"]["MemGuard"]
    assert json.loads(json.dumps(state))["version"] == 1
    with pytest.raises(FileFormatError, match="Upgrade memguard"):
        MemGuard().load_state_dict({**state, "version": 2})


def test_with_sizes_that_hold_the_batches_are_the_same(tmp_path):
    def data():
        return index_loader(SIZES[:300], max_frames=800, buffer_size=100)

    whole = Toy()
    fit(tmp_path, whole, data(), ROOMY, max_epochs=2)
    first = interrupted(tmp_path, data(), step=45, limit=ROOMY, max_epochs=2)
    second, _ = resumed(tmp_path, data(), ROOMY, max_epochs=2)
    assert sum(map(len, first.batches[:45])) > 300, "the kill comes in the second epoch"
    assert first.batches[:45] + second.batches == whole.batches
    assert all(map(torch.equal, second.parameters(), whole.parameters()))


def test_a_checkpoint_just_after_the_plan_changed(tmp_path):
    def data():
        return index_loader(SIZES[:300], max_frames=3000, buffer_size=100)

    first = interrupted(tmp_path, data(), step=6, limit="3MiB")
    assert events(tmp_path, "plan")[-1]["step"] == 5
    second, _ = resumed(tmp_path, data(), "3MiB")
    assert counts(first) == {0, 1}
    assert (first.times_trained + second.times_trained)[:300].tolist() == [1] * 300


@needs_exact_restarts
@pytest.mark.parametrize("stop", [{"max_steps": 30}, {"max_epochs": 1}])
def test_a_checkpoint_saved_after_fit(tmp_path, stop):
    first = Toy()
    fitter = trainer(tmp_path, MemGuard(memory_limit=LIMIT), **stop)
    fitter.fit(first, index_loader())
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    second, _ = resumed(tmp_path, index_loader(), max_epochs=2)
    assert counts(first, second) == {2}


@needs_exact_restarts
def test_a_checkpoint_at_an_epochs_last_step(tmp_path):
    def data():
        return index_loader(max_frames=10**6, max_batch_size=40)

    first = interrupted(tmp_path, data(), step=30, limit="1GiB", max_epochs=2)
    second, _ = resumed(tmp_path, data(), limit="1GiB", max_epochs=2)
    assert counts(first) == counts(second) == {1}
    assert not set(map(frozenset, first.batches[:30])) & set(map(frozenset, second.batches))


@pytest.mark.parametrize(
    ("limit", "fraction"),
    [
        pytest.param("4MiB", 0.85, marks=pytest.mark.slow),
        pytest.param(LIMIT, 0.5, marks=pytest.mark.slow),
        ("12MiB", 0.85),
    ],
)
def test_another_card_or_fraction_plans_anew_before_the_first_batch(tmp_path, capsys, limit, fraction):
    first = interrupted(tmp_path, index_loader())
    second, guard = resumed(tmp_path, index_loader(), limit, {"memory_fraction": fraction})
    assert counts(first, second) == {1}
    assert (guard.stats.ooms, guard.stats.splits) == (0, 0)
    used = shares(tmp_path / "resumed")
    assert 0.85 * fraction < statistics.median(used[:8]) <= max(used) <= 1.02 * fraction
    assert "planned anew" in capsys.readouterr().out


def test_inside_workers(tmp_path):
    first = interrupted(tmp_path, wrapped_loader(tmp_path, 2, "fork"), step=41)
    second, _ = resumed(tmp_path, wrapped_loader(tmp_path, 2, "fork"))
    assert counts(first, second) == {1}


def test_inside_another_number_of_workers_it_says_that_the_epoch_starts_again(tmp_path, capsys):
    interrupted(tmp_path, wrapped_loader(tmp_path, 2))
    second, _ = resumed(tmp_path, wrapped_loader(tmp_path, 1))
    assert counts(second) == {1}
    assert "epoch 0 starts again" in capsys.readouterr().out


@pytest.mark.parametrize("rng", [None, pytest.param(5, marks=pytest.mark.slow)])
def test_a_lazily_shuffled_manifest_in_a_later_epoch(tmp_path, rng):
    def data():
        cuts = lazy_cuts(SIZES, tmp_path).shuffle(rng and random.Random(rng), buffer_size=100)
        return cut_loader(cuts, max_duration=8, buffer_size=300)

    first = interrupted(tmp_path, data(), step=150, max_epochs=2)
    second, _ = resumed(tmp_path, data(), max_epochs=2)
    assert counts(first) == {1, 2}
    assert counts(first, second) == {2}


@needs_exact_restarts
def test_an_endless_stream_goes_on_past_the_end_of_an_epoch(tmp_path):
    def data():
        sampler = MemoryBucketingSampler(lazy_cuts(SIZES, tmp_path).repeat(), max_duration=8, buffer_size=200)
        return DataLoader(IterableDatasetWrapper(FromCuts(SIZES), sampler), batch_size=None)

    first = Toy()
    fitter = trainer(tmp_path, MemGuard(memory_limit=LIMIT), limit_train_batches=20)
    fitter.fit(first, data())
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    second, _ = resumed(tmp_path, data(), max_epochs=2, limit_train_batches=20)
    assert len(second.batches) == 20
    assert counts(first, second) == {0, 1}


def test_resume_data_false_keeps_only_what_was_learned(tmp_path):
    interrupted(tmp_path, index_loader())
    second, _ = resumed(tmp_path, index_loader(), guard={"resume_data": False})
    assert counts(second) == {1}
    assert statistics.median(shares(tmp_path / "resumed")[:5]) > 0.7
