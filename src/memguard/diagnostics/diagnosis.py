"""Why a step ran out of memory, from the GPU's figures, the batch and the run so far."""

from dataclasses import replace
from statistics import median

from memguard.batches.signature import Signature
from memguard.diagnostics.by_message import TENSOR_CAUSES, diagnose_error
from memguard.diagnostics.leaks import FIND_THE_LEAK, leaked_in_history
from memguard.diagnostics.message import parse_figures
from memguard.diagnostics.oom import ErrorKind
from memguard.diagnostics.outliers import find_outliers, is_ordinary, name_of
from memguard.diagnostics.setup import UNKNOWN_SETUP, Setup
from memguard.formats.causes import Diagnosis
from memguard.formats.incident import Footprint, Incident, PastStep
from memguard.units import GIB, format_bytes, format_compared

# Shares of the GPU from which something is worth blaming.
_LEAK_SHARE, _FOREIGN_SHARE, _IDLE_SHARE, _KEPT_SHARE = 0.05, 0.1, 0.08, 0.25
_SMALL_LEAK_SHARE = 0.01  # Enough, if a batch as large has fitted before.
_USUAL_OUTSIDE_BYTES = 2 * GIB
_NEARLY_FULL = 0.9
_SAMPLER_ADAPTS = "Nothing needs changing: the sampler makes such batches smaller."
_LOWER_THE_CEILING = (
    "Give the sampler a lower ceiling (max_duration or max_frames, max_cuts or max_batch_size), or shorter examples."
)
_CUT_SHORTER = "No batch is smaller than one example. Cut such examples shorter, or use a larger GPU."


def diagnose(incident: Incident, *, is_hopeless: bool = False, setup: Setup = UNKNOWN_SETUP) -> Diagnosis:
    """``is_hopeless`` says that ordinary examples keep failing alone."""
    kind, message, memory = ErrorKind(incident.error.kind), incident.error.message, incident.memory
    if "16" in incident.precision or "transformer-engine" in incident.precision:
        setup = replace(setup, has_mixed_precision=True)
    if kind is not ErrorKind.OOM:
        diagnosis = diagnose_error(kind, message, parse_figures(message), setup)
        return _past_index_limit(incident, diagnosis, setup) if kind is ErrorKind.INDEX_LIMIT else diagnosis
    if incident.footprint.total_bytes > memory.capacity_bytes - memory.outside_bytes:
        return static_diagnosis(incident.footprint, memory.capacity_bytes, memory.outside_bytes, setup=setup)
    return (
        (None if is_hopeless else _outlier(incident))
        or _held_elsewhere(incident)
        or _fragmentation(incident, setup)
        or _held_between_steps(incident, is_hopeless)
        or _static(incident, is_hopeless, setup)
        or _too_long_alone(incident)
        or _many_short(incident, setup)
        or _too_large(incident, setup)
    )


def after_stopping(diagnosis: Diagnosis) -> Diagnosis:
    """For a failure that ends the run, from which the sampler learns nothing."""
    return replace(diagnosis, remedy=_LOWER_THE_CEILING) if diagnosis.remedy == _SAMPLER_ADAPTS else diagnosis


def static_diagnosis(
    footprint: Footprint, capacity_bytes: int, outside_bytes: int, lead: str = "", *, setup: Setup = UNKNOWN_SETUP
) -> Diagnosis:
    usable_bytes = capacity_bytes - outside_bytes
    left_bytes = usable_bytes - footprint.total_bytes
    verdict = f"leaves {format_bytes(left_bytes)}" if left_bytes > 0 else f"is {format_bytes(-left_bytes)} too much"
    evidence = f"{lead}{footprint}, which {verdict} on a GPU of {format_bytes(capacity_bytes)}."
    if footprint.total_bytes < usable_bytes / 2:
        checkpointing = "" if setup.has_activation_checkpointing else "activation checkpointing, "
        precision = "" if setup.has_mixed_precision else "mixed precision, "
        remedy = f"Use {checkpointing}{precision}shorter examples or a larger GPU."
    else:
        shard = f"Shard the model over {footprint.gpus_needed(usable_bytes)} or more such GPUs (FSDP or DeepSpeed)"
        less = "train fewer parameters, or use an optimizer with less state"
        remedy = f"{'Use more GPUs' if setup.is_sharded else shard}, "
        remedy += f"{less}." if footprint.optimizer_bytes else "or train fewer parameters."
    return Diagnosis("static", evidence, f"No batch size cures this. {remedy}")


def _past_index_limit(incident: Incident, diagnosis: Diagnosis, setup: Setup) -> Diagnosis:
    if incident.failed_alone:
        row = incident.failed_alone[0]
        evidence = f"{name_of(row, incident.examples[row])} fails even alone. {diagnosis.evidence}"
        return Diagnosis("outlier", evidence, "Cut such examples shorter.", culprits=incident.failed_alone)
    return replace(diagnosis, remedy=_smaller_batches(incident, setup, diagnosis.remedy))


