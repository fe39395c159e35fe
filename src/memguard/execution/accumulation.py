"""Bringing back the gradients of an accumulation's earlier batches, once a recovery has had to clear them."""

from collections.abc import Callable

import torch
from torch import Tensor

from memguard.errors import MemGuardError
from memguard.execution.job import Job
from memguard.execution.sync import NoSync


class Accumulation:
    """The batches whose gradients are being added up. They are kept only if the step ``can_rerun``."""

    def __init__(self, sync: NoSync, *, can_rerun: bool) -> None:
        #: An earlier batch gave another loss when it was run again.
        self.has_rerun_differently = False
        self._sync, self._can_rerun = sync, can_rerun
        self._jobs: list[Job] = []
        #: A copy of the gradients from before those batches.
        self._base_gradients: dict[Tensor, Tensor] | None = {}

    def start(self, base_gradients: dict[Tensor, Tensor] | None) -> None:
        """Forget the batches so far. ``base_gradients`` are copies of any that stay, or None if those are unknown."""
        self._jobs, self._base_gradients = [], base_gradients

    def add(self, job: Job, loss: Tensor | None) -> None:
        """Keep ``job``, whose gradients the next batch may add to."""
        job.first_run = len(job.microbatches) or 1, None if loss is None else loss.detach()
        if self._can_rerun:
            self._jobs.append(job)

    def start_over(self, job: Job, rerun: Callable[[Job], bool]) -> bool:
        """Clear the gradients, and ``rerun`` each batch before ``job``. Returns False as soon as that does."""
        if (self._jobs or [job])[0].step.has_kept_gradients:
            raise MemGuardError(
                "memguard cannot finish this batch: it has to clear the gradients, and optimizer_zero_grad has kept "
                "those of earlier batches in them. Accumulate with Trainer(accumulate_grad_batches=...) instead."
            )
        if self._base_gradients is None:
            raise MemGuardError(
                "memguard cannot finish this batch: it has to clear the gradients, and could not copy those that "
                "earlier batches left. Under DDP, accumulate inside no_sync()."
            )
        self._sync.reset_gradients(self._base_gradients)
        for earlier in self._jobs:
            if not rerun(earlier):
                return False
            self.has_rerun_differently |= _has_another_loss(earlier)
            earlier.results = []
        return True


def _has_another_loss(job: Job) -> bool:
    """Than in its first run. Other micro-batches than then draw other noise, so those are not compared."""
    count, first = job.first_run
    if first is None or count != len(job.results):
        return False
    again = sum(float(each.loss) * each.weight for each in job.results if each.loss is not None and each.weight)
    return abs(again - float(first)) > max(1e-3, 2 * count * torch.finfo(first.dtype).eps) * abs(again)
