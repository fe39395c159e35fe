"""Bringing back the gradients of an accumulation's earlier batches, once a recovery has had to clear them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from memguard.errors import MemGuardError
from memguard.splitting.job import Job
from memguard.splitting.sync import DDPSync, NoSync

#: A parameter's gradient has changed if its norm moves by both shares: of itself, and of all parameters' together.
_OWN_SHARE, _TOTAL_SHARE = 0.05, 1e-3


class Accumulation:
    """The batches whose gradients are being added up. They are kept only if the step ``can_rerun``."""

    def __init__(self, sync: NoSync, *, can_rerun: bool) -> None:
        #: Earlier batches gave another loss or other gradients when they were run again.
        self.has_rerun_differently = False
        self._sync, self._can_rerun = sync, can_rerun
        self._jobs: list[Job] = []
        #: The parameters, and for each of those batches which of them it trained.
        self._parameters: Sequence[Tensor] = []
        self._trained: list[list[bool]] = []
        #: A copy of the gradients from before those batches.
        self._base_gradients: dict[Tensor, Tensor] | None = {}
        #: The norms of the gradients as the batch in hand found them, if they could be taken.
        self._norms: dict[Tensor, Tensor] | None = None

    def start(self, base_gradients: dict[Tensor, Tensor] | None, parameters: Sequence[Tensor] = ()) -> None:
        """Forget the batches so far. ``base_gradients`` are copies of any that stay, or None if those are unknown.

        A loop that has just listed the ``parameters`` saves another walk through the model.
        """
        self._jobs, self._parameters, self._trained, self._base_gradients = [], parameters, [], base_gradients
        self._norms = None

    def note_gradients(self) -> None:
        """Before each batch. A hook may have edited them, and a flag may detach layers with no change in the loss."""
        self._norms = None
        if self._jobs:
            self._norms = _gradient_norms(self._parameters)

    def add(self, job: Job, loss: Tensor | None) -> None:
        """Keep ``job``, whose gradients the next batch may add to."""
        job.first_run = len(job.microbatches) or 1, None if loss is None else loss.detach()
        if self._can_rerun:
            self._jobs.append(job)
            self._parameters = self._parameters or self._sync.parameters()
            self._trained.append([parameter.requires_grad for parameter in self._parameters])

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
        is_comparable = True  # Other micro-batches than in a batch's first run draw other noise.
        for earlier, trained in zip(self._jobs, self._trained, strict=True):
            with self._training_only(trained):
                if not rerun(earlier):
                    return False
            if earlier.first_run[0] == len(earlier.results):
                self.has_rerun_differently |= _has_another_loss(earlier)
            else:
                is_comparable = False
            earlier.results = []
        if is_comparable and self._norms is not None:
            self.has_rerun_differently |= _differ(self._norms, self._sync.gradient_holders())
        return True

    @contextmanager
    def _training_only(self, trained: list[bool]) -> Iterator[None]:
        """Layers may have been frozen or unfrozen since."""
        changed = [
            p for p, was_trained in zip(self._parameters, trained, strict=True) if p.requires_grad != was_trained
        ]
        if changed and isinstance(self._sync, DDPSync):
            raise MemGuardError(
                "memguard cannot finish this batch: it has to run earlier ones of the accumulation again, and layers "
                "were frozen or unfrozen since. Under DDP, do that only between updates."
            )
        for parameter in changed:
            parameter.requires_grad_(not parameter.requires_grad)
        try:
            yield
        finally:
            for parameter in changed:
                parameter.requires_grad_(not parameter.requires_grad)


@torch.no_grad()
def _gradient_norms(parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """They stay on the device, so that a usual step does not wait for it."""
    dense = {p: gradient for p in parameters if type(gradient := p.grad) is Tensor and not gradient.is_sparse}
    return dict(zip(dense, torch._foreach_norm(list(dense.values())), strict=True)) if dense else {}


def _differ(before: dict[Tensor, Tensor], holders: dict[Tensor, Tensor]) -> bool:
    after = _gradient_norms(holders.values())
    pairs = [(float(before.get(parameter, 0)), float(after.get(holder, 0))) for parameter, holder in holders.items()]
    least = _TOTAL_SHARE * math.hypot(*map(max, pairs))
    return any(abs(old - new) > max(_OWN_SHARE * old, least) for old, new in pairs)


def _has_another_loss(job: Job) -> bool:
    """Than in its first run."""
    count, first = job.first_run
    if first is None:
        return False
    again = sum(float(each.loss) * each.weight for each in job.results if each.loss is not None and each.weight)
    return abs(again - float(first)) > max(1e-3, 2 * count * torch.finfo(first.dtype).eps) * abs(again)
