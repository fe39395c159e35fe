"""A Conformer encoder (Gulati et al., 2020) under a transducer with a stateless predictor (Ghodsi et al., 2020)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import glu, pad, silu

from memguard.demo.model import BLANK, transducer_loss

try:
    from torchaudio.functional import rnnt_loss
except (ImportError, OSError):  # OSError: it was built for another version of torch.
    rnnt_loss = None

SUBSAMPLING = 4
#: torchaudio's kernel indexes the logits with int32, and past that range it kills the CUDA context.
MOST_LOGITS = 2**31 - 2**20


def padding_mask(lengths: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=lengths.device) >= lengths[:, None]


def feed_forward(dim: int, dropout: float) -> nn.Module:
    return nn.Sequential(
        nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.SiLU(), nn.Dropout(dropout), nn.Linear(2 * dim, dim)
    )


class SelfAttention(nn.Module):
    """Holds the whole matrix of scores, as Conformers with relative positions do. Here convolutions tell position."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(dim)
        self.project_in = nn.Linear(dim, 3 * dim)
        self.project_out = nn.Linear(dim, dim)

    def forward(self, hidden: Tensor, is_padding: Tensor) -> Tensor:
        projected = self.project_in(self.norm(hidden)).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        weights = scores.masked_fill(is_padding[:, None, None], -torch.inf).softmax(-1)
        return self.project_out((weights @ value).transpose(1, 2).flatten(2))


class Convolution(nn.Module):
    """With LayerNorm where the paper has BatchNorm, so that keep_batches can split its batches exactly."""

    def __init__(self, dim: int, kernel_size: int = 15) -> None:
        super().__init__()
        self.expand = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim))
        self.depthwise = nn.Conv1d(dim, dim, kernel_size, padding=kernel_size // 2, groups=dim)
        self.norm = nn.LayerNorm(dim)
        self.project = nn.Linear(dim, dim)

    def forward(self, hidden: Tensor, is_padding: Tensor) -> Tensor:
        gated = glu(self.expand(hidden)).masked_fill(is_padding[..., None], 0)
        mixed = self.depthwise(gated.mT.contiguous()).mT
        return self.project(silu(self.norm(mixed)))


class ConformerBlock(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.first_half = feed_forward(dim, dropout)
        self.attention = SelfAttention(dim, heads)
        self.convolution = Convolution(dim)
        self.second_half = feed_forward(dim, dropout)
        self.norm = nn.LayerNorm(dim)

    def forward(self, hidden: Tensor, is_padding: Tensor) -> Tensor:
        hidden = hidden.add(self.first_half(hidden), alpha=0.5)
        hidden = hidden + self.attention(hidden, is_padding)
        hidden = hidden + self.convolution(hidden, is_padding)
        return self.norm(hidden.add(self.second_half(hidden), alpha=0.5))


class Conformer(nn.Module):
    def __init__(
        self, *, features: int = 80, dim: int = 512, layers: int = 17, heads: int = 8, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.dim = dim
        self.front = nn.Sequential(nn.Linear(SUBSAMPLING * features, dim), nn.LayerNorm(dim))
        self.blocks = nn.ModuleList(ConformerBlock(dim, heads, dropout) for _ in range(layers))

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """From (batch, frames, features) to (batch, frames / 4, dim), with the new lengths."""
        size, frames, _ = features.shape
        features = features.masked_fill(padding_mask(lengths, frames)[..., None], 0)
        # At least two frames come out, since torchaudio's CUDA kernel does not fill in a lattice of one.
        width = max(-(-frames // SUBSAMPLING), 2)
        lengths = (-(-lengths // SUBSAMPLING)).clamp(min=2)
        hidden = self.front(pad(features, (0, 0, 0, width * SUBSAMPLING - frames)).reshape(size, width, -1))
        is_padding = padding_mask(lengths, width)
        for block in self.blocks:
            hidden = block(hidden, is_padding)
        return hidden, lengths


class Transducer(nn.Module):
    """``vocabulary`` includes the blank, which is token 0."""

    def __init__(self, encoder: Conformer, vocabulary: int) -> None:
        super().__init__()
        self.encoder, self.vocabulary = encoder, vocabulary
        self.embed = nn.Embedding(vocabulary, encoder.dim)
        self.predict = nn.Linear(2 * encoder.dim, encoder.dim)
        self.project = nn.Linear(encoder.dim, encoder.dim)
        self.classify = nn.Linear(encoder.dim, vocabulary)

    def forward(self, features: Tensor, feature_lens: Tensor, tokens: Tensor, token_lens: Tensor) -> Tensor:
        """The loss, as a mean over examples."""
        history = self.embed(pad(tokens, (2, 0), value=BLANK))
        predicted = self.predict(torch.cat([history[:, :-1], history[:, 1:]], dim=-1))
        encoded, frame_lens = self.encoder(features, feature_lens)
        encoded = self.project(encoded)

        # A batch with too many logits is divided before they are made: torchaudio wants each part contiguous and
        # trimmed to its own longest example, which for slices of one tensor would take a copy. All parts are made
        # before the first loss, so that memory grows in the same way on both sides of the limit.
        rows = max(MOST_LOGITS // (encoded.shape[1] * predicted.shape[1] * self.vocabulary), 1)
        parts = zip(*(each.split(rows) for each in (encoded, predicted, tokens, frame_lens, token_lens)), strict=True)
        lattices = [self._join(*part) for part in parts]
        return torch.cat([_losses(*lattice) for lattice in lattices]).mean()

    def _join(
        self, encoded: Tensor, predicted: Tensor, tokens: Tensor, frame_lens: Tensor, token_lens: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        frames, width = int(frame_lens.max()), int(token_lens.max())
        joint = (encoded[:, :frames, None] + predicted[:, None, : width + 1]).tanh_()
        return self.classify(joint).float(), tokens[:, :width], frame_lens, token_lens  # The kernel has no bf16.


def _losses(logits: Tensor, *labels: Tensor) -> Tensor:
    if rnnt_loss is None or logits.numel() > MOST_LOGITS:  # One example can be past the limit by itself.
        return transducer_loss(logits, *labels)
    return rnnt_loss(logits, *(each.int().contiguous() for each in labels), blank=BLANK, reduction="none")
