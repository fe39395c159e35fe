"""Whatever overflows in a Trainer's run, each step is called once, and the result is that of an endless GPU."""

import functools
import random

import numpy as np
import pytest
import torch
from torch import nn

from memguard import MemGuard, load_dump
from tests.deep import BATCH_SIZE, LONG_AT, Deep, sizes_with_a_long_batch
from tests.toy import (
    ROOMY,
    SPIKE_BYTES,
    Toy,
    Utterances,
    allocate,
    collate,
    dumps,
    loader,
    pl,
    seed_generators,
    trainer,
    what_training_left,
)

#: The usual batches of ``sizes_with_a_long_batch`` fit it, and the long one needs nearly twice as much.
LIMIT = "2MiB"
BATCHES = list(loader(sizes_with_a_long_batch(), BATCH_SIZE))
SHORT = loader([(20, 2)] * 16, 2)
PAST_THE_RESERVE = 2**31


class Recorded(pl.Callback):
    def __init__(self):
        self.logged = []

    def on_train_batch_end(self, trainer, *_):
        self.logged.append({name: value.item() for name, value in trainer.callback_metrics.items()})


def compare(folder, make_model, data, limit, validation=None, make_options=dict):
    """Train without a guard and with one, and assert that nothing differs. Returns the guard's stats and the model."""
    results, guard = [], MemGuard(memory_limit=limit)
    for guards in ([], [guard]):
        model, recorded = make_model(), Recorded()
        seed_generators()
        trainer(folder, *guards, recorded, **make_options()).fit(model, data, validation)
        results.append((what_training_left(model), recorded.logged, model.calls))
    assert results[1] == results[0]
    assert (guard.stats.splits, guard.stats.skipped_examples) == (0, 0)
    return guard.stats, model


class Noisy(Deep):
    """It has dropout and BatchNorm, draws from each generator, and logs."""

    def __init__(self):
        super().__init__("ctc_and_attention", layers=6, dropout=0.1, batch_norm=True)
        self.calls = 0

    def loss(self, batch):
        self.calls += 1
        loss = self.network(batch) * (1 + random.random()) * (1 + np.random.rand())
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=BATCH_SIZE)
        return loss

    def training_step(self, batch, batch_idx):
        return self.loss(batch)


class Manual(Noisy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Fetching(Noisy):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class SecondOrder(Noisy):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.01, max_iter=2, max_eval=3)


class OwnBackward(pl.strategies.SingleDeviceStrategy):
    """As DeepSpeed's has."""

    def backward(self, *args, **kwargs):
        return super().backward(*args, **kwargs)


LOOPS = {
    "automatic": (Noisy, dict),
    "accumulating and clipping": (Noisy, lambda: {"accumulate_grad_batches": 4, "gradient_clip_val": 0.1}),
    "bf16": (Noisy, lambda: {"precision": "bf16-mixed"}),
    "manual": (Manual, dict),
    "dataloader_iter": (Fetching, dict),
    "LBFGS": (SecondOrder, dict),
    "a strategy's own backward": (Noisy, lambda: {"strategy": OwnBackward()}),
}


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
@pytest.mark.parametrize(("loop", "at"), [*((loop, LONG_AT) for loop in LOOPS), ("automatic", 0), ("manual", 0)])
def test_a_batch_that_is_too_long(tmp_path, loop, at):
    make_model, make_options = LOOPS[loop]
    batches, limit = BATCHES[LONG_AT - at :], {"bf16": "1.25MiB", "LBFGS": "3MiB"}.get(loop, LIMIT)
    data = torch.utils.data.DataLoader(batches, batch_size=None)
    stats, model = compare(tmp_path, make_model, data, limit, make_options=make_options)
    assert model.calls == len(batches) * (2 if loop == "LBFGS" else 1)
    assert stats.recomputes > 0
    (dump,) = map(load_dump, dumps(tmp_path))
    assert (dump.incident.batch_idx, dump.batch["ids"]) == (at, BATCHES[LONG_AT]["ids"])


