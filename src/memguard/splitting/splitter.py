"""Which steps come to splitting at all, and the last resort for a batch that GPU and host together cannot hold.

In training such a batch is split if that is exact. If not, and one outlier is the reason, it runs without that
example. Otherwise it runs as it is, and the run stops where it fails. Evaluation never leaves an example out.
"""

from statistics import median
from typing import Any

from torch.nn.parameter import is_lazy

from memguard.batches.registry import Measurer
from memguard.batches.signature import Signature
from memguard.batches.tensors import tensors_in
from memguard.batches.transfers import Transfers
from memguard.diagnostics.examples import name_of, with_ids
from memguard.diagnostics.ledger import SkipCounter
from memguard.diagnostics.notices import Notices
from memguard.errors import UnknownLayoutError
from memguard.loop import Loop
from memguard.memory.footprint import is_sharded
from memguard.options import Options
from memguard.patches import Patches
from memguard.private.torch import collective_count
from memguard.ranks import RankGroup
from memguard.rescue.forecast import Forecast
from memguard.rescue.overflows import Overflows
from memguard.rescue.stage import Stage, Step
from memguard.splitting.microbatches import Rows, UsersRows
from memguard.splitting.runner import Runner, Schedule
from memguard.splitting.step import CannotSplitError, Result, StepAdapter, is_constant, is_scalar, output_name
from memguard.splitting.strategy import Strategy, needs_lockstep
from memguard.splitting.training import TrainingSplitter, tell_whole
from memguard.units import counted

_OUTLIER_FACTOR = 2  # An outlier costs this many times as much as any other example of its batch.
_BARE_LOSSES = output_name(()), output_name((0,))


