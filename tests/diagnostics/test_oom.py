import builtins

import pytest
import torch

from memguard.diagnostics.oom import ErrorKind, classify, error_text, is_oom
from tests.diagnostics.messages import ASYNC, CUDA_FOOTER, HOST, NCCL, TORCHAUDIO, oom

ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"
TEXTS = {
    ErrorKind.OOM: [
        oom(),
        ASYNC,
        "CPU meter out of memory. Tried to allocate 2.00 MiB.",
        "MPS backend out of memory (MPS allocated: 1.00 GB",
        "CUDA error: out of memory" + CUDA_FOOTER,
        "cuda runtime error (2) : out of memory at THCStorage.cu:58",
        "Triton Error [CUDA]: out of memory",
        "CUDA failed with error out of memory",
        "CUDA failure 2: out of memory ; GPU=0",
        "CUDA error (launch.h:40): out of memory",
        "cuMemAlloc failed: out of memory",
        "cudaMalloc error out of memory",
        "GPUassert: out of memory kernel.cu 40",
        "allocation failed with cudaError_t 2 : see the log",
        "std::bad_alloc: out_of_memory: CUDA error at: resource.hpp:60: cudaErrorMemoryAllocation out of memory",
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4096 bytes.",
        "Allocation was preemptively rejected because it would exceed the limit. Requested size: 2.00 GiB",
    ],
    ErrorKind.INDEX_LIMIT: [
        "Expected canUse32BitIndexMath(input) && canUse32BitIndexMath(output) to be true, but got false.",
        "input tensor must fit into 32-bit index math",
        "nonzero is not supported for tensors with more than INT_MAX elements",
        "upsample_nearest_nhwc only supports output tensors with less than INT_MAX elements",
        "Expected output.numel() <= std::numeric_limits<int32_t>::max() to be true, but got false.",
        "CUDA kernel launch blocks must be positive, but got N=-5",
        "integer out of range",
    ],
    ErrorKind.PERHAPS_OOM: [
        "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
        "cuFFT error: CUFFT_INTERNAL_ERROR",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.",
        "Unable to find a valid cuDNN algorithm to run convolution",
        "FIND was unable to find an engine to execute this computation",
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":800',
    ],
    ErrorKind.FATAL_OOM: [NCCL, "Cuda failure 2 'out of memory'", "!handles_.at(i) INTERNAL ASSERT FAILED at"],
    ErrorKind.BAD_SIZE: [oom(requested=2**34 - 1), "CUDA out of memory. Tried to allocate more than 1EB memory."],
    ErrorKind.HOST: [
        HOST,
        "posix_memalign(&data, gAlignment, nbytes) == 0. 12 vs 0",
        "DataLoader worker (pid 7) is killed by signal: Killed. ",
        "DataLoader worker (pid 7) is killed by signal: Bus error. ",
        "unable to write to file </torch_7_1_0>: No space left on device (28)",
    ],
    ErrorKind.DEVICE_FAULT: [
        ILLEGAL_ACCESS,
        "CUDA error: the launch timed out and was terminated" + CUDA_FOOTER,
        "CUDA error: device-side assert triggered" + CUDA_FOOTER,
        "CUDA error: invalid configuration argument" + CUDA_FOOTER,
        "Call to cuMemAlloc results in CUDA_ERROR_LAUNCH_FAILED",
    ],
    ErrorKind.OTHER: [
        "No valid triton configs. OutOfMemoryError: out of resource: kernel Required: 9 Hardware limit: 8",
        "DataLoader worker (pid 7) is killed by signal: Segmentation fault. ",
        "launch failed with cudaError_t 209",
        "the speaker said that he was out of memory",
        "",
    ],
}


class AcceleratorError(RuntimeError):
    """As in torch 2.8 and later."""

    def __init__(self, error_code):
        super().__init__("the driver's words")
        self.error_code = error_code


def chained(outer, **links):
    for name, inner in links.items():
        setattr(outer, name, inner)
    return outer


@pytest.mark.parametrize(("kind", "text"), [(kind, text) for kind, texts in TEXTS.items() for text in texts])
def test_texts(kind, text):
    assert classify(text) is classify(RuntimeError(text)) is kind
    assert is_oom(RuntimeError(text)) is (kind.value not in ("index_limit", "device_fault", "other"))


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (torch.OutOfMemoryError(), ErrorKind.OOM),
        (torch.OutOfMemoryError("out of resource: shared memory"), ErrorKind.OTHER),
        (MemoryError(), ErrorKind.HOST),
        (OSError(12, "Cannot allocate memory"), ErrorKind.HOST),
        (AcceleratorError(2), ErrorKind.OOM),
        (AcceleratorError(9), ErrorKind.DEVICE_FAULT),
        (ValueError("lower this if you see CUDA out of memory"), ErrorKind.OTHER),
        (chained(KeyboardInterrupt(), __cause__=torch.OutOfMemoryError()), ErrorKind.OTHER),
    ],
)
def test_classes(error, kind):
    assert classify(error) is kind


