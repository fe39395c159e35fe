"""Validation, test and predict steps that do not fit are dumped, and run once and whole."""

import pytest
import torch

from memguard import MemGuard, load_dump
from tests.toy import ROOMY, Toy, dumps, lengths, loader, pl, too_many, trainer

SIZES = lengths(24)


class Evaluated(Toy):
    def __init__(self, **options):
        super().__init__(**options)
        self.seen = []

    def validation_step(self, batch, batch_idx):
        self.seen += batch["ids"]
        self.log("val_loss", self.loss(batch), batch_size=len(batch["ids"]))
        self.log("errors", batch["token_lens"].sum().float(), batch_size=len(batch["ids"]))

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        losses = self.token_losses(batch)
        return {"ids": batch["ids"], "pair": (losses, losses.sum(1)), "tokens": batch["token_lens"].sum(), "tag": "x"}


@pytest.mark.parametrize(("stage", "reduction"), [("validate", "mean"), ("test", "token_mean"), ("validate", "sum")])
def test_metrics_and_a_steps_own_records_are_those_of_an_unguarded_run(tmp_path, stage, reduction):
    expected = getattr(trainer(tmp_path), stage)(Evaluated(reduction=reduction), loader(SIZES), verbose=False)
    model, guard = Evaluated(reduction=reduction, spike=too_many(3, "forward")), MemGuard(memory_limit=ROOMY)
    assert getattr(trainer(tmp_path, guard), stage)(model, loader(SIZES), verbose=False) == expected
    assert model.seen == [str(row) for row in range(24)]
    assert (guard.stats.offloads, guard.stats.splits, guard.stats.steps) == (3, 0, 0)
    assert load_dump(dumps(tmp_path)[0]).incident.stage == stage


def test_validation_inside_fit(tmp_path):
    guard = MemGuard(memory_limit="4MiB")
    fitter = trainer(tmp_path, guard, num_sanity_val_steps=1, val_check_interval=3)
    fitter.fit(Evaluated(), loader(SIZES, 2), loader(SIZES, 24))
    reference = trainer(tmp_path, val_check_interval=3)
    reference.fit(Evaluated(), loader(SIZES, 2), loader(SIZES, 24))
    torch.testing.assert_close(fitter.callback_metrics, reference.callback_metrics, rtol=0, atol=0)
    assert (guard.stats.steps, guard.stats.offloads) == (12, 5)


def test_predictions_come_back_in_order(tmp_path):
    expected = trainer(tmp_path).predict(Evaluated(), loader(SIZES))
    model = Evaluated(spike=too_many(3, "forward"))
    found = trainer(tmp_path, guard := MemGuard(memory_limit=ROOMY)).predict(model, loader(SIZES))
    assert guard.stats.offloads == 3
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.pop("ids"), ours.pop("tag")) == (theirs.pop("ids"), theirs.pop("tag"))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_an_example_that_not_even_the_host_can_hold_stops_the_run(tmp_path, capsys, stage):
    guard = MemGuard(memory_limit="6MiB", max_offload_bytes="6MiB")
    with pytest.raises(torch.OutOfMemoryError):
        getattr(trainer(tmp_path, guard), stage)(Evaluated(), loader([*SIZES, (60, 900)], 5))
    (dump,) = map(load_dump, dumps(tmp_path))
    assert (dump.incident.stage, dump.diagnosis.cause, dump.batch["ids"][dump.diagnosis.culprits[0]]) == (
        stage,
        "outlier",
        "24",
    )
    assert guard.stats.skipped_examples == 0
    assert "Raise max_offload_bytes" in capsys.readouterr().out


def test_a_combined_loader_whose_batches_differ_in_size(tmp_path):
    class Combined(Evaluated):
        def validation_step(self, batch, batch_idx):
            for name, part in batch.items():
                if part is not None:
                    self.seen += [(name, row) for row in part["ids"]]
                    self.log(name, self.loss(part), batch_size=len(part["ids"]))

    def validate(model, *guards):
        loaders = pl.utilities.CombinedLoader({"a": loader(SIZES, 16), "b": loader(SIZES[:11], 5)}, mode="max_size")
        return trainer(tmp_path, *guards).validate(model, loaders, verbose=False)[0]

    reference, model, guard = Combined(), Combined(spike=too_many(3, "forward")), MemGuard(memory_limit=ROOMY)
    assert validate(model, guard) == validate(reference)
    assert model.seen == reference.seen
    assert guard.stats.offloads == 2
