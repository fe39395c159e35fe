"""Saving a failure, without ever stopping the run."""

import platform
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from memguard._version import __version__
from memguard.batches.tensors import tensors_in
from memguard.diagnostics.oom import without_quotes
from memguard.execution.optimizer import size_of
from memguard.formats.causes import Diagnosis
from memguard.formats.dump import dump_document
from memguard.formats.dump_folder import DumpFolder, NoRoomError
from memguard.formats.incident import Incident
from memguard.memory.meter import Meter
from memguard.options import Options
from memguard.units import KIB

_METADATA_BYTES = 32 * KIB


@dataclass(frozen=True)
class Saved:
    path: Path | None
    #: For the notice.
    text: str


def versions() -> dict[str, str]:
    loaded = (name for name in ("torch", "pytorch_lightning", "lightning", "lhotse") if name in sys.modules)
    found: dict[str, str] = {name: str(getattr(sys.modules[name], "__version__", "")) for name in loaded}
    return {"memguard": __version__, "python": platform.python_version(), **found}


class Archive:
    def __init__(self, folder: Path, options: Options, meter: Meter) -> None:
        self._folder = DumpFolder(folder, options.max_dumps, options.max_dump_bytes)
        self._options, self._meter = options, meter
        self._folder.sweep()

    def save(self, incident: Incident, diagnosis: Diagnosis, batch: Any, replacing: Path | None = None) -> Saved:
        try:
            with self._meter.unwatched():
                return self._save(incident, diagnosis, batch, replacing)
        except NoRoomError as error:
            text = f"No dump: {error}."
        except Exception as error:  # A full disk is a RuntimeError in torch.save.
            text = f"Warning: could not write the dump to {self._folder.path} ({error})."
        return Saved(replacing, f"Saved {replacing}." if replacing else text)

    def _save(self, incident: Incident, diagnosis: Diagnosis, batch: Any, replacing: Path | None) -> Saved:
        if self._options.dump_contents == "metadata":
            incident = replace(incident, error=replace(incident.error, message=without_quotes(incident.error.message)))
        free_bytes = self._folder.free_bytes(replacing)
        wants_batch = self._options.dump_contents == "batch" and batch is not None
        is_readable = self._meter.is_alive() or all(tensor.device.type == "cpu" for tensor in tensors_in(batch))
        with_batch = wants_batch and is_readable and size_of(tensors_in(batch)) + _METADATA_BYTES <= free_bytes
        snapshot = self._meter.snapshot() if self._options.dump_snapshot else None
        path = replacing or self._folder.new_path(incident.step, incident.rank)
        self._folder.write(dump_document(incident, diagnosis, batch, with_batch=with_batch, snapshot=snapshot), path)
        reason = "would pass max_dump_bytes" if is_readable else "the device no longer gives up"
        shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        return Saved(path, f"Saved {shown}{f' without the batch, which {reason}' if wants_batch > with_batch else ''}.")
