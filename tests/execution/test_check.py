"""A batch is split only where the gradient check passes. Otherwise it is offloaded, or the user is told the error."""

import random
import re

import numpy as np
import pytest
import torch
from torch import nn

from memguard import MemGuardError
from tests.deep import (
    BATCH_SIZE,
    EXACT_LOSSES,
    INEXACT_LOSSES,
    LONG_AT,
    Deep,
    assert_same_weights,
    compare,
    sizes_with_a_long_batch,
)
from tests.toy import loader

CAVEATS = "approximate|would change|could not|warning"


@pytest.mark.parametrize("loss", EXACT_LOSSES)
def test_an_exact_loss_is_split_with_no_caveat(tmp_path, capsys, loss):
    reference, model, stats = compare(tmp_path, lambda: Deep(loss))
    assert (stats.splits, stats.offloads) == (1, 0)
    assert_same_weights(model, reference, to_the_bit=False)
    assert not re.search(CAVEATS, capsys.readouterr().out)


@pytest.mark.parametrize(
    "options", [*({"loss": loss} for loss in INEXACT_LOSSES), {"batch_norm": True}], ids=[*INEXACT_LOSSES, "batch_norm"]
)
def test_what_a_split_would_change_is_offloaded_to_the_bit(tmp_path, capsys, options):
    reference, model, stats = compare(tmp_path, lambda: Deep(dropout=0.1, **options))
    assert (stats.splits, stats.offloads) == (0, 1)
    assert_same_weights(model, reference, to_the_bit=True)
    assert "a split would change this model's gradient" in capsys.readouterr().out


class Recorded(Deep):
    def on_before_optimizer_step(self, optimizer):
        if self.global_step == LONG_AT:
            self.gradients = {name: p.grad.tolist() for name, p in self.named_parameters()}


@pytest.mark.parametrize("guard", [{"offload": False}, {"max_offload_bytes": "4KiB"}, {"on_oom": "split"}])
@pytest.mark.one_in(2)
def test_an_inexact_split_says_how_far_off_it_is_and_where(tmp_path, capsys, guard):
    reference, model, stats = compare(tmp_path, lambda: Recorded("ctc_and_attention"), guard=guard)
    said = re.search(r"gradient is approximate: .* is ([\d.]+)% off in network\.\w+", capsys.readouterr().out)
    pairs = [
        (torch.tensor(model.gradients[name]), torch.tensor(theirs)) for name, theirs in reference.gradients.items()
    ]
    error = max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs)
    assert stats.splits == 1
    assert error / 5 < float(said[1]) / 100 < error * 5


@pytest.mark.parametrize("is_rounding", [True, False])
def test_a_small_error_passes_only_if_rounding_does_as_much(tmp_path, is_rounding):
    class Sensitive(Deep):
        def training_step(self, batch, batch_idx):
            # A GPU's kernels round differently for each shape, and a long lattice magnifies that.
            size = len(batch["ids"])
            rounded = batch["features"].double() * (1 + 1e-6 * size)
            change = 0.01 * (rounded * 1e7).sin().float() if is_rounding else 0.002 * size * batch["features"]
            return super().training_step({**batch, "features": batch["features"] + change}, batch_idx)

    stats = compare(tmp_path, Sensitive)[2]
    assert (stats.splits, stats.offloads) == (is_rounding, not is_rounding)


def test_a_wrong_loss_reduction_is_not_believed(tmp_path):
    reference, model, stats = compare(tmp_path, lambda: Deep("ctc"), guard={"loss_reduction": "sum"})
    assert (stats.splits, stats.offloads) == (0, 1)
    assert_same_weights(model, reference, to_the_bit=True)


@pytest.mark.parametrize("has_batch_norm", [False, True])
def test_an_explicit_mean_runs_no_trial_and_is_trusted_but_for_batch_norm(tmp_path, has_batch_norm):
    class Counted(Deep):
        def training_step(self, batch, batch_idx):
            calls[self] = calls.get(self, 0) + len(batch["ids"])
            return super().training_step(batch, batch_idx)

    calls, guard = {}, {"loss_reduction": "mean"}
    reference, model, stats = compare(tmp_path, lambda: Counted("ctc", batch_norm=has_batch_norm), guard=guard)
    assert (stats.splits, stats.offloads) == (not has_batch_norm, has_batch_norm)
    assert calls[model] == calls[reference] + stats.ooms * BATCH_SIZE