class Splitter:
    """A run's way in to splitting. ``prepare`` each step, and ``run`` those that it marks with ``may_split``."""

    def __init__(
        self,
        loop: Loop,
        options: Options,
        measurer: Measurer,
        overflows: Overflows,
        skips: SkipCounter,
        notices: Notices,
        undo: Patches,
    ) -> None:
        #: How the batch in hand came to the device, if the adapter has watched that.
        self.transfers: Transfers | None = None
        self._loop, self._options, self._measurer = loop, options, measurer
        self._overflows, self._skips, self._notices, self._undo = overflows, skips, notices, undo
        self.is_asked = options.keep_batches or options.on_oom == "split"
        self._training: TrainingSplitter | None = None
        self._evaluations: dict[Stage, EvaluationSplitter] = {}
        self._group: RankGroup | None = None

    def prepare(self, step: Step) -> None:
        """Where the step can only be called once, this may replace ``step.facts.batch``, or set ``is_skipped``."""
        options, forecast, loop = self._options, step.forecast, self._loop
        if step.stage.name != "train":
            is_possible = step.facts.signature is not None and not loop.obstacle(step.stage.name)
            step.may_split = self.is_asked and is_possible and not is_sharded(loop.model)
            return
        if not self._wants(forecast):
            return
        if options.keep_batches and self._training is None and self._group is None and needs_lockstep(loop):
            self._group = RankGroup(loop.device)
            self._undo.callback(self._group.close)
        if (obstacle := loop.obstacle("train") or Strategy(loop, self._group).obstacle()) is None:
            step.may_split = True
            return
        tell_whole(self._notices, obstacle)
        self._without_outlier(step, self._rows(step))

    def run(self, step: Step, adapter: StepAdapter) -> Result:
        """Forward and backward, in micro-batches or whole."""
        result = self._train(step, adapter) if step.stage.name == "train" else self._evaluate(step, adapter)
        step.microbatches, self.transfers = result.microbatches, None
        return result

    def _wants(self, forecast: Forecast) -> bool:
        """Whether the options ask for such a training batch to be split. One of unknown need is measured first."""
        options = self._options
        is_unknown = forecast.predicted_bytes is None and options.loss_reduction != "mean"
        if options.on_oom == "split":
            return options.keep_batches or forecast.is_too_large or is_unknown
        return options.keep_batches or (forecast.is_hopeless and options.on_oom == "auto")

    def _train(self, step: Step, adapter: StepAdapter) -> Result:
        if self._training is None:
            self._training = TrainingSplitter(self._runner(step.stage, self._group), self._options, self._notices)
        rows = self._without_outlier(step, self._rows(step), is_for_splitting=True)
        forecast, keeps_batches, result = step.forecast, self._options.keep_batches, None
        if step.is_skipped:
            return adapter.skip(self._loop.module)
        if self._wants(forecast):
            is_sure = keeps_batches or forecast.is_too_large
            result = self._training.run(rows, adapter, is_hopeless=forecast.is_hopeless, is_sure=is_sure)
        if result is None:
            self._without_outlier(step, rows)
            with step.stage.running(step, step.forecast):
                return adapter.run_whole(step.facts.batch, step.stage.tracker.open_backward)
        if not keeps_batches:
            count = counted(result.microbatches, "micro-batch", "micro-batches")
            self._overflows.foresee(step, f"Trained it in {count}.")
        return result

    def _evaluate(self, step: Step, adapter: StepAdapter) -> Result:
        stage, signature = step.stage, step.facts.signature
        assert signature is not None
        if stage not in self._evaluations:
            self._evaluations[stage] = EvaluationSplitter(self._runner(stage, None), self._options, self._notices)
        rows = self._rows(step) if step.forecast.is_too_large else None
        if rows is not None and (result := self._evaluations[stage].run(rows, adapter)) is not None:
            return result
        with stage.running(step, step.forecast):
            return self._evaluations[stage].run_whole(step.facts.batch, signature, adapter)

    def _runner(self, stage: Stage, group: RankGroup | None) -> Runner:
        loop = self._loop
        return Runner(loop, stage, Strategy(loop, group), self._notices, is_timed=not self._options.is_repeatable)

    def _rows(self, step: Step) -> Rows | None:
        batch, signature, measurer = step.facts.batch, step.facts.signature, self._measurer
        if signature is None:
            return None
        if any(tensor.grad_fn is not None for tensor in tensors_in(batch)):
            tell_whole(self._notices, "the batch comes out of trained layers, which its micro-batches could not train")
            return None
        if any(map(is_lazy, self._loop.module.parameters())):
            tell_whole(self._notices, "a lazy layer has yet to make its parameters", is_for_now=True)
            return None
        try:
            with step.stage.tracker.meter.unwatched():
                if measurer.split_fn is not None:
                    return UsersRows(batch, signature, measurer)
                reader = self.transfers.reader(batch, measurer.reader) if self.transfers else measurer.reader(batch)
                return Rows(batch, signature, measurer.examples(batch, reader), reader)
        except UnknownLayoutError as error:
            tell_whole(self._notices, str(error).splitlines()[0].rstrip("."))
            return None

    def _without_outlier(self, step: Step, rows: Rows | None, *, is_for_splitting: bool = False) -> Rows | None:
        """The rows that are left. With ``is_for_splitting``, it goes only if no micro-batch could hold it."""
        stage, may_skip = step.stage, self._options.on_unfit == "skip" and self._options.on_oom != "raise"
        if rows is None or not (step.forecast.is_hopeless and may_skip):
            return rows
        model, alone = stage.tracker.model, [Signature.holding([each], rows.signature.unit) for each in rows.examples]
        *others, row = sorted(rows.rows, key=lambda row: model.fit.batch_bytes(alone[row]))
        earlier = (model.fit.batch_bytes(seen.signature) / seen.signature.batch_size for seen in model.observations)
        usual_bytes = model.fit.batch_bytes(alone[others[-1]]) if others else median(earlier)
        # Without any rows there is no step, and so nothing to match the other ranks' collectives.
        can_go = not isinstance(rows, UsersRows) if others else self._loop.world_size == 1
        if not can_go or model.fit.batch_bytes(alone[row]) <= _OUTLIER_FACTOR * usual_bytes:
            return rows
        rest = rows.take(others, trims=True) if others else None
        if rest is not None:
            deciding = stage.forecast(alone[row] if is_for_splitting else rest.signature)
            if deciding.is_hopeless != is_for_splitting:  # It can be split off, or the rest would not fit either.
                return rows
        example = with_ids(rows.examples, step.facts.info.examples if step.facts.info else ())[row]
        outcome = f"Left out {name_of(row, example)}, which GPU and host cannot hold in its batch."
        self._overflows.foresee(step, outcome, (row,))
        self._skips.skip(example)
        step.left_out += 1
        if rest is None:
            step.is_skipped, step.forecast = True, Forecast()
            return None
        step.facts.batch, step.facts.as_given = rest.build(), None
        step.facts.signature = step.size = rest.signature
        step.forecast = stage.forecast(rest.signature, held_bytes=stage.tracker.held_bytes)
        return self._rows(step)


class EvaluationSplitter:
    """Splits the batches of one evaluation loader, with no trial runs.

    A batch that runs whole shows what the step does. The next may be split if that one sent no collective, edited
    nothing, and gave only outputs whose merging is not a guess: rows, and a loss whose reduction the user has given.
    Micro-batches keep the batch's padding, so a model that sees it gives the same outputs.
    """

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
        with self._runner.planner.calls.measuring(signature):
            result, size = adapter.run(batch, lambda _: None), signature.batch_size
        has_sent, edits = counts != collective_count(), finder.since(before)
        adapter.publish_logs([], lambda _: [1.0], size)
        values = adapter.values(result, size)
        losses = [name for name in values if adapter.follows_loss_reduction and self._is_loss(name, values[name])]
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
