"""A sampler's data and arguments, in the form that both samplers share."""

from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from memguard.planning.buckets import Buckets
from memguard.planning.cursor import Bookmark
from memguard.planning.plan import Ceiling, Plan
from memguard.sampling.reader import RowReader
from memguard.sampling.stream import Settings

T = TypeVar("T")


class Source(Protocol[T]):
    """The data behind a sampler."""

    @property
    def size(self) -> int | None:
        """How many examples there are before any are filtered out, if that is known without reading them."""

    @property
    def is_in_memory(self) -> bool:
        """Whether a pass costs no reading."""

    @property
    def is_random(self) -> bool:
        """Whether the order is meant to be another at every start."""

    def open(self, epoch: int, seed: int, bookmark: Bookmark | None = None) -> RowReader: ...

    def estimate_buckets(self, config: "SamplerConfig") -> Buckets:
        """From a sample of the data."""

    def measure_as(self, saved: Buckets) -> None:
        """Go on in the units of a saved state."""

    def discard(self, items: list[T]) -> None:
        """Take note of items that will not be trained."""

    def resolve_seed(self) -> int: ...


@dataclass(frozen=True)
class SamplerConfig:
    """A sampler's arguments, in the packer's units."""

    #: The sampler's class and its ceiling's argument, for messages.
    name: str
    ceiling_name: str
    settings: Settings
    ceiling: Ceiling
    num_buckets: int
    buffer_size: int | None = None
    edges: tuple[int, ...] | None = None
    frames_per_second: int | None = None
    frozen: Plan | None = None
    world_size: int | None = None
    rank: int | None = None
    #: False for seeds that are drawn anew in each process.
    has_fixed_seed: bool = True
    sample_size: int = 10_000
    #: False where every epoch reads the data in the order that it comes in.
    is_shuffled_whole: bool = False
    #: How many examples there are, where the sampler was given their lengths.
    count: int | None = None
    #: What an export has to know of the user's constraint, by the names of its fields.
    constraint_fields: dict[str, Any] = field(default_factory=dict)
    #: It stands in for a sampler that had loaded a place in the data, which it cannot go on from.
    drops_loaded_state: bool = False

    @property
    def bucket_edges(self) -> tuple[int, ...] | None:
        return self.frozen.edges if self.frozen else self.edges
