"""What a batch that does not fit costs, and what the guard costs a run that fits.

Each batch is trained with all of the GPU, and then under a guard with a ballast that leaves ``--room``. The learning
rate is zero, so that both compute the same gradient. It prints one JSON object for each case.
"""

import argparse
import json
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.ballast import ballast
from benchmarks.networks import SIZES, Ctc
from benchmarks.workloads import require_gpu
from memguard import Guard
from memguard.memory.choose import default_device, open_meter
from memguard.units import GIB, parse_bytes

Batch = dict[str, Tensor]
_FRAMES, _TOKENS, _VOCABULARY = 1400, 60, 500


class ConformerCtc(Ctc):
    """With BatchNorm and dropout, on 14 s utterances."""

    def __init__(self, is_tiny: bool) -> None:
        size = SIZES["tiny" if is_tiny else "full"]
        super().__init__(size, _VOCABULARY)
        self.encoder = size.encoder(12 if is_tiny else None)
        for block in self.encoder.blocks:
            block.convolution.norm = _BatchNorm(size.dim)
        self._frames = 100 if is_tiny else _FRAMES

    def batch(self, size: int, length: float) -> Batch:
        frames = int(self._frames * length)
        tokens = torch.randint(1, _VOCABULARY, (size, frames * _TOKENS // _FRAMES))
        lengths = torch.full((size,), frames), torch.full((size,), tokens.shape[1])
        features = torch.randn(size, frames, 80)
        return {"features": features, "feature_lens": lengths[0], "tokens": tokens, "token_lens": lengths[1]}


class _BatchNorm(nn.BatchNorm1d):
    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden.mT).mT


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


class Bench:
    """One model, and the batches that need a given multiple of the room."""

    def __init__(self, name: str, room_bytes: int, *, is_tiny: bool) -> None:
        torch.manual_seed(0)
        self.device, self.room_bytes = default_device(), room_bytes
        with self.device:
            self.model = MODELS[name](is_tiny).to(self.device).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.0, fused=True)
        self.guard: Guard | None = None
        self._peak_bytes(2)
        small_bytes, large_bytes = self._peak_bytes(8), self._peak_bytes(16)
        self._example_bytes = (large_bytes - small_bytes) / 8
        self._fixed_bytes = small_bytes - 8 * self._example_bytes

    def batch(self, times: float, length: float = 1.0) -> Batch:
        size = int((times * self.room_bytes - self._fixed_bytes) / self._example_bytes)
        return {name: tensor.to(self.device) for name, tensor in self.model.batch(size, length).items()}

    def seconds(self, batches: Sequence[Batch]) -> float:
        """By the clock, for whole steps. The last one's gradients stay."""
        wait: Callable[[], None] = torch.cuda.synchronize if self.device.type == "cuda" else lambda: None
        torch.manual_seed(1)
        wait()
        start = time.perf_counter()
        for batch in batches:
            self.optimizer.zero_grad()
            self.guard.backward(batch, self._loss) if self.guard else self._loss(batch).backward()
            self.optimizer.step()
        wait()
        return time.perf_counter() - start

    def gradient(self) -> Tensor:
        """Every 97th element."""
        return torch.cat([p.grad.flatten()[::97].cpu() for p in self.model.parameters() if p.grad is not None])

    @contextmanager
    def full(self, *, is_guarded: bool) -> Iterator[None]:
        """A guard is given the time to pin its reserve, and writes no dumps."""
        self.optimizer.zero_grad()
        with ExitStack() as stack:
            options = {"max_dumps": 0, "dump_dir": stack.enter_context(tempfile.TemporaryDirectory())}
            if self.device.type == "cuda":
                stack.enter_context(ballast(self.room_bytes))
            else:
                options["memory_limit"] = self.room_bytes
            if is_guarded:
                self.guard = stack.enter_context(Guard(self.model, self.optimizer, **options))
                stack.callback(setattr, self, "guard", None)
                time.sleep(1 * (self.device.type == "cuda"))
            yield

    def _loss(self, batch: Batch) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            return self.model(**batch)

    def _peak_bytes(self, size: int) -> int:
        meter = open_meter(self.device, None if self.device.type == "cuda" else 64 * GIB, tune_allocator=False)
        batch = {name: tensor.to(self.device) for name, tensor in self.model.batch(size, 1.0).items()}
        with closing(meter), meter.watching(batch.values()):
            meter.adopt(
                [*self.model.parameters(), *(t for s in self.optimizer.state.values() for t in s.values())],
            )
            self.optimizer.zero_grad()
            meter.reset_peak()
            self.seconds([batch])
            return meter.read().peak_allocated_bytes


