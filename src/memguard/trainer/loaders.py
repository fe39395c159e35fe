"""Finding the sampler in whatever the user gave the Trainer."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from memguard.patches import Patches
from memguard.sampling.feed import Feed


@dataclass(frozen=True)
class Found:
    loader: DataLoader[Any]
    sampler: Any
    #: The sampler is inside an iterable dataset, and so inside each worker if there are any.
    is_in_dataset: bool

    @property
    def workers(self) -> int:
        """How many copies of the sampler run in other processes."""
        return self.loader.num_workers if self.is_in_dataset else 0


def loaders_in(loaders: Any) -> Iterator[Any]:
    loaders = getattr(loaders, "flattened", loaders)  # A CombinedLoader.
    items = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
    if isinstance(items, list | tuple) and any(isinstance(item, DataLoader) for item in items):
        for item in items:
            yield from loaders_in(item)
    else:
        yield loaders


def find_sampler(loader: Any, adopt: str, patches: Patches) -> Found | None:
    if not isinstance(loader, DataLoader):
        return None
    for holder, name in ((loader, "batch_sampler"), (loader, "sampler"), (loader.dataset, "sampler")):
        sampler = getattr(holder, name, None)
        if adopt != "no" and _is_lhotse_bucketing(sampler):
            from memguard.sampling.adopt import stand_in_for

            sampler = stand_in_for(sampler, keep_sizes=adopt == "shrink")
            patches.set(holder, name, sampler)
        if isinstance(getattr(sampler, "feed", None), Feed):
            return Found(loader, sampler, holder is not loader)
    return None


def _is_lhotse_bucketing(sampler: object) -> bool:
    module = sys.modules.get("lhotse.dataset.sampling.dynamic_bucketing")
    return module is not None and isinstance(sampler, module.DynamicBucketingSampler)
