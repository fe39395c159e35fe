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
from memguard.batches import registry, structure
from memguard.batches.registry import layout_of, signature_of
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


def reading(batch):
    layout = layout_of(batch)
    try:
        signature = layout.signature(batch)
    except UnknownLayoutError as error:
        return layout, str(error)
    return layout, signature, signature.unit, signature.terms


def reading_anew(batch):
    with pytest.MonkeyPatch.context() as patch:
        for module in (registry, structure):
            patch.setattr(module, "structure_of", lambda batch: None)
        return reading(batch)


@pytest.mark.parametrize("seed", range(4))
def test_any_batch_reads_as_it_does_with_nothing_remembered(seed):
    rng, counts = random.Random(seed), Counter()
    for _ in range(150):
        make = draw_batch(rng)
        for _ in range(6):
            batch = make(rng, rng.choice([1, 2, 3, 3, 8]))
            assert reading(batch) == reading_anew(batch)
            counts[structure.remembered_signature(batch) is not None] += 1
            in_order = []
            map_tensors(batch, in_order.append)
            assert list(map(id, tensors_in(batch))) == list(map(id, in_order))
    assert min(counts[True], counts[False]) > 200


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
    for step in range(2 * structure.MOST_STRUCTURES):
        assert signature_of({f"utt{step}": torch.ones(2, 5)}).frames == 5
    assert max(len(structure._places), len(registry._by_structure)) <= structure.MOST_STRUCTURES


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
def test_a_usual_batch_takes_few_calls_at_any_size(collate):
    def measure(batch):
        return layout_of(batch).signature(batch), tensors_in(batch)

    measure(collate(utterances(SIZES[:2])))
    batch, files = collate(utterances(SIZES)), []
    sys.setprofile(lambda frame, event, _: files.append(frame.f_code.co_filename) if event == "call" else None)
    try:
        measure(batch)
    finally:
        sys.setprofile(None)
    assert len(files) <= 45
    ours = {file for file in files if Path(file).is_relative_to(Path(memguard.__file__).parent)}
    assert 0 < len(ours) <= (6 if collate is k2_with_tokens else 5)


@pytest.mark.parametrize("collate", USUAL)
def test_no_value_is_read_from_a_device(collate):
    """A tensor on the meta device raises where one on a GPU would wait."""
    batch = collate(utterances(SIZES))
    assert signature_of(batch) == signature_of(map_tensors(batch, lambda tensor: tensor.to("meta")))
