"""Dividing examples by length, from a sample of the data."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from memguard.records import read_record


@dataclass(frozen=True)
class Buckets:
    """Length ranges, in the sampler's units, and what the sample showed of each."""

    #: The most frames in each bucket but the last, which is open.
    edges: tuple[int, ...]
    #: The (frames, tokens) of a usual batch from each bucket. Plans are compared and reported at these.
    usual: tuple[tuple[int, int], ...]
    #: The most frames and the most tokens in each bucket.
    largest: tuple[tuple[int, int], ...]
    mean_frames: int
    #: None where a frame has no known duration.
    frames_per_second: int | None = None
    #: Tokens are the ids that the examples carry, as the stack's own buckets count them.
    counts_token_ids: bool = False
    #: Under a constraint, the batch size that it gives each bucket's usual example. 0 leaves it to the ceiling.
    allowed: tuple[int, ...] = ()

    @classmethod
    def estimate(
        cls,
        lengths: Sequence[tuple[int, int]],
        count: int,
        edges: Sequence[int] | None = None,
        frames_per_second: int | None = None,
    ) -> "Buckets":
        """Up to ``count`` buckets that each hold an equal share of the frames, unless ``edges`` are given."""
        frames, tokens = np.array(sorted(lengths) or [(1, 0)]).T
        if edges is None:
            total = np.cumsum(frames)
            tops = frames[np.searchsorted(total, total[-1] * np.arange(1, count) / count)]
            edges = np.unique(tops[tops < frames[-1]]).tolist()
        rate = tokens.sum() / max(frames.sum(), 1)
        bucket_of = np.searchsorted(edges, frames)
        usual, largest = [], []
        for bucket in range(len(edges) + 1):
            inside = bucket_of == bucket
            if inside.any():
                usual.append((max(int(np.quantile(frames[inside], 0.9)), 1), int(np.quantile(tokens[inside], 0.6))))
                largest.append((int(frames[inside].max()), int(tokens[inside].max())))
            else:
                top = edges[bucket] if bucket < len(edges) else edges[-1] + 1
                usual.append((top, int(top * rate)))
                largest.append(usual[-1])
        return cls(tuple(edges), tuple(usual), tuple(largest), max(int(frames.mean()), 1), frames_per_second)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Buckets":
        return read_record(cls, data, "buckets")

    def __len__(self) -> int:
        return len(self.usual)

    def index(self, frames: int) -> int:
        return bisect_left(self.edges, frames)

    def within_constraint(self, size: int, frames: int) -> int:
        """``size``, or about what the user's constraint allows at that length if that is less."""
        return min(size, self.allowed[self.index(frames)] or size) if self.allowed else size

    def label(self, bucket: int) -> str:
        scale, unit = (self.frames_per_second, " s") if self.frames_per_second else (1, "")
        if not self.edges:
            return "all"
        if bucket == len(self.edges):
            return f"over {self.edges[-1] / scale:g}{unit}"
        return f"to {self.edges[bucket] / scale:g}{unit}"
