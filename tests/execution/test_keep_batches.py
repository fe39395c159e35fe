"""With ``keep_batches`` every batch is one batch to the optimizer, in micro-batches that memguard chooses."""

import re
from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from memguard import Guard, MemGuard, MemGuardError, split_batch, whole_batch
from tests.deep import EXACT_LOSSES, INEXACT_LOSSES, Deep, Network, assert_same_weights, shard, train, weights_of
from tests.ranks import TIMEOUT, ddp, run_ranks
from tests.toy import Spike, dumps, events, lengths, loader, pl, trainer

KEEP, REPEATABLE = {"keep_batches": True}, {"keep_batches": "repeatable"}
SIZE = 24


def data(batches=4, seed=0, size=SIZE, **options):
    return loader(lengths(batches * size, seed, frames=(10, 100), tokens_a_frame=(0.05, 0.3)), size, **options)


def small(loss="attention", cls=Deep, **options):
    return cls(loss, layers=3, **options)


class Watched(Deep):
    """``trained`` has, for each batch, the shapes that had a backward."""

    def on_train_batch_start(self, batch, batch_idx):
        self.trained = [*getattr(self, "trained", []), []]

    def training_step(self, batch, batch_idx):
        self.shape = (*batch["features"].shape[:2], batch["tokens"].shape[1])
        return super().training_step(batch, batch_idx)

    def backward(self, loss):
        super().backward(loss)
        self.trained[-1].append(self.shape)


@pytest.mark.parametrize(("loss", "limit"), list(zip(EXACT_LOSSES, ["700KiB", "1MiB", "2MiB", "64MiB"], strict=True)))
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.one_in(3)
def test_the_weights_are_an_unguarded_runs_with_no_oom_dump_or_notice(tmp_path, loss, limit, accumulate):
    reference, model = small(loss), small(loss)
    train(tmp_path, reference, None, data=data(), accumulate_grad_batches=accumulate)
    stats = train(tmp_path, model, limit, KEEP, data(), accumulate_grad_batches=accumulate)
    assert_same_weights(model, reference, to_the_bit=False)
    assert (stats.ooms, stats.offloads, stats.examples) == (0, 0, 4 * SIZE)
    assert stats.microbatches == sum(step["pieces"] for step in events(tmp_path, "step")) > 4
    assert (dumps(tmp_path), events(tmp_path, "notice")) == ([], [])


def test_micro_batches_grow_to_the_budget_and_show_in_the_metrics(tmp_path):
    model, logger = small(cls=Watched), pl.loggers.CSVLogger(tmp_path)
    train(tmp_path, model, "2MiB", REPEATABLE, data(7, size=64), logger=logger, log_every_n_steps=1)
    shares = [step["batch_peak_bytes"] / 2**21 for step in events(tmp_path, "step")]
    assert shares[0] < 0.3
    assert 0.65 < min(shares[-3:]) <= max(shares) <= 0.86
    assert all(sum(size for size, _, _ in shapes) == 64 for shapes in model.trained)
    header, *rows = (
        line.split(",") for line in (tmp_path / "lightning_logs/version_0/metrics.csv").read_text().split()
    )
    counts = [float(row[header.index("memguard/microbatches")]) for row in rows]
    assert counts == [len(shapes) for shapes in model.trained]


def test_like_examples_go_together_and_a_batch_that_is_fastest_whole_runs_whole(tmp_path):
    model = small(cls=Watched)
    train(tmp_path, model, "8MiB", REPEATABLE, loader([*[(40, 4)] * 16 * 4, *[(30, 4)] * 15, (1200, 4)], 16))
    assert model.trained[3] == [(16, 40, 4)]
    assert sorted(model.trained[4]) == [(1, 1200, 4), (15, 30, 4)]


