"""torch's ``PackedSequence``, alone or as a field of a batch."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from memguard.batches.ragged import Ragged, take_rows


class Packed(Ragged):
    def __init__(self, packed: PackedSequence) -> None:
        self._packed = packed
        self.dtype = packed.data.dtype
        self.shape = (int(packed.batch_sizes[0]), len(packed.batch_sizes), *packed.data.shape[1:])

    def lengths(self) -> list[int]:
        lengths = (self._packed.batch_sizes > torch.arange(self.shape[0])[:, None]).sum(dim=1)
        order = self._packed.unsorted_indices
        return (lengths if order is None else lengths[order.cpu()]).tolist()

    def take(self, rows: Sequence[int]) -> PackedSequence:
        with torch.no_grad():
            padded, every = pad_packed_sequence(self._packed, batch_first=True)
            lengths = every[list(rows)]
            in_order = self._packed.sorted_indices is None and all(a >= b for a, b in pairwise(lengths.tolist()))
            piece = pack_padded_sequence(take_rows(padded, rows), lengths, batch_first=True, enforce_sorted=in_order)
        piece.data.requires_grad_(self._packed.data.requires_grad)
        return piece
