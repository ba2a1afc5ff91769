import json
import socket
import threading

import pytest

from tests.cluster.jobs import TFGLOW
from tests.cluster.matrix import NO_HOSTS
from tests.support import mpiexec
from tfglow import cli
from tfglow.cluster.mpi import Placement
from tfglow.errors import UsageError
from tfglow.tools.doctor import software
from tfglow.tools.doctor.findings import Finding, attempt

DOCTOR = [*TFGLOW, "doctor"]
two_hosts = pytest.mark.skipif(bool(NO_HOSTS), reason=NO_HOSTS)


def checks(job):
    return {check["check"]: check for check in json.loads(job.stdout)["checks"]}


def test_alone_it_reports_settings_but_no_secrets(job):
    secrets = dict.fromkeys(
        ["AWS_SECRET_ACCESS_KEY", "NCCL_TOKEN", "TF_VAR_password", "TFGLOW_MIRROR"], "hunter2"
    )
    job.start(*DOCTOR, "--json", "--startup_timeout", 1e9, env=secrets | {"NCCL_P2P_DISABLE": "1"})
    assert "hunter2" not in job.ends(0)
    assert json.loads(job.stdout)["environment"]["NCCL_P2P_DISABLE"] == "1"
    found = checks(job)
    assert "built with MPI" in found["Horovod"]["detail"] and found["launcher"]["result"] == "pass"
    assert found["allreduce"]["result"] == "could not check"
    assert all(check["fix"] for check in found.values() if check["result"] in ("warn", "fail"))


@pytest.mark.mpi
@two_hosts
def test_on_two_hosts_it_finds_the_card_that_leads_nowhere_and_times_the_allreduce(job):
    layout = ["--docker0", "--second-card"]
    job.on_two_hosts(layout, "--mca", "btl_tcp_if_include", "eth0", *DOCTOR, "--startup_timeout", 200).ends(0)
    for words in (
        "rank 0 on host-a; rank 1 on host-b", "avoided by default: docker0 (172.17.0.2)",
        "host-a cannot reach host-b over eth1", "OMPI_MCA_btl_tcp_if_include=eth0", "sums are right; latency",
    ):  # fmt: skip
        assert words in job.stdout, job.stdout
    assert job.stdout.count("built with MPI") == 1


@pytest.mark.mpi
def test_it_still_answers_when_a_rank_never_joins(job):
    job.start(*mpiexec(1), *DOCTOR, "--json", "--startup_timeout", 4, ":", "-n", 1, "sleep", 1000).ends(3)
    assert not json.loads(job.stdout)["ok"]
    assert "never joined" in checks(job)["job"]["detail"] and "/dev/shm" in checks(job)


@pytest.mark.quick
def test_a_check_that_hangs_or_raises_is_not_the_end():
    release = threading.Event()

    def hangs():
        yield Finding("GPUs", "pass", "the first")
        release.wait()

    assert attempt("GPUs", hangs, 0.3)[-1].result == "could not check"
    release.set()
    assert "ZeroDivisionError" in attempt("GPUs", lambda: [1 / 0], 60)[0].detail


@pytest.mark.quick
def test_a_listener_on_a_display_port_is_a_warning(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as board:
        port = board.getsockname()[1]
        monkeypatch.setattr(software, "DISPLAY_PORTS", [port])
        (finding,) = software.check_display_ports()
    assert finding.result == "warn" and f"port {port}" in finding.detail and "HWLOC_COMPONENTS" in finding.fix


def test_an_mpiexec_of_another_mpi_fails(tmp_path, monkeypatch):
    (tmp_path / "mpiexec").write_text("#!/bin/sh\necho 'HYDRA build details:\n    Version: 4.0.2'\n")
    (tmp_path / "mpiexec").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    (finding,) = software.check_launcher(Placement(), 60)
    assert (
        finding.result == "fail"
        and "(MPICH 4.0.2) does not belong to the library, Open MPI" in finding.detail
    )


@pytest.mark.quick
def test_a_horovod_without_nccl_is_a_warning_beside_a_gpu():
    assert software.judge_horovod(has_nccl=False, has_gpu=True).fix == "tfglow install-horovod --gpu"
    assert software.judge_horovod(has_nccl=False, has_gpu=False).result == "pass"
    assert software.judge_horovod(has_nccl=True, has_gpu=True).result == "pass"


@pytest.mark.quick
@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "1e300"])
def test_its_timeout_is_checked(seconds):
    with pytest.raises(UsageError, match=r"(?s)--startup_timeout is.*from 1 to 1,000,000,000"):
        cli.run(["doctor", f"--startup_timeout={seconds}"])
