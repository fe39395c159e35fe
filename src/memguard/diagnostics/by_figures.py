"""What the allocator's figures show about an OOM, with no history of the run to go by."""

from memguard.diagnostics.message import Figures
from memguard.formats.causes import Cause, Diagnosis
from memguard.units import GIB, MIB, format_bytes

#: The causes that fill a device with tensors. They all give the same message.
TENSOR_CAUSES: tuple[Cause, ...] = ("batch_too_large", "outlier", "many_short", "static", "leak")

# A healthy process keeps a CUDA context and NCCL's buffers outside the allocator, and a little idle cache inside it.
_USUAL_FOREIGN_BYTES = 3 * GIB // 2
_USUAL_FOREIGN_SHARE = 0.15
_USUAL_IDLE_SHARE = 0.05
# The allocator asks the driver for whole segments, so a request can fail with a little more than its size free.
_ROUNDING_BYTES = 128 * MIB

_TELL_THEM_APART = (
    "If it fails at batch size 1 or in the optimizer, the model is too large for the device. If it fails on rare "
    "batches, look for a very long example or very many short ones. If memory climbs from step to step, it is a leak. "
    "Otherwise lower the batch size. The MemGuard callback tells these apart."
)


def diagnose_figures(figures: Figures) -> Diagnosis:
    """Name the cause if memory was lost to something other than tensors. Otherwise it is ``unknown``."""
    requested, capacity = figures.requested_bytes, figures.capacity_bytes or figures.allowed_bytes
    if figures.is_request_absurd:
        return Diagnosis(
            "unknown",
            "The request was for an exabyte or more, which is a negative or overflowed size, not a real need.",
            "A smaller batch is no cure. Check the lengths of the failing batch and the sizes computed from them.",
            candidates=("outlier", "not_oom"),
        )
    if requested is None or not capacity or figures.allocated_bytes is None:
        return Diagnosis(
            "unknown",
            "The message does not say how the device's memory was used.",
            f"Check with nvidia-smi that the device is otherwise empty. {_TELL_THEM_APART}",
            candidates=(*TENSOR_CAUSES, "fragmentation", "other_process", "outside_allocator"),
        )
    if requested > capacity:
        return Diagnosis(
            "unknown",
            f"One tensor of {format_bytes(requested)} is larger than the whole device ({format_bytes(capacity)}).",
            "Look in the failing batch for a very long recording or transcript. If it has none, lower the batch size.",
            candidates=("outlier", "batch_too_large", "many_short", "static"),
        )
    return _account(figures, requested, capacity, figures.allocated_bytes)


def _account(figures: Figures, requested: int, capacity: int, allocated: int) -> Diagnosis:
    reserved = figures.reserved_bytes or allocated
    free = figures.free_bytes
    if free is None:
        free = max(0, capacity - (figures.process_bytes or reserved))
    room = free if figures.allowed_bytes is None else min(free, max(0, figures.allowed_bytes - reserved))
    capped = room < min(free, requested)
    state = f"{format_bytes(requested)} was requested with {format_bytes(room)} free"
    if capped:
        state += f" under a cap of {format_bytes(reserved + room)}"

    if room > requested + _ROUNDING_BYTES:
        return Diagnosis(
            "unknown",
            f"{state}, so by these figures it should have fitted.",
            "Check whether another process held the memory for a moment, and whether the driver limits the size of "
            "one allocation.",
            candidates=("other_process", "outside_allocator", "not_oom"),
        )

    # Lost memory is to blame only if there is more of it than usual, and the request would have fitted in it.
    idle, foreign = reserved - allocated, 0 if capped else capacity - free - reserved
    fragmented = idle >= max(_USUAL_IDLE_SHARE * capacity, requested - room)
    crowded = foreign >= max(_USUAL_FOREIGN_SHARE * capacity, _USUAL_FOREIGN_BYTES, requested - room)
    if crowded and not (fragmented and idle > foreign):
        return _blame_foreign(state, foreign, _own_bytes(figures, reserved, foreign + reserved), reserved)
    if fragmented:
        return Diagnosis(
            "fragmentation",
            f"{state}, while {format_bytes(idle)} ({idle / capacity:.0%} of the device) lay idle in torch's cache, "
            "in blocks too small to use.",
            "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. If it is set already, lower the batch size.",
        )
    return Diagnosis(
        "unknown",
        f"{state}. Tensors held {format_bytes(allocated)} of the device's {format_bytes(capacity)}.",
        f"Raise the cap if you can. {_TELL_THEM_APART}" if capped else _TELL_THEM_APART,
        candidates=TENSOR_CAUSES,
    )


def _own_bytes(figures: Figures, reserved: int, used: int) -> int | None:
    """All that this process holds. In a container torch fails to recognise it, and lists it among the others."""
    if figures.process_bytes is not None:
        return figures.process_bytes
    listed = figures.listed_process_bytes
    if used - sum(listed) >= reserved:
        return None
    return min((size for size in listed if size >= reserved), default=None)


def _blame_foreign(state: str, foreign: int, own: int | None, reserved: int) -> Diagnosis:
    make_room = "Find them with nvidia-smi, and stop them or use another device. Check that each rank has its own."
    if own is None:
        return Diagnosis(
            "other_process",
            f"{state}. torch held only {format_bytes(reserved)}, and {format_bytes(foreign)} was in other hands: "
            "most often other processes, though the message does not say whose.",
            f"{make_room} If there are none, a library in this process allocates outside torch.",
        )
    outside = own - reserved
    if outside < foreign / 2:
        return Diagnosis(
            "other_process", f"{state}. Other processes held {format_bytes(foreign - outside)}.", make_room
        )
    return Diagnosis(
        "outside_allocator",
        f"{state}. This process held {format_bytes(outside)} outside torch's allocator.",
        "Look for a library that allocates for itself, such as NCCL, cuFFT's plan cache, CuPy, JAX or TensorFlow, "
        "and limit it.",
    )
