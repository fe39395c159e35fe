"""The hostile runs as Markdown."""

from collections.abc import Iterable, Iterator, Sequence

from benchmarks.peers.markup import NONE, conditions, table
from benchmarks.peers.names import LABELS, MEMGUARD
from benchmarks.peers.store import Row


def hostile_sections(rows: Sequence[Row]) -> Iterator[str]:
    """A section for each case, cap and set of hazards. It has each arm's latest run in the latest conditions.

    No speeds are compared between arms here, so their commits may differ.
    """
    for key, run in {_key(row): row["run"] for row in rows}.items():
        by_arm = {row["arm"]: row for row in rows if _key(row) == key and _is_alike(row["run"], run)}
        case, limit, hazards = key
        yield f"## Hostile run: {case}, {limit or 'whole card'}, {', '.join(hazards)}"
        yield conditions({**run, "commit": _commits(by_arm.values(), run["commit"])})
        header = ["arm", "outcome", "seconds", "steps", "OOMs", "dropped", "corrupt transcripts", "neighbour's share"]
        yield table(header, map(_outcome, by_arm.values()))
        if phases := by_arm.get(LABELS[MEMGUARD], {}).get("phases"):
            header = ["memguard's phase", "steps", "audio s/s", "batch size", "mean peak", "OOMs"]
            yield table(header, ([name, *_phase(figures)] for name, figures in phases.items()))


def _key(row: Row) -> tuple[str, str | None, tuple[str, ...]]:
    return row["run"]["case"], row["run"]["memory_limit"], tuple(sorted(row["hazards"]))


def _is_alike(run: Row, latest: Row) -> bool:
    return {**run, "commit": latest["commit"]} == latest


def _commits(rows: Iterable[Row], latest: str) -> str:
    others = [f"{row['arm']}: {commit}" for row in rows if (commit := row["run"]["commit"]) != latest]
    return f"{latest} ({', '.join(others)})" if others else latest


def _outcome(row: Row) -> list[str]:
    kind = (row["error"] or "").partition(":")[0]
    if "trained_steps" not in row:  # Its process died, and the figures with it.
        return [row["arm"], f"died ({kind})", *[NONE] * 4, str(row["corrupt_transcripts"]), NONE]
    outcome = "finished" if row["finished"] else f'crashed in "{row["last_phase"]}" ({kind})'
    counts = (str(row[name]) for name in ("trained_steps", "ooms", "dropped", "corrupt_transcripts"))
    return [row["arm"], outcome, f"{row['trained_seconds']:.0f}", *counts, f"{row['neighbour_share']:.0%}"]


def _phase(figures: Row) -> list[str]:
    share = figures["peak_share"]
    return [
        str(figures["steps"]),
        str(figures["audio_seconds_per_second"]),
        f"{figures['batch_size']:.0f}",
        NONE if share is None else f"{share:.0%}",
        str(figures["ooms"]),
    ]