@pytest.mark.parametrize("is_torchs_mode", [False, True])
@pytest.mark.one_in(2)
def test_repeatable_cuts_do_not_depend_on_timing(tmp_path, monkeypatch, is_torchs_mode):
    models, generator = [small(cls=Watched, dropout=0.1) for _ in range(2)], torch.Generator().manual_seed(0)
    noise = iter(torch.rand(10**4, generator=generator).pow(8).tolist())
    monkeypatch.setattr("memguard.memory.cpu._Stopwatch.seconds", lambda _: next(noise))
    try:
        for model in models:
            train(
                tmp_path, model, "2MiB", KEEP if is_torchs_mode else REPEATABLE, data(5), deterministic=is_torchs_mode
            )
    finally:
        torch.use_deterministic_algorithms(False)
    assert models[0].trained == models[1].trained
    assert_same_weights(*models, to_the_bit=True)


@pytest.mark.parametrize("loss", INEXACT_LOSSES)
def test_a_loss_that_cannot_be_cut_stops_the_run_at_the_start(tmp_path, loss):
    model = small(loss)
    with pytest.raises(MemGuardError, match=r"% off in network\.\w+.*whole_batch"):
        train(tmp_path, model, "64MiB", KEEP, data())
    assert_same_weights(model, small(loss), to_the_bit=True)


def test_a_loss_that_becomes_so_is_announced_and_then_stops_the_run(tmp_path, capsys):
    class WarmsUp(Deep):
        def training_step(self, batch, batch_idx):
            self.network.loss_name = "ctc" if batch_idx < 3 else "ctc_and_attention"
            return super().training_step(batch, batch_idx)

    with pytest.raises(MemGuardError, match="the loss has changed"):
        train(tmp_path, small("ctc_and_attention", WarmsUp), "1MiB", KEEP, data(8))
    assert re.search(r"gradient is approximate: .*% off in", capsys.readouterr().out)


class TwoTerms(Deep):
    def training_step(self, batch, batch_idx):
        network, whole = self.network, whole_batch(batch)
        network.loss_name = "ctc_sum"
        ctc = network(batch) / len(whole["ids"])
        network.loss_name = "attention"
        return ctc + network(batch) * batch["token_lens"].sum() / whole["token_lens"].sum()


@pytest.mark.parametrize("guard", [KEEP, {}])
def test_terms_that_are_divided_by_the_whole_batchs_counts_are_exact(tmp_path, guard):
    reference, model = (small("ctc_and_attention", TwoTerms) for _ in range(2))
    train(tmp_path, reference, None, data=data(2))
    stats = train(tmp_path, model, "2MiB", guard, data(2))
    assert (stats.splits, stats.offloads) == (2, 0)
    assert_same_weights(model, reference, to_the_bit=False)


def test_batch_norm_is_named_once_and_never_gets_one_row(tmp_path):
    model = small(cls=Watched, batch_norm=True)
    train(tmp_path, model, "2MiB", KEEP, data())
    assert [notice["kind"] for notice in events(tmp_path, "notice")] == ["keep_batch_norm"]
    assert min(size for shapes in model.trained for size, _, _ in shapes) >= 2


def test_an_example_too_long_for_the_gpu_is_offloaded_with_no_oom(tmp_path):
    sizes = [*lengths(4 * 8, frames=(10, 100)), (30, 3), (1000, 9), (40, 4)]
    reference, model = Deep(), Deep()
    train(tmp_path, reference, None, data=loader(sizes))
    stats = train(tmp_path, model, "3MiB", KEEP, loader(sizes))
    assert (stats.ooms, stats.offloads) == (0, 1)
    assert_same_weights(model, reference, to_the_bit=False)


def test_the_users_own_split_fn(tmp_path):
    reference, model = small(), small()
    train(tmp_path, reference, None, data=data())
    assert train(tmp_path, model, "1MiB", KEEP | {"split_fn": split_batch}, data()).ooms == 0
    assert_same_weights(model, reference, to_the_bit=False)


