"""Batches without padding."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from torch import nn

from memguard import Guard, Signature, UnknownLayoutError, signature_of, split_batch
from memguard.batches.registry import examples_of
from memguard.memory.model import MemoryModel
from tests.batches.helpers import assert_takes, lengths, pad, utterances, utterances_and_rows
from tests.toy import events


def offsets(rows):
    return torch.tensor([0, *accumulate(map(len, rows))], dtype=torch.int32)


def both_packed(chosen):
    features, tokens = [e.features for e in chosen], [e.tokens for e in chosen]
    return {
        "features": torch.cat(features),
        "feature_cu_seqlens": offsets(features),
        "max_feature_len": max(map(len, features)),
        "labels": torch.cat(tokens),
        "label_cu_seqlens": offsets(tokens),
        "ids": [e.id for e in chosen],
    }


def one_row(chosen):
    features = [e.features for e in chosen]
    longest = torch.tensor(max(map(len, features)))
    return {"x": torch.cat(features)[None], "cu_seqlens": offsets(features), "max_seqlen": longest}


def padded_targets(chosen):
    tokens = [e.tokens for e in chosen]
    return one_row(chosen) | {"targets": pad(tokens), "target_lens": lengths(tokens)}


@pytest.mark.parametrize("collate", [both_packed, one_row])
@given(utterances_and_rows())
def test_rows_are_taken_and_offsets_recomputed(collate, case):
    examples, rows = case
    assert_takes(collate, examples, rows)
    batch = collate(examples)
    assert [e.frames for e in examples_of(batch)] == [len(e.features) for e in examples]
    assert signature_of(batch).terms[1] == pytest.approx(sum(len(e.features) for e in examples))
    assert signature_of(batch).terms == pytest.approx(Signature.holding(examples_of(batch)).terms)


def test_padded_fields_beside_packed_ones():
    examples = utterances([(9, 2), (4, 5), (7, 1)])
    assert_takes(padded_targets, examples, [2, 0])
    assert signature_of(padded_targets(examples)) == Signature(3, 9, 5)
    assert signature_of(padded_targets(examples)).terms[:3] == pytest.approx((3, 20, 15))


@pytest.mark.parametrize(
    ("batch", "reason"),
    [
        ({"x": torch.ones(6), "cu_seqlens": [0, 2, 6], "y": torch.ones(5), "y_cu_seqlens": [0, 5]}, "numbers of rows"),
        ({"x": torch.ones(6), "a_cu_seqlens": [0, 2, 6], "b_cu_seqlens": [0, 3, 6]}, "'x' could go with any of"),
        ({"x": torch.ones(6), "cu_seqlens": [0, 2, 6, -1]}, "does not rise from 0"),
        ({"x": torch.ones(8), "cu_seqlens": [0, 2, 6]}, "nothing shows which parts"),
    ],
)
def test_unclear_offsets_are_refused(batch, reason):
    with pytest.raises(UnknownLayoutError, match=reason):
        split_batch({key: torch.as_tensor(value) for key, value in batch.items()}, 2)


def test_the_memory_models_state_keeps_the_sums():
    model, restored = MemoryModel(), MemoryModel()
    signatures = [signature_of(one_row(utterances([(50, 1), (size, 1)]))) for size in range(5, 50, 5)]
    for signature in signatures:
        model.observe(signature, round(1000 * signature.terms[1]))
    restored.load_state_dict(model.state_dict())
    assert [restored.predict(each) for each in signatures] == pytest.approx(range(55_000, 100_000, 5000), rel=0.01)


class Attention(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.layers = kind, nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 16))
        self.embedding = nn.Embedding(5000, 2)

    def loss(self, batch):
        x = self.layers(batch["features"] / 1e6)
        bounds = list(pairwise(batch["feature_cu_seqlens"].tolist()))
        if self.kind == "by_row":
            x = torch.cat([(x[a:b] @ x[a:b].T).softmax(-1) @ x[a:b] for a, b in bounds])
        return x.square().mean() + self.embedding(batch["labels"]).repeat(1, 200).tanh().mean()


@pytest.mark.parametrize("kind", ["linear", "by_row"])
def test_the_peak_is_predicted_within_3_percent(tmp_path, kind):
    rng, model = np.random.default_rng(0), Attention(kind)
    optimizer = torch.optim.SGD(model.parameters())
    with Guard(model, optimizer, memory_limit="64MiB", dump_dir=tmp_path / "memguard") as guard:
        for _ in range(40):
            frames = np.clip(rng.lognormal(4.3, 0.8, rng.integers(4, 16)), 5, 400).astype(int)
            optimizer.zero_grad()
            guard.backward(both_packed(utterances([(size, rng.integers(5, 60)) for size in frames])), model.loss)
            optimizer.step()
    steps = events(tmp_path, "step")[20:]
    assert len(steps) == 20
    assert max(abs(step["predicted_bytes"] / step["batch_peak_bytes"] - 1) for step in steps) < 0.03
