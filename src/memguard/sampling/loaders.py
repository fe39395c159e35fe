"""Finding the sampler in a DataLoader and its wrappers, and refusing a DataLoader in which it would go wrong."""

import copy
import inspect
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from functools import reduce
from itertools import islice
from operator import length_hint
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Sampler

from memguard.errors import MemGuardError
from memguard.patches import Patches
from memguard.private import lhotse, lightning, nemo
from memguard.private.lhotse import is_fused
from memguard.private.torch import drop_iterator
from memguard.sampling.combined import is_ours, members_of, own_batching
from memguard.sampling.core import SamplerCore
from memguard.sampling.pipelines import reachable

# Where Fabric and Accelerate keep the DataLoader that they wrap, and their count of its passes.
_WRAPPERS = {lightning.FABRIC_LOADER: lightning.FABRIC_PASSES, "base_dataloader": "iteration"}
_MAX_DEPTH, _MAX_ITEMS = 6, 256
_PROBE_BATCHES = 3


class SamplerLocation:
    """A memguard sampler, or one of Lhotse's that combines several, and where in its DataLoader it is."""

    def __init__(
        self, loader: DataLoader[Any], sampler: Any, wrapper: tuple[Any, str] | None, *, is_in_dataset: bool
    ) -> None:
        self.loader, self.sampler = loader, sampler
        self.cores: list[SamplerCore] = [member.core for member in members_of(sampler)]
        #: Fabric's or Accelerate's wrapper of the loader, which sets the sampler's epoch, and the name of its count.
        self.wrapper = wrapper
        #: The sampler is inside an iterable dataset, of which so many copies run in other processes.
        self.is_in_dataset, self.workers = is_in_dataset, loader.num_workers if is_in_dataset else 0
        #: That dataset is Lhotse's ``IterableDatasetWrapper``, which by default goes on with one stream in each pass.
        self.is_in_wrapper = is_in_dataset and hasattr(loader.dataset, "reset_on_iter")
        self.keeps_stream = is_in_dataset and not getattr(loader.dataset, "reset_on_iter", True)
        #: So the stream goes on where the loop ended an epoch.
        self.outlives_epochs = self.keeps_stream and (loader.persistent_workers or not self.workers)

    @property
    def can_count_steps(self) -> bool:
        return not self.is_in_dataset and not is_fused(self.sampler) and self.cores[0].can_count_steps

    def set_wrapper_epoch(self, epoch: int) -> None:
        """Its count would be 0 again in a resumed run."""
        if self.wrapper is not None:
            setattr(*self.wrapper, epoch)


def find_sampler(loader: Any, adopt: str, patches: Patches) -> SamplerLocation | None:
    """Samplers of Lhotse's are replaced by stand-ins as ``adopt`` says, until ``patches`` are undone."""
    outer, wrapper = getattr(loader, "__dict__", {}).get("iterable", loader), None  # As a tqdm bar keeps it.
    for inner, count in _WRAPPERS.items():
        if inner in getattr(outer, "__dict__", {}):
            outer, wrapper = vars(outer)[inner], (outer, count)
    if (path := _path_to_loader(outer)) is None:
        return None
    loader = reduce(lambda holder, name: vars(holder)[name], path, outer)
    for holder, name in ((loader, "batch_sampler"), (loader, "sampler"), (loader.dataset, "sampler")):
        members = members_of(sampler := getattr(holder, name, None))
        if not all(_is_steerable(member, adopt) for member in members):
            continue
        if not members or (path and not _passes_batches_on(outer, path)):
            return None
        if theirs := [member for member in members if not is_ours(member)]:
            from memguard.sampling.cuts import stand_in_for  # It imports Lhotse.

            stand_ins = {id(member): stand_in_for(member, keep_sizes=adopt == "shrink") for member in theirs}
            patches.set(holder, name, sampler := _with_stand_ins(sampler, stand_ins, patches))
            replace_workers(loader, patches)
        if holder is loader and not hasattr(outer, "sampler"):  # Lightning sets the epoch through this.
            patches.set(outer, "sampler", sampler)
        return SamplerLocation(loader, sampler, wrapper, is_in_dataset=holder is not loader)
    return None


def has_sampler(loader: Any, adopt: str) -> bool:
    with Patches() as patches:
        return find_sampler(loader, adopt, patches) is not None


def replace_workers(loader: DataLoader[Any], patches: Patches) -> None:
    """Now, and again when ``patches`` are undone. Persistent workers keep the sampler that they began with."""
    drop_iterator(loader)
    patches.callback(drop_iterator, loader)


def why_unsteered(loader: Any, adopt: str) -> str | None:
    """For a ``loader`` in which no sampler was found to steer: those that one would expect to be, and what is in the
    way. None if there are none."""
    held = list(_objects_in(loader))
    expected = [type(found).__name__ for found in held if is_ours(found) or (adopt != "no" and _is_dynamic(found))]
    if not expected:
        return None
    fused = [member for found in held if is_fused(found) for member in members_of(found)]
    others = [type(member).__name__ for member in fused if not is_ours(member)]
    if adopt != "no" and (own := [name for found in filter(_is_dynamic, held) for name in own_batching(found)]):
        reason = f"a stand-in would not run {' or '.join(dict.fromkeys(own))}"
    elif others and not all(_is_steerable(member, adopt) for member in fused):
        reason = f"its batches are combined with those of a {', '.join(dict.fromkeys(others))}"
    elif isinstance(loader, DataLoader):
        reason = "it is inside another sampler or a dataset, whose batches cannot be matched with its own"
    else:
        reason = f"{type(loader).__name__} does not simply pass on the batches of one DataLoader"
    return f"{' and '.join(dict.fromkeys(expected))} is not steered: {reason}."


