"""The report as one HTML page that needs no other file and runs no script."""

from datetime import datetime, timezone
from itertools import groupby
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from memguard._version import __version__
from memguard.batches.signature import Signature
from memguard.log import plain
from memguard.memory.meter import Footprint
from memguard.records import read_record
from memguard.tools.history import TrainingHistory
from memguard.tools.report.charts import draw_charts
from memguard.tools.report.facts import clipped
from memguard.tools.report.summary import Row
from memguard.units import format_bytes

_MOST_ROWS = 200
_MOST_CHARACTERS = 1000


def render_page(title: str, summary: Row, training: TrainingHistory | None, problems: list[str]) -> str:
    environment = Environment(
        loader=PackageLoader("memguard.tools.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        bytes=format_bytes,
        duration=_duration,
        figure=lambda value, spec=",": None if value is None else format(value, spec),
        footprint=lambda sizes: read_record(Footprint, sizes),
        ranks=_ranges,
        signature=lambda sizes: read_record(Signature, sizes),
        time=_time,
    )
    charts = {name: Markup(svg) for name, svg in draw_charts(training).items()} if training else {}
    return environment.get_template("page.html").render(
        summary, title=title, charts=charts, problems=problems, most_rows=_MOST_ROWS, version=__version__
    )


def _as_text(value: Any) -> str:
    """Applied to all that the template prints, before it is escaped."""
    if isinstance(value, Markup):
        return value
    return "\N{EN DASH}" if value is None else plain(clipped(str(value), _MOST_CHARACTERS)).plain


def _ranges(ranks: list[int]) -> str:
    """Such as ``0-3, 7``."""
    spans = [[rank for _, rank in span] for _, span in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def _duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    size, unit = next((pair for pair in ((3600, "h"), (60, "min")) if seconds >= 2 * pair[0]), (1, "s"))
    return f"{seconds / size:,.{2 if 0 < seconds < 1 else 1}f} {unit}"


def _time(seconds: float) -> str | None:
    try:
        return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%d %H:%M UTC")
    except (OverflowError, OSError, ValueError):
        return None
