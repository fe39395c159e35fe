"""Following a loop that the user writes. It tells the guard little, so the rest is found out by watching.

1. An update is counted when an optimizer steps. One that a GradScaler skips fires no hook, and shows only in that the
   gradients are gone.
2. The loop may prefetch batches, and pass over some. A step's batch is looked for among those that were fetched.
3. A pass over the data ends when it is exhausted and no prefetched batch waits, or else when the next one begins.
"""

import gc
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from memguard.batches.tensors import shapes_in, tensors_in
from memguard.errors import MemGuardError
from memguard.loop import Loop, is_distributed, layers_of
from memguard.private.torch import version_of
from memguard.sampling.data import FetchedBatch, RepeatCheck
from memguard.sampling.loaders import has_sampler
from memguard.session import Session
from memguard.updates import innermost

_HELD_BATCHES = 16


class PlainLoop(Loop):
    """The facts of a model and its optimizers, whose batches and updates it counts itself."""

    runs_between_steps = False

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer] = ()) -> None:
        self._model, self._optimizers = model, optimizers
        self.module, self.device = layers_of(model)[-1], device_of(model)
        self.repeats = RepeatCheck()
        #: Within the epoch.
        self.batch_idx = 0
        self._step = self._epoch = self._batches_since_update = self._most_batches = 0
        #: The optimizers that have yet to use this step's gradients.
        self._waiting: list[Optimizer] = []
        #: A parameter that gets gradients. Until the update: its gradient, and both their counts of in-place edits.
        self._witness: Tensor | None = None
        self._witnessed: tuple[weakref.ref[Tensor], int, int] | None = None

    @property
    def model(self) -> nn.Module:
        return self._model

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self._optimizers

    @property
    def step(self) -> int:
        return self._step

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def accumulation(self) -> int:
        return max(self._most_batches, 1)

    @property
    def ddp(self) -> DistributedDataParallel | None:
        """The user may have given the module and kept its wrapper."""
        return super().ddp or next((ddp for ddp in self._hidden_wrappers if self.module in ddp.modules()), None)

    @cached_property
    def _hidden_wrappers(self) -> list[DistributedDataParallel]:
        """Of the model or of its parts. Nothing leads to them, so all objects are searched. No usual step asks."""
        parts, objects = set(self.model.modules()), gc.get_objects() if is_distributed() else ()
        wrappers = (each for each in objects if issubclass(type(each), DistributedDataParallel) and each not in parts)
        return [ddp for ddp in wrappers if hasattr(ddp, "reducer") and not parts.isdisjoint(ddp.modules())]

    def obstacle(self, stage: str) -> str | None:
        if stage == "train" and self.ddp is None and self._hidden_wrappers:
            return "parts of the model have DistributedDataParallel wrappers of their own"
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "epoch": self._epoch, "unsteered": self.repeats.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step, self._epoch = state.get("step", 0), state.get("epoch", 0)
        self.repeats.load_state_dict(state.get("unsteered"))

    def begin_batch(self, fetched: FetchedBatch) -> None:
        if not self._most_batches:
            vars(self).pop("_hidden_wrappers", None)  # The model may have been wrapped since an evaluation looked.
        self._epoch = fetched.info.cursor.epoch if fetched.info else self._epoch
        self._batches_since_update += 1
        self._most_batches = max(self._most_batches, self._batches_since_update)

    def end_backward(self) -> None:
        if self._witness is None or self._witness.grad is None:
            self._witness = next((each for each in reversed(self._optimized()) if each.grad is not None), None)
        if self._witness is not None and (gradient := self._witness.grad) is not None:
            self._witnessed = weakref.ref(gradient), version_of(gradient), version_of(self._witness)

    def end_epoch(self) -> None:
        self._epoch, self.batch_idx = self._epoch + 1, 0

    def after_update(self, optimizer: Optimizer | None) -> bool:
        if self._batches_since_update:
            self._step, self._batches_since_update = self._step + 1, 0
            self._waiting = [other for other in self.optimizers if other is not optimizer and _has_gradients(other)]
        self._waiting = [other for other in self._waiting if other is not optimizer]
        self._witnessed = None
        return not self._waiting

    def notice_skipped_update(self) -> None:
        """With no optimizer to watch, a change of the weights shows an update too."""
        if self._witness is None or self._witnessed is None:
            return
        now, (gradient, gradient_version, weight_version) = self._witness.grad, self._witnessed
        is_untouched = now is not None and now is gradient() and version_of(now) == gradient_version
        has_stepped = not self.optimizers and version_of(self._witness) != weight_version
        if has_stepped or (not is_untouched and _largest_gradient(self._optimized()) == 0):
            self.after_update(None)

    def will_use_gradients(self, *, is_epoch_over: bool = False) -> bool:
        """A GradScaler drops those that have overflowed."""
        return is_epoch_over or self._witnessed is None or math.isfinite(_largest_gradient(self._optimized()))

    def let_go(self) -> None:
        """Hold nothing that was found by watching."""
        self._witness, self._witnessed, self._waiting = None, None, []

    def _optimized(self) -> list[Tensor]:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"]] or list(self.model.parameters())