def _smaller_batches(incident: Incident, setup: Setup, by_hand: str) -> str:
    if incident.signature is not None and incident.signature.batch_size == 1:
        return _CUT_SHORTER
    return _SAMPLER_ADAPTS if setup.has_sampler else by_hand


def _larger_step_that_fitted(incident: Incident) -> PastStep | None:
    """The latest step that fitted with a batch at least as large. If there is one, this batch is not to blame."""
    batch = incident.signature
    return next((step for step in reversed(incident.history) if batch and step.signature.covers(batch)), None)


def _outlier(incident: Incident) -> Diagnosis | None:
    found = find_outliers(incident)
    if not found or incident.phase == "optimizer" or _larger_step_that_fitted(incident):
        return None
    rows = sorted(found, key=lambda row: (row not in incident.failed_alone, -incident.examples[row].tokens))
    has_long_transcript = "the usual is" in found[rows[0]]
    if not has_long_transcript and rows[0] not in incident.failed_alone and _fails_without(incident, rows):
        return None
    more = f" {len(rows) - 1} more are like it." if len(rows) > 1 else ""
    remedy = "Check that transcript." if has_long_transcript else "Check that example, or cut it shorter."
    return Diagnosis("outlier", f"{found[rows[0]]}.{more}", remedy, culprits=tuple(rows))


def _fails_without(incident: Incident, rows: list[int]) -> bool:
    """Whether the memory model says that the batch's other examples are too many by themselves."""
    others = [example for row, example in enumerate(incident.examples) if row not in rows]
    if not others:
        return False
    rest_bytes, memory = Signature.holding(others).cost(incident.slopes), incident.memory
    return memory.resting_bytes + rest_bytes > memory.usable_bytes


def _held_elsewhere(incident: Incident) -> Diagnosis | None:
    """Memory that went elsewhere is to blame if there is much of it, and the step would have fitted in it."""
    memory = incident.memory
    short_bytes = memory.expected_bytes - memory.usable_bytes
    capacity = format_bytes(memory.capacity_bytes)
    leaked_bytes = max(memory.leaked_bytes, leaked_in_history(incident))
    holders = [
        (
            leaked_bytes,
            _SMALL_LEAK_SHARE if _larger_step_that_fitted(incident) else _LEAK_SHARE,
            Diagnosis(
                "leak",
                f"the memory held between steps has risen by {format_bytes(leaked_bytes)}, to "
                f"{format_bytes(memory.resting_bytes)} of {capacity}.",
                FIND_THE_LEAK,
            ),
        ),
        (
            memory.other_process_bytes,
            _FOREIGN_SHARE,
            Diagnosis(
                "other_process",
                f"other processes hold {format_bytes(memory.other_process_bytes)} of the GPU's {capacity}.",
                "Find them with nvidia-smi, and check that each rank has a GPU of its own.",
            ),
        ),
        (
            memory.outside_bytes - _USUAL_OUTSIDE_BYTES,
            _FOREIGN_SHARE,
            Diagnosis(
                "outside_allocator" if memory.attributed else "unknown",
                f"{format_bytes(memory.outside_bytes)} of the GPU's {capacity} is held outside torch's allocator"
                + (", by this process." if memory.attributed else ". Without NVML it is not known by whom."),
                "Look for a library that allocates for itself, such as NCCL, cuFFT's plan cache, CuPy or JAX.",
                candidates=() if memory.attributed else ("other_process", "outside_allocator"),
            ),
        ),
    ]
    large_enough = [
        (size_bytes, diagnosis)
        for size_bytes, share, diagnosis in holders
        if size_bytes >= max(share * memory.capacity_bytes, short_bytes)
    ]
    return max(large_enough, key=lambda holder: holder[0])[1] if large_enough else None


def _fragmentation(incident: Incident, setup: Setup) -> Diagnosis | None:
    memory = incident.memory
    idle_bytes = memory.reserved_bytes - memory.allocated_bytes
    would_fit = memory.expected_bytes <= memory.usable_bytes
    if not (memory.requested_bytes and would_fit and idle_bytes >= _IDLE_SHARE * memory.capacity_bytes):
        return None
    remedy = "Lower memory_fraction." if setup.has_sampler else "Lower memory_fraction or the batch size."
    if not setup.has_expandable_segments:
        auto = "" if setup.has_auto_allocator else 'allocator="auto" or '
        remedy = f"Use {auto}PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or lower memory_fraction."
    return Diagnosis(
        "fragmentation",
        f"{format_bytes(memory.requested_bytes)} was requested while {format_bytes(idle_bytes)} lay idle in torch's "
        "cache, in blocks too small to use.",
        remedy,
    )


