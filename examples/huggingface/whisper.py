"""Fine-tune Whisper with transformers' Seq2SeqTrainer on Lhotse cuts of 16 kHz audio, each at most 30 s.

python -m examples.huggingface.whisper train.jsonl.gz dev.jsonl.gz
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lhotse import CutSet
from lhotse.cut import Cut
from transformers import (
    BatchFeature,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

from memguard import guard_trainer

NAME = "openai/whisper-tiny"


@dataclass(frozen=True)
class Collator:
    processor: WhisperProcessor

    def __call__(self, cuts: Sequence[Cut]) -> BatchFeature:
        audio, texts = [cut.load_audio()[0] for cut in cuts], [cut.supervisions[0].text for cut in cuts]
        batch = self.processor.feature_extractor(audio, sampling_rate=16_000, return_tensors="pt")
        labels = self.processor.tokenizer(texts, padding=True, return_tensors="pt")
        # The model puts the start token in front by itself.
        batch["labels"] = labels.input_ids.masked_fill(labels.attention_mask == 0, -100)[:, 1:]
        return batch


def make_trainer(train: Sequence[Cut], dev: Sequence[Cut], **arguments: Any) -> Seq2SeqTrainer:
    args = Seq2SeqTrainingArguments(remove_unused_columns=False, learning_rate=1e-5, **arguments)
    collator = Collator(WhisperProcessor.from_pretrained(NAME, language="en", task="transcribe"))
    model = WhisperForConditionalGeneration.from_pretrained(NAME)
    return Seq2SeqTrainer(model, args, data_collator=collator, train_dataset=train, eval_dataset=dev)


if __name__ == "__main__":
    train, dev = (list(CutSet.from_file(path)) for path in sys.argv[1:3])
    trainer = make_trainer(train, dev, output_dir="whisper", per_device_train_batch_size=64, eval_strategy="epoch")
    guard_trainer(trainer)
    trainer.train()
