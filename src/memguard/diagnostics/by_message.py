"""The errors whose words tell their cause: all but the allocator's own OOM, which ``diagnosis`` has the rules for."""

from dataclasses import replace

from memguard.diagnostics.case import Case
from memguard.diagnostics.oom import KILLED_FOR_MEMORY, ErrorKind, phrase, squeeze
from memguard.diagnostics.places import LOADER
from memguard.formats.incident import Cause, Diagnosis

#: The causes that fill a GPU with tensors. They all give the same message.
TENSOR_CAUSES: tuple[Cause, ...] = ("batch_too_large", "outlier", "many_short", "static", "leak")

# The field in a remedy is filled in for the user's setup.
_FIND_THE_KERNEL = "A smaller batch is no cure. {find_call} which call fails."
_MORE_RAM = "Give the job more RAM, or watch each of its processes to see which one grows."

_BY_KIND = {
    ErrorKind.FATAL_OOM: Diagnosis(
        "outside_allocator",
        "NCCL found no room for its buffers, which it allocates outside torch's allocator.",
        "Leave it some room: use smaller batches, or call torch.cuda.empty_cache() before the first collective.",
    ),
    ErrorKind.BAD_SIZE: Diagnosis(
        "unknown",
        "The request was for an exabyte or more, which is a negative or overflowed size, not a real need.",
        "A smaller batch is no cure. Check the lengths of the failing batch and the sizes computed from them.",
        candidates=("outlier", "not_oom"),
    ),
    ErrorKind.HOST: Diagnosis(
        "host",
        "The machine ran out of RAM, not the GPU.",
        "Make what the failing line builds smaller, as with shorter examples, or give the job more RAM.",
    ),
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
        "host", "A DataLoader worker was killed, most often by the kernel when RAM runs out.", LOADER.host_remedy
    ),
    (ErrorKind.HOST, phrase("paging file", "<1455>", "memory resources", "system resources")): Diagnosis(
        "host",
        "Windows had no more memory to commit: RAM and the paging file are used up, not the GPU.",
        "Enlarge the paging file, or run fewer processes: each one that imports torch, as a DataLoader's worker does, "
        "commits several GiB.",
    ),
    (ErrorKind.HOST, KILLED_FOR_MEMORY): Diagnosis(
        "host",
        "The job was killed for using more RAM than it may. The GPU did not run out.",
        f"{_MORE_RAM} In Slurm, ask for more with --mem.",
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
    "Look for an out-of-memory kill in dmesg or in the scheduler's record of the job. If there is one, "
    f"{_MORE_RAM.lower()}",
    candidates=("host", "not_oom"),
)
RAISED_BY_A_LIBRARY = Diagnosis(
    "unknown",
    "Python code raised this MemoryError in its own words, as some libraries do in place of the GPU's OOM.",
    "Read the handler that raised it, to see which memory ran out. A smaller batch needs less of both.",
    candidates=("host", *TENSOR_CAUSES),
)


def by_wording(case: Case) -> Diagnosis:
    kind, message, cure = case.kind, squeeze(case.message), case.place and case.place.host_remedy
    special = (found for (of_kind, words), found in _SPECIAL_CASES.items() if of_kind is kind and words.search(message))
    general = replace(_BY_KIND[kind], remedy=cure) if kind is ErrorKind.HOST and cure else _BY_KIND[kind]
    diagnosis = next(special, general)
    find_call = "The traceback shows" if case.setup.has_blocking_launches else "Run with CUDA_LAUNCH_BLOCKING=1 to see"
    return replace(diagnosis, remedy=diagnosis.remedy.format(find_call=find_call))