class Closed:
    """A batch of which nothing can be seen."""

    __slots__ = ("open",)

    def __init__(self, batch):
        self.open = lambda: batch


UNKNOWN_LAYOUTS = {
    "tensors without a batch axis": (
        lambda batch: ([(name, value.flatten(), value.shape) for name, value in batch.items() if name != "ids"], 1),
        lambda batch: {name: values.view(tuple(shape)) for name, values, shape in batch[0]},
    ),
    "no tensors": (Closed, lambda batch: batch.open()),
}


@pytest.mark.parametrize("layout", UNKNOWN_LAYOUTS)
def test_a_layout_that_is_not_known(tmp_path, capsys, layout):
    pack, unpack = UNKNOWN_LAYOUTS[layout]

    class Unpacking(Noisy):
        def training_step(self, batch, batch_idx):
            return self.loss(unpack(batch))

    data = torch.utils.data.DataLoader(BATCHES, batch_size=None, collate_fn=pack)
    stats, model = compare(tmp_path, Unpacking, data, LIMIT)
    assert (model.calls, stats.recomputes) == (len(BATCHES), 1)
    assert [load_dump(path).signature for path in dumps(tmp_path)] == [None]
    assert capsys.readouterr().out.count("cannot predict") == 1


class Gan(pl.LightningModule):
    """The discriminator joins in at the seventh batch, and nothing in the batches foretells it."""

    def __init__(self, *, is_frozen):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization, self.calls = False, 0
        self.generator = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.1), nn.Linear(64, 8))
        self.discriminator = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 1))
        self.discriminator.requires_grad_(not is_frozen)

    def training_step(self, batch, batch_idx):
        self.calls += 1
        real, (for_generator, for_discriminator) = batch["features"], self.optimizers()
        loss = ((fake := self.generator(real)) - real).square().mean()
        if batch_idx >= 6:
            self.discriminator.requires_grad_()
            self.update(for_discriminator, self.discriminator(fake.detach()).mean() - self.discriminator(real).mean())
            loss = loss - self.discriminator(fake).mean()
        self.update(for_generator, loss)
        self.log("loss", loss)

    def update(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.generator, self.discriminator)]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_discriminator_that_starts_in_mid_epoch_and_needs_more_than_the_gpu(tmp_path, is_frozen):
    make_model, data = functools.partial(Gan, is_frozen=is_frozen), loader([(50, 2)] * 80, 4)
    need_bytes = compare(tmp_path / "roomy", make_model, data, ROOMY)[0].peak_allocated_bytes
    stats, model = compare(tmp_path, make_model, data, int(need_bytes / 1.4))
    assert (model.calls, stats.offloads) == (20, 14)
    assert min(load_dump(path).incident.batch_idx for path in dumps(tmp_path)) == 6


class Bursting(Toy):
    """The ``count``-th call of ``hook`` briefly needs ``size_bytes``."""

    def __init__(self, hook, count, size_bytes):
        super().__init__(optimizer="adam")
        self.calls, original = 0, getattr(self, hook)

        @functools.wraps(original)
        def bursting(*args, **kwargs):
            self.calls += 1
            allocate(size_bytes * (self.calls == count))
            return original(*args, **kwargs)

        setattr(self, hook, bursting)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=2)


#: The hooks that run for each batch, and where a dump places them.
BATCH_HOOKS = {
    "on_before_batch_transfer": ("train", "transfer"),
    "transfer_batch_to_device": ("train", "transfer"),
    "on_after_batch_transfer": ("train", "transfer"),
    "on_after_backward": ("train", "backward"),
    "on_before_optimizer_step": ("train", "optimizer"),
    "on_train_batch_end": ("train", "outside a step"),
    "validation_step": ("validate", "forward"),
    "on_validation_batch_end": ("validate", "outside a step"),
}


def places(folder):
    return [(dump.incident.stage, dump.incident.phase) for dump in map(load_dump, dumps(folder))]


