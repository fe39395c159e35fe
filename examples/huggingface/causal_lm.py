"""Fine-tune a causal language model on a text file, one example a line.

python -m examples.huggingface.causal_lm corpus.txt
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding, DataCollatorForLanguageModeling

from memguard import MemGuard, MemoryBatchSampler

NAME = "distilbert/distilgpt2"


class LanguageModel(pl.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model.train()

    def training_step(self, batch: BatchEncoding, batch_idx: int) -> torch.Tensor:
        return self.model(**batch, use_cache=False).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def make_loader(texts: Sequence[str], max_frames: int | None = None) -> DataLoader:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    rows = [{"input_ids": ids} for ids in tokenizer(texts, truncation=True).input_ids if len(ids) > 1]
    sampler = MemoryBatchSampler([len(row["input_ids"]) for row in rows], max_frames=max_frames, shuffle=True)
    return DataLoader(rows, batch_sampler=sampler, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False))


if __name__ == "__main__":
    trainer = pl.Trainer(callbacks=[MemGuard()], max_steps=10_000, use_distributed_sampler=False)
    lines = Path(sys.argv[1]).read_text().splitlines()
    trainer.fit(LanguageModel(AutoModelForCausalLM.from_pretrained(NAME)), make_loader(lines))
