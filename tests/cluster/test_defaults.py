"""What is set for MPI, NCCL and TensorFlow, given the interfaces and the user's own settings."""

import pytest

from tests.system.test_host import files
from tfglow.cluster import defaults, network
from tfglow.cluster.network import MPI_EXCLUDE, MPI_INCLUDE, NCCL_INTERFACES, Interface

pytestmark = pytest.mark.quick
HOST = [Interface("lo", "127.0.0.1"), Interface("eth0", "10.0.0.5"), Interface("docker0", "172.17.0.1")]


def test_dead_ends_are_avoided_only_between_hosts():
    wanted = defaults.for_mpi(
        [*HOST, Interface("br-1f2e", "172.18.0.1"), Interface("br-ex", "10.1.0.5", True)], True, {}
    )
    assert wanted[MPI_EXCLUDE] == "lo,docker0,br-1f2e"
    assert wanted[NCCL_INTERFACES] == "=eth0,br-ex"
    assert network.bad_settings(wanted, HOST) == []
    assert MPI_EXCLUDE not in defaults.for_mpi(HOST, False, {})
    assert MPI_EXCLUDE not in defaults.for_mpi(HOST, True, {MPI_INCLUDE: "eth0"})


def test_link_local_interfaces_are_dead_ends_unless_the_user_names_them():
    host = [*HOST[:2], Interface("usb0", "169.254.3.1"), Interface("eth0", "169.254.20.10")]
    assert defaults.for_mpi(host, True, {})[MPI_EXCLUDE] == "lo,usb0"
    assert "usb0 (169.254.3.1)" in network.bad_settings({NCCL_INTERFACES: "^lo,docker"}, host)[0]
    assert network.bad_settings({NCCL_INTERFACES: "usb0", MPI_INCLUDE: "usb0"}, host) == []
    assert MPI_EXCLUDE not in defaults.for_mpi([HOST[0], host[2]], True, {})
    assert NCCL_INTERFACES not in defaults.for_mpi(host, True, {"NCCL_COMM_ID": "10.0.0.1:4000"})


@pytest.mark.parametrize(
    ("variable", "value", "named"),
    [
        (MPI_INCLUDE, "eth0", ""), (MPI_INCLUDE, "eth0,docker0", "docker0"),
        (MPI_INCLUDE, "172.17.0.0/16", "docker0"),
        (MPI_EXCLUDE, "lo", "docker0"), (MPI_EXCLUDE, "127.0.0.1/8,172.17.0.0/16", ""),
        (NCCL_INTERFACES, "^docker0", "lo"), (NCCL_INTERFACES, "^lo,docker", ""),
        (NCCL_INTERFACES, "eth", ""), (NCCL_INTERFACES, "^=lo,docker", "docker0"),
    ],
)  # fmt: skip
def test_settings_that_lead_into_a_dead_end_are_named(variable, value, named):
    traps = network.bad_settings({variable: value}, HOST)
    assert [f"{variable}={value} lets traffic into {named} (" in trap for trap in traps] == [True] * bool(
        named
    )


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_the_users_settings_win_even_from_a_file(tmp_path, ending):
    (tmp_path / ".openmpi").mkdir()
    lines = ["\ufeff  btl_tcp_if_exclude = lo,eth9  # ours", "# mpi_yield_when_idle = 0", ""]
    (tmp_path / ".openmpi/mca-params.conf").write_bytes(ending.join(lines).encode())
    (tmp_path / ".nccl.conf").write_bytes(f"NCCL_SOCKET_IFNAME=eth0{ending}".encode())
    env = {"HOME": str(tmp_path), "HWLOC_COMPONENTS": "-opencl"}
    assert defaults.users_settings(env)[MPI_EXCLUDE] == "lo,eth9"
    assert defaults.users_settings(env)[NCCL_INTERFACES] == "eth0"
    fresh = defaults.apply(defaults.for_mpi(HOST, True, env), env)
    assert not {MPI_EXCLUDE, NCCL_INTERFACES, "HWLOC_COMPONENTS"} & set(fresh)
    assert (env["HWLOC_COMPONENTS"], env["OMPI_MCA_mpi_yield_when_idle"]) == ("-opencl", "1")


@pytest.mark.parametrize(
    ("contents", "denied"),
    [
        ({".dockerenv": ""}, True),
        ({"proc/self/status": "Seccomp:\t2"}, True),
        ({"proc/self/status": "Seccomp:\t0", "proc/sys/kernel/yama/ptrace_scope": "2"}, True),
        ({"proc/self/status": "Seccomp:\t0", "proc/sys/kernel/yama/ptrace_scope": "1"}, False),
    ],
)
def test_single_copy_transfers(tmp_path, contents, denied):
    assert defaults.single_copy_may_be_denied(files(tmp_path, contents)) == denied


@pytest.mark.parametrize(
    ("streams", "cores", "threads", "onednn"), [(1, 1, None, "1"), (4, 4, "1", "1"), (1, 4, None, None)]
)
def test_onednn_is_asked_for_where_an_operation_has_one_thread(streams, cores, threads, onednn, monkeypatch):
    monkeypatch.setattr(defaults.platform, "machine", lambda: "x86_64")
    wanted = defaults.for_streams(streams, cores)
    assert (wanted.get("TF_NUM_INTRAOP_THREADS"), wanted.get("TF_ENABLE_ONEDNN_OPTS")) == (threads, onednn)
