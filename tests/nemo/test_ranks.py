"""NeMo's ASR models under DDP. By default their encoders and their WERs send collectives inside the step."""

from unittest import mock

import pytest
import torch

from memguard import MemGuard
from tests.nemo import tiny
from tests.nemo.ranks import ddp, run_ranks
from tests.toy import ROOMY, events, pl, trainer

STEPS = 2
#: As in a real model, most of the memory is what backward needs, and not the spectrogram.
ENCODER = {"n_layers": 2, "ff_expansion_factor": 384}


def hybrid(folder, fitter, train_ds):
    modules = "nemo.collections.asr.modules"
    head = {"_target_": f"{modules}.ConvASRDecoder", "feat_in": 16, "num_classes": -1, "vocabulary": []}
    fused = {"fuse_loss_wer": True, "fused_batch_size": 4}  # In validation it syncs its WER for every four rows.
    return tiny._asr(
        tiny.models.EncDecHybridRNNTCTCBPEModel,
        fitter,
        train_ds,
        tokenizer={"dir": str(folder / "pieces"), "type": "bpe"},
        model_defaults={"enc_hidden": 16, "pred_hidden": 16, "joint_hidden": 16},
        decoder={"_target_": f"{modules}.RNNTDecoder", "prednet": {"pred_hidden": 16, "pred_rnn_layers": 1}},
        joint={"_target_": f"{modules}.RNNTJoint", "jointnet": {"joint_hidden": 16, "activation": "relu"}} | fused,
        decoding={"strategy": "greedy_batch", "greedy": {"max_symbols": 1}},
        aux_ctc={"ctc_loss_weight": 0.3, "decoder": head, "decoding": {"strategy": "greedy_batch"}},
    )


class Validation(pl.Callback):
    """Makes validation need 2 MiB more for each row, and adds up the counts that its WERs and BLEU come from."""

    def on_validation_start(self, trainer, module):
        def burst(encoder, inputs, outputs):
            torch.empty(len(outputs[0]), 2**21, dtype=torch.uint8)

        module.encoder.register_forward_hook(burst)

    def on_validation_epoch_end(self, trainer, module):
        outputs = module.validation_step_outputs
        names = [name for name in outputs[0] if "_num" in name or "_denom" in name]
        self.counts = {name: sum(float(output[name].sum()) for output in outputs) for name in names}


def train(folder, corpus, build, limit, *, syncs_length):
    """Only the second step logs a WER."""
    guard = MemGuard(memory_limit=limit)
    options = {"max_steps": STEPS, "limit_train_batches": STEPS, "limit_val_batches": 1, "log_every_n_steps": 2}
    fitter = trainer(folder, guard, validation := Validation(), use_distributed_sampler=False, **options, **ddp())
    data = tiny.asr_data(corpus, max_duration=0.9, text_field="text", lang_field="target_lang")
    with mock.patch.dict(tiny._ENCODER, ENCODER, sync_max_audio_length=syncs_length):
        model = build(corpus, fitter, data | {"batch_size": 4})
    model.setup_validation_data(tiny.OmegaConf.create(data | {"batch_size": 9, "shuffle": False}))
    model.setup_optimization({"name": "sgd", "lr": 0.01})
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    fitter.fit(model)
    update = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start
    logged = {name: float(value) for name, value in fitter.callback_metrics.items() if "wer" in name}
    return guard.stats, update.tolist(), logged | validation.counts


def compare(rank, folder, corpus, build, syncs_length):
    _, *expected = train(folder / "roomy", corpus, build, ROOMY, syncs_length=syncs_length)
    steps = events(folder / "roomy", "step", rank)
    resting_bytes, peak_bytes = steps[-1]["resting_bytes"], min(step["batch_peak_bytes"] for step in steps)
    limit = ROOMY if rank else resting_bytes + int(0.85 * (peak_bytes - resting_bytes))
    stats, *found = train(folder, corpus, build, limit, syncs_length=syncs_length)
    return stats, found, expected


@pytest.mark.parametrize(
    ("build", "syncs_length"), [(tiny.ctc, True), (tiny.ctc, False), (hybrid, True), (tiny.canary, True)]
)
def test_one_rank_is_rescued_in_training_and_validation(tmp_path, tmp_path_factory, build, syncs_length):
    outcomes = run_ranks(compare, tmp_path, tiny.corpus(tmp_path_factory), build, syncs_length)
    for outcome in outcomes:
        stats, (update, metrics), (expected_update, expected_metrics) = outcome.value
        assert (stats.steps, stats.skipped_examples) == (STEPS, 0)
        assert (update, metrics) == (expected_update, expected_metrics)
        assert {"training_batch_wer", "val_wer", "val_wer_denom"} <= metrics.keys()
    assert {event["stage"] for event in events(tmp_path, "oom")} == {"train", "validate"}
    assert [outcome.value[0].offloads > 0 for outcome in outcomes] == [True, False]
