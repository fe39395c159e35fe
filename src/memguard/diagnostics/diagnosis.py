"""Why memory ran out: one table of rules and their wording, for the guard and for ``memguard explain``.

The first rule of ``_RULES`` that has an answer decides. An error in a log is an incident with no batch and no history,
so the rules that need those have none. A rule branches on figures and on the place, never on another rule's words.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

from memguard.batches.signature import Signature
from memguard.diagnostics import places
from memguard.diagnostics.examples import find_outliers, name_of
from memguard.diagnostics.oom import KILLED_FOR_MEMORY, ErrorKind, Figures, parse_figures, phrase, squeeze
from memguard.diagnostics.trends import FIND_THE_LEAK, leaked_in_history
from memguard.formats.incident import Cause, Diagnosis, Incident, PastStep
from memguard.memory.meter import Footprint, GpuMemory
from memguard.units import GIB, MIB, format_bytes, format_compared

#: The batch plays no part in these.
OUTSIDE_PHASES = "outside a step", "optimizer"
#: The causes that fill a GPU with tensors. They all give the same message.
_TENSOR_CAUSES: tuple[Cause, ...] = ("batch_too_large", "outlier", "many_short", "static", "leak")

# Shares of the GPU from which something is worth blaming, and from which it is worth naming.
_LEAK_SHARE, _IDLE_SHARE, _FOREIGN_SHARE, _KEPT_SHARE, _NAMED_SHARE = 0.05, 0.05, 0.1, 0.25, 0.1
_SMALL_SHARE = 0.01  # Enough, if a batch as large has fitted before.
_NEARLY_FULL, _FAR_LONGER = 0.9, 1.5
# A healthy process keeps a CUDA context and NCCL's buffers outside the allocator.
_USUAL_OUTSIDE_BYTES = 3 * GIB // 2
# The allocator asks the driver for whole segments, so a request can fail with a little more than its size free.
_ROUNDING_BYTES = 128 * MIB


@dataclass(frozen=True)
class Setup:
    """What the user already has, so that no remedy recommends it. The defaults are for a run that is not known."""

    #: Whoever turned them on.
    has_expandable_segments: bool = False
    #: ``allocator="auto"``.
    has_auto_allocator: bool = False
    #: One of memguard's samplers makes the batches of this stage, and the guard resizes them.
    has_sampler: bool = False
    has_signature_fn: bool = False
    #: The guard saw the batch. In a script with no DataLoader it does not.
    has_batch: bool = True
    #: The failure ends the run, so the sampler learns nothing from it.
    is_stopping: bool = False
    #: FSDP or DeepSpeed.
    is_sharded: bool = False
    #: The step from which more layers have been trained.
    unfrozen_at: int | None = None
    #: The guard's own pools, which torch's message counts among the private ones.
    host_reserve_bytes: int = 0
    #: ``CUDA_LAUNCH_BLOCKING=1``.
    has_blocking_launches: bool = False


@dataclass(frozen=True, kw_only=True)
class Case(Incident):
    """What the rules work from. A log's has a capacity of 0 if its message does not say how the memory was used."""

    figures: Figures
    setup: Setup
    is_from_log: bool = False

    @cached_property
    def place(self) -> places.Place | None:
        """A phase includes the hooks around its own work. A step that the standing reserve caught has no traceback."""
        memory, frames = self.memory, self.error.traceback
        if known := places.place_in(frames):
            return known
        # No optimizer needs the whole model twice more.
        if self.phase == "optimizer" and memory.needed_bytes <= memory.resting_bytes + 2 * self.footprint.total_bytes:
            return places.OPTIMIZER
        if self.phase in OUTSIDE_PHASES:
            return places.caller_in(frames)
        return places.TRANSFER if self.phase == "transfer" and frames else None

    @cached_property
    def larger_step_that_fitted(self) -> PastStep | None:
        """The latest with a batch at least as large. If there is one, this batch is not to blame."""
        batch = self.signature
        return next((step for step in reversed(self.history) if batch and step.signature.covers(batch)), None)

    @cached_property
    def leaked_bytes(self) -> int:
        return max(self.memory.leaked_bytes, leaked_in_history(self))

    @property
    def had_room(self) -> bool:
        """By a log's figures, which are of one moment."""
        free_bytes = self.memory.usable_bytes - self.memory.reserved_bytes
        return self.is_from_log and free_bytes > self.memory.requested_bytes + _ROUNDING_BYTES

    @property
    def gpu_bytes(self) -> int:
        """All of it. ``memory`` has only what a cap leaves."""
        return self.figures.capacity_bytes or self.memory.capacity_bytes

    @property
    def is_capped(self) -> bool:
        return self.is_from_log and self.memory.capacity_bytes < self.gpu_bytes

    def of_the_gpu(self, size_bytes: int) -> str:
        return f"{format_bytes(size_bytes)} of the GPU's {format_bytes(self.memory.capacity_bytes)}"

    @property
    def request(self) -> str:
        memory = self.memory
        asked, free = format_compared(memory.requested_bytes, max(memory.usable_bytes - memory.reserved_bytes, 0))
        cap = f" under a cap of {format_bytes(memory.capacity_bytes)}" if self.is_capped else ""
        return f"{asked} was requested with {free} free{cap}"

    @property
    def shortage(self) -> str:
        """The figures, as whole sentences."""
        memory = self.memory
        if not memory.capacity_bytes:
            return "The message does not say how the GPU's memory was used."
        if self.is_from_log:
            return f"{self.request}. Tensors held {self.of_the_gpu(memory.allocated_bytes)}."
        needed, usable = format_compared(memory.needed_bytes, memory.usable_bytes)
        if memory.needed_bytes > memory.usable_bytes:
            return f"It needs at least {needed}, and there is {usable}."
        if memory.expected_bytes > memory.usable_bytes:
            expected, usable = format_compared(memory.expected_bytes, memory.usable_bytes)
            return f"By the memory model it needs {expected}, and there is {usable}."
        # The error did not give its request, or the rest was fragmented.
        return f"It took {needed} of the {usable} that there is, and needed more."

    def smaller_batches(self, by_hand: str) -> str:
        """How this user gets them."""
        if self.signature is not None and self.signature.batch_size == 1:
            return "No batch is smaller than one example. Cut such examples shorter, or use a larger GPU."
        if self.setup.has_sampler and self.setup.is_stopping:
            return "Give the sampler a lower ceiling (max_duration or max_frames, max_cuts or max_batch_size)."
        return "Nothing needs changing: the sampler makes such batches smaller." if self.setup.has_sampler else by_hand


