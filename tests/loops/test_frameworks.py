"""Fabric and Accelerate, with their own backward."""

import os
from contextlib import contextmanager

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from lightning_fabric import Fabric

from memguard import MemGuard, MemGuardError
from tests.loops.parts import Net, Unguarded, assert_same_training, crowded, guarded, ids_of, sgd, summed, weights_of
from tests.loops.test_steering import make
from tests.ranks import run_ranks
from tests.toy import events, lengths, loader

pytestmark = pytest.mark.slow

BATCHES = list(loader(lengths(32, frames=(8, 24)), 4))


class WithFabric:
    def __init__(self, module, is_mixed, ranks):
        precision, strategy = "bf16-mixed" if is_mixed else "32-true", "ddp" if ranks > 1 else "auto"
        self.fabric = fabric = Fabric(accelerator="cpu", devices=ranks, strategy=strategy, precision=precision)
        fabric.launch()
        (self.model, self.optimizer), self.backward = fabric.setup(module, sgd(module)), fabric.backward

    def prepare(self, data):
        return self.fabric.setup_dataloaders(data, use_distributed_sampler=False)

    @contextmanager
    def accumulating(self, index):
        with self.fabric.no_backward_sync(self.model, enabled=index % 2 == 0):
            yield
        if index % 2:
            self.optimizer.step()
            self.optimizer.zero_grad()


class WithAccelerate:
    def __init__(self, module, is_mixed, ranks):
        AcceleratorState._reset_state(reset_partial_state=ranks == 1)
        GradientState._reset_state()
        precision, self.ranks = "bf16" if is_mixed else "no", ranks
        self.accelerator = Accelerator(cpu=True, mixed_precision=precision, gradient_accumulation_steps=2)
        self.model, self.optimizer = self.accelerator.prepare(module, sgd(module))
        self.backward = self.accelerator.backward

    def prepare(self, data):
        return self.accelerator.prepare(data) if self.ranks == 1 and data.batch_sampler else data

    @contextmanager
    def accumulating(self, index):
        with self.accelerator.accumulate(self.model):
            yield
            self.optimizer.step()
            self.optimizer.zero_grad()


@pytest.fixture(params=[WithFabric, WithAccelerate])
def framework(request):
    yield request.param
    AcceleratorState._reset_state(reset_partial_state=True)


def check_recovery(folder, framework, rank=0, ranks=1):
    for place, row, is_mixed in [("forward", 20, False), ("backward", 28, False), ("backward", 12, True)]:
        found = []
        for spike in (crowded(place, [row]), None):
            loop = framework(module := Net(spike), is_mixed, ranks)
            guard = Unguarded(loop.backward)
            if spike:
                guard = ours = guarded(folder, loop.model, loop.optimizer, backward=loop.backward)
            for index, batch in enumerate(BATCHES[rank::ranks]):
                with loop.accumulating(index):
                    assert guard.backward(batch, summed(loop.model)).outputs["utterances"] == 4
            found.append(weights_of(module))
        ours.close()
        assert_same_training(*found)
        assert (ours.stats.ooms > 0, ours.state_dict()["loop"]["step"]) == (rank == ranks - 1, 4 // ranks)


def check_resume(folder, framework, kind, ranks=1):
    """Returns the ids of each of three epochs."""

    def train(saved=None):
        loop = framework(Net(), False, ranks)
        data, sampler = make(kind, [(8, 1), (16, 2)] * 16)
        prepared, batches, saves = loop.prepare(data), [], []
        with guarded(folder, loop.model, loop.optimizer, backward=loop.backward) as guard:
            if saved:
                guard.load_state_dict(saved)
            for epoch in range(1 if saved else 0, 3):
                if prepared is data:
                    sampler.set_epoch(epoch)
                for index, batch in enumerate(guard.batches(prepared)):
                    with loop.accumulating(index):
                        guard.backward(batch, summed(loop.model))
                    batches.append(ids_of(batch))
                    saves.append(guard.state_dict())
        return batches, saves

    whole, saves = train()
    count = len(whole) // 3
    assert whole[:count] != whole[count : 2 * count]
    assert train(saves[count + 2])[0] == whole[count + 2 :]
    assert train(saves[2 * count - 1])[0] == whole[2 * count :]
    return [row for batch in whole for row in batch]


def test_recovery(tmp_path, framework):
    check_recovery(tmp_path, framework)


@pytest.mark.parametrize("kind", ["indices", "cuts"])
def test_a_steered_sampler_resumes_in_a_later_epoch(tmp_path, framework, kind):
    assert sorted(check_resume(tmp_path, framework, kind)) == sorted([*range(32)] * 3)
    assert events(tmp_path, "step")[-1]["bucket"] is not None


def _rank(rank, folder, framework):
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    check_recovery(folder, framework, rank, 2)
    assert torch.distributed.get_world_size() == 2
    return check_resume(folder, framework, "cuts", 2)


def test_two_ranks(tmp_path, framework):
    first, second = (outcome.value for outcome in run_ranks(_rank, tmp_path, framework))
    assert sorted(first + second) == sorted([*range(32)] * 3)


def test_the_callback_under_fabric_names_the_fix():
    model = Net()
    with pytest.raises(MemGuardError, match=r"backward=fabric\.backward"):
        Fabric(accelerator="cpu", callbacks=[MemGuard()]).setup(model, sgd(model))
