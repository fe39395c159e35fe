"""What the executor asks of a training loop for one batch, and what it gets back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from memguard.batches.tensors import map_tensors


@dataclass(frozen=True)
class Result:
    """What running a batch or a micro-batch gave."""

    outputs: Any
    #: The loss that was differentiated, if there is one. It is the step's own loss divided by ``accumulation``.
    loss: Tensor | None = None
    accumulation: int = 1
    #: What the step logged, in the adapter's own form.
    logs: list[Any] = field(default_factory=list)
    #: The rows of the batch that a micro-batch held, and the factor by which its loss counts.
    rows: tuple[int, ...] = ()
    weight: float = 1.0
    #: The like factor for each other value whose reduction is known.
    value_weights: dict[str, float] = field(default_factory=dict)
    #: By ``id``, the devices of the output tensors that wait on the host.
    devices: dict[int, torch.device] = field(default_factory=dict)

    def detached(self) -> "Result":
        loss = None if self.loss is None else self.loss.detach()
        return replace(self, outputs=map_tensors(self.outputs, Tensor.detach), loss=loss)


class StepAdapter(ABC):
    """One batch's step in parts that can be run more than once."""

    has_backward = True
    #: ``run`` has the user's code after its backward, which may clip or scale the gradients.
    goes_on_after_backward = False
    #: ``zero_grad`` left gradients of earlier batches, which the guard cannot compute again.
    has_kept_gradients = False

    @abstractmethod
    def forward(self, batch: Any) -> Result: ...

    def run(self, batch: Any, backward: Callable[[Tensor | None], None]) -> Result:
        """Run the step, calling ``backward(loss)`` where the loop would run backward."""
        result = self.forward(batch)
        backward(result.loss)
        return result

    def run_once(self, batch: Any, on_backward: Callable[[], None] = lambda: None) -> Result:
        """The step as it is without a guard."""

        def backward(loss: Tensor | None) -> None:
            self.zero_grad()
            if loss is not None:
                on_backward()
                self.backward(self.before_backward(loss))

        return self.run(batch, backward) if self.has_backward else self.forward(batch)

    def zero_grad(self) -> None:  # noqa: B027
        """For a loop that clears gradients between forward and backward. A second call must do nothing."""

    def before_backward(self, loss: Tensor) -> Tensor:
        """Run the loop's hooks, and return the loss to differentiate."""
        return loss

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def trial_backward(self, loss: Tensor) -> None:
        """For the gradient check, so without the loop's hooks."""
        loss.backward()

    def logged_values(self, result: Result) -> dict[str, Any]:
        """What ``result.logs`` hold, by name."""
        return {}

    def publish_logs(self, results: Sequence[Result], *, is_split: bool) -> None:  # noqa: B027
        """The batch has run: log, once, what its micro-batches logged. With no results, all of it was skipped."""
