"""FSDP2 on two ranks that share one GPU. NCCL takes them for two hosts, and joins them by sockets."""

import os
import socket
from datetime import timedelta
from typing import Any

import pytorch_lightning as pl
import torch
from torch.distributed.fsdp import fully_shard

from benchmarks.workloads import Workload

RANKS = 2


class Sharded(pl.LightningModule):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.workload = workload

    def configure_model(self) -> None:
        network = self.workload.network
        for module in (*network.encoder.blocks, network):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> torch.Tensor:
        return self.workload.training_step(batch, batch_idx)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.workload.configure_optimizers()


def sharded_options() -> dict[str, Any]:
    strategy = pl.strategies.ModelParallelStrategy(RANKS, 1, timeout=timedelta(seconds=40))
    return {"strategy": strategy, "num_nodes": RANKS}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def become_rank(rank: int, port: int) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK="0", NODE_RANK=str(rank))
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", GLOO_SOCKET_IFNAME="lo")