def diagnose(incident: Incident, *, setup: Setup | None = None) -> Diagnosis:
    """For a failure that the guard saw."""
    return decide(Case(**vars(incident), figures=parse_figures(incident.error.message), setup=setup or Setup()))


def decide(case: Case) -> Diagnosis:
    found = next(found for rule in _RULES if (found := rule(case)))
    if case.place is places.LOADING and found.cause in ("other_process", "fragmentation"):
        found = replace(found, remedy=f"{places.LOADING.remedy} {found.remedy}")
    elif case.place and case.place in places.GATHERING and found.cause in ("leak", "held"):
        found = replace(found, remedy=case.place.remedy)
    return replace(found, evidence=" ".join([found.evidence, *_remarks(case, found.cause)]))


def _remarks(case: Case, cause: Cause) -> Iterator[str]:
    """What is worth knowing whichever rule has decided."""
    memory, kind = case.memory, ErrorKind(case.error.kind)
    if case.place and (case.is_from_log or case.place is not places.OPTIMIZER or cause != "static"):
        yield f"It happened {case.place.where}."
    if kind is ErrorKind.HOST and case.figures.requested_bytes:
        yield f"The request was for {format_bytes(case.figures.requested_bytes)}."
    if kind is not ErrorKind.OOM or not memory.capacity_bytes:
        return
    if memory.requested_bytes > case.gpu_bytes:
        asked, whole = format_compared(memory.requested_bytes, case.gpu_bytes)
        yield f"One tensor of {asked} is larger than the whole GPU ({whole})."
    if cause not in ("held", "leak"):
        named = _kept(case), _private_pools(case)
        yield from (found.evidence for size, _, found in named if size >= _NAMED_SHARE * memory.capacity_bytes)


# Errors whose words tell their cause: all but the allocator's own OOM.

