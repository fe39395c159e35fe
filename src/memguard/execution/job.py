"""A batch on its way through the runner, and the two parties that the runner talks to."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from memguard.batches.signature import Signature
from memguard.execution.gauge import Failure
from memguard.execution.merge import Result
from memguard.execution.microbatches import Microbatch
from memguard.execution.rollback import Snapshot

#: Each stage's step.
HOOKS = {"train": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}


class Work(Protocol):
    """One batch's step, as the Trainer would run it."""

    has_backward: bool
    #: ``zero_grad`` left gradients that the guard cannot make again.
    has_kept_gradients: bool

    def forward(self, batch: Any) -> Result: ...

    def zero_grad(self) -> None:
        """Does nothing if gradients are being accumulated, or when called again."""

    def before_backward(self, loss: Tensor) -> Tensor:
        """Run the hooks, and return the loss to differentiate."""

    def backward(self, loss: Tensor) -> None: ...

    def rehearsal(self, *, as_evaluation: bool) -> AbstractContextManager[None]:
        """A context in which ``forward`` is repeatable and builds no graph."""


class Listener(Protocol):
    """Hears what becomes of a batch. It stops the run by raising."""

    def on_failure(self, failure: Failure, batch: Any) -> None: ...

    def on_unfit(self, failure: Failure, part: Microbatch, batch: Any) -> None: ...

    def on_obstacle(self, failure: Failure | None, reason: str) -> None:
        """The batch cannot be split. After a failure, this must raise."""

    def on_reduction(self, finding: str) -> None: ...

    def on_microbatch(self) -> None:
        """A micro-batch has fitted."""


@dataclass
class Job:
    """A batch as it arrived, and what is known about running it."""

    batch: Any
    signature: Signature | None
    work: Work
    #: Buffers, metrics and the module's own settings as the batch found them.
    snapshot: Snapshot
    #: Empty until the batch is split.
    parts: list[Microbatch] = field(default_factory=list)
    whole: Microbatch | None = None
    #: Parts that failed even alone, and parts for which the training step returned None.
    skipped: list[Microbatch] = field(default_factory=list)
    declined: list[Microbatch] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    failed_rows: set[tuple[int, ...]] = field(default_factory=set)
    #: Some gradients had gone to other ranks before an example was skipped, and so include it.
    is_mixed: bool = False

    @property
    def is_split(self) -> bool:
        return self.whole is not None
