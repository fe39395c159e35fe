"""A loop that the user writes. It tells the guard nothing, so its facts are found out by watching."""

import gc
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from memguard.batches.tensors import shapes_in
from memguard.execution.adapter import Result, StepAdapter
from memguard.execution.updates import innermost
from memguard.loop import Loop
from memguard.steering.channel import Arrival

_HELD_BATCHES = 16


@dataclass(frozen=True)
class StepResult:
    """What ``Guard.backward`` returns: the whole batch's loss, detached, and what else ``compute_loss`` returned."""

    loss: Tensor
    outputs: Any = None


class PlainLoop(Loop):
    def __init__(self, model: nn.Module, optimizer: Any, backward: Callable[[Tensor], Any] | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}. Give the torch module, wrapped or not.")
        optimizers = (
            [] if optimizer is None else list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        )
        for candidate in optimizers:
            if not hasattr(getattr(candidate, "optimizer", candidate), "param_groups"):
                raise TypeError(f"optimizer is a {type(candidate).__name__}. Give an optimizer, or a list of them.")
        if backward is not None and not callable(backward):
            raise TypeError(f"backward={backward!r} is not accepted. Give a function that takes the loss.")
        self.backward = backward
        self.batches = FetchedBatches()
        self.gradients = Gradients(self)
        #: Within the epoch.
        self.batch_idx = 0
        self._model, self._optimizers = model, optimizers
        #: The optimizers that have yet to use this step's gradients.
        self._waiting: list[Optimizer] = []
        self._step = self._epoch = self._batches_since_update = self._most_batches = 0

    @property
    def model(self) -> nn.Module:
        return self._model

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return [innermost(optimizer) for optimizer in self._optimizers]

    @cached_property
    def ddp(self) -> DistributedDataParallel | None:
        """The user may have given the module and kept its wrapper, to which it has no reference."""
        if (ddp := super().ddp) is not None or not dist.is_initialized():
            return ddp
        wrappers = (item for item in gc.get_objects() if issubclass(type(item), DistributedDataParallel))
        return next((ddp for ddp in wrappers if self.module in (ddp.module, *ddp.module.children())), None)

    @property
    def step(self) -> int:
        return self._step

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def accumulation(self) -> int:
        return max(self._most_batches, 1)

    def begin_batch(self, arrival: Arrival) -> None:
        self._epoch = arrival.info.cursor.epoch if arrival.info else self._epoch
        self._batches_since_update += 1
        self._most_batches = max(self._most_batches, self._batches_since_update)

    def end_epoch(self) -> None:
        self._epoch, self.batch_idx = self._epoch + 1, 0

    def after_update(self, optimizer: Optimizer | None) -> bool:
        if self._batches_since_update:
            self._step, self._batches_since_update = self._step + 1, 0
            self._waiting = [other for other in self.optimizers if _has_gradients(other)]
        self._waiting = [other for other in self._waiting if other is not optimizer]
        self.gradients.forget()
        return not self._waiting

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "epoch": self._epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step, self._epoch = state.get("step", 0), state.get("epoch", 0)


