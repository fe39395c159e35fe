"""Batches hold 160 seconds each. Those of sentences fit; those of hundreds of one-word commands do not.

The encoder pads what is shorter than its window, so the sentences give no hint of what a command costs. The guard
says ``many_short``, trains that batch with its blocks recomputed, and caps the short buckets alone.
"""

import random
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from examples.scenarios import common
from examples.scenarios.common import ON_CUDA, Batch, Utterance
from memguard import MemGuard, MemoryBatchSampler

# A frame costs about 320 x WIDTH bytes, so a batch of sentences takes about 40% of the GPU.
LIMIT, FEATURES, WIDTH = ("14GiB", 80, 1024) if ON_CUDA else ("24MiB", 1, 2)
MAX_FRAMES, WINDOW_FRAMES, BLOCKS = 16_000, 400, 8


class Encoder(common.AdamModule):
    def __init__(self) -> None:
        super().__init__()
        self.front = nn.Linear(FEATURES, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)) for _ in range(BLOCKS)
        )

    def training_step(self, batch: Batch) -> Tensor:
        features = batch["features"]
        hidden = self.front(F.pad(features, (0, 0, 0, max(WINDOW_FRAMES - features.shape[1], 0))))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return hidden.square().mean()


def run(out: Path) -> list[str]:
    rng = random.Random(0)
    frames = [rng.randint(400, 1600) for _ in range(700)] + [rng.randint(60, 100) for _ in range(1000)]
    utterances = [Utterance(f"utt-{index}", size) for index, size in enumerate(frames)]
    sampler = MemoryBatchSampler(frames, max_frames=MAX_FRAMES, num_buckets=10, shuffle=True)
    loader = DataLoader(utterances, batch_sampler=sampler, collate_fn=common.RandomBatch(FEATURES))
    common.make_trainer(out, MemGuard(memory_limit=LIMIT)).fit(Encoder(), loader)

    usual = common.events(out, "sampler")[0]["buckets"]["usual"]
    sizes = zip([frames for frames, _ in usual], common.events(out, "plan")[-1]["after"], strict=True)
    return [
        *map(common.describe, common.events(out, "oom")),
        *(f"{length:4} frames: batches of {size}; max_frames allows {MAX_FRAMES // length}" for length, size in sizes),
        common.totals(out),
    ]


if __name__ == "__main__":
    common.main(run, "many_short")
