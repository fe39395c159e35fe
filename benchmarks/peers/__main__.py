"""Compare memguard with the usual ways of sizing batches.

python -m benchmarks.peers run --case rnnt-librispeech --out results
python -m benchmarks.peers table results
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.peers.cases import CASES
from benchmarks.peers.comparison import Comparison
from benchmarks.peers.names import LABELS
from benchmarks.peers.options import add_shared_options, commit_of, open_folder, positive, setting_of
from benchmarks.peers.plot import draw
from benchmarks.peers.store import Store
from benchmarks.peers.stretch import WARM_UP_STEPS
from benchmarks.peers.summary import summarise
from benchmarks.peers.table import markdown


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    running = commands.add_parser("run", help="measure what the folder does not hold yet")
    running.set_defaults(command=run)
    running.add_argument("--case", choices=CASES, nargs="+", required=True)
    running.add_argument("--arms", choices=LABELS, nargs="+", default=tuple(LABELS))
    running.add_argument("--steps", type=positive, default=30, help="the timed steps of each stretch")
    running.add_argument("--most-seconds", type=positive, default=20, help="end a stretch's timed steps after this")
    running.add_argument("--repeats", type=positive, default=2)
    running.add_argument("--growth-steps", type=positive, default=100, help="memguard's steps before its first stretch")
    add_shared_options(running)
    tabling = commands.add_parser("table", help="write the results as a page with a plot, and print the page")
    tabling.set_defaults(command=table)
    tabling.add_argument("folder", type=Path)
    tabling.add_argument("--page", type=Path, help="by default table.md in the folder. The plot goes beside it")
    return parser


def run(args: argparse.Namespace) -> int:
    if args.lengths and len({CASES[case][1] for case in args.case}) > 1:
        raise ValueError("--lengths stands for one corpus, and these cases use two. Run them apart.")
    if args.growth_steps <= WARM_UP_STEPS:
        raise ValueError(f"--growth-steps must be more than the {WARM_UP_STEPS} steps of warm-up.")
    options = {
        "commit": commit_of(args),
        "steps": args.steps,
        "growth_steps": args.growth_steps,
        "most_seconds": args.most_seconds,
    }
    store, isolation = open_folder(args, setting_of(args.case[0], args))
    has_worked = [
        Comparison(setting_of(case, args), isolation, store, **options).run(args.arms, args.repeats)
        for case in args.case
    ]
    return 0 if all(has_worked) else 1


def table(args: argparse.Namespace) -> int:
    store = Store(args.folder)
    cases = summarise(store.results())
    if not cases:
        raise ValueError(f"{args.folder} holds no results. Give the folder that was --out.")
    page = args.page or args.folder / "table.md"
    if page.suffix != ".md" or not page.parent.is_dir():
        raise ValueError(f"--page must be a .md file in a folder that exists, not {page}.")
    plot = page.with_suffix(".png")
    text = markdown(cases, store.hostile_runs(), plot.name)
    page.write_text(text, encoding="utf-8")
    draw(cases, plot)
    print(text, end="")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    try:
        return args.command(args)
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    raise SystemExit(main())
