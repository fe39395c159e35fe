"""The guard's time on the host in a step that fits, and its time at start-up. Prints a JSON line for each.

python -m benchmarks.overhead --out results

1. The user's own code marks its time: making a batch, forward, backward, the update and clearing the gradients. The
   rest of a step is *outside*, and is the loop's and the guard's. No name inside memguard is needed.
2. A guarded and an unguarded process train on the same batches, and take turns of four. The guard's time is the
   difference in their time outside, turn by turn, so that a drift in the machine's speed cancels.
3. The marked time holds all waiting, for the GPU and for the next turn, and the freeing of the last step's graph.
4. One more turn counts the calls of memguard's functions. ``calls_in_model`` is those that the marks hide.
"""

import argparse
import gc
import inspect
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial, wraps
from importlib import import_module
from itertools import chain, count
from pathlib import Path
from statistics import fmean, median, stdev
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils.data import DataLoader

import memguard
from benchmarks.commands import positive, run_command
from benchmarks.isolation import Isolation, Pause, Turns
from benchmarks.loops import IMPORTS, INTERFACES, Batch, Job, Mixed, Options, train
from benchmarks.networks import SIZES, BatchNormCtc, noise_batch
from benchmarks.store import Row, Store, markdown, print_tables, provenance

#: The guard's work goes by the number of layers and weights, and not by the size of the batch.
MODELS = {
    "large": replace(SIZES["full"], dim=1024),
    "small": replace(SIZES["full"], dim=256, encoder_layers=2),
}
#: The user's batches; those with an update after every fourth; and the batches of a memguard sampler.
FIXED, ACCUMULATING, STEERED = VARIANTS = ("fixed", "accumulating", "steered")

_TURN_BATCHES, _WARM_UP_TURNS = 4, 3
_TIMED_TURNS = {"large": 10, "small": 24}
_PINNING_SECONDS = 2  # The guard pins its host reserve in the background.
_BATCH_SIZE, _FRAMES, _FRAMES_PER_TOKEN, _VOCABULARY = 4, range(100, 300), 20, 500
_PACKAGE = f"{Path(memguard.__file__).parent}/"


@dataclass(frozen=True)
class Run:
    """One training run of each of the two processes."""

    interface: str
    model: str
    variant: str
    timed_turns: int
    is_tiny: bool

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.is_tiny else torch.device("cuda", 0)

    @property
    def turns(self) -> int:
        """Those after the first step. The last is for counting calls."""
        return _WARM_UP_TURNS + self.timed_turns + 1


@dataclass
class Turn:
    """What a process reports of one turn."""

    outside_seconds: float
    #: In the turn that counts them, each step's calls: the file, and whether the call was inside the marks.
    calls: list[list[tuple[str, bool]]]


