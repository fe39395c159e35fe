"""A batch as built-in types and CPU tensors, which ``torch.load(weights_only=True)`` opens without memguard.

This is a stored format, described in docs/layouts.md. ``None``, booleans, numbers, strings, tensors, lists and dicts
stand for themselves. Every tuple is a record ``(tag, *parts)``, so no data of the user's can be taken for one.

A file is not trusted. It names classes, but only Lhotse and transformers are ever imported for it, no ``__init__``
of a class of its choice runs, and no attribute it gives may replace a method.
"""

import dataclasses
import inspect
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Iterator
from enum import Enum
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memguard.batches.tensors import Kind, attributes, children, kind, with_attributes
from memguard.errors import FileFormatError
from memguard.private.speechbrain import BATCH_SIZE_ATTRIBUTE

_ATOMS = (type(None), bool, int, float, str)
_TRANSFORMERS_MAPPINGS = ("BatchEncoding", "BatchFeature")
_PADDED_BATCH = "speechbrain.dataio.batch:PaddedBatch"


@dataclasses.dataclass(frozen=True, eq=False)
class Missing:
    """In place of a value that could not be stored."""

    type_name: str


class StandIn(SimpleNamespace):
    """In place of an object whose class is not at hand. Its public attributes also answer to names and positions."""

    def __getitem__(self, key: str | int) -> Any:
        return vars(self)[key] if isinstance(key, str) else list(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return (value for name, value in vars(self).items() if not name.startswith("_"))

    def __len__(self) -> int:
        return int(vars(self).get(BATCH_SIZE_ATTRIBUTE, sum(1 for _ in self)))


class StandInDict(dict[Any, Any]):
    """In place of a mapping whose class is not at hand. Its items also answer as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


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
    """Stores one batch. Its methods give None for a value that cannot be stored."""

    def __init__(self) -> None:
        self._open: set[int] = set()
        # Holding the original keeps its id from being used again.
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}

    def write(self, value: Any) -> Any:
        # torch's restricted unpickler reads integers of up to 255 bytes.
        if type(value) in _ATOMS and not (isinstance(value, int) and value.bit_length() > 2000):
            return value
        missing = ("missing", _class_name(type(value)))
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
            return ("namedtuple", _class_name(cls), fields)
        items_by_key = {self._key(key): self.write(value) for key, value in children(node)}
        if node_kind is Kind.OBJECT:
            return ("object", _class_name(cls), items_by_key)
        return items_by_key if cls is dict else ("mapping", _class_name(cls), items_by_key)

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
            return ("enum", _class_name(type(value)), value.name, self.write(value.value))
        if isinstance(value, bytes | bytearray):
            return ("bytes", _byte_tensor(value))
        if isinstance(value, set | frozenset | torch.Size):
            tag = "tuple" if isinstance(value, tuple) else "set" if isinstance(value, set) else "frozenset"
            return (tag, [self.write(item) for item in value])
        if isinstance(value, PurePath):
            return ("path", str(value))
        if _is_manifest(type(value)):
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
        name = _class_name(type(manifest))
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


def _class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _is_manifest(cls: type) -> bool:
    """Cuts, their parts and sets of them, also of a user's subclass."""
    from_lhotse = any(base.__module__.startswith("lhotse.") for base in cls.__mro__)
    return from_lhotse and (dataclasses.is_dataclass(cls) or cls.__name__ == "CutSet")


def _read(data: Any) -> Any:
    match data:
        case None | int() | float() | str() | Tensor():
            return data
        case list():
            return list(map(_read, data))
        case dict():
            return {_read(key): _read(value) for key, value in data.items()}
        case ("tuple" | "set" | "frozenset" as tag, [*items]):
            return {"tuple": tuple, "set": set, "frozenset": frozenset}[tag](_read(items))
        case ("namedtuple" | "mapping" | "object" as tag, str(name), pairs):
            return {"namedtuple": _named_tuple, "mapping": _mapping, "object": _instance}[tag](name, _read(dict(pairs)))
        case ("cuts", [*items]):
            cuts = _read(items)
            if not all(isinstance(cut, StandIn | Missing) or _is_manifest(type(cut)) for cut in cuts):
                raise TypeError("a CutSet holds something other than cuts")
            return import_module("lhotse").CutSet(cuts)
        case ("array", "O", shape, [*items]):
            return np.fromiter(_read(items), dtype=object, count=len(items)).reshape(shape)
        case ("array", dtype, shape, raw):
            return np.frombuffer(_read(("bytes", raw)), dtype=dtype).reshape(shape).copy()
        case ("scalar", dtype, raw):
            return _read(("array", dtype, [], raw))[()]
        case ("bytes", raw):
            return bytes(raw) if isinstance(raw, tuple) else raw.cpu().numpy().tobytes()
        case ("path", text):
            return Path(text)
        case ("enum", name, member, value):
            cls, value = _loaded_class(name), _read(value)
            return cls.__members__.get(member, value) if cls is not None and issubclass(cls, Enum) else value
        case ("missing", name, *_):
            return Missing(name)
        case (str(tag), *_):
            raise FileFormatError(
                f"The stored batch holds a record of kind {tag!r} that cannot be read. "
                "It is damaged, or a newer memguard wrote it."
            )
    raise TypeError(f"it holds a {type(data).__name__} that is no record")


def _instance(name: str, values: dict[str, Any]) -> Any:
    cls = _loaded_class(name)
    known = cls is SimpleNamespace or name == _PADDED_BATCH or dataclasses.is_dataclass(cls)
    if not all(isinstance(key, str) for key in values):
        raise TypeError(f"the attributes of a {name} are not named by strings")
    if cls is None or not known or issubclass(cls, tuple) or not _runs_no_code(cls, values):
        cls = StandIn
    return with_attributes(cls, values)


def _named_tuple(name: str, values: dict[str, Any]) -> Any:
    cls = _loaded_class(name)
    if cls and issubclass(cls, tuple) and getattr(cls, "_fields", None) == tuple(values) and _runs_no_code(cls, values):
        return tuple.__new__(cls, values.values())
    return namedtuple("StandIn", list(values), rename=True)._make(values.values())  # type: ignore[attr-defined]


def _mapping(name: str, items: dict[Any, Any]) -> Any:
    module, _, qualname = name.partition(":")
    if module.startswith("transformers.") and qualname in _TRANSFORMERS_MAPPINGS and find_spec("transformers"):
        return getattr(import_module("transformers"), qualname)(items)
    return OrderedDict(items) if name == _class_name(OrderedDict) else StandInDict(items)


def _loaded_class(name: str) -> type | None:
    module, _, qualname = name.partition(":")
    if module.startswith("lhotse."):
        import_module("lhotse")
    found: object = sys.modules.get(module)
    for part in qualname.split("."):
        # getattr would run a lazy module's `__getattr__`, which imports.
        found = inspect.getattr_static(found, part, None)
    return found if isinstance(found, type) else None


def _runs_no_code(cls: type, values: dict[str, Any]) -> bool:
    """Whether making and dropping an instance runs none of the class's code, and leaves its methods as they are."""
    runs_code = hasattr(cls, "__del__") or (inspect.isfunction(cls.__new__) and not issubclass(cls, tuple))
    return not runs_code and not any(inspect.isfunction(inspect.getattr_static(cls, key, None)) for key in values)
