"""Finding the steps in what a script does: its fetches, its calls of a model, and its backward passes.

1. A training step begins with a call of a model with gradients on, or on a batch of a loader that has been trained on.
   Its *pass*, in which it gets help, ends when ``backward`` returns.
2. Until the next fetch, another backward or a call of another model is a further pass of that step, as in a GAN.
3. Any other call begins a step of an evaluation. That lasts until the next fetch or update, or with no batch until the
   call returns. If a call with gradients follows on its batch, it was a teacher's part of a training step.
4. A pass that meets no backward is *abandoned*, and teaches nothing: the script has left its batch out, or has caught
   an error. That shows when the model is called for the next batch.
"""

import gc
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from memguard.adapters.plain_loop import Passes, PlainLoop, WaitingBatches
from memguard.batches.tensors import tensors_in
from memguard.diagnostics.reporter import BatchFacts
from memguard.private.torch import MODULE_TABLES, children_of, own_parameters, set_children, takes_step_hooks
from memguard.rescue.stage import Step
from memguard.sampling.data import FetchedBatch
from memguard.session import GROWN, Session

_NO_BATCH = "a step's batch came from no DataLoader, so there is no batch to save if such a step does not fit."


class Models(nn.Module):
    """Every outermost module that has weights on one device, as one module. It keeps none of them alive."""


class ScriptLoop(PlainLoop):
    """A plain loop whose models and optimizers are found, not given."""

    calls_step = False

    def __init__(self, device: torch.device) -> None:
        super().__init__(Models())
        self.device, self.root_dir = device, Path.cwd()
        self.has_several_sources = self.has_lost_model = False
        self._found_optimizers = weakref.WeakKeyDictionary[Optimizer, None]()

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return list(self._found_optimizers)

    @property
    def ddp(self) -> DistributedDataParallel | None:
        return next((part for part in self.module.modules() if isinstance(part, DistributedDataParallel)), None)

    def is_combined(self, batch: Any) -> bool:
        return self.has_several_sources

    def after_update(self, optimizer: Optimizer | None) -> bool:
        super().after_update(optimizer)
        return True  # Some of the optimizers that were found may never step, and signals must not wait for those.

    def find(self, *known: nn.Module) -> None:
        """It goes through all of the process's objects, which takes a moment. ``gc.freeze`` may hide some."""
        objects = gc.get_objects()
        kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module | Optimizer)} - {Models}
        found = [each for each in objects if type(each) in kinds]
        for optimizer in (each for each in found if isinstance(each, Optimizer)):
            self.add_optimizer(optimizer)
        modules = [each for each in (*self.module.children(), *known, *found) if isinstance(each, nn.Module)]
        whole = [each for each in modules if vars(each).keys() >= set(MODULE_TABLES)]
        inner = {id(child) for module in whole for child in children_of(module).values()}
        outer = {id(each): each for each in whole if id(each) not in inner}.values()
        roots = [root for root in outer if any(parameter.device == self.device for parameter in root.parameters())]
        set_children(self.module, weakref.WeakValueDictionary({str(i): root for i, root in enumerate(roots)}))

    def add_optimizer(self, optimizer: Optimizer) -> bool:
        """Returns whether it is new. One without hooks only wraps another."""
        if is_new := takes_step_hooks(optimizer) and optimizer not in self._found_optimizers:
            self._found_optimizers[optimizer] = None
        return is_new


@dataclass(eq=False)
class Source:
    """One iterator of a DataLoader."""

    #: Whether the script still has the iterator.
    is_open: bool = True
    #: A backward has followed one of its batches, or a step without gradients has run on one.
    trains: bool = False
    evaluates: bool = False
    waiting: WaitingBatches = field(default_factory=WaitingBatches)


@dataclass(frozen=True)
class Taken:
    """A step's batch. If it has several sources, it is a tuple with a batch from each."""

    sources: Sequence[Source] = ()
    fetched: FetchedBatch = field(default_factory=FetchedBatch)


class Batches:
    """All that the script's DataLoaders have given, in any thread. A step takes a batch from each fresh source."""

    def __init__(self) -> None:
        #: The sources that were fetched from since the last step began.
        self.fresh: list[Source] = []
        self._sources = weakref.WeakKeyDictionary[object, Source]()
        self._lock = threading.RLock()

    def source_of(self, iterator: object) -> Source:
        if (source := self._sources.get(iterator)) is None:
            source = self._sources[iterator] = Source()
            weakref.finalize(iterator, setattr, source, "is_open", False)
        return source

    def add(self, source: Source, fetched: FetchedBatch | None = None) -> None:
        """Even at the end of its data, a loop that prefetches moves on to its next batch."""
        with self._lock:
            if fetched is not None:
                source.waiting.add(fetched)
            # A loader that was only looked at, or read to its end before this one, has no part in the next step.
            self.fresh = [other for other in self.fresh if other.is_open and other is not source]
            self.fresh += [source] * bool(source.waiting)

    def take(
        self, given: Tensor | None, pass_over: Callable[[FetchedBatch], None], otherwise: Sequence[Source] = ()
    ) -> Taken:
        """``given`` is the model's largest input. A loop that fetches several batches at once has no fresh source."""
        with self._lock:
            sources = [source for source in self.fresh or otherwise if source.waiting]
            self.fresh, taken = [], [source.waiting.take(given, pass_over) for source in sources]
        if len(taken) < 2:
            return Taken(sources, *taken)
        info = next((each.info for each in taken if each.info), None)
        return Taken(sources, FetchedBatch(tuple(each.batch for each in taken), info))


