"""Tuning the peers, once for each case, card and set of versions."""

import gc
import json
import time
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

from benchmarks.peers.arms import Recipe, peers_allocator
from benchmarks.peers.cases import Setting, corpus_of
from benchmarks.peers.durations import QUADRATIC_DURATIONS, DurationBudget, tune_budgets
from benchmarks.peers.isolation import Isolation
from benchmarks.peers.names import HALVING, MAX_DURATION, OOMPTIMIZER_1D, OOMPTIMIZER_2D, QUADRATIC
from benchmarks.peers.oomptimizer import SEARCH_SHARE, BucketSizes, tune_sizes
from benchmarks.peers.speed import epoch_speed
from benchmarks.peers.store import Store, conditions_of
from benchmarks.peers.stretch import WARM_UP_STEPS, train
from benchmarks.trial import Trial, check_is_alone

_RACE_STEPS = 15


@dataclass(frozen=True)
class Tuning:
    recipe: Recipe
    seconds: float
    trials: int

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Tuning":
        kind = BucketSizes if "buckets" in data["recipe"] else DurationBudget
        return cls(kind(**data["recipe"]), data["seconds"], data["trials"])


class Tuner:
    def __init__(self, setting: Setting, isolation: Isolation, store: Store) -> None:
        self._setting, self._isolation, self._store = setting, isolation, store
        self._conditions = conditions_of(setting, isolation.card)

    def tuning_of(self, arm: str) -> Tuning:
        if arm == HALVING:  # It needs no tuning, only a budget that is known to be generous.
            return Tuning(self.tuning_of(MAX_DURATION).recipe, seconds=0, trials=0)
        saved = [row for row in self._store.tunings() if (row["conditions"], row["arm"]) == (self._conditions, arm)]
        if saved:
            return Tuning.from_dict(saved[-1])
        recipes, seconds, trials = self._isolation.run(_search, arm, self._setting)
        if len(recipes) > 1:
            started = time.perf_counter()
            recipes = [max((self._race(arm, recipe) for recipe in recipes), key=lambda pair: pair[0])[1]]
            seconds += time.perf_counter() - started
        return self._save(arm, Tuning(recipes[0], round(seconds, 1), trials))

    def back_off(self, arm: str, lost_seconds: float) -> None:
        """After a run that failed, whose time now counts as tuning."""
        old = self.tuning_of(arm)
        assert isinstance(old.recipe, DurationBudget)
        self._save(arm, replace(old, recipe=old.recipe.backed_off(), seconds=round(old.seconds + lost_seconds, 1)))

    def _race(self, arm: str, budget: DurationBudget) -> tuple[float, DurationBudget]:
        stretch = self._isolation.run(train, arm, self._setting, budget, steps=WARM_UP_STEPS + _RACE_STEPS)
        if stretch.mix is not None:
            return epoch_speed(stretch.timed, stretch.mix), budget
        check_is_alone(stretch.crash_card)
        if not stretch.ooms:
            raise RuntimeError(stretch.error)
        return self._race(arm, budget.backed_off())

    def _save(self, arm: str, tuning: Tuning) -> Tuning:
        self._store.add_tuning({"conditions": self._conditions, "arm": arm, **asdict(tuning)})
        found = json.dumps(asdict(tuning.recipe))[:70]
        print(f"{self._setting.case} {arm}: tuned in {tuning.seconds} s, {tuning.trials} trials: {found}", flush=True)
        return tuning


def _search(arm: str, setting: Setting) -> tuple[list[Any], float, int]:
    """The candidate recipes, and the seconds and trials that finding them took."""
    corpus, is_by_bucket = corpus_of(setting), arm in (OOMPTIMIZER_1D, OOMPTIMIZER_2D)
    with peers_allocator(setting.device):
        model, limit_bytes = setting.build_model(), None
        if is_by_bucket:
            with closing(setting.open_meter()) as meter:
                Trial(model, meter)  # Loads the kernels. NeMo caps the allocator alone, so they come on top.
                gc.collect()
                card = meter.gpu(meter.read().reserved_bytes)
            limit_bytes = min(int(SEARCH_SHARE * card.capacity_bytes) + card.outside_bytes, card.capacity_bytes)
        with closing(setting.open_meter(limit_bytes)) as meter:
            trial = Trial(model, meter)
            started = time.perf_counter()
            if is_by_bucket:
                recipes: list[Any] = [tune_sizes(trial, corpus, by_tokens=arm == OOMPTIMIZER_2D)]
            else:
                recipes = tune_budgets(trial, corpus, QUADRATIC_DURATIONS if arm == QUADRATIC else [None])
            return recipes, time.perf_counter() - started, trial.count
