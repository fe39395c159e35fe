"""The lengths of Lhotse's examples, and the user's limits on them, in the packer's units.

An example is a cut, a pair of cuts, a text or a conversation. Limits are Lhotse's arguments, or a constraint.
"""

import copy
import math
import reprlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from lhotse import MonoCut, SupervisionSegment
from lhotse.cut import Cut
from lhotse.dataset.sampling.base import SamplingConstraint, TimeConstraint
from lhotse.dataset.sampling.dynamic_bucketing import FixedBucketBatchSizeConstraint
from lhotse.utils import Seconds

from memguard.errors import MemGuardError
from memguard.planning.plan import UNLIMITED, Ceiling
from memguard.units import optional_whole_number, positive_number

FRAMES_PER_SECOND = 100
_MAX_SECONDS = UNLIMITED // FRAMES_PER_SECOND
_FINGERPRINT_CHARACTERS = 64
#: A duration that no count of tokens equals.
_ODD_SECONDS = 1.2345
#: The fields that an export repeats or has to undo.
_EXPORTED_FIELDS = ("token_equivalent_duration", "measure_total_length", "max_ratio")


def count_characters(cut: Cut) -> int:
    return sum([len(supervision.text or "") for supervision in cut.supervisions])


def count_token_ids(cut: Cut) -> int | None:
    """As NeMo counts them for its two-dimensional buckets. None if the cut is not tokenized."""
    if (ids := getattr(cut, "input_ids", None)) is not None:
        return len(ids)
    counts = [len(ids) for part in cut.supervisions if (ids := getattr(part, "tokens", None)) is not None]
    return sum(counts) if counts else None


def frames_in(seconds: Seconds) -> int:
    return math.ceil(float(seconds) * FRAMES_PER_SECOND - 1e-6)  # 1.1 * 100 is a hair over 110.


def first_of(item: Any) -> Any:
    """Of paired cuts, the one that Lhotse measures."""
    return item[0] if type(item) is tuple else item


def name_of(item: Any) -> str:
    example = first_of(item)
    return str(example.id) if hasattr(example, "id") else _text_of(example)


class ExampleMeasurer:
    """Gives the two lengths by which an example's memory is predicted.

    The first length is a duration in hundredths of a second, or a count of tokens where the constraint measures
    those or the examples have no duration. The second is what else memory depends on: as a rule, the target's tokens.
    """

    def __init__(
        self, tokens_fn: Callable[[Any], int] | None, measure_length: Callable[[Any], Any] | None, *, is_timed: bool
    ) -> None:
        self._tokens_fn, self._measure_length = tokens_fn, measure_length
        self.is_timed = is_timed
        #: Rather than characters. None until a sample, a plan or a saved state has settled it.
        self.counts_token_ids: bool | None = None

    def calibrate(self, sample: Sequence[Any]) -> None:
        examples = list(map(first_of, sample))
        if self._measure_length is None and examples:
            self.is_timed = hasattr(examples[0], "duration")
        if self.counts_token_ids is None:
            is_tokenized = all(count_token_ids(cut) is not None for cut in examples if isinstance(cut, Cut))
            self.counts_token_ids = is_tokenized and not any(type(item) is tuple for item in sample)

    def measure(self, item: Any) -> tuple[int, int]:
        if type(item) is not tuple:
            return self._measure_one(item)
        (frames, tokens), *others = map(self._measure_one, item)
        if self._tokens_fn is None:
            return frames, sum(length for length, _ in others)
        return frames, tokens + sum(count for _, count in others)

    name = staticmethod(name_of)

    def fingerprint(self, item: Any) -> str:
        example = first_of(item)
        if not isinstance(example, Cut):
            return name_of(example)
        # The cut's id comes last: padding, mixing and trimming make up a new one at every reading.
        origin = getattr(example, "recording_id", None) or (example.id if isinstance(example, MonoCut) else "")
        return f"{example.start} {origin}"

    def _measure_one(self, example: Any) -> tuple[int, int]:
        second = None
        if self._measure_length is not None:
            length = self._measure_length(example)
            if isinstance(length, tuple | list):
                length, second = length
        elif self.is_timed != hasattr(example, "duration"):
            raise MemGuardError(
                f"Some examples have a duration and others have none, such as {name_of(example)!r}. Give constraint=, "
                "with a measure_length() that puts both in one unit."
            )
        elif self.is_timed:
            length = example.duration
        else:
            return self._own_tokens(example) or 1, 0
        if length is None or not 0 <= length < _MAX_SECONDS:
            kind = f"Cut {name_of(example)!r} has duration" if self.is_timed else f"{name_of(example)!r} has length"
            raise ValueError(
                f"{kind}={length!r}. It must be a finite number of {'seconds' if self.is_timed else 'tokens'}, 0 or "
                "more. Correct the manifest, or filter it out."
            )
        frames = frames_in(length) if self.is_timed else math.ceil(length)
        return frames or 1, self._second_length(example, frames, second)

    def _second_length(self, example: Any, first: int, measured: int | None) -> int:
        if self._tokens_fn is not None:
            return _count(self._tokens_fn(example), example)
        if measured is not None and self.counts_token_ids:
            return int(measured)
        if hasattr(example, "supervisions"):
            ids = count_token_ids(example) if self.counts_token_ids else None
            return count_characters(example) if ids is None else ids
        # A prompt and its answer, of which the constraint may have measured only the prompt.
        return 0 if self.is_timed else max((getattr(example, "total_length", None) or 0) - first, 0)

    def _own_tokens(self, example: Any) -> int:
        if self._tokens_fn is not None:
            return _count(self._tokens_fn(example), example)
        for name in ("total_length", "num_tokens"):
            if (count := getattr(example, name, None)) is not None:
                return int(count)
        raise MemGuardError(
            f"The {type(example).__name__} {name_of(example)!r} has neither a duration nor tokens. Tokenize the "
            "examples, or give tokens_fn= or constraint=."
        )