class _AbandonedError(BaseException):
    """Ends a pass as an interrupt would."""


class Steps:
    """Tells one session of a script's steps."""

    def __init__(self, session: Session, loop: ScriptLoop, batches: Batches) -> None:
        self.session, self.loop, self._batches = session, loop, batches
        self.passes = Passes(session, loop)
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

    @property
    def may_begin_to_steer(self) -> bool:
        """Whether a pass that begins now is likely to be the training's."""
        parts = (part for root in self.loop.module.children() for part in root.modules())
        return self.passes.loader is None and any(part.training for part in parts if own_parameters(part))

    def before_fetch(self) -> None:
        if not self.is_training:  # Or the script may be prefetching in the middle of its step.
            self.end_pass()
            if self.session.has_updated:
                self.session.record_step()

    def after_fetch(self, source: Source) -> None:
        if self.is_blind and torch.is_grad_enabled() and self._step is None and source.trains and source.waiting:
            self._train(None, ())
        elif not (source.trains or source.evaluates or self.is_training):
            self.session.pass_ending()

    def source_ended(self, source: Source) -> None:
        if source.trains and not self.is_training:
            self.loop.end_epoch()
            self.session.epoch_ended()
        elif not self.is_training:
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
            self.end_pass()

    def backward(self, run: Callable[[], None]) -> None:
        session = self.session
        if not self.is_training:
            self.end_pass()
            if session.step is not None and not self._batches.fresh and not session.has_updated:
                self._continue(session.step)
            else:
                self._train(None, ())
                self.is_blind = True
        if is_first := not self._has_backward:
            self._has_backward = True
            self.loop.begin_batch(self._trained.fetched)
            for source in self._trained.sources:
                source.trains, source.evaluates = True, False
            if self._trained.fetched.batch is None:
                detail = "It is rescued and explained all the same."
                session.notices.notice("no_batch", _NO_BATCH, detail, once=True, by_all_ranks=True)
        session.backward_started()
        try:
            run()
        except BaseException as error:
            self.close(error)
            raise
        self.end_pass()
        self.loop.batch_idx += is_first
        self.loop.end_backward()

    def close(self, error: BaseException | None) -> None:
        """End the pass, by the ``error`` that came inside it if there is one."""
        if error is not None:
            self._step = None
            self._pass.__exit__(type(error), error, error.__traceback__)
        elif self.is_training:
            self._abandon()
        else:
            self.end_pass()

    def _train(self, module: nn.Module | None, inputs: Any, taken: Taken | None = None) -> None:
        session, (given, _) = self.session, _largest(inputs)
        self.end_pass()
        session.end_step()
        session.updates.release_signals()
        self.loop.notice_skipped_update()
        taken = taken or self._batches.take(given, session.data.pass_over, self._trained.sources)
        if not taken.sources and given is not None and _has_shape(self._trained.fetched.batch, given):
            taken = Taken(self._trained.sources, FetchedBatch(self._trained.fetched.batch))
        self._trained, self._has_backward = taken, False
        self._openers = weakref.WeakSet([] if module is None else [module])
        session.training_started()
        with torch.enable_grad():
            self._begin("train", taken, inputs)

    def _evaluate(self, inputs: Any) -> None:
        self.end_pass()
        given, self._elements = _largest(inputs)
        taken = self._batches.take(given, self.session.data.pass_over)
        for source in taken.sources:
            source.evaluates = True
        self._begin("validate", taken, inputs)

    def _begin(self, stage: str, taken: Taken, inputs: Any) -> None:
        session, fetched = self.session, taken.fetched
        self._taken, self.loop.has_several_sources = taken, len(taken.sources) > 1
        facts = BatchFacts(stage, fetched.batch, None, fetched.info, self.loop.batch_idx * (stage == "train"))
        with ExitStack() as stack:
            stack.enter_context(session.holding(fetched.batch))
            step = session.begin_step(facts, fetched, inputs=inputs)
            stack.enter_context(session.run_step(step))
            self._step, self._pass = step, stack.pop_all()

    def _continue(self, step: Step) -> None:
        self._taken = self._trained
        with ExitStack() as stack, torch.enable_grad():
            stack.enter_context(self.session.holding(step.facts.batch))
            stack.enter_context(self.session.run_step(step, is_continued=True))
            self._step, self._pass = step, stack.pop_all()

    def end_pass(self) -> None:
        if self._step is not None:
            self._step = None
            self._pass.close()

    def _abandon(self) -> None:
        assert self._step is not None
        tracker = self._step.stage.tracker
        tracker.fold()
        if self.is_training and (self._has_backward or (tracker.spilled_bytes and not self._has_failed())):
            self.end_pass()  # There is something to tell.
        else:
            self.close(_AbandonedError())

    def _has_failed(self) -> bool:
        assert self._step is not None
        tracker = self._step.stage.tracker
        return tracker.meter.read().ooms > tracker.known_ooms


def _largest(inputs: Any) -> tuple[Tensor | None, int]:
    tensor = max([each for each in tensors_in(inputs) if not each.is_nested], key=Tensor.numel, default=None)
    return tensor, 0 if tensor is None else tensor.numel()


def _has_shape(batch: Any, given: Tensor) -> bool:
    return any(not tensor.is_nested and tensor.shape == given.shape for tensor in tensors_in(batch))
