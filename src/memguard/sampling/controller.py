"""Deciding when to plan again, putting the new plan to all ranks, and checking that their samplers stay in step.

A plan acts only behind the batches that the DataLoader has asked for, which are 16 with 8 workers, and growth takes a
few plans in a row. So while batches grow, the DataLoader's prefetching is held back.
"""

import logging
import zlib
from collections.abc import Sequence
from operator import attrgetter
from statistics import mean

import numpy as np

from memguard.diagnostics.ledger import Ledger
from memguard.diagnostics.notices import Notices
from memguard.errors import MemGuardError
from memguard.formats.runlog import PlanEvent, SamplerEvent
from memguard.memory.model import Floats
from memguard.patches import Patches
from memguard.planning.cursor import BatchInfo, Cursor
from memguard.planning.plan import UNLIMITED
from memguard.planning.planner import Measurement, Planner, PlanUpdate, Proposal, Reason
from memguard.private.torch import hold_prefetching
from memguard.ranks import RankGroup
from memguard.sampling.channel import SamplerChannel
from memguard.units import format_bytes

_CALM_STEPS = 16  # Between plans, once they have settled.
# Prefetching is held until the batches of the last jump have been measured, which takes so many steps after the queue.
_MEASURING_STEPS, _MOST_HELD_STEPS = 4, 64
_MOVING_STEPS = 36
_TOLD_FACTOR = 1.2  # A smaller correction, after a batch that peaked over the budget, is only logged.
_NOTED_SHARE = 0.97
_SETTLED_STEPS, _WIDE_MARGIN = 150, 0.08
_FAR_STEPS = 7
_is_urgent = attrgetter("is_urgent")


