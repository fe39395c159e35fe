"""The transcripts and cuts of a dump's rows, read from the stored batch so that Lhotse need not be imported."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from memguard.batches.stored import from_plain
from memguard.formats.dump import Dump

_TEXT_NAME = re.compile(r"text|transcri|sentence|words|wrd", re.IGNORECASE)


def transcripts_of(dump: Dump) -> dict[int, str]:
    """By row. A row of several supervisions has their texts joined."""
    texts = _by_row(dump, lambda name, item: isinstance(item, str) and bool(_TEXT_NAME.search(name)))
    if not texts:
        texts = {row: list(_supervision_texts(cuts[0])) for row, cuts in _by_row(dump, _is_cut).items()}
    return {row: " ".join(parts) for row, parts in texts.items() if parts}


def cuts_of(dump: Dump, rows: tuple[int, ...]) -> list[Any]:
    """The Lhotse cuts of those of ``rows`` that have one."""
    cuts = _by_row(dump, _is_cut)
    return [from_plain(cuts[row][0]) for row in rows if row in cuts]


def _by_row(dump: Dump, is_wanted: Callable[[str, Any], bool]) -> dict[int, list[Any]]:
    """The first list of wanted items that can be matched to the batch's rows."""
    for name, items, owners in _lists(dump.stored_batch, "", None):
        rows = range(len(dump.incident.examples)) if owners is None else owners
        if items and len(items) == len(rows) and all(is_wanted(name, item) for item in items):
            found = defaultdict(list)
            for row, item in zip(rows, items, strict=True):
                found[row].append(item)
            return found
    return {}


def _lists(node: Any, name: str, owners: list[int] | None) -> Iterator[tuple[str, list[Any], list[int] | None]]:
    """Each list outside the cuts, with its field's name and, among K2 supervisions, the row of each item."""
    body = _body(node)
    if isinstance(body, list):
        yield name, body, owners
        for item in body:
            yield from _lists(item, name, None)
    elif isinstance(body, dict) and not _is_cut(name, node):
        index = body.get("sequence_idx")
        owners = index.tolist() if isinstance(index, Tensor) and index.ndim == 1 else None
        for key, value in body.items():
            yield from _lists(value, str(key), owners)


def _supervision_texts(node: Any) -> Iterator[str]:
    """A mixed cut keeps its supervisions in its tracks' cuts."""
    body = _body(node)
    if isinstance(body, list):
        for item in body:
            yield from _supervision_texts(item)
    elif isinstance(body, dict):
        if isinstance(body.get("text"), str):
            yield body["text"]
        yield from _supervision_texts([body.get(key) for key in ("supervisions", "tracks", "cut")])


def _body(node: Any) -> Any:
    """A stored record ends in its items or fields."""
    return node[-1] if isinstance(node, tuple) and node else node


def _is_cut(_: str, node: Any) -> bool:
    is_object = isinstance(node, tuple) and len(node) == 3 and node[0] == "object"
    return is_object and re.fullmatch(r"lhotse\.cut\.\w+:\w+Cut", str(node[1])) is not None
