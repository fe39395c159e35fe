"""Reading an error: whether it is an OOM and of which kind, and its figures, in the words of any torch or device.

Text is matched *squeezed*, without its white space. Classes are known by name, so that no torch need be imported.
"""

import dis
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum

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


class ErrorKind(Enum):
    """What an error means. Where the errors of one chain differ, the kind listed first decides."""

    #: An OOM that leaves NCCL or the allocator broken.
    FATAL_OOM = "fatal_oom"
    #: A request near 2^64 bytes: a negative size, which says nothing about what fits.
    BAD_SIZE = "bad_size"
    #: The device ran out of memory.
    OOM = "oom"
    #: The machine ran out of RAM or shared memory.
    HOST = "host"
    #: A tensor has more elements than a kernel's 32-bit indices reach.
    INDEX_LIMIT = "index_limit"
    #: How some libraries fail on a full device, and for other reasons too.
    PERHAPS_OOM = "perhaps_oom"
    #: A CUDA fault that is mistaken for an OOM. One that kills the context overrules every other kind.
    DEVICE_FAULT = "device_fault"
    OTHER = "other"


_DEAD_CONTEXT = phrase(
    "illegal memory access",
    "an illegal instruction was encountered",
    "launch timed out",
    # Every CUDA error, an OOM too, ends in advice to "enable device-side assertions".
    "device-side assert triggered",
    "unspecified launch failure",
    "error: misaligned address",
    "uncorrectable (?:ECC|NVLink) error",
    "CUDA_ERROR_(?:ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION|LAUNCH_FAILED|LAUNCH_TIMEOUT|ASSERT)",
    "cudaError(?:IllegalAddress|IllegalInstruction|LaunchFailure|LaunchTimeout|Assert)",
)
# Triton and Inductor call it an OutOfMemoryError when a kernel wants more on-chip memory than the hardware has.
_KERNEL_TOO_LARGE = phrase("out of resource:")
# A C interface that drops the error's text: torchaudio's ops and AOTInductor's models.
_OPAQUE = phrase(r"torch_call_dispatcher\(.{0,400}?API call failed", r"run_func_\(.{0,400}?API call failed")

#: The kernel, the schedulers and the launchers each report such a kill in their own words.
KILLED_FOR_MEMORY = phrase(
    "oom[-_]kill event",
    "[Oo]ut of memory: Kill",
    r"task \d+: Out Of Memory",
    r"(?:Job|Step) [\w.=]{1,40}? exceeded (?:virtual|real)? memory limit",
    "Exceeded (?:job|step) memory limit",
    "(?<!_)OUT_OF_MEMORY",  # Slurm's state of a job
    "TERM_MEMLIMIT",  # LSF
    r"job killed: v?mem \w{1,24}? exceeded limit",  # PBS
    "OOMKilled",
    "due to the node running low on memory",  # Ray
)

