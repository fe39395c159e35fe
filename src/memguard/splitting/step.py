"""A step that can be called on any part of its batch: what it may ask from inside, and how its results are merged."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from memguard.batches.tensors import Kind, children, kind, rebuild

_Batch = TypeVar("_Batch")
#: The keys that lead to a value among a step's outputs.
Path = tuple[object, ...]
#: The whole batch, and whether this is a trial run. It is no context variable, because activation checkpointing runs
#: parts of the step again in autograd's own thread.
_running: list[tuple[Any, bool]] = []


class CannotSplitError(Exception):
    """The step has done something that micro-batches cannot. The message is a clause for a notice."""


class RowsError(CannotSplitError):
    """A call on some of a batch's rows failed in a way that another batch's might not."""

    def __init__(self, reason: str, *, is_oom: bool = False) -> None:
        super().__init__(reason)
        self.is_oom = is_oom


@dataclass(frozen=True)
class Result:
    """What a call of the step gave."""

    outputs: Any
    loss: Tensor | None = None
    #: What the step logged, in the adapter's own form.
    logs: Sequence[Any] = ()
    #: How many micro-batches it was merged from.
    microbatches: int = 0


#: Takes the name of a value, and gives the factor by which each micro-batch's counts.
Weigh = Callable[[str], Sequence[float]]


class StepAdapter(ABC):
    """One batch's step, as its loop runs it."""

    #: What fills up rows of whole numbers that micro-batches return in different lengths.
    pad_id = 0
    #: Whether the user's ``loss_reduction`` describes this step's loss.
    follows_loss_reduction = True

    @abstractmethod
    def run(self, batch: Any, backward: Callable[[Tensor | None], None]) -> Result:
        """Call the step, and then ``backward(loss)`` where the loop would run backward. An evaluation gives it None."""

    def prepare(self) -> None:  # noqa: B027
        """Before a batch that may be split: do now what only the step's first call would change."""

    def run_whole(self, batch: Any, on_backward: Callable[[], None] = lambda: None) -> Result:
        """The step as it is without a guard."""

        def backward(loss: Tensor | None) -> None:
            if loss is not None:
                on_backward()
                self.backward(loss)

        return self.run(batch, backward)

    def skip(self, module: nn.Module) -> Result:
        """For a training batch of which no example is left. A GradScaler expects a backward before each update."""
        with torch.enable_grad():
            zeros = [parameter.flatten()[:0].sum() for parameter in module.parameters() if parameter.requires_grad]
            self.backward(loss := sum(zeros[1:], zeros[0]))
        return Result(None, loss.detach())

    def backward(self, loss: Tensor) -> None:
        """A micro-batch's, with the loop's hooks."""
        loss.backward()

    def trial_backward(self, loss: Tensor) -> None:
        loss.backward()

    def logged_values(self, result: Result) -> dict[str, Any]:
        """By name, the logged numbers for which the step has not said how they are reduced."""
        return {}

    def values(self, result: Result, size: int) -> dict[str, Any]:
        """By name, all that a call on ``size`` examples returned or logged, but for rows and stated reductions."""
        return dict(leaves(result.outputs, size)) | self.logged_values(result)

    def publish_logs(self, earlier: Sequence[Result], weigh: Weigh, size: int) -> None:  # noqa: B027
        """Log once, for a batch of ``size``, what its ``earlier`` micro-batches and the call in hand have logged."""


@contextmanager
def part_of(batch: Any, *, is_trial: bool = False) -> Iterator[None]:
    """Around a call of the step on some of the rows of ``batch``."""
    _running.append((batch, is_trial))
    try:
        yield
    finally:
        _running.pop()


def whole_batch(batch: _Batch) -> _Batch:
    """Inside a step: the batch that ``batch`` is a micro-batch of, or else ``batch`` itself. Do not edit it.

    A loss of several terms survives any split if each is summed, and divided by a count of the whole batch::

        whole = memguard.whole_batch(batch)
        loss = ctc.sum() / len(whole["tokens"]) + attention.sum() / whole["token_lens"].sum()
    """
    whole: _Batch = _running[-1][0] if _running else batch
    return whole