class Clock:
    """Adds up the time outside the marked functions, and ends the turns. A step lasts from one forward to the next."""

    def __init__(self, run: Run, pause: Pause) -> None:
        self._run, self._pause = run, pause
        self._turn, self._steps = Turn(0, []), count()
        self._depth, self._left_at = 0, time.perf_counter()

    def marked(self, function: Callable[..., Any], *, waits: bool = False) -> Callable[..., Any]:
        """``function`` as the user's own time. If it ``waits``, that lasts until the GPU is done."""

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._depth:
                self._turn.outside_seconds += time.perf_counter() - self._left_at
            self._depth += 1
            result = function(*args, **kwargs)
            if waits and not self._run.is_tiny:
                torch.cuda.synchronize()
            self._depth -= 1
            self._left_at = time.perf_counter()
            return result

        return call

    def begin_step(self) -> None:
        """The first step is a turn of its own."""
        sys.setprofile(None)
        turns, place = divmod(next(self._steps) - 1, _TURN_BATCHES)
        if place == 0 and turns <= self._run.turns:
            self._pause(self._turn)
            self._turn = Turn(0, [])
        is_counting = turns == self._run.turns - 1
        torch.autograd.set_multithreading_enabled(not is_counting)  # The profiler sees only this thread.
        if is_counting:
            self._turn.calls.append([])
            sys.setprofile(self._note_call)

    def _note_call(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call" and (path := frame.f_code.co_filename).startswith(_PACKAGE):
            self._turn.calls[-1].append((path.removeprefix(_PACKAGE), self._depth > 0))


def marked_job(run: Run, clock: Clock) -> Job:
    last_outputs: list[dict[str, Tensor]] = []

    class Model(Mixed):
        @clock.marked
        def forward(self, **batch: Tensor) -> dict[str, Tensor]:
            clock.begin_step()
            last_outputs[:] = [super().forward(**batch)]  # The graph before is freed here, whoever let go of it.
            return dict(last_outputs[0])

        # transformers' Trainer calls these in each step, and they go through all of the layers.
        train, zero_grad = clock.marked(Mixed.train), clock.marked(Mixed.zero_grad)

    # Without the wrapper that would run the optimizer's hooks a second time.
    update = clock.marked(torch.no_grad()(inspect.unwrap(torch.optim.AdamW.step)), waits=True)

    class AdamW(torch.optim.AdamW):
        def step(self, closure: Callable[[], Any] | None = None) -> Any:
            loss = closure and closure()
            update(self)
            return loss

        zero_grad = clock.marked(torch.optim.AdamW.zero_grad)

    size = replace(SIZES["tiny"], encoder_layers=2) if run.is_tiny else MODELS[run.model]
    torch.manual_seed(0)
    with run.device:
        model = Model(BatchNormCtc(size, _VOCABULARY))
    optimizer = AdamW(model.parameters(), lr=1e-5, fused=True)
    batches = _TURN_BATCHES * (run.turns + 1)
    accumulation = _TURN_BATCHES if run.variant == ACCUMULATING else 1
    return Job(model, optimizer, _loader(run, batches, clock), batches, accumulation)


def _loader(run: Run, batches: int, clock: Clock) -> DataLoader[Any]:
    """As in speech, most batches have a new shape. The run ends long before the epoch does."""

    @clock.marked
    def collate(lengths: list[int]) -> Batch:
        return noise_batch(len(lengths), max(lengths), max(lengths) // _FRAMES_PER_TOKEN, _VOCABULARY)

    frames: Any = random.Random(0).choices(_FRAMES, k=8 * batches * _BATCH_SIZE)
    if run.variant != STEERED:
        return DataLoader(frames, _BATCH_SIZE, collate_fn=collate)
    sampler = memguard.MemoryBatchSampler(frames, max_batch_size=_BATCH_SIZE, shuffle=True)
    return DataLoader(frames, batch_sampler=sampler, collate_fn=collate)


def train_in_turns(runs: Sequence[Run], options: Options | None, pause: Pause) -> None:
    """It first pauses when it has imported its framework."""
    import_module(IMPORTS[runs[0].interface])
    gc.freeze()
    pause(None)
    for run in runs:
        clock = Clock(run, pause)
        with (
            mock.patch("torch.autograd.backward", clock.marked(torch.autograd.backward, waits=True)),
            mock.patch("torch.nn.utils.clip_grad_norm_", clock.marked(torch.nn.utils.clip_grad_norm_)),
        ):
            train(run.interface, marked_job(run, clock), options)


def compare(runs: Sequence[Run], unguarded: Turns, guarded: Turns) -> Iterator[tuple[str, Row]]:
    """The start-up of the first run, whose processes are new, and each run's steps."""
    for run in runs:
        about = {"interface": run.interface, "model": run.model}
        seconds = _seconds(unguarded.turn), _seconds(guarded.turn)
        pinned_at = time.monotonic() + _PINNING_SECONDS * (not run.is_tiny)
        if run is runs[0]:
            yield "start_up", about | _start_up(run.interface, *seconds)
        pairs = []
        for turn in range(run.turns):
            if turn == _WARM_UP_TURNS - 1:
                time.sleep(max(pinned_at - time.monotonic(), 0))
            pairs.append((unguarded.turn(), guarded.turn()))
        figures = _host_time(pairs[_WARM_UP_TURNS:-1]) | _usual_calls(pairs[-1][1])
        yield "overhead", about | {"variant": run.variant} | figures


def _start_up(interface: str, unguarded_seconds: float, guarded_seconds: float) -> Row:
    """``memguard run`` also has a launcher, which is timed on a script that does nothing."""
    if interface == "run":
        unguarded_seconds += _launch_seconds("-m", "keyword")
        guarded_seconds += _launch_seconds("-m", "memguard", "run", "-m", "keyword")
    return {"unguarded_seconds": round(unguarded_seconds, 2), "guarded_seconds": round(guarded_seconds, 2)}


def _launch_seconds(*words: str) -> float:
    """The second time, when its files have been read and compiled."""
    launch = partial(subprocess.run, [sys.executable, *words], check=True)
    launch()
    return _seconds(launch)


def _host_time(pairs: Sequence[tuple[Turn, Turn]]) -> Row:
    outside_ms = [[1000 * turn.outside_seconds / _TURN_BATCHES for turn in pair] for pair in pairs]
    added_ms = [guarded - unguarded for unguarded, guarded in outside_ms]
    draw = random.Random(0)
    resampled_ms = [median(draw.choices(added_ms, k=len(added_ms))) for _ in range(1000)]
    figures = {
        "median_ms": median(added_ms),
        "standard_error_ms": stdev(resampled_ms),
        "mean_ms": fmean(added_ms),
        "unguarded_outside_ms": median(unguarded for unguarded, _ in outside_ms),
    }
    return {name: round(value, 3) for name, value in figures.items()} | {"turns_ms": [round(ms, 3) for ms in added_ms]}


def _usual_calls(turn: Turn) -> Row:
    calls = sorted(turn.calls, key=len)[(_TURN_BATCHES - 1) // 2]
    by_file = Counter(path for path, _ in calls)
    return {
        "calls": len(calls),
        "files": len(by_file),
        "calls_in_model": sum(is_in_model for _, is_in_model in calls),
        "calls_by_file": dict(by_file.most_common()),
    }


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(args: argparse.Namespace) -> None:
    store, options = Store(args.out), None if args.null else {"memory_limit": "1GiB"} if args.tiny else {}
    kinds = [(model, variant, args.turns or _TIMED_TURNS[model]) for model in args.models for variant in args.variants]
    runs = {interface: [Run(interface, *kind, args.tiny) for kind in kinds] for interface in args.interfaces}
    isolation = Isolation(runs[args.interfaces[0]][0].device, store.log)
    about = {"gpu": isolation.gpu, "torch": str(torch.__version__), "null": args.null, **provenance()}
    import_module(IMPORTS["plain"])
    with ExitStack() as stack:

        def start(runs: Sequence[Run], options: Options | None) -> Turns:
            return stack.enter_context(closing(isolation.in_turns(partial(train_in_turns, runs, options))))

        # All import side by side, and a rehearsal of each interface takes a step. Or the first process to be timed
        # would pay for compiling the source, and for reading the GPU's libraries from the disk.
        rehearsals = [start([replace(each[0], model="small")], options) for each in runs.values()]
        pairs = {interface: (start(each, None), start(each, options)) for interface, each in runs.items()}
        for process in chain(rehearsals, *pairs.values()):
            with suppress(EOFError):
                process.wait()
        for process in rehearsals:
            with closing(process), suppress(EOFError):
                process.turn()
        for interface, (unguarded, guarded) in pairs.items():
            try:
                with closing(unguarded), closing(guarded):
                    for name, row in compare(runs[interface], unguarded, guarded):
                        store.report(name, row | about, "turns_ms", "calls_by_file")
            except (EOFError, subprocess.CalledProcessError):
                print(f"A run through {interface} failed. {store.log} says why.", file=sys.stderr, flush=True)
    print_tables(tables(store))


def tables(store: Store) -> dict[str, str]:
    """Of the latest measurement of each kind."""
    steps, starts = ([row for row in store.read(name) if not row["null"]] for name in ("overhead", "start_up"))
    if not steps:
        return {}
    latest = {(row["interface"], (row["model"], row["variant"])): row for row in steps}
    kinds = list(dict.fromkeys(kind for _, kind in latest))
    rows = []
    for interface, start in {row["interface"]: row for row in starts}.items():
        own = [latest.get((interface, kind)) for kind in kinds]
        times = [f"{row['median_ms']:.2f} ± {row['standard_error_ms']:.2f}" if row else "" for row in own]
        calls = next((f"{row['calls']} in {row['files']}" for row in own if row), "")
        rows.append([interface, *times, calls, f"{start['guarded_seconds']:.1f} / {start['unguarded_seconds']:.1f}"])
    header = ["interface", *(f"ms, {model}, {variant}" for model, variant in kinds), "calls in files", "start-up, s"]
    return {"overhead": markdown(header, rows)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the folder for results")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="start-up is the first's")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[FIXED, ACCUMULATING])
    parser.add_argument("--turns", type=positive, help=f"how many are timed; by default {_TIMED_TURNS}")
    parser.add_argument("--null", action="store_true", help="guard neither process, which shows the method's error")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, under the CPU meter")
    run_command(parser, measure, argv)


if __name__ == "__main__":
    main()
