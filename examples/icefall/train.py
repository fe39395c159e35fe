"""A recipe in icefall's manner, with no Lightning. The lines that guard it are marked.

torchrun --nproc-per-node 2 -m examples.icefall.train train_cuts.jsonl.gz valid_cuts.jsonl.gz exp
memguard replay exp/memguard/oom-step4-rank0.pt --model examples.icefall.train:for_replay
"""

import os
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lhotse import CutSet, load_manifest_lazy
from lhotse.dataset import K2SpeechRecognitionDataset
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from examples.conformer_transducer.model import Conformer
from memguard import Guard, MemoryBucketingSampler


class CtcModel(nn.Module):
    """Its tokens are the text's bytes, and 0 is the blank."""

    def __init__(self, features: int = 80, dim: int = 256, layers: int = 12, dropout: float = 0.1) -> None:
        super().__init__()
        self.encoder = Conformer(features=features, dim=dim, layers=layers, heads=4, dropout=dropout)
        self.classify = nn.Linear(dim, 256)

    def forward(self, features: Tensor, lens: Tensor) -> tuple[Tensor, Tensor]:
        encoded, lens = self.encoder(features, lens)
        return self.classify(encoded).log_softmax(-1), lens


def compute_loss(model: nn.Module, batch: dict[str, Any]) -> tuple[Tensor, dict[str, float]]:
    device, supervisions = next(model.parameters()).device, batch["supervisions"]
    texts = [torch.tensor(list(text.encode())) for text in supervisions["text"]]
    tokens, token_lens = pad_sequence(texts, batch_first=True).to(device), torch.tensor([len(text) for text in texts])
    with torch.autocast(device.type, enabled=device.type == "cuda"):
        log_probs, lens = model(batch["inputs"].to(device), supervisions["num_frames"].to(device))
        loss = nn.functional.ctc_loss(
            log_probs.transpose(0, 1), tokens, lens, token_lens, reduction="sum", zero_infinity=True
        )
    return loss, {"loss": loss.item(), "frames": int(lens.sum())}


def make_loader(cuts: CutSet, max_duration: float, num_workers: int = 2) -> DataLoader:
    # The gradient of a sum grows with the batch, so the recipe's max_duration stays, as a ceiling.
    sampler = MemoryBucketingSampler(cuts, max_duration=max_duration, shuffle=True)  # memguard
    dataset = K2SpeechRecognitionDataset(return_cuts=True)
    return DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=num_workers)


def train(module: nn.Module, loader: Any, valid_loader: Any, folder: Path, epochs: int = 30, **options: Any) -> Guard:
    """Goes on from the checkpoint in ``folder``, if there is one."""
    device, checkpoint, first_epoch = next(module.parameters()).device, folder / "checkpoint.pt", 0
    model = nn.parallel.DistributedDataParallel(module) if dist.is_initialized() else module
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    scaler = torch.amp.GradScaler(device.type, init_scale=1.0, enabled=device.type == "cuda")
    options = {"backward": lambda loss: scaler.scale(loss).backward(), "dump_dir": folder / "memguard", **options}
    guard = Guard(model, optimizer, **options)  # memguard

    parts: dict[str, Any] = {"model": module, "optimizer": optimizer, "scaler": scaler, "guard": guard}
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu")
        first_epoch = saved["next_epoch"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for epoch in range(first_epoch, epochs):
        model.train()
        loader.sampler.set_epoch(epoch)
        trained: Counter[str] = Counter()
        for batch in guard.batches(loader):  # memguard
            trained.update(guard.backward(batch, partial(compute_loss, model)).outputs)  # memguard
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        model.eval()
        valid: Counter[str] = Counter()
        for batch in valid_loader:
            valid.update(guard.evaluate(batch, partial(compute_loss, module))[1])  # memguard

        if not dist.is_initialized() or dist.get_rank() == 0:
            losses = (total["loss"] / total["frames"] for total in (trained, valid))
            print("epoch {}: loss {:.3f} in training, {:.3f} in validation".format(epoch, *losses))
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(
                {name: part.state_dict() for name, part in parts.items()} | {"next_epoch": epoch + 1}, checkpoint
            )
    guard.close()
    return guard


def for_replay() -> tuple[nn.Module, Any]:
    model = CtcModel()
    return model, partial(compute_loss, model)


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    if "RANK" in os.environ:
        dist.init_process_group()
    loaders = (make_loader(load_manifest_lazy(path), max_duration=1000) for path in sys.argv[1:3])
    train(
        CtcModel().to("cuda" if torch.cuda.is_available() else "cpu"), next(loaders), next(loaders), Path(sys.argv[3])
    )
