"""What both samplers show to a DataLoader and its wrappers, and the sampler for any map-style Dataset."""

import inspect
import os
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import Sampler

from memguard.errors import MemGuardError
from memguard.formats.plan import read_plan
from memguard.planning.buckets import Buckets
from memguard.planning.cursor import Bookmark, Cursor
from memguard.planning.plan import UNLIMITED, Ceiling
from memguard.private import lhotse
from memguard.private.lightning import FABRIC_LOADER_CLASS
from memguard.private.torch import prefetch_depth
from memguard.sampling.core import SamplerConfig, SamplerCore, has_peers
from memguard.sampling.reader import Bucketing, Ints, RowReader, Rows, Source, compact, shuffled_indices
from memguard.sampling.stream import Settings
from memguard.units import optional_whole_number, whole_number

_WRAPPER_MODULES = {
    "accelerate.data_loader",
    "lightning_fabric.wrappers",
    "lightning.fabric.wrappers",
    "lhotse.dataset.iterable_dataset",
}
#: Accelerate's classes that divide a loader's batches among the processes.
_SHARDING_WRAPPERS = {"BatchSamplerShard", "IterableDatasetShard", "DataLoaderDispatcher"}
#: Loaders that call ``set_epoch`` with their own count of passes, which is 0 again in a resumed run.
_COUNTING_WRAPPERS = {"DataLoaderShard", "DataLoaderDispatcher", FABRIC_LOADER_CLASS}


def calling_wrappers() -> dict[str, Any]:
    """The wrappers on the call stack, by their classes' names.

    They leave no other trace on a sampler, and with no guard to look at the DataLoader, they would lose or repeat
    examples in silence.
    """
    return {type(wrapper).__name__: wrapper for wrapper in callers_in(_WRAPPER_MODULES)}


def callers_in(modules: Container[str]) -> Iterator[Any]:
    """The objects whose methods from ``modules`` are on the call stack, the nearest first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") in modules:
            yield frame.f_locals.get("self")


@contextmanager
def requesting(cores: Sequence[SamplerCore]) -> Iterator[None]:
    """Around each request for a batch, to which any of ``cores`` may contribute.

    With no guard to follow the loop, it is taken to be as many requests behind as a DataLoader makes ahead.
    """
    for core in cores:
        if not (core.prefetched or core.steering.is_on):
            core.prefetched = deque([core.cursor], maxlen=1 + prefetch_depth(_requester()))
    try:
        yield
    finally:
        for core in cores:
            if core.prefetched:
                core.prefetched.append(core.cursor)


def _requester() -> object:
    """The object that called ``next`` on the outermost sampler."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith(("memguard.sampling.", "contextlib")):
            continue
        if not lhotse.is_fused(caller := frame.f_locals.get("self")):
            return caller
    return None


def _callers_locals(name: str) -> dict[str, Any]:
    """Of the function that called the sampler's method, if it has that ``name``."""
    frame = inspect.currentframe()
    caller = frame and frame.f_back and frame.f_back.f_back
    del frame  # It would hold itself, and so the DataLoader's workers, until the next collection.
    return caller.f_locals if caller and caller.f_code.co_name == name else {}


class ResumableSampler:
    """The public methods that both samplers have."""

    core: SamplerCore
    _is_just_loaded = False
    _epoch_offset = 0

    def set_epoch(self, epoch: int) -> None:
        self._refuse_second_sharding()
        if calling_wrappers().keys() & _COUNTING_WRAPPERS:
            if self._is_just_loaded:
                cursor = self.core.cursor
                self._epoch_offset = max(self.core.epoch + bool(cursor and cursor.done) - epoch, 0)
            self._is_just_loaded = False
            epoch += self._epoch_offset
        else:
            self.core.is_epoch_given = True
        self.core.set_epoch(epoch)

    def num_batches(self, epoch: int | None = None) -> int:
        """How many batches this rank gets in ``epoch``, by default the current one, if their sizes stay as they are."""
        if not self.core.can_count_steps:
            raise MemGuardError(
                f"{self.core.config.name} cannot count its batches. That takes an integer seed, and data that are in "
                "memory or in local manifests of known length."
            )
        return self.core.count_steps(self.core.epoch if epoch is None else epoch)

    def __len__(self) -> int:
        # A loop that asks once would cut a longer epoch short, so only a guard that corrects it gets an answer.
        if not (self.core.steering.keeps_sizes and self.core.can_count_steps):
            raise TypeError(
                f"A {self.core.config.name} has a len() only while a guard with keep_batches=True steers it, over data "
                "of known size. num_batches(epoch) counts the batches of an epoch at their present sizes. If "
                "Lightning or Fabric asked, in order to shard it, pass use_distributed_sampler=False."
            )
        return self.num_batches()

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """The plan, and the position after the last batch that the loop got, or under a guard that it trained."""
        drawn = self.core.state_at(self.core.given_cursor)
        return self.core.trained_state(drawn) if self.core.trained_state else drawn

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        epoch = self.core.epoch
        self.core.load_state_dict(state_dict)
        # A StatefulDataLoader loads its state when the loop begins, and so after the loop's set_epoch.
        if (cursor := self.core.cursor) and cursor.done and epoch == cursor.epoch + 1:
            self.core.set_epoch(epoch)
        self._is_just_loaded, self.core.has_loaded_place = True, self.core.cursor is not None

    def _refuse_second_sharding(self) -> None:
        if (has_peers() or self.core.placement()[0] > 1) and calling_wrappers().keys() & _SHARDING_WRAPPERS:
            raise self._prepare_error("would divide its batches among the ranks a second time, and lose examples")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """``accelerator.prepare`` drops a ``sampler=`` in silence, and its ``isinstance`` is the only sign of that."""
        if getattr(_callers_locals("prepare_data_loader").get("dataloader"), "sampler", None) is self:
            raise self._prepare_error("would replace the sampler with one that gives single indices")
        return type(self)

    def _prepare_error(self, consequence: str) -> MemGuardError:
        return MemGuardError(
            f"A DataLoader with a {self.core.config.name} was given to accelerator.prepare(), which {consequence}. "
            "Leave the DataLoader out of prepare(), and move each batch to accelerator.device yourself: the sampler "
            "gives each rank its share."
        )


