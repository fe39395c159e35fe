"""The version of each stored format. Adding a key keeps the version; changing or removing one raises it."""

import reprlib

from memguard.errors import FileFormatError

DUMP_VERSION = 1
RUN_LOG_VERSION = 1
PLAN_VERSION = 1
#: Of the guard's and of a sampler's ``state_dict()``.
GUARD_STATE_VERSION = 1
SAMPLER_STATE_VERSION = 1


def check_version(found: object, newest: int, what: object) -> int:
    """Return ``found`` if it is a version from 1 to ``newest``. ``what`` is the subject of the error's sentence."""
    if found is None:
        raise FileFormatError(f"{what} has no version, so it is damaged or was not written by memguard.")
    if isinstance(found, bool) or not isinstance(found, int | float) or found < 1 or found % 1 != 0:
        raise FileFormatError(f"{what} has version {reprlib.repr(found)}, which no release of memguard writes.")
    if found > newest:
        raise FileFormatError(f"{what} has version {found}, and this memguard reads up to {newest}. Upgrade memguard.")
    return int(found)
