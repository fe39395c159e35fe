"""A loop that the user writes. It tells the guard nothing, so its facts are found out by watching."""

import gc
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from memguard.adapters.plain.fetched import FetchedBatches
from memguard.errors import MemGuardError
from memguard.loop import Loop
from memguard.memory.footprint import parameters_of
from memguard.private.torch import takes_step_hooks
from memguard.sampling.data import FetchedBatch, RepeatCheck
from memguard.sampling.loaders import has_sampler
from memguard.session import Session
from memguard.updates import innermost


class PlainLoop(Loop):
    """It follows the passes over the data, and finds out which batches the weights hold."""

    runs_between_steps = False

    def __init__(self, model: nn.Module, optimizer: Any, backward: Callable[[Tensor], Any] | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}. Give the torch module, wrapped or not.")
        optimizers = (
            [] if optimizer is None else list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        )
        for candidate in optimizers:
            is_scheduler = hasattr(candidate, "optimizer") and not hasattr(candidate, "zero_grad")
            if is_scheduler or not all(hasattr(innermost(candidate), name) for name in ("param_groups", "state")):
                raise TypeError(f"optimizer is a {type(candidate).__name__}. Give an optimizer, or a list of them.")
        if backward is not None and not callable(backward):
            raise TypeError(f"backward={backward!r} is not accepted. Give a function that takes the loss.")
        self.backward = backward
        self.batches, self.repeats = FetchedBatches(), RepeatCheck()
        #: One gradient that the latest backward left, its parameter, and both their counts of in-place edits.
        self._witness: tuple[Tensor, weakref.ref[Tensor], int, int] | None = None
        #: Within the epoch.
        self.batch_idx = 0
        self._model, self._optimizers = model, optimizers
        #: The optimizers that have yet to use this step's gradients.
        self._waiting: list[Optimizer] = []
        self._step = self._epoch = self._batches_since_update = self._most_batches = 0
        #: The DataLoader of the steered pass that the loop is in.
        self._loader: object = None
        self._is_in_epoch = self._is_exhausted = self._is_watching = False
        #: The thread that iterates the steered pass.
        self._fetching_thread = 0
        self._witnessed: Tensor | None = None
        self._opened_on: torch.device | None = None

    @property
    def model(self) -> nn.Module:
        return self._model

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return [innermost(optimizer) for optimizer in self._optimizers]

    @cached_property
    def ddp(self) -> DistributedDataParallel | None:
        """The user may have given the module and kept its wrapper, to which it has no reference."""
        if (ddp := super().ddp) is not None or not (dist.is_available() and dist.is_initialized()):
            return ddp
        wrappers = (item for item in gc.get_objects() if issubclass(type(item), DistributedDataParallel))
        return next((ddp for ddp in wrappers if hasattr(ddp, "reducer") and self.module in ddp.modules()), None)

    @property
    def step(self) -> int:
        return self._step

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def accumulation(self) -> int:
        return max(self._most_batches, 1)

    def after_update(self, optimizer: Optimizer | None) -> bool:
        if self._batches_since_update:
            self._step, self._batches_since_update = self._step + 1, 0
            self._waiting = [other for other in self.optimizers if other is not optimizer and _has_gradients(other)]
        self._waiting = [other for other in self._waiting if other is not optimizer]
        self._witness = None
        return not self._waiting

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "epoch": self._epoch, "unsteered": self.repeats.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step, self._epoch = state.get("step", 0), state.get("epoch", 0)
        self.repeats.load_state_dict(state.get("unsteered"))

    def open(self, session: Session) -> None:
        self._opened_on, self._is_watching = self.device, False
        session.before_save = self.notice_skipped_update
        session.patches.callback(self._close)

    def _close(self) -> None:
        self.batches.drain()
        self._loader, self._is_in_epoch, self._is_exhausted = None, False, False
        self._witness = self._witnessed = None

    # A pass over the data.

    def can_steer(self, session: Session, loader: object, adopt: str) -> bool:
        if not has_sampler(loader, adopt):
            session.data.name_unsteered(loader)
            return False
        if self._loader is None or self._loader is loader:
            if not has_sampler(loader, "no"):
                session.notices.notice(
                    "adopted",
                    "a memguard sampler stands in for the DataLoader's own while the guard is open.",
                    "Call set_epoch on loader.sampler, and save guard.state_dict() instead of the sampler's state.",
                    once=True,
                    by_all_ranks=True,
                )
            return True
        session.notices.notice(
            "second_loader",
            "warning: guard.batches() was given a second DataLoader while the pass over the first is still open.",
            "Only the first one's sampler is steered, and only its place in the data is saved.",
            once=True,
            by_all_ranks=True,
        )
        return False

    def unsteered(self, session: Session, loader: Iterable[Any]) -> Iterator[Any]:
        first_idx = self.batch_idx
        for batch in loader:
            session.batch_fetched("train", batch)
            yield batch
            if not session.is_in_step:
                session.record_step()
        if self._loader is None and self.batch_idx > first_idx:
            self.end_epoch(session)

    def end_epoch(self, session: Session) -> None:
        self._epoch, self.batch_idx = self._epoch + 1, 0
        session.epoch_ended()

    @contextmanager
    def steering(self, session: Session, loader: Iterable[Any]) -> Iterator[Iterator[Any]]:
        self._end_pass(session)  # The last one is still open if the loop broke out of it, or prefetched its end.
        session.data.attach(loader)
        self._loader, self._is_in_epoch = loader, True
        self._fetching_thread = threading.get_ident()
        try:
            with session.data.fetching(is_new_pass=True):
                iterator = iter(loader)
            yield iterator
        finally:
            self._loader = None

    def fetch(self, session: Session, iterator: Iterator[Any]) -> FetchedBatch | None:
        with session.data.fetching():
            for batch in iterator:
                arrival = session.data.receive(batch)
                session.batch_fetched("train", arrival.batch)
                self.batches.add(arrival)
                return arrival
        self._is_exhausted = True
        if not self.batches.may_yet_be_trained:
            self._end_pass(session)
        return None

    def _end_pass(self, session: Session) -> None:
        if not self._is_in_epoch:
            return
        unused, is_exhausted = self.batches.drain(), self._is_exhausted
        self._is_in_epoch = self._is_exhausted = False
        self.notice_skipped_update()
        if is_exhausted:
            if unused and not self.batch_idx:
                headline = "warning: no batch of a pass through guard.batches() went to guard.backward()."
                detail = "They count as trained all the same. Give it the training DataLoader only."
                session.notices.notice("untrained_pass", headline, detail, once=True, by_all_ranks=True)
            for arrival in unused:
                session.data.pass_over(arrival)
            session.data.end_epoch(is_exhausted=True)
            self._epoch += 1
        self.batch_idx = 0
        session.epoch_ended()

    # A batch.

    def begin_batch(self, session: Session, batch: Any) -> FetchedBatch:
        """Find out what the loop did since the last batch, and which of those that it fetched this is."""
        if not self._is_watching:
            self._watch(session)
        if self._is_in_epoch and self._fetching_thread != threading.get_ident():
            raise MemGuardError(
                "guard.batches() is iterated in another thread than guard.backward(), so it would resize batches "
                "in the middle of a step. Prefetch with the DataLoader's num_workers instead."
            )
        self.notice_skipped_update()
        passed_over, arrival = self.batches.take(batch)
        for other in passed_over:
            session.data.pass_over(other)
        self.count_batch(arrival)
        return arrival

    def count_batch(self, arrival: FetchedBatch) -> None:
        self._epoch = arrival.info.cursor.epoch if arrival.info else self._epoch
        self._batches_since_update += 1
        self._most_batches = max(self._most_batches, self._batches_since_update)

    def end_batch(self) -> None:
        self.batch_idx += 1
        if self._witnessed is None or self._witnessed.grad is None:
            self._witnessed = next((each for each in reversed(self._optimized()) if each.grad is not None), None)
        if (parameter := self._witnessed) is not None and (gradient := parameter.grad) is not None:
            self._witness = parameter, weakref.ref(gradient), parameter._version, gradient._version

    def notice_skipped_update(self) -> None:
        """A step that a GradScaler skips fires no hook of the optimizer's, but ends the accumulation all the same."""
        if self._witness is None:
            return
        parameter, gradient, weight_version, gradient_version = self._witness
        is_untouched = (now := parameter.grad) is not None and now is gradient() and now._version == gradient_version
        has_stepped = not self.optimizers and parameter._version != weight_version
        if has_stepped or (not is_untouched and _largest_gradient(self._optimized()) == 0):
            self.after_update(None)

    def will_use_gradients(self, *, is_epoch_over: bool = False) -> bool:
        """A GradScaler drops those that have overflowed."""
        return is_epoch_over or self._witness is None or math.isfinite(_largest_gradient(self._optimized()))

    def _optimized(self) -> list[Tensor]:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"]] or parameters_of(self.model)

    def _watch(self, session: Session) -> None:
        if self.device != self._opened_on:
            raise MemGuardError(
                f"The model was on {self._opened_on} when the Guard was made, and is on {self.device} now. "
                "Make the Guard after moving the model."
            )
        self._is_watching = True
        vars(self).pop("ddp", None)  # The model may have been wrapped since an evaluation looked.
        for optimizer in self.optimizers:
            if not takes_step_hooks(optimizer):
                session.patches.wrap(optimizer, "step", partial(_step_without_hooks, session, optimizer))


def _step_without_hooks(session: Session, optimizer: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    session.updates.begin(optimizer)
    returned = step(*args, **kwargs)
    session.updates.end(optimizer)
    return returned


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for group in optimizer.param_groups for parameter in group["params"])


def _largest_gradient(parameters: Iterable[Tensor]) -> float:
    """On this rank. It waits for the device, unless there are none."""
    present: list[Any] = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    local = [each.to_local() if hasattr(each, "to_local") else each for each in present]
    dense = [each.coalesce().values() if each.is_sparse else each for each in local]
    return float(torch.nn.utils.get_total_norm([each for each in dense if each.numel()], norm_type=math.inf))
