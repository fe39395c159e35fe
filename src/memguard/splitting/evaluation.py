"""Splitting an evaluation batch, with no trial runs.

A batch that runs whole shows what the step does. The next may be split if that one sent no collective, edited nothing,
and gave only outputs whose merging is not a guess: rows, and a loss whose reduction the user has given. Micro-batches
keep the batch's padding, so a model that sees it gives the same outputs.
"""

from typing import Any

from memguard.batches.signature import Signature
from memguard.batches.tensors import tensors_in
from memguard.diagnostics.notices import Notices
from memguard.options import Options
from memguard.private.torch import collective_count
from memguard.splitting.microbatches import Rows
from memguard.splitting.outputs import is_constant, is_scalar, leaves, name_of
from memguard.splitting.runner import Runner, Schedule
from memguard.splitting.step import CannotSplitError, Result, StepAdapter

_BARE_LOSSES = name_of(()), name_of((0,))


class EvaluationSplitter:
    """Splits the batches of one evaluation loader."""

    def __init__(self, runner: Runner, options: Options, notices: Notices) -> None:
        self._runner, self._reduction, self._notices = runner, options.loss_reduction, notices
        #: The names of the losses among the step's values, once a batch has shown that the step can be split.
        self._losses: list[str] | None = None
        self._fault: str | None = None
        self._has_failed = False

    def run(self, rows: Rows, adapter: StepAdapter) -> Result | None:
        """None if the batch is to run whole."""
        if self._fault is not None:
            headline = f"an evaluation batch that is too large runs whole, and uses the host: {self._fault}."
            self._notices.notice("whole_evaluation", headline, once=True)
        if self._fault or self._losses is None or not rows.can_keep_padding:
            return None
        if len(parts := self._runner.cut(rows, trims=False)) < 2:
            return None
        reduction = "mean" if self._reduction == "auto" else self._reduction
        schedule = Schedule(rows, parts, reduction, dict.fromkeys(self._losses, reduction))
        try:
            return self._runner.run(schedule, adapter, self._runner.edits.snapshot())
        except CannotSplitError as error:
            self._has_failed, self._fault = True, str(error)
        return None

    def run_whole(self, batch: Any, signature: Signature, adapter: StepAdapter) -> Result:
        """Calls the step once, and learns whether it can be split."""
        if self._has_failed:
            return adapter.run_whole(batch)
        finder = self._runner.edits
        before, counts = finder.snapshot(), collective_count()
        with self._runner.reach.measuring(signature):
            result, size = adapter.run(batch, lambda _: None), signature.batch_size
        has_sent, edits = counts != collective_count(), finder.since(before)
        adapter.publish_logs([], lambda _: [1.0])
        values = dict(leaves(result.outputs, size)) | adapter.logged_values(result)
        losses = [
            name for name, value in values.items() if adapter.follows_loss_reduction and self._is_loss(name, value)
        ]
        others = [name for name, value in values.items() if name not in losses and not is_constant(value)]
        if has_sent:
            self._fault = "the step holds a collective"
        elif (edit := finder.unlike_cache(edits)) is not None:
            self._fault = finder.described(edit)
        elif size > 1 and any(size in tensor.shape[1:] for tensor in tensors_in(result.outputs)):
            self._fault = "an output may compare the examples with each other"
        elif others:
            self._fault = f"{others[0]} has no row for each example, and is no loss for which loss_reduction is given"
        else:
            self._fault = None
        self._losses = None if self._fault else losses if size > 1 else self._losses
        return result

    def _is_loss(self, name: str, value: Any) -> bool:
        return self._reduction != "auto" and is_scalar(value) and ("loss" in name or name in _BARE_LOSSES)
