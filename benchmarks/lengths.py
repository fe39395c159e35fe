"""Corpora that are only lengths. Memory and speed depend on nothing else, so the features are noise."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lhotse import CutSet, MonoCut, SupervisionSegment
from lhotse.cut import Cut
from numpy.typing import NDArray
from torch.utils.data import Dataset

FEATURES, FRAMES_PER_SECOND = 80, 100
#: A row for each utterance: its frames of 10 ms, and its tokens.
Lengths = NDArray[np.int64]

_PERCENTILES = (0, 0.1, 1, 5, 10, 25, 50, 75, 90, 95, 99, 99.9, 100)
#: At those percentiles, roughly: the duration in seconds, and the word pieces a second.
BUILT_IN = {
    "librispeech": (
        (1.3, 1.9, 2.5, 4.2, 6.4, 11.4, 13.8, 15.3, 16.7, 17.3, 18.1, 18.8, 25),
        (1, 2.3, 3.1, 3.8, 4.1, 4.7, 5.3, 6, 6.7, 7.1, 7.8, 8.7, 9),
    ),
    "ami": (
        (0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1.9, 4.9, 11, 17, 34, 55, 100),
        (0.1, 0.2, 0.5, 1, 1.4, 2.4, 3.8, 5, 6.1, 6.8, 8.2, 10, 11),
    ),
}


def load_lengths(source: str | Path = "librispeech", *, divide_tokens: float = 1) -> Lengths:
    """From a CSV file with the columns ``frames`` and ``tokens``, or from a distribution named in ``BUILT_IN``.

    For a file that counts characters, ``divide_tokens=3`` gives about the number of word pieces.
    """
    lengths = draw_lengths(str(source)) if source in BUILT_IN else _read(Path(source))
    lengths[:, 1] = np.ceil(lengths[:, 1] / divide_tokens)
    return lengths.clip(min=1)


def draw_lengths(name: str, count: int = 85_000, seed: int = 0) -> Lengths:
    rng = np.random.default_rng(seed)
    seconds, rates = (np.interp(rng.uniform(0, 100, count), _PERCENTILES, values) for values in BUILT_IN[name])
    return np.ceil(np.stack([seconds * FRAMES_PER_SECOND, seconds * rates], axis=1)).astype(np.int64)


def _read(path: Path) -> Lengths:
    if not path.is_file():
        raise ValueError(f"{path} is not a file. Give a CSV file of lengths, or one of: {', '.join(BUILT_IN)}.")
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file, skipinitialspace=True)
        try:
            rows = [_lengths_in(row) for row in reader if any(row.values())]
        except (KeyError, TypeError, ValueError):
            rows = []
    if not rows:
        raise ValueError(
            f"{path}, line {reader.line_num or 1}: it needs the header frames,tokens and then two whole numbers on "
            "each line, in UTF-8."
        )
    return np.array(rows, dtype=np.int64)


def _lengths_in(row: dict[Any, Any]) -> tuple[int, int]:
    frames, tokens = float(row["frames"]), float(row["tokens"])
    if None in row or not all(value.is_integer() and value >= 0 for value in (frames, tokens)):
        raise ValueError
    return int(frames), int(tokens)


def make_cuts(lengths: Lengths) -> CutSet:
    """Cuts without audio. Their text has a character for each token, which is what samplers count by default."""
    return CutSet.from_cuts(_cut(f"cut-{row}", *length) for row, length in enumerate(lengths.tolist()))


def _cut(name: str, frames: int, tokens: int) -> MonoCut:
    duration = frames / FRAMES_PER_SECOND
    supervision = SupervisionSegment(name, name, start=0, duration=duration, text="x" * tokens)
    return MonoCut(name, start=0, duration=duration, channel=0, supervisions=[supervision])


def frames_in(seconds: float) -> int:
    return math.ceil(seconds * FRAMES_PER_SECOND - 1e-6)  # 1.1 * 100 is a hair over 110.


def lengths_of_cut(cut: Cut) -> tuple[int, int]:
    return frames_in(cut.duration), len(cut.supervisions[0].text)


class NoiseDataset(Dataset[dict[str, Any]]):
    """Turns a ``CutSet`` into a padded batch at the cost of one copy."""

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self._noise = torch.randn(4099, FEATURES, generator=torch.Generator().manual_seed(0))

    def __getitem__(self, cuts: CutSet) -> dict[str, Any]:
        lengths = [lengths_of_cut(cut) for cut in cuts]
        return {**self.batch_of(lengths), "ids": [cut.id for cut in cuts]}

    def batch_of(self, lengths: Sequence[tuple[int, int]]) -> dict[str, torch.Tensor]:
        feature_lens, token_lens = (torch.tensor(column) for column in zip(*lengths, strict=True))
        size, frames, width = len(lengths), int(feature_lens.max()), int(token_lens.max())
        # Picking rows gives the batch a storage of its own size. A view would send all of the noise between processes.
        features = self._noise.index_select(0, torch.arange(size * frames) % len(self._noise))
        tokens = torch.randint(1, self.vocabulary, (size, width))
        return {
            "features": features.view(size, frames, FEATURES),
            "feature_lens": feature_lens,
            "tokens": tokens.masked_fill(torch.arange(width) >= token_lens[:, None], 0),
            "token_lens": token_lens,
        }
