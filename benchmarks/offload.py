"""What offloading costs when it has nothing to move and when it has, and how long an utterance it allows. Prints JSON.

python -m benchmarks.offload --memory-limit v100-32gb
"""

import argparse
import gc
import json
import sys
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from statistics import median
from typing import Any

import torch

from benchmarks.workloads import build, require_gpu
from memguard.memory.choose import default_device, open_meter
from memguard.memory.limits import parse_limit
from memguard.memory.meter import Meter
from memguard.memory.offload import Offloader
from memguard.units import GIB, MIB

FRAMES_A_SECOND, FRAMES_A_TOKEN = 100, 16
#: A usual batch fills the first share of the GPU, and offloading starts at the second.
USUAL_SHARE, KEEP_UNDER_SHARE = 0.85, 0.9
#: How a step is armed: whether it keeps under a limit, and whether it retries operators.
UNARMED, HOOKS, HOOKS_AND_RETRY, RETRY_ALONE = None, (True, False), (True, True), (False, True)
Arming = tuple[bool, bool] | None


class Bench:
    """Steps of the Conformer CTC model with AdamW, in bf16 on a GPU."""

    def __init__(self, meter: Meter, device: torch.device, size: str, frames: int, max_host_bytes: int) -> None:
        self.meter, self.device, self.frames = meter, device, frames
        self.model = build("ctc", size, device)
        self.optimizer = self.model.configure_optimizers()
        self.offloader = Offloader(meter, device, max_host_bytes, lambda _, text: print(text, file=sys.stderr))
        self.gpu = meter.gpu(meter.read().reserved_bytes)
        self.step(2)  # It makes the optimizer's state.
        small_bytes, large_bytes = self.peak_bytes(4), self.peak_bytes(8)
        self._example_bytes = (large_bytes - small_bytes) / 4
        self._fixed_bytes = small_bytes - 4 * self._example_bytes

    def batch_size_for(self, share: float) -> int:
        """The batch whose peak, with nothing moved, would be this share of the GPU."""
        return round((share * self.gpu.capacity_bytes - self._fixed_bytes) / self._example_bytes)

    def peak_bytes(self, batch_size: int) -> int:
        self.meter.reset_peak()
        self.step(batch_size)
        return self.meter.read().peak_allocated_bytes

    def step(self, batch_size: int, arming: Arming = UNARMED, frames: int | None = None) -> float:
        """Returns its milliseconds, from an idle device to an idle device."""
        frames = frames or self.frames
        tokens = frames // FRAMES_A_TOKEN
        batch = {
            "features": torch.randn(batch_size, frames, 80, device=self.device),
            "feature_lens": torch.full((batch_size,), frames, device=self.device),
            "tokens": torch.randint(1, self.model.vocabulary, (batch_size, tokens), device=self.device),
            "token_lens": torch.full((batch_size,), tokens, device=self.device),
        }
        armed: Any = nullcontext()
        if arming is not None:
            keep_under_bytes = int(KEEP_UNDER_SHARE * self.gpu.capacity_bytes) if arming[0] else sys.maxsize
            armed = self.offloader.armed(self.model, keep_under_bytes=keep_under_bytes, retry_operators=arming[1])
        self.optimizer.zero_grad()
        self.meter.is_alive()
        start = time.perf_counter()
        with armed:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
                loss = self.model.training_step(batch, 0)
            loss.backward()
        self.optimizer.step()
        self.meter.is_alive()
        return 1000 * (time.perf_counter() - start)

    def trains(self, seconds: int, arming: Arming) -> bool:
        try:
            self.step(1, arming, seconds * FRAMES_A_SECOND)
        except torch.OutOfMemoryError:
            pass
        else:
            return True
        torch.zeros((), requires_grad=True).backward()  # Autograd's queue holds a graph whose backward failed.
        gc.collect()
        return False


