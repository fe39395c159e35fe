"""The samplers under a guard, in a real Trainer."""

import re
import statistics

import pytest
import torch
from lhotse.dataset import DynamicBucketingSampler, IterableDatasetWrapper
from lhotse.dataset.sampling.dynamic_bucketing import FixedBucketBatchSizeConstraint
from torch.utils.data import DataLoader, get_worker_info

from memguard import MemGuard, MemGuardError, MemoryBatchSampler, MemoryBucketingSampler, load_dump
from tests.rescue.rig import is_watched, reserve_of
from tests.sampling.data import FromCuts, lazy_cuts, make_cuts, row_of, was_rescued
from tests.toy import ROOMY, Toy, dumps, events, fit, lengths, loader, pl, trainer

SIZES = lengths(1200)
LIMIT = "8MiB"


def cut_loader(cuts, sizes=SIZES, workers=0, **options):
    sampler = MemoryBucketingSampler(cuts, **{"shuffle": True, "num_buckets": 6} | options)
    return DataLoader(FromCuts(sizes), sampler=sampler, batch_size=None, num_workers=workers)


def index_loader(sizes=SIZES, workers=0, **options):
    sampler = MemoryBatchSampler(*zip(*sizes, strict=True), **{"shuffle": True, "num_buckets": 6} | options)
    return loader(sizes, batch_sampler=sampler, num_workers=workers)


def shares(folder, start=0):
    return [step["batch_peak_bytes"] / step["capacity_bytes"] for step in events(folder, "step")[start:]]


