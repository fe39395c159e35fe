"""The table at the end of training."""

import logging
from collections.abc import Sequence

from rich import box
from rich.table import Table

from memguard.diagnostics.ledger import Ledger
from memguard.log import plain, say
from memguard.planning.buckets import Buckets
from memguard.units import counted, format_bytes


def print_summary(ledger: Ledger, buckets: Buckets | None, fraction: float, pace: Sequence[str], who: str) -> None:
    stats = ledger.stats
    caption = f"Sizes and peaks are of each bucket's last steps. The target is {fraction:.0%}."
    table = Table(box=box.SIMPLE_HEAD, caption=caption, show_edge=False, padding=(0, 0, 0, 1))
    table.add_column("bucket")
    for heading in ("steps", "batch size", "peak allocated", "peak reserved", "share of capacity", "OOMs", "splits"):
        table.add_column("\n".join(heading.rsplit(" ", 1)), justify="right", no_wrap=True)
    for key, row in sorted(ledger.buckets.items()):
        latest = row.latest[-1]
        if buckets is not None and latest.bucket is not None and key < len(buckets):
            label = buckets.label(key)
        else:
            label = f"to {2**key} {latest.signature.unit}" if latest.signature else "all"
        table.add_row(
            plain(label),
            str(row.steps),
            f"{row.batch_size:.0f}" if row.batch_size else "-",
            format_bytes(max(record.peak_allocated_bytes for record in row.latest)),
            format_bytes(max(record.peak_reserved_bytes for record in row.latest)),
            f"{max(record.share for record in row.latest):.0%}",
            str(row.ooms),
            str(row.splits),
        )
    headline = (
        f"{who and f'on {who}alone: '}{counted(stats.steps, 'step')}, {counted(stats.ooms, 'OOM')}, "
        f"{counted(stats.splits, 'batch', 'batches')} split, {f'{stats.offloads} offloaded, ' * bool(stats.offloads)}"
        f"{counted(stats.skipped_examples, 'example')} skipped."
    )
    say(headline, *pace, level=logging.INFO, table=table)
