"""Drawing any number of steps with few marks, without losing the extremes."""

import numpy as np

from memguard.tools.report.training import Floats

_SLICES = 500
_CELLS = 160, 100
_MOST_POINTS = 1200


def envelope(x: Floats, y: Floats, extreme: np.ufunc = np.maximum) -> tuple[Floats, Floats]:
    """The extreme ``y`` in each narrow slice of ``x``, at the slice's first ``x``."""
    order = np.argsort(x, kind="stable")
    x, y = x[order], y[order]
    _, starts = np.unique(_cell(x, _SLICES), return_index=True)
    return x[starts], extreme.reduceat(y, starts)


def spread(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """The highest point in each cell of a grid. Crowds thin out, and a point that stands alone stays."""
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
