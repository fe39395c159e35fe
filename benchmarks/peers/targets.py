"""What memguard set out to reach, and whether the results show it."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.peers.cases import CAPPED_CASES, CASES
from benchmarks.peers.names import LABELS, MAX_DURATION, MEMGUARD, OOMPTIMIZER_2D
from benchmarks.peers.summary import CaseResults

_SETTLED_STEP = 100


class Verdict(NamedTuple):
    target: str
    measured: str
    #: None where too little was measured to tell.
    is_met: bool | None


def capped_mean(cases: Sequence[CaseResults], arm: str, baseline: str) -> tuple[float, int] | None:
    """The geometric mean of a ratio over the capped cases, and how many of them have it."""
    ratios = [ratio.mean for case in cases if case.name in CAPPED_CASES and (ratio := case.ratio(arm, baseline))]
    return (geometric_mean(ratios), len(ratios)) if ratios else None


def verdicts(cases: Sequence[CaseResults]) -> Iterator[Verdict]:
    cases = [case for case in cases if case.name in CASES]  # The targets are set with cuDNN's attention off.
    for baseline, least in ((MAX_DURATION, 1.25), (OOMPTIMIZER_2D, 1.08)):
        target = f"at least {least}x {LABELS[baseline]}, as a geometric mean of the capped cases"
        if found := capped_mean(cases, MEMGUARD, baseline):
            mean, count = found
            is_met = mean >= least if count == len(CAPPED_CASES) else None
            yield Verdict(target, f"{mean:.3f}x over {count} of {len(CAPPED_CASES)}", is_met)

    if ratios := [(ratio.mean, case.name) for case in cases if (ratio := case.ratio(MEMGUARD, OOMPTIMIZER_2D))]:
        worst, name = min(ratios)
        is_met = _in_every_case(worst >= 0.97, len(ratios))
        yield Verdict(f"no case under 0.97x {LABELS[OOMPTIMIZER_2D]}", f"{worst:.3f}x ({name})", is_met)

    early = [case for case in cases if case.run["growth_steps"] <= _SETTLED_STEP]
    if shares := [(settling[0], case.name) for case in early if (settling := case.settling())]:
        worst, name = min(shares)
        is_met = _in_every_case(worst >= 0.95, len(shares))
        yield Verdict(f"within 5% of final speed by step {_SETTLED_STEP}", f"{worst:.1%} ({name})", is_met)

    settled = [row for case in cases if MEMGUARD in case.arms for row in case.arms[MEMGUARD].rows]
    if rows := settled + [row for case in cases if case.growth for row in case.growth.rows]:
        crashes, lost = sum(row["error"] is not None for row in rows), sum(row["dropped"] for row in rows)
        is_met = _in_every_case(crashes == lost == 0, sum(MEMGUARD in case.arms for case in cases))
        yield Verdict("no crashes, and no examples lost", f"{crashes} and {lost}", is_met)
    if settled:
        ooms, steps = sum(row["ooms"] for row in settled), sum(len(row["steps"]) for row in settled)
        is_met = 1000 * ooms < steps if ooms or steps >= 1000 else None
        yield Verdict("under 1 OOM in 1,000 steps after growth", f"{ooms} in {steps:,}", is_met)


def _in_every_case(holds_so_far: bool, measured_cases: int) -> bool | None:
    """One case can miss such a target, but it takes all to meet it."""
    return None if holds_so_far and measured_cases < len(CASES) else holds_so_far
