"""From measurements, in the sampler's units, to a plan."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memguard.batches.signature import Signature
from memguard.memory.bounds import IndexLimit
from memguard.memory.budget import Budget
from memguard.memory.model import Fit, Floats, MemoryModel, Observation, terms
from memguard.planning.buckets import Buckets
from memguard.planning.plan import COST_SCALE, UNLIMITED, Plan
from memguard.planning.proposal import Proposal, Reason

_YOUNG_STEPS = 6
_FAILURE_STEPS = 2000  # How long a bucket remembers a batch that did not fit.
_UNFIT_FACTOR = 1.3
_MOST_GROWTH = 32  # Times a measured batch. A term in the square of the batch size would not show in a far smaller one.
_ALIKE = 1.05  # Up to this many times the smallest peak, a step may show only what every step needs.
_BACKWARD_FACTOR = 1.5  # What an example is taken to need against its forward, until a step's peak shows it.
_LONG_JUMP = 3
_TIGHTER = 0.95  # An index cap that falls to less moves the plan, even if no usual batch reaches it.
_PAIR = 2.1  # Two examples, and enough to leave the band within which sizes stay.


@dataclass(frozen=True)
class PlanUpdate:
    plan: Plan
    reason: Reason
    #: Each bucket's batch size at its usual shape.
    before: tuple[int, ...]
    after: tuple[int, ...]


class Planner:
    """Sizes each bucket to the budget. The model sets the sizes, and a bucket's own measurements overrule it.

    ``most_bytes`` tells the largest need that can be met, by recomputing and the host, with so much room on the GPU.
    """

    def __init__(
        self,
        buckets: Buckets,
        plan: Plan,
        budget: Budget,
        *,
        sets_aside: bool = False,
        has_peers: bool = False,
        most_bytes: Callable[[float], float] = float,
    ) -> None:
        self.buckets = buckets
        self.plan = plan
        #: Of the step's peak, and of forward's less the gradients that it began with, which are given beside it.
        self.model, self._forward, self._gradient_bytes = MemoryModel(), MemoryModel(), 0
        #: Something happened that the plan should answer at once.
        self.is_urgent = False
        self.budget, self._finds_unfit, self._most_bytes = budget, sets_aside or has_peers, most_bytes
        self._pairs_unfit = has_peers and not sets_aside
        self._is_growing = not plan.ceiling.sets_batches
        self._steps = 0
        self.index_limit = IndexLimit()
        self._recent = [deque[Observation](maxlen=12) for _ in range(len(buckets))]
        self._failures: dict[int, tuple[int, Observation]] = {}
        self._over: set[int] = set()
        self._event = Reason.GROWING
        self._conditions = self._read_conditions()
        self._usual_terms = terms(1, *np.array(buckets.usual).T)

    @property
    def is_young(self) -> bool:
        """Too little is measured to resize any bucket but those that were."""
        return self._steps < _YOUNG_STEPS

    def observe(
        self, shape: Signature, step_bytes: int, *, rough: bool = False, oom: bool = False, is_opening: bool = False
    ) -> None:
        """Learn what a drawn batch needed above resting memory. For one that was split, that is an estimate."""
        self._steps += 1
        if rough and not is_opening:  # An estimate under every measurement would pass for what every step needs.
            step_bytes = max(step_bytes, self.model.least_bytes)
        shifts = self.model.shifts
        self.model.observe(shape, step_bytes, 0, rough=rough, is_opening=is_opening)
        if self.model.shifts > shifts:
            self._forget_buckets()
            self.is_urgent = True

        bucket = self.buckets.index(shape.frames)
        observation = Observation(shape, step_bytes, rough)
        is_over = step_bytes > self.budget.room_bytes and shape.batch_size > 1
        if oom:
            self._failures[bucket] = (self._steps, observation)
        elif is_over or not rough:
            self._recent[bucket].append(observation)
        # A batch drawn under an earlier plan says nothing against this one.
        if is_over and shape.batch_size <= self.plan.batch_size(shape.frames, shape.tokens):
            self._over.add(bucket)
            self._event = min(self._event, Reason.OOM if oom else Reason.OVER_BUDGET)
            self.is_urgent = True

    def observe_forward(self, shape: Signature, forward_bytes: int, gradient_bytes: int) -> None:
        """Learn what forward needed above resting memory, of which ``gradient_bytes`` were there before it."""
        if self._is_growing:
            self._gradient_bytes = gradient_bytes or self._gradient_bytes
            self._forward.observe(shape, max(forward_bytes - gradient_bytes, 0), 0)

    def observe_elements(self, shape: Signature, elements: int) -> None:
        """Learn of a step's largest tensor. Batches that the user sized are the user's to keep indexable."""
        if self._is_growing and not self.plan.is_unfit(shape.frames, shape.tokens):  # Then the Dataset has cropped it.
            self.index_limit.observe(shape, elements)

    def propose(self, *, leads: bool = True) -> Proposal | None:
        """The sizes that this rank can hold. None until something is measured."""
        observations = self.model.observations
        if not observations:
            return None
        fit = self._fit()
        cost_bytes = np.maximum(self._usual_terms @ fit.slopes, 1 / COST_SCALE)
        largest_bytes = max(observation.step_bytes for observation in observations)
        room_bytes = self.budget.room_bytes
        is_growing = self._is_growing
        if is_growing and fit is self.model.fit:  # A long jump aims at half, so that the fit may be wrong by as much.
            tried_bytes = max(fit.batch_bytes(observation.signature) for observation in observations)
            aim_bytes = max((room_bytes - fit.constant_bytes) / 2, _LONG_JUMP * tried_bytes)
            room_bytes = min(room_bytes, int(fit.constant_bytes + aim_bytes))
        base_bytes = _ALIKE * min(observation.step_bytes for observation in observations)
        buckets = range(len(self.buckets))
        limit_bytes = np.array([self._limit_bytes(bucket, fit, room_bytes, base_bytes) for bucket in buckets])
        if limit_bytes[0] < _PAIR * cost_bytes[0] and self._should_try_a_pair(fit, cost_bytes[0]):
            limit_bytes[0] = _PAIR * cost_bytes[0]
        unlimited = np.inf * cost_bytes, np.inf * cost_bytes, np.inf
        reach_frames, reach_tokens, reach_size = self._reach(observations) if is_growing else unlimited

        is_trusted = (
            self._finds_unfit and sum(not observation.rough for observation in observations) >= 2 * _YOUNG_STEPS
        )
        # Neighbours come and go, so an example is unfit only if it would be with the GPU to itself.
        alone_bytes = self.budget.hard_room_bytes + self.budget.gpu.other_process_bytes - fit.constant_bytes
        return Proposal(
            sizes=limit_bytes / cost_bytes,
            slack=np.array([bucket not in self._over for bucket in buckets], dtype=np.float64),
            reach_frames=reach_frames,
            reach_tokens=reach_tokens,
            slopes=np.array(fit.slopes) if leads else np.full(6, np.inf),
            index_caps=np.array(self.index_limit.caps),
            reach_size=reach_size,
            unfit_bytes=-((1 if self._pairs_unfit else _UNFIT_FACTOR) + fit.margin) * self._most_bytes(alone_bytes)
            if is_trusted and alone_bytes > 0
            else -np.inf,
            margin=-fit.margin,
            measured_frames=-max(observation.signature.frames for observation in observations),
            measured_tokens=-max(observation.signature.tokens for observation in observations),
            reason=self._reason(is_growing and largest_bytes < 0.9 * self.budget.room_bytes),
        )

    def adopt(self, proposal: Proposal) -> PlanUpdate | None:
        """Move to the proposal that all ranks share, if it differs by more than noise."""
        self.is_urgent = False
        self._over.clear()
        old = self.plan
        new = replace(
            old,
            costs=tuple(round(slope * COST_SCALE) for slope in proposal.slopes),
            reach_frames=tuple(_whole(frames) for frames in proposal.reach_frames),
            reach_tokens=tuple(map(_whole, proposal.reach_tokens)) if np.isfinite(proposal.reach_tokens).any() else (),
            index_caps=tuple(map(_whole, proposal.index_caps))
            if np.isfinite(proposal.index_caps).any()
            else old.index_caps,
            reach_size=_whole(proposal.reach_size),
            unfit_bytes=_whole(-proposal.unfit_bytes),
            pairs_unfit=self._pairs_unfit,
            measured=(int(-proposal.measured_frames), int(-proposal.measured_tokens)),
        )
        wanted = replace(new, limit_bytes=self._limits(new, proposal.sizes))
        ratio = self._sizes(wanted) / self._sizes(old)
        # Sizes stay where they are within a band that is as wide as the model is unsure, so they do not oscillate.
        band = -proposal.margin / 2
        moves = (ratio < 1 - band * proposal.slack) | (ratio > 1.015 + band)
        is_capped = max(old.reach_frames) == UNLIMITED > max(new.reach_frames)
        is_capped |= bool((np.array(new.index_caps or np.inf) < _TIGHTER * np.array(old.index_caps or np.inf)).any())
        is_same_kind = new.knows_unfit == old.knows_unfit and len(new.reach_tokens) == len(old.reach_tokens)
        if not moves.any() and not is_capped and is_same_kind:
            return None
        held = self._sizes(
            replace(old, reach_frames=(UNLIMITED,) * len(self.buckets), reach_size=UNLIMITED, index_caps=())
        )
        holds = ~moves & (held <= self._sizes(old))
        self.plan = replace(new, limit_bytes=self._limits(new, np.where(holds, held, proposal.sizes)))
        self._event = Reason.GROWING
        if proposal.reason <= Reason.RESUMED:  # Else a slow drift goes on adding up until it is named.
            self._conditions = self._read_conditions()
        return PlanUpdate(self.plan, Reason(int(proposal.reason)), self.batch_sizes(old), self.batch_sizes(self.plan))

    def batch_sizes(self, plan: Plan) -> tuple[int, ...]:
        return tuple(self.buckets.within_constraint(plan.batch_size(*shape), shape[0]) for shape in self.buckets.usual)

    def state_dict(self) -> dict[str, Any]:
        recent = [row.to_row() for rows in self._recent for row in rows]
        failures = [[step, *row.to_row()] for step, row in self._failures.values()]
        return {
            "steps": self._steps,
            "model": self.model.state_dict(),
            "forward": [self._forward.state_dict(), self._gradient_bytes],
            "recent": recent,
            "failures": failures,
            "elements": self.index_limit.elements.to_rows(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps, self._event = state["steps"], Reason.RESUMED
        self.model.load_state_dict(state["model"])
        if "forward" in state:
            forward, self._gradient_bytes = state["forward"]
            self._forward.load_state_dict(forward)
        self.index_limit = IndexLimit(state.get("elements", ()))
        self._forget_buckets()
        for observation in map(Observation.from_row, state["recent"]):
            self._recent[self.buckets.index(observation.signature.frames)].append(observation)
        for step, *row in state["failures"]:
            observation = Observation.from_row(row)
            self._failures[self.buckets.index(observation.signature.frames)] = (step, observation)

    def _fit(self) -> Fit:
        """That of the step's peak, unless forward alone says that its batches would not fit.

        A small batch's step peaks where the gradients are made, which hides what its examples cost. Forward shows that.
        """
        peak = self.model.fit
        if not self._forward.has_usual_steps or not any((forward := self._forward.fit).slopes):
            return peak
        constant_bytes = forward.constant_bytes + self._gradient_bytes
        # No step's peak was less than its examples needed.
        shown = min(
            (seen.step_bytes - constant_bytes) / max(forward.batch_bytes(seen.signature), 1)
            for seen in self.model.observations
        )
        slopes = min(max(shown, 1), _BACKWARD_FACTOR) * np.array(forward.slopes)
        forward = replace(forward, constant_bytes=constant_bytes, slopes=tuple(slopes.tolist()))
        peak_costs, forward_costs = (self._usual_terms @ fit.slopes for fit in (peak, forward))
        peak_room, forward_room = (self.budget.room_bytes - fit.constant_bytes for fit in (peak, forward))
        is_hidden = peak_costs * forward_room < (1 - forward.margin) * forward_costs * peak_room
        return forward if is_hidden.any() else peak

    def _limit_bytes(self, bucket: int, fit: Fit, room_bytes: int, base_bytes: float) -> float:
        """``base_bytes`` is about the least that any step has needed."""
        own = list(self._recent[bucket])
        if bucket in self._failures and self._steps - self._failures[bucket][0] < _FAILURE_STEPS:
            own.append(self._failures[bucket][1])
        if not own and self.is_young and not self._is_growing:
            return np.inf  # Too early to take the user's batches away on a guess.
        limit_bytes = room_bytes / (1 + fit.margin) - fit.constant_bytes
        if usual := [observation for observation in own if not observation.rough]:
            # k times the batch needs at most k times the memory, whatever other buckets have done to the fit.
            proven = min(fit.batch_bytes(observation.signature) / observation.step_bytes for observation in usual)
            limit_bytes = max(limit_bytes, proven * room_bytes / (1.01 + fit.margin / len(usual)))
        for observation in own:
            # A small batch's miss is mostly in the constant, and says little about a full one.
            measured_bytes = observation.step_bytes - fit.constant_bytes
            batch_bytes = fit.batch_bytes(observation.signature)
            # Nor does one that hid under something else's peak, such as the gradients'.
            is_hidden = observation.step_bytes <= min(base_bytes, room_bytes) and batch_bytes < 0.8 * measured_bytes
            if measured_bytes > max(room_bytes - fit.constant_bytes, 0) / 2 and not is_hidden:
                scale = (0.995 * room_bytes - fit.constant_bytes) / measured_bytes
                limit_bytes = min(limit_bytes, batch_bytes * scale)
        return max(limit_bytes, 1.0)

    @property
    def _safe_bytes(self) -> float:
        """The most that a batch of an untried size may need at worst."""
        return 0.95 * self.budget.hard_room_bytes

    def _should_try_a_pair(self, fit: Fit, example_bytes: float) -> bool:
        """Whether to give the shortest bucket two examples against the fit, which only that can correct.

        Much of a step may be the same for any batch, such as autocast's copies of the weights.
        """
        has_room = fit.constant_bytes + example_bytes <= self.budget.room_bytes
        is_safe = fit.constant_bytes + _PAIR * example_bytes <= self._most_bytes(self._safe_bytes)
        return has_room and is_safe and self.model.knows_only_singles and not self.is_young

    def _reach(self, observations: list[Observation]) -> tuple[Floats, Floats, float]:
        """How large a batch can get without trusting the model: in frames and tokens for each bucket, and in examples.

        A batch that is at most k times a measured one in every term needs at most k times its memory. So k is held to
        what could be rescued.
        """
        measured = np.array([observation.to_row()[:4] for observation in observations], dtype=np.float64)
        step_bytes, usual = measured[:, 3], self._usual_terms
        # The same batch later in an accumulation has the gradients beside it.
        lacks = np.array([observation.is_opening and self.budget.accumulates for observation in observations])
        most_bytes = self._most_bytes(self._safe_bytes) - lacks * self.model.fixed_bytes
        vouched = terms(*measured[:, :3].T) * np.clip(most_bytes / step_bytes, 1.0, _MOST_GROWTH)[:, None]
        ratios = np.where(usual[:, None] > 0, vouched / np.maximum(usual[:, None], 1), np.inf).min(axis=2)
        sizes = np.ceil(ratios.max(axis=1))  # Rounded up, or a batch of one or two could never grow.
        _, _, tokens, _, products, _ = vouched[ratios.argmax(axis=1)].T
        reach_tokens = np.maximum(np.minimum(tokens, products / usual[:, 1]), sizes * usual[:, 2])
        return sizes * usual[:, 1], reach_tokens, float(np.ceil(vouched[:, 0].max()))

    def _sizes(self, plan: Plan) -> Floats:
        """Each bucket's batch size by memory alone, not rounded."""
        sizes = [
            min(
                limit_bytes * COST_SCALE / plan.cost(*shape),
                reach_frames / shape[0],
                plan.reach_size,
                plan.indexable_size(*shape),
            )
            for shape, limit_bytes, reach_frames in zip(
                self.buckets.usual, plan.limit_bytes, plan.reach_frames, strict=True
            )
        ]
        return np.maximum(sizes, 1e-3)

    def _limits(self, plan: Plan, sizes: Floats) -> tuple[int, ...]:
        shapes = self.buckets.usual
        return tuple(
            _whole(size * plan.cost(*shape) / COST_SCALE + 1) for size, shape in zip(sizes, shapes, strict=True)
        )

    def _forget_buckets(self) -> None:
        self._failures.clear()
        for recent in self._recent:
            recent.clear()

    def _read_conditions(self) -> dict[Reason, float]:
        """What the plan depends on besides the batches, as shares of the GPU."""
        budget = self.budget
        capacity_bytes, (foreign_bytes, resting_bytes) = budget.gpu.capacity_bytes, budget.taken_bytes
        return {
            Reason.OTHER_PROCESS: foreign_bytes / capacity_bytes,
            Reason.RESTING_MEMORY: resting_bytes / capacity_bytes,
            Reason.SHIFT: self.model.shifts,
            Reason.ALLOCATOR: budget.backoff,
        }

    def _reason(self, is_growing: bool) -> Reason:
        if self._steps < 2 * _YOUNG_STEPS or self._event == Reason.RESUMED:
            self._conditions = self._read_conditions()
        else:
            moved = {reason: abs(now - self._conditions[reason]) for reason, now in self._read_conditions().items()}
            if moved[reason := max(moved, key=moved.__getitem__)] > 0.015:
                return reason
        return self._event if is_growing or self._event != Reason.GROWING else Reason.REFINED


def _whole(value: float) -> int:
    return int(min(value, UNLIMITED))
