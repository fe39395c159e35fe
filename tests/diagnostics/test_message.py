import pytest
from hypothesis import given
from hypothesis import strategies as st

from memguard.diagnostics.oom import ABSURD_BYTES, Figures, parse_figures
from memguard.units import GIB, MIB, format_compared
from tests.diagnostics.messages import ASYNC, HOST, oom, process, this_process

FULL = Figures(2 * GIB, 40 * GIB, GIB, 38 * GIB, 38 * GIB + 512 * MIB, device=0)
OLD = "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 40.00 GiB total capacity; 38.00 GiB already allocated; "


@pytest.mark.parametrize(
    "text",
    [
        oom(),
        oom().replace("capacity", "capacty"),
        oom().replace("CUDA", "HIP"),
        oom().replace("CUDA", "XPU"),
        OLD + "1024.00 MiB free; 38.50 GiB reserved in total by PyTorch)",
        OLD + "1024.00 MiB free; 512.00 MiB cached)",
    ],
)
def test_every_wording_gives_the_same_figures(text):
    assert parse_figures(text) == FULL


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CUDA out of memory. Tried to allocate 3.00 GiB. GPU", Figures(3 * GIB)),
        ("CUDA out of memory. Tried to allocate more than 1EB memory.", Figures(ABSURD_BYTES)),
        ("CUDA error: out of memory", Figures()),
        (HOST, Figures(4 * GIB)),
        (ASYNC, Figures(2 * GIB, 16 * GIB, GIB, 14 * GIB, allowed_bytes=15 * GIB + 512 * MIB, device=1)),
        (
            "MPS backend out of memory (MPS allocated: 6.00 GB, other allocations: 3.00 GB, max allowed: 9.00 GB). "
            "Tried to allocate 64.00 MB on private pool.",
            Figures(64 * MIB, allocated_bytes=6 * GIB, allowed_bytes=9 * GIB, process_bytes=9 * GIB),
        ),
        (
            "CPU meter out of memory. Tried to allocate 2.00 MiB. The meter has a total capacity of 64.00 MiB of which "
            "512 bytes is free. Of the allocated memory 63.00 MiB is allocated by PyTorch, and 0 bytes is reserved by "
            "PyTorch but unallocated.",
            Figures(2 * MIB, 64 * MIB, 512, 63 * MIB, 63 * MIB),
        ),
    ],
)
def test_other_allocators_and_partial_messages(text, expected):
    assert parse_figures(text) == expected


def test_processes_cap_and_private_pools():
    text = oom(holders=process(1) + this_process(30) + process(2) + "32.00 GiB allowed; ").replace(
        "PyTorch, and", "PyTorch, with 3.00 GiB allocated in private pools (e.g., CUDA Graphs), and"
    )
    figures = parse_figures(text)
    assert figures.listed_process_bytes == (GIB, 2 * GIB)
    assert (figures.process_bytes, figures.allowed_bytes, figures.private_pool_bytes) == (30 * GIB, 32 * GIB, 3 * GIB)
    assert figures.reserved_bytes == FULL.reserved_bytes


@given(st.integers(0, len(oom())))
def test_a_wrap_anywhere_changes_nothing(position):
    assert parse_figures(f"{oom()[:position]}\r\n{oom()[position:]}") == FULL


def test_a_cut_anywhere_loses_figures_but_never_changes_one():
    for length in range(len(oom())):
        known = {name: value for name, value in vars(parse_figures(oom()[:length])).items() if value is not None}
        assert known.items() <= vars(FULL).items()


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (7 * MIB, 6 * MIB, ("7.0 MiB", "6.0 MiB")),
        (6 * MIB + 20_000, 6 * MIB, ("6.02 MiB", "6.00 MiB")),
        (GIB + 1, GIB, ("1,073,741,825 B", "1,073,741,824 B")),
        (GIB, GIB, ("1.0 GiB", "1.0 GiB")),
    ],
)
def test_sizes_that_a_sentence_compares_look_alike_only_if_they_are(first, second, expected):
    assert format_compared(first, second) == expected
