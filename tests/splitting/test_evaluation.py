"""Evaluation is split only on request, with no trial runs, and only where merging its outputs is no guess."""

from dataclasses import dataclass

import pytest
import torch
import torchmetrics

from memguard import Guard, MemGuard
from tests.deep import Deep
from tests.splitting.parts import KEEP, SIZE, SPLIT, HearsPadding, batches, said
from tests.toy import trainer

LIMIT = "768KiB"


@dataclass
class Scores:
    totals: torch.Tensor


def encoded(model, batch):
    return model.blocks(model.front(batch["features"]))


def evaluate(folder, fn, **options):
    """Asserts that each example went through ``fn`` once, and gave what it does unguarded. Returns the splits."""
    model, seen = HearsPadding(), []

    def counted(batch):
        seen.extend(batch["ids"])
        return fn(model, batch)

    with Guard(model, memory_limit=LIMIT, dump_dir=folder / "memguard", **options) as guard:
        found = [guard.evaluate(batch, counted) for batch in batches(3)]
    with torch.no_grad():
        expected = [fn(model, batch) for batch in batches(3)]
    assert [type(each) for each in found] == [type(each) for each in expected]
    torch.testing.assert_close(*([getattr(each, "totals", each) for each in side] for side in (found, expected)))
    assert sorted(map(int, seen)) == list(range(3 * SIZE))
    return guard.stats.splits


ROWS = {
    "tensor": lambda model, batch: encoded(model, batch)[..., 0].clone(),
    "array": lambda model, batch: {"sums": encoded(model, batch).sum(1).numpy(), "nothing": None},
    "list": lambda model, batch: (encoded(model, batch).sum((1, 2)).tolist(), batch["token_lens"]),
    "dataclass": lambda model, batch: Scores(encoded(model, batch).sum(1)),
}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize(("options", "splits"), [(KEEP, 2), (SPLIT, 2), ({}, 0)])
def test_rows_come_back_in_order_with_the_batchs_padding(tmp_path, name, options, splits):
    assert evaluate(tmp_path, ROWS[name], **options) == splits


@pytest.mark.parametrize(("reduction", "splits"), [("auto", 0), ("token_mean", 2)])
def test_a_loss_is_merged_only_by_a_reduction_that_was_given(tmp_path, reduction, splits):
    assert evaluate(tmp_path, lambda model, batch: model(batch), loss_reduction=reduction, **KEEP) == splits
    assert len(said(tmp_path, "whole_evaluation")) == (not splits)


def compares_examples(model, batch):
    pooled = encoded(model, batch).mean(1)
    return pooled @ pooled.T


def has_a_rate(model, batch):
    return {"loss": model(batch), "rate": batch["token_lens"].sum() / batch["feature_lens"].sum()}


@pytest.mark.parametrize("fn", [compares_examples, has_a_rate])
def test_other_outputs_keep_it_whole(tmp_path, fn):
    assert evaluate(tmp_path, fn, loss_reduction="token_mean", **KEEP) == 0


def test_an_error_in_a_later_micro_batch_lets_the_batch_run_whole(tmp_path):
    model, data, sizes = HearsPadding(), batches(2), []
    longest = data[1]["ids"][data[1]["feature_lens"].argmax()]

    def fn(batch):
        sizes.append(len(batch["ids"]))
        assert longest not in batch["ids"] or sizes[-1] == len(data[1]["ids"])
        return encoded(model, batch)

    with Guard(model, memory_limit=LIMIT, dump_dir=tmp_path, **KEEP) as guard:
        *_, outputs = [guard.evaluate(batch, fn).sum(1) for batch in data]
    assert len(sizes) > 3
    torch.testing.assert_close(outputs, encoded(model, data[1]).sum(1))


def test_a_model_that_takes_its_width_from_the_lengths_runs_whole(tmp_path):
    def fn(model, batch):
        is_real = torch.arange(batch["feature_lens"].max()) < batch["feature_lens"][:, None]
        return encoded(model, batch)[..., 0] * is_real

    model = HearsPadding()
    with Guard(model, memory_limit=LIMIT, dump_dir=tmp_path / "memguard", **KEEP) as guard:
        for batch in batches(3):
            assert torch.equal(guard.evaluate(batch, lambda batch: fn(model, batch)), fn(model, batch))
    assert "the step raised RuntimeError" in said(tmp_path, "whole_evaluation")[0]


class Validates(Deep):
    def __init__(self, also):
        super().__init__(layers=3)
        self.also, self.mean, self.outputs = also, torchmetrics.MeanMetric(), []

    def validation_step(self, batch, batch_idx):
        sums = encoded(self.network, batch).sum((1, 2))
        self.mean.update(sums)
        self.log("mean", self.mean)
        self.log("sum", sums.sum(), reduce_fx="sum", batch_size=len(sums))
        if self.also == "median":
            self.log("median", sums.median(), batch_size=len(sums))
        if self.also == "list":
            self.outputs.append(sums.mean())


@pytest.mark.parametrize(("also", "splits"), [(None, 2), ("median", 0), ("list", 0)])
def test_lightnings_logs(tmp_path, also, splits):
    guard, data = MemGuard(memory_limit=LIMIT, **KEEP), torch.utils.data.DataLoader(batches(3), batch_size=None)
    expected, found = (
        trainer(tmp_path, *each).validate(Validates(also), data, verbose=False) for each in ([], [guard])
    )
    assert (found[0], guard.stats.splits) == (pytest.approx(expected[0], rel=1e-5), splits)
