"""Train through corrupt transcripts, a neighbour on the GPU and unfrozen layers. Prints a JSON line for each arm.

python -m benchmarks.hostile --out results
"""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from itertools import groupby
from statistics import fmean

from benchmarks.commands import positive, run_command
from benchmarks.isolation import Isolation
from benchmarks.peers.arms import CATCHING_PEERS, FSDP2, GUARDED, MEMGUARD, TUNED_PEERS, Recipe
from benchmarks.peers.cases import Setting, conditions_of, corpus_of
from benchmarks.peers.hazards import CORRUPT, HAZARDS, NEIGHBOUR, UNFREEZE, Ballast, Neighbour, Script
from benchmarks.peers.options import add_shared_options, setting_of
from benchmarks.peers.sharded import RANKS, become_rank, free_port
from benchmarks.peers.table import hostile_tables
from benchmarks.peers.training import Step, speed, train
from benchmarks.peers.tuning import Tuner
from benchmarks.store import Row, Store, print_tables, provenance
from memguard.units import parse_limit

_ARMS = (MEMGUARD, *CATCHING_PEERS, *TUNED_PEERS, FSDP2)
_NEIGHBOUR_GRACE_SECONDS = 120


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arms", choices=_ARMS, nargs="+", default=_ARMS)
    parser.add_argument("--hazards", choices=HAZARDS, nargs="+", default=HAZARDS)
    parser.add_argument("--corrupt-every", type=positive, default=2000, help="one transcript in this many")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=positive, default=60)
    length.add_argument("--steps", type=positive, help="go by steps, not by the clock")
    add_shared_options(parser)
    return parser


def endure(arm: str, setting: Setting, recipe: Recipe | None, args: argparse.Namespace, port: int, rank: int) -> Row:
    limit_bytes = parse_limit(setting.memory_limit)
    if arm == FSDP2:
        become_rank(rank, port)
    with ExitStack() as stack:
        neighbour: Neighbour | Ballast = Ballast(limit_bytes)
        if not setting.tiny:
            neighbour = Neighbour(limit_bytes * (RANKS if arm == FSDP2 else 1))
            if NEIGHBOUR in args.hazards and rank == 0:
                stack.enter_context(neighbour.running(args.seconds + _NEIGHBOUR_GRACE_SECONDS))
        script = Script(args.hazards, neighbour, args.seconds)
        outcome = train(arm, setting, recipe, script, is_alone=False, max_epochs=-1, max_steps=args.steps or -1)
    by_phase = groupby(zip(script.phases, outcome.steps, strict=False), key=lambda pair: pair[0])
    return {
        "last_phase": script.phases[-1] if script.phases else None,
        "neighbour_share": round(neighbour.most_share, 3),
        "phases": {phase: _figures([step for _, step in pairs]) for phase, pairs in by_phase},
        **vars(outcome),
    }


def _figures(steps: Sequence[Step]) -> Row:
    shares = [step.peak_share for step in steps if step.peak_share is not None]
    return {
        "steps": len(steps),
        "audio_seconds_per_second": round(speed(steps)),
        "peak_share": round(fmean(shares), 3) if shares else None,
        "ooms_so_far": steps[-1].ooms,
    }


def run(args: argparse.Namespace) -> None:
    clean = replace(setting_of("rnnt-librispeech", args), frozen=UNFREEZE in args.hazards)
    hostile = replace(clean, corrupt_every=args.corrupt_every if CORRUPT in args.hazards else None)
    parse_limit(clean.memory_limit)
    corrupted = int((corpus_of(hostile).lengths != corpus_of(clean).lengths).any(axis=1).sum())
    store = Store(args.out)
    isolation = Isolation(clean.device, store.log)
    tuner = Tuner(clean, isolation, store)
    tuner.tune(*(arm for arm in args.arms if arm in TUNED_PEERS))
    length = f"{args.steps} steps" if args.steps else f"{args.seconds} s"
    about = {"conditions": conditions_of(hostile, isolation.gpu), "length": length, **provenance()}
    for arm in args.arms:
        tuning = None if arm in GUARDED else tuner.tuning_of(arm)
        work = partial(endure, arm, hostile, tuning and tuning.recipe, args, free_port())
        ranks = isolation.run_together(*(partial(work, rank) for rank in range(RANKS if arm == FSDP2 else 1)))
        row = {"arm": arm, "hazards": args.hazards, "corrupt_transcripts": corrupted, **ranks[0]}
        row |= {name: sum(rank[name] for rank in ranks) for name in ("ooms", "dropped")}
        row["error"] = next((rank["error"] for rank in ranks if rank["error"]), None)
        row |= {"tuning": tuning and asdict(tuning), **about}
        store.report("hostile", row, "steps", "notices", "tuning", "conditions")
    print_tables(hostile_tables(store))


def main(argv: Sequence[str] | None = None) -> None:
    run_command(make_parser(), run, argv)


if __name__ == "__main__":
    main()
