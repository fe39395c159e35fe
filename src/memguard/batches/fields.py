"""A batch as a flat list of fields, and what their names and sizes say of their roles.

Nothing here reads a tensor on a device. The registry remembers signatures by how sizes compare with each other and
with the constants below, so a new rule that looks at sizes has to be entered there too.
"""

import re
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from memguard.batches.layout import unknown_layout
from memguard.batches.ragged import Listed, Packed, PaddedData, Ragged, is_cut_set
from memguard.batches.tensors import Kind, children, copy_batch, kind, kind_of, rebuild, tensors_in
from memguard.private.speechbrain import BOOKKEEPING_PREFIX

#: The keys, indices and attribute names that lead from a batch to one of its fields.
Path = tuple[Any, ...]

IGNORED_LABEL = -100
# A row of floats at least this long is taken for a waveform, and a shorter one for a vector of features.
SHORTEST_WAVEFORM = 1000
MOST_CHANNELS = 8
USUAL_FEATURE_SIZES = frozenset({1, 13, 23, 39, 40, 64, 80, 83, 128, 160, 161, 201, 256, 257, 512, 513, 768, 1024})
_MAX_DEPTH = 16

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_SYNONYMS = {"length": "len", "feature": "feat", "padding": "pad", "padded": "pad", "attn": "attention", "n": "num"}
_ABOUT_PADDING = frozenset({"len", "num", "mask", "attention", "pad", "key"})
_COUNTED = frozenset({"frame", "sample", "token"})
_AUDIO = frozenset({"audio", "wav", "wave", "waveform", "sig", "signal", "speech", "source", "value", "sample"})
_FEATURES = frozenset({"feat", "fbank", "mel", "mfcc", "spec", "spectrogram"})
_TARGETS = frozenset({"label", "target", "tgt", "y"})
_CLASSES = frozenset({"label", "class", "target", "speaker", "spk", "lang", "language", "id", "idx", "index", "start"})
_OWNERS = frozenset({"id", "utt", "utterance", "cut", "sample", "example", "audio", "recording", "segment"})


@dataclass(frozen=True)
class Name:
    """The words of a field's path, in lower case and in the singular."""

    words: frozenset[str]
    #: The words that say which data is meant: ``audio`` for ``audio``, ``audio_lens`` and ``audio_mask`` alike.
    stem: frozenset[str]
    is_length: bool
    is_mask: bool
    #: Masks, positions and token types lie along another field and have no length of their own.
    is_companion: bool
    is_audio: bool
    is_input: bool
    is_target: bool
    is_class: bool
    is_text: bool
    is_id: bool


@lru_cache(maxsize=4096)
def name_of(path: Path) -> Name:
    parts = [_words(key) for key in path if isinstance(key, str)]
    words, own = frozenset().union(*parts), parts[-1] if parts else frozenset()
    is_length = "len" in own or ("num" in own and bool(own & _COUNTED))
    return Name(
        words=words,
        stem=words - _ABOUT_PADDING,
        is_length=is_length,
        is_mask="mask" in own,
        is_companion=bool(own & {"mask", "position"}) or own >= {"token", "type"},
        is_audio=bool(own & _AUDIO),
        is_input=bool(own & (_AUDIO | _FEATURES | {"input", "src", "x"})) and "decoder" not in own,
        is_target=bool(own & _TARGETS),
        is_class=bool(own & _CLASSES) and not is_length and "size" not in own and isinstance(path[-1], str),
        is_text=bool(own & {"text", "transcript", "transcription", "sentence", "wrd"}),
        is_id=bool(own & {"id", "uttid", "uid", "key", "utt"}) and own <= _OWNERS | {"uttid", "uid", "key"},
    )


def _words(key: str) -> frozenset[str]:
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(key)):
        singular = word[:-1] if len(word) > 1 and word.endswith("s") and not word.endswith("ss") else word
        if joined := re.fullmatch(r"(.|seq|feat|wav)(len)|(n)(token|sentence|frame|sample)", singular):
            words += filter(None, joined.groups())
        else:
            words.append(singular)
    return frozenset(_SYNONYMS.get(word, word) for word in words)


def format_path(path: Path) -> str:
    """``path`` for a message."""
    return "batch" + "".join(f"[{key!r}]" for key in path)


class Field:
    """A tensor or array of one or more axes, or a ragged field. ``data`` is ``value`` in the form that is measured."""

    def __init__(self, path: Path, value: Any, data: Any) -> None:
        self.path, self.value, self.data = path, value, data
        self.name = name_of(path)
        self.shape: tuple[int, ...] = data.shape
        self.is_ragged = isinstance(data, Ragged)
        self.is_integer = not (data.dtype.is_floating_point or data.dtype.is_complex or data.dtype is torch.bool)
        self.is_companion = self.name.is_companion or data.dtype is torch.bool


