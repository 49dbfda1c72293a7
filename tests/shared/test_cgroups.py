import pytest

from envloom.shared import system
from envloom.shared.system import cgroups

pytestmark = pytest.mark.skipif(not system.LINUX, reason="only Linux has cgroups")
V1, V2 = "5:cpu,cpuacct:/batch/job\n4:memory:/batch/job\n3:cpuset:/other\n0::/\n", "0::/batch/job\n"


def v1_limits(path):
    return {
        f"cpu/{path}/cpu.cfs_quota_us": "50000\n",
        f"cpu/{path}/cpu.cfs_period_us": "100000\n",
        f"memory/{path}/memory.limit_in_bytes": "9000\n",
        f"memory/{path}/memory.stat": "rss 1\ntotal_cache 5000\ntotal_rss 700\ntotal_shmem 300\n",
    }


def v2_limits(path):
    stat = "anon 700\nfile 5000\nshmem 300\n"
    return {f"{path}/cpu.max": "50000 100000\n", f"{path}/memory.max": "9000\n"} | {
        f"{path}/memory.stat": stat
    }


@pytest.fixture
def enter(monkeypatch):
    def with_files(own, files):
        found = {cgroups.ROOT / name: text for name, text in files.items()}
        found["/proc/self/cgroup"] = own
        monkeypatch.setattr(cgroups, "read", lambda path: found.get(path, ""))

    return with_files


@pytest.mark.parametrize("path", ["batch/job", "batch", "."], ids=["own", "parent", "container"])
@pytest.mark.parametrize(("own", "limits"), [(V1, v1_limits), (V2, v2_limits)], ids=["v1", "v2"])
def test_the_limits_of_a_cgroup_and_of_those_above_it_hold(enter, own, limits, path):
    enter(own, limits(path))
    assert cgroups.core_quotas() == [0.5]
    assert (system.usable_cores(), system.available_memory()) == (1, 8000)


@pytest.mark.parametrize("own", [V1, V2, ""])
def test_other_cgroups_and_those_without_a_limit_do_not_count(enter, own):
    unlimited = {"cpu.max": "max 100000\n", "memory.max": "max\n", "cpu/cpu.cfs_quota_us": "-1\n"}
    enter(own, v1_limits("other") | v2_limits("other") | unlimited)
    assert cgroups.core_quotas() == cgroups.memory_left() == []
    assert system.usable_cores() == len(system.allowed_cores())
