"""A speech LM starts with batches that fill half the GPU. Then its memory steps up, for five different reasons.

The guard names each step up, and shrinks the batches to stay at 0.85. The CPU meter has no cache and no driver, so it
shows three of the five.
"""

import ctypes
import random
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from examples.scenarios import common
from examples.scenarios.common import ON_CUDA, Batch, Utterance
from memguard import MemGuard, MemoryBatchSampler
from memguard.units import MIB

CAPACITY_BYTES = torch.cuda.get_device_properties(0).total_memory if ON_CUDA else 64 * MIB
# The logits take nearly all the memory, so the same batches fill any GPU alike. An H100 gets 150,000 tokens.
VOCABULARY = CAPACITY_BYTES // 566_000
FEATURES, WIDTH = (16, 256) if ON_CUDA else (2, 2)
CACHE_STEP, VALIDATION_STEP, LIBRARY_STEP, LEAK_STEP, LAST_STEP = 48, 76, 84, 92, 130


class SpeechLM(common.AdamModule):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.embed = nn.Linear(FEATURES, WIDTH), nn.Embedding(VOCABULARY, WIDTH)
        self.body, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.kept: list[Tensor] = []

    def forward(self, batch: Batch) -> Tensor:
        inputs = torch.cat([self.project(batch["features"]), self.embed(batch["tokens"][:, :-1])], dim=1)
        return self.head(self.body(inputs.cumsum(1)).tanh())

    def training_step(self, batch: Batch) -> Tensor:
        logits, tokens = self(batch), batch["tokens"]
        if self.global_step >= LEAK_STEP:
            self.kept.append(logits[:2].detach().clone())  # Samples for a log, which nothing ever clears.
        is_padding = torch.arange(tokens.shape[1], device=self.device) >= batch["token_lens"][:, None]
        targets = F.pad(tokens.masked_fill(is_padding, -100), (logits.shape[1] - tokens.shape[1], 0), value=-100)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def validation_step(self, batch: Batch) -> None:
        self.kept.append(self(batch))


class OtherWork(pl.Callback):
    def on_train_batch_start(self, trainer: pl.Trainer, *_: object) -> None:
        if ON_CUDA and trainer.global_step == CACHE_STEP:
            common.work_on_a_side_stream(int(0.1 * CAPACITY_BYTES))
        if ON_CUDA and trainer.global_step == LIBRARY_STEP:
            allocate_from_the_driver(int(0.07 * CAPACITY_BYTES))


def allocate_from_the_driver(size_bytes: int) -> None:
    """As NCCL, cuFFT and CuPy do. It is held until the process ends."""
    torch.cuda.empty_cache()  # The driver cannot take what torch has cached.
    address = ctypes.c_uint64()
    if status := ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size_bytes)):
        raise RuntimeError(f"cuMemAlloc failed with status {status}.")


def corpus() -> list[Utterance]:
    """5 to 20 seconds at 12.5 frames a second: transcripts first, then a second source with long answers."""
    rng = random.Random(0)
    frames = [rng.randint(60, 250) for _ in range(16_000)]
    rates = [(0.25 if index < 7_000 else 0.75) * rng.uniform(0.8, 1.2) for index in range(len(frames))]
    return [Utterance(f"utt-{index}", size, round(size * rates[index])) for index, size in enumerate(frames)]


def run(out: Path) -> list[str]:
    utterances, collate = corpus(), common.RandomBatch(FEATURES, VOCABULARY)
    _, frames, tokens = zip(*utterances, strict=True)
    sampler = MemoryBatchSampler(frames, tokens, max_frames=17_000, num_buckets=6, buffer_size=1_000)
    guard = MemGuard(memory_fraction=0.85, memory_limit=None if ON_CUDA else CAPACITY_BYTES)
    common.make_trainer(out, guard, OtherWork(), max_steps=LAST_STEP, val_check_interval=VALIDATION_STEP).fit(
        SpeechLM(),
        DataLoader(utterances, batch_sampler=sampler, collate_fn=collate),
        DataLoader(utterances[:32], batch_size=32, collate_fn=collate),
    )

    shares = [
        (step["batch_peak_bytes"] + step["outside_bytes"] + step["other_process_bytes"]) / step["capacity_bytes"]
        for step in common.events(out, "step")
    ]
    plans = common.events(out, "plan")
    return [
        *(f"{notice['kind']}: {notice['text']}" for notice in common.events(out, "notice")),
        f"share of the GPU: {max(shares[:20]):.2f} in the first 20 steps, {max(shares[-20:]):.2f} in the last 20, "
        f"{max(shares):.2f} at most",
        f"{common.totals(out)}, plans since the leak began={sum(plan['step'] >= LEAK_STEP for plan in plans)}",
    ]


if __name__ == "__main__":
    common.main(run, "memory_steps_up")
