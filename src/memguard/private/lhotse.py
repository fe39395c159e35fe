"""What memguard needs of Lhotse that Lhotse does not declare. Importing this does not import Lhotse."""

import sys
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

#: The methods by which a subclass of a sampler may make other batches than Lhotse does.
BATCHING_METHODS = ("__iter__", "__next__", "_next_batch")


def is_instance(value: object, *classes: str) -> bool:
    """Of one of ``classes``, as in ``"dataset.ZipSampler"``. Nothing is, until Lhotse has been imported."""
    return "lhotse" in sys.modules and any(
        isinstance(value, attrgetter(name)(sys.modules["lhotse"])) for name in classes
    )


def is_fused(sampler: object) -> bool:
    """Whether it combines the batches of its ``samplers``."""
    return is_instance(sampler, "dataset.RoundRobinSampler", "dataset.ZipSampler")


def filter_of(sampler: Any) -> Any:
    """All that ``sampler.filter`` was given, as one function."""
    return sampler._filter_fn


def has_filter(sampler: Any) -> bool:
    return type(filter_of(sampler)).__name__ != "_filter_nothing"


def transforms_of(sampler: Any) -> list[Callable[[Any], Any]]:
    """The list that ``sampler.map`` appends to."""
    return sampler._transforms  # type: ignore[no-any-return]


def has_loaded_state(sampler: Any) -> bool:
    """Whether its next pass goes on from a ``load_state_dict``."""
    return bool(sampler._just_restored_state)


def set_iterator(wrapper: Any, iterator: Iterator[Any]) -> None:
    """An ``IterableDatasetWrapper`` draws from one iterator, which any other pass over it replaces."""
    wrapper._sampler_iter = iterator


def next_batch(sampler: Any) -> Any:
    """What its class makes, before the transforms."""
    return type(sampler)._next_batch(sampler)


def set_next_batch(sampler: Any, make: Callable[[], Any] | None) -> None:
    """Have ``make`` called in place of that, or with None no longer."""
    vars(sampler).pop("_next_batch", None)
    if make is not None:
        sampler._next_batch = make


def turn_of(robin: Any) -> tuple[list[int], int, dict[str, Any] | None]:
    """All that a ``RoundRobinSampler``'s next choices depend on, as plain data."""
    rng_state = robin.rng.bit_generator.state if robin.randomize and robin.rng else None
    return list(robin._nondepleted_samplers_indices), int(robin._cur_sampler_idx), rng_state


def set_turn(robin: Any, left: list[int], index: int, rng_state: dict[str, Any] | None) -> None:
    robin._nondepleted_samplers_indices, robin._cur_sampler_idx = left, index
    if rng_state is not None:
        robin.rng = robin.rng or np.random.default_rng(0)
        robin.rng.bit_generator.state = rng_state


def set_first_turn(robin: Any, epoch: int) -> None:
    """As a pass in ``epoch`` begins, which after a ``load_state_dict`` it does not by itself."""
    count, worker = len(robin.samplers), get_worker_info()
    robin.rng = np.random.default_rng(robin.seed + epoch)
    set_turn(robin, list(range(count)), worker.id % count if worker else 0, None)


def next_in_turn(robin: Any) -> Any:
    """The sampler that it asks next. None if all have run out."""
    left = robin._nondepleted_samplers_indices
    return robin.samplers[left[robin._cur_sampler_idx]] if left else None


def drop_from_turns(robin: Any) -> None:
    """What it does on finding that this sampler has run out."""
    robin._nondepleted_samplers_indices.pop(robin._cur_sampler_idx)
    if robin._nondepleted_samplers_indices:
        robin._set_next_idx()


def set_pass_count(layer: Any, epoch: int, seed: int) -> None:
    """Make a fresh copy of a lazy iterator give the order of ``epoch``. ``seed`` is for files that have none."""
    values = vars(layer)
    if "epoch" in values and not hasattr(layer, "set_epoch"):
        layer.epoch += epoch
    elif "num_times_iterated" in values and values.get("stateful", True):
        layer.num_times_iterated = epoch + 1  # As under Lhotse's samplers, whose first pass estimates the buckets.
    elif values.get("shuffle_iters"):
        layer.num_iters, layer.seed = epoch, seed if layer.seed is None else layer.seed
        # Lhotse 1 shuffles this list in place, so an earlier pass may have left it in any order.
        values.get("iterators", []).sort(key=lambda inner: str(getattr(inner, "path", "")))


def forget_loaded_place(layer: Any) -> None:
    """After a ``load_state_dict``, a lazy iterator of Lhotse 2 starts its next pass there, and so would each copy."""
    if hasattr(type(layer), "is_checkpointable"):
        for holder in (layer, vars(layer).get("_iter_state")):
            if hasattr(holder, "_restored"):
                holder._restored = False


def without_stale_parts(state: Any) -> Any:
    """A chain's state also says where its later parts ended in its last pass, and restoring that would skip them."""
    if not isinstance(state, dict):
        return state
    state = {key: without_stale_parts(value) for key, value in state.items()}
    if "inner_states" in state:
        parts = state["inner_states"] = list(map(without_stale_parts, state["inner_states"]))
        if "current_iter_idx" in state:
            for later in (state.get("iter_order") or range(len(parts)))[state["current_iter_idx"] + 1 :]:
                parts[later] = None
    return state
