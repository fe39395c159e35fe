"""Speech models whose memory grows in different ways with batch size, frames and tokens. Each returns its loss."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, ctc_loss, linear, pad

from examples.conformer_transducer.model import Conformer, Transducer, padding_mask


@dataclass(frozen=True)
class Size:
    dim: int
    heads: int
    encoder_layers: int
    decoder_layers: int
    frozen_layers: int
    lm_layers: int
    #: Every vocabulary is divided by this.
    vocabulary_divisor: int = 1

    def encoder(self, layers: int | None = None) -> Conformer:
        return Conformer(dim=self.dim, heads=self.heads, layers=layers or self.encoder_layers)


SIZES = {
    "full": Size(dim=512, heads=8, encoder_layers=17, decoder_layers=6, frozen_layers=8, lm_layers=20),
    "tiny": Size(16, heads=2, encoder_layers=1, decoder_layers=1, frozen_layers=1, lm_layers=1, vocabulary_divisor=25),
}


class Ctc(nn.Module):
    def __init__(self, size: Size, vocabulary: int) -> None:
        super().__init__()
        self.encoder = size.encoder()
        self.classify = nn.Linear(size.dim, vocabulary)

    def forward(self, features: Tensor, feature_lens: Tensor, tokens: Tensor, token_lens: Tensor) -> Tensor:
        encoded, frame_lens = self.encoder(features, feature_lens)
        log_probs = self.classify(encoded).log_softmax(-1, dtype=torch.float32)
        return ctc_loss(log_probs.transpose(0, 1), tokens, frame_lens, token_lens, zero_infinity=True)


class BatchNormCtc(Ctc):
    """With the BatchNorm that most Conformers have, whose buffers a guard has to mind."""

    def __init__(self, size: Size, vocabulary: int) -> None:
        super().__init__(size, vocabulary)
        for block in self.encoder.blocks:
            block.convolution.norm = _BatchNorm(size.dim)


class _BatchNorm(nn.BatchNorm1d):
    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden.mT).mT


class AttentionDecoder(nn.Module):
    def __init__(self, size: Size, vocabulary: int) -> None:
        super().__init__()
        self.encoder = size.encoder()
        self.embed = nn.Embedding(vocabulary, size.dim)
        layer = nn.TransformerDecoderLayer(size.dim, size.heads, 4 * size.dim, batch_first=True, norm_first=True)
        self.decoder = nn.TransformerDecoder(layer, size.decoder_layers, nn.LayerNorm(size.dim))
        self.classify = nn.Linear(size.dim, vocabulary)

    def forward(self, features: Tensor, feature_lens: Tensor, tokens: Tensor, token_lens: Tensor) -> Tensor:
        encoded, frame_lens = self.encoder(features, feature_lens)
        history = self.embed(_previous(tokens))
        decoded = self.decoder(
            history,
            encoded,
            tgt_mask=_causal_mask(history),
            tgt_is_causal=True,
            memory_key_padding_mask=padding_mask(frame_lens, encoded.shape[1]),
        )
        return _token_loss(self.classify(decoded), tokens)


class SpeechLm(nn.Module):
    """A frozen encoder prompts a decoder-only language model of twice its width, two frames to a position."""

    def __init__(self, size: Size, vocabulary: int) -> None:
        super().__init__()
        dim = 2 * size.dim
        self.encoder = size.encoder(size.frozen_layers).requires_grad_(False)
        self.adapt = nn.Linear(dim, dim)
        self.embed = nn.Embedding(vocabulary, dim)
        nn.init.normal_(self.embed.weight, std=0.02)
        layer = nn.TransformerEncoderLayer(
            dim, 2 * size.heads, 4 * dim, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
        )
        self.lm = nn.TransformerEncoder(layer, size.lm_layers, nn.LayerNorm(dim), enable_nested_tensor=False)

    def forward(self, features: Tensor, feature_lens: Tensor, tokens: Tensor, token_lens: Tensor) -> Tensor:
        encoded, frame_lens = self.encoder(features, feature_lens)
        encoded = encoded.masked_fill(padding_mask(frame_lens, encoded.shape[1])[..., None], 0)
        pairs = pad(encoded, (0, 0, 0, encoded.shape[1] % 2)).unflatten(1, (-1, 2)).flatten(2)
        history = self.embed(_previous(tokens))
        # Each row's text follows its own audio, so that the causal mask hides all of the padding.
        places = (-(-frame_lens // 2))[:, None] + torch.arange(tokens.shape[1], device=tokens.device)
        places = places[..., None].expand_as(history)
        sequence = pad(self.adapt(pairs).float(), (0, 0, 0, tokens.shape[1])).scatter(1, places, history)
        hidden = self.lm(sequence, mask=_causal_mask(sequence), is_causal=True)
        return _token_loss(linear(hidden.gather(1, places), self.embed.weight), tokens)


class Wav2Vec2(nn.Module):
    """transformers' wav2vec2-base with a CTC head, and its convolutions frozen as in fine-tuning."""

    def __init__(self, size: Size, vocabulary: int) -> None:
        from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

        super().__init__()
        config = Wav2Vec2Config(
            vocab_size=vocabulary,
            hidden_size=3 * size.dim // 2,
            intermediate_size=6 * size.dim,
            num_attention_heads=3 * size.heads // 2,
            num_hidden_layers=2 * size.decoder_layers,
            conv_dim=(size.dim,) * 7,
            num_conv_pos_embedding_groups=2 * size.heads,
            layerdrop=0.0,
            mask_time_prob=0.0,
            ctc_loss_reduction="mean",
            ctc_zero_infinity=True,
        )
        self.model = Wav2Vec2ForCTC(config)
        self.model.freeze_feature_encoder()

    def forward(self, features: Tensor, feature_lens: Tensor, tokens: Tensor, token_lens: Tensor) -> Tensor:
        samples = features.repeat(1, 1, 2).flatten(1)  # 160 to a frame, which is 16 kHz.
        is_audio = ~padding_mask(160 * feature_lens, samples.shape[1])
        return self.model(samples, is_audio, labels=tokens.masked_fill(tokens == 0, -100)).loss


