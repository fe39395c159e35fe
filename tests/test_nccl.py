"""Two real NCCL ranks on one GPU, joined by sockets. The same tests run on gloo and the CPU meter without a GPU."""

import os
from collections import Counter
from contextlib import closing
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from memguard import MemGuard, MemoryBatchSampler, load_dump
from memguard.private.torch import collective_count
from memguard.ranks import RankGroup
from tests.ranks import ddp_across_hosts, run_ranks
from tests.sampling.data import was_rescued
from tests.toy import Toy, dumps, events, lengths, loader, trainer

on_both = pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])

#: The smaller rank's memory. On a GPU it also holds the CUDA context and NCCL's buffers.
LIMIT_BYTES = {"cpu": 2**25, "cuda": 6 * 2**30}
BATCHES, SIZE = 6, 6
#: Where rank 1's batches pass its limit. Each is shorter than the last, so that nothing foretells it.
FAILURES = {1: "forward", 2: "early", 3: "middle", 5: "late"}


def train(rank, folder, accelerator, accumulate, *, is_capped):
    def spike(batch):
        place = len(batch["ids"]) > 2 and FAILURES.get(int(batch["ids"][0]) // SIZE % BATCHES)
        return (place, LIMIT_BYTES[accelerator]) if place else None

    sizes = [(100 - 15 * index - row, 12 - 2 * index + row % 2) for index in range(BATCHES) for row in range(SIZE)]
    batches = torch.arange(2 * len(sizes)).view(2, BATCHES, SIZE)[rank].tolist()
    model = Toy("token_mean", spike=spike if is_capped and rank == 1 else None)
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    guard = MemGuard(memory_limit=LIMIT_BYTES[accelerator])
    options = ddp_across_hosts(accelerator, bucket_cap_mb=0.001)
    fitter = trainer(
        folder, *[guard] * is_capped, **options, accumulate_grad_batches=accumulate, use_distributed_sampler=False
    )
    fitter.fit(model, loader(2 * sizes, batch_sampler=batches))
    update = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu() - start
    return update, guard.stats


def capped_and_not(rank, folder, accelerator):
    runs = [
        train(rank, folder / str(accumulate), accelerator, accumulate, is_capped=is_capped)
        for accumulate in (1, 2)
        for is_capped in (False, True)
    ]
    return dist.get_backend(), runs


@on_both
def test_ooms_in_forward_and_backward_on_one_rank_leave_the_weights_of_an_uncapped_run(tmp_path, accelerator):
    outcomes = run_ranks(capped_and_not, tmp_path, accelerator, as_hosts=True)
    (backend, healthy), (_, short) = (outcome.value for outcome in outcomes)
    assert backend == ("nccl" if accelerator == "cuda" else "gloo")
    for capped in (1, 3):
        (expected, _), (first, first_stats), (second, second_stats) = (
            healthy[capped - 1],
            healthy[capped],
            short[capped],
        )
        assert torch.equal(first, second)
        # A GPU's sums differ in their last bits from run to run.
        assert (first - expected).norm() <= 1e-5 * expected.norm() * (accelerator == "cuda")
        assert (first_stats.ooms, second_stats.skipped_examples) == (0, 0)
        assert (second_stats.offloads, second_stats.splits) == (len(FAILURES), 0)
    assert {load_dump(path).incident.phase for path in dumps(tmp_path / "1")} == {"forward", "backward"}


class Hungry(Toy):
    """2,000 padded frames fill the smaller rank."""

    def loss(self, batch):
        size, frames, _ = batch["features"].shape
        torch.empty(size * frames * LIMIT_BYTES[self.device.type] // 2000, dtype=torch.uint8, device=self.device)
        return super().loss(batch)

    def on_train_batch_end(self, *_):
        self.backends = [dist.get_backend(group) for group in dist.distributed_c10d._world.pg_map]


def steered(rank, folder, accelerator, sizes):
    options = ddp_across_hosts(accelerator)
    if accelerator == "cpu":  # As if the default group had no CPU backend.
        options = ddp_across_hosts(accelerator, process_group_backend="cpu:gloo")
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl").start()
    model, guard = Hungry(), MemGuard(memory_limit=(2 - rank) * LIMIT_BYTES[accelerator])
    sampler = MemoryBatchSampler(*zip(*sizes, strict=True), shuffle=True, num_buckets=2)
    trainer(folder, guard, **options, use_distributed_sampler=False).fit(model, loader(sizes, batch_sampler=sampler))
    return model.batches, model.backends, guard.stats


@on_both
def test_ranks_steer_one_sampler_over_a_gloo_group_to_fit_the_smaller(tmp_path, accelerator):
    sizes = lengths(3000, frames=(40, 80))
    first, second = (outcome.value for outcome in run_ranks(steered, tmp_path, accelerator, sizes, as_hosts=True))
    assert first[1] == second[1] == ["nccl" if accelerator == "cuda" else "cpu:gloo", "gloo"]
    assert len(first[0]) == len(second[0])
    counts = Counter(row for batch in first[0] + second[0] for row in batch)
    assert sorted(counts) == list(range(len(sizes)))
    assert counts.total() <= len(sizes) + 1  # An odd example out is repeated, so that both ranks have a last batch.
    assert first[2].skipped_examples == second[2].skipped_examples == 0
    late = [events(tmp_path, "step", rank)[-15:-1] for rank in range(2)]
    assert not any(was_rescued(step) for steps in late for step in steps)
    larger, smaller = (max(step["batch_peak_bytes"] for step in steps) / LIMIT_BYTES[accelerator] for steps in late)
    assert 0.4 < smaller < 0.86
    assert larger == pytest.approx(smaller, rel=0.2)


def under_each_backend(rank, folder, device, backends):
    def check(group):
        before = collective_count()
        assert group.minimum(np.array([rank, -rank], float)).tolist() == [0, -1]
        assert collective_count() != before
        before = collective_count()
        dist.all_reduce(torch.ones(1, device=device))
        assert collective_count() != before

    for index, backend in enumerate(backends):
        timeout, address = timedelta(seconds=61), (folder / f"store{index}").as_uri()
        dist.init_process_group(backend, address, timeout, world_size=2, rank=rank)
        needs_side_group = "cpu" not in dist.get_backend_config()
        with closing(RankGroup(device)) as group:
            assert group.is_on_host
            _, *sides = dist.distributed_c10d._world.pg_map
            timeouts = [side._get_backend(torch.device("cpu")).options._timeout for side in sides]
            assert timeouts == [timeout] * needs_side_group
            check(group)
        environment = {"GLOO_SOCKET_IFNAME": "no-such-nic"} if rank else {}
        with mock.patch.dict(os.environ, environment), closing(RankGroup(device)) as group:
            assert group.is_on_host is not needs_side_group
            check(group)
        assert len(dist.distributed_c10d._world.pg_map) == 1
        dist.all_reduce(done := torch.ones(1, device=device))
        assert done.item() == 2
        dist.destroy_process_group()


@on_both
def test_the_guards_group_under_each_spelling_of_the_backend(tmp_path, accelerator):
    backends = ["cuda:nccl", "cuda:nccl,cpu:gloo", None] if accelerator == "cuda" else ["gloo", "cpu:gloo"]
    device = torch.device("cuda", 0) if accelerator == "cuda" else torch.device("cpu")
    run_ranks(under_each_backend, tmp_path, device, backends, as_hosts=True)
