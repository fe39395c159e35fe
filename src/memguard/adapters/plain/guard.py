"""``Guard``, for a loop that the user writes."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn

from memguard.adapters.base import BaseGuard
from memguard.adapters.plain.loop import PlainLoop
from memguard.adapters.plain.steps import InferenceStep, LossStep, StepResult
from memguard.diagnostics.reporter import BatchFacts
from memguard.options import checked_options
from memguard.sampling.data import FetchedBatch
from memguard.session import Session
from memguard.splitting.step import Result, StepAdapter
from memguard.stage import Step


class Guard(BaseGuard):
    """Measures every step, finishes a batch that does not fit, and sizes a memguard sampler's batches::

        with Guard(model, optimizer) as guard:
            for batch in guard.batches(loader):
                optimizer.zero_grad()
                result = guard.backward(batch, compute_loss)
                optimizer.step()

    Args:
        model: The module, on its device, wrapped or not.
        optimizer: An optimizer, or a list of them.
        backward: Replaces ``loss.backward()``, for a GradScaler, Fabric or Accelerate.
        **options: Those of ``MemGuard``.
    """

    _loop: PlainLoop

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any = None,
        *,
        backward: Callable[[Tensor], Any] | None = None,
        **options: Any,
    ) -> None:
        checked = checked_options(**options)
        super().__init__(PlainLoop(model, optimizer, backward), checked)
        self._open("fit")

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        """One pass over the training DataLoader. If it has a memguard sampler, that is steered."""
        session, loop = self._resume(), self._loop
        if session is None:
            yield from loader
        elif not loop.can_steer(session, loader, self.options.adopt_sampler):
            yield from loop.unsteered(session, loader)
        else:
            session.end_step()
            with loop.steering(session, loader) as iterator:
                while self._session is session and (arrival := loop.fetch(session, iterator)) is not None:
                    yield arrival.batch
                    if self._resume(reopens=False) is session:
                        session.end_step()

    def backward(self, batch: Any, compute_loss: Callable[[Any], Any]) -> StepResult:
        """Forward and backward. ``compute_loss(batch)`` returns a loss, or ``(loss, outputs)``.

        Calls accumulate until the gradients are cleared.
        """
        result = self._train(batch, LossStep(compute_loss, self._loop.backward), compute_loss)
        if result.loss is None and self._session is not None:
            headline = "warning: compute_loss returned no loss, so its batch adds no gradient."
            self._session.notices.notice("no_loss", headline, once=True)
        return StepResult(torch.zeros(()) if result.loss is None else result.loss.detach(), result.outputs)

    def evaluate(self, batch: Any, fn: Callable[[Any], Any]) -> Any:
        """``fn(batch)``, without gradients."""
        with torch.no_grad():
            return self._evaluate(batch, InferenceStep(fn), "validate")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Call before the next pass over the data."""
        if state_dict:
            self._resume()
        super().load_state_dict(state_dict)

    def close(self, error: BaseException | None = None) -> None:
        """Undo all that the guard set up, and finish its log. ``error`` is what ended the run, if anything did."""
        self._close(error)

    def __enter__(self) -> "Guard":
        self._resume()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._close(error)

    def _train(self, batch: Any, adapter: StepAdapter, compute_loss: Any = None) -> Result:
        session, loop = self._resume(), self._loop
        if session is None or session.is_in_step:
            return adapter.run_whole(batch)
        session.end_step()
        if session.data.controller is None:
            loop.repeats.note_step(resumes_data=self.options.resume_data)
        arrival = loop.begin_batch(session, batch)
        session.training_started()
        with session.holding(batch):
            facts = BatchFacts("train", batch, None, arrival.info, loop.batch_idx)
            facts.loss = getattr(getattr(compute_loss, "func", compute_loss), "__code__", None)
            result = self._run(session, session.begin_step(facts, arrival), adapter)
        loop.end_batch()
        return result

    def _evaluate(self, batch: Any, adapter: StepAdapter, stage: str) -> Any:
        if (session := self._resume()) is None or session.is_in_step:
            return adapter.run_whole(batch).outputs
        with session.holding(batch):
            return self._run(session, session.begin_step(BatchFacts(stage, batch), FetchedBatch()), adapter).outputs

    def _run(self, session: Session, step: Step, adapter: StepAdapter) -> Result:
        with session.run_step(step):
            if step.may_split:
                return session.splitter.run(step, adapter)
            if step.is_skipped:
                return adapter.skip(self._loop.module)
            return adapter.run_whole(step.facts.batch, session.backward_started)

    def _resume(self, *, reopens: bool = True) -> Session | None:
        """The user's loop has come back to the guard, so its optimizers have had their turn."""
        if self._session is None and reopens and (session := self._open("fit")) and self._state and not self._trained:
            session.load_state_dict(self._state)  # It was loaded while the guard was idle.
        if self._session is not None and not self._session.updates.is_updating:
            self._session.updates.release_signals()
        return self._session

    def _open(self, name: str) -> Session | None:
        if (session := super()._open(name)) is not None:
            self._loop.open(session)
            # A guard that is dropped, or left open until the process ends, must not go on watching.
            session.patches.callback(weakref.finalize(self, _close_abandoned, session).detach)
        return session


def _close_abandoned(session: Session) -> None:
    error = getattr(sys, "last_value", None)
    try:
        session.finish(error)
    finally:
        session.close(error)
