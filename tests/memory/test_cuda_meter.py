"""The CUDA meter on kinds of machine that are not at hand. ``torch.cuda`` is a stand-in that answers as they do."""

import multiprocessing
import os
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from memguard.memory import allocator, host
from memguard.memory.cuda import CudaMeter
from memguard.units import GIB

DEVICE, TOTAL_BYTES = torch.device("cuda", 0), 64 * GIB


class FakeCuda:
    def __init__(self):
        self.backend, self.fraction, self.is_integrated = "native", 1.0, 0
        self.free_bytes = TOTAL_BYTES - GIB
        self.settings, self.is_expandable = "", False
        #: What an allocation in an expandable segment raises.
        self.mapping_error, self.mappings = None, 0
        self.memory = SimpleNamespace(_snapshot=self.snapshot, _record_memory_history=self.snapshot)

    def get_device_properties(self, index):
        return SimpleNamespace(name="GPU", total_memory=TOTAL_BYTES, uuid="0", is_integrated=self.is_integrated)

    def get_allocator_backend(self):
        return self.backend

    def get_per_process_memory_fraction(self, index):
        return self.fraction

    def set_per_process_memory_fraction(self, fraction, index):
        if not (isinstance(fraction, float) and 0 <= fraction <= 1):
            raise ValueError(f"Invalid fraction value: {fraction}")
        self.fraction = fraction

    def mem_get_info(self, index):
        return self.free_bytes, TOTAL_BYTES

    def memory_stats_as_nested_dict(self, index):
        sizes = {"all": {"current": 0, "peak": 0}}
        return {"allocated_bytes": sizes, "reserved_bytes": sizes, "num_alloc_retries": 0, "num_ooms": 0}

    def memory_reserved(self, index):
        return 0

    memory_allocated = memory_reserved

    def empty_cache(self):
        pass

    def snapshot(self, *_, **__):
        if self.backend != "native":
            raise RuntimeError("not supported with backend:cudaMallocAsync")
        settings = {"PYTORCH_CUDA_ALLOC_CONF": self.settings, "expandable_segments": self.is_expandable}
        return {"allocator_settings": settings}

    def configure(self, settings):
        self.settings = settings
        if "expandable_segments" in settings:
            self.is_expandable = "expandable_segments:True" in settings

    def empty(self, *_, **__):
        self.mappings += self.is_expandable
        if self.is_expandable and self.mapping_error:
            raise self.mapping_error


@pytest.fixture
def gpu(monkeypatch):
    fake = FakeCuda()
    for name in allocator._VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch, "cuda", fake)
    monkeypatch.setattr(torch, "empty", fake.empty)
    monkeypatch.setattr(allocator, "configure_allocator", fake.configure)
    monkeypatch.setattr(allocator, "_works_on", {})
    return fake


@pytest.mark.parametrize("limit_bytes", [None, 8 * GIB])
def test_cuda_malloc_async(gpu, limit_bytes):
    gpu.backend, gpu.fraction = "cudaMallocAsync", 2**64 / TOTAL_BYTES
    with closing(CudaMeter(DEVICE, limit_bytes)) as meter:
        meter.record_history()
        assert meter.snapshot() is None
        assert not meter.has_expandable_segments
        assert meter.gpu(0).usable_bytes == (limit_bytes or TOTAL_BYTES) - GIB
        assert (gpu.fraction * TOTAL_BYTES == 7 * GIB) is bool(limit_bytes)
    assert gpu.fraction >= 1
    assert gpu.settings == ""


@pytest.mark.parametrize(
    ("is_integrated", "available_gib", "usable_gib"), [(1, 58, 58), (1, 100, 64), (1, None, 2), (0, 58, 2)]
)
def test_the_page_cache_is_free_memory_only_on_a_gpu_that_shares_the_hosts(
    gpu, tmp_path, monkeypatch, is_integrated, available_gib, usable_gib
):
    gpu.is_integrated, gpu.free_bytes = is_integrated, 2 * GIB
    monkeypatch.setattr(host, "_MEMINFO", tmp_path / "meminfo")
    if available_gib:
        host._MEMINFO.write_text(f"MemFree:   {2 * 2**20} kB\nMemAvailable:   {available_gib * 2**20} kB\n")
    with closing(CudaMeter(DEVICE)) as meter:
        assert meter.gpu(0).usable_bytes == usable_gib * GIB


@pytest.mark.parametrize(
    ("error", "tries"),
    [(None, 1), (RuntimeError("CUDA driver error: unknown error"), 1), (torch.OutOfMemoryError("out of memory"), 2)],
)
def test_expandable_segments_are_tried_once_and_kept_only_if_they_work(gpu, error, tries):
    gpu.mapping_error = error
    for _ in range(2):
        with closing(CudaMeter(DEVICE)) as meter:
            assert meter.has_expandable_segments is gpu.is_expandable is (error is None)
        assert (gpu.is_expandable, gpu.settings) == (False, "")
    assert gpu.mappings == tries


@pytest.mark.parametrize("is_on", [True, False])
@pytest.mark.parametrize("tune_allocator", [True, False])
def test_the_users_own_setting_is_reported_and_left(gpu, is_on, tune_allocator):
    gpu.configure(f"expandable_segments:{is_on}")
    with closing(CudaMeter(DEVICE, tune_allocator=tune_allocator)) as meter:
        assert meter.has_expandable_segments is is_on
    assert gpu.is_expandable is is_on


@pytest.mark.parametrize(
    ("method", "is_rank", "obstacle", "is_expandable"),
    [
        ("spawn", False, None, True),
        ("spawn", False, "yama", False),
        ("spawn", False, "seccomp", False),
        ("spawn", False, "old kernel", False),
        ("spawn", True, "yama", True),
        ("fork", False, "yama", True),
        (None, False, "yama", True),
    ],
)
def test_segments_stay_fixed_where_a_spawned_process_could_not_receive_a_tensor(
    gpu, tmp_path, monkeypatch, method, is_rank, obstacle, is_expandable
):
    def pidfd_open(pid):
        if obstacle == "old kernel":
            raise OSError("Function not implemented")
        return os.open(tmp_path, os.O_RDONLY)

    libc = SimpleNamespace(syscall=lambda number, process, fd, flags: -1 if obstacle == "seccomp" else os.dup(fd))
    monkeypatch.setattr(allocator, "ctypes", mock.Mock(CDLL=lambda name: libc))
    monkeypatch.setattr(os, "pidfd_open", pidfd_open, raising=False)
    monkeypatch.setattr(allocator, "_PTRACE_SCOPE", tmp_path / "scope")
    allocator._PTRACE_SCOPE.write_text("1\n" if obstacle == "yama" else "0\n")
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: method)
    monkeypatch.setattr(multiprocessing, "parent_process", lambda: object() if is_rank else None)
    with closing(CudaMeter(DEVICE)) as meter:
        assert meter.has_expandable_segments is is_expandable
