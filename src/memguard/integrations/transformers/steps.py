"""The Trainer's ``training_step`` and ``prediction_step``, overridden or not, as steps that can be run again."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from memguard.batches.containers import children, rebuild
from memguard.batches.roles import IGNORED_LABEL
from memguard.errors import MemGuardError
from memguard.integrations.transformers.loop import TransformersLoop
from memguard.patches import Patches
from memguard.splitting.adapter import Result, StepAdapter


class TrainerStep(StepAdapter):
    """``step(batch)`` runs whole, and its call of ``accelerator.backward`` goes to the executor.

    Every micro-batch gets the whole accumulation's ``num_items_in_batch``. A loss that divides by it is then a sum
    over examples, and one that ignores it stays a mean. A model's signature does not tell which; trial runs do.
    """

    goes_on_after_backward = True

    def __init__(self, loop: TransformersLoop, step: Callable[[Any], Any], may_rerun: Callable[[], bool]) -> None:
        self._loop, self._step, self._may_rerun = loop, step, may_rerun
        self._backward = loop.trainer.accelerator.backward
        self._backward_options: dict[str, Any] = {}
        # After loading or evaluating, it is the step that turns training mode on. The gradient check must see that
        # mode between attempts, while each attempt starts from the mode that it would find without a guard.
        self._in_eval_mode = [] if loop.module.training else [m for m in loop.module.modules() if not m.training]
        self._set_training(loop.sets_training_mode)

    def forward(self, batch: Any) -> Result:
        """For a trial run, which has turned dropout off. The step's ``model.train()`` would turn it on again."""
        with Patches() as patches:
            for child in () if self._loop.sets_training_mode else self._in_eval_mode:
                patches.set(child, "training", False)
            for model in {self._loop.model, self._loop.module}:
                patches.set(model, "train", lambda mode=True, model=model: model)
            for parameter in self._loop.module.parameters():  # A step may go on to clip the gradients that it finds.
                patches.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            return self._call(batch, lambda _: None)

    def run(self, batch: Any, backward: Callable[[Tensor | None], None]) -> Result:
        self._set_training(False)
        try:
            return self._call(batch, backward)
        finally:
            self._loop.sets_training_mode = self._loop.module.training

    def backward(self, loss: Tensor) -> None:
        self._backward(loss, **self._backward_options)

    def _set_training(self, mode: bool) -> None:
        for child in self._in_eval_mode:
            child.training = mode

    def _call(self, batch: Any, backward: Callable[[Tensor | None], None]) -> Result:
        loop, losses = self._loop, []

        def send_to_executor(loss: Tensor, **options: Any) -> None:
            loop.has_called_backward, self._backward_options = True, options
            losses.append(loss)
            backward(loss)

        try:
            with Patches() as patches:
                patches.set(loop.trainer.accelerator, "backward", send_to_executor)
                returned = self._step(batch)
            if not losses:
                self._refuse_own_backward()
                backward(None)
            return Result(returned, sum(losses[1:], losses[0]) if losses else None)
        finally:
            losses.clear()

    def _refuse_own_backward(self) -> None:
        if self._loop.has_called_backward or not self._may_rerun():
            return
        if any(parameter.grad is not None for parameter in self._loop.module.parameters()):
            raise MemGuardError(
                "training_step ran backward by itself, so memguard could neither weigh a micro-batch's loss nor keep "
                'DDP in step. Call self.accelerator.backward(loss) there, or pass on_oom="raise" to only measure.'
            )


class PredictionStep(StepAdapter):
    """``step(batch)`` returns the loss, and then the outputs."""

    has_backward = False

    def __init__(self, step: Callable[[Any], Any]) -> None:
        #: Whether the batch ran as micro-batches, and whether not one of its examples fitted.
        self.was_split = self.was_skipped = False
        self._step = step
        self._results: Sequence[Result] = ()

    def forward(self, batch: Any) -> Result:
        widths = _widths(batch)  # First, since the step may edit its batch.
        loss, *outputs = self._step(batch)
        return Result(tuple(outputs), loss, logs=[widths])

    def publish_logs(self, results: Sequence[Result], *, is_split: bool) -> None:
        self._results, self.was_split, self.was_skipped = results, is_split, not results

    def pad(self, outputs: Any, batch: Any, pad_token_id: int) -> tuple[Any, Any]:
        """Micro-batches are trimmed, and their merged outputs filled up with zeros. The Trainer pads with -100."""
        widths, (predictions, labels) = _widths(batch), zip(*(result.outputs for result in self._results), strict=True)
        predictions = self._pad(outputs[0], predictions, widths, pad_token_id)
        labels = self._pad(outputs[1], labels, widths, IGNORED_LABEL)
        return predictions, _with_given_padding(labels, batch.get("labels") if isinstance(batch, Mapping) else None)

    def _pad(self, merged: Any, parts: Sequence[Any], widths: dict[str, int], pad_id: int) -> Any:
        if not isinstance(merged, Tensor):
            fields, of_parts = dict(children(merged)), [dict(children(part)) for part in parts]
            if not fields or any(part.keys() != fields.keys() for part in of_parts):
                return merged
            padded = {key: self._pad(fields[key], [part[key] for part in of_parts], widths, pad_id) for key in fields}
            return rebuild(merged, padded)
        pairs = list(zip(parts, self._results, strict=True))
        merged = merged.to(self._results[0].devices.get(id(parts[0]), parts[0].device))
        if merged.ndim < 2:
            return merged
        # An output that is as long as an input in every micro-batch is as long as it in the whole batch.
        alike = [name for name in widths if all(result.logs[0].get(name) == part.shape[1] for part, result in pairs)]
        merged = _widened(merged, min((widths[name] for name in alike), default=0))
        for part, result in pairs if merged.dtype.is_signed else ():
            merged[list(result.rows), part.shape[1] :] = IGNORED_LABEL if merged.is_floating_point() else pad_id
        return merged


def _widths(batch: Any) -> dict[str, int]:
    items = batch.items() if isinstance(batch, Mapping) else ()
    return {name: value.shape[1] for name, value in items if isinstance(value, Tensor) and value.ndim > 1}


def _widened(tensor: Tensor, width: int) -> Tensor:
    if width <= tensor.shape[1]:
        return tensor
    return torch.cat([tensor, tensor.new_zeros(len(tensor), width - tensor.shape[1], *tensor.shape[2:])], dim=1)


def _with_given_padding(labels: Any, given: Any) -> Any:
    """``Seq2SeqTrainer`` lengthens labels with the pad token, which in a trimmed micro-batch replaces -100."""
    if not (isinstance(labels, Tensor) and isinstance(given, Tensor) and labels.ndim == given.ndim == 2):
        return labels
    if len(labels) == len(given) and labels.shape[1] >= given.shape[1]:
        start, given = labels[:, : given.shape[1]], given.to(labels.device)
        if ((start == given) | (given == IGNORED_LABEL)).all():
            start.copy_(given)
    return labels
