"""Late in a two-rank transducer run, one cut has a transcript far too long for its audio, and alone needs over 50 GiB.

Its batch, padded to it, is more than GPU and host can hold. The guard names the cut and trains the rest of the batch.
The other rank goes on, and the weights stay identical.
Lhotse's own sampler looks only at durations, so the cut reaches the step.
"""

import random
from datetime import timedelta
from pathlib import Path

import torch
import torch.nn.functional as F
from lhotse import CutSet, MonoCut, SupervisionSegment
from lhotse.dataset import SimpleCutSampler
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, Dataset

from examples.scenarios import common
from examples.scenarios.common import ON_CUDA, Batch, Utterance
from memguard import MemGuard, load_dump
from memguard.units import format_bytes

# The bad cut's gradient is 1600 / SUBSAMPLING x 4190 x VOCABULARY floats: 50 GiB, or 50 MiB on the CPU.
LIMIT, VOCABULARY, SUBSAMPLING, FEATURES, WIDTH = (
    ("v100-32gb", 8007, 4, 80, 512) if ON_CUDA else ("32MiB", 63, 32, 16, 16)
)
HOST, RANKS, BLANK = "32GiB" if ON_CUDA else "32MiB", 2, 0


class Transducer(common.AdamModule):
    """Its joiner is a sum, as in the first pass of pruned RNN-T, so forward never builds the B x T x U x V lattice."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(FEATURES * SUBSAMPLING, WIDTH), nn.GELU(), nn.Linear(WIDTH, VOCABULARY))
        self.predictor = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def training_step(self, batch: Batch) -> Tensor:
        tokens = batch["tokens"]
        acoustic = self.encoder(batch["features"].unfold(1, SUBSAMPLING, SUBSAMPLING).flatten(2))
        linguistic = self.predictor(F.pad(tokens, (1, 0), value=BLANK))
        normalizer = (acoustic.exp() @ linguistic.exp().mT).log()
        blank = acoustic[:, :, None, BLANK] + linguistic[:, None, :, BLANK] - normalizer
        # Here the lattice is only a view. The gradient of gather has its full size.
        lattice = acoustic[:, :, None].expand(-1, -1, tokens.shape[1], -1)
        emit = lattice.gather(3, tokens[:, None, :, None].expand(-1, acoustic.shape[1], -1, -1))[..., 0]
        emit = emit + linguistic[:, :-1].gather(2, tokens[..., None]).mT - normalizer[..., :-1]
        ends = torch.arange(len(tokens)), batch["feature_lens"] // SUBSAMPLING - 1, batch["token_lens"]
        return -sum_over_alignments(blank, emit)[ends].mean()

    def train_dataloader(self) -> DataLoader[Batch]:
        sampler = SimpleCutSampler(cuts(), max_duration=140, world_size=RANKS, rank=self.global_rank)
        collate = common.RandomBatch(FEATURES, VOCABULARY)
        return DataLoader(Lengths(), sampler=sampler, batch_size=None, collate_fn=collate)


def sum_over_alignments(blank: Tensor, emit: Tensor) -> Tensor:
    """The log-probability of having emitted u tokens by the end of frame t."""
    ladders = F.pad(emit.cumsum(2), (1, 0)).unbind(1)
    blanks = blank.unbind(1)
    rows = [ladders[0] + blanks[0]]
    for ladder, leave in zip(ladders[1:], blanks[1:], strict=True):
        rows.append((rows[-1] - ladder).logcumsumexp(1) + ladder + leave)
    return torch.stack(rows, dim=1)


class Lengths(Dataset[list[Utterance]]):
    def __getitem__(self, batch: CutSet) -> list[Utterance]:
        return [Utterance(cut.id, round(100 * cut.duration), len(cut.supervisions[0].text.split())) for cut in batch]


def cuts() -> CutSet:
    rng = random.Random(0)
    durations = [round(rng.uniform(4, 16), 2) for _ in range(400)]
    sizes = {f"cut-{index}": (seconds, round(seconds * rng.uniform(3, 5))) for index, seconds in enumerate(durations)}
    sizes["cut-340"] = (16.0, 4190)  # A whole chapter's text, on one of its sentences.
    return CutSet.from_cuts(
        MonoCut(name, 0, seconds, 0, [SupervisionSegment(name, name, 0, seconds, text="word " * words)])
        for name, (seconds, words) in sizes.items()
    )


def run(out: Path) -> list[str]:
    # Unlike NCCL, gloo lets ranks share a GPU.
    devices = [torch.device(f"cuda:{rank % torch.cuda.device_count()}" if ON_CUDA else "cpu") for rank in range(RANKS)]
    strategy = DDPStrategy(parallel_devices=devices, process_group_backend="gloo", timeout=timedelta(seconds=60))
    guard = MemGuard(memory_limit=LIMIT, max_offload_bytes=HOST)
    model, trainer = Transducer(), common.make_trainer(out, guard, strategy=strategy)
    trainer.fit(model)

    weights = parameters_to_vector(model.parameters()).detach().cpu()
    are_identical = torch.equal(weights, strategy.broadcast(weights, src=1))
    if not trainer.is_global_zero:
        return []
    lines = []
    for rank in range(RANKS):
        lines += [f"rank {rank}: {common.describe(oom)}" for oom in common.events(out, "oom", rank)]
        for name in filter(None, (oom["dump"] for oom in common.events(out, "oom", rank))):
            memory = load_dump(out / "memguard" / name).incident.memory
            needed, capacity = format_bytes(memory.needed_bytes), format_bytes(memory.capacity_bytes)
            lines.append(f"rank {rank}: needed {needed} on a GPU of {capacity} ({name})")
        lines.append(f"rank {rank}: {common.totals(out, rank)}")
    return [*lines, f"the ranks' weights are identical: {are_identical}"]


if __name__ == "__main__":
    common.main(run, "long_transcript")
