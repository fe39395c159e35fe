"""One case: every arm in turn, again and again."""

import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from benchmarks.peers.cases import Setting
from benchmarks.peers.isolation import Isolation
from benchmarks.peers.names import GROWTH, GUARDED, HALVING, MAX_DURATION, MEMGUARD, QUADRATIC
from benchmarks.peers.probes import Deadline
from benchmarks.peers.speed import Mix, clock_speed, epoch_speed
from benchmarks.peers.store import Row, Store, conditions_of
from benchmarks.peers.stretch import WARM_UP_STEPS, Stretch, describe, train
from benchmarks.peers.tuning import Tuner, Tuning
from benchmarks.trial import check_is_alone

_GROWTH_SEED = 1000


class Comparison:
    def __init__(
        self,
        setting: Setting,
        isolation: Isolation,
        store: Store,
        *,
        commit: str,
        steps: int,
        growth_steps: int,
        most_seconds: float,
    ) -> None:
        self._setting, self._isolation, self._store = setting, isolation, store
        self._steps, self._growth_steps = WARM_UP_STEPS + steps, growth_steps
        self._most_seconds = most_seconds
        self._tuner = Tuner(setting, isolation, store)
        #: Only results that agree in all of this are compared.
        self._run = {
            **conditions_of(setting, isolation.card),
            "commit": commit,
            "steps": steps,
            "growth_steps": growth_steps,
        }
        self._grown: Stretch | None = None
        #: By arm: how many steps it has trained, and what it learned in them.
        self._progress: dict[str, tuple[int, Any]] = {}

    def run(self, arms: Sequence[str], repeats: int) -> bool:
        """Measure what is not in the store yet. Returns whether the benchmark itself worked for every arm."""
        broken = set()
        for repeat in range(repeats):
            # Back and forth, so that a drift in the card's speed favours no arm.
            for arm in arms[:: -1 if repeat % 2 else 1]:
                if arm in broken or any(row["repeat"] == repeat and row["is_final"] for row in self._rows(arm)):
                    continue
                try:
                    self._measure(arm, repeat)
                except Exception as error:  # The other arms are still worth their time on the card.
                    broken.add(arm)
                    with self._store.log.open("a") as log:
                        traceback.print_exc(file=log)
                    print(f"{self._setting.case} {arm}: not measured. {describe(error)}", flush=True)
        return not broken

    def _measure(self, arm: str, repeat: int) -> None:
        tuning, rows = None if arm in GUARDED else self._tuner.tuning_of(arm), self._rows(arm)
        first_step, state = self._progress.get(arm) or self._start(arm, rows)
        # A peer's epoch stays the same for as long as its recipe does.
        same = [row for row in rows if row["mix"] and tuning and Tuning.from_dict(row["tuning"]) == tuning]
        started = time.perf_counter()
        recipe = tuning.recipe if tuning else None
        options = {"steps": self._steps, "seed": repeat, "state": state, "survey": not same}
        deadline = Deadline(self._most_seconds, after_steps=WARM_UP_STEPS)
        stretch = self._isolation.run(train, arm, self._setting, recipe, **options, callbacks=[deadline])
        check_is_alone(stretch.crash_card)
        if same and stretch.error is None:
            stretch.mix = Mix(**same[0]["mix"])
        starts_again = arm in (MAX_DURATION, QUADRATIC) and stretch.error is not None and stretch.ooms > 0
        self._save(
            arm, stretch, started, repeat=repeat, first_step=first_step, tuning=tuning, is_final=not starts_again
        )
        if starts_again:
            self._tuner.back_off(arm, time.perf_counter() - started)
            self._measure(arm, repeat)
        elif stretch.error is None:
            self._progress[arm] = first_step + len(stretch.steps), stretch.state

    def _start(self, arm: str, rows: Sequence[Row]) -> tuple[int, Any]:
        if arm not in GUARDED:
            return 0, (rows[-1]["microbatch_size"] or None) if rows else None
        if self._grown is None:
            started, options = time.perf_counter(), {"steps": self._growth_steps, "seed": _GROWTH_SEED, "survey": False}
            self._grown = self._isolation.run(train, MEMGUARD, self._setting, None, **options)
            self._save(GROWTH, self._grown, started, repeat=0, first_step=0, tuning=None, is_final=True)
        if self._grown.error is not None:
            raise RuntimeError(f"memguard failed while it grew: {self._grown.error}")
        return self._growth_steps, self._grown.state

    def _rows(self, arm: str) -> list[Row]:
        return [row for row in self._store.results() if (row["run"], row["arm"]) == (self._run, arm)]

    def _save(self, arm: str, stretch: Stretch, started: float, *, tuning: Tuning | None, **place: int) -> None:
        wall_seconds = round(time.perf_counter() - started, 1)
        self._store.add_result(
            {
                "run": self._run,
                "arm": arm,
                **place,
                "wall_seconds": wall_seconds,
                "tuning": tuning and asdict(tuning),
                "microbatch_size": stretch.state if arm == HALVING else None,
                "ooms": stretch.ooms,
                "dropped": stretch.dropped,
                "error": stretch.error,
                "mix": stretch.mix and asdict(stretch.mix),
                "steps": stretch.steps,
            }
        )
        outcome = stretch.error or f"{clock_speed(stretch.timed):.0f} audio s/s by the clock"
        if stretch.mix is not None:
            outcome += f", {epoch_speed(stretch.timed, stretch.mix):.0f} over an epoch"
        print(f"{self._setting.case} {arm}: {outcome}; {stretch.ooms} OOMs; took {wall_seconds} s", flush=True)
