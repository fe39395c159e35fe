"""The sampler for Lhotse's CutSets."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from lhotse import CutSet
from lhotse.dataset import IterableDatasetWrapper
from lhotse.dataset.sampling.base import CutSampler, SamplingConstraint, attach_dataloading_info, mark_as_duplicate
from lhotse.utils import Seconds

from memguard.formats.plan import read_plan
from memguard.sampling.base import ResumableSampler, SamplerIterator
from memguard.sampling.config import SamplerConfig
from memguard.sampling.constraints import ConstraintLimiter, ceiling_of, edges_of
from memguard.sampling.cut_source import CutSource
from memguard.sampling.feed import Feed
from memguard.sampling.measuring import FRAMES_PER_SECOND, ExampleMeasurer, count_characters
from memguard.sampling.stream import Settings
from memguard.units import optional_whole_number, whole_number

_LHOTSE_BUFFER_SIZE = 20_000
_LEAST_FIRST_BUFFER, _LEAST_SAMPLE = 1000, 100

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
        frames_per_second = FRAMES_PER_SECOND if is_timed else None
        edges = None if duration_bins is None else edges_of(duration_bins, is_timed=is_timed)
        measure_length = limiter.measure_length if limiter and limiter.limits_lengths else None
        measurer = ExampleMeasurer(tokens_fn, measure_length, is_timed=is_timed)
        measurer.counts_token_ids = None if limiter and tokens_fn is None else False
        frozen = None
        if plan is not None:
            frozen, measurer.counts_token_ids = read_plan(plan, frames_per_second)

        super().__init__(shuffle=shuffle, drop_last=drop_last, world_size=1, rank=0, seed=seed)
        #: A tuple, as in Lhotse's samplers: ``IterableDatasetWrapper`` passes the epoch on through it.
        self.cuts = tuple(given if isinstance(given, CutSet) else CutSet(given) for given in (cuts, *paired_cuts))
        self.tokens_fn, self.constraint, self.consistent_ids = tokens_fn or count_characters, constraint, consistent_ids
        self.source = CutSource(self, measurer, limiter)
        self._side_pass: Iterator[Batch] | None = None
        config = SamplerConfig(
            name=type(self).__name__,
            ceiling_name="max_duration",
            settings=Settings(shuffle, drop_last, sync_buckets),
            buffer_size=buffer_size,
            ceiling=limiter.ceiling if limiter else ceiling_of(max_duration, max_cuts, quadratic_duration),
            num_buckets=optional_whole_number("num_buckets", num_buckets, least=1) or 30,
            edges=edges if limiter is None or limiter.edges is None else limiter.edges,
            frames_per_second=frames_per_second,
            frozen=frozen,
            world_size=optional_whole_number("world_size", world_size, least=1),
            rank=optional_whole_number("rank", rank, least=0),
            has_fixed_seed=isinstance(seed, int),
            sample_size=whole_number("num_cuts_for_bins_estimate", num_cuts_for_bins_estimate, least=1),
            is_shuffled_whole=shuffle and self.source.is_in_memory,
            constraint_fields=limiter.fields if limiter else {},
        )
        if config.edges is not None and not self.source.is_in_memory:
            config = _starting_soon(config, concurrent=concurrent)
        self.feed: Feed[Any] = Feed(self.source, config)
        if config.world_size is not None:
            self.world_size, self.rank = config.world_size, config.rank or 0
            if config.rank is not None:
                self.feed.placement()

    @property
    def duration_bins(self) -> list[Seconds]:
        buckets = self.feed.buckets
        return [edge / (buckets.frames_per_second or 1) for edge in buckets.edges]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """``accelerator.prepare`` drops a DataLoader's ``sampler=``, and its ``isinstance`` test is the only sign."""
        self._refuse_prepare("would replace the sampler with one that gives indices")
        return type(self)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        CutSampler.set_epoch(self, self.feed.epoch)

    def __iter__(self) -> Iterator[Batch]:
        self._refuse_second_sharding()
        if (side := self.feed.side_pass()) is not None:
            self._side_pass = (self._finish(_cut_sets(items)) for items in side)
            return self._side_pass
        self._side_pass = None
        if "torchdata.stateful_dataloader" in sys.modules and not self.feed.is_steered:
            _WrapperState.attach(sys._getframe(1).f_locals.get("self"))
        self.feed.start()
        self.world_size, self.rank = self.feed.placement()
        CutSampler.set_epoch(self, self.feed.epoch)
        self.diagnostics.reset_current_epoch()
        return SamplerIterator(self.feed, self._next_cut_sets)

    def __next__(self) -> Batch:
        """As ``RoundRobinSampler`` and ``ZipSampler`` draw."""
        if self._side_pass is not None and self.feed.is_beside_training:
            return next(self._side_pass)
        # CutSampler's own __next__ builds every rank's batch, and re-splits the last ones with no regard to limits.
        return next(SamplerIterator(self.feed, self._next_cut_sets))

    def _next_cut_sets(self) -> Batch | None:
        items = self.feed.next_batch()
        if items is None:
            return None
        cut_sets = _cut_sets(items)
        if self.feed.is_repeat and hasattr(items[0][0] if self.cuts[1:] else items[0], "with_id"):
            cut_sets = [cuts.modify_ids(mark_as_duplicate(self.rank)) for cuts in cut_sets]
        self.diagnostics.keep(cut_sets[0])
        return self._finish(cut_sets)

    def _finish(self, cut_sets: list[CutSet]) -> Batch:
        batch = tuple(cut_sets) if cut_sets[1:] else cut_sets[0]
        for transform in self._transforms:
            batch = transform(batch)
        attach_dataloading_info(batch, rank=self.rank, world_size=self.world_size)
        return batch

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        CutSampler.set_epoch(self, self.feed.epoch)

    def __getstate__(self) -> Any:
        # A lazy shuffle holds the ``random`` module, which only dill can pickle. The pipeline's copy does not.
        state = super().__getstate__()
        cuts = tuple(CutSet(pipeline.root) for pipeline in self.source.pipelines)
        return {**state, "cuts": cuts, "_side_pass": None} if isinstance(state, dict) else state

    # Unknown for a stream, as in Lhotse's other lazy samplers.
    remaining_duration = remaining_cuts = num_cuts = None


