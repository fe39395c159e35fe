"""The user's functions as steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from memguard.splitting.step import Result, StepAdapter


@dataclass(frozen=True)
class StepResult:
    """What ``Guard.backward`` returns: the whole batch's loss, detached, and what else ``compute_loss`` returned."""

    loss: Tensor
    outputs: Any = None


class LossStep(StepAdapter):
    """``compute_loss``, and then the loop's own ``backward`` if it has one."""

    def __init__(self, compute_loss: Callable[[Any], Any], backward: Callable[[Tensor], Any] | None) -> None:
        self._compute_loss, self._backward = compute_loss, backward

    def run(self, batch: Any, backward: Callable[[Tensor | None], None]) -> Result:
        returned = self._compute_loss(batch)
        loss, outputs = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, None)
        if loss is not None and not (isinstance(loss, Tensor) and loss.numel() == 1):
            what = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise TypeError(f"compute_loss returned {what}. It must return a scalar tensor, or (loss, outputs).")
        backward(loss)
        return Result(outputs, loss)

    def skip(self, module: nn.Module) -> Result:
        return super().skip(module) if self._backward else Result(None, torch.zeros(()))

    def backward(self, loss: Tensor) -> None:
        (self._backward or Tensor.backward)(loss)

    trial_backward = backward  # Fabric refuses any other.


class InferenceStep(StepAdapter):
    """The function that ``Guard.evaluate`` is given."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def run(self, batch: Any, backward: Callable[[Tensor | None], None]) -> Result:
        outputs = self._function(batch)
        backward(None)
        return Result(outputs)
