import io

import pytest

from memguard.diagnostics.explain import explain_log
from tests.diagnostics.messages import FRAGMENTED, HOST, NCCL, TORCHAUDIO, oom, process, this_process


def diagnose(text):
    (error,) = explain_log(io.BytesIO(f"RuntimeError: {text}".encode()), "train.log", pytest.fail)
    return error.diagnosis


@pytest.mark.parametrize(
    ("text", "cause", "shows"),
    [
        (FRAGMENTED, "fragmentation", "10.5 GiB (26% of the GPU)"),
        (oom(requested=0.5, free=0.1, allocated=38.5, idle=1), "unknown", "Tensors held 38.5 GiB"),
        (oom(requested=15, allocated=28, idle=10.5), "unknown", "Tensors held 28.0 GiB"),
        (oom(allocated=10), "other_process", "by whom"),
        (oom(allocated=10, holders=process(28) + this_process(11)), "other_process", "held 28.0 GiB"),
        (oom(allocated=10, holders=process(28) + process(11)), "other_process", "held 28.0 GiB"),
        (oom(allocated=10, holders=process(27)), "other_process", "by whom"),
        (oom(allocated=10, holders=this_process(39)), "outside_allocator", "held 28.5 GiB"),
        (oom(allocated=10, holders=process(39)), "outside_allocator", "held 28.5 GiB"),
        (oom(holders=process(39)), "unknown", "Tensors held"),
        (oom(allocated=20, idle=6), "other_process", "13.0 GiB"),
        (oom(allocated=20, idle=12), "fragmentation", "12.0 GiB"),
        (oom(free=20, allocated=9, holders="10.00 GiB allowed; "), "unknown", "under a cap of 10.0 GiB"),
        (oom(free=29, allocated=6, idle=3.5, holders="10.00 GiB allowed; "), "fragmentation", "cap"),
        (oom(free=20, allocated=10), "unknown", "should have fitted"),
        (oom(pools=28), "held", "CUDA graphs"),
        (oom(allocated=24, idle=14.5, pools=14), "held", "CUDA graphs"),
        (oom(pools=5), "unknown", "5.0 GiB of the GPU's 40.0 GiB is in private pools"),
        (oom(requested=50), "unknown", "larger than the whole GPU"),
        (oom(requested=2**34), "unknown", "negative"),
        ("CUDA error: out of memory", "unknown", "does not say"),
        (
            "MPS backend out of memory (MPS allocated: 4.00 GB, other allocations: 14.00 GB, max allowed: 18.10 GB). "
            "Tried to allocate 256.00 MB",
            "outside_allocator",
            "14.0 GiB",
        ),
        (NCCL, "outside_allocator", "NCCL"),
        ("!handles_.at(i) INTERNAL ASSERT FAILED", "unknown", "expandable"),
        (TORCHAUDIO, "unknown", "other reasons"),
        (HOST, "host", "4.0 GiB"),
        ("worker (pid 7) is killed by signal: Bus error", "host", "shared memory"),
        ("worker (pid 7) is killed by signal: Aborted", "not_oom", "signal"),
        ("CUDA error: the launch timed out and was terminated", "not_oom", "watchdog"),
        ("CUDA error: device-side assert triggered", "not_oom", "out of range"),
        ("CUDA error: unspecified launch failure", "not_oom", "crashed"),
        ("out of resource: shared memory", "not_oom", "Triton"),
    ],
)
def test_cause_and_evidence(text, cause, shows):
    diagnosis = diagnose(text)
    assert diagnosis.cause == cause
    assert shows in diagnosis.evidence
    assert bool(diagnosis.candidates) is (cause == "unknown")


def test_a_full_device_leaves_the_tensor_causes_open():
    assert set(diagnose(oom()).candidates) == {"outlier", "many_short", "batch_too_large", "static", "leak"}


def test_a_leak_cannot_make_one_tensor_larger_than_the_device():
    assert "leak" not in diagnose(oom(requested=50)).candidates
