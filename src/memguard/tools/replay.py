"""Running a dump through a model again, to see whether it fails and which examples it takes.

1. A loop sets the model up as it would for training, and hands over a ``ModelStep`` from where it would run the step.
2. Each trial starts from what the run held: optimizer state, gradients, and one block that stands for all else.
3. Only an OOM after which the device still works is a result. Any other error of the model's is raised as it is.
"""

import gc
import traceback
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memguard.adapters.plain import LossStep
from memguard.adapters.plain_loop import checked_optimizers
from memguard.batches.registry import examples_of, take
from memguard.batches.signature import Example
from memguard.batches.tensors import copy_batch, map_tensors, tensors_in
from memguard.diagnostics.examples import costliest_first
from memguard.diagnostics.oom import ErrorKind
from memguard.diagnostics.reporter import examine
from memguard.errors import MemGuardError, UnknownLayoutError
from memguard.formats.dump import Dump
from memguard.memory.choose import default_device, open_meter
from memguard.memory.footprint import footprint_of, static_tensors
from memguard.memory.meter import Footprint
from memguard.memory.peaks import PeakTracker
from memguard.patches import Patches
from memguard.units import format_bytes

Rows = tuple[int, ...]

_AUTOCASTS = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
#: How many rows are tried alone, and how many may be singled out as needed for a failure.
_SINGLES, _MOST_NEEDED = 3, 8


def to_default_device(batch: Any) -> Any:
    return map_tensors(batch, lambda tensor: tensor.to(default_device()))


@dataclass(frozen=True)
class ModelStep:
    """A model's step, as its loop runs it. ``forward`` returns the loss, if a backward is to follow."""

    module: nn.Module
    optimizers: Sequence[Optimizer]
    forward: Callable[[Any], Tensor | None]
    backward: Callable[[Tensor], object] = Tensor.backward
    update: Callable[[Optimizer], object] = lambda optimizer: optimizer.step()
    to_device: Callable[[Any], Any] = to_default_device
    #: The last step's gradients are cleared only after the next forward.
    clears_gradients_late: bool = False


@dataclass(frozen=True)
class Outcome:
    """How one trial went. A failure has the least that it would have taken, the phase, and the error."""

    fits: bool
    peak_allocated_bytes: int
    needed_bytes: int | None = None
    phase: str | None = None
    error: str | None = None


def wrong_factory(returned: object) -> MemGuardError:
    kinds = ", ".join(type(item).__name__ for item in (returned if isinstance(returned, tuple) else [returned]))
    return MemGuardError(
        f"the factory returned {f'({kinds})' if isinstance(returned, tuple) else f'a {kinds}'}. It must return a "
        "LightningModule, (model, compute_loss) or (model, compute_loss, optimizer)."
    )


def plain_loop(parts: tuple[Any, ...], dump: Dump, precision: str, work: Callable[[ModelStep], None]) -> None:
    """The loop for ``(model, compute_loss)``, and perhaps an optimizer or a list of them, as ``Guard`` takes them."""
    if len(parts) not in (2, 3) or not isinstance(parts[0], nn.Module) or not callable(parts[1]):
        raise wrong_factory(parts)
    if precision not in (*_AUTOCASTS, "32-true", dump.incident.precision):
        raise MemGuardError(
            f"--precision {precision} is not accepted for (model, compute_loss). Give 32-true, 16-mixed or "
            "bf16-mixed, or cast the model in the factory."
        )
    model, function, *given = parts
    try:
        optimizers = checked_optimizers(given[0] if given else None)
    except TypeError as error:
        raise MemGuardError(f"the factory's {error}") from None
    trains = dump.incident.stage == "train"

    def forward(batch: Any) -> Any:
        with torch.autocast(default_device().type, _AUTOCASTS.get(precision), enabled=precision in _AUTOCASTS):
            return LossStep(function, None).run(batch, lambda _: None).loss if trains else function(batch)

    with torch.set_grad_enabled(trains):
        work(ModelStep(model.to(default_device()).train(trains), optimizers, forward))


