"""What can hold a GPU's memory apart from the model and the batch: how much each does, and what frees it."""

from memguard.diagnostics import places
from memguard.diagnostics.case import Case, of_the_gpu, request
from memguard.diagnostics.leaks import FIND_THE_LEAK, leaked_in_history
from memguard.formats.incident import Diagnosis, MemoryState
from memguard.units import GIB, format_bytes

# Shares of the GPU from which something is worth blaming.
_LEAK_SHARE, _IDLE_SHARE, _FOREIGN_SHARE, _KEPT_SHARE = 0.05, 0.05, 0.1, 0.25
_SMALL_LEAK_SHARE = 0.01  # Enough, if a batch as large has fitted before.
# A healthy process keeps a CUDA context and NCCL's buffers outside the allocator.
_USUAL_OUTSIDE_BYTES = 3 * GIB // 2
_FIND_THEM = "Find them with nvidia-smi, and stop them or use another GPU. Check that each rank has its own."

#: What something holds, the share of the GPU from which it is blamed, and the diagnosis if it is.
Holding = tuple[int, float, Diagnosis]


def _leak(case: Case, memory: MemoryState) -> Holding:
    size_bytes = max(memory.leaked_bytes, leaked_in_history(case.incident)) if case.incident else 0
    evidence = f"The memory held between steps has risen by {format_bytes(size_bytes)}, to "
    share = _SMALL_LEAK_SHARE if case.larger_step_that_fitted else _LEAK_SHARE
    return size_bytes, share, Diagnosis("leak", f"{evidence}{of_the_gpu(memory.resting_bytes, memory)}.", FIND_THE_LEAK)


def kept(case: Case, memory: MemoryState) -> Holding:
    size_bytes, incident = case.kept_bytes, case.incident
    evidence = (
        f"{of_the_gpu(size_bytes, memory)} is held between steps, beyond the weights, gradients and optimizer state."
    )
    if (leaked := _leak(case, memory))[0] > size_bytes / 2:
        return size_bytes, _KEPT_SHARE, leaked[2]
    if incident and incident.history and (incident.stage != "train" or incident.accumulate_grad_batches == 1):
        first, last = incident.history[0], incident.history[-1]
        grown_bytes = last.peak_allocated_bytes - last.resting_bytes - first.peak_allocated_bytes + first.resting_bytes
        if memory.resting_bytes - first.resting_bytes > max(grown_bytes, size_bytes / 2):
            evidence += f" It has built up since step {first.step}."
            return size_bytes, _KEPT_SHARE, Diagnosis("leak", evidence, FIND_THE_LEAK)
    remedy = (
        'Look for a loaded checkpoint (load it with map_location="cpu", and delete it), a second model, data or '
        "outputs that are kept on the GPU, or DDP's copy of the gradients (gradient_as_bucket_view=True)."
    )
    return size_bytes, _KEPT_SHARE, Diagnosis("held", evidence, remedy)


def private_pools(case: Case, memory: MemoryState) -> Holding:
    size_bytes = max((case.figures.private_pool_bytes or 0) - case.setup.host_reserve_bytes, 0)
    evidence = f"{of_the_gpu(size_bytes, memory)} is in private pools, as CUDA graphs keep for each shape they record."
    remedy = 'Pad to fewer shapes, or turn CUDA graphs off: compile without mode="reduce-overhead" or "max-autotune".'
    return size_bytes, _KEPT_SHARE, Diagnosis("held", evidence, remedy)


def _other_processes(_: Case, memory: MemoryState) -> Holding:
    evidence = f"Other processes held {of_the_gpu(memory.other_process_bytes, memory)}."
    return memory.other_process_bytes, _FOREIGN_SHARE, Diagnosis("other_process", evidence, _FIND_THEM)


def _outside_the_allocator(_: Case, memory: MemoryState) -> Holding:
    size = of_the_gpu(memory.outside_bytes, memory)
    diagnosis = Diagnosis(
        "outside_allocator",
        f"This process held {size} outside torch's allocator.",
        "Look for a library that allocates for itself, such as NCCL, cuFFT's plan cache, CuPy, JAX or TensorFlow, "
        "and limit it.",
    )
    if not memory.attributed:
        diagnosis = Diagnosis(
            "other_process",
            f"{size} was held outside torch's allocator: most often by other processes, though nothing says by whom.",
            f"{_FIND_THEM} If there are none, a library in this process allocates outside torch.",
        )
    return memory.outside_bytes - _USUAL_OUTSIDE_BYTES, _FOREIGN_SHARE, diagnosis


def _idle_cache(case: Case, memory: MemoryState) -> Holding:
    setup = case.setup
    size_bytes = memory.reserved_bytes - memory.allocated_bytes - private_pools(case, memory)[0]
    # A tensor that grows with each batch leaves the cache in pieces, and would soon fail with a whole one too.
    may_be_blamed = case.place not in (places.JOINING, places.METRIC) and memory.requested_bytes
    remedy = "Lower memory_fraction." if setup.has_sampler else "Lower the batch size."
    if not setup.has_expandable_segments:
        auto = 'the guard\'s allocator="auto" or ' if case.incident and not setup.has_auto_allocator else ""
        remedy = f"Set {auto}PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. If it is set already, {remedy.lower()}"
    evidence = (
        f"{request(case, memory)}, while {format_bytes(size_bytes)} ({size_bytes / memory.capacity_bytes:.0%} of the "
        "GPU) lay idle in torch's cache, in blocks too small to use."
    )
    would_fit = memory.expected_bytes <= memory.usable_bytes
    return size_bytes if may_be_blamed and would_fit else 0, _IDLE_SHARE, Diagnosis("fragmentation", evidence, remedy)


HOLDERS = _leak, kept, private_pools, _other_processes, _outside_the_allocator, _idle_cache
