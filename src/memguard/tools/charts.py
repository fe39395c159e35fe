"""The report's charts, as inline SVG: memory over time, and scatter plots with a dot for each step."""

import io
import re
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from memguard.log import clipped
from memguard.tools.history import Steps, Training
from memguard.units import GIB, KIB, MIB

Floats = NDArray[np.float64]

_BLUE, _RED, _AMBER, _GREEN, _VIOLET = "#2563eb", "#dc2626", "#d97706", "#059669", "#9333ea"
_PALE, _GREY, _INK = "#bfd3fa", "#8b95a5", "#1f2937"
_BUDGET: dict[str, Any] = {"color": _GREEN, "linewidth": 1.4, "linestyle": "--", "label": "budget", "zorder": 4}
_CAPACITY: dict[str, Any] = {"color": _INK, "linewidth": 1.2, "label": "capacity"}
_WIDE, _HALF = (11.0, 3.7), (5.35, 3.4)
#: These bound the marks in a chart, however many steps it shows.
_SLICES, _CELLS, _MOST_POINTS = 500, (160, 100), 1200
_STYLE: dict[str, Any] = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.sans-serif": ["Inter", "Segoe UI", "Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 9.5,
    "grid.color": "#edf0f4",
    "svg.fonttype": "none",
    "text.parse_math": False,
}


