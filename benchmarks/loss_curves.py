"""Trains one model with keep_batches at two memory limits, and plots both losses. Prints how far apart they are.

python -m benchmarks.loss_curves docs/keep-batches.png
"""

import argparse
import json
from tempfile import TemporaryDirectory

import torch
from matplotlib.figure import Figure
from torch import nn

from benchmarks.lengths import FEATURES, draw_lengths
from benchmarks.workloads import build, require_gpu
from memguard import Guard
from memguard.memory.choose import default_device


def spoken(lengths: torch.Tensor, sounds: torch.Tensor) -> dict[str, torch.Tensor]:
    """A task that can be learned: each frame is its token's sound, with noise."""
    frames, counts = lengths.T.contiguous()
    tokens = torch.randint(1, len(sounds), (len(lengths), int(counts.max())), device=lengths.device)
    tokens *= torch.arange(tokens.shape[1], device=lengths.device) < counts[:, None]
    places = torch.arange(int(frames.max()), device=lengths.device) * counts[:, None] // frames[:, None]
    features = sounds[tokens.gather(1, places.clamp(max=tokens.shape[1] - 1))]
    features = (features + torch.randn_like(features)) * (places < counts[:, None])[..., None]
    return {"features": features, "feature_lens": frames, "tokens": tokens, "token_lens": counts}


def train(limit: str, steps: int, batch_size: int, *, is_tiny: bool) -> tuple[list[float], float]:
    """Returns each update's loss, and the mean number of micro-batches in one."""
    device = torch.device("cpu") if is_tiny else default_device()
    model = build("ctc", "tiny" if is_tiny else "full", device)
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    lengths = torch.from_numpy(-(-draw_lengths("librispeech", steps * batch_size) // (10 if is_tiny else 1))).to(device)
    sounds, losses = torch.randn(min(model.vocabulary, 32), FEATURES, device=device), []

    def compute_loss(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            return model.training_step(batch, 0)

    with (
        TemporaryDirectory() as folder,
        Guard(model, optimizer, memory_limit=limit, keep_batches=True, dump_dir=folder) as guard,
    ):
        for part in lengths.split(batch_size):
            optimizer.zero_grad()
            losses.append(guard.backward(spoken(part, sounds), compute_loss).loss)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    return torch.stack(losses).tolist(), (guard.stats.microbatches + steps - guard.stats.splits) / steps


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plot", help="the PNG file to write")
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, to check the benchmark itself")
    args = parser.parse_args(argv)
    if not args.tiny:
        require_gpu(parser, "--tiny")
    limits, steps, batch_size = (("64MiB", "2MiB"), 4, 8) if args.tiny else (("32GiB", "10GiB"), 60, 48)
    runs = {limit: train(limit, steps, batch_size, is_tiny=args.tiny) for limit in limits}
    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for (limit, (losses, count)), style in zip(runs.items(), ({"lw": 4, "alpha": 0.5}, {"lw": 1}), strict=True):
        axes.plot(range(1, steps + 1), losses, label=f"{limit}: {count:.1f} micro-batches an update", **style)
    axes.set(xlabel="update", ylabel="CTC loss", yscale="log")
    axes.legend(frameon=False)
    figure.savefig(args.plot, dpi=110)
    (first, _), (second, _) = runs.values()
    differences = sorted(abs(a / b - 1) for a, b in zip(first, second, strict=True))
    print(json.dumps({"median_difference": differences[steps // 2], "largest_difference": differences[-1]}))


if __name__ == "__main__":
    main()
