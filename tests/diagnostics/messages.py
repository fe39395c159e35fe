"""Error texts in the formats that torch prints, with made-up figures."""

ADVICE = (
    " If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid"
    " fragmentation."
)
CUDA_FOOTER = (
    "\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1"
    "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
)
TORCHAUDIO = 'torch_call_dispatcher("aten::new_empty", "", stack.data(), 7) API call failed at ops.h, line 90'
NCCL = (
    "NCCL error in: NCCLUtils.hpp:300, unhandled cuda error, NCCL version 2.20.5\n"
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nFailed to CUDA calloc 4194304 bytes"
)
HOST = (
    "[enforce fail at alloc_cpu.cpp:120] err == 0. DefaultCPUAllocator: can't allocate memory: you tried to allocate"
    " 4294967296 bytes. Error code 12 (Cannot allocate memory)"
)
ASYNC = (
    "Allocation on device 1 would exceed allowed memory. (out of memory)\nCurrently allocated     : 14.00 GiB\n"
    "Requested               : 2.00 GiB\nDevice limit            : 16.00 GiB\nFree (according to CUDA): 1.00 GiB\n"
    "PyTorch limit (set by user-supplied memory fraction)\n                        : 15.50 GiB"
)


def oom(requested=2.0, free=1.0, allocated=38.0, idle=0.5, holders="", device=0, pools=0):
    """An OOM on a 40 GiB device, as torch 2.2 and later word it. Sizes are in GiB."""
    in_pools = f" with {pools:.2f} GiB allocated in private pools (e.g., CUDA Graphs)," if pools else ""
    return (
        f"CUDA out of memory. Tried to allocate {requested:.2f} GiB. GPU {device} has a total capacity of 40.00 GiB of"
        f" which {free:.2f} GiB is free. {holders}Of the allocated memory {allocated:.2f} GiB is allocated by PyTorch,"
        f"{in_pools} and {idle:.2f} GiB is reserved by PyTorch but unallocated.{ADVICE}"
    )


def this_process(size):
    return f"Including non-PyTorch memory, this process has {size:.2f} GiB memory in use. "


def process(size):
    return f"Process 4321 has {size:.2f} GiB memory in use. "


def traceback(message, name="torch.OutOfMemoryError", source="loss = model(batch)", prefix=""):
    text = f'Traceback (most recent call last):\n  File "train.py", line 9, in step\n    {source}\n{name}: {message}'
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


FRAGMENTED = oom(requested=3, free=1, allocated=28, idle=10.5)