def idle(bench: Bench, batch_size: int, repeats: int) -> dict[str, Any]:
    armings = {"unarmed": UNARMED, "hooks": HOOKS, "hooks_and_retry": HOOKS_AND_RETRY}
    rounds = [[bench.step(batch_size, arming) for arming in armings.values()] for _ in range(1 + repeats)][1:]
    times = dict(zip(armings, map(median, zip(*rounds, strict=True)), strict=True))
    return {
        "batch_size": batch_size,
        "moved_gib": round(bench.offloader.moved_bytes / GIB, 3),
        **{f"{name}_ms": round(ms, 1) for name, ms in times.items()},
        **{f"{name}_percent": round(100 * (times[name] / times["unarmed"] - 1), 1) for name in list(times)[1:]},
    }


def too_large(bench: Bench, share: float, usual_ms: float, repeats: int) -> dict[str, Any]:
    batch_size, offloader = bench.batch_size_for(share), bench.offloader
    offloader.release()
    result: dict[str, Any] = {"batch_size": batch_size}
    for name, arming, count in (
        ("cold", HOOKS_AND_RETRY, 1),
        ("warm", HOOKS_AND_RETRY, repeats),
        ("warm_by_retry_alone", RETRY_ALONE, repeats),
    ):
        bench.meter.mend_cache()
        ms = median(bench.step(batch_size, arming) for _ in range(count))
        result[name] = {
            "ms": round(ms),
            "usual_steps": round(ms / usual_ms, 2),
            "moved_gib": round(offloader.moved_bytes / GIB, 3),
            "ooms": offloader.ooms,
        }
    return result


def longest(trains: Callable[[int], bool], known_seconds: int) -> dict[str, int]:
    """Doubles until an utterance fails, and then bisects to within 5%."""
    low, high = known_seconds, 2 * known_seconds
    while trains(high):
        low, high = high, 2 * high
    while high - low > max(low // 20, 1):
        middle = (low + high) // 2
        low, high = (middle, high) if trains(middle) else (low, middle)
    return {"trained_seconds": low, "failed_seconds": high}


def measure(bench: Bench, repeats: int) -> dict[str, Any]:
    bench.meter.mend_cache()
    gpu_bound = idle(bench, bench.batch_size_for(USUAL_SHARE), 5 * repeats)
    result = {"gpu_bound": gpu_bound, "host_bound": idle(bench, 2, 5 * repeats)}
    for share in (1.1, 1.5):
        result[f"{share}_times_the_gpu"] = too_large(bench, share, gpu_bound["unarmed_ms"], repeats)
    unarmed = longest(lambda seconds: bench.trains(seconds, UNARMED), bench.frames // FRAMES_A_SECOND)
    offloaded = longest(lambda seconds: bench.trains(seconds, HOOKS_AND_RETRY), unarmed["trained_seconds"])
    return result | {"longest_utterance": {"unarmed": unarmed, "offloaded": offloaded}}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--memory-limit", type=parse_limit, default="v100-32gb")
    parser.add_argument("--max-offload-bytes", type=parse_limit, default="32GiB")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, to check the benchmark itself")
    args, device, size, frames = parser.parse_args(argv), default_device(), "full", 1400
    if args.tiny:
        device, size, frames = torch.device("cpu"), "tiny", 200
        args.memory_limit, args.max_offload_bytes, args.repeats = 8 * MIB, 16 * MIB, 1
    else:
        require_gpu(parser, "--tiny")
    meter = open_meter(device, args.memory_limit)
    assert meter is not None
    with closing(meter), meter.watching(()):
        bench = Bench(meter, device, size, frames, args.max_offload_bytes)
        result = measure(bench, args.repeats)
        bench.offloader.release()
    limits = {"memory_limit_gib": args.memory_limit / GIB, "max_offload_gib": args.max_offload_bytes / GIB}
    print(json.dumps({"gpu": meter.name, "torch": torch.__version__, **limits, **result}, indent=2))


if __name__ == "__main__":
    main()
