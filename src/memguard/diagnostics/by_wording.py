"""What the words of an error show about its cause."""

from dataclasses import replace

from memguard.diagnostics.by_figures import TENSOR_CAUSES, diagnose_figures
from memguard.diagnostics.message import Figures, phrase, squeeze
from memguard.diagnostics.oom import ErrorKind
from memguard.formats.causes import Diagnosis
from memguard.units import format_bytes

_FIND_THE_KERNEL = "A smaller batch is no cure. Run with CUDA_LAUNCH_BLOCKING=1 to see which call fails."
_LESS_RAM = "Use fewer DataLoader workers, a smaller prefetch_factor or shuffle buffer, or give the job more RAM."

_BY_KIND = {
    ErrorKind.FATAL_OOM: Diagnosis(
        "outside_allocator",
        "NCCL found no room for its buffers, which it allocates outside torch's allocator.",
        "Leave it some room: use smaller batches, or call torch.cuda.empty_cache() before the first collective.",
    ),
    ErrorKind.HOST: Diagnosis("host", "The machine ran out of RAM, not the device.", _LESS_RAM),
    ErrorKind.INDEX_LIMIT: Diagnosis(
        "batch_too_large",
        "A tensor has more elements than a kernel's 32-bit indices reach (2^31). Memory did not run out.",
        "Limit the size of a batch, for example with max_duration. A GPU with more memory would not help.",
    ),
    ErrorKind.PERHAPS_OOM: Diagnosis(
        "unknown",
        "A library failed as it does on a full device, but it fails in the same way for other reasons.",
        "Try a much smaller batch. If that fails too, check the inputs and the versions of the CUDA libraries.",
        candidates=(*TENSOR_CAUSES, "other_process", "outside_allocator", "not_oom"),
    ),
    ErrorKind.DEVICE_FAULT: Diagnosis(
        "not_oom", "A call to the device failed, not for lack of memory.", _FIND_THE_KERNEL
    ),
    ErrorKind.OTHER: Diagnosis("not_oom", "This error is not about a lack of memory.", "Read its traceback."),
}

_SPECIAL_CASES = {
    (ErrorKind.FATAL_OOM, phrase("!handles_")): Diagnosis(
        "unknown",
        "The allocator failed an internal check, as it can when an expandable segment grows on a full device.",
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
        "Train on a device that drives no display, or turn the watchdog off. With varying shapes, turn off "
        "cudnn.benchmark, which also tries the slowest kernels.",
    ),
    (ErrorKind.DEVICE_FAULT, phrase("assert triggered", "_ASSERT", "ErrorAssert")): Diagnosis(
        "not_oom",
        "A kernel's own check failed, most often on an index or a label that is out of range.",
        _FIND_THE_KERNEL,
    ),
    (ErrorKind.DEVICE_FAULT, phrase("illegal memory", "ILLEGAL_ADDRESS", "IllegalAddress")): Diagnosis(
        "not_oom",
        "A kernel touched memory that is not its own. Memory did not run out.",
        "Run with CUDA_LAUNCH_BLOCKING=1 to see which call fails. Check its lengths and indices, and whether one of "
        "its tensors has more than 2^31 elements.",
    ),
    (ErrorKind.DEVICE_FAULT, phrase("launch failure", "LAUNCH_FAILED", "LaunchFailure")): Diagnosis(
        "not_oom", "A kernel crashed, and every later call fails with it, allocations included.", _FIND_THE_KERNEL
    ),
    (ErrorKind.OTHER, phrase("out of resource")): Diagnosis(
        "not_oom",
        "A Triton kernel needs more on-chip memory than this device has. The device's main memory did not run out.",
        "Use smaller blocks or fewer stages in that kernel.",
    ),
    (ErrorKind.OTHER, phrase("killed by signal")): Diagnosis(
        "not_oom",
        "A DataLoader worker died of a signal other than those that a lack of memory brings.",
        "Run with num_workers=0 to see where it fails.",
    ),
}


def diagnose_error(kind: ErrorKind, text: str, figures: Figures) -> Diagnosis:
    """Diagnose an error of a known ``kind`` from its ``text`` and ``figures`` alone."""
    if kind in (ErrorKind.OOM, ErrorKind.BAD_SIZE):
        return diagnose_figures(figures)
    text = squeeze(text)
    special = (found for (of_kind, words), found in _SPECIAL_CASES.items() if of_kind is kind and words.search(text))
    diagnosis = next(special, _BY_KIND[kind])
    if kind is ErrorKind.HOST and figures.requested_bytes:
        request = f"The request was for {format_bytes(figures.requested_bytes)}."
        return replace(diagnosis, evidence=f"{diagnosis.evidence} {request}")
    return diagnosis
