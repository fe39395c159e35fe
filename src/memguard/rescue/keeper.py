"""Sizing the host reserve, and tidying it between steps.

1. A standing part is kept for steps that look usual. It follows the host's free RAM, and is given up for as long as
   it would only slow the run.
2. A watched step adds to it, up to ``host_bytes``. That is given back once a step has done without.
3. A tensor that was allocated in the reserve and outlives the step is brought back to the GPU, unless it is optimizer
   state for which there is no room.
"""

import time

from memguard.diagnostics.notices import Notices
from memguard.loop import Loop
from memguard.memory.footprint import parameters_of, static_tensors
from memguard.memory.host import free_host_bytes
from memguard.memory.meter import Meter
from memguard.memory.peaks import PeakTracker
from memguard.options import Options
from memguard.rescue.resident import ResidentState

# Shares of this rank's part of the free RAM.
_STANDING_SHARE, _MOST_SHARE = 1 / 8, 1 / 2
_HOST_CHECK_SECONDS = 5.0
_GROWTH_SHARE = 1 / 4  # Of the GPU: what the reserve grows by, beyond the request that failed.
# Of the room. One needless spill of a step this full ends the standing reserve. After that, a step past the second
# share may be watched.
_FULL, _FRAGILE = 0.9, 0.7
_SPILL_WINDOW = 256  # One such spill in so many steps costs a few percent. A second ends the standing reserve too.
_TRIAL_STEPS = 8
_STRANDED_SHARE = 1 / 4  # Of the GPU. Less than this stays cached anyway, in pages that are partly in use.
_FIRST_RETURN_STEPS = 128  # So many calm steps bring the standing reserve back. It doubles each time.


