"""Made-up speech in real Lhotse cuts. Each letter has a spectrum of its own, so there is something to learn."""

import string
from typing import Any

import numpy as np
from lhotse import CutSet, Features, MonoCut, SupervisionSegment
from lhotse.dataset import K2SpeechRecognitionDataset
from lhotse.features.io import MemoryRawWriter

ALPHABET = " " + string.ascii_lowercase
FEATURES = 20

_WORDS = ("the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "and", "runs", "back", "home")
_FRAME_SECONDS = 0.01


class NamedBatches(K2SpeechRecognitionDataset):  # type: ignore[misc]
    """Has each cut's id in place of the cut, whose in-memory features Lightning would search byte by byte."""

    def __init__(self) -> None:
        super().__init__(return_cuts=True)

    def __getitem__(self, cuts: CutSet) -> dict[str, Any]:
        batch: dict[str, Any] = super().__getitem__(cuts)
        batch["ids"] = [cut.id for cut in batch["supervisions"].pop("cut")]
        return batch


def make_cuts(count: int) -> CutSet:
    rng = np.random.default_rng(0)
    spectra = rng.normal(size=(len(ALPHABET), FEATURES))
    cuts = []
    for number in range(count):
        text = " ".join(rng.choice(_WORDS, rng.integers(2, 6)))
        letters = np.repeat([ALPHABET.index(letter) for letter in text], rng.integers(8, 16, len(text)))
        frames = spectra[letters] + rng.normal(scale=0.5, size=(len(letters), FEATURES))
        cuts.append(_cut(f"utterance-{number:03}", text, frames.astype(np.float32)))
    return CutSet.from_cuts(cuts)


def _cut(name: str, text: str, frames: np.ndarray) -> MonoCut:
    duration, writer = round(len(frames) * _FRAME_SECONDS, 2), MemoryRawWriter()
    features = Features(
        type="made-up",
        num_frames=len(frames),
        num_features=FEATURES,
        frame_shift=_FRAME_SECONDS,
        sampling_rate=16_000,
        start=0,
        duration=duration,
        storage_type=writer.name,
        storage_path="",
        storage_key=writer.write(name, frames),
        recording_id=name,
        channels=0,
    )
    supervision = SupervisionSegment(name, name, start=0, duration=duration, text=text)
    return MonoCut(name, start=0, duration=duration, channel=0, supervisions=[supervision], features=features)
