"""Train under the guard, and print as JSON how the batch sizes settled. The guard's own notices go to stderr.

python -m benchmarks.settle --model rnnt --memory-limit v100-32gb --oversize 2
python -m benchmarks.settle --model rnnt --memory-limit v100-32gb --steps 50 --settled-after 35 --fixed gradients
"""

import argparse
import gc
import json
import logging
import sys
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import closing, redirect_stdout
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from benchmarks.figures import figures_of
from benchmarks.largest_batch import largest_max_duration
from benchmarks.lengths import BUILT_IN, Lengths, NoiseDataset, load_lengths, make_cuts
from benchmarks.workloads import MODELS, SIZES, Workload, build, precision_on
from memguard import MemGuard, MemoryBucketingSampler
from memguard.memory.choose import default_device, open_meter
from memguard.units import parse_limit

_FIXED_SHARE = 2 / 3


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="rnnt")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--lengths", default="librispeech", help=f"a frames,tokens CSV, or: {', '.join(BUILT_IN)}")
    parser.add_argument("--divide-tokens", type=float, default=1, help="3 for a file that counts characters")
    parser.add_argument("--memory-limit", help="such as 24GiB or v100-32gb")
    parser.add_argument("--memory-fraction", type=float, default=0.85)
    ceiling = parser.add_mutually_exclusive_group()
    ceiling.add_argument("--max-duration", type=float, help="in seconds; by default batches grow by themselves")
    ceiling.add_argument("--oversize", type=float, help="a max_duration this many times the largest that fits")
    parser.add_argument(
        "--fixed",
        choices=("gradients", "copies"),
        help="make two thirds of a step's memory the same for any batch: at the end of backward, where it hides what "
        "small batches cost, or throughout the step, as autocast's copies of the weights are",
    )
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--settled-after", type=int, default=100, help="the steps left out of the settled figures")
    parser.add_argument("--allocator", choices=("auto", "keep"), default="auto")
    parser.add_argument("--cudnn-attention", action="store_true", help="allow that kernel, as torch does by default")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--out", type=Path, help="keep the run log and the dumps in this folder")
    return parser


def find_max_duration(args: argparse.Namespace, lengths: Lengths, device: torch.device) -> float | None:
    if args.oversize is None:
        return args.max_duration
    model = build(args.model, args.size, device, cudnn_attention=args.cudnn_attention)
    limit_bytes = None if args.memory_limit is None else parse_limit(args.memory_limit)
    meter = open_meter(device, limit_bytes, tune_allocator=args.allocator == "auto")
    assert meter is not None
    with closing(meter):
        return round(args.oversize * largest_max_duration(model, lengths, meter), 2)


def add_fixed_memory(model: Workload, args: argparse.Namespace, device: torch.device) -> None:
    limit_bytes = parse_limit(args.memory_limit) if args.memory_limit else torch.cuda.mem_get_info(device)[1]
    resting_bytes = 3 * sum(weight.nbytes for weight in model.parameters())  # With AdamW's state.
    fixed_bytes, held = int(_FIXED_SHARE * (args.memory_fraction * limit_bytes - resting_bytes)), []

    def take(*_: object) -> None:
        held.append(torch.empty(fixed_bytes, dtype=torch.uint8, device=device))

    first = next(weight for weight in model.parameters() if weight.requires_grad)  # Its gradient comes last.
    if args.fixed == "copies":
        model.network.register_forward_pre_hook(take)
    else:
        first.register_hook(take)
    first.register_post_accumulate_grad_hook(lambda _: held.clear())


def train(args: argparse.Namespace, sampler: MemoryBucketingSampler, guard: MemGuard, device: torch.device) -> None:
    model = build(args.model, args.size, device, cudnn_attention=args.cudnn_attention)
    if args.fixed:
        add_fixed_memory(model, args, device)
    loader = DataLoader(
        NoiseDataset(model.vocabulary),
        sampler=sampler,
        batch_size=None,
        num_workers=args.workers,
        persistent_workers=args.workers > 0,
        pin_memory=device.type == "cuda",
    )
    trainer = pl.Trainer(
        accelerator=device.type,
        devices=1,
        precision=precision_on(device),
        max_steps=args.steps,
        callbacks=[guard],
        use_distributed_sampler=False,
        barebones=True,
    )
    trainer.fit(model, loader)


def main(argv: Sequence[str] | None = None) -> None:
    parser, device = make_parser(), default_device()
    args = parser.parse_args(argv)
    if device.type != "cuda" and args.memory_limit is None:
        parser.error("without a GPU, give --memory-limit, and probably --size tiny.")
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        folder = args.out or Path(scratch)
        try:
            guard = MemGuard(
                memory_fraction=args.memory_fraction,
                memory_limit=args.memory_limit,
                allocator=args.allocator,
                dump_dir=folder,
            )
            lengths = load_lengths(args.lengths, divide_tokens=args.divide_tokens)
            max_duration = find_max_duration(args, lengths, device)
            gc.collect()  # The search's model must not count against the run, or be freed in a forked worker.
            torch.cuda.empty_cache()
            sampler = MemoryBucketingSampler(make_cuts(lengths), max_duration=max_duration, shuffle=True)
        except ValueError as error:
            parser.error(str(error))
        gc.freeze()  # Or a collection would walk the corpus in the middle of a step.
        train(args, sampler, guard, device)
        figures = figures_of(folder, settled_after=args.settled_after)
    setting = {"model": args.model, "size": args.size, "lengths": Path(args.lengths).name, "allocator": args.allocator}
    print(json.dumps({**setting, "fixed": args.fixed, "max_duration": max_duration, **figures}, separators=(",", ":")))


if __name__ == "__main__":
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    main()
