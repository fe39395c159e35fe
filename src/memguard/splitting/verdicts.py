"""What the gradient check has found in one run, when that stops holding, and telling the user.

1. ``keep_batches`` takes the fastest way that is exact: trimmed rows, else rows with their padding, else the whole
   batch. A way that has been ruled out stays so. ``on_oom="split"`` takes trimmed rows, exact or not.
2. A new verdict takes a check of all of a batch's rows. Later it is confirmed on a sample, ever more rarely.
3. It holds only for losses with an outline that it has seen, while the step makes no edit, and for batches that
   differ in no way that the checked one did not.
"""

from collections.abc import Sequence
from dataclasses import replace

from memguard.diagnostics.notices import Notices
from memguard.options import Options
from memguard.rescue.state import State
from memguard.splitting.check import GradientCheck, Verdict
from memguard.splitting.microbatches import Microbatch, Rows
from memguard.splitting.outline import Outline
from memguard.splitting.reduction import REDUCTIONS, described, differ, weights_of
from memguard.splitting.runner import Runner
from memguard.splitting.step import StepAdapter
from memguard.splitting.trials import Trials, batch_norm_in

_FIRST_GAP, _LONGEST_GAP = 8, 128  # In batches.
_SEVERAL_TERMS = (
    "If the loss has several terms, sum each and divide it by a count from memguard.whole_batch(batch). To accept the "
    'error, pass on_oom="split".'
)