@dataclass(frozen=True)
class _WrapperState:
    """Lhotse 1's ``IterableDatasetWrapper`` has no state, so torchdata resumes it by skipping batches. It then counts
    those twice, and the next resumption loses as many."""

    wrapper: IterableDatasetWrapper

    @classmethod
    def attach(cls, caller: object) -> None:
        if isinstance(caller, IterableDatasetWrapper) and not hasattr(caller, "state_dict"):
            caller.state_dict, caller.load_state_dict = cls(caller).state_dict, cls(caller).load_state_dict

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.wrapper.epoch, "sampler_state": self.wrapper.sampler.state_dict()}  # Lhotse 2's keys.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        wrapper = self.wrapper
        wrapper.sampler.load_state_dict(state_dict["sampler_state"])
        wrapper.epoch, wrapper._sampler_iter = wrapper.sampler.epoch, iter(wrapper.sampler)


def _cut_sets(items: list[Any]) -> list[CutSet]:
    return list(map(CutSet.from_cuts, zip(*items, strict=True) if type(items[0]) is tuple else [items]))


def _starting_soon(config: SamplerConfig, *, concurrent: bool) -> SamplerConfig:
    """Given bins, Lhotse reads no sample, and only so much before its first batch. On tarred data that is audio."""
    first = config.buffer_size or _LHOTSE_BUFFER_SIZE
    if concurrent:
        first = min(first, max(first // 10, _LEAST_FIRST_BUFFER))
    sample_size = min(config.sample_size, max(first // 3, _LEAST_SAMPLE))
    return replace(config, sample_size=sample_size, settings=replace(config.settings, first_buffer_size=first))
