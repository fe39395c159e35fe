"""The guard's group, in real processes."""

import os
import time
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from memguard import ranks
from memguard.errors import MemGuardError
from memguard.private.torch import collective_count
from memguard.ranks import RankGroup
from tests.ranks import run_ranks

CPU = torch.device("cpu")


def groups():
    return list(dist.distributed_c10d._world.pg_map)


def start_as_if_nccl(timeout_seconds=100):
    """Without a GPU, every default group that works has a CPU backend."""
    dist.init_process_group("gloo", timeout=timedelta(seconds=timeout_seconds))
    mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl").start()


def check_minimum(group, rank):
    values = np.array([rank, -rank, 2.0**53 - 1 - rank, np.inf])
    assert group.minimum(values).tolist() == [0, -1, 2.0**53 - 2, np.inf]
    assert values[0] == rank


def with_a_cpu_backend(rank, folder, backend):
    dist.init_process_group(backend)
    group = RankGroup(torch.device("cuda", 0))
    assert group.is_on_host
    assert len(groups()) == 1
    before = collective_count()
    assert collective_count() == before
    with torch.inference_mode():
        check_minimum(group, rank)
    assert collective_count() != before
    group.close()
    dist.barrier()


@pytest.mark.parametrize("backend", ["gloo", "GLOO", "cpu:gloo", "cuda:gloo,cpu:gloo", None])
def test_a_default_group_with_a_cpu_backend_is_used_and_counted(tmp_path, backend):
    if backend is None and torch.cuda.is_available():
        pytest.skip("torch would choose NCCL")
    run_ranks(with_a_cpu_backend, tmp_path, backend)


def beside_nccl(rank, folder, debug_level):
    dist.set_debug_level(getattr(dist.DebugLevel, debug_level))
    start_as_if_nccl(timeout_seconds=77)
    for _ in range(2):
        group = RankGroup(CPU)
        _, side = groups()
        backend = side._get_backend(CPU)
        assert getattr(backend, "wrapped_pg", backend).options._timeout == timedelta(seconds=77)
        before = collective_count()
        check_minimum(group, rank)
        assert np.subtract(collective_count(), before).tolist() == [0, 1]
        group.close()
        group.close()
        assert len(groups()) == 1
    group = RankGroup(CPU)
    dist.barrier()
    dist.destroy_process_group()
    group.close()
    assert collective_count() == []


@pytest.mark.parametrize("debug_level", ["OFF", "DETAIL"])
def test_the_side_group_has_the_users_timeout_and_is_destroyed(tmp_path, debug_level):
    run_ranks(beside_nccl, tmp_path, debug_level)


def without_gloo(rank, folder, failing_rank, fails_late):
    start_as_if_nccl()
    if rank == failing_rank:
        os.environ["GLOO_SOCKET_IFNAME"] = "no-such-nic"
    if fails_late:  # As when an address is found that other hosts cannot reach.
        mock.patch.multiple(ranks, _can_start_gloo=lambda: True, _CONNECT_TIMEOUT=timedelta(seconds=1)).start()
    dist.barrier()
    started = time.monotonic()
    group = RankGroup(CPU)
    assert time.monotonic() - started < 19, "it waited for a timeout"
    assert len(groups()) == 1
    check_minimum(group, rank)
    group.close()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.barrier(dist.new_group())


@pytest.mark.parametrize("fails_late", [False, True])
@pytest.mark.parametrize("failing_rank", [0, 1])
def test_all_ranks_use_the_default_group_if_gloo_fails_on_one(tmp_path, failing_rank, fails_late):
    run_ranks(without_gloo, tmp_path, failing_rank, fails_late)


def left_alone(rank, folder):
    start_as_if_nccl()
    group = RankGroup(CPU)
    dist.barrier()
    if rank == 0:
        with pytest.raises(MemGuardError, match="no answer from the other ranks"):
            group.minimum(np.zeros(1))
        group.close()


def test_a_rank_that_has_stopped_is_reported(tmp_path):
    run_ranks(left_alone, tmp_path)


def closing_at_once(rank, folder):
    start_as_if_nccl()
    for _ in range(100):
        group = RankGroup(CPU)
        group.minimum(np.zeros(3))
        group.close()
    dist.barrier()
    return len(groups())


def test_a_group_that_is_closed_right_after_a_message_does_not_hang(tmp_path):
    assert [outcome.value for outcome in run_ranks(closing_at_once, tmp_path)] == [1, 1]


def with_two_backends(rank, folder):
    """As in "cuda:nccl,cpu:gloo", the CPU's backend is not the group's default one. The other keeps no count."""
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    dist.init_process_group("cpu:gloo,cuda:fake")
    dist.group.WORLD._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    alone, _ = dist.new_subgroups(1, backend="gloo")
    before = collective_count()
    dist.all_reduce(torch.ones(1), group=alone)
    assert collective_count() == before
    dist.all_reduce(torch.ones(1))
    assert collective_count() != before


def test_every_backend_of_a_mixed_group_is_counted(tmp_path):
    run_ranks(with_two_backends, tmp_path)


def test_nothing_is_counted_without_a_group():
    assert collective_count() == []
