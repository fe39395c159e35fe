"""Finding out what the loop has done to the gradients between two calls of the guard."""

import math
import weakref

import torch
from torch import Tensor

from memguard.loop import Loop


class Gradients:
    """What has become of the gradients since the guard's last backward."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        #: Each gradient that the backward left, and its count of in-place edits.
        self._marks: list[tuple[weakref.ref[Tensor], int]] | None = None
        self._were_reduced = False

    def note(self) -> None:
        # The count has no public reader.
        self._marks = [(weakref.ref(gradient), gradient._version) for gradient in self._present().values()]
        ddp = self._loop.ddp
        self._were_reduced = ddp is not None and ddp.require_backward_grad_sync and ddp.process_group.size() > 1

    def forget(self) -> None:
        self._marks = None

    def were_discarded(self) -> bool:
        """Cleared without an optimizer's step."""
        return self._marks is not None and not self._are_untouched() and self._largest() == 0

    def have_overflowed(self) -> bool:
        return self._marks is not None and not math.isfinite(self._largest())

    def are_reproducible(self) -> bool:
        """Whether running the accumulation's batches again on this rank would give the gradients that there are."""
        return self._marks is not None and not self._were_reduced and self._are_untouched()

    def copies(self) -> dict[Tensor, Tensor]:
        """What to go back to if the next backward fails half-way."""
        return {} if self._largest() == 0 else {p: gradient.clone() for p, gradient in self._present().items()}

    def fill_if_missing(self) -> None:
        """A GradScaler refuses to step an optimizer that has no gradient at all."""
        if not self._present():
            for parameter in self._parameters():
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None

    def _parameters(self) -> list[Tensor]:
        optimized = [
            p for optimizer in self._loop.optimizers for group in optimizer.param_groups for p in group["params"]
        ]
        return optimized or list(self._loop.model.parameters())

    def _present(self) -> dict[Tensor, Tensor]:
        return {p: gradient for p in self._parameters() if (gradient := p.grad) is not None}

    def _are_untouched(self) -> bool:
        gradients = self._present().values()
        return len(gradients) == len(self._marks or ()) and all(
            reference() is gradient and version == gradient._version
            for (reference, version), gradient in zip(self._marks or (), gradients, strict=True)
        )

    def _largest(self) -> float:
        """It waits for the device, but only after ``zero_grad(set_to_none=False)`` or an edit of the gradients."""
        gradients = [g.coalesce().values() if g.is_sparse else g for g in self._present().values()]
        return float(torch.nn.utils.get_total_norm([g for g in gradients if g.numel()], norm_type=math.inf))