def test_a_real_failure_of_the_cpu_allocator():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**58, dtype=torch.uint8)
    assert classify(caught.value) is ErrorKind.HOST


def test_an_opaque_error_is_an_oom_only_once_marked():
    error = RuntimeError(TORCHAUDIO)
    assert (classify(error), is_oom(error)) == (ErrorKind.PERHAPS_OOM, False)
    error.memguard_oom = True
    assert (classify(error), is_oom(error)) == (ErrorKind.OOM, True)


@pytest.mark.parametrize("text", [NCCL, oom(requested=2**34), ILLEGAL_ACCESS])
def test_the_mark_does_not_invite_a_retry_that_cannot_work(text):
    assert classify(chained(RuntimeError(text), memguard_oom=True)) is classify(text)


@pytest.mark.parametrize("link", ["__cause__", "inner_exception"])
def test_a_wrapped_oom_counts_and_gives_its_text(link):
    error = chained(ValueError("step failed"), **{link: torch.OutOfMemoryError(oom())})
    assert is_oom(error)
    assert error_text(error) == oom()


def throw(error):
    raise error


def handling_an_oom(statement):
    try:
        source = f"try:\n    throw(torch.OutOfMemoryError(oom()))\nexcept RuntimeError:\n    {statement}"
        exec(source, globals())
    except Exception as error:
        return error


@pytest.mark.parametrize(
    "statement",
    [
        "raise MemoryError('too many chunks')",
        "raise RuntimeError('inference failed')",
        "raise ValueError('lower the batch size') from None",
        "throw(RuntimeError('inference failed'))",
        "torch.empty(2**58, dtype=torch.uint8)",
    ],
)
def test_an_error_raised_in_place_of_an_oom_is_that_oom(statement):
    error = handling_an_oom(statement)
    assert (classify(error), error_text(error)) == (ErrorKind.OOM, oom())


@pytest.mark.parametrize("statement", ["misspelt", "{}['key']", "torch.ones(2) @ torch.ones(3)", "assert False"])
def test_a_handler_that_fails_by_accident_shows_its_own_error(statement):
    assert classify(handling_an_oom(statement)) is ErrorKind.OTHER


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_a_librarys_failure_to_allocate(text):
    assert classify(chained(ValueError(), __cause__=RuntimeError(text))) is ErrorKind.PERHAPS_OOM
    assert classify(RuntimeError(f"{text} after {ILLEGAL_ACCESS}")) is ErrorKind.DEVICE_FAULT


def test_a_bug_in_an_oom_handler_is_not_an_oom():
    assert not is_oom(chained(RuntimeError("size mismatch"), __context__=torch.OutOfMemoryError(oom())))


@pytest.mark.parametrize("link", ["__cause__", "__context__"])
@pytest.mark.parametrize("fault", [RuntimeError(ILLEGAL_ACCESS), AcceleratorError(702)])
def test_a_dead_context_anywhere_wins(link, fault):
    error = chained(torch.OutOfMemoryError(oom()), **{link: fault})
    assert classify(error) is ErrorKind.DEVICE_FAULT
    assert error_text(error) == str(fault)


def test_a_fault_that_the_context_survives_does_not_hide_an_oom():
    assert classify(chained(torch.OutOfMemoryError(), __cause__=AcceleratorError(9))) is ErrorKind.OOM


@pytest.mark.skipif(not hasattr(builtins, "ExceptionGroup"), reason="needs Python 3.11")
def test_groups():
    assert is_oom(builtins.ExceptionGroup("tasks", [ValueError(), torch.OutOfMemoryError()]))
    assert not is_oom(builtins.ExceptionGroup("tasks", [torch.OutOfMemoryError(), RuntimeError(ILLEGAL_ACCESS)]))


def test_a_cycle_of_unprintable_errors():
    class Unprintable(RuntimeError):
        def __str__(self):
            raise TypeError

    first = Unprintable()
    first.__cause__ = chained(Unprintable(), __cause__=first)
    assert not is_oom(first)
    assert error_text(first) == "Unprintable"
