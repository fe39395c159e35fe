"""Tiny Conformer encoders of ESPnet's and SpeechBrain's own classes, with a CTC loss over a batch of ``tests.toy``."""

import pytest
import torch
from torch import nn

from tests.toy import FEATURES, VOCABULARY

_REASON = "needs ESPnet and SpeechBrain: run tests/toolkits/run.sh"
espnet = pytest.importorskip("espnet2.asr.encoder.conformer_encoder", reason=_REASON)
speechbrain = pytest.importorskip("speechbrain.lobes.models.transformer.Conformer", reason=_REASON)
attention = pytest.importorskip("speechbrain.nnet.attention", reason=_REASON)


class Ctc(nn.Module):
    """An encoder under a CTC head. Called on a batch, it returns the mean of its examples' losses."""

    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, batch):
        hidden, lengths = self.encode(batch["features"], batch["feature_lens"])
        scores = self.head(hidden).log_softmax(-1).transpose(0, 1)
        targets = batch["tokens"], lengths, batch["token_lens"]
        return nn.functional.ctc_loss(scores, *targets, reduction="sum", zero_infinity=True) / len(lengths)


class EspnetCtc(Ctc):
    """Its blocks are ``encoder.encoders``. ESPnet always builds a BatchNorm, so it is taken out afterwards."""

    def __init__(self, *, batch_norm=True, dropout=0.0, layer_drop=0.0, layers=2, width=16):
        super().__init__(width)
        self.encoder = espnet.ConformerEncoder(
            FEATURES,
            output_size=width,
            attention_heads=2,
            linear_units=4 * width,
            num_blocks=layers,
            dropout_rate=dropout,
            positional_dropout_rate=dropout,
            attention_dropout_rate=dropout,
            layer_drop_rate=layer_drop,
            input_layer="conv2d2",
            macaron_style=True,
            rel_pos_type="latest",
            cnn_module_kernel=7,
            max_pos_emb_len=256,
        )
        if not batch_norm:
            for layer in self.encoder.encoders:
                layer.conv_module.norm = nn.Identity()

    def encode(self, features, lengths):
        return self.encoder(features, lengths)[:2]


class SpeechBrainCtc(Ctc):
    """Its blocks are ``encoder.layers``. SpeechBrain builds no BatchNorm, so one replaces a LayerNorm."""

    def __init__(self, *, batch_norm=False, dropout=0.0, layer_drop=0.0, layers=2, width=16):
        super().__init__(width)
        self.front, self.positions = nn.Linear(FEATURES, width), attention.RelPosEncXL(width)
        self.encoder = speechbrain.ConformerEncoder(
            layers, width, 4 * width, nhead=2, kernel_size=7, dropout=dropout, layerdrop_prob=layer_drop
        )
        if batch_norm:
            for layer in self.encoder.layers:
                layer.convolution_module.after_conv[0] = _BatchNormOverTime(width)

    def encode(self, features, lengths):
        hidden = self.front(features)
        padding = torch.arange(hidden.shape[1], device=hidden.device) >= lengths[:, None]
        return self.encoder(hidden, src_key_padding_mask=padding, pos_embs=self.positions(hidden))[0], lengths


class _BatchNormOverTime(nn.BatchNorm1d):
    def forward(self, hidden):
        return super().forward(hidden.transpose(1, 2)).transpose(1, 2)


ENCODERS = {"espnet": EspnetCtc, "speechbrain": SpeechBrainCtc}
