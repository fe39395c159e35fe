"""The plan file, which ``memguard export`` writes and a sampler's ``plan=`` reads.

People edit it. An edit under ``plan`` is obeyed. The fixed sizes beside it are for other samplers and are not read, so
an edit of them is refused, as is an unknown or repeated key.
"""

import json
import os
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from memguard.errors import FileFormatError
from memguard.planning.buckets import Buckets
from memguard.planning.plan import UNLIMITED, Plan
from memguard.records import PLAN_VERSION, check_version
from memguard.units import MIB

FORMAT = "memguard-plan"
BINS, SIZES, TOKENS = _FIXED = "bucket_duration_bins", "bucket_batch_size", "bucket_max_tokens"
_NOTES = "run_id", "checksums", "counts_token_ids", "nemo"

_HOW_TO_EDIT = (
    'memguard\'s samplers read only "plan". To limit their batches, set plan.ceiling.size, or '
    "plan.ceiling.bucket_sizes with a size for each bucket"
)


@dataclass(frozen=True)
class FixedSize:
    """A batch size that holds up to these lengths."""

    frames: int
    tokens: int
    batch_size: int

    def length(self, frames_per_second: int | None) -> float:
        return self.frames / frames_per_second if frames_per_second else self.frames


def plan_document(plan: Plan, frames_per_second: int | None) -> dict[str, Any]:
    return {"format": FORMAT, "version": PLAN_VERSION, "frames_per_second": frames_per_second, "plan": plan.to_dict()}


def exported_document(
    plan: Plan, buckets: Buckets, sizes: Sequence[FixedSize], run_id: str | None, nemo: dict[str, Any] | None
) -> dict[str, Any]:
    """A log of release 0.1, which has no ``run_id``, exports as it did then."""
    fixed: dict[str, Sequence[float]] = {
        BINS: [size.length(buckets.frames_per_second) for size in sizes],
        SIZES: [size.batch_size for size in sizes],
        TOKENS: [size.tokens for size in sizes],
    }
    notes = {
        "run_id": run_id,
        "checksums": {key: _checksum(values) for key, values in fixed.items()},
        "counts_token_ids": buckets.counts_token_ids,
        "nemo": nemo,
    }
    return plan_document(plan, buckets.frames_per_second) | fixed | (notes if run_id else {})


def read_plan(path: str | os.PathLike[str], frames_per_second: int | None) -> tuple[Plan, bool]:
    """The plan, for a sampler that counts in the given unit, and whether its tokens are the examples' token ids."""
    path = Path(path).expanduser()
    document = _read_document(path)
    check_version(document.get("version"), PLAN_VERSION, path)
    if document.get("frames_per_second") != frames_per_second:
        other = "MemoryBatchSampler, or a constraint in tokens," if frames_per_second else "sampler in seconds"
        raise FileFormatError(
            f"{path} has frames_per_second {document.get('frames_per_second')!r}, not {frames_per_second}. "
            f"A plan that a {other} learned measures length in another unit."
        )
    try:
        plan = Plan.from_dict(document.get("plan"))
        _check_keys(document, plan_document(plan, None) | dict.fromkeys((*_FIXED, *_NOTES)))
        _check_fixed_sizes(document, plan)
    except FileFormatError as error:
        raise FileFormatError(f"{path}: {error}.") from None
    return plan, document.get("counts_token_ids") is True


def is_plan_file(path: Path) -> bool:
    """Of any version, and for either sampler."""
    try:
        _read_document(path)
    except FileFormatError:
        return False
    return True


class _JsonObject(dict[str, Any]):
    """Remembers its repeated keys, of which JSON keeps only the last value."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = {key for key, count in Counter(key for key, _ in pairs).items() if count > 1}


def _read_document(path: Path) -> _JsonObject:
    if path.is_dir():
        raise FileFormatError(f"{path} is a folder. `memguard export {path}` writes its plan to a file.")
    if path.stat().st_size > 16 * MIB:
        raise FileFormatError(f"{path} is over 16 MiB, so it is not a plan.")
    refusal = f"{path} is not a plan from `memguard export`"
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_JsonObject)
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{refusal}: it is not whole JSON ({error}).") from None
    if not isinstance(document, _JsonObject) or document.get("format") != FORMAT:
        raise FileFormatError(f'{refusal}: its "format" is not "{FORMAT}".')
    return document


def _check_keys(found: _JsonObject, known: dict[str, Any], prefix: str = "") -> None:
    for key, value in found.items():
        if key.startswith("_"):
            continue
        if key not in known:
            raise FileFormatError(
                f"{prefix + key!r} is not a key of a plan. The keys there are {', '.join(known)}; "
                "a comment's key starts with _"
            )
        if key in found.repeated:
            raise FileFormatError(f"{prefix + key!r} is given more than once")
        if isinstance(known[key], dict):
            _check_keys(value, known[key], f"{prefix}{key}.")


def _check_fixed_sizes(document: dict[str, Any], plan: Plan) -> None:
    fixed = {key: document[key] for key in _FIXED if key in document}
    for key, values in fixed.items():
        if not isinstance(values, list) or not all(isinstance(v, int | float) and 0 <= v <= UNLIMITED for v in values):
            raise FileFormatError(f"{key} must be a list of numbers, 0 or more")
    checksums = document.get("checksums")
    if isinstance(checksums, dict):
        for key, values in fixed.items():
            if _checksum(values) != checksums.get(key):
                raise FileFormatError(f"{key} was edited, but {_HOW_TO_EDIT}. Then restore or delete {key}")
    elif fixed and not _agree(fixed, plan, document.get("frames_per_second") or 1):
        # Without checksums, there is no telling which side was edited.
        raise FileFormatError(
            f'{SIZES}, {BINS} and {TOKENS} do not agree with "plan" ({", ".join(plan.to_dict())}), so one of these '
            f"was edited. {_HOW_TO_EDIT}. Then delete the three lists"
        )


def _agree(fixed: dict[str, list[float]], plan: Plan, frames_per_second: int) -> bool:
    """Whether the lists are those of ``plan``, as it is or before limits on the batch size were added to it."""
    if len(fixed) < len(_FIXED) or len(set(map(len, fixed.values()))) > 1:
        return False
    frames = [round(edge * frames_per_second) for edge in fixed[BINS]]
    unlimited = replace(plan, ceiling=replace(plan.ceiling, size=UNLIMITED, bucket_sizes=()))
    sizes = [list(map(each.batch_size, frames, map(int, fixed[TOKENS]))) for each in (plan, unlimited)]
    return tuple(frames[: len(plan.edges)]) == plan.edges and fixed[SIZES] in sizes


def _checksum(values: Sequence[float]) -> int:
    return zlib.crc32(repr(list(map(float, values))).encode())
