"""What an error's words and figures show about its cause, with no history of the run to go by."""

from dataclasses import replace

from memguard.diagnostics.message import Figures, phrase, squeeze
from memguard.diagnostics.oom import ErrorKind
from memguard.diagnostics.setup import UNKNOWN_SETUP, Setup
from memguard.formats.causes import Cause, Diagnosis
from memguard.units import GIB, MIB, format_bytes, format_compared

#: The causes that fill a GPU with tensors. They all give the same message.
TENSOR_CAUSES: tuple[Cause, ...] = ("batch_too_large", "outlier", "many_short", "static", "leak")

# A healthy process keeps a CUDA context and NCCL's buffers outside the allocator, and a little idle cache inside it.
_USUAL_FOREIGN_BYTES = 3 * GIB // 2
_USUAL_FOREIGN_SHARE = 0.15
_USUAL_IDLE_SHARE = 0.05
# The allocator asks the driver for whole segments, so a request can fail with a little more than its size free.
_ROUNDING_BYTES = 128 * MIB

_TELL_THEM_APART = (
    "If it fails at batch size 1 or in the optimizer, the model is too large for the GPU. If it fails on rare "
    "batches, look for a very long example or very many short ones. If memory climbs from step to step, it is a leak. "
    "Otherwise lower the batch size."
)


# The fields in a remedy are filled in for the user's setup.
_FIND_THE_KERNEL = "A smaller batch is no cure. {find_call} which call fails."
_LESS_RAM = "Use {less_ram} shuffle buffer, or give the job more RAM."

_BY_KIND = {
    ErrorKind.FATAL_OOM: Diagnosis(
        "outside_allocator",
        "NCCL found no room for its buffers, which it allocates outside torch's allocator.",
        "Leave it some room: use smaller batches, or call torch.cuda.empty_cache() before the first collective.",
    ),
    ErrorKind.HOST: Diagnosis("host", "The machine ran out of RAM, not the GPU.", _LESS_RAM),
    ErrorKind.INDEX_LIMIT: Diagnosis(
        "batch_too_large",
        "A tensor has more elements than a kernel's 32-bit indices reach (2^31). Memory did not run out.",
        "Limit the size of a batch, for example with max_duration. A GPU with more memory would not help.",
    ),
    ErrorKind.PERHAPS_OOM: Diagnosis(
        "unknown",
        "A library failed as it does on a full GPU, but it fails in the same way for other reasons.",
        "Try a much smaller batch. If that fails too, check the inputs and the versions of the CUDA libraries.",
        candidates=(*TENSOR_CAUSES, "other_process", "outside_allocator", "not_oom"),
    ),
    ErrorKind.DEVICE_FAULT: Diagnosis("not_oom", "A call to the GPU failed, not for lack of memory.", _FIND_THE_KERNEL),
    ErrorKind.OTHER: Diagnosis("not_oom", "This error is not about a lack of memory.", "Read its traceback."),
}

_SPECIAL_CASES = {
    (ErrorKind.FATAL_OOM, phrase("!handles_")): Diagnosis(
        "unknown",
        "The allocator failed an internal check, as it can when an expandable segment grows on a full GPU.",
        "Lower the batch size. With expandable_segments:False the same OOM is reported with its figures.",
        candidates=TENSOR_CAUSES,
    ),
    (ErrorKind.HOST, phrase("shared memory", "Bus error", "</torch_")): Diagnosis(
        "host",
        "DataLoader workers ran out of shared memory, through which they hand over their batches.",
        "Enlarge /dev/shm (in Docker, --shm-size or --ipc=host), or use fewer workers.",
    ),
    (ErrorKind.HOST, phrase("signal: Killed")): Diagnosis(
        "host", "A DataLoader worker was killed, most often by the kernel when RAM runs out.", _LESS_RAM
    ),
    (ErrorKind.DEVICE_FAULT, phrase("timed out", "TIMEOUT", "Timeout")): Diagnosis(
        "not_oom",
        "The driver's watchdog ended a kernel that ran too long. Memory did not run out.",
        "Train on a GPU that drives no display, or turn the watchdog off. With varying shapes, turn off "
        "cudnn.benchmark if it is on: it also tries the slowest kernels.",
    ),
    (ErrorKind.DEVICE_FAULT, phrase("assert triggered", "_ASSERT", "ErrorAssert")): Diagnosis(
        "not_oom",
        "A kernel's own check failed, most often on an index or a label that is out of range.",
        _FIND_THE_KERNEL,
    ),
    (ErrorKind.DEVICE_FAULT, phrase("illegal memory", "ILLEGAL_ADDRESS", "IllegalAddress")): Diagnosis(
        "not_oom",
        "A kernel touched memory that is not its own. Memory did not run out.",
        "{find_call} which call fails. Check its lengths and indices, and whether one of "
        "its tensors has more than 2^31 elements.",
    ),
    (ErrorKind.DEVICE_FAULT, phrase("launch failure", "LAUNCH_FAILED", "LaunchFailure")): Diagnosis(
        "not_oom", "A kernel crashed, and every later call fails with it, allocations included.", _FIND_THE_KERNEL
    ),
    (ErrorKind.OTHER, phrase("out of resource")): Diagnosis(
        "not_oom",
        "A Triton kernel needs more on-chip memory than this GPU has. The GPU's main memory did not run out.",
        "Use smaller blocks or fewer stages in that kernel.",
    ),
    (ErrorKind.OTHER, phrase("killed by signal")): Diagnosis(
        "not_oom",
        "A DataLoader worker died of a signal other than those that a lack of memory causes.",
        "Run with num_workers=0 to see where it fails.",
    ),
}


