"""With ``keep_batches`` every batch gives the update of the whole, in the fastest way that is exact."""

import gc
import re
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

from memguard import Example, Layout, MemGuardError, register_layout, signature_of, split_batch, whole_batch
from memguard.batches import registry
from memguard.batches.padded import PaddedReader
from memguard.memory.bounds import IndexLimit
from tests.deep import EXACT_LOSSES, INEXACT_LOSSES, Network
from tests.splitting.parts import KEEP, SIZE, SPLIT, HearsPadding, batches, said, same_updates, small, train
from tests.toy import Spike, dumps, events, lengths, loader


@pytest.mark.parametrize(("loss", "kind"), [*zip(EXACT_LOSSES, ["mean", "sum", *["token_mean"] * 2], strict=True)])
def test_a_model_that_masks_its_padding_gets_trimmed_rows(tmp_path, loss, kind):
    run = same_updates(tmp_path, lambda: small(loss), batches(3))
    assert (run.stats.splits, run.stats.ooms, run.stats.offloads, dumps(tmp_path)) == (3, 0, 0, [])
    assert run.stats.microbatches == sum(run.counts) == sum(step["pieces"] for step in events(tmp_path, "step"))
    assert run.trials[1:] == [0, 0]
    (notice,) = events(tmp_path, "notice")
    assert re.search(f'of trimmed rows.*"{kind}"', notice["text"])


def test_a_model_that_hears_its_padding_gets_untrimmed_rows(tmp_path):
    assert same_updates(tmp_path, HearsPadding).stats.splits == 2
    (text,) = said(tmp_path, "split")
    assert re.search(r"untrimmed rows.*% off in \w+", text)


def test_padding_that_first_comes_in_a_later_batch_is_checked_then(tmp_path):
    data = [*loader([(60, 6)] * SIZE, SIZE), *batches(2)]
    run = same_updates(tmp_path, HearsPadding, data)
    assert (run.stats.splits, [count > 0 for count in run.trials]) == (3, [True, True, False])


def test_reductions_that_the_first_batch_cannot_tell_apart_are_told_by_a_later_one(tmp_path):
    data = [*loader([(10 + 3 * row, 4) for row in range(SIZE)], SIZE), *batches(2)]
    assert same_updates(tmp_path, small, data).stats.splits == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"loss": loss}, r"% off in \w+.*whole_batch") for loss in INEXACT_LOSSES),
        ({"batch_norm": True}, "blocks.0.norm"),
    ],
)
def test_what_a_split_would_change_runs_whole(tmp_path, options, words):
    run = same_updates(tmp_path, lambda: small(dropout=0.1, **options), batches(3))
    assert (run.counts, run.trials[1:]) == ([1] * 3, [0, 0])
    assert run.stats.offloads + run.stats.recomputes >= 3
    (text,) = said(tmp_path, "whole")
    assert re.search(words, text)


def test_terms_that_are_divided_by_the_whole_batchs_counts_are_split(tmp_path):
    def step(model, batch, _):
        whole, model.loss_name = whole_batch(batch), "ctc_sum"
        ctc, model.loss_name = model(batch) / len(whole["ids"]), "attention"
        return ctc + model(batch) * batch["token_lens"].sum() / whole["token_lens"].sum()

    assert same_updates(tmp_path, lambda: small("ctc_and_attention"), step=step).stats.splits == 2


@pytest.mark.parametrize(
    ("reduction", "splits"), [(lambda batch: batch["token_lens"].sum(), 2), ("token_mean", 2), ("sum", 0)]
)
def test_a_reduction_that_is_given_is_checked_too(tmp_path, reduction, splits):
    assert same_updates(tmp_path, small, loss_reduction=reduction, **KEEP).stats.splits == splits


def test_a_given_mean_has_no_trial_runs_and_keeps_the_padding(tmp_path):
    run = same_updates(tmp_path, lambda: HearsPadding("ctc"), loss_reduction="mean", **KEEP)
    assert (run.stats.splits, run.trials) == (2, [0, 0])


def test_it_works_when_only_one_example_fits(tmp_path):
    data = list(loader([(800, 5 + row % 3) for row in range(10)], 5))
    assert same_updates(tmp_path, small, data, limit="1280KiB", **KEEP).counts == [5, 5]


def test_no_micro_batch_is_without_tokens(tmp_path):
    data = list(loader([*((90 - row, 3 + row) for row in range(8)), *[(60, 0)] * 16], SIZE))
    run = same_updates(tmp_path, lambda: small("ctc_by_tokens"), data)
    assert run.counts[0] > 1
    assert all(min(map(int, ids)) < 8 for ids in run.calls[0])


