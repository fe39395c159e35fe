"""What one fit learned, kept for the next fit of the same model."""

import weakref
from typing import Any

from memguard.planning.buckets import Buckets
from memguard.sampling.feed import Feed


class Lesson:
    def __init__(self, trainer: Any, state: dict[str, Any]) -> None:
        self.state = state
        self._module = weakref.ref(trainer.lightning_module)
        self._conditions = _conditions(trainer)

    def holds_for(self, trainer: Any) -> bool:
        return self._module() is trainer.lightning_module and self._conditions == _conditions(trainer)

    def for_sampler(self, feed: Feed[Any], epoch: int) -> dict[str, Any] | None:
        """The sampler's state at the start of ``epoch``, since a new fit reads its data anew. None for other data."""
        saved = self.state["sampler"]
        if saved is None or Buckets.from_dict(saved["link"]["feed"]["buckets"]).edges != feed.buckets.edges:
            return None
        link = saved["link"]
        return {**saved, "link": {**link, "feed": {**link["feed"], "epoch": epoch}, "cursors": []}}


def _conditions(trainer: Any) -> tuple[object, ...]:
    """What people change between two fits of a model, and changes the memory of a step."""
    is_trained = [parameter.requires_grad for parameter in trainer.lightning_module.parameters()]
    return is_trained, trainer.precision, trainer.accumulate_grad_batches, trainer.world_size
