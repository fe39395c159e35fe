"""Validation, test and predict steps are dumped and split too."""

import pytest
import torch

from memguard import MemGuard, MemGuardError, load_dump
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


@pytest.mark.parametrize("stage", ["validate", "test"])
@pytest.mark.parametrize("reduction", ["mean", "token_mean", "sum"])
def test_metrics_are_those_of_whole_batches(tmp_path, stage, reduction):
    expected = getattr(trainer(tmp_path), stage)(Evaluated(reduction=reduction), loader(SIZES), verbose=False)
    model, guard = Evaluated(reduction=reduction, spike=too_many(3, "forward")), MemGuard(memory_limit=ROOMY)
    found = getattr(trainer(tmp_path, guard), stage)(model, loader(SIZES), verbose=False)
    assert found[0] == pytest.approx(expected[0], rel=1e-5)
    assert (guard.stats.splits, guard.stats.steps) == (3, 0)
    assert load_dump(dumps(tmp_path)[0]).incident.stage == stage


def test_a_steps_own_records_hold_each_example_once(tmp_path):
    model = Evaluated(spike=too_many(3, "forward"))
    trainer(tmp_path, MemGuard(memory_limit=ROOMY)).validate(model, loader(SIZES), verbose=False)
    assert sorted(model.seen, key=int) == [str(row) for row in range(24)]


def test_validation_inside_fit(tmp_path):
    guard = MemGuard(memory_limit="4MiB")
    fitter = trainer(tmp_path, guard, num_sanity_val_steps=1, val_check_interval=3)
    fitter.fit(Evaluated(), loader(SIZES, 2), loader(SIZES, 24))
    reference = trainer(tmp_path, val_check_interval=3)
    reference.fit(Evaluated(), loader(SIZES, 2), loader(SIZES, 24))
    torch.testing.assert_close(fitter.callback_metrics, reference.callback_metrics)
    assert (guard.stats.steps, guard.stats.splits) == (12, 5)


def test_predictions_come_back_in_order(tmp_path):
    expected = trainer(tmp_path).predict(Evaluated(), loader(SIZES))
    model = Evaluated(spike=too_many(3, "forward"))
    found = trainer(tmp_path, MemGuard(memory_limit=ROOMY)).predict(model, loader(SIZES))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.pop("ids"), ours.pop("tag")) == (theirs.pop("ids"), theirs.pop("tag"))
        torch.testing.assert_close(ours, theirs)


def test_lists_tuples_and_constants_are_not_taken_for_rows_or_counts(tmp_path):
    class Shaped(Evaluated):
        def predict_step(self, batch, batch_idx):
            return [self.token_losses(batch).sum(1), {"rows": tuple(batch["ids"]), "vocabulary": 12}]

    model = Shaped(spike=too_many(2, "forward"))
    ((losses, rest),) = trainer(tmp_path, MemGuard(memory_limit=ROOMY)).predict(model, loader([(50, 5)] * 4))
    assert (losses.shape, rest) == ((4,), {"rows": ("0", "1", "2", "3"), "vocabulary": 12})


def test_outputs_that_cannot_be_merged_stop_the_run(tmp_path):
    class Flat(Evaluated):
        def predict_step(self, batch, batch_idx):
            return self.token_losses(batch).flatten()

    with pytest.raises(MemGuardError, match="cannot be merged"):
        trainer(tmp_path, MemGuard(memory_limit=ROOMY)).predict(Flat(spike=too_many(3, "forward")), loader(SIZES))
    assert len(dumps(tmp_path)) == 1


def test_a_prediction_is_never_skipped(tmp_path):
    with pytest.raises(MemGuardError, match="id 24"):
        trainer(tmp_path, MemGuard(memory_limit="6MiB")).predict(Evaluated(), loader([*SIZES, (60, 900)], 5))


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
    assert validate(model, guard) == pytest.approx(validate(reference), rel=1e-5)
    assert sorted(model.seen) == sorted(reference.seen)
    assert guard.stats.splits == 2


def test_vectors_of_counts_are_added_up(tmp_path):
    class Counting(Evaluated):
        def predict_step(self, batch, batch_idx):
            self.token_losses(batch)
            return {"bleu_denom": (batch["token_lens"][:, None] - torch.arange(4)).sum(0).float()}

    expected = trainer(tmp_path).predict(Counting(), loader(SIZES[:8]))
    model = Counting(spike=too_many(4, "forward"))
    torch.testing.assert_close(
        trainer(tmp_path, MemGuard(memory_limit=ROOMY)).predict(model, loader(SIZES[:8])), expected
    )
