"""A model whose optimizer does not fit: 2.7 billion fp32 weights with AdamW, in 24 GiB.

It is trained with all of the GPU, and then under ``protect`` with a ballast that leaves ``--room``. It prints one JSON
object, with the median time of a step in each run and whether they ended with the same weights.
"""

import argparse
import gc
import json
import statistics
import tempfile
import time
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader

from benchmarks.ballast import ballast
from benchmarks.workloads import require_gpu
from memguard import protect
from memguard.memory.choose import default_device
from memguard.units import GIB, parse_bytes

_FIRST_STEPS = 4  # The optimizer makes its state, and the guard watches.


class Model(nn.Module):
    """A Transformer with the sizes of GPT-3 2.7B."""

    def __init__(self, is_tiny: bool) -> None:
        super().__init__()
        vocabulary, width, heads, layers = (64, 64, 2, 8) if is_tiny else (50257, 2560, 32, 32)
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, heads, 4 * width, **options) for _ in range(layers))
        )

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):  # The others' gradients differ from run to run.
            scores = self.head(self.layers(self.embed(input_ids)))
        return functional.cross_entropy(scores.flatten(0, 1), labels.flatten())


def train(arguments: argparse.Namespace) -> tuple[float, list[int], int]:
    """Returns the seconds of a step, a checksum of the bits of each weight, and the count of weights."""
    device, seconds = default_device(), []
    torch.manual_seed(0)
    with device:
        model = Model(arguments.tiny)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, **{arguments.optimizer: True})
    rows = [torch.randperm(model.embed.num_embeddings)[: arguments.tokens + 1] for _ in range(arguments.steps)]
    for batch in DataLoader([{"input_ids": row[:-1], "labels": row[1:]} for row in rows]):
        started_at = time.perf_counter()
        model(**{name: tensor.to(device) for name, tensor in batch.items()}).backward()
        optimizer.step()
        optimizer.zero_grad()
        model.head.weight[0, 0].item()  # It waits for the device.
        seconds.append(time.perf_counter() - started_at)
    checksums = [int(each.detach().view(torch.int32).sum()) for each in model.parameters()]
    return statistics.median(seconds[_FIRST_STEPS:]), checksums, sum(each.numel() for each in model.parameters())


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--room", type=parse_bytes, help="by default 24GiB, and with --tiny 5MiB")
    parser.add_argument("--optimizer", choices=["fused", "foreach"], default="fused")
    parser.add_argument("--tokens", type=int, help="by default 512, and with --tiny 8")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--tiny", action="store_true", help="a model of 1.6 MiB, for the CPU meter")
    arguments, is_cuda = parser.parse_args(argv), default_device().type == "cuda"
    if not arguments.tiny:
        require_gpu(parser, "--tiny")
    arguments.room = arguments.room or parse_bytes("5MiB" if arguments.tiny else "24GiB")
    arguments.tokens = arguments.tokens or (8 if arguments.tiny else 512)
    torch.set_float32_matmul_precision("high")

    roomy_seconds, expected, count = train(arguments)
    gc.collect()
    with ExitStack() as stack:
        if is_cuda:
            stack.enter_context(ballast(arguments.room))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        guard = stack.enter_context(protect(dump_dir=folder, memory_limit=None if is_cuda else arguments.room))
        seconds, checksums, _ = train(arguments)
    result = {
        "device": torch.cuda.get_device_name() if is_cuda else "CPU meter",
        "weights": count,
        "optimizer": arguments.optimizer,
        "room_gib": round(arguments.room / GIB, 3),
        "roomy_seconds": round(roomy_seconds, 3),
        "seconds": round(seconds, 3),
        "same_weights": checksums == expected,
        **{name: getattr(guard.stats, name) for name in ("steps", "ooms", "offloads", "recomputes")},
    }
    print(json.dumps(result))
    return result


if __name__ == "__main__":
    main()
