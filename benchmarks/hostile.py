"""Train through corrupt transcripts, a neighbour on the card and unfrozen layers. Prints a JSON line for each arm.

python -m benchmarks.hostile --arm memguard oomptimizer-2d --out results
"""

import argparse
import json
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import pairwise

from benchmarks.peers.arms import Recipe
from benchmarks.peers.cases import CASES, Setting, corpus_of
from benchmarks.peers.hazards import CORRUPT, HAZARDS, NEIGHBOUR, PHASES, UNFREEZE, Ballast, Neighbour, Script
from benchmarks.peers.names import CAVEAT, GUARDED, HALVING, LABELS, MEMGUARD
from benchmarks.peers.options import add_shared_options, commit_of, open_folder, positive, setting_of
from benchmarks.peers.speed import Step, clock_speed, mean_share
from benchmarks.peers.store import Row, conditions_of
from benchmarks.peers.stretch import describe, train
from benchmarks.peers.tuning import Tuner
from memguard.memory.limits import parse_limit

_NEIGHBOUR_GRACE_SECONDS = 120


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arm", choices=LABELS, nargs="+", default=[MEMGUARD])
    parser.add_argument("--case", choices=CASES, default="rnnt-librispeech", help="for its model and lengths")
    parser.add_argument("--memory-limit", help="such as v100-32gb; by default the whole card")
    parser.add_argument("--hazards", choices=HAZARDS, nargs="+", default=HAZARDS)
    parser.add_argument("--corrupt-every", type=positive, default=2000, help="one transcript in this many")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=positive, default=480)
    length.add_argument("--steps", type=positive, help="go by steps, not by the clock")
    add_shared_options(parser)
    return parser


def endure(
    arm: str, setting: Setting, recipe: Recipe | None, hazards: Collection[str], seconds: int, steps: int | None
) -> Row:
    limit_bytes = None if setting.memory_limit is None else parse_limit(setting.memory_limit)
    with ExitStack() as stack:
        neighbour: Neighbour | Ballast
        if setting.tiny:
            assert limit_bytes is not None
            neighbour = Ballast(limit_bytes)
        else:
            neighbour = Neighbour(limit_bytes)
            if NEIGHBOUR in hazards:
                stack.enter_context(neighbour.running(seconds + _NEIGHBOUR_GRACE_SECONDS))
        script = Script(hazards, neighbour, seconds)
        stretch = train(arm, setting, recipe, steps=steps or -1, survey=False, callbacks=[script])
    by_phase: dict[str, list[Step]] = {phase: [] for phase in PHASES}
    ooms = dict.fromkeys(PHASES, 0)
    for phase, step, (before, after) in zip(
        script.phases, stretch.steps, pairwise([0, *stretch.ooms_so_far]), strict=False
    ):
        by_phase[phase].append(step)
        ooms[phase] += after - before
    calm, again = by_phase["calm"], by_phase["calm again"]
    return {
        "finished": stretch.error is None,
        "error": stretch.error,
        "last_phase": script.phases[-1] if script.phases else None,
        "trained_steps": len(stretch.steps),
        "trained_seconds": round(sum(step.seconds for step in stretch.steps), 1),
        "ooms": stretch.ooms,
        "dropped": stretch.dropped,
        "microbatch_size": stretch.state if arm == HALVING else None,
        "neighbour_share": round(neighbour.most_share, 3),
        "speed_regained": round(clock_speed(again) / clock_speed(calm), 3) if calm and again else None,
        "phases": {phase: {**_figures(own), "ooms": ooms[phase]} for phase, own in by_phase.items() if own},
        "steps": stretch.steps,
    }


def _figures(steps: Sequence[Step]) -> Row:
    share = mean_share(steps)
    return {
        "steps": len(steps),
        "audio_seconds_per_second": round(clock_speed(steps)),
        "batch_size": round(sum(step.size for step in steps) / len(steps), 1),
        "peak_share": share and round(share, 3),
    }


def run(args: argparse.Namespace) -> None:
    commit, clean = commit_of(args), setting_of(args.case, args, frozen=UNFREEZE in args.hazards)
    if args.memory_limit is not None:
        parse_limit(args.memory_limit)
    if args.memory_limit is not None or not args.tiny:
        clean = replace(clean, memory_limit=args.memory_limit)
    hostile = replace(clean, corrupt_every=args.corrupt_every if CORRUPT in args.hazards else None)
    store, isolation = open_folder(args, clean)
    tuner = Tuner(clean, isolation, store)
    conditions = {**conditions_of(hostile, isolation.card), "commit": commit}
    corrupted = int((corpus_of(hostile).lengths != corpus_of(clean).lengths).any(axis=1).sum())
    for arm in args.arm:
        tuning = None if arm in GUARDED else tuner.tuning_of(arm)
        recipe = tuning.recipe if tuning else None
        try:
            outcome = isolation.run(endure, arm, hostile, recipe, args.hazards, args.seconds, args.steps)
        except RuntimeError as error:  # Its process or its CUDA context died, and the figures with it.
            outcome = {"finished": False, "error": describe(error)}
        row = {"arm": LABELS[arm], "hazards": args.hazards, "corrupt_transcripts": corrupted, **outcome, "note": CAVEAT}
        store.add_hostile({"run": conditions, "tuning": tuning and asdict(tuning), **row})
        print(
            json.dumps({name: value for name, value in row.items() if name != "steps"}, ensure_ascii=False), flush=True
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    try:
        run(parser.parse_args(argv))
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
