"""``memguard run``: from its words to a guarded process."""

import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Any

from memguard.cli.output import fail

USAGE = "[--OPTION VALUE]... (SCRIPT | -m MODULE | COMMAND) [ARGS]..."


def start_guarded(words: list[str]) -> None:
    """The script takes this process's place, so its signals and its exit code are its own."""
    from memguard.adapters.protect_options import anchored, environment_for

    try:
        options, rest = _split(words)
        # A function among the options is looked for where the script would find it.
        sys.path.insert(0, os.path.dirname(rest[0]) if rest else "")
        options, command = anchored(options), _command(rest)
    except ValueError as error:
        fail(error)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a shell script would inherit that.
        signal.signal(number, signal.SIG_DFL)
    os.execve(command[0], command, {**os.environ, **environment_for(options, has_script=False)})


def _split(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """An option that is true or false may also be written ``--name`` or ``--no-name``."""
    from memguard.options import OPTION_NAMES, Options

    flags = [name for name in OPTION_NAMES if Options.model_fields[name].annotation is bool]
    options: dict[str, Any] = {}
    rest = list(words)
    while rest and rest[0].startswith("--") and (word := rest.pop(0)) != "--":
        flag, has_value, value = word.partition("=")
        name = flag[2:].replace("-", "_")
        if name.startswith("no_") and name[3:] in (*flags, "offload") and not has_value:
            options[name[3:]] = False
        elif name not in OPTION_NAMES:
            accepted = ", ".join(f"--{each.replace('_', '-')}" for each in OPTION_NAMES)
            raise ValueError(f"{flag} is not an option of the guard. The script's own go after it. Give: {accepted}.")
        elif has_value:
            options[name] = value
        elif name in flags and not (rest and rest[0].lower() in ("true", "false", "repeatable", "0", "1")):
            options[name] = True
        elif rest:
            options[name] = rest.pop(0)
        else:
            raise ValueError(f"{flag} needs a value.")
    return options, rest


def _command(words: list[str]) -> list[str]:
    if not words or words == ["-m"]:
        raise ValueError(f"there is nothing to run. Write: memguard run {USAGE}")
    path = Path(words[0])
    program = shutil.which(path.absolute() if path.is_file() else words[0])
    if program is None and path.suffix == ".sh" and path.is_file():
        raise ValueError(f"{path} is not executable. Write: memguard run bash {path}")
    if words[0] == "-m" or (path.exists() and (path.suffix == ".py" or program is None)):
        return [sys.executable, *words]
    if program is None:
        raise ValueError(f"there is no script or command named {words[0]}.")
    return [program, *words[1:]]