class WaitingBatches:
    """The batches that the loop has fetched and not yet trained. It may prefetch some, and pass over others."""

    def __init__(self) -> None:
        #: Of all but the latest few, only the shapes are held.
        self._waiting: deque[tuple[FetchedBatch, list[tuple[int, ...]]]] = deque()
        #: The batch taken last, which the loop may train a second time.
        self._last: Any = None
        self._prefetches = self._has_taken = False

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def may_yet_be_trained(self) -> bool:
        """Whether those that wait were prefetched, rather than passed over."""
        return bool(self._waiting) and (self._prefetches or not self._has_taken)

    def add(self, fetched: FetchedBatch) -> None:
        self._last = None
        self._waiting.append((fetched, []))
        if len(self._waiting) > _HELD_BATCHES:
            old, shapes = self._waiting[-1 - _HELD_BATCHES]
            self._waiting[-1 - _HELD_BATCHES] = replace(old, batch=None), shapes or shapes_in(old.batch)

    def take(self, batch: Any, pass_over: Callable[[FetchedBatch], None]) -> FetchedBatch:
        """The one that ``batch`` is or was made from. Those before it go to ``pass_over``.

        In doubt it is the oldest, so that a checkpoint never counts a batch that was not trained.
        """
        if not self._waiting or (batch is self._last and batch is not None):
            return FetchedBatch()
        for _ in range(next(self._matches(batch), 0) if len(self._waiting) > 1 else 0):
            pass_over(self._waiting.popleft()[0])
        taken = self._waiting.popleft()[0]
        self._last = batch if self._waiting else None
        self._has_taken, self._prefetches = True, self._prefetches or bool(self._waiting)
        return taken

    def drain(self) -> list[FetchedBatch]:
        self._last = None
        return [self._waiting.popleft()[0] for _ in range(len(self._waiting))]

    def _matches(self, batch: Any) -> Iterator[int]:
        """The places of those that ``batch`` may come from, by ever weaker signs."""
        waiting, shapes, tensors = list(enumerate(self._waiting)), shapes_in(batch), set(map(id, tensors_in(batch)))
        yield from (i for i, (each, _) in waiting if each.batch is batch)
        yield from (i for i, (each, _) in waiting if tensors & set(map(id, tensors_in(each.batch))))
        if shapes:
            yield from (i for i, (each, known) in waiting if set(shapes) <= set(known or shapes_in(each.batch)))
            yield from (i for i, (each, _) in waiting if each.info and shapes[0][:1] == (len(each.info.ids),))


