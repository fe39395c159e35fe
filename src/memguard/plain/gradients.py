"""Finding out what the loop has done to the gradients and weights between two calls of the guard."""

import math
import operator
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from memguard.loop import Loop
from memguard.memory.footprint import parameters_of, size_of, versions_of


class _Marks:
    """Some gradients, and their counts of in-place edits. It keeps none of them alive."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._references = list(map(weakref.ref, tensors))
        self._versions = versions_of(tensors)

    def match(self, tensors: list[Tensor]) -> bool:
        return self._versions == versions_of(tensors) and _are_same([ref() for ref in self._references], tensors)


class Gradients:
    """What has become of the gradients since the guard's last backward."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        #: All whose gradients a recovery clears. An optimizer that the guard was not given may train some.
        self.parameters: list[Tensor] = []
        #: Of the gradients that the backward left.
        self._marks: _Marks | None = None
        #: Those that it trained.
        self._weights: list[Tensor] = []
        self._weight_versions: list[int] = []
        self._were_reduced = False

    def refresh(self) -> None:
        """List the parameters, which takes too long to do for every question."""
        self.parameters = parameters_of(self._loop.model, self._loop.optimizers)

    def note(self) -> None:
        self._marks, self._weights = _Marks(self._present()), self._trained()
        self._weight_versions = versions_of(self._weights)
        ddp = self._loop.ddp
        self._were_reduced = ddp is not None and ddp.require_backward_grad_sync and ddp.process_group.size() > 1

    def forget(self) -> None:
        self._marks, self._weights, self._weight_versions = None, [], []

    def close(self) -> None:
        self.forget()
        self.parameters = []

    @property
    def size_bytes(self) -> int:
        return size_of(self._present())

    def have_ended(self) -> bool:
        """Whether the accumulation has ended without a step of an optimizer that the guard knows."""
        if self._marks is None:
            return False
        if not self._loop.optimizers and self._were_weights_edited():
            return True
        return not self._marks.match(self._present()) and _largest(self._optimized()) == 0

    def have_overflowed(self) -> bool:
        return self._marks is not None and not math.isfinite(_largest(self._optimized()))

    def are_reproducible(self) -> bool:
        """Whether running the accumulation's batches again on this rank would give the gradients that there are."""
        if self._marks is None or self._were_reduced or not self._marks.match(self._present()):
            return False
        return _are_same(self._weights, self._trained()) and not self._were_weights_edited()

    def copies(self) -> dict[Tensor, Tensor]:
        """What to go back to if the next backward fails half-way."""
        present = {p: gradient for p in self.parameters if (gradient := p.grad) is not None}
        is_untouched = self._marks is not None and self._marks.match(list(present.values()))
        is_worth_copying = present and (is_untouched or _largest(present))
        return {p: gradient.clone() for p, gradient in present.items()} if is_worth_copying else {}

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
        known = set(map(id, parameters_of(self._loop.model, self._loop.optimizers)))
        leaves = (getattr(node, "variable", None) for node in nodes)
        return sum(isinstance(leaf, nn.Parameter) and id(leaf) not in known for leaf in leaves)

    def _were_weights_edited(self) -> bool:
        return versions_of(self._weights) != self._weight_versions

    def _optimized(self) -> list[Tensor]:
        groups = (group for optimizer in self._loop.optimizers for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"]] or self.parameters

    def _trained(self) -> list[Tensor]:
        return [p for p in self.parameters if p.requires_grad and not nn.parameter.is_lazy(p)]

    def _present(self) -> list[Tensor]:
        return [gradient for p in self.parameters if (gradient := p.grad) is not None]


def _are_same(first: Sequence[Tensor | None], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _largest(parameters: Iterable[Tensor]) -> float:
    """Of their gradients. It waits for the device, unless there are none."""
    present = (gradient for parameter in parameters if (gradient := parameter.grad) is not None)
    gradients = [g.coalesce().values() if g.is_sparse else g for g in present]
    return float(torch.nn.utils.get_total_norm([g for g in gradients if g.numel()], norm_type=math.inf))