@pytest.mark.parametrize("hook", BATCH_HOOKS)
def test_the_standing_reserve_catches_a_burst_that_nothing_foretold(tmp_path, hook):
    stats, _ = compare(tmp_path, lambda: Bursting(hook, 7, SPIKE_BYTES), SHORT, ROOMY, SHORT)
    assert (stats.ooms, stats.offloads, places(tmp_path)) == (1, 1, [BATCH_HOOKS[hook]])


@pytest.mark.parametrize("hook", BATCH_HOOKS)
def test_a_burst_that_outgrows_the_standing_reserve_stops_with_its_dump_and_remedy(tmp_path, capsys, hook):
    with pytest.raises(torch.OutOfMemoryError):
        trainer(tmp_path, MemGuard(memory_limit=ROOMY)).fit(Bursting(hook, 7, PAST_THE_RESERVE), SHORT, SHORT)
    assert places(tmp_path) == [BATCH_HOOKS[hook]]
    assert "outside a step" in BATCH_HOOKS[hook] or load_dump(dumps(tmp_path)[0]).batch["ids"] == ["12", "13"]
    assert 'offload="always" would help' in capsys.readouterr().out

    guard = MemGuard(memory_limit=ROOMY, offload="always")
    trainer(tmp_path, guard).fit(Bursting(hook, 7, PAST_THE_RESERVE), SHORT, SHORT)
    assert (guard.stats.steps, guard.stats.offloads) == (8, 1)


@pytest.mark.parametrize(
    "hook",
    [
        "on_train_start",
        "on_after_batch_transfer",
        "on_before_optimizer_step",
        "on_validation_start",
        "validation_step",
        "on_validation_epoch_end",
        "on_train_epoch_end",
        "on_train_end",
    ],
)
def test_what_runs_for_the_first_time_may_outgrow_the_standing_reserve(tmp_path, hook):
    stats, _ = compare(tmp_path, lambda: Bursting(hook, 1, PAST_THE_RESERVE), SHORT, ROOMY, loader([(20, 2)] * 2))
    assert (stats.ooms, stats.offloads, len(dumps(tmp_path))) == (1, 1, 1)


class Wide(Noisy):
    """Its 4 MiB of weights dwarf its batches, and with gradients and Adam's state they are 16."""

    def __init__(self):
        super().__init__()
        self.ballast = nn.ParameterList(torch.ones(2**16) for _ in range(16))

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + sum(row.square().mean() for row in self.ballast)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), foreach=True)


@pytest.mark.parametrize(("limit", "is_state_on_host"), [("19MiB", False), ("12MiB", True)])
def test_an_optimizer_that_does_not_fit(tmp_path, capsys, limit, is_state_on_host):
    stats, _ = compare(tmp_path, Wide, loader([(20, 2)] * 10, 2), limit)
    assert stats.offloads > 0
    assert places(tmp_path) == [("train", "optimizer")] * (not is_state_on_host)
    assert ("state stays on the host" in capsys.readouterr().out) == is_state_on_host


class Greedy(Utterances):
    """Loading an example takes more than the guard would allow, and tells what is on the dispatcher's stack."""

    def __getitem__(self, index):
        allocate(PAST_THE_RESERVE)
        features, tokens, _ = super().__getitem__(index)
        return features, tokens, torch._C._len_torch_dispatch_stack() + ("resize_" in vars(torch.UntypedStorage))


@pytest.mark.parametrize("workers", [0, 1])
def test_what_a_dataloader_allocates_is_not_metered(tmp_path, workers):
    data = torch.utils.data.DataLoader(Greedy([(20, 2)] * 2), collate_fn=collate, num_workers=workers)
    model, guard = Toy(), MemGuard(memory_limit="4MiB", max_offload_bytes="4MiB")
    trainer(tmp_path, guard, max_epochs=2).fit(model, data)
    assert (guard.stats.steps, guard.stats.offloads) == (4, 0)
    assert not workers or model.batches == [[0]] * 4
