"""What the samplers cost to start, to resume and on many ranks, at two sizes. Prints a JSON line for each figure.

python -m benchmarks.sampler_scale --cuts 10000 100000 --indices 1000000 10000000

Times are CPU times. Resuming from an indexed manifest is measured where Lhotse 2 is installed.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import lhotse.lazy
from lhotse import CutSet

from benchmarks.lengths import draw_lengths
from benchmarks.sampler_speed import SAMPLERS, write_manifest
from memguard import MemoryBatchSampler, MemoryBucketingSampler

OPTIONS = {"max_duration": 600, "duration_bins": [4, 8, 10, 12, 13, 14, 15, 16], "buffer_size": 2000, "shuffle": True}
Row = dict[str, Any]


class Reads:
    """Counts on the class, since a sampler copies its pipeline."""

    count = 0

    def __call__(self, cut: Any) -> Any:
        Reads.count += 1
        return cut


def first_batch(sampler: Iterable[Any]) -> Row:
    count, started = Reads.count, time.process_time()
    next(iter(sampler))
    return {"cuts_read": Reads.count - count, "cpu_seconds": round(time.process_time() - started, 2)}


def draw(batches: Iterator[Any], examples: int) -> int:
    """Returns how many steps it took."""
    steps = 0
    while examples > 0:
        examples, steps = examples - len(next(batches)), steps + 1
    return steps


def starting(path: Path) -> Iterator[Row]:
    for name, cls in SAMPLERS.items():
        yield {"sampler": name, **first_batch(cls(CutSet.from_jsonl_lazy(path).repeat().map(Reads()), **OPTIONS))}


def resuming(path: Path, trained: int) -> Iterator[Row]:
    def endless(**options: Any) -> CutSet:
        return CutSet.from_file(path, **options).repeat()

    streams: dict[str, Callable[[], CutSet]] = {
        "integer seed": endless,
        "random seed": lambda: CutSet.mux(*(endless().filter(keep) for keep in (_is_short, _is_long)), seed="trng"),
    }
    if hasattr(lhotse.lazy, "LazyIndexedManifestIterator"):
        streams["indexed"] = lambda: endless(indexed=True)  # Last, since Lhotse then finds the index by itself.
    for name, make in streams.items():
        first, second = (MemoryBucketingSampler(make().map(Reads()), **OPTIONS) for _ in range(2))
        draw(iter(first), trained)
        second.load_state_dict(first.state_dict())
        yield {"stream": name, **first_batch(second)}


def cuts_by_ranks(path: Path, world_size: int, count: int) -> Iterator[Row]:
    for name, cls in SAMPLERS.items():
        batches = iter(cls(CutSet.from_jsonl_lazy(path).repeat(), world_size=world_size, rank=0, **OPTIONS))
        next(batches)
        started, steps = time.process_time(), draw(batches, count // world_size)
        yield {"sampler": name, "ms_a_step": round(1e3 * (time.process_time() - started) / steps, 1)}


def indices_by_ranks(count: int, world_size: int) -> Row:
    """Over a whole epoch, so that every packing counts."""
    frames, tokens = draw_lengths("librispeech", 20_000, seed=0).repeat(-(-count // 20_000), axis=0)[:count].T
    sampler = MemoryBatchSampler(frames, tokens, max_frames=60_000, shuffle=True, world_size=world_size, rank=0)
    batches = iter(sampler)
    started, steps = time.process_time(), sum(1 for _ in batches)
    return {"steps": steps, "ms_a_step": round(1e3 * (time.process_time() - started) / steps, 1)}


def _is_short(cut: Any) -> bool:
    return bool(cut.duration < 13)


def _is_long(cut: Any) -> bool:
    return not _is_short(cut)


def main(argv: list[str] | None = None) -> None:
    def report(figure: str, rows: Iterable[Row], **facts: int) -> None:
        for row in rows:
            print(json.dumps({"figure": figure, **facts, **row}), flush=True)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cuts", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--indices", type=int, nargs="*", default=[1_000_000, 10_000_000])
    parser.add_argument("--ranks", type=int, nargs="*", default=[1, 8, 64], help="For cuts. Indices have 1,024.")
    options = parser.parse_args(argv)
    for count in options.indices:
        report("indices", [indices_by_ranks(count, 1024)], examples=count, ranks=1024)
    for count in options.cuts:
        with tempfile.TemporaryDirectory() as folder:
            write_manifest(path := Path(folder, "cuts.jsonl"), count)
            report("start", starting(path), cuts=count)
            for ranks in options.ranks if count == options.cuts[0] else ():
                report("ranks", cuts_by_ranks(path, ranks, 2 * count), ranks=ranks)
            report("resume", resuming(path, count), trained=count)


if __name__ == "__main__":
    main()
