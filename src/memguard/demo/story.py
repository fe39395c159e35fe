"""What the demo does and says, and its check that all of it happened."""

import shlex
from collections import Counter
from itertools import chain
from pathlib import Path

import rich
import torch

from memguard.demo import runs
from memguard.demo.corpus import make_cuts
from memguard.errors import MemGuardError
from memguard.formats import files, runlog
from memguard.formats.runlog import Stats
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
        weights, stats = runs.train_guarded(cuts, device, limit_bytes, folder, tally)
        expected = runs.train_with_room(cuts, device, tally.batches)

    dumps = sorted(folder.glob(files.DUMP_PATTERN))
    _check(stats, tally, list(cuts.ids), dumps, is_exact=torch.equal(weights, expected))
    _show(
        f"Finished, with {counted(stats.offloads, 'batch', 'batches')} rescued. The model was called {tally.calls} "
        f"times for {len(tally.batches)} batches. All {len(cuts)} cuts were trained exactly once in each of "
        f"{runs.EPOCHS} epochs, and the loss fell from {tally.losses[0]:.2f} to {tally.losses[-1]:.2f}.",
        "green",
    )
    _heading("The same batches, with no cap and no guard")
    _show(f"All {len(weights):,} weights are identical to the guarded run's, bit for bit.", "green")
    _heading("Try next")
    for command in (
        ["inspect", folder],
        ["report", folder],
        ["replay", dumps[0], "--model", "memguard.demo.model:make_model"],
        ["export", folder],
    ):
        _show(f"  memguard {shlex.join(map(str, command))}")


def _check(stats: Stats, tally: runs.Tally, ids: list[str], dumps: list[Path], *, is_exact: bool) -> None:
    claims = {
        "rescue a batch": stats.offloads > 0,
        "call the model once for each batch": tally.calls == len(tally.batches),
        "end with the weights of a run with room": is_exact,
        "save a dump": bool(dumps),
        "shrink its batches": stats.plan_changes > 0,
        "train every cut once an epoch": Counter(chain.from_iterable(tally.batches)) == Counter(ids * runs.EPOCHS),
        "lower its loss": tally.losses[-1] < tally.losses[0],
    }
    if false := [claim for claim, is_true in claims.items() if not is_true]:
        raise DemoError(f"the guarded run did not {' or '.join(false)}.")


def _clear(folder: Path) -> None:
    """Remove what an earlier demo left, but never the evidence of a real run."""
    earlier = [*folder.glob(files.DUMP_PATTERN), *folder.glob(runlog.PATTERN)]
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