@pytest.mark.parametrize(("loss", "kind"), [("ctc", "mean"), ("ctc_sum", "sum"), ("attention", "token_mean")])
@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
@pytest.mark.one_in(2)
def test_the_reduction_is_found_in_bf16(tmp_path, capsys, loss, kind, precision):
    _, _, stats = compare(tmp_path, lambda: Deep(loss, layers=6), share=0.7, precision=precision)
    output = capsys.readouterr().out
    assert (stats.splits, stats.offloads) == (1, 0)
    assert f'("{kind}")' in output
    assert ("In 16 bits that cannot be checked closely" in output) is (precision == "bf16-true")


def test_a_loss_that_changes_later_is_checked_again(tmp_path):
    class WarmsUp(Deep):
        def training_step(self, batch, batch_idx):
            self.network.loss_name = "ctc" if batch_idx < 3 else "ctc_and_attention"
            return super().training_step(batch, batch_idx)

    long_batch = sizes_with_a_long_batch()[LONG_AT * BATCH_SIZE :][:BATCH_SIZE]
    data = loader(long_batch * 5, BATCH_SIZE)
    reference, model, stats = compare(tmp_path, lambda: WarmsUp("ctc_and_attention"), data=data)
    assert (stats.splits, stats.offloads) == (3, 2)
    assert_same_weights(model, reference, to_the_bit=False)


@pytest.mark.parametrize("reduction", ["auto", "token_mean"])
def test_no_micro_batch_is_without_tokens(tmp_path, reduction):
    data = loader([(90, 9), (85, 3), (80, 6), (75, 5), *[(60, 0)] * 4])
    guard = {"loss_reduction": reduction}
    reference, model, stats = compare(tmp_path, lambda: Deep("ctc_by_tokens"), guard=guard, data=data)
    assert stats.splits == 1
    assert_same_weights(model, reference, to_the_bit=False)


def test_no_micro_batch_is_one_row_under_batch_norm(tmp_path):
    class Watched(Deep):
        def training_step(self, batch, batch_idx):
            sizes.append(len(batch["ids"]))
            return super().training_step(batch, batch_idx)

    sizes, guard = [], {"offload": False, "loss_reduction": "mean"}
    data = loader([(100, 5), (45, 5), (44, 5), (43, 5), (42, 5)])
    _, _, stats = compare(tmp_path, lambda: Watched("ctc", batch_norm=True), share=0.7, guard=guard, data=data)
    assert (stats.splits, min(sizes)) == (1, 2)


def test_the_check_and_the_failed_attempt_leave_no_trace(tmp_path):
    class Traced(Deep):
        def __init__(self):
            super().__init__("contrastive", dropout=0.1)
            self.register_buffer("seen", torch.zeros(()))
            self.generator, self.draws = torch.Generator().manual_seed(0), []

        def on_train_start(self):
            random.seed(0)
            np.random.seed(0)

        def training_step(self, batch, batch_idx):
            self.seen += len(batch["ids"]) + torch.rand((), generator=self.generator)
            random.random(), np.random.rand()
            self.log("examples", float(len(batch["ids"])), reduce_fx="sum", on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, *_):
            self.draws.append((random.random(), np.random.rand(), float(torch.rand(()))))

    reference, model, stats = compare(tmp_path, Traced)
    assert stats.offloads == 1
    assert_same_weights(model, reference, to_the_bit=True)
    assert model.draws == reference.draws
    assert model.trainer.callback_metrics == reference.trainer.callback_metrics
    assert all(module.training for module in model.modules())


def test_a_split_leaves_the_shared_generators_where_one_step_would(tmp_path):
    class Draws(Deep):
        def on_train_start(self):
            random.seed(0)
            np.random.seed(0)

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (random.random() + np.random.rand())

    reference, model, stats = compare(tmp_path, Draws)
    assert stats.splits == 1
    assert_same_weights(model, reference, to_the_bit=False)


class ClearsGradients(Deep):
    def training_step(self, batch, batch_idx):
        self.zero_grad()
        return super().training_step(batch, batch_idx)


class NeedsTheWholeBatch(Deep):
    def training_step(self, batch, batch_idx):
        batch["features"].view(BATCH_SIZE, -1, 1)[BATCH_SIZE - 1].view(batch["features"][0].shape)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("model_class", [ClearsGradients, NeedsTheWholeBatch])
