"""The blocks of transformers' speech models are found and replayed without the user's help."""

import pytest
import torch

from tests.rescue.rig import GIB, compare, train

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 8, "num_attention_heads": 2}
FRONT = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (3, 3), "num_conv_pos_embedding_groups": 2}


def whisper(width):
    sizes = {"layers": 6, "attention_heads": 2, "ffn_dim": 128, "layerdrop": 0.1}
    config = {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in sizes.items()}
    tokens = {"vocab_size": 20, "pad_token_id": 0, "decoder_start_token_id": 1}
    config |= {"d_model": width, "num_mel_bins": 8, "max_source_positions": 100, "dropout": 0.1, **tokens}
    return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**config)).train()


def wav2vec2(_):
    return transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=20, **SIZES, **FRONT)).train()


def conformer(_):
    config = transformers.Wav2Vec2ConformerConfig(vocab_size=20, conv_depthwise_kernel_size=5, **SIZES, **FRONT)
    return transformers.Wav2Vec2ConformerForCTC(config).train()


def llama(_):
    config = transformers.LlamaConfig(vocab_size=20, attention_dropout=0.1, **SIZES)
    return transformers.LlamaForCausalLM(config).train()


def checkpointed(width):
    (model := llama(width)).gradient_checkpointing_enable()
    return model


def step(model, batch):
    features = batch["features"]
    labels = (features[:, :, 0].abs() * 5).long().clamp(1, 19)
    if "Llama" in type(model).__name__:
        return model(labels, labels=labels).loss
    return model(
        features.mT if "Whisper" in type(model).__name__ else features[..., :2].flatten(1), labels=labels[:, :20]
    ).loss


@pytest.mark.parametrize("make", [whisper, wav2vec2, conformer, llama, checkpointed])
def test_batches_of_two_and_a_half_times_the_gpu(tmp_path, make):
    """They have dropout, LayerDrop, SpecAugment by NumPy, BatchNorm, and decoder layers that edit their cache."""
    roomy = train(make, [8] * 2, "cpu", tmp_path / "roomy", room_bytes=GIB, step=step).stats
    stats = compare(tmp_path, make, [8] * 4, step=step, room_bytes=int(roomy.peak_allocated_bytes / 2.5)).stats
    assert (roomy.recomputes, roomy.offloads) == (0, 0)
    assert (stats.offloads, stats.recomputes) == (4, 0) if make is checkpointed else stats.recomputes == 4


@pytest.mark.parametrize("output", ["hidden_states", "attentions"])
def test_a_loss_on_what_transformers_records_by_hooks(tmp_path, output):
    """The hooks stay on each attention for good. A replay must not add to what one of them has recorded."""

    def make(width):
        (model := llama(width)).set_attn_implementation("eager")
        return model

    def distils(model, batch):
        labels = (batch["features"][:, :, 0].abs() * 5).long().clamp(1, 19)
        outputs = model(labels, labels=labels, **{f"output_{output}": True})
        return outputs.loss + sum(each.square().mean() for each in outputs[output])

    roomy = train(make, [4], "cpu", tmp_path / "roomy", room_bytes=GIB, step=distils).stats
    stats = compare(tmp_path, make, [4] * 3, step=distils, room_bytes=roomy.peak_allocated_bytes // 2).stats
    assert stats.recomputes == 3 if output == "hidden_states" else (stats.recomputes, stats.offloads) == (0, 3)


def test_whisper_needs_no_host_for_it(tmp_path):
    roomy = train(whisper, [8], "cpu", tmp_path / "roomy", room_bytes=GIB, step=step).stats
    trained = compare(
        tmp_path, whisper, [8] * 3, step=step, room_bytes=roomy.peak_allocated_bytes * 2 // 3, offload=False
    )
    assert trained.stats.recomputes == 3
    assert torch.isfinite(torch.tensor(trained.state["losses"])).all()
