"""The meta device stands for a GPU: reading a value from it raises where a GPU would wait."""

import pytest

from memguard.batches.registry import examples_of, reader_of, take
from memguard.batches.tensors import map_tensors, outline, tensors_in
from memguard.batches.transfers import Transfers
from tests.batches.helpers import utterances
from tests.batches.test_microbatches import SIZES, named


def moved_batch():
    batch = named(utterances(SIZES))
    with Transfers() as transfers:
        return batch, map_tensors(batch, lambda tensor: tensor.to("meta")), transfers


def test_a_moved_batch_is_read_on_the_host_and_taken_on_the_device():
    batch, moved, transfers = moved_batch()
    reader = transfers.reader(moved, reader_of)
    assert reader.examples() == examples_of(batch)
    assert outline(reader.take([0, 2])) == outline(take(batch, [0, 2]))
    assert all(tensor.is_meta for tensor in tensors_in(reader.take([0, 2])))


def test_a_batch_that_was_edited_after_its_transfer_is_read_on_the_device():
    _, moved, transfers = moved_batch()
    moved["feature_lens"].sub_(1)
    with pytest.raises(NotImplementedError, match="meta tensor"):
        transfers.reader(moved, reader_of).examples()