class Gradients:
    """What has become of the gradients since the guard's last backward."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        #: Each gradient that the backward left, and its count of in-place edits.
        self._marks: list[tuple[weakref.ref[Tensor], int]] | None = None
        self._were_reduced = False

    def note(self) -> None:
        # The count has no public reader.
        self._marks = [(weakref.ref(gradient), gradient._version) for gradient in self._present().values()]
        ddp = self._loop.ddp
        self._were_reduced = ddp is not None and ddp.require_backward_grad_sync and ddp.process_group.size() > 1

    def forget(self) -> None:
        self._marks = None

    def were_cleared(self) -> bool:
        """Without an optimizer's step, as when a GradScaler skips one."""
        return self._marks is not None and not self._are_untouched() and self._are_zero()

    def are_reproducible(self) -> bool:
        """Whether running the accumulation's batches again on this rank would give the gradients that there are."""
        return self._marks is not None and not self._were_reduced and self._are_untouched()

    def copies(self) -> dict[Tensor, Tensor]:
        """What to go back to if the next backward fails half-way."""
        return {} if self._are_zero() else {p: gradient.clone() for p, gradient in self._present().items()}

    def fill_if_missing(self) -> None:
        """A GradScaler refuses to step an optimizer that has no gradient at all."""
        if not self._present():
            for parameter in self._parameters():
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None

    def _parameters(self) -> list[Tensor]:
        optimized = [
            p for optimizer in self._loop.optimizers for group in optimizer.param_groups for p in group["params"]
        ]
        return optimized or list(self._loop.model.parameters())

    def _present(self) -> dict[Tensor, Tensor]:
        return {p: gradient for p in self._parameters() if (gradient := p.grad) is not None}

    def _are_untouched(self) -> bool:
        gradients = self._present().values()
        return len(gradients) == len(self._marks or ()) and all(
            reference() is gradient and version == gradient._version
            for (reference, version), gradient in zip(self._marks or (), gradients, strict=True)
        )

    def _are_zero(self) -> bool:
        """It waits for the device, but only after ``zero_grad(set_to_none=False)`` or an edit of the gradients."""
        gradients = [g.coalesce().values() if g.is_sparse else g for g in self._present().values()]
        return not gradients or not torch.nn.utils.get_total_norm(gradients, norm_type=1)


class FetchedBatches:
    """The batches that the loop has fetched and not yet trained. It may prefetch some, and pass over others."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Arrival, list[tuple[int, ...]]]] = deque()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, arrival: Arrival) -> None:
        self._waiting.append((arrival, shapes_in(arrival.batch)))
        if len(self._waiting) > _HELD_BATCHES:
            old, shapes = self._waiting[-1 - _HELD_BATCHES]
            self._waiting[-1 - _HELD_BATCHES] = replace(old, batch=None), shapes

    def take(self, batch: Any) -> tuple[list[Arrival], Arrival]:
        """Those that were passed over, and the one that ``batch`` is or was made from.

        In doubt it is the oldest, so that a checkpoint never counts a batch that was not trained.
        """
        if not self._waiting:
            return [], Arrival()
        matches = [index for index, (arrival, _) in enumerate(self._waiting) if arrival.batch is batch]
        if not matches and len(self._waiting) > 1:
            shapes = shapes_in(batch)
            matches = [index for index, (_, known) in enumerate(self._waiting) if shapes and set(shapes) <= set(known)]
            sizes = [
                (index, arrival.info and len(arrival.info.ids)) for index, (arrival, _) in enumerate(self._waiting)
            ]
            matches += [index for index, size in sizes if shapes and shapes[0][:1] == (size,)]
        *passed_over, taken = (self._waiting.popleft()[0] for _ in range(matches[0] + 1 if matches else 1))
        return passed_over, taken

    def drain(self) -> list[Arrival]:
        return [self._waiting.popleft()[0] for _ in range(len(self._waiting))]


class LossStep(StepAdapter):
    def __init__(self, compute_loss: Callable[[Any], Any], backward: Callable[[Tensor], Any] | None) -> None:
        self._compute_loss, self._backward = compute_loss, backward

    def forward(self, batch: Any) -> Result:
        returned = self._compute_loss(batch)
        loss, outputs = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, None)
        if loss is not None and not (isinstance(loss, Tensor) and loss.numel() == 1):
            what = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise TypeError(f"compute_loss returned {what}. It must return a scalar tensor, or (loss, outputs).")
        return Result(outputs, loss)

    def backward(self, loss: Tensor) -> None:
        (self._backward or Tensor.backward)(loss)


class EvaluationStep(StepAdapter):
    has_backward = False

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def forward(self, batch: Any) -> Result:
        outputs = self._function(batch)
        first = outputs[0] if isinstance(outputs, tuple) and outputs else outputs
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else first
        is_loss = isinstance(loss, Tensor) and loss.ndim == 0 and loss.is_floating_point()
        return Result(outputs, loss if is_loss else None)


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for group in optimizer.param_groups for parameter in group["params"])
