"""`tfglow launch`. The stand-ins for mpiexec here are broken ones; the fault matrix uses the real one too."""

import os
import shlex
import signal
import sys

import pytest

from tests.cluster.jobs import DRIVER, TFGLOW, wait_for
from tfglow import cli
from tfglow.cluster.network import Interface
from tfglow.errors import UsageError
from tfglow.system import host
from tfglow.tools import mpiexec
from tfglow.tools.hosts import read_hosts
from tfglow.tools.mpiexec import MPICH, OPEN_MPI, Mpiexec

LAUNCH = [*TFGLOW, "launch"]


def fake_mpiexec(job, script):
    path = job.folder / "mpiexec"
    path.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exit\n{script}\n')
    path.chmod(0o755)
    return "--mpiexec", shlex.quote(str(path))


@pytest.mark.quick
def test_safe_options_yield_to_the_users_own():
    env = {"PATH": "/bin", "NCCL_DEBUG": "INFO", "TF_VAR_password": "x", "CUDA_VISIBLE_DEVICES": "0"}
    plain = " ".join(
        mpiexec.command(Mpiexec(["mpiexec"], OPEN_MPI, "4.1.4"), 8, "a:4,b:4", "", env, ["MINE"])
    )
    for words in ("-n 8 -H a:4,b:4", "--oversubscribe", "--bind-to none", "-x NCCL_DEBUG -x PATH", "-x MINE"):
        assert words in plain
    assert ("--allow-run-as-root" in plain) == (os.geteuid() == 0)
    assert "TF_VAR" not in plain

    own = Mpiexec(["mpiexec", "--bind-to", "core", "--map-by", ":NOOVERSUBSCRIBE"], OPEN_MPI, "5.0.8")
    words = mpiexec.command(own, 8, "", "hosts", env | {"SLURM_JOB_ID": "7"})
    assert not {"none", "--oversubscribe", "CUDA_VISIBLE_DEVICES", "orte_launch_agent"} & set(words)
    assert mpiexec.command(Mpiexec(["m"], MPICH, "4"), 2, "a,b", "", env) == ["m", "-n", "2", "-hosts", "a,b"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("setting", "scheduler", "forwarded"),
    [("0,1", {}, True), ("GPU-5f3c,GPU-77aa", {}, False), ("MIG-5f3c", {}, False),
     ("0,1", {"LSB_JOBID": "7"}, False), ("", {"SLURM_JOB_ID": "7"}, True)],
)  # fmt: skip
def test_gpus_that_only_this_host_has_are_not_named_to_the_others(setting, scheduler, forwarded):
    env = {"CUDA_VISIBLE_DEVICES": setting} | scheduler
    words = mpiexec.command(Mpiexec(["mpiexec"], OPEN_MPI, "4.1.4"), 4, "a:2,b:2", "", env)
    assert ("CUDA_VISIBLE_DEVICES" in words) == forwarded


@pytest.mark.quick
def test_the_daemons_avoid_dead_ends_unless_told_otherwise():
    found = [Interface("eth0", "10.0.0.5"), Interface("virbr0", "192.168.122.1")]
    assert mpiexec.environment({}, found)["OMPI_MCA_oob_tcp_if_exclude"] == "virbr0"
    assert "OMPI_MCA_oob_tcp_if_exclude" not in mpiexec.environment(
        {"OMPI_MCA_oob_tcp_if_include": "x"}, found
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-n 0", "-n is 0"), ("-n 2 --restarts -1", "--restarts"), ("-n 2 --backoff nan", "--backoff"),
        ("-n 2 -- --depht 3", "Did you mean --depth"), ("-n 2 --lr 0.1", "after --"),
        ("-n 2 --hostfile /no/file", "/no/file"), ("-n 2 --mpiexec no-mpiexec", "not on the PATH"),
        ("-n 2 -- trian", "trian is not a program"), ("-n 10000000000", "from 1 to 65,536"),
        ("-n 2 --backoff 1e300", "--backoff is"), ("-n 2 --backoff -1", "--backoff is"),
        ("-n 2 --startup_timeout 0", "--startup_timeout is"), ("-n 2 --startup_timeout inf", "finite"),
        ("-n 2 -H a:1,b:-4", "ranks of b in -H"), ("-n 2 -H a:two,b", "ranks of a in -H"),
        ("-n 2 -H a:99999999", "ranks of a in -H"), ("-n 2 -x =1", "names no variable"),
        ("-n 2 -H a,b --min_ranks 3", "from 1 to 2"), ("-n 2 -H a,b --min_ranks 0", "from 1 to 2"),
        ("-n 2 --min_ranks 1", "needs one list of hosts"), ("-n 8 -H a,b --min_ranks 1", "the hosts take 2"),
        ("-n 2 -H a:*,b --min_ranks 1", "cannot read 'a:\\*'"),
    ],
)  # fmt: skip
def test_mistakes_are_refused_before_anything_starts(arguments, words):
    with pytest.raises(UsageError, match=words):
        cli.run(["launch", "--dry_run", *arguments.split()])


