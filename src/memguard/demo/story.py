"""What the demo does and says, and its check that all of it happened."""

import shlex
from collections import Counter
from pathlib import Path

import rich
import torch

from memguard.demo import runs
from memguard.demo.corpus import make_cuts
from memguard.diagnostics.ledger import Stats
from memguard.errors import MemGuardError
from memguard.formats import dump_folder, runlog
from memguard.log import plain
from memguard.memory.choose import default_device
from memguard.units import counted, format_bytes

_CUTS = 400
_MARKER = ".memguard-demo"


class DemoError(MemGuardError):
    """The runs did not go as the demo says they do."""


def tell(folder: Path) -> None:
    _clear(folder)
    device, cuts = default_device(), make_cuts(_CUTS)
    with runs.quiet_lightning():
        limit_bytes = runs.measure_limit(cuts, device)
        where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
        _show(f"Training a small transducer on {len(cuts)} Lhotse cuts of made-up speech, on {where}.")
        _show(f"Memory is capped at {format_bytes(limit_bytes)}, too little for max_duration={runs.MAX_DURATION}.")

        _heading("Without memguard")
        death = runs.train_unguarded(cuts, device, limit_bytes)
        if death is None:
            raise DemoError("the unguarded run did not run out of memory.")
        step, error = death
        _show(f"Died at step {step}. torch.OutOfMemoryError: {'. '.join(error.split('. ')[:2])}.", "red")

        _heading("With MemGuard and MemoryBucketingSampler")
        tally = runs.Tally(_show)
        stats = runs.train_guarded(cuts, device, limit_bytes, folder, tally).stats

    dumps = sorted(folder.glob(dump_folder.PATTERN))
    _check(stats, tally, list(cuts.ids), dumps)
    _show(
        f"Finished after {counted(stats.ooms, 'OOM')}. All {len(cuts)} cuts were trained exactly once in each of "
        f"{runs.EPOCHS} epochs, and the loss fell from {tally.losses[0]:.2f} to {tally.losses[-1]:.2f}.",
        "green",
    )
    _heading("Try next")
    for command in (
        ["inspect", folder],
        ["report", folder],
        ["replay", dumps[0], "--model", "memguard.demo.model:make_model"],
        ["export", folder],
    ):
        _show(f"  memguard {shlex.join(map(str, command))}")


def _check(stats: Stats, tally: runs.Tally, ids: list[str], dumps: list[Path]) -> None:
    claims = {
        "run out of memory": stats.ooms > 0,
        "save a dump": bool(dumps),
        "shrink its batches": stats.plan_changes > 0,
        "train every cut once an epoch": tally.times_trained == Counter(ids * runs.EPOCHS),
        "lower its loss": tally.losses[-1] < tally.losses[0],
    }
    if false := [claim for claim, is_true in claims.items() if not is_true]:
        raise DemoError(f"the guarded run did not {' or '.join(false)}.")


def _clear(folder: Path) -> None:
    """Remove what an earlier demo left, but never the evidence of a real run."""
    earlier = [*folder.glob(dump_folder.PATTERN), *folder.glob(runlog.PATTERN)]
    if earlier and not (folder / _MARKER).exists():
        raise FileExistsError(f"{folder} holds the log or dumps of a run that was not a demo. Give another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()
    for path in earlier:
        path.unlink()


def _heading(text: str) -> None:
    rich.get_console().print()
    _show(text, "bold underline")


def _show(text: str, style: str = "") -> None:
    rich.get_console().print(plain(text, style), soft_wrap=True)
