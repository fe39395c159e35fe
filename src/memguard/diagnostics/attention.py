"""cuDNN's attention kernel plans anew for each shape, which can take longer than the step itself."""

from contextlib import ExitStack

import torch

from memguard.diagnostics.notices import Notices
from memguard.diagnostics.pace import Pace, StepTimes

_TRIAL_STEPS = 12
_COSTLY_SHARE, _LEAST_GAIN = 0.1, 0.05
_FIX = "torch.backends.cuda.enable_cudnn_sdp(False)"


class AttentionTuner:
    """With ``is_on`` it times some steps with the kernel and some without, and keeps the faster. Else it advises."""

    def __init__(self, notices: Notices, undo: ExitStack, *, is_on: bool) -> None:
        self._notices, self._undo, self._is_on = notices, undo, is_on
        self._with_kernel, self._without = StepTimes(), StepTimes()
        self._is_done = False

    def add(self, seconds: float, work: int, pace: Pace) -> None:
        if self._is_done:
            return
        if self._with_kernel.count == _TRIAL_STEPS:
            self._without.add(seconds, work)
            if self._without.count == _TRIAL_STEPS:
                self._decide()
        elif not torch.backends.cuda.cudnn_sdp_enabled():
            self._is_done = True
        elif self._is_on:
            self._with_kernel.add(seconds, work)
            if self._with_kernel.count == _TRIAL_STEPS:
                self._undo.callback(torch.backends.cuda.enable_cudnn_sdp, True)
                torch.backends.cuda.enable_cudnn_sdp(False)
        elif pace.new_shapes.count >= _TRIAL_STEPS and (share := pace.share_lost_to_new_shapes()) > _COSTLY_SHARE:
            self._is_done = True
            self._notices.notice(
                "new_shapes",
                f"steps on a shape not seen before have cost {share:.0%} of the time so far.",
                f"The likely cause is cuDNN's attention kernel. Turn it off with {_FIX}, or pass tune_attention=True.",
                by_all_ranks=True,
            )

    def _decide(self) -> None:
        self._is_done = True
        gain = 1 - self._without.seconds / self._with_kernel.seconds_for(self._without)
        if gain < _LEAST_GAIN:
            torch.backends.cuda.enable_cudnn_sdp(True)
        else:
            headline = f"turned cuDNN's attention kernel off for this run: steps take {gain:.0%} less time without it."
            self._notices.notice("attention", headline, by_all_ranks=True)
