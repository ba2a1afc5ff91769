"""The MPIJob's commands, with the image's SSH settings, on a host that is a network namespace."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.cluster.matrix import NO_HOSTS
from tests.support import ROOT
from tfglow.config.flags import parse_flags

FOLDER = ROOT / "scripts/kubeflow"
SPEC = yaml.safe_load((FOLDER / "mpijob.yaml").read_text())["spec"]
LAUNCHER, WORKER = (
    SPEC["mpiReplicaSpecs"][role]["template"]["spec"]["containers"][0] for role in ("Launcher", "Worker")
)


@pytest.mark.quick
def test_the_job_fits_the_image():
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert "openssh-server" in dockerfile
    assert "COPY scripts/kubeflow/ssh_config scripts/kubeflow/sshd_config /etc/tfglow/" in dockerfile
    assert SPEC["slotsPerWorker"] == WORKER["resources"]["limits"]["nvidia.com/gpu"]
    flags = LAUNCHER["args"][LAUNCHER["args"].index("train.py") + 1 :]
    assert parse_flags(flags).settings.data_dir in [each["mountPath"] for each in WORKER["volumeMounts"]]


@pytest.mark.mpi
@pytest.mark.skipif(bool(NO_HOSTS), reason=NO_HOSTS)
@pytest.mark.skipif(not Path(WORKER["args"][0]).exists(), reason="needs openssh-server")
def test_the_launcher_starts_ranks_through_the_workers_server(tmp_path):
    def here(text):
        return text.replace(SPEC["sshAuthMountPath"], str(tmp_path)).replace("/etc/tfglow", str(tmp_path))

    for name in ("ssh_config", "sshd_config"):
        (tmp_path / name).write_text(here((FOLDER / name).read_text()))
    subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", tmp_path / "id_rsa"], check=True)
    (tmp_path / "id_rsa.pub").rename(tmp_path / "authorized_keys")
    (tmp_path / "hostfile").write_text("10.77.0.2 slots=2\n")
    server = shlex.join(map(here, WORKER["args"]))
    launcher = shlex.join(map(here, LAUNCHER["args"][: LAUNCHER["args"].index("python")]))
    # The worker has a network of its own. All processes end with the shell, which is their namespace's first.
    script = f"""
        mount -t tmpfs none /run && mkdir /run/sshd
        ip netns add worker
        ip link add eth0 up type veth peer name eth0 netns worker
        ip addr add 10.77.0.1/24 dev eth0 && ip link set lo up
        ip -n worker addr add 10.77.0.2/24 dev eth0
        ip -n worker link set eth0 up && ip -n worker link set lo up
        ip netns exec worker unshare --uts sh -c 'hostname worker; exec "$@"' - {server} &
        {launcher} --allow-run-as-root --bind-to none \\
            sh -c 'echo $(hostname) $TFGLOW_DATA $(echo $PATH | grep -o /opt/venv/bin)'
    """
    command = [
        "unshare",
        "--net",
        "--mount",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-ec",
        script,
    ]
    env = os.environ | {
        "OMPI_MCA_orte_default_hostfile": str(tmp_path / "hostfile")
    }  # as the operator sets it
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert result.stdout == 2 * "worker /data /opt/venv/bin\n", result.stderr
