"""What new shapes and allocator retries cost in time."""

from collections import defaultdict
from dataclasses import dataclass

_ENOUGH_STEPS = 3
_WORTH_TELLING = 0.03
# Less is noise, or comes of a run's first steps, which are new shapes and also warm up and are watched.
_LEAST_SECONDS = 2.0


@dataclass
class StepTimes:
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

    def seconds_at(self, work: int) -> float:
        return self.seconds_for(StepTimes(count=1, work=work))

    def seconds_for(self, others: "StepTimes") -> float:
        """How long ``others`` would have taken at the pace of these."""
        slope = self.seconds / self.work
        if spread := self.count * self.work_squared - self.work**2:
            # Part of a step's time is fixed, so half the work takes more than half as long.
            slope = min(max((self.count * self.work_by_seconds - self.work * self.seconds) / spread, 0), slope)
        return slope * others.work + (self.seconds - slope * self.work) * others.count / self.count


@dataclass(frozen=True)
class _Cost:
    steps: int
    seconds_each: float
    #: Of all steps' time.
    share: float

    def describe(self, what: str) -> str:
        return f"{self.steps} steps {what}: {self.seconds_each * 1000:+.1f} ms each, {self.share:+.0%} of step time."


class Pace:
    """Compares steps by their time for the memory they use, which stands in for the work they do.

    A new shape often brings a retry with it, so each is measured among steps that are alike in the other.
    """

    def __init__(self) -> None:
        self.new_shapes = StepTimes()
        #: By whether the shape was new, and whether the allocator retried.
        self._groups: dict[tuple[bool, bool], StepTimes] = defaultdict(StepTimes)

    def add(self, seconds: float, step_bytes: int, *, is_new_shape: bool, retried: bool) -> None:
        work = max(step_bytes, 1)
        self._groups[is_new_shape, retried].add(seconds, work)
        if is_new_shape:
            self.new_shapes.add(seconds, work)

    def share_lost_to_new_shapes(self) -> float:
        cost = self._cost(self._new_and_repeated())
        return cost.share if cost else 0.0

    def summary(self) -> list[str]:
        retried = [(self._groups[other, True], self._groups[other, False]) for other in (False, True)]
        kinds = {"had a shape not seen before": self._new_and_repeated(), "had allocator retries": retried}
        costs = {what: self._cost(pairs) for what, pairs in kinds.items()}
        return [cost.describe(what) for what, cost in costs.items() if cost and cost.share >= _WORTH_TELLING]

    def _new_and_repeated(self) -> list[tuple[StepTimes, StepTimes]]:
        return [(self._groups[True, other], self._groups[False, other]) for other in (False, True)]

    def _cost(self, pairs: list[tuple[StepTimes, StepTimes]]) -> _Cost | None:
        comparable = [(these, usual) for these, usual in pairs if usual.count >= _ENOUGH_STEPS]
        compared = sum(these.count for these, _ in comparable)
        total_seconds = sum(group.seconds for group in self._groups.values())
        if compared < _ENOUGH_STEPS or not total_seconds:
            return None
        excess = sum(these.seconds - usual.seconds_for(these) for these, usual in comparable) / compared
        count = sum(these.count for these, _ in pairs)
        return _Cost(count, excess, excess * count / total_seconds) if excess * count >= _LEAST_SECONDS else None