@pytest.mark.parametrize("guard", [{}, {"loss_reduction": "mean"}, {"on_oom": "split"}])
@pytest.mark.one_in(5)
def test_a_step_that_cannot_run_in_micro_batches_is_offloaded_or_stops(tmp_path, model_class, guard):
    reference, model, stats = compare(tmp_path, lambda: model_class("ctc", dropout=0.1), guard=guard)
    assert (stats.splits, stats.offloads) == (0, 1)
    assert_same_weights(model, reference, to_the_bit=True)
    with pytest.raises((MemGuardError, torch.OutOfMemoryError)):
        compare(tmp_path, lambda: model_class("ctc"), guard=guard | {"offload": False})


class HasATeacher(Deep):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Parameter(torch.zeros(()), requires_grad=False)

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            self.teacher += 1
        return super().training_step(batch, batch_idx)


def test_a_step_that_edits_parameters_is_offloaded_ahead(tmp_path):
    reference, model, stats = compare(tmp_path, HasATeacher)
    assert (stats.splits, stats.offloads, model.teacher) == (0, 1, 7)
    assert_same_weights(model, reference, to_the_bit=True)


def test_the_edit_of_a_first_attempt_that_failed_is_announced(tmp_path, capsys):
    _, model, _ = compare(tmp_path, HasATeacher, data=loader([(100, 10), (90, 5), (80, 8), (70, 3)]))
    assert model.teacher == 2
    assert "the step edits a parameter (teacher), as did the attempt that failed" in capsys.readouterr().out


def test_wav2vec2_pretraining_whose_negatives_index_the_whole_batch(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.Wav2Vec2Config(
        hidden_size=32, num_hidden_layers=6, num_attention_heads=2, intermediate_size=64, conv_dim=(16, 16),
        conv_stride=(2, 2), conv_kernel=(2, 2), num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2,
        codevector_dim=8, proj_codevector_dim=8, num_codevectors_per_group=4, num_negatives=2, layerdrop=0.0,
    )  # fmt: skip

    class Pretrains(Deep):
        def __init__(self):
            super().__init__(layers=0)
            self.network = transformers.Wav2Vec2ForPreTraining(config)

        def training_step(self, batch, batch_idx):
            return self.network(**batch).loss

    generator = torch.Generator().manual_seed(0)
    batch = {
        "input_values": torch.randn(8, 200, generator=generator),
        "attention_mask": torch.ones(8, 200, dtype=torch.long),
        "mask_time_indices": torch.rand(8, 50, generator=generator) < 0.3,
        "sampled_negative_indices": torch.randint(50, (8, 50, 2), generator=generator)
        + 50 * torch.arange(8)[:, None, None],
    }
    data = torch.utils.data.DataLoader([batch], batch_size=None, collate_fn=dict)
    reference, model, stats = compare(tmp_path, Pretrains, data=data)
    assert (stats.splits, stats.offloads) == (0, 1)
    assert_same_weights(model, reference, to_the_bit=True)


def test_a_classifier_with_one_label_an_example_passes(tmp_path, capsys):
    data = loader([(frames, 1) for frames in (90, 85, 80, 75)])
    reference, model, stats = compare(tmp_path, Deep, share=0.8, data=data)
    assert (stats.splits, stats.offloads) == (1, 0)
    assert_same_weights(model, reference, to_the_bit=False)


def test_a_small_error_that_only_one_sample_has_passes(tmp_path):
    class HasAKink(Deep):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1 + 0.003 * (len(batch["ids"]) == 5))

    data = loader([(100 - row, 3 + row) for row in range(8)])
    stats = compare(tmp_path, HasAKink, data=data)[2]
    assert (stats.splits, stats.offloads) == (1, 0)


@pytest.mark.parametrize("power", [1, 2])
def test_large_weights_are_judged_by_their_projections(tmp_path, capsys, power):
    class OneMatrix(Deep):
        def __init__(self):
            super().__init__(layers=0)
            self.network = nn.Linear(8, 1024, bias=False)

        def training_step(self, batch, batch_idx):
            return self.network(batch["features"]).tanh().square().sum() ** power / 1e8

    compare(tmp_path, OneMatrix, data=loader([(100 - row, 3 + row) for row in range(8)]), guard={"offload": False})
    assert re.search(["the loss is a sum", "% off in network"][power - 1], capsys.readouterr().out)
