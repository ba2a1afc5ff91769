"""The cores, memory and GPUs that a process may use."""

import pytest

from tests.cluster import nvml
from tests.cluster.nvml import card, seen
from tests.support import run_python
from tfglow.errors import UsageError
from tfglow.system import host

pytestmark = pytest.mark.quick
UNDER_ULIMIT = """
import resource, psutil
from tfglow.system import host

limit = psutil.Process().memory_info().vms + 2**27
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
print(host.free_host_memory())
host.require_memory(2**28, "the batch", "Lower it.")
"""


def files(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_cores_are_shared_among_the_ranks_that_may_use_them(tmp_path):
    everything, socket_0, socket_1 = range(12), range(6), range(6, 12)
    assert host.core_share(everything, [everything] * 3, tmp_path) == 4
    assert host.core_share(socket_0, [socket_0, socket_1, socket_0], tmp_path) == 3
    assert host.core_share([0], [[0]] * 4, tmp_path) == 1


@pytest.mark.parametrize(
    "contents",
    [
        {"proc/self/cgroup": "0::/job/task", "sys/fs/cgroup/job/cpu.max": "400000 100000",
         "sys/fs/cgroup/job/task/cpu.max": "max 100000", "sys/fs/cgroup/job/task/memory.max": "max",
         "sys/fs/cgroup/job/memory.max": 5000, "sys/fs/cgroup/job/memory.stat": "anon 1000\nfile 3000"},
        {"proc/self/cgroup": "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f",
         "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 400000,
         "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
         "sys/fs/cgroup/memory/memory.limit_in_bytes": 5000,
         "sys/fs/cgroup/memory/memory.stat": "total_rss 1000"},
    ],
)  # fmt: skip
def test_a_containers_limits_hold(tmp_path, contents):
    root = files(tmp_path, contents)
    assert host.core_share(range(64), [range(64)] * 2, root) == 2
    assert host.free_host_memory(root) == 4000


def test_dockers_small_shared_memory(monkeypatch, tmp_path):
    usage = host.shutil.disk_usage(tmp_path)._replace(total=2**26, free=2**26)
    monkeypatch.setattr(host.shutil, "disk_usage", lambda _: usage)
    assert "only 64 MiB" in host.shared_memory_problem(tmp_path)


def test_work_that_cannot_fit_is_refused_with_both_sizes(monkeypatch):
    monkeypatch.setattr(host, "free_host_memory", lambda: 2 * host.GIB)
    host.require_memory(2 * host.GIB, "the batch", "Lower it.")
    with pytest.raises(UsageError) as raised:
        host.require_memory(1500 * host.GIB, "the batch", "Lower it.")
    assert str(raised.value).splitlines() == [
        "there is not enough memory for the batch",
        "  at least 1,500.0 GiB are needed, and 2.0 GiB are free",
        "  Lower it.",
    ]


def test_a_size_too_large_for_a_float_is_refused_too():
    with pytest.raises(UsageError, match="not enough memory"):
        host.require_memory(10**400, "the batch", "Lower it.")


def test_ulimit_bounds_the_free_memory():
    result = run_python("-c", UNDER_ULIMIT)
    assert 2**26 < int(result.stdout) <= 2**27
    assert "there is not enough memory for the batch" in result.stderr


@pytest.mark.parametrize(
    ("setting", "indexes"),
    [(None, [0, 1, 2]), ("", []), ("-1", []), ("2,0", [2, 0]), ("1, 2", [1, 2]), ("0,7,1", [0]),
     ("GPU-22,GPU-005a", [2, 0]), ("GPU-", []), ("NoDevFiles", [])],
)  # fmt: skip
def test_visible_devices_are_read_as_cuda_reads_them(monkeypatch, setting, indexes):
    nvml.install(monkeypatch.setattr, [card(0), card(1), card(2, processes=None)])
    assert [gpu.index for gpu in seen(setting).visible] == indexes
