"""Finding out what the loop has done to the gradients and weights between two calls of the guard."""

import math
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from memguard.execution.optimizer import size_of
from memguard.loop import Loop

#: A tensor, and its count of in-place edits.
_Mark = tuple[weakref.ref[Tensor], int]


class Gradients:
    """What has become of the gradients since the guard's last backward."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        #: Of the gradients that the backward left, and of the weights that it trained.
        self._marks: list[_Mark] | None = None
        self._weight_marks: list[_Mark] = []
        self._were_reduced = False
        self._of_model: list[nn.Parameter] = []

    def refresh(self) -> None:
        """List the model's parameters, which takes too long to do for every question."""
        self._of_model = list(self._loop.model.parameters())

    def note(self) -> None:
        self._marks, self._weight_marks = _marks(self._present().values()), _marks(self._trained())
        ddp = self._loop.ddp
        self._were_reduced = ddp is not None and ddp.require_backward_grad_sync and ddp.process_group.size() > 1

    def forget(self) -> None:
        self._marks, self._weight_marks = None, []

    def close(self) -> None:
        self.forget()
        self._of_model = []

    @property
    def size_bytes(self) -> int:
        return size_of(self._present().values())

    def have_ended(self) -> bool:
        """Whether the accumulation has ended without a step of an optimizer that the guard knows."""
        if self._marks is None:
            return False
        if not self._loop.optimizers and any(map(_was_edited, self._weight_marks)):
            return True
        return not _match(self._marks, self._present().values()) and _largest(self._optimized()) == 0

    def have_overflowed(self) -> bool:
        return self._marks is not None and not math.isfinite(_largest(self._optimized()))

    def are_reproducible(self) -> bool:
        """Whether running the accumulation's batches again on this rank would give the gradients that there are."""
        if self._marks is None or self._were_reduced:
            return False
        return _match(self._marks, self._present().values()) and _match(self._weight_marks, self._trained())

    def copies(self) -> dict[Tensor, Tensor]:
        """What to go back to if the next backward fails half-way."""
        present = self._present()
        is_untouched = self._marks is not None and _match(self._marks, present.values())
        return {p: gradient.clone() for p, gradient in present.items()} if is_untouched or _largest(present) else {}

    def fill_if_missing(self) -> None:
        """A GradScaler refuses to step an optimizer that has no gradient at all."""
        if all(parameter.grad is None for parameter in self._optimized()):
            for parameter in self._optimized():
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None

    def count_unknown(self, loss: Tensor) -> int:
        """How many parameters that ``loss`` trains are in neither the model nor an optimizer."""
        nodes = [loss.grad_fn] if loss.grad_fn else []
        seen = set(nodes)
        for node in nodes:
            children = {child for child, _ in node.next_functions if child is not None} - seen
            seen |= children
            nodes += children
        known = set(map(id, [*self._loop.model.parameters(), *self._parameters()]))
        leaves = (getattr(node, "variable", None) for node in nodes)
        return sum(isinstance(leaf, nn.Parameter) and id(leaf) not in known for leaf in leaves)

    def _optimized(self) -> list[Tensor]:
        groups = (group for optimizer in self._loop.optimizers for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"]] or list(self._of_model)

    def _parameters(self) -> Iterable[Tensor]:
        """All whose gradients a recovery clears. An optimizer that the guard was not given may train some."""
        return {id(parameter): parameter for parameter in (*self._of_model, *self._optimized())}.values()

    def _trained(self) -> list[Tensor]:
        return [p for p in self._parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]

    def _present(self) -> dict[Tensor, Tensor]:
        return {p: gradient for p in self._parameters() if (gradient := p.grad) is not None}


def _marks(tensors: Iterable[Tensor]) -> list[_Mark]:
    return [(weakref.ref(tensor), tensor._version) for tensor in tensors]  # The count has no public reader.


def _was_edited(mark: _Mark) -> bool:
    return (tensor := mark[0]()) is not None and tensor._version != mark[1]


def _match(marks: list[_Mark], tensors: Iterable[Tensor]) -> bool:
    tensors = list(tensors)
    return len(tensors) == len(marks) and all(
        reference() is tensor and version == tensor._version
        for (reference, version), tensor in zip(marks, tensors, strict=True)
    )


def _largest(parameters: Iterable[Tensor]) -> float:
    """Of their gradients. It waits for the device, unless there are none."""
    present = (gradient for parameter in parameters if (gradient := parameter.grad) is not None)
    gradients = [g.coalesce().values() if g.is_sparse else g for g in present]
    return float(torch.nn.utils.get_total_norm([g for g in gradients if g.numel()], norm_type=math.inf))
