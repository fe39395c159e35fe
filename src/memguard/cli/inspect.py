"""``memguard inspect``: what dumps say, for people, for scripts, and as files that filter the next run's data.

It reads a batch in its stored form, so that Lhotse is imported only to write a manifest.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text
from torch import Tensor

from memguard.batches.stored import from_plain
from memguard.cli.output import BAD_INPUT, NOTHING_FOUND, OK, complain, fail, print_json, show, show_facts
from memguard.diagnostics.examples import costliest_first, example_bytes
from memguard.errors import FileFormatError
from memguard.formats.dump import Dump, open_dump
from memguard.formats.files import DUMP_PATTERN, atomic_write
from memguard.log import clipped, plain
from memguard.records import stored
from memguard.units import counted, format_bytes

_MOST_CHARACTERS, _LONGEST_ID, _LONGEST_TRACEBACK, _MOST_LINES = 80, 200, 100_000, 1000
_MANIFEST_ENDINGS = (".jsonl", ".jsonl.gz", ".json", ".json.gz")
_TEXT_NAME = re.compile(r"text|transcri|sentence|words|wrd", re.IGNORECASE)


def inspect_dumps(paths: list[Path], files: "CulpritFiles", top: int, *, with_traceback: bool, as_json: bool) -> int:
    """Returns the exit code. Dumps are opened one at a time, since each holds a batch, and a bad one hides no other."""
    records, causes, is_any_unreadable = [], Counter[str](), False
    for path in (path for given in paths for path in _dump_paths(given.expanduser())):
        try:
            dump = open_dump(path)
        except (FileFormatError, OSError) as error:
            complain(error)
            is_any_unreadable = True
            continue
        causes[dump.diagnosis.cause] += 1
        files.add(dump)
        if as_json:
            records.append(_record(dump))
        else:
            _show(dump, top, with_traceback=with_traceback)
    if as_json:
        print_json(records)
    elif causes.total() > 1:
        show(f"{causes.total()} dumps: {', '.join(f'{n} {cause}' for cause, n in causes.most_common())}.", "bold")
    elif not causes and not is_any_unreadable:
        show("No dump found.")
    code = files.write() if causes else NOTHING_FOUND
    return BAD_INPUT if is_any_unreadable else code


def _dump_paths(path: Path) -> list[Path]:
    """In the order of their steps."""
    found = [*path.glob(DUMP_PATTERN), *(path / "memguard").glob(DUMP_PATTERN)] if path.is_dir() else [path]
    return sorted(found, key=lambda file: [(len(part), part) for part in file.stem.split("-")])


def _record(dump: Dump) -> dict[str, Any]:
    record = {"path": str(dump.path), **stored(dump.diagnosis), **stored(dump.incident), "outline": dump.outline}
    del record["history"]
    return record | {"culprits": dump.culprits, "examples": _ranked(dump), "has_batch": dump.stored_batch is not None}


def _ranked(dump: Dump) -> list[dict[str, Any]]:
    incident, texts = dump.incident, _transcripts(dump)
    culprits, alone = set(dump.culprits), set(incident.failed_alone)
    return [
        {
            "row": row,
            **stored(incident.examples[row]),
            "cost_bytes": example_bytes(incident.examples[row], incident.slopes),
            "culprit": row in culprits,
            "failed_alone": row in alone,
            "text": " ".join(texts.get(row, ())) or None,
        }
        for row in costliest_first(incident.examples, incident.slopes)
    ]


def _show(dump: Dump, top: int, *, with_traceback: bool) -> None:
    incident, diagnosis, memory, error = dump.incident, dump.diagnosis, dump.incident.memory, dump.incident.error
    rank = f", rank {incident.rank} of {incident.world_size}" if incident.world_size > 1 else ""
    place = f"epoch {incident.epoch}, batch {incident.batch_idx}{rank}"
    gpu = {
        "allocated": memory.allocated_bytes,
        "idle in the cache": memory.reserved_bytes - memory.allocated_bytes,
        "outside the allocator" if memory.attributed else "outside the allocator or elsewhere": memory.outside_bytes,
        "held by other processes": memory.other_process_bytes,
        "free": memory.usable_bytes - memory.reserved_bytes,
    }
    step = {
        "held at its start": memory.resting_bytes,
        "of that leaked": memory.leaked_bytes,
        "at its peak": memory.peak_allocated_bytes,
        "requested": memory.requested_bytes,
        "predicted": memory.predicted_bytes or 0,
    }
    kept = "" if dump.stored_batch is not None else " The dump holds metadata only."
    facts = {
        "Where": f"{incident.stage}, {incident.phase}, at step {incident.step} ({place}).",
        "Batch": f"{incident.signature or dump.outline}.{kept}",
        "Error": f"{error.type}: {error.message.strip().partition(chr(10))[0]}",
        "GPU": f"{incident.device}, {format_bytes(memory.capacity_bytes)}: {_sizes(gpu)}",
        "Step": _sizes(step),
        "Static": f"{incident.footprint}.",
        "Evidence": diagnosis.evidence,
        "Candidates": ", ".join(diagnosis.candidates),
        "Remedy": diagnosis.remedy,
    }
    more = ["", *_example_table(dump, top)] if incident.examples else []
    if with_traceback:
        more += ["", *map(plain, (error.traceback + error.message)[:_LONGEST_TRACEBACK].splitlines()[:_MOST_LINES])]
    show_facts(dump.path, Text(clipped(diagnosis.cause, _MOST_CHARACTERS), "red"), facts, *more)


def _sizes(sizes: Mapping[str, int]) -> str:
    text = ", ".join(f"{format_bytes(size_bytes)} {label}" for label, size_bytes in sizes.items() if size_bytes > 0)
    return text and f"{text}."


def _example_table(dump: Dump, top: int) -> Iterator[RenderableType]:
    examples, unit = _ranked(dump), clipped(dump.signature.unit if dump.signature else "frames", _MOST_CHARACTERS)
    shown = [example for place, example in enumerate(examples) if place < top or example["culprit"]]
    shown = shown[: max(top, _MOST_LINES)]
    headings = {"frames": unit, "cost_bytes": "cost", "culprit": "", "text": "transcript"}
    keys = ("row", "id", "frames", "tokens", "cost_bytes", "culprit", "text")
    columns = [key for key in keys if any(example[key] is not None for example in shown)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for key in columns:
        heading, is_text = Text(headings.get(key, key)), key in ("id", "text")
        table.add_column(heading, justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold")
    for example in shown:
        cells = example | {
            "id": clipped(example["id"] or "", _LONGEST_ID),
            "cost_bytes": format_bytes(example["cost_bytes"] or 0),
            "culprit": "culprit" if example["culprit"] else "",
            "text": clipped(example["text"] or "", _MOST_CHARACTERS),
        }
        table.add_row(*(plain(cells[key]) for key in columns), style="red" if example["culprit"] else None)
    if shown:
        yield table
    note = "The cost is the memory model's, unpadded." if any(dump.incident.slopes) else "Ranked by frames x tokens."
    if alone := dump.incident.failed_alone:
        note += f" Too large to train: row {', '.join(map(str, alone[:_MOST_LINES]))}."
    if len(shown) < len(examples):
        note += f" {len(examples) - len(shown)} more not shown: raise --top."
    yield Text(note, "dim")


class CulpritFiles:
    """The files of ``--manifest`` and ``--ids``. They gather the culprits of many dumps, each once."""

    def __init__(self, manifest: Path | None, ids: Path | None) -> None:
        if manifest and not manifest.name.endswith(_MANIFEST_ENDINGS):
            fail(f"--manifest {manifest} must end in one of: {', '.join(_MANIFEST_ENDINGS)}.")
        if manifest and ids and manifest.resolve() == ids.resolve():
            fail(f"--manifest and --ids are both {ids}. Give each a file of its own.")
        self._manifest_path, self._ids_path = manifest, ids
        self._cuts: dict[str, Any] = {}
        self._ids: dict[str, None] = {}
        #: Why culprits are missing from the files.
        self._gaps: list[str] = []

    def add(self, dump: Dump) -> None:
        if self._ids_path:
            ids = [name for row in dump.culprits if (name := dump.incident.examples[row].id) is not None]
            self._ids |= dict.fromkeys(ids)
            if len(ids) < len(dump.culprits):
                remedy = "Use a memguard sampler, or put the ids in the batch."
                self._gaps.append(f"{dump.path} has no ids for its culprits. {remedy}")
        if self._manifest_path and dump.culprits:
            stored_cuts = _by_row(dump, _is_cut)
            if not stored_cuts.keys() >= set(dump.culprits):
                self._gaps.append(
                    f"{dump.path} holds no Lhotse cuts. Build the dataset with return_cuts=True and keep the guard's "
                    'dump_contents="batch", or write the ids with --ids and filter your own manifest by them.'
                )
            try:
                cuts = [from_plain(stored_cuts[row][0]) for row in dump.culprits if row in stored_cuts]
                self._cuts |= {cut.id: cut for cut in cuts}
            except (FileFormatError, AttributeError) as error:
                self._gaps.append(f"{dump.path} holds damaged cuts: {error}")

    def write(self) -> int:
        """Returns the exit code."""
        if (self._manifest_path or self._ids_path) and not (self._ids or self._cuts or self._gaps):
            complain("no example is to blame, so nothing was written. `memguard replay` finds a subset that fails.")
            return NOTHING_FOUND
        for gap in self._gaps:
            complain(gap)
        if self._ids_path and self._ids:
            lines = [plain(name).plain for name in self._ids]
            with atomic_write(self._ids_path) as draft:
                draft.write_text("\n".join([*lines, ""]), encoding="utf-8")
            if escaped := len(set(lines) - self._ids.keys()):
                complain(f"line breaks or control characters in {counted(escaped, 'id')} are written as escapes.")
            complain(f"wrote {counted(len(lines), 'id')} to {self._ids_path}.")
        if self._manifest_path and self._cuts:
            from lhotse import CutSet

            try:
                with atomic_write(self._manifest_path) as draft:
                    CutSet.from_cuts(self._cuts.values()).to_file(draft)
            except (TypeError, ValueError, AttributeError) as error:
                fail(f"the cuts hold data that a manifest cannot, such as audio in memory ({error}). Use --ids.")
            complain(f"wrote {counted(len(self._cuts), 'cut')} to {self._manifest_path}.")
        return BAD_INPUT if self._gaps else OK


def _transcripts(dump: Dump) -> dict[int, list[str]]:
    """By row: the batch's own texts, or else those of its cuts' supervisions."""
    texts = _by_row(dump, lambda name, item: isinstance(item, str) and bool(_TEXT_NAME.search(name)))
    return texts or {row: list(_supervision_texts(cuts[0])) for row, cuts in _by_row(dump, _is_cut).items()}


def _by_row(dump: Dump, is_wanted: Callable[[str, Any], bool]) -> dict[int, list[Any]]:
    """The first list of wanted items that can be matched to the batch's rows."""
    found = defaultdict(list)
    for name, items, owners in _lists(dump.stored_batch, "", None):
        rows = range(len(dump.incident.examples)) if owners is None else owners
        if items and len(items) == len(rows) and all(is_wanted(name, item) for item in items):
            for row, item in zip(rows, items, strict=True):
                found[row].append(item)
            break
    return found


