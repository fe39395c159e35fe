import pytest

from memguard.memory import host
from memguard.memory.host import free_host_bytes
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
    stat = f"anon 1\ninactive_file {GIB}\nactive_file {GIB}"
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": 6 * GIB, f"{folder}/memory.stat": stat}


def v1(folder, limit):
    stat = f"total_inactive_file {GIB}\ntotal_active_file {GIB}"
    usage = {f"{folder}/memory.usage_in_bytes": 6 * GIB, f"{folder}/memory.stat": stat}
    return {f"{folder}/memory.limit_in_bytes": limit, **usage}


@pytest.mark.parametrize(
    ("files", "expected_gib"),
    [
        ({}, 64),
        ({"own": "0::/", **v2("cgroup", "max")}, 64),
        ({"own": "0::/", **v2("cgroup", 20 * GIB)}, 16),
        ({"own": "0::/", **v2("cgroup", 3 * GIB)}, 0),
        ({"own": "0::/job/step", **v2("cgroup/job", 12 * GIB), **v2("cgroup/job/step", "max")}, 8),
        ({"own": "3:cpu,cpuacct:/job\n2:memory:/job\n0::/", **v1("cgroup/memory/job", 20 * GIB)}, 16),
        ({"own": "2:memory:/docker/abc", **v1("cgroup/memory", 20 * GIB)}, 16),
        ({"own": "2:memory:/", **v1("cgroup/memory", 2**63 - 4096)}, 64),
    ],
)
def test_it_is_what_is_free_under_every_limit(machine, files, expected_gib):
    machine(files)
    assert free_host_bytes() == expected_gib * GIB


@pytest.mark.parametrize(("name", "value"), [("LOCAL_WORLD_SIZE", "8"), ("SLURM_STEP_TASKS_PER_NODE", "8(x2),4")])
def test_local_ranks_share_it(machine, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert free_host_bytes() == 8 * GIB
