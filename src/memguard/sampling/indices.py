"""The sampler for any map-style Dataset."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import Sampler

from memguard.formats.plan import read_plan
from memguard.planning.buckets import Buckets
from memguard.planning.cursor import Bookmark
from memguard.planning.plan import UNLIMITED, Ceiling
from memguard.sampling.base import ResumableSampler, SamplerIterator, shuffled_indices
from memguard.sampling.config import SamplerConfig
from memguard.sampling.feed import Feed
from memguard.sampling.reader import IndexReader, Ints, compact
from memguard.sampling.stream import Settings
from memguard.units import optional_whole_number, whole_number


class MemoryBatchSampler(ResumableSampler, Sampler[list[int]]):
    """Batches of indices into any map-style Dataset, each as large as memory allows. Pass it as ``batch_sampler=``.

    Args:
        frames: Each example's input length, in any unit: frames, samples, or tokens for text.
        tokens: Each example's target length, where that costs memory too.
        max_frames: The most padded frames in a batch. Buckets that do not fit shrink below it. Without it, batches
            start small and grow to fill the guard's budget.
        max_batch_size: The most examples in a batch.

    The other arguments are those of :class:`MemoryBucketingSampler`.
    """

    def __init__(
        self,
        frames: ArrayLike,
        tokens: ArrayLike | None = None,
        *,
        max_frames: int | None = None,
        max_batch_size: int | None = None,
        plan: str | os.PathLike[str] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        num_buckets: int = 30,
        buffer_size: int | None = None,
        sync_buckets: bool = True,
        world_size: int | None = None,
        rank: int | None = None,
    ) -> None:
        frames = _lengths("frames", frames)
        tokens = np.zeros_like(frames) if tokens is None else _lengths("tokens", tokens)
        if len(tokens) != len(frames):
            raise ValueError(f"There are {len(frames)} frames but {len(tokens)} tokens. Give one of each an example.")
        config = SamplerConfig(
            name=type(self).__name__,
            ceiling_name="max_frames",
            settings=Settings(shuffle, drop_last, sync_buckets),
            buffer_size=optional_whole_number("buffer_size", buffer_size, least=1),
            ceiling=Ceiling(
                frames=optional_whole_number("max_frames", max_frames, least=1) or UNLIMITED,
                size=optional_whole_number("max_batch_size", max_batch_size, least=1) or UNLIMITED,
            ),
            num_buckets=whole_number("num_buckets", num_buckets, least=1),
            frozen=None if plan is None else read_plan(plan, None)[0],
            world_size=optional_whole_number("world_size", world_size, least=1),
            rank=optional_whole_number("rank", rank, least=0),
            is_shuffled_whole=shuffle,
            count=len(frames),
        )
        source = _IndexSource(
            compact(np.maximum(frames, 1)), compact(tokens), shuffle, whole_number("seed", seed, least=0)
        )
        self.feed: Feed[int] = Feed(source, config)
        if world_size is not None and rank is not None:
            self.feed.placement()

    @property
    def sampler(self) -> "MemoryBatchSampler":
        """Lightning calls ``set_epoch`` on a batch sampler's ``sampler``, not on the batch sampler."""
        return self

    @property
    def batch_size(self) -> int:
        """There is none. ``accelerator.prepare`` asks for it under ``split_batches``."""
        self._refuse_prepare("cannot split batches whose size varies")
        raise AttributeError(f"The batches of a {type(self).__name__} vary in size, so it has no batch_size.")

    def __iter__(self) -> Iterator[list[int]]:
        self._refuse_second_sharding()
        if (side := self.feed.side_pass()) is not None:
            return side
        self.feed.start()
        return SamplerIterator(self.feed, self.feed.next_batch)


@dataclass(frozen=True)
class _IndexSource:
    frames: Ints
    tokens: Ints
    shuffle: bool
    seed: int
    is_in_memory, is_random = True, False

    @property
    def size(self) -> int:
        return len(self.frames)

    def open(self, epoch: int, seed: int, bookmark: Bookmark | None = None) -> IndexReader:
        order = shuffled_indices(self.size, seed, epoch) if self.shuffle else np.arange(self.size)
        return IndexReader(order, self.frames, self.tokens, self)

    def estimate_buckets(self, config: SamplerConfig) -> Buckets:
        sample = shuffled_indices(self.size, 0, 0)[: config.sample_size].tolist()
        return Buckets.estimate(list(map(self.measure, sample)), config.num_buckets, config.bucket_edges)

    def measure_as(self, saved: Buckets) -> None:
        pass

    def measure(self, item: int) -> tuple[int, int]:
        return int(self.frames[item]), int(self.tokens[item])

    def name(self, item: int) -> str:
        return str(item)

    fingerprint = name

    def discard(self, items: list[int]) -> None:
        pass

    def resolve_seed(self) -> int:
        return self.seed


def _lengths(name: str, values: Any) -> Ints:
    try:
        lengths = np.asarray(values if hasattr(values, "__array__") else list(values), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a sequence of lengths, one an example ({error}).") from None
    if lengths.ndim != 1 or not len(lengths):
        raise ValueError(f"{name} must hold one length for each example, but its shape is {lengths.shape}.")
    if len(bad := np.flatnonzero(~np.isfinite(lengths) | (lengths < 0) | (lengths != np.round(lengths)))):
        raise ValueError(
            f"{name}[{bad[0]}] is {lengths[bad[0]]:g}. Lengths are whole numbers, 0 or more: for seconds, give "
            "hundredths."
        )
    return lengths.astype(np.int64)
