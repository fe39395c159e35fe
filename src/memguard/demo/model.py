"""The demo's task: made-up speech, and a small transducer that learns it."""

import string
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from lhotse import CutSet, MonoCut, SupervisionSegment
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from memguard.memory.choose import default_device

BLANK = 0

_ALPHABET = " " + string.ascii_lowercase
_WORDS = ("the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "and", "runs", "back", "home")
_FRAMES_PER_SECOND, _FEATURES, _DIM, _STRIDE, _WINDOW = 100, 20, 64, 4, 13


class MadeUpSpeech(Dataset[dict[str, Any]]):
    """Lhotse cuts, and their batches. Each letter has a spectrum of its own, so there is something to learn."""

    def __init__(self, count: int) -> None:
        rng, cuts = np.random.default_rng(0), []
        spectra = rng.normal(size=(len(_ALPHABET), _FEATURES))
        self._utterances: dict[str, tuple[Tensor, Tensor]] = {}
        for name in (f"utterance-{number:03}" for number in range(count)):
            text = " ".join(rng.choice(_WORDS, rng.integers(2, 6)))
            letters = [_ALPHABET.index(letter) for letter in text]
            spoken = spectra[np.repeat(letters, rng.integers(8, 16, len(text)))]
            frames, seconds = spoken + rng.normal(scale=0.5, size=spoken.shape), len(spoken) / _FRAMES_PER_SECOND
            self._utterances[name] = torch.tensor(frames, dtype=torch.float32), torch.tensor(letters) + 1
            cuts.append(MonoCut(name, 0, seconds, 0, [SupervisionSegment(name, name, 0, seconds, text=text)]))
        self.cuts = CutSet.from_cuts(cuts)

    def __getitem__(self, cuts: CutSet) -> dict[str, Any]:
        features, tokens = zip(*(self._utterances[cut.id] for cut in cuts), strict=True)
        return {
            "features": pad_sequence(list(features), batch_first=True),
            "feature_lens": torch.tensor(list(map(len, features))),
            "tokens": pad_sequence(list(tokens), batch_first=True),
            "token_lens": torch.tensor(list(map(len, tokens))),
            "ids": [cut.id for cut in cuts],
            "text": [cut.supervisions[0].text for cut in cuts],
        }


class SmallTransducer(pl.LightningModule):
    """A transducer that, like a large one, spends its memory on the joint of every frame with every token."""

    def __init__(self, joint_dim: int) -> None:
        super().__init__()
        # No convolution, since two runs of cuDNN's need not give the same bits.
        self.encode = nn.Sequential(nn.Linear(_FEATURES * _WINDOW, _DIM), nn.ReLU(), nn.Linear(_DIM, joint_dim))
        self.predict = nn.Embedding(len(_ALPHABET) + 1, joint_dim)
        self.classify = nn.Linear(joint_dim, len(_ALPHABET) + 1)
        self._scale = _DIM / joint_dim  # So that one learning rate suits a joint of any width.

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Any]:
        tokens, token_lens, frame_lens = batch["tokens"], batch["token_lens"], -(-batch["feature_lens"] // _STRIDE)
        windows = pad(batch["features"], (0, 0, _WINDOW // 2, _WINDOW // 2)).unfold(1, _WINDOW, _STRIDE)
        encoded, predicted = self.encode(windows.flatten(2)), self.predict(pad(tokens, (1, 0), value=BLANK))
        logits = self._scale * self.classify((encoded[:, :, None] + predicted[:, None]).tanh())
        loss = transducer_loss(logits, tokens, frame_lens, token_lens).sum() / token_lens.sum()
        return {"loss": loss, "ids": batch["ids"]}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def make_model() -> SmallTransducer:
    """On a GPU the joint is wide, so that a batch outweighs the CUDA context, as it does in a real run."""
    torch.manual_seed(0)
    return SmallTransducer(joint_dim=12_288 if default_device().type == "cuda" else _DIM)


def transducer_loss(logits: Tensor, tokens: Tensor, frame_lens: Tensor, token_lens: Tensor) -> Tensor:
    """The RNN-T loss of Graves (2012): each example's negative log-likelihood, summed over all of its alignments.

    Args:
        logits: (batch, frames, tokens + 1, vocabulary). Index 0 of the vocabulary is the blank.
        tokens: (batch, tokens), padded with any index of the vocabulary.
    """
    following = pad(tokens.long(), (0, 1))
    moves = torch.stack([torch.full_like(following, BLANK), following], dim=-1)
    blank, emit = logits.log_softmax(-1).gather(-1, moves[:, None].expand(-1, logits.shape[1], -1, -1)).unbind(-1)

    # A path enters token u at some frame s and reaches frame t by blanks alone, which score waited[t] - waited[s].
    # So the sum over s is a cumulative one, and only the tokens need a loop.
    waited = (blank.cumsum(1) - blank).unbind(2)
    alphas = [waited[0]]
    for emitted, wait in zip(emit.unbind(2)[:-1], waited[1:], strict=True):
        alphas.append(wait + (alphas[-1] + emitted - wait).logcumsumexp(1))

    ends = torch.stack(alphas, dim=2) + blank
    return -ends[torch.arange(len(ends), device=ends.device), frame_lens.long() - 1, token_lens.long()]
