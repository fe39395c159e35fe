"""Lhotse's own sampler, with the largest ``max_duration`` that survives."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler, find_pessimistic_batches

from benchmarks.lengths import FRAMES_PER_SECOND
from benchmarks.peers.cases import Corpus
from benchmarks.peers.search import largest
from benchmarks.trial import Trial

QUADRATIC_DURATIONS = (15, 30, 40)

_START_SECONDS = 256
_EPOCHS = 3


@dataclass(frozen=True)
class DurationBudget:
    max_duration: int
    quadratic_duration: int | None = None

    def sampler(self, corpus: Corpus) -> DynamicBucketingSampler:
        return DynamicBucketingSampler(corpus.cuts, **vars(self), duration_bins=corpus.duration_bins, shuffle=True)

    def batches(self, corpus: Corpus, epochs: int = 1) -> list[CutSet]:
        sampler, batches = self.sampler(corpus), []
        for epoch in range(epochs):
            sampler.set_epoch(epoch)
            batches += sampler
        return batches

    def backed_off(self) -> "DurationBudget":
        if self.max_duration <= 1:
            raise ValueError("No max_duration survives: the longest utterances do not fit even alone.")
        return replace(self, max_duration=int(0.95 * self.max_duration))


def tune_budget(trial: Trial, corpus: Corpus, quadratic_durations: Iterable[int | None]) -> DurationBudget:
    """They share their buckets, and so their padding. The best is the one that takes the fewest steps."""
    long_seconds = float(np.quantile(corpus.lengths[:, 0], 0.99)) / FRAMES_PER_SECOND
    budgets, plain_seconds = [], float(_START_SECONDS)
    for quadratic_duration in quadratic_durations:
        surcharge = 1 + long_seconds / quadratic_duration if quadratic_duration else 1
        budgets.append(_tune(trial, corpus, quadratic_duration, guess=plain_seconds * surcharge))
        plain_seconds = budgets[-1].max_duration / surcharge
    return min(budgets, key=lambda budget: len(budget.batches(corpus)))


def _tune(trial: Trial, corpus: Corpus, quadratic_duration: int | None, guess: float) -> DurationBudget:
    def try_all(batches: Iterable[CutSet]) -> float | None:
        most = 0.0
        for ids in dict.fromkeys(tuple(batch.ids) for batch in batches):
            if (share := trial(corpus.lengths_of(ids))) is None:
                return None
            most = max(most, share)
        return most

    def try_pessimistic(max_duration: int) -> float | None:
        batches = DurationBudget(max_duration, quadratic_duration).batches(corpus)
        share = try_all(find_pessimistic_batches(batches)[0].values())
        if share is not None and len(batches) <= len(corpus.duration_bins) + 1:
            raise ValueError("Each bucket fits in one batch, so there is nothing to tune. Lower --memory-limit.")
        return share

    found = largest(try_pessimistic, _START_SECONDS, guess)
    budget = DurationBudget(max(found, 1), quadratic_duration)
    # Lhotse's pessimistic batches ignore tokens. These stand in for the run that would then have failed.
    while try_all(_heaviest(budget.batches(corpus, _EPOCHS), corpus)) is None:
        budget = budget.backed_off()
    return budget


def _heaviest(batches: list[CutSet], corpus: Corpus) -> list[CutSet]:
    """The largest batch by each way in which memory can grow."""
    sizes = np.array([len(batch) for batch in batches])
    frames, tokens = np.array([np.max(corpus.lengths_of(batch.ids), axis=0) for batch in batches]).T
    both = frames / frames.mean() + tokens / tokens.mean()
    return [batches[np.argmax(sizes * each)] for each in (frames * tokens, tokens, both, frames, frames**2)]
