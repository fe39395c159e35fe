"""Fields that state the length of each row: lists, torch's ``PackedSequence`` and SpeechBrain's ``PaddedData``."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from memguard.batches.tensors import copy_batch, sequence_like


class Ragged(ABC):
    """A field that knows where its rows lie, so that nothing has to be guessed about it."""

    dtype: torch.dtype
    #: The shape that the rows have once padded: (rows, longest, ...).
    shape: tuple[int, ...]
    lengths: list[int]

    @abstractmethod
    def take(self, rows: Sequence[int], *, trims: bool = True) -> Any:
        """``trims`` has a bearing only where the field holds padding."""


class Listed(Ragged):
    """A list with one tensor, array or list of token ids for each row."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items
        first = items[0]
        if isinstance(first, Tensor):
            self.dtype = first.dtype
        else:
            self.dtype = torch.float32 if isinstance(first, np.ndarray) and first.dtype.kind == "f" else torch.int64
        shapes = [getattr(item, "shape", None) or (len(item),) for item in items]
        # Time is the axis that varies, which is the last one in (channels, samples).
        axis = next((axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1), 0)
        self.lengths = [shape[axis] for shape in shapes]
        self.shape = (len(items), max(self.lengths), *shapes[0][:axis], *shapes[0][axis + 1 :])

    @staticmethod
    def accepts(items: Sequence[Any]) -> bool:
        if not len(items):
            return False
        if all(isinstance(item, Tensor | np.ndarray) and item.ndim for item in items):
            return True
        return all(isinstance(item, list) and (not item or isinstance(item[0], int)) for item in items)

    def take(self, rows: Sequence[int], *, trims: bool = True) -> Any:
        return take_items(self._items, rows)


class Flat(Ragged):
    """A tensor whose rows lie end to end along ``axis``. An axis before that has size 1."""

    def __init__(self, tensor: Tensor, axis: int, lengths: list[int]) -> None:
        self._tensor, self._axis, self.lengths = tensor, axis, lengths
        self.dtype = tensor.dtype
        self.shape = (len(lengths), max(lengths), *tensor.shape[axis + 1 :])

    def on_host(self) -> Sequence[Tensor]:
        return torch.split(self._tensor.cpu(), self.lengths, self._axis)

    def take(self, rows: Sequence[int], *, trims: bool = True) -> Tensor:
        parts = self._tensor.detach().split(self.lengths, self._axis)
        return torch.cat([parts[row] for row in rows], self._axis).requires_grad_(self._tensor.requires_grad)


class Packed(Ragged):
    """A ``PackedSequence``."""

    def __init__(self, packed: PackedSequence) -> None:
        self._packed = packed
        self.dtype = packed.data.dtype
        self.shape = (int(packed.batch_sizes[0]), len(packed.batch_sizes), *packed.data.shape[1:])

    @cached_property
    def lengths(self) -> list[int]:  # type: ignore[override]
        lengths = (self._packed.batch_sizes > torch.arange(self.shape[0])[:, None]).sum(dim=1)
        order = self._packed.unsorted_indices
        return (lengths if order is None else lengths[order.cpu()]).tolist()

    def take(self, rows: Sequence[int], *, trims: bool = True) -> PackedSequence:
        with torch.no_grad():
            padded, every = pad_packed_sequence(self._packed, batch_first=True)
            lengths = every[list(rows)]
            in_order = self._packed.sorted_indices is None and all(a >= b for a, b in pairwise(lengths.tolist()))
            microbatch = pack_padded_sequence(
                take_rows(padded, rows), lengths, batch_first=True, enforce_sorted=in_order
            )
        microbatch.data.requires_grad_(self._packed.data.requires_grad)
        return microbatch


class PaddedData(Ragged):
    """A field of SpeechBrain's ``PaddedBatch``, whose lengths are fractions of the padded length."""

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

    @cached_property
    def lengths(self) -> list[int]:  # type: ignore[override]
        return [round(share * self.shape[1]) for share in self._pair.lengths.tolist()]

    def take(self, rows: Sequence[int], *, trims: bool = True) -> Any:
        data, shares = self._pair
        if not trims:
            return self._pair._make((take_rows(data, rows), take_rows(shares, rows)))
        lengths = [self.lengths[row] for row in rows]
        longest = max(*lengths, 1)
        shares = sent_to(shares.device, [length / longest for length in lengths], shares.dtype)
        return self._pair._make((take_rows(data[:, :longest], rows), shares))


def take_items(items: Any, rows: Sequence[int]) -> Any:
    """``rows`` of a list, a tuple, an array of strings or a Lhotse ``CutSet``."""
    if isinstance(items, np.ndarray):
        return items[list(rows)]
    every = list(items)
    chosen = [copy_batch(every[row]) for row in rows]
    return type(items)(chosen) if is_cut_set(items) else sequence_like(items, chosen)


def is_cut_set(value: object) -> bool:
    return type(value).__name__ == "CutSet" and not getattr(value, "is_lazy", True)


def take_rows(tensor: Tensor, rows: Sequence[int], axis: int = 0) -> Tensor:
    """A contiguous copy of ``rows``, outside any graph."""
    index = sent_to(tensor.device, rows, torch.long)
    return tensor.detach().index_select(axis, index).contiguous().requires_grad_(tensor.requires_grad)


def number_like(old: Any, number: int) -> Any:
    """``number`` in the form of the one that it replaces."""
    if isinstance(old, Tensor):
        return torch.full_like(old, number)
    return np.full_like(old, number) if isinstance(old, np.ndarray) else type(old)(number)


def sent_to(device: torch.device, numbers: Sequence[float], dtype: torch.dtype) -> Tensor:
    """Unlike ``torch.tensor(numbers, device=device)``, it does not wait for a GPU to finish its work."""
    return torch.tensor(numbers, dtype=dtype, device="cpu").to(device, non_blocking=device.type == "cuda")
