"""The SALM recipe with a tiny model, made-up data and two faults, on a CPU under a memory limit.

Batches grow to fill the budget. Then a cache starts to grow, and one conversation has an answer far too long.

python examples/nemo/salm_demo.py FOLDER
"""

import json
import sys
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import numpy as np
import soundfile
import torch
from omegaconf import OmegaConf
from salm import train
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

WORDS = [f"w{index}" for index in range(4000)]
CONVERSATIONS, OUTLIER_AT, CACHE_FROM_STEP = 900, 560, 25
SMALL = """
memguard: { memory_limit: 32MiB }
trainer: { accelerator: cpu, max_steps: 52, limit_train_batches: 52, limit_val_batches: 1, num_sanity_val_steps: 0,
           enable_progress_bar: false, enable_model_summary: false }
exp_manager: { create_tensorboard_logger: false, create_checkpoint_callback: false }
model:
  pretrained_asr: null
  pretrained_weights: false
  perception:
    output_dim: 32
    modality_adapter: { d_model: 16 }
    preprocessor: { _target_: nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor, features: 32 }
    encoder: { _target_: nemo.collections.asr.modules.ConformerEncoder, feat_in: 32, d_model: 16, n_layers: 1,
               n_heads: 2, subsampling: dw_striding, subsampling_factor: 8, subsampling_conv_channels: 8,
               conv_norm_type: layer_norm, pos_emb_max_len: 200 }
data:
  train_ds: { num_workers: 0, num_buckets: 3, shuffle: false, shard_seed: 0, bucket_buffer_size: 100,
              shuffle_buffer_size: 0, num_cuts_for_bins_estimate: 100, concurrent_bucketing: false }
"""


class GrowingCache(pl.Callback):
    """Keeps a little of each step on the device, and never lets it go."""

    def __init__(self) -> None:
        self.cache: list[torch.Tensor] = []

    def on_train_batch_end(self, trainer: pl.Trainer, module: pl.LightningModule, *_: Any) -> None:
        if trainer.global_step >= CACHE_FROM_STEP:
            self.cache.append(torch.zeros(96 * 1024, dtype=torch.uint8, device=module.device))


def write_conversations(folder: Path) -> None:
    rng, lines = np.random.default_rng(0), []
    for tenths in range(5, 21):
        soundfile.write(folder / f"{tenths}.wav", rng.uniform(-0.3, 0.3, 1600 * tenths), 16_000)
    for index in range(CONVERSATIONS):
        tenths = int(rng.integers(5, 21))
        words = 3000 if index == OUTLIER_AT else round(tenths * rng.uniform(1, 3))
        turns = [
            {"from": "User", "type": "audio", "value": str(folder / f"{tenths}.wav"), "duration": tenths / 10},
            {"from": "Assistant", "type": "text", "value": " ".join(rng.choice(WORDS, words))},
        ]
        lines.append(json.dumps({"id": f"talk-{index}", "conversations": turns}) + "\n")
    (folder / "train.jsonl").write_text("".join(lines))
    (folder / "dev.jsonl").write_text("".join(lines[:16]))


def write_language_model(folder: Path) -> None:
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<unk>", "<|im_start|>", "<|im_end|>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    marks = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **marks).save_pretrained(folder)
    config = LlamaConfig(vocab_size=4096, hidden_size=32, intermediate_size=64, num_attention_heads=2)
    config.num_hidden_layers = 1
    config.save_pretrained(folder)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_conversations(folder)
    write_language_model(folder / "llm")
    cfg: Any = OmegaConf.merge(OmegaConf.load(Path(__file__).with_name("salm.yaml")), OmegaConf.create(SMALL))
    cfg.train_manifest, cfg.dev_manifest = str(folder / "train.jsonl"), str(folder / "dev.jsonl")
    cfg.model.pretrained_llm, cfg.exp_manager.exp_dir = str(folder / "llm"), str(folder / "exp")
    train(cfg, GrowingCache())


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "salm-demo").resolve())
