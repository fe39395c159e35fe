"""Putting the micro-batches' outputs together as the whole batch would have given them."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memguard.batches.containers import Kind, children, kind, rebuild
from memguard.batches.tensors import map_tensors
from memguard.execution.merge import Result, average
from memguard.memory.meter import Meter

_LARGE_SHARE = 0.002  # Of the GPU.
_COUNT_NAME = re.compile("correct|err|count|total", re.IGNORECASE)


def park(result: Result, meter: Meter, capacity_bytes: int) -> Result:
    """Move a micro-batch's large outputs, such as logits, to the host, where they take no room from the later micro-batches."""
    homes = {}

    def to_host(tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided or tensor.nbytes < _LARGE_SHARE * capacity_bytes:
            return tensor
        copy = tensor.to("cpu", copy=True)
        homes[id(copy)] = tensor.device
        return copy

    with meter.unwatched():
        return replace(result, output=map_tensors(result.output, to_host), homes=homes)


class Merger:
    """Rows go back in the batch's order, and scalars are averaged.

    What is neither is described to ``on_misfit``, and is the last micro-batch's if that returns.
    """

    def __init__(self, results: Sequence[Result], meter: Meter, on_misfit: Callable[[str], None]) -> None:
        #: Some output was too large for the device.
        self.has_left_on_host = False
        self._pieces, self._meter, self._on_misfit = results, meter, on_misfit
        self._homes = {key: device for result in results for key, device in result.homes.items()}
        self._sizes = {len(result.rows) for result in results}
        places = {row: place for place, row in enumerate(sorted(row for result in results for row in result.rows))}
        self._places = [[places[row] for row in result.rows] for result in results]

    def merge(self) -> Any:
        return self._merge([result.output for result in self._pieces])

    def _merge(self, values: list[Any], name: object = "") -> Any:
        first = values[0]
        if self._have_rows(values):
            return self._rows(values)
        if all(value is None for value in values):
            return None
        if all(isinstance(value, Number) or getattr(value, "shape", None) == () for value in values):
            return self._scalar(values, str(name))
        parts = [dict(value.items() if isinstance(value, Mapping) else children(value)) for value in values]
        is_container = isinstance(first, Mapping) or kind(first) not in (Kind.LEAF, Kind.TENSOR)
        if is_container and len(set(map(type, values))) == 1 and all(part.keys() == parts[0].keys() for part in parts):
            merged = {key: self._merge([part[key] for part in parts], key) for key in parts[0]}
            is_other_mapping = isinstance(first, Mapping) and kind(first) is not Kind.MAPPING
            return merged if is_other_mapping else rebuild(first, merged)
        if not all(value is first or (isinstance(value, str) and value == first) for value in values):
            self._on_misfit(f"a {type(first).__name__} that has neither a row for each example nor a single value")
        return self._back_home(values[-1])

    def _have_rows(self, values: list[Any]) -> bool:
        first = values[0]
        if type(first) is tuple and len(self._sizes) == 1:  # A tuple of one length is more likely a record.
            return False
        if isinstance(first, Tensor | np.ndarray):
            is_alike = first.ndim > 0 and all(getattr(value, "ndim", None) == first.ndim for value in values)
        else:
            is_alike = all(type(value) in (list, tuple) for value in values)
        return is_alike and all(len(value) == len(places) for value, places in zip(values, self._places, strict=True))

    def _rows(self, values: list[Any]) -> Any:
        first, count = values[0], sum(map(len, values))
        if not isinstance(first, Tensor | np.ndarray):
            items = {
                place: item
                for pair in zip(self._places, values, strict=True)
                for place, item in zip(*pair, strict=True)
            }
            return type(first)(self._back_home(items[place]) for place in range(count))
        # Micro-batches are trimmed, so their outputs are too. Zeros make up the difference.
        shape = count, *map(max, zip(*(value.shape[1:] for value in values), strict=True))
        whole: Any = (
            self._zeros(shape, values) if isinstance(first, Tensor) else np.zeros(shape, np.result_type(*values))
        )
        for value, places in zip(values, self._places, strict=True):
            for row, place in zip(value, places, strict=True):  # Row by row, which needs no second copy on the device.
                whole[(place, *map(slice, value.shape[1:]))] = row
        return whole

    def _zeros(self, shape: tuple[int, ...], values: list[Tensor]) -> Any:
        dtype, home = values[0].dtype, self._homes.get(id(values[0]), values[0].device)
        fits = self._has_room(dtype.itemsize * math.prod(shape))
        with nullcontext() if fits else self._meter.unwatched():
            return torch.zeros(shape, dtype=dtype, device=home if fits else "cpu")

    def _back_home(self, value: Any) -> Any:
        def move(tensor: Tensor) -> Tensor:
            is_due = id(tensor) in self._homes and self._has_room(tensor.nbytes)
            return tensor.to(self._homes[id(tensor)], copy=True) if is_due else tensor

        return map_tensors(value, move)

    def _has_room(self, size_bytes: int) -> bool:
        reading = self._meter.read()
        free_bytes = self._meter.gpu(reading.reserved_bytes).usable_bytes - reading.allocated_bytes
        fits = 2 * size_bytes < free_bytes  # The optimizer has yet to step.
        self.has_left_on_host |= not fits
        return fits

    def _scalar(self, values: list[Any], name: str) -> Any:
        first = values[0]
        if first.is_floating_point() if isinstance(first, Tensor) else np.asarray(first).dtype.kind == "f":
            return average(values, self._pieces)
        # A whole number counts something, such as errors or words. Only Python's may be a setting or an index.
        could_be_constant = isinstance(first, int) and not _COUNT_NAME.search(name)
        is_same = all(value == first for value in values) and (len(self._sizes) > 1 or first % max(self._sizes) != 0)
        return first if could_be_constant and is_same else sum(values)
