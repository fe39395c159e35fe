"""Lhotse's own sampler, with the largest ``max_duration`` that survives."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler, find_pessimistic_batches

from benchmarks.peers.cases import Corpus
from benchmarks.peers.search import largest
from benchmarks.trial import Trial
from memguard.sampling.cuts import FRAMES_PER_SECOND

QUADRATIC_DURATIONS = (15, 30, 40)

_START_SECONDS = 256


@dataclass(frozen=True)
class DurationBudget:
    max_duration: int
    quadratic_duration: int | None = None

    def sampler(self, corpus: Corpus, seed: int) -> DynamicBucketingSampler:
        return DynamicBucketingSampler(
            corpus.cuts, **vars(self), duration_bins=corpus.duration_bins, shuffle=True, seed=seed
        )

    def backed_off(self) -> "DurationBudget":
        if self.max_duration <= 1:
            raise ValueError("No max_duration survives: the longest utterances do not fit even alone.")
        return replace(self, max_duration=int(0.9 * self.max_duration))


def tune_budgets(trial: Trial, corpus: Corpus, quadratic_durations: Iterable[int | None]) -> list[DurationBudget]:
    long_seconds = float(np.quantile(corpus.lengths[:, 0], 0.99)) / FRAMES_PER_SECOND
    budgets, plain_seconds = [], float(_START_SECONDS)
    for quadratic_duration in quadratic_durations:
        surcharge = 1 + long_seconds / quadratic_duration if quadratic_duration else 1
        budgets.append(_tune(trial, corpus, quadratic_duration, guess=plain_seconds * surcharge))
        plain_seconds = budgets[-1].max_duration / surcharge
    return budgets


def _tune(trial: Trial, corpus: Corpus, quadratic_duration: int | None, guess: float) -> DurationBudget:
    @cache
    def epoch(max_duration: int) -> list[CutSet]:
        return list(DurationBudget(max_duration, quadratic_duration).sampler(corpus, seed=0))

    def try_all(batches: Iterable[CutSet]) -> float | None:
        most = 0.0
        for ids in dict.fromkeys(tuple(batch.ids) for batch in batches):
            if (share := trial(corpus.lengths_of(ids))) is None:
                return None
            most = max(most, share)
        return most

    found = largest(lambda value: try_all(find_pessimistic_batches(epoch(value))[0].values()), _START_SECONDS, guess)
    budget = DurationBudget(max(found, 1), quadratic_duration)
    # Lhotse's pessimistic batches ignore tokens. These stand in for the epoch that would then have failed.
    while try_all(_heaviest(epoch(budget.max_duration), corpus)) is None:
        budget = budget.backed_off()
    return budget


def _heaviest(batches: list[CutSet], corpus: Corpus) -> list[CutSet]:
    """The largest batch by each way in which memory can grow."""
    sizes = np.array([len(batch) for batch in batches])
    frames, tokens = np.array([np.max(corpus.lengths_of(batch.ids), axis=0) for batch in batches]).T
    both = frames / frames.mean() + tokens / tokens.mean()
    return [batches[np.argmax(sizes * each)] for each in (frames * tokens, tokens, both, frames, frames**2)]
