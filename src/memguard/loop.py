"""What the guard needs to know about a training loop. Each adapter subclasses it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from memguard.private.lightning import FABRIC_CHILD
from memguard.private.torch import COMPILED_CHILD


class Loop(ABC):
    """The facts about one run's loop. Attributes hold for the whole run, and properties follow the framework."""

    #: The model without its wrappers, and where it is.
    module: nn.Module
    device: torch.device
    #: The default ``dump_dir`` is ``memguard`` in this folder.
    root_dir = Path()
    #: In Lightning's words, such as ``"bf16-mixed"``.
    precision = "32-true"
    #: Classes of the loop's own that the model may refer to, and whose state is none of the model's.
    opaque: tuple[type, ...] = ()
    has_one_epoch = False
    #: The loop, and not its user, tells the sampler which epoch it is.
    sets_epoch = False
    #: The step goes on to more forward and backward passes after an optimizer's step.
    steps_optimizers_itself = False
    #: The loop has the thread between steps, so what is allocated there is its own or its callbacks'.
    runs_between_steps = True
    #: The step runs inside a call of the guard's, so no ``with`` block of the user's ends in the middle of it.
    calls_step = True
    #: What the loop does just before a step.
    phase_before_step = "outside a step"

    @property
    @abstractmethod
    def model(self) -> nn.Module:
        """The model as the step calls it, with its wrappers."""

    @property
    @abstractmethod
    def optimizers(self) -> Sequence[Optimizer]: ...

    @property
    @abstractmethod
    def step(self) -> int:
        """How many optimizer steps have been taken."""

    @property
    @abstractmethod
    def epoch(self) -> int: ...

    @property
    @abstractmethod
    def accumulation(self) -> int:
        """How many batches make an optimizer step."""

    @property
    def ddp(self) -> DistributedDataParallel | None:
        return next((layer for layer in layers_of(self.model) if isinstance(layer, DistributedDataParallel)), None)

    @property
    def rank(self) -> int:
        return dist.get_rank() if is_distributed() else 0

    @property
    def world_size(self) -> int:
        return dist.get_world_size() if is_distributed() else 1

    @property
    def is_last_batch(self) -> bool:
        """Whether the loop ends its epoch after the batch in hand. False if it cannot know beforehand."""
        return False

    @property
    def is_at_batch_limit(self) -> bool:
        """Whether the user's limit on the batches in an epoch is what ends it."""
        return False

    def will_use_gradients(self, *, is_epoch_over: bool = False) -> bool:
        """Whether an update may yet use the gradients that have accumulated. Asked at a save and at an epoch's end."""
        return True

    def counters(self, *, is_epoch_over: bool = False) -> Any:
        """The loop's own progress after the batch in hand, to be kept with the position in the data."""
        return None

    def is_combined(self, batch: Any) -> bool:
        """Whether each item of the batch in hand is a batch from a loader of its own."""
        return False

    def step_name(self, stage: str) -> str:
        """What the user calls the function that runs a batch."""
        return "compute_loss" if stage == "train" else "the evaluated function"

    def obstacle(self, stage: str) -> str | None:
        """Why this loop cannot call a step on micro-batches, if it cannot."""
        return None

    @abstractmethod
    def after_update(self, optimizer: Optimizer | None) -> bool:
        """``optimizer`` has stepped. Returns whether signal handlers may run at once, or wait for the adapter."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """What of the loop's progress the guard's own state has to carry."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def log_metrics(self, metrics: dict[str, float]) -> None:  # noqa: B027
        """Pass the guard's figures for the latest optimizer step to the loop's loggers."""


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The wrappers that DDP, torch.compile and Fabric have put around a module, outermost first, and then that."""
    names = ("module",) if isinstance(model, DistributedDataParallel) else (COMPILED_CHILD, FABRIC_CHILD)
    inner = next((child for name, child in model.named_children() if name in names), None)
    return [model] if inner is None else [model, *layers_of(inner)]
