"""The sampler for Lhotse's CutSets."""

import math
import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Literal

from lhotse import CutSet, MonoCut
from lhotse.cut import Cut
from lhotse.dataset import IterableDatasetWrapper
from lhotse.dataset.dataloading import get_rank, resolve_seed
from lhotse.dataset.sampling.base import CutSampler, attach_dataloading_info, mark_as_duplicate
from lhotse.utils import Seconds
from torch.utils.data import get_worker_info

from memguard.errors import MemGuardError
from memguard.formats.plan import read_plan
from memguard.planning.plan import UNLIMITED, Ceiling
from memguard.sampling.base import ResumableSampler, SamplerIterator, shuffled_indices
from memguard.sampling.config import SamplerConfig
from memguard.sampling.feed import Feed
from memguard.sampling.generators import GLOBAL_GENERATORS, draw_from_globals
from memguard.sampling.pipelines import PassSeed, Pipeline
from memguard.sampling.stream import Settings
from memguard.units import optional_whole_number, positive_number, whole_number

FRAMES_PER_SECOND = 100
_MAX_SECONDS = UNLIMITED // FRAMES_PER_SECOND
_LHOTSE_BUFFER_SIZE = 20_000
#: How many cuts are read twice, to check that their order repeats.
_COMPARED_CUTS = 256


def count_characters(cut: Cut) -> int:
    return sum([len(supervision.text or "") for supervision in cut.supervisions])


def frames_in(seconds: Seconds) -> int:
    return math.ceil(float(seconds) * FRAMES_PER_SECOND - 1e-6)  # 1.1 * 100 is a hair over 110.


