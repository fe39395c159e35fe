"""Unusual batches are read, copied and stored correctly, or refused as of unknown layout."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from lhotse import CutSet

from memguard import Example, Layout, Signature, UnknownLayoutError, register_layout, signature_of, split_batch
from memguard.batches import registry
from memguard.batches.stored import from_plain, to_plain
from memguard.batches.tensors import copy_batch


@pytest.mark.parametrize(
    "convert", [np.int16, np.float32, np.array, torch.tensor, lambda length: torch.tensor([float(length)])]
)
def test_a_layout_may_give_any_kind_of_number(monkeypatch, convert):
    class Lengths(Layout):
        def matches(self, batch):
            return isinstance(batch, list)

        def examples(self, batch):
            return [Example(convert(length), convert(2), torch.tensor(length), convert(1)) for length in batch]

        def take(self, batch, rows):
            return [batch[row] for row in rows]

    monkeypatch.setattr(registry, "_layouts", list(registry._layouts))
    register_layout(Lengths)
    batch = [300, 100, 400, 200]
    assert {signature_of(batch), Signature(convert(4), convert(400), convert(2))} == {Signature(4, 400, 2)}
    assert json.dumps(dataclasses.astuple(registry.examples_of(batch)[0])) == '[300, 2, "300", 1]'
    assert split_batch(batch, 2) == [[300, 400], [100, 200]]


class NewTakesArguments:
    def __new__(cls, x):
        return super().__new__(cls)

    def __init__(self, x):
        self.x = x


class DictWhoseNewTakesArguments(dict):
    def __new__(cls, x):
        return super().__new__(cls)

    def __init__(self, x):
        super().__init__(x=x)
        self.x = x


@pytest.mark.parametrize("cls", [NewTakesArguments, DictWhoseNewTakesArguments])
def test_a_class_whose_new_takes_arguments(cls):
    batch = cls(torch.rand(4, 10, 3))
    copied, halves = copy_batch(batch), split_batch(batch, 2)
    assert {type(copied), *map(type, halves)} == {cls}
    assert copied.x is not batch.x
    for x in (copied.x, torch.cat([half.x for half in halves]), from_plain(to_plain(batch)).x):
        assert torch.equal(x, batch.x)


def test_big_endian_arrays():
    lengths = np.array([10, 5, 3, 2], ">i4")
    batch = {"x": ((np.arange(10) < lengths[:, None]) * np.arange(1, 11)).astype(">f4"), "x_lens": lengths}
    short = split_batch(batch, 2)[1]
    assert (short["x"].tolist(), short["x_lens"].tolist()) == ([[1, 2, 3], [1, 2, 0]], [3, 2])
    for other in (short, copy_batch(batch), from_plain(to_plain(batch))):
        assert (other["x"].dtype.str, other["x_lens"].dtype.str) == (">f4", ">i4")
    assert np.array_equal(from_plain(to_plain(batch))["x"], batch["x"])


@pytest.mark.parametrize("batch", [CutSet(), {"cuts": CutSet()}, {"x": np.zeros((0, 3), np.longdouble)}])
def test_an_empty_batch(batch):
    with pytest.raises(UnknownLayoutError):
        signature_of(batch)
    assert type(from_plain(to_plain(copy_batch(batch)))) is type(batch)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.parametrize("in_list", [False, True])
def test_nested_tensors(layout, in_list):
    nested = torch.nested.nested_tensor([torch.ones(5, 3), torch.ones(2, 3)], layout=layout)
    batch = {"x": [nested, nested] if in_list else nested}
    with pytest.raises(UnknownLayoutError, match="nested"):
        signature_of(batch)
    assert [len(row) for row in copy_batch({"x": nested})["x"].unbind()] == [5, 2]
    assert from_plain(to_plain({"x": nested, "y": 1}))["y"] == 1
