"""From measurements, in the sampler's units, to a plan.

1. The memory model sets each bucket's batch size, and the bucket's own measurements overrule it.
2. A batch that is at most k times a measured one in every term needs at most k times its memory. A sampler without a
   ceiling grows by no more than keeps that within what can be rescued, whatever the model says. With little or no
   host to rescue it, the first few steps keep it within the budget, since they may have been light by chance.
3. Sizes stay where they are within a band that is as wide as the model is unsure, so that they do not oscillate.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from memguard.batches.signature import Signature
from memguard.memory.bounds import IndexLimit
from memguard.memory.budget import Budget
from memguard.memory.model import Fit, Floats, MemoryModel, Observation, terms
from memguard.planning.buckets import Buckets
from memguard.planning.plan import COST_SCALE, UNLIMITED, Plan

_YOUNG_STEPS = 6
_RESTING_STEPS = 32  # A plan that has stood for so long is worked out again only if what it rests on has changed.
_FAILURE_STEPS = 2000  # How long a bucket remembers a batch that did not fit.
_UNFIT_FACTOR = 1.3
_MOST_GROWTH = 32  # Times a measured batch. A term in the square of the batch size would not show in a far smaller one.
_JUMP = 1.08  # Sizes that grow by more, in the mean, may not be the last.
_ALIKE = 1.05  # Up to this many times the smallest peak, a step may show only what every step needs.
_BACKWARD_FACTOR = 1.5  # What an example is taken to need against its forward, until a step's peak shows it.
_TIGHTER = 0.95  # An index cap that falls to less moves the plan, even if no usual batch reaches it.
_PAIR = 2.1  # Two examples, and enough to leave the band within which sizes stay.


class Measurement(NamedTuple):
    """What a drawn batch needed above resting memory."""

    step_bytes: int
    #: Of forward alone, and the gradients that were there before it.
    forward_bytes: int = 0
    held_gradient_bytes: int = 0
    #: The size of all gradients.
    gradient_bytes: int = 0
    #: Of the step's largest tensor. Only a watched step counts them.
    elements: int = 0
    #: It ran as micro-batches, so ``step_bytes`` is the model's estimate, and no other figure is its own.
    is_estimate: bool = False
    #: It began without the gradients that a usual step begins with.
    is_opening: bool = False
    is_oom: bool = False

    def times(self, scale: float) -> "Measurement":
        """For a sampler that has only a share of the batch."""
        names = "step_bytes", "forward_bytes", "held_gradient_bytes", "elements"
        return self._replace(**{name: round(getattr(self, name) * scale) for name in names})


class Reason(IntEnum):
    """Why a plan moves. Where ranks differ, the first listed is given."""

    OTHER_PROCESS = 0
    RESTING_MEMORY = 1
    SHIFT = 2
    ALLOCATOR = 3
    RESUMED = 4
    OOM = 5
    OVER_BUDGET = 6
    GROWING = 7
    REFINED = 8

    @property
    def text(self) -> str:
        return (
            "memory outside this process's allocator changed",
            "the memory held between steps changed",
            "steps now need a different amount of memory",
            "the allocator's retries or fragmentation changed",
            "the run resumed",
            "a batch did not fit",
            "a batch peaked over the budget",
            "growing towards the budget",
            "the memory model improved",
        )[self]


class Proposal(NamedTuple):
    """What one rank can hold. The least of each field over all ranks is safe, so one all-reduce merges them."""

    #: For each bucket: the batch size at its usual shape, not rounded.
    sizes: Floats
    #: For each bucket: 0 where a batch was measured over the budget, so that any shrinking is due, else 1.
    slack: Floats
    reach_frames: Floats
    reach_tokens: Floats
    #: The fit's slopes from the first rank, and infinity from the others.
    slopes: Floats
    index_caps: Floats
    reach_size: float
    #: Negated, as are the next three, since the largest is the safe one.
    unfit_bytes: float
    margin: float
    measured_frames: float
    measured_tokens: float
    reason: float

    @staticmethod
    def length(buckets: int) -> int:
        return 4 * buckets + 18

    def to_array(self) -> Floats:
        return np.concatenate([*self[:6], self[6:]])

    @classmethod
    def from_array(cls, array: Floats, buckets: int) -> "Proposal":
        sizes, slack, frames, tokens, slopes, caps, rest = np.split(array, np.cumsum([*[buckets] * 4, 6, 6]))
        return cls(sizes, slack, frames, tokens, slopes, caps, *rest.tolist())


@dataclass(frozen=True)
class PlanUpdate:
    """A new plan, with each bucket's batch size at its usual shape before and after."""

    plan: Plan
    reason: Reason
    before: tuple[int, ...]
    after: tuple[int, ...]


