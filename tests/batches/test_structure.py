"""What is remembered of a batch's structure gives what reading the batch anew does, in few calls."""

import random
import sys
from collections import Counter, OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from lhotse.testing.dummies import dummy_cut

import memguard
from memguard.batches import registry
from memguard.batches.registry import reader_of, signature_of
from memguard.batches.tensors import map_tensors, tensors_in
from memguard.errors import UnknownLayoutError
from tests.batches import lookalikes
from tests.batches.helpers import utterances
from tests.batches.test_microbatches import EVERY, SIZES, alternating, named

NAMES = [
    *("features", "feature_lens", "audio", "mixture", "tokens", "labels", "input_ids", "attention_mask", "a", "b"),
    *("position_ids", "seq_idx", "cu_seq_lens_q", "text", "tgt_text", "ids", "speaker", "net_input", "lengths"),
]
AXES = [1, 2, 3, 8, 13, 80, 1000]


@dataclass(slots=True)
class Slotted:
    audio: object
    tokens: object


def draw_field(rng, depth):
    """A function of a generator and a number of rows, whose results have one structure and any sizes."""
    form = rng.choice(["tensor"] * 12 + ["list", "list", "value", "array", "tensors"] + ["nested"] * (depth < 2))
    dtype, ndim = (
        rng.choice([torch.float32, torch.int64, torch.int64, torch.int16, torch.bool]),
        rng.choice([0, 1, 1, 2, 2, 3, 4]),
    )
    item = rng.choice(
        [lambda r: "x" * r.randrange(9), lambda r: r.choice([-1, *AXES]), lambda r: r.choice([None, "ab"])]
    )

    def tensor(r, rows):
        shape = [rows if r.random() < 0.95 else r.choice(AXES[:4]), r.choice(AXES), *r.choices(AXES[:-1], k=2)][:ndim]
        values = [r.choice(AXES) for _ in range(shape[0])] if ndim == 1 else r.randrange(2)
        return torch.tensor(values).to(dtype).expand(shape)

    if form == "nested":
        return draw_batch(rng, depth + 1)
    return {
        "tensor": tensor,
        "array": lambda r, rows: tensor(r, rows).numpy(),
        "tensors": lambda r, rows: [tensor(r, rows) for _ in range(2)],
        "list": lambda r, rows: [item(r) for _ in range(rows if r.random() < 0.9 else 2)],
        "value": lambda r, rows: item(r),
    }[form]


def draw_batch(rng, depth=0):
    fields = {name: draw_field(rng, depth) for name in rng.sample(NAMES, rng.randint(1, 4))}
    pair = namedtuple("Fields", fields)
    holders = [dict, dict, OrderedDict, UserDict, transformers.BatchEncoding, lambda items: tuple(items.values())]
    holders += [lambda items: pair(**items), lambda items: SimpleNamespace(**items), with_k2_inputs]
    hold = rng.choice([*holders, lambda items: Slotted(*[*items.values(), None][:2])])
    return lambda r, rows: hold({name: make(r, rows) for name, make in fields.items()})


def with_k2_inputs(items, rows=3):
    positions = {"sequence_idx": torch.arange(rows), "start_frame": torch.zeros(rows), "num_frames": torch.ones(rows)}
    return {"inputs": torch.ones(rows, 9, 80), "supervisions": {**positions, "text": ["a b"] * rows}, **items}


def reading(batch, measure=signature_of):
    try:
        signature = measure(batch)
    except UnknownLayoutError as error:
        return str(error)
    return signature, signature.unit, signature.terms


def reading_anew(batch):
    return reading(batch, lambda batch: reader_of(batch).signature())


def is_remembered(batch):
    found = registry._structure_of(batch)
    return found is not None and found[0] in registry._remembered


@pytest.mark.parametrize("seed", range(4))
def test_any_batch_reads_as_it_does_with_nothing_remembered(seed):
    rng, counts = random.Random(seed), Counter()
    for _ in range(100):
        make = draw_batch(rng)
        for _ in range(20):
            batch = make(rng, rng.choice([1, 2, 3, 3, 8]))
            counts[is_remembered(batch)] += 1
            assert reading(batch) == reading_anew(batch)
            in_order = []
            map_tensors(batch, in_order.append)
            assert list(map(id, tensors_in(batch))) == list(map(id, in_order))
    assert min(counts[True], counts[False]) > 200


