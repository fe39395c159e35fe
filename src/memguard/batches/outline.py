"""A batch's structure in one line, with none of its contents."""

from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from memguard.batches.containers import Kind, children, kind

_MAX_DEPTH = 6
_MAX_FIELDS = 24
_MAX_POSITIONS = 8


def outline(batch: Any) -> str:
    """Classes, keys, dtypes and shapes, such as ``{inputs: float32[4, 300, 80], text: list[4 x str]}``."""
    return _outline(batch, _MAX_DEPTH)


def _outline(node: Any, depth: int) -> str:
    name, node_kind = type(node).__name__, kind(node)
    if isinstance(node, Tensor) and node.is_nested:
        return f"nested {str(node.dtype).removeprefix('torch.')}[{node.size(0)}, ...]"
    if isinstance(node, Tensor):
        return f"{str(node.dtype).removeprefix('torch.')}{list(node.shape)}"
    if isinstance(node, np.ndarray):
        return f"numpy {node.dtype.name}{list(node.shape)}"
    if node_kind is Kind.LEAF or depth == 0:
        return "None" if node is None else name
    if node_kind is Kind.SEQUENCE:
        items = [_outline(item, depth - 1) for item in islice(node, _MAX_POSITIONS)]
        if len(node) > _MAX_POSITIONS or (len(node) > 1 and len(set(items)) == 1):
            return f"{name}[{len(node)} x {items[0]}{'' if len(set(items)) == 1 else ', ...'}]"
        return f"{name}[{', '.join(items)}]"
    pairs = list(children(node))
    fields = [f"{_key(key)}: {_outline(value, depth - 1)}" for key, value in pairs[:_MAX_FIELDS]]
    if len(pairs) > _MAX_FIELDS:
        fields.append(f"and {len(pairs) - _MAX_FIELDS} more")
    return f"{'' if type(node) is dict else name}{{{', '.join(fields)}}}"


def _key(key: object) -> str:
    # A key that does not look like a field's name may be contents: a transcript, a path, an utterance id.
    return key if isinstance(key, str) and key.isidentifier() else f"<{type(key).__name__}>"