def is_trial() -> bool:
    """Inside a step: whether this call is one of the gradient check's trial runs, which train nothing.

    The guard puts the model back after a trial run. What lies outside the model is for the step to protect::

        if not memguard.is_trial():
            hypotheses_file.write(text)
    """
    return bool(_running) and _running[-1][1]


@dataclass(frozen=True)
class Merger:
    """Puts the micro-batches' outputs together as the whole batch would have given them.

    Rows go back in the batch's order, and single numbers are weighed. What is neither is described to ``on_misfit``,
    and is the last micro-batch's if that returns.
    """

    #: Each micro-batch's rows.
    rows: Sequence[Sequence[int]]
    weigh: Weigh
    on_misfit: Callable[[str], None]
    #: The names of the outputs that are single numbers, which micro-batches of one row cannot show.
    scalars: frozenset[str] = frozenset()
    pad_id: int = 0

    def merge(self, values: Sequence[Any], path: Path = ()) -> Any:
        first, sizes = values[0], [len(rows) for rows in self.rows]
        if output_name(path) not in self.scalars and all(map(has_rows, values, sizes)):
            return self._rows(values)
        if all(map(is_scalar, values)):
            return weighed(values, self.weigh(output_name(path)))
        fields = list(map(_fields, values))
        if fields[0] and all(each.keys() == fields[0].keys() for each in fields):
            merged = {key: self.merge([each[key] for each in fields], (*path, key)) for key in fields[0]}
            is_other_mapping = isinstance(first, Mapping) and kind(first) is not Kind.MAPPING
            return merged if is_other_mapping else rebuild(first, merged)
        if not all(is_constant(value) and value == first for value in values):
            self.on_misfit(f"a {type(first).__name__} that has neither a row for each example nor a single value")
        return values[-1]

    def _rows(self, values: Sequence[Any]) -> Any:
        first, count = values[0], sum(map(len, values))
        if isinstance(first, list):
            items = {row: item for pair in zip(self.rows, values, strict=True) for row, item in zip(*pair, strict=True)}
            return [items[row] for row in range(count)]
        shape = count, *map(max, zip(*(value.shape[1:] for value in values), strict=True))
        whole: Any = first.new_zeros(shape) if isinstance(first, Tensor) else np.zeros(shape, np.result_type(*values))
        if self.pad_id and first.dtype in (torch.int64, torch.int32):
            whole.fill_(self.pad_id)
        for rows, value in zip(self.rows, values, strict=True):
            index = torch.tensor(rows).to(value.device, non_blocking=True) if isinstance(value, Tensor) else [*rows]
            whole[(index, *map(slice, value.shape[1:]))] = value
        return whole


def weighed(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """A sum keeps its type, and so does a whole number that is the same in all micro-batches."""
    if all(weight == 1 for weight in weights):
        return sum(values[1:], values[0])
    first = values[0]
    is_whole = not (first.is_floating_point() if isinstance(first, Tensor) else np.asarray(first).dtype.kind == "f")
    if (is_whole or isinstance(first, float)) and all(value == first for value in values):
        return first
    return sum(value * weight for value, weight in zip(values, weights, strict=True) if weight)


def leaves(outputs: Any, size: int, path: Path = ()) -> Iterator[tuple[str, Any]]:
    """All that the outputs for ``size`` examples hold, by name, except what has a row for each."""
    if has_rows(outputs, size):
        return
    if not (fields := _fields(outputs)):
        yield output_name(path), outputs
    for key, child in fields.items():
        yield from leaves(child, size, (*path, key))


def has_rows(value: Any, size: int) -> bool:
    return (type(value) is list or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)) and len(value) == size


def is_scalar(value: Any) -> bool:
    """ESPnet's have the shape (1,)."""
    return isinstance(value, Real) or getattr(value, "shape", None) in ((), (1,))


def is_constant(value: Any) -> bool:
    return value is None or isinstance(value, str) or (isinstance(value, dict | tuple) and not value)


def output_name(path: Path) -> str:
    return f"outputs{list(path)}"


def _fields(value: Any) -> dict[Any, Any]:
    return dict(value.items() if isinstance(value, Mapping) else children(value))
