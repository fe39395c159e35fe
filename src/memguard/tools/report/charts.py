"""The report's charts, as inline SVG."""

import io
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, StrMethodFormatter

from memguard.log import plain
from memguard.tools.history import (
    Floats,
    Steps,
    TrainingHistory,
    foreign_bytes,
    is_offloaded,
    is_recomputed,
    is_split,
    need_shares,
    needed_bytes,
    ran_whole,
    timed,
    used_bytes,
)
from memguard.units import GIB, KIB, MIB

_BLUE, _RED, _AMBER, _GREEN, _VIOLET = "#2563eb", "#dc2626", "#d97706", "#059669", "#9333ea"
_PALE, _GREY, _INK = "#bfd3fa", "#8b95a5", "#1f2937"
_WIDE, _HALF = (11.0, 3.7), (5.35, 3.4)
#: These bound the marks in a chart, however many steps it shows.
_SLICES, _CELLS, _MOST_POINTS = 500, (160, 100), 1200
_STYLE: dict[str, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#cbd2dc",
    "axes.grid": True,
    "axes.labelcolor": "#5b6575",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.sans-serif": ["Inter", "Segoe UI", "Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 9.5,
    "grid.color": "#edf0f4",
    "legend.frameon": False,
    "svg.fonttype": "none",
    "text.color": _INK,
    "text.parse_math": False,
    "xtick.color": "#5b6575",
    "xtick.major.size": 0,
    "ytick.color": "#5b6575",
    "ytick.major.size": 0,
}


def draw_charts(training: TrainingHistory) -> dict[str, str]:
    """By name. A chart with nothing to show is left out."""
    charts = {"signature": _signature, "predicted": _predicted, "sizes": _sizes, "time": _time, "rescues": _rescues}
    charts |= {"offloaded": _offloaded, "microbatches": _microbatches, "narrow memory": _memory}
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its own fonts.
        drawn = {name: _svg(draw, training, _HALF) for name, draw in charts.items()}
        drawn["memory"] = _svg(_memory, training, _WIDE)
    return {name: svg for name, svg in drawn.items() if svg}


def _svg(draw: Callable[[Axes, TrainingHistory], None], training: TrainingHistory, size: tuple[float, float]) -> str:
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    draw(axes, training)
    if not axes.has_data():
        return ""
    axes.set_ylim(0, axes.get_ylim()[1] if draw is _memory else 1.08 * axes.dataLim.y1 or 1)
    if axes.get_legend_handles_labels()[1]:
        spacing = {"handletextpad": 0.4, "columnspacing": 1.2, "handlelength": 1.4, "borderaxespad": 0.1}
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1.01), ncols=int(size[0] / 1.1), **spacing)
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # HTML needs no prologue or namespaces, and the page sets the size.
    return re.sub(r"\A.*?<svg [^>]*?(viewBox=\"[^\"]*\")[^>]*>", r"<svg \1>", text.getvalue(), flags=re.DOTALL)