class ReserveKeeper:
    """Decides how large the reserve is. It is made with the training's ``tracker``, and methods take the step's."""

    def __init__(self, loop: Loop, options: Options, meter: Meter, tracker: PeakTracker, notices: Notices) -> None:
        self.state = ResidentState(loop, meter, tracker, notices)
        #: The most that the reserve may hold, and whether the step in hand was refused more.
        self.host_bytes, self.is_host_full = 0, False
        #: Room was kept free for libraries in the step in hand, which may be all that made it spill or fail.
        self.was_cramped = False
        self._loop, self._options, self._meter, self._notices = loop, options, meter, notices
        self._reserve, self._training = meter.reserve, tracker
        self._wants_host = options.on_oom != "raise" and options.offload != "never"
        #: The run gave up its standing reserve, since steps that fit spilled into it.
        self._is_near_the_top = False
        #: Near the top a step that fits may fail for want of one gap. The first few are watched, to find that out.
        self._is_fragile, self._on_trial_until = False, 0
        self._may_shrink_at, self._shrink_wait_seconds = 0.0, _HOST_CHECK_SECONDS
        #: The last needless spill of a step that fits, and the last two of steps for which recomputing was enough.
        self._spilled_at, self._rescues_spilled_at = -_SPILL_WINDOW, [-_SPILL_WINDOW] * 2
        self._calm_steps, self._return_steps = 0, _FIRST_RETURN_STEPS
        self._follow_the_host(tracker)

    @property
    def can_use_host(self) -> bool:
        return self._wants_host and self._reserve.obstacle is None

    @property
    def will_move_state_out(self) -> bool:
        return self.can_use_host and self.state.is_needed

    @property
    def needless_rescue_spills(self) -> int:
        """How many recomputed steps have lately used the host for want of one gap, up to two."""
        return sum(self._training.steps < step + _SPILL_WINDOW for step in self._rescues_spilled_at)

    def lacks_net(self, tracker: PeakTracker, predicted_bytes: int | None) -> bool:
        """Whether a step that looks usual has to be watched, since the standing reserve is not there to catch it."""
        if not self._is_fragile and tracker.steps > self._on_trial_until:
            return self._reserve.is_pinning
        return (predicted_bytes or 0) - tracker.resting_bytes > _FRAGILE * tracker.room_bytes

    # During a step.

    def grow(self, tracker: PeakTracker, request_bytes: int | None, tries: int) -> bool:
        """Opens the reserve for a request that failed, or else adds a pool. If its size is unknown, tries double it."""
        if self._reserve.open():
            return True
        if not self.can_use_host:
            return False
        self._measure_the_host()
        usable_bytes = tracker.usable_bytes
        step_bytes = int(_GROWTH_SHARE * usable_bytes)
        if tries < 3 and (request_bytes or 0) > self.host_bytes - self._reserve.size_bytes:
            self._reserve.shrink()  # A request must fit one pool, so empty ones are only in the way.
        wanted_bytes = request_bytes + step_bytes if request_bytes else step_bytes << tries
        size_bytes = min(wanted_bytes, self.host_bytes - self._reserve.size_bytes)
        is_possible = size_bytes > 0 and (request_bytes or 0) <= self.host_bytes + usable_bytes
        has_grown = is_possible and self._reserve.grow(size_bytes, min(request_bytes or 0, size_bytes))
        self.is_host_full |= not has_grown
        return has_grown

    def top_up(self, tracker: PeakTracker, free_bytes: int, *, least_bytes: int = 0) -> None:
        """Grows the reserve ahead of a failure until ``free_bytes`` of it are unused, by ``least_bytes`` or more."""
        reserve = self._reserve
        reserve.open()
        spilled_bytes = max(self._meter.read().allocated_bytes - tracker.usable_bytes, 0)
        missing_bytes = free_bytes - (reserve.size_bytes - reserve.resident_bytes - spilled_bytes)
        size_bytes = min(max(missing_bytes, least_bytes), self.host_bytes - reserve.size_bytes)
        if self.can_use_host and missing_bytes > 0 and size_bytes > 0:
            reserve.grow(size_bytes)

    def note_fragmentation(self) -> None:
        """A request has failed although there was room for it, which would end a usual step with no reserve."""
        self._is_fragile |= self._is_near_the_top and not self.was_cramped

    # Between steps.

    def settle(self, tracker: PeakTracker, *, has_used_host: bool) -> None:
        """After each step: tidy up what it left on the host, and follow the host's free RAM."""
        reserve, now = self._reserve, time.monotonic()
        if tracker.need_bytes > tracker.usable_bytes and tracker is self._training:
            self.move_state_out()
        if self._is_near_the_top and tracker is self._training:
            self._count_calm(is_calm=not (has_used_host or tracker.retries))
        if has_used_host:
            self._after_spill(tracker)
        elif reserve.size_bytes > reserve.standing_bytes + reserve.resident_bytes and now > self._may_shrink_at:
            # A tensor may hold a pool for a while or for good, and each try empties the cache.
            self._may_shrink_at = now + self._shrink_wait_seconds
            self._shrink_wait_seconds *= 2
            self.clear_spill()
            reserve.shrink()
        if reserve.is_pinning:
            reserve.take_up_standing()
            self._host_checked_at = float("-inf")
        if now > self._host_checked_at + _HOST_CHECK_SECONDS:
            self._follow_the_host(tracker)

    def move_state_out(self) -> None:
        if self.can_use_host:
            self.state.move_out(self.host_bytes)

    def clear_spill(self) -> None:
        """Bring back what was born on the host and lives on. The pools stay, in case the next step spills too."""
        module, optimizers = self._loop.model, self._loop.optimizers
        self._meter.release_cache()  # The allocator asks the reserve before it does so itself.
        self._meter.headroom.check()
        gradients = [parameter.grad for parameter in parameters_of(module, optimizers) if parameter.grad is not None]
        self._reserve.bring_back([*static_tensors(module, optimizers), *gradients])
        self._reserve.forget_use()
        self._meter.reset_peak()

    def give_up(self) -> None:
        """Gives back the whole reserve, the standing part too, until the next step has ended."""
        self._reserve.shrink(keeps_standing=False)
        self._host_checked_at = float("-inf")

    def close(self) -> None:
        if self._reserve.size_bytes > self._reserve.standing_bytes or self._reserve.was_used():
            with self._notices.best_effort("giving the host's memory back"):
                if self._meter.is_alive():
                    self.clear_spill()

    def _after_spill(self, tracker: PeakTracker) -> None:
        self.clear_spill()
        self._may_shrink_at, self._shrink_wait_seconds = 0.0, _HOST_CHECK_SECONDS
        need_bytes, room_bytes = tracker.need_bytes - tracker.resting_bytes, tracker.room_bytes
        if self._is_near_the_top and need_bytes <= room_bytes:
            self._reserve.shrink()  # Or the next step would spill for no other reason than that there is a pool.
        if not tracker.has_spilled_needlessly or self.was_cramped or not self._reserve.standing_bytes:
            return
        if self._is_cache_stuck(tracker.usable_bytes):  # So emptying it would not have made room.
            return
        if need_bytes > room_bytes:
            self._rescues_spilled_at = [self._rescues_spilled_at[1], self._training.steps]
            return
        last, self._spilled_at = self._spilled_at, self._training.steps
        if need_bytes > _FULL * room_bytes or self._spilled_at < last + _SPILL_WINDOW:
            self._is_near_the_top, self._is_fragile = True, not self._meter.has_expandable_segments
            self._on_trial_until = tracker.steps + _TRIAL_STEPS
            self._reserve.shrink(keeps_standing=False)
            self._notices.notice(
                "near_the_top",
                f"{self._notices.who}runs so near the top of the GPU that the host reserve slowed steps that fit.",
                "While that lasts, only watched steps have one. A step that needs far more than its shape suggests "
                "would end the run. Smaller batches avoid that.",
            )

    def _is_cache_stuck(self, usable_bytes: int) -> bool:
        """Whether the emptied cache still fills the GPU, as where a weight holds a segment from before the guard."""
        reading = self._meter.read()
        is_full = reading.reserved_bytes > _FULL * usable_bytes
        return is_full and reading.reserved_bytes - reading.allocated_bytes > _STRANDED_SHARE * usable_bytes

    def _count_calm(self, *, is_calm: bool) -> None:
        """A step is calm if the allocator never had to empty its cache, and so would have left a reserve alone."""
        self._calm_steps = self._calm_steps + 1 if is_calm else 0
        if self._calm_steps >= self._return_steps:
            self._is_near_the_top = self._is_fragile = False
            self._calm_steps, self._return_steps, self._host_checked_at = 0, 2 * self._return_steps, float("-inf")

    def _follow_the_host(self, tracker: PeakTracker) -> None:
        """The reserve is sized by the RAM that would be free without it, and yields when others need that."""
        reserve, self._host_checked_at = self._reserve, time.monotonic()
        if not self._wants_host:
            return
        if reserve.obstacle is not None:
            self.host_bytes = 0
            detail = "Blocks are still recomputed, but a step for which that is not enough ends the run."
            self._notices.notice("no_reserve", f"there is no host reserve: {reserve.obstacle}.", detail, once=True)
            return
        free_bytes = self._measure_the_host()
        most_bytes = min(tracker.usable_bytes // 2, self._meter.most_standing_bytes, self.host_bytes)
        wanted_bytes = int(min(most_bytes, _STANDING_SHARE * free_bytes))
        if self._is_near_the_top or reserve.is_pinning:
            return
        if reserve.standing_bytes > 3 * _STANDING_SHARE * free_bytes:
            reserve.shrink(keeps_standing=False)
        if not reserve.standing_bytes or wanted_bytes > 2 * reserve.standing_bytes:
            reserve.stand(wanted_bytes)

    def _measure_the_host(self) -> int:
        """Returns the RAM that would be free without the reserve."""
        free_bytes, given_bytes = free_host_bytes() + self._reserve.size_bytes, self._options.max_offload_bytes
        self.host_bytes = int(_MOST_SHARE * free_bytes) if given_bytes is None else min(given_bytes, free_bytes)
        return free_bytes