class SamplerIterator:
    """One pass. Its state tells a ``StatefulDataLoader`` that was saved after its loop from one saved inside it."""

    def __init__(self, core: SamplerCore, next_batch: Callable[[], Any]) -> None:
        self._core, self._next_batch, self._has_ended = core, next_batch, False

    def __iter__(self) -> "SamplerIterator":
        return self

    def __next__(self) -> Any:
        with requesting([self._core]):
            batch = None if self._has_ended else self._next_batch()
        if batch is None:
            self._has_ended = True
            raise StopIteration
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"has_ended": self._has_ended}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._has_ended = state_dict.get("has_ended", False)  # Release 0.1 stored the sampler's state here.
        if self._has_ended and not self._core.steering.is_on:  # The loader's next pass is a whole one.
            self._core.resume(None)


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
        frozen = None if plan is None else read_plan(plan, None)[0]
        config = SamplerConfig(
            name=type(self).__name__,
            ceiling_name="max_frames",
            settings=Settings(shuffle, drop_last, sync_buckets),
            ceiling=Ceiling(
                frames=optional_whole_number("max_frames", max_frames, least=1) or UNLIMITED,
                size=optional_whole_number("max_batch_size", max_batch_size, least=1) or UNLIMITED,
            ),
            frozen=frozen,
            buffer_size=optional_whole_number("buffer_size", buffer_size, least=1),
            world_size=world_size,
            rank=rank,
            gives_indices=True,
        )
        bucketing = Bucketing(whole_number("num_buckets", num_buckets, least=1), frozen.edges if frozen else None)
        source = _IndexSource(frames, tokens, shuffle, whole_number("seed", seed, least=0), bucketing)
        self.core = SamplerCore(source, config)

    @property
    def sampler(self) -> "MemoryBatchSampler":
        """Lightning calls ``set_epoch`` on a batch sampler's ``sampler``, not on the batch sampler."""
        return self

    @property
    def batch_size(self) -> int:
        """There is none. ``accelerator.prepare`` asks for it under ``split_batches``."""
        if _callers_locals("prepare_data_loader"):
            raise self._prepare_error("cannot split batches whose size varies")
        raise AttributeError(f"The batches of a {type(self).__name__} vary in size, so it has no batch_size.")

    def __iter__(self) -> Iterator[list[int]]:
        self._refuse_second_sharding()
        if (side := self.core.side_pass()) is not None:
            return side
        self.core.start()
        return SamplerIterator(self.core, self.core.next_batch)


class _IndexSource(Source):
    """The indices of a Dataset, whose lengths are in arrays. It is its own measurer."""

    size: int

    def __init__(self, frames: Ints, tokens: Ints, shuffle: bool, seed: int, bucketing: Bucketing) -> None:
        super().__init__(shuffle, seed, bucketing)
        self.frames, self.tokens, self.size = compact(np.maximum(frames, 1)), compact(tokens), len(frames)

    def open(self, epoch: int, seed: int, bookmark: Bookmark | None) -> RowReader:
        return _IndexReader(self, shuffled_indices(self.size, seed, epoch) if self.shuffle else np.arange(self.size))

    def estimate_buckets(self) -> Buckets:
        num_buckets, edges, sample_size = self.bucketing
        sample = shuffled_indices(self.size, 0, 0)[:sample_size].tolist()
        return Buckets.estimate(list(map(self.measure, sample)), num_buckets, edges)

    def measure(self, item: int) -> tuple[int, int]:
        return int(self.frames[item]), int(self.tokens[item])

    name = fingerprint = staticmethod(str)


class _IndexReader(RowReader):
    """Reads indices in a given order, with no work in Python for each."""

    is_slow = False

    def __init__(self, source: _IndexSource, order: Ints) -> None:
        super().__init__((), source)
        self._source, self._order = source, order

    def read(self, count: int) -> Rows:
        start, self._position = self._position, min(self._position + count, len(self._order))
        return self._at(np.arange(start, self._position))

    def seek(self, cursor: Cursor, positions: Ints) -> Rows:
        self._position = min(cursor.read, len(self._order))
        return self._at(positions[positions < self._position])

    def _at(self, positions: Ints) -> Rows:
        items, source = self._order[positions], self._source
        frames, tokens = source.frames.take(items).astype(np.int64), source.tokens.take(items).astype(np.int64)
        return Rows(positions, items, frames, tokens, np.zeros(len(positions), dtype=np.int64))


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