class BatchSizeController:
    """Has the planners of a DataLoader's samplers plan when it is due, and sends the plans to the samplers.

    Ranks that share a stream all-reduce their proposed batch sizes, and take the minimum.
    """

    def __init__(
        self,
        channel: SamplerChannel,
        planners: Sequence[Planner],
        group: RankGroup | None,
        ledger: Ledger,
        notices: Notices,
        patches: Patches,
    ) -> None:
        #: One for each sampler. The run's log and tables follow the first.
        self.channel, self.planners, self.planner = channel, planners, planners[0]
        self._ledger, self._notices = ledger, notices
        self._steps = self._next_at = self._moved_at = 0
        self._cursor: Cursor | None = None
        self._has_noted_sizes = False
        core, cores = channel.core, channel.cores
        self._group = group if channel.is_shared else None
        self._end_check = _EndOfDataCheck(group, core.config.name) if group and not channel.is_shared else None
        if self._group is not None:
            # First, since ranks with different buckets would send messages of different sizes.
            checksum = zlib.crc32(repr([(each.plan, each.config.settings) for each in cores]).encode())
            _agreed_minimum(self._group, np.zeros(0), checksum, core.config.name)
        # Workers that each have a copy of the sampler all get a request, so that they fill their pools at once.
        self._held_batches = max(channel.location.workers, 1)
        self._is_holding = core.is_resized and not core.config.ceiling.sets_batches
        hold_prefetching(
            channel.location.loader, self._held_batches, lambda: self._is_holding and channel.is_fetching, patches.wrap
        )
        for index, each in enumerate(cores):
            channel.send(index, each.plan)
        constraint, plan = core.config.constraint_fields, core.plan.to_dict()
        notices.log.write(SamplerEvent(core.config.name, core.buckets, plan, constraint, len(cores)))

    @property
    def is_moving(self) -> bool:
        """Whether batches from a new plan may still be arriving."""
        return self._steps - self._moved_at < _MOVING_STEPS

    def after_batch(self, info: BatchInfo, *, is_last: bool) -> None:
        """Every rank calls this once for each of its batches, whatever became of it: it may send a collective."""
        self._steps, self._cursor = self._steps + 1, info.cursor
        if self._end_check is not None:
            self._end_check.check(is_near_end=info.is_ending, is_at_end=is_last or self.channel.position.is_at_end)
        # With peers, the step of each agreement was fixed at the last. Until then, batches are rescued as they come.
        if self._steps >= self._next_at or (self._group is None and any(map(_is_urgent, self.planners))):
            self.replan()

    def note_end_of_data(self) -> None:
        if self._end_check is not None:
            self._end_check.check_was_agreed()

    def observe(self, info: BatchInfo, measured: Measurement) -> None:
        """Teach this rank's planners what a batch needed.

        Zipped samplers each learn of the whole batch if theirs are merged into it. Otherwise they share its memory as
        their ceilings share its examples, or equally, and each learns what the step would have needed if all had gone
        as far past their share as it did.
        """
        draws, cores = info.draws, self.channel.cores
        if len(draws) == 1 or all(cores[draw.sampler].steering.is_merged for draw in draws):
            for draw in draws:
                self.planners[draw.sampler].observe(info.shape, measured)
            return
        shares = np.array([cores[draw.sampler].allowed_size(draw.shape.frames) for draw in draws], float)
        shares = np.ones(len(draws)) if shares.max() >= UNLIMITED // max(info.frames) else shares
        for draw, share in zip(draws, shares / shares.sum(), strict=True):
            scale = draw.shape.batch_size / info.shape.batch_size / share
            self.planners[draw.sampler].observe(draw.shape, measured.times(scale))

    def replan(self) -> None:
        for index, planner in enumerate(self.planners):
            self._replan(index, planner)
        may_grow = (each.may_grow(self._held_batches + _MEASURING_STEPS) for each in self.planners)
        self._is_holding = self._is_holding and self._steps < _MOST_HELD_STEPS and any(may_grow)
        with self._notices.best_effort("planning"):
            if self.is_moving:
                self._note_smaller_batches()
            self._warn_of_wide_margin()
        # A new plan's batches come after all that were prefetched, however many, and need an answer soon.
        self._next_at = self._steps + min(max((self._steps - self._moved_at) // 4, 1), _CALM_STEPS)

    def _replan(self, index: int, planner: Planner) -> None:
        core, buckets = self.channel.cores[index], len(planner.buckets)
        proposal, step = None, core.next_step
        with self._notices.best_effort("planning"):
            proposal = planner.propose(leads=self._leads)
        proposal = proposal if core.is_resized else None
        if self._group is not None:
            own = np.full(Proposal.length(buckets), np.inf) if proposal is None else proposal.to_array()
            checksum = self._cursor.fingerprint if self._cursor else 0
            agreed = _agreed_minimum(self._group, np.append(own, -step), checksum, core.config.name)
            # The plan starts at the first step that no rank has drawn yet.
            proposal, step = Proposal.from_array(agreed[:-1], buckets), int(-agreed[-1])
        with self._notices.best_effort("planning"):  # All ranks adopt the same proposal, so all fail or none.
            if proposal is not None and np.isfinite(proposal.slopes).all() and (update := planner.adopt(proposal)):
                self.channel.send(index, update.plan, step)
                self._moved_at = self._steps if update.after != update.before else self._moved_at
                self._announce(index, update)

    @property
    def _leads(self) -> bool:
        return self._group is None or self._notices.rank == 0

    def _warn_of_wide_margin(self) -> None:
        is_due = 0 <= self._steps - _SETTLED_STEPS < _CALM_STEPS
        if is_due and (margin := max(each.model.margin for each in self.planners)) > _WIDE_MARGIN:
            self._notices.notice(
                "wide_margin",
                f"the sampler's lengths predict memory loosely, so batches are packed {margin:.0%} under the budget.",
                "If the model counts other tokens than the sampler does, give it tokens_fn or tokens.",
                once=True,
                by_all_ranks=True,
            )

    def _note_smaller_batches(self) -> None:
        for core, planner in zip(self.channel.cores, self.planners, strict=True):
            if self._has_noted_sizes or planner.is_young or not (core.is_resized and core.config.ceiling.sets_batches):
                continue
            allowed = [core.allowed_size(frames) for frames, _ in planner.buckets.usual]
            shares = [
                size / most
                for size, most in zip(planner.batch_sizes(planner.plan), allowed, strict=True)
                if most < UNLIMITED // planner.buckets.usual[-1][0]
            ]
            if shares and (share := mean(shares)) < _NOTED_SHARE:
                self._has_noted_sizes = True
                self._notices.notice(
                    "smaller_batches",
                    f"to fit in memory, batches are now {share:.0%} of the size that you set, so the effective batch "
                    "of each update is smaller.",
                    "To keep your batches and run them as micro-batches, pass keep_batches=True.",
                    by_all_ranks=True,
                )

    def _announce(self, index: int, update: PlanUpdate) -> None:
        notices, buckets = self._notices, self.planners[index].buckets
        moved = [bucket for bucket in range(len(buckets)) if update.before[bucket] != update.after[bucket]]
        if index == 0:
            plan, count = update.plan.to_dict(), self._ledger.stats.steps
            notices.log.write(PlanEvent(notices.step, update.reason.text, update.before, update.after, plan, count))
        self._ledger.stats.plan_changes += bool(moved)
        if not moved or update.reason >= Reason.GROWING or not self._leads:
            return
        changes = {bucket: abs(np.log(update.after[bucket] / update.before[bucket])) for bucket in moved}
        if update.reason is Reason.OVER_BUDGET and max(changes.values()) < np.log(_TOLD_FACTOR):
            return
        moved.sort(key=lambda bucket: -changes[bucket])
        sizes = ", ".join(f"{update.before[b]} -> {update.after[b]} ({buckets.label(b)})" for b in moved[:3])
        whose = f" of sampler {index + 1}" if self.planners[1:] else ""
        budget = format_bytes(self.planner.budget.target_bytes)
        notices.show(
            "plan",
            f"resized {len(moved)} of {len(buckets)} buckets{whose} at step {notices.step}: {update.reason.text}.",
            f"Batch size {sizes}{', ...' * (len(moved) > 3)}; the budget is {budget}.",
            level=logging.INFO,
        )


def _agreed_minimum(group: RankGroup, values: Floats, checksum: int, sampler_name: str) -> Floats:
    """The minimum of each value over all ranks, whose ``checksum`` of their data must be the same."""
    message = group.minimum(np.append(values, [checksum, -checksum]))
    if message[-2] != -message[-1]:
        raise MemGuardError(
            f"The ranks' {sampler_name}s do not see the same data in the same order, so examples would be lost and "
            "others repeated. Give all ranks the same data, seed and arguments, and seed any generator given to "
            "cuts.shuffle() alike on all, as in random.Random(0). If each rank reads its own share, pass world_size=1 "
            "and rank=0."
        )
    return message[:-2]


class _EndOfDataCheck:
    """Ranks that each read their own data may run out at different steps, and DDP would then hang without a word."""

    def __init__(self, group: RankGroup, sampler_name: str) -> None:
        self._group, self._name = group, sampler_name
        self._wait_steps, self._is_midway = 0, False

    def check(self, *, is_near_end: bool, is_at_end: bool) -> None:
        """Call at every step. Ranks talk now and then, and at every step once one of them may be near its end."""
        self._is_midway = not is_at_end
        if self._wait_steps:
            self._wait_steps -= 1
            return
        flags = np.array([not is_near_end, not is_at_end, is_at_end], float)
        none_near, none_at_end, all_at_end = self._group.minimum(flags)
        self._wait_steps = _FAR_STEPS if none_near else 0
        if not none_at_end and not all_at_end:
            raise self._uneven()

    def check_was_agreed(self) -> None:
        """Call when the data end. If that was not seen a step ahead, the other ranks are already in their next."""
        if self._is_midway:
            raise self._uneven()

    def _uneven(self) -> MemGuardError:
        return MemGuardError(
            f"One rank's {self._name} is out of data while others have more, and DDP would hang. With batch sizes "
            "that follow memory, equal shares do not take equal steps. Give every rank all the data and leave "
            "world_size and rank out; or repeat each share endlessly, and stop at a number of steps."
        )
