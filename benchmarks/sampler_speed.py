"""The sampler against Lhotse's DynamicBucketingSampler, on the same lazy manifests. Prints a JSON line for each run.

python -m benchmarks.sampler_speed --cuts 100000 1000000
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler

from benchmarks.lengths import draw_lengths, make_cuts
from memguard import MemoryBucketingSampler

SAMPLERS = {"lhotse": DynamicBucketingSampler, "memguard": MemoryBucketingSampler}
_CHUNK = 20_000


def write_manifest(path: Path, count: int) -> None:
    with CutSet.open_writer(path) as writer:
        for start in range(0, count, _CHUNK):
            for cut in make_cuts(draw_lengths("librispeech", min(_CHUNK, count - start), seed=start)):
                writer.write(cut.with_id(f"{start}-{cut.id}"))


def one_epoch(name: str, path: Path) -> dict[str, Any]:
    """Runs in a process of its own, so that the peak of its memory is its own."""
    before_kib, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    options = {"max_duration": 600, "num_buckets": 30, "buffer_size": 20_000, "shuffle": True}
    cuts = sum(map(len, SAMPLERS[name](CutSet.from_jsonl_lazy(path), **options)))
    seconds = time.process_time() - started
    return {
        "sampler": name,
        "cuts": cuts,
        "cpu_seconds": round(seconds, 1),
        "microseconds_a_cut": round(1e6 * seconds / cuts, 1),
        "added_mib": round((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib) / 1024),
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cuts", type=int, nargs="+", default=[100_000, 1_000_000])
    counts = parser.parse_args(argv).cuts
    # A forked process starts its count of peak memory afresh, and this parent stays small.
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool,
    ):
        for count in counts:
            pool.apply(write_manifest, (path := Path(folder, f"{count}.jsonl"), count))
            for name in SAMPLERS:
                print(json.dumps(pool.apply(one_epoch, (name, path))), flush=True)


if __name__ == "__main__":
    main()
