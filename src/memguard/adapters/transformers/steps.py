"""The Trainer's ``training_step`` and ``prediction_step``, overridden or not, for a batch that may be split."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from memguard.batches.fields import IGNORED_LABEL
from memguard.patches import Patches
from memguard.splitting.step import Result, StepAdapter


class TrainerStep(StepAdapter):
    """``step(batch)`` runs to its end, and its call of ``accelerator.backward`` goes to the splitter.

    Every micro-batch gets the whole accumulation's ``num_items_in_batch``. A loss that divides by it is then a sum
    over examples, and one that ignores it stays a mean. A model's signature does not tell which; trial runs do.
    """

    def __init__(self, trainer: Any, model: Any, step: Callable[[Any], Any]) -> None:
        self._trainer, self._model, self._step = trainer, model, step
        self._backward, self._backward_options = trainer.accelerator.backward, dict[str, Any]()

    def prepare(self) -> None:
        """The step begins so. After an evaluation, a schedule-free optimizer then moves the weights."""
        self._model.train()
        if callable(train := getattr(self._trainer.optimizer, "train", None)):
            train()

    def run(self, batch: Any, backward: Callable[[Tensor | None], None]) -> Result:
        calls: list[None] = []

        def send_to_splitter(loss: Tensor, **options: Any) -> None:
            self._backward_options = options
            calls.append(None)
            backward(loss)

        with Patches() as patches:
            patches.set(self._trainer.accelerator, "backward", send_to_splitter)
            loss = self._step(batch)
        if not calls:
            backward(None)
        return Result(None, loss)

    def run_whole(self, batch: Any, on_backward: Callable[[], None] = lambda: None) -> Result:
        return Result(None, self._step(batch))

    def backward(self, loss: Tensor) -> None:
        self._backward(loss, **self._backward_options)


class PredictionStep(StepAdapter):
    """``step(batch)`` returns the loss, the predictions and the labels."""

    def __init__(self, trainer: Any, step: Callable[[Any], Any]) -> None:
        self._step, self.pad_id = step, _pad_token_id(trainer)
        # In training such a loss is a sum, since it is divided by the whole batch's count. Here it counts for itself.
        self.follows_loss_reduction = not (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func)

    def run(self, batch: Any, backward: Callable[[Tensor | None], None]) -> Result:
        outputs = self._step(batch)
        backward(None)
        return Result(outputs)


def _pad_token_id(trainer: Any) -> int:
    """What ``generate`` puts after a sequence that has ended."""
    for name in ("pad_token_id", "eos_token_id") if getattr(trainer.args, "predict_with_generate", False) else ():
        token = getattr(trainer, "_gen_kwargs", {}).get(name, getattr(trainer.model.generation_config, name))
        if token is not None:
            return int(np.ravel(token)[0])
    return IGNORED_LABEL