def _held_between_steps(incident: Incident, is_hopeless: bool) -> Diagnosis | None:
    """Ordinary examples fail alone, and what fills the GPU is neither they nor the model."""
    memory = incident.memory
    kept_bytes = memory.resting_bytes - incident.footprint.total_bytes
    fail_alone = is_hopeless or any(is_ordinary(incident, row) for row in incident.failed_alone)
    if not fail_alone or kept_bytes < _KEPT_SHARE * memory.capacity_bytes:
        return None
    evidence = (
        f"{format_bytes(kept_bytes)} of the GPU's {format_bytes(memory.capacity_bytes)} is held between steps, "
        "beyond the weights, gradients and optimizer state."
    )
    has_risen = incident.history and memory.resting_bytes - incident.history[0].resting_bytes > kept_bytes / 2
    if has_risen and (incident.stage != "train" or incident.accumulate_grad_batches == 1):
        return Diagnosis("leak", f"{evidence} It has built up since step {incident.history[0].step}.", FIND_THE_LEAK)
    return Diagnosis("unknown", evidence, FIND_THE_LEAK, candidates=("leak", "static"))


def _static(incident: Incident, is_hopeless: bool, setup: Setup) -> Diagnosis | None:
    is_nearly_full = incident.footprint.total_bytes > 0.8 * incident.memory.usable_bytes and not incident.history
    if incident.phase == "optimizer":
        lead = "the optimizer's step does not fit, whatever the batch: "
    elif is_hopeless or (is_nearly_full and any(is_ordinary(incident, row) for row in incident.failed_alone)):
        lead = "ordinary examples fail even alone: "
    else:
        return None
    memory = incident.memory
    return static_diagnosis(incident.footprint, memory.capacity_bytes, memory.outside_bytes, lead, setup=setup)


def _too_long_alone(incident: Incident) -> Diagnosis | None:
    if not incident.failed_alone:
        return None
    row = incident.failed_alone[0]
    example, unit = incident.examples[row], incident.signature.unit if incident.signature else "frames"
    evidence = f"{name_of(row, example)}, of {example.frames} {unit} and {example.tokens} tokens, does not fit alone."
    if incident.history or len(incident.examples) > 1:
        return Diagnosis("outlier", evidence, "Cut such examples shorter.", culprits=incident.failed_alone)
    remedy = "Nothing has fitted yet to compare it with. If the next ones fail too, the model is too large."
    return Diagnosis("unknown", evidence, remedy, candidates=("outlier", "static"), culprits=incident.failed_alone)


def _many_short(incident: Incident, setup: Setup) -> Diagnosis | None:
    batch, past = incident.signature, [step.signature for step in incident.history]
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
        _smaller_batches(incident, setup, by_hand),
    )


def _too_large(incident: Incident, setup: Setup) -> Diagnosis:
    memory, batch = incident.memory, incident.signature
    needed, usable = format_compared(memory.needed_bytes, memory.usable_bytes)
    sizes = f"it needs at least {needed}, and there is {usable}."
    if memory.needed_bytes <= memory.usable_bytes < (memory.predicted_bytes or 0):
        predicted, usable = format_compared(memory.predicted_bytes or 0, memory.usable_bytes)
        sizes = f"by the memory model it needs {predicted}, and there is {usable}."
    elif memory.needed_bytes <= memory.usable_bytes:  # The error did not give its request, or the rest was fragmented.
        sizes = f"it took {needed} of the {usable} that there is, and needed more."
    earlier = _larger_step_that_fitted(incident)
    if earlier or incident.phase == "outside a step":
        lead = "a batch as large has fitted before, but now" if earlier else "the error came from outside a step:"
        rise_bytes = memory.resting_bytes - earlier.resting_bytes if earlier else 0
        if earlier and earlier.step and rise_bytes >= _SMALL_LEAK_SHARE * memory.capacity_bytes:
            sizes += f" {format_bytes(rise_bytes)} more is held between steps than at step {earlier.step}."
        return Diagnosis(
            "unknown",
            f"{lead} {sizes}",
            "Look for what changed: layers unfrozen, a rare branch of the model, or work done in a hook.",
            candidates=("static", "leak", "fragmentation", "other_process"),
        )
    if batch is None:
        remedy = "Give the guard signature_fn= and split_fn=, so that it can tell more and split the batch."
        if setup.has_signature_fn:
            remedy = "Check why your function gave no signature for this batch."
        return Diagnosis("unknown", f"the batch's layout is unknown; {sizes}", remedy, candidates=TENSOR_CAUSES)
    if memory.predicted_bytes is not None and memory.expected_bytes < _NEARLY_FULL * memory.usable_bytes:
        return Diagnosis(
            "unknown",
            f"the memory model expected it to fit in {format_bytes(memory.predicted_bytes)}, but {sizes}",
            "Look for a process that takes memory for a moment, or for a request that the model has not seen yet.",
            candidates=("other_process", "outside_allocator", "fragmentation", "batch_too_large"),
        )
    return Diagnosis(
        "batch_too_large",
        sizes,
        _smaller_batches(incident, setup, "Lower the batch size, or let one of memguard's samplers choose it."),
    )
