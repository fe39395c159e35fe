import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from memguard import is_oom
from memguard.memory.cpu import CpuMeter
from memguard.memory.nvidia import own_share

KIB = 1024


def floats(kib):
    return torch.zeros(kib * KIB // 4)


def test_it_counts_live_storages_and_their_peak():
    meter, outside = CpuMeter(100 * KIB), floats(64)
    with meter.watching(()):
        first, second = floats(8), floats(16)
        views = [first[:10], first.t(), second.add_(1), outside.view(-1, 2), outside.mul_(2)]
        assert meter.read().allocated_bytes == 24 * KIB
        del second, views
        first.resize_(10 * KIB // 4)
    reading = meter.read()
    assert (reading.allocated_bytes, reading.peak_allocated_bytes) == (10 * KIB, 24 * KIB)
    meter.reset_peak()
    del first
    assert (meter.read().allocated_bytes, meter.read().peak_allocated_bytes) == (0, 10 * KIB)


def test_past_its_capacity_it_raises_in_forward_and_in_backward():
    meter, weight = CpuMeter(100 * KIB), floats(40).requires_grad_()
    meter.adopt([weight])
    with meter.watching(()):
        with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 80\.00 KiB") as raised:
            weight.repeat(2)
        assert is_oom(raised.value)
        loss = weight.exp().sum()
        with pytest.raises(torch.OutOfMemoryError):
            loss.backward()
    assert meter.read().ooms == 2
    assert meter.read().peak_allocated_bytes <= 100 * KIB


def test_a_batch_counts_only_while_it_is_watched_and_the_hosts_work_not_at_all():
    meter, dataset = CpuMeter(100 * KIB), floats(1000)
    with meter.watching([dataset[: 4 * KIB]]):
        with meter.unwatched():
            copy = dataset.clone()
        assert meter.read().allocated_bytes == 16 * KIB
    assert (meter.read().allocated_bytes, copy.shape) == (0, dataset.shape)


@pytest.mark.parametrize(
    ("processes", "expected"),
    [({7: 900, 8: 650}, 900), ({1001: 5000, 1002: 650, 1003: 100}, 650), ({7: 0}, None), ({}, None)],
)
def test_finding_this_process_in_nvmls_list(processes, expected):
    assert own_share(processes, pid=7, reserved_bytes=500) == expected


def test_it_follows_a_storage_that_is_resized_as_fsdp_does():
    meter = CpuMeter(100 * KIB)
    with meter.watching(()):
        storage = floats(64).untyped_storage()
        storage.resize_(0)
        assert meter.read().allocated_bytes == 0
        with pytest.raises(torch.OutOfMemoryError):
            storage.resize_(101 * KIB)
        assert storage.nbytes() == 0
        storage.resize_(32 * KIB)
    assert meter.read().allocated_bytes == 32 * KIB


def test_it_counts_the_tensors_inside_a_subclass_such_as_dtensor():
    meter, pair = CpuMeter(100 * KIB), TwoTensor(floats(8), floats(8))
    meter.adopt([pair])
    with meter.watching(()):
        _doubled = pair * 2
    assert meter.read().allocated_bytes == 32 * KIB
