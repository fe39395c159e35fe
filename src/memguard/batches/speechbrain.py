"""The ``PaddedData`` fields of SpeechBrain's ``PaddedBatch``, whose lengths are shares of the padded length."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from memguard.batches.ragged import Ragged, sent_to, take_rows

#: A ``PaddedBatch`` keeps lists of its keys under this prefix, and one of them may be as long as the batch.
BOOKKEEPING_PREFIX = "_PaddedBatch__"
#: Where a ``PaddedBatch`` keeps its number of rows. It has no setter, and its constructor collates.
BATCH_SIZE_ATTRIBUTE = f"{BOOKKEEPING_PREFIX}length"


class PaddedData(Ragged):
    def __init__(self, pair: Any) -> None:
        self._pair = pair
        self.dtype = pair.data.dtype
        self.shape = tuple(pair.data.shape)

    @staticmethod
    def accepts(value: Any) -> bool:
        return (
            value._fields == ("data", "lengths")
            and all(isinstance(part, torch.Tensor) for part in value)
            and value.data.ndim >= 2
            and value.lengths.is_floating_point()
        )

    def lengths(self) -> list[int]:
        return self._lengths

    def take(self, rows: Sequence[int]) -> Any:
        data, shares = self._pair
        lengths = [self._lengths[row] for row in rows]
        longest = max(*lengths, 1)
        shares = sent_to(shares.device, [length / longest for length in lengths], shares.dtype)
        return self._pair._make((take_rows(data[:, :longest], rows), shares))

    @cached_property
    def _lengths(self) -> list[int]:
        return [round(share * self.shape[1]) for share in self._pair.lengths.tolist()]