_MORE_RAM = "give the job more RAM, or watch each of its processes to see which one grows."
KILLED = Diagnosis(
    "unknown",
    "A process was killed by SIGKILL. Most often the kernel does that when the machine or the job runs out of RAM, "
    "but so do schedulers and people. A full GPU does not.",
    f"Look for an out-of-memory kill in dmesg or in the scheduler's record of the job. If there is one, {_MORE_RAM}",
    candidates=("host", "not_oom"),
)
RAISED_BY_A_LIBRARY = Diagnosis(
    "unknown",
    "Python code raised this MemoryError in its own words, as some libraries do in place of the GPU's OOM.",
    "Read the handler that raised it, to see which memory ran out. A smaller batch needs less of both.",
    candidates=("host", *_TENSOR_CAUSES),
)
_NO_RAM = Diagnosis(
    "host",
    "The machine ran out of RAM, not the GPU.",
    "Make what the failing line builds smaller, as with shorter examples, or give the job more RAM.",
)
_FIND_THE_KERNEL = "A smaller batch is no cure. {find_call} which call fails."
#: By the error's kind and words. The first row that matches decides, and each kind has one for any words.
_BY_WORDING = {
    (ErrorKind.FATAL_OOM, "!handles_"): Diagnosis(
        "unknown",
        "The allocator failed an internal check, as it can when an expandable segment grows on a full GPU.",
        "Lower the batch size. With expandable_segments:False the same OOM is reported with its figures.",
        candidates=_TENSOR_CAUSES,
    ),
    (ErrorKind.FATAL_OOM, ""): Diagnosis(
        "outside_allocator",
        "NCCL found no room for its buffers, which it allocates outside torch's allocator.",
        "Leave it some room: use smaller batches, or call torch.cuda.empty_cache() before the first collective.",
    ),
    (ErrorKind.BAD_SIZE, ""): Diagnosis(
        "unknown",
        "The request was for an exabyte or more, which is a negative or overflowed size, not a real need.",
        "A smaller batch is no cure. Check the lengths of the failing batch and the sizes computed from them.",
        candidates=("outlier", "not_oom"),
    ),
    (ErrorKind.HOST, "shared memory|Bus error|</torch_"): Diagnosis(
        "host",
        "DataLoader workers ran out of shared memory, through which they hand over their batches.",
        "Enlarge /dev/shm (in Docker, --shm-size or --ipc=host), or use fewer workers.",
    ),
    (ErrorKind.HOST, "signal: Killed"): Diagnosis(
        "host", "A DataLoader worker was killed, most often by the kernel when RAM runs out.", places.LOADER.host_remedy
    ),
    (ErrorKind.HOST, "paging file|<1455>|memory resources|system resources"): Diagnosis(
        "host",
        "Windows had no more memory to commit: RAM and the paging file are used up, not the GPU.",
        "Enlarge the paging file, or run fewer processes: each one that imports torch, as a DataLoader's worker does, "
        "commits several GiB.",
    ),
    (ErrorKind.HOST, KILLED_FOR_MEMORY.pattern): Diagnosis(
        "host",
        "The job was killed for using more RAM than it may. The GPU did not run out.",
        f"In Slurm, ask for more with --mem. Elsewhere, {_MORE_RAM}",
    ),
    (ErrorKind.HOST, ""): _NO_RAM,
    (ErrorKind.INDEX_LIMIT, ""): Diagnosis(
        "batch_too_large",
        "A tensor has more elements than a kernel's 32-bit indices reach (2^31). Memory did not run out.",
        "Limit the size of a batch, for example with max_duration. A GPU with more memory would not help.",
    ),
    (ErrorKind.PERHAPS_OOM, ""): Diagnosis(
        "unknown",
        "A library failed as it does on a full GPU, but it fails in the same way for other reasons.",
        "Try a much smaller batch. If that fails too, check the inputs and the versions of the CUDA libraries.",
        candidates=(*_TENSOR_CAUSES, "other_process", "outside_allocator", "not_oom"),
    ),
    (ErrorKind.DEVICE_FAULT, "timed out|TIMEOUT|Timeout"): Diagnosis(
        "not_oom",
        "The driver's watchdog ended a kernel that ran too long. Memory did not run out.",
        "Train on a GPU that drives no display, or turn the watchdog off. With varying shapes, turn off "
        "cudnn.benchmark if it is on: it also tries the slowest kernels.",
    ),
    (ErrorKind.DEVICE_FAULT, "assert triggered|_ASSERT|ErrorAssert"): Diagnosis(
        "not_oom", "A kernel's own check failed, most often on an index or a label out of range.", _FIND_THE_KERNEL
    ),
    (ErrorKind.DEVICE_FAULT, "illegal memory|ILLEGAL_ADDRESS|IllegalAddress"): Diagnosis(
        "not_oom",
        "A kernel touched memory that is not its own. Memory did not run out.",
        "{find_call} which call fails. Check its lengths and indices, and whether a tensor has over 2^31 elements.",
    ),
    (ErrorKind.DEVICE_FAULT, "launch failure|LAUNCH_FAILED|LaunchFailure"): Diagnosis(
        "not_oom", "A kernel crashed, and every later call fails with it, allocations included.", _FIND_THE_KERNEL
    ),
    (ErrorKind.DEVICE_FAULT, ""): Diagnosis("not_oom", "A GPU call failed, not for lack of memory.", _FIND_THE_KERNEL),
    (ErrorKind.OTHER, "out of resource"): Diagnosis(
        "not_oom",
        "A Triton kernel needs more on-chip memory than this GPU has. The GPU's main memory did not run out.",
        "Use smaller blocks or fewer stages in that kernel.",
    ),
    (ErrorKind.OTHER, "killed by signal"): Diagnosis(
        "not_oom",
        "A DataLoader worker died of a signal other than those that a lack of memory causes.",
        "Run with num_workers=0 to see where it fails.",
    ),
    (ErrorKind.OTHER, ""): Diagnosis("not_oom", "This error is not about a lack of memory.", "Read its traceback."),
}


