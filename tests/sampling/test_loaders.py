"""The samplers, without a guard, in the DataLoaders of torchdata, Accelerate and Fabric."""

import pickle

import pytest
import torch
from lhotse.dataset import IterableDatasetWrapper
from torch.utils.data import DataLoader

from memguard import MemGuardError, MemoryBatchSampler, MemoryBucketingSampler
from tests.ranks import run_ranks
from tests.sampling.data import WorkersShare, row_of
from tests.toy import lengths

SIZES = lengths(120)
EVERY = list(range(120))
WAYS = ["batch_sampler", "sampler", "wrapper"]
pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "error:.*cannot find its place")


class Rows:
    def __getitem__(self, cuts):
        return torch.tensor([row_of(cut) for cut in cuts if "_dup" not in cut.id])


def make(way, loader_class=DataLoader, **options):
    """The loader, and what takes its ``set_epoch``."""
    shared = {"shuffle": True, "buffer_size": 40, "num_buckets": 3}
    if way == "batch_sampler":
        sampler = MemoryBatchSampler(*zip(*SIZES, strict=True), max_frames=600, **shared)
        return loader_class(EVERY, batch_sampler=sampler, **options), sampler
    sampler = MemoryBucketingSampler(WorkersShare(SIZES), max_duration=6, **shared)
    if way == "sampler":
        return loader_class(Rows(), sampler=sampler, batch_size=None, **options), sampler
    return loader_class(dataset := IterableDatasetWrapper(Rows(), sampler), batch_size=None, **options), dataset


def rows(batches):
    return [row for batch in batches for row in batch.tolist()]


def stateful(way, workers, epoch=None, state=None):
    loader_class = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    loader, holder = make(way, loader_class, num_workers=workers)
    if state is not None:
        loader.load_state_dict(pickle.loads(pickle.dumps(state)))
    if epoch is not None:
        holder.set_epoch(epoch)
    return loader


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("way", WAYS)
def test_a_stateful_loader_resumes_again_and_again(way, workers):
    whole = list(stateful(way, workers, epoch=1))
    seen, state = [], None
    for steps in (0, 3, len(whole) - 4, 1):
        loader = stateful(way, workers, epoch=1, state=state)
        batches = iter(loader)
        seen += [next(batches) for _ in range(steps)]
        state = loader.state_dict()
    assert rows(seen) == rows(whole)
    assert sorted(rows(seen)) == EVERY
    assert list(stateful(way, workers, epoch=1, state=state)) == []


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("way", "epoch"), [("batch_sampler", None), ("batch_sampler", 1), ("sampler", None), ("sampler", 1), ("wrapper", 1)]
)
def test_a_stateful_loader_saved_after_its_loop_gives_the_next_epoch(way, epoch, workers):
    loader = stateful(way, workers)
    list(loader)
    assert rows(stateful(way, workers, epoch, loader.state_dict())) == rows(stateful(way, workers, epoch))


def _outcome(function, *args):
    try:
        return rows(function(*args))
    except Exception as error:
        return str(error)


def _prepared(loader, options):
    from accelerate import Accelerator, DataLoaderConfiguration

    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options)).prepare(loader)


OPTIONS = [
    {},
    {"even_batches": False},
    {"dispatch_batches": True},
    {"dispatch_batches": False},
    {"split_batches": True},
]


def _accelerate_rank(rank, folder):
    found = {(way, str(o)): _outcome(_prepared, make(way)[0], o) for way in WAYS for o in OPTIONS}
    return found, {way: rows(make(way)[0]) for way in WAYS}


def test_accelerate_on_two_ranks_is_refused_with_the_fix(tmp_path):
    pytest.importorskip("accelerate")
    (first, first_alone), (second, second_alone) = (outcome.value for outcome in run_ranks(_accelerate_rank, tmp_path))
    for (way, options), text in [*first.items(), *second.items()]:
        is_its_own_error = way != "batch_sampler" and "split_batches" in options  # It never looks at the sampler.
        assert ("split_batches==True" if is_its_own_error else "Leave the DataLoader out of prepare()") in text
    for way in WAYS:
        assert set(first_alone[way] + second_alone[way]) == set(EVERY)


def test_accelerate_in_one_process():
    pytest.importorskip("accelerate")
    for way in ("batch_sampler", "wrapper"):
        for options in OPTIONS[:4]:
            loader = _prepared(make(way)[0], options)
            first, second = rows(loader), rows(loader)
            assert sorted(first) == sorted(second) == EVERY
            assert first != second


def test_accelerate_is_refused_where_it_would_drop_the_sampler_or_split_its_batches():
    pytest.importorskip("accelerate")
    by_lists = DataLoader(torch.tensor(EVERY), sampler=make("batch_sampler")[1], batch_size=None)
    for loader, options in [(make("sampler")[0], {}), (by_lists, {}), (make("batch_sampler")[0], OPTIONS[-1])]:
        with pytest.raises(MemGuardError, match="Leave the DataLoader out of prepare"):
            _prepared(loader, options)


def _set_up(fabric, loader, is_distributed):
    return fabric.setup_dataloaders(loader, use_distributed_sampler=is_distributed)


def _fabric_rank(rank, folder):
    from lightning_fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    return {(way, flag): _outcome(_set_up, fabric, make(way)[0], flag) for way in WAYS for flag in (True, False)}


def test_fabric_on_two_ranks_works_or_names_the_fix(tmp_path):
    first, second = (outcome.value for outcome in run_ranks(_fabric_rank, tmp_path))
    for (way, is_distributed), found in first.items():
        if is_distributed and way != "wrapper":
            assert "use_distributed_sampler=False" in found
        else:
            assert sorted(found + second[way, is_distributed]) == EVERY


@pytest.mark.parametrize("library", ["accelerate", "lightning_fabric"])
def test_a_wrapper_that_counts_epochs_from_zero_keeps_the_loaded_position(library):
    module = pytest.importorskip(library)
    plain, sampler = make("batch_sampler")
    sampler.set_epoch(2)
    batches = iter(plain)
    next(batches)
    loader, resumed = make("batch_sampler")
    resumed.load_state_dict(sampler.state_dict())
    loader = (
        _prepared(loader, {}) if library == "accelerate" else _set_up(module.Fabric(accelerator="cpu"), loader, True)
    )
    assert rows(loader) == rows(batches)
    sampler.set_epoch(3)
    assert rows(loader) == rows(plain)
