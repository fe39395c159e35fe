"""A run that works without the guard works with it, wastes no steps, and leaves nothing to grow."""

import copy
import gc
import multiprocessing.util
import os
import pickle
import random
import shutil
import sys
import tempfile
import weakref
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lhotse import CutSet
from lhotse.dataset import IterableDatasetWrapper, RoundRobinSampler
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from memguard import (
    Example,
    Layout,
    MemGuard,
    MemGuardError,
    MemoryBatchSampler,
    MemoryBucketingSampler,
    Signature,
    load_dump,
    records,
    register_layout,
    split_batch,
)
from memguard.batches import registry
from memguard.formats import runlog
from memguard.memory.bounds import IndexLimit
from tests.ranks import ddp, run_ranks
from tests.sampling.data import FromCuts, make_cuts
from tests.toy import (
    ROOMY,
    SPIKE_BYTES,
    Toy,
    Utterances,
    collate,
    dumps,
    events,
    fit,
    gradient_error,
    lengths,
    loader,
    pl,
    too_many,
    trainer,
)

SIZES = lengths(32)


def steered(sizes=SIZES, **options):
    return loader(sizes, batch_sampler=MemoryBatchSampler(*zip(*sizes, strict=True), **options))


def unguarded(folder, model, data, **options):
    trainer(folder, **options).fit(model, data)
    return model


def times_trained(model, sizes=SIZES):
    return set(model.times_trained[: len(sizes)].tolist())


def times_said(capsys, words):
    return "".join(capsys.readouterr()).count(words)