def main_input(sequences: list[Field]) -> Field:
    """Audio comes before text, an input before a target, and a mixture before its sources. Then, the first."""

    def rank(field: Field) -> tuple[bool, ...]:
        looks_like_audio = field.name.is_input or len(field.shape) > 2 or max(field.shape) >= SHORTEST_WAVEFORM
        is_audio = looks_like_audio and not (field.is_integer or field.name.is_target)
        return is_audio, "mixture" in field.name.words, field.name.is_input, not field.name.is_target

    return max(sequences, key=rank)


def unit_of(field: Field) -> str:
    if field.is_integer and field.data.dtype is not torch.int16:
        return "tokens"
    shape = field.shape
    if field.name.words & {"feat", "fbank", "mel"} and len(shape) > 2:
        return "frames"
    if len(shape) > 2:
        has_channels = min(shape[1:]) <= MOST_CHANNELS
        return "samples" if has_channels and max(shape) >= SHORTEST_WAVEFORM else "frames"
    return "samples" if field.name.is_audio or max(shape) >= SHORTEST_WAVEFORM else "frames"


def likely_time_axis(field: Field, axes: Sequence[int]) -> int:
    """The one of ``axes`` that is time, going by sizes alone: the first, unless it looks like features or channels."""
    longest = max(axes, key=field.shape.__getitem__)
    first, most = field.shape[axes[0]], field.shape[longest]
    leads = first in USUAL_FEATURE_SIZES or (first <= MOST_CHANNELS and most >= SHORTEST_WAVEFORM)
    return longest if leads and most not in USUAL_FEATURE_SIZES else axes[0]


