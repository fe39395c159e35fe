"""The dump: a failing batch with its evidence, as one file that plain ``torch.load(weights_only=True)`` opens."""

import errno
import os
import re
import zipfile
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import torch

from memguard.batches.signature import Signature
from memguard.batches.stored import from_plain, to_plain
from memguard.batches.tensors import outline
from memguard.errors import FileFormatError
from memguard.formats.incident import Diagnosis, Incident
from memguard.records import DUMP_VERSION, check_version, read_record, stored
from memguard.units import MIB, format_bytes

FORMAT = "memguard-dump"
MAX_DEPTH = 100
_MOST_REPEATS, _CHARACTERS_PER_ITEM = 1_000_000, 32
_NO_MEMORY = re.compile("DefaultCPUAllocator|bad_alloc|not allocate|allocation failed")


@dataclass(frozen=True)
class Dump:
    """A batch that did not fit and its evidence, as ``load_dump`` gives them."""

    path: Path
    incident: Incident
    diagnosis: Diagnosis
    #: The batch's structure and shapes, which even a dump of metadata keeps.
    outline: str
    #: The batch as built-in types and tensors. None if the dump holds metadata only.
    stored_batch: Any = field(repr=False, compare=False)
    #: torch's memory snapshot, if the guard was asked for one.
    snapshot: dict[str, Any] | None = field(default=None, repr=False)

    @cached_property
    def batch(self) -> Any:
        """On the CPU, and as the training step got it. None if the dump holds metadata only."""
        try:
            return from_plain(self.stored_batch)
        except FileFormatError as error:
            raise FileFormatError(f"{self.path} is a damaged dump. {error}") from None

    @property
    def signature(self) -> Signature | None:
        return self.incident.signature

    @property
    def culprits(self) -> tuple[int, ...]:
        """The rows that the diagnosis blames, and where it blames examples, all those that failed even alone."""
        blamed = self.diagnosis.culprits
        return tuple(dict.fromkeys((*blamed, *(self.incident.failed_alone if blamed else ()))))


def dump_document(
    incident: Incident, diagnosis: Diagnosis, batch: Any, *, with_batch: bool, snapshot: dict[str, Any] | None = None
) -> dict[str, Any]:
    document = {
        "format": FORMAT,
        "version": DUMP_VERSION,
        **stored(incident),
        "diagnosis": stored(diagnosis),
        "outline": outline(batch),
        "batch": to_plain(batch) if with_batch and batch is not None else None,
        "snapshot": snapshot,
    }
    return document | {"batch": None} if _excess(document) else document


def load_dump(path: str | os.PathLike[str]) -> Dump:
    """Open a dump. Only known classes are rebuilt, and no code from the file is run."""
    dump = open_dump(Path(path))
    _ = dump.batch
    return dump


def open_dump(path: Path) -> Dump:
    """``load_dump``, but the batch is rebuilt only once it is asked for, since that may import Lhotse."""
    path = path.expanduser()
    document = _read(path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise FileFormatError(f"{path} is a torch file, but not a memguard dump.")
    check_version(document.get("version"), DUMP_VERSION, path)
    if excess := _excess(document):
        raise FileFormatError(f"{path} {excess}, which is past memguard's limit.")
    try:
        return _dump(path, document)
    except KeyError as error:
        raise FileFormatError(f"{path} is a damaged dump: {error.args[0]} is missing.") from None
    except ValueError as error:
        raise FileFormatError(f"{path} is a damaged dump: {error}.") from None


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            file.seek(0)
            problem = "is cut off: it was not written or copied whole" if file.read(2) in (b"PK", b"") else ""
            raise FileFormatError(f"{path} {problem or 'is not a memguard dump'}.")
        try:
            _verify(file)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch raises half a dozen types here, with advice to turn the safety off.
            if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
                size = format_bytes(path.stat().st_size)
                raise OSError(
                    errno.ENOMEM, f"There is not enough free RAM to open this dump of {size}", str(path)
                ) from None
            raise FileFormatError(f"{path} is damaged, or is not a memguard dump ({type(error).__name__}).") from None


def _excess(document: dict[str, Any]) -> str | None:
    """Why walking or printing ``document`` would not end: a small file can hold one list or text many times over."""
    level: list[tuple[Any, int]] = [({**document, "snapshot": None}, 1)]  # The snapshot is only handed on.
    seen: set[int] = set()
    repeats = 0
    for _ in range(MAX_DEPTH + 1):
        inner: dict[int, Any] = {}
        counts = Counter[int]()
        for node, times in level:
            is_text = isinstance(node, str | bytes)
            repeats += (times - (id(node) not in seen)) * (len(node) // _CHARACTERS_PER_ITEM if is_text else len(node))
            seen.add(id(node))
            for item in () if is_text else (*node, *node.values()) if isinstance(node, dict) else node:
                if isinstance(item, dict | list | tuple | set | str | bytes):
                    inner[id(item)] = item
                    counts[id(item)] += times
        if repeats > _MOST_REPEATS:
            return f"repeats its own parts more than {_MOST_REPEATS:,} times"
        if not (level := [(inner[key], times) for key, times in counts.items()]):
            return None
    return f"is nested more than {MAX_DEPTH} levels deep"


def _verify(file: IO[bytes]) -> None:
    """torch writes checksums, unless told not to, but never reads them. ``zipfile`` does, at the end of each entry."""
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            with archive.open(entry) as contents:
                while entry.CRC and contents.read(MIB):
                    pass


def _dump(path: Path, document: dict[str, Any]) -> Dump:
    incident, diagnosis = read_record(Incident, document), read_record(Diagnosis, document["diagnosis"], "diagnosis")
    dump = Dump(path, incident, diagnosis, str(document["outline"]), document["batch"], document["snapshot"])
    if not all(0 <= row < len(incident.examples) for row in (*diagnosis.culprits, *incident.failed_alone)):
        raise ValueError("it blames a row that its batch does not have")
    if len(incident.slopes) != len(Incident.slopes):
        raise ValueError(f"it has {len(incident.slopes)} slopes, not {len(Incident.slopes)}")
    return dump