_WORDINGS = {
    ErrorKind.FATAL_OOM: phrase(
        "Failed to CUDA calloc",
        r"Cuda failure \d* 'out of memory'",
        r"!handles_\.at\(i\) INTERNAL ASSERT FAILED",
    ),
    ErrorKind.OOM: phrase(
        "(?:CUDA|HIP|XPU|NPU|MPS backend|CPU meter) out of memory",
        r"out of memory\. Tried to allocate",
        "(?:CUDA|HIP) (?:driver |runtime )?[Ee]rror: out of memory",
        r"cuda runtime error \(2\) : out of memory",
        r"Triton Error \[(?:CUDA|HIP)\]: out of memory",
        r"Allocation on device \d+ would exceed allowed memory",
        r"torch\.(?:cuda\.)?OutOfMemoryError:",
        "OutOfMemoryError: Allocation on device",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "cudaErrorMemoryAllocation",
        "hipErrorOutOfMemory",
        r"OutOfMemoryError: Out of memory allocating",  # CuPy
        r"cudaSuccess \(2 vs\. 0\) Error: out of memory",  # k2
        "Allocation was preemptively rejected",
        "CUDA failed with error out of memory",  # CTranslate2
        "CUDA failure 2: out of memory",  # ONNX Runtime
        r"CUDA error \([^)]{1,200}\): out of memory",  # FlashAttention
        r"(?:cudaMalloc|cuMemAlloc|hipMalloc)\w{0,12} (?:failed:|error:?) out of memory",
        "GPUassert: out of memory",
        r"cudaError_t 2(?!\d)",
        r"Error out of memory at line \d",  # bitsandbytes
        r"Cuda Runtime \(out of memory\)",  # TensorRT
        "out_of_memory: (?:CUDA|RMM)",
        r"Can't allocate \d+ bytes on device",  # DALI
        "Out of memory error on GPU",  # Paddle
        "RESOURCE_EXHAUSTED: Out of memory",  # JAX
        "OOM when allocating tensor .{0,200}?GPU",  # TensorFlow
    ),
    ErrorKind.HOST: phrase(
        "DefaultCPUAllocator: (?:can't allocate|not enough) memory",
        r"posix_memalign\(.{0,60}?12 vs 0",
        "Cannot allocate memory",
        "std::bad_alloc",
        "CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
        "MemoryError(?<!OfMemoryError)",
        "is killed by signal: (?:Killed|Bus error)",
        "insufficient shared memory",
        "unable to allocate shared memory",
        "unable to write to file </torch_",
        KILLED_FOR_MEMORY.pattern,
        # Windows
        "The paging file is too small",
        "Couldn't open shared file mapping.{0,80}?<1455>",
        "Not enough memory resources are available",
        "Insufficient system resources exist",
        "(?:^|RuntimeError:)bad allocation",
    ),
    ErrorKind.INDEX_LIMIT: phrase(
        r"canUse32BitIndexMath(?:\(\w+\) && [\w:]*?canUse32BitIndexMath)*",
        "can_use_32bit_indexing",
        "fit into 32-bit index math",
        "too large to be indexed with int32",
        "32-?bit indexing is not supported",
        "(?:more|less|fewer|larger|greater) than (?:INT_MAX|INT32_MAX|int32 max|2\\^31)",
        r"(?:<=? |than )std::numeric_limits<(?:u?int32_t|int)>::max\(\)",
        "<=? INT(?:32)?_MAX (?:to be true|INTERNAL ASSERT)",
        "RuntimeError: integer out of range",
        "^integer out of range$",
        "launch blocks must be positive, but got N=-",
        "Can't schedule too many blocks on CUDA device",
        r"must be non-negative and less than (?:or equal to )?2147483647",
        r"with the bound \[val\] <= 2147483647",  # cuBLAS's sizes
    ),
    ErrorKind.PERHAPS_OOM: phrase(
        # A library could not allocate, or could not create its handle, which allocates.
        "(?:CU|HIP)FFT_ALLOC_FAILED",
        "(?:CU|HIP)(?:BLAS|DNN|SOLVER|SPARSE|TENSOR|DSS)_STATUS_ALLOC_FAILED",
        "CURAND_STATUS_ALLOCATION_FAILED",
        "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUSPARSE_STATUS_INSUFFICIENT_RESOURCES",
        "CU(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_NOT_INITIALIZED",
        "when calling `? cu(?:blas|blasLt|dnn|solverDn|solverSp|sparse)Create\\(",
        "NVRTC_ERROR_OUT_OF_MEMORY",
        "miopenStatusAllocFailed",
        "Failed to allocate memory for requested buffer",  # ONNX Runtime, on either side
        "rocblas_status_memory_error",
        # Or it gives no reason.
        "CUFFT_(?:INTERNAL_ERROR|EXEC_FAILED)",
        "CU(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_(?:EXECUTION_FAILED|INTERNAL_ERROR)",
        "CUDNN_STATUS_(?:NOT_SUPPORTED|MAPPING_ERROR)",
        "cuDNN Frontend error",
        r"mha_graph(?:\.|->)execute\(",
        "Unable to find a valid cuDNN algorithm",
        "unable to find an engine to execute this computation",
        "NVML_SUCCESS == r INTERNAL ASSERT FAILED",
        _OPAQUE.pattern,
    ),
    ErrorKind.DEVICE_FAULT: phrase("CUDA (?:driver )?error:", "HIP error:", r"cuda runtime error \("),
    ErrorKind.OTHER: phrase(_KERNEL_TOO_LARGE.pattern, "is killed by signal:"),
}
#: Finds, in squeezed text, the words by which an OOM or a look-alike is known.
KNOWN_WORDING = phrase(_DEAD_CONTEXT.pattern, *(wording.pattern for wording in _WORDINGS.values()))

_CUDA_ERROR_MEMORY_ALLOCATION = 2
# The values of cudaError_t after which every call fails until the process ends.
_STICKY_ERROR_CODES = (214, 220, 700, 702, 710, 714, 715, 716, 717, 718, 719)
# These report mistakes in Python code, and their text may quote anything: a transcript, or advice about OOMs.
_NOT_FROM_A_DEVICE = (ValueError, TypeError, LookupError, AttributeError, AssertionError, NameError, Warning)
_PRECEDENCE = list(ErrorKind)


def is_oom(exception: BaseException | str) -> bool:
    """Whether ``exception``, or an error that it wraps, reports a lack of memory on the device or the host.

    That includes the errors with which cuBLAS, cuDNN and cuFFT meet a full device. ``classify`` tells more.
    """
    kind, decisive = _decide(exception)
    if kind is ErrorKind.PERHAPS_OOM:
        return not _OPAQUE.search(squeeze(_text(decisive)))
    return kind not in (ErrorKind.INDEX_LIMIT, ErrorKind.DEVICE_FAULT, ErrorKind.OTHER)


