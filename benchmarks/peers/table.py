"""The figures that the raw results give, and their tables.

Speeds are compared only within one *run*, which is one call of a command, and so one machine on one day.
"""

import sys
from collections.abc import Callable, Sequence
from itertools import groupby
from statistics import fmean, geometric_mean

from benchmarks.figures import first_near_budget
from benchmarks.peers.arms import CUDNN, GUARDED, MEMGUARD, PEERS, TUNED, peers_for
from benchmarks.peers.cases import BUCKETS
from benchmarks.peers.training import Step, speed
from benchmarks.store import Row, Store, markdown

#: The rows of one case in one run, by arm.
Arms = dict[str, Row]

_OF_ALL_CASES = ("gpu", "memory_limit", "hours", "versions")
_OF_A_HOSTILE_RUN = ("conditions", "hazards", "length")
_MEMORY_FRACTION = 0.85  # The guard's default, which every arm of memguard has.
_TIE = 0.99  # Two epochs of one peer differ by as much.


def epochs_of(row: Row) -> list[list[Step]]:
    """An arm that crashed has none."""
    steps = [] if row["error"] else (Step(*step) for step in row["steps"])
    return [list(epoch) for _, epoch in groupby(steps, key=lambda step: step.epoch)]


def epoch_speeds(row: Row) -> list[float]:
    return [speed(epoch) for epoch in epochs_of(row)]


def steps_to_budget(row: Row) -> int | None:
    shares = enumerate(Step(*step).peak_share for step in row["steps"])
    return first_near_budget({count: share / _MEMORY_FRACTION for count, share in shares if share is not None})


def latest_runs(rows: Sequence[Row], is_wanted: Callable[[Arms], object] = bool) -> dict[str, Arms]:
    """For each case, the last of its runs that is wanted."""
    runs: dict[tuple[str, str], Arms] = {}
    for row in rows:
        runs.setdefault((row["case"], row["run"]), {})[row["arm"]] = row
    return {case: arms for (case, _), arms in runs.items() if is_wanted(arms)}


def has_all_peers(arms: Arms) -> bool:
    case = next(iter(arms.values()))["case"]
    return arms.keys() >= set(peers_for(case.split("-")[0])) and bool(_peers(arms))


def fastest_peers(arms: Arms, epochs: int) -> dict[str, int]:
    """The peers to run again, and for how many epochs. One will do if it is as fast as any, first and later."""
    speeds = {name: _first_and_later(epoch_speeds(row)) for name, row in _peers(arms).items()}
    first, later = max(speeds, key=lambda name: speeds[name][0]), max(speeds, key=lambda name: speeds[name][-1])
    for name in (later, first):
        if speeds[name][0] >= _TIE * speeds[first][0] and speeds[name][-1] >= _TIE * speeds[later][-1]:
            return {name: epochs}
    return {later: epochs, first: 1}


def epoch_tables(store: Store) -> dict[str, str]:
    rows, tables = store.read("epochs"), {}
    if cases := latest_runs(rows, lambda arms: MEMGUARD in arms and _peers(arms)):
        ours = [arms[MEMGUARD] for arms in cases.values()]
        if len({str([*map(row["conditions"].get, _OF_ALL_CASES)]) for row in ours}) > 1:
            raise ValueError("The cases differ in GPU, limit, hours or versions. Run them again, together.")
        if len({row["source"] for row in ours}) > 1:
            print("warning: the cases were measured with different versions of memguard's source.", file=sys.stderr)
        tables |= {"peers": _against_peers(cases), "details": _details(cases)}
    if cases := latest_runs(rows, lambda arms: MEMGUARD in arms and {CUDNN, TUNED} & arms.keys()):
        tables["attention"] = _attention(cases)
    return tables


def _against_peers(cases: dict[str, Arms]) -> str:
    rows, ratios = [], []
    for case, arms in cases.items():
        ours, peers = epoch_speeds(arms[MEMGUARD]), _peers(arms)
        theirs = _best_by_epoch([epoch_speeds(row) for row in peers.values()])
        tried = [name + " (crashed)" * (name not in peers) for name in PEERS if name in arms]
        names = "all" if has_all_peers(arms) and len(tried) == len(peers) else ", ".join(tried)
        by_epoch = _divide(ours, theirs)
        rows.append([case, _speeds(ours), _speeds(theirs), names, *_ratios(by_epoch)])
        ratios.append(_first_and_later(by_epoch))
    means = [geometric_mean(column) for column in zip(*ratios, strict=False)]
    rows.append(["geometric mean", "", "", "", *_ratios(means)])
    return markdown(["case", MEMGUARD, "the fastest peer", "peers in the run", "ratio, first", "ratio, later"], rows)


