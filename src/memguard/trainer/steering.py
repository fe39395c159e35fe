"""Deciding when to plan again, and putting the new plan to all ranks."""

import zlib
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from memguard.memory.budget import Budget
from memguard.planning.plan import UNLIMITED
from memguard.planning.planner import PlanChange, Planner
from memguard.planning.proposal import Proposal, Reason
from memguard.sampling.cursor import Cursor
from memguard.sampling.stream import BatchInfo
from memguard.trainer.agreement import Agreement, FinishLine
from memguard.trainer.context import Context
from memguard.trainer.link import Link
from memguard.units import format_bytes

_BUSY_STEPS, _CALM_STEPS = 2, 16  # Between plans, while they move and once they have settled.
_BUSY_FOR = 12
_SETTLED_STEPS, _WIDE_MARGIN = 150, 0.08


class Steering:
    def __init__(
        self,
        context: Context,
        link: Link,
        budget: Budget,
        state: dict[str, Any] | None,
        *,
        is_reload: bool,
        can_split: Callable[[], bool],
    ) -> None:
        self.link = link
        self._context, self._budget = context, budget
        self._steps = self._next_at = self._moved_at = 0
        self._cursor: Cursor | None = None
        feed = link.feed
        takes_plan = link.begin(state and state["link"], is_reload=is_reload)
        if not context.options.set_aside:  # A frozen or a saved plan may do so.
            feed.schedule(replace(feed.plan, unfit_bytes=UNLIMITED))
        self.planner = Planner(
            feed.buckets, feed.plan, budget, sets_aside=context.options.set_aside, can_split=can_split
        )

        self._agreement = self._finish_line = None
        if link.is_shared and context.journal.world_size > 1:
            self._agreement = Agreement(feed.config.name)
            # First, since ranks with different buckets would send messages of different sizes.
            self._agreement.least(np.zeros(0), zlib.crc32(repr((feed.plan, feed.config.settings)).encode()))
        elif context.journal.world_size > 1:
            self._finish_line = FinishLine(feed.config.name)
        link.send(feed.plan)
        context.frames_per_second = feed.config.frames_per_second
        context.journal.log.write(
            "sampler", name=feed.config.name, buckets=asdict(feed.buckets), plan=feed.plan.to_dict()
        )
        if state is not None and takes_plan:
            self.planner.load_state_dict(state["planner"])
            self._replan()

    @property
    def is_moving(self) -> bool:
        """Whether batches from a new plan may still be arriving."""
        return self._steps - self._moved_at < 3 * _BUSY_FOR

    def observe(self, draw: BatchInfo, step_bytes: int | None, fixed_bytes: int, *, rough: bool, oom: bool) -> None:
        """``step_bytes`` is None for a batch that says nothing about its bucket."""
        self._steps, self._cursor = self._steps + 1, draw.cursor
        self.planner.model.fixed_bytes = fixed_bytes
        if self._finish_line is not None:
            # With limit_train_batches, Lightning does not look ahead for the last batch.
            is_there = self._context.trainer.is_last_batch or self.link.place.is_at_end
            self._finish_line.check(is_near=draw.is_ending, is_there=is_there)
        if self._steps == _SETTLED_STEPS and (margin := self.planner.model.margin) > _WIDE_MARGIN:
            self._context.journal.notice(
                "wide_margin",
                f"the sampler's lengths predict memory loosely, so batches are packed {margin:.0%} under the budget.",
                "If the model counts other tokens than the sampler does, give it tokens_fn or tokens.",
                by_all_ranks=True,
            )
        if step_bytes is not None:
            self.planner.observe(draw.shape, step_bytes, rough=rough, oom=oom)
        # With peers, the step of each agreement was fixed at the last. Until then, batches are split as they come.
        if self._steps >= self._next_at or (self.planner.is_urgent and self._agreement is None):
            self._replan()

    def note_end_of_data(self) -> None:
        self.link.place.mark_over()
        if self._finish_line is not None:
            self._finish_line.check_was_agreed()

    def state_dict(self) -> dict[str, Any]:
        return {"link": self.link.place.state_dict(), "planner": self.planner.state_dict()}

    def _replan(self) -> None:
        feed, buckets = self.link.feed, len(self.planner.buckets)
        proposal = None if feed.config.frozen else self.planner.propose(leads=self._agreement is None or self._leads)
        step = feed.next_step
        if self._agreement is not None:
            wish = np.full(Proposal.length(buckets), np.inf) if proposal is None else proposal.to_array()
            agreed = self._agreement.least(np.append(wish, -step), self._cursor.fingerprint if self._cursor else 0)
            # The plan starts at the first step that no rank has drawn yet.
            proposal, step = Proposal.from_array(agreed[:-1], buckets), int(-agreed[-1])
        if proposal is not None and np.isfinite(proposal.slopes).all() and (change := self.planner.adopt(proposal)):
            self.link.send(change.plan, step)
            self._moved_at = self._steps if change.after != change.before else self._moved_at
            self._announce(change)
        self._next_at = self._steps + (_BUSY_STEPS if self._steps - self._moved_at < _BUSY_FOR else _CALM_STEPS)

    @property
    def _leads(self) -> bool:
        return self._context.journal.rank == 0

    def _announce(self, change: PlanChange) -> None:
        journal, buckets = self._context.journal, self.planner.buckets
        moved = [bucket for bucket in range(len(buckets)) if change.before[bucket] != change.after[bucket]]
        journal.log.write(
            "plan",
            count=self._context.ledger.stats.steps,
            step=journal.step,
            reason=change.reason.text,
            before=change.before,
            after=change.after,
            plan=change.plan.to_dict(),
        )
        self._context.ledger.stats.plan_changes += bool(moved)
        if not moved or change.reason >= Reason.GROWING or (self._agreement is not None and not self._leads):
            return
        moved.sort(key=lambda bucket: -abs(np.log(change.after[bucket] / change.before[bucket])))
        sizes = ", ".join(f"{change.before[b]} -> {change.after[b]} ({buckets.label(b)})" for b in moved[:3])
        journal.show(
            "plan",
            f"resized {len(moved)} of {len(buckets)} buckets at step {journal.step}: {change.reason.text}.",
            f"Batch size {sizes}{', ...' * (len(moved) > 3)}; the budget is {format_bytes(self._budget.target_bytes)}.",
        )
