"""A sampler's data and arguments, in the form that both samplers share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from memguard.planning.plan import Ceiling, Plan
from memguard.sampling.stream import Measurer, Settings

T = TypeVar("T")


class Source(Measurer[T], Protocol[T]):
    """The data behind a sampler."""

    def items(self, epoch: int, seed: int) -> Iterable[T]: ...

    def sample(self) -> Iterable[T]:
        """The items from which buckets are estimated."""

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
