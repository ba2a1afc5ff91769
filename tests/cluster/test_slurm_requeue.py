"""Which nodes scripts/slurm.sh excludes. Stand-ins play srun, whose ranks blame nodes, and scontrol."""

import os
import socket
import subprocess

import pytest

from tests.cluster.jobs import DRIVER
from tests.support import ROOT, mpiexec
from tests.tools.test_horovod_build import program
from tfglow.cluster.launcher import BLAME_FILE

# As in Slurm, only a pending job's nodes can be changed, and requeueing signals the script.
SCONTROL = """
case $* in
  *show*) list=$(cat excluded); echo "JobId=7 ExcNodeList=${list:-(null)} NodeList=n[1-3]" ;;
  requeue*) touch pending; kill -TERM $PPID ;;
  "update JobId=7 "*) [ -f pending ] && echo "${3#ExcNodeList=}" > excluded ;;
esac"""


@pytest.mark.quick
@pytest.mark.parametrize("own", ["", "m[1-2]"])
def test_a_node_that_is_blamed_twice_is_excluded_until_the_next_requeue(tmp_path, own):
    program(tmp_path / "bin/scontrol", SCONTROL)
    (tmp_path / "excluded").write_text(own)
    job = {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "8", "TFGLOW_RESTARTS": "9"}
    env = job | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}

    def excluded_after(status, *blamed):
        lines = "".join(f"{node}\\n" for node in blamed)
        program(
            tmp_path / "bin/srun", f"rm -f pending; printf '{lines}' >> $TFGLOW_BLAME_FILE; exit {status}"
        )
        assert subprocess.run([ROOT / "scripts/slurm.sh"], cwd=tmp_path, env=env).returncode == status
        assert (tmp_path / "pending").exists() == bool(status)
        nodes = (tmp_path / "excluded").read_text().strip()
        assert nodes.startswith(own)
        return nodes.removeprefix(own).strip(",")

    assert excluded_after(3, "n1") == ""
    assert excluded_after(3, "n2") == ""
    assert excluded_after(3, "n1") == "n1"
    assert excluded_after(3, "n3", "n3") == "n3"
    assert excluded_after(75) == ""
    assert excluded_after(0) == "" and not list(tmp_path.glob(".tfglow-*"))


@pytest.mark.mpi
def test_the_ranks_name_a_wrong_host_twice_for_the_script(job):
    blamed, name = job.folder / "blamed", socket.gethostname()
    job.start(*mpiexec(2), *DRIVER, job.logdir, 0, f"{name}:wrong", env={BLAME_FILE: str(blamed)}).ends(3)
    assert blamed.read_text().split() == [name, name]
