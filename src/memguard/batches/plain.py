"""A batch as built-in types and CPU tensors, which ``torch.load(weights_only=True)`` opens without memguard.

This is a stored format, described in docs/layouts.md. ``None``, booleans, numbers, strings, tensors, lists and dicts
stand for themselves. Every tuple is a record ``(tag, *parts)``, so no data of the user's can be taken for one.
"""

import sys
from collections.abc import Callable
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memguard.batches import classes
from memguard.batches.containers import Kind, attributes, children, kind
from memguard.batches.outline import outline as outline
from memguard.errors import FileFormatError

_ATOMS = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def to_plain(batch: Any) -> Any:
    """``batch`` in its stored form. What cannot be stored becomes a placeholder that names its type."""
    return _Writer().write(batch)


def from_plain(data: Any) -> Any:
    """The batch that ``to_plain`` stored. It imports no module and calls no function that ``data`` names."""
    try:
        return _read(data)
    except FileFormatError:
        raise
    except Exception as error:
        # Damaged parts fail in the constructors of numpy, torch and Lhotse, each in its own way.
        raise FileFormatError(f"The stored batch is malformed ({type(error).__name__}: {error}).") from error


class _Writer:
    def __init__(self) -> None:
        self._open: set[int] = set()
        # Holding the original keeps its id from being used again.
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}

    def write(self, value: Any) -> Any:
        # torch's restricted unpickler reads integers of up to 255 bytes.
        if type(value) in _ATOMS and not (isinstance(value, int) and value.bit_length() > 2000):
            return value
        missing = ("missing", classes.name_of_class(type(value)))
        if id(value) in self._open:
            return missing
        self._open.add(id(value))
        try:
            stored = self._container(value) if kind(value) not in (Kind.LEAF, Kind.TENSOR) else self._leaf(value)
        except Exception:
            # A dump is written while a run is in trouble, and one odd field must not cost the rest.
            return missing
        finally:
            self._open.discard(id(value))
        return missing if stored is None else stored

    def _container(self, node: Any) -> Any:
        cls, node_kind = type(node), kind(node)
        if node_kind is Kind.SEQUENCE:
            items = [self.write(item) for item in node]
            return ("tuple", items) if isinstance(node, tuple) else items
        if node_kind is Kind.NAMEDTUPLE:
            fields = dict(zip(node._fields, map(self.write, node), strict=True))
            return ("namedtuple", classes.name_of_class(cls), fields)
        items_by_key = {self._key(key): self.write(value) for key, value in children(node)}
        if node_kind is Kind.OBJECT:
            return ("object", classes.name_of_class(cls), items_by_key)
        return items_by_key if cls is dict else ("mapping", classes.name_of_class(cls), items_by_key)

    def _key(self, key: Any) -> Any:
        stored = self.write(key)
        if isinstance(stored, tuple) and stored[0] == "missing":
            # Placeholders of one type would overwrite each other.
            return (*stored, id(key))
        return _hashable(stored)

    def _leaf(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, np.ndarray | np.generic):
            return self._array(value)
        if isinstance(value, Enum):
            return ("enum", classes.name_of_class(type(value)), value.name, self.write(value.value))
        if isinstance(value, bytes | bytearray):
            return ("bytes", _byte_tensor(value))
        if isinstance(value, set | frozenset | torch.Size):
            tag = "tuple" if isinstance(value, tuple) else "set" if isinstance(value, set) else "frozenset"
            return (tag, [self.write(item) for item in value])
        if isinstance(value, PurePath):
            return ("path", str(value))
        if classes.is_manifest(type(value)):
            return self._manifest(value)
        return next((base(value) for base in (float, str) if isinstance(value, base)), None)

    def _tensor(self, tensor: Tensor) -> Tensor | None:
        if tensor.is_meta or tensor.is_nested:
            return None
        if id(tensor) not in self._tensors:
            plain = tensor.detach()
            if plain.layout is torch.strided:
                plain = plain.as_subclass(Tensor).to("cpu", memory_format=torch.contiguous_format, copy=True)
            self._tensors[id(tensor)] = tensor, plain.cpu().requires_grad_(tensor.requires_grad)
        return self._tensors[id(tensor)][1]

    def _array(self, value: Any) -> Any:
        if value.dtype.names:
            return None
        if value.dtype.hasobject:
            return ("array", "O", list(value.shape), [self.write(item) for item in value.flat])
        if isinstance(value, np.generic):
            array = np.asarray(value)
            return ("scalar", array.dtype.str, _byte_tensor(array.tobytes()))
        return ("array", value.dtype.str, list(value.shape), _byte_tensor(value.tobytes()))

    def _manifest(self, manifest: Any) -> Any:
        """Field by field, because Lhotse's ``to_dict`` and ``from_dict`` do not bring every custom field back."""
        name = classes.name_of_class(type(manifest))
        if isinstance(manifest, sys.modules["lhotse"].CutSet):
            return None if manifest.is_lazy else ("cuts", [self.write(cut) for cut in manifest])
        values = attributes(manifest)
        if isinstance(manifest, sys.modules["lhotse.augmentation"].AudioTransform):
            # It may have made itself a codec or a resampler. From a dict, Lhotse makes it anew when audio is loaded.
            document = manifest.to_dict()
            if values.keys() - document["kwargs"].keys():
                return self.write(document)
        return ("object", name, {key: self.write(value) for key, value in values.items()})