class Passes:
    """A plain loop's passes over its training data, for the length of one session. One at a time is steered."""

    def __init__(self, session: Session, loop: PlainLoop) -> None:
        self.session, self._loop = session, loop
        self.waiting = WaitingBatches()
        #: The DataLoader of the steered pass, while the loop iterates it.
        self.loader: object = None
        #: The thread that began the steered pass, until that pass has ended.
        self._thread: int | None = None
        self._is_exhausted = self._is_closed = False
        session.before_save = loop.notice_skipped_update
        session.patches.callback(self._close)

    def can_steer(self, loader: object, adopt: str) -> bool:
        notice = partial(self.session.notices.notice, once=True, by_all_ranks=True)
        if not has_sampler(loader, adopt):
            self.session.data.name_unsteered(loader)
            return False
        if self.loader is not None and self.loader is not loader:
            notice(
                "second_loader",
                "warning: guard.batches() was given a second DataLoader while the pass over the first is still open.",
                "Only the first one's sampler is steered, and only its place in the data is saved.",
            )
            return False
        if not has_sampler(loader, "no"):
            notice(
                "adopted",
                "a memguard sampler stands in for the DataLoader's own while the guard is open.",
                "Call set_epoch on loader.sampler, and save guard.state_dict() instead of the sampler's state.",
            )
        return True

    def unsteered(self, loader: Iterable[Any]) -> Iterator[Any]:
        session, first_idx = self.session, self._loop.batch_idx
        for batch in fetches(loader):
            session.batch_fetched("train", batch)
            yield batch
            if not session.is_in_step:
                session.record_step()
        if self.loader is None and self._loop.batch_idx > first_idx:
            self._loop.end_epoch()
            session.epoch_ended()

    def steered(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Its caller ends each step before it asks for the next batch, whose size may depend on it."""
        session, data = self.session, self.session.data
        session.end_step()
        self._end()  # The last one is still open if the loop broke out of it, or prefetched its end.
        data.attach(loader)
        if data.position is not None and data.position.is_pass_empty:
            return
        self.loader, self._thread = loader, threading.get_ident()
        try:
            with data.fetching(is_new_pass=True):
                iterator = fetches(loader)
            while not self._is_closed:
                with data.fetching():
                    try:
                        fetched = data.receive(next(iterator))
                    except StopIteration:
                        break
                session.batch_fetched("train", fetched.batch)
                self.waiting.add(fetched)
                yield fetched.batch
            else:
                yield from iterator  # The loop must still get its batches.
            self._is_exhausted = True
            if not self.waiting.may_yet_be_trained:
                self._end()
        finally:
            self.loader = None

    def take(self, batch: Any) -> FetchedBatch:
        """What the steered pass knows of the batch that a step is about to train."""
        if self._thread not in (None, threading.get_ident()):
            raise MemGuardError(
                "guard.batches() is iterated in another thread than guard.backward(), so it would resize batches "
                "in the middle of a step. Prefetch with the DataLoader's num_workers instead."
            )
        return self.waiting.take(batch, self.session.data.pass_over)

    def _end(self) -> None:
        if self._thread is None:
            return
        session, loop, unused, is_exhausted = self.session, self._loop, self.waiting.drain(), self._is_exhausted
        self._thread, self._is_exhausted = None, False
        loop.notice_skipped_update()
        if is_exhausted:
            if unused and not loop.batch_idx:
                headline = "warning: no batch of a pass through guard.batches() went to guard.backward()."
                detail = "They count as trained all the same. Give it the training DataLoader only."
                session.notices.notice("untrained_pass", headline, detail, once=True, by_all_ranks=True)
            for fetched in unused:
                session.data.pass_over(fetched)
            session.data.end_epoch(is_exhausted=True)
            loop.end_epoch()
        loop.batch_idx = 0
        session.epoch_ended()

    def _close(self) -> None:
        self._is_closed, self._thread = True, None
        self.waiting.drain()
        self._loop.let_go()


@dataclass(frozen=True)
class _FailedFetch:
    """A loop may catch its DataLoader's error and go on, but the error would end each generator on its way, and so the
    epoch. It travels through them as a batch that no step trains."""

    error: Exception


def fetches(loader: Iterable[Any]) -> Iterator[Any]:
    """A pass whose errors wait for ``unless_failed``."""

    def fetch(iterator: Iterator[Any]) -> Iterator[Any]:
        while True:
            try:
                yield next(iterator)
            except StopIteration:
                return
            except Exception as error:
                yield _FailedFetch(error)

    return fetch(iter(loader))


def unless_failed(batch: Any) -> Any:
    if isinstance(batch, _FailedFetch):
        raise batch.error
    return batch


def checked_optimizers(optimizer: Any) -> list[Optimizer]:
    """What the user gave as ``optimizer``: none, one or a list, each wrapped or not."""
    given = [] if optimizer is None else optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    for candidate in given:
        is_scheduler = hasattr(candidate, "optimizer") and not hasattr(candidate, "zero_grad")
        if is_scheduler or not all(hasattr(innermost(candidate), name) for name in ("param_groups", "state")):
            raise TypeError(f"optimizer is a {type(candidate).__name__}. Give an optimizer, or a list of them.")
    return list(map(innermost, given))


def device_of(model: nn.Module) -> torch.device:
    """Some of its weights may have been left on the host."""
    return next((each.device for each in model.parameters() if each.device.type != "cpu"), torch.device("cpu"))


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for group in optimizer.param_groups for parameter in group["params"])


def _largest_gradient(parameters: Iterable[Tensor]) -> float:
    """On this rank. It waits for the device, unless there are none."""
    present: list[Any] = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    local = [each.to_local() if hasattr(each, "to_local") else each for each in present]
    dense = [each.coalesce().values() if each.is_sparse else each for each in local]
    return float(torch.nn.utils.get_total_norm([each for each in dense if each.numel()], norm_type=math.inf))