def test_what_it_cannot_run_is_refused(tmp_path):
    class Clears(Deep):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            return super().training_step(batch, batch_idx)

    manual = small()
    manual.automatic_optimization = False
    for model, words in ((manual, "manual optimization"), (small(cls=Clears), "clears or changes gradients")):
        with pytest.raises(MemGuardError, match=f"keep_batches cannot .*{words}"):
            train(tmp_path, model, "1MiB", KEEP, data())
    with pytest.raises(ValueError, match="'true', 'false', 'repeatable'"):
        MemGuard(keep_batches="always")


@pytest.mark.parametrize("is_edited", [False, True])
def test_lengths_are_read_from_the_hosts_copy_unless_the_batch_has_changed_since(tmp_path, is_edited):
    class Moves(Deep):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return {name: value.to(device, copy=True) if name != "ids" else value for name, value in batch.items()}

        def on_train_batch_start(self, batch, batch_idx):
            if is_edited:
                batch["feature_lens"].fill_(batch["features"].shape[1])
                batch["features"].add_(1)

    reference, model = small(cls=Moves), small(cls=Moves)
    train(tmp_path, reference, None, data=data(2))
    train(tmp_path, model, "1MiB", KEEP, data(2))
    assert_same_weights(model, reference, to_the_bit=False)


