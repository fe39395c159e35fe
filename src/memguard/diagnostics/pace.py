"""What new shapes and allocator retries cost in time, and timing cuDNN's attention kernel, the usual reason."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

from memguard.diagnostics.notices import Notices

_FEW_STEPS, _ENOUGH_STEPS = 3, 12
# Shares of all steps' time.
_WORTH_TELLING, _COSTLY_SHARE = 0.03, 0.1
# Less is noise, or comes of a run's first steps, which are new shapes and also warm up and are watched.
_LEAST_SECONDS = 2.0
# Ratios of a step's time with the attention kernel to its time without.
_SLOWER, _FAR_SLOWER = 1.05, 1.3
_NEW_SHAPE, _RETRIED = "had a shape not seen before", "had allocator retries"


@dataclass
class _Times:
    """The sums for a straight line through some steps' seconds against their work."""

    count: int = 0
    seconds: float = 0.0
    work: int = 0
    work_squared: int = 0
    work_by_seconds: float = 0.0

    def add(self, seconds: float, work: int) -> None:
        self.count += 1
        self.seconds += seconds
        self.work += work
        self.work_squared += work * work
        self.work_by_seconds += work * seconds

    def seconds_for(self, work: int, count: int = 1) -> float:
        """How long ``count`` steps with so much work in all would take at the pace of these."""
        slope = self.seconds / self.work
        if spread := self.count * self.work_squared - self.work**2:
            # Part of a step's time is fixed, so half the work takes more than half as long.
            slope = min(max((self.count * self.work_by_seconds - self.work * self.seconds) / spread, 0), slope)
        return slope * work + (self.seconds - slope * self.work) * count / self.count


class Pace:
    """Compares steps by their time for the memory they use, which stands in for the work they do.

    A new shape often brings a retry with it, so each is measured among steps that are alike in the other.
    """

    def __init__(self) -> None:
        self.new_shapes, self._seconds = 0, 0.0
        #: By the trait that is measured, whether the steps had it, and whether they had the other.
        self._groups: dict[tuple[str, bool, bool], _Times] = defaultdict(_Times)

    def add(self, seconds: float, step_bytes: int, *, is_new_shape: bool, retried: bool) -> None:
        self._groups[_NEW_SHAPE, is_new_shape, retried].add(seconds, max(step_bytes, 1))
        self._groups[_RETRIED, retried, is_new_shape].add(seconds, max(step_bytes, 1))
        self.new_shapes += is_new_shape
        self._seconds += seconds

    def cost(self, trait: str) -> tuple[int, float, float]:
        """How many steps had ``trait``, the seconds that it cost each, and its share of all time: 0 unless known."""
        pairs = [(self._groups[trait, True, other], self._groups[trait, False, other]) for other in (False, True)]
        comparable = [(these, usual) for these, usual in pairs if usual.count >= _FEW_STEPS]
        count, compared = sum(these.count for these, _ in pairs), sum(these.count for these, _ in comparable)
        lost_seconds = sum(these.seconds - usual.seconds_for(these.work, these.count) for these, usual in comparable)
        each = lost_seconds / compared if compared >= _FEW_STEPS else 0.0
        return count, each, each * count / self._seconds if each * count >= _LEAST_SECONDS else 0.0

    def summary(self) -> list[str]:
        return [
            f"{count} steps {trait}: {each * 1000:+.1f} ms each, {share:+.0%} of step time."
            for trait in (_NEW_SHAPE, _RETRIED)
            for count, each, share in [self.cost(trait)]
            if share >= _WORTH_TELLING
        ]


class AttentionTuner:
    """Finds out whether cuDNN's attention kernel, which plans anew for each shape, slows the steps.

    With ``is_on``, steps with the kernel and without take turns, since a run's first steps warm up and grow, and the
    faster way stays. Otherwise it only advises. A kernel that the user turned off is left alone.
    """

    def __init__(self, notices: Notices, undo: ExitStack, *, is_on: bool) -> None:
        from torch.backends import cuda  # The commands use this file without torch.

        self._notices, self._undo, self._backend = notices, undo, cuda
        self.is_tuning, self._may_advise, self._has_switched = is_on, not is_on, False
        #: By the count of each step whose time is still to come.
        self._had_kernel: dict[int, bool] = {}
        self._with_kernel: list[tuple[float, int]] = []
        self._without = _Times()

    def end_step(self, count: int) -> None:
        """Call while ``is_tuning``."""
        has_kernel = self._backend.cudnn_sdp_enabled()
        if has_kernel and not self._has_switched:
            self._has_switched = True
            self._undo.callback(self._backend.enable_cudnn_sdp, True)
        is_better = self._is_kernel_better() if self._has_switched else False
        self._had_kernel[count], self.is_tuning = has_kernel, is_better is None
        self._backend.enable_cudnn_sdp(not has_kernel if is_better is None else is_better)

    def add(self, count: int, seconds: float, work: int, pace: Pace) -> None:
        """The time of a step that went as usual. The device tells it some steps after ``end_step``."""
        if (had_kernel := self._had_kernel.pop(count, None)) is True:
            self._with_kernel.append((seconds, work))
        elif had_kernel is False:
            self._without.add(seconds, work)
        elif self._may_advise and pace.new_shapes >= _ENOUGH_STEPS and self._backend.cudnn_sdp_enabled():
            self._advise(pace.cost(_NEW_SHAPE)[2])

    def _is_kernel_better(self) -> bool | None:
        """None while that cannot be told."""
        if (steps := min(len(self._with_kernel), self._without.count)) < _FEW_STEPS:
            return None
        ratios = sorted(seconds / self._without.seconds_for(work) for seconds, work in self._with_kernel)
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
            self._may_advise = False
            self._notices.notice(
                "new_shapes",
                f"steps on a shape not seen before have cost {share:.0%} of the time so far.",
                "The likely cause is cuDNN's attention kernel. Turn it off with "
                "torch.backends.cuda.enable_cudnn_sdp(False), or pass tune_attention=True.",
                by_all_ranks=True,
            )
