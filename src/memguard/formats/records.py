"""Records as the plain data that files hold, and back.

Every stored key is spelled out here, apart from those of ``Plan`` and ``Cursor``, which are in their ``to_dict``.
Stored keys never change: to rename a field, replace its ``"key"`` below by ``key="new_name"``.
"""

from dataclasses import MISSING, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from memguard.batches.signature import Example, Signature
from memguard.formats import events
from memguard.formats.causes import Diagnosis
from memguard.formats.incident import ErrorRecord, Footprint, Incident, MemoryState, PastStep
from memguard.planning.buckets import Buckets

#: The attribute for each stored key.
Keys = dict[str, str]

_R = TypeVar("_R")
_SCALARS = frozenset({int, float, bool, str, NoneType})
_hints = cache(get_type_hints)


def _keys(*same: str, **renamed: str) -> Keys:
    return {key: key for key in same} | renamed


_TOTALS = _keys(
    "steps", "ooms", "splits", "skipped_examples", "allocator_retries", "offloads", "microbatches", "recomputes"
)

#: For ``Stats`` and ``StepRecord``, which are defined in a higher layer.
STATS_KEYS = _TOTALS | _keys("peak_allocated_bytes", "peak_reserved_bytes", "examples", "plan_changes")
STEP_KEYS = _keys(
    *("count", "step", "signature", "resting_bytes", "batch_peak_bytes", "optimizer_peak_bytes", "peak_reserved_bytes"),
    *("predicted_bytes", "outside_bytes", "other_process_bytes", "capacity_bytes", "target_bytes", "retries", "ooms"),
    *("pieces", "bucket", "shape", "real_frames", "real_tokens", "offloaded_bytes", "recomputed_blocks"),
    "needed_bytes",
)

KEYS: dict[type, Keys] = {
    Buckets: _keys("edges", "usual", "largest", "mean_frames", "frames_per_second", "counts_token_ids", "allowed"),
    Diagnosis: _keys("cause", "evidence", "remedy", "candidates", "culprits"),
    ErrorRecord: _keys("type", "kind", "message", "traceback"),
    Example: _keys("frames", "tokens", "id", "segments"),
    Footprint: _keys("weight_bytes", "gradient_bytes", "optimizer_bytes"),
    Incident: _keys(
        *("stage", "phase", "step", "error", "memory", "epoch", "batch_idx", "dataloader_idx", "rank", "world_size"),
        *("device", "precision", "accumulate_grad_batches", "time", "signature", "examples", "failed_alone"),
        *("footprint", "history", "slopes", "frames_per_second", "versions"),
    ),
    MemoryState: _keys(
        *("capacity_bytes", "outside_bytes", "other_process_bytes", "attributed", "allocated_bytes", "reserved_bytes"),
        *("peak_allocated_bytes", "requested_bytes", "resting_bytes", "leaked_bytes", "predicted_bytes"),
        "allocator_retries",
    ),
    PastStep: _keys("step", "signature", "resting_bytes", "peak_allocated_bytes"),
    Signature: _keys("batch_size", "frames", "tokens", "unit"),
    events.EndEvent: _TOTALS | _keys("failed", "pace"),
    events.NoticeEvent: _keys("step", "kind", "text"),
    events.OomEvent: _keys(
        *("count", "step", "stage", "phase", "signature", "needed_bytes", "cause", "evidence", "remedy", "outcome"),
        *("dump", "bucket", "candidates"),
    ),
    events.PlanEvent: _keys("step", "reason", "before", "after"),
    events.SamplerEvent: _keys("name", "buckets"),
    events.SkipEvent: _keys("step", "stage", "how", "examples"),
    events.StartEvent: _keys(
        *("time", "stage", "rank", "world_size", "device", "capacity_bytes", "memory_fraction", "versions"),
        *("run_id", "job_id", "process_id"),
    ),
    events.Totals: _TOTALS,
}


def stored(record: Any, keys: Keys | None = None) -> dict[str, Any]:
    """``record`` as built-in types. ``keys`` is needed for a class that is not in ``KEYS``."""
    keys = keys or next((KEYS[cls] for cls in type(record).__mro__ if cls in KEYS), None)
    if keys is None:
        raise TypeError(f"{type(record).__name__} has no stored keys in {__name__}.")
    return {key: _plain(getattr(record, attribute)) for key, attribute in keys.items()}


def _plain(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if is_dataclass(value):
        return stored(value)
    # A user's layout may give lengths as NumPy scalars or tensors, which JSON and ``weights_only`` refuse.
    return value.item() if hasattr(value, "item") else value


def read_record(cls: type[_R], data: object) -> _R:
    """Check each value against its field's annotation, or raise ``ValueError``. Unknown keys are ignored."""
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
    for key, attribute in KEYS[cls].items():
        field = cls.__dataclass_fields__[attribute]
        if key in data:
            values[attribute] = _checked(_hints(cls)[attribute], data[key], key)
        elif field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{key} is missing")
    return cls(**values)