class ConstraintLimiter:
    """Lets a constraint measure its own examples and judge each batch, so that no class of them needs to be known."""

    def __init__(self, constraint: SamplingConstraint) -> None:
        if not isinstance(constraint, SamplingConstraint):
            raise TypeError(f"constraint={reprlib.repr(constraint)} is not accepted. Give a SamplingConstraint.")
        # Deep, since SamplingConstraint.copy() shares the counters of a constraint that wraps another.
        self._constraint = copy.deepcopy(constraint)
        self._name = type(constraint).__name__
        self._bins = constraint.max_seq_len_buckets if isinstance(constraint, FixedBucketBatchSizeConstraint) else None
        self.is_timed = self._measures_seconds()
        #: Otherwise it only counts examples, and so also takes those that its measure_length() would fail on.
        self.limits_lengths = type(constraint) is not TimeConstraint or constraint.max_duration is not None

    @property
    def ceiling(self) -> Ceiling:
        """What of the constraint can be said in a plan. The constraint itself may be tighter."""
        constraint, ceiling = self._constraint, Ceiling()
        if type(constraint) is TimeConstraint and not getattr(constraint, "concatenate_cuts", False):
            ceiling = ceiling_of(constraint.max_duration, constraint.max_cuts, constraint.quadratic_duration)
        elif self._bins is not None:
            ceiling = Ceiling(bucket_sizes=tuple(self._largest_sizes().values()))
        return replace(ceiling, has_constraint=True)

    @property
    def edges(self) -> tuple[int, ...] | None:
        """Those of its own buckets, if it has any."""
        return None if self._bins is None else tuple(self._largest_sizes())[:-1]

    @property
    def fields(self) -> dict[str, Any]:
        values = {name: getattr(self._constraint, name, None) for name in _EXPORTED_FIELDS}
        fields = {name: np.asarray(value).tolist() for name, value in values.items() if value is not None}
        if self._bins is not None:
            fields |= {"longest_frames": max(self._largest_sizes()), "dimensions": np.size(self._bins[0])}
        return {"name": self._name, **fields}

    def measure_length(self, example: Any) -> Any:
        try:
            length = self._constraint.measure_length(example)
        except Exception as error:
            raise self._refusal(example, f"its measure_length() raised {error!r}") from error
        is_pair = isinstance(length, tuple | list) and len(length) == 2
        if not all(isinstance(number, Real | None) for number in (length if is_pair else [length])):
            reason = f"its measure_length() gave {reprlib.repr(length)}, where one number or two are needed"
            raise self._refusal(example, reason)
        return length

    def group(self, item: Any) -> int:
        if self._bins is None:
            return 0
        example = first_of(item)
        bucket = self._constraint.select_bucket(self._bins, example_len=self.measure_length(example))
        if bucket is None or bucket >= len(self._bins):
            reason = f"its length, {self.measure_length(example)}, is in none of the buckets. Filter such examples out"
            raise self._refusal(example, reason)
        return int(bucket)

    def takes(self, items: Iterable[Any]) -> int:
        constraint, count = self._constraint, 0
        constraint.reset()
        for item in items:
            constraint.add(first_of(item))
            if constraint.exceeded():
                break
            count += 1
            if constraint.close_to_exceeding():
                break
        return max(count, 1)

    def _measures_seconds(self) -> bool:
        segment = SupervisionSegment("", "", 0, _ODD_SECONDS, text="", custom={"tokens": []})
        try:
            length = self._constraint.measure_length(MonoCut("", 0, _ODD_SECONDS, 0, supervisions=[segment]))
            return bool(np.ravel(length)[0] == _ODD_SECONDS)
        except Exception:  # It is for other examples than cuts.
            return False

    def _largest_sizes(self) -> dict[int, int]:
        """By the top of each bucket. In two dimensions several buckets have the same."""
        sizes: dict[int, int] = {}
        for bucket, size in zip(self._constraint.max_seq_len_buckets, self._constraint.batch_sizes, strict=True):
            edge = _edge(bucket, is_timed=self.is_timed)
            sizes[edge] = max(int(size), sizes.get(edge, 1))
        return sizes

    def _refusal(self, example: Any, reason: str) -> MemGuardError:
        return MemGuardError(f"{self._name} cannot batch the {type(example).__name__} {name_of(example)!r}: {reason}.")