def classify(error: BaseException | str) -> ErrorKind:
    """The kind of an exception with all that it wraps, or of an error's text."""
    return _kind_of_text(squeeze(error)) if isinstance(error, str) else _decide(error)[0]


def error_text(exception: BaseException) -> str:
    """The text of the error that decided ``classify``: ``exception`` itself, or one that it wraps."""
    decisive = _decide(exception)[1]
    return _text(decisive) or type(decisive).__name__


def without_quotes(message: str) -> str:
    """Only the lines by which the error is known. The others may quote data, as Lhotse's do with the cut in hand."""
    return "\n".join(line for line in message.splitlines() if KNOWN_WORDING.search(squeeze(line)))


def _decide(exception: BaseException | str) -> tuple[ErrorKind, BaseException]:
    if isinstance(exception, str):
        exception = RuntimeError(exception)
    for link in _chain(exception, follows_context=lambda _: True):
        if _killed_the_context(link):
            return ErrorKind.DEVICE_FAULT, link
    verdicts = [(_kind_of(link), link) for link in _chain(exception, follows_context=_wraps_its_context)]
    return min(verdicts, key=lambda verdict: _PRECEDENCE.index(verdict[0]), default=(ErrorKind.OTHER, exception))


def _chain(exception: BaseException, follows_context: Callable[[Exception], bool]) -> Iterator[Exception]:
    """``exception`` and all that it leads to, outermost first. An exit or an interrupt ends the search."""
    links: list[object] = [exception]
    seen = set()
    for link in links:
        if isinstance(link, Exception) and id(link) not in seen:
            seen.add(id(link))
            yield link
            links += [link.__cause__, getattr(link, "inner_exception", None)]
            if link.__context__ is not None and follows_context(link):
                links.append(link.__context__)
            if _is_a(link, "ExceptionGroup"):
                links += getattr(link, "exceptions", ())


def _wraps_its_context(error: Exception) -> bool:
    """Whether a handler raised ``error`` on purpose, in place of the one it caught. A bug in a handler stays a bug."""
    if error.__suppress_context__ or _kind_of(error) in (ErrorKind.HOST, ErrorKind.PERHAPS_OOM):
        return True
    caught = error.__context__.__traceback__ if error.__context__ else None
    caller = last = error.__traceback__
    if caught is None or caller is None or last is None or isinstance(error, AssertionError):
        return False
    while last.tb_next:
        caller, last = last, last.tb_next
    is_raise_statement = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    # The statement is in the handler, or in a function that it calls directly, such as a context manager's exit.
    return is_raise_statement and caught.tb_frame in (last.tb_frame, caller.tb_frame)


def _killed_the_context(error: Exception) -> bool:
    if _error_code(error) in _STICKY_ERROR_CODES:
        return True
    return not isinstance(error, _NOT_FROM_A_DEVICE) and bool(_DEAD_CONTEXT.search(squeeze(_text(error))))


def _kind_of(error: Exception) -> ErrorKind:
    text = "" if isinstance(error, _NOT_FROM_A_DEVICE) else squeeze(_text(error))
    kind = _kind_of_text(text)
    if kind in (ErrorKind.FATAL_OOM, ErrorKind.BAD_SIZE):
        return kind
    if getattr(error, "memguard_oom", False) or _error_code(error) == _CUDA_ERROR_MEMORY_ALLOCATION:
        return ErrorKind.OOM
    if kind is not ErrorKind.HOST and _is_a(error, "OutOfMemoryError"):
        return ErrorKind.OTHER if _KERNEL_TOO_LARGE.search(text) else ErrorKind.OOM
    if kind is ErrorKind.OTHER and isinstance(error, MemoryError):
        return ErrorKind.HOST
    if kind is ErrorKind.OTHER and _is_a(error, "AcceleratorError"):
        return ErrorKind.DEVICE_FAULT
    return kind


def _kind_of_text(squeezed: str) -> ErrorKind:
    if _DEAD_CONTEXT.search(squeezed):
        return ErrorKind.DEVICE_FAULT
    if _KERNEL_TOO_LARGE.search(squeezed):
        return ErrorKind.OTHER
    kind = next((kind for kind, wording in _WORDINGS.items() if wording.search(squeezed)), ErrorKind.OTHER)
    if kind in (ErrorKind.OOM, ErrorKind.HOST) and parse_figures(squeezed).is_request_absurd:
        return ErrorKind.BAD_SIZE
    return kind


def _error_code(error: Exception) -> object:
    return getattr(error, "error_code", None) if _is_a(error, "AcceleratorError") else None


def _is_a(error: Exception, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(error).__mro__)


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # A broken __str__ must not replace the error that the user needs to see.
        return ""