def _lists(node: Any, name: str, owners: list[int] | None) -> Iterator[tuple[str, list[Any], list[int] | None]]:
    """Each list outside the cuts, with its field's name and, among K2 supervisions, the row of each item."""
    if isinstance(body := _body(node), list):
        yield name, body, owners
        for item in body:
            yield from _lists(item, name, None)
    elif isinstance(body, dict) and not _is_cut(name, node):
        index = body.get("sequence_idx")
        owners = index.tolist() if isinstance(index, Tensor) and index.ndim == 1 else None
        for key, value in body.items():
            yield from _lists(value, str(key), owners)


def _supervision_texts(node: Any) -> Iterator[str]:
    """A mixed cut keeps its supervisions in its tracks' cuts."""
    if isinstance(body := _body(node), list):
        for item in body:
            yield from _supervision_texts(item)
    elif isinstance(body, dict):
        if isinstance(body.get("text"), str):
            yield body["text"]
        yield from _supervision_texts([body.get(key) for key in ("supervisions", "tracks", "cut")])


def _body(node: Any) -> Any:
    """A stored record ends in its items or fields."""
    return node[-1] if isinstance(node, tuple) and node else node


def _is_cut(_: str, node: Any) -> bool:
    is_object = isinstance(node, tuple) and len(node) == 3 and node[0] == "object"
    return is_object and re.fullmatch(r"lhotse\.cut\.\w+:\w+Cut", str(node[1])) is not None
