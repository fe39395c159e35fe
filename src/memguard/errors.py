"""The exceptions that memguard raises itself."""


class MemGuardError(RuntimeError):
    """memguard stopped the run, because going on would hang it, lose data or train a wrong gradient."""


class UnknownLayoutError(TypeError):
    """A batch is laid out in a way that memguard cannot measure or split."""


class FileFormatError(ValueError):
    """A dump, run log, plan or saved state is cut off, foreign, or from a newer release."""