class Speech2Text(nn.Module):
    """transformers' small attention decoder, which takes very large batches to fill a GPU."""

    def __init__(self, size: Size, vocabulary: int) -> None:
        from transformers import Speech2TextConfig, Speech2TextForConditionalGeneration

        super().__init__()
        config = Speech2TextConfig(
            vocab_size=vocabulary,
            d_model=size.dim // 2,
            conv_channels=2 * size.dim,
            encoder_layers=2 * size.decoder_layers,
            decoder_layers=size.decoder_layers,
            encoder_ffn_dim=4 * size.dim,
            decoder_ffn_dim=4 * size.dim,
        )
        self.model = Speech2TextForConditionalGeneration(config)

    def forward(self, features: Tensor, feature_lens: Tensor, tokens: Tensor, token_lens: Tensor) -> Tensor:
        is_audio = ~padding_mask(feature_lens, features.shape[1])
        return self.model(features, is_audio, labels=tokens.masked_fill(tokens == 0, -100), use_cache=False).loss


def _previous(tokens: Tensor) -> Tensor:
    return pad(tokens[:, :-1], (1, 0))


def _causal_mask(sequence: Tensor) -> Tensor:
    return nn.Transformer.generate_square_subsequent_mask(sequence.shape[1], device=sequence.device)


def _token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, 1), tokens.flatten(), ignore_index=0)


def _transducer(size: Size, vocabulary: int) -> Transducer:
    return Transducer(size.encoder(), vocabulary)


#: Each model's network, and its vocabulary at full size.
MODELS: dict[str, tuple[Callable[[Size, int], nn.Module], int]] = {
    "ctc": (Ctc, 500),
    "rnnt": (_transducer, 500),
    "rnnt8k": (_transducer, 8007),
    "aed": (AttentionDecoder, 16_000),
    "speechlm": (SpeechLm, 150_000),
    "wav2vec2": (Wav2Vec2, 500),
    "speech2text": (Speech2Text, 10_000),
}


def noise_batch(size: int, frames: int, tokens: int, vocabulary: int) -> dict[str, Tensor]:
    """A batch for any of ``MODELS``, with no padding."""
    return {
        "features": torch.randn(size, frames, 80),
        "feature_lens": torch.full((size,), frames),
        "tokens": torch.randint(1, vocabulary, (size, tokens)),
        "token_lens": torch.full((size,), tokens),
    }
