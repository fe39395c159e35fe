"""From the steps of a short stretch to the speed of a whole epoch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from memguard.sampling.cuts import FRAMES_PER_SECOND


class Step(NamedTuple):
    """One batch: its padded shape, what it holds without padding, and, if it was trained, how that went."""

    size: int
    frames: int
    tokens: int
    real_frames: int
    real_tokens: int
    seconds: float = 0.0
    peak_share: float | None = None

    @classmethod
    def holding(cls, lengths: Sequence[tuple[int, int]]) -> "Step":
        frames, tokens = zip(*lengths, strict=True)
        return cls(len(lengths), max(frames), max(tokens), sum(frames), sum(tokens))


@dataclass(frozen=True)
class Mix:
    """The mean batch of an epoch."""

    work: Sequence[float]
    audio_seconds: float
    frame_padding: float
    token_padding: float

    @classmethod
    def of(cls, steps: Sequence[Step]) -> "Mix":
        return cls(
            work=_work(steps).mean(axis=0).tolist(),
            audio_seconds=sum(step.real_frames for step in steps) / len(steps) / FRAMES_PER_SECOND,
            frame_padding=1 - sum(s.real_frames for s in steps) / sum(s.size * s.frames for s in steps),
            token_padding=1 - sum(s.real_tokens for s in steps) / sum(s.size * s.tokens for s in steps),
        )


def clock_speed(steps: Sequence[Step]) -> float:
    """Unpadded audio seconds per second."""
    return sum(step.real_frames for step in steps) / FRAMES_PER_SECOND / sum(step.seconds for step in steps)


def epoch_speed(steps: Sequence[Step], epoch: Mix) -> float:
    """The same, corrected for how the batches that the stretch happened to draw differ from the epoch's.

    This is survey sampling's regression estimator. The fit gives only the ratio between the two mean batches, so every
    second on the clock still counts, stalls too.
    """
    work, seconds = _work(steps), np.array([step.seconds for step in steps])
    usual = work.mean(axis=0)
    weights, _ = nnls(work / usual, seconds, maxiter=1000)
    ratio = weights @ (np.array(epoch.work) / usual) / weights.sum()
    return float(epoch.audio_seconds / (seconds.mean() * ratio))


def mean_share(steps: Iterable[Step]) -> float | None:
    shares = [step.peak_share for step in steps if step.peak_share is not None]
    return float(np.mean(shares)) if shares else None


def _work(steps: Sequence[Step]) -> NDArray[np.float64]:
    size, frames, tokens = np.array([step[:3] for step in steps], dtype=np.float64).T
    return np.stack([size**0, size * frames, size * tokens, size * frames**2, size * frames * tokens], axis=1)
