"""The recorded facts of one failure, apart from its batch."""

from dataclasses import dataclass, field
from typing import Literal

from memguard.batches.signature import Example, Signature
from memguard.memory.meter import Footprint, GpuMemory

Cause = Literal[
    "outlier",
    "many_short",
    "batch_too_large",
    "static",
    "fragmentation",
    "leak",
    "held",
    "outside_step",
    "other_process",
    "outside_allocator",
    "host",
    "not_oom",
    "unknown",
]


@dataclass(frozen=True)
class Diagnosis:
    """The cause of a failure, and its cure."""

    cause: Cause
    #: What shows it, with the numbers, as whole sentences.
    evidence: str
    #: What to change, as whole sentences.
    remedy: str
    #: For ``unknown``: the causes that the evidence leaves open.
    candidates: tuple[Cause, ...] = ()
    #: The rows of the batch that are to blame.
    culprits: tuple[int, ...] = ()


@dataclass(frozen=True)
class MemoryState(GpuMemory):
    """The GPU when the step failed."""

    allocated_bytes: int = 0
    reserved_bytes: int = 0
    peak_allocated_bytes: int = 0
    requested_bytes: int = 0
    #: Allocated between steps, gradients and the batch aside, and how much of that has built up as a leak.
    resting_bytes: int = 0
    leaked_bytes: int = 0
    #: The part of ``resting_bytes`` that is no weight and no optimizer state, where that was measured.
    kept_bytes: int | None = None
    #: What the memory model expected the peak to be, if it had seen enough to say.
    predicted_bytes: int | None = None
    allocator_retries: int = 0

    @property
    def needed_bytes(self) -> int:
        """The least that the step would have had to allocate."""
        return max(self.peak_allocated_bytes, self.allocated_bytes + self.requested_bytes)

    @property
    def expected_bytes(self) -> int:
        """What the whole step would have taken, as far as is known."""
        return max(self.needed_bytes, self.predicted_bytes or 0)


@dataclass(frozen=True)
class PastStep:
    """An earlier step that fitted whole."""

    step: int
    signature: Signature
    resting_bytes: int
    peak_allocated_bytes: int


@dataclass(frozen=True)
class ErrorRecord:
    """The error that was raised, or for a rescued step a stand-in that gives its need."""

    type: str
    #: The value of an ``ErrorKind``.
    kind: str
    message: str
    traceback: str


@dataclass(frozen=True)
class Incident:
    """All that is known of a failure. Its fields are the keys of a dump."""

    #: train, validate, test or predict.
    stage: str
    #: transfer, forward, backward, optimizer, or "outside a step".
    phase: str
    step: int
    error: ErrorRecord
    memory: MemoryState
    epoch: int = 0
    batch_idx: int = 0
    #: Where an evaluation has several DataLoaders.
    dataloader_idx: int | None = None
    rank: int = 0
    world_size: int = 1
    device: str = ""
    precision: str = "32-true"
    accumulate_grad_batches: int = 1
    time: float = 0.0
    #: None where the batch's layout is unknown.
    signature: Signature | None = None
    examples: tuple[Example, ...] = ()
    #: The rows that failed even alone.
    failed_alone: tuple[int, ...] = ()
    footprint: Footprint = field(default_factory=Footprint)
    history: tuple[PastStep, ...] = ()
    #: In an evaluation: the most frames that a training batch has had.
    trained_frames: int | None = None
    #: The memory model's bytes for ``B, BT, BU, BT², BTU, BU²``.
    slopes: tuple[float, ...] = (0.0,) * 6
    #: How many of the batch's time units make a second, if a sampler is known.
    frames_per_second: float | None = None
    versions: dict[str, str] = field(default_factory=dict)
