"""Getting each batch's metadata from a sampler inside a DataLoader worker to the guard."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory  # What the DataLoader would have applied to a bare batch.

from memguard.batches.signature import Example
from memguard.batches.tensors import Kind, children, kind, rebuild
from memguard.planning.cursor import BatchInfo
from memguard.sampling.fusion import is_fused, join_draws, members_of


@dataclass(frozen=True)
class BatchWithInfo:
    batch: Any
    draw: BatchInfo
    set_aside: list[Example]
    worker: int

    def pin_memory(self) -> "BatchWithInfo":
        return replace(self, batch=pin_memory(self.batch))


def point_at_sampler(dataset: Any) -> None:
    """Lhotse's wrapper keeps one iterator, which any other pass replaces. It has no public setter."""
    if hasattr(dataset, "_sampler_iter"):
        dataset._sampler_iter = dataset.sampler


def unpack(batch: Any) -> tuple[Any, BatchWithInfo | None]:
    """Lightning nests a batch as the user nested its DataLoader, as in ``{"speech": loader}``."""
    if isinstance(batch, BatchWithInfo):
        return batch.batch, batch
    if kind(batch) in (Kind.MAPPING, Kind.SEQUENCE) and len(batch) == 1:
        ((key, child),) = children(batch)
        inner, wrapped = unpack(child)
        if wrapped is not None:
            return rebuild(batch, {key: inner}), wrapped
    return batch, None


@dataclass(frozen=True)
class CollateWithInfo:
    """A ``collate_fn``. It travels to a worker together with the dataset, so ``sampler`` is that worker's copy."""

    collate_fn: Callable[[Any], Any]
    sampler: Any

    def __call__(self, batch: Any) -> BatchWithInfo:
        feeds, worker = [member.feed for member in members_of(self.sampler)], get_worker_info()
        if is_fused(self.sampler):
            join_draws(feeds)
        draw = feeds[0].draws.pop()
        feeds[0].draws.clear()
        set_aside = [example for feed in feeds for example in feed.take_set_aside()]
        return BatchWithInfo(self.collate_fn(batch), draw, set_aside, worker.id if worker else 0)
