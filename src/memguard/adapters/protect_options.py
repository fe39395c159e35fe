"""The options of a guard that does not call the step, and their way to the processes that a script starts."""

import json
import os
from pathlib import Path
from typing import Any

from memguard.adapters.site.sitecustomize import VARIABLE, launch_marks
from memguard.options import Options, checked_options

_SITE = str(Path(__file__).parent / "site")


def checked(options: dict[str, Any]) -> Options:
    """It refuses those that call the step on micro-batches."""
    result = checked_options(**options)
    for name, is_wanted in (
        ("keep_batches", result.keep_batches),
        ("on_oom", result.on_oom == "split"),
        ("loss_reduction", result.loss_reduction != "auto"),
        ("split_fn", result.split_fn is not None),
    ):
        if is_wanted:
            given = f"{name}={options[name]!r}"
            raise ValueError(
                f"{given} needs a guard that calls the step itself. In the script, write "
                f"guard = memguard.Guard(model, optimizer, {given}) and call guard.backward(batch, compute_loss). For "
                f"a Trainer, write callbacks=[memguard.MemGuard({given})] or memguard.guard_trainer(trainer, {given})."
            )
    return result


def anchored(options: dict[str, Any]) -> dict[str, Any]:
    """``options`` with an absolute ``dump_dir``, since the script may change its directory."""
    folder = checked(options).dump_dir
    return options if folder is None else {**options, "dump_dir": folder.absolute()}


def environment_for(options: dict[str, Any], *, has_script: bool) -> dict[str, str]:
    """The variables under which Python starts guarded. If this process ``has_script``, only its ranks do.

    A function travels only as its dotted path.
    """
    sent = {name: value for name, value in options.items() if not callable(value)}
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path != _SITE]
    order = {"options": sent, "script": launch_marks() if has_script else None}
    return {VARIABLE: json.dumps(order, default=str), "PYTHONPATH": os.pathsep.join([_SITE, *paths])}
