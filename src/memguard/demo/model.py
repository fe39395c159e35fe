"""A small transducer. Like a large one, it spends its memory on the joint of every frame with every token."""

from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.functional import pad

from memguard.demo.corpus import ALPHABET, FEATURES
from memguard.demo.loss import BLANK, transducer_loss
from memguard.memory.choose import default_device

_DIM, _STRIDE, _WINDOW = 64, 4, 13


class SmallTransducer(pl.LightningModule):
    """Trains on the batches of ``corpus.NamedBatches``."""

    def __init__(self, joint_dim: int) -> None:
        super().__init__()
        # No convolution, since two runs of cuDNN's need not give the same bits.
        self.encode = nn.Sequential(nn.Linear(FEATURES * _WINDOW, _DIM), nn.ReLU(), nn.Linear(_DIM, joint_dim))
        self.predict = nn.Embedding(len(ALPHABET) + 1, joint_dim)
        self.classify = nn.Linear(joint_dim, len(ALPHABET) + 1)
        self._scale = _DIM / joint_dim  # So that one learning rate suits a joint of any width.

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Any]:
        supervisions = batch["supervisions"]
        texts = supervisions["text"]
        width = max(map(len, texts))
        tokens = torch.tensor([[ALPHABET.index(c) + 1 for c in text.ljust(width)] for text in texts]).to(self.device)
        token_lens = torch.tensor([len(text) for text in texts], device=self.device)
        frame_lens = -(-supervisions["num_frames"] // _STRIDE)

        # Lhotse pads with the logarithm of silence, and the windows with zeros.
        is_speech = torch.arange(batch["inputs"].shape[1], device=self.device) < supervisions["num_frames"][:, None]
        frames = pad(batch["inputs"] * is_speech[..., None], (0, 0, _WINDOW // 2, _WINDOW // 2))
        encoded = self.encode(frames.unfold(1, _WINDOW, _STRIDE).flatten(2))
        predicted = self.predict(pad(tokens, (1, 0), value=BLANK))
        logits = self._scale * self.classify((encoded[:, :, None] + predicted[:, None]).tanh())
        loss = transducer_loss(logits, tokens, frame_lens, token_lens).sum() / token_lens.sum()
        return {"loss": loss, "ids": batch["ids"]}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def make_model() -> SmallTransducer:
    """On a GPU the joint is wide, so that a batch outweighs the CUDA context, as it does in a real run."""
    torch.manual_seed(0)
    return SmallTransducer(joint_dim=12_288 if default_device().type == "cuda" else _DIM)
