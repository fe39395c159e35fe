"""When the spare is freed, on a GPU that is only a count of free bytes. tests/rescue/ fills a real one."""

import pytest
import torch

from memguard.memory.headroom import GpuHeadroom
from memguard.units import GIB, MIB

pytestmark = pytest.mark.skipif(torch.__version__ < "2.10", reason="The allocator cannot be frozen.")


class Gpu:
    def __init__(self, free_bytes):
        self.free_bytes, self.questions, self.is_frozen = free_bytes, 0, False

    def mem_get_info(self, index):
        self.questions += 1
        return self.free_bytes, 0

    def allocate(self, size_bytes):
        self.free_bytes -= size_bytes
        return size_bytes

    def free(self, size_bytes):
        self.free_bytes += size_bytes

    def freeze(self, is_frozen):
        self.is_frozen = is_frozen


@pytest.mark.parametrize("result_bytes", [4 * MIB, 100 * MIB, 40 * GIB])
def test_it_is_freed_before_any_operator_meets_a_full_gpu_and_the_driver_is_seldom_asked(monkeypatch, result_bytes):
    gpu = Gpu(40 * GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", gpu.mem_get_info)
    headroom = GpuHeadroom(0, gpu, gpu.freeze)
    headroom.keep(GIB)
    headroom.check(0)
    while not gpu.is_frozen:
        gpu.free_bytes -= min(result_bytes, gpu.free_bytes)
        headroom.check(result_bytes // 4)
        assert gpu.free_bytes >= 128 * MIB
    assert gpu.free_bytes >= GIB
    assert gpu.questions < 150
