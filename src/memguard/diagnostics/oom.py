"""Is this error an OOM, and may the step be tried again?

Classes are known by name, so that reading a log does not import torch.
"""

from collections.abc import Iterator
from enum import Enum

from memguard.diagnostics.message import parse_figures, phrase, squeeze


class ErrorKind(Enum):
    """What an error means. Where the errors of one chain differ, the kind listed first decides."""

    #: An OOM that leaves NCCL or the allocator broken. Never retried.
    FATAL_OOM = "fatal_oom"
    #: A request near 2^64 bytes: a negative size, which says nothing about what fits.
    BAD_SIZE = "bad_size"
    #: The device ran out of memory. May be retried.
    OOM = "oom"
    #: The machine ran out of RAM or shared memory.
    HOST = "host"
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

_WORDINGS = {
    ErrorKind.FATAL_OOM: phrase(
        "Failed to CUDA calloc",
        r"Cuda failure \d* 'out of memory'",
        r"!handles_\.at\(i\) INTERNAL ASSERT FAILED",
    ),
    ErrorKind.OOM: phrase(
        "CUDA out of memory",
        "HIP out of memory",
        "XPU out of memory",
        "NPU out of memory",
        "MPS backend out of memory",
        "CPU meter out of memory",
        r"out of memory\. Tried to allocate",
        "CUDA (?:driver |runtime )?[Ee]rror: out of memory",
        "HIP error: out of memory",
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
    ),
    ErrorKind.HOST: phrase(
        "DefaultCPUAllocator: (?:can't allocate|not enough) memory",
        r"posix_memalign\(.{0,60}?12 vs 0",
        "Cannot allocate memory",
        "std::bad_alloc",
        "MemoryError(?<!OfMemoryError)",
        "is killed by signal: (?:Killed|Bus error)",
        "insufficient shared memory",
        "unable to allocate shared memory",
        "unable to write to file </torch_",
        "oom[-_]kill event",
        "[Oo]ut of memory: Kill",
        r"task \d+: Out Of Memory",
        "OOMKilled",
        "due to the node running low on memory",  # Ray
    ),
    ErrorKind.PERHAPS_OOM: phrase(
        "CUFFT_(?:INTERNAL_ERROR|ALLOC_FAILED)",
        "CU(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED",
        "CUBLAS_STATUS_NOT_INITIALIZED",
        "CUDNN_STATUS_(?:NOT_SUPPORTED|INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED)",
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

    That includes the errors with which cuBLAS, cuDNN and cuFFT meet a full device. It does not mean that the step
    can be tried again: ``classify`` tells.
    """
    kind, decisive = _decide(exception)
    if kind is ErrorKind.PERHAPS_OOM:
        return not _OPAQUE.search(squeeze(_text(decisive)))
    return kind not in (ErrorKind.DEVICE_FAULT, ErrorKind.OTHER)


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
    # An error raised while an OOM was being handled is a failure of its own, which a smaller batch would only hide.
    # So ``__context__`` cannot make an OOM. It can show that the device is dead.
    for link in _chain(exception, "__cause__", "inner_exception", "__context__"):
        if _killed_the_context(link):
            return ErrorKind.DEVICE_FAULT, link
    verdicts = [(_kind_of(link), link) for link in _chain(exception, "__cause__", "inner_exception")]
    return min(verdicts, key=lambda verdict: _PRECEDENCE.index(verdict[0]), default=(ErrorKind.OTHER, exception))


def _chain(exception: BaseException, *attributes: str) -> Iterator[Exception]:
    """``exception`` and all that it leads to, outermost first. An exit or an interrupt ends the trail."""
    links: list[object] = [exception]
    seen = set()
    for link in links:
        if isinstance(link, Exception) and id(link) not in seen:
            seen.add(id(link))
            yield link
            links += [getattr(link, attribute, None) for attribute in attributes]
            if _is_a(link, "ExceptionGroup"):
                links += getattr(link, "exceptions", ())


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
