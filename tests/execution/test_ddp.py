"""Real gloo ranks go on in step when some of them run out of memory."""

import os
import random
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.data import DataLoader

from memguard import MemGuard, load_dump
from tests.ranks import ddp, run_ranks
from tests.toy import ROOMY, Spike, Toy, Utterances, collate, dumps, events, lengths, trainer, trying_every_batch

pytestmark = pytest.mark.slow

BATCHES, SIZE = 6, 6


@dataclass
class Case:
    #: (rank, batch index) -> where that batch fails while it has more than two examples.
    failures: dict = field(default_factory=dict)
    #: Example -> where it fails, even alone.
    unfit: dict = field(default_factory=dict)
    ddp: dict = field(default_factory=dict)
    accumulate: int = 1
    limits: tuple = (ROOMY, ROOMY)
    model: dict = field(default_factory=dict)
    model_class: type | None = None
    #: On CUDA, the ranks share the first GPU.
    accelerator: str = "cpu"


class Synced(Toy):
    """It has what DDP talks about: a buffer that feeds forward, synced logs, and if asked a branch that goes unused."""

    def __init__(self, has_branch=False, **options):
        super().__init__("token_mean", **options)
        self.register_buffer("offset", torch.zeros(()))
        self.branch = nn.Linear(8, 8) if has_branch else None
        self.never = nn.Linear(2, 2) if has_branch else None
        self.logged = []

    def training_step(self, batch, batch_idx):
        features = batch["features"] + self.offset
        if self.branch is not None and (batch_idx + self.global_rank) % 3 == 0:
            features = self.branch(features)
        loss = self.loss({**batch, "features": features})
        self.log("loss", loss, sync_dist=True, batch_size=len(batch["ids"]))
        self.log("examples", float(len(batch["ids"])), sync_dist=True, reduce_fx="sum")
        return loss

    def on_train_batch_end(self, *_):
        self.offset += 0.01 * (1 + self.global_rank)
        self.logged.append({name: float(value) for name, value in self.trainer.callback_metrics.items()})