@pytest.mark.cuda
def test_no_usual_step_waits_for_the_gpu(tmp_path):
    class Strict(Watched):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            # The gradient check, which waits, runs at the batches 1, 2, 4, 8 and 16.
            torch.cuda.set_sync_debug_mode("error" if 8 <= self.global_step < 14 else "default")
            return batch

    reference, model = small(width=256), small(cls=Strict, width=256)
    batches = loader(lengths(15 * 64, frames=(500, 5000), tokens_a_frame=(0.002, 0.006)), 64, pin_memory=True)
    train(tmp_path, reference, None, data=batches, accelerator="cuda")
    try:
        stats = train(tmp_path, model, "2GiB", KEEP, batches, accelerator="cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (stats.ooms, stats.splits) == (0, 15)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-6)


# Two ranks, whose memory and batches differ.


def on_two_ranks(rank, folder, strategy, limit, device):
    model = network = Network(layers=3).to(device)
    if strategy == "fsdp2":
        shard(network, dist.device_mesh.init_device_mesh(device, (2,)))
    else:
        model = nn.parallel.DistributedDataParallel(network, bucket_cap_mb=0.001)

    def compute_loss(batch):
        loss = model(batch)
        if strategy == "collectives" or (strategy == "late_collectives" and index == 2):
            dist.all_reduce(everyones := whole_batch(batch)["token_lens"].sum())
            return loss * everyones / 300 if strategy == "collectives" else loss
        return loss

    optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
    guard = Guard(model, optimizer, memory_limit=limit, dump_dir=folder, **REPEATABLE) if limit else None
    with guard or nullcontext():
        for index, batch in enumerate(data(4, seed=rank)):
            size = 1 if (rank, index) == (0, 1) else SIZE
            batch = {name: value[:size].to(device) for name, value in batch.items() if name != "ids"}
            guard.backward(batch, compute_loss) if guard else compute_loss(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(network), guard and guard.stats


def unguarded_then_kept(rank, folder, strategy, device):
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=TIMEOUT)
    limits = ("16GiB", "4GiB") if device == "cuda" else ("64MiB", "1MiB")
    return [on_two_ranks(rank, folder, strategy, limit, device) for limit in (None, limits[rank])]


@pytest.mark.parametrize(
    ("strategy", "device"),
    [
        *((strategy, "cpu") for strategy in ("ddp", "collectives", "late_collectives")),
        ("fsdp2", "cpu"),
        pytest.param("fsdp2", "cuda", marks=pytest.mark.cuda),
    ],
)
def test_two_ranks_get_the_weights_of_an_unguarded_run(tmp_path, strategy, device):
    for outcome in run_ranks(unguarded_then_kept, tmp_path, strategy, device, as_hosts=True):
        (expected, _), (weights, stats) = outcome.value
        assert (stats.ooms, stats.splits > 0) == (0, True)
        torch.testing.assert_close(weights, expected, rtol=1e-5, atol=1e-7)


class Reduces(Watched):
    """Rank 1 fails once in the backward of each of two batches: in its first micro-batch, and in its last."""

    def on_fit_start(self):
        def hook(state, bucket):
            self.trained[-1].append("sent")
            return allreduce_hook(state, bucket)

        self.trainer.strategy.model.register_comm_hook(None, hook)
        self.failed = set()

    def backward(self, loss):
        done = sum(shape[0] for shape in self.trained[-1] if shape != "sent")
        is_due = {2: done == 0, 3: done + self.shape[0] == SIZE}.get(self.global_step)
        if is_due and self.is_guarded and self.global_rank == 1 and self.global_step not in self.failed:
            self.failed.add(self.global_step)
            with self.network.front.weight.register_hook(lambda gradient: gradient + torch.empty(2**31)[0]):
                loss.backward()
        super().backward(loss)


def overlaps_and_recovers(rank, folder):
    models = [small(cls=Reduces), small(cls=Reduces)]
    for model, callbacks in zip(models, ([], [MemGuard(memory_limit="1MiB", **REPEATABLE)]), strict=True):
        model.is_guarded = bool(callbacks)
        fitter = trainer(folder, *callbacks, **ddp(bucket_cap_mb=0.001), use_distributed_sampler=False)
        fitter.fit(model, data(5, seed=rank))
    return [weights_of(model) for model in models], models[1].trained, callbacks[0].stats.ooms


def test_ddp_sends_gradients_during_the_last_backward_and_survives_an_oom_in_it(tmp_path):
    for rank, outcome in enumerate(run_ranks(overlaps_and_recovers, tmp_path)):
        (expected, weights), trained, ooms = outcome.value
        torch.testing.assert_close(weights, expected, rtol=1e-5, atol=1e-7)
        assert ooms == 2 * rank
        is_sent = [each == "sent" for each in trained[4]]
        assert is_sent[-2:] == [True, False]
        assert sum(a != b for a, b in pairwise(is_sent)) == 2


def test_a_peak_that_hides_the_growth_of_small_micro_batches_leads_to_no_oom(tmp_path):
    class Plateau(Watched):
        def training_step(self, batch, batch_idx):
            features = Spike.apply(batch["features"].requires_grad_(), 0, 2**20)  # When all else has been freed.
            return super().training_step({**batch, "features": features}, batch_idx)

    sizes = [*lengths(12 * 4, frames=(10, 40)), *lengths(6 * 128, frames=(10, 40))]
    batches = [*torch.arange(48).view(12, 4).tolist(), *torch.arange(48, len(sizes)).view(6, 128).tolist()]
    model = small(cls=Plateau)
    assert train(tmp_path, model, "2MiB", REPEATABLE, loader(sizes, batch_sampler=batches)).ooms == 0
    assert max(model.trained[-1])[0] >= 16


class Tasks(Deep):
    def training_step(self, batch, batch_idx):
        self.network.loss_name = "ctc_sum" if batch_idx % 3 == 2 else "attention"
        return super().training_step(batch, batch_idx)


class ZeroHead(Deep):
    """Dropout changes its gradient, and not yet its loss."""

    def __init__(self, *args, **options):
        super().__init__(*args, dropout=0.1, **options)
        nn.init.zeros_(self.network.decoder.weight)


class RampsUp(Deep):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * min(batch_idx, 1)


class Dithers(Deep):
    def training_step(self, batch, batch_idx):
        return self.network({**batch, "features": batch["features"] + 0.05 * torch.randn_like(batch["features"])})


class AddsATermInTraining(Dithers):
    def training_step(self, batch, batch_idx):
        self.network.loss_name = "ctc_and_attention" if self.training else "attention"
        return super().training_step(batch, batch_idx)


class CountsItsSteps(Deep):
    calls = 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        return super().training_step(batch, batch_idx) * min(self.calls / 20, 1)


@pytest.mark.parametrize("guard", [KEEP, {}])
def test_a_task_that_comes_between_two_checks_is_checked_too(tmp_path, guard):
    reference, model = (small("ctc_and_attention", Tasks) for _ in range(2))
    train(tmp_path, reference, None, data=data(6, size=8))
    assert train(tmp_path, model, "640KiB", guard, data(6, size=8)).splits == 6
    assert_same_weights(model, reference, to_the_bit=False)


@pytest.mark.parametrize("cls", [ZeroHead, RampsUp, Dithers])
def test_healthy_oddities_do_not_stop_the_run(tmp_path, cls):
    assert train(tmp_path, small(cls=cls), "1MiB", KEEP, data(2, size=8)).steps == 2


@pytest.mark.parametrize(
    ("cls", "words"), [(AddsATermInTraining, "% off in"), (CountsItsSteps, "one call to the next")]
)
def test_what_hides_behind_noise_or_a_counter_stops_it_unless_the_error_is_accepted(tmp_path, capsys, cls, words):
    with pytest.raises(MemGuardError, match=words):
        train(tmp_path, small("ctc_and_attention", cls), "1MiB", KEEP, data(2, size=8))
    train(tmp_path, small("ctc_and_attention", cls), "1MiB", KEEP | {"on_oom": "split"}, data(2, size=8))
    assert re.search(f"gradient is approximate: .*{words}", capsys.readouterr().out)


def test_each_example_gets_augmentation_of_its_own(tmp_path):
    class Augments(Watched):
        def training_step(self, batch, batch_idx):
            self.gains = np.random.rand(len(batch["ids"])).tolist()
            return super().training_step(batch, batch_idx)

        def backward(self, loss):
            super().backward(loss)
            gains.extend(self.gains)

    gains = []
    train(tmp_path, small(cls=Augments), "1MiB", KEEP, loader([(50, 5)] * 16))
    assert len(set(gains)) == len(gains) == 16


def test_a_micro_batch_whose_loss_is_not_finite_is_named(tmp_path, capsys):
    class DividesByZero(Deep):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) / (batch["ids"] != ["1"])

    guard = KEEP | {"loss_reduction": "mean"}
    train(tmp_path, small(cls=DividesByZero), "1MiB", guard, loader([(50, 5)] * 4))
    assert "micro-batches is not finite" in capsys.readouterr().out


