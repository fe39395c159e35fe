"""Tuning the peers, once for each case, GPU and set of versions."""

import gc
import time
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

from benchmarks.isolation import Isolation
from benchmarks.peers.arms import (
    HALF_MEMORY,
    HALVING,
    HEADROOM,
    MAX_DURATION,
    OOMPTIMIZER_1D,
    OOMPTIMIZER_2D,
    QUADRATIC,
    SKIPPING,
    Recipe,
    peers_allocator,
    peers_for,
)
from benchmarks.peers.cases import Setting, conditions_of, corpus_of
from benchmarks.peers.durations import QUADRATIC_DURATIONS, DurationBudget, tune_budget
from benchmarks.peers.oomptimizer import SEARCH_SHARE, BucketSizes, tune_sizes
from benchmarks.store import PUBLISHED, Store
from benchmarks.trial import Trial
from memguard.units import parse_limit

_HEADROOM_SHARE = 0.85


@dataclass(frozen=True)
class Tuning:
    recipe: Recipe
    seconds: float

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Tuning":
        kind = BucketSizes if "buckets" in data["recipe"] else DurationBudget
        return cls(kind(**data["recipe"]), data["seconds"])


class Tuner:
    def __init__(self, setting: Setting, isolation: Isolation, store: Store) -> None:
        self._setting, self._isolation, self._store = setting, isolation, store
        self._conditions = conditions_of(setting, isolation.gpu)

    def tune(self, *arms: str) -> None:
        """Search for those that are neither published nor in the store."""
        saved = self._saved()
        if missing := [arm for arm in arms if arm not in saved]:
            for arm, tuning in self._isolation.run(_search, missing, self._setting).items():
                self._save(arm, tuning)

    def tuning_of(self, arm: str) -> Tuning:
        if arm == HALVING:  # It needs no tuning, only a budget that is known to be generous.
            budget = self.tuning_of(MAX_DURATION).recipe
            assert isinstance(budget, DurationBudget)
            return Tuning(DurationBudget(2 * budget.max_duration), seconds=0)
        if arm == SKIPPING:
            return self.tuning_of(MAX_DURATION)
        if arm == HALF_MEMORY:
            half = replace(self._setting, memory_limit=str(parse_limit(self._setting.memory_limit) // 2))
            return Tuner(half, self._isolation, self._store).tuning_of(MAX_DURATION)
        if arm == HEADROOM:
            finest = self.tuning_of(
                OOMPTIMIZER_2D if OOMPTIMIZER_2D in peers_for(self._setting.model) else OOMPTIMIZER_1D
            )
            assert isinstance(finest.recipe, BucketSizes)
            return replace(finest, recipe=finest.recipe.scaled(_HEADROOM_SHARE))
        self.tune(arm)
        return self._saved()[arm]

    def back_off(self, arm: str) -> None:
        old = self.tuning_of(arm)
        assert isinstance(old.recipe, DurationBudget)
        self._save(arm, replace(old, recipe=old.recipe.backed_off()))

    def _saved(self) -> dict[str, Tuning]:
        rows = PUBLISHED.read("tuning") + self._store.read("tuning")
        return {row["arm"]: Tuning.from_dict(row) for row in rows if row["conditions"] == self._conditions}

    def _save(self, arm: str, tuning: Tuning) -> None:
        self._store.add("tuning", {"conditions": self._conditions, "arm": arm, **asdict(tuning)})
        print(f"{self._setting.case} {arm}: tuned in {tuning.seconds} s: {str(tuning.recipe)[:80]}", flush=True)


def _search(arms: list[str], setting: Setting) -> dict[str, Tuning]:
    corpus, tunings = corpus_of(setting), {}
    with peers_allocator(setting.device):
        model = setting.build_model()
        with closing(setting.open_meter()) as meter:
            Trial(model, meter)  # Loads the kernels. NeMo caps the allocator alone, so they come on top.
            gc.collect()
            gpu = meter.gpu(meter.read().reserved_bytes)
        search_bytes = min(int(SEARCH_SHARE * gpu.capacity_bytes) + gpu.outside_bytes, gpu.capacity_bytes)
        for arm in arms:
            is_budget = arm in (MAX_DURATION, QUADRATIC)
            with closing(setting.open_meter(None if is_budget else search_bytes)) as meter:
                meter.release_cache()
                trial, started = Trial(model, meter), time.perf_counter()
                recipe: Recipe
                if is_budget:
                    recipe = tune_budget(trial, corpus, QUADRATIC_DURATIONS if arm == QUADRATIC else [None])
                else:
                    recipe = tune_sizes(trial, corpus, by_tokens=arm == OOMPTIMIZER_2D)
                tunings[arm] = Tuning(recipe, round(time.perf_counter() - started, 1))
            del trial  # With its optimizer's state.
            gc.collect()
    return tunings
