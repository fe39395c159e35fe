"""Which field is a batch's input, and which are its targets."""

from collections.abc import Sequence

import torch

from memguard.batches.fields import Field

IGNORED_LABEL = -100
# A row of floats at least this long is taken for a waveform, and a shorter one for a vector of features.
_SHORTEST_WAVEFORM = 1000
_MOST_CHANNELS = 8
USUAL_FEATURE_SIZES = frozenset({1, 13, 23, 39, 40, 64, 80, 83, 128, 160, 161, 201, 256, 257, 512, 513, 768, 1024})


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