def _hashable(stored: Any) -> Any:
    """A record that serves as a key holds tuples in place of lists, dicts and byte tensors."""
    if isinstance(stored, dict):
        return _hashable(list(stored.items()))
    if isinstance(stored, Tensor) and stored.dtype is torch.uint8:
        return tuple(stored.tolist())
    return tuple(map(_hashable, stored)) if isinstance(stored, list | tuple) else stored


def _byte_tensor(data: bytes | bytearray) -> Tensor:
    # Pickle's own form for bytes is up to twice as large, and older releases of torch refuse it.
    return torch.from_numpy(np.frombuffer(data, dtype=np.uint8).copy())


def _read(data: Any) -> Any:
    if type(data) in _ATOMS or isinstance(data, Tensor):
        return data
    if type(data) is list:
        return _items(data)
    if type(data) is dict:
        return _pairs(data)
    if type(data) is not tuple or not data or not isinstance(data[0], str):
        raise FileFormatError(f"The stored batch is malformed: it holds a {type(data).__name__} that is no record.")
    tag, *parts = data
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](_items(*parts))
    if tag not in _READERS:
        raise FileFormatError(f"The stored batch holds a record of kind {tag!r}. A newer memguard may have written it.")
    return _READERS[tag](*parts)


def _items(items: Any) -> list[Any]:
    if not isinstance(items, list | tuple):
        raise TypeError(f"expected a list, found {type(items).__name__}")
    return [_read(item) for item in items]


def _pairs(pairs: Any) -> dict[Any, Any]:
    return {_read(key): _read(value) for key, value in dict(pairs).items()}


def _bytes(data: Any) -> bytes:
    return bytes(data) if isinstance(data, tuple) else data.cpu().numpy().tobytes()


def _array(dtype: str, shape: list[int], data: Any) -> Any:
    if dtype == "O":
        return np.fromiter(_items(data), dtype=object, count=len(data)).reshape(shape)
    return np.frombuffer(_bytes(data), dtype=dtype).reshape(shape).copy()


_READERS: dict[str, Callable[..., Any]] = {
    "array": _array,
    "bytes": _bytes,
    "cuts": lambda cuts: classes.cut_set(_items(cuts)),
    "enum": lambda name, member, value: classes.enum_member(name, member, _read(value)),
    "mapping": lambda name, pairs: classes.mapping(name, _pairs(pairs)),
    "missing": lambda name, *_: classes.Missing(name),
    "namedtuple": lambda name, pairs: classes.named_tuple(name, _pairs(pairs)),
    "object": lambda name, pairs: classes.instance(name, _pairs(pairs)),
    "path": Path,
    "scalar": lambda dtype, data: _array(dtype, [], data)[()],
}
