"""Prefetching is held while batches grow, on torch's own iterator over workers."""

import gc

import pytest
from lhotse.dataset import IterableDatasetWrapper
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from memguard import Guard, MemGuard, MemoryBatchSampler, MemoryBucketingSampler, protect
from memguard.patches import Patches
from memguard.private.torch import hold_prefetching
from tests.sampling.data import FromCuts, make_cuts
from tests.toy import Toy, events, lengths, loader, trainer

WORKERS = {"num_workers": 2, "prefetch_factor": 8, "multiprocessing_context": "fork"}


class Counted:
    """A sampler that counts what the DataLoader has drawn."""

    drawn = 0

    def __iter__(self):
        for self.drawn in range(1, 41):
            yield self.drawn - 1


class Uneven(IterableDataset):
    def __init__(self, counts):
        self.counts = counts

    def __iter__(self):
        worker = get_worker_info().id
        return ((worker, index) for index in range(self.counts[worker]))


@pytest.mark.parametrize("is_persistent", [False, True])
def test_requests_are_made_later_and_in_the_same_order(is_persistent):
    sampler, ahead = Counted(), []
    data = DataLoader(range(40), None, sampler=sampler, persistent_workers=is_persistent, **WORKERS)
    with Patches() as patches:
        hold_prefetching(data, 1, lambda: len(ahead) < 3, patches.wrap)
        for _ in range(2):
            for count, index in enumerate(data, 1):
                assert index == count - 1
                ahead.append(sampler.drawn - count)
    assert (len(ahead), ahead[:5], ahead[40:42]) == (80, [1, 1, 1, 16, 16], [16, 16])
    assert "_get_iterator" not in vars(data)


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize("counts", [(0, 0, 7), (9, 1, 4)])
def test_workers_that_end_early_do_not_end_a_held_pass(batches, counts):
    data = DataLoader(Uneven(counts), None, **WORKERS | {"num_workers": 3})
    expected = list(data)
    with Patches() as patches:
        hold_prefetching(data, batches, lambda: True, patches.wrap)
        assert list(data) == expected
    assert len(expected) == sum(counts)


def in_lightning(model, data, folder):
    trainer(folder, MemGuard(memory_limit="8MiB", dump_dir=folder / "memguard"), max_steps=24).fit(model, data)


def in_a_plain_loop(model, data, folder):
    optimizer = model.configure_optimizers()
    with Guard(model, optimizer, memory_limit="8MiB", dump_dir=folder / "memguard") as guard:
        for _, batch in zip(range(24), guard.batches(data), strict=False):
            guard.backward(batch, model.loss)
            optimizer.step()
            optimizer.zero_grad()


def under_protect(model, data, folder):
    gc.collect()  # It would find the models that earlier tests have left in cycles.
    with protect(memory_limit="8MiB", dump_dir=folder / "memguard"):
        optimizer, model.forward = model.configure_optimizers(), model.loss
        for _, batch in zip(range(24), data, strict=False):
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("train", [in_lightning, in_a_plain_loop, under_protect])
def test_batches_reach_the_budget_before_a_full_queue_would_have_drained(tmp_path, train):
    sizes = lengths(3000)
    sampler = MemoryBatchSampler(*zip(*sizes, strict=True), num_buckets=3, shuffle=True)
    ahead = []
    model = Toy(spike=lambda _: ahead.append(len(sampler.core.draws)))
    train(model, loader(sizes, batch_sampler=sampler, **WORKERS), tmp_path)
    shares = [step["batch_peak_bytes"] / step["target_bytes"] for step in events(tmp_path, "step")]
    assert shares[0] < 0.2 < 0.9 < max(shares[:12]) < 1.1
    assert 0.9 < max(shares[12:]) <= 1
    assert ahead[0] <= 2 < 16 <= ahead[-1]


def test_so_they_do_with_a_sampler_in_each_worker(tmp_path):
    sizes = lengths(3000)
    sampler = MemoryBucketingSampler(make_cuts(sizes), num_buckets=3, shuffle=True, seed="trng")
    in_lightning(Toy(), DataLoader(IterableDatasetWrapper(FromCuts(sizes), sampler), None, **WORKERS), tmp_path)
    shares = [step["batch_peak_bytes"] / step["target_bytes"] for step in events(tmp_path, "step")]
    assert shares[0] < 0.2 < 0.9 < max(shares[:16]) <= max(shares) <= 1
