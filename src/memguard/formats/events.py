"""The run log's events other than steps, as far as the report reads them. docs/report.md has every field."""

from dataclasses import dataclass, field

from memguard.batches.signature import Example, Signature
from memguard.memory.meter import Footprint
from memguard.planning.buckets import Buckets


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


@dataclass(frozen=True)
class Totals:
    steps: int = 0
    ooms: int = 0
    splits: int = 0
    skipped_examples: int = 0
    allocator_retries: int = 0
    offloads: int = 0
    #: Those that the split training batches ran as.
    microbatches: int = 0
    recomputes: int = 0


@dataclass(frozen=True)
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
