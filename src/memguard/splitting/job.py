"""A batch on its way through the executor."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from memguard.batches.signature import Signature
from memguard.batches.transfers import Transfers
from memguard.splitting.adapter import Result, StepAdapter
from memguard.splitting.collectives import Sent
from memguard.splitting.microbatches import Microbatch
from memguard.splitting.rollback import Snapshot

if TYPE_CHECKING:
    from memguard.splitting.check import Verdict

_Batch = TypeVar("_Batch")
# Not a context variable: activation checkpointing runs parts of the step again in autograd's own thread.
_running: list["Job"] = []


@dataclass
class Job:
    batch: Any
    signature: Signature | None
    step: StepAdapter
    #: How the batch came to the device, if that was watched.
    transfers: Transfers | None = None
    #: Buffers, metrics and the module's own settings as the batch found them. None if they could not be copied.
    snapshot: Snapshot | None = None
    #: Why this batch cannot be run again, if it cannot.
    obstacle: str | None = None
    #: Why it may be run again only whole, and what the gradient check said of splitting it.
    no_split: str | None = None
    verdict: "Verdict | None" = None
    is_known_loss: Callable[[Tensor], bool] | None = None
    #: The collectives that it has sent.
    sent: list[Sent] = field(default_factory=list)
    #: The batch as one micro-batch, and those that it is to run as. Unset while its first attempt is all it needs.
    whole: Microbatch | None = None
    microbatches: list[Microbatch] = field(default_factory=list)
    #: ``keep_batches`` chose them, and they are running for the first time, as those of the other ranks are.
    is_planned: bool = False
    is_on_plan: bool = False
    #: Examples that failed even alone, and micro-batches for which the step gave no loss.
    skipped: list[Microbatch] = field(default_factory=list)
    declined: list[Microbatch] = field(default_factory=list)
    #: The rows of those that failed although they were offloaded.
    failed_offloaded: set[tuple[int, ...]] = field(default_factory=set)
    #: The micro-batches that have run are no longer among those to run.
    must_restart: bool = False
    #: One for each micro-batch that has run.
    results: list[Result] = field(default_factory=list)
    #: Once it has run: how many micro-batches it took, and its loss.
    first_run: tuple[int, Tensor | None] = (0, None)
    #: A parameter whose edit by a failed attempt could not be taken back.
    edited_parameter: str | None = None
    #: Some gradients had gone to other ranks before an example was skipped, and so include it.
    is_mixed: bool = False

    @property
    def is_rerun(self) -> bool:
        """Whether the batch took anything but one attempt, whole."""
        return self.whole is not None

    @property
    def is_split(self) -> bool:
        return self.whole is not None and [part.rows for part in self.microbatches] != [self.whole.rows]

    @contextmanager
    def running(self) -> Iterator[None]:
        _running.append(self)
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
    whole: _Batch = _running[-1].batch if _running and _running[-1].is_rerun else batch
    return whole
