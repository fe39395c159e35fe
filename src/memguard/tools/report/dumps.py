"""A dump as ``memguard inspect`` shows it, to people and to scripts."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from memguard.diagnostics.examples import costliest_first, example_bytes
from memguard.formats.dump import Dump
from memguard.formats.incident import Incident, MemoryState
from memguard.log import plain
from memguard.records import stored
from memguard.tools.contents import transcripts_of
from memguard.tools.report.facts import clipped, fact_grid
from memguard.units import format_bytes

_MOST_CHARACTERS, _LONGEST_ID, _LONGEST_TRACEBACK, _MOST_LINES = 80, 200, 100_000, 1000


def dump_record(dump: Dump) -> dict[str, Any]:
    record = {"path": str(dump.path), **stored(dump.diagnosis), **stored(dump.incident)}
    del record["history"]
    return record | {
        "culprits": dump.culprits,
        "examples": _ranked(dump),
        "outline": dump.outline,
        "has_batch": dump.stored_batch is not None,
    }


def dump_view(dump: Dump, *, most_examples: int, with_traceback: bool) -> RenderableType:
    incident, diagnosis = dump.incident, dump.diagnosis
    headline = plain(f"{dump.path}: ", style="bold").append(
        plain(clipped(diagnosis.cause, _MOST_CHARACTERS), style="red")
    )
    kept = "" if dump.stored_batch is not None else " The dump holds metadata only."
    facts = {
        "Where": _where(incident),
        "Batch": f"{incident.signature or dump.outline}.{kept}",
        "Error": f"{incident.error.type}: {incident.error.message.strip().partition(chr(10))[0]}",
        "GPU": _gpu(incident),
        "Step": _step(incident.memory),
        "Static": f"{incident.footprint}.",
        "Evidence": diagnosis.evidence,
        "Candidates": ", ".join(diagnosis.candidates),
        "Remedy": diagnosis.remedy,
    }
    parts: list[RenderableType] = [fact_grid(facts)]
    if incident.examples:
        parts += ["", _example_table(dump, most_examples)]
    if with_traceback:
        error = clipped(f"{incident.error.traceback}{incident.error.message}", _LONGEST_TRACEBACK)
        parts += ["", *map(plain, error.splitlines()[:_MOST_LINES])]
    return Group(headline, Padding(Group(*parts), (0, 0, 1, 2), expand=False))


def _ranked(dump: Dump) -> list[dict[str, Any]]:
    incident, texts, culprits = dump.incident, transcripts_of(dump), set(dump.culprits)
    alone = set(incident.failed_alone)
    return [
        {
            "row": row,
            **stored(incident.examples[row]),
            "cost_bytes": example_bytes(incident.examples[row], incident.slopes),
            "culprit": row in culprits,
            "failed_alone": row in alone,
            "text": texts.get(row),
        }
        for row in costliest_first(incident.examples, incident.slopes)
    ]


def _where(incident: Incident) -> str:
    rank = f", rank {incident.rank} of {incident.world_size}" if incident.world_size > 1 else ""
    place = f"epoch {incident.epoch}, batch {incident.batch_idx}{rank}"
    return f"{incident.stage}, {incident.phase}, at step {incident.step} ({place})."


def _gpu(incident: Incident) -> str:
    memory = incident.memory
    held = {
        "allocated": memory.allocated_bytes,
        "idle in the cache": memory.reserved_bytes - memory.allocated_bytes,
        "outside the allocator" if memory.attributed else "outside the allocator or elsewhere": memory.outside_bytes,
        "held by other processes": memory.other_process_bytes,
        "free": memory.usable_bytes - memory.reserved_bytes,
    }
    return f"{incident.device}, {format_bytes(memory.capacity_bytes)}: {_sizes(held)}"


def _step(memory: MemoryState) -> str:
    return _sizes(
        {
            "held at its start": memory.resting_bytes,
            "of that leaked": memory.leaked_bytes,
            "at its peak": memory.peak_allocated_bytes,
            "requested": memory.requested_bytes,
            "predicted": memory.predicted_bytes or 0,
        }
    )


def _sizes(sizes: Mapping[str, int]) -> str:
    text = ", ".join(f"{format_bytes(size_bytes)} {label}" for label, size_bytes in sizes.items() if size_bytes > 0)
    return text and f"{text}."


def _example_table(dump: Dump, most: int) -> RenderableType:
    examples = _ranked(dump)
    shown = [example for place, example in enumerate(examples) if place < most or example["culprit"]]
    shown = shown[: max(most, _MOST_LINES)]
    has_cost = any(dump.incident.slopes)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    columns = {
        "row": "row",
        "id": "id",
        "frames": clipped(dump.signature.unit, _MOST_CHARACTERS) if dump.signature else "frames",
        "tokens": "tokens",
        "cost_bytes": "cost",
        "culprit": "",
        "text": "transcript",
    }
    columns = {key: heading for key, heading in columns.items() if any(e[key] is not None for e in shown)}
    for key, heading in columns.items():
        is_text = key in ("id", "text")
        table.add_column(plain(heading), justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold")
    for example in shown:
        cells = example | {
            "id": clipped(example["id"] or "", _LONGEST_ID),
            "cost_bytes": format_bytes(example["cost_bytes"] or 0),
            "culprit": "culprit" * example["culprit"],
            "text": clipped(example["text"] or "", _MOST_CHARACTERS),
        }
        table.add_row(*(plain(cells[key]) for key in columns), style="red" if example["culprit"] else None)
    notes = ["The cost is the memory model's, unpadded." if has_cost else "Ranked by frames x tokens."]
    if alone := dump.incident.failed_alone:
        notes.append(f"Failed even alone: row {', '.join(map(str, alone[:_MOST_LINES]))}.")
    if len(shown) < len(examples):
        notes.append(f"{len(examples) - len(shown)} more not shown: raise --top.")
    return Group(*[table] * bool(shown), Text(" ".join(notes), style="dim"))
