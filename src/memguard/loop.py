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

# Where torch.compile, Fabric and DDP keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_forward_module", "module")


class Loop(ABC):
    """The facts are read when they are needed, so an adapter answers from its framework's current state."""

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
    def module(self) -> nn.Module:
        """The model without its wrappers."""
        return self._wrappers()[-1]

    @property
    def ddp(self) -> DistributedDataParallel | None:
        return next((layer for layer in self._wrappers() if isinstance(layer, DistributedDataParallel)), None)

    @property
    def opaque(self) -> tuple[type, ...]:
        """Classes of the loop's own that the model may refer to, and whose state is none of the model's."""
        return ()

    @property
    def device(self) -> torch.device:
        devices = [parameter.device for parameter in self.model.parameters()]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    @property
    def rank(self) -> int:
        return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0

    @property
    def world_size(self) -> int:
        return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1

    @property
    def root_dir(self) -> Path:
        """The default ``dump_dir`` is ``memguard`` in this folder."""
        return Path()

    @property
    def precision(self) -> str:
        """In Lightning's words, such as ``"bf16-mixed"``."""
        return "32-true"

    @property
    def accumulation(self) -> int:
        """How many batches make an optimizer step."""
        return 1

    @property
    def is_last_batch(self) -> bool:
        """Whether the loop ends its epoch after the batch in hand. False if it cannot know beforehand."""
        return False

    @property
    def is_at_batch_limit(self) -> bool:
        """Whether the user's limit on the batches in an epoch is what ends it."""
        return False

    @property
    def has_one_epoch(self) -> bool:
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

    def after_update(self, optimizer: Optimizer | None) -> bool:
        """``optimizer`` has stepped. Returns whether signal handlers may run at once, or wait for the adapter."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """What of the loop's progress the guard's own state has to carry."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass

    def log_metrics(self, metrics: dict[str, float]) -> None:  # noqa: B027
        """Pass the guard's figures for the latest optimizer step to the loop's loggers."""

    def _wrappers(self) -> list[nn.Module]:
        layers = [self.model]
        while True:
            outer = layers[-1]
            children = dict(outer.named_children())
            names = _WRAPPED if isinstance(outer, DistributedDataParallel) else _WRAPPED[:-1]
            inner = next((children[name] for name in names if name in children), None)
            if inner is None:
                return layers
            layers.append(inner)
