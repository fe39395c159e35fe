"""The raw results as Markdown tables."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import fmean, geometric_mean

from benchmarks.peers.arms import CUDNN, MEMGUARD, PEERS, TUNED
from benchmarks.peers.training import Step, speed
from benchmarks.store import Row, Store

_OF_ALL_CASES = ("gpu", "memory_limit", "hours", "versions")
_OF_A_HOSTILE_RUN = ("conditions", "hazards", "length")


def epoch_speeds(arm: Row) -> list[float]:
    steps = (Step(*step) for step in arm["steps"])
    return [speed(list(epoch)) for _, epoch in groupby(steps, key=lambda step: step.epoch)]


def tables(store: Store) -> Iterator[str]:
    """Of each case's latest run, whose arms all ran on one machine, and of the hostile runs like the latest."""
    latest = {row["conditions"]["case"]: row for row in store.read("epochs")}
    cases = {case: row["arms"] for case, row in latest.items()}
    runs = store.read("hostile")
    hostile = {row["arm"]: row for row in runs if all(row.get(key) == runs[-1].get(key) for key in _OF_A_HOSTILE_RUN)}
    if not cases and not hostile:
        raise ValueError("That folder holds no results. Give the one that was --out.")
    if len({str([row["source"], *map(row["conditions"].get, _OF_ALL_CASES)]) for row in latest.values()}) > 1:
        raise ValueError("The cases differ in GPU, limit, hours or versions. Run them again, together.")
    if cases:
        yield _against_peers(cases)
    if attention := [(case, arms) for case, arms in cases.items() if {CUDNN, TUNED} & arms.keys()]:
        yield _attention(attention)
    if hostile:
        yield _hostile(hostile.values())


def _against_peers(cases: dict[str, Row]) -> str:
    rows, ratios = [], []
    for case, arms in cases.items():
        speeds = _of_finished(arms)
        peers = [speeds[name] for name in PEERS if name in speeds]
        cells = [_speeds(speeds.get(name)) if name in arms else "" for name in (MEMGUARD, *PEERS)]
        by_epoch = [
            ours / max(theirs) for ours, *theirs in zip(speeds.get(MEMGUARD, ()), *peers, strict=False) if theirs
        ]
        rows.append([case, *cells, *_ratios(by_epoch)])
        ratios.append(_first_and_later(by_epoch))
    means = [geometric_mean(column) for column in zip(*ratios, strict=False)]
    rows.append(["geometric mean", *[""] * (1 + len(PEERS)), *_ratios(means)])
    return _table(["case", MEMGUARD, *PEERS, "ratio, first", "ratio, later"], rows)


def _attention(cases: Iterable[tuple[str, Row]]) -> str:
    rows = []
    for case, arms in cases:
        speeds = _of_finished(arms)
        for name in filter(arms.__contains__, (CUDNN, TUNED)):
            pairs = zip(speeds.get(name, ()), speeds.get(MEMGUARD, ()), strict=False)
            ratios = _ratios([ours / without for ours, without in pairs])
            rows.append([case, name, _speeds(speeds.get(name)), *ratios])
    return _table(["case", "arm", "speed", "ratio, first", "ratio, later"], rows)


def _hostile(runs: Iterable[Row]) -> str:
    rows = []
    for run in runs:
        error, seconds = run["error"], sum(Step(*step).seconds for step in run["steps"])
        outcome = f'{error.partition(":")[0]} in "{run["last_phase"]}"' if error else "finished"
        counts = len(run["steps"]), run["ooms"], run["dropped"]
        last_speed = "" if error else run["phases"][run["last_phase"]]["audio_seconds_per_second"]
        rows.append([run["arm"], outcome, f"{seconds:.0f}", *map(str, counts), str(last_speed)])
    return _table(["arm", "outcome", "seconds", "steps", "OOMs", "examples dropped", "speed at the end"], rows)


def _of_finished(arms: Row) -> dict[str, list[float]]:
    """The speed in each epoch, of the arms that did not crash."""
    return {name: epoch_speeds(arm) for name, arm in arms.items() if arm["error"] is None}


def _first_and_later(by_epoch: Sequence[float]) -> list[float]:
    return [fmean(part) for part in (by_epoch[:1], by_epoch[1:]) if part]


def _speeds(by_epoch: Sequence[float] | None) -> str:
    if by_epoch is None:
        return "crashed"
    return " / ".join(f"{speed:.0f}" for speed in _first_and_later(by_epoch))


def _ratios(by_epoch: Sequence[float]) -> list[str]:
    """The first epoch's, and the mean of the later ones' with half of their range."""
    first, later = by_epoch[:1], by_epoch[1:]
    spread = f" ± {(max(later) - min(later)) / 2:.2f}" if len(later) > 1 else ""
    return [f"{first[0]:.2f}" if first else "", f"**{fmean(later):.2f}**{spread}" if later else ""]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
