"""Fields that know the length of each of their rows, so that nothing has to be guessed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memguard.batches.containers import sequence_like
from memguard.batches.tensors import copy_batch


class Ragged(ABC):
    dtype: torch.dtype
    #: The shape that the rows have once padded: (rows, longest, ...).
    shape: tuple[int, ...]

    @abstractmethod
    def lengths(self) -> list[int]: ...

    @abstractmethod
    def take(self, rows: Sequence[int]) -> Any: ...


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
        self._lengths = [shape[axis] for shape in shapes]
        self.shape = (len(items), max(self._lengths), *shapes[0][:axis], *shapes[0][axis + 1 :])

    @staticmethod
    def accepts(items: Sequence[Any]) -> bool:
        if not len(items):
            return False
        if all(isinstance(item, Tensor | np.ndarray) and item.ndim for item in items):
            return True
        return all(isinstance(item, list) and (not item or isinstance(item[0], int)) for item in items)

    def lengths(self) -> list[int]:
        return self._lengths

    def take(self, rows: Sequence[int]) -> Any:
        return take_items(self._items, rows)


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


def sent_to(device: torch.device, numbers: Sequence[float], dtype: torch.dtype) -> Tensor:
    """Unlike ``torch.tensor(numbers, device=device)``, it does not wait for a GPU to finish its work."""
    return torch.tensor(numbers, dtype=dtype, device="cpu").to(device, non_blocking=device.type == "cuda")
