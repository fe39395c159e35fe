"""Under Lightning, a split batch's hooks, logs, metrics and outputs are those of the whole batch."""

import pytest
import torch
import torchmetrics

from memguard import MemGuard
from tests.deep import Deep, assert_same_weights, train
from tests.splitting.parts import KEEP, LIMIT, SIZE, batches, said
from tests.toy import lengths, loader, pl, trainer


def data(count=4, **options):
    return loader(lengths(count * SIZE, frames=(10, 100), tokens_a_frame=(0.05, 0.3)), SIZE, **options)


def both(folder, make, guard=KEEP, **options):
    reference, model = make(), make()
    train(folder, reference, None, data=data(), **options)
    stats = train(folder, model, LIMIT, guard, data(), **options)
    assert_same_weights(model, reference, to_the_bit=False)
    return reference, model, stats


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 3}, {"gradient_clip_val": 0.01}])
def test_the_weights_are_an_unguarded_runs(tmp_path, options):
    assert both(tmp_path, lambda: Deep(layers=3), **options)[2].splits == 4


def test_mixed_precision_is_checked_in_full_precision(tmp_path):
    stats = train(tmp_path, Deep(layers=3, dropout=0.1), LIMIT, KEEP, data(2), precision="bf16-mixed")
    assert (stats.splits, said(tmp_path, "split")[0].endswith('("token_mean").')) == (2, True)


def test_a_compiled_model(tmp_path):
    def make():
        model = Deep(layers=3)
        model.network.blocks.compile(backend="aot_eager", dynamic=True)
        return model

    assert both(tmp_path, make)[2].splits == 4


class Logs(Deep):
    def __init__(self):
        super().__init__(layers=3)
        make = lambda k: torchmetrics.Accuracy("multiclass", num_classes=12, top_k=k)  # noqa: E731
        self.metrics, self.total = torchmetrics.MetricCollection({"a": make(1), "b": make(2)}), torchmetrics.SumMetric()
        self.seen = []

    def training_step(self, batch, batch_idx):
        loss, frames, tokens = self.network(batch), batch["feature_lens"].float(), batch["token_lens"]
        self.metrics.update(batch["features"][:, :3].flatten(1)[:, :12], batch["tokens"][:, 0])
        self.total.update(frames)
        self.log("total", self.total, on_step=False, on_epoch=True)
        self.log("loss", loss, on_epoch=True, batch_size=len(frames))
        self.log("longest", frames.max(), reduce_fx="max")
        self.log_dict({"frames": frames.sum(), "mean_frames": frames.mean(), "rate": 0.5})
        stats = {"tokens": tokens.sum(), "classes": 12, "espnet": loss.detach()[None], "name": "x", "none": None}
        return {
            "loss": loss,
            "stats": stats,
            "ids": batch["ids"],
            "lens": tokens.numpy(),
            "features": batch["features"],
        }

    def on_after_backward(self):
        self.seen.append(float(self.network.front.weight.grad.norm()))

    def on_train_batch_end(self, outputs, *_):
        self.seen.append((outputs.pop("ids"), outputs["stats"].pop("name")))
        self.seen.append(
            {name: torch.as_tensor(value).tolist() for name, value in self.trainer.callback_metrics.items()}
        )
        self.seen.append({"loss": float(outputs["loss"]), "features": float(outputs["features"][:, ::7].sum())})
        self.seen.extend([outputs["lens"].tolist(), outputs["stats"]["tokens"].item(), outputs["stats"]["classes"]])
        self.seen.append(outputs["stats"]["espnet"].tolist())


def test_logs_metrics_hooks_and_outputs_are_the_whole_batchs(tmp_path):
    reference, model, stats = both(tmp_path, Logs)
    assert stats.splits == 4
    for ours, theirs in zip(model.seen, reference.seen, strict=True):
        assert ours == (theirs if isinstance(theirs, tuple) else pytest.approx(theirs, rel=1e-5))
    torch.testing.assert_close(model.trainer.callback_metrics, reference.trainer.callback_metrics)
    torch.testing.assert_close(model.metrics.compute(), reference.metrics.compute())


def test_a_mean_over_some_rows_is_weighed_by_its_batch_size_and_a_fixed_size_is_not_added_up(tmp_path):
    class Groups(Deep):
        def training_step(self, batch, batch_idx):
            frames = batch["feature_lens"].float()
            if len(some := frames[frames % 3 != 0]):
                self.log("some", some.mean(), on_epoch=True, batch_size=len(some))
                self.log("sum_of_some", some.sum(), on_epoch=True, batch_size=len(some))
            self.log("all", frames.mean(), on_epoch=True, batch_size=1)
            return self.network(batch)

    reference, model = Groups(layers=3), Groups(layers=3)
    unequal = loader(lengths(3 * SIZE, frames=(10, 100)), 2 * SIZE)
    train(tmp_path, reference, None, data=unequal)
    assert train(tmp_path, model, LIMIT, KEEP, unequal).splits == 2
    torch.testing.assert_close(model.trainer.callback_metrics, reference.trainer.callback_metrics)