def test_a_later_batch_without_any_tokens_is_not_weighed_by_them(tmp_path):
    def step(model, batch, _):
        return model(batch) / batch["token_lens"].sum().clamp(min=1)

    data = batches(3)
    data[1]["tokens"].zero_()
    data[1]["token_lens"].zero_()
    assert same_updates(tmp_path, lambda: small("ctc_sum"), data, step).stats.splits == 3


def test_micro_batches_grow_to_the_budget(tmp_path):
    run = train(tmp_path, small(), batches(5, size=96), limit="3MiB", **KEEP)
    shares = [step["batch_peak_bytes"] / (3 * 2**20) for step in events(tmp_path, "step")]
    assert 0.6 < min(shares[-3:]) <= max(shares) <= 0.87
    assert all(sorted(int(i) % 96 for ids in calls for i in ids) == list(range(96)) for calls in run.calls)


def test_a_batch_whose_own_tensors_fill_the_budget_is_not_cut_into_single_rows(tmp_path):
    run = train(tmp_path, small(), loader([(400, 4), *[(10, 2)] * 63], 64), **KEEP)
    assert 1 < run.counts[0] < 32


def test_micro_batches_stay_under_the_kernels_index_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(IndexLimit, "most_elements", 30 * 50 * 256)  # Thirty rows of the model's widest tensor.
    run = train(tmp_path, small(width=256), loader([(50, 5)] * 96 * 4, 96), limit="1GiB", **KEEP)
    assert 15 <= max(len(ids) for calls in run.calls for ids in calls) <= 30


def test_long_examples_near_the_index_limit_do_not_keep_the_groups_of_short_ones_small(tmp_path, monkeypatch):
    monkeypatch.setattr(IndexLimit, "most_elements", 16 * 400 * 512)  # Sixteen long rows of the model's widest tensor.
    run = train(tmp_path, small(width=512), loader([(400, 4)] * 8 + [(10, 2)] * 120, 128), limit="1GiB", **KEEP)
    assert run.trials[0] <= 21
    assert run.counts[0] <= 6


def test_like_examples_go_together_and_a_batch_that_is_fastest_whole_runs_whole(tmp_path):
    data = loader([*[(40, 4)] * 16 * 4, *[(30, 4)] * 15, (1200, 4)], 16)
    run = train(tmp_path, small(), data, limit="8MiB", **KEEP)
    assert (run.counts[3], sorted(map(len, run.calls[4]))) == (1, [1, 15])


def test_a_peak_that_hides_the_growth_of_small_micro_batches_leads_to_no_oom(tmp_path):
    def step(model, batch, _):  # The spike comes when all else has been freed.
        return model({**batch, "features": Spike.apply(batch["features"].requires_grad_(), 0, 2**20)})

    sizes = lengths(12 * 4 + 6 * 128, frames=(10, 40))
    rows = [*torch.arange(48).view(12, 4).tolist(), *torch.arange(48, len(sizes)).view(6, 128).tolist()]
    run = train(tmp_path, small(), loader(sizes, batch_sampler=rows), step, "2MiB", **KEEP)
    assert (run.stats.ooms, max(map(len, run.calls[-1])) >= 16) == (0, True)


def test_repeatable_cuts_do_not_depend_on_timing(tmp_path, monkeypatch):
    noise = iter(torch.rand(10**4, generator=torch.Generator().manual_seed(0)).pow(8).tolist())
    monkeypatch.setattr("memguard.memory.cpu._Stopwatch.seconds", lambda _: next(noise))
    first, second = (train(tmp_path, small(dropout=0.1), batches(5), **KEEP) for _ in range(2))
    assert first.calls == second.calls
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options", [{"split_fn": split_batch}, {"split_fn": split_batch, "signature_fn": signature_of}]
)
@pytest.mark.parametrize(("make", "splits"), [(small, 2), (HearsPadding, 0)])
def test_the_users_own_split_fn(tmp_path, options, make, splits):
    assert same_updates(tmp_path, make, **options, **KEEP).stats.splits == splits


def test_a_split_fn_that_loses_examples_is_refused(tmp_path):
    with pytest.raises(MemGuardError, match="hold every example once"):
        train(tmp_path, small(), batches(), split_fn=lambda batch, count: split_batch(batch, count)[1:], **KEEP)


