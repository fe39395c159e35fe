"""What the packer's padding costs each model, by the memory measured on an H100. It needs no GPU. Prints JSON lines.

python -m benchmarks.padding --lengths librispeech
"""

import argparse
import csv
import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.lengths import Lengths, load_lengths, make_cuts
from memguard import MemoryBucketingSampler, MemoryModel, Signature
from memguard.planning.plan import COST_SCALE, Plan
from memguard.sampling import stream
from memguard.sampling.packer import Groups
from memguard.units import GIB, GPUS

STEPS = Path(__file__).parents[1] / "tests/data/h100-steps.csv"
_TARGET_BYTES = int(0.85 * GPUS["v100-32gb"] - 1.2 * GIB)  # The CUDA context takes the rest.
_LONGEST_FRAMES = 4000


def learned_model(workload: str) -> MemoryModel:
    model = MemoryModel()
    with STEPS.open() as file:
        for row in csv.DictReader(file):
            if row["workload"] == workload and row["oom"] == "0" and row["step"] != "0":
                signature = Signature(int(row["batch_size"]), int(row["max_frames"]), int(row["max_tokens"]))
                model.observe(signature, int(row["peak_allocated"]), int(row["start_allocated"]))
    return model


def one_epoch(lengths: Lengths, model: MemoryModel, *, by_cost: bool) -> dict[str, Any]:
    sampler = MemoryBucketingSampler(make_cuts(lengths), shuffle=True)
    feed, limit_bytes = sampler.core, int(_TARGET_BYTES - model.start_bytes - model.fit.constant_bytes)
    plan = replace(
        Plan.opening(feed.buckets.edges, feed.config.ceiling),
        costs=tuple(round(slope * COST_SCALE) for slope in model.fit.slopes),
        limit_bytes=(limit_bytes,) * len(feed.buckets),
    )
    feed.steer()
    feed.schedule(plan)
    with nullcontext() if by_cost else mock.patch.object(stream, "choose_groups", return_value=Groups(plan.edges)):
        for _ in sampler:
            pass
    shapes = [draw.shape for draw in feed.draws]
    padded = {
        "cost": sum(shape.batch_size * plan.cost(shape.frames, shape.tokens) for shape in shapes),
        "frames": sum(shape.batch_size * shape.frames for shape in shapes),
        "tokens": sum(shape.batch_size * shape.tokens for shape in shapes),
    }
    real = sum(plan.cost(*row) for row in lengths.tolist()), *lengths.sum(axis=0).tolist()
    shares = {name: round(1 - part / whole, 3) for (name, whole), part in zip(padded.items(), real, strict=True)}
    return {**shares, "batches": len(shapes), "shapes": len({(shape.batch_size, shape.frames) for shape in shapes})}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", default="librispeech", help="a CSV file of frames,tokens, or a built-in name")
    parser.add_argument("--divide-tokens", type=float, default=1)
    parser.add_argument("--models", nargs="+", choices=("ctc", "rnnt", "speechlm"), default=("ctc", "rnnt", "speechlm"))
    args = parser.parse_args(argv)
    lengths = load_lengths(args.lengths, divide_tokens=args.divide_tokens)
    lengths = lengths[lengths[:, 0] <= _LONGEST_FRAMES]
    for name in args.models:
        model = learned_model(name)
        by_bucket, by_cost = (one_epoch(lengths, model, by_cost=choice) for choice in (False, True))
        print(json.dumps({"model": name, "by_bucket": by_bucket, "by_cost": by_cost}), flush=True)


if __name__ == "__main__":
    main()
