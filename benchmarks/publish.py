"""Add a folder's results to the published ones, and put their tables in ``docs/benchmarks.md``.

python -m benchmarks.publish results

A table's place in the page is the line ``<!-- its name -->``. The text around it is left for you to bring up to date.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks import one_in_ten, overhead
from benchmarks.commands import run_command
from benchmarks.peers.table import epoch_tables, hostile_tables
from benchmarks.store import PUBLISHED, Store, print_tables

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"

_NAMES = ("tuning", "epochs", "hostile", "one_in_ten", "overhead", "start_up")


def all_tables(store: Store) -> dict[str, str]:
    return epoch_tables(store) | hostile_tables(store) | one_in_ten.tables(store) | overhead.tables(store)


def filled(page: str, tables: dict[str, str]) -> str:
    for name, table in tables.items():
        mark = f"<!-- {name} -->\n"
        if mark not in page:
            raise ValueError(f"The page has no line {mark.strip()} for that table.")
        before, _, after = page.partition(mark)
        page = f"{before}{mark}{table}\n" + re.sub(r"\A(\|.*\n)*", "", after)
    return page


def publish(folder: Path, published: Store, page: Path) -> None:
    new = Store(folder)
    if not any(map(new.read, _NAMES)):
        raise ValueError(f"{folder} holds no results. Give the folder that was --out.")
    for name in _NAMES:
        known = published.read(name)
        for row in new.read(name):
            if row not in known:
                published.add(name, row)
    tables = all_tables(published)
    page.write_text(filled(page.read_text(encoding="utf-8"), tables), encoding="utf-8")
    print_tables(tables)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    run_command(parser, lambda args: publish(args.folder, PUBLISHED, PAGE), argv)


if __name__ == "__main__":
    main()