def _by_wording(case: Case) -> Diagnosis | None:
    kind, message = ErrorKind(case.error.kind), squeeze(case.error.message)
    if kind is ErrorKind.OOM:
        return None
    found = next(found for (of, words), found in _BY_WORDING.items() if of is kind and phrase(words).search(message))
    if found is _NO_RAM and case.place and case.place.host_remedy:
        return replace(found, remedy=case.place.host_remedy)
    if kind is ErrorKind.INDEX_LIMIT:
        return replace(found, remedy=case.smaller_batches(found.remedy))
    find_call = "The traceback shows" if case.setup.has_blocking_launches else "Run with CUDA_LAUNCH_BLOCKING=1 to see"
    return replace(found, remedy=found.remedy.format(find_call=find_call))


# What holds the GPU's memory, apart from the model and the batch.

#: What something holds, the share of the GPU from which it is blamed, and the diagnosis if it is.
_Holding = tuple[int, float, Diagnosis]
_FIND_THEM = "Find them with nvidia-smi, and stop them or use another GPU. Check that each rank has its own."


def _held_elsewhere(case: Case) -> Diagnosis | None:
    """Memory that went elsewhere is to blame if there is much of it, and the step would have fitted in it."""
    memory = case.memory
    if not memory.capacity_bytes or case.had_room:
        return None
    holders = _leak, _kept, _private_pools, _other_processes, _outside_the_allocator, _idle_cache
    blamed = [
        (size_bytes, diagnosis)
        for size_bytes, share, diagnosis in (holder(case) for holder in holders)
        if size_bytes >= max(share * memory.capacity_bytes, memory.expected_bytes - memory.usable_bytes, 1)
    ]
    return max(blamed, key=lambda holder: holder[0])[1] if blamed else None


def _leak(case: Case) -> _Holding:
    size_bytes, held = case.leaked_bytes, case.memory.resting_bytes
    evidence = f"The memory held between steps has risen by {format_bytes(size_bytes)}, to {case.of_the_gpu(held)}."
    share = _SMALL_SHARE if case.larger_step_that_fitted else _LEAK_SHARE
    return size_bytes, share, Diagnosis("leak", evidence, FIND_THE_LEAK)


def _kept(case: Case) -> _Holding:
    memory = case.memory
    size_bytes = memory.resting_bytes - case.footprint.total_bytes if memory.kept_bytes is None else memory.kept_bytes
    if (leak := _leak(case))[0] > size_bytes / 2:
        return size_bytes, _KEPT_SHARE, leak[2]
    held = f"{case.of_the_gpu(size_bytes)} is held between steps, beyond the weights, gradients and optimizer state."
    if case.history and (case.stage != "train" or case.accumulate_grad_batches == 1):  # Too fast a leak for a trend.
        first, last = case.history[0], case.history[-1]
        grown_bytes = last.peak_allocated_bytes - last.resting_bytes - first.peak_allocated_bytes + first.resting_bytes
        if memory.resting_bytes - first.resting_bytes > max(grown_bytes, size_bytes / 2):
            evidence = f"{held} It has built up since step {first.step}."
            return size_bytes, _KEPT_SHARE, Diagnosis("leak", evidence, FIND_THE_LEAK)
    remedy = (
        'Look for a loaded checkpoint (load it with map_location="cpu", and delete it), a second model, data or '
        "outputs that are kept on the GPU, or DDP's copy of the gradients (gradient_as_bucket_view=True)."
    )
    return size_bytes, _KEPT_SHARE, Diagnosis("held", held, remedy)


