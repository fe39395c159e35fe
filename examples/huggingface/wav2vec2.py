"""Fine-tune wav2vec 2.0 on a Lhotse cuts manifest of 16 kHz audio, one utterance a cut.

python -m examples.huggingface.wav2vec2 cuts.jsonl.gz
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import pytorch_lightning as pl
import torch
from lhotse import CutSet
from lhotse.cut import Cut
from torch.utils.data import DataLoader
from transformers import BatchFeature, Wav2Vec2ForCTC, Wav2Vec2Processor

from memguard import MemGuard, MemoryBatchSampler

NAME = "facebook/wav2vec2-base-960h"


class Recognizer(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        # This checkpoint has no weights for SpecAugment's mask.
        self.model = Wav2Vec2ForCTC.from_pretrained(NAME, mask_time_prob=0.0).train()
        self.model.freeze_feature_encoder()

    def training_step(self, batch: BatchFeature, batch_idx: int) -> torch.Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


@dataclass(frozen=True)
class Collator:
    processor: Wav2Vec2Processor

    def __call__(self, cuts: Sequence[Cut]) -> BatchFeature:
        audio, texts = [cut.load_audio()[0] for cut in cuts], [cut.supervisions[0].text.upper() for cut in cuts]
        batch = self.processor.feature_extractor(audio, sampling_rate=16_000, padding=True, return_tensors="pt")
        labels = self.processor.tokenizer(texts, padding=True, return_tensors="pt")
        batch["labels"] = labels.input_ids.masked_fill(labels.attention_mask == 0, -100)
        return batch


def make_loader(cuts: Sequence[Cut], max_frames: int | None = None) -> DataLoader:
    sampler = MemoryBatchSampler([cut.num_samples for cut in cuts], max_frames=max_frames, shuffle=True)
    return DataLoader(cuts, batch_sampler=sampler, collate_fn=Collator(Wav2Vec2Processor.from_pretrained(NAME)))


if __name__ == "__main__":
    trainer = pl.Trainer(callbacks=[MemGuard()], max_steps=10_000, use_distributed_sampler=False)
    trainer.fit(Recognizer(), make_loader(list(CutSet.from_file(sys.argv[1]))))
