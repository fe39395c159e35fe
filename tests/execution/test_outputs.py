"""What a step returns for a split batch is what it would have returned for the whole."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from memguard import MemGuard
from memguard.memory.cpu import CpuMeter
from memguard.splitting.adapter import Result
from memguard.splitting.outputs import Merger
from tests.toy import ROOMY, Toy, events, fit, lengths, loader, pl, too_many, trainer

SIZES = lengths(8)


@dataclass
class Scores:
    totals: torch.Tensor


class Returning(Toy):
    def __init__(self, make, **options):
        super().__init__(**options)
        self.make = make

    def predict_step(self, batch, batch_idx):
        return self.make(self.token_losses(batch))

    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "extra": self.make(self.token_losses(batch).detach())}

    def on_train_batch_end(self, outputs, *_):
        self.extra = outputs["extra"]


def whole_and_split(folder, make):
    whole = trainer(folder).predict(Returning(make), loader(SIZES))
    model = Returning(make, spike=too_many(3, "forward"))
    return whole[0], trainer(folder, MemGuard(memory_limit=ROOMY)).predict(model, loader(SIZES))[0]


def test_arrays(tmp_path):
    whole, split = whole_and_split(tmp_path, lambda losses: (losses.numpy(), losses.sum(1).numpy().mean()))
    np.testing.assert_allclose(split[0], whole[0], rtol=1e-5)
    assert split[1] == pytest.approx(whole[1], rel=1e-5)


def test_counts_that_happen_to_be_equal_are_still_summed(tmp_path):
    _, split = whole_and_split(tmp_path, lambda losses: {"hits": torch.tensor(1), "correct": 1, "classes": 12})
    assert split["hits"] == split["correct"] > 1
    assert split["classes"] == 12


def test_large_items_of_a_list_go_back_to_their_device():
    results = [Result([torch.ones(4)], rows=(row,)) for row in (1, 0)]
    results = [replace(result, devices={id(result.outputs[0]): torch.device("meta")}) for result in results]
    assert [item.device.type for item in Merger(results, CpuMeter(2**20), pytest.fail).merge()] == ["meta"] * 2


def test_a_dataclass_keeps_its_class(tmp_path):
    whole, split = whole_and_split(tmp_path, lambda losses: Scores(losses.sum(1)))
    torch.testing.assert_close(split.totals, whole.totals)


def test_a_transformers_output_keeps_its_class(tmp_path):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    whole, split = whole_and_split(tmp_path, lambda losses: outputs.CausalLMOutput(logits=losses))
    torch.testing.assert_close((split.logits, split["logits"]), (whole.logits, whole.logits))


def test_a_generated_text_follows_a_prompt_that_is_padded_on_the_left(tmp_path):
    class Generates(pl.LightningModule):
        def predict_step(self, batch, batch_idx):
            torch.empty(len(batch["input_ids"]) << 20)
            return torch.cat([batch["input_ids"], batch["input_ids"][:, -2:] + 100], dim=1)

    mask = (torch.arange(8) >= 8 - torch.tensor([8, 7, 6, 5, 3, 2])[:, None]).long()
    data = DataLoader([{"input_ids": torch.arange(1, 9) * mask, "attention_mask": mask}], batch_size=None)
    guard = MemGuard(memory_limit="20MiB")
    assert torch.equal(
        trainer(tmp_path, guard).predict(Generates(), data)[0], trainer(tmp_path).predict(Generates(), data)[0]
    )
    assert guard.stats.splits == 1


def test_a_training_output_that_cannot_be_merged_is_reported_once(tmp_path):
    fit(tmp_path, Returning(torch.flatten, spike=too_many(3, "forward")), loader(SIZES * 2))
    assert [event["kind"] for event in events(tmp_path, "notice")].count("unmerged_output") == 1


@pytest.mark.parametrize(("width", "stays_on_host"), [(2**16, False), (2**20, True)])
def test_large_outputs_take_no_room_from_later_pieces(tmp_path, width, stays_on_host):
    def make(losses):
        return losses.sum(1, keepdim=True).repeat(1, width)

    reference, model = Returning(make), Returning(make, spike=too_many(3, "forward"))
    trainer(tmp_path).fit(reference, loader(SIZES))
    guard = fit(tmp_path, model, loader(SIZES), limit="20MiB")
    assert guard.stats.skipped_examples == 0
    torch.testing.assert_close(model.extra, reference.extra)
    assert ("outputs_on_host" in [event["kind"] for event in events(tmp_path, "notice")]) is stays_on_host
