"""Sizes and shares as people type and read them."""

import math
import re
from numbers import Real

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40

# "GB" counts in powers of two, as it does on a graphics card's label.
_UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_SIZE = re.compile(r"(?P<number>[\d.]+(?:e[+-]?\d+)?)\s*(?:(?P<unit>[kmgt])i?)?(?:b|bytes)?")
#: What CUDA reports for each GPU, which is a little under the figure in its name.
GPUS = {
    "v100-16gb": int(15.77 * GIB),
    "v100-32gb": int(31.75 * GIB),
    "h100-80gb": int(79.1 * GIB),
}


def parse_bytes(value: object) -> int | None:
    """Read ``"24GiB"``, ``"24 GB"`` or a number of bytes. None if ``value`` is not a size."""
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        number, unit = parse_number(match["number"]), _UNITS[match["unit"] or ""]
    else:
        number, unit = parse_number(value), 1
    return None if number is None or number < 0 else int(number * unit)


def parse_limit(value: object) -> int:
    """Read ``memory_limit``: a size, or the name of a GPU."""
    if isinstance(value, str):
        name = re.sub(r"[\s_-]+", "", value.lower()).replace("gib", "gb")
        for gpu, size_bytes in GPUS.items():
            if gpu.replace("-", "") == name:
                return size_bytes
    size = parse_bytes(value)
    if size is not None and size >= 4 * KIB:
        return size
    guess = f' That is {size} bytes: did you mean "{size}GiB"?' if size else ""
    raise ValueError(
        f'memory_limit={value!r} is not accepted.{guess} Give a size such as "24GiB", or one of: {", ".join(GPUS)}.'
    )


def parse_share(value: object) -> float | None:
    """Read ``0.8``, ``"8e-1"`` or ``"80%"``. None if ``value`` is not a number."""
    if isinstance(value, str) and value.strip().endswith("%"):
        percent = parse_number(value.strip()[:-1])
        return None if percent is None else percent / 100
    return parse_number(value)


def parse_number(value: object) -> float | None:
    """Read a finite number, which a config file may have handed over as text."""
    if isinstance(value, bool) or not isinstance(value, Real | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def whole_number(name: str, value: object, *, least: int) -> int:
    """Check the option ``name``. Config loaders turn ``20`` into ``20.0`` or ``"20"``, so those pass."""
    number = parse_number(value)
    if number is None or number != int(number) or number < least:
        raise ValueError(f"{name}={value!r} is not accepted. Give a whole number, {least} or more.")
    return int(number)


def optional_whole_number(name: str, value: object, *, least: int) -> int | None:
    return None if value is None else whole_number(name, value, least=least)


def positive_number(name: str, value: object) -> float:
    """Check the option ``name``."""
    number = parse_number(value)
    if number is None or number <= 0:
        raise ValueError(f"{name}={value!r} is not accepted. Give a number above 0.")
    return number


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or f'{noun}s'}"


def format_bytes(size_bytes: float, decimals: int = 1) -> str:
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(size_bytes) >= unit:
            return f"{size_bytes / unit:.{decimals}f} {name}"
    return f"{size_bytes:.0f} B"


def format_compared(first_bytes: int, second_bytes: int) -> tuple[str, str]:
    """Two sizes that a sentence compares, with as many decimals as it takes to show that they differ."""
    for decimals in (1, 2, 3):
        first, second = format_bytes(first_bytes, decimals), format_bytes(second_bytes, decimals)
        if first != second or first_bytes == second_bytes:
            return first, second
    return f"{first_bytes:,} B", f"{second_bytes:,} B"
