"""Under every strategy, one rank meets a batch that does not fit, and both get the weights of an uncapped run.

On a GPU the two ranks use NCCL and share it.
"""

import random
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_reduce

from memguard import Guard, MemGuard
from tests.deep import (
    BATCH_SIZE,
    EXACT_LOSSES,
    INEXACT_LOSSES,
    LONG_AT,
    Block,
    Deep,
    Network,
    shard,
    sizes_with_a_long_batch,
    weights_of,
)
from tests.ranks import TIMEOUT, ddp_across_hosts, run_ranks
from tests.toy import collate, loader, pl, trainer

pytestmark = pytest.mark.slow

#: By device: the model's width, how much longer its batches are, and the memory of a roomy and a capped rank.
SCALES = {"cpu": (48, 1, 2**30, 3 * 2**20), "cuda": (512, 150, 24 * 2**30, 5 * 2**30)}


def data_of(rank, device):
    return loader(sizes_with_a_long_batch(seed=rank, scale=SCALES[device][1], is_long=rank == 1), BATCH_SIZE)


class KeepsItsWeights(Deep):
    def on_train_end(self):
        self.weights = weights_of(self)


def in_lightning(model_class=KeepsItsWeights, strategy=None, model=None, guard=None, **options):
    def run(rank, folder, device, limit):
        module = model_class(width=SCALES[device][0], **{"dropout": 0.1} | (model or {}))
        settings = ddp_across_hosts(device) | ({"strategy": strategy()} if strategy else {}) | options
        callback = MemGuard(memory_limit=limit, **(guard or {}))
        torch.manual_seed(rank)
        trainer(folder, callback, use_distributed_sampler=False, **settings).fit(module, data_of(rank, device))
        return module.weights, callback.stats

    return run


def plain_fsdp2(rank, folder, device, limit, **options):
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=TIMEOUT)
    network = Network(width=SCALES[device][0], dropout=0.1).to(device)
    shard(network, dist.device_mesh.init_device_mesh(device, (2,)))
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4)
    torch.manual_seed(rank)
    with Guard(network, optimizer, memory_limit=limit, dump_dir=folder, **options) as guard:
        for batch in data_of(rank, device):
            optimizer.zero_grad()
            guard.backward({name: value.to(device) for name, value in batch.items() if name != "ids"}, network)
            optimizer.step()
    return weights_of(network), guard.stats


class Sharded(KeepsItsWeights):
    def configure_model(self):
        shard(self.network, self.device_mesh["data_parallel"])


class CountsAllTokens(KeepsItsWeights):
    """Before and after the layers that need the memory."""

    def training_step(self, batch, batch_idx):
        tokens = batch["token_lens"].sum()
        everyones = self.all_gather(tokens).sum()
        loss = self.network(batch) * tokens / everyones
        return loss / self.trainer.strategy.reduce(loss.detach().clone())


class SyncsInBackward(KeepsItsWeights):
    def training_step(self, batch, batch_idx):
        return all_reduce(self.network(batch)).square()


class Manual(KeepsItsWeights):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.network(batch))
        self.optimizers().step()


def deepspeed(stage):
    return lambda: pl.strategies.DeepSpeedStrategy(
        stage=stage, allgather_bucket_size=10**7, reduce_bucket_size=10**7, timeout=TIMEOUT
    )


ANYWHERE = {
    "fsdp2": plain_fsdp2,
    "model_parallel": in_lightning(Sharded, lambda: pl.strategies.ModelParallelStrategy(2, 1, timeout=TIMEOUT)),
    "static_graph": in_lightning(strategy=lambda: pl.strategies.DDPStrategy(static_graph=True, timeout=TIMEOUT)),
    "batch_norm": in_lightning(model={"batch_norm": True}),
    "collectives_in_forward": in_lightning(CountsAllTokens),
    "collectives_in_backward": in_lightning(SyncsInBackward),
    "manual_optimization": in_lightning(Manual),
    "accumulation": in_lightning(accumulate_grad_batches=4),
    "host_alone": in_lightning(guard={"recompute": False}, accumulate_grad_batches=2),
}
ON_A_GPU = {
    "fsdp1": in_lightning(strategy=lambda: pl.strategies.FSDPStrategy(auto_wrap_policy={Block}, timeout=TIMEOUT)),
    "fsdp2_host_alone": partial(plain_fsdp2, recompute=False),
    "sync_batch_norm": in_lightning(model={"batch_norm": True}, sync_batchnorm=True),
    "deepspeed_2": in_lightning(strategy=deepspeed(2)),
    "deepspeed_3": in_lightning(strategy=deepspeed(3)),
}
RUNS = ANYWHERE | ON_A_GPU


