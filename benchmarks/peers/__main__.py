"""Time whole epochs under memguard, and under the usual ways of sizing batches. Prints a JSON line for each arm.

python -m benchmarks.peers --out results
"""

import argparse
import time
from collections.abc import Sequence
from dataclasses import asdict

from benchmarks.commands import positive, run_command
from benchmarks.isolation import Isolation
from benchmarks.peers.arms import CUDNN, MAX_DURATION, MEMGUARD, PEERS, QUADRATIC, TUNED, TUNED_PEERS, peers_for
from benchmarks.peers.cases import CASES, Setting, conditions_of, corpus_of
from benchmarks.peers.options import add_shared_options, case_name, setting_of
from benchmarks.peers.table import (
    epoch_speeds,
    epoch_tables,
    fastest_peers,
    has_all_peers,
    latest_runs,
    steps_to_budget,
)
from benchmarks.peers.training import train
from benchmarks.peers.tuning import Tuner
from benchmarks.store import PUBLISHED, Row, Store, print_tables, provenance
from memguard.units import parse_limit

_ARMS = (MEMGUARD, *PEERS, CUDNN, TUNED)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", type=case_name, nargs="+", default=CASES, help=f"by default {' '.join(CASES)}")
    arms = parser.add_mutually_exclusive_group()
    arms.add_argument("--arms", choices=_ARMS, nargs="+", help="by default all that suit the case")
    arms.add_argument("--fastest", action="store_true", help="only the peers that won the last run with all of them")
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--warm-cache", action="store_true", help="inductor's cache is warm, so do not rehearse")
    add_shared_options(parser)
    return parser


def epochs_by_arm(setting: Setting, args: argparse.Namespace, store: Store) -> dict[str, int]:
    if not args.fastest:
        arms = args.arms or [MEMGUARD, *peers_for(setting.model), *[CUDNN, TUNED] * (setting.model == "speechlm")]
        return dict.fromkeys(arms, args.epochs)
    stored = latest_runs(PUBLISHED.read("epochs") + store.read("epochs"), has_all_peers)
    if setting.case not in stored:
        raise ValueError(f"No stored run of {setting.case} has all of its peers. Run it once without --fastest.")
    return {MEMGUARD: args.epochs, **fastest_peers(stored[setting.case], args.epochs)}


def measure(arm: str, setting: Setting, isolation: Isolation, tuner: Tuner, epochs: int) -> Row:
    tuning, started = tuner.tuning_of(arm) if arm in PEERS else None, time.perf_counter()
    outcome = isolation.run(train, arm, setting, tuning and tuning.recipe, max_epochs=epochs)
    if outcome.error and outcome.ooms and arm in (MAX_DURATION, QUADRATIC):
        tuner.back_off(arm)
        return measure(arm, setting, isolation, tuner, epochs)
    row = {"tuning": tuning and asdict(tuning), "seconds": round(time.perf_counter() - started, 1), **vars(outcome)}
    row["speeds"] = [round(speed) for speed in epoch_speeds(row)]
    return row if tuning else row | {"steps_to_budget": steps_to_budget(row)}


def run(args: argparse.Namespace) -> None:
    settings, store = [setting_of(case, args) for case in args.case], Store(args.out)
    for setting in settings:  # Bad options are refused before any time is spent.
        parse_limit(setting.memory_limit)
        corpus_of(setting)
    plans = {setting: epochs_by_arm(setting, args, store) for setting in settings}
    isolation, about = Isolation(settings[0].device, store.log), provenance()
    for setting, arms in plans.items():
        tuner, conditions = Tuner(setting, isolation, store), conditions_of(setting, isolation.gpu)
        tuner.tune(*(arm for arm in arms if arm in TUNED_PEERS))
        if setting.case.endswith("-compiled") and not args.warm_cache:
            # Or the first arm alone would compile its graphs from nothing, on the clock.
            isolation.run(train, MEMGUARD, setting, None, max_epochs=1)
        for arm, epochs in arms.items():
            row = {"case": setting.case, "arm": arm, **measure(arm, setting, isolation, tuner, epochs)}
            store.report("epochs", row | about | {"conditions": conditions}, "tuning", "steps", "notices", "conditions")
    print_tables(epoch_tables(store))


def main(argv: Sequence[str] | None = None) -> None:
    run_command(make_parser(), run, argv)


if __name__ == "__main__":
    main()
