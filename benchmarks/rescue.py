"""What a batch that does not fit costs, and what the guard costs a run that fits.

Each batch is trained with all of the GPU, and then under a guard with a ballast that leaves ``--room``. The learning
rate is zero, so that both compute the same gradient. It prints one JSON object for each case.
"""

import argparse
import json
import logging
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.ballast import ballast
from benchmarks.commands import positive
from benchmarks.loops import INTERFACES, Batch, Job, Mixed, train
from benchmarks.networks import SIZES, BatchNormCtc, noise_batch
from benchmarks.workloads import require_gpu
from memguard.memory.choose import default_device, open_meter
from memguard.units import GIB, parse_bytes

_FRAMES, _TOKENS, _VOCABULARY = 1400, 60, 500


class ConformerCtc(BatchNormCtc):
    """With dropout, on 14 s utterances."""

    def __init__(self, is_tiny: bool) -> None:
        super().__init__(replace(SIZES["tiny"], encoder_layers=12) if is_tiny else SIZES["full"], _VOCABULARY)
        self._frames = 100 if is_tiny else _FRAMES

    def batch(self, size: int, length: float) -> Batch:
        frames = int(self._frames * length)
        return noise_batch(size, frames, frames * _TOKENS // _FRAMES, _VOCABULARY)


class Whisper(nn.Module):
    """transformers' Whisper at the size of whisper-small, with random weights and dropout. As under the Trainer, it
    keeps no cache of keys and values."""

    def __init__(self, is_tiny: bool) -> None:
        from transformers import WhisperConfig, WhisperForConditionalGeneration

        super().__init__()
        dim, heads, self._frames = (16, 2, 200) if is_tiny else (768, 12, 3000)
        sizes = {"layers": 12, "attention_heads": heads, "ffn_dim": 4 * dim}
        config = {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in sizes.items()}
        config |= {"vocab_size": _VOCABULARY, "pad_token_id": 0, "decoder_start_token_id": 1} if is_tiny else {}
        config |= {"d_model": dim, "max_source_positions": self._frames // 2, "dropout": 0.1}
        self.model = WhisperForConditionalGeneration(WhisperConfig(**config))

    def batch(self, size: int, length: float) -> Batch:
        labels = torch.randint(1, _VOCABULARY, (size, int(_TOKENS * length * self._frames / 3000)))
        return {"input_features": torch.randn(size, 80, self._frames), "labels": labels}

    def forward(self, **batch: Tensor) -> Tensor:
        return self.model(**batch, use_cache=False).loss


MODELS = {"conformer": ConformerCtc, "whisper": Whisper}


class Segment(NamedTuple):
    """What some batches in a row cost. The counts are the guard's, from the start of the run."""

    seconds: float
    recomputes: int
    offloads: int
    #: Every 97th element of the last step's.
    gradient: Tensor


class Bench:
    """One model, and the batches that need a given multiple of the room."""

    def __init__(self, name: str, room_bytes: int, *, is_tiny: bool) -> None:
        torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each shape.
        torch.manual_seed(0)
        self.device, self.room_bytes = default_device(), room_bytes
        with self.device:
            self.network = MODELS[name](is_tiny).to(self.device).train()
        self.model = Mixed(self.network)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.0, fused=True)
        self._peak_bytes(2)
        small_bytes, large_bytes = self._peak_bytes(8), self._peak_bytes(16)
        self._example_bytes = (large_bytes - small_bytes) / 8
        self._fixed_bytes = small_bytes - 8 * self._example_bytes

    def batch(self, times: float, length: float = 1.0) -> Batch:
        """On the host, and pinned as a DataLoader's would be."""
        size = int((times * self.room_bytes - self._fixed_bytes) / self._example_bytes)
        batch = self.network.batch(size, length)
        return {name: tensor.pin_memory() if self.device.type == "cuda" else tensor for name, tensor in batch.items()}

    def train(self, interface: str, segments: Sequence[Sequence[Batch]], *, is_guarded: bool = False) -> list[Segment]:
        """One run of all the segments. Each starts from the same seed, and is timed until the device is done."""
        batches, ends = list(chain(*segments)), set(accumulate(map(len, segments)))
        is_cuda, results, gradients = self.device.type == "cuda", [], []
        done, started = 0, 0.0

        def now() -> float:
            if is_cuda:
                torch.cuda.synchronize()
            return time.perf_counter()

        def start_segment() -> None:
            nonlocal started
            torch.manual_seed(1)
            started = now()

        def fetch(index: int) -> Batch:
            if index == 0:  # The loop and its guard are set up, and the guard gets time to pin its reserve.
                time.sleep(is_cuda and is_guarded)
                start_segment()
            return dict(batches[index])

        def take_gradient(*_: object) -> None:
            nonlocal started
            if done + 1 in ends:
                paused = now()
                weights = (weight for weight in self.model.parameters() if weight.grad is not None)
                gradients.append(torch.cat([weight.grad.flatten()[::97].cpu() for weight in weights]))
                started += now() - paused

        def after_batch(guard: Any) -> None:
            nonlocal done
            if (done := done + 1) in ends:
                counts = (guard.stats.recomputes, guard.stats.offloads) if guard else (0, 0)
                results.append(Segment(now() - started, *counts, gradients.pop()))
                start_segment()

        loader: Any = DataLoader(range(len(batches)), batch_size=None, collate_fn=fetch)
        options = {"max_dumps": 0, "memory_limit": None if is_cuda else self.room_bytes}
        with self.optimizer.register_step_post_hook(take_gradient):
            job = Job(self.model, self.optimizer, loader, len(batches), after_batch=after_batch)
            train(interface, job, options if is_guarded else None)
        return results

    def full(self) -> AbstractContextManager[None]:
        """On the CPU only a guard has a limit."""
        self.optimizer.zero_grad()
        return ballast(self.room_bytes) if self.device.type == "cuda" else nullcontext()

    def _peak_bytes(self, size: int) -> int:
        meter = open_meter(self.device, None if self.device.type == "cuda" else 64 * GIB, tune_allocator=False)
        batch = {name: tensor.to(self.device) for name, tensor in self.network.batch(size, 1.0).items()}
        with closing(meter), meter.watching(batch.values()):
            meter.adopt(
                [*self.model.parameters(), *(t for s in self.optimizer.state.values() for t in s.values())],
            )
            meter.reset_peak()
            self.model(**batch)["loss"].backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            return meter.read().peak_allocated_bytes


def too_large(bench: Bench, interface: str, multiples: Sequence[float], repeats: int) -> Iterator[dict[str, Any]]:
    """The first time that each batch comes, after a few that fit, and the median of ``repeats`` more."""
    torch.manual_seed(2)
    batches = [bench.batch(times) for times in multiples]
    segments = [[batch] for batch in batches for _ in range(1 + repeats)]
    roomy = bench.train(interface, segments)
    warm_up = [bench.batch(times) for times in (0.4, 0.5, 0.6, 0.7, 0.55, 0.65)]
    with bench.full():
        rescued = bench.train(interface, [warm_up, *segments], is_guarded=True)[1:]
    for index, (times, batch) in enumerate(zip(multiples, batches, strict=True)):
        own = slice(index * (1 + repeats), (index + 1) * (1 + repeats))
        (reference, *plain), (first, *later) = roomy[own], rescued[own]
        seconds = statistics.median(step.seconds for step in plain)
        yield {
            "times_the_gpu": times,
            "examples": len(next(iter(batch.values()))),
            "plain_seconds": round(seconds, 4),
            "first_steps": round(first.seconds / seconds, 2),
            "later_steps": round(statistics.median(step.seconds for step in later) / seconds, 2),
            "later_recomputes": later[-1].recomputes - first.recomputes,
            "later_offloads": later[-1].offloads - first.offloads,
            "gradient_error": _error(later[-1].gradient, reference.gradient),
            "error_of_two_plain_runs": _error(plain[-1].gradient, reference.gradient),
        }


def fitting(bench: Bench, interface: str, share: float, steps: int) -> dict[str, Any]:
    """Batches of ten shapes, the largest of which fills ``share``. The first two rounds are timed apart."""
    batches = [bench.batch(share - 0.02 * (index % 3), 1 - 0.03 * (index * 7 % 10)) for index in range(10)]
    segments = [batches * 2, [batches[index % 10] for index in range(steps)]]
    found: dict[str, Any] = {"share_of_the_gpu": share, "steps": steps}
    for arm in ("guarded", "plain"):
        with bench.full(), _expandable_segments(bench.device, is_guarded=arm == "guarded"):
            try:
                first, later = bench.train(interface, segments, is_guarded=arm == "guarded")
            except torch.OutOfMemoryError:
                return found | {"ran_out_of_memory": arm}
        found |= {f"{arm}_first_20_seconds": round(first.seconds, 3), f"{arm}_seconds": round(later.seconds, 3)}
        if arm == "guarded":
            found |= {"recomputes": later.recomputes, "offloads": later.offloads}
    return found | {"slowdown": round(found["guarded_seconds"] / found["plain_seconds"] - 1, 4)}


@contextmanager
def _expandable_segments(device: torch.device, *, is_guarded: bool) -> Iterator[None]:
    """The plain arm gets the guard's expandable segments, without which it would not fit so near the top."""
    with ExitStack() as stack:
        if device.type == "cuda" and not is_guarded:
            stack.enter_context(closing(open_meter(device, None)))
        yield


def _error(gradient: Tensor, reference: Tensor) -> float:
    return float(f"{(gradient - reference).norm() / reference.norm():.2g}")


def add_size_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tiny", action="store_true", help="small models, which the CPU meter can run")
    parser.add_argument(
        "--room", type=parse_bytes, help="what the ballast leaves of the GPU: by default 16GiB, and with --tiny 24MiB"
    )


def room_bytes(options: argparse.Namespace) -> int:
    return options.room or parse_bytes("24MiB" if options.tiny else "16GiB")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=["plain"])
    parser.add_argument("--multiples", nargs="*", type=float, default=[1.2, 2, 4])
    parser.add_argument("--shares", nargs="*", type=float, default=[0.95])
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--steps", type=positive, default=40, help="of a run that fits")
    add_size_options(parser)
    options = parser.parse_args(arguments)
    if not options.tiny:
        require_gpu(parser, "--tiny")
    logging.getLogger("memguard").setLevel(logging.ERROR)
    for name in options.models:
        bench = Bench(name, room_bytes(options), is_tiny=options.tiny)
        device = torch.cuda.get_device_name() if bench.device.type == "cuda" else "CPU meter"
        about = {"model": name, "device": device, "torch": torch.__version__, "room_gib": bench.room_bytes / GIB}
        for interface in options.interfaces:
            about["interface"] = interface
            for found in too_large(bench, interface, options.multiples, options.repeats) if options.multiples else ():
                print(json.dumps(about | found), flush=True)
            for share in options.shares:
                print(json.dumps(about | fitting(bench, interface, share, options.steps)), flush=True)


if __name__ == "__main__":
    main()
