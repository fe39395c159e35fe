"""What the guard puts in a checkpoint: plain data, with a version."""

from typing import Any

from memguard.errors import FileFormatError
from memguard.execution.gauge import Gauge
from memguard.trainer.journal import Journal
from memguard.units import format_bytes

VERSION = 1


def saved_state(gauge: Gauge, sampler: dict[str, Any] | None) -> dict[str, Any]:
    return {
        "version": VERSION,
        "memory_fraction": gauge.budget.fraction,
        "capacity_bytes": gauge.budget.gpu.capacity_bytes,
        "resting_bytes": gauge.budget.resting_bytes,
        "backoff": gauge.budget.backoff,
        "model": gauge.model.state_dict(),
        "sampler": sampler,
    }


def check_version(state: dict[str, Any]) -> None:
    if state.get("version") != VERSION:
        raise FileFormatError(
            f"The checkpoint's MemGuard state has format {state.get('version')!r}, newer than this memguard's "
            f"{VERSION}. Upgrade memguard."
        )


def restore(state: dict[str, Any], gauge: Gauge, journal: Journal) -> dict[str, Any] | None:
    """Take up what was learned. Returns the sampler's part, which waits until the sampler is found."""
    budget, sampler = gauge.budget, state["sampler"]
    gauge.model.load_state_dict(state["model"])
    budget.update(budget.gpu, state["resting_bytes"])
    was_bytes, capacity_bytes = state["capacity_bytes"], budget.gpu.capacity_bytes
    if state["memory_fraction"] == budget.fraction and abs(was_bytes - capacity_bytes) < capacity_bytes / 100:
        budget.backoff = state["backoff"]
    elif sampler is not None:
        journal.notice(
            "resume",
            f"the checkpoint was made at {state['memory_fraction']:.0%} of {format_bytes(was_bytes)}, and this run is "
            f"at {budget.fraction:.0%} of {format_bytes(capacity_bytes)}.",
            "Batch sizes are planned anew from what was learned. The rest of the epoch keeps its examples, and takes a "
            "different number of steps.",
            by_all_ranks=True,
        )
    assert sampler is None or isinstance(sampler, dict)
    return sampler
