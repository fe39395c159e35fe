"""The two lengths by which memory is predicted, for cuts, pairs of cuts, text examples and conversations."""

import math
import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from lhotse import MonoCut
from lhotse.cut import Cut
from lhotse.utils import Seconds

from memguard.errors import MemGuardError
from memguard.planning.plan import UNLIMITED

FRAMES_PER_SECOND = 100
_MAX_SECONDS = UNLIMITED // FRAMES_PER_SECOND
_FINGERPRINT_CHARACTERS = 64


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
    """The first length is a duration in hundredths of a second, or a count of tokens where the constraint measures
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
