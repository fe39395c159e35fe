"""The blocks of ESPnet's and SpeechBrain's real Conformers are found and replayed without the user's help."""

import pytest
import torch

from tests.rescue.rig import GIB, compare, train
from tests.toolkits.encoders import ENCODERS


def step(model, batch):
    tokens = (batch["features"][:, :4, 0].abs() * 3).long().clamp(1, 9)
    return model(batch | {"tokens": tokens, "token_lens": torch.full((len(tokens),), 4)})


@pytest.mark.parametrize("toolkit", ENCODERS)
def test_batches_of_twice_the_gpu_with_batch_norm_dropout_and_layer_drop(tmp_path, toolkit):
    def make(_):
        return ENCODERS[toolkit](batch_norm=True, dropout=0.1, layer_drop=0.1, layers=10)

    roomy = train(make, [6] * 3, "cpu", tmp_path / "roomy", room_bytes=GIB, step=step).stats
    stats = compare(tmp_path, make, [6, 1, 6, 6], step=step, room_bytes=roomy.peak_allocated_bytes // 2).stats
    assert (roomy.recomputes, stats.recomputes) == (0, 3)
