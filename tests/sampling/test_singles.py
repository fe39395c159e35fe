"""Runs in which one example fills over half of the budget."""

import statistics

import pytest
import torch

from memguard import MemoryBatchSampler
from tests.ranks import ddp, run_ranks
from tests.toy import Toy, events, fit, lengths, loader

MIB = 2**20
LIMIT = "32MiB"
VARIED, ALIKE = lengths(4000, frames=(100, 120)), [(100, 10)] * 4000


class Burdened(Toy):
    """Holds ``step_mib`` through forward whatever the batch, and ``example_mib`` more for each example."""

    def __init__(self, step_mib=0, example_mib=0):
        super().__init__()
        self.step_mib, self.example_mib = step_mib, example_mib

    def loss(self, batch):
        burden = torch.empty((self.step_mib + self.example_mib * len(batch["ids"])) * MIB, dtype=torch.uint8)
        loss = super().loss(batch)
        del burden
        return loss


def run(folder, model, sizes=VARIED, workers=0, steps=100, **options):
    sampler = MemoryBatchSampler(*zip(*sizes, strict=True), shuffle=True, num_buckets=4)
    data = loader(sizes, batch_sampler=sampler, num_workers=workers)
    guard = fit(folder, model, data, limit=LIMIT, max_steps=steps, guard=options)
    return guard.stats, events(folder, "step")


@pytest.mark.parametrize(
    ("step_mib", "sizes", "workers"),
    [
        pytest.param(14, ALIKE, 0, id="half the GPU", marks=pytest.mark.slow),
        pytest.param(22, ALIKE, 0, id="one length", marks=pytest.mark.slow),
        pytest.param(22, VARIED, 0, id="varied", marks=pytest.mark.slow),
        pytest.param(22, VARIED, 2, id="workers"),
    ],
)
def test_memory_that_any_batch_needs_does_not_hold_batches_at_one(tmp_path, step_mib, sizes, workers):
    stats, steps = run(tmp_path, Burdened(step_mib), sizes, workers, steps=140 if workers else 100)
    assert (stats.ooms, stats.offloads) == (0, 0)
    assert steps[0]["shape"]["batch_size"] == 1
    used = [step["batch_peak_bytes"] / step["capacity_bytes"] for step in steps]
    assert 0.8 < statistics.median(used[-20:]) <= max(used) <= 0.87
    assert statistics.median(step["shape"]["batch_size"] for step in steps[-20:]) > 5


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("example_mib", [pytest.param(14, marks=pytest.mark.slow), 22])
def test_a_pair_that_is_too_large_is_given_up_for_good(tmp_path, example_mib, workers):
    model = Burdened(example_mib=example_mib)
    stats, steps = run(tmp_path, model, workers=workers, steps=150)
    assert stats.offloads == sum(len(batch) == 2 for batch in model.batches) * (example_mib == 22)
    assert max(step["shape"]["batch_size"] for step in steps[:40]) == 2
    assert {step["shape"]["batch_size"] for step in steps[40:]} == {1}
    assert model.times_trained.sum() == sum(map(len, model.batches))


def test_without_recovery_a_pair_is_tried_if_it_cannot_fail(tmp_path):
    _, steps = run(tmp_path, Burdened(14), ALIKE, on_oom="raise")
    assert statistics.median(step["shape"]["batch_size"] for step in steps[80:]) > 5


def test_without_recovery_a_ceiling_gives_the_batches_that_are_known_to_fit(tmp_path):
    data = loader(ALIKE, batch_sampler=MemoryBatchSampler(*zip(*ALIKE, strict=True), max_frames=600))
    fit(tmp_path, Burdened(22), data, limit=LIMIT, max_steps=60, guard={"on_oom": "raise"})
    assert [step["shape"]["batch_size"] for step in events(tmp_path, "step")] == [6] * 60


def test_without_recovery_a_pair_that_could_fail_is_not_tried(tmp_path):
    _, steps = run(tmp_path, Burdened(example_mib=22), steps=60, on_oom="raise")
    assert [step["shape"]["batch_size"] for step in steps] == [1] * 60


def train_on_a_rank(rank, folder, burden):
    model = Burdened(**burden)
    data = loader(VARIED, batch_sampler=MemoryBatchSampler(*zip(*VARIED, strict=True), shuffle=True, num_buckets=4))
    guard = fit(folder, model, data, limit=LIMIT, max_steps=100, use_distributed_sampler=False, **ddp())
    return [len(batch) for batch in model.batches], guard.stats


@pytest.mark.slow
@pytest.mark.parametrize("grows", [True, False])
def test_ranks_try_a_pair_together(tmp_path, grows):
    for outcome in run_ranks(train_on_a_rank, tmp_path, {"step_mib" if grows else "example_mib": 22}):
        sizes, stats = outcome.value
        assert (stats.offloads == 0, stats.skipped_examples) == (grows, 0)
        assert statistics.median(sizes[80:]) > 5 if grows else set(sizes[40:]) == {1}
