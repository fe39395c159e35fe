"""A loop that the user writes. It tells the guard nothing, so its facts are found out by watching."""

import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from memguard.errors import MemGuardError
from memguard.loop import Loop
from memguard.plain.fetched import FetchedBatches
from memguard.plain.gradients import Gradients
from memguard.run import Run
from memguard.splitting.adapter import Result, StepAdapter
from memguard.splitting.outputs import emptied
from memguard.steering.channel import Arrival
from memguard.steering.loaders import has_sampler
from memguard.units import counted
from memguard.updates import has_hooks, innermost

#: Past this many batches of one accumulation, a copy of the gradients is kept instead of the batches.
_MOST_RERUN_BATCHES = 64


class PlainLoop(Loop):
    can_copy_gradients = True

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
        self.batches = FetchedBatches()
        self.gradients = Gradients(self)
        #: Gradients up to this share of the GPU are copied before each batch that adds to them. That is exact even if
        #: the loop has since changed something that an earlier ``compute_loss`` reads.
        self.copied_share = 0.01
        #: Within the epoch.
        self.batch_idx = 0
        self._model, self._optimizers = model, optimizers
        #: The optimizers that have yet to use this step's gradients.
        self._waiting: list[Optimizer] = []
        self._step = self._epoch = self._batches_since_update = self._most_batches = 0
        #: The DataLoader of the steered pass that the loop is in.
        self._loader: object = None
        self._is_in_epoch = self._has_fetched = self._is_exhausted = self._is_watching = False
        #: The steered pass has given a batch to a step, and the thread that iterates it.
        self._has_trained, self._fetching_thread = False, 0
        self._has_checked_loss = False
        self._empty_outputs: dict[str, Any] = {}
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
            self._waiting = [other for other in self.optimizers if _has_gradients(other)]
        self._waiting = [other for other in self._waiting if other is not optimizer]
        self.gradients.forget()
        return not self._waiting

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "epoch": self._epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step, self._epoch = state.get("step", 0), state.get("epoch", 0)

    def open(self) -> None:
        self._opened_on, self._is_watching, self._has_checked_loss = self.device, False, False

    def close(self) -> None:
        self.batches.drain()
        self.gradients.close()
        self._loader, self._is_in_epoch, self._is_exhausted = None, False, False

    # A pass over the data.

    def can_steer(self, run: Run, loader: object, adopt: str) -> bool:
        if not has_sampler(loader, adopt):
            run.data.name_unsteered(loader)
            return False
        if self._loader is None or self._loader is loader:
            if not has_sampler(loader, "no"):
                run.notices.notice(
                    "adopted",
                    "a memguard sampler stands in for the DataLoader's own while the guard is open.",
                    "Call set_epoch on loader.sampler, and save guard.state_dict() instead of the sampler's state.",
                    once=True,
                    by_all_ranks=True,
                )
            return True
        run.notices.notice(
            "second_loader",
            "warning: guard.batches() was given a second DataLoader while the pass over the first is still open.",
            "Only the first one's sampler is steered, and only its place in the data is saved.",
            once=True,
            by_all_ranks=True,
        )
        return False

    def unsteered(self, run: Run | None, loader: Iterable[Any]) -> Iterator[Any]:
        first_idx = self.batch_idx
        yield from loader
        if run is not None and self._loader is None and self.batch_idx > first_idx:
            self._epoch, self.batch_idx = self._epoch + 1, 0
            run.end_epoch()

    @contextmanager
    def steering(self, run: Run, loader: Iterable[Any]) -> Iterator[Iterator[Any]]:
        controller, place = run.data.controller, self._unused_place(run)
        self._end_pass(run)  # The last one is still open if the loop broke out of it, or prefetched its end.
        run.data.attach(loader)
        if place is not None and controller is not None and controller is run.data.controller:
            controller.channel.begin(place, resumes_data=True, is_own=True)
        self._loader, self._is_in_epoch, self._has_fetched, self._has_trained = loader, True, False, False
        self._fetching_thread = threading.get_ident()
        try:
            with run.data.fetching(is_new_pass=True):
                iterator = iter(loader)
            yield iterator
        finally:
            self._loader = None

    def fetch(self, run: Run, iterator: Iterator[Any]) -> Arrival | None:
        with run.data.fetching():
            for batch in iterator:
                arrival = run.data.receive(batch)
                self.batches.add(arrival)
                self._has_fetched = True
                return arrival
        self._is_exhausted = True
        if not self.batches.may_yet_be_trained:
            self._end_pass(run)
        return None

    def _unused_place(self, run: Run) -> dict[str, Any] | None:
        """Where the open pass resumed, if the loop only had a look at it, as ``next(iter(batches))`` does."""
        progress = run.data.progress
        if progress is None or not self._is_in_epoch or self._has_trained or self._is_exhausted:
            return None
        return progress.state_dict(progress.seen) if progress.seen.cursors else None

    def _end_pass(self, run: Run) -> None:
        if not self._is_in_epoch:
            return
        unused, is_exhausted = self.batches.drain(), self._is_exhausted
        self._is_in_epoch = self._is_exhausted = False
        self.notice_skipped_update(run)
        if is_exhausted:
            if unused and not self.batch_idx:
                headline = "warning: no batch of a pass through guard.batches() went to guard.backward()."
                detail = "They count as trained all the same. Give it the training DataLoader only."
                run.notices.notice("untrained_pass", headline, detail, once=True, by_all_ranks=True)
            for arrival in unused:
                run.data.pass_over(arrival)
            if not self._has_fetched and (controller := run.data.controller) is not None:
                # Accelerate does not count an empty pass, which is what remains after an epoch's last batch.
                controller.channel.site.set_wrapper_epoch(controller.channel.feed.epoch + 1)
            run.data.end_epoch(is_exhausted=True)
            self._epoch += 1
        self.batch_idx = 0
        run.end_epoch()

    # A batch.

    def begin_batch(self, run: Run, batch: Any) -> Arrival:
        """Find out what the loop did since the last batch, and which of those that it fetched this is."""
        if not self._is_watching:
            self._watch(run)
        if self._is_in_epoch and self._fetching_thread != threading.get_ident():
            raise MemGuardError(
                "guard.batches() is iterated in another thread than guard.backward(), so it would resize batches "
                "in the middle of a step. Prefetch with the DataLoader's num_workers instead."
            )
        run.end_update_phase()  # It is still open if the optimizer raised, and the loop went on.
        self.notice_skipped_update(run)
        passed_over, arrival = self.batches.take(batch)
        for other in passed_over:
            run.data.pass_over(other)
        self._epoch = arrival.info.cursor.epoch if arrival.info else self._epoch
        self._has_trained = True
        self._batches_since_update += 1
        self._most_batches = max(self._most_batches, self._batches_since_update)
        return arrival

    def notice_skipped_update(self, run: Run) -> None:
        """A step that a GradScaler skips fires no hook of the optimizer's, but ends the accumulation all the same."""
        if self.gradients.have_ended():
            self.after_update(None)
            run.data.commit()

    def before_save(self, run: Run) -> None:
        self.notice_skipped_update(run)
        if self.gradients.have_overflowed():  # The weights will never hold their batches.
            run.data.commit()

    def protect_gradients(self, run: Run) -> None:
        """Copy the gradients that running the accumulation's batches again would not bring back."""
        gradients, executor = self.gradients, run.training.executor
        gradients.refresh()
        if executor is not None and (
            executor.accumulation.has_rerun_differently
            or self._batches_since_update % _MOST_RERUN_BATCHES == 0
            or not gradients.are_reproducible()
            or gradients.size_bytes < self.copied_share * run.training.tracker.budget.gpu.capacity_bytes
        ):
            run.start_accumulation(None)
            with run.notices.best_effort("copying the gradients"):
                run.start_accumulation(gradients.copies(), gradients.parameters)
        gradients.forget()

    def check_loss(self, run: Run | None, loss: Tensor | None) -> None:
        """Warn of what in a loss would go unnoticed. Only the run's first graph is searched."""
        if run is None or self._has_checked_loss:
            return
        if loss is None:
            headline = "warning: compute_loss returned no loss, so its batch adds no gradient."
            run.notices.notice("no_loss", headline, once=True)
        elif loss.grad_fn is not None:
            self._has_checked_loss = True
            if run.training.obstacle() is None and (count := self.gradients.count_unknown(loss)):
                run.notices.notice(
                    "unknown_parameters",
                    f"warning: the loss trains {counted(count, 'parameter')} that the Guard was not given.",
                    "A recovery would leave their gradients wrong. Give the Guard a list of all optimizers, or freeze "
                    "what is not trained.",
                    by_all_ranks=True,
                )

    def end_batch(self, run: Run, adapter: StepAdapter, result: Result | None) -> None:
        if result is None and self.backward is not None:  # A GradScaler expects a backward before each step.
            self.gradients.fill_if_missing()
            adapter.backward(torch.zeros((), device=self.device, requires_grad=True))
        self.gradients.note()
        run.training.tracker.pause()
        self.batch_idx += 1

    def or_empty(self, run: Run, stage: str, result: Result | None) -> Result:
        """For a batch of which every example was skipped, outputs like the first batch's but of no examples."""
        if result is None:
            return Result(emptied(self._empty_outputs.get(stage)), torch.zeros((), device=self.device))
        if stage not in self._empty_outputs:
            self._empty_outputs[stage] = None
            with run.notices.best_effort("reading the step's outputs"):
                self._empty_outputs[stage] = emptied(result.outputs)
        return result

    def _watch(self, run: Run) -> None:
        if self.device != self._opened_on:
            raise MemGuardError(
                f"The model was on {self._opened_on} when the Guard was made, and is on {self.device} now. "
                "Make the Guard after moving the model."
            )
        self._is_watching = True
        vars(self).pop("ddp", None)  # The model may have been wrapped since an evaluation looked.
        for optimizer in self.optimizers:
            if not has_hooks(optimizer):
                run.patches.wrap(optimizer, "step", partial(_step_without_hooks, run, optimizer))


def _step_without_hooks(run: Run, optimizer: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    run.updates.begin(optimizer)
    returned = step(*args, **kwargs)
    run.updates.end(optimizer)
    return returned


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for group in optimizer.param_groups for parameter in group["params"])
