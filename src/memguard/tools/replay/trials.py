"""Running parts of a dumped batch under a meter, on top of the memory that the run held."""

import gc
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from memguard.batches.tensors import tensors_in
from memguard.diagnostics.oom import ErrorKind
from memguard.diagnostics.reporter import examine
from memguard.formats.incident import Incident
from memguard.memory.footprint import footprint_of, static_tensors
from memguard.memory.meter import Footprint, Meter
from memguard.memory.peaks import PeakTracker
from memguard.patches import Patches
from memguard.tools.replay.bench import Bench


@dataclass(frozen=True)
class Outcome:
    fits: bool
    peak_allocated_bytes: int
    #: Of a failure: the least that it would have taken, the phase, and the error.
    needed_bytes: int | None = None
    phase: str | None = None
    error: str | None = None


class Replayer:
    def __init__(self, bench: Bench, meter: Meter, incident: Incident, *, accumulates: bool) -> None:
        self.footprint = Footprint()
        #: Memory that stands for all that the run held and the replay does not, such as DDP's buckets.
        self.ballast_bytes = 0
        self._bench, self._meter, self._incident, self._accumulates = bench, meter, incident, accumulates
        self._tracker = PeakTracker(meter, 1.0)
        self._tracker.phase = "setup"
        self._trains = incident.stage == "train"
        self._ballast: torch.Tensor | None = None

    def prepare(self) -> Outcome:
        """Make what was there before the step."""
        self._meter.adopt(static_tensors(self._bench.module, ()))
        self.footprint = footprint_of(self._bench.module, self._optimizers)
        return self._measure(self._restore)

    def run(self, batch: Any) -> Outcome:
        """``batch`` is a copy that the step may edit."""
        self._bench.module.zero_grad()
        return self._measure(lambda: self._step(batch))

    def failure_of(self, error: Exception) -> Outcome:
        """Call while ``error`` is being handled. It is raised again unless it is an OOM that can be tried again."""
        failure = examine(error, self._tracker)
        if failure is None or failure.kind is not ErrorKind.OOM:
            raise error
        memory, text = failure.memory, f"{failure.error.type}: {failure.error.message}"
        traceback.clear_frames(error.__traceback__)
        with self._meter.unwatched(), torch.enable_grad():  # Autograd's queue holds a failed backward until the next.
            torch.zeros((), requires_grad=True).backward()
        return Outcome(False, memory.peak_allocated_bytes, memory.needed_bytes, failure.phase, text)

    @property
    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return list(self._bench.optimizers) if self._trains else []

    def _measure(self, work: Callable[[], None]) -> Outcome:
        gc.collect()  # What the last try has left in cycles.
        self._meter.release_cache()
        self._tracker.open_step(0, self._meter.read())
        try:
            work()
        except Exception as error:
            return self.failure_of(error)
        return Outcome(True, self._meter.read().peak_allocated_bytes)

    def _restore(self) -> None:
        has_state = bool(self._optimizers) and self._incident.step > 0
        self._tracker.phase = "setup"
        with self._meter.watching(()):
            if has_state:
                self._fill_gradients()
                for optimizer in self._optimizers:
                    with Patches() as patches:  # The step only makes the state, so it takes as little room as it can.
                        for group in (group for group in optimizer.param_groups if "foreach" in group):
                            patches.callback(group.__setitem__, "foreach", group["foreach"])
                            group["foreach"] = False
                        self._bench.update(optimizer)
                self._bench.module.zero_grad()
            self.ballast_bytes = self._missing_bytes(has_state=has_state)
            self._ballast = torch.empty(self.ballast_bytes, dtype=torch.uint8, device=self._bench.device)

    def _missing_bytes(self, *, has_state: bool) -> int:
        """Beside weights and optimizer state, so that a smaller model gains its room. A leak is not the batch's."""

        def static_bytes(footprint: Footprint) -> int:
            return footprint.weight_bytes + footprint.optimizer_bytes * has_state

        then, reading = self._incident.memory, self._meter.read()
        outside_bytes = self._meter.gpu(reading.reserved_bytes).outside_bytes
        then_bytes = then.resting_bytes - then.leaked_bytes - static_bytes(self._incident.footprint)
        now_bytes = reading.allocated_bytes - static_bytes(self.footprint)
        return max(then_bytes - now_bytes, 0) + max(then.outside_bytes - outside_bytes, 0)

    def _step(self, batch: Any) -> None:
        bench, tracker, incident = self._bench, self._tracker, self._incident
        tracker.phase = "transfer"
        batch = bench.to_device(batch)
        with self._meter.watching(tensors_in(batch)):
            tracker.phase = "forward"
            holds_gradients = self._accumulates or bench.clears_gradients_late
            if self._trains and holds_gradients and (incident.step > 0 or incident.batch_idx > 0):
                self._fill_gradients()
            if (loss := bench.forward(batch)) is None:
                return
            if not self._accumulates:
                bench.module.zero_grad()
            tracker.phase = "backward"
            bench.backward(loss)
            if incident.phase == "optimizer":
                tracker.phase = "optimizer"
                for optimizer in self._optimizers:
                    bench.update(optimizer)

    def _fill_gradients(self) -> None:
        for parameter in self._bench.module.parameters():
            if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
                parameter.grad = torch.zeros_like(parameter)
