"""cuDNN's attention kernel plans anew for each shape, which can take longer than the step itself."""

from contextlib import ExitStack
from statistics import median

import torch

from memguard.diagnostics.notices import Notices
from memguard.diagnostics.pace import Pace, StepTimes

_FEW_STEPS, _ENOUGH_STEPS = 3, 12
#: Ratios of a step's time with the kernel to its time without.
_SLOWER, _FAR_SLOWER = 1.05, 1.3
_COSTLY_SHARE = 0.1


class AttentionTuner:
    """With ``is_on`` it times steps with the kernel and without, and keeps the faster. Else it only advises.

    The two take turns, since a run's first steps warm up and grow.
    """

    def __init__(self, notices: Notices, undo: ExitStack, *, is_on: bool) -> None:
        self._notices, self._undo, self._is_on = notices, undo, is_on
        #: By the count of each step whose time is still to come.
        self._had_kernel: dict[int, bool] = {}
        self._with_kernel: list[tuple[float, int]] = []
        self._without = StepTimes()
        self._has_switched = self._is_done = False

    def end_step(self, count: int) -> None:
        if self._is_done:
            return
        has_kernel = torch.backends.cuda.cudnn_sdp_enabled()
        if not has_kernel and not self._has_switched:
            self._is_done = True
        elif self._is_on:
            self._had_kernel[count] = has_kernel
            self._switch(has_kernel)

    def add(self, count: int, seconds: float, work: int, pace: Pace) -> None:
        """The time of a step that went as usual. The device tells it some steps after ``end_step``."""
        if count in self._had_kernel:
            if self._had_kernel.pop(count):
                self._with_kernel.append((seconds, work))
            else:
                self._without.add(seconds, work)
        elif not (self._is_done or self._is_on) and pace.new_shapes.count >= _ENOUGH_STEPS:
            self._advise(pace.share_lost_to_new_shapes())

    def _switch(self, has_kernel: bool) -> None:
        if not self._has_switched:
            self._has_switched = True
            self._undo.callback(torch.backends.cuda.enable_cudnn_sdp, True)
        is_better = self._is_kernel_better()
        self._is_done = is_better is not None
        torch.backends.cuda.enable_cudnn_sdp(not has_kernel if is_better is None else is_better)

    def _is_kernel_better(self) -> bool | None:
        """None while that cannot be told."""
        if (steps := min(len(self._with_kernel), self._without.count)) < _FEW_STEPS:
            return None
        ratios = sorted(seconds / self._without.seconds_at(work) for seconds, work in self._with_kernel)
        if ratios[0] < _FAR_SLOWER:
            if steps < _ENOUGH_STEPS:
                return None
            if median(ratios) < _SLOWER or ratios[len(ratios) // 4] < 1:
                return True
        gain = 1 - 1 / median(ratios)
        headline = f"turned cuDNN's attention kernel off for this run: steps take {gain:.0%} less time without it."
        self._notices.notice("attention", headline, by_all_ranks=True)
        return False

    def _advise(self, share: float) -> None:
        if share > _COSTLY_SHARE:
            self._is_done = True
            self._notices.notice(
                "new_shapes",
                f"steps on a shape not seen before have cost {share:.0%} of the time so far.",
                "The likely cause is cuDNN's attention kernel. Turn it off with "
                "torch.backends.cuda.enable_cudnn_sdp(False), or pass tune_attention=True.",
                by_all_ranks=True,
            )