class Replay:
    """The trials of one dump, and what they found."""

    #: The whole batch's outcome.
    whole: Outcome

    def __init__(self, dump: Dump, limit_bytes: int | None, *, accumulates: bool) -> None:
        self.dump, self.examples = dump, dump.incident.examples
        self.subsets: dict[Rows, Outcome] = {}
        #: Both are empty where there was no search.
        self.smallest_failing: Rows = ()
        self.largest_fitting: Rows = ()
        self.footprint = Footprint()
        #: It stands for all that the run held and the replay does not, such as DDP's buckets.
        self.ballast_bytes = 0
        self.notes: list[str] = []
        self._incident, self._accumulates, self._is_limit_given = dump.incident, accumulates, limit_bytes is not None
        try:
            meter = open_meter(default_device(), limit_bytes or dump.incident.memory.capacity_bytes)
        except ValueError as error:  # The GPU is smaller than that.
            if self._is_limit_given:
                raise MemGuardError(str(error)) from None
            meter = open_meter(default_device(), None)
        assert meter is not None
        self.device, self.capacity_bytes = meter.name, meter.gpu(meter.read().reserved_bytes).capacity_bytes
        self._meter, self._tracker = meter, PeakTracker(meter, 1.0)
        self._tracker.phase = "setup"

    def run_in(self, loop: Callable[[Callable[[ModelStep], None]], None]) -> None:
        with closing(self._meter):
            try:
                loop(self._run)
            except Exception as error:
                self.whole = self._failure(error)
                self.notes.append("It ran out of memory before the step, so no subset was tried.")
        self.notes += self._differences()

    def _run(self, step: ModelStep) -> None:
        trains = self._incident.stage == "train"
        self._step, self._optimizers = step, list(step.optimizers) if trains else []
        self._meter.adopt(static_tensors(step.module, ()))
        self.footprint = footprint_of(step.module, self._optimizers)
        self.whole = self._trial(self._restore)
        if self.whole.fits:
            self.whole = self._trial(lambda: self._take_step(copy_batch(self.dump.batch)))
        if self.whole.phase in ("setup", "optimizer"):
            self.notes.append("The model and its optimizer do not fit, whatever the batch.")
        elif not self.whole.fits:
            self._search()
        if trains and not step.optimizers:
            self.notes.append(
                "The factory gave no optimizer, so none was stepped. Its state counts among what else the run held."
            )

    def _search(self) -> None:
        try:
            examples = tuple(examples_of(self.dump.batch))
        except UnknownLayoutError:
            self.notes.append(
                "The batch's layout is unknown, so no subset was tried. Call memguard.register_layout in the factory."
            )
            return
        suspects = self.dump.culprits
        if len(examples) != len(self.examples):  # Otherwise the dump's own rows stay: they have the sampler's ids.
            self.examples, suspects = examples, ()

        def fits(rows: Rows) -> bool:
            part = take(self.dump.batch, rows)
            self.subsets[rows] = self._trial(lambda: self._take_step(part))
            return self.subsets[rows].fits

        order = list(dict.fromkeys([*suspects, *costliest_first(self.examples, self._incident.slopes)]))
        search = SubsetSearch(self.examples, order, fits)
        self.smallest_failing, self.largest_fitting = search.smallest_failing(), search.largest_fitting()

    def _trial(self, work: Callable[[], None]) -> Outcome:
        self._step.module.zero_grad()
        gc.collect()  # What the last trial has left in cycles.
        self._meter.release_cache()
        self._tracker.open_step(0, self._meter.read())
        try:
            work()
        except Exception as error:
            return self._failure(error)
        return Outcome(True, self._meter.read().peak_allocated_bytes)

    def _failure(self, error: Exception) -> Outcome:
        failure = examine(error, self._tracker)
        if failure is None or failure.kind is not ErrorKind.OOM:
            raise error
        memory, text = failure.memory, f"{failure.error.type}: {failure.error.message}"
        traceback.clear_frames(error.__traceback__)
        with self._meter.unwatched(), torch.enable_grad():  # Autograd's queue holds a failed backward until the next.
            torch.zeros((), requires_grad=True).backward()
        return Outcome(False, memory.peak_allocated_bytes, memory.needed_bytes, failure.phase, text)

    def _restore(self) -> None:
        """Make what was there before the step."""
        has_state, then = bool(self._optimizers) and self._incident.step > 0, self._incident.memory
        self._tracker.phase = "setup"
        with self._meter.watching(()):
            if has_state:
                self._fill_gradients()
                for optimizer in self._optimizers:
                    with Patches() as patches:  # The step only makes the state, so it takes as little room as it can.
                        for group in (group for group in optimizer.param_groups if "foreach" in group):
                            patches.callback(group.__setitem__, "foreach", group["foreach"])
                            group["foreach"] = False
                        self._step.update(optimizer)
                self._step.module.zero_grad()
            # Weights and optimizer state are set aside, so that a smaller model gains its room. So is a leak.
            footprints, now = (self._incident.footprint, self.footprint), self._meter.read()
            static_then, static_now = (each.weight_bytes + each.optimizer_bytes * has_state for each in footprints)
            inside_bytes = then.resting_bytes - then.leaked_bytes - static_then - (now.allocated_bytes - static_now)
            outside_bytes = then.outside_bytes - self._meter.gpu(now.reserved_bytes).outside_bytes
            self.ballast_bytes = max(inside_bytes, 0) + max(outside_bytes, 0)
            self._ballast = torch.empty(self.ballast_bytes, dtype=torch.uint8, device=default_device())

    def _take_step(self, batch: Any) -> None:
        """``batch`` is a copy that the step may edit."""
        step, tracker, incident = self._step, self._tracker, self._incident
        trains, is_first = incident.stage == "train", incident.step == incident.batch_idx == 0
        tracker.phase = "transfer"
        batch = step.to_device(batch)
        with self._meter.watching(tensors_in(batch)):
            tracker.phase = "forward"
            if trains and not is_first and (self._accumulates or step.clears_gradients_late):
                self._fill_gradients()
            if (loss := step.forward(batch)) is None or not trains:
                return
            if not self._accumulates:
                step.module.zero_grad()
            tracker.phase = "backward"
            step.backward(loss)
            if incident.phase == "optimizer":
                tracker.phase = "optimizer"
                for optimizer in self._optimizers:
                    step.update(optimizer)

    def _fill_gradients(self) -> None:
        for parameter in self._step.module.parameters():
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                parameter.grad = torch.zeros_like(parameter)

    def _differences(self) -> Iterator[str]:
        """How the replay is unlike the run, where that may change the result."""
        capacity_bytes, cause = self._incident.memory.capacity_bytes, self.dump.diagnosis.cause
        now_bytes, then_bytes = self.footprint.weight_bytes, self._incident.footprint.weight_bytes
        if not self._is_limit_given and self.capacity_bytes < 0.99 * capacity_bytes:
            yield f"This GPU is smaller than the run's {format_bytes(capacity_bytes)}."
        if now_bytes and abs(now_bytes - then_bytes) > 0.01 * now_bytes:
            yield f"This model has {format_bytes(now_bytes)} of weights; the run's had {format_bytes(then_bytes)}."
        if self.whole.fits and not self._is_limit_given:
            yield f"The run's diagnosis was {cause}. A replay has no leak, fragmentation or other process."


