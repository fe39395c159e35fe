"""Each of transformers' undeclared names is used once, so that a release which moves one fails here, not in a run."""

from unittest import mock

import pytest

from memguard.private import transformers as private
from tests.integrations.test_transformers import _own_accelerate_state, as_text, llama, rows  # noqa: F401

transformers = pytest.importorskip("transformers")


def test_the_trainer_calls_its_methods_and_keeps_the_options_for_generate(tmp_path):
    args = transformers.Seq2SeqTrainingArguments(tmp_path, max_steps=1, save_steps=1, use_cpu=True, report_to=[])
    trainer = transformers.Seq2SeqTrainer(llama(), args, data_collator=as_text, train_dataset=rows(4))
    for name in (private.TRAIN_SAMPLER, private.SAVE_CHECKPOINT):
        setattr(trainer, name, mock.Mock(wraps=getattr(trainer, name)))
    trainer.train()
    assert [getattr(trainer, name).call_count for name in (private.TRAIN_SAMPLER, private.SAVE_CHECKPOINT)] == [1, 1]
    assert private.generation_options(trainer) == {}
    trainer.evaluate(rows(2), pad_token_id=7)
    assert private.generation_options(trainer)["pad_token_id"] == 7
