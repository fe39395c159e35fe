import gc
from contextlib import closing, contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from memguard.memory.cpu import CpuMeter
from memguard.memory.cuda import CudaMeter
from memguard.memory.offload import Offloader
from memguard.units import GIB, KIB, MIB

NO_LIMIT = 2**50


class Rig:
    """A meter, an offloader, and sizes for the device: an activation is one ``unit``, and 24 of them fit."""

    def __init__(self, device):
        self.device = torch.device(device)
        self.unit = 32 * MIB if device == "cuda" else 32 * KIB
        self.notices = []

    @contextmanager
    def metered(self, units=24, max_host_bytes=4 * GIB):
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
            cap_bytes = torch.cuda.memory_reserved() + units * self.unit
            torch.cuda.set_per_process_memory_fraction(cap_bytes / torch.cuda.mem_get_info()[1])
        self.meter = CudaMeter(self.device) if self.device.type == "cuda" else CpuMeter(units * self.unit)
        self.offloader = Offloader(self.meter, self.device, max_host_bytes, lambda kind, _: self.notices.append(kind))
        try:
            with closing(self.meter), self.meter.watching(()):
                self.start_bytes = self.meter.read().allocated_bytes
                yield self.offloader
        finally:
            self.offloader.release()
            if self.device.type == "cuda":
                torch.cuda.set_per_process_memory_fraction(1.0)

    def armed(self, module=None, units=None, retry=False):
        keep_under_bytes = NO_LIMIT if units is None else self.start_bytes + units * self.unit
        return self.offloader.armed(module or nn.Module(), keep_under_bytes=keep_under_bytes, retry_operators=retry)

    def units(self):
        return (self.meter.read().allocated_bytes - self.start_bytes) / self.unit

    def input(self):
        torch.manual_seed(1)
        return torch.randn(self.unit // 64, 16, device=self.device, requires_grad=True)

    def model(self, layers=12):
        torch.manual_seed(0)
        blocks = [
            nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.1)) for _ in range(layers)
        ]
        return nn.Sequential(*blocks).to(self.device)

    def train(self, model, forward=None, context=None):
        """Everything that a step leaves behind."""
        x = self.input()
        with context or nullcontext():
            loss = (forward or call)(model, x).float().square().mean()
            loss.backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        return [loss.detach(), *gradients, *model.buffers(), torch.rand(3, device=self.device), torch.rand(3)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def rig(request):
    return Rig(request.param)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def call(model, x):
    return model(x)


def mixed_precision(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return model(x) + model(x)


def checkpointed(reentrant):
    def forward(model, x):
        for block in [*model] * 3:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    return forward


FORWARDS = {"plain": call, "bf16": mixed_precision, "reentrant": checkpointed(True), "checkpoint": checkpointed(False)}


@pytest.mark.parametrize("how", [{"units": 8}, {"retry": True}], ids=["limit", "retry"])
@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_a_step_that_does_not_fit_gives_the_same_bits(rig, forward, how):
    expected = rig.train(rig.model(), forward)
    with rig.metered(), pytest.raises(torch.OutOfMemoryError):
        rig.train(rig.model(), forward)
    model = rig.model()
    with rig.metered() as offloader:
        assert_identical(rig.train(model, forward, rig.armed(model, **how)), expected)
    assert offloader.moved_bytes >= offloader.peak_moved_bytes > 8 * rig.unit
    assert (offloader.ooms > 0, offloader.is_host_full, rig.notices) == ("retry" in how, False, [])