class OneWeight(pl.LightningModule):
    """It trains on any batch."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def training_step(self, batch, batch_idx):
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


class NeedsArguments:
    def __new__(cls, inputs):
        return super().__new__(cls)

    def __init__(self, inputs):
        self.inputs = inputs


class Unprintable:
    def __repr__(self):
        raise NotImplementedError

    def __len__(self):
        raise NotImplementedError


def nested():
    return torch.nested.nested_tensor([torch.ones(10, 3), torch.ones(3, 3)])


def quantised():
    return torch.quantize_per_channel(torch.ones(4, 3), torch.ones(4), torch.zeros(4).long(), 0, torch.qint8)


ODD_BATCHES = {
    "empty CutSet": CutSet,
    "empty CutSet in a dict": lambda: {"cuts": CutSet()},
    "nested": lambda: {"inputs": nested()},
    "sparse": lambda: {"inputs": torch.eye(4).to_sparse_csr()},
    "no rows": lambda: {"inputs": torch.ones(0, 10, 3), "input_lens": torch.ones(0).long()},
    "arguments to __new__": lambda: NeedsArguments(torch.ones(4, 10, 3)),
    "unprintable": lambda: {"inputs": torch.ones(4, 10, 3), "extra": Unprintable()},
    "big-endian": lambda: {"inputs": np.zeros((4, 10), ">f4"), "lens": np.array([10, 5, 3, 2], ">i4")},
    "NaN lengths": lambda: {"inputs": torch.ones(2, 10, 3), "input_lens": torch.tensor([float("nan"), 1])},
}
ODD_BUFFERS = {"quantised": quantised, "nested": nested, "sparse": lambda: torch.eye(4).to_sparse_csr()}


def assert_trains_twice(folder, batch, buffer=None):
    for guards in ([], [MemGuard(memory_limit=ROOMY)]):
        model = OneWeight()
        model.register_buffer("buffer", buffer)
        trainer(folder, *guards).fit(model, DataLoader(range(2), batch_size=None, collate_fn=lambda _: batch))
        assert model.weight.item() == -2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ODD_BATCHES)
def test_an_odd_batch(tmp_path, name):
    assert_trains_twice(tmp_path, ODD_BATCHES[name]())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ODD_BUFFERS)
def test_an_odd_buffer(tmp_path, name):
    assert_trains_twice(tmp_path, torch.ones(4, 10, 3), ODD_BUFFERS[name]())


def test_a_lazy_layer(tmp_path):
    class Lazy(Toy):
        def __init__(self):
            super().__init__()
            self.front = nn.LazyLinear(32)

    expected, model = unguarded(tmp_path, Lazy(), loader(SIZES)), Lazy()
    assert fit(tmp_path, model, loader(SIZES)).stats.steps == 4
    assert gradient_error(model, expected) == 0


class ToyLayout(Layout):
    def __init__(self, convert):
        self.convert = convert

    def matches(self, batch):
        return isinstance(batch, dict) and "feature_lens" in batch

    def examples(self, batch):
        rows = zip(self.convert(batch["feature_lens"]), self.convert(batch["token_lens"]), batch["ids"], strict=True)
        return [Example(*row) for row in rows]

    def take(self, batch, rows):
        return collate([Utterances(SIZES)[int(batch["ids"][row])] for row in rows])


@pytest.fixture
def _own_layouts(monkeypatch):
    monkeypatch.setattr(registry, "_layouts", list(registry._layouts))


@pytest.mark.usefixtures("_own_layouts")
@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.clone], ids=["numpy", "tensor"])
def test_a_layout_whose_lengths_are_not_python_integers(tmp_path, convert):
    register_layout(ToyLayout(convert))
    model = Toy(spike=too_many(4, "middle"))
    assert fit(tmp_path, model, loader(SIZES)).stats.offloads == 4
    assert gradient_error(model, unguarded(tmp_path, Toy(), loader(SIZES))) == 0
    assert events(tmp_path, "step")[0]["signature"]["frames"] == max(frames for frames, _ in SIZES[:8])
    assert dumps(tmp_path)


def broken(*_, **__):
    raise KeyError("no-such-field")


@pytest.mark.usefixtures("_own_layouts", "forgiving")
@pytest.mark.parametrize("is_steered", [False, True])
@pytest.mark.parametrize("culprit", ["signature_fn", "matches", "examples"])
def test_a_failure_to_measure_a_batch_is_reported_once(tmp_path, capsys, culprit, is_steered):
    options = {"signature_fn": broken, "split_fn": split_batch} if culprit == "signature_fn" else {}
    if not options:
        setattr(register_layout(ToyLayout(torch.Tensor.tolist)), culprit, broken)
    model = Toy()
    fit(tmp_path, model, steered(max_frames=600) if is_steered else loader(SIZES), guard=options)
    assert times_trained(model) == {1}
    assert times_said(capsys, "no-such-field") == 1


@pytest.mark.usefixtures("forgiving")
def test_a_signature_fn_that_fails_on_one_batch(tmp_path):
    def signature_fn(batch):
        return broken() if "8" in batch["ids"] else Signature(*batch["features"].shape[:2])

    model = Toy()
    fit(tmp_path, model, loader(SIZES), guard={"signature_fn": signature_fn, "split_fn": split_batch})
    assert gradient_error(model, unguarded(tmp_path, Toy(), loader(SIZES))) == 0


class Logging(Toy):
    def training_step(self, batch, batch_idx):
        self.log("loss", (loss := self.loss(batch)).item())
        return loss


@pytest.mark.usefixtures("forgiving")
def test_a_logger_that_refuses_the_guards_metrics(tmp_path, capsys):
    class Picky(pl.loggers.Logger):
        name, version = "picky", 0

        def __init__(self):
            super().__init__()
            self.losses = []

        def log_hyperparams(self, params):
            pass

        def log_metrics(self, metrics, step=None):
            if any("/" in name for name in metrics):
                raise ValueError("no-slashes-in-names")
            self.losses += [metrics["loss"]] if "loss" in metrics else []

    model, logger = Logging(), Picky()
    fit(tmp_path, model, loader(SIZES), logger=logger, log_every_n_steps=1)
    assert (times_trained(model), len(logger.losses)) == ({1}, 4)
    assert times_said(capsys, "no-slashes-in-names") == 1


def unwritable(fault):
    if fault == "broken pipe":
        reader, writer = os.pipe()
        os.close(reader)
        return open(writer, "w")
    if fault == "closed":
        with open(os.devnull, "w") as file:
            return file
    return open("/dev/full", "w") if os.path.exists("/dev/full") else pytest.skip("needs /dev/full")


@pytest.mark.parametrize("fault", ["full disk", "broken pipe", "closed"])
def test_stdout_that_cannot_be_written(tmp_path, fault):
    model, stdout = Toy(spike=too_many(4, "middle")), unwritable(fault)
    try:
        with mock.patch.object(sys, "stdout", stdout):
            fit(tmp_path, model, loader(SIZES))
    finally:
        with suppress(OSError):
            stdout.close()
    assert times_trained(model) == {1}


class Deleting(pl.Callback):
    def __init__(self, folder, pattern):
        self.folder, self.pattern, self.deleted = folder, pattern, []

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2:
            self.deleted = list(self.folder.glob(self.pattern))
            for path in self.deleted:
                shutil.rmtree(path)


def test_a_temp_folder_that_is_cleaned_under_a_sampler_in_a_worker(tmp_path, monkeypatch):
    (temp := tmp_path / "temp").mkdir()
    sampler = MemoryBucketingSampler(make_cuts(SIZES), max_duration=4)
    data = DataLoader(IterableDatasetWrapper(FromCuts(SIZES), sampler), batch_size=None, num_workers=1, timeout=60)
    model, cleaner = Toy(), Deleting(temp, "memguard*")
    multiprocessing.util.get_temp_dir()  # It lasts as long as the process, so it must not be made in the test's.
    monkeypatch.setattr(tempfile, "tempdir", str(temp))
    fit(tmp_path, model, data, callbacks=[cleaner], max_epochs=3)
    assert cleaner.deleted
    assert times_trained(model) == {3}


def test_a_dump_folder_that_is_deleted(tmp_path):
    model = Toy(spike=lambda batch: ("middle", SPIKE_BYTES) if "24" in batch["ids"] else None)
    cleaner = Deleting(tmp_path, "memguard")
    assert fit(tmp_path, model, loader(SIZES), callbacks=[cleaner]).stats.offloads == 1
    assert cleaner.deleted
    assert times_trained(model) == {1}


class OwnCollate(pl.LightningDataModule):
    """Its method takes the DataModule, and so the Trainer, to each worker."""

    def collate(self, items):
        return collate(items)

    def train_dataloader(self):
        options = {"num_workers": 1, "multiprocessing_context": "forkserver", "timeout": 120}
        return DataLoader(Utterances(SIZES), batch_size=8, collate_fn=self.collate, **options)


def test_a_datamodule_that_is_pickled_for_its_workers(tmp_path):
    model = Toy()
    fit(tmp_path, model, OwnCollate(), max_epochs=2)
    assert times_trained(model) == {2}


class Copying(pl.Callback):
    def __init__(self, how):
        self.how, self.steps = how, []

    def on_train_batch_end(self, trainer, *_):
        twin = copy.deepcopy(trainer) if self.how == "deepcopy" else pickle.loads(pickle.dumps(trainer))
        self.steps.append(twin.global_step)


@pytest.mark.parametrize("is_steered", [False, True])
@pytest.mark.parametrize("how", ["pickle", "deepcopy"])
def test_a_trainer_that_is_copied_during_fit(tmp_path, how, is_steered):
    def data():
        return steered(max_frames=10**6, max_batch_size=8, num_buckets=1) if is_steered else loader(SIZES)

    expected, model, copier = Logging(), Logging(), Copying(how)
    trainer(tmp_path, Copying(how)).fit(expected, data())
    assert fit(tmp_path, model, data(), callbacks=[copier]).stats.steps == 4
    assert copier.steps == [1, 2, 3, 4]
    assert gradient_error(model, expected) == 0


def test_a_model_that_is_copied_during_fit_for_an_average(tmp_path):
    class Averaging(pl.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            self.twin = copy.deepcopy(model)
            for parameter in self.twin.parameters():
                parameter.data.zero_()
            self.loss = self.twin.training_step(batch, batch_idx).item()

    model, plain, guarded = Toy(), Averaging(), Averaging()
    trainer(tmp_path, plain).fit(Toy(), loader(SIZES))
    fit(tmp_path, model, loader(SIZES), callbacks=[guarded])
    assert guarded.loss == plain.loss
    assert times_trained(model) == {1}


class Validating(Toy):
    def __init__(self):
        super().__init__()
        self.validated = []

    def validation_step(self, batch, batch_idx):
        self.loss(batch)
        self.validated += batch["ids"]


@pytest.mark.parametrize("validated_on", ["a plain loader", "another sampler", "the training loader"])
def test_validate_before_fit_with_a_steered_sampler(tmp_path, validated_on):
    data = steered(max_frames=600 if validated_on == "the training loader" else None, shuffle=True)
    validation = {"a plain loader": loader(SIZES), "another sampler": steered(max_frames=600)}.get(validated_on, data)
    model, fitter = Validating(), trainer(tmp_path, MemGuard(memory_limit="8MiB"), max_epochs=2)
    fitter.validate(model, validation, verbose=False)
    assert sorted(map(int, model.validated)) == list(range(len(SIZES)))
    fitter.fit(model, data, validation)
    assert times_trained(model) == {2}


@pytest.mark.parametrize(
    ("is_wrapped", "limit_val_batches", "workers"), [(False, 1, 1), (False, None, 0), (True, 1, 0), (True, None, 1)]
)
def test_validate_before_fit_leaves_the_training_loader_whole(tmp_path, is_wrapped, limit_val_batches, workers):
    sampler = MemoryBucketingSampler(make_cuts(SIZES), max_duration=4, shuffle=True)
    options = {"batch_size": None, "num_workers": workers, "persistent_workers": workers > 0}
    if is_wrapped:
        data = DataLoader(IterableDatasetWrapper(FromCuts(SIZES), sampler), **options)
    else:
        data = DataLoader(FromCuts(SIZES), sampler=sampler, **options)
    model = Validating()
    fitter = trainer(tmp_path, MemGuard(memory_limit="8MiB"), max_epochs=2, limit_val_batches=limit_val_batches)
    fitter.validate(model, data, verbose=False)
    fitter.fit(model, data)
    assert times_trained(model) == {2}


def test_validate_before_fit_with_a_datamodule(tmp_path):
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return steered(shuffle=True)

        def val_dataloader(self):
            return loader(SIZES)

    model, data, fitter = Validating(), Data(), trainer(tmp_path, MemGuard(memory_limit="8MiB"), max_epochs=2)
    fitter.validate(model, data, verbose=False)
    fitter.fit(model, data)
    assert times_trained(model) == {2}


def test_validating_a_checkpoint_does_not_make_the_next_fit_resume_from_it(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2)
    fit(tmp_path, Validating(), steered(max_frames=600), callbacks=[saver], enable_checkpointing=True)
    model, fitter = Validating(), trainer(tmp_path, MemGuard(memory_limit=ROOMY))
    fitter.validate(model, loader(SIZES), tmp_path / "step=2.ckpt", verbose=False)
    fitter.fit(model, steered(max_frames=600))
    assert times_trained(model) == {1}


def test_what_a_step_logs_can_be_read_within_it(tmp_path):
    class Reading(OneWeight):
        def training_step(self, batch, batch_idx):
            self.log("index", float(batch_idx), prog_bar=True)
            self.note()
            return self.weight.sum()

        def note(self, *_):
            self.read.append(
                (float(self.trainer.callback_metrics["index"]), self.trainer.progress_bar_metrics["index"])
            )

        def on_before_backward(self, loss):
            self.note()

        def on_after_backward(self):
            self.note()

        def on_before_optimizer_step(self, optimizer):
            self.note()

    plain, guarded = Reading(), Reading()
    plain.read, guarded.read = [], []
    unguarded(tmp_path, plain, loader(SIZES))
    fit(tmp_path, guarded, loader(SIZES))
    assert guarded.read == plain.read == [(index, index) for index in range(4) for _ in range(4)]


class Logbook(Toy):
    """It logs before it can fail, and reads the Trainer's metrics before and after."""

    def __init__(self, **options):
        super().__init__(**options)
        self.read = {}

    def training_step(self, batch, batch_idx):
        size, before = len(batch["ids"]), self.metrics()
        self.log("index", float(batch_idx), on_step=True, on_epoch=True, prog_bar=True, batch_size=size)
        self.log("synced", float(batch_idx), on_step=True, on_epoch=True, sync_dist=True, batch_size=size)
        self.log("examples", float(size), reduce_fx="sum", on_step=False, on_epoch=True)
        self.read.setdefault(batch_idx, set()).add((before, self.metrics()))
        return self.loss(batch)

    def metrics(self):
        tables = self.trainer.callback_metrics, self.trainer.logged_metrics, self.trainer.progress_bar_metrics
        return tuple((name, float(value)) for table in tables for name, value in table.items())