def sampler_names(loader: Any) -> list[str]:
    return list(
        dict.fromkeys(type(found).__name__ for found in _objects_in(loader) if issubclass(type(found), Sampler))
    )


def check_evaluation_loader(loader: Any) -> None:
    """Stop now, rather than at the first validation, if a sampler there would not know how large a batch may be."""
    for sampler in filter(is_ours, _objects_in(loader)):
        if not sampler.core.knows_sizes:
            config = sampler.core.config
            raise MemGuardError(
                f"The {config.name} of a validation DataLoader does not know how large a batch may be, as only the "
                f"training sampler is steered. Give it {config.ceiling_name}= or plan=."
            )


def check_loader(location: SamplerLocation, ranks: int) -> None:
    """Refuse a DataLoader in which the sampler would lose examples, or fail obscurely."""
    loader, config = location.loader, location.cores[0].config
    name, world_size = config.name, location.cores[0].placement()[0]
    if len(placements := {core.placement() for core in location.cores}) > 1:
        raise MemGuardError(
            f"The samplers in a {type(location.sampler).__name__} have different (world_size, rank): "
            f"{sorted(placements)}. Either all share their data among the ranks, or none does."
        )
    if not getattr(loader, "in_order", True) and not location.is_in_dataset:
        raise MemGuardError(f"{name} must get its batches back in the order that it gave them. Leave in_order=True.")
    if not config.gives_indices and location.sampler is loader.batch_sampler:
        raise MemGuardError(f"{name} gives CutSets, not indices. Pass it as sampler=, with batch_size=None.")
    if location.sampler is loader.sampler and loader.batch_size is not None:
        fix = "it as batch_sampler=, not as sampler=" if config.gives_indices else "batch_size=None to the DataLoader"
        raise MemGuardError(f"{name} makes whole batches. Pass {fix}.")
    is_indexed = location.sampler is loader.batch_sampler and isinstance(loader.dataset, Sized)
    if is_indexed and (count := len(loader.dataset)) != (size := location.cores[0].source.size):  # type: ignore[arg-type]
        raise MemGuardError(
            f"{name} has the lengths of {size} examples, and the Dataset has {count}. Give one length for "
            "each; to train on a part, use a torch Subset."
        )
    if world_size > 1 and location.workers:
        raise MemGuardError(
            f"{name} runs inside DataLoader workers here, where it cannot share one stream among {world_size} "
            "ranks. Split the cuts by rank and worker, as Lhotse's Shar reader can, and pass world_size=1, rank=0."
        )
    if world_size > 1 and ranks == 1 and any(core.config.frozen is None for core in location.cores):
        raise MemGuardError(
            f"{name} has world_size={world_size}, but the run has one rank, so a change of plan could not be "
            "agreed with the others. Leave world_size out, or freeze the sizes with plan=."
        )


def _is_steerable(sampler: object, adopt: str) -> bool:
    return is_ours(sampler) or (adopt != "no" and _is_dynamic(sampler) and not own_batching(sampler))


def _is_dynamic(sampler: object) -> bool:
    return lhotse.is_instance(sampler, "dataset.DynamicBucketingSampler", "dataset.DynamicCutSampler")


def _with_stand_ins(sampler: Any, stand_ins: dict[int, Any], patches: Patches) -> Any:
    if is_fused(sampler):
        patches.set(
            sampler, "samplers", tuple(_with_stand_ins(inner, stand_ins, patches) for inner in sampler.samplers)
        )
    return stand_ins.get(id(sampler), sampler)


def _path_to_loader(wrapper: Any, depth: int = 3) -> list[str] | None:
    """The attributes that lead to the only DataLoader."""
    if isinstance(wrapper, DataLoader):
        return []
    attributes = getattr(wrapper, "__dict__", {})
    if not depth or not hasattr(type(wrapper), "__iter__") or nemo.is_broadcasting(wrapper):
        return None
    paths = [
        [name, *path] for name, value in attributes.items() if (path := _path_to_loader(value, depth - 1)) is not None
    ]
    return paths[0] if len(paths) == 1 else None


def _passes_batches_on(wrapper: Any, path: list[str]) -> bool:
    """Whether it gives its DataLoader's batches untouched and one by one, so that they can be matched with what the
    sampler drew. A copy of it is tried on stand-in batches."""
    batches: list[Any] = [{} for _ in range(_PROBE_BATCHES)]
    waiting = iter(batches)
    with suppress(Exception):
        given = islice(_replaced(wrapper, path, waiting), _PROBE_BATCHES + 1)
        seen = [(id(batch), length_hint(waiting)) for batch in given]
        return seen == [(id(batch), _PROBE_BATCHES - count) for count, batch in enumerate(batches, 1)]
    return False


def _replaced(holder: Any, path: list[str], loader: Iterator[Any]) -> Any:
    if not path:
        return loader
    twin = object.__new__(type(holder))  # copy.copy would meet the __getattr__ of a wrapper that has no attributes yet.
    vars(twin).update({name: copy.copy(v) if type(v) in (list, dict) else v for name, v in vars(holder).items()})
    vars(twin)[path[0]] = _replaced(vars(holder)[path[0]], path[1:], loader)
    return twin


def _objects_in(root: Any) -> Iterable[Any]:
    """``root``, and what it holds in attributes and small containers. Each comes once."""
    return reachable([root], _contents, _MAX_DEPTH)


def _contents(value: Any) -> Any:
    cls = type(value)
    if issubclass(cls, list | tuple | dict):
        return () if len(value) > _MAX_ITEMS else value.values() if isinstance(value, dict) else value
    is_opaque = issubclass(cls, type | nn.Module) or inspect.ismodule(value) or not cls.__dictoffset__
    return () if is_opaque or not hasattr(cls, "__iter__") else vars(value).values()
