"""Warning ahead: leaks, and each lasting jump in memory with its cause."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter, truediv

from memguard.batches.signature import Signature
from memguard.diagnostics.leaks import FIND_THE_LEAK, JUMP_SHARE, RECENT_STEPS, LeakDetector, Rise
from memguard.formats.runlog import StepRecord
from memguard.units import format_bytes

_SETTLE_STEPS = 3  # A level is the least over this many steps, or over a round of accumulation, so blips do not count.
_WARM_UP_STEPS, _REMEMBERED_SHAPES = 20, 100
_LARGE_SHARE, _LEAK_SHARE = 0.05, 0.01  # Of the GPU.
_FAR_LONGER = 1.5
_outside_bytes, _other_process_bytes = attrgetter("outside_bytes"), attrgetter("other_process_bytes")


@dataclass(frozen=True)
class Finding:
    #: leak, validation, parameters, held, outside_allocator, other_process, new_shape, same_shape or cache.
    kind: str
    text: str
    remedy: str = ""


class Trends:
    """Watches a run's steps. ``static_bytes`` tells what the weights and the optimizer's state hold now."""

    def __init__(self, static_bytes: Callable[[], int], accumulation: int = 1) -> None:
        self._static_bytes = static_bytes
        self.restart(accumulation)

    def restart(self, accumulation: int) -> None:
        """Forget the steps so far. With another accumulation, other amounts are held between steps."""
        self._accumulation = accumulation
        self._count = 0
        self._window: deque[StepRecord] = deque(maxlen=_SETTLE_STEPS + accumulation - 1)
        self._validations: deque[int] = deque(maxlen=_SETTLE_STEPS + accumulation)
        self._foreign_levels: dict[str, int] = {}
        self._needs: deque[int] = deque(maxlen=RECENT_STEPS)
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
        for kind, holder, now in (
            ("outside_allocator", "memory outside the allocator", min(map(_outside_bytes, self._window))),
            ("other_process", "other processes' memory", min(map(_other_process_bytes, self._window))),
        ):
            before = levels[kind] = min(levels.get(kind, now), now)
            if now - before >= JUMP_SHARE * record.capacity_bytes:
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
        if static_bytes >= JUMP_SHARE * capacity_bytes and not is_young:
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
        self._follows_retry = False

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
        # Larger batches, rescues and the step after a retry are expected to leave a larger cache.
        is_expected = is_young or record.was_rescued or self._steps_since_jump < (_WARM_UP_STEPS if is_resizing else 1)
        is_expected, self._follows_retry = is_expected or self._follows_retry, record.retries > 0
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
            max(before_bytes / 10, JUMP_SHARE * record.capacity_bytes), _LARGE_SHARE * record.capacity_bytes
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
