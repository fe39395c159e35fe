"""From raw results to figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean

from benchmarks.peers.cases import CASES
from benchmarks.peers.names import GROWTH, LABELS, MEMGUARD
from benchmarks.peers.speed import Mix, Step, epoch_speed
from benchmarks.peers.store import Row
from benchmarks.peers.stretch import WARM_UP_STEPS


@dataclass(frozen=True)
class Spread:
    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread | None":
        return cls(fmean(values), min(values), max(values)) if values else None


@dataclass(frozen=True)
class ArmResults:
    rows: Sequence[Row]

    @property
    def finished(self) -> list[Row]:
        """The stretches that ran to their end with the last recipe. One that was backed off did not survive."""
        return [row for row in self.rows if row["mix"] and _recipe(row) == _recipe(self.rows[-1])]

    @property
    def speeds(self) -> dict[int, float]:
        """By repeat."""
        return {row["repeat"]: epoch_speed(timed_steps(row), Mix(**row["mix"])) for row in self.finished}

    @property
    def steps(self) -> list[Step]:
        return [step for row in self.finished for step in timed_steps(row)]

    @property
    def ooms(self) -> int:
        return sum(row["ooms"] for row in self.rows)

    @property
    def crashes(self) -> int:
        return sum(row["error"] is not None for row in self.rows)

    @property
    def dropped(self) -> int:
        return max(row["dropped"] for row in self.rows)


@dataclass(frozen=True)
class CaseResults:
    run: Row
    arms: dict[str, ArmResults]
    growth: ArmResults | None

    @property
    def name(self) -> str:
        return self.run["case"] + ", cuDNN attention" * self.run["cudnn_attention"]

    def ratio(self, arm: str, baseline: str) -> Spread | None:
        """Between stretches of the same repeat, which ran within minutes of each other."""
        if arm not in self.arms or baseline not in self.arms:
            return None
        ours, theirs = self.arms[arm].speeds, self.arms[baseline].speeds
        return Spread.of([ours[repeat] / theirs[repeat] for repeat in ours if repeat in theirs])

    def settling(self) -> tuple[float, int] | None:
        """memguard's speed just after its growth as a share of that in its latest stretch, and the step it ended at."""
        if MEMGUARD not in self.arms or not (rows := self.arms[MEMGUARD].finished):
            return None
        speeds = self.arms[MEMGUARD].speeds
        first, last = (pick(rows, key=lambda row: row["first_step"]) for pick in (min, max))
        if first["first_step"] == last["first_step"]:
            return None
        return speeds[first["repeat"]] / speeds[last["repeat"]], last["first_step"] + len(last["steps"])


def summarise(rows: Sequence[Row]) -> list[CaseResults]:
    """The latest run of each case and attention kernel. Results from another commit, card or setting are left out."""
    latest, cases = {(row["run"]["cudnn_attention"], row["run"]["case"]): row["run"] for row in rows}, []
    for run in (latest[key] for key in product((False, True), CASES) if key in latest):
        by_arm = {arm: [row for row in rows if (row["run"], row["arm"]) == (run, arm)] for arm in (*LABELS, GROWTH)}
        arms = {arm: ArmResults(own) for arm, own in by_arm.items() if own}
        growth = arms.pop(GROWTH, None)
        cases.append(CaseResults(run, arms, growth))
    return cases


def timed_steps(row: Row) -> list[Step]:
    return [Step(*step) for step in row["steps"][WARM_UP_STEPS:]]


def _recipe(row: Row) -> Row | None:
    return row["tuning"] and row["tuning"]["recipe"]
