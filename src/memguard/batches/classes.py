"""The classes that a stored batch may be rebuilt as, and stand-ins for all others.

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
from types import SimpleNamespace
from typing import Any

from memguard.batches.containers import with_attributes
from memguard.batches.ragged import BATCH_SIZE_ATTRIBUTE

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


def name_of_class(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def is_manifest(cls: type) -> bool:
    """Cuts, their parts and sets of them, also of a user's subclass."""
    from_lhotse = any(base.__module__.startswith("lhotse.") for base in cls.__mro__)
    return from_lhotse and (dataclasses.is_dataclass(cls) or cls.__name__ == "CutSet")


def instance(name: str, values: dict[str, Any]) -> Any:
    cls = _loaded_class(name)
    known = cls is SimpleNamespace or name == _PADDED_BATCH or dataclasses.is_dataclass(cls)
    if not all(isinstance(key, str) for key in values):
        raise TypeError(f"the attributes of a {name} are not named by strings")
    if cls is None or not known or issubclass(cls, tuple) or not _runs_no_code(cls, values):
        cls = StandIn
    return with_attributes(cls, values)


def named_tuple(name: str, values: dict[str, Any]) -> Any:
    cls = _loaded_class(name)
    if cls and issubclass(cls, tuple) and getattr(cls, "_fields", None) == tuple(values) and _runs_no_code(cls, values):
        return tuple.__new__(cls, values.values())
    return namedtuple("StandIn", list(values), rename=True)._make(values.values())  # type: ignore[attr-defined]


def mapping(name: str, items: dict[Any, Any]) -> Any:
    module, _, qualname = name.partition(":")
    if module.startswith("transformers.") and qualname in _TRANSFORMERS_MAPPINGS and find_spec("transformers"):
        return getattr(import_module("transformers"), qualname)(items)
    return OrderedDict(items) if name == name_of_class(OrderedDict) else StandInDict(items)


def enum_member(name: str, member: str, value: Any) -> Any:
    cls = _loaded_class(name)
    return cls.__members__.get(member, value) if cls is not None and issubclass(cls, Enum) else value


def cut_set(cuts: list[Any]) -> Any:
    if not all(isinstance(cut, StandIn | Missing) or is_manifest(type(cut)) for cut in cuts):
        raise TypeError("a CutSet holds something other than cuts")
    return import_module("lhotse").CutSet(cuts)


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