KILLED = Diagnosis(
    "unknown",
    "A process was killed by SIGKILL. Most often the kernel does that when the machine or the job runs out of RAM, "
    "but so do schedulers and people. A full GPU does not.",
    "Look for an out-of-memory kill in dmesg or in the scheduler's record of the job. If there is one, use fewer "
    "DataLoader workers or a smaller shuffle buffer, or give the job more RAM.",
    candidates=("host", "not_oom"),
)
RAISED_BY_A_LIBRARY = Diagnosis(
    "unknown",
    "Python code raised this MemoryError in its own words, as some libraries do in place of the GPU's OOM.",
    "Read the handler that raised it, to see which memory ran out. A smaller batch needs less of both.",
    candidates=("host", *TENSOR_CAUSES),
)


def diagnose_error(kind: ErrorKind, text: str, figures: Figures, setup: Setup = UNKNOWN_SETUP) -> Diagnosis:
    """Diagnose an error of a known ``kind`` from its ``text`` and ``figures`` alone."""
    if kind in (ErrorKind.OOM, ErrorKind.BAD_SIZE):
        return _diagnose_figures(figures, setup)
    text = squeeze(text)
    special = (found for (of_kind, words), found in _SPECIAL_CASES.items() if of_kind is kind and words.search(text))
    diagnosis = next(special, _BY_KIND[kind])
    evidence = diagnosis.evidence
    if kind is ErrorKind.HOST and figures.requested_bytes:
        evidence += f" The request was for {format_bytes(figures.requested_bytes)}."
    remedy = diagnosis.remedy.format(
        find_call="The traceback shows" if setup.has_blocking_launches else "Run with CUDA_LAUNCH_BLOCKING=1 to see",
        less_ram="fewer DataLoader workers, a smaller prefetch_factor or"
        if setup.has_workers
        else "a smaller batch or",
    )
    return replace(diagnosis, evidence=evidence, remedy=remedy)


def while_concatenating(diagnosis: Diagnosis) -> Diagnosis:
    """The diagnosis of the same OOM, given that it came from joining the outputs of many batches."""
    if diagnosis.cause not in ("fragmentation", "unknown"):
        return diagnosis
    return Diagnosis(
        "unknown",
        f"{diagnosis.evidence} The traceback shows outputs being concatenated, and that tensor grows with each batch.",
        "Keep less of each batch, or move it to the CPU first. In transformers' Trainer, see "
        "preprocess_logits_for_metrics and eval_accumulation_steps.",
        candidates=("leak", "batch_too_large" if diagnosis.cause == "unknown" else "fragmentation"),
    )


def _diagnose_figures(figures: Figures, setup: Setup) -> Diagnosis:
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
            "The message does not say how the GPU's memory was used.",
            f"Check with nvidia-smi that the GPU is otherwise empty. {_TELL_THEM_APART}",
            candidates=(*TENSOR_CAUSES, "fragmentation", "other_process", "outside_allocator"),
        )
    if requested > capacity:
        tensor, gpu = format_compared(requested, capacity)
        return Diagnosis(
            "unknown",
            f"One tensor of {tensor} is larger than the whole GPU ({gpu}).",
            "Look in the failing batch for a very long recording or transcript. If it has none, lower the batch size.",
            candidates=("outlier", "batch_too_large", "many_short", "static"),
        )
    return _diagnose_shortage(figures, requested, capacity, figures.allocated_bytes, setup)


def _diagnose_shortage(figures: Figures, requested: int, capacity: int, allocated: int, setup: Setup) -> Diagnosis:
    reserved = figures.reserved_bytes or allocated
    free = figures.free_bytes
    if free is None:
        free = max(0, capacity - (figures.process_bytes or reserved))
    room = free if figures.allowed_bytes is None else min(free, max(0, figures.allowed_bytes - reserved))
    capped = room < min(free, requested)
    state = "{} was requested with {} free".format(*format_compared(requested, room))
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
        return _diagnose_outside(state, foreign, _own_bytes(figures, reserved, foreign + reserved), reserved)
    if fragmented:
        return Diagnosis(
            "fragmentation",
            f"{state}, while {format_bytes(idle)} ({idle / capacity:.0%} of the GPU) lay idle in torch's cache, "
            "in blocks too small to use.",
            "Lower the batch size."
            if setup.has_expandable_segments
            else "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. If it is set already, lower the batch size.",
        )
    return Diagnosis(
        "unknown",
        f"{state}. Tensors held {format_bytes(allocated)} of the GPU's {format_bytes(capacity)}.",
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


def _diagnose_outside(state: str, foreign: int, own: int | None, reserved: int) -> Diagnosis:
    make_room = "Find them with nvidia-smi, and stop them or use another GPU. Check that each rank has its own."
    if own is None:
        return Diagnosis(
            "other_process",
            f"{state}. torch held only {format_bytes(reserved)}, and {format_bytes(foreign)} was held outside it: "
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