class MemoryBucketingSampler(ResumableSampler, CutSampler):  # type: ignore[misc]
    """Batches of similar duration and token count, each as large as memory allows.

    Use it where you would use Lhotse's ``DynamicBucketingSampler``. A guard finds it and sets its batch sizes.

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
        sync_buckets: Give the ranks batches of similar length on each step.
        world_size: By default, that of ``torch.distributed`` when iteration starts. Likewise ``rank``.
        shuffle_buffer_size: Added to ``buffer_size``, as Lhotse does.
        concurrent: No effect: a little is read with each batch, so there is no pause for a thread to hide.
        consistent_ids: No effect, as in Lhotse with one CutSet.
        strict: No effect, as in Lhotse.
        constraint: Only ``None`` is supported.
    """

    def __init__(
        self,
        cuts: Iterable[Cut],
        *paired_cuts: Iterable[Cut],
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
        shuffle_buffer_size: int | None = None,
        concurrent: bool = False,
        consistent_ids: bool = True,
        strict: bool | None = None,
        constraint: None = None,
    ) -> None:
        if paired_cuts:
            raise TypeError(
                f"{type(self).__name__} takes one CutSet, and got {len(paired_cuts) + 1} positional arguments. Paired "
                "CutSets are not supported: keep Lhotse's sampler for them. Give options by keyword."
            )
        if constraint is not None:
            raise TypeError(
                f"constraint={type(constraint).__name__}(...) is not supported. Give max_duration, max_cuts or "
                "quadratic_duration, or keep Lhotse's sampler."
            )
        if isinstance(cuts, Iterator | str | os.PathLike) or not isinstance(cuts, Iterable):
            raise TypeError(
                f"cuts is a {type(cuts).__name__}. Give a CutSet, or an iterable of cuts that can be read more than "
                "once, such as CutSet.from_file(path)."
            )
        if tokens_fn is not None and not callable(tokens_fn):
            raise TypeError(f"tokens_fn={tokens_fn!r} is not accepted. Give a function from a cut to its token count.")
        if seed not in ("randomized", "trng"):
            seed = whole_number("seed", seed, least=0)
        buffer_size = optional_whole_number("buffer_size", buffer_size, least=1)
        if extra := optional_whole_number("shuffle_buffer_size", shuffle_buffer_size, least=0):
            buffer_size = (buffer_size or _LHOTSE_BUFFER_SIZE) + extra
        config = SamplerConfig(
            name=type(self).__name__,
            ceiling_name="max_duration",
            settings=Settings(shuffle, drop_last, sync_buckets),
            buffer_size=buffer_size,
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
        self._no_filter = self._filter_fn
        self._pipeline = Pipeline(self.cuts[0].data)
        self.feed: Feed[Cut] = Feed(_CutSource(self, self._pipeline), config)
        if config.world_size is not None:
            self.world_size, self.rank = config.world_size, config.rank or 0
            if config.rank is not None:
                self.feed.placement()

    @property
    def duration_bins(self) -> list[Seconds]:
        return [edge / FRAMES_PER_SECOND for edge in self.feed.buckets.edges]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """``accelerator.prepare`` drops a DataLoader's ``sampler=``, and its ``isinstance`` test is the only sign."""
        self._refuse_prepare("would replace the sampler with one that gives indices")
        return type(self)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        CutSampler.set_epoch(self, self.feed.epoch)

    def __iter__(self) -> Iterator[CutSet]:
        self._refuse_second_sharding()
        if (side := self.feed.side_pass()) is not None:
            return (self._finish(CutSet.from_cuts(cuts)) for cuts in side)
        if "torchdata.stateful_dataloader" in sys.modules and not self.feed.is_steered:
            _WrapperState.attach(sys._getframe(1).f_locals.get("self"))
        self.feed.start()
        self.world_size, self.rank = self.feed.placement()
        CutSampler.set_epoch(self, self.feed.epoch)
        self.diagnostics.reset_current_epoch()
        return SamplerIterator(self.feed, self._next_cut_set)

    def __next__(self) -> CutSet:
        # CutSampler's own __next__ builds every rank's batch, and re-splits the last ones with no regard to limits.
        return next(SamplerIterator(self.feed, self._next_cut_set))

    def _next_cut_set(self) -> CutSet | None:
        cuts = self.feed.next_batch()
        if cuts is None:
            return None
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

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        CutSampler.set_epoch(self, self.feed.epoch)

    def __getstate__(self) -> Any:
        # A lazy shuffle holds the ``random`` module, which only dill can pickle. The pipeline's copy does not.
        state = super().__getstate__()
        return {**state, "cuts": (CutSet(self._pipeline.root),)} if isinstance(state, dict) else state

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


class _CutSource:
    def __init__(self, sampler: MemoryBucketingSampler, pipeline: Pipeline) -> None:
        self._sampler, self._pipeline = sampler, pipeline
        self._is_order_checked = False

    def items(self, epoch: int, seed: int) -> Iterator[Cut]:
        world_size = self._sampler.feed.placement()[0]
        if world_size > 1 and not self._is_order_checked:
            self._check_order_repeats(world_size)
            self._is_order_checked = True
        pass_seed = PassSeed(seed, epoch, self._process_seeds())
        yield from self._read(pass_seed, shuffle=self._sampler.shuffle, counts_discarded=True)

    def sample(self) -> Iterable[Cut]:
        return self._read(PassSeed(0, 0), shuffle=True)  # An eager CutSet may well be sorted by duration.

    def _read(self, seed: PassSeed, *, shuffle: bool, counts_discarded: bool = False) -> Iterator[Cut]:
        return self._pipeline.read(seed, partial(self._select, seed, shuffle, counts_discarded), self._filters())

    def _select(self, seed: PassSeed, shuffle: bool, counts_discarded: bool, cuts: Iterable[Cut]) -> Iterator[Cut]:
        sampler = self._sampler
        if shuffle and isinstance(cuts, list):
            cuts = map(cuts.__getitem__, shuffled_indices(len(cuts), seed.seed, seed.epoch))
        for cut in cuts:
            if sampler._filter_fn(cut):  # What CutSampler.filter() sets. It has no public reader.
                yield cut
            elif counts_discarded:
                sampler.diagnostics.discard_single(cut)

    def _filters(self) -> list[Any]:
        sampler = self._sampler
        return [] if sampler._filter_fn is sampler._no_filter else [sampler._filter_fn]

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
        reason = self._pipeline.unshareable_option(in_worker=get_worker_info() is not None)
        names = self._pipeline.code_names(self._filters())
        if reason is None and names and self._first_cuts() != self._first_cuts():
            reason = f"two passes with one seed differ, because of {' or '.join(names)}"
        if reason is not None:
            raise MemGuardError(
                f"{self._sampler.feed.config.name} shares its cuts among {world_size} ranks, so all must read them in "
                f"the same order, but {reason}. Make the order depend only on an integer seed. If each rank is meant "
                "to read its own data, pass world_size=1 and rank=0."
            )

    def _first_cuts(self) -> list[tuple[str, str]]:
        cuts = islice(self._read(PassSeed(0, 0), shuffle=False), _COMPARED_CUTS)
        return [(self.fingerprint(cut), repr(cut.duration)) for cut in cuts]

    def measure(self, item: Cut) -> tuple[int, int]:
        seconds, tokens = item.duration, self._sampler.tokens_fn(item)
        if seconds is None or not 0 <= seconds < _MAX_SECONDS:
            raise ValueError(
                f"Cut {item.id!r} has duration={seconds!r}. It must be a finite number of seconds, 0 or more. Correct "
                "the manifest, or filter the cut out."
            )
        if type(tokens) is not int or tokens < 0:
            tokens = _token_count(tokens, item)
        return frames_in(seconds) or 1, tokens

    def name(self, item: Cut) -> str:
        return str(item.id)

    def fingerprint(self, item: Cut) -> str:
        # The cut's id comes last: padding, mixing and trimming make up a new one at every reading.
        origin = getattr(item, "recording_id", None) or (item.id if isinstance(item, MonoCut) else "")
        return f"{item.start} {origin}"

    def discard(self, items: list[Cut]) -> None:
        for cut in items:
            self._sampler.diagnostics.discard_single(cut)

    def resolve_seed(self) -> int:
        return int(resolve_seed(self._sampler.seed))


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
