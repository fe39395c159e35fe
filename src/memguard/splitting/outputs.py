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
from memguard.memory.meter import Meter
from memguard.splitting.adapter import Result

_LARGE_SHARE = 0.002  # Of the GPU.
_DEEPEST = 4
_COUNT_NAME = re.compile("correct|err|count|total", re.IGNORECASE)
_SUMMED_NAME = re.compile(r"(\b|_)(correct|errors|counts?|total|num|denom)(\b|_)", re.IGNORECASE)


def park(result: Result, meter: Meter, capacity_bytes: int) -> Result:
    """Move a micro-batch's large outputs, such as logits, to the host, where they take no room from later ones."""
    devices = {}

    def to_host(tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided or tensor.nbytes < _LARGE_SHARE * capacity_bytes:
            return tensor
        copy = tensor.to("cpu", copy=True)
        devices[id(copy)] = tensor.device
        return copy

    with meter.unwatched():
        return replace(result, outputs=map_tensors(result.outputs, to_host), devices=devices)


class Merger:
    """Rows go back in the batch's order, and scalars are averaged.

    What is neither is described to ``on_misfit``, and is the last micro-batch's if that returns.
    """

    def __init__(self, results: Sequence[Result], meter: Meter, on_misfit: Callable[[str], None]) -> None:
        #: Some output was too large for the device.
        self.has_left_on_host = False
        self._microbatches, self._meter, self._on_misfit = results, meter, on_misfit
        self._devices = {key: device for result in results for key, device in result.devices.items()}
        self._sizes = {len(result.rows) for result in results}
        places = {row: place for place, row in enumerate(sorted(row for result in results for row in result.rows))}
        self._places = [[places[row] for row in result.rows] for result in results]

    def merge(self) -> Any:
        return self._merge([result.outputs for result in self._microbatches])

    def _merge(self, values: list[Any], path: tuple[object, ...] = ()) -> Any:
        first = values[0]
        if self._have_rows(values):
            return self._rows(values)
        if all(value is None for value in values):
            return None
        if all(map(_is_scalar, values)):
            return self._scalar(values, path)
        if _SUMMED_NAME.search(str(path[-1:])) and _are_alike_tensors(values):  # Such as BLEU's n-grams.
            return self._back_on_device(sum(values))
        parts = list(map(_fields, values))
        is_container = isinstance(first, Mapping) or kind(first) not in (Kind.LEAF, Kind.TENSOR)
        if is_container and len(set(map(type, values))) == 1 and all(part.keys() == parts[0].keys() for part in parts):
            merged = {key: self._merge([part[key] for part in parts], (*path, key)) for key in parts[0]}
            is_other_mapping = isinstance(first, Mapping) and kind(first) is not Kind.MAPPING
            return merged if is_other_mapping else rebuild(first, merged)
        if not all(value is first or (isinstance(value, str) and value == first) for value in values):
            self._on_misfit(f"a {type(first).__name__} that has neither a row for each example nor a single value")
        return self._back_on_device(values[-1])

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
            return type(first)(self._back_on_device(items[place]) for place in range(count))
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
        dtype, home = values[0].dtype, self._devices.get(id(values[0]), values[0].device)
        fits = self._has_room(dtype.itemsize * math.prod(shape))
        with nullcontext() if fits else self._meter.unwatched():
            return torch.zeros(shape, dtype=dtype, device=home if fits else "cpu")

    def _back_on_device(self, value: Any) -> Any:
        def move(tensor: Tensor) -> Tensor:
            is_due = id(tensor) in self._devices and self._has_room(tensor.nbytes)
            return tensor.to(self._devices[id(tensor)], copy=True) if is_due else tensor

        return map_tensors(value, move)

    def _has_room(self, size_bytes: int) -> bool:
        reading = self._meter.read()
        free_bytes = self._meter.gpu(reading.reserved_bytes).usable_bytes - reading.allocated_bytes
        fits = 2 * size_bytes < free_bytes  # The optimizer has yet to step.
        self.has_left_on_host |= not fits
        return fits

    def _scalar(self, values: list[Any], path: tuple[object, ...]) -> Any:
        first, name = values[0], str(path[-1:])
        weights = [result.value_weights.get(_name_of(path)) for result in self._microbatches]
        if all(weight == 1 for weight in weights):
            return sum(values)
        if first.is_floating_point() if isinstance(first, Tensor) else np.asarray(first).dtype.kind == "f":
            return average(values, self._microbatches, _name_of(path))
        # A whole number counts something, such as errors or words. Only Python's may be a setting or an index.
        could_be_constant = isinstance(first, int) and not _COUNT_NAME.search(name)
        is_same = all(value == first for value in values) and (len(self._sizes) > 1 or first % max(self._sizes) != 0)
        return first if could_be_constant and is_same else sum(values)


def average(values: Sequence[Any], results: Sequence[Result], name: str, sizes: Sequence[Any] | None = None) -> Any:
    """By the value's own reduction where that is known, or as the loss. Anything else is a mean over examples."""
    pairs = list(zip(values, results, strict=True))
    if all(name in result.value_weights for result in results):
        weights = [result.value_weights[name] for result in results]
        share = min(sum(weights), 1) or 1  # Of a mean that only some micro-batches give.
        return sum(value * (weight / share) for value, weight in zip(values, weights, strict=True) if weight)
    weighed = [(value, result) for value, result in pairs if result.weight]
    if all(result.loss is not None and value / result.accumulation == result.loss for value, result in weighed):
        return sum(value * result.weight for value, result in weighed)
    if all(float(value) == float(values[0]) for value in values):
        return values[0]
    sizes = sizes or [len(result.rows) for result in results]
    return sum(value * size for value, size in zip(values, sizes, strict=True)) / sum(sizes)


def scalars_in(outputs: Any, path: tuple[object, ...] = ()) -> dict[str, Any]:
    """The single numbers in ``outputs``, under the names by which the merger looks up their reductions."""
    if _is_scalar(outputs):
        return {_name_of(path): outputs}
    if len(path) == _DEEPEST or type(outputs) is list:  # A list has rows, more likely than fields.
        return {}
    return {
        name: value
        for key, child in _fields(outputs).items()
        for name, value in scalars_in(child, (*path, key)).items()
    }


def _are_alike_tensors(values: list[Any]) -> bool:
    return all(isinstance(value, Tensor) and value.shape == values[0].shape for value in values)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Number) or getattr(value, "shape", None) == ()


def _fields(value: Any) -> dict[Any, Any]:
    return dict(value.items() if isinstance(value, Mapping) else children(value))


def _name_of(path: tuple[object, ...]) -> str:
    return f"outputs{list(path)}"


def emptied(outputs: Any) -> Any:
    """What a step that returned ``outputs`` would return for no examples: zeros, and tensors and lists with no rows."""
    if isinstance(outputs, Tensor):
        return outputs.new_zeros((0, *outputs.shape[1:]) if outputs.ndim else ())
    if _is_scalar(outputs):
        return type(outputs)(0)
    if type(outputs) is list:
        return []
    if kind(outputs) in (Kind.MAPPING, Kind.SEQUENCE, Kind.NAMEDTUPLE):
        return rebuild(outputs, {key: emptied(child) for key, child in children(outputs)})
    return None
