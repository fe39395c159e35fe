"""Tiny models of NeMo's own classes, and made-up data for them in the formats that NeMo reads."""

import json
import tarfile
from functools import cache

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet, Recording, SupervisionSegment

models = pytest.importorskip("nemo.collections.asr.models", reason="needs NeMo: run tests/nemo/run.sh")
OmegaConf = pytest.importorskip("omegaconf").OmegaConf

COUNT, SHARDS = 160, 4
AUDIO_TAG = "<|audioplaceholder|>"
_MODULES = "nemo.collections.asr.modules"
_PREPROCESSOR = {"_target_": f"{_MODULES}.AudioToMelSpectrogramPreprocessor", "features": 32, "dither": 0.0}
_ENCODER = {
    "_target_": f"{_MODULES}.ConformerEncoder",
    "feat_in": 32,
    "d_model": 16,
    "n_layers": 1,
    "n_heads": 2,
    "conv_kernel_size": 3,
    "pos_emb_max_len": 200,
    "subsampling": "dw_striding",
    "subsampling_factor": 8,
    "subsampling_conv_channels": 8,
    "dropout": 0.0,
    "dropout_pre_encoder": 0.0,
    "dropout_emb": 0.0,
    "dropout_att": 0.0,
    "conv_norm_type": "layer_norm",
    "sync_max_audio_length": False,
}
_LOADING = {
    "sample_rate": 16_000,
    "shuffle": True,
    "seed": 1,
    "shard_seed": 0,
    "num_workers": 0,
    "shuffle_buffer_size": 100,
    "bucket_buffer_size": 200,
    "concurrent_bucketing": False,
}


def corpus(tmp_path_factory):
    """The folder with the data. It is written once for all tests."""
    return _write_corpus(tmp_path_factory.getbasetemp() / "nemo-corpus")


def asr_data(folder, **options):
    return {"use_lhotse": True, "manifest_filepath": str(folder / "train.json"), **_LOADING, **options}


def tarred_data(folder, **options):
    shards = f"_OP_0..{SHARDS - 1}_CL_"
    paths = {"manifest_filepath": f"manifest_{shards}.json", "tarred_audio_filepaths": f"audio_{shards}.tar"}
    return asr_data(folder, **{key: str(folder / name) for key, name in paths.items()}, **options)


def salm_data(folder, source="speech", **options):
    """``source`` is "speech", with one audio in each conversation, or "mixed", with none, one or two."""
    sources = {
        "speech": {"type": "lhotse_as_conversation", "cuts_path": str(folder / "cuts.jsonl")},
        "mixed": {"type": "multimodal_conversation", "manifest_filepath": str(folder / "conversations.jsonl")},
    }
    given = {**sources[source], "audio_locator_tag": AUDIO_TAG, "tags": {"context": "Repeat."}}
    return {"input_cfg": [given], "prompt_format": "qwen", "token_equivalent_duration": 0.08, **_LOADING, **options}


def ctc(folder, trainer, train_ds):
    decoder = {"_target_": f"{_MODULES}.ConvASRDecoder", "feat_in": 16, "num_classes": -1, "vocabulary": []}
    tokenizer = {"dir": str(folder / "pieces"), "type": "bpe"}
    return _asr(models.EncDecCTCModelBPE, trainer, train_ds, decoder=decoder, tokenizer=tokenizer)


def canary(folder, trainer, train_ds, inner_size=32):
    from nemo.collections.common.tokenizers.canary_tokenizer import CanaryTokenizer

    if not (folder / "special").exists():
        CanaryTokenizer.build_special_tokenizer(["transcribe", "translate", "en"], folder / "special")
    parts = {"spl_tokens": "special", "en": "pieces"}
    decoder = {"max_sequence_length": 256, "num_token_types": 0, "learn_positional_encodings": False, "pre_ln": True}
    decoder |= {"hidden_size": 16, "inner_size": inner_size, "num_layers": 1, "num_attention_heads": 2}
    decoder |= {f"{name}_dropout": 0.0 for name in ("embedding", "ffn", "attn_score", "attn_layer")}
    return _asr(
        models.EncDecMultiTaskModel,
        trainer,
        {"prompt_format": "canary", "text_field": "text", "lang_field": "target_lang", **train_ds},
        prompt_format="canary",
        restore_timestamps_model=False,
        model_defaults={"asr_enc_hidden": 16, "lm_enc_hidden": 16, "lm_dec_hidden": 16},
        tokenizer={
            "dir": None,
            "type": "agg",
            "langs": {name: {"dir": str(folder / part), "type": "bpe"} for name, part in parts.items()},
            "custom_tokenizer": {"_target_": f"{CanaryTokenizer.__module__}.CanaryTokenizer", "tokenizers": None},
        },
        transf_decoder={
            "_target_": f"{_MODULES}.transformer.get_nemo_transformer",
            "model_name": None,
            "pretrained": False,
            "encoder": False,
            "pre_ln_final_layer_norm": True,
            "config_dict": {**decoder, "hidden_act": "relu", "vocab_size": None},
        },
        head={
            "_target_": "nemo.collections.asr.parts.submodules.token_classifier.TokenClassifier",
            "num_layers": 1,
            "log_softmax": True,
            "hidden_size": 16,
            "num_classes": None,
            "dropout": 0.0,
        },
        decoding={"strategy": "beam", "beam": {"beam_size": 1, "max_generation_delta": 1}},
        loss={
            "_target_": "nemo.collections.common.losses.smoothed_cross_entropy.SmoothedCrossEntropyLoss",
            "label_smoothing": 0.0,
            "pad_id": None,
        },
    )


