"""The results as a picture."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.peers.names import CAVEAT, GUARDED, LABELS, MAX_DURATION
from benchmarks.peers.summary import CaseResults, Spread

_OURS, _THEIRS = "#0072b2", "#9aa0a6"


def draw(cases: Sequence[CaseResults], path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and a run on the GPU has no use for it.

    arms = [arm for arm in LABELS if any(arm in case.arms for case in cases)]
    columns = min(len(cases), 4)
    rows = -(-len(cases) // columns)
    figure = Figure(figsize=(max(2.5 + 2.8 * columns, 8), 1 + 2.6 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for panel, case in zip(panels, cases, strict=False):
        for place, arm in enumerate(arms):
            if arm in case.arms and (speed := Spread.of(list(case.arms[arm].speeds.values()))):
                spread = [[max(speed.mean - speed.low, 0)], [max(speed.high - speed.mean, 0)]]
                bars = panel.barh(place, speed.mean, xerr=spread, color=_OURS if arm in GUARDED else _THEIRS)
                if ratio := case.ratio(arm, MAX_DURATION):
                    panel.bar_label(bars, [f"{ratio.mean:.2f}x"], padding=3, fontsize=8)
        panel.set_title(f"{case.name}\n{case.run['card']}, {case.run['memory_limit'] or 'whole'}", fontsize=9)
        panel.margins(x=0.2)
        panel.spines[["top", "right"]].set_visible(False)
    for panel in panels[len(cases) :]:
        panel.set_visible(False)
    panels[0].set_yticks(range(len(arms)), [LABELS[arm] for arm in arms])
    panels[0].invert_yaxis()
    figure.suptitle(f"Unpadded audio seconds per second, and the ratio to {MAX_DURATION}")
    figure.supxlabel(f"Whiskers span the repeats.\n{CAVEAT}", fontsize=8)
    figure.savefig(path, dpi=150)