def weights_of(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def batches_of(rank, without=()):
    first = rank * BATCHES * SIZE
    rows = [range(first + index * SIZE, first + (index + 1) * SIZE) for index in range(BATCHES)]
    return [[row for row in batch if row not in without] for batch in rows]


def train(rank, folder, case, *, guarded):
    def spike(batch):
        rows = [int(row) for row in batch["ids"]]
        place = next((case.unfit[row] for row in rows if row in case.unfit), None)
        place = place or (len(rows) > 2 and case.failures.get((rank, rows[0] // SIZE % BATCHES)))
        return (place, 2**31) if place else None

    sizes = lengths(2 * BATCHES * SIZE)
    for row in case.unfit:
        sizes[row] = (125, 26)
    model = (case.model_class or Synced)(spike=spike if guarded else None, **case.model)
    batches = batches_of(rank, without=() if guarded else case.unfit)
    guard = MemGuard(memory_limit=case.limits[rank])
    options = ddp(bucket_cap_mb=0.001, **case.ddp)
    if case.accelerator == "cuda":
        options = ddp(bucket_cap_mb=0.001, parallel_devices=[torch.device("cuda", 0)] * 2, **case.ddp)
        options |= {"accelerator": "cuda", "devices": "auto"}
    options |= {"accumulate_grad_batches": case.accumulate, "use_distributed_sampler": False}
    data = DataLoader(Utterances(sizes), batch_sampler=batches, collate_fn=collate)
    with trying_every_batch() if case.failures else nullcontext():
        trainer(folder, *[guard] * guarded, **options).fit(model, data)
    return {"weights": weights_of(model), "logged": model.logged, "stats": guard.stats}


def with_and_without(rank, folder, case):
    return train(rank, folder, case, guarded=False), train(rank, folder, case, guarded=True)


def guarded(rank, folder, case):
    return train(rank, folder, case, guarded=True)


def check(folder, case, *, is_exact=True):
    outcomes = run_ranks(with_and_without, folder, case)
    (reference, first), (_, second) = (outcome.value for outcome in outcomes)
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    if is_exact:
        assert not any("may be wrong" in outcome.output for outcome in outcomes)
        torch.testing.assert_close(first["weights"], reference["weights"], rtol=1e-6, atol=1e-7)
        for ours, theirs in zip(first["logged"], reference["logged"], strict=True):
            assert ours == pytest.approx(theirs, rel=1e-5)
    return outcomes, first["stats"], second["stats"]


def everywhere(rank):
    """A failure in each of the first two iterations, and at every place."""
    return {(rank, index): place for index, place in enumerate(["middle", "late", "forward", "early", "middle"])}


SET_UPS = {
    "plain": {},
    "accumulation": {"accumulate": 2},
    "long_accumulation": {"accumulate": 4},
    "bucket_views": {"ddp": {"gradient_as_bucket_view": True}, "accumulate": 2},
    "bucket_views_alone": {"ddp": {"gradient_as_bucket_view": True}},
    "unused": {"ddp": {"find_unused_parameters": True}, "model": {"has_branch": True}},
    "unused_views_accumulation": {
        "ddp": {"find_unused_parameters": True, "gradient_as_bucket_view": True},
        "model": {"has_branch": True},
        "accumulate": 3,
    },
    "checkpointing": {"model": {"checkpointing": "plain"}, "accumulate": 2},
    "comm_hook": {"ddp": {"ddp_comm_hook": default_hooks.allreduce_hook}},
}


def test_with_no_oom_the_weights_are_bit_identical(tmp_path):
    for outcome in run_ranks(with_and_without, tmp_path, Case(accumulate=2)):
        reference, ours = outcome.value
        torch.testing.assert_close(ours["weights"], reference["weights"], rtol=0, atol=0)


@pytest.mark.parametrize(("name", "rank"), [(name, index % 2) for index, name in enumerate(SET_UPS)])
@pytest.mark.one_in(2)
def test_one_rank_fails(tmp_path, name, rank):
    outcomes, *stats = check(tmp_path, Case(everywhere(rank), **SET_UPS[name]))
    assert stats[rank].ooms >= 4
    assert stats[1 - rank].ooms == 0
    assert {load_dump(path).incident.rank for path in dumps(tmp_path)} == {rank}
    assert f"rank {rank} ran out of memory in backward" in outcomes[rank].output
    assert "ran out" not in outcomes[1 - rank].output


@pytest.mark.parametrize("name", ["plain", "unused_views_accumulation"])
@pytest.mark.one_in(2)
def test_all_ranks_fail_at_different_places(tmp_path, name):
    others = {(1, index): place for index, place in enumerate(["forward", "middle", "late", "early", "forward"])}
    _, first, second = check(tmp_path, Case(everywhere(0) | others, **SET_UPS[name]))
    assert min(first.ooms, second.ooms) >= 4


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["plain", "unused_views_accumulation"])
def test_two_gloo_ranks_on_one_card(tmp_path, name):
    _, first, second = check(tmp_path, Case(everywhere(1), limits=("2GiB",) * 2, accelerator="cuda", **SET_UPS[name]))
    assert (first.ooms, second.ooms >= 4) == (0, True)


@pytest.mark.parametrize(
    "devices",
    [pytest.param(2, marks=[pytest.mark.slow, pytest.mark.costly]), pytest.param(1, marks=pytest.mark.cuda, id="nccl")],
)
def test_the_script_with_which_users_check_their_machine(devices):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | ({"CUDA_VISIBLE_DEVICES": ""} if devices == 2 else {})
    command = [sys.executable, Path(__file__).parents[2] / "examples/check_ddp.py", f"--devices={devices}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200, check=False)
    assert f"PASSED on {devices} {'gloo' if devices == 2 else 'nccl'} ranks" in done.stdout, done.stdout + done.stderr
    assert "ran out of memory in backward" in done.stdout


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.one_in(2)
def test_a_sweep_of_memory_caps(tmp_path, seed):
    rng = random.Random(seed)
    limits = tuple(int(rng.uniform(1.8, 5.0) * 2**20) for _ in range(2))
    _, first, second = check(tmp_path, Case(limits=limits, **SET_UPS[rng.choice(list(SET_UPS))]))
    assert first.splits + second.splits > 0


@pytest.mark.parametrize("place", ["forward", "middle"])
@pytest.mark.parametrize("name", ["plain", "unused_views_accumulation"])
@pytest.mark.one_in(3)
def test_a_rank_skips_an_unfit_example(tmp_path, name, place):
    unfit = {BATCHES * SIZE + 1: place, BATCHES * SIZE + 2 * SIZE + 4: place}
    is_mixed = place == "middle" and name == "plain"
    outcomes, first, second = check(tmp_path, Case(unfit=unfit, **SET_UPS[name]), is_exact=not is_mixed)
    assert (first.skipped_examples, second.skipped_examples) == (0, 2)
    skipped = [example["id"] for event in events(tmp_path, "skip", rank=1) for example in event["examples"]]
    assert skipped == [str(row) for row in unfit]
    # In a syncing backward the joiner's gradient had been sent by then, and the user is told so.
    assert ("already gone to other ranks" in outcomes[1].output) is is_mixed


def skips_whole_batches(rank, folder, unfit_index, model_class=Synced):
    sizes = [(50, 5)] * 8
    sizes[4 + unfit_index] = (500, 50)
    model, guard = model_class(), MemGuard(memory_limit="2MiB")
    batches = [[4 * rank + index] for index in range(4)]
    fitter = trainer(folder, guard, **ddp(), use_distributed_sampler=False)
    fitter.fit(model, DataLoader(Utterances(sizes), batch_sampler=batches, collate_fn=collate))
    return weights_of(model), model.times_trained[:8].tolist(), model.logged


def test_a_rank_whose_whole_batch_is_unfit_keeps_in_step(tmp_path):
    first, second = (outcome.value for outcome in run_ranks(skips_whole_batches, tmp_path, 2))
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)
    assert first[1] == [1, 1, 1, 1, 1, 1, 0, 1]
    assert [logged["examples"] for logged in first[2]] == [2, 2, 1, 2]


def test_but_stops_if_it_is_the_first(tmp_path):
    outcomes = run_ranks(skips_whole_batches, tmp_path, 0, may_fail=True)
    assert "Stopping rather than risk a hang" in outcomes[1].error
    assert outcomes[0].error


class LogsNowAndThen(Synced):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if batch_idx % 2 == 0:
            self.log("extra", loss, sync_dist=True)
        return loss


def test_or_if_the_step_syncs_other_values_at_other_steps(tmp_path):
    outcomes = run_ranks(skips_whole_batches, tmp_path, 2, LogsNowAndThen, may_fail=True)
    assert "syncs different values at different steps" in outcomes[1].error
    assert outcomes[0].error


class UnfrozenLater(Synced):
    """DDP is made between ``setup`` and ``on_fit_start``, and reduces what was trained then."""

    def on_fit_start(self):
        self.block.requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        self.block.requires_grad_(batch_idx >= 2)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.one_in(2)
def test_layers_that_are_frozen_after_ddp_was_made_and_unfrozen_later(tmp_path, accumulate):
    options = {"ddp": {"find_unused_parameters": True}, "accumulate": accumulate, "model_class": UnfrozenLater}
    _, _, second = check(tmp_path, Case({(1, 2): "late", (1, 3): "middle"}, **options))
    assert second.ooms >= 2


def test_a_recovery_stops_all_ranks_if_layers_were_unfrozen_inside_its_accumulation(tmp_path):
    options = {"ddp": {"find_unused_parameters": True}, "accumulate": 4, "model_class": UnfrozenLater}
    outcomes = run_ranks(guarded, tmp_path, Case({(1, 2): "late"}, **options), may_fail=True)
    assert "Under DDP, do that only between updates" in outcomes[1].error
    assert outcomes[0].error


class Listed(Synced):
    def __init__(self, **options):
        super().__init__(**options)
        self.scale = nn.Parameter(torch.ones(8))
        self.plain_list = [self.scale]
        self.scale.register_hook(lambda gradient: gradient * 3)

    def loss(self, batch):
        return super().loss({**batch, "features": batch["features"] * self.plain_list[0]})


def test_parameters_in_a_plain_list_and_with_hooks(tmp_path):
    _, first, _ = check(tmp_path, Case(everywhere(0), model_class=Listed))
    assert first.ooms >= 4


class Closed(Synced):
    def __init__(self, **options):
        super().__init__(**options)
        scale = self.scale = nn.Parameter(torch.ones(8))
        self.scaled = lambda features: features * scale

    def loss(self, batch):
        return super().loss({**batch, "features": self.scaled(batch["features"])})


class NeedsInputGradient(Synced):
    def loss(self, batch):
        size = 2**31 * (self.global_rank == 1 and len(batch["ids"]) > 2)
        features = Spike.apply(batch["features"].detach().requires_grad_(), 0, size)
        return super().loss({**batch, "features": features})


class Gathers(Synced):
    def loss(self, batch):
        self.all_gather(torch.ones(1))
        return super().loss(batch)


class GathersInAHook(Synced):
    def on_before_backward(self, loss):
        self.all_gather(loss.detach())


class GathersInAGroup(Synced):
    def on_train_start(self):
        self.group = torch.distributed.new_group()

    def loss(self, batch):
        torch.distributed.all_reduce(torch.ones(1), group=self.group)
        return super().loss(batch)


def hungry_hook(state, bucket):
    if torch.distributed.get_rank() == 1 and bucket.index() == 1:
        torch.empty(2**31, dtype=torch.uint8)
    return default_hooks.allreduce_hook(state, bucket)


class HooksItself(Synced):
    def on_fit_start(self):
        self.trainer.strategy.model.register_comm_hook(None, hungry_hook)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (Case({(1, 2): "middle"}, model_class=Closed), "such as a closure"),
        (Case(model_class=NeedsInputGradient), "after the last gradient"),
        (Case(model_class=HooksItself), "inside DDP's all-reduce"),
        (Case({(1, 2): "forward"}, model_class=Gathers), "holds a collective"),
        (Case({(1, 0): "forward"}, model_class=Gathers), "holds a collective"),
        (Case({(1, 2): "forward"}, model_class=GathersInAHook), "holds a collective"),
        (Case({(1, 0): "forward"}, model_class=GathersInAHook), "holds a collective"),
        (Case({(1, 2): "forward"}, model_class=GathersInAGroup), "holds a collective"),
        (Case({(1, 2): "middle"}, ddp={"static_graph": True}, model={"checkpointing": "reentrant"}), "static_graph"),
    ],
)
def test_what_cannot_be_recovered_stops_loudly(tmp_path, case, words):
    outcomes = run_ranks(guarded, tmp_path, case, may_fail=True)
    assert all(outcome.error for outcome in outcomes)
    assert words in outcomes[1].error + outcomes[1].output
    assert "rank 1 stopped the run: " in outcomes[0].output
    assert [load_dump(path).incident.rank for path in dumps(tmp_path)] == [1]


class Validates(Synced):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True, batch_size=len(batch["ids"]))


