from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from lhotse.testing.dummies import dummy_cut
from torch.nn.utils.rnn import pack_sequence

from memguard.batches.tensors import copy_batch, map_tensors, tensors_in

One = namedtuple("One", ["x"])


@dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor


class Wrapper(Mapping):
    def __init__(self, x):
        self._items = {"x": x}

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return 1


class OwnAttributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


CONTAINERS = [
    *(lambda x, cls=cls: cls({"x": x}) for cls in (dict, OrderedDict, UserDict, MappingProxyType)),
    *(lambda x, cls=cls: cls(["text", x]) for cls in (list, tuple, deque)),
    *(lambda x, cls=cls: cls(x=x) for cls in (One, Frozen, Wrapper, SimpleNamespace, OwnAttributes)),
    lambda x: defaultdict(list, x=x),
]


@pytest.mark.parametrize("hold", CONTAINERS)
def test_a_copy_can_be_edited_without_touching_the_original(hold):
    x = torch.ones(2)
    batch = hold([hold(x)])
    twin = copy_batch(batch)
    (copied,) = tensors_in(twin)
    copied += 1
    assert type(twin) is type(batch)
    assert copied.tolist() == [2, 2]
    assert [tensor.tolist() for tensor in tensors_in(batch)] == [[1, 1]]


def test_special_dicts_keep_their_ways():
    assert copy_batch(defaultdict(list, x=torch.ones(1)))["new"] == []
    twin = copy_batch(OwnAttributes(x=torch.ones(1)))
    twin.y = 1
    assert twin.x is twin["x"]
    assert twin["y"] == 1


def test_lists_are_copied_and_other_leaves_are_shared():
    cut, module, options = dummy_cut(0), torch.nn.Linear(1, 1), SimpleNamespace(beam=4)
    cut.embedding = torch.ones(3)
    batch = {"cuts": [cut], "module": module, "options": options}
    twin = copy_batch(batch)
    assert tensors_in(batch) == []
    assert twin["cuts"] is not batch["cuts"]
    assert twin["cuts"][0] is cut
    assert twin["module"] is module
    assert twin["options"] is options


def test_a_copy_of_a_leaf_that_requires_grad_is_one_too():
    twin = copy_batch(torch.ones(2, requires_grad=True))
    assert twin.requires_grad
    assert twin.is_leaf


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("view", [lambda x: x[2:, None].expand(8, 2**40), lambda x: x[1:].unfold(0, 4, 1)])
def test_a_copy_of_a_tensor_that_repeats_its_memory_takes_no_more(view, requires_grad):
    tensor = view(base := torch.arange(10.0)).requires_grad_(requires_grad)
    twin = copy_batch(tensor)
    assert (twin.shape, twin.requires_grad, twin.is_leaf) == (tensor.shape, requires_grad, True)
    assert torch.equal(twin[:, -4:], tensor[:, -4:])
    assert twin.untyped_storage().nbytes() <= base.nbytes
    base.zero_()
    assert twin[-1, -1] == 9


def test_a_tensor_held_twice_stays_one_tensor():
    x = torch.ones(2)
    twin = copy_batch({"input_ids": x, "labels": x})
    assert twin["input_ids"] is twin["labels"] is not x


def test_a_batch_that_holds_itself():
    batch = {"x": torch.ones(1)}
    batch["self"] = batch
    assert len(tensors_in(batch)) == 1
    assert copy_batch(batch)["x"] is not batch["x"]


def test_the_batch_sizes_of_a_packed_sequence_stay_on_the_host():
    moved = map_tensors(pack_sequence([torch.ones(2), torch.ones(1)]), lambda tensor: tensor.to("meta"))
    assert moved.data.is_meta
    assert moved.batch_sizes.tolist() == [2, 1]
