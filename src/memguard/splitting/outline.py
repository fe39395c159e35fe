"""An outline of how a batch's losses were put together, which shows cheaply that the loss has changed."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from memguard.splitting.reduction import differ

Outline = frozenset[Hashable]
_MEAN = 1


class Outliner:
    """Outlines the losses of one batch's micro-batches, one after the other. An outline has:

    1. The operations on single numbers that end in the loss, from the reductions on, and their factors' magnitudes.
    2. The autograd functions that are written in Python, anywhere in the graph. Those may change a gradient by the
       batch's statistics in some steps only, as Zipformer's do.
    3. For the last loss, the *uneven* divisors. What a mean divides by should follow its micro-batch's weight, or else
       be the same in all. A rare class's weight breaks that, and so does a row that the loss leaves out.
    """

    def __init__(self, *, counts_tokens: bool) -> None:
        #: The layout has counted the labels, so there is no need to wait for the device's count.
        self._counts_tokens = counts_tokens
        #: By their place in the graph, each with its micro-batch's weight.
        self._divisors: dict[Hashable, list[tuple[Tensor | float, float]]] = defaultdict(list)

    def outline(self, loss: Tensor, weight: float, *, is_last: bool) -> Outline:
        found: set[Hashable] = {type(node).__name__ for node in nodes_of(loss) if isinstance(node, BackwardCFunction)}
        for place, node in enumerate(nodes_of(loss, _is_scalar)):
            scalars = [child for child, _ in node.next_functions if child is not None and _is_scalar(child)]
            found.add((_name(node), tuple(map(_name, scalars)), _magnitude(node)))
            if weight and (divisor := self._divisor(node)) is not None:
                self._divisors[_name(node), place].append((divisor, weight))
        uneven = [place for place, seen in self._divisors.items() if is_last and _is_uneven(seen)]
        return frozenset([*found, *uneven])

    def _divisor(self, node: Any) -> Tensor | float | None:
        if node.name().startswith("MeanBackward"):
            return float(node._saved_self_sym_numel)
        if node.name().startswith("NllLoss") and node._saved_reduction == _MEAN:
            return None if self._counts_tokens and _saved(node, "weight") is None else _saved(node, "total_weight")
        return _saved(node, "other") if node.name() == "DivBackward0" else None


def nodes_of(loss: Tensor, follows: Callable[[Any], bool] = bool) -> list[Any]:
    """The graph of ``loss``, as far as it ``follows`` the nodes."""
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = {None, *nodes}
    for node in nodes:
        for child, _ in node.next_functions:
            if child not in seen and follows(child):
                seen.add(child)
                nodes.append(child)
    return nodes


def _is_scalar(node: Any) -> bool:
    """A tensor of shape (1,) may be the rows of a micro-batch of one. The shapes have no public reader."""
    return any(not result.is_nested_tensor and not result.shape for result in node._input_metadata)


def _name(node: Any) -> object:
    """Each graph that torch.compile makes has a class of its own, and all have one name."""
    return type(node) if node.name() == "CompiledFunctionBackward" else str(node.name())


def _saved(node: Any, name: str) -> Tensor | None:
    """A constant that the node keeps for backward, unless checkpointing would have to compute it again."""
    if getattr(getattr(node, f"_raw_saved_{name}"), "unpack_hook", None) is not None:
        return None
    value: Tensor | None = getattr(node, f"_saved_{name}")
    return None if value is None or value.requires_grad else value


def _number(value: Tensor | float) -> float:
    with torch._C._DisableTorchDispatch():  # A mode would be handed Python's number in place of its tensor.
        return float(value)


def _magnitude(node: Any) -> int | None:
    """Of a term's weight, so that one which grows from nothing is checked again as it comes to matter."""
    factor = _saved(node, "other") if node.name() == "MulBackward0" else None
    is_number = factor is not None and factor.is_cpu and factor.dtype.itemsize == 8
    return math.frexp(abs(_number(factor)) or 1e-300)[1] // 3 if factor is not None and is_number else None


def _is_uneven(seen: list[tuple[Tensor | float, float]]) -> bool:
    divisors = [_number(divisor) for divisor, _ in seen]
    ratios = [divisor / weight for divisor, (_, weight) in zip(divisors, seen, strict=True)]
    return all(differ(values[1:], values[:-1], 1e-4) for values in (divisors, ratios))
