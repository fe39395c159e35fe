"""The one record that the diagnosis works from, whether the guard saw the failure or only a log tells of it."""

from dataclasses import dataclass

from memguard.diagnostics.oom import ErrorKind, Figures, parse_figures
from memguard.diagnostics.places import OPTIMIZER, TRANSFER, Place, caller_in, place_in
from memguard.diagnostics.setup import Setup
from memguard.formats.incident import Incident, MemoryState, PastStep
from memguard.units import MIB, format_bytes, format_compared

# The allocator asks the driver for whole segments, so a request can fail with a little more than its size free.
_ROUNDING_BYTES = 128 * MIB
#: The batch plays no part in these.
OUTSIDE_PHASES = "outside a step", "optimizer"


@dataclass(frozen=True)
class Case:
    """A failure's figures and place, and where the guard saw it, its batch and history."""

    kind: ErrorKind
    message: str
    figures: Figures
    #: None if a logged message does not say how the GPU's memory was used.
    memory: MemoryState | None
    place: Place | None
    setup: Setup
    incident: Incident | None = None

    @classmethod
    def of_incident(cls, incident: Incident, setup: Setup) -> "Case":
        error = incident.error
        figures, place = parse_figures(error.message), place_in(error.traceback) or _place_of_phase(incident)
        return cls(ErrorKind(error.kind), error.message, figures, incident.memory, place, setup, incident)

    @classmethod
    def of_message(cls, kind: ErrorKind, message: str, figures: Figures, traceback: str, setup: Setup) -> "Case":
        return cls(kind, message, figures, _memory_in(figures), place_in(traceback), setup)

    @property
    def kept_bytes(self) -> int:
        """Held between steps, and no weight, gradient or optimizer state. At least this, if it was not measured."""
        if self.incident is None:
            return 0
        memory = self.incident.memory
        unmeasured_bytes = memory.resting_bytes - self.incident.footprint.total_bytes
        return unmeasured_bytes if memory.kept_bytes is None else memory.kept_bytes

    @property
    def larger_step_that_fitted(self) -> PastStep | None:
        """The latest with a batch at least as large. If there is one, this batch is not to blame."""
        if self.incident is None or (batch := self.incident.signature) is None:
            return None
        return next((step for step in reversed(self.incident.history) if step.signature.covers(batch)), None)


def _place_of_phase(incident: Incident) -> Place | None:
    """A phase includes the hooks around its own work. A step that the standing reserve caught has no traceback."""
    memory, frames = incident.memory, incident.error.traceback
    # No optimizer needs the whole model twice more.
    if (
        incident.phase == "optimizer"
        and memory.needed_bytes <= memory.resting_bytes + 2 * incident.footprint.total_bytes
    ):
        return OPTIMIZER
    if incident.phase in OUTSIDE_PHASES:
        return caller_in(frames)
    return TRANSFER if incident.phase == "transfer" and frames else None


def _memory_in(figures: Figures) -> MemoryState | None:
    """Under a cap that the request ran into, the cap is the capacity, as ``memory_limit`` is the guard's."""
    requested, allocated = figures.requested_bytes, figures.allocated_bytes
    capacity = figures.capacity_bytes or figures.allowed_bytes
    if requested is None or allocated is None or not capacity:
        return None
    reserved, free = figures.reserved_bytes or allocated, figures.free_bytes
    if free is None:
        free = max(0, capacity - (figures.process_bytes or reserved))
    if figures.allowed_bytes is not None and (room := max(0, figures.allowed_bytes - reserved)) < min(free, requested):
        capacity, free = reserved + room, room
    foreign = max(capacity - free - reserved, 0)
    own = _own_bytes(figures, reserved, foreign + reserved)
    outside = foreign if own is None else min(max(own - reserved, 0), foreign)
    return MemoryState(
        capacity_bytes=max(capacity, 1),
        outside_bytes=outside,
        other_process_bytes=foreign - outside,
        attributed=own is not None,
        allocated_bytes=allocated,
        reserved_bytes=reserved,
        requested_bytes=requested,
    )


def _own_bytes(figures: Figures, reserved: int, used: int) -> int | None:
    """All that this process holds. In a container torch fails to recognise it, and lists it among the others."""
    if figures.process_bytes is not None:
        return figures.process_bytes
    listed = figures.listed_process_bytes
    if used - sum(listed) >= reserved:
        return None
    return min((size for size in listed if size >= reserved), default=None)


def of_the_gpu(size_bytes: int, memory: MemoryState) -> str:
    return f"{format_bytes(size_bytes)} of the GPU's {format_bytes(memory.capacity_bytes)}"


def had_room(memory: MemoryState) -> bool:
    return memory.usable_bytes - memory.reserved_bytes > memory.requested_bytes + _ROUNDING_BYTES


def is_capped(case: Case, memory: MemoryState) -> bool:
    return case.incident is None and memory.capacity_bytes < (case.figures.capacity_bytes or 0)


def request(case: Case, memory: MemoryState) -> str:
    sizes = format_compared(memory.requested_bytes, max(memory.usable_bytes - memory.reserved_bytes, 0))
    cap = f" under a cap of {format_bytes(memory.capacity_bytes)}" if is_capped(case, memory) else ""
    return "{} was requested with {} free".format(*sizes) + cap


def shortage(case: Case) -> str:
    """The figures, as whole sentences."""
    if (memory := case.memory) is None:
        return "The message does not say how the GPU's memory was used."
    if case.incident is None:
        return f"{request(case, memory)}. Tensors held {of_the_gpu(memory.allocated_bytes, memory)}."
    if memory.needed_bytes > memory.usable_bytes:
        return "It needs at least {}, and there is {}.".format(
            *format_compared(memory.needed_bytes, memory.usable_bytes)
        )
    sizes = format_compared(memory.expected_bytes, memory.usable_bytes)
    if memory.expected_bytes > memory.usable_bytes:
        return "By the memory model it needs {}, and there is {}.".format(*sizes)
    # The error did not give its request, or the rest was fragmented.
    sizes = format_compared(memory.needed_bytes, memory.usable_bytes)
    return "It took {} of the {} that there is, and needed more.".format(*sizes)