@pytest.mark.quick
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_host_file_is_read_in_either_mpis_format(tmp_path, ending):
    lines = ["\ufeff# ours", "a slots=4 max_slots=8  # new", "", " me@b:2", "c", "c", "d slots=0"]
    (tmp_path / "hosts").write_bytes(ending.join(lines).encode())
    assert read_hosts("", str(tmp_path / "hosts")) == {"a": 4, "me@b": 2, "c": 2}
    (tmp_path / "hosts").write_text("a slots=4 port=2222")
    with pytest.raises(UsageError, match="cannot read 'a slots=4 port=2222'"):
        read_hosts("", str(tmp_path / "hosts"))


@pytest.mark.quick
def test_more_ranks_than_this_host_can_hold_are_refused(monkeypatch):
    monkeypatch.setattr(host, "free_host_memory", lambda: host.GIB)
    monkeypatch.setattr("tfglow.cli.launch.Launch.supervise", lambda *_: 7)
    with pytest.raises(UsageError, match="not enough memory for -n 1000 ranks on this host"):
        cli.run(["launch", "-n", "1000"])
    assert cli.run(["launch", "-n", "1000", "-H", "a:500,b:*"]) == 7
    monkeypatch.setenv("HYDRA_HOST_FILE", "hosts")
    assert cli.run(["launch", "-n", "1000"]) == 7


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ("--backoff 5", "warning: --backoff has no effect without --restarts\n"),
        ("-x NOT_SET", "warning: -x NOT_SET has no effect, since that variable is not set\n"),
        ("--backoff 5 --restarts 1 -x PATH -x NOT_SET=1", ""),
    ],
)
def test_a_flag_that_can_have_no_effect_is_named(capsys, arguments, warning):
    assert cli.run(["launch", "--dry_run", "-n", "2", *arguments.split()]) == 0
    assert capsys.readouterr().err == warning


@pytest.mark.parametrize(("status", "runs"), [(0, 1), (2, 1), (4, 1), (75, 1), (3, 3), (137, 3)])
def test_only_a_fault_is_tried_again(job, status, runs):
    fake = fake_mpiexec(job, f"echo ran; exit {status}")
    job.start(*LAUNCH, "-n", 2, "--restarts", 2, "--backoff", 0.1, *fake)
    output = job.ends(status, errors=0)
    assert job.stdout.count("ran") == runs
    assert ("restart 1 of 2 in 0.1 s" in output and "restart 2 of 2 in 0.2 s" in output) == (runs == 3)


def test_an_mpiexec_that_hangs_is_ended(job):
    fake = fake_mpiexec(job, "sleep 1000 & wait")
    job.start(*LAUNCH, "-n", 2, *fake, "--", "--startup_timeout", 2).ends(3, "started no rank within 2 s")


def test_a_signal_during_the_back_off_ends_it(job):
    job.start(*LAUNCH, "-n", 2, "--restarts", 1, "--backoff", 1000, *fake_mpiexec(job, "exit 3"))
    assert wait_for(lambda: "restart 1" in job.output)
    job.process.terminate()
    job.ends(75)


@pytest.mark.mpi
def test_a_killed_rank_and_a_killed_mpiexec_are_restarted_and_ctrl_c_saves(job):
    job.start(*LAUNCH, "-n", 2, "--restarts", 2, "--backoff", 0, "--", *DRIVER, job.logdir, 0, "none:endless")
    job.after_steps().rank(1).kill()
    assert wait_for(lambda: "status 3; restart 1" in job.output), job.output
    job.after_steps().rank(0).parent().kill()
    assert wait_for(lambda: "restart 2" in job.output), job.output
    job.after_steps()
    os.killpg(job.process.pid, signal.SIGINT)
    assert "tfglow-" not in job.ends(75, "rank 1", "saved", errors=1).replace(str(job.folder), "")


@pytest.mark.mpi
def test_ctrl_z_suspends_the_ranks_and_nothing_outlives_launch(job):
    job.start(*LAUNCH, "-n", 2, "--", *DRIVER, job.logdir, 0, "none:endless").after_steps()
    job.process.send_signal(signal.SIGTSTP)
    assert wait_for(lambda: job.rank(0).status() == job.rank(1).status() == "stopped")
    job.process.send_signal(signal.SIGCONT)
    job.after_steps().process.kill()
    job.ends(-signal.SIGKILL, errors=0)


def test_one_rank_needs_no_mpiexec(job):
    program = (sys.executable, "-c", "print('alone')")
    job.start(*LAUNCH, "-n", 1, "--", *program, env={"PATH": str(job.folder)}).ends(0, "alone")
