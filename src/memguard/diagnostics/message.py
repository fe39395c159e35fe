"""The numbers in an allocator's error message, in the wording of any torch version or device."""

import re
from dataclasses import dataclass

from memguard.units import GIB, KIB, MIB, TIB

#: No device is this large. A request past it is a negative or overflowed size, read as unsigned.
ABSURD_BYTES = 2**60

_UNITS = {"b": 1, "K": KIB, "M": MIB, "G": GIB, "T": TIB, "E": ABSURD_BYTES}


@dataclass(frozen=True)
class Figures:
    """What the allocator reported when it failed. None where the message does not say."""

    requested_bytes: int | None = None
    capacity_bytes: int | None = None
    free_bytes: int | None = None
    #: Held by tensors.
    allocated_bytes: int | None = None
    #: Held by torch's allocator: the tensors and its cache.
    reserved_bytes: int | None = None
    #: The cap from ``set_per_process_memory_fraction``, or the high watermark on MPS.
    allowed_bytes: int | None = None
    #: The part of the allocator's memory in private pools, such as those of CUDA graphs.
    private_pool_bytes: int | None = None
    #: All that this process holds on the device, in torch's allocator or not.
    process_bytes: int | None = None
    #: One size for each "Process N has". In a container, one of them may be this process under another id.
    listed_process_bytes: tuple[int, ...] = ()
    #: The device's index.
    device: int | None = None

    @property
    def is_request_absurd(self) -> bool:
        return (self.requested_bytes or 0) >= ABSURD_BYTES


def squeeze(text: str) -> str:
    """``text`` without white space, so that it reads the same wherever a terminal or a logger wrapped it."""
    return "".join(text.split())


def phrase(*wordings: str) -> re.Pattern[str]:
    """A pattern that finds any of ``wordings`` in squeezed text."""
    return re.compile(squeeze("|".join(wordings)))


def _figure(*wordings: str) -> tuple[re.Pattern[str], ...]:
    size = r"(\d{1,20}(?:\.\d{1,9})?) (bytes|[KMGTE]i?B)"
    return tuple(phrase(wording.replace("SIZE", size)) for wording in wordings)


_REQUESTED = _figure(
    "ried to allocate (?:more than)? SIZE",
    "Requested (?:size)? : SIZE",
    "CUDA calloc (?:async)? SIZE",
    "Unable to allocate SIZE",
    "unable to mmap SIZE",
)
_CAPACITY = _figure("total capaci?ty of SIZE", "; SIZE total capacity", "Device limit : SIZE")
_FREE = _figure("of which SIZE is free", "; SIZE free", r"Free \(according to CUDA\): SIZE")
_ALLOCATED = _figure(
    "allocated memory SIZE is allocated",
    "; SIZE already allocated",
    "Currently allocated : SIZE",
    "MPS allocated: SIZE",
)
_RESERVED = _figure("; SIZE reserved in total")
_UNALLOCATED = _figure("and SIZE is reserved by PyTorch but", "; SIZE cached")
_ALLOWED = _figure(r"\. SIZE allowed;", "; SIZE allowed;", "max allowed: SIZE", r"memory fraction\) : SIZE")
_PRIVATE_POOL = _figure("with SIZE allocated in private pools")
_THIS_PROCESS = _figure("this process has SIZE memory")
_BESIDE_MPS = _figure("other allocations: SIZE")
(_LISTED_PROCESS,) = _figure(r"Process \d+ has SIZE memory")
_DEVICE = phrase(r"PU (\d{1,3}) (?:;|has)", r"on device (\d{1,3}) would")


def parse_figures(text: str) -> Figures:
    """Read the figures of one error message, which may be wrapped or cut off."""
    text = squeeze(text)
    allocated = _find(_ALLOCATED, text)
    reserved = _add(allocated, _find(_UNALLOCATED, text))
    process = _find(_THIS_PROCESS, text) or _add(allocated, _find(_BESIDE_MPS, text))
    listed = map(_to_bytes, _LISTED_PROCESS.finditer(text))
    device = _DEVICE.search(text)
    return Figures(
        requested_bytes=_find(_REQUESTED, text),
        capacity_bytes=_find(_CAPACITY, text),
        free_bytes=_find(_FREE, text),
        allocated_bytes=allocated,
        reserved_bytes=_find(_RESERVED, text) if reserved is None else reserved,
        allowed_bytes=_find(_ALLOWED, text),
        private_pool_bytes=_find(_PRIVATE_POOL, text),
        # Under WSL, NVML has no figure for a process, and torch prints the 2^64 - 1 that stands for none.
        process_bytes=None if process is None or process >= ABSURD_BYTES else process,
        listed_process_bytes=tuple(size for size in listed if size < ABSURD_BYTES),
        device=int(device[1] or device[2]) if device else None,
    )


def _find(patterns: tuple[re.Pattern[str], ...], text: str) -> int | None:
    for pattern in patterns:
        if match := pattern.search(text):
            return _to_bytes(match)
    return None


def _to_bytes(match: re.Match[str]) -> int:
    return round(float(match[1]) * _UNITS[match[2][0]])


def _add(first: int | None, second: int | None) -> int | None:
    return None if first is None or second is None else first + second
