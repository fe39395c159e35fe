"""Tuning the peers, once for each case, GPU and set of versions."""

import gc
import time
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

from benchmarks.isolation import Isolation
from benchmarks.peers.arms import (
    HALVING,
    HEADROOM,
    MAX_DURATION,
    OOMPTIMIZER_1D,
    OOMPTIMIZER_2D,
    QUADRATIC,
    Recipe,
    peers_allocator,
)
from benchmarks.peers.cases import Setting, conditions_of, corpus_of
from benchmarks.peers.durations import QUADRATIC_DURATIONS, DurationBudget, tune_budget
from benchmarks.peers.oomptimizer import SEARCH_SHARE, BucketSizes, tune_sizes
from benchmarks.store import Store
from benchmarks.trial import Trial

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
        """Search for those that are not in the store yet."""
        saved = self._saved()
        if missing := [arm for arm in arms if arm not in saved]:
            for arm, tuning in self._isolation.run(_search, missing, self._setting).items():
                self._save(arm, tuning)

    def tuning_of(self, arm: str) -> Tuning:
        if arm == HALVING:  # It needs no tuning, only a budget that is known to be generous.
            budget = self.tuning_of(MAX_DURATION).recipe
            assert isinstance(budget, DurationBudget)
            return Tuning(DurationBudget(2 * budget.max_duration), seconds=0)
        if arm == HEADROOM:
            finest = self.tuning_of(OOMPTIMIZER_1D if self._setting.is_ctc else OOMPTIMIZER_2D)
            assert isinstance(finest.recipe, BucketSizes)
            return replace(finest, recipe=finest.recipe.scaled(_HEADROOM_SHARE))
        self.tune(arm)
        return self._saved()[arm]

    def back_off(self, arm: str) -> None:
        old = self.tuning_of(arm)
        assert isinstance(old.recipe, DurationBudget)
        self._save(arm, replace(old, recipe=old.recipe.backed_off()))

    def _saved(self) -> dict[str, Tuning]:
        rows = self._store.read("tuning")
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