def test_an_output_that_cannot_be_merged_is_told_once(tmp_path):
    class Returns(Deep):
        def training_step(self, batch, batch_idx):
            return {"loss": self.network(batch), "flat": batch["tokens"].flatten()}

    assert both(tmp_path, lambda: Returns(layers=3))[2].splits == 4
    assert len(said(tmp_path, "unmerged_output")) == 1


class Manual(Deep):
    def __init__(self):
        super().__init__(layers=3)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.network(batch))
        self.optimizers().step()


class TrainedFrontEnd(Deep):
    def __init__(self):
        super().__init__(layers=3)
        self.filters = torch.nn.Linear(8, 8)

    def on_after_batch_transfer(self, batch, _):
        return {**batch, "features": self.filters(batch["features"])}


class HookReadsTheLastCall(Deep):
    def __init__(self):
        super().__init__(layers=3)

    def training_step(self, batch, batch_idx):
        self.sizes = [batch["feature_lens"].max(), batch["token_lens"].max()]
        return self.network(batch)

    def on_after_backward(self):  # As NeMo's normalize_joint_txu does.
        self.network.decoder.weight.grad /= self.sizes[0] * self.sizes[1]


@pytest.mark.parametrize(
    ("make", "words"),
    [(Manual, "manual optimization"), (TrainedFrontEnd, "trained layers"), (HookReadsTheLastCall, "sizes")],
)
def test_what_cannot_be_split_trains_whole_and_says_why(tmp_path, make, words):
    assert both(tmp_path, make)[2].splits == 0
    (text,) = said(tmp_path, "whole")
    assert words in text


def test_weight_averaging_has_no_backward_in_its_last_epoch(tmp_path):
    models = [Deep(layers=3, batch_norm=True) for _ in range(2)]
    for model, guards in zip(models, ([], [MemGuard(memory_limit=LIMIT, **KEEP)]), strict=True):
        averaging = pl.callbacks.StochasticWeightAveraging(0.001, swa_epoch_start=2, device="cpu")
        trainer(tmp_path, averaging, *guards, max_epochs=3).fit(model, data(1))
    assert_same_weights(*models, to_the_bit=True)


@pytest.mark.parametrize("is_edited", [False, True])
def test_lengths_are_read_from_the_hosts_copy_unless_the_batch_has_changed_since(tmp_path, is_edited):
    class Moves(Deep):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return {name: value.to(device, copy=True) if name != "ids" else value for name, value in batch.items()}

        def on_train_batch_start(self, batch, batch_idx):
            if is_edited:
                batch["feature_lens"].fill_(batch["features"].shape[1])
                batch["features"].add_(1)

    assert both(tmp_path, lambda: Moves(layers=3))[2].splits == 4


@pytest.mark.cuda
def test_no_usual_step_waits_for_the_gpu(tmp_path):
    class Strict(pl.Callback):
        def on_train_batch_start(self, trainer, *_):  # The gradient check, which waits, runs at the batches 0 and 8.
            torch.cuda.set_sync_debug_mode("error" if 10 <= trainer.global_step < 14 else "default")

    reference, model = (Deep(layers=3, width=256) for _ in range(2))
    batches = loader(lengths(15 * 64, frames=(500, 5000), tokens_a_frame=(0.002, 0.006)), 64, pin_memory=True)
    guard = MemGuard(memory_limit="2GiB", keep_batches=True)
    trainer(tmp_path, accelerator="cuda").fit(reference, batches)
    try:
        trainer(tmp_path, guard, Strict(), accelerator="cuda").fit(model, batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (guard.stats.ooms, guard.stats.splits) == (0, 15)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("has_scaler", [False, True])
def test_a_batch_is_taken_back_in_the_middle_of_an_accumulation(tmp_path, has_scaler):
    data = batches(2)
    shortest = data[1]["ids"][data[1]["feature_lens"].argmin()]

    class RareTerm(Deep):
        def training_step(self, batch, batch_idx):
            self.rows.update(len(batch["ids"]))
            with torch.autocast("cpu", enabled=False):
                loss = self.network(batch)
            return loss + loss.square() if shortest in batch["ids"] else loss

    reference, model = RareTerm(layers=3), RareTerm(layers=3)
    for each, limit in ((reference, None), (model, LIMIT)):
        each.rows = torchmetrics.SumMetric()
        plugins = [pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))] * has_scaler
        loaded = torch.utils.data.DataLoader(data, batch_size=None)
        stats = train(tmp_path, each, limit, KEEP, loaded, accumulate_grad_batches=2, plugins=plugins)
    assert (stats.splits, model.rows.compute()) == (1, 2 * SIZE)
    assert_same_weights(model, reference, to_the_bit=False)