def ceiling_of(max_duration: Seconds | None, max_cuts: int | None, quadratic_duration: Seconds | None) -> Ceiling:
    def frames(name: str, seconds: Seconds | None) -> int:
        if seconds is None or seconds == math.inf:
            return UNLIMITED
        return min(max(math.floor(round(positive_number(name, seconds) * FRAMES_PER_SECOND, 6)), 1), UNLIMITED - 1)

    size = optional_whole_number("max_cuts", max_cuts, least=1) or UNLIMITED
    return Ceiling(frames("max_duration", max_duration), frames("quadratic_duration", quadratic_duration), size)


def edges_of(duration_bins: Sequence[Any], *, is_timed: bool) -> tuple[int, ...]:
    if isinstance(duration_bins, str) or not isinstance(duration_bins, Iterable):
        raise TypeError(f"duration_bins={duration_bins!r} is not accepted. Give a list of seconds, shortest first.")
    edges = [_edge(top, is_timed=is_timed) for top in duration_bins]
    if edges != sorted(edges):
        raise ValueError(f"duration_bins={list(duration_bins)!r} is not accepted. Give them shortest first.")
    return tuple(sorted(set(edges)))


def _edge(top: Any, *, is_timed: bool) -> int:
    """``top`` is a length, or a (length, tokens) pair."""
    length = positive_number("duration_bins", top[0] if isinstance(top, tuple | list | np.ndarray) else top)
    return frames_in(length) if is_timed else math.floor(length)


def _text_of(example: Any) -> str:
    text = getattr(getattr(example, "source", example), "text", None)
    return text[:_FINGERPRINT_CHARACTERS] if isinstance(text, str) else type(example).__name__


def _count(value: Any, example: Any) -> int:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if value >= 0:
            return int(value)
    raise ValueError(
        f"tokens_fn returned {reprlib.repr(value)} for cut {name_of(example)!r}. It must return a count, 0 or more, "
        "such as the len() of the tokens."
    )