def draw_charts(training: Training) -> dict[str, str]:
    """By name. A chart with nothing to show is left out."""
    capacity_bytes = training.steps.capacity_bytes.max()
    scale, unit = next((pair for pair in ((GIB, "GiB"), (MIB, "MiB")) if capacity_bytes >= pair[0]), (KIB, "KiB"))
    with matplotlib.style.context(["default", "seaborn-v0_8-whitegrid", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its own fonts.
        charts = _scatter_plots(training, scale, unit)
        for name, size in (("memory", _WIDE), ("narrow memory", _HALF)):
            charts[name] = _memory(_axes("step", unit, size), training, scale)
        return {name: _svg(axes) for name, axes in charts.items()}


def _scatter_plots(training: Training, scale: int, unit: str) -> dict[str, Axes]:
    steps, (rescued, usual_seconds) = training.steps, training.rescues()
    usual, timed, offloaded = steps[steps.is_usual], steps[steps.is_timed], steps[steps.is_offloaded]
    work = f"batch size x {clipped(training.unit, 40)}"
    # For each: the dots' colours, then the label and the values of x, and of y.
    plots = {
        "signature": (
            _by_help(steps),
            (work, steps.batch_size * steps.frames),
            (f"needed, {unit}", (steps.needed_bytes + steps.foreign_bytes) / scale),
        ),
        "predicted": (
            _by_help(usual),
            (f"predicted, {unit}", usual.predicted_bytes / scale),
            (f"measured, {unit}", usual.batch_peak_bytes / scale),
        ),
        "time": (_by_delay(timed), (work, timed.batch_size * timed.frames), ("milliseconds", 1000 * timed.seconds)),
        "rescues": (
            _by_help(rescued),
            ("true need, % of capacity", 100 * rescued.need_share),
            ("times as long as on an endless GPU", rescued.seconds / usual_seconds),
        ),
        "sizes": (_by_help(steps), ("step", steps.step), ("examples", steps.batch_size)),
        "offloaded": (
            _by_help(offloaded),
            ("step", offloaded.step),
            (f"on the host, {unit}", offloaded.offloaded_bytes / scale),
        ),
    }
    if steps.is_split.any():
        plots["microbatches"] = _by_help(steps), ("step", steps.step), ("micro-batches", np.maximum(steps.pieces, 1))
    charts = {}
    for name, (groups, (x_label, x), (y_label, y)) in plots.items():
        if np.isfinite(x + y).any():
            charts[name] = axes = _axes(x_label, y_label, _HALF)
            for chosen, color, label in groups:
                _dots(axes, x[chosen], y[chosen], color, label)
            if name == "signature":
                axes.axhline(steps.target_bytes[-1] / scale, **_BUDGET)
                axes.axhline(steps.capacity_bytes[-1] / scale, **_CAPACITY)
            if name == "predicted":
                axes.axline((0, 0), slope=1, color=_INK, linewidth=0.8, label="exact")
            axes.set_xlim(0 if name in ("signature", "predicted", "time") else None)
            axes.set_ylim(0, 1.08 * axes.dataLim.y1 or 1)
    return charts


def _by_help(steps: Steps) -> list[tuple[Any, str, str]]:
    return [
        (~steps.is_helped & ~steps.is_split, _BLUE, "ran as it was"),
        (~steps.is_helped & steps.is_split, _AMBER, "split"),
        (steps.is_recomputed & ~steps.is_offloaded, _VIOLET, "recomputed"),
        (steps.is_offloaded, _RED, "used the host"),
    ]


def _by_delay(steps: Steps) -> list[tuple[Any, str, str]]:
    retried, is_new = steps.retries > 0, steps.is_new_shape == 1
    return [
        (~retried & steps.is_usual & is_new, _AMBER, "new shape"),
        (~retried & steps.is_usual & ~is_new, _BLUE, "seen before"),
        (~retried & ~steps.is_usual, _VIOLET, "rescued or split"),
        (retried, _RED, "retried"),
    ]


def _memory(axes: Axes, training: Training, scale: int) -> Axes:
    steps, ooms = training.steps, training.events("oom")

    def line(values: Floats, extreme: np.ufunc = np.maximum) -> tuple[Floats, Floats]:
        x, y = envelope(steps.step, values / scale, extreme)
        return np.append(x, steps.step.max() + 1), np.append(y, y[-1])

    used, reserved = line(steps.peak_bytes + steps.foreign_bytes), line(steps.peak_reserved_bytes + steps.foreign_bytes)
    axes.fill_between(*used, step="post", color=_PALE, alpha=0.55, linewidth=0)
    axes.step(*used, where="post", color=_BLUE, linewidth=1.2, label="peak in use", zorder=3)
    axes.step(*reserved, where="post", color=_GREY, linewidth=1, label="with cache")
    resting = line(steps.resting_bytes + steps.foreign_bytes)
    axes.fill_between(*resting, step="post", color=_BLUE, alpha=0.3, linewidth=0, label="between steps")
    axes.step(*line(steps.target_bytes, np.minimum), where="post", **_BUDGET)
    axes.step(*line(steps.capacity_bytes, np.minimum), where="post", **_CAPACITY)

    helped = steps[steps.is_helped]
    points = list(zip(helped.step, helped.needed_bytes + helped.foreign_bytes, strict=True))
    # A split batch's own record has the need of its micro-batches.
    foreign = dict(steps[steps.is_split][["step", "foreign_bytes"]].tolist())
    points += [(o.step, o.needed_bytes + foreign[o.step]) for o in ooms if o.stage == "train" and o.step in foreign]
    x, needs = spread(*(np.reshape(points, (-1, 2)) / (1, scale) + (0.5, 0)).T)
    top = steps.capacity_bytes.max() / scale
    _marks(axes, x[needs > 4 * top].tolist(), 4 * top, marker="^", color=_VIOLET, label="over 4 x capacity")
    needs = np.minimum(needs, 4 * top)  # Higher ones would flatten all else.
    _dots(axes, x, needs, _VIOLET, "true need")
    axes.vlines(x, np.minimum(needs, top), needs, color=_VIOLET, linewidth=0.8, alpha=0.4)
    changes = [change.step for change in training.events("plan") if change.moved]
    _marks(axes, changes, 1.05 * top, marker="v", color=_AMBER, label="plan change")
    _marks(axes, [oom.step + 0.5 for oom in ooms], top, marker="X", color=_RED, label="did not fit", markersize=7)
    _marks(axes, [run.span.start for run in training.runs[1:]], 0, marker="^", color=_INK, label="resumed")
    axes.set_ylim(0, max(1.1 * top, 1.02 * reserved[1].max(), 1.05 * needs.max(initial=0)))
    axes.margins(x=0.008)
    return axes


def _axes(x_label: str, y_label: str, size: tuple[float, float]) -> Axes:
    axes = Figure(figsize=size, layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set(major_locator=MaxNLocator(6, integer=True, min_n_ticks=3), major_formatter="{x:,.10g}")
    return axes


def _dots(axes: Axes, x: Floats, y: Floats, color: str, label: str) -> None:
    x, y = spread(x, y)
    if len(x):
        axes.plot(x, y, "o", color=color, label=label, markersize=3.5 if len(x) > 50 else 6, mew=0, alpha=0.65)


def _marks(axes: Axes, steps: Sequence[float], height: float, **style: Any) -> None:
    if steps:
        x, y = envelope(np.array(steps, dtype=float), np.full(len(steps), height))
        axes.plot(x, y, linestyle="", markeredgewidth=0, clip_on=False, zorder=5, **style)


def _svg(axes: Axes) -> str:
    figure, text = axes.figure, io.StringIO()
    assert isinstance(figure, Figure)
    spacing = {"handletextpad": 0.4, "columnspacing": 1.2, "handlelength": 1.4, "borderaxespad": 0.1}
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1.01), ncols=int(figure.get_figwidth() / 1.1), **spacing)
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # HTML needs no prologue or namespaces, and the page sets the size.
    return re.sub(r"\A.*?<svg [^>]*?(viewBox=\"[^\"]*\")[^>]*>", r"<svg \1>", text.getvalue(), flags=re.DOTALL)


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


def _cell(values: Floats, count: int) -> Any:
    return np.floor((values - values.min()) / (np.ptp(values) or 1) * count)
