"""Finding the sampler in a DataLoader, and refusing a DataLoader in which it would go wrong."""

import sys
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from memguard.errors import MemGuardError
from memguard.patches import Patches
from memguard.sampling.feed import Feed

# Where Fabric and Accelerate keep the DataLoader that they wrap, and their count of its passes.
_WRAPPERS = {"_dataloader": "_num_iter_calls", "base_dataloader": "iteration"}


@dataclass(frozen=True)
class SamplerSite:
    """A memguard sampler, and where in its DataLoader it is."""

    loader: DataLoader[Any]
    sampler: Any
    #: The sampler is inside an iterable dataset, and so inside each worker if there are any.
    is_in_dataset: bool
    #: Fabric's or Accelerate's wrapper of the loader, which sets the sampler's epoch, and the name of its count.
    wrapper: tuple[Any, str] | None = None

    @property
    def workers(self) -> int:
        """How many copies of the sampler run in other processes."""
        return self.loader.num_workers if self.is_in_dataset else 0

    def set_wrapper_epoch(self, epoch: int) -> None:
        """Its count would be 0 again in a resumed run."""
        if self.wrapper is not None:
            setattr(*self.wrapper, epoch)


def find_sampler(loader: Any, adopt: str, patches: Patches) -> SamplerSite | None:
    loader, wrapper = getattr(loader, "__dict__", {}).get("iterable", loader), None  # As a tqdm bar keeps it.
    for inner, count in _WRAPPERS.items():
        if inner in getattr(loader, "__dict__", {}):
            loader, wrapper = vars(loader)[inner], (loader, count)
    if not isinstance(loader, DataLoader):
        return None
    for holder, name in ((loader, "batch_sampler"), (loader, "sampler"), (loader.dataset, "sampler")):
        sampler = getattr(holder, name, None)
        if adopt != "no" and _is_lhotse_bucketing(sampler):
            from memguard.sampling.adopt import stand_in_for

            sampler = stand_in_for(sampler, keep_sizes=adopt == "shrink")
            patches.set(holder, name, sampler)
        if isinstance(getattr(sampler, "feed", None), Feed):
            return SamplerSite(loader, sampler, holder is not loader, wrapper)
    return None


def has_sampler(loader: Any, adopt: str) -> bool:
    with Patches() as patches:
        return find_sampler(loader, adopt, patches) is not None


def check_loader(site: SamplerSite, ranks: int) -> None:
    """Refuse a DataLoader in which the sampler would lose examples, or fail obscurely."""
    loader, config = site.loader, site.sampler.feed.config
    name, world_size = config.name, site.sampler.feed.placement()[0]
    if not getattr(loader, "in_order", True) and not site.is_in_dataset:
        raise MemGuardError(f"{name} must get its batches back in the order that it gave them. Leave in_order=True.")
    if config.count is None and site.sampler is loader.batch_sampler:
        raise MemGuardError(f"{name} gives CutSets, not indices. Pass it as sampler=, with batch_size=None.")
    if site.sampler is loader.sampler and loader.batch_size is not None:
        fix = "batch_size=None to the DataLoader" if config.count is None else "it as batch_sampler=, not as sampler="
        raise MemGuardError(f"{name} makes whole batches. Pass {fix}.")
    is_indexed = site.sampler is loader.batch_sampler and isinstance(loader.dataset, Sized)
    if is_indexed and (count := len(loader.dataset)) != config.count:  # type: ignore[arg-type]
        raise MemGuardError(
            f"{name} has the lengths of {config.count} examples, and the Dataset has {count}. Give one length for "
            "each; to train on a part, use a torch Subset."
        )
    if world_size > 1 and site.workers:
        raise MemGuardError(
            f"{name} runs inside DataLoader workers here, where it cannot share one stream among {world_size} "
            "ranks. Split the cuts by rank and worker, as Lhotse's Shar reader can, and pass world_size=1, rank=0."
        )
    if world_size > 1 and ranks == 1 and config.frozen is None:
        raise MemGuardError(
            f"{name} has world_size={world_size}, but the run has one rank, so a change of plan could not be "
            "agreed with the others. Leave world_size out, or freeze the sizes with plan=."
        )


def _is_lhotse_bucketing(sampler: object) -> bool:
    module = sys.modules.get("lhotse.dataset.sampling")
    return module is not None and isinstance(sampler, module.DynamicBucketingSampler | module.DynamicCutSampler)
