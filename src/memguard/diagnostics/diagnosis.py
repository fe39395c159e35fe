"""Why memory ran out: one table of rules, for the guard and for ``memguard explain``.

The first rule of ``_RULES`` that has an answer decides. Those that need the batch or the run's history are passed over
for a log's message. A rule branches on figures and on the place, never on another rule's words.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import median

from memguard.batches.signature import Signature
from memguard.diagnostics import places
from memguard.diagnostics.by_message import TENSOR_CAUSES, by_wording
from memguard.diagnostics.case import OUTSIDE_PHASES, Case, had_room, is_capped, request, shortage
from memguard.diagnostics.examples import find_outliers, name_of
from memguard.diagnostics.holders import HOLDERS, kept, private_pools
from memguard.diagnostics.oom import ErrorKind, Figures
from memguard.diagnostics.setup import UNKNOWN_SETUP, Setup
from memguard.formats.incident import Cause, Diagnosis, Incident
from memguard.memory.meter import Footprint
from memguard.units import format_bytes, format_compared

Rule = Callable[[Case], Diagnosis | None]

# Shares of the GPU from which something is worth naming.
_NAMED_SHARE, _RISE_SHARE = 0.1, 0.01
_NEARLY_FULL, _FAR_LONGER = 0.9, 1.5

_TELL_THEM_APART = (
    "If it fails at batch size 1 or in the optimizer, the model is too large for the GPU. If it fails on rare "
    "batches, look for a very long example or very many short ones. If memory climbs from step to step, it is a leak. "
    "Otherwise lower the batch size."
)


def diagnose(incident: Incident, *, setup: Setup = UNKNOWN_SETUP) -> Diagnosis:
    """For a failure that the guard saw."""
    return _decide(Case.of_incident(incident, setup))


def diagnose_message(
    kind: ErrorKind, message: str, figures: Figures, traceback: str = "", setup: Setup = UNKNOWN_SETUP
) -> Diagnosis:
    """For an error in a log."""
    return _decide(Case.of_message(kind, message, figures, traceback, setup))


def _decide(case: Case) -> Diagnosis:
    diagnosis = next(found for rule in _RULES if (found := rule(case)))
    if case.place is places.LOADING and diagnosis.cause in ("other_process", "fragmentation"):
        diagnosis = replace(diagnosis, remedy=f"{places.LOADING.remedy} {diagnosis.remedy}")
    elif case.place and case.place in (places.JOINING, places.METRIC) and diagnosis.cause in ("leak", "held"):
        diagnosis = replace(diagnosis, remedy=case.place.remedy)
    return replace(diagnosis, evidence=" ".join([diagnosis.evidence, *_remarks(case, diagnosis.cause)]))


def _remarks(case: Case, cause: Cause) -> Iterator[str]:
    """What is worth knowing whichever rule has decided."""
    memory = case.memory
    if case.place and not (case.incident and case.place is places.OPTIMIZER and cause == "static"):
        yield f"It happened {case.place.where}."
    if case.kind is ErrorKind.HOST and case.figures.requested_bytes:
        yield f"The request was for {format_bytes(case.figures.requested_bytes)}."
    if case.kind is not ErrorKind.OOM or memory is None:
        return
    if memory.requested_bytes > (gpu_bytes := case.figures.capacity_bytes or memory.capacity_bytes):
        yield "One tensor of {} is larger than the whole GPU ({}).".format(
            *format_compared(memory.requested_bytes, gpu_bytes)
        )
    if cause not in ("held", "leak"):
        named = (kept(case, memory), private_pools(case, memory))
        yield from (found.evidence for size, _, found in named if size >= _NAMED_SHARE * memory.capacity_bytes)


def _another_error(case: Case) -> Diagnosis | None:
    """Any but the allocator's own OOM."""
    if case.kind is ErrorKind.OOM:
        return None
    diagnosis, incident = by_wording(case), case.incident
    if case.kind is not ErrorKind.INDEX_LIMIT or incident is None:
        return diagnosis
    return replace(diagnosis, remedy=_smaller_batches(case, incident, diagnosis.remedy))


def _model_too_large(case: Case, incident: Incident) -> Diagnosis | None:
    memory = incident.memory
    if incident.footprint.total_bytes <= memory.capacity_bytes - memory.outside_bytes:
        return None
    return static_diagnosis(incident.footprint, memory.capacity_bytes, memory.outside_bytes, setup=case.setup)


