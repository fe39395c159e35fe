"""Rebuilding records from a file's plain data, with every field checked against its annotation."""

from dataclasses import MISSING, asdict, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

_R = TypeVar("_R")
_hints = cache(get_type_hints)


def read_record(cls: type[_R], data: object) -> _R:
    """Raises ``ValueError``. Keys that ``cls`` lacks are passed over, so that a format can gain fields."""
    record: _R = _checked(cls, data, cls.__name__)
    return record


def _checked(hint: Any, value: Any, name: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return None if value is None else _checked(next(a for a in arguments if a is not NoneType), value, name)
    if is_dataclass(hint) and isinstance(value, dict):
        return _record(hint, value)
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_checked(arguments[0], item, name) for item in value)
    if origin is dict and isinstance(value, dict):
        return {_checked(arguments[0], key, name): _checked(arguments[1], item, name) for key, item in value.items()}
    if hint in (int, float, str) and isinstance(value, int | float) and abs(value) < 2**80:
        return hint(value)
    if hint is Any or (isinstance(value, str | bool) and type(value) is (str if origin is Literal else hint)):
        return value
    raise ValueError(f"{name} cannot be this {type(value).__name__}")


def _record(cls: Any, data: dict[str, Any]) -> Any:
    values = {}
    for field in fields(cls):
        if field.name in data:
            values[field.name] = _checked(_hints(cls)[field.name], data[field.name], field.name)
        elif field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{field.name} is missing")
    return cls(**values)


def stored(record: Any) -> dict[str, Any]:
    """``record`` as the plain data that a file holds."""
    return asdict(record)
