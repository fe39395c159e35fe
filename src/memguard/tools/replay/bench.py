"""What a replay needs of a model: a place in which its step can be run as often as is needed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memguard.adapters.plain.loop import PlainLoop
from memguard.adapters.plain.steps import InferenceStep, LossStep
from memguard.batches.tensors import map_tensors
from memguard.errors import MemGuardError
from memguard.formats.incident import Incident
from memguard.memory.choose import default_device

_AUTOCASTS = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class ReplayError(MemGuardError):
    """The dump cannot be run through this model."""

    @classmethod
    def of_factory(cls, returned: object) -> "ReplayError":
        kinds = ", ".join(type(item).__name__ for item in (returned if isinstance(returned, tuple) else [returned]))
        return cls(
            f"the factory returned {f'({kinds})' if isinstance(returned, tuple) else f'a {kinds}'}. It must return a "
            "LightningModule, (model, compute_loss) or (model, compute_loss, optimizer)."
        )


class Bench(ABC):
    #: The last step's gradients are cleared only after the next forward.
    clears_gradients_late = False

    def __init__(self, module: Any, incident: Incident) -> None:
        self.module, self.device, self._incident = module, default_device(), incident

    @property
    @abstractmethod
    def optimizers(self) -> Sequence[Optimizer]: ...

    @abstractmethod
    def run(self, batch: Any, work: Callable[[], None]) -> None:
        """Call ``work`` where the loop would run the step for ``batch``. The other methods are for ``work``."""

    @abstractmethod
    def forward(self, batch: Any) -> Tensor | None:
        """Returns the loss, if a backward is to follow."""

    def to_device(self, batch: Any) -> Any:
        return map_tensors(batch, lambda tensor: tensor.to(self.device))

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def update(self, optimizer: Optimizer) -> None:
        optimizer.step()


class PlainBench(Bench):
    """For ``(model, compute_loss)``, and perhaps an optimizer or a list of them, as ``Guard`` takes them."""

    def __init__(self, parts: tuple[Any, ...], incident: Incident, precision: str) -> None:
        if len(parts) not in (2, 3) or not isinstance(parts[0], nn.Module) or not callable(parts[1]):
            raise ReplayError.of_factory(parts)
        if precision not in (*_AUTOCASTS, "32-true", incident.precision):
            raise ReplayError(
                f"--precision {precision} is not accepted for (model, compute_loss). Give 32-true, 16-mixed or "
                "bf16-mixed, or cast the model in the factory."
            )
        model, compute_loss, *optimizer = parts
        super().__init__(model, incident)
        try:
            self._optimizers = PlainLoop(model, next(iter(optimizer), None)).optimizers
        except TypeError as error:
            raise ReplayError(f"the factory's {error}") from None
        self._trains, self._dtype = incident.stage == "train", _AUTOCASTS.get(precision)
        self._step = LossStep(compute_loss, None) if self._trains else InferenceStep(compute_loss)

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self._optimizers

    def run(self, batch: Any, work: Callable[[], None]) -> None:
        self.module.to(self.device).train(self._trains)
        with torch.set_grad_enabled(self._trains):
            work()

    def forward(self, batch: Any) -> Tensor | None:
        with torch.autocast(self.device.type, self._dtype, enabled=self._dtype is not None):
            loss = self._step.run(batch, lambda _: None).loss
        return loss if self._trains else None