def _details(cases: dict[str, Arms]) -> str:
    """The padding and the peak are of the later epochs, beside those of the peer that was fastest in them."""
    rows = []
    for case, arms in cases.items():
        ours, peers = arms[MEMGUARD], _peers(arms).values()
        fastest = max(peers, key=lambda row: sum(epoch_speeds(row)[1:]))
        both = [[step for epoch in epochs_of(row)[1:] for step in epoch] for row in (ours, fastest)]
        reached = steps_to_budget(ours)
        cells = [case, "never" if reached is None else str(reached), str(ours["ooms"]), "", "", ""]
        if all(both):
            ratios = _divide(_full_batch_speeds(ours), _best_by_epoch([*map(_full_batch_speeds, peers)]))
            shares = (" / ".join(map(text, both)) for text in (_padding, _mean_peak))
            cells[3:] = [f"{fmean(ratios):.2f}" if ratios else "", *shares]
        rows.append(cells)
    header = ["case", "steps to the budget", "OOMs", "ratio, full batches only", "padded frames", "mean peak"]
    return markdown(header, rows)


def _attention(cases: dict[str, Arms]) -> str:
    rows = []
    for case, arms in cases.items():
        for name in filter(arms.__contains__, (CUDNN, TUNED)):
            speeds = epoch_speeds(arms[name])
            rows.append([case, name, _speeds(speeds), *_ratios(_divide(speeds, epoch_speeds(arms[MEMGUARD])))])
    return markdown(["case", "arm", "speed", "ratio, first", "ratio, later"], rows)


def hostile_tables(store: Store) -> dict[str, str]:
    """Of the latest run. A peer that crashed in an earlier one of the same kind stays, since it has no speed."""
    if not (runs := store.read("hostile")):
        return {}
    alike = (row for row in runs if all(row[key] == runs[-1][key] for key in _OF_A_HOSTILE_RUN))
    arms = {
        name: row
        for name, row in {row["arm"]: row for row in alike}.items()
        if row["run"] == runs[-1]["run"] or (row["error"] and name not in GUARDED)
    }
    speeds = {name: _whole_and_end(row) for name, row in arms.items()}
    rows = []
    for name, row in sorted(arms.items(), key=lambda arm: (arm[0] != MEMGUARD, bool(arm[1]["error"]))):
        error, seconds = row["error"], sum(Step(*step).seconds for step in row["steps"])
        outcome = f'{error.partition(":")[0]} in "{row["last_phase"]}"' if error else "finished"
        pairs = () if name in GUARDED else zip(speeds.get(MEMGUARD, ()), speeds[name], strict=False)
        ratios = " / ".join(f"{ours / theirs:.2f}" if theirs else "∞" for ours, theirs in pairs)
        counts = f"{seconds:.0f}", str(row["ooms"]), str(row["dropped"])
        rows.append([name, outcome, *counts, " / ".join(f"{each:.0f}" for each in speeds[name]), ratios])
    header = ["arm", "outcome", "seconds", "OOMs", "examples dropped", "speed", "memguard's ratio"]
    return {"hostile": markdown(header, rows)}


def _whole_and_end(row: Row) -> list[float]:
    if row["error"]:
        return []
    return [speed([Step(*step) for step in row["steps"]]), row["phases"][row["last_phase"]]["audio_seconds_per_second"]]


def _peers(arms: Arms) -> Arms:
    """Those that finished."""
    return {name: row for name, row in arms.items() if name in PEERS and not row["error"]}


def _best_by_epoch(arms: Sequence[Sequence[float]]) -> list[float]:
    return [max(arm[epoch] for arm in arms if len(arm) > epoch) for epoch in range(max(map(len, arms)))]


def _full_batch_speeds(row: Row) -> list[float]:
    """In the later epochs. memguard ends an epoch with one part-filled batch, and a peer with one of each bucket."""
    last_steps = 1
    if tuning := row["tuning"]:
        last_steps = len(tuning["recipe"].get("buckets", ())) or BUCKETS[row["case"].split("-")[1]]
    return [speed(epoch[:-last_steps]) for epoch in epochs_of(row)[1:] if len(epoch) > last_steps]


def _padding(steps: Sequence[Step]) -> str:
    return f"{1 - sum(step.real_frames for step in steps) / sum(step.size * step.frames for step in steps):.1%}"


def _mean_peak(steps: Sequence[Step]) -> str:
    shares = [step.peak_share for step in steps if step.peak_share is not None]
    return f"{fmean(shares):.0%}" if shares else ""


def _divide(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    return [our / their for our, their in zip(ours, theirs, strict=False)]


def _first_and_later(by_epoch: Sequence[float]) -> list[float]:
    return [fmean(part) for part in (by_epoch[:1], by_epoch[1:]) if part]


def _speeds(by_epoch: Sequence[float]) -> str:
    return " / ".join(f"{each:.0f}" for each in _first_and_later(by_epoch)) or "crashed"


def _ratios(by_epoch: Sequence[float]) -> list[str]:
    """The first epoch's, and the mean of the later ones' with half of their range."""
    first, later = by_epoch[:1], by_epoch[1:]
    spread = f" ± {(max(later) - min(later)) / 2:.2f}" if len(later) > 1 else ""
    return [f"{first[0]:.2f}" if first else "", f"**{fmean(later):.2f}**{spread}" if later else ""]
