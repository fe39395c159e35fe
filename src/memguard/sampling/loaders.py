"""Finding the sampler in a DataLoader, and refusing a DataLoader in which it would go wrong."""

import sys
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Sampler

from memguard.errors import MemGuardError
from memguard.patches import Patches
from memguard.sampling.feed import Feed
from memguard.sampling.fusion import is_fused, members_of
from memguard.sampling.wrappers import inner_loader, objects_in, passes_batches_on

# Where Fabric and Accelerate keep the DataLoader that they wrap, and their count of its passes.
_WRAPPERS = {"_dataloader": "_num_iter_calls", "base_dataloader": "iteration"}
_BATCHING_METHODS = ("__iter__", "__next__", "_next_batch")


@dataclass(frozen=True)
class SamplerSite:
    """A memguard sampler, or one of Lhotse's that combines several, and where in its DataLoader it is."""

    loader: DataLoader[Any]
    sampler: Any
    #: The sampler is inside an iterable dataset, and so inside each worker if there are any.
    is_in_dataset: bool
    #: Fabric's or Accelerate's wrapper of the loader, which sets the sampler's epoch, and the name of its count.
    wrapper: tuple[Any, str] | None = None

    @property
    def feeds(self) -> list[Feed[Any]]:
        return [member.feed for member in members_of(self.sampler)]

    @property
    def can_count_steps(self) -> bool:
        return not self.is_in_dataset and not is_fused(self.sampler) and self.sampler.feed.can_count_steps

    @property
    def workers(self) -> int:
        """How many copies of the sampler run in other processes."""
        return self.loader.num_workers if self.is_in_dataset else 0

    def set_wrapper_epoch(self, epoch: int) -> None:
        """Its count would be 0 again in a resumed run."""
        if self.wrapper is not None:
            setattr(*self.wrapper, epoch)


def find_sampler(loader: Any, adopt: str, patches: Patches) -> SamplerSite | None:
    outer, wrapper = getattr(loader, "__dict__", {}).get("iterable", loader), None  # As a tqdm bar keeps it.
    for inner, count in _WRAPPERS.items():
        if inner in getattr(outer, "__dict__", {}):
            outer, wrapper = vars(outer)[inner], (outer, count)
    if (loader := inner_loader(outer)) is None:
        return None
    for holder, name in ((loader, "batch_sampler"), (loader, "sampler"), (loader.dataset, "sampler")):
        members = members_of(getattr(holder, name, None))
        if not all(_is_ours(member) or (adopt != "no" and _is_adoptable(member)) for member in members):
            continue
        if not members or (outer is not loader and not passes_batches_on(outer)):
            return None
        stand_ins = {id(member): _stand_in(member, adopt) for member in members if not _is_ours(member)}
        if stand_ins:  # The iterator of persistent workers keeps the sampler that it was made with.
            loader._iterator = None
            patches.callback(setattr, loader, "_iterator", None)
        if (sampler := _with_stand_ins(getattr(holder, name), stand_ins, patches)) is not getattr(holder, name):
            patches.set(holder, name, sampler)
        if holder is loader and not hasattr(outer, "sampler"):  # Lightning sets the epoch through this.
            patches.set(outer, "sampler", sampler)
        return SamplerSite(loader, sampler, holder is not loader, wrapper)
    return None


def why_unsteered(loader: Any, adopt: str) -> str | None:
    """For a ``loader`` in which no sampler was found to steer: those that one would expect to be, and what is in the
    way. None if there are none."""
    held = list(objects_in(loader))
    expected = [type(found).__name__ for found in held if _is_ours(found) or (adopt != "no" and _is_dynamic(found))]
    if not expected:
        return None
    fused = [member for found in held if is_fused(found) for member in members_of(found)]
    others = [type(member).__name__ for member in fused if not _is_ours(member)]
    if adopt != "no" and (own := [name for found in filter(_is_dynamic, held) for name in _own_batching(found)]):
        reason = f"a stand-in would not run {' or '.join(dict.fromkeys(own))}"
    elif others and not (adopt != "no" and all(_is_ours(member) or _is_adoptable(member) for member in fused)):
        reason = f"its batches are combined with those of a {', '.join(dict.fromkeys(others))}"
    elif isinstance(loader, DataLoader):
        reason = "it is inside another sampler or a dataset, whose batches cannot be matched with its own"
    else:
        reason = f"{type(loader).__name__} does not simply pass on the batches of one DataLoader"
    return f"{' and '.join(dict.fromkeys(expected))} is not steered: {reason}."


def sampler_names(loader: Any) -> list[str]:
    return list(dict.fromkeys(type(found).__name__ for found in objects_in(loader) if issubclass(type(found), Sampler)))


def check_evaluation_loader(loader: Any) -> None:
    """Stop now, rather than at the first validation, if a sampler there would not know how large a batch may be."""
    for sampler in filter(_is_ours, objects_in(loader)):
        if not sampler.feed.knows_sizes:
            config = sampler.feed.config
            raise MemGuardError(
                f"The {config.name} of a validation DataLoader does not know how large a batch may be, as only the "
                f"training sampler is steered. Give it {config.ceiling_name}= or plan=."
            )


def has_sampler(loader: Any, adopt: str) -> bool:
    with Patches() as patches:
        return find_sampler(loader, adopt, patches) is not None


def check_loader(site: SamplerSite, ranks: int) -> None:
    """Refuse a DataLoader in which the sampler would lose examples, or fail obscurely."""
    loader, config = site.loader, site.feeds[0].config
    name, world_size = config.name, site.feeds[0].placement()[0]
    if len(placements := {feed.placement() for feed in site.feeds}) > 1:
        raise MemGuardError(
            f"The samplers in a {type(site.sampler).__name__} have different (world_size, rank): {sorted(placements)}. "
            "Either all share their data among the ranks, or none does."
        )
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
    if world_size > 1 and ranks == 1 and any(feed.config.frozen is None for feed in site.feeds):
        raise MemGuardError(
            f"{name} has world_size={world_size}, but the run has one rank, so a change of plan could not be "
            "agreed with the others. Leave world_size out, or freeze the sizes with plan=."
        )


def _is_ours(sampler: object) -> bool:
    return isinstance(getattr(sampler, "__dict__", {}).get("feed"), Feed)


def _stand_in(sampler: Any, adopt: str) -> Any:
    from memguard.sampling.adopt import stand_in_for

    return stand_in_for(sampler, keep_sizes=adopt == "shrink")


def _with_stand_ins(sampler: Any, stand_ins: dict[int, Any], patches: Patches) -> Any:
    if is_fused(sampler):
        patches.set(
            sampler, "samplers", tuple(_with_stand_ins(inner, stand_ins, patches) for inner in sampler.samplers)
        )
    return stand_ins.get(id(sampler), sampler)


def _is_adoptable(sampler: object) -> bool:
    return _is_dynamic(sampler) and not _own_batching(sampler)


def _own_batching(sampler: object) -> list[str]:
    """The methods by which a subclass may make other batches than Lhotse does."""
    subclasses = [cls for cls in type(sampler).__mro__ if cls.__module__.split(".")[0] not in ("lhotse", "torch")]
    return [f"{cls.__name__}.{name}" for cls in subclasses for name in _BATCHING_METHODS if name in vars(cls)]


def _is_dynamic(sampler: object) -> bool:
    module = sys.modules.get("lhotse.dataset.sampling")
    return module is not None and isinstance(sampler, module.DynamicBucketingSampler | module.DynamicCutSampler)