@pytest.mark.parametrize("names", [("a", "b", "c"), ("features", "feature_lens", "labels"), ("audio", "ids", "mask")])
@pytest.mark.parametrize("ndim", [2, 3])
def test_sizes_around_every_threshold_read_as_they_do_with_nothing_remembered(names, ndim):
    rng, hits = random.Random(0), 0
    for _ in range(4000):
        rows, (*shape, width) = rng.choice([1, 2, 3, 1000]), rng.choices([1, 7, 8, 9, 79, 80, 999, 1000, 1001], k=ndim)
        lengths = torch.tensor(rng.choice([*shape, width, 5])).expand(rows)
        lengths = lengths.tolist() if rng.random() < 0.5 else lengths
        # A tensor on a device keeps its padding from being read, which would take long at these sizes.
        tensors = torch.empty(rows, *shape, device="meta"), lengths, torch.tensor(2).expand(rows, width)
        batch = dict(zip(names, tensors, strict=True))
        hits += is_remembered(batch)
        assert reading(batch) == reading_anew(batch)
    assert hits > 200


@pytest.mark.parametrize("collate", EVERY)
def test_known_batches_read_as_they_do_with_nothing_remembered(collate):
    rng = random.Random(0)
    for _ in range(20):
        sizes = [(rng.choice([1, 3, 13, 80]), rng.randint(1, 4)) for _ in range(rng.randint(1, 4))]
        batch = collate(utterances(sizes, rng.choice([3, 13, 80])))
        assert reading(batch) == reading_anew(batch)


def test_the_same_keys_are_flattened_in_one_row_and_padded_in_two():
    ids, positions = torch.ones(2, 4, dtype=torch.long), torch.tensor([[0, 1, 0, 0], [0, 1, 2, 3]])
    sizes = [signature_of({"input_ids": ids[:rows], "position_ids": positions[:rows]}).batch_size for rows in (2, 1, 2)]
    assert sizes == [2, 3, 2]


def test_ever_new_keys_do_not_pile_up():
    for step in range(2 * registry._MOST_STRUCTURES):
        assert signature_of({f"utt{step}": torch.ones(2, 5)}).frames == 5
    assert 0 < len(registry._remembered) <= registry._MOST_STRUCTURES


def k2_batch(examples, **extra):
    batch = with_k2_inputs(extra, len(examples))
    batch["supervisions"]["cut"] = [dummy_cut(row) for row in range(len(examples))]
    return batch


def k2_with_tokens(examples):
    return k2_batch(examples, tokens=named(examples)["tokens"])


def encoding(examples):
    ids = named(examples)["tokens"]
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.clone()})


USUAL = [named, alternating, k2_batch, k2_with_tokens, encoding, lookalikes.nemo_tuple, lookalikes.nemo_prompted]


@pytest.mark.parametrize("collate", USUAL)
def test_a_usual_batch_takes_a_few_calls_in_two_files(collate, monkeypatch):
    def files_called(batch):
        files = []
        sys.setprofile(lambda frame, event, _: files.append(frame.f_code.co_filename) if event == "call" else None)
        try:
            signature_of(batch)
        finally:
            sys.setprofile(None)
        return [Path(file).name for file in files if Path(file).is_relative_to(Path(memguard.__file__).parent)]

    monkeypatch.setattr(registry, "_remembered", {})
    rng, usual = random.Random(0), 0
    for _ in range(50):
        sizes = [(rng.randint(100, 1600), rng.randint(5, 120)) for _ in range(rng.randint(2, 9))]
        files = files_called(collate(utterances(sizes, feature_size=80)))
        usual += len(files) <= 4 and set(files) == {"registry.py", "signature.py"}
    assert usual >= 42


@pytest.mark.parametrize("collate", USUAL)
def test_no_value_is_read_from_a_device(collate):
    """A tensor on the meta device raises where one on a GPU would wait."""
    batch = collate(utterances(SIZES))
    moved = map_tensors(batch, lambda tensor: tensor.to("meta"))
    assert signature_of(batch) == signature_of(moved) == reader_of(moved).signature()
