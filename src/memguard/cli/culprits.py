"""Writing the examples that dumps blame, for a filter on the next run's data."""

import re
from pathlib import Path
from typing import Any

from memguard.cli.output import BAD_INPUT, NOTHING_FOUND, OK, complain
from memguard.errors import FileFormatError
from memguard.formats.dump import Dump
from memguard.formats.files import atomic_write
from memguard.tools.contents import cuts_of
from memguard.units import counted

_MANIFEST_ENDINGS = (".jsonl", ".jsonl.gz", ".json", ".json.gz")
#: All that ``str.splitlines`` breaks at, and what a terminal would obey. An id is written with these escaped.
_UNSAFE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")
_NO_CUTS = (
    'Build the dataset with return_cuts=True and keep the guard\'s dump_contents="batch", '
    "or write the ids with --ids and filter your own manifest by them."
)
_NO_IDS = "Use a memguard sampler, or put the ids in the batch."


class CulpritFiles:
    """Gathers the culprits of many dumps, each once."""

    def __init__(self, manifest: Path | None, ids: Path | None) -> None:
        if manifest and not manifest.name.endswith(_MANIFEST_ENDINGS):
            raise FileFormatError(f"--manifest {manifest} must end in one of: {', '.join(_MANIFEST_ENDINGS)}.")
        if manifest and ids and manifest.resolve() == ids.resolve():
            raise FileFormatError(f"--manifest and --ids are both {ids}. Give each a file of its own.")
        self._manifest_path, self._ids_path = manifest, ids
        self._cuts: dict[str, Any] = {}
        self._ids: dict[str, None] = {}
        self._has_culprits = False
        self._gaps: list[str] = []

    def add(self, dump: Dump) -> None:
        rows = dump.culprits
        self._has_culprits |= bool(rows)
        if self._ids_path:
            ids = [name for row in rows if (name := dump.incident.examples[row].id) is not None]
            self._ids.update(dict.fromkeys(ids))
            if len(ids) < len(rows):
                self._gaps.append(f"{dump.path} has no ids for its culprits. {_NO_IDS}")
        if self._manifest_path:
            try:
                cuts = {cut.id: cut for cut in cuts_of(dump, rows)}
            except (FileFormatError, AttributeError) as error:
                self._gaps.append(f"{dump.path} holds damaged cuts: {error}")
                return
            self._cuts.update(cuts)
            if rows and not cuts:
                self._gaps.append(f"{dump.path} holds no Lhotse cuts. {_NO_CUTS}")

    def write(self) -> int:
        """Returns the exit code. Messages go to standard error, which leaves standard output to ``--json``."""
        if (self._manifest_path or self._ids_path) and not self._has_culprits:
            complain("no example is to blame, so nothing was written. `memguard replay` finds a subset that fails.")
            return NOTHING_FOUND
        for gap in self._gaps:
            complain(gap)
        if self._ids_path and self._ids:
            with atomic_write(self._ids_path) as draft:
                lines = [_UNSAFE.sub(lambda found: ascii(found[0])[1:-1], name) for name in self._ids]
                draft.write_text("\n".join([*lines, ""]), encoding="utf-8", errors="backslashreplace")
            if escaped := len(set(lines) - self._ids.keys()):
                complain(f"line breaks or control characters in {counted(escaped, 'id')} are written as escapes.")
            complain(f"wrote {counted(len(self._ids), 'id')} to {self._ids_path}.")
        if self._manifest_path and self._cuts:
            self._write_manifest(self._manifest_path)
        return BAD_INPUT if self._gaps else OK

    def _write_manifest(self, path: Path) -> None:
        from lhotse import CutSet

        with atomic_write(path) as draft:
            try:
                CutSet.from_cuts(self._cuts.values()).to_file(draft)
            except (TypeError, ValueError, AttributeError) as error:
                raise FileFormatError(
                    f"the cuts hold data that a manifest cannot, such as audio in memory ({error}). Use --ids."
                ) from None
        complain(f"wrote {counted(len(self._cuts), 'cut')} to {path}.")