class SubsetSearch:
    """Finds the smallest subset that fails and the largest that fits, in few runs, of a batch that fails whole.

    It takes it that adding an example never lowers the need for memory.
    """

    def __init__(self, examples: Sequence[Example], order: Sequence[int], fits: Callable[[Rows], bool]) -> None:
        """``order`` has every row, the most suspect first."""
        self._examples, self._order, self._fits = examples, list(order), fits
        self._fitted: list[frozenset[int]] = [frozenset()]
        self._failed = [frozenset(order)]

    def smallest_failing(self) -> Rows:
        """The row that tips a subset over is needed, and those after it are not. The rest are searched again."""
        # Every example is padded to the longest audio and the longest text, so those two make a subset fail soonest.
        longest = max(self._order, key=lambda row: self._examples[row].frames)
        wordiest = max(self._order, key=lambda row: self._examples[row].tokens)
        rest = list(dict.fromkeys([self._order[0], longest, wordiest, *self._order]))
        if single := next(((row,) for row in rest[:_SINGLES] if self._fails([row])), None):
            return single
        needed: list[int] = []
        while rest and len(needed) < _MOST_NEEDED:  # Past that, no few rows are to blame: the subset's shape is.
            if needed and not self._fails(needed + rest[:-1]):
                needed.append(rest.pop())
            elif self._fails(needed):
                rest = []
            else:
                count = self._fitting_count(needed, rest)
                needed, rest = [*needed, rest[count]], rest[:count]
        return tuple(sorted(needed + rest))

    def largest_fitting(self) -> Rows:
        """As many of the cheapest examples as fit. It is always a subset that was run."""
        order = [row for row in reversed(self._order) if frozenset([row]) not in self._failed]
        if self._fails(order):
            self._fitting_count([], order)
        largest = max(self._fitted, key=len)
        return tuple(sorted(largest))

    def _fitting_count(self, base: list[int], rows: list[int]) -> int:
        """How many of the first ``rows`` fit beside ``base``, given that all do not."""
        return bisect_left(range(1, len(rows)), True, key=lambda count: self._fails(base + rows[:count]))

    def _fails(self, rows: Sequence[int]) -> bool:
        subset = frozenset(rows)
        if any(subset <= fitted for fitted in self._fitted):
            return False
        if any(subset >= failed for failed in self._failed):
            return True
        fits = self._fits(tuple(sorted(subset)))
        (self._fitted if fits else self._failed).append(subset)
        return not fits