class Planner:
    """Sizes the buckets of one sampler to the budget.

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
        self.buckets, self.plan, self.budget = buckets, plan, budget
        #: Of the step's peak, and of forward's less the gradients that it began with, which are given beside it.
        self.model, self._forward, self._held_gradient_bytes = MemoryModel(), MemoryModel(), 0
        self.index_limit = IndexLimit()
        #: Something happened that the plan should answer at once.
        self.is_urgent = False
        self._finds_unfit, self._pairs_unfit = sets_aside or has_peers, has_peers and not sets_aside
        self._most_bytes = most_bytes
        self._is_growing = not plan.ceiling.sets_batches
        self._steps = self._moved_at = self._jumped_at = 0
        #: Steps that the models have not been taught yet, and whether each was over the budget.
        self._unlearned: list[tuple[Signature, Measurement, bool]] = []
        self._recent = [deque[Observation](maxlen=12) for _ in range(len(buckets))]
        self._failures: dict[int, tuple[int, Observation]] = {}
        self._over: set[int] = set()
        self._event = Reason.GROWING
        self._conditions = self._read_conditions()
        self._usual_terms = terms(1, *np.array(buckets.usual).T)
        #: The latest proposal with what it rests on, and the latest that changed nothing.
        self._proposed: tuple[object, Proposal | None] = None, None
        self._declined = b""

    @property
    def is_young(self) -> bool:
        """Too little is measured to resize any bucket but those that were."""
        return self._steps < _YOUNG_STEPS

    def may_grow(self, lag_steps: int) -> bool:
        """Whether batches may yet grow by much, if it takes so many steps until a new plan's are measured."""
        is_recent = self._steps < self._jumped_at + lag_steps
        return self._is_growing and (is_recent or self.is_young or self.model.knows_only_singles)

    def observe(self, shape: Signature, measured: Measurement) -> None:
        """Note a step. The models learn of it at the next proposal, which keeps that work off the usual step."""
        is_over = measured.step_bytes > self.budget.target_room_bytes and shape.batch_size > 1
        self._steps += 1
        self._unlearned.append((shape, measured, is_over))
        # A batch drawn under an earlier plan says nothing against this one.
        if is_over and shape.batch_size <= self.plan.batch_size(shape.frames, shape.tokens):
            self._over.add(self.buckets.index(shape.frames))
            self._event = min(self._event, Reason.OOM if measured.is_oom else Reason.OVER_BUDGET)
            self.is_urgent = True
        # Batches that the user sized are the user's to keep indexable, and an unfit example was cropped by the Dataset.
        is_counted = measured.elements and not measured.is_estimate
        if is_counted and self._is_growing and not self.plan.is_unfit(shape.frames, shape.tokens):
            if self.index_limit.is_young and self.index_limit.is_unsure(shape):  # Its caps are yet to rise.
                self._jumped_at = self._steps
            self.index_limit.observe(shape, measured.elements)

    def propose(self, *, leads: bool = True) -> Proposal | None:
        """The sizes that this rank can hold. None until something is measured."""
        self._learn()
        if not self.model.has_measurements:
            return None
        room = 256 * self.budget.target_room_bytes // self.budget.gpu.capacity_bytes  # Coarse, since it always drifts.
        basis = self.model.fit, self.index_limit.caps, room, tuple(self._over)
        if basis != self._proposed[0] or self._steps < self._moved_at + _RESTING_STEPS:
            self._proposed = basis, self._propose(leads)
        return self._proposed[1]

    def adopt(self, proposal: Proposal) -> PlanUpdate | None:
        """Move to the proposal that all ranks share, if it differs by more than noise."""
        self.is_urgent = False
        self._over.clear()
        if (message := proposal.to_array().tobytes()) == self._declined:
            return None
        old = self.plan
        new = replace(
            old,
            costs=tuple(round(slope * COST_SCALE) for slope in proposal.slopes),
            reach_frames=tuple(map(_whole, proposal.reach_frames)),
            reach_tokens=_caps(proposal.reach_tokens),
            index_caps=_caps(proposal.index_caps) or old.index_caps,
            reach_size=_whole(proposal.reach_size),
            unfit_bytes=_whole(-proposal.unfit_bytes),
            pairs_unfit=self._pairs_unfit,
            measured=(int(-proposal.measured_frames), int(-proposal.measured_tokens)),
        )
        old_sizes = self._sizes(old)
        ratio, band = self._sizes(self._with_sizes(new, proposal.sizes)) / old_sizes, -proposal.margin / 2
        moves = (ratio < 1 - band * proposal.slack) | (ratio > 1.015 + band)
        is_capped = max(old.reach_frames) == UNLIMITED > max(new.reach_frames)
        is_capped |= bool((np.array(new.index_caps or np.inf) < _TIGHTER * np.array(old.index_caps or np.inf)).any())
        is_same_kind = new.knows_unfit == old.knows_unfit and len(new.reach_tokens) == len(old.reach_tokens)
        if not moves.any() and not is_capped and is_same_kind:
            self._declined = message
            return None
        # A bucket that does not move keeps its size under the new costs, unless only a cap held it there.
        held = self._sizes(replace(old, reach_frames=(UNLIMITED,) * len(moves), reach_size=UNLIMITED, index_caps=()))
        self.plan = self._with_sizes(new, np.where(~moves & (held <= old_sizes), held, proposal.sizes))
        self._event, self._moved_at, self._declined = Reason.GROWING, self._steps, b""
        if proposal.reason <= Reason.RESUMED:  # Else a slow drift goes on adding up until it is named.
            self._conditions = self._read_conditions()
        before, after = self.batch_sizes(old), self.batch_sizes(self.plan)
        if np.mean(np.divide(after, before)) > _JUMP:
            self._jumped_at = self._steps
        return PlanUpdate(self.plan, Reason(int(proposal.reason)), before, after)

    def batch_sizes(self, plan: Plan) -> tuple[int, ...]:
        return tuple(self.buckets.within_constraint(plan.batch_size(*shape), shape[0]) for shape in self.buckets.usual)

    def state_dict(self) -> dict[str, Any]:
        self._learn()
        return {
            "steps": self._steps,
            "model": self.model.state_dict(),
            "forward": [self._forward.state_dict(), self._held_gradient_bytes],
            "recent": [row.to_row() for rows in self._recent for row in rows],
            "failures": [[step, *row.to_row()] for step, row in self._failures.values()],
            "elements": self.index_limit.elements.to_rows(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Into a new planner. Release 0.1 stored nothing of forward."""
        self._steps = self._moved_at = state["steps"]
        self._event = Reason.RESUMED
        self.model.load_state_dict(state["model"])
        if "forward" in state:
            forward, self._held_gradient_bytes = state["forward"]
            self._forward.load_state_dict(forward)
        self.index_limit = IndexLimit(state.get("elements", ()))
        for observation in map(Observation.from_row, state["recent"]):
            self._recent[self.buckets.index(observation.signature.frames)].append(observation)
        for step, *row in state["failures"]:
            observation = Observation.from_row(row)
            self._failures[self.buckets.index(observation.signature.frames)] = (step, observation)

    def _learn(self) -> None:
        unlearned, self._unlearned, model = self._unlearned, [], self.model
        for shape, measured, is_over in unlearned:
            step_bytes, shifts = max(measured.step_bytes, 0), model.shifts
            is_rough = measured.is_estimate or measured.is_opening
            if measured.is_estimate:  # One under every measurement would pass for what every step needs.
                step_bytes = max(step_bytes, model.least_bytes)
            model.fixed_bytes = measured.gradient_bytes
            if not model.observe(shape, step_bytes, rough=is_rough, is_opening=measured.is_opening):
                continue
            if self._is_growing and measured.forward_bytes and not measured.is_estimate:
                self._held_gradient_bytes = measured.held_gradient_bytes or self._held_gradient_bytes
                self._forward.observe(shape, max(measured.forward_bytes - measured.held_gradient_bytes, 0))
            if model.shifts > shifts:
                self._failures.clear()
                for recent in self._recent:
                    recent.clear()
            bucket, observation = self.buckets.index(shape.frames), Observation(shape, step_bytes, is_rough)
            if measured.is_oom:
                self._failures[bucket] = (self._steps, observation)
            elif is_over or not is_rough:
                self._recent[bucket].append(observation)

    def _propose(self, leads: bool) -> Proposal:
        fit, observations, budget = self._fit(), self.model.observations, self.budget
        measured = np.array([observation.to_row()[:5] for observation in observations], dtype=np.float64)
        _, frames, tokens, step_bytes, is_rough = measured.T
        buckets, room_bytes, base_bytes = range(len(self.buckets)), budget.target_room_bytes, _ALIKE * step_bytes.min()
        cost_bytes = np.maximum(self._usual_terms @ fit.slopes, 1 / COST_SCALE)
        limit_bytes = np.array([self._limit_bytes(bucket, fit, room_bytes, base_bytes) for bucket in buckets])
        if self.model.knows_only_singles and not self.is_young:
            limit_bytes = np.maximum(limit_bytes, self._pair_bytes(fit, cost_bytes))
        unlimited = np.inf * cost_bytes, np.inf * cost_bytes, np.inf
        reach_frames, reach_tokens, reach_size = self._reach(observations, measured) if self._is_growing else unlimited

        # Neighbours come and go, so an example is unfit only if it would be with the GPU to itself.
        alone_bytes = budget.hard_room_bytes + budget.gpu.other_process_bytes - fit.constant_bytes
        unfit_bytes = np.inf
        if self._finds_unfit and (is_rough == 0).sum() >= 2 * _YOUNG_STEPS and alone_bytes > 0:
            unfit_bytes = ((1 if self._pairs_unfit else _UNFIT_FACTOR) + fit.margin) * self._most_bytes(alone_bytes)
        return Proposal(
            sizes=limit_bytes / cost_bytes,
            slack=np.array([bucket not in self._over for bucket in buckets], dtype=np.float64),
            reach_frames=reach_frames,
            reach_tokens=reach_tokens,
            slopes=np.array(fit.slopes) if leads else np.full(6, np.inf),
            index_caps=np.array(self.index_limit.caps),
            reach_size=reach_size,
            unfit_bytes=-unfit_bytes,
            margin=-fit.margin,
            measured_frames=-frames.max(),
            measured_tokens=-tokens.max(),
            reason=self._reason(self._is_growing and step_bytes.max() < 0.9 * room_bytes),
        )

    def _fit(self) -> Fit:
        """That of the step's peak, unless forward alone says that its batches would not fit.

        A small batch's step peaks where the gradients are made, which hides what its examples cost. Forward shows that.
        """
        peak = self.model.fit
        if not self._forward.has_usual_steps or not any((forward := self._forward.fit).slopes):
            return peak
        constant_bytes = forward.constant_bytes + self._held_gradient_bytes
        # No step's peak was less than its examples needed.
        shown = min(
            (seen.step_bytes - constant_bytes) / max(forward.batch_bytes(seen.signature), 1)
            for seen in self.model.observations
        )
        factor = min(max(shown, 1), _BACKWARD_FACTOR)
        slopes = factor * np.array(forward.slopes)
        forward = replace(forward, constant_bytes=constant_bytes, slopes=tuple(slopes.tolist()))
        frames, tokens = np.array(self.buckets.usual).T
        peak_costs, forward_costs = (terms(1, frames, [tokens, 2 * tokens]) @ fit.slopes for fit in (peak, forward))
        peak_room, forward_room = (self.budget.target_room_bytes - fit.constant_bytes for fit in (peak, forward))
        peak_needs, forward_needs = peak_costs * forward_room, (1 - forward.margin) * forward_costs * peak_room
        # The factor is a guess, and differs from shape to shape. Without it, forward's need is a certain lower bound.
        is_hidden = (peak_needs < forward_needs).mean() > 0.5 or (factor * peak_needs < forward_needs).any()
        return forward if is_hidden else peak

    def _limit_bytes(self, bucket: int, fit: Fit, room_bytes: int, base_bytes: float) -> float:
        """What a batch may cost by ``fit``. ``base_bytes`` is about the least that any step has needed."""
        own = list(self._recent[bucket])
        if bucket in self._failures and self._steps - self._failures[bucket][0] < _FAILURE_STEPS:
            own.append(self._failures[bucket][1])
        if not own and self.is_young and not self._is_growing:
            return np.inf  # Too early to take the user's batches away on a guess.
        limit_bytes = room_bytes / (1 + fit.margin) - fit.constant_bytes
        if usual := [seen for seen in own if not seen.rough and self._speaks_for(bucket, seen, fit)]:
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

    def _speaks_for(self, bucket: int, seen: Observation, fit: Fit) -> bool:
        """A long recording that the Dataset crops costs little, which says nothing of its bucket's shorter ones."""
        is_cropped = fit.batch_bytes(seen.signature) > 2 * seen.step_bytes
        return not is_cropped or seen.signature.frames <= 2 * (0, *self.buckets.edges)[bucket]

    @property
    def _rescuable_bytes(self) -> float:
        """The most that a batch of an untried size may need at worst."""
        return self._most_bytes(0.95 * self.budget.hard_room_bytes)

    def _pair_bytes(self, fit: Fit, cost_bytes: Floats) -> Floats:
        """The limits that give the shortest buckets two examples against the fit, which only that can correct.

        Much of a step may be the same for any batch, such as autocast's copies of the weights. A growing sampler tries
        more than one bucket, so that a pair is drawn soon. It has few batches in flight, should they not fit.
        """
        is_short = np.arange(len(cost_bytes)) <= self._is_growing * len(cost_bytes) // 3
        has_room = fit.constant_bytes + cost_bytes <= self.budget.target_room_bytes
        is_safe = fit.constant_bytes + _PAIR * cost_bytes <= self._rescuable_bytes
        return np.where(is_short & has_room & is_safe, _PAIR * cost_bytes, 0)

    def _reach(self, observations: list[Observation], measured: Floats) -> tuple[Floats, Floats, float]:
        """The limit on growth by rule 2, as the plan states it: in frames and tokens for each bucket, and in examples.

        Sizes are rounded up in the end, or a batch of one or two could never grow.
        """
        # The same batch later in an accumulation has the gradients beside it.
        lacks = np.array([observation.is_opening for observation in observations])
        is_unsafe = self.is_young and self._most_bytes(0) < self.budget.hard_room_bytes
        most_bytes, whole = (self.budget.target_room_bytes, np.floor) if is_unsafe else (self._rescuable_bytes, np.ceil)
        factors = np.clip((most_bytes - lacks * self.model.fixed_bytes) / measured[:, 3], 1.0, _MOST_GROWTH)
        vouched, usual = terms(*measured[:, :3].T) * factors[:, None], self._usual_terms
        ratios = np.where(usual[:, None] > 0, vouched / np.maximum(usual[:, None], 1), np.inf).min(axis=2)
        sizes = np.maximum(whole(ratios.max(axis=1)), 1)
        _, _, tokens, _, products, _ = vouched[ratios.argmax(axis=1)].T
        reach_tokens = np.maximum(np.minimum(tokens, products / usual[:, 1]), sizes * usual[:, 2])
        return sizes * usual[:, 1], reach_tokens, float(whole(vouched[:, 0].max()))

    def _sizes(self, plan: Plan) -> Floats:
        """Each bucket's batch size by memory alone, not rounded. Under 1 it still limits the bucket's shorter ones."""
        sizes = []
        for shape, limit_bytes, frames in zip(self.buckets.usual, plan.limit_bytes, plan.reach_frames, strict=True):
            cap = min(frames / shape[0], plan.indexable_size(*shape), plan.reach_size)
            sizes.append(min(max(limit_bytes, 1) * COST_SCALE / plan.cost(*shape), max(cap, 1)))
        return np.array(sizes, dtype=np.float64)

    def _with_sizes(self, plan: Plan, sizes: Floats) -> Plan:
        cost_bytes = np.array([plan.cost(*shape) / COST_SCALE for shape in self.buckets.usual])
        return replace(plan, limit_bytes=tuple(map(_whole, sizes * cost_bytes + 1)))

    def _read_conditions(self) -> dict[Reason, float]:
        """What the plan depends on besides the batches, as shares of the GPU."""
        budget = self.budget
        return {
            Reason.OTHER_PROCESS: budget.most_foreign_bytes / budget.gpu.capacity_bytes,
            Reason.RESTING_MEMORY: budget.most_resting_bytes / budget.gpu.capacity_bytes,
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


def _caps(values: Floats) -> tuple[int, ...]:
    return tuple(map(_whole, values)) if np.isfinite(values).any() else ()