def validates(rank, folder):
    results = []
    for most in (100, 2):
        model = Validates(spike=lambda b, most=most: ("forward", 2**31) if rank and len(b["ids"]) > most else None)
        data = DataLoader(Utterances(lengths(72)), batch_sampler=batches_of(rank), collate_fn=collate)
        fitter = trainer(folder, MemGuard(memory_limit=ROOMY), **ddp(), use_distributed_sampler=False, max_epochs=2)
        fitter.fit(model, data, data)
        results.append(float(fitter.callback_metrics["val_loss"]))
    return results


def test_one_rank_fails_in_validation(tmp_path):
    for outcome in run_ranks(validates, tmp_path):
        assert outcome.value[1] == pytest.approx(outcome.value[0], rel=1e-5)
    assert "validate" in {event["stage"] for event in events(tmp_path, "oom", rank=1)}


def fails_on_rank_one(batch):
    return ("middle", 2**31) if torch.distributed.get_rank() == 1 and len(batch["ids"]) > 2 else None


@pytest.mark.slow
def test_ddp_spawn(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    weights = []
    for spike, strategy in ((None, "ddp_fork"), (fails_on_rank_one, "ddp_spawn")):
        model = Toy("token_mean", spike=spike)
        fitter = trainer(tmp_path, MemGuard(memory_limit=ROOMY), strategy=strategy, devices=2)
        fitter.fit(model, DataLoader(Utterances(lengths(24)), batch_size=6, collate_fn=collate))
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=1e-6, atol=1e-7)
    assert len(events(tmp_path, "oom", rank=1)) > 0
