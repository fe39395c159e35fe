"""The results as Markdown."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from benchmarks.peers.hostile_table import hostile_sections
from benchmarks.peers.markup import NONE, conditions, table
from benchmarks.peers.names import CAVEAT, LABELS, MAX_DURATION, MEMGUARD
from benchmarks.peers.speed import clock_speed, mean_share
from benchmarks.peers.store import Row
from benchmarks.peers.summary import ArmResults, CaseResults, Spread, timed_steps
from benchmarks.peers.targets import capped_mean, verdicts

_VERDICTS = {True: "met", False: "**missed**", None: "too little measured"}


def markdown(cases: Sequence[CaseResults], hostile_runs: Sequence[Row], plot_name: str) -> str:
    targets = ([target, measured, _VERDICTS[is_met]] for target, measured, is_met in verdicts(cases))
    parts = [
        "# Results against the peers",
        "Written by `python -m benchmarks.peers table` from the raw results. A dash is an arm that was not measured.",
        f"![Each arm's speed in each case]({plot_name})",
        "## memguard's speed over each arm's",
        "Unpadded audio seconds per second. The mean of the repeats, ± half of their range. Under 1, the arm wins.",
        _ratios(cases),
        CAVEAT,
        "## Targets",
        table(["target", "measured", "verdict"], targets),
    ]
    for case in cases:
        parts += [f"## {case.name}", conditions(case.run), _details(case), *_growth(case)]
    return "\n\n".join([*parts, *hostile_sections(hostile_runs), CAVEAT]) + "\n"


def _ratios(cases: Sequence[CaseResults]) -> str:
    arms = [arm for arm in LABELS if arm != MEMGUARD and any(arm in case.arms for case in cases)]
    rows = [[case.name, *(_spread(case.ratio(MEMGUARD, arm), 2) for arm in arms)] for case in cases]
    means = (capped_mean(cases, MEMGUARD, arm) for arm in arms)
    rows.append(["geometric mean (capped cases)", *(f"**{m[0]:.2f}** ({m[1]})" if m else NONE for m in means)])
    return table(["case", *(LABELS[arm] for arm in arms)], rows)


def _details(case: CaseResults) -> str:
    header = ["arm", "audio s/s", f"over {MAX_DURATION}", "by the clock", "timed steps", "frame padding"]
    header += ["token padding", "mean peak", "OOMs", "crashes", "dropped", "tuning", "setting"]
    rows = (
        [
            LABELS[name],
            _spread(Spread.of(list(arm.speeds.values())), 0),
            _spread(case.ratio(name, MAX_DURATION), 2),
            *_measured(arm),
            *map(str, (arm.ooms, arm.crashes, arm.dropped)),
            *_tuning(arm),
        ]
        for name, arm in case.arms.items()
    )
    return table(header, rows)


def _measured(arm: ArmResults) -> list[str]:
    if not arm.finished:
        return [NONE] * 5
    paddings = (fmean(row["mix"][axis] for row in arm.finished) for axis in ("frame_padding", "token_padding"))
    shares = (f"{share:.0%}" for share in (*paddings, mean_share(arm.steps)))
    return [f"{clock_speed(arm.steps):.0f}", str(len(arm.steps)), *shares]


def _tuning(arm: ArmResults) -> list[str]:
    row = arm.rows[-1]
    if row["tuning"] is None:
        return ["none", NONE]
    recipe, seconds = row["tuning"]["recipe"], row["tuning"]["seconds"]
    if not row["tuning"]["trials"]:
        return ["none", f"microbatches of {row['microbatch_size']}" if row["microbatch_size"] else NONE]
    if "buckets" in recipe:
        sizes = [size for _, _, size in recipe["buckets"]]
        return [f"{seconds:.0f} s", f"batches of {min(sizes)} to {max(sizes)}"]
    return [f"{seconds:.0f} s", ", ".join(f"{name}={value}" for name, value in recipe.items() if value)]


def _growth(case: CaseResults) -> Iterator[str]:
    if case.growth is None:
        return
    row = case.growth.rows[-1]
    if row["error"] is not None:
        yield f"memguard failed while it grew: {row['error']}"
        return
    text = (
        f"memguard's first {len(row['steps'])} steps, which are not in the table, trained "
        f"{clock_speed(timed_steps(row)):.0f} audio seconds per second, with {row['ooms']} OOMs."
    )
    if settling := case.settling():
        text += f" Its next stretch ran at {settling[0]:.0%} of the speed of the one that ended at step {settling[1]}."
    yield text


def _spread(spread: Spread | None, decimals: int) -> str:
    if spread is None:
        return NONE
    half = (spread.high - spread.low) / 2
    return f"{spread.mean:.{decimals}f}" + (f" ± {half:.{decimals}f}" if half else "")