def _private_pools(case: Case) -> _Holding:
    size_bytes = max((case.figures.private_pool_bytes or 0) - case.setup.host_reserve_bytes, 0)
    evidence = f"{case.of_the_gpu(size_bytes)} is in private pools, as CUDA graphs keep for each shape they record."
    remedy = 'Pad to fewer shapes, or turn CUDA graphs off: compile without mode="reduce-overhead" or "max-autotune".'
    return size_bytes, _KEPT_SHARE, Diagnosis("held", evidence, remedy)


def _other_processes(case: Case) -> _Holding:
    evidence = f"Other processes held {case.of_the_gpu(case.memory.other_process_bytes)}."
    return case.memory.other_process_bytes, _FOREIGN_SHARE, Diagnosis("other_process", evidence, _FIND_THEM)


def _outside_the_allocator(case: Case) -> _Holding:
    size = case.of_the_gpu(case.memory.outside_bytes)
    own = Diagnosis(
        "outside_allocator",
        f"This process held {size} outside torch's allocator.",
        "Look for a library that allocates for itself, such as NCCL, cuFFT's plan cache, CuPy, JAX or TensorFlow, "
        "and limit it.",
    )
    anyones = Diagnosis(
        "other_process",
        f"{size} was held outside torch's allocator: most often by other processes, though nothing says by whom.",
        f"{_FIND_THEM} If there are none, a library in this process allocates outside torch.",
    )
    return case.memory.outside_bytes - _USUAL_OUTSIDE_BYTES, _FOREIGN_SHARE, own if case.memory.attributed else anyones


def _idle_cache(case: Case) -> _Holding:
    memory, setup = case.memory, case.setup
    size_bytes = memory.reserved_bytes - memory.allocated_bytes - _private_pools(case)[0]
    remedy = "Lower memory_fraction." if setup.has_sampler else "Lower the batch size."
    if not setup.has_expandable_segments:
        auto = "" if case.is_from_log or setup.has_auto_allocator else 'the guard\'s allocator="auto" or '
        remedy = f"Set {auto}PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. If it is set already, {remedy.lower()}"
    evidence = (
        f"{case.request}, while {format_bytes(size_bytes)} ({size_bytes / memory.capacity_bytes:.0%} of the GPU) lay "
        "idle in torch's cache, in blocks too small to use."
    )
    would_fit = memory.requested_bytes > 0 and memory.expected_bytes <= memory.usable_bytes
    # A tensor that grows with each batch leaves the cache in pieces, and would soon fail with a whole one too.
    is_blamed = would_fit and case.place not in places.GATHERING
    return size_bytes if is_blamed else 0, _IDLE_SHARE, Diagnosis("fragmentation", evidence, remedy)


# The model, the place and the batch.

_LOWER_THE_SIZE = "Lower the batch size, or let one of memguard's samplers choose it."


def static_diagnosis(footprint: Footprint, gpu: GpuMemory, *, is_sharded: bool, lead: str = "") -> Diagnosis:
    usable_bytes = gpu.capacity_bytes - gpu.outside_bytes
    left_bytes = usable_bytes - footprint.total_bytes
    verdict = f"leaves {format_bytes(left_bytes)}" if left_bytes > 0 else f"is {format_bytes(-left_bytes)} too much"
    evidence = f"{lead}{footprint}, which {verdict} on a GPU of {format_bytes(gpu.capacity_bytes)}."
    shard = f"Shard the model over {footprint.gpus_needed(usable_bytes)} or more such GPUs (FSDP or DeepSpeed)"
    less = "train fewer parameters, or use an optimizer with less state"
    less = less if footprint.optimizer_bytes else "or train fewer parameters"
    remedy = f"No batch size cures this. {'Use more GPUs' if is_sharded else shard}, {less}."
    return Diagnosis("static", evidence, remedy)


def _static(case: Case, lead: str = "") -> Diagnosis:
    return static_diagnosis(case.footprint, case.memory, is_sharded=case.setup.is_sharded, lead=lead)


