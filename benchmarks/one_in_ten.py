"""Fixed batches of which one in ten is too large, under memguard and under the usual remedies, which are always on.

python -m benchmarks.one_in_ten --out results
"""

import argparse
import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.commands import positive, run_command
from benchmarks.isolation import Isolation
from benchmarks.rescue import MODELS, Bench, add_size_options, room_bytes
from benchmarks.store import Row, Store, markdown, print_tables, provenance
from memguard.units import GIB

MEMGUARD, CHECKPOINTING, SAVE_ON_CPU = ARMS = ("memguard", "checkpointing", "save_on_cpu")

_USUAL_SHARE = 0.75


def measure(model: str, arm: str, args: argparse.Namespace) -> Row:
    """A *round* is nine usual batches and the large one."""
    if arm == SAVE_ON_CPU:  # By default torch takes about a second to pin a GiB.
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "pinned_use_cuda_host_register:True,pinned_num_register_threads:8"
    bench = Bench(model, room_bytes(args), is_tiny=args.tiny)
    usual, large = bench.batch(_USUAL_SHARE), bench.batch(args.times)
    each_round = [*[usual] * 9, large]
    if arm == CHECKPOINTING:
        checkpoint_blocks(bench.network)
    # A remedy has settled once it has seen both shapes. save_on_cpu is so slow that one round of it is enough.
    warm_up = each_round * 2 if arm == MEMGUARD else [large, usual]
    rounds = 1 if arm == SAVE_ON_CPU else args.rounds
    saving = torch.autograd.graph.save_on_cpu(pin_memory=not args.tiny) if arm == SAVE_ON_CPU else nullcontext()
    with bench.full(), saving:
        first, later = bench.train("plain", [warm_up, each_round * rounds], is_guarded=arm == MEMGUARD)
    return {
        "rounds": rounds,
        "round_seconds": round(later.seconds / rounds, 3),
        "warm_up_seconds": round(first.seconds, 3),
        "recomputes": later.recomputes - first.recomputes,
        "offloads": later.offloads - first.offloads,
    }


def checkpoint_blocks(network: nn.Module) -> None:
    for blocks in network.modules():
        for block in blocks if isinstance(blocks, nn.ModuleList) else ():
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def tables(store: Store) -> dict[str, str]:
    """Of each model's latest run."""
    runs: dict[tuple[str, str], dict[str, float]] = {}
    for row in store.read("one_in_ten"):
        runs.setdefault((row["model"], row["run"]), {})[row["arm"]] = row["round_seconds"]
    rows = []
    for model, seconds in {model: seconds for (model, _), seconds in runs.items() if MEMGUARD in seconds}.items():
        ours = seconds[MEMGUARD]
        peers = (f"{seconds[arm]:.2f} s, **{seconds[arm] / ours:.2f}**" if arm in seconds else "" for arm in ARMS[1:])
        rows.append([model, f"{ours:.2f} s", *peers])
    return {"one in ten": markdown(["model", *ARMS], rows)} if rows else {}


def run(args: argparse.Namespace) -> None:
    store = Store(args.out)
    isolation = Isolation(torch.device("cpu" if args.tiny else "cuda"), store.log)
    about = {"room_gib": room_bytes(args) / GIB, "times": args.times, "gpu": isolation.gpu}
    about |= {"torch": str(torch.__version__), **provenance()}
    for arm in args.arms:  # The slowest comes last, in case time runs out.
        for model in args.models:
            store.report("one_in_ten", {"model": model, "arm": arm, **isolation.run(measure, model, arm, args)} | about)
    print_tables(tables(store))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the folder for results")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--times", type=float, default=1.5, help="the large batch's need, as a multiple of the room")
    parser.add_argument("--rounds", type=positive, default=3)
    add_size_options(parser)
    run_command(parser, run, argv)


if __name__ == "__main__":
    main()