def static_diagnosis(
    footprint: Footprint, capacity_bytes: int, outside_bytes: int, lead: str = "", *, setup: Setup = UNKNOWN_SETUP
) -> Diagnosis:
    usable_bytes = capacity_bytes - outside_bytes
    left_bytes = usable_bytes - footprint.total_bytes
    verdict = f"leaves {format_bytes(left_bytes)}" if left_bytes > 0 else f"is {format_bytes(-left_bytes)} too much"
    evidence = f"{lead}{footprint}, which {verdict} on a GPU of {format_bytes(capacity_bytes)}."
    shard = f"Shard the model over {footprint.gpus_needed(usable_bytes)} or more such GPUs (FSDP or DeepSpeed)"
    less = "train fewer parameters, or use an optimizer with less state"
    remedy = f"{'Use more GPUs' if setup.is_sharded else shard}, "
    remedy += f"{less}." if footprint.optimizer_bytes else "or train fewer parameters."
    return Diagnosis("static", evidence, f"No batch size cures this. {remedy}")


def _outlier(case: Case, incident: Incident) -> Diagnosis | None:
    found = [] if incident.phase in OUTSIDE_PHASES else find_outliers(incident)
    if not found or case.place not in (None, places.TRANSFER) or case.larger_step_that_fitted:
        return None
    first, rows = found[0], tuple(outlier.row for outlier in found)
    if not first.is_dense and first.row not in incident.failed_alone and _fails_without(incident, rows):
        return None
    more = f" {len(rows) - 1} more are like it." if len(rows) > 1 else ""
    evidence = f"{name_of(first.row, incident.examples[first.row])} {first.evidence}.{more}"
    remedy = "Check that transcript." if first.is_dense else "Check that example, or cut it shorter."
    return Diagnosis("outlier", evidence, remedy, culprits=rows)


def _fails_without(incident: Incident, rows: tuple[int, ...]) -> bool:
    """Whether the memory model says that the batch's other examples are too many by themselves."""
    others = [example for row, example in enumerate(incident.examples) if row not in rows]
    if not others:
        return False
    rest_bytes, memory = Signature.holding(others).cost(incident.slopes), incident.memory
    return memory.resting_bytes + rest_bytes > memory.usable_bytes


def _held_elsewhere(case: Case) -> Diagnosis | None:
    """Memory that went elsewhere is to blame if there is much of it, and the step would have fitted in it."""
    if (memory := case.memory) is None or (case.incident is None and had_room(memory)):
        return None
    short_bytes = memory.expected_bytes - memory.usable_bytes
    blamed = [
        (size_bytes, diagnosis)
        for size_bytes, share, diagnosis in (holder(case, memory) for holder in HOLDERS)
        if size_bytes >= max(share * memory.capacity_bytes, short_bytes, 1)
    ]
    return max(blamed, key=lambda holder: holder[0])[1] if blamed else None


def _by_place(case: Case) -> Diagnosis | None:
    place, incident = case.place, case.incident
    if place is None or (incident and incident.signature and place is places.TRANSFER):
        return None
    if incident and place is places.OPTIMIZER:
        memory, lead = incident.memory, "the optimizer's step does not fit, whatever the batch: "
        found = static_diagnosis(
            incident.footprint, memory.capacity_bytes, memory.outside_bytes, lead, setup=case.setup
        )
        return replace(found, evidence=f"{found.evidence} {shortage(case)}", remedy=place.remedy)
    # The history would have shown a leak.
    cause, *others = causes = tuple(cause for cause in place.causes if not (incident and cause == "leak"))
    return Diagnosis("unknown" if others else cause, shortage(case), place.remedy, causes if others else ())


def _longer_than_trained(case: Case, incident: Incident) -> Diagnosis | None:
    batch, trained_frames = incident.signature, incident.trained_frames
    if not batch or not trained_frames or batch.frames <= _FAR_LONGER * trained_frames or case.larger_step_that_fitted:
        return None
    smaller = "Evaluate in smaller batches, or cut" if batch.batch_size > 1 else "Cut"
    return Diagnosis(
        "batch_too_large",
        f"this {incident.stage} batch has {batch.frames} {batch.unit}, and no training batch had more than "
        f"{trained_frames}. {shortage(case)}",
        f"{smaller} these examples to the training length, or run them in chunks.",
    )


def _no_room_for_any(case: Case, incident: Incident) -> Diagnosis | None:
    memory, examples, trained_frames = incident.memory, incident.examples, incident.trained_frames
    is_nearly_full = incident.footprint.total_bytes > 0.8 * memory.usable_bytes and not incident.history
    if not is_nearly_full or len(examples) != 1 or (trained_frames and examples[0].frames > trained_frames):
        return None
    lead = "ordinary examples fail even alone: "
    return static_diagnosis(incident.footprint, memory.capacity_bytes, memory.outside_bytes, lead, setup=case.setup)


def _left_out(_: Case, incident: Incident) -> Diagnosis | None:
    if not (rows := incident.failed_alone):
        return None
    example, unit = incident.examples[rows[0]], incident.signature.unit if incident.signature else "frames"
    evidence = f"{name_of(rows[0], example)}, of {example.frames} {unit} and {example.tokens} tokens, does not fit."
    return Diagnosis("outlier", evidence, "Cut such examples shorter.", culprits=rows)


