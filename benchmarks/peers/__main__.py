"""Time whole epochs under memguard, and under the usual ways of sizing batches.

python -m benchmarks.peers run --out results
python -m benchmarks.peers table results
"""

import argparse
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.isolation import Isolation
from benchmarks.peers.arms import CUDNN, MAX_DURATION, MEMGUARD, OOMPTIMIZER_2D, PEERS, QUADRATIC, TUNED, TUNED_PEERS
from benchmarks.peers.cases import CASES, Setting, conditions_of, corpus_of
from benchmarks.peers.options import add_shared_options, case_name, positive, setting_of
from benchmarks.peers.table import epoch_speeds, tables
from benchmarks.peers.training import train
from benchmarks.peers.tuning import Tuner
from benchmarks.store import Row, Store, source_checksum
from memguard.units import parse_limit

_ARMS = (MEMGUARD, *PEERS, CUDNN, TUNED)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    running = commands.add_parser("run", help="tune the peers, and time each case's arms one after another")
    running.set_defaults(command=run)
    running.add_argument("--case", type=case_name, nargs="+", default=CASES, help=f"by default {' '.join(CASES)}")
    running.add_argument("--arms", choices=_ARMS, nargs="+", help="by default all that suit the case")
    running.add_argument("--epochs", type=positive, default=3)
    add_shared_options(running)
    tabling = commands.add_parser("table", help="print a folder's results as Markdown")
    tabling.set_defaults(command=lambda args: print("\n\n".join(tables(Store(args.folder)))))
    tabling.add_argument("folder", type=Path)
    return parser


def arms_for(setting: Setting) -> list[str]:
    arms = [arm for arm in (MEMGUARD, *PEERS) if not (setting.is_ctc and arm == OOMPTIMIZER_2D)]
    return arms + [CUDNN, TUNED] * (setting.model == "speechlm")


def measure(arm: str, setting: Setting, isolation: Isolation, tuner: Tuner, epochs: int) -> Row:
    tuning, started = tuner.tuning_of(arm) if arm in PEERS else None, time.perf_counter()
    outcome = isolation.run(train, arm, setting, tuning and tuning.recipe, max_epochs=epochs)
    row = {"tuning": tuning and asdict(tuning), "seconds": round(time.perf_counter() - started, 1), **vars(outcome)}
    result = outcome.error or f"{[round(speed) for speed in epoch_speeds(row)]} audio s/s"
    counts = f"{outcome.ooms} OOMs, {outcome.retries} allocator retries"
    print(f"{setting.case} {arm}: {result}; {counts}; took {row['seconds']} s", flush=True)
    if outcome.error and outcome.ooms and arm in (MAX_DURATION, QUADRATIC):
        tuner.back_off(arm)
        return measure(arm, setting, isolation, tuner, epochs)
    return row


def run(args: argparse.Namespace) -> None:
    settings, store = [setting_of(case, args) for case in args.case], Store(args.out)
    for setting in settings:  # Bad options are refused before any time is spent.
        parse_limit(setting.memory_limit)
        corpus_of(setting)
    isolation = Isolation(settings[0].device, store.log)
    for setting in settings:
        arms, tuner = args.arms or arms_for(setting), Tuner(setting, isolation, store)
        tuner.tune(*(arm for arm in arms if arm in TUNED_PEERS))
        rows = {arm: measure(arm, setting, isolation, tuner, args.epochs) for arm in arms}
        conditions = conditions_of(setting, isolation.gpu)
        store.add("epochs", {"conditions": conditions, "source": source_checksum(), "arms": rows})


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    try:
        args.command(args)
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
