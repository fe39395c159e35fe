"""A recipe in icefall's manner: cuts in the batch, text tokenised inside the step, and a summed loss.

python -m examples.icefall.train cuts_with_features.jsonl.gz
"""

import sys
from typing import Any

import pytorch_lightning as pl
import torch
from lhotse import CutSet, load_manifest_lazy
from lhotse.dataset import K2SpeechRecognitionDataset
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from examples.conformer_transducer.model import Conformer
from memguard import MemGuard, MemoryBucketingSampler


class CtcRecognizer(pl.LightningModule):
    """Its tokens are the text's bytes, and 0 is the blank."""

    def __init__(self, features: int = 80, dim: int = 256, layers: int = 12) -> None:
        super().__init__()
        self.encoder = Conformer(features=features, dim=dim, layers=layers, heads=4)
        self.classify = nn.Linear(dim, 256)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        supervisions = batch["supervisions"]
        texts = [torch.tensor(list(text.encode())) for text in supervisions["text"]]
        tokens, token_lens = pad_sequence(texts, batch_first=True), torch.tensor([len(text) for text in texts])
        encoded, lens = self.encoder(batch["inputs"], supervisions["num_frames"])
        log_probs = self.classify(encoded).log_softmax(-1).transpose(0, 1)
        loss = nn.functional.ctc_loss(
            log_probs, tokens.to(self.device), lens, token_lens, reduction="sum", zero_infinity=True
        )
        self.log("loss", loss, batch_size=len(texts))
        self.log("seconds", sum(cut.duration for cut in supervisions["cut"]), reduce_fx="sum", batch_size=len(texts))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-4)


def make_loader(cuts: CutSet, max_duration: float | None = None, num_workers: int = 2) -> DataLoader:
    sampler = MemoryBucketingSampler(cuts, max_duration=max_duration, shuffle=True)
    dataset = K2SpeechRecognitionDataset(return_cuts=True)
    return DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=num_workers)


if __name__ == "__main__":
    # The gradient of a sum grows with the batch, so the recipe's max_duration stays, as a ceiling.
    trainer = pl.Trainer(callbacks=[MemGuard(loss_reduction="sum")], max_epochs=30, use_distributed_sampler=False)
    trainer.fit(CtcRecognizer(), make_loader(load_manifest_lazy(sys.argv[1]), max_duration=1000))
