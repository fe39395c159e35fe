"""Detects a leak: the memory held between steps keeps rising."""

from collections import deque
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from memguard.formats.incident import Incident

FIND_THE_LEAK = (
    "Look for tensors kept from step to step, such as a list of losses or outputs, or a metric that is never reset. "
    "Detach them, and move them to the CPU."
)
#: The share of the GPU from which one rise is reported by itself.
JUMP_SHARE = 0.02
RECENT_STEPS = 50
_RISE_SHARE = 0.002
_UNEVEN = 4  # Three rises are a leak, unless their gaps or their sizes differ by more than this factor.


@dataclass(frozen=True)
class Rise:
    #: The number of batches before it.
    count: int
    size_bytes: int
    after_validation: bool = False


class LeakDetector:
    """``follow`` finds each lasting rise. The caller passes those that it cannot explain to ``add_rise``."""

    def __init__(self, settle_steps: int = 1) -> None:
        self.leaked_bytes = 0
        self.follows_batches = False
        self.rises: deque[Rise] = deque(maxlen=32)
        self._level_bytes = 0
        self._settling: deque[int] = deque(maxlen=settle_steps)
        #: The most that was held, the most that a step added, by how much the latest step passed that, and the part of
        #: the rises to come that such records explain.
        self._most_resting_bytes = self._most_step_bytes = self._grown_bytes = self._explained_bytes = 0
        self._recent: deque[int] = deque(maxlen=RECENT_STEPS)

    def follow(self, resting_bytes: int, step_bytes: int, capacity_bytes: int) -> int:
        """Take what a step found held and what it added. Return the rise that has now lasted ``settle_steps``, or 0.

        A loop keeps a step's outputs until the next, so what is held rises as the batches get longer. Such a rise comes
        straight after a step that needed as much more than any before, and sets ``follows_batches``.
        """
        if not self._recent:
            self._level_bytes = self._most_resting_bytes = resting_bytes
            self._most_step_bytes = step_bytes
        self._explained_bytes += max(min(resting_bytes - self._most_resting_bytes, self._grown_bytes), 0)
        self._grown_bytes = step_bytes - self._most_step_bytes
        self._most_resting_bytes = max(self._most_resting_bytes, resting_bytes)
        self._most_step_bytes = max(self._most_step_bytes, step_bytes)
        self._settling.append(resting_bytes)
        self._recent.append(resting_bytes)
        rise_bytes = min(self._settling) - self._level_bytes
        if rise_bytes >= _RISE_SHARE * capacity_bytes:
            self._level_bytes += rise_bytes
            self.follows_batches = self._explained_bytes >= 0.75 * rise_bytes
            self._explained_bytes = max(self._explained_bytes - rise_bytes, 0)
            return rise_bytes
        # A fall has to last longer: what is kept for one step comes and goes with the size of the batch.
        if -rise_bytes >= _RISE_SHARE * capacity_bytes and (fall_bytes := self._level_bytes - max(self._recent)) > 0:
            self._level_bytes -= fall_bytes
            self._most_resting_bytes, self._most_step_bytes, self._explained_bytes = resting_bytes, step_bytes, 0
            self.leaked_bytes = max(self.leaked_bytes - fall_bytes, 0)
            if not self.leaked_bytes:
                self.rises.clear()
        return 0

    def add_rise(self, rise: Rise, capacity_bytes: int) -> bool:
        """Return whether it is a jump with a cause of its own, and not one more step of a leak."""
        rises, is_jump = self.rises, rise.size_bytes >= JUMP_SHARE * capacity_bytes
        stands_out = is_jump and bool(rises) and rise.size_bytes > _UNEVEN * rises[-1].size_bytes
        if stands_out:  # It would distort the rate of the small rises before it.
            rises.clear()
        rises.append(rise)
        if self.leaked_bytes:
            self.leaked_bytes += rise.size_bytes
        elif len(rises) == 3:
            first, second, third = rises
            short, long = sorted((second.count - first.count, third.count - second.count))
            if long <= _UNEVEN * short and first.size_bytes <= _UNEVEN * max(second.size_bytes, third.size_bytes):
                self.leaked_bytes = sum(rise.size_bytes for rise in rises)
            else:
                rises.popleft()
        return stands_out or (is_jump and not self.leaked_bytes)

    def bytes_per_batch(self, count: int) -> float:
        """The leak's rate after ``count`` batches. 0 if there is none, or it has stopped."""
        if not self.leaked_bytes or len(self.rises) < 3:
            return 0.0
        first, *later = self.rises
        if count - later[-1].count >= RECENT_STEPS + _UNEVEN * (later[-1].count - later[-2].count):
            return 0.0
        return sum(rise.size_bytes for rise in later) / (later[-1].count - first.count)


def leaked_in_history(incident: Incident) -> int:
    """Run the detector over the failed stage's last steps. The run's own sees only training, and lags a few steps."""
    memory = incident.memory
    held = [(step.step, step.resting_bytes, step.peak_allocated_bytes) for step in incident.history]
    held.append((incident.step, memory.resting_bytes, memory.resting_bytes))
    if incident.stage == "train":
        # The first step has no optimizer state yet, and an accumulation may keep its batches.
        held = [min(group) for step, group in groupby(held, key=itemgetter(0)) if step] or [(0, 0, 0)]
    detector, levels = LeakDetector(), [level_bytes for _, level_bytes, _ in held]
    for count, (_, level_bytes, peak_bytes) in enumerate(held):
        rise_bytes = detector.follow(level_bytes, peak_bytes - level_bytes, memory.capacity_bytes)
        if rise_bytes and not detector.follows_batches:
            detector.add_rise(Rise(count, rise_bytes), memory.capacity_bytes)
    # Memory that goes up and down with the batches may set three records too.
    if min(levels[len(levels) // 2 :]) <= levels[0]:
        return 0
    return min(detector.leaked_bytes, levels[-1] - levels[0], memory.resting_bytes - incident.footprint.total_bytes)