@pytest.mark.parametrize(("place", "accumulate"), [("forward", 1), ("middle", 2)])
def test_a_rescued_step_reads_the_metrics_of_an_unguarded_one_and_counts_once(tmp_path, place, accumulate):
    plain, guarded = Logbook(), Logbook(spike=too_many(4, place))
    unguarded(tmp_path, plain, loader(SIZES), accumulate_grad_batches=accumulate)
    assert fit(tmp_path, guarded, loader(SIZES), accumulate_grad_batches=accumulate).stats.offloads == 4
    assert guarded.read == plain.read
    assert guarded.metrics() == plain.metrics()


def logs_with_one_rank_failing(rank, folder):
    model = Logbook(spike=too_many(4, "forward") if rank else None)
    assert fit(folder, model, loader(SIZES), **ddp()).stats.offloads == 2 * rank
    return [dict(after)["synced"] for reads in model.read.values() for _, after in reads], dict(model.metrics())


def test_synced_values_are_read_within_the_step_and_count_once_on_each_rank(tmp_path):
    for read, metrics in (outcome.value for outcome in run_ranks(logs_with_one_rank_failing, tmp_path)):
        assert read == [0, 1]
        assert (metrics["index_epoch"], metrics["synced_epoch"], metrics["examples"]) == (0.5, 0.5, 16)


