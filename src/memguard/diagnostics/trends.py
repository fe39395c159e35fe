"""Warning ahead: leaks, and each lasting jump in memory with its cause."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter, itemgetter, truediv

from memguard.batches.signature import Signature
from memguard.formats.incident import Incident
from memguard.formats.runlog import StepRecord
from memguard.units import format_bytes

FIND_THE_LEAK = (
    "Look for tensors kept from step to step, such as a list of losses or outputs, or a metric that is never reset. "
    "Detach them, and move them to the CPU."
)
_SETTLE_STEPS = 3  # A level is the least over this many steps, or over a round of accumulation, so blips do not count.
_WARM_UP_STEPS, _RECENT_STEPS, _REMEMBERED_SHAPES = 20, 50, 100
# Shares of the GPU: the least rise that counts, a leak that is told, a rise that is told by itself, and a large one.
_RISE_SHARE, _LEAK_SHARE, _JUMP_SHARE, _LARGE_SHARE = 0.002, 0.01, 0.02, 0.05
_UNEVEN = 4  # Three rises are a leak, unless their gaps or their sizes differ by more than this factor.
_FAR_LONGER = 1.5
_FOREIGN_HOLDERS = (
    ("outside_allocator", "memory outside the allocator", attrgetter("outside_bytes")),
    ("other_process", "other processes' memory", attrgetter("other_process_bytes")),
)


@dataclass(frozen=True)
class Finding:
    """What a notice says. docs/troubleshooting.md lists the kinds."""

    kind: str
    text: str
    remedy: str = ""


@dataclass(frozen=True)
class Rise:
    """A lasting rise of the memory that is held between steps."""

    #: The number of batches before it.
    count: int
    size_bytes: int
    after_validation: bool = False


class LeakDetector:
    """Follows the memory held between steps, and knows a leak by three rises that are alike.

    ``follow`` finds each lasting rise. The caller passes those that it cannot explain to ``add_rise``.
    """

    def __init__(self, settle_steps: int = 1) -> None:
        self.leaked_bytes = 0
        self.follows_batches = False
        self.rises: deque[Rise] = deque(maxlen=32)
        self.level_bytes = 0
        self._settling: deque[int] = deque(maxlen=settle_steps)
        #: The most that was held, the most that a step added, by how much the latest step passed that, and the part of
        #: the rises to come that such records explain.
        self._most_resting_bytes = self._most_step_bytes = self._grown_bytes = self._explained_bytes = 0
        self._recent: deque[int] = deque(maxlen=_RECENT_STEPS)

    def follow(self, resting_bytes: int, step_bytes: int, capacity_bytes: int) -> int:
        """Take what a step found held and what it added. Return the rise that has now lasted ``settle_steps``, or 0.

        A loop keeps a step's outputs until the next, so what is held rises as the batches get longer. Such a rise comes
        straight after a step that needed as much more than any before, and sets ``follows_batches``.
        """
        if not self._recent:
            self.level_bytes = self._most_resting_bytes = resting_bytes
            self._most_step_bytes = step_bytes
        self._explained_bytes += max(min(resting_bytes - self._most_resting_bytes, self._grown_bytes), 0)
        self._grown_bytes = step_bytes - self._most_step_bytes
        self._most_resting_bytes = max(self._most_resting_bytes, resting_bytes)
        self._most_step_bytes = max(self._most_step_bytes, step_bytes)
        self._settling.append(resting_bytes)
        self._recent.append(resting_bytes)
        rise_bytes = min(self._settling) - self.level_bytes
        if rise_bytes >= _RISE_SHARE * capacity_bytes:
            self.level_bytes += rise_bytes
            self.follows_batches = self._explained_bytes >= 0.75 * rise_bytes
            self._explained_bytes = max(self._explained_bytes - rise_bytes, 0)
            return rise_bytes
        # A fall has to last longer: what is kept for one step comes and goes with the size of the batch.
        if -rise_bytes >= _RISE_SHARE * capacity_bytes and (fall_bytes := self.level_bytes - max(self._recent)) > 0:
            self.level_bytes -= fall_bytes
            self._most_resting_bytes, self._most_step_bytes, self._explained_bytes = resting_bytes, step_bytes, 0
            self.leaked_bytes = max(self.leaked_bytes - fall_bytes, 0)
            if not self.leaked_bytes:
                self.rises.clear()
        return 0

    def add_rise(self, rise: Rise, capacity_bytes: int) -> bool:
        """Return whether it is a jump with a cause of its own, and not one more step of a leak."""
        rises, is_jump = self.rises, rise.size_bytes >= _JUMP_SHARE * capacity_bytes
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
        if count - later[-1].count >= _RECENT_STEPS + _UNEVEN * (later[-1].count - later[-2].count):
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


class Trends:
    """Watches a run's steps. ``static_bytes`` tells what the weights and the optimizer's state hold now."""

    def __init__(self, static_bytes: Callable[[], int], accumulation: int = 1) -> None:
        self._static_bytes, self._accumulation = static_bytes, accumulation
        self._count = 0
        self._window: deque[StepRecord] = deque(maxlen=_SETTLE_STEPS + accumulation - 1)
        self._validations: deque[int] = deque(maxlen=_SETTLE_STEPS + accumulation)
        self._foreign_levels: dict[str, int] = {}
        self._needs: deque[int] = deque(maxlen=_RECENT_STEPS)
        self._known_static_bytes = self._warned_bytes = 0
        self._leaks, self._peaks = LeakDetector(_SETTLE_STEPS + accumulation - 1), _Peaks()

    @property
    def leaked_bytes(self) -> int:
        """What has built up between steps and looks like a leak."""
        return self._leaks.leaked_bytes

    @property
    def leak_rate(self) -> float:
        """The bytes that a leak adds with each batch, and 0 once it has stopped."""
        return self._leaks.bytes_per_batch(self._window[-1].count) if self._window else 0.0

    @property
    def telling_bytes(self) -> float:
        """A step that finds this much held should be added at once, while ``static_bytes`` still tells of it."""
        return self._leaks.level_bytes + _RISE_SHARE * self._window[-1].capacity_bytes if self._window else 0.0

    def note_validation(self) -> None:
        self._validations.append(self._count)

    def add(self, record: StepRecord, *, is_resizing: bool = False) -> list[Finding]:
        """``is_resizing`` says that the sampler is changing the batches on purpose."""
        self._count += 1
        if self._count <= self._accumulation:  # The optimizer's state does not exist until after these.
            self._known_static_bytes = self._static_bytes()
            return []
        self._window.append(record)
        need_bytes = record.peak_allocated_bytes - record.resting_bytes
        self._needs.append(self._needs[-1] if record.was_rescued and self._needs else need_bytes)
        is_young = self._count <= _WARM_UP_STEPS + self._accumulation
        findings = list(self._peaks.findings(record, is_young=is_young, is_resizing=is_resizing))
        if rise_bytes := self._leaks.follow(record.resting_bytes, need_bytes, record.capacity_bytes):
            findings += self._resting_findings(rise_bytes, is_young=is_young)
        if len(self._window) == self._window.maxlen:
            findings += self._foreign_findings(record)
        return findings

    def _foreign_findings(self, record: StepRecord) -> Iterator[Finding]:
        levels = self._foreign_levels
        for kind, holder, held_by in _FOREIGN_HOLDERS:
            now = min(map(held_by, self._window))
            before = levels[kind] = min(levels.get(kind, now), now)
            if now - before >= _JUMP_SHARE * record.capacity_bytes:
                levels[kind] = now
                yield Finding(kind, f"{holder} rose by {format_bytes(now - before)} at step {self._window[0].step}.")

    def _resting_findings(self, rise_bytes: int, *, is_young: bool) -> Iterator[Finding]:
        first, capacity_bytes = self._window[0], self._window[-1].capacity_bytes
        after_validation = self._count - len(self._window) in self._validations
        static_bytes = min(self._static_bytes() - self._known_static_bytes, rise_bytes)
        self._known_static_bytes += static_bytes
        kept_bytes = rise_bytes - max(static_bytes, 0)

        rose = f"the memory held between steps rose by {format_bytes(rise_bytes)} at step {first.step}"
        # Mixed precision may skip the first updates, and the optimizer's state then comes late.
        if static_bytes >= _JUMP_SHARE * capacity_bytes and not is_young:
            yield Finding("parameters", f"{rose}: more weights are trained, and their optimizer state is new.")
        if kept_bytes < rise_bytes / 2 or self._leaks.follows_batches:
            return
        is_jump = self._leaks.add_rise(Rise(first.count, kept_bytes, after_validation), capacity_bytes)
        if self.leak_rate and self.leaked_bytes >= max(_LEAK_SHARE * capacity_bytes, 3 * self._warned_bytes):
            yield self._leak()
            self._warned_bytes = self.leaked_bytes
        elif is_jump and after_validation:
            yield Finding("validation", f"{rose}, after validation.", "Check what validation keeps on the GPU.")
        elif is_jump:
            yield Finding("held", f"{rose}: the model or the training loop now keeps more tensors.")

    def _leak(self) -> Finding:
        (_, *later), record = self._leaks.rises, self._window[-1]
        bytes_a_step = self.leak_rate * self._accumulation
        taken_bytes = record.outside_bytes + record.other_process_bytes + record.resting_bytes + max(self._needs)
        when = ", at each validation" if all(rise.after_validation for rise in later) else ""
        return Finding(
            "leak",
            f"a leak: the memory held between steps has risen by {format_bytes(self.leaked_bytes)}, about "
            f"{format_bytes(bytes_a_step)} a step{when}. In about "
            f"{max(record.capacity_bytes - taken_bytes, 0) / bytes_a_step:.0f} steps, today's batches will no longer "
            "fit.",
            "" if self._warned_bytes else FIND_THE_LEAK,
        )


class _Peaks:
    """The most that a step has needed, and the most that the allocator has held beyond all need."""

    def __init__(self) -> None:
        self._step_bytes = self._allocated_bytes = self._reserved_bytes = self._idle_bytes = 0
        self._frames = self._tokens = 0
        #: The largest of each term of the memory model, and the terms of the step that needed most.
        self._terms = self._peak_terms = [1.0] * 6
        #: The largest shapes so far, each with whether it ran whole.
        self._shapes: deque[tuple[Signature, bool]] = deque(maxlen=_REMEMBERED_SHAPES)
        self._steps_since_jump = 0
        self._may_be_mended = False

    def findings(self, record: StepRecord, *, is_young: bool, is_resizing: bool) -> Iterator[Finding]:
        self._steps_since_jump += 1
        frames, tokens = (record.signature.frames, record.signature.tokens) if record.signature else (0, 0)
        # A sampler changes how many examples a batch has, not how long they are.
        is_on_purpose = is_resizing and frames <= _FAR_LONGER * self._frames and tokens <= _FAR_LONGER * self._tokens
        self._frames, self._tokens = max(self._frames, frames), max(self._tokens, tokens)
        if not record.pieces and (jump := self._jump(record)):
            self._steps_since_jump = 0
            # A rescue has a notice of its own, and its peak on the GPU is not its need.
            if not (is_young or is_on_purpose or record.was_rescued):
                yield jump
        shape, is_whole = record.signature, not record.pieces
        if shape and not any(ran_whole >= is_whole and earlier.covers(shape) for earlier, ran_whole in self._shapes):
            self._shapes.append((shape, is_whole))

        self._allocated_bytes = max(self._allocated_bytes, record.peak_allocated_bytes)
        self._reserved_bytes = max(self._reserved_bytes, record.peak_reserved_bytes)
        idle_bytes = self._reserved_bytes - self._allocated_bytes
        rise_bytes = idle_bytes - self._idle_bytes
        # Larger batches, rescues, and the mending after a spill or a retry are expected to leave a larger cache.
        is_expected = is_young or record.was_rescued or self._steps_since_jump < (_WARM_UP_STEPS if is_resizing else 1)
        is_expected |= self._may_be_mended
        self._may_be_mended = record.retries > 0 or record.offloaded_bytes > 0
        if is_expected or rise_bytes < 0:
            self._idle_bytes = idle_bytes
        elif rise_bytes >= _LARGE_SHARE * record.capacity_bytes:
            self._idle_bytes = idle_bytes
            yield Finding(
                "cache",
                f"the allocator's cache grew by {format_bytes(rise_bytes)} by step {record.step}.",
                "nvidia-smi shows it as used, but no step needs more, and it is given back when memory is short.",
            )

    def _jump(self, record: StepRecord) -> Finding | None:
        before_bytes, step_bytes = self._step_bytes, record.batch_peak_bytes - record.resting_bytes
        self._step_bytes, rise_bytes = max(before_bytes, step_bytes), step_bytes - before_bytes
        shape, before_terms, peak_terms = record.signature, self._terms, self._peak_terms
        terms = [max(term, 1) for term in shape.terms] if shape else []
        if terms:
            self._terms = list(map(max, before_terms, terms))
            self._peak_terms = terms if rise_bytes > 0 else peak_terms
        # Shuffled batches break the record by a little now and then.
        if rise_bytes < min(
            max(before_bytes / 10, _JUMP_SHARE * record.capacity_bytes), _LARGE_SHARE * record.capacity_bytes
        ):
            return None
        rose = f"a step's need rose by {format_bytes(rise_bytes)} at step {record.step}"
        if shape is None:
            return Finding("new_shape", f"{rose}, perhaps with a new shape: the batch's layout is unknown.")
        # The model may not have learned the term that this shape sets a record in.
        by_record_bytes = before_bytes * max(map(truediv, self._terms, before_terms))
        explained_bytes = max(by_record_bytes, (record.predicted_bytes or 0) - record.resting_bytes)
        # It may also have learned a change in the training already. Memory grows no faster than the fastest term.
        explained_bytes = min(explained_bytes, before_bytes * max(map(truediv, terms, peak_terms)) or explained_bytes)
        larger_ran_whole = [is_whole for earlier, is_whole in self._shapes if earlier.covers(shape)]
        if any(larger_ran_whole) or explained_bytes < step_bytes - rise_bytes / 2:
            return Finding(
                "same_shape",
                f"{rose}, more than its shape ({shape}) explains.",
                "Look for layers unfrozen, or a rare branch of the model.",
            )
        return None if larger_ran_whole else Finding("new_shape", f"{rose}: a new shape, {shape}.")
