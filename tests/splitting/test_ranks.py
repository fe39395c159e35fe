"""Two ranks whose memory and batches differ get the weights of an unguarded run, and never wait in vain."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from memguard import Guard, MemGuard, whole_batch
from tests.deep import Deep, Network, shard, weights_of
from tests.ranks import TIMEOUT, ddp, run_ranks
from tests.splitting.parts import KEEP, SIZE, batches
from tests.toy import lengths, loader, trainer


class Model(Network):
    def __init__(self, case):
        super().__init__(layers=3, batch_norm="norm" in case)
        self.register_buffer("constant", torch.ones(()))
        self.sync_max_audio_length, self.case = case == "nemo", case
        self.head = nn.Linear(8, 1) if "branch" in case or "unused" in case else None

    def update_max_seq_length(self, length):
        dist.all_reduce(torch.tensor(length), op=dist.ReduceOp.MAX)

    def forward(self, batch, index):
        case = self.case
        if case == "nemo":
            self.update_max_seq_length(batch["features"].shape[1])
        if "heavy" in case:  # Or a batch is fastest whole on a GPU. It needs 4.7 GiB there, and 19 MiB on the CPU.
            features = batch["features"]
            features.new_empty(features[..., 0].numel() * (2**19 if features.is_cuda else 2**11))
        loss = super().forward(batch)
        if "changes" in case and (index, dist.get_rank()) == (2, 1):
            return loss.square()
        if "later term" in case and (index, dist.get_rank()) == (1, 1):  # For the shortest row.
            is_shortest = batch["feature_lens"].min() == whole_batch(batch)["feature_lens"].min()
            return loss + loss * ("weightless" not in case) if is_shortest else loss
        if "collective" in case and (index == 2 or "late" not in case):
            dist.all_reduce(everyones := whole_batch(batch)["token_lens"].sum())
            return loss * everyones / 300
        if "branch" in case:
            long = batch["features"][batch["feature_lens"] == whole_batch(batch)["feature_lens"].max(), 0]
            loss = loss * batch["token_lens"].sum() / 100
            return loss + self.head(long).square().sum() if len(long) else loss
        return loss


def train(rank, folder, case, limit, device):
    model = network = Model(case).to(device)
    if "fsdp2" in case:
        shard(network, dist.device_mesh.init_device_mesh(device, (2,)))
    else:
        options = {"find_unused_parameters": "unused" in case, "static_graph": case == "static"}
        model = nn.parallel.DistributedDataParallel(network, bucket_cap_mb=0.001, **options)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01, weight_decay=0.1)
    guard = Guard(model, optimizer, memory_limit=limit, dump_dir=folder, **KEEP) if limit else None
    with guard or nullcontext(), model.join() if case == "join" else nullcontext():
        for index, batch in enumerate(batches(4, seed=rank)):
            size = 1 if (rank, index) == (0, 1) else SIZE
            batch = {name: value[:size].to(device) for name, value in batch.items() if name != "ids"}
            is_update = "accumulation" not in case or index % 2 == 1
            if "fsdp2" in case:
                network.set_requires_gradient_sync(is_update)
            if "evaluation" in case:
                with torch.no_grad():
                    model(batch, index)
            with nullcontext() if is_update or "fsdp2" in case else model.no_sync():
                step = lambda batch, index=index: model(batch, index)  # noqa: E731
                guard.backward(batch, step) if guard else step(batch).backward()
            if is_update:
                optimizer.step()
                optimizer.zero_grad()
    return weights_of(network), guard and guard.stats.splits


def unguarded_then_kept(rank, folder, cases, device):
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=TIMEOUT)
    limits = ("16GiB", "4GiB") if device == "cuda" else ("64MiB", "1MiB")
    limits = ("64MiB", "16MiB") if (device, cases) == ("cpu", HEAVY) else limits
    return {case: [train(rank, folder, case, limit, device) for limit in (None, limits[rank])] for case in cases}


#: How many of its four batches the rank with less memory splits.
DDP = {"plain": 4, "accumulation": 4, "branch": 4, "unused": 4, "nemo": 4, "changes": 2, "late collective": 3}
DDP |= {"later term": 1, "later term accumulation": 1, "later term unused": 1, "weightless later term": 4}
WHOLE = {"collective": 0, "norm": 0, "static": 0, "join": 0}
FSDP2 = {"fsdp2": 4, "fsdp2 accumulation": 4, "fsdp2 evaluation": 4, "fsdp2 late collective": 3, "fsdp2 changes": 2}
FSDP2 |= {"fsdp2 later term": 1, "fsdp2 later term accumulation": 1, "fsdp2 weightless later term": 4}
FSDP2_WHOLE = {"fsdp2 collective": 0, "fsdp2 norm": 0}
HEAVY = {"heavy": 4, "heavy fsdp2 accumulation": 4}


@pytest.mark.parametrize(
    ("cases", "device"),
    [
        *((cases, "cpu") for cases in (DDP, WHOLE, FSDP2, FSDP2_WHOLE, HEAVY)),
        pytest.param(HEAVY, "cuda", marks=pytest.mark.cuda),
    ],
)
def test_two_ranks_get_the_weights_of_an_unguarded_run(tmp_path, cases, device):
    outcomes = run_ranks(unguarded_then_kept, tmp_path, cases, device, as_hosts=True)
    for case in cases:
        for (expected, _), (weights, _) in (outcome.value[case] for outcome in outcomes):
            torch.testing.assert_close(weights, expected, rtol=1e-5, atol=1e-7, msg=lambda text, c=case: f"{c}: {text}")
    splits = {case: outcomes[1].value[case][1][1] for case in cases}
    assert splits == cases if device == "cpu" else min(splits.values()) > 0, splits


class Syncs(Deep):
    def on_fit_start(self):
        def hook(state, bucket):
            sent.append(self.global_step)
            return allreduce_hook(state, bucket)

        self.trainer.strategy.model.register_comm_hook(None, hook)

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.network(batch), sync_dist=True, on_epoch=True, batch_size=len(batch["ids"]))
        return loss


sent = []


def under_lightning(rank, folder):
    results = []
    for guards in ([], [MemGuard(memory_limit=("64MiB", "1MiB")[rank], **KEEP)]):
        model, fitter = Syncs(layers=3), trainer(folder, *guards, **ddp(), use_distributed_sampler=False)
        fitter.fit(model, loader(lengths(3 * SIZE, rank, frames=(10, 100)), SIZE))
        results.append((weights_of(model), dict(fitter.callback_metrics), list(sent)))
        sent.clear()
    return results, guards[0].stats.splits


def test_lightning_sends_gradients_and_logs_once_for_a_batch(tmp_path):
    outcomes = run_ranks(under_lightning, tmp_path)
    for outcome in outcomes:
        torch.testing.assert_close(*outcome.value[0], rtol=1e-5, atol=1e-7)
    assert outcomes[1].value[1] == 3
