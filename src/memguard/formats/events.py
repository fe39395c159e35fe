"""The run log's events other than steps, as far as the commands read them. docs/report.md has every field."""

from dataclasses import dataclass, field
from typing import Any

from memguard.batches.signature import Example, Signature
from memguard.memory.meter import Footprint
from memguard.planning.buckets import Buckets
from memguard.units import counted


@dataclass(frozen=True)
class StartEvent:
    time: float
    stage: str
    rank: int
    world_size: int
    device: str
    capacity_bytes: int
    memory_fraction: float
    versions: dict[str, str] = field(default_factory=dict)
    #: Of this rank's run, of all ranks' launch, and of this rank's process. Release 0.1 wrote none.
    run_id: str | None = None
    job_id: str | None = None
    process_id: str | None = None


@dataclass(frozen=True)
class SamplerEvent:
    name: str
    buckets: Buckets
    #: As ``Plan.to_dict`` gave it, like that of a ``PlanEvent``.
    plan: Any
    #: The fields of the user's constraint, and how many samplers the DataLoader drew from.
    constraint: dict[str, Any] = field(default_factory=dict)
    samplers: int = 1


@dataclass(frozen=True)
class OomEvent:
    count: int
    step: int
    stage: str
    phase: str
    signature: Signature | None
    needed_bytes: int
    cause: str
    evidence: str
    remedy: str
    outcome: str
    dump: str | None = None
    bucket: int | None = None
    candidates: tuple[str, ...] = ()


@dataclass(frozen=True)
class PlanEvent:
    step: int
    reason: str
    #: Each bucket's typical batch size.
    before: tuple[int, ...]
    after: tuple[int, ...]
    plan: Any

    @property
    def moved(self) -> list[tuple[int, int, int]]:
        """Each bucket that changed, with its size before and after."""
        return [(b, old, new) for b, (old, new) in enumerate(zip(self.before, self.after, strict=False)) if old != new]


@dataclass(frozen=True)
class SkipEvent:
    step: int
    stage: str
    how: str
    examples: tuple[Example, ...]


@dataclass(frozen=True)
class NoticeEvent:
    step: int
    kind: str
    text: str


@dataclass
class Totals:
    """The counts that the guard keeps, and that the report adds up over runs and ranks."""

    #: Training batches, whether whole or in micro-batches.
    steps: int = 0
    #: Steps that passed the GPU's capacity without that being predicted, survived or not.
    ooms: int = 0
    #: Batches run in micro-batches.
    splits: int = 0
    skipped_examples: int = 0
    allocator_retries: int = 0
    #: Steps that used the host reserve.
    offloads: int = 0
    #: Those that the split training batches ran as.
    microbatches: int = 0
    #: Steps with recomputed blocks.
    recomputes: int = 0

    def in_words(self) -> str:
        counts = [counted(self.steps, "step"), counted(self.ooms, "OOM")]
        counts += [f"{self.recomputes} recomputed"] * bool(self.recomputes)
        counts += [f"{self.offloads} offloaded"] * bool(self.offloads)
        counts += [f"{counted(self.splits, 'batch', 'batches')} split"] * bool(self.splits)
        counts += [f"{counted(self.skipped_examples, 'example')} skipped"] * bool(self.skipped_examples)
        return ", ".join(counts)


@dataclass
class EndEvent(Totals):
    """The guard's counts, over all the runs that it has guarded."""

    failed: bool = False
    pace: tuple[str, ...] = ()


EVENTS: dict[str, type] = {
    "end": EndEvent,
    "footprint": Footprint,
    "notice": NoticeEvent,
    "oom": OomEvent,
    "plan": PlanEvent,
    "sampler": SamplerEvent,
    "skip": SkipEvent,
}
