"""The Lhotse front of the packer."""

import copy
import math
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

from lhotse import CutSet, MonoCut
from lhotse.cut import Cut
from lhotse.dataset.dataloading import resolve_seed
from lhotse.dataset.sampling.base import CutSampler, attach_dataloading_info, mark_as_duplicate
from lhotse.utils import Seconds

from memguard.formats.plan import read_plan
from memguard.planning.plan import UNLIMITED, Ceiling
from memguard.sampling.config import SamplerConfig
from memguard.sampling.feed import Feed
from memguard.sampling.lazy_shuffles import LazyShuffles
from memguard.sampling.shuffling import shuffled_indices
from memguard.sampling.stream import Settings
from memguard.units import optional_whole_number, positive_number, whole_number

FRAMES_PER_SECOND = 100


def count_characters(cut: Cut) -> int:
    return sum([len(supervision.text or "") for supervision in cut.supervisions])


def frames_in(seconds: Seconds) -> int:
    return math.ceil(float(seconds) * FRAMES_PER_SECOND - 1e-6)  # 1.1 * 100 is a hair over 110.


class MemoryBucketingSampler(CutSampler):  # type: ignore[misc]
    """Batches of like duration and like token count, each as large as memory allows.

    Use it where you would use Lhotse's ``DynamicBucketingSampler``. A ``MemGuard`` in the Trainer finds and steers it.

    Args:
        cuts: A ``CutSet``, lazy or not, finite or endless.
        max_duration: The most padded seconds in a batch. Buckets that do not fit shrink below it. Without it, batches
            start small and grow to fill the guard's budget.
        max_cuts: The most cuts in a batch.
        quadratic_duration: Against ``max_duration``, a cut of d seconds counts as ``d + d² / quadratic_duration``.
        plan: A file from ``memguard export``. It freezes the sizes.
        tokens_fn: Counts a cut's tokens. By default, the characters of its text.
        num_buckets: How many duration buckets to estimate from the first ``num_cuts_for_bins_estimate`` cuts.
        duration_bins: The buckets' boundaries in seconds, in place of an estimate.
        buffer_size: How many cuts are sorted into batches at a time. By default 70 hours' worth, but from 20,000
            to 64,000.
        drop_last: Drop the epoch's last step if it is not full. No other batch is ever left partly filled.
        sync_buckets: Give the ranks batches of like length on each step.
        world_size: By default, that of ``torch.distributed`` when iteration starts. Likewise ``rank``.
    """

    def __init__(
        self,
        cuts: Iterable[Cut],
        *,
        max_duration: Seconds | None = None,
        max_cuts: int | None = None,
        quadratic_duration: Seconds | None = None,
        plan: str | os.PathLike[str] | None = None,
        tokens_fn: Callable[[Cut], int] | None = None,
        shuffle: bool = False,
        seed: int | Literal["randomized", "trng"] = 0,
        drop_last: bool = False,
        num_buckets: int | None = 30,
        duration_bins: Sequence[Seconds] | None = None,
        num_cuts_for_bins_estimate: int = 10_000,
        buffer_size: int | None = None,
        sync_buckets: bool = True,
        world_size: int | None = None,
        rank: int | None = None,
    ) -> None:
        if isinstance(cuts, Iterator | str | os.PathLike) or not isinstance(cuts, Iterable):
            raise TypeError(
                f"cuts is a {type(cuts).__name__}. Give a CutSet, or an iterable of cuts that can be read more than "
                "once, such as CutSet.from_file(path)."
            )
        if tokens_fn is not None and not callable(tokens_fn):
            raise TypeError(f"tokens_fn={tokens_fn!r} is not accepted. Give a function from a cut to its token count.")
        if seed not in ("randomized", "trng"):
            seed = whole_number("seed", seed, least=0)
        config = SamplerConfig(
            name=type(self).__name__,
            ceiling_name="max_duration",
            settings=Settings(shuffle, drop_last, sync_buckets),
            buffer_size=optional_whole_number("buffer_size", buffer_size, least=1),
            ceiling=ceiling_of(max_duration, max_cuts, quadratic_duration),
            num_buckets=optional_whole_number("num_buckets", num_buckets, least=1) or 30,
            edges=None if duration_bins is None else _edges(duration_bins),
            frames_per_second=FRAMES_PER_SECOND,
            frozen=None if plan is None else read_plan(plan, FRAMES_PER_SECOND),
            world_size=optional_whole_number("world_size", world_size, least=1),
            rank=optional_whole_number("rank", rank, least=0),
            has_fixed_seed=isinstance(seed, int),
            sample_size=whole_number("num_cuts_for_bins_estimate", num_cuts_for_bins_estimate, least=1),
            is_shuffled_whole=shuffle and isinstance(getattr(cuts, "data", cuts), list),
        )
        super().__init__(shuffle=shuffle, drop_last=drop_last, world_size=1, rank=0, seed=seed)
        #: A tuple, as in Lhotse's samplers: ``IterableDatasetWrapper`` passes the epoch on through it.
        self.cuts = (cuts if isinstance(cuts, CutSet) else CutSet(cuts),)
        self.tokens_fn = tokens_fn or count_characters
        self.feed: Feed[Cut] = Feed(_CutSource(self), config)
        if config.world_size is not None:
            self.world_size, self.rank = config.world_size, config.rank or 0
            if config.rank is not None:
                self.feed.placement()

    @property
    def duration_bins(self) -> list[Seconds]:
        return [edge / FRAMES_PER_SECOND for edge in self.feed.buckets.edges]

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self.feed.set_epoch(epoch)

    def __iter__(self) -> Iterator[CutSet]:
        if (side := self.feed.side_pass()) is not None:
            return (self._finish(CutSet.from_cuts(cuts)) for cuts in side)
        self.feed.start()
        self.world_size, self.rank = self.feed.placement()
        super().set_epoch(self.feed.epoch)
        self.diagnostics.reset_current_epoch()
        return self

    def __next__(self) -> CutSet:
        # CutSampler's own __next__ builds every rank's batch, and re-splits the last ones with no regard to limits.
        cuts = self.feed.next_batch()
        if cuts is None:
            raise StopIteration
        batch = CutSet.from_cuts(cuts)
        if self.feed.is_repeat:
            batch = batch.modify_ids(mark_as_duplicate(self.rank))
        self.diagnostics.keep(batch)
        return self._finish(batch)

    def _finish(self, batch: CutSet) -> CutSet:
        for transform in self._transforms:
            batch = transform(batch)
        attach_dataloading_info(batch, rank=self.rank, world_size=self.world_size)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """The plan, and the place after the last batch drawn. Under a guard, the Trainer's checkpoint has both."""
        return self.feed.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.feed.load_state_dict(state_dict)
        super().set_epoch(self.feed.epoch)

    # Unknown for a stream, as in Lhotse's other lazy samplers.
    remaining_duration = remaining_cuts = num_cuts = None