def test_batches_that_were_prefetched_before_a_needless_spill_are_watched_and_later_ones_are_not(tmp_path):
    watched, guard = [], MemGuard(memory_limit=LIMIT)

    class Fragmented(Toy):
        def loss(self, batch):
            watched.append(is_watched())
            reserve_of(guard).is_used |= self.global_step == 40
            return super().loss(batch)

    trainer(tmp_path, guard, max_steps=80).fit(Fragmented(), index_loader([(60, 8)] * 4000, workers=2))
    peaks = shares(tmp_path)
    large = [step for step in range(41, 80) if peaks[step] > peaks[40] - 0.02]
    assert len(large) >= 4
    assert [step for step in range(30, 80) if watched[step]] == large
    assert max(peaks[-10:]) < peaks[40] - 0.04


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_only_the_buckets_that_do_not_fit_shrink(tmp_path, workers):
    model = Toy()
    data = cut_loader(lazy_cuts(SIZES, tmp_path), workers=workers, max_duration=24, buffer_size=500)
    guard = fit(tmp_path, model, data, limit=LIMIT, max_epochs=2)
    assert model.times_trained[:1200].tolist() == [2] * 1200
    steps = events(tmp_path, "step")
    assert guard.stats.offloads > 0
    assert not any(map(was_rescued, steps[len(steps) // 3 :]))
    assert max(shares(tmp_path, len(steps) // 2)) <= 0.85
    padded = [(step["bucket"], step["shape"]["batch_size"] * step["shape"]["frames"]) for step in steps]
    assert max(frames for _, frames in padded) <= 2400
    late = padded[len(steps) // 2 :]
    assert max(frames for bucket, frames in late if bucket == 0) > 2350
    assert statistics.median(frames for bucket, frames in late if bucket == 5) < 1500


def test_a_bucket_that_the_model_cannot_explain_shrinks_alone(tmp_path):
    class Bumpy(Toy):
        def loss(self, batch):
            size, frames, _ = batch["features"].shape
            self.bump = torch.empty(size * 2**18 * (70 < frames <= 80), dtype=torch.uint8)
            return super().loss(batch)

        def on_train_batch_end(self, *_):
            self.bump = None

    sizes = [(frames, 6) for frames in (40, 60, 80, 100) for _ in range(400)]
    data = cut_loader(make_cuts(sizes), sizes, max_cuts=16, max_duration=100, duration_bins=[0.4, 0.6, 0.8])
    fit(tmp_path, Bumpy(), data, limit="6MiB")
    late = events(tmp_path, "step")[40:-1]
    sizes_of = [{step["shape"]["batch_size"] for step in late if step["bucket"] == bucket} for bucket in range(4)]
    assert [statistics.median(s["shape"]["batch_size"] for s in late if s["bucket"] == b) for b in (0, 1, 3)] == [
        16
    ] * 3
    assert max(sizes_of[2]) < 14
    assert max(shares(tmp_path, 40)) <= 0.85


def test_batches_that_all_fit_are_the_samplers_own(tmp_path):
    model, reference = Toy(), Toy()
    fit(tmp_path, model, index_loader(SIZES[:300], max_frames=1500, buffer_size=100), max_epochs=2)
    trainer(tmp_path, max_epochs=2).fit(reference, index_loader(SIZES[:300], max_frames=1500, buffer_size=100))
    assert model.batches == reference.batches
    assert all(map(torch.equal, model.parameters(), reference.parameters()))
    epoch = next(count for count in range(len(model.batches)) if sum(map(len, model.batches[:count])) == 300)
    assert not set(map(frozenset, model.batches[:epoch])) & set(map(frozenset, model.batches[epoch:]))


class Heavy(Toy):
    """Weights and optimizer state fill two thirds of a 24 MiB GPU."""

    def __init__(self):
        super().__init__(optimizer="adam")
        self.ballast = torch.nn.ParameterList(torch.ones(2**16) for _ in range(14))

    def loss(self, batch):
        return sum(row[0] for row in self.ballast) + super().loss(batch)

    def on_before_optimizer_step(self, optimizer):
        pass


@pytest.mark.parametrize(
    ("model_class", "limit"), [pytest.param(Toy, "16MiB", marks=pytest.mark.slow), (Heavy, "24MiB")]
)
def test_it_grows_to_the_budget_with_no_oom_and_stays(tmp_path, model_class, limit):
    guard = fit(tmp_path, model_class(), index_loader(lengths(4000), workers=2), limit=limit, max_steps=150)
    assert (guard.stats.ooms, guard.stats.offloads) == (0, 0)
    used = shares(tmp_path)
    assert max(used) <= 0.87
    assert statistics.median(used[80:100]) > 0.95 * 0.85
    assert events(tmp_path, "step")[0]["shape"]["batch_size"] <= 4
    plans = events(tmp_path, "plan")
    assert plans[0]["reason"] == "growing towards the budget"
    assert sum(plan["step"] > 100 for plan in plans) <= 1


def test_the_planner_learns_each_forward_of_a_run_that_needs_no_help(tmp_path):
    guard = fit(tmp_path, Toy(width=32), index_loader(), limit=LIMIT, max_steps=12)
    forwards = guard.state_dict()["sampler"]["planner"]["forward"][0]["observations"]
    assert len(forwards) >= 10
    for size, frames, tokens, forward_bytes, _ in forwards:
        assert forward_bytes > size * frames * tokens * 32 * 4  # The joint's input.


@pytest.mark.slow
def test_the_plan_follows_layers_that_are_unfrozen_and_frozen_again(tmp_path):
    class Thawing(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            for layer in (self.front, self.block, self.embed):
                layer.requires_grad_(70 <= self.global_step < 130)

        def loss(self, batch):
            extra = batch["features"]
            for _ in range(4):
                extra = self.block(self.front(batch["features"]).repeat(1, 4, 1).tanh()).tanh().mean() + extra
            return super().loss({**batch, "features": extra})

    fit(tmp_path, Thawing(), index_loader(lengths(4000)), limit=LIMIT, max_steps=190)
    steps, used = events(tmp_path, "step"), shares(tmp_path)
    # Memory follows the lattice. A full batch's frames vary fourfold with the tokens that it happens to draw.
    cells = [step["shape"]["batch_size"] * step["shape"]["frames"] * step["shape"]["tokens"] for step in steps]
    frozen, thawed, again = (statistics.median(cells[end - 25 : end]) for end in (70, 130, 190))
    assert thawed < 0.45 * frozen
    assert again == pytest.approx(frozen, rel=0.05)
    for end in (70, 130, 190):
        assert 0.75 < statistics.median(used[end - 25 : end]) <= 0.85
    assert sum(step["ooms"] for step in steps[85:]) == 0
    assert "steps now need a different amount of memory" in {plan["reason"] for plan in events(tmp_path, "plan")}


@pytest.mark.parametrize("options", [{"offload": False}, {"max_offload_bytes": 2**23}], ids=["GPU", "GPU and host"])
def test_on_request_an_example_that_can_never_fit_is_not_loaded(tmp_path, capsys, options):
    sizes = [*SIZES[:600], (110, 9000)]
    model, data = Toy(), cut_loader(lazy_cuts(sizes, tmp_path), sizes, buffer_size=200)
    guard = fit(tmp_path, model, data, LIMIT, {"set_aside": True, **options})
    assert (guard.skipped_ids, guard.stats.ooms) == (["600"], 0)
    assert sorted(row for batch in model.batches for row in batch) == list(range(600))
    assert "can never fit, by the memory model: 600" in capsys.readouterr().out


@pytest.mark.parametrize("max_duration", [None, 10])
def test_a_dataset_that_crops_keeps_its_long_examples_and_its_batches(tmp_path, max_duration):
    given = [(57_600_000, 20) if row % 200 == 199 else size for row, size in enumerate(SIZES)]
    model, options = Toy(), {"buffer_size": 200, "duration_bins": [0.5, 0.8, 1.2], "max_duration": max_duration}
    fit(tmp_path, model, cut_loader(lazy_cuts(given, tmp_path), **options), LIMIT, {"max_offload_bytes": 2**23})
    assert model.times_trained[:1200].tolist() == [1] * 1200
    assert [len(batch) for batch in model.batches if any(row % 200 == 199 for row in batch)] == [1] * 6
    assert statistics.median(map(len, model.batches[-20:])) > 7


@pytest.mark.parametrize("seed", [0, 2])
def test_cropped_recordings_do_not_enlarge_the_batches_of_others_in_their_bucket(tmp_path, seed):
    sizes = lengths(1200, seed)
    given = [(60_000, 20) if row % 37 == 5 else size for row, size in enumerate(sizes)]
    sampler = MemoryBatchSampler(*zip(*given, strict=True), shuffle=True, seed=seed)
    fit(tmp_path, Toy(), loader(sizes, batch_sampler=sampler), "4MiB", max_steps=80)
    assert 0.7 < max(shares(tmp_path, 20)) < 0.87


def test_an_example_that_is_hopeless_as_loaded_is_left_out(tmp_path):
    sizes, model = [*SIZES[:600], (110, 90_000)], Toy()
    data = cut_loader(lazy_cuts(sizes, tmp_path), sizes, buffer_size=200)
    assert fit(tmp_path, model, data, LIMIT, {"max_offload_bytes": 2**23}).skipped_ids == ["600"]
    assert model.times_trained[:601].tolist() == [1] * 600 + [0]


def test_drop_last_never_empties_an_epoch(tmp_path):
    assert fit(tmp_path, Toy(), index_loader(SIZES[:40], drop_last=True), max_steps=30).stats.steps == 30


def test_no_data_is_an_error_and_not_an_endless_loop(tmp_path):
    with pytest.raises(MemGuardError, match="has no examples"):
        fit(tmp_path, Toy(), cut_loader(make_cuts([])), max_steps=30)


@pytest.mark.slow
def test_lengths_that_predict_loosely_are_pointed_out(tmp_path, capsys):
    sizes = lengths(3000)
    fit(tmp_path, Toy(), loader(sizes, batch_sampler=MemoryBatchSampler([f for f, _ in sizes])), "3MiB", max_steps=166)
    assert "give it tokens_fn or tokens" in capsys.readouterr().out


def test_an_outlier_is_named_by_the_sampler_and_shrinks_nothing(tmp_path):
    class Anonymous(FromCuts):
        def __getitem__(self, cuts):
            return {key: value for key, value in super().__getitem__(cuts.sort_by_duration()).items() if key != "ids"}

    class Model(Toy):
        def loss(self, batch):
            return super().loss({**batch, "ids": [0] * len(batch["tokens"])})

    sizes = [size for size in SIZES if size[0] != 71][:600]
    sizes[300] = 71, 900
    sampler = MemoryBucketingSampler(make_cuts(sizes), max_duration=6, shuffle=True, tokens_fn=lambda cut: 0)
    guard = fit(tmp_path, Model(), DataLoader(Anonymous(sizes), sampler=sampler, batch_size=None), limit=LIMIT)
    dump = load_dump(*dumps(tmp_path))
    assert [dump.incident.examples[row].id for row in dump.culprits] == ["300"]
    assert (guard.stats.offloads, guard.stats.examples) == (1, 600)
    assert guard.stats.plan_changes == 0


def is_for_this_worker(cut):
    worker = get_worker_info()
    return worker is None or row_of(cut) % worker.num_workers == worker.id


def wrapped_loader(folder, workers, context=None, **options):
    cuts = lazy_cuts(SIZES, folder).filter(is_for_this_worker)
    sampler = MemoryBucketingSampler(cuts, shuffle=True, num_buckets=6, world_size=1, rank=0, **options)
    extra = {"persistent_workers": True, "multiprocessing_context": context} if context else {}
    return DataLoader(IterableDatasetWrapper(FromCuts(SIZES), sampler), batch_size=None, num_workers=workers, **extra)


@pytest.mark.parametrize(
    ("workers", "context"),
    [(2, "fork"), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(0, None), (1, "spawn")])],
)
def test_inside_workers(tmp_path, workers, context):
    model, data = Toy(), wrapped_loader(tmp_path, workers, context)
    collate_fn = data.collate_fn
    guard = fit(tmp_path, model, data, limit=LIMIT, max_epochs=2)
    assert model.times_trained[:1200].tolist() == [2] * 1200
    assert guard.stats.ooms == 0
    assert 0.78 < statistics.median(shares(tmp_path)[-40:]) <= 0.85
    assert data.collate_fn is collate_fn


def test_inside_workers_epochs_differ(tmp_path):
    model = Toy()
    fit(tmp_path, model, wrapped_loader(tmp_path, 1, "fork", max_cuts=40, max_duration=100), max_epochs=2)
    assert len(model.batches) == 60
    assert not set(map(frozenset, model.batches[:30])) & set(map(frozenset, model.batches[30:]))


def test_persistent_workers_outlive_the_fit(tmp_path):
    data = wrapped_loader(tmp_path, 1, "fork", max_duration=10)
    fit(tmp_path, Toy(), data, max_steps=3)
    assert "features" in next(iter(data))


@pytest.mark.parametrize(("in_workers", "mode"), [(False, "shrink"), (True, "grow")])
def test_adopting_a_frameworks_sampler(tmp_path, in_workers, mode):
    theirs = DynamicBucketingSampler(lazy_cuts(SIZES, tmp_path), max_duration=24, num_buckets=6, shuffle=True)
    theirs.filter(lambda cut: row_of(cut) != 5)
    if in_workers:
        data = DataLoader(IterableDatasetWrapper(FromCuts(SIZES), theirs), batch_size=None, num_workers=1)
    else:
        data = DataLoader(FromCuts(SIZES), sampler=theirs, batch_size=None)
    model = Toy()
    fit(tmp_path, model, data, limit=LIMIT, guard={"adopt_sampler": mode})
    assert model.times_trained[:1200].tolist() == [int(row != 5) for row in range(1200)]
    assert max(shares(tmp_path)[-20:]) <= 0.85
    largest = max(step["shape"]["batch_size"] * step["shape"]["frames"] for step in events(tmp_path, "step"))
    assert (largest > 2400) is (mode == "grow")
    assert (data.dataset if in_workers else data).sampler is theirs


def test_adopting_a_loader_whose_persistent_workers_have_run(tmp_path):
    theirs = DynamicBucketingSampler(make_cuts(SIZES[:300]), max_duration=40, num_buckets=3, shuffle=True)
    model = Toy()
    data = DataLoader(FromCuts(SIZES), sampler=theirs, batch_size=None, num_workers=1, persistent_workers=True)
    first = next(iter(data))["ids"]
    guard = fit(tmp_path, model, data, LIMIT, {"adopt_sampler": "shrink"}, max_epochs=2)
    assert model.times_trained[:300].tolist() == [2] * 300
    assert guard.stats.plan_changes > 0
    assert not any(map(was_rescued, events(tmp_path, "step")[-10:]))
    theirs.set_epoch(0)
    assert next(iter(data))["ids"] == first


def test_adopting_fixed_bucket_sizes(tmp_path):
    constraint = FixedBucketBatchSizeConstraint([0.6, 1.2], [30, 5])
    theirs = DynamicBucketingSampler(lazy_cuts(SIZES, tmp_path), constraint=constraint, duration_bins=[0.6, 1.2])
    fit(tmp_path, Toy(), DataLoader(FromCuts(SIZES), sampler=theirs, batch_size=None), guard={"adopt_sampler": True})
    steps = events(tmp_path, "step")
    assert [max(s["shape"]["batch_size"] for s in steps if s["bucket"] == bucket) for bucket in (0, 1)] == [30, 5]


@pytest.mark.slow
def test_a_data_module_that_reloads_keeps_what_was_learned(tmp_path):
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return index_loader()

    model, guard = Toy(), MemGuard(memory_limit=LIMIT)
    trainer(tmp_path, guard, max_epochs=2, reload_dataloaders_every_n_epochs=1).fit(model, datamodule=Data())
    assert model.times_trained[:1200].tolist() == [2] * 1200
    epoch = next(count for count in range(len(model.batches)) if sum(map(len, model.batches[:count])) == 1200)
    assert statistics.median(shares(tmp_path, epoch)[:5]) > 0.75


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
@pytest.mark.slow
def test_a_step_that_fetches_its_own_batches_is_planned_for(tmp_path):
    class Fetching(Toy):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    model = Fetching()
    fit(tmp_path, model, index_loader(), limit=LIMIT)
    assert model.times_trained[:1200].tolist() == [1] * 1200
    assert 0.75 < statistics.median(shares(tmp_path)[-20:]) <= 0.85


class Scheduled(Toy):
    def configure_optimizers(self):
        self.total_steps = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


@pytest.mark.parametrize(
    ("model_class", "options", "words"),
    [
        (Toy, {"val_check_interval": 0.5}, "val_check_interval=1000"),
        (Toy, {"limit_train_batches": 0.5}, "limit_train_batches=1000"),
        (Scheduled, {}, r"Trainer\(max_steps="),
    ],
)
def test_settings_that_need_an_epochs_length(tmp_path, model_class, options, words):
    with pytest.raises(MemGuardError, match=words):
        fit(tmp_path, model_class(), index_loader(), **options)


def test_a_schedule_with_max_steps(tmp_path):
    model = Scheduled()
    guard = fit(tmp_path, model, index_loader(), limit=ROOMY, max_steps=6)
    assert (model.total_steps, guard.stats.steps) == (6, 6)
    assert len(model.batches[-1]) > len(model.batches[0])


def test_the_estimate_is_watched_for_the_whole_fit_and_no_longer(tmp_path, capsys):
    class LoadsFirst(Scheduled):
        def configure_optimizers(self):
            self.trainer.fit_loop.setup_data()
            return super().configure_optimizers()

    class AsksLater(Toy):
        def on_train_start(self):
            self.total_steps = self.trainer.estimated_stepping_batches

    original = pl.Trainer.estimated_stepping_batches
    with pytest.raises(MemGuardError, match=r"Trainer\(max_steps="):
        fit(tmp_path, LoadsFirst(), index_loader())
    fit(tmp_path, AsksLater(), index_loader(SIZES[:20]))
    assert re.search("warning: .*estimated_stepping_batches would train at wrong", capsys.readouterr().out)
    assert pl.Trainer.estimated_stepping_batches is original
