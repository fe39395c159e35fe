"""Micro-batches share what is drawn once a batch, and each example has noise of its own."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from memguard import is_trial
from memguard.rescue.generators import as_source
from memguard.splitting.chance import Chance, Drawn
from tests.deep import Network
from tests.splitting.parts import KEEP, batches, said, same_updates, small, train
from tests.toy import loader

CHOICES = {
    "python": random.random,
    "numpy": np.random.rand,
    "torch": lambda: float(torch.rand([])),
    "vector": lambda: float(torch.empty(3).uniform_().mean()),
}


@pytest.mark.parametrize("source", CHOICES)
def test_a_choice_is_that_of_an_unguarded_run(tmp_path, source):
    def step(model, batch, _):
        return model({**batch, "features": batch["features"] * CHOICES[source]() + CHOICES[source]()})

    assert same_updates(tmp_path, small, batches(3), step).stats.splits == 3


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_torchs_generator_makes_shared_choices_between_masks_that_differ(tmp_path, is_checkpointed):
    seen = {}

    def layer(hidden, index):
        mask, choice = nn.functional.dropout(torch.ones(len(hidden), 64)), torch.rand([])
        if not is_trial():
            seen.setdefault(index, set()).add((float(choice), *map(tuple, mask.tolist())))
        return hidden * choice * mask.mean(1)[:, None, None]

    def step(model, batch, index):
        features = batch["features"].requires_grad_()
        features = (
            checkpoint(layer, features, index, use_reentrant=False) if is_checkpointed else layer(features, index)
        )
        return model({**batch, "features": features})

    run = train(tmp_path, small(), batches(3), step, **KEEP)
    assert [len(calls) for calls in seen.values()] == run.counts
    assert min(run.counts) > 1
    assert [len({choice for choice, *_ in calls}) for calls in seen.values()] == [1, 1, 1]
    assert len({choice for calls in seen.values() for choice, *_ in calls}) == 3
    assert len({mask for calls in seen.values() for _, *masks in calls for mask in masks}) == 3 * 24


def test_a_choice_whose_bounds_follow_the_padded_length_keeps_the_padding(tmp_path):
    def step(model, batch, _):
        """As WeNet draws a chunk size."""
        chunk = int(torch.randint(1, batch["features"].shape[1], (1,)))
        return model({**batch, "features": batch["features"] * (1 + chunk % 25 / 25)})

    assert same_updates(tmp_path, small, batches(3), step).stats.splits == 3
    assert "a random choice depends on" in said(tmp_path, "split")[0]


def test_a_choice_that_is_first_drawn_in_a_later_batch_is_shared_too(tmp_path):
    seen = set()

    def step(model, batch, index):
        features = nn.functional.dropout(batch["features"]) * torch.rand([])
        if index:
            choice = float(torch.rand([]))
            seen.add((index, choice))
        return model({**batch, "features": features})

    run = train(tmp_path, small(), batches(3), step, **KEEP)
    assert (run.stats.splits, sum(index == 2 for index, _ in seen)) == (3, 1)


def test_a_models_own_generator_on_the_host_is_rewound_beside_dropout_on_a_gpu():
    chance, choice, dropout = Chance(nn.Identity(), torch.device("cuda")), ("rand", "", 1), ("dropout", "", 2)
    chance.learn(*(Drawn({choice: [((), "cpu")], dropout: [((rows,), "cuda")]}) for rows in (5, 2)))
    assert chance._is_rewound(as_source(torch.Generator()), {"cpu"})


class Gain(nn.Module):
    def __init__(self, draw, seen):
        super().__init__()
        self.draw, self.note = draw, seen.extend

    def forward(self, features):
        if not self.training:
            return features
        gains = torch.as_tensor(self.draw(len(features))).float()
        self.note([] if is_trial() else gains.tolist())
        return features * gains[:, None, None]


class Augmented(Network):
    def __init__(self, draw, seen, loss="attention"):
        super().__init__(loss, layers=3)
        self.gain = Gain(draw, seen)

    def forward(self, batch):
        return super().forward({**batch, "features": self.gain(batch["features"])})


NOISES = {
    "numpy": np.random.rand,
    "torch": torch.rand,
    "python": lambda size: [random.random() for _ in range(size)],
    "scalars": lambda size: [torch.randn(()) for _ in range(size)],
}


@pytest.mark.parametrize("source", NOISES)
def test_each_example_gets_augmentation_of_its_own(tmp_path, source):
    seen = []
    run = train(tmp_path, Augmented(NOISES[source], seen), batches(1), **KEEP)
    assert (run.stats.splits, len(set(seen)), len(seen)) == (1, 24, 24)


def test_a_term_that_exists_only_in_training_does_not_hide_behind_augmentation(tmp_path):
    def step(model, batch, _):
        model.loss_name = "ctc_and_attention" if model.training else "attention"
        return model(batch)

    run = same_updates(tmp_path, lambda: Augmented(np.random.rand, [], "ctc_and_attention"), batches(1), step)
    assert run.counts == [1]


def test_a_generator_that_cannot_both_be_rewound_and_go_on_rules_a_split_out(tmp_path):
    def step(model, batch, _):
        return model(batch) * np.random.rand()

    assert same_updates(tmp_path, lambda: Augmented(np.random.rand, []), batches(1), step).counts == [1]
    assert "random generator" in said(tmp_path, "whole")[0]


def test_mixup_runs_whole(tmp_path):
    def step(model, batch, _):
        return model({**batch, "features": batch["features"] + batch["features"][torch.randperm(len(batch["ids"]))]})

    assert same_updates(tmp_path, small, step=step).counts == [1, 1]


def test_wav2vec2_drops_the_same_layers_in_all_micro_batches(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.Wav2Vec2Config(
        vocab_size=12, hidden_size=32, num_hidden_layers=6, num_attention_heads=2, intermediate_size=64,
        conv_dim=(16, 16), conv_stride=(2, 2), conv_kernel=(2, 2), num_conv_pos_embeddings=4, feat_extract_norm="layer",
        num_conv_pos_embedding_groups=2, layerdrop=0.4, mask_time_prob=0.2, mask_time_length=2,
    )  # fmt: skip
    model, layers = transformers.Wav2Vec2ForCTC(config), {}

    def step(model, batch, index):
        samples, used = batch["features"].flatten(1), []
        mask = torch.arange(samples.shape[1]) < 8 * batch["feature_lens"][:, None]
        hooks = [
            each.register_forward_hook(lambda *args: used.append(id(args[0]))) for each in model.wav2vec2.encoder.layers
        ]
        loss = model(samples, mask, labels=batch["tokens"].masked_fill(batch["tokens"] == 0, -100)).loss
        for hook in hooks:
            hook.remove()
        if not is_trial():
            layers.setdefault(index, set()).add(tuple(used))
        return loss

    run = train(tmp_path, model, loader([(20 + row % 7, 3 + row % 4) for row in range(48)], 16), step, "3MiB", **KEEP)
    assert run.stats.splits == 3
    assert [len(choices) for choices in layers.values()] == [1, 1, 1]
    assert len(set().union(*layers.values())) > 1
