"""transformers' Trainer with ``keep_batches``."""

import pytest
import torch

from memguard import guard_trainer
from tests.splitting.parts import KEEP

transformers = pytest.importorskip("transformers")


class TwoPoints(torch.optim.SGD):
    """Like a schedule-free optimizer, it evaluates at other weights than it trains."""

    is_training = True

    @torch.no_grad()
    def train(self, mode=True):
        for parameter in self.param_groups[0]["params"] if mode != self.is_training else ():
            parameter.mul_(2.0 if mode else 0.5)
        self.is_training = mode

    def eval(self):
        self.train(False)


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def make_trainer(folder, *, counts_items=True, optimizer=torch.optim.SGD, **arguments):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1000, use_cache=False, **sizes))
    rows = [{"input_ids": torch.randint(1, 1000, (int(size),))} for size in torch.randint(8, 48, (64,))]
    args = transformers.TrainingArguments(
        folder, per_device_train_batch_size=16, per_device_eval_batch_size=16, max_steps=4, use_cpu=True, report_to=[],
        save_strategy="no", disable_tqdm=True, logging_steps=1, **arguments,
    )  # fmt: skip
    optimizers = optimizer(model.parameters(), lr=0.1), None
    trainer = transformers.Trainer(model, args, collate, rows, rows[:2], optimizers=optimizers)
    trainer.model_accepts_loss_kwargs = counts_items
    return trainer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"counts_items": False},
        {"gradient_accumulation_steps": 2},
        {"gradient_checkpointing": True},
        {"optimizer": TwoPoints, "eval_strategy": "steps", "eval_steps": 1},
    ],
    ids=lambda options: next(iter(options), "plain"),
)
def test_the_weights_and_the_logged_loss_are_an_unguarded_runs(tmp_path, options):
    reference, trainer = make_trainer(tmp_path, **options), make_trainer(tmp_path, **options)
    guard = guard_trainer(trainer, memory_limit="4MiB", **KEEP)
    assert trainer.train().training_loss == pytest.approx(reference.train().training_loss, rel=1e-5)
    assert guard.stats.splits == guard.stats.steps >= 4
    torch.testing.assert_close(trainer.model.state_dict(), reference.model.state_dict(), rtol=1e-5, atol=1e-6)


def test_predictions_are_split_where_there_is_no_loss_to_merge(tmp_path):
    reference, trainer = make_trainer(tmp_path), make_trainer(tmp_path)
    guard = guard_trainer(trainer, memory_limit="2MiB", **KEEP)
    for each in (reference, trainer):
        each.data_collator = lambda rows: {name: value for name, value in collate(rows).items() if name != "labels"}
        each.preprocess_logits_for_metrics = lambda logits, _: logits[..., :4].clone()
    found, expected = (each.predict(each.train_dataset).predictions for each in (trainer, reference))
    assert guard.stats.splits == 3
    torch.testing.assert_close(found, expected)
