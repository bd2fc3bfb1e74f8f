import pytest

from engine.host.machine import available_memory, total_memory, usable_cores

MIB = 2**20

V2 = {
    "proc/self/cgroup": "0::/pod/container",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000",
    "sys/fs/cgroup/pod/container/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/memory.max": "max",
    "sys/fs/cgroup/pod/container/memory.max": 300 * MIB,
    "sys/fs/cgroup/pod/container/memory.stat": f"anon {100 * MIB}\nfile {150 * MIB}",
}
V1_IN_DOCKER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:name=systemd:/",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 50000,
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 300 * MIB,
    "sys/fs/cgroup/memory/memory.stat": f"total_cache {150 * MIB}\ntotal_rss {100 * MIB}",
}


@pytest.fixture(autouse=True)
def a_large_host(monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 32)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(24), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.parametrize("files", [V2, V1_IN_DOCKER], ids=["v2", "v1"])
def test_a_containers_limits_bind(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert (usable_cores(tmp_path), available_memory(tmp_path)) == (1, 200 * MIB)
    assert total_memory(tmp_path) == 300 * MIB


def test_without_a_container_the_affinity_and_the_operators_wish_bind(tmp_path, monkeypatch):
    assert usable_cores(tmp_path) == 24
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert usable_cores(tmp_path) == 3