def roomy_then_capped(rank, folder, name, device):
    _, _, roomy, capped = SCALES[device]
    return [RUNS[name](rank, folder, device, limit) for limit in (roomy, capped if rank == 1 else roomy)]


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "cpu") for name in ANYWHERE),
        *(pytest.param(name, "cuda", marks=pytest.mark.cuda) for name in ANYWHERE | ON_A_GPU),
    ],
)
def test_one_rank_is_rescued_and_no_bit_changes(tmp_path, name, device):
    if name.startswith("deepspeed"):
        pytest.importorskip("deepspeed")
    for rank, outcome in enumerate(run_ranks(roomy_then_capped, tmp_path, name, device, as_hosts=True)):
        (expected, roomy), (weights, capped) = outcome.value
        assert (roomy.offloads, roomy.recomputes, capped.splits) == (0, 0, 0)
        # ZeRO-3 has hooks on every layer.
        needs_host = "host_alone" in name or name in ("sync_batch_norm", "deepspeed_3")
        assert (capped.offloads if needs_host else capped.recomputes) == rank
        assert rank == 0 or roomy.peak_allocated_bytes > SCALES[device][3]
        assert torch.equal(weights, expected)


class Validates(KeepsItsWeights):
    def validation_step(self, batch, batch_idx):
        torch.empty(batch["features"].shape[:2].numel() * 5000, dtype=torch.uint8)
        self.all_gather(batch["feature_lens"].max())
        self.log("loss", self.network(batch), batch_size=int(batch["token_lens"].sum()), sync_dist=True)


def validate(rank, folder):
    results = []
    for limit in SCALES["cpu"][2:]:
        guard = MemGuard(memory_limit=limit)
        validator = trainer(folder, guard, use_distributed_sampler=False, **ddp_across_hosts("cpu"))
        results.append(validator.validate(Validates(), data_of(rank, "cpu"), verbose=False)[0]["loss"])
    return results, guard.stats.offloads


def test_a_validation_step_that_holds_a_collective(tmp_path):
    first, second = run_ranks(validate, tmp_path, as_hosts=True)
    for (expected, loss), _ in (first.value, second.value):
        assert loss == expected
    assert (first.value[1], second.value[1]) == (0, 1)


# The sweep.

#: How a batch is packed, and how the step unpacks it.
LAYOUTS = {
    "dict": (lambda batch: batch, lambda batch: batch),
    "tuple": (
        lambda batch: tuple(batch.values())[:4],
        lambda batch: dict(zip(("features", "feature_lens", "tokens", "token_lens"), batch, strict=True)),
    ),
    "unknown": (lambda batch: lambda: batch, lambda batch: batch()),
}
STRATEGIES = ("ddp", "accumulation", "static_graph", "fsdp2", "collectives")


def sweep_case(seed):
    rng = random.Random(seed)
    return {
        "loss": rng.choice(EXACT_LOSSES + INEXACT_LOSSES),
        "batch_norm": rng.random() < 0.2,
        "layout": rng.choice(list(LAYOUTS)),
        "strategy": STRATEGIES[seed % len(STRATEGIES)],
        "share": rng.uniform(0.25, 0.95),
        "guard": rng.choice([{}, {}, {"recompute": False}, {"recompute": False, "max_offload_bytes": "128KiB"}]),
    }


def sweep_run(rank, folder, case, limit):
    pack, unpack = LAYOUTS[case["layout"]]
    network, strategy = Network(case["loss"], layers=6, dropout=0.1, batch_norm=case["batch_norm"]), case["strategy"]
    model = network
    if strategy == "fsdp2":
        shard(network, dist.device_mesh.init_device_mesh("cpu", (2,)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(network, static_graph=strategy == "static_graph")

    def compute_loss(batch):
        loss = model(unpack(batch))
        if strategy == "collectives":
            dist.all_reduce(total := loss.detach().clone())
            return loss / total
        return loss

    optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
    data = data_of(rank, "cpu").dataset
    with Guard(model, optimizer, memory_limit=limit, dump_dir=folder, **case["guard"]) as guard:
        for index in range(LONG_AT - 1, LONG_AT + 2):
            guard.backward(pack(collate([data[index * BATCH_SIZE + row] for row in range(BATCH_SIZE)])), compute_loss)
            if strategy != "accumulation" or index != LONG_AT - 1:
                optimizer.step()
                optimizer.zero_grad()
    return weights_of(network), guard.stats


def sweep(rank, folder, case):
    dist.init_process_group("gloo", timeout=TIMEOUT)
    expected, roomy = sweep_run(rank, folder, case, 2**30)
    limit = int(case["share"] * roomy.peak_allocated_bytes) if rank == 1 else 2**30
    return expected, *sweep_run(rank, folder, case, limit)


@pytest.mark.parametrize("seed", range(15))
def test_every_run_equals_its_reference_or_stops_loudly_on_both_ranks(tmp_path, seed):
    case = sweep_case(seed)
    first, second = run_ranks(sweep, tmp_path, case, may_fail=True)
    if second.error:
        assert first.error
        assert "max_offload_bytes" in case["guard"], second.error
        assert re.search("Stopped: .* Raise max_offload_bytes.* Saved ", second.output)
        return
    expected, weights, stats = second.value
    assert stats.recomputes + stats.offloads > 0
    assert (stats.splits, stats.skipped_examples) == (0, 0)
    assert torch.equal(weights, expected)