def _memory(axes: Axes, training: TrainingHistory) -> None:
    steps, (scale, unit) = training.steps, _scale(training)
    foreign = foreign_bytes(steps)

    def line(values: Floats, extreme: np.ufunc = np.maximum) -> tuple[Floats, Floats]:
        x, y = envelope(steps["step"], values / scale, extreme)
        return np.append(x, steps["step"].max() + 1), np.append(y, y[-1])

    axes.fill_between(*line(used_bytes(steps)), step="post", color=_PALE, alpha=0.55, linewidth=0)
    axes.step(*line(used_bytes(steps)), where="post", color=_BLUE, linewidth=1.2, label="peak in use", zorder=3)
    reserved = line(steps["peak_reserved_bytes"] + foreign)
    axes.step(*reserved, where="post", color=_GREY, linewidth=1, label="with cache")
    resting = line(steps["resting_bytes"] + foreign)
    axes.fill_between(*resting, step="post", color=_BLUE, alpha=0.3, linewidth=0, label="between steps")
    budget, capacity = line(steps["target_bytes"], np.minimum), line(steps["capacity_bytes"], np.minimum)
    axes.step(*budget, where="post", color=_GREEN, linewidth=1.4, linestyle="--", label="budget", zorder=4)
    axes.step(*capacity, where="post", color=_INK, linewidth=1.2, label="capacity")

    helped = steps[is_offloaded(steps) | is_recomputed(steps)]
    points = list(zip(helped["step"], needed_bytes(helped) + foreign_bytes(helped), strict=True))
    # A split batch's own record has the need of its micro-batches.
    beside = dict(zip(steps["step"][is_split(steps)], foreign[is_split(steps)], strict=True))
    split = [oom for oom in training.events("oom") if oom.stage == "train" and oom.step in beside]
    points += [(oom.step, oom.needed_bytes + beside[oom.step]) for oom in split]
    x, needs = spread(*(np.reshape(points, (-1, 2)) / (1, scale) + (0.5, 0)).T)
    top = steps["capacity_bytes"].max() / scale
    if (needs > 4 * top).any():  # They would flatten all else.
        _marks(axes, x[needs > 4 * top].tolist(), 4 * top, marker="^", color=_VIOLET, label="over 4 x capacity")
        needs = np.minimum(needs, 4 * top)
    if _dots(axes, x, needs, _VIOLET, "true need", size=6):
        axes.vlines(x, np.minimum(needs, top), needs, color=_VIOLET, linewidth=0.8, alpha=0.4)
    changes = [change.step for change in training.events("plan") if change.moved]
    _marks(axes, changes, 1.05 * top, marker="v", color=_AMBER, label="plan change")
    ooms = [oom.step + 0.5 for oom in training.events("oom")]
    _marks(axes, ooms, top, marker="X", color=_RED, label="did not fit", markersize=7)
    _marks(axes, [run.first_step or 0 for run in training.runs[1:]], 0, marker="^", color=_INK, label="resumed")
    axes.set(
        xlabel="step", ylabel=unit, ylim=(0, max(1.1 * top, 1.02 * reserved[1].max(), 1.05 * needs.max(initial=0)))
    )
    axes.margins(x=0.008)
    _count_steps(axes)


def _signature(axes: Axes, training: TrainingHistory) -> None:
    steps, (scale, unit) = training.steps, _scale(training)
    if _dots_by_way(axes, steps, _work(steps), (needed_bytes(steps) + foreign_bytes(steps)) / scale):
        axes.axhline(steps["target_bytes"][-1] / scale, color=_GREEN, linewidth=1.4, linestyle="--", label="budget")
        axes.axhline(steps["capacity_bytes"][-1] / scale, color=_INK, linewidth=1.2, label="capacity")
    axes.set_ylabel(f"needed, {unit}")
    _label_work(axes, training)


def _predicted(axes: Axes, training: TrainingHistory) -> None:
    steps, (scale, unit) = training.steps[ran_whole(training.steps)], _scale(training)
    predicted, measured = steps["predicted_bytes"] / scale, steps["batch_peak_bytes"] / scale
    if _dots(axes, predicted, measured, _BLUE, "a step"):
        axes.axline((0, 0), slope=1, color=_INK, linewidth=0.8, label="exact")
    axes.set(xlabel=f"predicted, {unit}", ylabel=f"measured, {unit}", xlim=(0, None))


def _sizes(axes: Axes, training: TrainingHistory) -> None:
    steps = training.steps
    _dots_by_way(axes, steps, steps["step"], steps["batch_size"])
    axes.set(xlabel="step", ylabel="examples")
    _count_steps(axes)


def _microbatches(axes: Axes, training: TrainingHistory) -> None:
    if is_split(steps := training.steps).any():
        _dots_by_way(axes, steps, steps["step"], np.maximum(steps["pieces"], 1))
    axes.set(xlabel="step", ylabel="micro-batches")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    _count_steps(axes)


def _offloaded(axes: Axes, training: TrainingHistory) -> None:
    steps, (scale, unit) = training.steps[is_offloaded(training.steps)], _scale(training)
    _dots_by_way(axes, steps, steps["step"], steps["offloaded_bytes"] / scale)
    axes.set(xlabel="step", ylabel=f"on the host, {unit}")
    _count_steps(axes)