def test_a_strategys_step_that_is_called_with_keywords(tmp_path):
    class Asking(Validating):
        def on_validation_batch_start(self, batch, batch_idx):
            self.trainer.strategy.validation_step(batch, batch_idx=batch_idx)
            self.trainer.strategy.validation_step(batch=batch, batch_idx=batch_idx)

    model = Asking()
    trainer(tmp_path, MemGuard(memory_limit=ROOMY)).validate(model, loader(SIZES), verbose=False)
    assert sorted(map(int, model.validated)) == sorted(list(range(len(SIZES))) * 3)


@pytest.mark.parametrize("event", ["start", "footprint", "sampler", "plan", "notice", "oom", "step", "end"])
@pytest.mark.usefixtures("forgiving")
def test_an_event_that_cannot_be_logged(tmp_path, capsys, monkeypatch, event):
    def stored(record):
        return (broken if runlog._KINDS[type(record)] == event else records.stored)(record)

    monkeypatch.setattr(runlog, "stored", stored)
    model = Toy(spike=lambda batch: ("middle", 2**23) if "9" in batch["ids"] else None)
    fit(tmp_path, model, steered(), "8MiB", {"memory_fraction": 0.001 if event == "notice" else 0.85})
    assert times_trained(model) == {1}
    assert times_said(capsys, "no-such-field") == 1


