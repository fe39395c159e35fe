"""A batch's fields and their roles: which is the input, which of its axes is time, and in what unit."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from memguard.batches.names import Path, name_of

IGNORED_LABEL = -100
# A row of floats at least this long is taken for a waveform, and a shorter one for a vector of features.
_SHORTEST_WAVEFORM = 1000
_MOST_CHANNELS = 8
USUAL_FEATURE_SIZES = frozenset({1, 13, 23, 39, 40, 64, 80, 83, 128, 160, 161, 201, 256, 257, 512, 513, 768, 1024})


class Field:
    """A tensor or array of one or more axes, or a ragged field. ``data`` is ``value`` in the form that is measured."""

    __slots__ = ("data", "is_integer", "name", "path", "shape", "value")

    def __init__(self, path: Path, value: Any, data: Any) -> None:
        self.path, self.value, self.data = path, value, data
        self.name = name_of(path)
        self.shape: tuple[int, ...] = data.shape
        dtype = data.dtype
        self.is_integer = not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)

    @property
    def is_ragged(self) -> bool:
        return not isinstance(self.data, Tensor)

    @property
    def is_companion(self) -> bool:
        return self.name.is_companion or self.data.dtype is torch.bool


def main_input(sequences: list[Field]) -> Field:
    """Audio comes before text, an input before a target, and a mixture before its sources. Then, the first."""
    if len(sequences) == 1:
        return sequences[0]

    def rank(field: Field) -> tuple[bool, ...]:
        return _is_audio(field), "mixture" in field.name.words, field.name.is_input, not field.name.is_target

    return max(sequences, key=rank)


def unit_of(field: Field) -> str:
    if field.is_integer and field.data.dtype is not torch.int16:
        return "tokens"
    shape = field.shape
    if field.name.words & {"feat", "fbank", "mel"} and len(shape) > 2:
        return "frames"
    if len(shape) > 2:
        has_channels = min(shape[1:]) <= _MOST_CHANNELS
        return "samples" if has_channels and max(shape) >= _SHORTEST_WAVEFORM else "frames"
    return "samples" if field.name.is_audio or max(shape) >= _SHORTEST_WAVEFORM else "frames"


def likely_time_axis(field: Field, axes: Sequence[int]) -> int:
    """The one of ``axes`` that is time, going by sizes alone: the first, unless it looks like features or channels."""
    longest = max(axes, key=field.shape.__getitem__)
    first, most = field.shape[axes[0]], field.shape[longest]
    leads = first in USUAL_FEATURE_SIZES or (first <= _MOST_CHANNELS and most >= _SHORTEST_WAVEFORM)
    return longest if leads and most not in USUAL_FEATURE_SIZES else axes[0]


def time_axis(field: Field, masks: Iterable[Tensor], vectors: Iterable[Tensor]) -> int | None:
    """For a tensor of three or more axes with its rows first, or None where only its padding can tell.

    Lengths on the host cost nothing to read. Those on a device are left alone, since reading them would wait for it.
    """
    longest = {mask.shape[1] for mask in masks} | {max(vector.tolist()) for vector in vectors if vector.is_cpu}
    axes = range(1, len(field.shape))
    likely, tight = likely_time_axis(field, axes), [axis for axis in axes if field.shape[axis] in longest]
    if not tight or tight == [likely]:
        return likely
    # A length that equals a usual number of features may be a coincidence.
    return tight[0] if len(tight) == 1 and field.shape[tight[0]] not in USUAL_FEATURE_SIZES else None


def is_whisper_input(field: Field) -> bool:
    """Whisper refuses any input that is not 30 seconds long."""
    return field.shape[1:] in ((80, 3000), (128, 3000))


def is_causal(inputs: Field, labels: Field) -> bool:
    """Whether ``labels`` repeat ``inputs``, as they do for a language model that shifts them itself."""
    if inputs.is_ragged or labels.is_ragged or inputs.shape != labels.shape or inputs.path[-1:] != ("input_ids",):
        return False
    return bool(((labels.data == inputs.data.to(labels.data.device)) | (labels.data == IGNORED_LABEL)).all())


def _is_audio(field: Field) -> bool:
    if field.is_integer or field.name.is_target:
        return False
    return field.name.is_input or len(field.shape) > 2 or max(field.shape) >= _SHORTEST_WAVEFORM
