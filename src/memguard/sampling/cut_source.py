"""The CutSets behind a ``MemoryBucketingSampler``."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, repeat
from typing import TYPE_CHECKING, Any

from lhotse.dataset.dataloading import get_rank, resolve_seed
from torch.utils.data import get_worker_info

from memguard.errors import MemGuardError
from memguard.planning.buckets import Buckets
from memguard.planning.cursor import Bookmark
from memguard.planning.plan import UNLIMITED
from memguard.sampling import bookmarks
from memguard.sampling.base import shuffled_indices
from memguard.sampling.config import SamplerConfig
from memguard.sampling.constraints import ConstraintLimiter
from memguard.sampling.generators import GLOBAL_GENERATORS, draw_from_globals
from memguard.sampling.measuring import FRAMES_PER_SECOND, ExampleMeasurer, first_of, name_of
from memguard.sampling.pipelines import PassSeed, Pipeline
from memguard.sampling.reader import RowReader

if TYPE_CHECKING:
    from memguard.sampling.cuts import MemoryBucketingSampler

#: How many cuts are read twice, to check that their order repeats.
_COMPARED_CUTS = 256
_LARGEST_TRIED_BATCH = 4096


class CutSource:
    """Its items are examples, or with several CutSets tuples of them."""

    def __init__(
        self, sampler: "MemoryBucketingSampler", measurer: ExampleMeasurer, limiter: ConstraintLimiter | None
    ) -> None:
        self.pipelines = [Pipeline(cuts.data) for cuts in sampler.cuts]
        self._sampler, self._measurer, self._limiter = sampler, measurer, limiter
        self._no_filter = sampler._filter_fn
        self._is_order_checked = False

    @cached_property
    def size(self) -> int | None:
        return self.pipelines[0].size()

    @property
    def is_in_memory(self) -> bool:
        return all(isinstance(pipeline.root, list) for pipeline in self.pipelines)

    @cached_property
    def is_random(self) -> bool:
        return any(pipeline.is_random for pipeline in self.pipelines)

    def open(self, epoch: int, seed: int, bookmark: Bookmark | None = None) -> RowReader:
        limiter = self._limiter if self._sampler.feed.config.ceiling.has_constraint else None
        return RowReader(self._items(epoch, seed, bookmark), self._measurer, limiter)

    def estimate_buckets(self, config: SamplerConfig) -> Buckets:
        measurer = self._measurer
        # Shuffled, since an eager CutSet may well be sorted by duration.
        sample = list(islice(self._read(PassSeed(0, 0), shuffle=True), config.sample_size))
        measurer.calibrate(sample)
        is_in_seconds = config.ceiling.frames < UNLIMITED or config.bucket_edges is not None
        if config.frames_per_second and not measurer.is_timed and is_in_seconds:
            raise MemGuardError(
                f"{config.name} was given limits or bins in seconds, and a {type(first_of(sample[0])).__name__} has no "
                "duration. Give max_cuts=, or constraint=TokenConstraint(max_tokens=...)."
            )
        lengths = list(map(measurer.measure, sample))
        frames_per_second = FRAMES_PER_SECOND if measurer.is_timed else None
        buckets = Buckets.estimate(lengths, config.num_buckets, config.bucket_edges, frames_per_second)
        allowed = self._allowed_sizes(buckets, sample, lengths) if config.ceiling.has_constraint else ()
        return replace(buckets, counts_token_ids=bool(measurer.counts_token_ids), allowed=allowed)

    def measure_as(self, saved: Buckets) -> None:
        if self._limiter is not None and self._limiter.is_timed == bool(saved.frames_per_second):
            self._measurer.counts_token_ids = saved.counts_token_ids

    def discard(self, items: list[Any]) -> None:
        for item in items:
            self._sampler.diagnostics.discard_single(first_of(item))

    def resolve_seed(self) -> int:
        return int(resolve_seed(self._sampler.seed))

    def _allowed_sizes(self, buckets: Buckets, sample: list[Any], lengths: list[tuple[int, int]]) -> tuple[int, ...]:
        assert self._limiter is not None
        nearest: dict[int, tuple[float, int]] = {}
        for index, (frames, tokens) in enumerate(lengths):
            usual_frames, usual_tokens = buckets.usual[bucket := buckets.index(frames)]
            candidate = abs(frames / usual_frames - 1) + abs(tokens - usual_tokens) / max(usual_tokens, 1), index
            nearest[bucket] = min(nearest.get(bucket, candidate), candidate)
        sizes = [0] * len(buckets)
        for bucket, (_, index) in nearest.items():
            self._limiter.group(sample[index])
            sizes[bucket] = self._limiter.takes(repeat(sample[index], _LARGEST_TRIED_BATCH))
        if nearest and not replace(self._limiter.ceiling, has_constraint=False).limits_batches:
            # Nothing else bounds a bucket of which the sample had none, so it takes a neighbour's size, or frames.
            for bucket in set(range(len(buckets))) - nearest.keys():
                other = max((known for known in nearest if known < bucket), default=min(nearest))
                scaled = sizes[other] * buckets.usual[other][0] // buckets.usual[bucket][0]
                sizes[bucket] = max(min(sizes[other], scaled), 1)
        return tuple(sizes)

    def _items(self, epoch: int, seed: int, bookmark: Bookmark | None) -> Iterator[Any]:
        feed = self._sampler.feed
        world_size = feed.placement()[0]
        if world_size > 1 and not self._is_order_checked:
            self._check_order_repeats(world_size)
            self._is_order_checked = True
        pass_seed = PassSeed(seed, epoch, self._process_seeds())
        select = partial(self._select, pass_seed, self._sampler.shuffle, True)
        if len(self.pipelines) == 1:
            select = partial(bookmarks.read_with_bookmarks, select, bookmark)
        yield from self.pipelines[0].read(pass_seed, select, self._filters())

    def _read(self, seed: PassSeed, *, shuffle: bool) -> Iterator[Any]:
        return self.pipelines[0].read(seed, partial(self._select, seed, shuffle, False), self._filters())

    def _select(self, seed: PassSeed, shuffle: bool, counts_discarded: bool, items: Iterable[Any]) -> Iterator[Any]:
        sampler, others = self._sampler, self.pipelines[1:]
        if others:  # As in Lhotse, the shortest ends the epoch. One seed keeps like shuffles in step.
            items = zip(items, *(pipeline.read(seed, iter, ()) for pipeline in others), strict=False)
            items = list(items) if self.is_in_memory else items
        if shuffle and isinstance(items, list):
            items = map(items.__getitem__, map(int, shuffled_indices(len(items), seed.seed, seed.epoch)))
        for item in items:
            if others and sampler.consistent_ids:
                _check_ids(item)
            # What CutSampler.filter() sets. It has no public reader.
            if all(map(sampler._filter_fn, item)) if others else sampler._filter_fn(item):
                yield item
            elif counts_discarded:
                self.discard([item])

    def _filters(self) -> list[Any]:
        return [] if self._sampler._filter_fn is self._no_filter else [self._sampler._filter_fn]

    def _process_seeds(self) -> list[int] | None:
        feed, worker = self._sampler.feed, get_worker_info()
        if not feed.reads_its_own:
            return None
        if worker is not None and feed.placement()[0] > 1:
            return [worker.id] * len(GLOBAL_GENERATORS)
        if worker is not None and feed.is_steered:  # A worker's own seed is another in a resumed run.
            return [get_rank() * worker.num_workers + worker.id] * len(GLOBAL_GENERATORS)
        return draw_from_globals()

    def _check_order_repeats(self, world_size: int) -> None:
        options = (pipeline.unshareable_option(in_worker=get_worker_info() is not None) for pipeline in self.pipelines)
        reason = next(filter(None, options), None)
        names = [name for pipeline in self.pipelines for name in pipeline.code_names(self._filters())]
        if reason is None and names and self._first_cuts() != self._first_cuts():
            reason = f"two passes with one seed differ, because of {' or '.join(dict.fromkeys(names))}"
        if reason is not None:
            raise MemGuardError(
                f"{self._sampler.feed.config.name} shares its cuts among {world_size} ranks, so all must read them in "
                f"the same order, but {reason}. Make the order depend only on an integer seed. If each rank is meant "
                "to read its own data, pass world_size=1 and rank=0."
            )

    def _first_cuts(self) -> list[tuple[str, str]]:
        items = islice(self._read(PassSeed(0, 0), shuffle=False), _COMPARED_CUTS)
        return [(self._measurer.fingerprint(item), repr(getattr(first_of(item), "duration", None))) for item in items]


def _check_ids(cuts: Sequence[Any]) -> None:
    if len({getattr(cut, "id", None) for cut in cuts}) > 1:
        raise MemGuardError(
            f"The paired CutSets are not in the same order: {' came with '.join(map(repr, map(name_of, cuts)))}. Sort "
            "them by id, or pass consistent_ids=False if their ids differ on purpose."
        )
