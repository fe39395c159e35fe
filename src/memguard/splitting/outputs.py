"""Putting the micro-batches' outputs together as the whole batch would have given them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memguard.batches.tensors import Kind, children, kind, rebuild
from memguard.splitting.step import Weigh

#: The keys that lead to a value among a step's outputs.
Path = tuple[object, ...]


@dataclass(frozen=True)
class Merger:
    """Rows go back in the batch's order, and single numbers are weighed.

    What is neither is described to ``on_misfit``, and is the last micro-batch's if that returns.
    """

    #: Each micro-batch's rows.
    rows: Sequence[Sequence[int]]
    weigh: Weigh
    on_misfit: Callable[[str], None]
    #: The names of the outputs that are single numbers, which micro-batches of one row cannot show.
    scalars: frozenset[str] = frozenset()
    pad_id: int = 0

    def merge(self, values: Sequence[Any], path: Path = ()) -> Any:
        first, sizes = values[0], [len(rows) for rows in self.rows]
        if name_of(path) not in self.scalars and all(map(has_rows, values, sizes)):
            return self._rows(values)
        if all(map(is_scalar, values)):
            return weighed(values, self.weigh(name_of(path)))
        fields = list(map(_fields, values))
        if fields[0] and all(each.keys() == fields[0].keys() for each in fields):
            merged = {key: self.merge([each[key] for each in fields], (*path, key)) for key in fields[0]}
            is_other_mapping = isinstance(first, Mapping) and kind(first) is not Kind.MAPPING
            return merged if is_other_mapping else rebuild(first, merged)
        if not all(is_constant(value) and value == first for value in values):
            self.on_misfit(f"a {type(first).__name__} that has neither a row for each example nor a single value")
        return values[-1]

    def _rows(self, values: Sequence[Any]) -> Any:
        first, count = values[0], sum(map(len, values))
        if isinstance(first, list):
            items = {row: item for pair in zip(self.rows, values, strict=True) for row, item in zip(*pair, strict=True)}
            return [items[row] for row in range(count)]
        shape = count, *map(max, zip(*(value.shape[1:] for value in values), strict=True))
        whole: Any = first.new_zeros(shape) if isinstance(first, Tensor) else np.zeros(shape, np.result_type(*values))
        if self.pad_id and first.dtype in (torch.int64, torch.int32):
            whole.fill_(self.pad_id)
        for rows, value in zip(self.rows, values, strict=True):
            index: Any = (
                torch.tensor(rows).to(value.device, non_blocking=True) if isinstance(value, Tensor) else [*rows]
            )
            whole[(index, *map(slice, value.shape[1:]))] = value
        return whole


def weighed(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """A sum keeps its type, and so does a whole number that is the same in all micro-batches."""
    if all(weight == 1 for weight in weights):
        return sum(values[1:], values[0])
    if (is_whole_number(values[0]) or isinstance(values[0], float)) and all(value == values[0] for value in values):
        return values[0]
    return sum(value * weight for value, weight in zip(values, weights, strict=True) if weight)


def leaves(outputs: Any, size: int, path: Path = ()) -> Iterator[tuple[str, Any]]:
    """All that the outputs for ``size`` examples hold, by name, except what has a row for each."""
    if has_rows(outputs, size):
        return
    if not (fields := _fields(outputs)):
        yield name_of(path), outputs
    for key, child in fields.items():
        yield from leaves(child, size, (*path, key))


def has_rows(value: Any, size: int) -> bool:
    return (type(value) is list or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)) and len(value) == size


def is_scalar(value: Any) -> bool:
    """ESPnet's have the shape (1,)."""
    return isinstance(value, Real) or getattr(value, "shape", None) in ((), (1,))


def is_constant(value: Any) -> bool:
    return value is None or isinstance(value, str) or (isinstance(value, dict | tuple) and not value)


def is_whole_number(value: Any) -> bool:
    return not (value.is_floating_point() if isinstance(value, Tensor) else np.asarray(value).dtype.kind == "f")


def name_of(path: Path) -> str:
    return f"outputs{list(path)}"


def _fields(value: Any) -> dict[Any, Any]:
    return dict(value.items() if isinstance(value, Mapping) else children(value))
