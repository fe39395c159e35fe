"""Models and callbacks that keep state of their own, or take part in the step."""

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from memguard import MemGuard, MemGuardError
from tests.toy import ROOMY, Toy, events, fit, lengths, loader, pl, too_many, trainer

SIZES = lengths(16)


class Normed(Toy):
    def __init__(self, **options):
        super().__init__(**options)
        self.norm, self.backwards = nn.BatchNorm1d(8), 0

    def loss(self, batch):
        self.norm(batch["features"].mT)
        return super().loss(batch)

    def on_after_backward(self):
        self.backwards += 1


@pytest.mark.parametrize("spike", [None, too_many(3, "forward")])
def test_weight_averaging_has_no_backward_in_its_last_epoch(tmp_path, spike):
    def averaging():
        return pl.callbacks.StochasticWeightAveraging(0.001, swa_epoch_start=2, device="cpu")

    reference, model = Normed(), Normed(spike=spike)
    trainer(tmp_path, averaging(), max_epochs=3).fit(reference, loader(SIZES))
    guard = fit(tmp_path, model, loader(SIZES), callbacks=[averaging()], max_epochs=3)
    assert (model.backwards, reference.backwards, guard.stats.splits) == (6, 6, 8 if spike else 0)
    torch.testing.assert_close(
        list(model.parameters()), list(reference.parameters()), rtol=0, atol=1e-6 if spike else 0
    )


def test_a_batch_that_comes_out_of_trained_layers_is_not_split(tmp_path, capsys):
    class FrontEnd(Toy):
        def __init__(self, **options):
            super().__init__(**options)
            self.filters = nn.Linear(8, 8)

        def on_after_batch_transfer(self, batch, _):
            return {**batch, "features": self.filters(batch["features"])}

    with pytest.raises(torch.OutOfMemoryError):
        fit(tmp_path, FrontEnd(spike=too_many(3, "forward")), loader(SIZES))
    assert "Cannot split it: the batch comes out of trained layers" in capsys.readouterr().out


@pytest.mark.parametrize("is_cache_saved", [False, True])
def test_buffers_that_change_size(tmp_path, is_cache_saved):
    class Collects(Toy):
        def __init__(self, **options):
            super().__init__(**options)
            self.register_buffer("seen", torch.zeros(0))
            self.register_buffer("resized", torch.zeros(0))
            self.register_buffer("cache", torch.zeros(1), persistent=is_cache_saved)
            self.cached = 1

        def loss(self, batch):
            self.seen = torch.cat([self.seen, batch["token_lens"].float()])
            self.resized.resize_(len(self.resized) + len(batch["ids"])).fill_(1)
            if self.cached < (frames := batch["features"].shape[1]):
                self.cache, self.cached = torch.zeros(frames), frames
            return super().loss({**batch, "features": batch["features"] + self.cache[:frames, None].view(frames, 1)})

    model = Collects(spike=too_many(3, "middle"))
    fit(tmp_path, model, loader(SIZES))
    assert sorted(model.seen.tolist()) == sorted(tokens for _, tokens in SIZES)
    assert model.resized.sum() == len(SIZES)


def test_gradients_that_the_module_accumulates_itself_are_not_cleared_in_silence(tmp_path):
    class Accumulates(Toy):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            if batch_idx % 2 == 0:
                optimizer.zero_grad(set_to_none=False)

    def in_batch(index):
        return lambda batch: too_many(3, "middle")(batch) if int(batch["ids"][0]) // 8 == index else None

    assert fit(tmp_path, Accumulates(spike=in_batch(2)), loader(SIZES * 2)).stats.splits == 1
    with pytest.raises(MemGuardError, match="optimizer_zero_grad has kept"):
        fit(tmp_path, Accumulates(spike=in_batch(1)), loader(SIZES * 2))


@pytest.mark.parametrize("size", range(6, 13))
def test_no_piece_is_a_single_row_without_need(tmp_path, size):
    class Pooled(Normed):
        def loss(self, batch):
            self.norm(batch["features"].mean(1))
            return Toy.loss(self, batch)

    model = Pooled(spike=too_many(5, "forward"))
    assert fit(tmp_path, model, loader([(50, 5)] * size, size)).stats.splits == 1


def test_a_step_that_only_writes_is_not_run_again(tmp_path):
    class Writes(Toy):
        def test_step(self, batch, batch_idx):
            self.loss(batch)
            written.extend(batch["ids"])

    written = []
    trainer(tmp_path, MemGuard(memory_limit=ROOMY)).test(Writes(spike=too_many(3, "forward")), loader(SIZES))
    assert sorted(map(int, written)) == list(range(len(SIZES)))


def test_the_batches_kept_for_an_accumulation_are_no_leak(tmp_path):
    model = Toy(spike=lambda batch: too_many(3, "forward")(batch) if batch["ids"][0] == "248" else None)
    scheduler = pl.callbacks.GradientAccumulationScheduler({0: 16})
    fit(tmp_path, model, loader([(100, 1)] * 512), limit="3MiB", callbacks=[scheduler])
    assert "leak" not in {event["kind"] for event in events(tmp_path, "notice")}
    assert [event["cause"] for event in events(tmp_path, "oom")] == ["unknown"]


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(8, 5)
        self.metrics = torchmetrics.MetricCollection(
            {f"top{k}": torchmetrics.Accuracy("multiclass", num_classes=5, top_k=k) for k in (1, 2, 3)}
        )

    def test_step(self, batch, batch_idx):
        torch.empty(len(batch[0]) << 20)
        self.metrics.update(logits := self.linear(batch[0]), batch[1])
        self.log("loss", nn.functional.cross_entropy(logits, batch[1]))

    def on_test_epoch_end(self):
        self.log_dict(self.metrics.compute())


@pytest.mark.parametrize("reduction", ["auto", "sum", "token_mean"])
def test_evaluation_keeps_a_collections_metrics_apart_and_its_own_reduction(tmp_path, reduction):
    generator = torch.Generator().manual_seed(0)
    rows = TensorDataset(torch.randn(64, 8, generator=generator), torch.randint(5, (64,), generator=generator))
    expected = trainer(tmp_path).test(Classifier(), DataLoader(rows, 32), verbose=False)[0]
    guard = MemGuard(memory_limit="20MiB", loss_reduction=reduction)
    assert trainer(tmp_path, guard).test(Classifier(), DataLoader(rows, 32), verbose=False)[0] == pytest.approx(
        expected
    )
    assert guard.stats.splits == 2
