"""Which set-ups can run a step again, and which would hang or go wrong in silence."""

import inspect
from collections.abc import Sized
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from memguard.errors import MemGuardError
from memguard.execution.sync import ddp_obstacle
from memguard.trainer.loaders import Found
from memguard.trainer.seam import Seam

_KNOWN_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy")


def takes_iterator(step: Any) -> bool:
    return "dataloader_iter" in inspect.signature(step).parameters


def step_obstacle(trainer: Any, hook: str) -> str | None:
    """Why the step called ``hook`` cannot be run in micro-batches, if it cannot."""
    module, strategy = trainer.lightning_module, trainer.strategy
    # By name, because the classes exist once in each Lightning package. A subclass passes if it leaves the step alone.
    bases = type(strategy).__mro__
    known = next((base for base in bases if base.__name__ in _KNOWN_STRATEGIES), None)
    if known is None or any(getattr(type(strategy), name) is not getattr(known, name) for name in ("backward", hook)):
        return f"{type(strategy).__name__} runs the step in its own way, and one rank cannot repeat it"
    if any(hasattr(parameter, "to_local") or hasattr(parameter, "ds_id") for parameter in module.parameters()):
        return "the model is sharded, and one rank cannot repeat a step"
    if takes_iterator(getattr(module, hook)):
        return f"{hook} takes dataloader_iter, and fetches its own batches"
    if isinstance(strategy.model, DistributedDataParallel):
        if reason := ddp_obstacle(strategy.model):
            return reason
    elif strategy.model is not module:
        return f"the model is wrapped in {type(strategy.model).__name__}"
    if hook == "training_step" and not module.automatic_optimization:
        return "with manual optimization the step itself updates the weights"
    return None


def check_sampler_habits(seam: Seam, found: Found) -> None:
    """Refuse the Trainer settings that do the sampler's job, or need the epoch's length that it leaves unknown."""
    trainer, name = seam.trainer, found.sampler.feed.config.name
    if seam.is_scaling_batch_size:
        raise MemGuardError(f"{name} sets the batch sizes, so scale_batch_size has nothing to scale. Leave it out.")
    if seam.uses_distributed_sampler and not found.is_in_dataset:
        raise MemGuardError(
            f"{name} shares the data among ranks itself. Pass Trainer(use_distributed_sampler=False), and give your "
            "other DataLoaders a DistributedSampler."
        )
    for option in ("val_check_interval", "limit_train_batches"):
        value = getattr(trainer, option)
        if isinstance(value, float) and 0 < value < 1:
            raise MemGuardError(
                f"{option}={value} is a share of an epoch, but with {name} the number of batches in an epoch is not "
                f"known. Give a number of batches, such as {option}=1000."
            )


def check_loader(found: Found, ranks: int) -> None:
    """Refuse a DataLoader in which the sampler would lose examples, or fail obscurely."""
    loader, config = found.loader, found.sampler.feed.config
    name, world_size = config.name, found.sampler.feed.placement()[0]
    if not getattr(loader, "in_order", True) and not found.is_in_dataset:
        raise MemGuardError(f"{name} must know which draw each batch came from. Leave in_order=True.")
    if config.count is None and found.sampler is loader.batch_sampler:
        raise MemGuardError(f"{name} gives CutSets, not indices. Pass it as sampler=, with batch_size=None.")
    if found.sampler is loader.sampler and loader.batch_size is not None:
        fix = "batch_size=None to the DataLoader" if config.count is None else "it as batch_sampler=, not as sampler="
        raise MemGuardError(f"{name} makes whole batches. Pass {fix}.")
    is_indexed = found.sampler is loader.batch_sampler and isinstance(loader.dataset, Sized)
    if is_indexed and (count := len(loader.dataset)) != config.count:  # type: ignore[arg-type]
        raise MemGuardError(
            f"{name} has the lengths of {config.count} examples, and the Dataset has {count}. Give one length for "
            "each; to train on a part, use a torch Subset."
        )
    if world_size > 1 and found.workers:
        raise MemGuardError(
            f"{name} runs inside DataLoader workers here, where it cannot share one stream among {world_size} "
            "ranks. Split the cuts by rank and worker, as Lhotse's Shar reader can, and pass world_size=1, rank=0."
        )
    if world_size > 1 and ranks == 1 and config.frozen is None:
        raise MemGuardError(
            f"{name} has world_size={world_size}, but the Trainer has one rank, so a change of plan could not be "
            "agreed with the others. Leave world_size out, or freeze the sizes with plan=."
        )