class Fields:
    """The tensors, lists and numbers of a batch, and its number of rows, unless a layout gives that as ``size``."""

    def __init__(self, batch: Any, size: int | None = None) -> None:
        self.batch = batch
        self.arrays: list[Field] = []
        #: Lists with an item for each row.
        self.lists: dict[Path, Any] = {}
        self.numbers: dict[Path, Any] = {}
        #: Why the batch can be measured but not split.
        self.ambiguities: list[str] = []
        #: These wait for the number of rows, which tells whether they have rows.
        self._undecided: list[tuple[Path, Any]] = []
        self._objects: list[tuple[Path, Any]] = []
        self._add((), batch)
        if size is None and not self.arrays:
            self._classify_lists_without_tensors()
        self.size = self._count_rows() if size is None else size
        while self._undecided or self._objects:
            if self._undecided:
                self._classify_list(*self._undecided.pop(0))
            else:
                self._classify_object(*self._objects.pop(0))

    def replace(self, values: Mapping[Path, Any]) -> Any:
        """A copy of the batch with ``values`` at their paths."""
        parents = {path[:depth] for path in values for depth in range(len(path))}
        return _build((), self.batch, values, parents)

    def _add(self, path: Path, node: Any) -> None:
        node_kind = kind(node)
        if isinstance(node, Ragged):  # A layout has said where its rows lie.
            self.arrays.append(Field(path, node, node))
        elif isinstance(node, PackedSequence):
            self.arrays.append(Field(path, node, Packed(node)))
        elif node_kind is Kind.NAMEDTUPLE and PaddedData.accepts(node):
            self.arrays.append(Field(path, node, PaddedData(node)))
        elif isinstance(node, int | np.integer) or (isinstance(node, Tensor | np.ndarray) and not node.ndim):
            self.numbers[path] = node
        elif node_kind is Kind.TENSOR:
            self._check_dense(path, node)
            self.arrays.append(Field(path, node, node))
        elif isinstance(node, np.ndarray) and node.dtype.kind in "biufc" and node.dtype.char not in "gG":
            tensor = torch.from_numpy(np.require(node, node.dtype.newbyteorder("="), ["C", "W"]))
            self.arrays.append(Field(path, node, tensor))
        elif isinstance(node, np.ndarray) or is_cut_set(node):
            self._undecided.append((path, node))
        elif node_kind is Kind.SEQUENCE and path and _is_uniform(node):
            if not str(path[-1]).startswith(BOOKKEEPING_PREFIX):
                self._check_dense(path, *tensors_in(node))
                self._undecided.append((path, node))
        elif node_kind is Kind.LEAF or (node_kind is Kind.OBJECT and path and not tensors_in(node)):
            self._objects.append((path, node))
        else:
            self._open(path, node)

    def _open(self, path: Path, node: Any) -> None:
        if len(path) > _MAX_DEPTH:
            raise unknown_layout(self.batch, "it holds itself, or is nested too deeply")
        for key, child in children(node):
            self._add((*path, key), child)

    def _check_dense(self, path: Path, *tensors: Tensor) -> None:
        if any(tensor.is_nested or tensor.layout is not torch.strided for tensor in tensors):
            raise unknown_layout(self.batch, f"{format_path(path)} is a nested or sparse tensor")

    def _classify_lists_without_tensors(self) -> None:
        """With no tensor outside lists, tensors that agree on their first axis are fields and others are rows."""
        pending, self._undecided = self._undecided, []
        for path, items in pending:
            sizes = {tensor.shape[:1] for tensor in tensors_in(items)}
            if len(sizes) == 1 and not any(len(other) == len(items) for _, other in pending if other is not items):
                self._open(path, items)
            elif Listed.accepts(items):
                self.arrays.append(Field(path, items, Listed(items)))
            else:
                self._undecided.append((path, items))

    def _classify_list(self, path: Path, items: Any) -> None:
        if len(items) != self.size:
            if kind(items) is Kind.SEQUENCE and not _holds_only_leaves(items):
                self._open(path, items)
        elif self.size > 1 and all(_has_rows(item, self.size) for item in items):
            self.ambiguities.append(f"the items of {format_path(path)} could be its rows, or each hold all rows")
        elif (name_of(path).is_length or not name_of(path).words) and all(map(_is_count, items)):
            self.arrays.append(Field(path, items, torch.tensor(items)))
        elif Listed.accepts(items):
            self.arrays.append(Field(path, items, Listed(items)))
        else:
            self.lists[path] = items

    def _classify_object(self, path: Path, node: Any) -> None:
        """An object without tensors, such as a config, is shared by all rows unless it seems to have rows itself."""
        if any(isinstance(value, list | tuple) and len(value) == self.size for _, value in children(node)):
            self._open(path, node)
        elif self.size > 1 and not isinstance(node, Mapping | str | bytes) and _length(node) == self.size:
            self.ambiguities.append(
                f"{format_path(path)} is a {type(node).__name__}, which memguard cannot take rows from"
            )

    def _count_rows(self) -> int:
        if not self.arrays:
            raise unknown_layout(self.batch, "it holds no tensor with a batch axis")
        sizes = {field.shape[0] for field in self.arrays}
        size = sizes.pop() if len(sizes) == 1 else self._likeliest_size()
        if size == 0:
            raise unknown_layout(self.batch, "it is empty")
        return size

    def _likeliest_size(self) -> int:
        """Where first axes differ, some field is time-major, flat or shared, and only lengths can tell which."""
        if ragged := [field.shape[0] for field in self.arrays if field.is_ragged]:
            return ragged[0]
        shapes = [field.shape for field in self.arrays]
        vectors = [field for field in self.arrays if len(field.shape) == 1 and field.is_integer]
        sizes = {field.shape[0] for field in [v for v in vectors if v.name.is_length] or vectors}
        if sizes:
            return max(sizes, key=lambda n: (sum(n in s[:2] for s in shapes), sum(n == s[0] for s in shapes), -n))
        unshared = {shape[0] for shape in shapes if shape[0] != 1 or len(shape) == 1}
        if len(unshared) != 1:
            raise unknown_layout(self.batch, "its tensors differ on their first axis, and it has no length vector")
        return unshared.pop()


def _build(path: Path, node: Any, values: Mapping[Path, Any], parents: set[Path]) -> Any:
    # Not a closure: one that calls itself is a cycle, and would hold the micro-batch's memory until the collector runs.
    if path in parents:
        return rebuild(node, {key: _build((*path, key), child, values, parents) for key, child in children(node)})
    return values[path] if path in values else copy_batch(node)


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _length(value: Any) -> int | None:
    try:
        # k2's RaggedTensor has `dim0` in place of a length.
        return len(value) if isinstance(value, Sized) else getattr(value, "dim0", None)
    except (TypeError, NotImplementedError):
        return None


def _holds_only_leaves(items: Any) -> bool:
    return all(kind_of(cls) is Kind.LEAF for cls in set(map(type, items)))


def _is_uniform(items: Any) -> bool:
    """Whether the items are alike enough to be the rows of one field."""
    if not items or _holds_only_leaves(items):
        return bool(items)
    forms = {(item.dtype, item.ndim) if isinstance(item, Tensor) else type(item) for item in items if item is not None}
    return len(forms) == 1


def _has_rows(item: Any, size: int) -> bool:
    if kind(item) is Kind.LEAF:
        return False
    if tensors := tensors_in(item):
        return all(tensor.shape[:1] == (size,) for tensor in tensors)
    # torch's default collation turns each example's list of strings into a list of tuples over the examples.
    return type(item) is tuple and len(item) == size and all(isinstance(part, str) for part in item)
