"""A batch on its way through the executor."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from memguard.batches.signature import Signature
from memguard.execution.adapter import Result, StepAdapter
from memguard.execution.collectives import Sent
from memguard.execution.microbatches import Microbatch
from memguard.execution.rollback import Snapshot

if TYPE_CHECKING:
    from memguard.execution.check import Verdict


@dataclass
class Job:
    batch: Any
    signature: Signature | None
    step: StepAdapter
    #: Buffers, metrics and the module's own settings as the batch found them. None if they could not be copied.
    snapshot: Snapshot | None = None
    #: Why this batch cannot be run again, if it cannot.
    obstacle: str | None = None
    #: Why it may be run again only whole, and what the gradient check said of splitting it.
    no_split: str | None = None
    verdict: "Verdict | None" = None
    #: The collectives that it has sent.
    sent: list[Sent] = field(default_factory=list)
    #: The batch as one micro-batch, and those that it is to run as. Unset while its first attempt is all it needs.
    whole: Microbatch | None = None
    microbatches: list[Microbatch] = field(default_factory=list)
    #: Examples that failed even alone, and micro-batches for which the step gave no loss.
    skipped: list[Microbatch] = field(default_factory=list)
    declined: list[Microbatch] = field(default_factory=list)
    #: The rows of those that failed although they were offloaded.
    failed_offloaded: set[tuple[int, ...]] = field(default_factory=set)
    #: The micro-batches that have run are no longer among those to run.
    must_restart: bool = False
    #: One for each micro-batch that has run.
    results: list[Result] = field(default_factory=list)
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