class Verdicts:
    """The verdict in force on one run's training step."""

    def __init__(self, runner: Runner, options: Options, notices: Notices) -> None:
        #: None while a new one is needed.
        self.current: Verdict | None = None
        self._runner, self._options, self._notices = runner, options, notices
        self._accepts_errors = options.on_oom == "split"
        self._by_outline: dict[Outline, Verdict] = {}
        self._trimming_fault: str | None = None
        self._is_ruled_out = False
        #: A check has covered the batch in hand.
        self._is_fresh = False
        self._batches = self._due_at = 0
        self._gap, self._deferred_gap = _FIRST_GAP, 1

    @property
    def usable(self) -> Verdict | None:
        """The current one, if batches may be split on its word."""
        verdict = self.current
        return verdict if verdict and verdict.reductions and (self._accepts_errors or not verdict.fault) else None

    @property
    def trims(self) -> bool:
        return self.usable.trims if self.usable else self._trimming_fault is None

    def begin_batch(self, *, is_hopeless: bool) -> bool:
        """Returns whether splitting it is worth a thought. One that cannot run whole always gets a check of its own."""
        self._batches, self._is_fresh = self._batches + 1, False
        is_waiting = self.current is not None and self.current.is_deferred and self._batches < self._due_at
        is_refused = self._is_ruled_out or is_waiting
        if is_hopeless and (is_refused or not (self._options.keep_batches or self._accepts_errors)):
            self.current = None
        return is_hopeless or not is_refused

    def is_due(self, rows: Rows, parts: Sequence[Microbatch] | None) -> bool:
        """Whether a check has to come before ``rows`` run as ``parts``."""
        if self._is_fresh:
            return False
        if (verdict := self.usable) is not None and parts:
            weights = [weights_of(reduction, rows, parts) for reduction in verdict.reductions[1:]]
            is_open = any(differ(each, weights_of(verdict.reductions[0], rows, parts), 1e-3) for each in weights)
            if is_open or (verdict.trims and not verdict.fault and not rows.padded_axes <= verdict.padded_axes):
                self.current = None
        return self.usable is None or (self._batches >= self._due_at and not self.usable.fault)

    def check(self, rows: Rows, adapter: StepAdapter, *, is_due: bool) -> None:
        """All ranks in lockstep call it, and those for which none ``is_due`` only match the others' calls."""
        runner, earlier, layer = self._runner, self.usable, batch_norm_in(self._runner.loop.module)
        batch_norm = layer and f"BatchNorm ({layer}) takes each micro-batch for a batch"
        if batch_norm and not self._accepts_errors:
            return self.adopt(Verdict(fault=batch_norm))
        if self._options.loss_reduction == "mean":  # The user's way to have no trial runs.
            return self.adopt(Verdict(("mean",), self._accepts_errors, batch_norm, padded_axes=rows.padded_axes))
        with Trials(runner, adapter, rows) as trials:
            if not is_due:
                return None
            check = GradientCheck(trials, rows, runner, accepts_errors=self._accepts_errors)
            if earlier is not None:
                again = check.verdict(earlier.reductions[:1], [earlier.trims], covers=False)
                if again.is_deferred or not again.fault:
                    return self._postpone()
                self._by_outline.clear()
            reduction, may_pad = self._options.loss_reduction, rows.can_keep_padding and not self._accepts_errors
            trimmings = ([False] if self._trimming_fault else [True, False]) if may_pad else [True]
            verdict = check.verdict(REDUCTIONS if reduction == "auto" else [reduction], trimmings, covers=True)
        self.adopt(replace(verdict, fault=f"{batch_norm}, {verdict.fault}") if layer and verdict.fault else verdict)
        if earlier is not None and (verdict.fault or not _is_alike(verdict, earlier)):
            headline = "warning: the gradient check finds that the step has changed."
            self._notices.notice("check_changed", headline, "Batches since the last check may have been approximate.")
        return None

    def adopt(self, verdict: Verdict) -> None:
        self.current, self._is_fresh = verdict, True
        if verdict.is_deferred:
            self._due_at = self._batches + self._deferred_gap
            self._deferred_gap = min(2 * self._deferred_gap, _LONGEST_GAP)
        else:
            self._postpone()
        if self.usable is None:
            self._is_ruled_out |= not verdict.is_deferred
            is_measured = bool(verdict.reductions) and not verdict.has_edit
            tell_whole(self._notices, str(verdict.fault), is_for_now=verdict.is_deferred, has_terms=is_measured)
        elif not verdict.fault:
            self._trimming_fault = self._trimming_fault or verdict.trimming_fault

    def holds_for(self, outline: Outline | None, before: State, *, is_last: bool) -> bool:
        """For one call of the step, which has no outline without a loss. If not, the verdict is replaced or dropped."""
        verdict, finder = self.usable, self._runner.edits
        assert verdict is not None
        edits = [] if verdict.fault else finder.since(before, only_lasting=not is_last)
        if outline is None:
            self.adopt(Verdict(fault="the step gave no loss", is_deferred=True))
        elif not self._is_fresh:
            self.current = None if edits else self._by_outline.get(outline)
        elif (edit := finder.unlike_cache(edits)) is not None:
            self.adopt(replace(verdict, fault=finder.described(edit), has_edit=True))
        else:
            finder.accept_as_scratch(edits)
            self._by_outline[outline] = verdict
        return _is_alike(self.usable, verdict)

    def warn_of_lasting_edit(self, before: State) -> None:
        """For a call that is being taken back. Parameters are too large to copy before each batch."""
        if (edit := next(before.edited_parameters(), None)) is not None:
            headline = f"warning: {self._runner.edits.described(edit)}, and for this one batch it does so twice."
            self._notices.notice("check_changed", headline)

    def tell(self) -> None:
        """How a batch has been split."""
        verdict = self.usable
        assert verdict is not None
        details = [f"The loss is {described(verdict.reductions[0])}."]
        if verdict.fault is not None:
            headline = f"warning: a split batch's gradient is approximate: {verdict.fault}."
            self._notices.notice("approximate", headline, *details, "If it is not, pass loss_reduction.", once=True)
            return
        if self._trimming_fault and not verdict.trims:
            details.append(f"Trimmed rows would be faster, but {self._trimming_fault}. The model sees its padding.")
        if verdict.rounded_error is not None:
            details.append(f"In 16 bits that cannot be checked closely: it was up to {verdict.rounded_error:.1%} off.")
        batches = "each batch" if self._options.keep_batches else "a batch that is too large"
        headline = f"{batches} runs as micro-batches of {'trimmed' if verdict.trims else 'untrimmed'} rows."
        is_shared = self._options.keep_batches
        self._notices.notice("split", headline, *details, once_for=verdict.trims, by_all_ranks=is_shared)

    def _postpone(self) -> None:
        self._due_at, self._gap = self._batches + self._gap, min(4 * self._gap, _LONGEST_GAP)


def tell_whole(notices: Notices, fault: str, *, is_for_now: bool = False, has_terms: bool = False) -> None:
    headline = f"{'this batch runs' if is_for_now else 'batches run'} whole, and not as micro-batches: {fault}."
    detail = "A whole batch that is too large for the GPU is recomputed, or uses the host."
    remedy = [_SEVERAL_TERMS] if has_terms else []
    notices.notice("whole", headline, detail, *remedy, once_for=is_for_now)


def _is_alike(verdict: Verdict | None, other: Verdict | None) -> bool:
    """Whether a schedule that was made by ``other`` is also one by ``verdict``."""
    return bool(verdict and other and other.reductions[0] in verdict.reductions and verdict.trims == other.trims)
