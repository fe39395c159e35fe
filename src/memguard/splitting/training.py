"""Splitting a training batch.

Each loss is looked at before its backward. If the verdict does not hold for it, the batch is taken back and a new
schedule is chosen.
"""

from torch import Tensor

from memguard.diagnostics.notices import Notices
from memguard.options import Options
from memguard.splitting.check import Verdict
from memguard.splitting.microbatches import Rows
from memguard.splitting.outline import Outliner
from memguard.splitting.runner import Runner, Schedule, StepChangedError
from memguard.splitting.step import CannotSplitError, Result, StepAdapter
from memguard.splitting.trials import Trials, batch_norm_in
from memguard.splitting.verdicts import Verdicts, tell_whole

_MOST_SCHEDULES = 3  # By the verdict in force, by one for the same outline, and by a new check.


class TrainingSplitter:
    """Splits the training batches of one run. Ranks in lockstep all go through it together."""

    def __init__(self, runner: Runner, options: Options, notices: Notices) -> None:
        self._runner, self._strategy, self._notices = runner, runner.strategy, notices
        self._verdicts = Verdicts(runner, options, notices)

    def run(self, rows: Rows | None, adapter: StepAdapter, *, is_hopeless: bool, is_sure: bool) -> Result | None:
        """None if the batch is to run whole. Unless it ``is_sure`` to be split, it is first measured."""
        may_split = self._verdicts.begin_batch(is_hopeless=is_hopeless) and rows is not None
        if self._strategy.on_any_rank(not may_split) or rows is None:
            return None
        adapter.prepare()
        self._strategy.begin_batch()
        rows.least_rows = 1 + (batch_norm_in(self._runner.loop.module) is not None)
        for _ in range(_MOST_SCHEDULES if is_sure or self._is_too_large(rows, adapter) else 0):
            if (schedule := self._schedule(rows, adapter)) is None:
                break
            try:
                return self._run(schedule, adapter)
            except StepChangedError:
                continue
            except CannotSplitError as error:  # Such as a metric that is synced now and then. The verdict stands.
                tell_whole(self._notices, str(error), is_for_now=True)
                break
        return None

    def _is_too_large(self, rows: Rows, adapter: StepAdapter) -> bool:
        """By trial runs in the step's own precision."""
        runner, sample = self._runner, rows.sample()
        try:
            trials = Trials(runner, adapter, rows, keeps_autocast=True)
            for part in (*rows.halves(sample, trims=False), sample):
                trials.run(part)
        except CannotSplitError:
            return False
        tracker = runner.stage.tracker
        return runner.reach.step_bytes(rows.signature) > tracker.budget.hard_room_bytes - tracker.held_bytes

    def _schedule(self, rows: Rows, adapter: StepAdapter) -> Schedule | None:
        runner, verdicts = self._runner, self._verdicts
        parts = runner.cut(rows, trims=verdicts.trims) if runner.knows_sizes else None
        is_fastest_whole = len(rows.rows) < 2 or (parts is not None and len(parts) == 1)
        is_due = not is_fastest_whole and verdicts.is_due(rows, parts)
        if self._strategy.on_any_rank(is_due):
            verdicts.check(rows, adapter, is_due=is_due)
            parts = None
        verdict = Verdict(("sum",)) if is_fastest_whole else verdicts.usable
        parts = (rows,) if is_fastest_whole or verdict is None else parts or runner.cut(rows, trims=verdict.trims)
        count, is_refused = self._strategy.most(len(parts), verdict is None)
        if count == 1 or is_refused or verdict is None:
            return None
        return Schedule(rows, parts, verdict.reductions[0], verdict.values, fillers=count - len(parts))

    def _run(self, schedule: Schedule, adapter: StepAdapter) -> Result:
        verdicts, is_split = self._verdicts, len(schedule.parts) > 1
        before, outliner = (
            self._runner.edits.snapshot(),
            Outliner(counts_tokens=str(schedule.reduction).startswith("token")),
        )

        def on_loss(loss: Tensor | None, weight: float, is_last: bool) -> None:
            outline = outliner.outline(loss, weight, is_last=is_last) if is_split and loss is not None else None
            has_changed = is_split and not verdicts.holds_for(outline, before, is_last=is_last)
            if self._strategy.on_any_rank(has_changed):
                raise StepChangedError

        try:
            result = self._runner.run(schedule, adapter, before, on_loss)
        except CannotSplitError:
            verdicts.warn_of_lasting_edit(before)
            raise
        if is_split:
            verdicts.tell()
        return result
