import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from memguard.memory import host
from memguard.memory.host import HostBuffers, default_host_bytes
from memguard.units import GIB


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes files under a stand-in for the root of a machine with 64 GiB free."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    for name, path in (("_MEMINFO", "meminfo"), ("_OWN_CGROUPS", "own"), ("_CGROUPS", "cgroup")):
        monkeypatch.setattr(host, name, tmp_path / path)
    for name in host._LOCAL_RANK_COUNTS:
        monkeypatch.delenv(name, raising=False)
    write({"meminfo": f"MemAvailable:   {64 * 2**20} kB"})
    return write


def v2(folder, limit):
    stat = f"anon 1\ninactive_file {2 * GIB}"
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": 6 * GIB, f"{folder}/memory.stat": stat}


def v1(folder, limit):
    usage = {f"{folder}/memory.usage_in_bytes": 6 * GIB, f"{folder}/memory.stat": f"total_inactive_file {2 * GIB}"}
    return {f"{folder}/memory.limit_in_bytes": limit, **usage}


@pytest.mark.parametrize(
    ("files", "expected_gib"),
    [
        ({}, 32),
        ({"own": "0::/", **v2("cgroup", "max")}, 32),
        ({"own": "0::/", **v2("cgroup", 20 * GIB)}, 8),
        ({"own": "0::/", **v2("cgroup", 3 * GIB)}, 0),
        ({"own": "0::/job/step", **v2("cgroup/job", 12 * GIB), **v2("cgroup/job/step", "max")}, 4),
        ({"own": "3:cpu,cpuacct:/job\n2:memory:/job\n0::/", **v1("cgroup/memory/job", 20 * GIB)}, 8),
        ({"own": "2:memory:/docker/abc", **v1("cgroup/memory", 20 * GIB)}, 8),
        ({"own": "2:memory:/", **v1("cgroup/memory", 2**63 - 4096)}, 32),
    ],
)
def test_the_default_is_half_of_what_is_free_under_every_limit(machine, files, expected_gib):
    machine(files)
    assert default_host_bytes() == expected_gib * GIB


@pytest.mark.parametrize(("name", "value"), [("LOCAL_WORLD_SIZE", "8"), ("SLURM_STEP_TASKS_PER_NODE", "8(x2),4")])
def test_local_ranks_share_the_default(machine, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert default_host_bytes() == 4 * GIB


@given(st.lists(st.tuples(st.integers(1, 6000), st.integers(0, 5)), max_size=30))
def test_copies_never_overlap_and_only_the_bound_refuses_one(requests):
    bound_bytes, held = 15_000, {}
    buffers = HostBuffers(bound_bytes, pinned=False)
    for mark, (size_bytes, slot) in enumerate(requests):
        held.pop(slot, None)
        if slot == 0:
            buffers.release()
        if copy := buffers.take(size_bytes):
            held[slot] = copy, torch.full((size_bytes,), mark, dtype=torch.uint8)
            assert sum(len(part.copy_(data)) for part, data in copy.pair_with(held[slot][1])) == size_bytes
        else:
            assert sum(len(data) + 511 for _, data in held.values()) + size_bytes + 511 > bound_bytes
        del copy
        assert buffers.reserved_bytes <= bound_bytes
        assert all(torch.equal(*pair) for copy, data in held.values() for pair in copy.pair_with(data))
    held.clear()
    buffers.release()
    assert buffers.reserved_bytes == 0
