"""A model whose weights and gradients fit, and whose optimizer's state does not, through each adapter."""

import copy
import gc
import re
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from memguard import Guard, MemGuard, MemoryBatchSampler, guard_trainer, protect
from memguard.units import MIB, parse_bytes
from tests.toy import FEATURES, Utterances, collate, dumps, events, lengths, loader, pl, trainer

#: The weights take 2 MiB, and with gradients and state 8.
LIMIT, WEIGHT_BYTES = 7 * MIB, 2 * MIB
SIZES = [(30, 2)] * 64


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.front = nn.Linear(FEATURES, 128)
        self.layers = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(32)))

    def forward(self, features, **_):
        return {"loss": (self.layers(hidden := self.front(features)) + hidden).square().mean()}


def in_a_plain_loop(folder, model, optimizer, data, options):
    with Guard(model, optimizer, **options) as guard:
        for index, batch in enumerate(guard.batches(data)):
            guard.backward(batch, lambda batch: model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            if index == 2:
                guard.evaluate(batch, lambda batch: model(**batch))
    return guard


def in_a_script(folder, model, optimizer, data, options, state=None):
    gc.collect()
    with protect(**options) if options else nullcontext() as guard:
        if state:
            optimizer.load_state_dict(state)
        for batch in data:
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
    return guard


def in_lightning(folder, model, optimizer, data, options):
    class Module(pl.LightningModule):
        def training_step(self, batch, batch_idx):
            return self.model(**batch)

        def validation_step(self, batch, batch_idx):
            self.model(**batch)

        def configure_optimizers(self):
            return optimizer

    module, guard = Module(), MemGuard(**options)
    module.model = model
    trainer(folder, guard, val_check_interval=3).fit(module, data, loader(SIZES[:2], 2))
    return guard


def in_transformers(folder, model, optimizer, data, options):
    transformers = pytest.importorskip("transformers")
    arguments = {"num_train_epochs": 1, "max_grad_norm": 0, "save_strategy": "no", "remove_unused_columns": False}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **arguments)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    fitter = transformers.Trainer(model, arguments, collate, Utterances(SIZES), optimizers=(optimizer, schedule))
    fitter.get_train_dataloader = lambda: data
    guard = guard_trainer(fitter, **options)
    fitter.train()
    return guard


def train(folder, loop, data, is_guarded=True, kind="fused", **more):
    model, options = Wide(), {"memory_limit": LIMIT, "dump_dir": folder / "memguard"}
    optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
    return model, optimizer, loop(folder, model, optimizer, data, options if is_guarded else {}, **more)


def resident_bytes(folder):
    """By the one notice, which is all that the user is told."""
    (notice,) = events(folder, "notice")
    assert re.search(r"the update now takes \S+ s of a step's \S+ s. Sharding the model over 2 GPUs", notice["text"])
    return parse_bytes(re.search(r"so (.*) of the optimizer's state stays on the host", notice["text"])[1])


@pytest.mark.parametrize("kind", ["foreach", "fused"])
@pytest.mark.parametrize("loop", [in_a_plain_loop, in_a_script, in_lightning, in_transformers])
def test_it_trains_to_the_same_weights_with_little_on_the_host(tmp_path, loop, kind):
    data = loader(SIZES[:16], 2)
    expected = train(tmp_path, in_a_script, data, False, kind)[0].state_dict()
    model, _, guard = train(tmp_path, loop, data, True, kind)

    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert (guard.stats.ooms, guard.stats.recomputes, guard.stats.offloads, dumps(tmp_path)) == (0, 0, 1, [])
    batch_bytes, scratch_bytes = 33 * 2 * 30 * 128 * 4, WEIGHT_BYTES * (kind == "foreach")
    least_bytes = 4 * WEIGHT_BYTES + max(batch_bytes, scratch_bytes) - LIMIT
    assert least_bytes <= resident_bytes(tmp_path) <= least_bytes + LIMIT / 6


def test_a_run_resumes_from_state_that_does_not_fit(tmp_path):
    data = loader(SIZES[:8], 2)
    state = train(tmp_path, in_a_script, data, False)[1].state_dict()
    expected = train(tmp_path, in_a_script, data, False, state=copy.deepcopy(state))[0].state_dict()
    model, _, guard = train(tmp_path, in_a_script, data, state=state)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert (guard.stats.ooms, dumps(tmp_path)) == (0, [])
    assert resident_bytes(tmp_path) > MIB


@pytest.mark.parametrize("loop", [in_a_plain_loop, in_a_script, in_lightning])
def test_a_sampler_is_left_room_and_does_not_shrink(tmp_path, loop):
    sizes = lengths(240, frames=(8, 10))
    data = loader(sizes, batch_sampler=MemoryBatchSampler([frames for frames, _ in sizes], num_buckets=1))
    _, _, guard = train(tmp_path, loop, data)
    assert (guard.stats.examples, guard.stats.ooms, guard.stats.offloads) == (240, 0, 1)
    assert guard.stats.steps < 240 / 3
    assert resident_bytes(tmp_path) < 2 * WEIGHT_BYTES
