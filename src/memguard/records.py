"""Dataclasses as the plain data that files hold, and back, through pydantic; and the versions of those files.

A field's name is its stored key. A new field needs a default, which older files then get, and keeps the version.
Changing or removing one raises the version.
"""

import reprlib
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import SchemaValidator, core_schema, to_jsonable_python

from memguard.errors import FileFormatError

_R = TypeVar("_R")

#: Products of a few such numbers still fit a float.
LARGEST = 2**80
#: What the plain annotations mean in a file. A user's layout may have given lengths with a fraction.
_IN_A_FILE = {
    "int": core_schema.no_info_before_validator_function(
        lambda value: value // 1 if isinstance(value, float) else value,
        core_schema.int_schema(gt=-LARGEST, lt=LARGEST),
    ),
    "float": core_schema.float_schema(gt=-LARGEST, lt=LARGEST),
}


def stored(record: object) -> dict[str, Any]:
    """``record`` as built-in types, which JSON and ``torch.load(weights_only=True)`` both take."""
    fields: dict[str, Any] = to_jsonable_python(record, fallback=_as_builtin)
    return fields


def _as_builtin(value: Any) -> Any:
    """NumPy's and torch's numbers as numbers, and anything else as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def read_record(cls: type[_R], data: object, name: str = "") -> _R:
    """Check ``data`` against the annotations of ``cls``. Unknown keys are ignored.

    Raises:
        FileFormatError: It names the first key that is wrong, after ``name`` if that is given.
    """
    try:
        record: _R = _validator(cls).validate_python(data)  # type: ignore[arg-type]
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(part[:80] for part in (name, *error["loc"]) if part and isinstance(part, str)) or "it"
        if error["type"] == "missing" and isinstance(error["loc"][-1], str):
            raise FileFormatError(f"{key} is missing") from None
        if error["type"] == "value_error":
            raise FileFormatError(f"in {key}, {error['ctx']['error']}") from None
        raise FileFormatError(f"{key} cannot be {reprlib.repr(error['input'])} ({error['msg']})") from None
    return record


@cache
def _validator(cls: type) -> SchemaValidator:
    return SchemaValidator(_for_files(TypeAdapter(cls).core_schema))


def _for_files(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_for_files, schema))
    if not isinstance(schema, dict):
        return schema
    if schema.get("type") == "literal":  # A later release may know more words.
        return core_schema.str_schema()
    if schema in ({"type": "int"}, {"type": "float"}):
        return _IN_A_FILE[schema["type"]]
    return {key: _for_files(part) for key, part in schema.items()}


DUMP_VERSION = 1
RUN_LOG_VERSION = 1
PLAN_VERSION = 1
#: Of the guard's and of a sampler's ``state_dict()``.
GUARD_STATE_VERSION = 1
SAMPLER_STATE_VERSION = 1


def check_version(found: object, newest: int, what: object) -> int:
    """Return ``found`` if it is a version from 1 to ``newest``. ``what`` is the subject of the error's sentence."""
    if found is None:
        raise FileFormatError(f"{what} has no version, so it is damaged or was not written by memguard.")
    if isinstance(found, bool) or not isinstance(found, int | float) or found < 1 or found % 1 != 0:
        raise FileFormatError(f"{what} has version {reprlib.repr(found)}, which no release of memguard writes.")
    if found > newest:
        raise FileFormatError(f"{what} has version {found}, and this memguard reads up to {newest}. Upgrade memguard.")
    return int(found)
