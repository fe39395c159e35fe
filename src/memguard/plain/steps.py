"""The user's functions as steps that can be run again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from memguard.splitting.adapter import Result, StepAdapter


@dataclass(frozen=True)
class StepResult:
    """What ``Guard.backward`` returns: the whole batch's loss, detached, and what else ``compute_loss`` returned."""

    loss: Tensor
    outputs: Any = None


class LossStep(StepAdapter):
    def __init__(
        self,
        compute_loss: Callable[[Any], Any],
        backward: Callable[[Tensor], Any] | None,
        on_loss: Callable[[Tensor | None], None] = lambda _: None,
    ) -> None:
        self._compute_loss, self._backward, self._on_loss = compute_loss, backward, on_loss

    def forward(self, batch: Any) -> Result:
        # Inside an autocast around the call, a trial run would leave casts of the weights that have no gradient.
        torch.clear_autocast_cache()
        returned = self._compute_loss(batch)
        loss, outputs = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, None)
        if loss is not None and not (isinstance(loss, Tensor) and loss.numel() == 1):
            what = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise TypeError(f"compute_loss returned {what}. It must return a scalar tensor, or (loss, outputs).")
        self._on_loss(loss)
        return Result(outputs, loss)

    def backward(self, loss: Tensor) -> None:
        (self._backward or Tensor.backward)(loss)

    def trial_backward(self, loss: Tensor) -> None:
        self.backward(loss)  # Fabric refuses any other.


class InferenceStep(StepAdapter):
    has_backward = False

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def forward(self, batch: Any) -> Result:
        outputs = self._function(batch)
        first = outputs[0] if isinstance(outputs, tuple) and outputs else outputs
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else first
        is_loss = isinstance(loss, Tensor) and loss.ndim == 0 and loss.is_floating_point()
        return Result(outputs, loss if is_loss else None)