@pytest.mark.parametrize(("make", "splits"), [(small, 2), (HearsPadding, 0)])
def test_a_registered_layout_always_trims(tmp_path, monkeypatch, make, splits):

    class Own(Layout):
        def matches(self, batch):
            return True

        def examples(self, batch):
            return list(map(Example, batch["feature_lens"].tolist(), batch["token_lens"].tolist()))

        def take(self, batch, rows):
            return PaddedReader(batch).take(rows)

    monkeypatch.setattr(registry, "_layouts", list(registry._layouts))
    register_layout(Own)
    assert same_updates(tmp_path, make).stats.splits == splits


# on_oom="split"


def test_on_oom_split_leaves_a_batch_that_fits_alone(tmp_path):
    reference, run = (
        train(tmp_path, small(dropout=0.1), batches(3), None, limit, **SPLIT) for limit in (None, "64MiB")
    )
    assert (run.counts, run.trials[1:]) == ([1] * 3, [0, 0])
    torch.testing.assert_close(run.model.state_dict(), reference.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("options", [SPLIT, SPLIT | KEEP])
@pytest.mark.parametrize("make", [lambda: small("ctc_and_attention"), lambda: small(batch_norm=True), HearsPadding])
def test_an_accepted_error_is_measured_and_told_once(tmp_path, make, options):
    run = train(tmp_path, make(), batches(3), **options)
    assert (run.stats.splits, run.stats.offloads) == (3, 0)
    (text,) = said(tmp_path, "approximate")
    assert re.search(r"[\d.]+% off in \w+", text)


def test_batch_norm_never_gets_one_row(tmp_path):
    data = loader([(400, 5), *[(45, 5)] * 15], 16)
    run = train(tmp_path, small(batch_norm=True), data, limit="2MiB", **SPLIT, **KEEP)
    assert (run.stats.splits, min(map(len, run.calls[0]))) == (1, 2)


@pytest.mark.parametrize("loss", ["ctc", "ctc_sum"])
def test_a_failed_check_keeps_the_losss_scale(tmp_path, loss):
    class Penalised(Network):
        def __init__(self):
            super().__init__(loss, layers=3)
            self.penalised = nn.Linear(1, 1)

        def forward(self, batch):
            return (
                super().forward(batch)
                + self.penalised.weight.square().sum() * len(batch["ids"]) ** (loss == "ctc") / 50
            )

    reference, run = (train(tmp_path, Penalised(), batches(1), None, limit, **SPLIT) for limit in (None, "1MiB"))
    assert (run.stats.splits, len(said(tmp_path, "approximate"))) == (1, 1)
    torch.testing.assert_close(run.model.front.weight.grad, reference.model.front.weight.grad)


def pooled(model, batch):
    is_real = torch.arange(batch["features"].shape[1]) < batch["feature_lens"][:, None]
    return (model.blocks(model.front(batch["features"])) * is_real[..., None]).sum(1) / batch["feature_lens"][:, None]


def pooled_batch_norm(model, batch):
    return model.decoder(functional.batch_norm(pooled(model, batch), None, None, training=True)), batch["tokens"][:, 0]


def contrastive(model, batch):
    audio, text = functional.normalize(pooled(model, batch)), functional.normalize(model.embed(batch["tokens"]).sum(1))
    return audio @ text.T / 0.07, torch.arange(len(audio))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("scores", [pooled_batch_norm, contrastive])
def test_so_does_one_that_fails_by_far(tmp_path, scores, reduction):
    def step(model, batch, _):
        return functional.cross_entropy(*scores(model, batch), reduction=reduction)

    assert train(tmp_path, small(), batches(1), step, **SPLIT).stats.splits == 1
    (text,) = said(tmp_path, "approximate")
    assert f"The loss is a {reduction}" in text


def test_a_batchs_snapshot_does_not_reach_the_collectors_oldest_generation(tmp_path):
    thresholds, cycles, is_old = gc.get_threshold(), [], []

    def step(model, batch, _):
        cycle = torch.nn.Identity()
        cycle.own = [cycle]
        cycles.append(weakref.ref(cycle))
        del cycle
        many = [[] for _ in range(20 * thresholds[0])]
        is_old.append(any(each is many for each in gc.get_objects(2)))
        return model(batch)

    gc.collect()
    assert train(tmp_path, small(), batches(1), step, loss_reduction="mean", **KEEP).stats.splits == 1
    assert not any(is_old)
    assert not any(cycle() for cycle in cycles)
    assert gc.get_threshold() == thresholds
