"""Finding the steps in what a script does: its fetches, its calls of a model, and its backward passes.

1. A training step begins with a call of a model with gradients on, or on a batch of a loader that has been trained on.
   Its *pass*, in which it gets help, ends when ``backward`` returns.
2. Until the next fetch, another backward or a call of another model is a further pass of that step, as in a GAN.
3. Any other call begins a step of an evaluation. That lasts until the next fetch or update, or with no batch until the
   call returns. If a call with gradients follows on its batch, it was a teacher's part of a training step.
4. A pass that meets no backward is *abandoned*, and teaches nothing: the script has left its batch out, or has caught
   an error. That shows when the model is called for the next batch.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from memguard.adapters.plain.loop import PlainLoop
from memguard.adapters.protection.batches import Batches, Source, Taken
from memguard.adapters.protection.models import Models
from memguard.batches.tensors import tensors_in
from memguard.diagnostics.reporter import BatchFacts
from memguard.sampling.data import FetchedBatch
from memguard.session import GROWN, Session
from memguard.stage import Step


class ScriptLoop(PlainLoop):
    """A plain loop whose models and optimizers were found, not given."""

    calls_step = False
    _model: Models

    def __init__(self, models: Models) -> None:
        super().__init__(models, None)
        self.has_several_sources = False

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self._model.optimizers

    @property
    def module(self) -> nn.Module:
        return self._model

    @property
    def device(self) -> torch.device:
        return self._model.device

    @property
    def root_dir(self) -> Path:
        return Path.cwd()

    @property
    def ddp(self) -> DistributedDataParallel | None:
        return next((part for part in self._model.modules() if isinstance(part, DistributedDataParallel)), None)

    @property
    def is_steering(self) -> bool:
        """Whether a steered pass is open."""
        return self._loader is not None

    def is_combined(self, batch: Any) -> bool:
        return self.has_several_sources

    def after_update(self, optimizer: Optimizer | None) -> bool:
        super().after_update(optimizer)
        return True  # Some of the optimizers that were found may never step, and signals must not wait for those.

    def let_go(self) -> None:
        self._witness = self._witnessed = None
        self._waiting = []


class _AbandonedError(BaseException):
    """Ends a pass as an interrupt would."""


class Steps:
    """Tells one session of a script's steps."""

    def __init__(self, session: Session, loop: ScriptLoop, batches: Batches) -> None:
        self.session, self.loop, self._batches = session, loop, batches
        #: The step whose pass is open.
        self._step: Step | None = None
        self._pass = ExitStack()
        #: The batch of the latest step, and of the latest training step.
        self._taken = self._trained = Taken()
        #: The models that have begun a pass of the training step in hand, and the elements of the latest first input.
        self._openers = weakref.WeakSet[nn.Module]()
        self._elements = 0
        self._has_backward = False
        #: No call of a model came before the last backward, as in a compiled step. Steps then begin with their fetch.
        self.is_blind = False

    @property
    def is_training(self) -> bool:
        """Whether the pass of a training step is open."""
        return self._step is not None and self._step is self.session.step

    def before_fetch(self) -> None:
        if not self.is_training:  # Or the script may be prefetching in the middle of its step.
            self._end_pass()
            if self.session.has_updated:
                self.session.record_step()

    def after_fetch(self, source: Source) -> None:
        if self.is_blind and torch.is_grad_enabled() and self._step is None and source.trains and source.waiting:
            self._train(None, ())
        elif not (source.trains or source.evaluates or self.is_training):
            self.session.pass_ending()

    def model_called(self, module: nn.Module, inputs: Any) -> bool:
        """Returns whether the call has begun a pass."""
        fresh, has_gradients, self.is_blind = self._batches.fresh, torch.is_grad_enabled(), False
        if self.is_training:
            if not self._openers:  # The pass began with its fetch.
                self._openers.add(module)
                return True
            own = self._taken.sources or fresh  # A pass with no batch was a trial call, as for a model's summary.
            is_next = any(not has_gradients or source in own for source in fresh)
            if not (module in self._openers and (is_next or self._has_failed())):
                return False
            self._abandon()
        if self._step is not None and not fresh and has_gradients:
            self._abandon()
            self._train(module, inputs, self._taken)
        elif self._step is not None and not fresh:
            if _largest(inputs)[1] > GROWN * self._elements:
                self.session.pass_ending()
            return False
        elif has_gradients and not fresh and self.session.step is not None and module not in self._openers:
            self._openers.add(module)
            self._continue(self.session.step)
        elif has_gradients or any(source.trains and not source.evaluates for source in fresh):
            self._train(module, inputs)
        else:
            self._evaluate(inputs)
        return True

    def model_returned(self) -> None:
        if not self.is_training and not self._taken.sources:
            self._end_pass()

    def backward(self, run: Callable[[], None]) -> None:
        session = self.session
        if not self.is_training:
            self._end_pass()
            if session.step is not None and not self._batches.fresh and not session.has_updated:
                self._continue(session.step)
            else:
                self._train(None, ())
                self.is_blind = True
        if is_first := not self._has_backward:
            self._has_backward = True
            self.loop.count_batch(self._trained.arrival)
            for source in self._trained.sources:
                source.trains, source.evaluates = True, False
        if is_first and self._trained.arrival.batch is None:
            session.notices.notice(
                "no_batch",
                "a step's batch came from no DataLoader, so there is no batch to save if such a step does not fit.",
                "It is rescued and explained all the same.",
                once=True,
                by_all_ranks=True,
            )
        session.backward_started()
        with self.failing():
            run()
        self._end_pass()
        self.loop.end_batch()
        self.loop.batch_idx -= not is_first

    def before_update(self) -> None:
        """A training pass is still open if its gradients came from ``torch.autograd.grad``."""
        self._end_pass()

    @contextmanager
    def failing(self) -> Iterator[None]:
        """An error inside ends the pass."""
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise

    def close(self, error: BaseException | None) -> None:
        if error is not None:
            self._step = None
            self._pass.__exit__(type(error), error, error.__traceback__)
        elif self.is_training:
            self._abandon()
        else:
            self._end_pass()

    def _train(self, module: nn.Module | None, inputs: Any, taken: Taken | None = None) -> None:
        session, (given, _) = self.session, _largest(inputs)
        self._end_pass()
        session.end_step()
        session.updates.release_signals()
        self.loop.notice_skipped_update()
        taken = taken or self._batches.take(given, self._trained.sources)
        if not taken.sources and given is not None and _has_shape(self._trained.arrival.batch, given):
            taken = Taken(self._trained.sources, FetchedBatch(self._trained.arrival.batch))
        self._trained, self._has_backward = taken, False
        self._openers = weakref.WeakSet([] if module is None else [module])
        session.training_started()
        with torch.enable_grad():
            self._begin("train", taken, inputs)

    def _evaluate(self, inputs: Any) -> None:
        self._end_pass()
        given, self._elements = _largest(inputs)
        taken = self._batches.take(given)
        for source in taken.sources:
            source.evaluates = True
        self._begin("validate", taken, inputs)

    def _begin(self, stage: str, taken: Taken, inputs: Any) -> None:
        session, arrival = self.session, taken.arrival
        self._taken, self.loop.has_several_sources = taken, len(taken.sources) > 1
        for other in taken.passed_over:
            session.data.pass_over(other)
        facts = BatchFacts(stage, arrival.batch, None, arrival.info, self.loop.batch_idx * (stage == "train"))
        with ExitStack() as stack:
            stack.enter_context(session.holding(arrival.batch))
            step = session.begin_step(facts, arrival, inputs=inputs)
            stack.enter_context(session.run_step(step))
            self._step, self._pass = step, stack.pop_all()

    def _continue(self, step: Step) -> None:
        self._taken = self._trained
        with ExitStack() as stack, torch.enable_grad():
            stack.enter_context(self.session.holding(step.facts.batch))
            stack.enter_context(self.session.run_step(step, is_continued=True))
            self._step, self._pass = step, stack.pop_all()

    def _end_pass(self) -> None:
        if self._step is not None:
            self._step = None
            self._pass.close()

    def _abandon(self) -> None:
        assert self._step is not None
        tracker = self._step.stage.tracker
        tracker.fold()
        if self.is_training and (self._has_backward or (tracker.spilled_bytes and not self._has_failed())):
            self._end_pass()  # There is something to tell.
        else:
            self.close(_AbandonedError())

    def _has_failed(self) -> bool:
        assert self._step is not None
        tracker = self._step.stage.tracker
        return tracker.meter.read().ooms > tracker.known_ooms


def _largest(inputs: Any) -> tuple[Tensor | None, int]:
    tensor = max((each for each in tensors_in(inputs) if not each.is_nested), key=Tensor.numel, default=None)
    return tensor, 0 if tensor is None else tensor.numel()


def _has_shape(batch: Any, given: Tensor) -> bool:
    return any(not tensor.is_nested and tensor.shape == given.shape for tensor in tensors_in(batch))
