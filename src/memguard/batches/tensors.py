"""Finding, replacing and copying the tensors of a batch of any layout, known or not."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memguard.batches.containers import Kind, children, kind, kind_of, opener_of, rebuild, sequence_like


def tensors_in(batch: Any) -> list[Tensor]:
    """Every tensor in ``batch``, each once, in the order in which ``map_tensors`` meets them."""
    found: list[Tensor] = []
    seen, pending = set(), [batch]
    while pending:
        node = pending.pop()
        node_kind = kind_of(type(node))
        if node_kind is Kind.LEAF or id(node) in seen:
            continue
        seen.add(id(node))
        if node_kind is Kind.TENSOR:
            found.append(node)
        elif node_kind is not Kind.SEQUENCE or not holds_only_leaves(node):
            contents = opener(node) if (opener := opener_of(type(node))) else node
            pending += [*(contents.values() if node_kind in (Kind.MAPPING, Kind.OBJECT) else contents)][::-1]
    return found


def shapes_in(batch: Any) -> list[tuple[int, ...]]:
    return shapes_of(tensors_in(batch))


def shapes_of(tensors: list[Tensor]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors if not tensor.is_nested]


def map_tensors(batch: Any, fn: Callable[[Tensor], Any]) -> Any:
    """``batch`` in new containers of the same classes, with ``fn(tensor)`` in place of each tensor.

    A tensor that the batch holds twice is mapped once, so that the two fields stay one tensor.
    """
    return _map(batch, fn, {}, copies_arrays=False)


def copy_batch(batch: Any) -> Any:
    """A copy that a step may edit in place. What is neither tensor nor array, such as a string or a cut, is shared."""
    return _map(batch, copy_tensor, {}, copies_arrays=True)


def copy_tensor(tensor: Tensor) -> Tensor:
    """An expanded tensor, or any other whose elements share memory, stays as small as it is."""
    source = tensor.detach() if tensor.requires_grad else tensor
    may_overlap = source.layout is torch.strided and not source.is_nested and not source.is_contiguous()
    if may_overlap and (span := _span(source)) < source.numel():
        twin = source.as_strided((span,), (1,)).clone().as_strided(source.shape, source.stride()).detach()
    else:
        twin = source.clone()
    return twin.requires_grad_() if tensor.requires_grad else twin


def holds_only_leaves(items: Any) -> bool:
    """A shortcut for long lists of strings, numbers or cuts, which looks at each class once."""
    kinds = list(map(kind_of, set(map(type, items))))
    return kinds.count(Kind.LEAF) == len(kinds)


def _span(tensor: Tensor) -> int:
    """How many places of its storage lie between its first element and its last."""
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _map(node: Any, fn: Callable[[Tensor], Any], done: dict[int, Any], *, copies_arrays: bool) -> Any:
    node_kind = kind(node)
    if node_kind is Kind.LEAF:
        return node.copy() if copies_arrays and isinstance(node, np.ndarray) else node
    if id(node) not in done:
        # A reference back to a container that is still being copied keeps pointing at the original.
        done[id(node)] = node
        if node_kind is Kind.TENSOR:
            done[id(node)] = fn(node)
        elif node_kind is Kind.SEQUENCE and holds_only_leaves(node) and np.ndarray not in map(type, node):
            done[id(node)] = sequence_like(node, node)
        elif node_kind is not Kind.OBJECT or tensors_in(node):
            done[id(node)] = rebuild(
                node, {key: _map(child, fn, done, copies_arrays=copies_arrays) for key, child in children(node)}
            )
    return done[id(node)]
