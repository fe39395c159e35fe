import enum
import sys
import threading
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from memguard.batches.registry import signature_of
from memguard.batches.stored import Missing, from_plain, to_plain
from memguard.batches.tensors import outline
from memguard.errors import FileFormatError
from tests.batches.helpers import assert_same, round_trip, utterances
from tests.batches.lookalikes import PaddedBatch

Point = namedtuple("Point", ["x", "y"])
CALLS = []


@dataclass
class Checked:
    value: object

    def __post_init__(self):
        CALLS.append("init")

    def method(self):
        return "the class's own"


@dataclass
class Finalised:
    value: object

    def __del__(self):
        CALLS.append("del")


class Task(enum.Enum):
    ASR = "asr"


dtypes = st.sampled_from(["f4", ">f8", "i2", "u8", "?", "U3", "c8"]).map(np.dtype)
shapes = arrays.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)
tags = st.sampled_from(["tuple", "object", "missing", "bytes"])
atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3) | tags
keys = atoms | st.binary(max_size=2) | st.tuples(tags, atoms) | st.integers(0, 9).map(np.int64)
leaves = keys | arrays.arrays(dtypes, shapes) | arrays.arrays("f4", shapes).map(torch.tensor)
batches = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(keys, inner, max_size=3),
        st.builds(Point, inner, inner),
        st.builds(Checked, inner),
    ),
    max_leaves=8,
)


@given(batch=batches)
def test_a_round_trip_loads_back_equal(batch):
    assert_same(round_trip(batch), batch)


@pytest.mark.parametrize(
    "value",
    [
        {1, 2},
        {frozenset({1}): 2, Point(1, 2): 3},
        Path("a/b.wav"),
        Task.ASR,
        OrderedDict(b=1, a=2),
        SimpleNamespace(x=1),
        np.array(["a", None], dtype=object),
        np.float64(1.5),
        np.str_(""),
        torch.ones(2, dtype=torch.bfloat16),
        ("tuple", [1]),
    ],
)
def test_less_usual_values_load_back(value):
    loaded = round_trip(value)
    assert type(loaded) is type(value)
    assert repr(loaded) == repr(value)


def test_the_stored_form_does_not_change():
    stored = {"a": ("tuple", [1, [None]]), 2: ("namedtuple", f"{__name__}:Point", {"x": ("path", "p"), "y": "s"})}
    batch = {"a": (1, [None]), 2: Point(Path("p"), "s")}
    assert to_plain(batch) == stored
    assert from_plain(stored) == batch


def test_a_view_is_stored_without_the_rest_of_its_storage():
    assert to_plain(torch.zeros(1000, 10)[3]).untyped_storage().nbytes() == 40


def test_what_cannot_be_stored_becomes_a_placeholder():
    batch = {"lock": threading.Lock(), "fn": len, "meta": torch.empty(2, device="meta"), "x": 1}
    batch["self"] = batch
    loaded = round_trip(batch)
    assert loaded.pop("x") == 1
    assert all(isinstance(value, Missing) for value in loaded.values())
    assert loaded["fn"].type_name == "builtins:builtin_function_or_method"


def test_a_dataclass_is_rebuilt_without_its_constructor():
    stored = to_plain(Checked(1))
    CALLS.clear()
    assert type(from_plain(stored)) is Checked
    assert CALLS == []


def test_other_objects_come_back_as_stand_ins_with_the_same_access():
    batch = PaddedBatch(utterances([(5, 2), (3, 1)]))
    loaded = round_trip(batch)
    assert not isinstance(loaded, PaddedBatch)
    assert_same([loaded.sig, loaded["tokens"], loaded[0], len(loaded)], [batch.sig, batch.tokens, batch.id, 2])
    assert signature_of(loaded) == signature_of(batch)


def test_a_module_that_the_file_names_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "not_yet_imported.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    loaded = from_plain([(tag, "not_yet_imported:Batch", {"x": 1}) for tag in ("object", "namedtuple", "mapping")])
    assert [item.x for item in loaded] == [1, 1, 1]
    assert "not_yet_imported" not in sys.modules


def test_a_class_with_a_finaliser_or_a_replaced_method_is_not_rebuilt():
    CALLS.clear()
    assert not isinstance(from_plain(("object", f"{__name__}:Finalised", {"value": 1})), Finalised)
    assert not isinstance(from_plain(("object", f"{__name__}:Checked", {"method": 1})), Checked)
    assert CALLS == []


@pytest.mark.parametrize(
    "data",
    [
        (),
        (1, 2),
        ("hologram", 1),
        ("tuple",),
        ("tuple", "abc"),
        ("object", 5, {}),
        ("object", "a:B", {1: 2}),
        ("array", "f4", [3], torch.zeros(5, dtype=torch.uint8)),
        ("array", "object", [1], torch.ones(8, dtype=torch.uint8)),
        ("cuts", [1]),
        [{"x": object()}],
    ],
)
def test_malformed_data(data):
    with pytest.raises(FileFormatError, match="stored batch"):
        from_plain(data)


def test_an_outline_has_no_contents():
    batch = (torch.ones(2, 3), {"text": ["secret", "words"], "n": 42, "a/b.wav": np.zeros(2)}, Point(None, b"key"))
    assert outline(batch) == (
        "tuple[float32[2, 3], {text: list[2 x str], n: int, <str>: numpy float64[2]}, Point{x: None, y: bytes}]"
    )
