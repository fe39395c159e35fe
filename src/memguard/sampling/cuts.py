"""The sampler for Lhotse's CutSets, which can also stand in for one of Lhotse's that a framework built."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice, repeat
from typing import Any, Literal

from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler, DynamicCutSampler, IterableDatasetWrapper
from lhotse.dataset.dataloading import get_rank, resolve_seed
from lhotse.dataset.sampling.base import (
    CutSampler,
    SamplingConstraint,
    TimeConstraint,
    attach_dataloading_info,
    mark_as_duplicate,
)
from lhotse.utils import Seconds
from torch.utils.data import get_worker_info

from memguard.errors import MemGuardError
from memguard.formats.plan import read_plan
from memguard.planning.buckets import Buckets
from memguard.planning.cursor import Bookmark
from memguard.planning.plan import UNLIMITED, Ceiling
from memguard.private import lhotse
from memguard.sampling.combined import follow_turns
from memguard.sampling.core import SamplerConfig, SamplerCore, has_peers
from memguard.sampling.measuring import (
    FRAMES_PER_SECOND,
    ConstraintLimiter,
    ExampleMeasurer,
    ceiling_of,
    count_characters,
    edges_of,
    first_of,
    name_of,
)
from memguard.sampling.pipelines import GLOBAL_GENERATORS, PassSeed, Pipeline, draw_from_globals, read_with_bookmarks
from memguard.sampling.reader import Bucketing, RowReader, Source, shuffled_indices
from memguard.sampling.samplers import ResumableSampler, SamplerIterator, calling_wrappers
from memguard.sampling.stream import Settings
from memguard.units import optional_whole_number, whole_number

_LHOTSE_BUFFER_SIZE = 20_000
_LEAST_FIRST_BUFFER, _LEAST_SAMPLE = 1000, 100
#: Without bins, only the plan needs a sample, and Lhotse's sampler takes none.
_SAMPLE_WITHOUT_BUCKETS = 1000
#: How many cuts are read twice, to check that their order repeats.
_COMPARED_CUTS = 256
_LARGEST_TRIED_BATCH = 4096

#: A CutSet, or with paired CutSets a tuple of them.
Batch = Any


class MemoryBucketingSampler(ResumableSampler, CutSampler):  # type: ignore[misc]
    """Batches of similar duration and token count, each as large as memory allows.

    Use it where you would use Lhotse's ``DynamicBucketingSampler``. A guard finds it and sets its batch sizes.

    Args:
        cuts: A ``CutSet``, lazy or not, finite or endless, of cuts or of text examples.
        paired_cuts: More of them in the same order. Each batch is then a tuple, and limits apply to the first.
        max_duration: The most padded seconds in a batch. Buckets that do not fit shrink below it. Without it, batches
            start small and grow to fill the guard's budget.
        max_cuts: The most cuts in a batch.
        quadratic_duration: Against ``max_duration``, a cut of d seconds counts as ``d + d² / quadratic_duration``.
        plan: A file from ``memguard export``. It freezes the sizes.
        tokens_fn: Counts a cut's tokens. By default the characters of its text, or under a ``constraint`` the
            token ids that it carries.
        num_buckets: How many duration buckets to estimate from the first ``num_cuts_for_bins_estimate`` cuts.
        duration_bins: The buckets' boundaries in seconds, in place of an estimate.
        buffer_size: How many cuts are sorted into batches at a time. By default 70 hours' worth, but from 20,000
            to 64,000.
        drop_last: Drop the epoch's last step if it is not full. No other batch is ever left partly filled.
        sync_buckets: Give the ranks batches of similar length on each step.
        world_size: By default, that of ``torch.distributed`` when iteration starts. Likewise ``rank``.
        shuffle_buffer_size: Added to ``buffer_size``, as Lhotse does.
        concurrent: With ``duration_bins``, start once a tenth of the buffer is read. There is no thread: a little is
            read with each batch.
        consistent_ids: Check that paired cuts have the same id.
        strict: No effect, as in Lhotse.
        compact_state: No effect, since the state lists no buffered cuts.
        constraint: Any ``SamplingConstraint``, in place of ``max_duration`` and ``max_cuts``. It measures the examples,
            ``duration_bins`` are in its unit, and no batch exceeds it.
    """

    def __init__(
        self,
        cuts: Iterable[Any],
        *paired_cuts: Iterable[Any],
        max_duration: Seconds | None = None,
        max_cuts: int | None = None,
        quadratic_duration: Seconds | None = None,
        plan: str | os.PathLike[str] | None = None,
        tokens_fn: Callable[[Any], int] | None = None,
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
        shuffle_buffer_size: int | None = None,
        concurrent: bool = False,
        consistent_ids: bool = True,
        strict: bool | None = None,
        compact_state: bool = False,
        constraint: SamplingConstraint | None = None,
    ) -> None:
        for given in (cuts, *paired_cuts):
            if isinstance(given, Iterator | str | os.PathLike) or not isinstance(given, Iterable):
                raise TypeError(
                    f"cuts is a {type(given).__name__}. Give a CutSet, or an iterable of cuts that can be read more "
                    "than once, such as CutSet.from_file(path). Give options by keyword."
                )
        if constraint is not None and (max_duration, max_cuts) != (None, None):
            raise ValueError("Give either constraint=, or max_duration= and max_cuts=, but not both.")
        if tokens_fn is not None and not callable(tokens_fn):
            raise TypeError(f"tokens_fn={tokens_fn!r} is not accepted. Give a function from a cut to its token count.")
        if seed not in ("randomized", "trng"):
            seed = whole_number("seed", seed, least=0)
        buffer_size = optional_whole_number("buffer_size", buffer_size, least=1)
        if extra := optional_whole_number("shuffle_buffer_size", shuffle_buffer_size, least=0):
            buffer_size = (buffer_size or _LHOTSE_BUFFER_SIZE) + extra
        limiter = None if constraint is None else ConstraintLimiter(constraint)
        is_timed = limiter is None or limiter.is_timed
        edges = None if duration_bins is None else edges_of(duration_bins, is_timed=is_timed)
        edges = edges if limiter is None or limiter.edges is None else limiter.edges
        measure_length = limiter.measure_length if limiter and limiter.limits_lengths else None
        measurer = ExampleMeasurer(tokens_fn, measure_length, is_timed=is_timed)
        measurer.counts_token_ids = None if limiter and tokens_fn is None else False
        frozen = None
        if plan is not None:
            frozen, measurer.counts_token_ids = read_plan(plan, FRAMES_PER_SECOND if is_timed else None)

        super().__init__(shuffle=shuffle, drop_last=drop_last, world_size=1, rank=0, seed=seed)
        #: A tuple, as in Lhotse's samplers: ``IterableDatasetWrapper`` passes the epoch on through it.
        self.cuts = tuple(given if isinstance(given, CutSet) else CutSet(given) for given in (cuts, *paired_cuts))
        self.tokens_fn, self.constraint, self.consistent_ids = tokens_fn or count_characters, constraint, consistent_ids
        self._side_pass: Iterator[Batch] | None = None
        num_buckets = optional_whole_number("num_buckets", num_buckets, least=1) or 30
        sample_size, first = whole_number("num_cuts_for_bins_estimate", num_cuts_for_bins_estimate, least=1), None
        if edges is not None and not all(isinstance(each.data, list) for each in self.cuts):
            # Given bins, Lhotse reads no sample, and only so much before its first batch. On tarred data that is audio.
            first = buffer_size or _LHOTSE_BUFFER_SIZE
            first = min(first, max(first // 10, _LEAST_FIRST_BUFFER)) if concurrent else first
            sample_size = min(sample_size, max(first // 3, _LEAST_SAMPLE))
        bucketing = Bucketing(num_buckets, frozen.edges if frozen else edges, sample_size)
        self.source = CutSource(self, measurer, limiter, bucketing)
        config = SamplerConfig(
            name=type(self).__name__,
            ceiling_name="max_duration",
            settings=Settings(shuffle, drop_last, sync_buckets, first_buffer_size=first),
            ceiling=limiter.ceiling if limiter else ceiling_of(max_duration, max_cuts, quadratic_duration),
            frozen=frozen,
            buffer_size=buffer_size,
            world_size=world_size,
            rank=rank,
            constraint_fields=limiter.fields if limiter else {},
        )
        self.core = SamplerCore(self.source, config)
        if config.world_size is not None:
            self.world_size, self.rank = config.world_size, config.rank or 0

    @property
    def duration_bins(self) -> list[Seconds]:
        buckets = self.core.buckets
        return [edge / (buckets.frames_per_second or 1) for edge in buckets.edges]

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        CutSampler.set_epoch(self, self.core.epoch)

    def __iter__(self) -> Iterator[Batch]:
        self._refuse_second_sharding()
        if (side := self.core.side_pass()) is not None:
            self._side_pass = map(self._make_batch, side)
            return self._side_pass
        self._side_pass = None
        if "torchdata.stateful_dataloader" in sys.modules:
            _WrapperState.attach(calling_wrappers().values())
        follow_turns(self)
        self.core.start()
        self.world_size, self.rank = self.core.placement()
        CutSampler.set_epoch(self, self.core.epoch)
        self.diagnostics.reset_current_epoch()
        return SamplerIterator(self.core, self._next_cuts)

    def __next__(self) -> Batch:
        """As ``RoundRobinSampler`` and ``ZipSampler`` draw."""
        if self._side_pass is not None and not self.core.steering.is_fetching:
            return next(self._side_pass)
        # CutSampler's own __next__ builds every rank's batch, and re-splits the last ones with no regard to limits.
        if (batch := self._next_cuts()) is None:
            raise StopIteration
        return batch

    def _next_cuts(self) -> Batch | None:
        if (items := self.core.next_batch()) is None:
            return None
        self.diagnostics.keep(items)
        return self._make_batch(items)

    def _make_batch(self, items: list[Any]) -> Batch:
        batch = tuple(map(CutSet.from_cuts, zip(*items, strict=True))) if self.cuts[1:] else CutSet.from_cuts(items)
        for transform in lhotse.transforms_of(self):
            batch = transform(batch)
        attach_dataloading_info(batch, rank=self.rank, world_size=self.world_size)
        return batch

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        CutSampler.set_epoch(self, self.core.epoch)

    def __getstate__(self) -> Any:
        # A lazy shuffle holds the ``random`` module, which only dill can pickle. The pipeline's copy does not.
        state = super().__getstate__()
        cuts = tuple(CutSet(pipeline.root) for pipeline in self.source.pipelines)
        return {**state, "cuts": cuts, "_side_pass": None} if isinstance(state, dict) else state

    # Unknown for a stream, as in Lhotse's other lazy samplers.
    remaining_duration = remaining_cuts = num_cuts = None


def stand_in_for(sampler: DynamicBucketingSampler | DynamicCutSampler, *, keep_sizes: bool) -> MemoryBucketingSampler:
    """A sampler with the same cuts, filters, transforms, buckets and ranks.

    With ``keep_sizes`` its batch sizes are the ceiling. Otherwise batches grow to fill the budget.
    """
    has_buckets = isinstance(sampler, DynamicBucketingSampler)
    if has_buckets:
        options = {name: getattr(sampler, name) for name in ("duration_bins", "buffer_size", "sync_buckets")}
        options |= {"num_cuts_for_bins_estimate": sampler.num_cuts_for_bins_estimate, "concurrent": sampler.concurrent}
    else:
        options = {"buffer_size": sampler.shuffle_buffer_size, "num_cuts_for_bins_estimate": _SAMPLE_WITHOUT_BUCKETS}
    # Under a random seed, Lhotse's ranks each take a share of an order of their own. Ours share one, and so a seed.
    is_shared = sampler.world_size > 1
    stand_in = MemoryBucketingSampler(
        *sampler.cuts,
        constraint=sampler.constraint
        or TimeConstraint(sampler.max_duration, sampler.max_cuts, quadratic_duration=sampler.quadratic_duration),
        shuffle=sampler.shuffle,
        seed=0 if is_shared and isinstance(sampler.seed, str) else sampler.seed,
        drop_last=sampler.drop_last,
        consistent_ids=sampler.consistent_ids,
        world_size=sampler.world_size,
        rank=sampler.rank,
        **options,
    )
    config = stand_in.core.config
    config.ceiling = config.ceiling if keep_sizes else Ceiling()
    config.settings = replace(config.settings, sorts=has_buckets)
    config.drops_loaded_state = lhotse.has_loaded_state(sampler)
    for pipeline in stand_in.source.pipelines:
        pipeline.pins_random_seeds = is_shared
    stand_in.set_epoch(sampler.epoch)
    stand_in.filter(lhotse.filter_of(sampler))
    for transform in lhotse.transforms_of(sampler):
        stand_in.map(transform)
    return stand_in


class CutSource(Source):
    """The CutSets behind a ``MemoryBucketingSampler``. Its items are examples, or with several CutSets tuples."""

    def __init__(
        self,
        sampler: MemoryBucketingSampler,
        measurer: ExampleMeasurer,
        limiter: ConstraintLimiter | None,
        bucketing: Bucketing,
    ) -> None:
        super().__init__(sampler.shuffle, sampler.seed, bucketing)
        self.pipelines = [Pipeline(cuts.data) for cuts in sampler.cuts]
        self.is_in_memory = all(isinstance(pipeline.root, list) for pipeline in self.pipelines)
        self._sampler, self._measurer, self._limiter = sampler, measurer, limiter
        #: The filter that was counted last, and how many items it kept.
        self._counted: tuple[list[Any], int] = [], 0
        self._is_order_checked = False

    @cached_property
    def size(self) -> int | None:  # type: ignore[override]
        return self.pipelines[0].size()

    @property
    def kept_size(self) -> int | None:
        if not (filters := self._filters()):
            return self.size
        if self.is_in_memory and self._counted[0] != filters:
            self._counted = filters, sum(1 for _ in self._read(PassSeed(0, 0), shuffle=False))
        return self._counted[1] if self.is_in_memory else None

    @cached_property
    def is_random(self) -> bool:  # type: ignore[override]
        return any(pipeline.is_random for pipeline in self.pipelines)

    @cached_property
    def is_finite(self) -> bool:  # type: ignore[override]
        return any(pipeline.is_finite for pipeline in self.pipelines) or self.size is not None

    @cached_property
    def is_endless(self) -> bool:  # type: ignore[override]
        return all(pipeline.is_endless for pipeline in self.pipelines)

    def open(self, epoch: int, seed: int, bookmark: Bookmark | None) -> RowReader:
        limiter = self._limiter if self._sampler.core.config.ceiling.has_constraint else None
        return RowReader(self._items(epoch, seed, bookmark), self._measurer, limiter)

    def estimate_buckets(self) -> Buckets:
        config, measurer = self._sampler.core.config, self._measurer
        num_buckets, edges, sample_size = self.bucketing
        was_timed = self._limiter is None or self._limiter.is_timed
        # Shuffled, since an eager CutSet may well be sorted by duration.
        sample = list(islice(self._read(PassSeed(0, 0), shuffle=True), sample_size))
        measurer.calibrate(sample)
        is_in_seconds = config.ceiling.frames < UNLIMITED or edges is not None
        if was_timed and not measurer.is_timed and is_in_seconds:
            raise MemGuardError(
                f"{config.name} was given limits or bins in seconds, and a {type(first_of(sample[0])).__name__} has no "
                "duration. Give max_cuts=, or constraint=TokenConstraint(max_tokens=...)."
            )
        lengths = list(map(measurer.measure, sample))
        frames_per_second = FRAMES_PER_SECOND if measurer.is_timed else None
        buckets = Buckets.estimate(lengths, num_buckets, edges, frames_per_second)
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

    def mark_as_repeat(self, items: list[Any]) -> list[Any]:
        def marked(cut: Any) -> Any:
            return cut.with_id(new_id(cut.id)) if hasattr(cut, "with_id") else cut

        new_id = mark_as_duplicate(self._sampler.rank)
        return [tuple(map(marked, item)) if type(item) is tuple else marked(item) for item in items]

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
        core = self._sampler.core
        world_size = core.placement()[0]
        if world_size > 1 and not self._is_order_checked:
            self._check_order_repeats(world_size)
            self._is_order_checked = True
        pass_seed = PassSeed(seed, epoch, self._process_seeds())
        select = partial(self._select, pass_seed, self._sampler.shuffle, True)
        if len(self.pipelines) == 1:
            select = partial(read_with_bookmarks, select, bookmark)
        yield from self.pipelines[0].read(pass_seed, select, self._filters())

    def _read(self, seed: PassSeed, *, shuffle: bool) -> Iterator[Any]:
        return self.pipelines[0].read(seed, partial(self._select, seed, shuffle, False), self._filters())

    def _select(self, seed: PassSeed, shuffle: bool, counts_discarded: bool, items: Iterable[Any]) -> Iterator[Any]:
        sampler, others, is_kept = self._sampler, self.pipelines[1:], lhotse.filter_of(self._sampler)
        if others:  # As in Lhotse, the shortest ends the epoch. One seed keeps like shuffles in step.
            items = zip(items, *(pipeline.read(seed, iter, ()) for pipeline in others), strict=False)
            items = list(items) if self.is_in_memory else items
        if shuffle and isinstance(items, list):
            items = map(items.__getitem__, map(int, shuffled_indices(len(items), seed.seed, seed.epoch)))
        for item in items:
            if others and sampler.consistent_ids:
                _check_ids(item)
            if all(map(is_kept, item)) if others else is_kept(item):
                yield item
            elif counts_discarded:
                self.discard([item])

    def _filters(self) -> list[Any]:
        return [lhotse.filter_of(self._sampler)] if lhotse.has_filter(self._sampler) else []

    def _process_seeds(self) -> list[int] | None:
        core, worker = self._sampler.core, get_worker_info()
        if not core.reads_its_own:
            return None
        if worker is not None and core.placement()[0] > 1:
            return [worker.id] * len(GLOBAL_GENERATORS)
        if worker is not None and core.steering.is_on:  # A worker's own seed is another in a resumed run.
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
                f"{self._sampler.core.config.name} shares its cuts among {world_size} ranks, so all must read them in "
                f"the same order, but {reason}. Make the order depend only on an integer seed. If each rank is meant "
                "to read its own data, pass world_size=1 and rank=0."
            )
        is_compared = self._sampler.core.steering.is_on and has_peers()
        if not is_compared and any(pipeline.shuffles_by_own_generator for pipeline in self.pipelines):
            warnings.warn(
                f"{self._sampler.core.config.name} shares its cuts among {world_size} ranks, and cuts.shuffle() was "
                "given a generator. It must be seeded alike on all ranks, or examples are lost and others repeated, "
                "and no guard checks that here. cuts.shuffle() without a generator gives all ranks one order.",
                stacklevel=2,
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


@dataclass(frozen=True)
class _WrapperState:
    """A state for Lhotse 1's ``IterableDatasetWrapper``, which has none.

    torchdata would resume it by skipping batches. It then counts those twice, and the next resumption loses as many.
    """

    wrapper: IterableDatasetWrapper

    @classmethod
    def attach(cls, callers: Iterable[object]) -> None:
        for caller in callers:
            if isinstance(caller, IterableDatasetWrapper) and not hasattr(caller, "state_dict"):
                caller.state_dict, caller.load_state_dict = cls(caller).state_dict, cls(caller).load_state_dict

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.wrapper.epoch, "sampler_state": self.wrapper.sampler.state_dict()}  # Lhotse 2's keys.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        wrapper = self.wrapper
        wrapper.sampler.load_state_dict(state_dict["sampler_state"])
        wrapper.epoch = wrapper.sampler.epoch
        lhotse.set_iterator(wrapper, iter(wrapper.sampler))
