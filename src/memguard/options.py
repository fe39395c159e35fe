"""The guard's options, checked. They may come from a config file, as text or as the wrong kind of number."""

import os
import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError, ValidationInfo

from memguard.units import GIB, parse_bytes, parse_limit, parse_share, whole_number

Function = Callable[..., Any]


def _option(read: Callable[[str, Any], Any], *, optional: bool = False) -> PlainValidator:
    """``read`` gets the option's name and value, and raises a ``ValueError`` that has both."""

    def validate(value: object, info: ValidationInfo) -> Any:
        return None if optional and value is None else read(str(info.field_name), value)

    return PlainValidator(validate)


def _refusal(name: str, value: object, wanted: str) -> ValueError:
    return ValueError(f"{name}={value!r} is not accepted. Give {wanted}")


def _share(name: str, value: object, *, may_be_zero: bool = False) -> float:
    number = parse_share(value)
    if number is not None and (0 < number <= 1 or (may_be_zero and number == 0)):
        return number
    guess = f' Did you mean {number / 100:g}, or "{number:g}%"?' if number and 1 < number <= 100 else ""
    lowest = "from 0" if may_be_zero else "above 0 and up"
    raise _refusal(name, value, f'a share {lowest} to 1, such as 0.8 or "80%".{guess}')


def _size(name: str, value: object) -> int:
    if (size_bytes := parse_bytes(value)) is None:
        raise _refusal(name, value, 'a size such as "4GiB", or a number of bytes.')
    return size_bytes


def _word(name: str, value: object, words: tuple[str, ...], also: Mapping[str, Any], otherwise: str = "") -> Any:
    meanings = {**dict(zip(words, words, strict=True)), **also}
    word = (value if isinstance(value, str) else str(value)).strip().lower().replace("-", "_")
    if word not in meanings:
        raise _refusal(name, value, f"one of: {', '.join(map(repr, words))}{otherwise}.")
    return meanings[word]


def _choice(*words: str, also: Mapping[str, Any] | None = None, otherwise: str = "") -> PlainValidator:
    """``also`` has other spellings: a command line hands ``true`` over as text, and YAML reads ``no`` as False."""
    return _option(lambda name, value: _word(name, value, words, also or {}, otherwise))


def _folder(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or "://" in str(value) or not str(value).strip():
        raise _refusal(name, value, "the path of a folder on a local or mounted disk.")
    return Path(value).expanduser()


def _function(name: str, value: object) -> Any:
    try:
        found = pkgutil.resolve_name(value.strip()) if isinstance(value, str) else value
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{name}={value!r} cannot be imported ({error}). Give a path such as pkg.mod.fn.") from error
    if not callable(found):
        raise _refusal(name, value, "a function, or its path such as pkg.mod.fn.")
    return found


def _reduction(name: str, value: object) -> Any:
    if callable(value) or (isinstance(value, str) and ("." in value or ":" in value)):
        return _function(name, value)
    words = "auto", "mean", "token_mean", "sum"
    return _word(name, value, words, {}, ", or a function that gives a micro-batch's weight")


def _is_repeatable(value: object) -> bool:
    return str(value).strip().lower() == "repeatable"


_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_Flag = Annotated[bool, _choice("true", "false", also=_BOOLEANS)]
_OFFLOADS = {"true": "auto", "false": "never", "no": "never", "never": "never"}


class Options(BaseModel):
    """The options of ``Guard``, by the names that users give them. docs/reference.md describes each."""

    model_config = ConfigDict(frozen=True)

    memory_fraction: Annotated[float, _option(_share)] = 0.85
    memory_limit: Annotated[int | None, _option(lambda _, value: parse_limit(value), optional=True)] = None
    on_oom: Annotated[str, _choice("auto", "split", "raise")] = "auto"
    offload: Annotated[str, _choice("auto", "always", also=_OFFLOADS, otherwise=", or False")] = "auto"
    max_offload_bytes: Annotated[int | None, _option(_size, optional=True)] = None
    recompute: _Flag = True
    keep_batches: Annotated[bool, _choice("true", "false", "repeatable", also=_BOOLEANS | {"repeatable": True})] = False
    #: ``keep_batches`` cuts by memory alone, and not by measured times.
    is_repeatable: Annotated[bool, PlainValidator(_is_repeatable), Field(validation_alias="keep_batches")] = False
    tune_attention: _Flag = False
    on_unfit: Annotated[str, _choice("skip", "raise")] = "skip"
    max_skipped_fraction: Annotated[float, _option(lambda name, value: _share(name, value, may_be_zero=True))] = 0.05
    loss_reduction: Annotated[str | Callable[[Any], float], _option(_reduction)] = "auto"
    dump_dir: Annotated[Path | None, _option(_folder, optional=True)] = None
    max_dumps: Annotated[int, _option(lambda name, value: whole_number(name, value, least=0))] = 20
    max_dump_bytes: Annotated[int, _option(_size)] = 4 * GIB
    dump_contents: Annotated[str, _choice("batch", "metadata")] = "batch"
    dump_snapshot: _Flag = False
    allocator: Annotated[str, _choice("auto", "keep")] = "auto"
    adopt_sampler: Annotated[str, _choice("no", "shrink", "grow", also={"true": "shrink", "false": "no"})] = "no"
    set_aside: _Flag = False
    resume_data: _Flag = True
    signature_fn: Annotated[Function | None, _option(_function, optional=True)] = None
    split_fn: Annotated[Function | None, _option(_function, optional=True)] = None


#: The keywords that ``checked_options`` takes.
OPTION_NAMES = tuple(name for name, field in Options.model_fields.items() if field.validation_alias is None)


def checked_options(**options: Any) -> Options:
    """``Options``, with the errors that a function's arguments would raise."""
    if unknown := [name for name in options if name not in OPTION_NAMES]:
        accepted = ", ".join(OPTION_NAMES)
        raise TypeError(f"{unknown[0]}= is not an option of the guard. Its options are: {accepted}.")
    try:
        return Options(**options)
    except ValidationError as errors:
        error = errors.errors()[0]["ctx"]["error"]
    raise error