def test_numpy_numbers_as_options_are_logged_as_numbers(tmp_path):
    model, data = Toy(), steered(max_frames=np.int64(600), max_batch_size=np.int64(8), num_buckets=np.int64(2))
    fit(tmp_path, model, data, guard={"memory_fraction": np.float32(0.5)})
    assert times_trained(model) == {1}
    assert events(tmp_path, "start")[0]["memory_fraction"] == 0.5
    assert events(tmp_path, "sampler")


@pytest.mark.parametrize("on_oom", ["auto", "raise"])
def test_only_a_run_that_goes_on_is_told_that_its_sampler_adapts(tmp_path, capsys, on_oom):
    with suppress(torch.OutOfMemoryError):
        fit(tmp_path, Toy(), steered([(100, 20)] * 32, max_frames=3200), "4MiB", {"on_oom": on_oom})
    remedy = load_dump(dumps(tmp_path)[0]).diagnosis.remedy
    assert ("Nothing needs changing" if on_oom == "auto" else "lower ceiling") in remedy
    assert times_said(capsys, remedy)


@pytest.mark.parametrize("ending", ["healthy", "rescued", "error", "idle error", "validate"])
def test_a_guard_keeps_neither_the_model_nor_the_trainer_alive(tmp_path, ending):
    guard = MemGuard(memory_limit=None if ending == "idle error" else ROOMY)
    model = Validating()
    model.spike = {"rescued": too_many(4, "middle"), "error": broken, "idle error": broken}.get(ending)
    fitter = trainer(tmp_path, guard)
    with suppress(KeyError):
        (fitter.validate if ending == "validate" else fitter.fit)(model, steered(max_frames=900))
    references = weakref.ref(model), weakref.ref(fitter)
    del model, fitter
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_the_error_with_which_the_guard_stops_a_run_is_the_one_raised(tmp_path):
    """The samplers have no sizes of their own. The guard either steers them, or says what they need."""
    model, parts = Toy(), [MemoryBucketingSampler(make_cuts(SIZES)) for _ in range(2)]
    data = DataLoader(FromCuts(SIZES), sampler=RoundRobinSampler(*parts), batch_size=None)
    try:
        fit(tmp_path, model, data)
    except MemGuardError as error:
        message = str(error)
    else:
        message = None
    assert times_trained(model) == {2} if message is None else "max_duration" in message


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_a_few_outliers_in_a_long_evaluation_are_run_whole(tmp_path, stage):
    class Evaluating(pl.LightningModule):
        def test_step(self, batch, batch_idx):
            torch.ones(*batch["inputs"].shape[:2], 250)

        validation_step = test_step

    def pad(rows):
        return {"inputs": pad_sequence([torch.ones(n, 2) for n in rows], True), "input_lens": torch.tensor(rows)}

    data = DataLoader([1200 if row % 300 == 299 else 10 for row in range(2000)], batch_size=50, collate_fn=pad)
    guard = MemGuard(memory_limit="1MiB")
    getattr(trainer(tmp_path, guard), stage)(Evaluating(), data)
    assert (guard.stats.offloads, guard.stats.skipped_examples) == (6, 0)