def too_large(bench: Bench, multiples: Sequence[float], repeats: int) -> Iterator[dict[str, Any]]:
    """The first time that each batch comes, after a few that fit, and the median of ``repeats`` more."""
    plain = {}
    for times in multiples:
        torch.manual_seed(2)
        batch = bench.batch(times)
        bench.seconds([batch])
        gradient = bench.gradient()
        seconds = statistics.median(bench.seconds([batch]) for _ in range(repeats))
        plain[times] = seconds, gradient, _error(bench.gradient(), gradient)
    del batch
    with bench.full(is_guarded=True):
        assert bench.guard is not None
        for times in (0.4, 0.5, 0.6, 0.7, 0.55, 0.65):
            bench.seconds([bench.batch(times)])
        for times, (seconds, gradient, noise) in plain.items():
            torch.manual_seed(2)
            batch, stats = bench.batch(times), bench.guard.stats
            first = bench.seconds([batch])
            before = stats.recomputes, stats.offloads
            later = statistics.median(bench.seconds([batch]) for _ in range(repeats))
            yield {
                "times_the_gpu": times,
                "examples": len(next(iter(batch.values()))),
                "plain_seconds": round(seconds, 4),
                "first_steps": round(first / seconds, 2),
                "later_steps": round(later / seconds, 2),
                "later_recomputes": stats.recomputes - before[0],
                "later_offloads": stats.offloads - before[1],
                "gradient_error": _error(bench.gradient(), gradient),
                "error_of_two_plain_runs": noise,
            }


def fitting(bench: Bench, share: float, steps: int) -> dict[str, Any]:
    """Batches of ten shapes, the largest of which fills ``share``. The first two rounds are timed apart."""
    shapes = [(share - 0.02 * (index % 3), 1 - 0.03 * (index * 7 % 10)) for index in range(10)]
    batches = [{name: each.cpu() for name, each in bench.batch(*shape).items()} for shape in shapes]
    moved = _Moved([batches[index % 10] for index in range(steps)], bench.device)
    found: dict[str, Any] = {"share_of_the_gpu": share, "steps": steps}
    for arm in ("guarded", "plain"):
        with bench.full(is_guarded=arm == "guarded"), _segments(bench.device, is_guarded=arm == "guarded"):
            try:
                found[f"{arm}_first_20_seconds"] = round(bench.seconds(_Moved(batches * 2, bench.device)), 3)
                found[f"{arm}_seconds"] = round(bench.seconds(moved), 3)
            except torch.OutOfMemoryError:
                return found | {"ran_out_of_memory": arm}
            if bench.guard is not None:
                found |= {"recomputes": bench.guard.stats.recomputes, "offloads": bench.guard.stats.offloads}
    return found | {"slowdown": round(found["guarded_seconds"] / found["plain_seconds"] - 1, 4)}


class _Moved(list[Batch]):
    """Each batch goes to the device when its turn comes."""

    def __init__(self, batches: Sequence[Batch], device: torch.device) -> None:
        super().__init__(batches)
        self._device = device

    def __iter__(self) -> Iterator[Batch]:
        return ({name: each.to(self._device) for name, each in batch.items()} for batch in super().__iter__())


@contextmanager
def _segments(device: torch.device, *, is_guarded: bool) -> Iterator[None]:
    """The plain arm gets the guard's expandable segments, without which it would not fit so near the top."""
    with ExitStack() as stack:
        if device.type == "cuda" and not is_guarded:
            stack.enter_context(closing(open_meter(device, None)))
        yield


def _error(gradient: Tensor, reference: Tensor) -> float:
    return float(f"{(gradient - reference).norm() / reference.norm():.2g}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--room", type=parse_bytes, default="16GiB", help="what the ballast leaves of the GPU")
    parser.add_argument("--multiples", nargs="*", type=float, default=[1.2, 2, 4])
    parser.add_argument("--shares", nargs="*", type=float, default=[0.95])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=40, help="of a run that fits")
    parser.add_argument("--tiny", action="store_true", help="small models, which the CPU meter can run")
    options = parser.parse_args(arguments)
    if not options.tiny:
        require_gpu(parser, "--tiny --room 32MiB")
    logging.getLogger("memguard").setLevel(logging.ERROR)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each shape.
    for name in options.models:
        bench = Bench(name, options.room, is_tiny=options.tiny)
        device = torch.cuda.get_device_name() if bench.device.type == "cuda" else "CPU meter"
        about = {"model": name, "device": device, "torch": torch.__version__, "room_gib": options.room / GIB}
        for found in too_large(bench, options.multiples, options.repeats) if options.multiples else ():
            print(json.dumps(about | found), flush=True)
        for share in options.shares:
            print(json.dumps(about | fitting(bench, share, options.steps)), flush=True)


if __name__ == "__main__":
    main()