class _CutSource:
    def __init__(self, sampler: MemoryBucketingSampler) -> None:
        self._sampler = sampler
        self._shuffles = LazyShuffles(sampler.cuts[0].data)

    def items(self, epoch: int, seed: int) -> Iterator[Cut]:
        sampler = self._sampler
        cuts = self._shuffles.iterable
        self._shuffles.reseed(seed, epoch, also_unseeded=not sampler.feed.reads_its_own)
        if sampler.shuffle and isinstance(cuts, list):
            cuts = map(cuts.__getitem__, shuffled_indices(len(cuts), seed, epoch))
        for cut in cuts:
            if sampler._filter_fn(cut):  # What CutSampler.filter() sets. It has no public reader.
                yield cut
            else:
                sampler.diagnostics.discard_single(cut)

    def sample(self) -> Iterable[Cut]:
        cuts = self._shuffles.iterable
        self._shuffles.reseed(0, 0, also_unseeded=not self._sampler.feed.reads_its_own)
        if isinstance(cuts, list):  # It may well be sorted by duration.
            cuts = map(cuts.__getitem__, shuffled_indices(len(cuts), 0, 0))
        return filter(self._sampler._filter_fn, cuts)

    def measure(self, item: Cut) -> tuple[int, int]:
        tokens = self._sampler.tokens_fn(item)
        if type(tokens) is not int or tokens < 0:
            tokens = _token_count(tokens, item)
        return frames_in(item.duration) or 1, tokens

    def name(self, item: Cut) -> str:
        return str(item.id)

    def mark(self, item: Cut) -> str:
        # The cut's id comes last: padding, mixing and trimming make up a new one at every reading.
        origin = getattr(item, "recording_id", None) or (item.id if isinstance(item, MonoCut) else "")
        return f"{item.start} {origin}"

    def discard(self, items: list[Cut]) -> None:
        for cut in items:
            self._sampler.diagnostics.discard_single(cut)

    def resolve_seed(self) -> int:
        return int(resolve_seed(self._sampler.seed))

    def twin(self) -> "_CutSource":
        twin = copy.copy(self)
        twin._shuffles = self._shuffles.twin()
        return twin


def _token_count(value: Any, cut: Cut) -> int:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if value >= 0:
            return int(value)
    raise ValueError(
        f"tokens_fn returned {reprlib.repr(value)} for cut {cut.id!r}. It must return a count, 0 or more, such as the "
        "len() of the tokens."
    )


def ceiling_of(max_duration: Seconds | None, max_cuts: int | None, quadratic_duration: Seconds | None) -> Ceiling:
    def frames(name: str, seconds: Seconds | None) -> int:
        if seconds is None or seconds == math.inf:
            return UNLIMITED
        return min(max(math.floor(round(positive_number(name, seconds) * FRAMES_PER_SECOND, 6)), 1), UNLIMITED - 1)

    size = optional_whole_number("max_cuts", max_cuts, least=1) or UNLIMITED
    return Ceiling(frames("max_duration", max_duration), frames("quadratic_duration", quadratic_duration), size)


def _edges(duration_bins: Sequence[Seconds]) -> tuple[int, ...]:
    if isinstance(duration_bins, str) or not isinstance(duration_bins, Iterable):
        raise TypeError(f"duration_bins={duration_bins!r} is not accepted. Give a list of seconds, shortest first.")
    edges = [frames_in(positive_number("duration_bins", seconds)) for seconds in duration_bins]
    if edges != sorted(edges):
        raise ValueError(f"duration_bins={list(duration_bins)!r} is not accepted. Give them shortest first.")
    return tuple(sorted(set(edges)))