def is_model_too_large(footprint: Footprint, gpu: GpuMemory) -> bool:
    """Whether it cannot fit even with no batch. A large share that a library such as JAX has taken counts as free."""
    is_taken = gpu.outside_bytes - _USUAL_OUTSIDE_BYTES >= _FOREIGN_SHARE * gpu.capacity_bytes
    return footprint.total_bytes > gpu.capacity_bytes - (_USUAL_OUTSIDE_BYTES if is_taken else gpu.outside_bytes)


def _model_too_large(case: Case) -> Diagnosis | None:
    return _static(case) if is_model_too_large(case.footprint, case.memory) else None


def _outlier(case: Case) -> Diagnosis | None:
    found = [] if case.phase in OUTSIDE_PHASES else find_outliers(case)
    if not found or case.place not in (None, places.TRANSFER) or case.larger_step_that_fitted:
        return None
    first, rows = found[0], tuple(outlier.row for outlier in found)
    others = [example for row, example in enumerate(case.examples) if row not in rows]
    rest_bytes = case.memory.resting_bytes + Signature.holding(others).cost(case.slopes) if others else 0
    if rest_bytes > case.memory.usable_bytes and not first.is_dense and first.row not in case.failed_alone:
        return None  # The other examples are too many by themselves.
    more = f" {len(rows) - 1} more are like it." if len(rows) > 1 else ""
    evidence = f"{name_of(first.row, case.examples[first.row])} {first.evidence}.{more}"
    remedy = "Check that transcript." if first.is_dense else "Check that example, or cut it shorter."
    return Diagnosis("outlier", evidence, remedy, culprits=rows)


def _by_place(case: Case) -> Diagnosis | None:
    if (place := case.place) is None or (case.signature and place is places.TRANSFER):
        return None
    if place is places.OPTIMIZER and not case.is_from_log:
        evidence = _static(case, "the optimizer's step does not fit, whatever the batch: ").evidence
        return Diagnosis("static", f"{evidence} {case.shortage}", place.remedy)
    # The guard's history would have shown a leak.
    cause, *others = causes = tuple(cause for cause in place.causes if case.is_from_log or cause != "leak")
    return Diagnosis("unknown" if others else cause, case.shortage, place.remedy, causes if others else ())


def _left_out(case: Case) -> Diagnosis | None:
    if not (rows := case.failed_alone):
        return None
    example, unit = case.examples[rows[0]], case.signature.unit if case.signature else "frames"
    evidence = f"{name_of(rows[0], example)}, of {example.frames} {unit} and {example.tokens} tokens, does not fit."
    return Diagnosis("outlier", evidence, "Cut such examples shorter.", culprits=rows)


def _longer_than_trained(case: Case) -> Diagnosis | None:
    batch, trained_frames = case.signature, case.trained_frames
    if not batch or not trained_frames or batch.frames <= _FAR_LONGER * trained_frames or case.larger_step_that_fitted:
        return None
    evidence = f"this {case.stage} batch has {batch.frames} {batch.unit}, and no training batch had more than"
    smaller = "Evaluate in smaller batches, or cut" if batch.batch_size > 1 else "Cut"
    remedy = f"{smaller} these examples to the training length, or run them in chunks."
    return Diagnosis("batch_too_large", f"{evidence} {trained_frames}. {case.shortage}", remedy)


def _no_room_for_any(case: Case) -> Diagnosis | None:
    is_nearly_full = case.footprint.total_bytes > 0.8 * case.memory.usable_bytes and not case.history
    if not is_nearly_full or len(case.examples) != 1 or 0 < (case.trained_frames or 0) < case.examples[0].frames:
        return None
    return _static(case, "ordinary examples fail even alone: ")


def _many_short(case: Case) -> Diagnosis | None:
    batch, past = case.signature, [step.signature for step in case.history]
    if batch is None or not past:
        return None
    most_examples = max(size.batch_size for size in past)
    is_usual_volume = batch.batch_size * batch.frames <= 1.15 * max(size.batch_size * size.frames for size in past)
    is_short = batch.frames < 0.9 * median(size.frames for size in past)
    if not (batch.batch_size > most_examples and is_usual_volume and is_short):
        return None
    by_hand = "Cap the number of examples in a batch. memguard's samplers do so for the short buckets alone."
    return Diagnosis(
        "many_short",
        f"{batch.batch_size} examples is a record (before: {most_examples}), at an ordinary "
        f"{batch.batch_size * batch.frames} padded {batch.unit}. Each example costs memory however short it is.",
        case.smaller_batches(by_hand),
    )