class HeadForShortAudio(Network):
    def __init__(self):
        super().__init__(layers=1)
        self.head = nn.Linear(8, 1)

    def forward(self, batch):
        short = batch["features"][batch["feature_lens"] < 20, 0]
        loss = super().forward(batch) * batch["token_lens"].sum()
        return loss + self.head(short).square().sum() if len(short) else loss


def branches(rank, folder, strategy):
    dist.init_process_group("gloo", timeout=TIMEOUT)
    weights, batch = [], next(iter(loader([(15, 2), (16, 3), *lengths(6, rank, (60, 100))])))
    for is_guarded in (False, True):
        model = nn.parallel.DistributedDataParallel(HeadForShortAudio())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        guard = Guard(model, optimizer, memory_limit="1MiB", dump_dir=folder, **REPEATABLE) if is_guarded else None

        def compute_loss(batch, model=model):
            return model(batch) / (len(batch["ids"]) ** 0.5 if strategy == "fails" and rank == 1 else 1)

        with guard or nullcontext(), model.join(enable=strategy == "join"):
            for _ in range(2):
                optimizer.zero_grad()
                guard.backward(batch, compute_loss) if guard else compute_loss(batch).backward()
                optimizer.step()
        weights.append(weights_of(model))
    return weights


def test_ddp_finishes_although_the_last_micro_batch_misses_a_branch(tmp_path):
    for outcome in run_ranks(branches, tmp_path, "ddp"):
        torch.testing.assert_close(*outcome.value, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(("strategy", "words"), [("join", ["join()"] * 2), ("fails", ["another rank", "% off in"])])
def test_every_rank_stops_with_the_reason(tmp_path, strategy, words):
    for outcome, expected in zip(run_ranks(branches, tmp_path, strategy, may_fail=True), words, strict=True):
        assert expected in outcome.error
