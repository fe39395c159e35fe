"""Small batches whose right micro-batches are known: a micro-batch must equal its examples collated on their own."""

import dataclasses
import io
import weakref
from collections.abc import Mapping

import numpy as np
import torch
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from memguard.batches.registry import reader_of, take
from memguard.batches.stored import from_plain, to_plain
from memguard.batches.tensors import tensors_in


@dataclasses.dataclass
class Utterance:
    id: str
    features: torch.Tensor
    tokens: torch.Tensor

    @property
    def audio(self):
        return self.features[:, 0]


def utterances(sizes, feature_size=3):
    """One utterance for each (frames, tokens). No value occurs twice, and none looks like padding."""
    made = []
    for row, (frames, tokens) in enumerate(sizes):
        features = torch.arange(frames * feature_size).reshape(frames, feature_size) + 10_000.0 * (row + 1)
        made.append(Utterance(f"utt-{row}", features, torch.arange(tokens) + 100 * (row + 1)))
    return made


@st.composite
def utterances_and_rows(draw):
    """Sizes so small that the batch size, frames, tokens and feature size coincide all the time."""
    length = st.integers(1, 6)
    made = utterances(draw(st.lists(st.tuples(length, length), min_size=1, max_size=5)), draw(st.integers(2, 5)))
    return made, draw(st.lists(st.integers(0, len(made) - 1), min_size=1, unique=True))


def pad(rows, value=0, side="right"):
    return pad_sequence(list(rows), batch_first=True, padding_value=value, padding_side=side)


def lengths(rows):
    return torch.tensor([len(row) for row in rows])


def padded(rows, value=0, side="right"):
    return pad(rows, value, side), lengths(rows)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, np.ndarray | np.generic):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, Mapping):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    elif hasattr(expected, "__dict__"):
        assert_same(vars(actual), vars(expected))
    else:
        assert actual == expected


def assert_takes(collate, examples, rows):
    """The micro-batch comes from a reader whose earlier micro-batch was edited, as a step may do."""
    batch = collate(examples)
    reader = reader_of(batch)
    for tensor in tensors_in(reader.take(rows[::-1])):
        tensor.detach().zero_()
    microbatch = reader.take(rows)
    assert_same(microbatch, take(batch, rows))
    assert_same(microbatch, collate([examples[row] for row in rows]))
    assert_same(batch, collate(examples))
    storages = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(batch) if tensor.numel()}
    assert all(t.is_contiguous() and t.untyped_storage().data_ptr() not in storages for t in tensors_in(microbatch))
    assert_keeps_padding(reader, batch, rows)
    # A cycle in the reader would keep the batch on the device until the next garbage collection.
    freed = weakref.ref(reader)
    del reader
    assert freed() is None


def assert_keeps_padding(reader, batch, rows):
    """Untrimmed rows are the same examples in tensors as wide as the batch's, and all of them make up the batch."""
    assert reader.can_keep_padding
    examples = reader.examples()
    assert_same(tensors_in(reader.take(range(len(examples)), trims=False)), tensors_in(batch))
    singles = [reader.take([row], trims=False) for row in range(len(examples))]
    untrimmed, trimmed = reader.take(rows, trims=False), reader.take(rows)
    storages = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(batch) if tensor.numel()}
    assert not storages & {tensor.untyped_storage().data_ptr() for tensor in tensors_in(untrimmed)}
    for single in singles:
        if len(tensors_in(single)) != len(tensors_in(batch)):  # Rows of a list, or no row of one of several loaders.
            return
    for whole, kept, cut, *parts in zip(*map(tensors_in, (batch, untrimmed, trimmed, *singles)), strict=True):
        # Flat tensors and offsets have no padding. Of any other, only the axis of the rows may differ.
        if whole.ndim > 1 and all(part.numel() for part in parts):
            axes = [axis for axis in range(whole.ndim) if any(part.shape[axis] != whole.shape[axis] for part in parts)]
            assert len(axes) <= 1
            if axes and kept.shape != cut.shape:
                assert_same(kept, torch.cat([parts[row] for row in rows], axes[0]))
                assert_same(whole, torch.cat(parts, axes[0]))


def round_trip(batch):
    file = io.BytesIO()
    torch.save(to_plain(batch), file)
    file.seek(0)
    return from_plain(torch.load(file, weights_only=True))