def _not_the_batch(case: Case) -> Diagnosis | None:
    memory, earlier = case.memory, case.larger_step_that_fitted
    if case.phase in OUTSIDE_PHASES or (earlier and case.phase == "transfer"):
        remedy = "Look at the work around the steps and updates, such as a hook or code that logs."
        evidence = f"it came from outside a step. {case.shortage}"
        return Diagnosis("outside_step", evidence, case.place.remedy if case.place else remedy)
    if earlier is None:
        return None
    if (unfrozen_at := case.setup.unfrozen_at) is not None and earlier.step < unfrozen_at:
        evidence = f"a batch as large has fitted, but more layers are trained from step {unfrozen_at} on."
        return Diagnosis("batch_too_large", f"{evidence} {case.shortage}", case.smaller_batches(_LOWER_THE_SIZE))
    evidence = f"a batch as large has fitted before. {case.shortage}"
    rise_bytes = memory.resting_bytes - earlier.resting_bytes
    if earlier.step and rise_bytes >= _SMALL_SHARE * memory.capacity_bytes:
        evidence += f" {format_bytes(rise_bytes)} more is held between steps than at step {earlier.step}."
    remedy = "Look for what changed, such as random augmentation or a rare branch of the model."
    return Diagnosis("unknown", evidence, remedy, candidates=("static", "leak", "fragmentation", "other_process"))


def _full_of_tensors(case: Case) -> Diagnosis | None:
    """With no history, the causes that fill a GPU with tensors cannot be told apart."""
    if not case.is_from_log:
        return None
    if case.had_room:
        return Diagnosis(
            "unknown",
            f"{case.request}, so by these figures it should have fitted.",
            "Check whether another process held the memory for a moment, and whether the driver limits the size of "
            "one allocation.",
            candidates=("other_process", "outside_allocator", "not_oom"),
        )
    candidates = _TENSOR_CAUSES
    remedy = (
        "If it fails at batch size 1 or in the optimizer, the model is too large for the GPU. If it fails on rare "
        "batches, look for a very long example or very many short ones. If memory climbs from step to step, it is a "
        "leak. Otherwise lower the batch size."
    )
    if not case.memory.capacity_bytes:
        candidates += "fragmentation", "other_process", "outside_allocator"
        remedy = f"Check with nvidia-smi that the GPU is otherwise empty. {remedy}"
    elif case.memory.requested_bytes > case.gpu_bytes:
        candidates = tuple(cause for cause in candidates if cause != "leak")
        remedy = "Look in the failing batch for a very long recording or transcript. If it has none, lower its size."
    elif case.is_capped:
        remedy = f"Raise the cap if you can. {remedy}"
    return Diagnosis("unknown", case.shortage, remedy, candidates)


def _too_large(case: Case) -> Diagnosis:
    memory = case.memory
    if case.signature is None and not case.setup.has_batch:
        remedy = "Lower the batch size. If batches come from a torch DataLoader, the guard can tell more."
        return Diagnosis("unknown", f"the guard saw no batch. {case.shortage}", remedy, _TENSOR_CAUSES)
    if case.signature is None:
        remedy = "Give the guard signature_fn=, so that it can tell more."
        remedy = "Check why your function gave no signature for this batch." if case.setup.has_signature_fn else remedy
        return Diagnosis("unknown", f"the batch's layout is unknown. {case.shortage}", remedy, _TENSOR_CAUSES)
    if memory.predicted_bytes is not None and memory.expected_bytes < _NEARLY_FULL * memory.usable_bytes:
        return Diagnosis(
            "unknown",
            f"the memory model expected it to fit in {format_bytes(memory.predicted_bytes)}. {case.shortage}",
            "Look for a process that takes memory for a moment, or for a request that the model has not seen yet.",
            candidates=("other_process", "outside_allocator", "fragmentation", "batch_too_large"),
        )
    remedy = case.smaller_batches(_LOWER_THE_SIZE)
    return Diagnosis("batch_too_large", case.shortage, f"{case.place.remedy} {remedy}" if case.place else remedy)


_RULES = (
    _by_wording,
    _model_too_large,
    _outlier,
    _held_elsewhere,
    _by_place,
    _left_out,
    _longer_than_trained,
    _no_room_for_any,
    _many_short,
    _not_the_batch,
    _full_of_tensors,
    _too_large,
)
