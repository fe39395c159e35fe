"""One training, over its ranks and resumes, as the columns that the report's charts and tables share."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memguard.diagnostics.pace import Pace
from memguard.planning.buckets import Buckets
from memguard.tools.history import LoggedRun, Steps

Floats = NDArray[np.float64]


def peak_bytes(steps: Steps) -> Floats:
    peaks: Floats = np.maximum(steps["batch_peak_bytes"], steps["optimizer_peak_bytes"])
    return peaks


def foreign_bytes(steps: Steps) -> Floats:
    foreign: Floats = steps["outside_bytes"] + steps["other_process_bytes"]
    return foreign


def used_bytes(steps: Steps) -> Floats:
    """What the budget counts: all that was on the GPU at the peak but the allocator's idle cache."""
    return peak_bytes(steps) + foreign_bytes(steps)


def peak_share(steps: Steps) -> float | None:
    return float(np.max(used_bytes(steps) / np.maximum(steps["capacity_bytes"], 1))) if len(steps) else None


def timed(steps: Steps) -> Steps:
    """The steps that ran whole and were timed. The first also loads kernels, so it is left out."""
    chosen: Steps = steps[(steps["seconds"] > 0) & (steps["pieces"] == 0) & (steps["count"] > 0)]
    return chosen


class Training:
    def __init__(self, runs: list[LoggedRun]) -> None:
        """``runs`` each have steps."""
        self.runs = runs
        self.ranks = [rank for run in runs for rank in run.ranks]
        steps = np.concatenate([rank.steps for rank in self.ranks])
        self.steps: Steps = steps[np.argsort(steps["time"], kind="stable")]
        self.unit = next(rank.unit for rank in reversed(self.ranks) if len(rank.steps))
        samplers = runs[-1].ranks[0].events["sampler"]
        self.buckets: Buckets | None = samplers[-1].buckets if samplers else None

    def events(self, kind: str) -> Iterator[Any]:
        return (event for rank in self.ranks for event in rank.events[kind])

    def by_bucket(self) -> Iterator[tuple[int | None, str, Steps]]:
        """Each bucket's index, label and steps. Without a sampler, lengths are grouped by powers of two."""
        if self.buckets is not None:
            buckets = self.buckets
            alike = [r for r in self.ranks if any(s.buckets.edges == buckets.edges for s in r.events["sampler"])]
            steps = self.steps
            if len(alike) < len(self.ranks):  # A resumed run may have divided the data anew.
                steps = np.concatenate([rank.steps for rank in alike])
                steps = steps[np.argsort(steps["time"], kind="stable")]
            for bucket in range(len(buckets.edges) + 1):
                if (inside := steps["bucket"] == bucket).any():
                    yield bucket, buckets.label(bucket), steps[inside]
        else:
            powers = np.ceil(np.log2(np.maximum(self.steps["frames"], 1)))
            for power in np.unique(powers[np.isfinite(powers)]):
                yield None, f"to {2 ** int(power)} {self.unit}", self.steps[powers == power]

    def pace(self) -> list[str]:
        """The cost of new shapes and of retries on the last run's first rank. Its end has counted every step."""
        rank = self.runs[-1].ranks[0]
        if rank.end is not None:
            return list(rank.end.pace)
        pace = Pace()
        for step in timed(rank.steps):
            step_bytes = step["batch_peak_bytes"] - step["resting_bytes"]
            pace.add(step["seconds"], step_bytes, is_new_shape=step["is_new_shape"] == 1, retried=step["retries"] > 0)
        return [f"Of those logged, {line}" for line in pace.summary()]
