"""What both samplers show to a DataLoader, and to the libraries that wrap one."""

import sys
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
import torch.distributed as dist

from memguard.errors import MemGuardError
from memguard.sampling.feed import Feed
from memguard.sampling.reader import Ints

T = TypeVar("T")

_ACCELERATE = "accelerate.data_loader"
#: The classes there that divide a loader's batches among the processes.
_SHARDING_CLASSES = frozenset({"BatchSamplerShard", "IterableDatasetShard", "DataLoaderDispatcher"})
#: Loaders that call ``set_epoch`` with their own count of passes, which is 0 again in a resumed run.
_COUNTING_CLASSES = frozenset({"DataLoaderShard", "DataLoaderDispatcher", "_FabricDataLoader"})
_WRAPPER_MODULES = frozenset({_ACCELERATE, "lightning_fabric.wrappers", "lightning.fabric.wrappers"})


class ResumableSampler:
    feed: Feed[Any]
    _is_just_loaded = False
    _epoch_offset = 0

    def set_epoch(self, epoch: int) -> None:
        self._refuse_second_sharding()
        if _calling_wrappers() & _COUNTING_CLASSES:
            if self._is_just_loaded:
                cursor = self.feed.cursor
                self._epoch_offset = max(self.feed.epoch + bool(cursor and cursor.done) - epoch, 0)
            self._is_just_loaded = False
            epoch += self._epoch_offset
        self.feed.set_epoch(epoch)

    def num_batches(self, epoch: int | None = None) -> int:
        """How many batches this rank gets in ``epoch``, by default the current one, if their sizes stay as they are."""
        if not self.feed.can_count_steps:
            raise MemGuardError(
                f"{self.feed.config.name} cannot count its batches. That takes an integer seed, and data that are in "
                "memory or in local manifests of known length."
            )
        return self.feed.count_steps(self.feed.epoch if epoch is None else epoch)

    def __len__(self) -> int:
        # A loop that asks once would cut a longer epoch short, so only a guard that corrects it gets an answer.
        if not self.feed.has_length:
            raise TypeError(
                f"A {self.feed.config.name} has a len() only while a guard with keep_batches=True steers it, over data "
                "of known size. num_batches(epoch) counts the batches of an epoch at their present sizes. If "
                "Lightning or Fabric asked, in order to shard it, pass use_distributed_sampler=False."
            )
        return self.num_batches()

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """The plan, and the position after the last batch given out. A guard's state includes both."""
        return self.feed.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        epoch = self.feed.epoch
        self.feed.load_state_dict(state_dict)
        # A StatefulDataLoader loads its state when the loop begins, and so after the loop's set_epoch.
        if (cursor := self.feed.cursor) and cursor.done and epoch == cursor.epoch + 1:
            self.feed.set_epoch(epoch)
        self._is_just_loaded = True

    def _refuse_second_sharding(self) -> None:
        has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if (has_peers or self.feed.placement()[0] > 1) and _calling_wrappers() & _SHARDING_CLASSES:
            raise self._accelerate_error("would divide its batches among the ranks a second time, and lose examples")

    def _refuse_prepare(self, consequence: str) -> None:
        """For a property that ``accelerator.prepare`` reads just before it goes wrong."""
        caller = sys._getframe(2)
        if caller.f_globals.get("__name__") == _ACCELERATE and caller.f_code.co_name == "prepare_data_loader":
            raise self._accelerate_error(consequence)

    def _accelerate_error(self, consequence: str) -> MemGuardError:
        return MemGuardError(
            f"A DataLoader with a {self.feed.config.name} was given to accelerator.prepare(), which {consequence}. "
            "Leave the DataLoader out of prepare(), and move each batch to accelerator.device yourself: the sampler "
            "gives each rank its share."
        )


class SamplerIterator(Generic[T]):
    """One pass. Its state tells a ``StatefulDataLoader`` that was saved after its loop from one saved inside it."""

    def __init__(self, feed: Feed[Any], next_batch: Callable[[], T | None]) -> None:
        self._feed, self._next_batch, self._has_ended = feed, next_batch, False

    def __iter__(self) -> "SamplerIterator[T]":
        return self

    def __next__(self) -> T:
        batch = None if self._has_ended else self._next_batch()
        if batch is None:
            self._has_ended = True
            raise StopIteration
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"has_ended": self._has_ended}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "has_ended" not in state_dict:  # Earlier, a MemoryBucketingSampler was its own iterator.
            return
        self._has_ended = state_dict["has_ended"]
        if self._has_ended and not self._feed.is_steered:  # The loader's next pass is a whole one.
            self._feed.load_state_dict({**self._feed.state_dict(), "cursor": None})


def shuffled_indices(count: int, seed: int, epoch: int) -> Ints:
    return np.random.default_rng([seed, epoch, 0, 1]).permutation(count)


def _calling_wrappers() -> set[str]:
    """The classes of Accelerate and Fabric on the call stack. They leave no other trace on a sampler that they wrap."""
    names, frame = set(), sys._getframe().f_back
    while frame is not None:
        if frame.f_globals.get("__name__") in _WRAPPER_MODULES:
            names.add(type(frame.f_locals.get("self")).__name__)
        frame = frame.f_back
    return names
