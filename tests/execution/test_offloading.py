"""On one device, offloading finishes the steps that a split cannot, and changes no bit of them."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from memguard import MemoryBatchSampler
from tests.deep import BATCH_SIZE, LONG_AT, Deep, Network, assert_same_weights, compare, sizes_with_a_long_batch, train
from tests.toy import Utterances, collate, events, loader

SHORT = [(30, 4)] * 6


def test_an_example_that_fails_alone_is_offloaded_before_it_is_skipped(tmp_path):
    data = loader([*SHORT, (600, 9), *SHORT[:2]], 3)
    reference, model, stats = compare(tmp_path, Deep, share=0.2, data=data)
    assert (stats.offloads, stats.skipped_examples) == (1, 0)
    assert_same_weights(model, reference, to_the_bit=False)
    for guard in ({"offload": False}, {"max_offload_bytes": "4KiB"}):
        stats = compare(tmp_path, Deep, share=0.2, data=data, guard=guard | {"max_skipped_fraction": 1})[2]
        assert stats.skipped_examples == 1


@pytest.mark.parametrize(("max_offload_bytes", "set_aside"), [("64MiB", 0), ("64KiB", 1)])
def test_a_sampler_sets_aside_only_what_offloading_could_not_hold(tmp_path, max_offload_bytes, set_aside):
    sizes = [*((20 + row % 40, 4) for row in range(400)), (1000, 9)]
    frames, tokens = zip(*sizes, strict=True)
    data = loader(sizes, batch_sampler=MemoryBatchSampler(frames, tokens, shuffle=False, buffer_size=50))
    guard = {"max_offload_bytes": max_offload_bytes}
    stats = train(tmp_path, Deep(), "2MiB", guard, data, use_distributed_sampler=False)
    assert (stats.offloads, stats.skipped_examples) == (1 - set_aside, set_aside)
    assert stats.examples == len(sizes) - set_aside


class Checkpointed(Deep):
    def __init__(self, *, is_reentrant):
        super().__init__("contrastive", dropout=0.1, layers=24)
        for block in self.network.blocks:
            block.forward = lambda hidden, run=block.forward: checkpoint(run, hidden, use_reentrant=is_reentrant)


@pytest.mark.parametrize(
    ("make_model", "options"),
    [
        (lambda: Checkpointed(is_reentrant=False), {}),
        (lambda: Checkpointed(is_reentrant=True), {}),
        (lambda: Deep("contrastive", dropout=0.1), {"precision": "bf16-mixed"}),
        (lambda: Deep("contrastive", dropout=0.1), {"accumulate_grad_batches": 3}),
    ],
    ids=["checkpointing", "reentrant", "mixed_precision", "accumulation"],
)
@pytest.mark.one_in(2)
def test_beside_other_features(tmp_path, make_model, options):
    reference, model, stats = compare(tmp_path, make_model, share=0.7, **options)
    assert (stats.splits, stats.offloads) == (0, 1)
    assert_same_weights(model, reference, to_the_bit=True)


def test_a_layout_that_cannot_be_read(tmp_path):
    class Opens(Deep):
        def training_step(self, batch, batch_idx):
            return self.network(batch())

    data = DataLoader(
        Utterances(sizes_with_a_long_batch()), BATCH_SIZE, collate_fn=lambda items: lambda: collate(items)
    )
    reference, model, stats = compare(tmp_path, lambda: Opens(dropout=0.1), data=data)
    assert (stats.ooms, stats.offloads) == (1, 1)
    assert_same_weights(model, reference, to_the_bit=True)


class Adversarial(Deep):
    """From ``starts_at`` on, a discriminator with its own optimizer doubles what the generator's backward needs."""

    def __init__(self, starts_at=0):
        super().__init__(dropout=0.1)
        self.discriminator, self.starts_at = Network("ctc", dropout=0.1), starts_at
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        first, second = self.optimizers()
        is_on = batch_idx >= self.starts_at
        first.zero_grad()
        self.manual_backward(self.network(batch) - (self.discriminator(batch) if is_on else 0))
        first.step()
        if is_on:
            second.zero_grad()
            self.manual_backward(self.discriminator(batch))
            second.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.01) for part in (self.network, self.discriminator)]


class FetchesItsOwn(Deep):
    def training_step(self, dataloader_iter):
        return self.network(next(dataloader_iter)[0])


@pytest.mark.parametrize("make_model", [Adversarial, lambda: FetchesItsOwn(dropout=0.1)], ids=["manual", "iterator"])
def test_a_step_that_cannot_be_run_again_is_offloaded_ahead(tmp_path, make_model):
    reference, model, stats = compare(tmp_path, make_model)
    assert (stats.ooms, stats.offloads) == (0, 1)
    assert_same_weights(model, reference, to_the_bit=True)


def test_always_survives_an_oom_that_nothing_predicted(tmp_path, capsys):
    data, starts_late = loader([(60, 5)] * 4 * 24, 4), lambda: Adversarial(starts_at=22)
    reference, model, stats = compare(tmp_path, starts_late, share=0.7, guard={"offload": "always"}, data=data)
    assert stats.offloads == 2
    assert_same_weights(model, reference, to_the_bit=True)
    with pytest.raises(torch.OutOfMemoryError):
        compare(tmp_path, starts_late, share=0.7, data=data)
    assert 'offload="always"' in capsys.readouterr().out


def test_there_a_sampler_starts_small_and_grows_to_its_ceiling(tmp_path):
    class Sized(Adversarial):
        def on_train_batch_start(self, batch, batch_idx):
            self.sizes = [*getattr(self, "sizes", []), len(batch["ids"])]

    def sizes_under(limit):
        sizes, model = [(30, 4)] * 200, Sized(starts_at=10**6)
        data = loader(sizes, batch_sampler=MemoryBatchSampler(*zip(*sizes, strict=True), max_batch_size=16))
        stats = train(tmp_path, model, limit, {"offload": False}, data, use_distributed_sampler=False)
        assert (stats.ooms, sum(model.sizes)) == (0, 200)
        return model.sizes

    roomy = sizes_under("64MiB")
    assert (roomy[0], max(roomy)) == (1, 16)
    assert 4 < max(sizes_under("3MiB")) < 16


def test_raise_never_offloads(tmp_path):
    for make_model in (Deep, Adversarial):
        with pytest.raises(torch.OutOfMemoryError):
            compare(tmp_path, make_model, guard={"on_oom": "raise", "offload": "always"})


@pytest.mark.skipif(torch.__version__ < "2.7", reason="a saved tensor does not show its hook")
def test_a_step_that_is_not_at_risk_is_not_armed(tmp_path):
    class Looks(Adversarial):
        def training_step(self, batch, batch_idx):
            output = nn.Parameter(torch.ones(1)).exp()
            self.armed = [*getattr(self, "armed", []), output.grad_fn._raw_saved_result.unpack_hook is not None]
            super().training_step(batch, batch_idx)

    model = Looks()
    train(tmp_path, model, data=loader([*SHORT * LONG_AT, *[(90, 4)] * 6], 6))
    assert model.armed == [True, True, True, False, False, True]


def test_many_offloads_are_reported_with_their_cost(tmp_path):
    data = loader([*SHORT * 6, *[(100, 5), (90, 8), (80, 3)] * 2 * 24], 6)
    stats = train(tmp_path, Deep("contrastive", layers=6), "1MiB", data=data)
    (notice,) = [event for event in events(tmp_path, "notice") if event["kind"] == "many_offloads"]
    assert stats.offloads == 24
    assert "were offloaded" in notice["text"]
