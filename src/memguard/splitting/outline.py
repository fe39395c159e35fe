"""An outline of how a loss was put together from its terms, which shows cheaply that the loss has changed."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

Outline = frozenset[Hashable]
#: In the outline of a mean that divides by its rows' class weights. Only a batch with unlike classes would show that.
CLASS_WEIGHTS = "class weights"
_MEAN = 1


def outline_of(loss: Tensor) -> Outline:
    """The operations on single numbers that end in ``loss``, from the reductions on, and their factors' magnitudes.

    It also has the autograd functions that are written in Python, anywhere in the graph. Those may change a gradient by
    the batch's statistics in some steps only, as Zipformer's do.
    """
    found: set[Hashable] = {type(node).__name__ for node in nodes_of(loss) if isinstance(node, BackwardCFunction)}
    for node in nodes_of(loss, _is_scalar):
        scalars = [child for child, _ in node.next_functions if child is not None and _is_scalar(child)]
        found.add((_name(node), tuple(map(_name, scalars)), _magnitude(node)))
        if node.name().startswith("NllLoss") and node._saved_reduction == _MEAN and node._saved_weight is not None:
            found.add(CLASS_WEIGHTS)
    return frozenset(found)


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


def _magnitude(node: Any) -> int | None:
    """Of a term's weight, so that one which grows from nothing is checked again as it comes to matter."""
    if node.name() != "MulBackward0" or getattr(node._raw_saved_other, "unpack_hook", None) is not None:
        return None
    factor = node._saved_other
    is_number = factor is not None and factor.is_cpu and not factor.requires_grad and factor.dtype.itemsize == 8
    if not is_number:
        return None
    with torch._C._DisableTorchDispatch():  # A mode would be handed Python's number in place of its tensor.
        return math.frexp(abs(float(factor)) or 1e-300)[1] // 3
