"""The speech models as Lightning modules."""

from argparse import ArgumentParser
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from benchmarks.networks import MODELS, SIZES


class Workload(pl.LightningModule):
    """One of ``MODELS`` in one of ``SIZES``. It trains on the batches of ``lengths.NoiseDataset``."""

    def __init__(self, model: str = "rnnt", size: str = "full") -> None:
        super().__init__()
        network, vocabulary = MODELS[model]
        self.vocabulary = vocabulary // SIZES[size].vocabulary_divisor
        self.network = network(SIZES[size], self.vocabulary)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        return self.network(batch["features"], batch["feature_lens"], batch["tokens"], batch["token_lens"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=1e-5, fused=True)


def build(model: str, size: str, device: torch.device, *, cudnn_attention: bool = False) -> Workload:
    """Make the weights on ``device``, and choose the attention kernels for the whole process.

    cuDNN's attention kernel plans anew for each length, which takes about as long as a whole step.
    """
    torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)
    torch.manual_seed(0)
    with device:
        return Workload(model, size).to(device)


def precision_on(device: torch.device) -> str:
    return "bf16-mixed" if device.type == "cuda" else "32-true"


def require_gpu(parser: ArgumentParser, instead: str) -> None:
    """On a CPU, a full-size model takes a GPU's worth of the host's memory, and hours."""
    if not torch.cuda.is_available():
        parser.error(f"There is no GPU here. Give {instead} to run on the CPU.")