def _rescues(axes: Axes, training: TrainingHistory) -> None:
    steps, usual_seconds = training.rescues()
    _dots_by_way(axes, steps, 100 * need_shares(steps), steps["seconds"] / usual_seconds)
    axes.set(xlabel="true need, % of capacity", ylabel="times as long as on an endless GPU")


def _time(axes: Axes, training: TrainingHistory) -> None:
    steps = timed(training.steps)
    retried, is_new = steps["retries"] > 0, steps["is_new_shape"] == 1
    is_whole = ran_whole(steps)
    for chosen, color, label in (
        (~retried & is_whole & is_new, _AMBER, "new shape"),
        (~retried & is_whole & ~is_new, _BLUE, "seen before"),
        (~retried & ~is_whole, _VIOLET, "rescued or split"),
        (retried, _RED, "retried"),
    ):
        _dots(axes, _work(steps)[chosen], 1000 * steps["seconds"][chosen], color, label)
    axes.set_ylabel("milliseconds")
    _label_work(axes, training)


def _dots(axes: Axes, x: Floats, y: Floats, color: str, label: str, size: float = 3.5) -> bool:
    """Returns whether there was any to draw."""
    x, y = spread(x, y)
    if len(x):
        axes.plot(x, y, "o", color=color, label=label, markersize=size, markeredgewidth=0, alpha=0.65)
    return len(x) > 0


def _dots_by_way(axes: Axes, steps: Steps, x: Floats, y: Floats) -> bool:
    """Coloured by how each batch ran."""
    split, offloaded, recomputed = is_split(steps), is_offloaded(steps), is_recomputed(steps)
    ways = [
        (~split & ~offloaded & ~recomputed, _BLUE, "ran as it was"),
        (split & ~offloaded & ~recomputed, _AMBER, "split"),
        (recomputed & ~offloaded, _VIOLET, "recomputed"),
        (offloaded, _RED, "used the host"),
    ]
    drawn = [_dots(axes, x[way], y[way], color, label, size=3.5 if way.sum() > 50 else 6) for way, color, label in ways]
    return any(drawn)


def _marks(axes: Axes, steps: Sequence[float], height: float, **style: Any) -> None:
    if steps:
        x, y = envelope(np.array(steps, dtype=float), np.full(len(steps), height))
        axes.plot(x, y, linestyle="", markeredgewidth=0, clip_on=False, zorder=5, **style)


def _count_steps(axes: Axes) -> None:
    axes.xaxis.set(major_locator=MaxNLocator(6, integer=True), major_formatter=StrMethodFormatter("{x:,.0f}"))


def _label_work(axes: Axes, training: TrainingHistory) -> None:
    axes.set(xlabel=f"batch size x {plain(training.unit[:40]).plain}", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _work(steps: Steps) -> Floats:
    work: Floats = steps["batch_size"] * steps["frames"]
    return work


def _scale(training: TrainingHistory) -> tuple[int, str]:
    capacity_bytes = training.steps["capacity_bytes"].max()
    return next(((size, name) for size, name in ((GIB, "GiB"), (MIB, "MiB")) if capacity_bytes >= size), (KIB, "KiB"))


def envelope(x: Floats, y: Floats, extreme: np.ufunc = np.maximum) -> tuple[Floats, Floats]:
    """The extreme ``y`` in each narrow slice of ``x``, at the slice's first ``x``."""
    order = np.argsort(x, kind="stable")
    x, y = x[order], y[order]
    _, starts = np.unique(_cell(x, _SLICES), return_index=True)
    return x[starts], extreme.reduceat(y, starts)


def spread(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """The highest point in each cell of a grid. Dense regions are thinned, and isolated points are kept."""
    known = np.isfinite(x) & np.isfinite(y)
    order = np.argsort(-y[known], kind="stable")
    x, y = x[known][order], y[known][order]
    columns, rows = _CELLS
    while len(x) > _MOST_POINTS:
        _, kept = np.unique(_cell(x, columns) * (rows + 1) + _cell(y, rows), return_index=True)
        x, y = x[np.sort(kept)], y[np.sort(kept)]
        columns, rows = columns * 3 // 4, rows * 3 // 4
    return x, y


def _cell(values: Floats, count: int) -> Floats:
    cells: Floats = np.floor((values - values.min()) / (np.ptp(values) or 1) * count)
    return cells
