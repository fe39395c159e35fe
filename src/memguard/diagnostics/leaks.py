"""What one failure's own figures show of a leak."""

from itertools import groupby, pairwise
from operator import itemgetter

from memguard.diagnostics.outliers import is_ordinary
from memguard.formats.causes import Diagnosis
from memguard.formats.incident import Incident
from memguard.units import format_bytes

_RISE_SHARE, _HOARD_SHARE = 0.001, 0.25  # Of the GPU.
FIND_THE_LEAK = (
    "Look for tensors kept from step to step, such as a list of losses or outputs, or a metric that is never reset. "
    "Detach them, and move them to the CPU."
)


def _kept_bytes(incident: Incident) -> int:
    """What is held between steps beyond the model's own."""
    return incident.memory.resting_bytes - incident.footprint.total_bytes


def risen_bytes(incident: Incident) -> int:
    """A leak by this stage's own history, since the run's trends see only training, and a fast leak too late."""
    held = [
        *((step.step, step.resting_bytes) for step in incident.history),
        (incident.step, incident.memory.resting_bytes),
    ]
    levels = [size_bytes for _, size_bytes in held]
    if incident.stage == "train":
        # The first step has no optimizer state yet, and within an accumulation the guard itself keeps the batches.
        levels = [min(size for _, size in group) for step, group in groupby(held, key=itemgetter(0)) if step] or [0]
    rises = [b - a for a, b in pairwise(levels) if b - a > _RISE_SHARE * incident.memory.capacity_bytes]
    net_bytes = levels[-1] - levels[0]
    is_steady = len(rises) >= 3 and net_bytes > 0.8 * sum(rises) and max(rises) < 0.7 * net_bytes
    return min(net_bytes, _kept_bytes(incident)) if is_steady else 0


def hoard(incident: Incident, is_hopeless: bool) -> Diagnosis | None:
    """Ordinary examples fail alone, and what fills the GPU is neither they nor the model."""
    memory, kept_bytes = incident.memory, _kept_bytes(incident)
    fail_alone = is_hopeless or any(is_ordinary(incident, row) for row in incident.failed_alone)
    if not fail_alone or kept_bytes < _HOARD_SHARE * memory.capacity_bytes:
        return None
    evidence = (
        f"{format_bytes(kept_bytes)} of the GPU's {format_bytes(memory.capacity_bytes)} is held between steps, "
        "beyond the weights, gradients and optimizer state."
    )
    has_risen = incident.history and memory.resting_bytes - incident.history[0].resting_bytes > kept_bytes / 2
    if has_risen and (incident.stage != "train" or incident.accumulate_grad_batches == 1):
        return Diagnosis("leak", f"{evidence} It has built up since step {incident.history[0].step}.", FIND_THE_LEAK)
    return Diagnosis("unknown", evidence, FIND_THE_LEAK, candidates=("leak", "static"))
