"""Going on from a place in Lhotse 2's indexed manifests, without reading up to it."""

import ast
import base64
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from memguard.planning.cursor import Bookmark

_EVERY = 4096


def read_with_bookmarks(select: Callable[[Any], Iterable[Any]], start: Bookmark | None, root: Any) -> Iterator[Any]:
    """``select(root)`` from ``start`` on, with a bookmark now and then if ``root`` can restore one at once."""
    position, has_state = 0, getattr(root, "is_indexed", False)
    if start is not None:
        root.load_state_dict(ast.literal_eval(zlib.decompress(base64.b64decode(start.state)).decode()))
        position = start.position
        yield start
    for item in select(root):
        yield item
        position += 1
        if has_state and position % _EVERY == 0:
            try:
                state = repr(_without_stale_parts(root.state_dict()))
            except (NotImplementedError, RuntimeError):  # One of the layers keeps no state.
                has_state = False
            else:
                yield Bookmark(position, base64.b64encode(zlib.compress(state.encode(), 1)).decode())


def _without_stale_parts(state: Any) -> Any:
    """A chain also saves where its later parts ended in its last pass, and restoring that would skip them."""
    if not isinstance(state, dict):
        return state
    state = {key: _without_stale_parts(value) for key, value in state.items()}
    if "inner_states" in state:
        parts = state["inner_states"] = list(map(_without_stale_parts, state["inner_states"]))
        if "current_iter_idx" in state:
            for later in (state.get("iter_order") or range(len(parts)))[state["current_iter_idx"] + 1 :]:
                parts[later] = None
    return state
