"""``Guard``, for a loop that the user writes."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from memguard.adapters.base import BaseGuard
from memguard.adapters.plain_loop import Passes, PlainLoop, checked_optimizers, device_of, fetches, unless_failed
from memguard.diagnostics.reporter import BatchFacts
from memguard.errors import MemGuardError
from memguard.options import checked_options
from memguard.private.torch import takes_step_hooks
from memguard.sampling.data import FetchedBatch
from memguard.session import Session
from memguard.splitting.step import Result, StepAdapter


@dataclass(frozen=True)
class StepResult:
    """What ``Guard.backward`` returns: the whole batch's loss, detached, and what else ``compute_loss`` returned."""

    loss: Tensor
    outputs: Any = None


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

    #: There while the session is.
    _passes: Passes

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any = None,
        *,
        backward: Callable[[Tensor], Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(checked_options(**options))
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}. Give the torch module, wrapped or not.")
        if backward is not None and not callable(backward):
            raise TypeError(f"backward={backward!r} is not accepted. Give a function that takes the loss.")
        self._loop, self._backward = PlainLoop(model, checked_optimizers(optimizer)), backward
        self._resume()

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        """One pass over the training DataLoader. If it has a memguard sampler, that is steered."""
        return map(unless_failed, self._batches(loader))

    def _batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        if (session := self._resume()) is None:
            yield from fetches(loader)
        elif not self._passes.can_steer(loader, self.options.adopt_sampler):
            yield from self._passes.unsteered(loader)
        else:
            for batch in self._passes.steered(loader):
                yield batch
                if self._session is not session:
                    return
                self._resume()
                session.end_step()

    def backward(self, batch: Any, compute_loss: Callable[[Any], Any]) -> StepResult:
        """Forward and backward. ``compute_loss(batch)`` returns a loss, or ``(loss, outputs)``.

        Calls accumulate until the gradients are cleared.
        """
        facts = BatchFacts("train", batch)
        facts.loss = getattr(getattr(compute_loss, "func", compute_loss), "__code__", None)
        result = self._run(facts, LossStep(compute_loss, self._backward))
        if result.loss is None and self._session is not None:
            headline = "warning: compute_loss returned no loss, so its batch adds no gradient."
            self._session.notices.notice("no_loss", headline, once=True)
        return StepResult(torch.zeros(()) if result.loss is None else result.loss.detach(), result.outputs)

    def evaluate(self, batch: Any, fn: Callable[[Any], Any]) -> Any:
        """``fn(batch)``, without gradients."""
        with torch.no_grad():
            return self._run(BatchFacts("validate", batch), InferenceStep(fn)).outputs

    def close(self, error: BaseException | None = None) -> None:
        """Undo all that the guard set up, and finish its log. ``error`` is what ended the run, if anything did."""
        self._close(error)

    def __enter__(self) -> "Guard":
        self._resume()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        self._close(error)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_passes": None}

    def _run(self, facts: BatchFacts, adapter: StepAdapter) -> Result:
        """One step, of training or of an evaluation."""
        session, loop, is_training = self._resume(), self._loop, facts.stage == "train"
        if session is None or session.is_in_step:
            return adapter.run_whole(facts.batch)
        fetched = self._begin_training(session, facts) if is_training else FetchedBatch()
        with session.holding(facts.batch), session.run_step(step := session.begin_step(facts, fetched)):
            if step.may_split:
                result = session.splitter.run(step, adapter)
            elif step.is_skipped:
                result = adapter.skip(loop.module)
            else:
                result = adapter.run_whole(facts.batch, session.backward_started)
        if is_training:
            loop.batch_idx += 1
            loop.end_backward()
        return result

    def _begin_training(self, session: Session, facts: BatchFacts) -> FetchedBatch:
        """Find out what the loop did since the last batch, and which of those that it fetched this is."""
        loop = self._loop
        session.end_step()
        if session.data.controller is None:
            loop.repeats.note_step(resumes_data=self.options.resume_data)
        if not self._has_trained:
            if (device := device_of(loop.model)) != loop.device:
                raise MemGuardError(
                    f"The model was on {loop.device} when the Guard was made, and is on {device} now. "
                    "Make the Guard after moving the model."
                )
            self._start_training(session)
        loop.notice_skipped_update()
        loop.begin_batch(fetched := self._passes.take(facts.batch))
        facts.info, facts.batch_idx = fetched.info, loop.batch_idx
        return fetched

    def _start_training(self, session: Session) -> None:
        self._has_trained = True
        for optimizer in self._loop.optimizers:
            if not takes_step_hooks(optimizer):
                session.patches.wrap(optimizer, "step", partial(_step_without_hooks, session, optimizer))
        session.training_started()

    def _resume(self) -> Session | None:
        """The user's loop has come back to the guard, so its optimizers have had their turn."""
        if self._session is None:
            self._reopen()
        elif not self._session.updates.is_updating:
            self._session.updates.release_signals()
        return self._session

    def _reopen(self) -> None:
        self._loop.device = device_of(self._loop.model)
        self._open_run("fit")

    def _close(self, error: BaseException | None = None) -> None:
        vars(self).pop("_passes", None)
        super()._close(error)

    def _open_run(self, name: str) -> Session | None:
        if (session := self._open(name, self._loop)) is not None:
            self._passes, self._has_trained = Passes(session, self._loop), False
            # A guard that is dropped, or left open until the process ends, must not go on watching.
            session.patches.callback(weakref.finalize(self, _close_abandoned, session).detach)
        return session


class LossStep(StepAdapter):
    """``compute_loss``, and then the loop's own ``backward`` if it has one."""

    def __init__(self, compute_loss: Callable[[Any], Any], backward: Callable[[Tensor], Any] | None) -> None:
        self._compute_loss, self._backward = compute_loss, backward

    def run(self, batch: Any, backward: Callable[[Tensor | None], None]) -> Result:
        result = _as_result(self._compute_loss(batch))
        backward(result.loss)
        return result

    def run_whole(self, batch: Any, on_backward: Callable[[], None] = lambda: None) -> Result:
        if (result := _as_result(self._compute_loss(batch))).loss is not None:
            on_backward()
            self.backward(result.loss)
        return result

    def skip(self, module: nn.Module) -> Result:
        return super().skip(module) if self._backward else Result(None, torch.zeros(()))

    def backward(self, loss: Tensor) -> None:
        (self._backward or Tensor.backward)(loss)

    trial_backward = backward  # Fabric refuses any other.


class InferenceStep(StepAdapter):
    """A function that is evaluated on a batch."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def run(self, batch: Any, backward: Callable[[Tensor | None], None]) -> Result:
        outputs = self._function(batch)
        backward(None)
        return Result(outputs)


def _as_result(returned: Any) -> Result:
    loss, outputs = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, None)
    if loss is not None and not (isinstance(loss, Tensor) and loss.numel() == 1):
        what = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise TypeError(f"compute_loss returned {what}. It must return a scalar tensor, or (loss, outputs).")
    return Result(outputs, loss)


def _step_without_hooks(session: Session, optimizer: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    session.updates.begin(optimizer)
    returned = step(*args, **kwargs)
    session.updates.end(optimizer)
    return returned


def _close_abandoned(session: Session) -> None:
    error = getattr(sys, "last_value", None)
    try:
        session.finish(error)
    finally:
        session.close(error)
