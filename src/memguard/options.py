"""The guard's options, checked. They may come from a config file, as text or as the wrong kind of number."""

import os
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memguard.memory.limits import parse_limit
from memguard.units import parse_bytes, parse_share, whole_number

REDUCTIONS = ("auto", "mean", "token_mean", "sum")


@dataclass(frozen=True)
class Options:
    """See ``Guard``."""

    memory_fraction: float
    limit_bytes: int | None
    on_oom: str
    offload: str
    max_offload_bytes: int | None
    recompute: bool
    keep_batches: bool
    #: ``keep_batches`` cuts by memory alone, and not by measured times.
    is_repeatable: bool
    tune_attention: bool
    on_unfit: str
    max_skipped_fraction: float
    loss_reduction: str | Callable[[Any], float]
    dump_dir: Path | None
    max_dumps: int
    max_dump_bytes: int
    dump_contents: str
    dump_snapshot: bool
    allocator: str
    adopt_sampler: str
    set_aside: bool
    resume_data: bool
    signature_fn: Callable[..., Any] | None
    split_fn: Callable[..., Any] | None


def checked_options(
    *,
    memory_fraction: object = 0.85,
    memory_limit: object = None,
    on_oom: object = "auto",
    offload: object = "auto",
    max_offload_bytes: object = None,
    recompute: object = True,
    keep_batches: object = False,
    tune_attention: object = False,
    on_unfit: object = "skip",
    max_skipped_fraction: object = 0.05,
    loss_reduction: object = "auto",
    dump_dir: object = None,
    max_dumps: object = 20,
    max_dump_bytes: object = "4GiB",
    dump_contents: object = "batch",
    dump_snapshot: object = False,
    allocator: object = "auto",
    adopt_sampler: object = False,
    set_aside: object = True,
    resume_data: object = True,
    signature_fn: object = None,
    split_fn: object = None,
    **unknown: object,
) -> Options:
    if unknown:
        accepted = ", ".join(checked_options.__kwdefaults__ or ())
        raise TypeError(f"{next(iter(unknown))}= is not an option of the guard. Its options are: {accepted}.")
    keeping = {"1": "true", "0": "false"}.get(str(keep_batches), str(keep_batches))
    keeping = choice("keep_batches", keeping, ("true", "false", "repeatable"))
    return Options(
        memory_fraction=share("memory_fraction", memory_fraction),
        limit_bytes=None if memory_limit is None else parse_limit(memory_limit),
        on_oom=choice("on_oom", on_oom, ("auto", "split", "raise")),
        offload=offloading(offload),
        max_offload_bytes=None if max_offload_bytes is None else size("max_offload_bytes", max_offload_bytes),
        recompute=flag("recompute", recompute),
        keep_batches=keeping != "false",
        is_repeatable=keeping == "repeatable",
        tune_attention=flag("tune_attention", tune_attention),
        on_unfit=choice("on_unfit", on_unfit, ("skip", "raise")),
        max_skipped_fraction=share("max_skipped_fraction", max_skipped_fraction, may_be_zero=True),
        loss_reduction=reduction(loss_reduction),
        dump_dir=folder("dump_dir", dump_dir),
        max_dumps=whole_number("max_dumps", max_dumps, least=0),
        max_dump_bytes=size("max_dump_bytes", max_dump_bytes),
        dump_contents=choice("dump_contents", dump_contents, ("batch", "metadata")),
        dump_snapshot=flag("dump_snapshot", dump_snapshot),
        allocator=choice("allocator", allocator, ("auto", "keep")),
        adopt_sampler=adoption(adopt_sampler),
        set_aside=flag("set_aside", set_aside),
        resume_data=flag("resume_data", resume_data),
        signature_fn=function("signature_fn", signature_fn),
        split_fn=function("split_fn", split_fn),
    )


def share(name: str, value: object, *, may_be_zero: bool = False) -> float:
    number = parse_share(value)
    if number is not None and (0 < number <= 1 or (may_be_zero and number == 0)):
        return number
    guess = f' Did you mean {number / 100:g}, or "{number:g}%"?' if number and 1 < number <= 100 else ""
    lowest = "from 0" if may_be_zero else "above 0 and up"
    raise ValueError(f'{name}={value!r} is not accepted. Give a share {lowest} to 1, such as 0.8 or "80%".{guess}')


def size(name: str, value: object) -> int:
    size_bytes = parse_bytes(value)
    if size_bytes is None:
        raise ValueError(f'{name}={value!r} is not accepted. Give a size such as "4GiB", or a number of bytes.')
    return size_bytes


def choice(name: str, value: object, accepted: Sequence[str], otherwise: str = "") -> str:
    if isinstance(value, str) and (word := value.strip().lower().replace("-", "_")) in accepted:
        return word
    raise ValueError(f"{name}={value!r} is not accepted. Give one of: {', '.join(map(repr, accepted))}{otherwise}.")


def flag(name: str, value: object) -> bool:
    return choice(name, {"1": "true", "0": "false"}.get(str(value), str(value)), ("true", "false")) == "true"


def folder(name: str, value: object) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or "://" in str(value) or not str(value).strip():
        raise ValueError(f"{name}={value!r} is not accepted. Give the path of a folder on a local or mounted disk.")
    return Path(value).expanduser()


def function(name: str, value: object) -> Callable[..., Any] | None:
    found = value
    if isinstance(value, str):
        try:
            found = pkgutil.resolve_name(value.strip())
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(
                f"{name}={value!r} cannot be imported ({error}). Give a path such as pkg.mod.fn."
            ) from error
    if found is None or callable(found):
        return found
    raise ValueError(f"{name}={value!r} is not accepted. Give a function, or its path such as pkg.mod.fn.")


def reduction(value: object) -> str | Callable[[Any], float]:
    if callable(value) or (isinstance(value, str) and ("." in value or ":" in value)):
        return function("loss_reduction", value) or "auto"
    return choice("loss_reduction", value, REDUCTIONS, ", or a function that gives a micro-batch's weight")


def offloading(value: object) -> str:
    word = {"true": "auto", "false": "never", "no": "never"}.get(str(value).strip().lower(), value)
    return "never" if word == "never" else choice("offload", word, ("auto", "always"), ", or False")


def adoption(value: object) -> str:
    """A command line hands ``true`` over as text, and YAML reads ``no`` as False."""
    word = {"true": "shrink", "false": "no"}.get(str(value).lower(), value)
    return choice("adopt_sampler", word, ("no", "shrink", "grow"))