def _many_short(case: Case, incident: Incident) -> Diagnosis | None:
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
        _smaller_batches(case, incident, by_hand),
    )


def _not_the_batch(case: Case, incident: Incident) -> Diagnosis | None:
    memory, earlier = incident.memory, case.larger_step_that_fitted
    if incident.phase in OUTSIDE_PHASES or (earlier and incident.phase == "transfer"):
        remedy = "Look at the work around the steps and updates, such as a hook or code that logs."
        evidence = f"it came from outside a step. {shortage(case)}"
        return Diagnosis("outside_step", evidence, case.place.remedy if case.place else remedy)
    if earlier is None:
        return None
    evidence = f"a batch as large has fitted before. {shortage(case)}"
    if (
        earlier.step
        and (rise_bytes := memory.resting_bytes - earlier.resting_bytes) >= _RISE_SHARE * memory.capacity_bytes
    ):
        evidence += f" {format_bytes(rise_bytes)} more is held between steps than at step {earlier.step}."
    remedy = "Look for what changed: layers unfrozen, or a rare branch of the model."
    return Diagnosis("unknown", evidence, remedy, candidates=("static", "leak", "fragmentation", "other_process"))


def _too_large(case: Case, incident: Incident) -> Diagnosis:
    memory = incident.memory
    if incident.signature is None and not case.setup.has_batch:
        remedy = "Lower the batch size. If batches come from a torch DataLoader, the guard can tell more."
        return Diagnosis("unknown", f"the guard saw no batch. {shortage(case)}", remedy, TENSOR_CAUSES)
    if incident.signature is None:
        remedy = "Give the guard signature_fn=, so that it can tell more."
        if case.setup.has_signature_fn:
            remedy = "Check why your function gave no signature for this batch."
        return Diagnosis("unknown", f"the batch's layout is unknown. {shortage(case)}", remedy, TENSOR_CAUSES)
    if memory.predicted_bytes is not None and memory.expected_bytes < _NEARLY_FULL * memory.usable_bytes:
        return Diagnosis(
            "unknown",
            f"the memory model expected it to fit in {format_bytes(memory.predicted_bytes)}. {shortage(case)}",
            "Look for a process that takes memory for a moment, or for a request that the model has not seen yet.",
            candidates=("other_process", "outside_allocator", "fragmentation", "batch_too_large"),
        )
    remedy = _smaller_batches(case, incident, "Lower the batch size, or let one of memguard's samplers choose it.")
    return Diagnosis("batch_too_large", shortage(case), f"{case.place.remedy} {remedy}" if case.place else remedy)


def _full_of_tensors(case: Case) -> Diagnosis:
    """With no history, the causes that fill a GPU with tensors cannot be told apart."""
    memory, candidates, remedy = case.memory, TENSOR_CAUSES, _TELL_THEM_APART
    if memory is None:
        candidates += "fragmentation", "other_process", "outside_allocator"
        remedy = f"Check with nvidia-smi that the GPU is otherwise empty. {remedy}"
    elif had_room(memory):
        return Diagnosis(
            "unknown",
            f"{request(case, memory)}, so by these figures it should have fitted.",
            "Check whether another process held the memory for a moment, and whether the driver limits the size of "
            "one allocation.",
            candidates=("other_process", "outside_allocator", "not_oom"),
        )
    elif memory.requested_bytes > (case.figures.capacity_bytes or memory.capacity_bytes):
        candidates = tuple(cause for cause in candidates if cause != "leak")
        remedy = "Look in the failing batch for a very long recording or transcript. If it has none, lower its size."
    elif is_capped(case, memory):
        remedy = f"Raise the cap if you can. {remedy}"
    return Diagnosis("unknown", shortage(case), remedy, candidates)


def _with_history(rule: Callable[[Case, Incident], Diagnosis | None]) -> Rule:
    return lambda case: rule(case, case.incident) if case.incident else None


_RULES: tuple[Rule, ...] = (
    _another_error,
    _with_history(_model_too_large),
    _with_history(_outlier),
    _held_elsewhere,
    _by_place,
    _with_history(_left_out),
    _with_history(_longer_than_trained),
    _with_history(_no_room_for_any),
    _with_history(_many_short),
    _with_history(_not_the_batch),
    _with_history(_too_large),
    _full_of_tensors,
)


def _smaller_batches(case: Case, incident: Incident, by_hand: str) -> str:
    if incident.signature is not None and incident.signature.batch_size == 1:
        return "No batch is smaller than one example. Cut such examples shorter, or use a larger GPU."
    if case.setup.has_sampler and case.setup.is_stopping:
        return "Give the sampler a lower ceiling (max_duration or max_frames, max_cuts or max_batch_size)."
    return "Nothing needs changing: the sampler makes such batches smaller." if case.setup.has_sampler else by_hand