@pytest.mark.parametrize("container", [list, dict])
@pytest.mark.parametrize("stage", ["test", "fit"])
def test_a_steps_work_does_not_grow_with_the_results_that_a_module_keeps(tmp_path, stage, container):
    class Collecting(OneWeight):
        def test_step(self, batch, batch_idx):
            pass

    class CountingCalls(pl.Callback):
        """It leaves out the first steps, in which the guard may look at everything once."""

        calls = 0

        def count(self, *_):
            self.calls += 1

        def on_test_batch_end(self, trainer, model, outputs, batch, batch_idx):
            sys.setprofile(self.count if 2 <= batch_idx < 7 else None)

        on_train_batch_end = on_test_batch_end

    def calls(held):
        model, counter = Collecting(), CountingCalls()
        results = [{"hypothesis": "a", "reference": "b"} for _ in range(held)]
        model.results = results if container is list else dict(enumerate(results))
        try:
            getattr(trainer(tmp_path, MemGuard(memory_limit=ROOMY), counter), stage)(model, loader(SIZES, 4))
        finally:
            sys.setprofile(None)
        return counter.calls

    few, many = calls(2000), calls(20_000)
    assert 0 < many < few + 5000


class Reloading(Toy):
    def __init__(self):
        super().__init__()
        self.datasets, self.counts = weakref.WeakSet(), []

    def train_dataloader(self):
        data = steered(max_frames=900)
        self.datasets.add(data.dataset)
        return data

    def on_train_epoch_end(self):
        if dist.is_initialized():
            self.counts.append(len(dist.distributed_c10d._world.pg_map))
        elif self.current_epoch == 3:
            gc.collect()
            self.counts.append(len(self.datasets))


def test_loaders_that_were_replaced_are_freed(tmp_path):
    model = Reloading()
    fit(tmp_path, model, None, max_epochs=4, reload_dataloaders_every_n_epochs=1)
    assert times_trained(model) == {4}
    assert model.counts in ([1], [2])


def reloads(rank, folder):
    mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl").start()  # So that a gloo group is needed.
    model, options = Reloading(), ddp(process_group_backend="cpu:gloo") | {"use_distributed_sampler": False}
    fit(folder, model, None, max_epochs=4, reload_dataloaders_every_n_epochs=1, **options)
    return model.counts, len(dist.distributed_c10d._world.pg_map)


def test_a_run_makes_one_process_group_and_destroys_it(tmp_path):
    assert [outcome.value for outcome in run_ranks(reloads, tmp_path)] == [([2] * 4, 1)] * 2


def test_batches_fit_again_soon_after_an_early_oom(tmp_path):
    class Frames(torch.utils.data.Dataset):
        def __getitem__(self, cuts):
            frames = [round(100 * cut.duration) for cut in cuts]
            return {"inputs": torch.ones(len(frames), max(frames), 80), "input_lens": torch.tensor(frames)}

    class Framewise(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(
                nn.Linear(80, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 8)
            )

        def training_step(self, batch, batch_idx):
            is_real = torch.arange(batch["inputs"].shape[1]) < batch["input_lens"][:, None]
            return (self.layers(batch["inputs"]).square().mean(-1) * is_real).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=1e-3)

    rng = random.Random(0)
    cuts = make_cuts([(round(100 * rng.uniform(1, 6)), 0) for _ in range(200)])
    sampler = MemoryBucketingSampler(cuts, max_duration=60, shuffle=True, num_buckets=5)
    data = DataLoader(Frames(), sampler=sampler, batch_size=None)
    stats = fit(tmp_path, Framewise(), data, "8MiB", max_steps=120).stats
    assert stats.ooms > 0
    assert 0 < stats.offloads <= 16


