"""The guard: its run's lifetime and state, and the way that each batch takes."""

import atexit
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn

from memguard.diagnostics.ledger import Ledger, SignatureRow, Stats
from memguard.diagnostics.reporter import BatchFacts
from memguard.errors import MemGuardError
from memguard.execution.stage import Step
from memguard.formats.versions import GUARD_STATE_VERSION, check_version
from memguard.log import say
from memguard.loop import Loop
from memguard.memory.choose import open_meter
from memguard.memory.peaks import OUTSIDE
from memguard.options import checked_options
from memguard.plain.loop import PlainLoop
from memguard.plain.steps import InferenceStep, LossStep, StepResult
from memguard.run import Run
from memguard.splitting.adapter import Result, StepAdapter
from memguard.steering.channel import Arrival


class Guard:
    """Measures every step, finishes a batch that runs out of memory, and sizes a memguard sampler's batches::

        with Guard(model, optimizer) as guard:
            for batch in guard.batches(loader):
                optimizer.zero_grad()
                result = guard.backward(batch, compute_loss)
                optimizer.step()

    Args:
        model: The module, on its device, wrapped or not. An adapter passes its ``Loop`` instead.
        optimizer: An optimizer, or a list of them.
        backward: Replaces ``loss.backward()``, for a GradScaler, Fabric or Accelerate.
        **options: Those of ``MemGuard``.
    """

    def __init__(
        self,
        model: nn.Module | Loop,
        optimizer: Any = None,
        *,
        backward: Callable[[Tensor], Any] | None = None,
        **options: Any,
    ) -> None:
        self.options = checked_options(**options)
        self.loop = model if isinstance(model, Loop) else PlainLoop(model, optimizer, backward)
        #: None while the guard is closed, and where there is no memory to measure.
        self.run: Run | None = None
        self._ledger = Ledger()
        #: The state of the last training run, and the model and conditions for which it holds.
        self._state: dict[str, Any] = {}
        self._trained: tuple[weakref.ref[nn.Module], object] | None = None
        self._is_training = self._is_torn = self._has_said_idle = self._is_in_step = False
        self._unplanned: Step | None = None
        if not isinstance(model, Loop):
            self.open()
            atexit.register(_close_if_alive, weakref.ref(self))

    # The loop.

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        """One pass over the training DataLoader. If it has a memguard sampler, that is steered."""
        run, loop = self._plain_run(), self._plain
        if run is None or not loop.can_steer(run, loader, self.options.adopt_sampler):
            yield from loop.unsteered(run, loader)
            return
        self.finish_step()
        with loop.steering(run, loader) as iterator:
            while self.run is run and (arrival := loop.fetch(run, iterator)) is not None:
                yield arrival.batch
                self._plain_run(reopens=False)
                self.finish_step()

    def backward(self, batch: Any, compute_loss: Callable[[Any], Any]) -> StepResult:
        """Forward and backward. ``compute_loss(batch)`` returns a loss, or ``(loss, outputs)``.

        Calls accumulate until the gradients are cleared. To recover from an OOM, the guard may call this or an earlier
        ``compute_loss`` of the accumulation again, with its batch or a part of it.
        """
        loop = self._plain
        result = self.train(batch, LossStep(compute_loss, loop.backward, lambda loss: loop.check_loss(self.run, loss)))
        return StepResult(torch.zeros(()) if result.loss is None else result.loss.detach(), result.outputs)

    def evaluate(self, batch: Any, fn: Callable[[Any], Any]) -> Any:
        """``fn(batch)`` without gradients. If that does not fit, the merged outputs of its micro-batches."""
        with torch.no_grad():
            return self.infer(batch, InferenceStep(fn)).outputs

    def train(self, batch: Any, adapter: StepAdapter) -> Result:
        """``backward``, for a step of any form in a loop that steps its optimizers itself."""
        run, loop = self._plain_run(), self._plain
        if run is None:
            return adapter.run_once(batch)
        self.finish_step()
        arrival = loop.begin_batch(run, batch)
        run.start_training()
        with run.watching(batch):
            loop.protect_gradients(run)
            with self.training_step(batch, arrival, loop.batch_idx) as step:
                result = run.execute(step, adapter, may_accumulate=True)
                loop.end_batch(run, adapter, result)
        return loop.or_empty(run, "train", result)

    def infer(self, batch: Any, adapter: StepAdapter, stage: str = "validate") -> Result:
        """``evaluate``, for a step of any form. In the stage ``"predict"`` no example is ever skipped."""
        if (run := self._plain_run()) is None:
            return adapter.run_once(batch)
        with run.watching(batch):
            return self._plain.or_empty(run, stage, run.evaluate(BatchFacts(stage, batch), adapter))

    @contextmanager
    def training_step(self, batch: Any, arrival: Arrival, batch_idx: int) -> Iterator[Step]:
        """Every training batch goes through here. Inside, the adapter has ``run.execute`` do forward and backward."""
        assert self.run is not None
        run, self._is_in_step = self.run, True
        try:
            self._unplanned = step = run.begin_step(batch, arrival, batch_idx)
            with run.explaining(step):
                yield step
            run.count(step)
        except BaseException:
            if not run.updates.is_updating:
                run.step = None
            raise
        finally:
            self._is_in_step = False

    def finish_step(self) -> None:
        """Once the optimizer has had its turn: learn from the step, log it, and resize the sampler's batches."""
        if (run := self.run) is None:
            return
        step, self._unplanned = self._unplanned, None
        if run.step is not None:
            run.record(run.step)
        if step is not None:
            run.replan(step)

    # What it has counted and learned.

    @property
    def stats(self) -> Stats:
        """This rank's counts, over all that has been guarded."""
        return self._ledger.stats

    @property
    def skipped_ids(self) -> list[str]:
        """The latest examples that did not fit even alone. The run log has all."""
        return list(self._ledger.skipped_ids)

    @property
    def epoch_progress(self) -> float | None:
        """The share of this epoch's data that is done, from 0 to 1. None without a steered sampler of known size."""
        return self.run.data.progress.share if self.run and self.run.data.progress else None

    @property
    def epoch_seconds_left(self) -> float | None:
        """An estimate, from ``epoch_progress``."""
        return self.run.data.progress.seconds_left if self.run and self.run.data.progress else None

    def table(self) -> list[SignatureRow]:
        """A row for each training signature seen, up to the 10,000 latest."""
        if self.run is not None and self.run.step is not None and not self._is_in_step:
            self.run.record(self.run.step)
        return self._ledger.table()

    @property
    def is_torn(self) -> bool:
        """Whether an optimizer is, or was stopped, half-way through updating the weights."""
        return self.run.updates.is_updating if self.run is not None and self._is_training else self._is_torn

    def state_dict(self) -> dict[str, Any]:
        """What was learned, and the place in the data after the last batch that the weights hold. Plain data."""
        if self.is_torn:
            raise MemGuardError("Not saved: the optimizer stopped half-way through updating these weights.")
        return self._current_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Call before the next pass over the data."""
        if not state_dict:  # From a guard that was idle.
            return
        check_version(state_dict.get("version"), GUARD_STATE_VERSION, "The checkpoint's memguard state")
        if type(self.loop) is PlainLoop:
            self._plain_run()
        self._state, self._trained = state_dict, None
        if self.run is not None and self._is_training:
            self.run.load_state_dict(state_dict)

    # Opening and closing.

    def open(self, name: str = "fit") -> None:
        """Begin a run, which trains if it is named ``"fit"``. It starts from what the last learned of this model."""
        self.close()
        device, options = self.loop.device, self.options
        self._is_training = name == "fit"
        self._is_torn &= not self._is_training
        meter = open_meter(device, options.limit_bytes, tune_allocator=options.allocator == "auto")
        if meter is not None:
            self.run = Run(name, self.loop, options, meter, self._ledger, self._before_save)
            if isinstance(self.loop, PlainLoop):
                self.loop.open()
            if self._is_training and self._trained == (weakref.ref(self.loop.module), self._conditions()):
                self.run.load_state_dict(self._state, saved_by="run")
        elif self.loop.rank == 0 and not self._has_said_idle:
            self._has_said_idle = True
            hint = " Give memory_limit= to turn on the CPU meter." if device.type == "cpu" else ""
            say(f"idle: it does not measure memory on {device.type}.{hint}")

    def close(self, error: BaseException | None = None) -> None:
        """Undo all that the guard set up, and finish its log. ``error`` is what ended the run, if anything did."""
        if (run := self.run) is None:
            return
        try:
            run.end_update_phase()
            if isinstance(error, Exception):
                run.explain(error, "Not recovered.", OUTSIDE)
                run.share_stop(error)
            if run.step is not None and not run.updates.is_updating:
                run.record(run.step)
            if self._is_training:
                self._is_torn, self._state = self.is_torn, self._current_state()
                self._trained = weakref.ref(self.loop.module), self._conditions()
        finally:
            self.run = self._unplanned = None
            if isinstance(self.loop, PlainLoop):
                self.loop.close()
            run.close(has_failed=error is not None)

    def __enter__(self) -> "Guard":
        self._plain_run()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(error)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "run": None, "_trained": None, "_unplanned": None}

    def _current_state(self) -> dict[str, Any]:
        if self.run is None or not self._is_training:
            return self._state
        self._before_save()
        return self.run.state_dict()

    def _before_save(self) -> None:
        if self.run is not None and isinstance(self.loop, PlainLoop) and not self._is_in_step:
            self.loop.before_save(self.run)

    def _conditions(self) -> object:
        """What people change between two runs on one model, and changes the memory of a step."""
        loop = self.loop
        is_trained = [parameter.requires_grad for parameter in loop.module.parameters()]
        return is_trained, loop.precision, loop.accumulation, loop.world_size

    @property
    def _plain(self) -> PlainLoop:
        assert isinstance(self.loop, PlainLoop)
        return self.loop

    def _plain_run(self, *, reopens: bool = True) -> Run | None:
        """The user's loop has come back to the guard, so its optimizers have had their turn."""
        if self.run is None and reopens:
            self.open()
            if self.run is not None and self._state and self._trained is None:  # Loaded while the guard was idle.
                self.run.load_state_dict(self._state)
        if self.run is not None and not self.run.updates.is_updating:
            self.run.updates.release_signals()
        return self.run


def _close_if_alive(reference: "weakref.ref[Guard]") -> None:
    if (guard := reference()) is not None:
        guard.close(getattr(sys, "last_value", None))
