"""Which steps come to splitting at all, and the last resort for a batch that GPU and host together cannot hold.

In training such a batch is split if that is exact. If not, and one outlier is the reason, it runs without that
example. Otherwise it runs as it is, and the run stops where it fails. Evaluation never leaves an example out.
"""

from statistics import median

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
from memguard.overflows import Overflows
from memguard.patches import Patches
from memguard.ranks import RankGroup
from memguard.rescue.forecast import Forecast
from memguard.splitting.evaluation import EvaluationSplitter
from memguard.splitting.microbatches import Rows, UsersRows
from memguard.splitting.runner import Runner
from memguard.splitting.step import Result, StepAdapter
from memguard.splitting.strategy import Strategy, needs_lockstep
from memguard.splitting.training import TrainingSplitter
from memguard.splitting.verdicts import tell_whole
from memguard.stage import Stage, Step
from memguard.units import counted

_OUTLIER_FACTOR = 2  # An outlier costs this many times as much as any other example of its batch.


class Splitter:
    """One for a run. ``prepare`` each step, and give to ``run`` those that it marks with ``may_split``."""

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
        self._is_asked = options.keep_batches or options.on_oom == "split"
        self._training: TrainingSplitter | None = None
        self._evaluations: dict[Stage, EvaluationSplitter] = {}
        self._group: RankGroup | None = None

    def prepare(self, step: Step) -> None:
        """Where the step can only be called once, this may replace ``step.facts.batch``, or set ``is_skipped``."""
        options, forecast, loop = self._options, step.forecast, self._loop
        if not (self._is_asked or forecast.is_hopeless):
            return
        if step.stage.name != "train":
            is_possible = step.facts.signature is not None and not loop.obstacle(step.stage.name)
            step.may_split = self._is_asked and is_possible and not is_sharded(loop.model)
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
        if rest is None:
            step.is_skipped, step.forecast = True, Forecast()
            return None
        step.facts.batch, step.facts.as_given = rest.build(), None
        step.facts.signature = step.size = rest.signature
        step.forecast = stage.forecast(rest.signature, held_bytes=stage.tracker.held_bytes)
        return self._rows(step)