def test_a_shape_that_has_overflowed_is_foreseen(tmp_path):
    """Every sixth batch has many short examples. Each has a fixed cost, which the other batches hardly show."""
    rng, sizes, batches = random.Random(0), [], []
    for index in range(48):
        frames = 11 if index % 6 == 5 else rng.randint(60, 150)
        batches.append(list(range(len(sizes), len(sizes) + 1000 // frames)))
        sizes += [(frames, frames // 10)] * len(batches[-1])
    model = Toy(spike=lambda batch: ("forward", 110_000 * len(batch["ids"])))
    stats = fit(tmp_path, model, loader(sizes, batch_sampler=batches), "9MiB").stats
    assert times_trained(model, sizes) == {1}
    assert stats.offloads == 8
    assert 1 <= stats.ooms <= 2


LIBRARY_FAILURES = {
    "forward": "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "backward": "cuFFT error: CUFFT_ALLOC_FAILED",
}


@torch.library.custom_op("memguard_tests::library_kernel", mutates_args=())
def library_kernel(tensor: torch.Tensor) -> torch.Tensor:
    Failing.fail()
    return tensor.clone()


library_kernel.register_autograd(lambda _, gradient: gradient)


class Failing(Toy):
    """A library's kernel fails some number of times in its third batch, with next to nothing on the device."""

    def __init__(self, place, times):
        super().__init__()
        self.place = place
        Failing.fail = mock.Mock(side_effect=[RuntimeError(LIBRARY_FAILURES[place])] * times + [None])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if batch_idx == 2 and self.place == "backward":
            loss.register_hook(library_kernel)
        return library_kernel(loss) if batch_idx == 2 and self.place == "forward" else loss


@pytest.mark.parametrize(("place", "accumulate"), [("forward", 1), ("backward", 4)])
def test_a_librarys_allocation_failure_in_a_watched_step_is_tried_again(tmp_path, place, accumulate):
    model = Failing(place, 1)
    fit(tmp_path, model, loader(SIZES), accumulate_grad_batches=accumulate)
    assert model.fail.call_count == 2
    assert gradient_error(model, unguarded(tmp_path, Toy(), loader(SIZES), accumulate_grad_batches=accumulate)) == 0


def test_a_librarys_allocation_failure_is_raised_if_it_keeps_coming(tmp_path):
    model = Failing("forward", 100)
    with pytest.raises(RuntimeError, match="CUBLAS_STATUS_ALLOC_FAILED"):
        fit(tmp_path, model, loader(SIZES))
    assert (model.fail.call_count, len(dumps(tmp_path))) == (3, 1)


class Indexed(Toy):
    """It stands for a kernel with 32-bit indices, which ends at 2**31 elements whatever memory is free."""

    MOST_ELEMENTS = 300_000

    def __init__(self):
        super().__init__()
        self.elements = []
        self.join.register_forward_pre_hook(lambda _, inputs: self.run_kernel(*inputs))

    def run_kernel(self, joint):
        self.elements.append(joint.numel())
        if joint.numel() > self.MOST_ELEMENTS:
            raise RuntimeError(
                "Expected canUse32BitIndexMath(input) && canUse32BitIndexMath(output) to be true, but got false."
            )


def test_a_batch_past_the_32_bit_index_limit_stops_with_its_dump_and_remedy(tmp_path, capsys):
    with pytest.raises(RuntimeError, match="canUse32BitIndexMath"):
        fit(tmp_path, Indexed(), loader(SIZES))
    assert [load_dump(path).batch["ids"][0] for path in dumps(tmp_path)] == ["0"]
    assert times_said(capsys, "Limit the size of a batch") == 1


def test_a_growing_sampler_stays_under_the_32_bit_index_limit_by_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(IndexLimit, "most_elements", IndexLimit.most_elements / 2**31 * Indexed.MOST_ELEMENTS)
    sizes, model = lengths(400), Indexed()
    fit(tmp_path, model, steered(sizes, shuffle=True, num_buckets=3), "64MiB")
    assert times_trained(model, sizes) == {1}
    assert max(model.elements) > Indexed.MOST_ELEMENTS / 2