def salm(folder, train_ds, **data):
    """The model, and its own DataModule."""
    from nemo.collections.speechlm2 import SALM, DataModule, SALMDataset

    connector = {"_target_": "nemo.collections.speechlm2.modules.perception.IdentityConnector", "d_model": 16}
    perception = {"output_dim": 32, "encoder": _ENCODER, "preprocessor": _PREPROCESSOR, "modality_adapter": connector}
    torch.manual_seed(0)
    model = SALM(
        {
            "pretrained_llm": str(folder / "llm"),
            "pretrained_asr": None,
            "pretrained_weights": False,
            "prompt_format": "qwen",
            "audio_locator_tag": AUDIO_TAG,
            "perception": perception,
            "freeze_params": [r"^llm\..+$", r"^embed_tokens\..+$"],
            "optimizer": {"_target_": "torch.optim.AdamW", "lr": 1e-4},
        }
    )
    config = OmegaConf.create({"train_ds": train_ds, **data})
    return model, DataModule(config, tokenizer=model.tokenizer, dataset=SALMDataset(model.tokenizer))


def _asr(cls, trainer, train_ds, **config):
    config |= {"sample_rate": 16_000, "preprocessor": _PREPROCESSOR, "encoder": _ENCODER, "train_ds": train_ds}
    torch.manual_seed(0)
    return cls(OmegaConf.create(config | {"log_prediction": False, "optim": {"name": "adamw", "lr": 1e-4}}), trainer)


@cache
def _write_corpus(folder):
    folder.mkdir()
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefghij"), rng.integers(2, 7))) for _ in range(300)]
    rows, cuts = [], []
    for index in range(COUNT):
        seconds, path = round(rng.uniform(0.5, 3), 2), folder / f"{index}.wav"
        soundfile.write(path, rng.uniform(-0.3, 0.3, round(seconds * 16_000)), 16_000)
        rate = rng.uniform(1.5, 4) * (2.5 if index % 40 == 0 else 1)  # A few speakers say far more.
        text = " ".join(rng.choice(words, max(round(seconds * rate), 1)))
        task = {"source_lang": "en", "target_lang": "en", "taskname": "asr", "pnc": "no"}
        rows.append({"audio_filepath": str(path), "duration": seconds, "text": text, **task})
        cuts.append(cut := Recording.from_file(path).to_cut())
        cut.supervisions = [SupervisionSegment(cut.id, cut.recording_id, 0, seconds, text=text)]
    _write_lines(folder / "train.json", rows)
    CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl")
    _write_lines(folder / "conversations.jsonl", [_conversation(index, rows, rng) for index in range(COUNT)])
    for shard in range(SHARDS):
        names = [f"{index}.wav" for index in range(shard, COUNT, SHARDS)]
        with tarfile.open(folder / f"audio_{shard}.tar", "w") as archive:
            for name in names:
                archive.add(folder / name, name)
        members = zip(rows[shard::SHARDS], names, strict=True)
        _write_lines(
            folder / f"manifest_{shard}.json", [row | {"audio_filepath": n, "shard_id": shard} for row, n in members]
        )
    _write_tokenizers(folder, [row["text"] for row in rows])
    return folder


def _conversation(index, rows, rng):
    heard = [rows[(index + 37 * turn) % COUNT] for turn in range(rng.choice([0, 1, 1, 2]))]
    turns = [{"from": "User", "type": "text", "value": rows[index - 1]["text"][:20]}]
    turns += [{"from": "User", "type": "audio", "value": r["audio_filepath"], "duration": r["duration"]} for r in heard]
    answer = {"from": "Assistant", "type": "text", "value": rows[index]["text"]}
    return {"id": f"c{index}", "conversations": [*turns, answer]}


def _write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _write_tokenizers(folder, texts):
    import sentencepiece
    import tokenizers
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    (pieces := folder / "pieces").mkdir()
    options = {"vocab_size": 128, "model_type": "bpe", "bos_id": -1, "eos_id": -1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix=pieces / "tokenizer", **options
    )
    lines = (pieces / "tokenizer.vocab").read_text().splitlines()
    (pieces / "vocab.txt").write_text("\n".join(line.split("\t")[0] for line in lines))

    tokenizer, byte_level = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level(), tokenizers.decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    options = {"initial_alphabet": byte_level.alphabet(), "special_tokens": list(special.values())}
    tokenizer.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=900, show_progress=False, **options))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder / "llm")
    sizes = {"vocab_size": 1024, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    LlamaConfig(num_attention_heads=2, num_key_value_heads=2, **sizes).save_pretrained(folder / "llm")
