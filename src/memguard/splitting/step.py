"""A step that can be called on any part of its batch, and what the user's code may ask from inside it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

_Batch = TypeVar("_Batch")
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

    def publish_logs(self, earlier: Sequence[Result], weigh: Weigh) -> None:  # noqa: B027
        """Log once, for the whole batch, what its ``earlier`` micro-batches and the call in hand have logged."""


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
